"""Vision-language models in the trainer, against stock transformers on each record alone."""

import contextlib
import functools
import io
import json
import os
import shutil
from unittest import mock

import pytest
import torch
import transformers
from peft import PeftModel

import shardwise as sw
from family_sweep import stock_metrics
from model_folders import losses_of, stored_in
from picture_chats import inputs_of, mean_loss, records_of, reopened, write_project, write_records
from shardwise._C import Batching
from shardwise._cli.main import main
from shardwise._models.pipeline_parts import Parts
from shardwise._train import preparation
from shardwise._train.recipe_file import load_recipe
from shardwise._train.trainer import Trainer
from training import metrics_of, printed_by, refusal, train, train_on_own_device
from vision_models import NAMED_FAMILIES, TEMPLATE, tiny_processor, tiny_vision_model

LAYOUTS = {
    "one rank": (1, "{}"),
    "FSDP": (2, "{}"),
    "tensor": (2, "{tensor: 2}"),
    "pipeline": (2, "{pipeline: 2}"),
}
# The families of each pair follow each other and are built alike, so they share the layouts.
PAIRED = () if os.environ.get("EVERY_LAYOUT") else ("smolvlm", "idefics3", "qwen2_5_vl", "qwen3_vl")
FAMILY_LAYOUTS = [
    (family, layout)
    for row, family in enumerate(NAMED_FAMILIES)
    for column, layout in enumerate(LAYOUTS)
    if family not in PAIRED or (row + column) % 2 == 0
]
ENCODER = ("vision_tower", "vision_model", "visual")


def is_of_encoder(name):
    return any(f".{part}." in f".{name}" for part in ENCODER) and "merger" not in name


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    @functools.cache
    def written(family):
        return write_project(tmp_path_factory.mktemp(family), family).parent

    return written


@pytest.fixture
def recipe(project, tmp_path):
    def loaded(family, *overrides, output="out"):
        return load_recipe(
            project(family) / "recipe.yaml", [f"--output={tmp_path / output}", *overrides]
        )

    return loaded


stock = functools.cache(stock_metrics)


def train_and_tell_batching(recipe):
    with mock.patch.object(Trainer, "probe", autospec=True, side_effect=Trainer.probe) as probe:
        printed_by(recipe)
    return probe.call_args.args[0].batching


def assert_first_step_is(expected, recipe):
    line = metrics_of(recipe.output)[0]
    assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert line["loss"] == pytest.approx(expected["loss"], rel=1e-5)


