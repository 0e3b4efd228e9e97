import pytest

from shardwise._train.recipe_file import load_recipe
from shardwise.errors import InputError

MINIMAL = "model: {name: org/model}\ndata: {path: corpus.jsonl}\noutput: runs/a\n"


def load(tmp_path, text, *overrides, encoding="utf-8"):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(text.encode(encoding))
    return load_recipe(path, overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_defaults_paths_and_overrides(tmp_path, monkeypatch, encoding):
    monkeypatch.chdir("/")
    text = MINIMAL + (
        "optimizer: {name: adamw, lr: 1e-3}\r\n"
        "parallel: {shard: auto, tensor: 1, context: 1, pipeline: 1, schedule: 1f1b, expert: 1}\n"
        "memory: {recompute: false, activation_budget: null}\n"
        "train:\n"
    )
    recipe = load(tmp_path, text, "--train.steps=3", "--output=007", encoding=encoding)
    assert (recipe.model.name, recipe.data.path) == ("org/model", tmp_path / "corpus.jsonl")
    assert (recipe.optimizer.lr, recipe.train.steps, recipe.train.global_batch) == (1e-3, 3, 8)
    assert str(recipe.output) == "/007"


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("train: {step: 3}", "unknown key train.step; did you mean train.steps?"),
        ("train: {lr: 3}", "did you mean optimizer.lr?"),
        ("optimiser: {lr: 3}", "did you mean optimizer.lr?"),
        ("train: {steps: 0}", "train.steps should be greater than or equal to 1, got 0"),
        ("train: {steps: yes}", "train.steps should be a valid integer"),
        ("train: {steps: 2.5}", "train.steps should be a valid integer"),
        ("optimizer: {lr: .inf}", "optimizer.lr should be a valid number"),
        ("optimizer: {lr: inf}", "optimizer.lr should be a finite number"),
        ("optimizer: {schedule: step}", "'cosine', 'linear' or 'wsd', got 'step'"),
        ("optimizer: {warmup: 1.5}", "a whole number of steps, or a fraction below 1, got 1.5"),
        ("optimizer: {betas: 0.9}", "optimizer.betas should be a list of two numbers, such as"),
        ("optimizer: {betas: [0.9, 1]}", "optimizer.betas should be less than 1, got 1"),
        ("optimizer: {eps: 0}", "optimizer.eps should be greater than 0"),
        ("optimizer: {lr: 1e-4, min_lr: 0.1}", "min_lr (0.1) is above optimizer.lr (0.0001)"),
        ("export: {which: best}", "export.which: best needs data.eval_path or data.eval_fraction"),
        ("export: {dtype: int8}", "export.dtype should be 'float32', 'bfloat16' or 'float16'"),
        ("data.eval_fraction: 5", "data.eval_fraction should be less than 1, got 5"),
        ("data.eval_fraction: 0.1\ndata.eval_path: a", "or data.eval_fraction, not both"),
        ("data.eval_path: [{path: a, weight: 2}, b]", "data.eval_path takes no weight"),
        ("data.eval_path: [a, {path: b, weight: 0}]", "item 2: weight should be greater than 0"),
        ("data.eval_path: [{path: a, type: alpaca}]", "unknown key type in data.eval_path; an"),
        ("data.eval_path: [{weight: 1}]", "each item of data.eval_path must be a path, or have"),
        ("data.eval_path: []", "data.eval_path is empty"),
        ("data.limit: 0", "data.limit should be greater than or equal to 1"),
        ("model.init: random\nmodel.lora: {}", "model.lora freezes the weights, but model.init is"),
        ("train: {steps: 1:30}", "train.steps should be a valid integer"),
        ("train: {steps: !!bool x}", "line 4 is not valid YAML: a recipe takes no tags"),
        (
            "train: {steps: 9}\ntrain.steps: 5",
            "line 5 is not valid YAML: 'train.steps' is given twice",
        ),
        ("train: {steps: 5, epochs: 2}", "train.epochs or train.steps, not both"),
        ("train: {epochs: 0}", "train.epochs should be greater than 0"),
        ("train: {global_batch: 1000000000}", "less than or equal to 65536, got 1000000000"),
        ("train: {global_batch: 9999}\ndata.seq_len: 99999", "must be at most 268,435,456"),
        ("data.columns: {promt: a}", "data.columns should give the file's name for text or"),
        ("data.seq_len: Auto", "got 'Auto'; it may also be 'auto'"),
        ("train: {steps: {a: 1}}", "unknown key train.steps.a; did you mean train.steps?"),
        ("data.special_tokens: [[a]]", "an item of a list, must be one word or number"),
        ("train: 5", "train must hold keys"),
        ("train: {eval_every: 5}", "train.eval_every needs data.eval_path"),
        ("output: twice", "line 4 is not valid YAML: 'output' is given twice"),
        ("train: {steps: 3", "is not valid YAML"),
        ("parallel: {schedule: 2f2b}", "parallel.schedule should be gpipe, 1f1b, interleaved or"),
        ("checkpoint: {keep: 0}", "line 4: checkpoint.keep should be greater than or equal to 1"),
        ("memory: {activation_budget: lots}", "memory.activation_budget 'lots' is not a size"),
    ],
)
def test_a_bad_recipe_names_the_key_and_the_fix(tmp_path, extra, message):
    with pytest.raises(InputError) as caught:
        load(tmp_path, MINIMAL + extra)
    assert message in str(caught.value)


