"""Copies of the real package and payload, damaged in each way."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shardwise as sw

RELEASE = torch.__version__.partition("+")[0]


class Copy:
    def __init__(self, folder):
        self.folder = folder
        package = folder / "shardwise"
        shutil.copytree(
            Path(sw.__file__).parent, package, ignore=shutil.ignore_patterns("_payload")
        )
        self.payload = shutil.copytree(sw.native.build_info()["payload"], package / "_payload")
        self.core = next(self.payload.glob("*/libshardwise.so"))
        # An editable install has a finder of its own, which would come first.
        (folder / "sitecustomize.py").write_text(
            "import sys\n"
            "sys.meta_path[:] = [f for f in sys.meta_path if 'ScikitBuild' not in type(f).__name__]"
        )

    def edit(self, change):
        path = self.payload / "manifest.json"
        manifest = json.loads(path.read_text())
        change(manifest, manifest["variants"][0])
        path.write_text(json.dumps(manifest))

    def python(self, *arguments, **environment):
        environment = os.environ | {"PYTHONPATH": str(self.folder)} | environment
        return subprocess.run(
            [sys.executable, *arguments],
            env=environment,
            capture_output=True,
            text=True,
            timeout=200,
        )

    def output_of(self, script, **environment):
        result = self.python("-c", script, **environment)
        assert result.returncode == 0, result.stderr
        return result.stdout


@pytest.fixture
def copy(tmp_path):
    return Copy(tmp_path)


def flip_a_byte(copy):
    content = bytearray(copy.core.read_bytes())
    content[len(content) // 2] ^= 1
    copy.core.write_bytes(content)


def replace_with_no_library(copy):
    copy.core.write_bytes(b"text")
    digest = hashlib.sha256(b"text").hexdigest()
    copy.edit(lambda _, variant: variant["libraries"]["core"].update(sha256=digest))


def fake_torch(source):
    return lambda copy: (copy.folder / "torch.py").write_text(source)


def editing(change):
    return lambda copy: copy.edit(change)


DAMAGES = {
    "flipped byte": (flip_a_byte, "payload_corrupt", "libshardwise.so is corrupt: its SHA-256"),
    "missing file": (lambda c: c.core.unlink(), "payload_missing", "libshardwise.so is missing"),
    "no payload": (lambda c: shutil.rmtree(c.payload), "payload_missing", "no manifest.json"),
    "broken JSON": (
        lambda c: (c.payload / "manifest.json").write_text('{"schema'),
        "payload_corrupt",
        "not a valid manifest",
    ),
    "wrong version": (
        editing(lambda _, variant: variant.update(torch="2.0.1")),
        "abi_mismatch",
        f"built for torch 2.0.1, but torch {torch.__version__} is running",
    ),
    "wrong C++ ABI": (
        editing(lambda _, variant: variant.update(cxx11_abi=False)),
        "abi_mismatch",
        "another C++ ABI",
    ),
    "wrong Python": (
        editing(lambda manifest, _: manifest.update(python_abi="cpython-39")),
        "abi_mismatch",
        "packaged: cpython-39 on",
    ),
    "no library": (replace_with_no_library, "load_failed", "libshardwise.so"),
    "broken torch": (
        fake_torch("raise OSError('no libcudnn.so')"),
        "torch_import_failed",
        "libcudnn",
    ),
    "broken device package": (
        fake_torch(
            "raise RuntimeError('Failed to load the backend extension: torch_npu') "
            "from OSError('no libhccl.so')"
        ),
        "device_backend_unavailable",
        "no libhccl.so",
    ),
}

FIRST_USE = """
import shardwise as sw
assert sw.accelerator.__all__ and "libshardwise" not in open("/proc/self/maps").read()
for use in (lambda: sw.fully_shard, lambda: exec("from shardwise import optim")):
    try:
        use()
    except sw.NativeUnavailableError as error:
        assert sw.native.build_info()["error"] == {"code": error.code, "message": str(error)}
        print(error.code, error)
"""


@pytest.mark.parametrize("name", DAMAGES)
def test_importing_never_raises_and_each_use_explains(copy, name):
    damage, code, problem = DAMAGES[name]
    damage(copy)
    output = copy.output_of(FIRST_USE)
    assert output.count(f"{code} shardwise cannot run: ") == 2
    assert problem in output
    assert f"running:  {sys.implementation.cache_tag} on " in output
    assert f", torch {RELEASE}" in output
    assert any(command in output for command in ("pip install", "make build", "export TORCH_"))


def test_importing_a_submodule_explains_too(copy):
    flip_a_byte(copy)
    script = """
import shardwise as sw
for name in "checkpoint collectives debug lifecycle moe offload optim pipeline shmem".split():
    try:
        __import__(f"shardwise.{name}")
    except sw.NativeUnavailableError as error:
        print(error.code)
"""
    assert copy.output_of(script) == "payload_corrupt\n" * 9


def test_a_missing_torch_can_be_retried_from_many_threads(copy):
    script = """
