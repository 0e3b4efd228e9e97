"""The operators of `torch.ops.shardwise`, against plain PyTorch.

test_dtensor_rules.py tries their rules under every placement.
"""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise as sw
from operators import (
    PLAIN,
    TOLERANCES,
    assert_as_plain,
    constant,
    exact,
    examples,
    ops,
    plain_log_probs,
    random,
    results_of,
)
from shardwise import Partial, Replicate, Shard, StridedShard
from shardwise.pipeline import Plan, Schedule, Stage


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=TOLERANCES, ids=str)
def dtype(request):
    return request.param


def test_every_operator_has_an_example():
    names = torch._C._dispatch_get_all_op_names()
    defined = {name for name in names if name.startswith("shardwise::")}
    assert defined == {f"shardwise::{name}" for name in examples()}


@pytest.mark.parametrize("name", examples())
def test_opcheck(name):
    outcomes = torch.library.opcheck(getattr(ops, name).default, examples()[name])
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize("shape", [(3, 47, 71), (5,), (0, 4), (129, 64)], ids=str)
def test_norms(dtype, shape):
    x, weight, bias = (random(*one, dtype=dtype) for one in (shape, shape[-1:], shape[-1:]))
    assert_as_plain("rms_norm", x, weight, 1e-3)
    assert_as_plain("rms_norm", x, weight, 1e-3, offset=1)
    assert_as_plain("layer_norm", 3 + x, weight, bias, 1e-3)
    assert_as_plain("layer_norm", x, weight, None, 1e-3)


@pytest.mark.parametrize("shape", [(3, 47, 71), (5,), (0, 4), (129, 64)], ids=str)
@pytest.mark.parametrize("size", [1, 64])
def test_activations(dtype, shape, size):
    gate, up = (random(*shape, dtype=dtype).transpose(0, -1) for _ in range(2))
    assert_as_plain("swiglu", size * gate, up)
    for approximate, other in itertools.product(["none", "tanh"], [up, None]):
        assert_as_plain("gelu", size * gate, other, approximate=approximate)


@pytest.mark.parametrize(("samples", "heads"), [(1, 5), (3, 5), (3, 0)])
@pytest.mark.parametrize("features", [22, 37])
def test_rotary_embedding(dtype, samples, heads, features):
    angles = [constant(samples, 43, 22, dtype=dtype) for _ in range(2)]
    assert_as_plain("rotary_embedding", random(3, heads, 43, features, dtype=dtype), *angles)


@pytest.mark.parametrize("shape", [(71,), (5, 71), (2, 3, 5, 71), (2, 0, 71), (3, 2, 0)], ids=str)
def test_linear(dtype, shape):
    r = functools.partial(random, dtype=dtype)
    assert_as_plain("linear", r(*shape), r(13, shape[-1]), r(13))
    assert_as_plain(
        "linear", r(*shape[::-1]).permute(*range(len(shape))[::-1]), r(shape[-1], 13).t()
    )


def test_a_weight_gradient_lies_in_memory_as_its_weight():
    for weight in random(7, 5), random(5, 7).t():
        [gradient] = torch.autograd.grad(ops.linear(random(3, 5), weight).sum(), weight)
        assert gradient.stride() == weight.stride()


def test_a_frozen_layer_does_not_save_its_input():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape), lambda x: x):
        ops.linear(random(3, 5), constant(7, 5))
    assert saved == [(5, 7)]


