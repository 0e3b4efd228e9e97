import bz2
import csv
import gzip
import io
import json
import lzma
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tokenizers import processors
from transformers import LlamaTokenizer

from shardwise._C import ID_BITS, LABELLED, shuffled
from shardwise._data import building, cache, json_files
from shardwise._data.files import skipped_files
from shardwise._data.settings import Data
from shardwise.errors import InputError
from training import corpus_of, documents_in, rows_of, small_tokenizer

TEXTS = ["NA", "007", 'café, "two"; €\nlines', "null", "1e3", " spaced "]
END = "<|endoftext|>"
TURNS = (
    "{% for m in messages %}<{{ m.role }}>{{ THOUGHT }}{{ m.content }}<|endoftext|>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CHAT = [
    {"role": role, "content": content}
    for role, content in [("user", "yes"), ("assistant", "yes"), ("user", "?"), ("assistant", "no")]
]


@pytest.fixture
def tokenizer():
    return small_tokenizer()


def read(path, tokenizer, **settings):
    return rows_of(path, Data(path=path, **{"seq_len": 200} | settings), tokenizer)


def texts_in(rows, tokenizer):
    return [tokenizer.decode(document & ID_BITS) for document in documents_in(rows)]


def labels_in(rows, tokenizer):
    return tokenizer.decode(rows[rows & LABELLED != 0] & ID_BITS)


def lines(key="text", texts=TEXTS):
    return "".join(json.dumps({key: text}, ensure_ascii=False) + "\n" for text in texts)


def table(header=("id", "text"), **dialect):
    out = io.StringIO()
    rows = ([n, text][-len(header) :] for n, text in enumerate(TEXTS))
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *rows])
    return out.getvalue()


def windows(text):
    return text.replace("\n", "\r\n")


RECORDS = [{"text": text} for text in TEXTS]
FORMS = {
    "plain.jsonl": lines().encode(),
    "MARKED.JSONL": windows("\n" + lines("Text ").replace("\n", "\n\n")).encode("utf-8-sig"),
    "joined.ndjson": b"".join(lines(texts=[text]).encode("utf-8-sig") for text in TEXTS),
    "wide.jsonl": lines().encode("utf-16"),
    "big-endian.jsonl": ("\ufeff" + lines()).encode("utf-16-be"),
    "widest.jsonl": lines().encode("utf-32"),
    "widest.csv": ("\ufeff" + table()).encode("utf-32-be"),
    "packed.json.xz": lzma.compress(lines().encode("utf-8-sig")),
    "joined.JSONL.GZIP": b"".join(gzip.compress(lines(texts=[text]).encode()) for text in TEXTS),
    "unnamed.jsonl": gzip.compress(lines().encode()),
    "packed.jsonl.gz": gzip.compress(lines().encode("utf-16")),
    "packed.csv.bz2": bz2.compress(table().encode(), compresslevel=1),
    "array.json": json.dumps(RECORDS, indent=2).encode(),
    "array.jsonl": json.dumps(RECORDS).encode(),
    "lines.json": lines().encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}).encode(),
    "plain.csv": table().encode(),
    "joined.csv": table().replace("\n3,", "\n\ufeffid,text\n3,").encode("utf-8-sig"),
    "typed.csv": table().replace("id,", ",").replace("\n1,", "\ntext,").encode(),
    "one-column.csv": table(["text"], delimiter=";").encode(),
    "mac.csv": table(quoting=csv.QUOTE_ALL).replace("\n", "\r").encode(),
    "excel.csv": windows(
        f"sep=;\nMy text, 2024;\n;\n{table(['ID', 'TEXT'], delimiter=';')};\n\n"
    ).encode("utf-8-sig"),
    "excel.tsv": windows(table(delimiter="\t")).encode("utf-16"),
}


