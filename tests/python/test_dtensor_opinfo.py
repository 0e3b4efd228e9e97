"""A seeded slice of what `make opinfo` runs."""

import math
import random

import pytest

import opinfo

OPS_PER_MESH = 30


def check_slice(shape):
    names = sorted(opinfo.database().keys() - opinfo.REFUSED)
    return opinfo.check_ops(shape, random.Random(str(shape)).sample(names, OPS_PER_MESH))


@pytest.mark.parametrize("shape", opinfo.MESHES, ids=str)
def test_pytorchs_own_samples_give_the_plain_values_and_gradients(ranks, shape):
    verdicts = ranks.run(math.prod(shape), check_slice, shape)[0]
    assert {name: v for name, v in verdicts.items() if v[0] in ("wrong", "refused")} == {}
    assert sum(kind == "rule" for kind, _ in verdicts.values()) >= OPS_PER_MESH // 3
