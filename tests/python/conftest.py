import os
from pathlib import Path

import pytest

from rank_pool import RankPool

# The ranks' server is a new interpreter, which must find the test modules too.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)


@pytest.fixture(scope="session")
def ranks():
    pool = RankPool()
    yield pool
    pool.close()