@pytest.mark.parametrize("name", FORMS)
def test_files_as_people_save_them_give_the_same_tokens(tmp_path, tokenizer, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert texts_in(read(tmp_path / name, tokenizer), tokenizer) == [text + END for text in TEXTS]


def test_so_do_columns_folders_globs_the_hub_and_a_named_encoding(tmp_path, tokenizer):
    root = tmp_path / "a [b]"
    dataset = datasets.Dataset.from_dict({"Text": TEXTS, "id": range(6)})
    dataset.save_to_disk(root / "saved")
    (root / "parts" / "more").mkdir(parents=True)
    dataset.select(range(3)).to_parquet(root / "parts" / "a.parquet")
    (root / "parts" / "more" / "b.jsonl").write_text(lines(texts=TEXTS[3:]))
    for other in ("README.md", "._a.parquet", "picture.png"):
        (root / "parts" / other).write_text("not data")
    assert skipped_files(root / "parts", lambda _file: False) == [root / "parts" / "picture.png"]
    (root / "ansi.csv").write_bytes(table().encode("cp1252"))

    with mock.patch("datasets.load_dataset", return_value=dataset.to_iterable_dataset()) as hub:
        found = [read(Path("owner/name:small:test"), tokenizer)]
    hub.assert_called_once_with("owner/name", "small", split="test", streaming=True)
    found += [read(root / name, tokenizer) for name in ("saved", "parts", "parts/**/[ab].*")]
    found.append(read(root / "ansi.csv", tokenizer, encoding="cp1252"))
    for rows in found:
        assert texts_in(rows, tokenizer) == [text + END for text in TEXTS]


GOOD = b'{"text": "fine"}\n'
BAD = [
    ("a.jsonl", GOOD + b"{text: 1}\n" + GOOD, "line 2 is not JSON"),
    ("a.jsonl", GOOD * 9000 + b'{"text": "cut"\n' + GOOD * 2, "line 9001 is not JSON"),
    (
        "a.jsonl",
        GOOD + b'{"body": "x"}',
        r'line 2: the record has the columns "body", .* \{text: body\}',
    ),
    ("a.jsonl", GOOD + b'{"text": null}', "line 2: .* must be a string, got None"),
    ("a.jsonl", GOOD + b'{"text": "\\ud83d"}', "line 2: .* half a character"),
    ("a.jsonl", GOOD + b'{"text": "caf\xe9"}', "line 2 is not UTF-8 .* data.encoding"),
    ("a.jsonl", GOOD + b'{"text": "a", "Text": "b"}', "line 2: two keys"),
    ("a.jsonl", GOOD + b'{"text": "' + b"a" * (17 << 20), "line 2: .* more than 16,777,216"),
    ("a.jsonl", GOOD + b'{"a":' * 40 + b"1" + b"}" * 40, "line 2: .* more than 32 deep"),
    ("a.jsonl", GOOD + b"[" * 1_000_000, "line 2: .* more than 32 deep"),
    ("a.jsonl", json.dumps({"messages": CHAT}).encode(), "line 1: .* model.chat_template"),
    ("a.jsonl", b'{"messages": [{"from": "a"}]}', 'line 1: "messages" must be a list such as'),
    ("a.json", b'[\n{"text": "a"},\n{"text": "b"}', "line 3 is not JSON"),
    ("a.txt", "a\nb".encode("utf-16-le"), "line 1 is not UTF-8"),
    ("a.json", b'{"text": "a"}\n{"text":\n"b', r"line 2 is not JSON \(the file ends in line 3"),
    ("a.txt", "a\nb\nc".encode("utf-16")[:-1], "line 3 is not UTF-16"),
    ("a.txt.gz", GOOD, "cannot read .*Not a gzipped file"),
    ("a.txt.xz", lzma.compress(GOOD * 99)[:-9], "cannot read"),
    ("a.csv", b'text\n"' + (b"a" * 999 + b"\n") * 17_000, "line 2 has a quote .* too long a cell"),
    ("a.txt.gz", gzip.compress(GOOD * 99)[:-9], "cannot read"),
    ("a.csv", b"id,body\n1,a\n", r'no header .* the columns "id", "body", .* \{text: body\}'),
    ("a.csv", b"Text\n\nid;text\n1;a\n", "line 1 and line 3 both look like the header"),
    ("a.csv", b"Type:,Text\ntext,label\na,b\n", "line 1 and line 2 both look like the header"),
    ("a.csv", b'id,text\n1,"a\nb"\n2,c,d\n', "line 4 has 3 cell"),
    ("a.csv", b'title\nid,text\n1,"a\n2,b\n', "line 3 has a quote"),
    ("a.csv", b"text\n" + b"a" * (17 << 20), "line 2: .* more than 16,777,216"),
    ("a.csv", b"prompt,completion,n\na,b,1\nTotal,,1\n", "line 3 has the prompt 'Total' and no"),
    ("a.parquet", GOOD, "cannot read"),
    ("a.xlsx", GOOD, "cannot be read"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=range(len(BAD)))
def test_a_bad_file_is_named_with_its_line_and_cause(tmp_path, tokenizer, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as caught:
        read(tmp_path / name, tokenizer)
    assert str(tmp_path / name) in str(caught.value)


def test_json_is_read_alike_wherever_its_blocks_end():
    values = [{"a": ["\U0001f600\n", -float("inf"), 10**30, 1.25e-7, None], "b": {}}, "text"]
    text = f"{json.dumps(values[0], indent=1)}\n\n{json.dumps(values)} "
    expected = [("a, line 1", values[0]), *(("a, line 12", value) for value in values)]
    for cut in range(1, len(text)):
        assert list(json_files.values_of(Path("a"), iter([text[:cut], text[cut:]]))) == expected


def test_those_who_wait_for_the_cache_get_its_refusal_without_reading(tmp_path, tokenizer):
    (path := tmp_path / "a.txt").write_text("one")
    started = threading.Event()

    def refuse(*_arguments):
        started.set()
        time.sleep(1)
        raise InputError("bad data")

    with (
        mock.patch.object(cache, "_write", side_effect=refuse) as spy,
        ThreadPoolExecutor() as pool,
    ):
        first = pool.submit(read, path, small_tokenizer())
        started.wait(60)
        with pytest.raises(InputError, match="bad data"):
            read(path, tokenizer)
    assert (str(first.exception()), spy.call_count) == ("bad data", 1)
    assert texts_in(read(path, tokenizer), tokenizer) == [f"one{END}"]


@pytest.mark.parametrize("thought", ["''", "'<think>' if loop.last and loop.index is even else ''"])
def test_the_loss_is_on_replies_only(tmp_path, tokenizer, thought):
    tokenizer.chat_template = TURNS.replace("THOUGHT", thought)
    thought = "<think>" * (thought != "''")
    for record, text, labels in [
        ({"prompt": "Q: a?", "completion": " b"}, f"Q: a? b{END}", f" b{END}"),
        ({"messages": CHAT, "text": "ignored"}, None, f"yes{END}{thought}no{END}"),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, None, f"{thought}no{END}"),
    ]:
        (tmp_path / "a.json").write_text(json.dumps(record))
        rows = read(tmp_path / "a.json", tokenizer)
        assert texts_in(rows, tokenizer) == [
            text or tokenizer.apply_chat_template(CHAT, tokenize=False)
        ]
        assert labels_in(rows, tokenizer) == labels


def test_a_template_may_move_the_system_message(tmp_path, tokenizer):
    tokenizer.chat_template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}["
        "{{ messages[0].content if loop.revindex <= 2 }}{{ m.content }}]"
        "{% else %}{{ m.content }}<|endoftext|>{% endif %}{% endfor %}"
    )
    system = {"role": "system", "content": "!"}
    (tmp_path / "a.json").write_text(json.dumps({"messages": [system, *CHAT]}))
    rows = read(tmp_path / "a.json", tokenizer)
    assert texts_in(rows, tokenizer) == [f"[yes]yes{END}[!?]no{END}"]
    assert labels_in(rows, tokenizer) == f"yes{END}no{END}"


def test_tools_reach_the_template_from_every_format(tmp_path, tokenizer):
    tokenizer.chat_template = "{{ tools | tojson }}" + TURNS.replace("THOUGHT", "''")
    tools = [{"name": "a"}, {"name": "b", "about": "c"}]
    record = {"prompt": CHAT[:3], "completion": CHAT[3:], "Tools": tools}
    (tmp_path / "a.json").write_text(json.dumps(record))
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([record, map(json.dumps, record.values())])
    expected = tokenizer.apply_chat_template(CHAT, tools=tools, tokenize=False)
    assert texts_in(read(tmp_path, tokenizer, seq_len=400), tokenizer) == [expected] * 3


def test_a_reply_stays_in_the_row_of_its_prompt(tmp_path, tokenizer):
    pairs = [("?" * (n % 13 + 1), "!" * (n % 5 + 1)) for n in range(500)] + [("?" * 70, "!")]
    (tmp_path / "a.tsv").write_text("prompt\tcompletion\n" + "\n".join(map("\t".join, pairs)))
    rows = read(tmp_path / "a.tsv", tokenizer, seq_len=32)
    expected = [prompt + reply + END for prompt, reply in pairs]
    assert sorted(texts_in(rows, tokenizer)) == sorted(expected)
    assert (rows >= 0).sum() > 0.9 * 32 * len(rows)


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_long_text_has_the_tokens_of_the_whole(tmp_path, tokenizer, kind):
    text = "\n".join(topics.values()).strip()
    if kind == "pieces":
        tokenizer = LlamaTokenizer().train_new_from_iterator(text.split(), 500, show_progress=False)
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
        )
    (tmp_path / "a.txt").write_bytes(windows(f" \n{text}\n\t\n").encode("utf-16"))
    rows = read(tmp_path / "a.txt", tokenizer, seq_len=10**6)
    assert (rows[rows >= 0] & ID_BITS).tolist() == [*tokenizer.encode(text), tokenizer.eos_token_id]