def test_linear_under_autocast():
    inputs = examples()["linear"]
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (results_of(f, inputs, torch.ones(2, 3, 7)) for f in (ops.linear, F.linear))
    assert ours[0].dtype == torch.bfloat16
    torch.testing.assert_close(ours, theirs, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize(
    "name", ["rms_norm", "layer_norm", "swiglu", "gelu", "rotary_embedding", "linear"]
)
def test_second_derivatives(name):
    inputs = examples(dtype=torch.float64)[name]
    assert torch.autograd.gradgradcheck(getattr(ops, name), inputs, fast_mode=True)


@pytest.mark.parametrize("chunk_logits", [1, 1000, 10**6])
@pytest.mark.parametrize("labelled", [0.0, 0.7])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_linear_cross_entropy(dtype, chunk_logits, labelled, is_frozen):
    labels = torch.randint(101, (3, 13)).masked_fill(torch.rand(3, 13) >= labelled, -100)
    inputs = [random(*shape, dtype=dtype) for shape in [(3, 13, 5), (101, 5), (101,)]]
    inputs[1].requires_grad_(not is_frozen)
    assert_as_plain("linear_cross_entropy", *inputs, labels, 0.3, chunk_logits)
    changes = {"logit_scale": 0.7, "softcap": 2.5}
    assert_as_plain("linear_cross_entropy", *inputs, labels, 0.3, chunk_logits, **changes)


def test_the_loss_has_a_second_backward():
    hidden, *others = examples()["linear_cross_entropy"]
    loss = ops.linear_cross_entropy(hidden, *others)
    [first] = torch.autograd.grad(2 * loss, hidden, retain_graph=True)
    assert torch.equal(first, 2 * torch.autograd.grad(loss, hidden)[0])


def test_the_loss_never_makes_all_logits():
    hidden, weight, labels = random(500, 2), random(300, 2), torch.randint(300, (500,))
    with torch.profiler.profile(profile_memory=True) as profile:
        ops.linear_cross_entropy(hidden, weight, None, labels, 1, 3000).backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 3000 * 4


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_the_loss_passes_on_what_is_not_finite(poison):
    hidden, weight = torch.ones(2, 3, requires_grad=True), torch.ones(40, 3)
    weight[7] = poison
    loss = ops.linear_cross_entropy(hidden, weight, None, torch.tensor([1, 2]), 1)
    loss.backward()
    assert loss.isnan()
    assert hidden.grad.isnan().all()


@pytest.mark.parametrize(("rows", "chunk_logits"), [((3, 11), None), ((37,), 999), ((0,), None)])
@pytest.mark.parametrize("changes", [{}, {"logit_scale": 0.7, "softcap": 2.5}])
def test_log_probs_and_their_statistics(dtype, rows, chunk_logits, changes):
    inputs = [random(*rows, 9, dtype=dtype), random(131, 9, dtype=dtype), random(131, dtype=dtype)]
    wide, labels = [exact(x) for x in inputs], torch.randint(131, rows)
    labels.view(-1)[::2] = F.linear(*wide).argmax(-1).view(-1)[::2]
    *ours, is_top = ops.linear_log_probs(*inputs, labels, chunk_logits, **changes)
    *plain, _ = plain_log_probs(*wide, labels, **changes)
    assert torch.equal(is_top, ops.linear(*inputs).argmax(-1) == labels)
    assert [one.requires_grad for one in ours] == [True, True, False, False]
    arriving = [torch.randn(rows) for _ in range(2)]
    for count in (1, 2):
        for results, leaves in ((ours, inputs), (plain, wide)):
            total = sum((one * arriving[i]).sum() for i, one in enumerate(results[:count]))
            results += torch.autograd.grad(total, leaves, retain_graph=True)
    for got, wanted in zip(ours, plain, strict=True):
        assert (exact(got) - wanted).norm() <= 3 * TOLERANCES[dtype] * wanted.norm()


def test_of_equal_logits_only_the_first_is_the_top_one():
    *_, is_top = ops.linear_log_probs(torch.ones(3, 2), torch.ones(70, 2), None, torch.arange(3))
    assert is_top.tolist() == [True, False, False]


def test_bad_arguments_are_refused():
    x, weight = random(2, 3), constant(4, 3)
    with pytest.raises(IndexError, match="from 0 to 3, got -100 to 1"):
        ops.linear_log_probs(x, weight, None, torch.tensor([1, -100]))
    with pytest.raises(IndexError, match="from 0 to 3 or -100, got 1 to 4"):
        ops.linear_cross_entropy(x, weight, None, torch.tensor([1, 4]), 1)
    loss = ops.linear_cross_entropy(x, weight, None, torch.tensor([1, 2]), 1)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(ValueError, match=r"got \[2, 3\] and \[4\]"):
        ops.rms_norm(x, torch.ones(4), 1e-6)
    with pytest.raises(TypeError, match="one dtype"):
        ops.swiglu(x, x.double())
    with pytest.raises(ValueError, match="detach them"):
        ops.rotary_embedding(random(1, 1, 3, 2), random(1, 3, 2), random(1, 3, 2))
    with pytest.raises(ValueError, match="samples or 1"):
        ops.rotary_embedding(random(3, 1, 3, 2), constant(2, 3, 2), constant(2, 3, 2))
    with pytest.raises(ValueError, match=r"got \[2, 3\] and \[3, 4\]"):
        ops.linear(x, weight.t())
    with pytest.raises(ValueError, match=r"a bias of \[4\]"):
        ops.linear(x, weight, torch.ones(3))
    with pytest.raises(ValueError, match="got 'mkl'"):
        ops.product(x, weight.t(), route="mkl")
    with pytest.raises(NotImplementedError, match="no derivative"):
        ops.add_product_(constant(2, 4), x, weight.t())


@pytest.mark.parametrize("name", PLAIN)
def test_on_meta_tensors(name):
    def described(device):
        inputs = examples(dtype=torch.bfloat16, device=device)[name]
        results = results_of(
            getattr(ops, name), inputs, torch.ones(getattr(ops, name)(*inputs).shape)
        )
        return [(x.shape, x.dtype, x.stride()) for x in results]

    assert described("meta") == described("cpu")


def check_on_accelerator(device_type):
    for dtype, name in itertools.product([torch.float32, torch.float16], PLAIN):
        assert_as_plain(name, *examples(dtype=dtype, device=device_type)[name])


def test_on_accelerator(on_device, device_type):
    on_device(check_on_accelerator, device_type)


def test_a_block_compiles_into_one_graph():
    def block(x, norm, weight, head, cos, sin, labels):
        x = ops.swiglu(*ops.linear(ops.rms_norm(x, norm, 1e-6), weight).chunk(2, -1))
        x = ops.rotary_embedding(x.unsqueeze(1), cos, sin).squeeze(1)
        x = ops.gelu(ops.attention(*[x.unsqueeze(1)] * 3, 0 * stop, stop).squeeze(1))
        x = ops.frozen_linear(x, blocks, None, 4, head[:2], head[:2].t())
        return ops.linear_cross_entropy(x, head, None, labels, 0.5)

    stop, blocks = torch.tensor([[1, 2, 3]]), ops.quantize(constant(4, 4), "nf4")
    inputs = [random(2, 3, 5), random(5), random(8, 5), random(7, 4)]
    inputs += [constant(1, 3, 4), constant(1, 3, 4), torch.randint(7, (2, 3))]
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(results_of(f, inputs, torch.tensor(3)) for f in (compiled, block)))


