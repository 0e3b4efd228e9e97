"""The trainer's fused kernels give what the models' own code does."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama import modeling_llama as llama

from families import FAMILIES, assert_close_gradients, tokens, twins
from models import relative_error
from shardwise import _C
from shardwise._parallelize.fusion import FusedHead, FusedLayers

TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-6, torch.bfloat16: 1e-2}
CPU = torch.device("cpu")


def random(*shape, dtype):
    return torch.randn(shape).to(dtype).requires_grad_()


def assert_same_function(fused, plain, inputs):
    """The plain one runs in fp64."""
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    ours, theirs = fused(*inputs), plain(*wide)
    gradient = torch.randn(theirs.shape).to(inputs[0].dtype)
    ours.backward(gradient.to(ours.dtype))
    theirs.backward(gradient.double())
    pairs = [(ours, theirs), *((x.grad, y.grad) for x, y in zip(inputs, wide, strict=True))]
    for got, wanted in pairs:
        assert (got is None) == (wanted is None)
        if wanted is not None:
            assert got.shape == wanted.shape
            assert (got - wanted).norm() <= TOLERANCES[inputs[0].dtype] * wanted.norm()


@pytest.fixture(params=TOLERANCES, ids=str)
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize("shape", [(3, 47, 71), (5,), (0, 4), (129, 64)], ids=str)
def test_rms_norm_and_gated_silu(dtype, shape):
    assert_same_function(
        lambda x, w: _C.rms_norm(x, w, 1e-3),
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-3),
        [random(*shape, dtype=dtype), random(shape[-1], dtype=dtype)],
    )
    assert_same_function(
        lambda gate, up: _C.gated_silu(64 * gate.transpose(0, -1), up.transpose(0, -1)),
        lambda gate, up: (F.silu(64 * gate) * up).transpose(0, -1),
        [random(*shape, dtype=dtype), random(*shape, dtype=dtype)],
    )


@pytest.mark.parametrize("samples", [1, 3])
def test_rotation(dtype, samples):
    angles = [torch.randn(samples, 43, 22).to(dtype) for _ in range(2)]
    assert_same_function(
        _C.rotate,
        lambda x, cos, sin: llama.apply_rotary_pos_emb(x, x, cos, sin)[0],
        [random(3, 5, 43, 22, dtype=dtype), *angles],
    )


@pytest.mark.parametrize("chunk_logits", [1, 1000, 10**6])
@pytest.mark.parametrize("labelled", [0.0, 0.7])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_loss_of_a_head(dtype, chunk_logits, labelled, is_frozen):
    labels = torch.randint(101, (3, 13)).masked_fill(torch.rand(3, 13) >= labelled, -100)
    inputs = [random(*shape, dtype=dtype) for shape in [(3, 13, 5), (101, 5), (101,)]]
    inputs[1].requires_grad_(not is_frozen)
    assert_same_function(
        lambda *head: _C.head_loss(*head, labels, 0.3, chunk_logits),
        lambda *head: 0.3 * F.cross_entropy(F.linear(*head).mT, labels, reduction="sum"),
        inputs,
    )


def test_the_loss_of_a_head_in_a_dtype_without_a_loop():
    labels = torch.tensor([4, -100, 0, 4])
    hidden, weight = random(4, 3, dtype=torch.half), random(5, 3, dtype=torch.half)
    ours = _C.head_loss(hidden, weight, None, labels, 1, 10)
    theirs = F.cross_entropy(F.linear(hidden, weight).float(), labels, reduction="sum")
    torch.testing.assert_close(ours, theirs)
    gradients = (torch.autograd.grad(loss, [hidden, weight]) for loss in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-2)


def test_a_head_never_makes_all_logits():
    class Largest(TorchDispatchMode):
        numel = 0

        def __torch_dispatch__(self, op, types, args, kwargs=None):
            result = op(*args, **kwargs or {})
            self.numel = max(self.numel, getattr(result, "numel", int)())
            return result

    hidden, weight = random(500, 2, dtype=torch.float32), random(300, 2, dtype=torch.float32)
    with Largest() as largest:
        _C.head_loss(hidden, weight, None, torch.randint(300, (500,)), 1, 3000).backward()
    assert largest.numel == 3000


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_head_passes_on_what_is_not_finite(poison):
    hidden, weight = torch.ones(2, 3, requires_grad=True), torch.ones(40, 3)
    weight[7] = poison
    loss = _C.head_loss(hidden, weight, None, torch.tensor([1, 2]), 1)
    loss.backward()
    assert loss.isnan()
    assert hidden.grad.isnan().all()


def test_bad_arguments_are_refused():
    hidden, weight = torch.ones(2, 3, requires_grad=True), torch.ones(4, 3)
    with pytest.raises(IndexError, match="from 0 to 3 or -100, got 1 to 4"):
        _C.head_loss(hidden, weight, None, torch.tensor([1, 4]), 1)
    loss = _C.head_loss(hidden, weight, None, torch.tensor([1, 2]), 1)
    loss.backward(retain_graph=True)
    with pytest.raises(NotImplementedError, match="one backward"):
        loss.backward()
    with pytest.raises(ValueError, match=r"needs a weight of \[3\]"):
        _C.rms_norm(hidden, torch.ones(4), 1e-6)
    with pytest.raises(TypeError, match="one dtype"):
        _C.gated_silu(hidden, hidden.double())


def test_widened_products_round_once_and_leave_no_trace():
    def multiply():
        with torch.profiler.profile(record_shapes=True) as profile:
            results = [torch.addmm(bias, a[0], b[0], alpha=2), a[0] @ b[0], a @ b]
        events = [event for event in profile.events() if event.name == "aten::_to_copy"]
        return results, len(events)

    torch.manual_seed(0)
    a, b, bias = (torch.randn(shape).bfloat16() for shape in [(2, 5, 70), (2, 70, 3), (3,)])
    x, y = a.float(), b.float()
    wanted = [torch.addmm(bias.float(), x[0], y[0], alpha=2), x[0] @ y[0], x @ y]
    before = multiply()[1]
    products = _C.CpuProducts(_C.ProductRoute.widened)
    results, conversions = multiply()
    assert torch.equal(x @ y, wanted[2])
    del products
    torch.testing.assert_close(results, [one.bfloat16() for one in wanted], atol=0, rtol=0)
    assert conversions > before == multiply()[1]


@pytest.fixture
def onednn():
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("this route needs AVX-512")
    torch.manual_seed(0)
    holder = [_C.CpuProducts(_C.ProductRoute.onednn)]
    yield
    holder.clear()


@pytest.mark.parametrize("rows", [0, 1, 5, 64, 255, 301])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_linear_layer_through_onednn(onednn, rows, has_bias):
    shapes = [(rows, 1031), (1203, 1031), (1203,)][: 2 + has_bias]
    assert_same_function(F.linear, F.linear, [random(*s, dtype=torch.float32) for s in shapes])


def test_other_products_through_onednn(onednn, capfd):
    def products(a, b, c):
        return [
            c.clone().addmm_(a.t(), b),
            c.clone().addmm_(a.t().contiguous(), b),
            c.t().contiguous().t().addmm_(a.t(), b),
            torch.full_like(c, torch.nan).addmm_(a.t(), b, beta=0),
            torch.addmm(c, a.t(), b, beta=2, alpha=3),
            a[:, ::2].t() @ b[:, 1:],
            a[:1].expand_as(a).t() @ b,
        ]

    inputs = [torch.randn(shape) for shape in [(259, 301), (259, 203), (301, 203)]]
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        ours = products(*inputs)
    assert "301x288:288x203" in capfd.readouterr().out  # With its tokens rounded up.
    for got, wanted in zip(ours, products(*(x.double() for x in inputs)), strict=True):
        assert relative_error(got.double(), wanted) < 1e-6
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        inputs[0] @ inputs[1]


def nodes_of(loss):
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return " ".join(node.name() for node in seen)


KERNELS = {"RmsNorm", "GatedSilu", "Rotation", "HeadLoss"}
FUSED = {
    "llama": KERNELS,
    "qwen3": KERNELS,
    "gemma2": {"Rotation"},  # Its norm adds one, it gates with GELU, and it caps its logits.
    "gpt2": {"HeadLoss"},
    "cohere": {"GatedSilu"},  # It rotates neighbours, and scales its logits.
}


@pytest.mark.parametrize("family", FAMILIES | FUSED)
def test_a_fused_model_gives_its_own_loss_and_gradients(family):
    model, reference = twins(family)
    inputs, labels = tokens(), tokens(seed=1)
    labels[0, :4] = -100

    def loss_of(logits):
        return F.cross_entropy(logits.mT, labels, reduction="sum") / 7

    wanted = loss_of(reference(inputs).logits)
    wanted.backward()
    head = FusedHead.of(model, lambda: model(inputs))
    with FusedLayers(model, CPU).installed():
        if head is None:
            loss = loss_of(model(inputs).logits)
        else:
            with head.giving_loss(labels, 1 / 7):
                loss = model(inputs).logits
        if family in FUSED:
            assert {name for name in KERNELS if name in nodes_of(loss)} == FUSED[family]
        loss.backward()
    for weight in model.parameters():
        weight.grad = None if weight.grad is None else weight.grad.to_dense()
    assert relative_error(loss, wanted) < 1e-6
    assert_close_gradients(model, reference)
    assert torch.equal(model(inputs).logits, reference(inputs).logits)
