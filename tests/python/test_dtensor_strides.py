"""No value, gradient or collective depends on how a rank's shard lies in memory."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

import shardwise as sw
from shardwise import DTensor, Partial, Replicate, Shard

PLACEMENTS = [Shard(0), Shard(1), Replicate(), Partial()]


def spread(tensor, placement):
    return sw.distribute_tensor(tensor, placements=[placement])


def by_columns(tensor):
    return tensor.mT.contiguous().mT


def with_gaps(tensor):
    return torch.stack([tensor, tensor + 7], -1)[..., 0]


def collectives_of(function):
    with sw.debug.CommDebugMode() as mode:
        function()
    return mode.get_total_counts()


def check_layer_norm_backward_on_slices_of_its_statistics():
    plain, weight, gradient = torch.randn(4, 5, 6), torch.randn(6), torch.randn(4, 5, 6)

    def gradients(x, weight, gradient):
        inputs = x.requires_grad_(), weight.requires_grad_()
        return torch.autograd.grad(F.layer_norm(x, (6,), weight), inputs, gradient)

    expected = gradients(plain.clone(), weight.clone(), gradient)
    for of_input, of_gradient in itertools.product(PLACEMENTS, repeat=2):
        actual = gradients(
            spread(plain, of_input), spread(weight, Replicate()), spread(gradient, of_gradient)
        )
        assert_close([one.full_tensor() for one in actual], list(expected))


def check_from_local_on_shards_that_lie_differently():
    plain = torch.randn(5, 6)  # The last rank has one row, which shows no order.
    lay_out = [torch.clone, by_columns, with_gaps]
    for placement, shift, shape in itertools.product(PLACEMENTS[:3], range(3), [None, (5, 6)]):
        local = lay_out[(dist.get_rank() + shift) % 3](spread(plain, placement).to_local())
        x = DTensor.from_local(local, placements=[placement], shape=shape)
        assert len(set(sw.lifecycle.exchange(x.stride()))) == 1
        assert_close(x.t().reshape(3, 10).full_tensor(), plain.t().reshape(3, 10))

        flat = x.view(-1)
        flat[4:].mul_(2)
        x.add_(1)
        expected = torch.cat([plain.view(-1)[:4], 2 * plain.view(-1)[4:]]) + 1
        assert_close(flat.full_tensor(), expected)
        assert_close(local, spread(expected.view(5, 6), placement).to_local())


def check_the_strides_of_from_local():
    local = by_columns(spread(torch.randn(5, 6), Shard(0)).to_local())
    for options, strides, collectives in [
        ({}, (1, 5), 1),
        ({"shape": (5, 6)}, (6, 1), 0),
        ({"shape": (5, 6), "stride": (1, 5)}, (1, 5), 0),
    ]:

        def make(options=options):
            return DTensor.from_local(local, placements=[Shard(0)], **options)

        assert make().stride() == strides
        assert make().to_local().data_ptr() == local.data_ptr()
        assert collectives_of(make) == collectives
    with pytest.raises(ValueError, match=r"needs as many strides, got \(1,?\)"):
        DTensor.from_local(local, placements=[Shard(0)], shape=(5, 6), stride=(1,))


def check_from_local_on_expanded_shards():
    row, other = torch.randn(6), torch.randn(5, 6)
    rows = spread(other, Shard(0)).to_local().size(0)
    x = DTensor.from_local(row.expand(rows, 6), placements=[Shard(0)])
    expected = (row + other).view(-1)
    assert_close(x.reshape(-1).add_(other.view(-1)).full_tensor(), expected)


def check_attention_on_slices_of_shards_by_columns():
    plain = torch.randn(3, 2, 5, 12)
    local = by_columns(spread(plain, Shard(0)).to_local())
    x = DTensor.from_local(local, placements=[Shard(0)], shape=plain.shape)
    ours, expected = (F.scaled_dot_product_attention(*one.chunk(3, -1)) for one in (x, plain))
    assert_close(ours.full_tensor(), expected)


def check_offsets_count_from_the_dtensors_start():
    plain = torch.randn(3, 4)
    x = DTensor.from_local(torch.cat([torch.zeros(dist.get_rank(), 4), plain])[-3:])
    for read in (torch.as_strided, torch.as_strided_copy):
        assert_close(read(x, (2, 2), (4, 1), 5).full_tensor(), plain[1:, 1:3])


def check_plain_operands_that_lie_differently():
    plain, factor = torch.randn(4, 6), torch.randn(4, 6)
    own = by_columns(factor) if dist.get_rank() == 1 else factor
    for placement in PLACEMENTS:
        product = own * spread(plain, placement)
        assert product.stride() == (6, 1)
        assert_close(product.reshape(3, 8).full_tensor(), (factor * plain).reshape(3, 8))


def check_fused_adamw_on_shards_with_gaps():
    plain, gradient = torch.randn(5, 6), torch.randn(5, 6)
    local = with_gaps(spread(plain, Shard(0)).to_local())
    ours = DTensor.from_local(local, placements=[Shard(0)])
    for parameter, own in [(plain, gradient), (ours, spread(gradient, Shard(0)))]:
        parameter.requires_grad_().grad = own
        torch.optim.AdamW([parameter], lr=0.1, fused=True).step()
    assert_close(ours.full_tensor(), plain)


def check_conjugate_and_negative_views():
    for placement in PLACEMENTS:
        plain = torch.randn(5, 4, dtype=torch.complex64)
        z = spread(plain, placement)
        assert z.conj().is_conj()
        assert z.conj().imag.is_neg()
        assert not z.conj().resolve_conj().to_local().is_conj()
        for base in (plain, z):
            base.conj().imag.add_(1)
            base.mH[1].mul_(2j)
            base.conj().resolve_conj().zero_()
        assert_close(z.full_tensor(), plain)
        for target in PLACEMENTS:
            assert_close(z.conj().redistribute(placements=[target]).full_tensor(), plain.conj())


def check_a_conjugated_plain_leaf_gets_a_plain_gradient():
    z, leaf = torch.randn(2, 5, 4, dtype=torch.complex64)
    (leaf.requires_grad_().conj() * spread(z, Shard(0))).real.sum().backward()
    assert type(leaf.grad) is torch.Tensor
    assert_close(leaf.grad, z)


def check_foreach_writes_to_aliases():
    for placement, write in itertools.product(
        PLACEMENTS,
        [
            lambda x, y: torch._foreach_mul_([x[1], x[:, 2]], 3),
            lambda x, y: torch._foreach_add_([x, x], 1),
            lambda x, y: torch._foreach_add_([x, y], [y, x]),
        ],
    ):
        plain = torch.randn(5, 4), torch.randn(5, 4)
        ours = spread(plain[0], placement), spread(plain[1], Shard(1))
        write(*plain)
        write(*ours)
        assert_close([one.full_tensor() for one in ours], list(plain))
    with pytest.raises(RuntimeError, match="same number of tensors"):
        torch._foreach_add_([ours[0], ours[0]], [ours[1]])


def check_writes_through_views_that_overlap():
    for view in [lambda x: x.expand(2, 5, 4)[0, 3], lambda x: x.unfold(1, 2, 1)[3, 1]]:
        plain = torch.randn(5, 4)
        x = spread(plain, Shard(0))
        view(plain).add_(1)
        view(x).add_(1)
        assert_close(x.full_tensor(), plain)
    with pytest.raises(RuntimeError, match="share memory"):
        spread(plain, Shard(0)).expand(2, 5, 4)[:, ::2].add_(torch.randn(2, 3, 4))


def check_a_view_that_changes_its_shape_in_place():
    plain, weights = torch.randn(2, 5, 4), torch.randn(4, 4)

    def gradient(leaf):
        view = (leaf.requires_grad_() * 2)[0, 1:].t_().unsqueeze_(0)
        view[0, 1].mul_(3)
        return torch.autograd.grad((view * weights).sum(), leaf)[0]

    assert_close(gradient(spread(plain, Shard(1))).full_tensor(), gradient(plain))


def check_a_base_keeps_its_shape_while_it_has_views():
    plain = torch.randn(4, 4)
    base = spread(plain, Shard(0)).requires_grad_() * 2
    view = base[0]
    with pytest.raises(RuntimeError, match=r"while views of it are alive.*x = x\.t"):
        base.t_()
    del view
    fresh = base * 1
    detached = fresh.detach()  # Autograd replays nothing for it.
    assert fresh.unsqueeze_(0).shape == (1, *detached.shape)
    assert_close(base.t_().unsqueeze_(0).full_tensor(), 2 * plain.t()[None])
    local = torch.ones(2, 3, requires_grad=True) * 2
    assert sw.DTensor.from_local(local, base.device_mesh).t_().unsqueeze_(0).shape == (1, 3, 2)


def check_shards_that_lie_alike_are_not_copied():
    x = spread(torch.randn(6, 8), Shard(0))
    for view in [x.t()[2:], x[:, :4].view(6, 2, 2), x.view(-1), x[:, ::2].unsqueeze(0)]:
        assert view.to_local().untyped_storage() is x.to_local().untyped_storage()
    explained = sw.debug.explain(torch._foreach_mul_, [x, x[:, 1], x.t()], 2)
    assert [op.op for op in explained.ops] == ["aten::_foreach_mul_.Scalar"]


@pytest.mark.parametrize(
    "check", [one for name, one in [*globals().items()] if name.startswith("check_")]
)
def test_on_three_ranks(ranks, check):
    ranks.run(3, check)