def run_on_shards(function, inputs, placements, mesh):
    """Compares with the whole call. Returns the results' placements and the bytes received.

    An input without a placement stays a plain tensor. The output's gradient is split as the output.
    """
    spread = [
        x if placement is None else sw.distribute_tensor(x, mesh, [placement])
        for x, placement in itertools.zip_longest(inputs, placements)
    ]
    [placement] = function(*spread).placements
    gradient = torch.randn(function(*inputs).shape)
    split = Replicate() if isinstance(placement, Partial) else placement
    explanation = sw.debug.explain(
        results_of, function, spread, sw.distribute_tensor(gradient, mesh, [split])
    )
    assert explanation.fallbacks == []
    results = explanation.result
    whole = [x.full_tensor() if isinstance(x, sw.DTensor) else x for x in results]
    torch.testing.assert_close(whole, results_of(function, inputs, gradient), rtol=1e-4, atol=1e-4)
    found = [x.placements[0] if isinstance(x, sw.DTensor) else None for x in results]
    return found, sum(op.bytes_received for op in explanation.ops)


def check_linear_on_shards():
    mesh = sw.init_device_mesh("cpu", (3,))
    inputs = random(2, 5, 8), random(10, 8), random(10)
    for x, weight, bias in itertools.product(
        [None, Replicate(), Shard(0), Shard(1), Shard(2), StridedShard(1, 2)],
        [None, Replicate(), Shard(0), Shard(1), StridedShard(0, 2)],
        [[], [Replicate()], [Shard(0)]],
    ):
        if x or weight:
            arguments = inputs[: 2 + len(bias)], [x, weight, *bias], mesh
            assert run_on_shards(ops.linear, *arguments) == run_on_shards(F.linear, *arguments)


def test_linear_communicates_as_pytorchs_does(ranks):
    ranks.run(3, check_linear_on_shards)


def check_nothing_moves():
    mesh = sw.init_device_mesh("cpu", (3,))
    calls = examples()

    def check(name, placements, wanted):
        assert run_on_shards(getattr(ops, name), calls[name], placements, mesh) == (wanted, 0)

    for split in Shard(0), Shard(1), StridedShard(1, 2):
        check("rms_norm", [split, Replicate()], [split, split, Partial()])
        check("rms_norm", [split], [split, split, None])
        check("swiglu", [split, split], [split, split, split])
        check("swiglu", [None, split], [split, None, split])
        check("rotary_embedding", [split], [split, split])
        whole, summed = [Replicate()] * 2, [Partial()] * 2
        check("linear_cross_entropy", [split, *whole], [Partial(), split, *summed])
    check("rotary_embedding", [Shard(2)], [Shard(2)] * 2)
    check("rotary_embedding", [Shard(2), Shard(1), Shard(1)], [Shard(2)] * 2)


