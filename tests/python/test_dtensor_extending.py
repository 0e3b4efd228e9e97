"""Custom rules, local_map, and the tools that show what happens."""

import pytest
import torch
from torch.testing import assert_close

import shardwise as sw
from shardwise import Partial, Replicate, Shard, StridedShard


def check_custom_rule():
    @torch.library.custom_op("shardwise_test::project", mutates_args=())
    def project(x: torch.Tensor, weight: torch.Tensor, scale: float) -> torch.Tensor:
        return x @ weight.t() * scale

    x, weight = torch.randn(2, 5, 3), torch.randn(7, 3)
    spread = [sw.distribute_tensor(one, placements=[Shard(-1)]) for one in (x, weight)]
    assert sw.debug.explain(project, *spread, 2.0).fallbacks == ["shardwise_test::project"]
    sw.register_rule(project, "...k,nk->...n")
    found = sw.debug.explain(project, *spread, 2.0)
    assert (found.fallbacks, found.result.placements) == ([], (Partial(),))
    assert_close(found.result.full_tensor(), project(x, weight, 2.0))

    with pytest.raises(ValueError, match="needs 2 input and 1 output"):
        sw.register_rule(project, "mk->mk")
    with pytest.raises(ValueError, match="mk;nk"):
        sw.register_rule(project, "mk;nk")
    with pytest.raises(TypeError, match="expected a custom op"):
        sw.register_rule(torch.relu, "a->a")


def test_a_custom_op_follows_its_rule(ranks):
    ranks.run(2, check_custom_rule)


def check_local_map():
    def layer(x, up, down, scale):
        assert type(x) is torch.Tensor
        return (x @ up).relu() @ down * scale

    plain = [torch.randn(shape, requires_grad=True) for shape in [(4, 3), (3, 5), (5, 2)]]
    expected = layer(*plain, 2)
    expected.square().sum().backward()

    spread = [sw.distribute_tensor(one, placements=[Shard(0)]) for one in plain]
    wanted = [[Replicate()], [Shard(1)], [Shard(0)], None]
    y = sw.local_map(layer, [Partial()], wanted)(*spread, 2)
    y.square().sum().backward()
    assert_close(y.full_tensor(), expected)
    for ours, theirs in zip(spread, plain, strict=True):
        assert_close(ours.grad.full_tensor(), theirs.grad)

    with pytest.raises(ValueError, match="placements for 3 of 4 arguments"):
        sw.local_map(layer, [Partial()], wanted[:3])(*spread, 2)


def test_local_map_gives_the_values_and_gradients_of_the_whole(ranks):
    ranks.run(2, check_local_map)


def show():
    x = sw.ones(4, 6, placements=[Shard(0)])
    strided = sw.ones(6, 1, placements=[StridedShard(0, 2)])
    explanation = sw.debug.explain(lambda: (x.t() @ x).cummax(0)[0] + x.cummin(0)[0].sum())
    return str(explanation), sw.debug.visualize_sharding(strided)


def test_explain_and_visualize_sharding(ranks):
    explanation, picture = ranks.run(2, show)[0]
    rows = [" ".join(row.split()) for row in explanation.splitlines()]
    assert "aten::mm ab,bc->ac (6, 4) S(1); (4, 6) S(0) (6, 6) P(sum) 0" in rows
    assert "aten::cummin fallback (4, 6) S(0) -> R (4, 6) R; (4, 6) R 48" in rows
    assert rows[-1] == "Fell back to gathering: aten::cummin (1 call(s))"
    assert picture.splitlines()[1:] == [
        "dim 0    dim 1  held by",
        "0:2 3:5  0:1    rank 0",
        "2:3 5:6  0:1    rank 1",
    ]
