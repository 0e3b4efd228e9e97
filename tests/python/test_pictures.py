"""Records with pictures: their forms, what is refused, and how the pictures are read."""

import base64
import datetime
import functools
import http.server
import io
import os
import random
import threading
from pathlib import Path
from unittest import mock

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps, PngImagePlugin

from picture_chats import inputs_of, which_are_learnt, write_records
from shardwise._C import (
    DOCUMENT_START,
    ID_BITS,
    LABELLED,
    PADDING,
    PICTURE,
    Batching,
    microbatches_for_rank,
)
from shardwise._data import picture_files
from shardwise._data.batches import Microbatch
from shardwise._data.building import Holdout, Tokenization
from shardwise._data.cache import open_corpora
from shardwise._data.files import origins_of
from shardwise._data.prefetching import AHEAD, Prefetcher, pictures_in
from shardwise._data.processor import Processor, ProcessorSource
from shardwise._data.settings import Data
from shardwise.errors import InputError
from training import documents_in
from vision_models import noise, tiny_processor

IMAGE = {"type": "image"}
NAMES = ["a.png", "sub/b.jpg"]


def text(words):
    return {"type": "text", "text": words}


def chat(question, answer="cat"):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


RECORD = {"messages": chat([IMAGE, IMAGE, text("what")], [text("cat")]), "images": NAMES}


@functools.cache
def processor():
    own = tiny_processor("qwen2_5_vl")
    own.tokenizer.chat_template = own.chat_template
    return Processor(own, own.image_token_id)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "sub").mkdir()
    noise(24, 16).save(tmp_path / NAMES[0])
    noise(9, 30).save(tmp_path / NAMES[1])
    return tmp_path


def corpora(path, holdout=None, **settings):
    settings = Data(**{"path": path, "max_len": 400, "seq_len": 128} | settings)
    tokenizer = processor().own.tokenizer
    source = ProcessorSource(processor().token, True, "tiny", processor)
    reading = Tokenization(settings, tokenizer, (), datetime.date.today(), len(tokenizer), source)
    return open_corpora(origins_of(settings, lambda _file: False).training, reading, holdout)


def read(folder, *records, **settings):
    return corpora(write_records(folder / "data.jsonl", records), **settings)[0]


def assert_is_as_the_processor_makes_it(corpus, folder, record=RECORD):
    [document] = documents_in(corpus.take(range(len(corpus))))
    batch = Microbatch.of(document[None], False, Prefetcher(corpus.pictures, processor()))
    expected = inputs_of(processor().own, record, folder)
    assert torch.equal(batch.inputs, expected["input_ids"])
    is_learnt = which_are_learnt(batch.inputs[0].tolist(), processor().own.tokenizer)
    assert torch.equal(document & LABELLED != 0, is_learnt)
    pixels = batch.pictures.take()
    assert pixels.keys() == {"pixel_values", "image_grid_thw"}
    assert all(torch.equal(pixels[name], expected[name]) for name in pixels)


def as_url(path):
    return f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"


