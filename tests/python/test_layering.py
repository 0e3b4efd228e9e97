"""A folder includes only folders of lower rows. See docs/architecture.md."""

import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src" / "shardwise"
ROWS = [
    {"layout", "shm", "transport", "plan", "kernels", "recovery"},
    {"comm", "ops", "cpu", "autograd", "device", "compat"},
    {"dtensor"},
    {"fsdp", "optim", "moe", "pipeline", "offload", "nn", "checkpoint", "debug"},
]
SAME_ROW = {
    "transport": {"shm", "kernels"},
    "recovery": {"shm", "kernels"},
    "shm": {"kernels"},
    "plan": {"layout", "kernels"},
    "comm": {"autograd", "device", "compat"},
    "ops": {"cpu", "autograd", "device", "compat"},
    "cpu": {"device", "compat"},
    "autograd": {"compat"},
    "device": {"compat"},
}


def violations(folder, text):
    row = next(index for index, folders in enumerate(ROWS) if folder in folders)
    allowed = {folder}.union(SAME_ROW.get(folder, ()), *ROWS[:row])
    for quote, header in re.findall(r'^\s*#\s*include\s*([<"])(.*?)[>"]', text, re.MULTILINE):
        parts = header.split("/")
        if parts[0] == "shardwise" or quote == '"':
            is_allowed = parts[0] == "shardwise" and parts[1] in allowed and ".." not in parts
        else:
            is_python = re.search("python|pybind", header, re.IGNORECASE)
            is_torch = parts[0] in ("torch", "ATen", "c10", "caffe2")
            is_allowed = not is_python and not (is_torch and row == 0)
        if not is_allowed:
            yield header


def test_the_library_keeps_to_its_layers():
    files = [path for path in SOURCE.rglob("*") if path.is_file()]
    assert files
    found = {
        str(path): list(violations(path.relative_to(SOURCE).parts[0], path.read_text()))
        for path in files
    }
    assert {path: headers for path, headers in found.items() if headers} == {}


@pytest.mark.parametrize(
    ("folder", "include"),
    [
        ("layout", "<c10/util/Exception.h>"),
        ("kernels", '"shardwise/shm/errors.h"'),
        ("shm", '"shardwise/transport/network.h"'),
        ("fsdp", '"shardwise/optim/clip.h"'),
        ("comm", '"../dtensor/impl.h"'),
        ("dtensor", "<torch/csrc/utils/pybind.h>"),
    ],
)
def test_the_check_catches(folder, include):
    assert list(violations(folder, f"#include {include}\n")) == [include[1:-1]]