@pytest.mark.parametrize(("family", "layout"), FAMILY_LAYOUTS)
def test_a_family_trains_as_stock_does_and_resumes_bit_for_bit(
    ranks, project, recipe, family, layout
):
    size, parallel = LAYOUTS[layout]
    options = (
        f"--parallel={parallel}",
        "--model.freeze=[]",
        "--train.epochs=2",
        "--train.eval_every=1",
    )
    # The first step takes the first epoch, and no more.
    rows = rows_in(ranks, project(family))
    options += f"--train.global_batch={rows}", "--checkpoint.every=1"
    whole, resumed = (recipe(family, *options, output=name) for name in ("whole", "resumed"))
    # In a packed row, transformers looks Gemma 3's pictures up in the wrong columns.
    batching = Batching.PADDED if family == "gemma3" else Batching.PACKED
    assert ranks.run(size, train_and_tell_batching, whole) == [batching] * size
    assert_first_step_is(stock(project(family)), whole)

    first = min((whole.output / "checkpoints").iterdir())
    shutil.copytree(first, resumed.output / "checkpoints" / first.name)
    assert "resume  from step 1" in ranks.run(size, printed_by, resumed)[0]
    ours, theirs = (stored_in(one.output / "model") for one in (resumed, whole))
    assert ours.keys() == theirs.keys() == stored_in(project(family) / "model").keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)
    with torch.no_grad():
        exported = mean_loss(reopened(whole.output / "model"), project(family), "eval").item()
    assert exported == pytest.approx(metrics_of(whole.output)[1]["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_it_does_on_an_accelerator_too(on_device, project, recipe, family):
    pytest.importorskip("torchvision")
    own = recipe(family, "--model.freeze=[]", "--model.compile=false")
    on_device(train_on_own_device, own)
    assert_first_step_is(stock(project(family)), own)


def dry_run(recipe, ranks=1):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        preparation.dry_run(recipe, ranks, "cpu")
    return out.getvalue()


@functools.cache
def rows_in(ranks, folder):
    [shown] = ranks.run(1, dry_run, load_recipe(folder / "recipe.yaml"))
    return int(shown.split(" documents in ")[1].split()[0])


@pytest.mark.parametrize(
    ("family", "freeze", "is_frozen", "size", "options"),
    [
        ("qwen2_5_vl", "auto", is_of_encoder, 1, ["--memory.recompute=true"]),
        ("llava", "[vision, language]", lambda n: "projector" not in n, 3, []),
        (
            "llava",
            "[vision, language]",
            lambda n: "projector" not in n,
            4,
            ["--parallel.pipeline=2"],
        ),
        (
            "idefics3",
            "[projector, 'layers.[01].mlp']",
            lambda n: "connector" in n or ".0.mlp" in n or ".1.mlp" in n,
            4,
            ["--parallel={tensor: 2, sequence: true, pooled: false}"],
        ),
        # Its second stage has a block that gets more of the pictures, and so has the encoder too.
        ("qwen3_vl", "[]", lambda _: False, 2, ["--parallel={pipeline: 2, schedule: zbv}"]),
        ("qwen3_vl", "[]", lambda _: False, 2, ["--parallel.context=2"]),
        ("gemma3", "[]", lambda _: False, 3, ["--parallel.context=3"]),  # Its keys go round a ring.
        ("qwen3_vl_moe", "auto", is_of_encoder, 2, ["--parallel.expert=2"]),
        ("qwen3_5", "auto", is_of_encoder, 1, []),  # It has another class for text alone.
    ],
)
def test_what_is_frozen_stays_and_the_rest_learns_with_ranks_that_have_no_picture(
    ranks, project, recipe, family, freeze, is_frozen, size, options
):
    own = recipe(family, f"--model.freeze={freeze}", "--train.micro_batch=1", *options)
    ranks.run(size, printed_by, own)
    assert_first_step_is(stock_metrics(project(family), is_frozen=is_frozen), own)
    before, after = reopened(project(family) / "model"), reopened(own.output / "model")
    for name, weight in before.named_parameters():
        assert not is_frozen(name) or torch.equal(weight, after.get_parameter(name))


def backward_through_encoder(recipe):
    seen = []

    def note(module, _args, output):
        if type(module).__name__.endswith("CLIPEncoderLayer"):
            seen.append(output.requires_grad)

    with torch.nn.modules.module.register_module_forward_hook(note):
        printed_by(recipe)
    return set(seen)


def test_a_frozen_encoder_has_no_backward_even_with_recomputation(ranks, recipe):
    own = recipe("llava", "--memory.recompute=true")
    assert ranks.run(1, backward_through_encoder, own) == [{False}]


@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_a_model_for_pictures_trains_on_text_alone(ranks, project, recipe, tmp_path, family):
    records = [record for record in records_of("train") if not record["images"]]
    path = write_records(tmp_path / "text.jsonl", records)
    own = recipe(family, f"--data.path={path}", "--data.eval_path=null")
    assert ranks.run(2, train_and_tell_batching, own) == [Batching.PACKED] * 2
    expected = mean_loss(reopened(project(family) / "model"), tmp_path, None, records).item()
    assert_first_step_is({"loss": expected}, own)


@pytest.mark.parametrize(
    ("family", "size", "options", "adapts_encoder"),
    [
        ("llava", 2, ["--model.lora.targets=[q_proj]"], False),
        ("qwen3_vl", 2, ["--model.lora={}", "--parallel.pipeline=2"], False),
        ("idefics3", 2, ["--model.lora={}", "--model.freeze=[]", "--parallel.tensor=2"], True),
        ("gemma3", 1, ["--model.lora={}", "--model.quantize=int8"], False),
    ],
)
def test_adapters_leave_a_frozen_encoder_out(
    ranks, project, recipe, family, size, options, adapts_encoder
):
    own = recipe(family, "--train.epochs=2", *options)
    ranks.run(size, printed_by, own)
    folder, close = project(family), 2e-2 if own.model.quantize else 1e-5
    assert any(map(is_of_encoder, stored_in(own.output / "adapter"))) == adapts_encoder
    adapted = PeftModel.from_pretrained(reopened(folder / "model"), own.output / "adapter")
    with torch.no_grad():
        before = mean_loss(reopened(folder / "model"), folder, "eval").item()
        losses = [
            mean_loss(m, folder, "eval").item() for m in (adapted, reopened(own.output / "model"))
        ]
    assert losses == pytest.approx([metrics_of(own.output)[-1]["eval_loss"]] * 2, rel=close)
    assert losses[0] < before - 1e-3


def test_the_description_tells_the_parts_apart_at_equal_depths():
    processor = tiny_processor("qwen3_vl")
    found = sw.describe(tiny_vision_model("qwen3_vl", processor, vision_config={"depth": 4}))
    assert found.decoder == "model.language_model.layers"
    assert found.vision.encoders == ["model.visual"]
    assert found.vision.projectors == ["model.visual.merger", "model.visual.deepstack_merger_list"]
    assert (found.vision.patch_values, found.vision.deepstack) == (2 * 3 * 4 * 4, 2)


def test_the_encoders_work_counts_when_stages_are_cut(ranks, tmp_path):
    path = write_project(tmp_path, "llava", text_config={"num_hidden_layers": 12})

    def first_stage(*options):
        recipe = load_recipe(path, ["--parallel.pipeline=2", *options])
        return int(ranks.run(1, dry_run, recipe, 2)[0].split("blocks 0 to ")[1].split(",")[0]) + 1

    text = write_records(tmp_path / "text.jsonl", [{"text": "a"}])
    assert first_stage("--model.freeze=[]") < first_stage(f"--data.path={text}")
    model = reopened(tmp_path / "model")
    parts = Parts.of(model, sw.describe(model))
    sizes = [len(parts.even_stages([0, 1], share)[0]) for share in (0, 0.5, 2)]
    assert sizes[0] - 3 == sizes[1] > sizes[2] == 1


def test_the_dry_run_shows_the_pictures(ranks, project, recipe):
    lines = ranks.run(1, dry_run, recipe("qwen2_5_vl"))[0].splitlines()
    at = lines.index(
        f"picture {project('qwen2_5_vl')}/pictures/train-2-0.png: 9 x 31 pixels, 4 tokens"
    )
    assert lines[at + 1].endswith("train-2-1.png: 16 x 16 pixels, 4 tokens")
    assert json.loads(lines[at - 1]).count("<|vision_start|><|image|><|vision_end|>") == 2


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--model.freeze=[visoin]", "has no such part; did you mean vision"),
        ("--model.freeze=[vision, projector, language]", "leaves no weight to train"),
        ("--model.lora.targets=[out_proj]", "model.freeze covers all such layers"),
        ("--model.processor={do_resise: false}", "did you mean do_resize"),
        ("--model.processor={do_resize: maybe}", "must be true or false"),
        ("--model.processor={crop_size: {height: 8, width: 8}}", "check any model.processor"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_on_every_rank(ranks, recipe, option, message):
    first, second = ranks.run(2, refusal, recipe("llava", option))
    assert message in first == second


def test_a_family_with_a_class_for_text_keeps_to_the_one_that_it_began_with(
    ranks, project, recipe, tmp_path, capsys
):
    text = write_records(tmp_path / "text.jsonl", [{"text": "a cat"}])
    options = f"--data.path={text}", "--model.lora={}", "--model.freeze=vision"
    alone, longer = (*options, "--data.eval_path=null"), "--train.epochs=2"
    ranks.run(1, printed_by, recipe("qwen3_5", *alone))
    [message] = ranks.run(1, refusal, recipe("qwen3_5", *options, longer))
    assert "began on text alone" in message
    picture = project("qwen3_5") / "pictures/eval-0-0.png"
    assert main(["chat", str(tmp_path / "out/adapter"), "--prompt=a", f"--image={picture}"]) == 2
    assert "Qwen3_5ForCausalLM, which takes no pictures" in capsys.readouterr().err

    ranks.run(1, printed_by, recipe("qwen3_5", *options, output="both"))
    [printed] = ranks.run(1, printed_by, recipe("qwen3_5", *alone, longer, output="both"))
    assert "resume  from step 1" in printed


def test_adapters_keep_their_processor_when_they_go_on_with_text(ranks, recipe, tmp_path):
    first = recipe("qwen2_5_vl", "--model.lora={}", "--model.processor.max_pixels=256")
    text = write_records(tmp_path / "text.jsonl", [{"text": "a cat"}])
    options = f"--model.name={first.output}/adapter", f"--data.path={text}", "--data.eval_path=null"
    ranks.run(1, printed_by, first)
    ranks.run(1, printed_by, second := recipe("qwen2_5_vl", *options, output="second"))
    arguments = first.output, tmp_path / "again", f"--tokenizer={first.model.name}"
    assert main(["export", *map(str, arguments)]) == 0
    for folder in (second.output / "model", tmp_path / "again"):
        processor = transformers.AutoProcessor.from_pretrained(folder)
        assert processor.image_processor.size["longest_edge"] == 256


def refusal_after_moving(picture, recipe):
    def moving(trainer, *arguments, step=Trainer.step):
        if stepping.call_count == 2 and torch.distributed.get_rank() == 0:
            picture.rename(picture.with_suffix(".moved"))
        return step(trainer, *arguments)

    with mock.patch.object(Trainer, "step", autospec=True, side_effect=moving) as stepping:
        return refusal(recipe)


@pytest.mark.parametrize("name", ["train-0-0.png", "eval-0-0.png"])
def test_a_picture_that_goes_missing_in_a_run_costs_no_step(ranks, tmp_path, name):
    path, picture = write_project(tmp_path, "llava"), tmp_path / "pictures" / name
    options = "--train.epochs=6", "--train.eval_every=2"
    whole, cut = (load_recipe(path, [*options, f"--output={tmp_path / one}"]) for one in "ab")
    ranks.run(2, printed_by, whole)
    first, second = ranks.run(2, refusal_after_moving, picture, cut)
    assert f"{picture} can no longer be read" in first == second
    picture.with_suffix(".moved").rename(picture)
    resumed = f"resume  from step {len(metrics_of(cut.output))},"
    assert resumed in ranks.run(2, printed_by, cut)[0]
    assert losses_of(cut) == losses_of(whole)


def test_the_export_keeps_the_processors_settings_and_chats_about_a_picture(
    ranks, project, recipe, tmp_path, capsys
):
    folder = project("idefics3")
    records = [record for record in records_of("train") if len(record["images"]) == 1][:2]
    for record, answer in zip(records, ("red", "blue"), strict=True):
        record["messages"][0]["content"][1]["text"], record["messages"][1]["content"] = (
            "what",
            answer,
        )
        record["images"] = [str(folder / record["images"][0])]
    options = (
        "--model.processor.do_image_splitting=false",
        "--train.steps=60",
        "--optimizer.lr=5e-3",
    )
    path = write_records(tmp_path / "two.jsonl", records)
    own = recipe("idefics3", f"--data.path={path}", "--train.global_batch=1", *options)
    ranks.run(1, train, own)

    processor = transformers.AutoProcessor.from_pretrained(own.output / "model")
    assert inputs_of(processor, records[0], folder)["pixel_values"].shape[:2] == (1, 1)
    assert processor.chat_template == TEMPLATE.replace("PICTURE", "<image>")
    for record in records:
        assert main(["chat", str(own.output), "--prompt=what", "--image", *record["images"]]) == 0
        assert capsys.readouterr().out == record["messages"][1]["content"] + "\n"
    assert main(["chat", str(own.output), "--prompt=what", "--image=gone.png"]) == 2
    assert "--image: cannot read the picture gone.png" in capsys.readouterr().err