FORMS = {
    "parts": lambda _: RECORD,
    "parts as Arrow leaves them": lambda _: (
        RECORD
        | {
            "messages": chat(
                [IMAGE | {"text": None, "index": 0}, IMAGE | {"text": None}, text("what")]
            )
        }
    ),
    "placeholders": lambda _: {"messages": chat("<image><image>what"), "images": NAMES},
    "no placeholders, as TRL takes it": lambda _: {"messages": chat("what"), "images": NAMES},
    "ShareGPT": lambda _: {
        "conversations": [
            {"from": "human", "value": "<image><image>what"},
            {"from": "gpt", "value": "cat"},
        ],
        "image": NAMES,
    },
    "Alpaca": lambda _: {"instruction": "<image><image>what", "output": "cat", "images": NAMES},
    "prompt and completion": lambda _: {
        "prompt": RECORD["messages"][:1],
        "completion": RECORD["messages"][1:],
        "images": NAMES,
    },
    "paths in the parts": lambda at: {
        "messages": chat(
            [IMAGE | {"image": NAMES[0]}, IMAGE | {"path": str(at / NAMES[1])}, text("what")]
        )
    },
    "paths in the parts, and in another order in the column": lambda _: {
        "messages": chat([{"image": NAMES[0]}, {"image": NAMES[1], "text": "what"}]),
        "images": NAMES[::-1],
    },
    "URLs that need no network": lambda at: {
        "messages": chat(
            [
                {"type": "image_url", "image_url": {"url": as_url(at / NAMES[0])}},
                IMAGE | {"url": (at / NAMES[1]).as_uri()},
                text("what"),
            ]
        )
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_processors_tokens_and_pixels(folder, form):
    assert_is_as_the_processor_makes_it(read(folder, FORMS[form](folder)), folder)


def test_so_do_tables_the_hub_and_other_names_of_columns(folder):
    cells = [{"bytes": (folder / name).read_bytes(), "path": "gone.png"} for name in NAMES]
    dataset = datasets.Dataset.from_list([RECORD | {"images": cells}])
    dataset = dataset.cast_column("images", datasets.List(datasets.Image()))
    dataset.to_parquet(folder / "data.parquet")
    dataset.save_to_disk(folder / "saved")
    pd.DataFrame([{"Frage": "what", "Antwort": "cat", "Fotos": NAMES}]).to_csv(folder / "data.csv")
    names = {"instruction": "Frage", "output": "Antwort", "images": "Fotos"}

    found = [*corpora(folder / "data.parquet"), *corpora(folder / "saved")]
    found += corpora(folder / "data.csv", columns=names)
    with mock.patch("datasets.load_dataset", return_value=dataset.to_iterable_dataset()):
        found += corpora(Path("owner/embedded"))
    for corpus in found:
        assert_is_as_the_processor_makes_it(corpus, folder)
    assert len({corpus.summary.fingerprint for corpus in found}) == 1


def test_a_dataset_on_the_hub_can_name_only_its_own_files(folder):
    def on_hub(name, paths):
        dataset = datasets.Dataset.from_list([RECORD | {"images": [{"path": p} for p in paths]}])
        with mock.patch("datasets.load_dataset", return_value=dataset.to_iterable_dataset()):
            return corpora(Path(name))[0]

    prefix = "hf://datasets/owner/own@0a1b/"
    with mock.patch("fsspec.open", lambda url: (folder / url.removeprefix(prefix)).open("rb")):
        assert_is_as_the_processor_makes_it(
            on_hub("owner/own", [prefix + n for n in NAMES]), folder
        )
        with pytest.raises(InputError, match=r"row 1: .* is a URL, and those are not fetched"):
            on_hub("owner/other", [prefix + name for name in NAMES])
    with pytest.raises(InputError, match=r"row 1: .* a path, which a dataset on the hub cannot"):
        on_hub("owner/local", [str(folder / name) for name in NAMES])


def test_paths_are_relative_to_each_file(folder):
    noise(24, 16, seed=1).save(folder / "sub/a.png")
    for place in (folder, folder / "sub"):
        write_records(place / "data.jsonl", [{"messages": chat("<image>"), "image": "a.png"}])
    [corpus] = corpora(folder)
    paths = [corpus.pictures.entry(n).path for n in pictures_in(corpus.take([0]), corpus.pictures)]
    assert paths == [folder / "a.png", folder / "sub/a.png"]


def test_a_placeholder_is_text_beside_parts_and_in_data_without_pictures(folder):
    record = RECORD | {
        "messages": chat([IMAGE, text("is"), text("<image> svg"), IMAGE], [text("cat")])
    }
    assert_is_as_the_processor_makes_it(read(folder, record), folder, record)
    corpus = read(folder, {"messages": chat("is <image> svg")})
    assert corpus.pictures is None
    assert "is <image> svg" in processor().own.tokenizer.decode(corpus.take([0])[0] & ID_BITS)


def test_pictures_in_a_column_of_another_name_are_missed(folder):
    with pytest.raises(InputError, match=r"line 1: .* set data.columns to .images: ITS_NAME"):
        read(folder, {"messages": chat("what\n<image>"), "image_file": "a.png"})


def test_a_tools_result_stays_json_whatever_its_keys(folder):
    result = [{"name": "shoe", "image": "a.png"}, {"type": "image", "url": "b.png"}]
    for content in (result, result[1:]):
        corpus = read(folder, {"messages": [{"role": "tool", "content": content}, *chat("so")]})
        assert corpus.pictures is None
        assert "b.png" in processor().own.tokenizer.decode(corpus.take([0])[0] & ID_BITS)


def test_a_picture_in_an_answer_is_not_learnt(folder):
    corpus = read(folder, {"messages": chat("draw", "so<image>ok"), "images": NAMES[0]})
    [row] = corpus.take([0])
    assert (row & PICTURE != 0).sum() == 6
    learnt = processor().own.tokenizer.decode(row[row & LABELLED != 0] & ID_BITS)
    assert learnt == "so ok<|end|>"


def test_truncation_cuts_no_picture(folder):
    record = {"messages": 2 * chat("<image>what"), "images": NAMES}
    whole = read(folder, record, {"text": "a"}).summary
    first = int((read(folder, record).take([0])[0] & LABELLED).nonzero()[0])
    seen = set()
    for max_len in range(2, whole.tokens, 3):
        corpus = read(folder, record, {"text": "a"}, max_len=max_len, overlong="truncate")
        assert corpus.summary.dropped == (max_len <= first)
        seen.add(corpus.summary.picture_tokens)
    assert seen == {0, 6, whole.picture_tokens}


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def shown(*arguments, **options):
    return np.asarray(picture_files.decoded(saved(*arguments, **options), "x")).astype(int)


def test_a_picture_is_read_as_a_viewer_shows_it():
    upright, exif = noise(5, 3), Image.Exif()
    exif[0x0112] = 6  # The camera was held on its side.
    assert (shown(upright.rotate(90, expand=True), exif=exif) == np.asarray(upright)).all()

    for orientation in range(1, 9):
        exif[0x0112] = orientation
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(upright, exif=exif))))
        assert np.array_equal(shown(upright, exif=exif), expected)
    assert np.array_equal(shown(upright, exif=b"Exif\0\0garbage"), upright)
    (notes := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "x" * 2**21, zip=True)
    assert np.array_equal(shown(upright, pnginfo=notes), upright)

    def colour(mode, value, format="PNG", **options):
        return shown(Image.new(mode, (8, 8), value), format, **options)[0, 0].tolist()

    assert colour("RGBA", (9, 9, 9, 0)) == colour("P", 0, transparency=0) == [255] * 3
    assert colour("I;16", 999, transparency=999) == [255] * 3
    assert colour("I;16", 1000, transparency=999) == [4] * 3
    assert colour("LA", (0, 51)) == [204] * 3
    assert colour("L", 77) == colour("I;16", 77 * 257) == colour("F", 77 / 255, "TIFF") == [77] * 3
    assert colour("CMYK", (255, 0, 0, 0), "JPEG") == [0, 255, 255]
    assert colour("CMYK", (255, 0, 0, 0), "JPEG", icc_profile=b"broken") == [0, 255, 255]