import sys
from concurrent.futures import ThreadPoolExecutor
sys.modules["torch"] = None
import shardwise as sw
try:
    sw.Shard
except sw.NativeUnavailableError as error:
    print(error.code, str(error).splitlines()[-1].split("-m ")[1], sw.accelerator.is_available())
del sys.modules["torch"]
def use(module):
    __import__(f"shardwise{module}")
    return sw.DTensor
with ThreadPoolExecutor(4) as pool:
    print(len(set(pool.map(use, ["", ".optim", ".debug", ""]))), sw.Shard(0).dim)
"""
    assert copy.output_of(script) == f"torch_missing pip install torch=={RELEASE}` False\n1 0\n"


def test_a_failure_halfway_through_registration_is_final(copy):
    script = """
import torch.distributed as dist
register = dist.Backend.register_backend
dist.Backend.register_backend = lambda *_, **__: 1 / 0
import shardwise as sw
dist.Backend.register_backend = register
for name in ("fully_shard", "optim", "fully_shard"):
    try:
        getattr(sw, name)
    except sw.NativeUnavailableError as error:
        print(error.code, "ZeroDivisionError" in str(error), "restart" in str(error))
"""
    assert copy.output_of(script) == "earlier_initialisation_failed True True\n" * 3


def test_one_variant_is_chosen_and_its_symbols_stay_private(copy):
    def add_variant(manifest, variant):
        absent = {"path": "absent/lib.so", "sha256": "0" * 64}
        other = variant | {"torch": "2.0.1", "libraries": {"core": absent, "extension": absent}}
        manifest["variants"] = [other, variant | {"torch": f"{RELEASE}+other"}]

    copy.edit(add_variant)
    (copy.folder / "libshardwise.so").write_text("a library of the same name")
    script = """
import ctypes, os, sys, torch
sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
import shardwise as sw
assert sys.getdlopenflags() & os.RTLD_GLOBAL
info = sw.native.build_info()
core = ctypes.CDLL(f"{info['payload']}/{info['loaded']['libraries']['core']['path']}")
symbol = "_ZN9shardwise16cache_cpu_memoryEv"
print(info["loaded"]["torch"], hasattr(core, symbol), hasattr(ctypes.CDLL(None), symbol))
"""
    output = copy.output_of(script, LD_LIBRARY_PATH=str(copy.folder))
    assert output == f"{RELEASE}+other True False\n"


def test_ascends_versions_are_read_without_importing_them(copy):
    (copy.folder / "torch_npu-2.7.1.dist-info").mkdir()
    (copy.folder / "torch_npu-2.7.1.dist-info/METADATA").write_text(
        "Name: torch-npu\nVersion: 2.7.1"
    )
    (copy.folder / "opp").mkdir()
    (copy.folder / "opp/version.info").write_bytes(b"\xff\nVersion=8.2.RC1\n")
    fake_torch("raise OSError('the first error')")(copy)
    output = copy.output_of(FIRST_USE, ASCEND_HOME_PATH=str(copy.folder))
    assert "the first error" in output
    assert "torch_npu 2.7.1, CANN 8.2.RC1" in output


def test_the_doctor_passes_a_sound_install(copy):
    result = copy.python("-m", "shardwise", "doctor", "--json", SHARDWISE_DIRECT_READS="0")
    findings = json.loads(result.stdout)
    assert (result.returncode, findings["error"], findings["self_test"]["error"]) == (0, None, None)
    assert findings["loaded"] == findings["packaged"]["variants"][0]
    assert findings["loaded"]["compiler"]
    assert findings["vector_instructions"] in ("AVX-512", "AVX2", "SSE2", "NEON")
    assert (findings["shared_memory"]["ok"], findings["direct_reads"]) == (True, False)


def test_the_doctor_reports_a_failed_self_test_and_a_broken_payload(copy):
    result = copy.python("-m", "shardwise", "doctor")
    assert (result.returncode, result.stdout.splitlines()[-1].split()[-1]) == (0, "passed")
    (copy.folder / "shardwise/_cli/doctor/self_test.py").write_text("raise SystemExit('no luck')")
    result = copy.python("-m", "shardwise", "doctor")
    assert result.returncode == 1
    assert "ended with code 1: no luck" in result.stdout
    flip_a_byte(copy)
    result = copy.python("-m", "shardwise", "doctor")
    assert (result.returncode, result.stderr) == (1, "")
    assert "[payload_corrupt]" in result.stdout
    assert "shared memory        works" in result.stdout


def test_one_process_needs_no_launcher():
    script = """
import torch, shardwise as sw
layer = sw.fully_shard(torch.nn.Linear(2, 3), mesh=sw.init_device_mesh("cpu", (1,)))
layer(torch.ones(2)).sum().backward()
print(torch.distributed.get_backend(), layer.bias.grad.tolist())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (
        0,
        "shardwise [1.0, 1.0, 1.0]\n",
        "",
    )