def test_required_keys_and_bad_overrides(tmp_path):
    with pytest.raises(InputError, match=r"model.name is required\n  data.path is required"):
        load(tmp_path, "output: x")
    with pytest.raises(InputError, match=r"model\.lora\.rank should be greater"):
        load(tmp_path, MINIMAL, "--model.lora.rank=0")
    with pytest.raises(InputError, match=r"did you mean model\.lora\.rank"):
        load(tmp_path, MINIMAL, "--model.lora={rnk: 4}")
    with pytest.raises(InputError, match=r"--section\.key=value"):
        load(tmp_path, MINIMAL, "--train.steps")


def test_an_override_of_the_runs_length_replaces_the_other_key(tmp_path):
    def length(text, *overrides):
        train = load(tmp_path, MINIMAL + text, *overrides).train
        return train.epochs, train.steps

    assert length("") == length("train: {steps: 5}", "--train.steps=null") == (1, None)
    assert length("train: {steps: 5}", "--train.epochs=0.5") == (0.5, None)
    assert length("train: {epochs: 2}", "--train.steps=5") == (None, 5)
    with pytest.raises(InputError, match="not both"):
        length("", "--train.steps=5", "--train.epochs=2")


def test_columns_are_named_in_the_file_and_in_overrides(tmp_path):
    recipe = load(tmp_path, MINIMAL + "data.columns: {text: 007}", "--data.columns.label=null")
    assert recipe.data.columns == {"text": "007", "label": None}


def test_sources_are_listed_in_the_file_and_in_overrides(tmp_path, monkeypatch):
    monkeypatch.chdir("/")
    text = MINIMAL.replace("corpus.jsonl", "[007, {Path: a/b, weight: 2, columns: {Text: Body}}]")
    first, second = load(tmp_path, text).data.path
    assert (first.path, first.weight) == (tmp_path / "007", None)
    assert (str(second.path), second.weight, second.columns) == ("a/b", 2, {"text": "Body"})
    recipe = load(
        tmp_path, text + "data.eval_path: c", "--data.path=[a, b]", "--data.eval_fraction=.1"
    )
    assert ([str(one.path) for one in recipe.data.path], recipe.data.eval_path) == (
        ["/a", "/b"],
        None,
    )
    assert str(load(tmp_path, text, "--data.path=[ab].txt").data.path) == "/[ab].txt"
    with pytest.raises(InputError, match=r"model\.revision is for the hub"):
        load(tmp_path, text, "--model.name=/", "--model.revision=v1")