def with_picture(cell):
    return {"messages": chat("<image>what"), "images": [cell]}


BAD = [
    (with_picture("gone.png"), r"cannot read the picture .*gone.png \(No such file"),
    (with_picture("cut.jpg"), "cut.jpg is truncated or damaged"),
    (with_picture("cut.png"), "cut.png is truncated or damaged"),
    (with_picture("page.png"), "page.png is damaged, or in none of the formats"),
    (with_picture("huge.ppm"), "huge.ppm is too large, with more than 80,000,000 pixels"),
    (with_picture("heavy.png"), "heavy.png has 268,435,457 bytes"),
    (with_picture("pipe.png"), "pipe.png is not a file"),
    (with_picture("thin.png"), "processor refuses a picture of 900 x 2"),
    (with_picture(None), "a picture must be a path"),
    (with_picture("data:image/png;base64,a"), "not valid base64"),
    (RECORD | {"images": NAMES[:1]}, r"has 1 picture\(s\) .* 2 placeholder"),
    (RECORD | {"images": None}, r"has 0 picture\(s\) .* 2 placeholder"),
    (with_picture("a.png") | {"images": NAMES}, r"has 2 picture\(s\) .* 1 placeholder"),
    (with_picture("a.png") | {"images": []}, r"has 0 picture\(s\) .* 1 placeholder"),
    (RECORD | {"messages": chat([text("what")])}, r"has 2 picture\(s\) .* 0 placeholder"),
    ({"messages": chat("<image>what")}, 'has the placeholder <image>, but no "images"'),
    ({"messages": chat("is <image> red")}, 'has the placeholder <image>, but no "images"'),
    ({"messages": chat([IMAGE | {"image": "a.png"}]), "images": NAMES[1:]}, "0 placeholder"),
    (with_picture("iVBOR" * 300), "if it is base64"),
    ({"text": "a <|image|>"}, r'has the placeholder <\|image\|>, but no "images"'),
    ({"text": "a cat", "image": "a.png"}, "pictures are read only in chats"),
    ({"messages": chat("a"), "videos": ["a.mp4"]}, "takes only text and pictures"),
    ({"messages": chat("<image>" * 80), "images": ["a.png"] * 80}, "Its pictures take 480"),
]


@pytest.mark.parametrize(("record", "message"), BAD)
def test_a_bad_record_is_refused_with_its_line(folder, record, message):
    for name, format in (("cut.jpg", "JPEG"), ("cut.png", "PNG")):
        (folder / name).write_bytes(saved(noise(64, 64), format)[:-700])
    (folder / "page.png").write_text("<html>Not found</html>")
    (folder / "huge.ppm").write_text("P6 9000 9000 255 ")
    with (folder / "heavy.png").open("wb") as file:
        file.truncate(picture_files.MOST_BYTES + 1)
    os.mkfifo(folder / "pipe.png")
    noise(900, 2).save(folder / "thin.png")
    with pytest.raises(InputError, match=f"data.jsonl, line 2: .*{message}"):
        read(folder, RECORD, record, RECORD)


