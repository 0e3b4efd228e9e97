"""`sw.accelerator` with no device, and with stand-ins for the vendors' modules."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import shardwise as sw
from shardwise import accelerator


def test_without_a_device_the_getters_raise():
    assert not accelerator.is_available()
    for getter in (accelerator.current_accelerator, accelerator.current_stream):
        with pytest.raises(sw.Error, match="no accelerator is available"):
            getter()
    with pytest.raises(sw.NativeUnavailableError, match="no device of type 'cuda'") as caught:
        sw.init_device_mesh("cuda", (1,))
    assert caught.value.code == "device_backend_unavailable"


def check_process_memory():
    def peak_after_reset():
        accelerator.reset_peak_memory_stats()
        return accelerator.max_memory_allocated() >> 20

    sw.fully_shard(torch.nn.Identity(), mesh=sw.init_device_mesh("cpu", (1,)))  # Caches memory.
    accelerator.empty_cache()
    start = peak_after_reset()
    tensors = [torch.ones(5 << 20) for _ in range(10)]
    tensors.clear()
    assert 180 < (accelerator.max_memory_allocated() >> 20) - start < 260
    accelerator.empty_cache()
    assert peak_after_reset() - start < 40


def test_without_a_device_the_memory_is_the_processes(ranks):
    ranks.run(1, check_process_memory)


def vendor(**functions):
    return SimpleNamespace(is_available=lambda: True, **functions)


def test_ascend_comes_before_cuda(monkeypatch):
    monkeypatch.setattr(torch, "cuda", vendor(current_stream=lambda *device: ("cuda", *device)))
    assert accelerator.current_accelerator() == torch.device("cuda")
    assert accelerator.current_stream(1) == ("cuda", 1)
    monkeypatch.setattr(torch, "npu", vendor(current_stream=lambda: "npu"), raising=False)
    assert accelerator.current_stream() == "npu"
    torch.npu.is_available = lambda: False
    assert accelerator.current_stream() == ("cuda",)


def test_missing_vendor_calls_degrade(monkeypatch):
    monkeypatch.setattr(torch, "xpu", vendor())
    accelerator.empty_cache()
    accelerator.reset_peak_memory_stats()
    assert accelerator.max_memory_allocated() == 0
    torch.xpu.memory_allocated = lambda: 7
    assert accelerator.max_memory_allocated() == 7
    with pytest.raises(sw.Error, match=r"torch\.xpu has no current_stream"):
        accelerator.current_stream()


def test_install_fills_in_only_what_torch_lacks(monkeypatch):
    own = torch.accelerator.is_available
    assert accelerator.install() == []
    monkeypatch.delattr(torch.accelerator, "empty_cache")
    assert accelerator.install() == ["empty_cache"]
    assert torch.accelerator.is_available is own

    monkeypatch.delattr(torch, "accelerator")
    monkeypatch.delitem(sys.modules, "torch.accelerator")
    assert len(accelerator.install()) == 6
    assert not sys.modules["torch.accelerator"].is_available()
    assert torch.accelerator.max_memory_allocated() > 0


ASCEND = """
import torch, types
torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", types.SimpleNamespace(is_available=lambda: True))
"""
SCRIPT = """
import sys, shardwise as sw
assert "torch_npu" not in sys.modules
print(sw.accelerator.is_available() and sw.accelerator.current_accelerator())
"""


@pytest.mark.parametrize(
    ("package", "expected", "warning"),
    [(ASCEND, "npu", ""), ("raise OSError('no libhccl.so')", "False", "no libhccl.so")],
    ids=["working", "broken"],
)
def test_torch_npu_is_imported_only_when_needed(tmp_path, package, expected, warning):
    (tmp_path / "torch_npu.py").write_text(package)
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout.strip() == expected, result.stderr
    assert warning in result.stderr


def test_a_torch_that_failed_to_import_is_not_tried_again(tmp_path):
    (tmp_path / "torch.py").write_text("print('importing'); raise OSError('no libhccl.so')")
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout == "importing\nFalse\n"
    assert "no libhccl.so" in result.stderr
