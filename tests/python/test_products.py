"""Tiled products, quantised weights and adapters, and what a product keeps and adds in place."""

import copy
import functools
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from families import assert_close_gradients
from models import relative_error
from operators import (
    NF4,
    TOLERANCES,
    assert_as_plain,
    constant,
    on_threads,
    ops,
    random,
    results_of,
)
from shardwise import _C

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["aten", "tiled"])
def route(request):
    return request.param


def kernels_under(function):
    with torch.profiler.profile() as profile:
        function()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "sizes",
    [
        (0, 5, 3),
        (1, 1, 1),
        (5, 19, 7),
        (97, 33, 65),
        (96, 64, 128),
        (101, 1603, 1203),
        (3100, 9, 70),
    ],
    ids=str,
)
def test_a_tiled_product(dtype, sizes):
    rows, depth, columns = sizes
    r = functools.partial(random, dtype=dtype)
    assert_as_plain("product", r(rows, depth), r(columns, depth).t(), route="tiled")
    assert_as_plain("product", r(depth, rows).t(), r(depth, columns), r(columns), route="tiled")


def test_tiled_products_of_random_views():
    for case in range(200):
        rows, depth, columns = torch.randint(1, 140, (3,)).tolist()

        def view(height, width, dtype=FLOATS[case % 3]):
            step, margin, is_transposed = (int(torch.randint(n, ())) for n in (2, 4, 2))
            whole = constant(2 * 140 + 4, 2 * 140 + 3 + margin, dtype=dtype)
            part = (whole.t() if is_transposed else whole)[margin:, margin :: 1 + step]
            return part[:height, :width]

        assert_as_plain("linear", view(rows, depth).requires_grad_(), view(columns, depth))
        left, right = view(rows, depth), view(depth, columns)
        found = ops.product(left, right, route="tiled")
        assert (
            relative_error(found.double(), left.double() @ right.double()) < TOLERANCES[left.dtype]
        )


@pytest.mark.parametrize(("beta", "alpha"), [(0, 1), (1, 1), (0, 3), (2, 3)])
def test_a_product_in_place_on_each_route(route, beta, alpha):
    a, b, c = constant(259, 301), constant(259, 203), constant(301, 203)
    narrow = a[:19, :7].t().bfloat16(), b[:19, :5].bfloat16()
    for start, left, right in [
        (c, a.t(), b),
        (c, a.t().contiguous(), b),
        (c.t().contiguous().t(), a.t(), b),
        (c[::2, 1:], a[:, ::2].t(), b[:, 1:]),
        (c, a[:1].expand_as(a).t(), b),
        (torch.stack([c, -c]), torch.stack([a, 2 * a]).mT, torch.stack([b, b])),
        (c[:7, :5], *narrow),
        (c[:7, :5].bfloat16(), *narrow),
    ]:
        wanted = beta * start.double() + alpha * left.double() @ right.double()
        total = start.clone() if beta else torch.full_like(start, torch.nan)
        ops.add_product_(total, left, right, beta=beta, alpha=alpha, route=route)
        assert (total - wanted).norm() <= TOLERANCES[left.dtype] * wanted.norm()
        assert total._version > 0


def test_aten_never_gets_a_transposed_result():
    """In bf16, oneDNN has only its reference loop for those. Muon's tall matrices are such."""
    left, right = torch.randn(2, 16, 7).bfloat16(), torch.randn(2, 7, 40).bfloat16()
    total = torch.zeros(2, 40, 16).bfloat16().mT
    with torch.profiler.profile(record_shapes=True) as profile:
        ops.add_product_(total, left, right, route="aten")
    [product] = [event for event in profile.events() if event.name == "aten::baddbmm_"]
    assert product.structured_input_strides[0][-1] == 1
    torch.testing.assert_close(total, left @ right)


def test_large_products_in_bf16_are_tiled_and_rounded_once():
    left, right = (torch.randint(-8, 9, shape).bfloat16() for shape in [(130, 2000), (2000, 70)])
    assert torch.equal(
        ops.product(left, right, route="tiled"), (left.float() @ right.float()).bfloat16()
    )
    assert "aten::mm" in kernels_under(lambda: ops.product(left, right, route="aten"))
    if _C.vector_instructions() != "NEON":
        assert "aten::mm" not in kernels_under(lambda: ops.product(left, right))


