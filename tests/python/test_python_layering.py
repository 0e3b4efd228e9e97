"""A Python package imports only those of lower rows. See docs/architecture.md."""

import ast
import graphlib
import re
from collections import namedtuple
from pathlib import Path

import pytest
import torch
import transformers

PACKAGE = Path(__file__).parents[2] / "python" / "shardwise"
# Within a list, each may also import those before it.
ROWS = [
    ["_C", "errors", "_utils", "_compat", "native", "accelerator"],
    ["_distributed", "lifecycle", "_dtensor", "collectives", "shmem", "_nn", "_checks"],
    {"_fsdp", "_tensor_parallel", "_pipeline", "moe", "_optim", "offload", "_checkpoint", "debug"},
    {"_models", "_data"},
    ["_parallelize", "_planner", "checkpoint", "optim", "pipeline", "_api"],
    {"_train", "_attach"},
    ["_cli", "__init__", "__main__"],
]
HUGGING_FACE = {"transformers", "peft", "datasets", "huggingface_hub", "tokenizers", "accelerate"}
MAY_KNOW_HUGGING_FACE = {"_compat", "_models", "_data", "_attach"}

SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path.read_text()
    for path in PACKAGE.rglob("*.py")
}
MODULES = {name.removesuffix(".__init__") for name in SOURCES} | {"_C"}


def imports_in(text):
    """Also those within functions. A name that is taken from a module stands for the module."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                whole = f"{'.' * node.level}{node.module}.{alias.name}"
                is_module = whole.removeprefix("shardwise.") in MODULES
                yield whole if is_module else whole.rpartition(".")[0]


def own_imports_in(text):
    ours = (name.partition(".") for name in imports_in(text))
    return {rest or "__init__" for library, _, rest in ours if library in ("shardwise", "")}


def forbidden_imports(package, text):
    row = next(index for index, packages in enumerate(ROWS) if package in packages)
    beside = ROWS[row][: ROWS[row].index(package)] if isinstance(ROWS[row], list) else []
    allowed = {package, *beside}.union(*ROWS[:row])
    found = {name for name in own_imports_in(text) if name.partition(".")[0] not in allowed}
    if package not in MAY_KNOW_HUGGING_FACE:
        found |= {name for name in imports_in(text) if name.partition(".")[0] in HUGGING_FACE}
    return found


def test_packages_import_only_lower_rows():
    found = {name: forbidden_imports(name.split(".")[0], text) for name, text in SOURCES.items()}
    assert {name: imports for name, imports in found.items() if imports} == {}


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: own_imports_in(text) for name, text in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(SOURCES) / 2


def defined_in(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (ast.unparse(node.value) == "self")


def names_in(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node) if ast.unparse(node) == "torch._C" else node.attr
        elif isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
            if not names[0].startswith("shardwise"):
                yield from (f"other.{part}" for name in names for part in name.split("."))


def private_names_in(text):
    """Those that Shardwise does not define, or that the classes which it extends have too."""
    return {
        name
        for name in names_in(text)
        if re.fullmatch(r"(\w+\.)?_[a-zA-Z]\w*", name) and (name not in OURS or name in THEIRS)
    }


OURS = {
    name for module, text in SOURCES.items() if module != "_compat" for name in defined_in(text)
}
OURS |= {part for module in MODULES for part in module.split(".")} | {*dir(namedtuple("Any", ""))}
OURS |= {"_payload", "_url", "_around_conversion", "shardwise._C", "shardwise._api"}
OURS |= {"other._thread"}  # The standard library documents it.
OURS |= {name for text in SOURCES.values() for name in re.findall(r"\b_shardwise_\w+", text)}
THEIRS = {*dir(torch.nn.Module()), *dir(torch.optim.Optimizer), *dir(transformers.PreTrainedModel)}
THEIRS |= {*dir(transformers.Trainer)}


def test_only_one_module_has_the_private_names_of_other_libraries():
    found = {name: private_names_in(text) for name, text in SOURCES.items()}
    assert len(found.pop("_compat")) > 40
    assert {name: private for name, private in found.items() if private} == {}


@pytest.mark.parametrize(
    ("package", "line", "name"),
    [
        ("_fsdp", "from shardwise.moe import FusedExperts", "moe"),
        ("_nn", "def late():\n from shardwise._models import structure", "_models.structure"),
        ("_utils", "import shardwise as sw", "__init__"),
        ("_data", "from shardwise._train.recipe import Recipe", "_train.recipe"),
        ("_train", "from transformers.utils import logging", "transformers.utils"),
    ],
)
def test_the_check_catches_an_import(package, line, name):
    assert forbidden_imports(package, line) == {name}


@pytest.mark.parametrize(
    "line",
    [
        "module._parameters",
        "getattr(model, '_no_split_modules')",
        "from torch.utils._pytree import tree_map",
        "from torch.utils import _pytree",
        "torch._C.anything()",
        "def _apply(self): ...",
    ],
)
def test_the_check_catches_a_private_name(line):
    assert private_names_in(line)