def test_a_url_is_not_fetched(folder):
    handler = mock.Mock()
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        try:
            for record in (with_picture(url), {"messages": chat([IMAGE | {"url": url}])}):
                with pytest.raises(InputError, match=r"line 1: .* URL, and those are not fetched"):
                    read(folder, record)
        finally:
            server.shutdown()
    handler.assert_not_called()


def test_the_cache_follows_the_pictures(folder):
    path = write_records(folder / "data.jsonl", [RECORD])
    [before] = corpora(path)
    with mock.patch.object(picture_files, "decoded", side_effect=AssertionError):
        assert corpora(path)[0].summary == before.summary
    noise(24, 16, seed=1).save(folder / NAMES[0])
    with pytest.raises(InputError, match=r"a.png has changed"):
        before.pictures.image(1)
    [after] = corpora(path)
    assert after.summary.fingerprint != before.summary.fingerprint
    assert_is_as_the_processor_makes_it(after, folder)
    (folder / NAMES[1]).unlink()
    with pytest.raises(InputError, match="line 1: cannot read the picture"):
        corpora(path)


def test_records_that_differ_only_in_their_pictures_can_be_held_out_and_copies_cannot(folder):
    for number in range(8):
        noise(16, 16, seed=number // 2).save(folder / f"{number}.png")
    path = write_records(folder / "data.jsonl", (with_picture(f"{n}.png") for n in range(8)))
    trained, held_out = (
        pictures_in(corpus.take(range(len(corpus))), corpus.pictures)
        for corpus in corpora(path, Holdout(0.25, seed=0))
    )
    assert (len(trained), len(held_out), set(trained) & set(held_out)) == (6, 2, set())


def test_only_a_few_microbatches_are_decoded_ahead_and_in_the_background(folder):
    corpus, threads = read(folder, with_picture("a.png")), []
    started = threading.Semaphore(0)

    own = processor().pixels_of

    def noting(images):
        threads.append(threading.current_thread())
        started.release()
        return own(images)

    with mock.patch.object(processor(), "pixels_of", noting):
        prefetcher = Prefetcher(corpus.pictures, processor())
        requests = [prefetcher.request(corpus.take([0])) for _ in range(20)]
        for request in requests[:3]:
            request.take()
        assert all(started.acquire(timeout=60) for _ in range(AHEAD + 3))
        prefetcher.close()
    assert len(threads) == AHEAD + 3
    assert threading.current_thread() not in threads


def row_with(image_tokens, number, length=40):
    marks = [DOCUMENT_START | number, *[PICTURE | number] * image_tokens, LABELLED | number]
    return marks + [PADDING] * (length - len(marks))


def shares_of(rows, batching, size, ranks, length=40):
    batch = torch.tensor(rows).int()
    return [
        microbatches_for_rank(batch, batching, length, size, rank, ranks, 10.0)
        for rank in range(ranks)
    ]


def test_rows_are_dealt_so_that_ranks_wait_little():
    def image_tokens(counts, size):
        shares = shares_of(list(map(row_with, counts, range(99))), Batching.PACKED, size, 2)
        return [[int((rows & PICTURE != 0).sum()) for rows in share] for share in shares]

    assert image_tokens([30, 30, 20, 20, 10, 10, 0, 0], size=2) == [[30, 30], [30, 30]]
    assert image_tokens([30, 30, 0, 0], size=1) == [[30, 0], [30, 0]]
    assert image_tokens([30, 10, 10, 10], size=3) == [[30], [30]]


@pytest.mark.parametrize("batching", Batching.__members__.values())
def test_dealing_by_cost_loses_and_repeats_nothing(batching):
    draw = random.Random(0)
    for _ in range(200):
        size, ranks = draw.randint(1, 3), draw.randint(1, 4)
        counts = [draw.choice([0, 3, 9, 17, 38]) for _ in range(draw.randint(0, 8))] + [5]
        rows = list(map(row_with, counts, range(99)))
        shares = shares_of(rows, batching, size, ranks, length=20)
        assert len({len(share) for share in shares}) == 1
        pieces = [piece for share in shares for piece in share]
        assert all(len(piece) == 1 or piece.numel() <= 20 * size for piece in pieces)
        assert batching != Batching.PACKED or all(len(piece) <= size for piece in pieces)
        dealt = [one.tolist() for share in shares for piece in share for one in documents_in(piece)]
        assert sorted(filter(None, dealt)) == sorted(
            row[: n + 2] for row, n in zip(rows, counts, strict=True)
        )