def test_tokens_are_cached_until_the_file_or_tokenizer_changes(tmp_path, tokenizer):
    path = tmp_path / "a.txt"
    path.write_text("one")
    with mock.patch.object(building, "Encoder", wraps=building.Encoder) as spy:
        assert torch.equal(read(path, tokenizer), read(path, small_tokenizer()))
        assert spy.call_count == 1
        path.write_text("other")
        assert texts_in(read(path, tokenizer), tokenizer) == [f"other{END}"]
        tokenizer.add_tokens(["other"])
        assert int((read(path, tokenizer) >= 0).sum()) == 2


@pytest.mark.parametrize("suffix", ["json", "csv", "txt"])
def test_pythons_memory_does_not_grow_with_the_corpus(tmp_path, tokenizer, suffix):
    peaks = []
    for count in (300, 1200):
        texts = ["some words " * 90] * count
        path = tmp_path / f"{count}.{suffix}"
        path.write_text(json.dumps(texts) if suffix == "json" else "\n".join(["text", *texts]))
        tracemalloc.start()
        corpus_of(path, Data(path=path), tokenizer)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2**19


@pytest.mark.parametrize("rows", [1, 2, 17, 1000])
def test_each_epoch_has_each_row_once(rows):
    orders = [
        [shuffled(e * rows + n, rows, seed) for n in range(rows)]
        for e, seed in [(0, 0), (1, 0), (0, 1)]
    ]
    assert all(sorted(order) == list(range(rows)) for order in orders)
    assert rows < 3 or orders[1] != orders[0] != orders[2]


def test_the_order_is_the_one_that_saved_runs_resume_in():
    assert [shuffled(at, 10, 0) for at in range(13)] == [2, 7, 1, 4, 3, 5, 6, 8, 9, 0, 1, 6, 7]
    assert shuffled(3 * 10**12, 10**12 + 1, 7) == 630_821_489_824