def check_adapters_on_shards():
    mesh = sw.init_device_mesh("cpu", (2,))
    x, weight, *others = (
        random(6, 128),
        constant(10, 128),
        random(10),
        10,
        random(3, 128),
        random(10, 3),
    )
    for frozen in weight, ops.quantize(weight, "nf4"):
        for placements in (
            [Shard(0)],
            [Replicate(), Shard(0), Shard(0), None, None, Shard(0)],
            [Shard(1), Shard(1), None, None, Shard(1)],
        ):
            _, received = run_on_shards(ops.frozen_linear, [x, frozen, *others], placements, mesh)
            assert received <= 4 * (x.numel() + 200)  # Only gradients of plain tensors are summed.


def test_an_adapted_layer_runs_on_its_shards(ranks):
    ranks.run(2, check_adapters_on_shards)


def check_split_classes():
    mesh = sw.init_device_mesh("cpu", (3,))
    loss = functools.partial(ops.linear_cross_entropy, softcap=2.0)
    for dtype in torch.float32, torch.float16:
        hidden, weight, bias, labels, *others = examples(dtype=dtype)["linear_cross_entropy"]
        split = [sw.distribute_tensor(one, mesh, [Shard(0)]) for one in (weight, bias)]
        explanation = sw.debug.explain(loss, hidden, *split, labels, *others)
        assert sum(op.bytes_received for op in explanation.ops) == 0  # No weight is gathered.
        found = results_of(
            lambda *x: loss(*x).full_tensor(), [hidden, *split, labels, *others], torch.tensor(2)
        )
        wanted = results_of(loss, [hidden, weight, bias, labels, *others], torch.tensor(2))
        whole = [x.full_tensor() if isinstance(x, sw.DTensor) else x for x in found]
        torch.testing.assert_close(
            whole, wanted, rtol=4 * TOLERANCES[dtype], atol=TOLERANCES[dtype]
        )


def test_the_loss_leaves_split_classes_where_they_are(ranks):
    ranks.run(3, check_split_classes)


def test_the_layers_run_on_their_shards(ranks):
    ranks.run(3, check_nothing_moves)


class Linear(nn.Linear):
    def forward(self, x):
        return ops.linear(x, self.weight, self.bias)


class ProductLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "shardwise":
            left, right = args[:2] if op is ops.product.default else args[1:3]
            self.entries.append((op._opname, len(left), right.shape[1]))
        return op(*args, **kwargs or {})


def test_under_autocast_a_weights_gradient_is_added_in_place_unless_a_hook_watches():
    layer, watched, x = Linear(4, 5, bias=False), Linear(4, 5, bias=False), torch.randn(3, 4)
    seen = []
    watched.weight.register_hook(seen.append)
    for one, name in [(layer, "shardwise::add_product_"), (watched, "shardwise::product")]:
        for count in (1, 2):
            with torch.autocast("cpu"):
                loss = one(x).sum()
            with torch.profiler.profile() as profile:
                loss.backward()
            assert {one.name for one in profile.events() if "shardwise" in one.name} == {name}
            wanted = count * x.bfloat16().float().sum(0).expand(5, 4)
            torch.testing.assert_close(one.weight.grad, wanted, rtol=1e-2, atol=0)
    assert len(seen) == 2


def check_deferral():
    layers = [Linear(4, 5), Linear(5, 7)]
    x, y = torch.randn(2, 3, 4), torch.randn(2, 3, 7)
    model = nn.Sequential(*layers)
    wanted = torch.autograd.grad(F.mse_loss(model(x), y), list(model.parameters()))
    plan = Plan(["0F0 1F0 0F1 1F1 1I0 1I1 0B0 0B1 1W0 1W1"])
    stages = [Stage(layer, index) for index, layer in enumerate(layers)]
    with ProductLog() as log:
        Schedule(stages, plan, loss_fn=F.mse_loss).step(x, target=y)
    torch.testing.assert_close(tuple(weight.grad for weight in model.parameters()), wanted)
    return log.entries[4:]


def test_a_zero_bubble_schedule_defers_weight_gradients_and_adds_them_in_place(ranks):
    [backward] = ranks.run(1, check_deferral)
    assert backward == [
        *[("product", 3, 5)] * 2,  # The second stage's input.
        ("product", 5, 4),  # The first stage's weight.
        ("add_product_", 4, 5),
        ("product", 7, 5),  # The second stage's weight.
        ("add_product_", 5, 7),
    ]
