import pytest

from shardwise._train.documents import read_documents
from shardwise._train.problems import InputError
from shardwise._train.recipe_file import load_recipe

MINIMAL = "model: {name: org/model}\ndata: {path: corpus.jsonl}\noutput: runs/a\n"


def load(tmp_path, text, *overrides, encoding="utf-8"):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(text.encode(encoding))
    return load_recipe(path, overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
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
        ("train: {steps: yes}", "train.steps should be a number, got True"),
        ("train: {steps: 2.5}", "train.steps should be a valid integer"),
        ("optimizer: {lr: .inf}", "optimizer.lr should be a finite number"),
        ("optimizer: {schedule: linear}", "'constant' or 'cosine', got 'linear'"),
        ("train: 5", "train must hold keys"),
        ("train: {eval_every: 5}", "train.eval_every needs data.eval_path"),
        ("output: twice", "line 4 is not valid YAML: 'output' is given twice"),
        ("train: {steps: 3", "is not valid YAML"),
        ("parallel: {tensor: 2}", "tensor parallelism, which this version lacks"),
        ("checkpoint: {every: 100}", "checkpoints, which this version lacks"),
        ("memory: {activation_budget: 512MiB}", "activation offload"),
    ],
)
def test_a_bad_recipe_names_the_key_and_the_fix(tmp_path, extra, message):
    with pytest.raises(InputError) as caught:
        load(tmp_path, MINIMAL + extra)
    assert message in str(caught.value)


def test_required_keys_and_bad_overrides(tmp_path):
    with pytest.raises(InputError, match=r"model.name is required\n  data.path is required"):
        load(tmp_path, "output: x")
    with pytest.raises(InputError, match="LoRA"):
        load(tmp_path, MINIMAL, "--model.lora.rank=8")
    with pytest.raises(InputError, match=r"--section\.key=value"):
        load(tmp_path, MINIMAL, "--train.steps")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_documents_as_people_save_them(tmp_path, encoding):
    (tmp_path / "a.jsonl").write_bytes(
        '{"text": "é\u2028"}\r\n\r\n{"text": "007"}'.encode(encoding)
    )
    (tmp_path / "a.txt").write_bytes("é\r\n\r\n007".encode(encoding))
    assert list(read_documents(tmp_path / "a.jsonl")) == ["é\u2028", "007"]
    assert list(read_documents(tmp_path / "a.txt")) == ["é\n\n007"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{text: 1}", "line 2 is not JSON"),
        (b'{"body": "x"}', r"line 2 must be an object with the key \"text\", got the keys \['body"),
        (b'{"text": null}', "line 2: .* must be a string"),
        (b'{"text": "caf\xe9"}', "line 2 is not UTF-8"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, line, message):
    path = tmp_path / "a.jsonl"
    path.write_bytes(b'{"text": "fine"}\n' + line)
    with pytest.raises(InputError, match=message):
        list(read_documents(path))