@pytest.mark.parametrize("format", [None, "int8", "nf4"])
def test_products_have_the_same_bits_on_any_threads(format):
    r = functools.partial(random, dtype=torch.bfloat16)
    weight = constant(333, 1700, dtype=torch.bfloat16)
    weight = ops.quantize(weight, format) if format else weight
    inputs = r(301, 1700), weight, None, 333, r(8, 1700), r(333, 8)
    step = functools.partial(results_of, ops.frozen_linear, inputs, constant(301, 333))
    first, *others = (on_threads(count, step) for count in (1, 2, 5))
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("rows", "inputs", "outputs", "rank"), [(3, 5, 7, 2), (131, 203, 97, 9)])
def test_an_adapted_layer(dtype, rows, inputs, outputs, rank):
    r = functools.partial(random, dtype=dtype)
    layer = r(2, rows, inputs), constant(outputs, inputs, dtype=dtype), r(outputs), outputs
    adapter = r(rank, inputs), r(outputs, rank), 0.25
    assert_as_plain("frozen_linear", *layer)
    assert_as_plain("frozen_linear", *layer, *adapter)
    assert_as_plain("frozen_linear", *layer, *adapter, r(2, rows, inputs))
    assert_as_plain("frozen_linear", layer[0].detach(), layer[1], None, outputs, *adapter)


@pytest.mark.parametrize("shape", [(3, 128), (7, 45), (1, 1)], ids=str)
def test_nf4_has_the_codes_and_scales_of_bitsandbytes(shape):
    weight = constant(*shape)
    weight[0, :64] = 0
    flat = F.pad(weight.flatten(), (0, -weight.numel() % 64)).view(-1, 64)
    absmax = flat.abs().amax(1, keepdim=True)
    codes = ((flat / absmax).nan_to_num()[..., None] - NF4).abs().argmin(-1)
    blocks = ops.quantize(weight, "nf4")
    assert torch.equal(blocks.view(-1, 36)[:, :32].long(), 16 * codes[:, ::2] + codes[:, 1::2])
    assert torch.equal(blocks.view(-1, 36)[:, 32:].contiguous().view(torch.float32), absmax)
    values = ops.dequantize(blocks, *shape)
    assert torch.equal(values.flatten(), (NF4[codes] * absmax).flatten()[: weight.numel()])
    assert torch.equal(ops.quantize(values, "nf4"), blocks)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("format", ["int8", "nf4"])
@pytest.mark.parametrize("sizes", [(1, 5, 7), (131, 203, 97), (100, 1700, 1701)], ids=str)
def test_a_quantized_layer_is_that_of_its_dequantized_weight(dtype, format, sizes):
    rows, inputs, outputs = sizes
    weight = constant(outputs, inputs) * torch.rand(outputs, 1)
    blocks = ops.quantize(weight, format)
    values = ops.dequantize(blocks, outputs, inputs)
    assert relative_error(values, weight) < (0.012 if format == "int8" else 0.12)
    r = functools.partial(random, dtype=dtype)
    x, others = r(rows, inputs), (r(outputs), outputs, r(4, inputs) / inputs**0.5, r(outputs, 4))
    gradient = constant(rows, outputs)
    found = results_of(ops.frozen_linear, (x, blocks, *others), gradient)
    wanted = results_of(ops.frozen_linear, (x, values.to(dtype), *others), gradient)
    errors = [relative_error(a.double(), b.double()) for a, b in zip(found, wanted, strict=True)]
    if format == "int8" and _C.multiplies_int8() and dtype != torch.float64:
        assert errors[0] > 1e-4  # The inputs were rounded too.
        assert max(errors) < 0.02
    else:
        assert max(errors) < TOLERANCES[dtype]


def test_int8_products_withstand_huge_activations_and_pass_on_a_nan():
    x, weight = constant(40, 512), constant(96, 512)
    x[:, 7] *= 100
    weight[:, 7] = 0
    x[0, 3] = torch.nan
    found = ops.frozen_linear(x, ops.quantize(weight, "int8"), None, 96)
    assert found[0].isnan().all()
    assert relative_error(found[1:], x[1:] @ weight.t()) < 0.06  # Without rotation it is 0.2.


def test_bad_frozen_layers_are_refused():
    x, blocks = random(2, 64), ops.quantize(constant(3, 64), "nf4")
    with pytest.raises(ValueError, match=r"not what quantize makes of \[4, 64\]"):
        ops.frozen_linear(x, blocks, None, 4)
    with pytest.raises(ValueError, match="no gradient"):
        ops.frozen_linear(x, random(3, 64), None, 3)
    with pytest.raises(ValueError, match=r"do not give \[2, 3\]"):
        ops.frozen_linear(x, blocks, None, 3, random(2, 64), random(4, 2))
    with pytest.raises(ValueError, match="got 'fp4'"):
        ops.quantize(constant(3, 64), "fp4")