def test_numbers_keep_their_values(tmp_path):
    text = "train: {seed: 9007199254740993, steps: 1_000, clip: ~}\noptimizer: {lr: 3.3e-5}\n"
    recipe = load(tmp_path, MINIMAL + text + "data.seq_len: 64\nmemory: {recompute: yes}")
    assert (recipe.train.seed, recipe.train.steps, recipe.train.clip) == (2**53 + 1, 1000, None)
    assert (recipe.optimizer.lr, recipe.data.seq_len, recipe.memory.recompute) == (3.3e-5, 64, True)


def test_merged_keys_and_other_spellings_of_numbers(tmp_path):
    text = "train: {<<: [{steps: 3, seed: 0x10}, {seed: 1}], steps: 1.0e+3}\n"
    recipe = load(tmp_path, MINIMAL + text + "memory: {activation_budget: 1_000}")
    assert (recipe.train.steps, recipe.train.seed) == (1000, 16)
    assert recipe.memory.activation_budget == 1000


@pytest.mark.parametrize("text", ["", "words", "[a]", "{}"])
def test_a_file_without_keys_is_no_recipe(tmp_path, text):
    with pytest.raises(InputError, match="must have the keys model, data and output"):
        load(tmp_path, text)


def test_what_looks_like_something_else_stays_text(tmp_path):
    text = "Model: {name: NA, lora: {targets: [on, 1]}}\r\n\r\nDATA: {Path: no}\r\noutput: 007\r\n"
    recipe = load(tmp_path, text + "train: {steps: 010}")
    assert (recipe.model.name, recipe.model.lora.targets) == ("NA", ["on", "1"])
    assert (recipe.data.path.name, recipe.output.name, recipe.train.steps) == ("no", "007", 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# caf\xe9", "line 4 is not UTF-8"),
        ("#" * 70_000, "larger than 64 KiB"),
        ("train: " + "[" * 30_000, "line 4 .* nested more than 16 deep"),
        ("train: &a {steps: *a}", "contains itself"),
        (
            "a0: &a0 x\n"
            + "".join(f"a{n + 1}: &a{n + 1} {{b: *a{n}, c: *a{n}, d: *a{n}}}\n" for n in range(12)),
            "more than 10,000 values",
        ),
        ("a: [" + "b," * 10_000 + "]", "line 4 .* more than 10,000 values"),
        ("train:\n\tsteps: 3", "line 5 is not valid YAML"),
        ("train:\n  steps: 3;", "line 5: train.steps should be a valid integer"),
    ],
    ids=range(8),
)
def test_limits_and_lines(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, MINIMAL + text, encoding="cp1252")


def test_a_name_on_the_hub_is_no_path(tmp_path):
    (tmp_path / "here").mkdir()
    for name, is_path in [("a/b", 0), ("a/b.v2:c:d", 0), ("a/b.csv", 1), ("here/b", 1), ("a/*", 1)]:
        recipe = load(tmp_path, MINIMAL.replace("corpus.jsonl", f'"{name}"'))
        assert recipe.data.path.is_absolute() == is_path


def test_lora_is_switched_on_and_off(tmp_path):
    text = MINIMAL.replace("org/model", "org/model, lora: {rank: 4}")
    assert load(tmp_path, text, "--model.lora.dropout=0.1").model.lora.rank == 4
    assert load(tmp_path, text, "--model.lora=null").model.lora is None
    assert load(tmp_path, MINIMAL, "--model.lora={}").model.lora.rank == 8


def test_a_layout_that_does_not_fit_is_refused_with_those_that_do(tmp_path):
    parallel = load(tmp_path, MINIMAL, "--parallel.tensor=4").parallel
    assert parallel.sizes(8) == {
        "pipeline": 1,
        "replicate": 1,
        "shard": 2,
        "context": 1,
        "tensor": 4,
    }
    with pytest.raises(InputError) as caught:
        parallel.sizes(6)
    assert "--nproc 4, or choose {shard: 1, tensor: 6} or {shard: 2, tensor: 3}" in str(
        caught.value
    )
