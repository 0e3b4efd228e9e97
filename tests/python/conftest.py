import contextlib
import functools
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
import yaml

import devices
import simulated_device
from rank_pool import RankPool

# The ranks' server is a new interpreter, which must find the test modules too.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)

pytest.register_assert_rewrite("training")

# For the trainer's tokens alone: the hub's cache stays where it is.
os.environ.setdefault(
    "HF_HOME", f"{os.environ.get('XDG_CACHE_HOME') or Path.home() / '.cache'}/huggingface"
)
_CACHE = tempfile.TemporaryDirectory(prefix="shardwise-tests-")
os.environ["XDG_CACHE_HOME"] = _CACHE.name
os.environ["HF_MODULES_CACHE"] = f"{_CACHE.name}/modules"


def pytest_addoption(parser):
    parser.addoption(
        "--device", default="sim", choices=["sim", "cuda"], help="the accelerator to test"
    )
    parser.addoption("--ranks", type=int, default=2, choices=[1, 2], help="how many have it")


def pytest_itemcollected(item):
    if "device_type" in item.fixturenames:
        item.add_marker("accelerator")


def pytest_configure(config):
    if config.getoption("--device") != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def ranks():
    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def recipe_path(tmp_path_factory):
    from training import make_project

    return make_project(tmp_path_factory.mktemp("project"))


@pytest.fixture
def project(recipe_path, tmp_path):
    """A recipe of its own, for a GPT-2 with dropout."""
    from training import RECIPE

    for name in ("train.jsonl", "eval.txt"):
        shutil.copy(recipe_path.parent / name, tmp_path)
    config = shutil.copytree(recipe_path.parent / "gpt2", tmp_path / "gpt2") / "config.json"
    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.2)
    config.write_text(json.dumps(json.loads(config.read_text()) | dropout))
    changes = {"model": {"name": "gpt2", "dtype": "float32"}, "checkpoint": {"every": 2}}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(RECIPE | changes))
    return tmp_path / "recipe.yaml"


@pytest.fixture
def two_hosts():
    """Network namespaces joined by a cable, with the addresses 10.0.0.1 and 10.0.0.2."""
    names = [f"shardwise-{os.getpid()}-{host}" for host in range(2)]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True, capture_output=True)

    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                ip(f"netns add {name}")
                cleanup.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        except (FileNotFoundError, subprocess.CalledProcessError):
            pytest.skip("making network namespaces needs root and iproute2")
        for host, name in enumerate(names):
            ip(f"-n {name} address add 10.0.0.{host + 1}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names


@pytest.fixture(params=["pooled", "gathered", "kept", "gloo"])
def every_way(request, ranks):
    """Runs `function(options_for_fully_shard, *args)` under each way of getting whole weights."""
    options = {
        "pooled": request.param == "pooled",
        "reshard_after_forward": request.param != "kept",
    }
    backend = "gloo" if request.param == "gloo" else "shardwise"
    return lambda size, function, *args: ranks.run(size, function, options, *args, backend=backend)


@pytest.fixture(scope="session")
def device_type(request):
    name = request.config.getoption("--device")
    if name == "cuda":
        assert torch.cuda.is_available(), "there is no CUDA device"
    elif not simulated_device.is_built():
        pytest.skip("the simulated device is not built; run `make test`")
    return name


@pytest.fixture(scope="session")
def device_ranks(request):
    return request.config.getoption("--ranks")


@pytest.fixture(scope="session")
def on_device(device_type, device_ranks):
    """Runs `function(*args)` on ranks that have the device."""
    pool = RankPool(prepare=functools.partial(devices.claim, device_type))
    backend = f"cpu:shardwise,{device_type}:{devices.BACKENDS[device_type]}"

    def run(function, *args, ranks=device_ranks, **options):
        return pool.run(ranks, function, *args, **{"backend": backend} | options)

    yield run
    pool.close()


@pytest.fixture
def needs_two_ranks(device_ranks):
    if device_ranks < 2:
        pytest.skip("it is about what happens between ranks")


@pytest.fixture
def on_simulated(device_type, on_device):
    if device_type != simulated_device.NAME:
        pytest.skip("only the simulated device can show this")
    return on_device