def mlp(x, norm, gate, up, down, seen=None):
    normed = ops.rms_norm(x, norm, 1e-6)
    hidden = ops.swiglu(ops.linear(normed, gate), ops.linear(normed, up))
    if seen is not None:
        seen += [weakref.ref(one.untyped_storage()) for one in (normed, hidden)]
    return ops.linear(hidden, down)


def mlp_inputs(**options):
    return [random(*shape, **options) for shape in [(2, 3, 5), (5,), (7, 5), (7, 5), (5, 7)]]


def test_the_outputs_of_norms_and_activations_are_computed_again_and_not_kept():
    inputs, seen = mlp_inputs(), []
    output = mlp(*inputs, seen)
    assert [one() for one in seen] == [None, None]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        kept = mlp(*inputs, seen)
    assert all(one() is not None for one in seen[2:])
    found, wanted = (torch.autograd.grad(one.square().sum(), inputs) for one in (output, kept))
    assert all(map(torch.equal, found, wanted))
    assert torch.autograd.gradgradcheck(mlp, mlp_inputs(dtype=torch.float64), fast_mode=True)


def test_an_output_that_was_changed_in_place_is_kept():
    x, norm, weight = mlp_inputs()[:3]
    normed = ops.rms_norm(x, norm, 1e-6)
    with torch.no_grad():
        normed.mul_(2)
    [found] = torch.autograd.grad(ops.linear(normed, weight).sum(), weight)
    torch.testing.assert_close(found, normed.sum((0, 1)).expand(7, 5))


def test_an_output_whose_data_was_replaced_is_kept():
    x, norm, weight = mlp_inputs()[:3]
    normed = ops.rms_norm(x, norm, 1e-6)
    normed.data = normed.data.round()
    [found] = torch.autograd.grad(ops.linear(normed, weight).sum(), weight)
    torch.testing.assert_close(found, normed.sum((0, 1)).expand(7, 5))


def test_threads_may_add_to_one_gradient():
    weight = torch.zeros(64, 512, requires_grad=True)
    with ThreadPoolExecutor(3) as pool:
        list(
            pool.map(lambda _: ops.linear(torch.ones(8, 512), weight).sum().backward(), range(900))
        )
    assert weight.grad.eq(8 * 900).all()


class Nested(nn.ModuleList):
    def forward(self, x):
        first, second, third = (layer.weight for layer in self)
        x = checkpoint(lambda x: ops.linear(x, second), ops.linear(x, first), use_reentrant=True)
        return ops.linear(x, third)


def check_nested_backward():
    torch.manual_seed(0)
    reference, x = Nested(nn.Linear(4, 4, bias=False) for _ in range(3)), constant(3, 4)
    model = sw.fully_shard(copy.deepcopy(reference))
    for one in 2 * [model, reference]:
        one(x).square().sum().backward()
    assert_close_gradients(model, reference)


def test_a_nested_backward_leaves_the_sums_of_a_sharded_unit_alone(ranks):
    for size in (1, 2):
        ranks.run(size, check_nested_backward)


def test_a_weights_gradient_is_added_in_place_unless_someone_would_miss_it():
    x, weight = constant(3, 5), random(7, 5)
    [once] = torch.autograd.grad(ops.linear(x, weight).sum(), weight)

    def backward():
        return kernels_under(ops.linear(x, weight).sum().backward)

    assert "shardwise::add_product_" not in backward()
    assert "shardwise::add_product_" in backward()
    torch.testing.assert_close(torch.autograd.grad(ops.linear(x, weight).sum(), weight)[0], once)
    seen = []
    weight.register_hook(seen.append)
    assert "shardwise::add_product_" not in backward()
    torch.testing.assert_close([*seen, weight.grad], [once, 3 * once])


@pytest.mark.skipif(_C.vector_instructions() != "AVX-512", reason="the other tests use AVX2 here")
def test_the_kernels_on_avx2():
    limits = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    files = [__file__, __file__.replace("products", "attention")]
    chosen = "random or quantized or bitsandbytes or threads"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files, "-k", chosen]
    result = subprocess.run(command, env=os.environ | limits, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
