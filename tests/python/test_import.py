import subprocess
import sys

import pytest

SCRIPT = """
import sys, types
{damage}
import shardwise as sw
try:
    sw.fully_shard
except sw.NativeUnavailableError as error:
    print(error.code, error)
"""


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        ("sys.modules['torch'] = None", "torch_missing shardwise needs torch"),
        (
            "sys.modules['shardwise._build'] = types.SimpleNamespace(TORCH_VERSION='2.0.1')",
            "abi_mismatch shardwise was built for torch 2.0.1, but torch",
        ),
        ("sys.modules['shardwise._C'] = None", "load_failed shardwise's compiled core failed"),
    ],
)
def test_importing_never_raises_and_the_first_use_explains(damage, expected):
    command = [sys.executable, "-c", SCRIPT.format(damage=damage)]
    assert subprocess.check_output(command, text=True).startswith(expected)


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
