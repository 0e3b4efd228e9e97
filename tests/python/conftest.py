import os
from pathlib import Path

import pytest

from rank_pool import RankPool

# The ranks' server is a new interpreter, which must find the test modules too.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)


def pytest_addoption(parser):
    parser.addoption(
        "--device", default="sim", choices=["sim", "cuda"], help="the accelerator to test"
    )


@pytest.fixture(scope="session")
def ranks():
    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture(params=["pooled", "gathered", "kept", "gloo"])
def every_way(request, ranks):
    """Runs `function(options_for_fully_shard, *args)` under each way of getting whole weights."""
    options = {
        "pooled": request.param == "pooled",
        "reshard_after_forward": request.param != "kept",
    }
    backend = "gloo" if request.param == "gloo" else "shardwise"
    return lambda size, function, *args: ranks.run(size, function, options, *args, backend=backend)
