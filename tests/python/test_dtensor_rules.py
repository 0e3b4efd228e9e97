"""Every rule on simulated shards in one process, against the whole op."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise as sw
from shardwise import _C

aten, ops = torch.ops.aten, torch.ops.shardwise


def t(*shape):
    return torch.randn(shape, dtype=torch.double, requires_grad=True)


def c(*shape):
    """A constant, which may be changed in place."""
    return t(*shape).detach()


def ids(bound, *shape):
    return torch.randint(bound, shape)


def each(names, *args, **kwargs):
    return [getattr(aten, name)(*args, **kwargs) for name in names.split()]


def losses(function, *args, **kwargs):
    return [function(*args, reduction=how, **kwargs) for how in ("none", "sum", "mean")]


def lists(count):
    return [[c(5, 2).abs(), c(4).abs()] for _ in range(count)]


ADAM = {"lr": 0.1, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0.1, "eps": 1e-8}
STEPS = [torch.tensor(2.0)] * 2
ROWS = torch.tensor([3, 0, 4])


# Each makes some calls. All the ops in them and in their backward are checked.
def quantized(*shape):
    with torch.utils._python_dispatch._disable_current_modes():  # It has no rule.
        return ops.quantize(c(*shape), "nf4")


EXAMPLES = {
    "arithmetic": lambda: each("add sub mul div rsub floor_divide", c(5, 2), c(2)),
    "in place": lambda: each("add_ sub_ mul_ div_ copy_ floor_divide_", c(5, 2), c(5, 1)),
    "scalars": lambda: [
        getattr(aten, name).Scalar(c(5, 2), 3)
        for name in ["mul", "mul_", "div", "div_", "fill", "fill_"]
    ],
    "unary": lambda: each("neg neg_ zero_ clone exp hardswish_", c(5, 2)),
    "casts": lambda: [t(5, 2).float(), (3 * c(5)).int(), aten._to_copy(c(5))],
    "masks": lambda: each("masked_fill masked_fill_", c(5, 2), c(2) > 0, 3),
    "activations": lambda: [
        *each("elu leaky_relu hardtanh softplus hardswish hardsigmoid", t(5, 2)),
        *each("hardshrink softshrink", t(5, 2)),
        aten._prelu_kernel(c(5, 2), c(2)),
    ],
    "complex": lambda: [
        *each("complex polar", c(5, 2).abs(), c(2)),
        aten.view_as_real(aten.view_as_complex(c(5, 2)).conj().resolve_conj()),
        aten._neg_view(c(5)),
    ],
    "foreach": lambda: [
        aten._foreach_add_(*lists(2)),
        aten._foreach_sqrt(*lists(1)),
        *each("_foreach_norm _foreach_max", *lists(1)),
        aten._fused_adamw_(*lists(4), [], STEPS, **ADAM, amsgrad=False, maximize=False),
    ],
    "full reductions": lambda: each("sum mean max min prod argmax argmin norm", t(5, 2)),
    "reductions": lambda: [
        *each("sum mean amax amin nansum logsumexp var std var_mean std_mean", t(5, 2, 4), [1]),
        *each("max min argmax argmin median nanmedian mode prod", c(5, 2, 4), 0, True),
        aten.kthvalue(c(5, 4), 2),
        aten.aminmax(c(5, 2), dim=1),
        *(aten.linalg_vector_norm(c(5, 2), order, [0]) for order in (0, 1, 3, -torch.inf)),
    ],
    "truth": lambda: [
        *each("any all", c(5, 2) > 1),
        *each("any all", c(5, 2) > -1, 1),
        *each("equal is_same_size", *[c(5, 2)] * 2),
    ],
    "products": lambda: [
        *each("dot vdot", c(5), c(5)),
        aten.mv(c(2, 5), c(5)),
        aten.mm(c(2, 5), c(5, 4)),
        aten.bmm(c(4, 2, 5), c(4, 5, 3)),
    ],
    "biased products": lambda: [
        aten.addmv(c(2), c(2, 5), c(5), beta=2),
        aten.addmm(c(4), c(2, 5), c(5, 4), alpha=3),
        aten.baddbmm(c(2, 1), c(4, 2, 5), c(4, 5, 3)),
        aten.addr(c(2, 5), c(2), c(5)),
    ],
    "views": lambda: [
        *each("alias detach t squeeze", c(5, 1)),
        *each("select", t(5, 4, 2), 1, 2),
        *each("unbind unsqueeze", c(5, 4), 1),
        aten.transpose(c(5, 4, 2), 0, 2),
        aten.permute(c(5, 4, 2), [2, 0, 1]),
        aten.expand(c(5, 1), [2, -1, 3]),
        aten.diagonal(c(5, 4, 2), 1),
        aten.unfold(c(5, 4), 0, 2, 2),
        aten.as_strided(c(5, 4), [2, 2], [4, 1], 3),
    ],
    "reshapes": lambda: [
        each("view _unsafe_view", c(6, 4, 2), shape) for shape in [[-1], [2, 3, 8], [4, 12]]
    ],
    "cuts": lambda: [
        t(5, 4)[1:4],
        t(5, 4)[:, ::2],
        aten.split(c(5, 4), 2),
        aten.split_with_sizes(c(5, 4), [1, 3], 1),
        aten.slice_scatter(c(5, 4), c(2, 4), 0, 1, 3),
    ],
    "views in place": lambda: [
        *each("t_ squeeze_", c(5, 1)),
        c(5, 4).transpose_(0, 1).unsqueeze_(1),
        c(5, 4).as_strided_([4, 5], [1, 4]),
        c(5, 4).set_(c(3)),
    ],
    "joins": lambda: [
        aten.cat([c(5, 4), c(2, 4)]),
        aten.cat([c(5, 4), c(5, 1), c(5, 3)], -1),
        aten.stack([c(5, 2), c(5, 2)], 1),
        aten.repeat(c(5, 2), [2, 1, 3]),
        aten.constant_pad_nd(c(5, 4), [1, -2], 7),
    ],
    "along": lambda: [
        F.softmax(t(5, 4), 0),
        F.log_softmax(t(5, 4), 1),
        F.glu(t(5, 4)),
        *each("_safe_softmax cumsum cumprod cumsum_ cumprod_ logcumsumexp sort", c(5, 4), 1),
        aten.sort(c(5, 4), stable=True, dim=0),
        aten.topk(c(5, 4), 2),
        aten.flip(c(5, 4), [0]),
        aten.roll(c(5, 4), [1], [1]),
        *each("tril triu tril_ triu_", c(2, 5, 4)),
    ],
    "gather and scatter": lambda: [
        aten.gather(c(5, 4), 0, ids(5, 7, 4)),
        aten.gather(c(5, 4), 0, ids(5, 2, 3)),
        *each("scatter scatter_", c(5, 4), 0, c(5, 4).argsort(0)[:2], c(2, 4)),
        *each("scatter_add scatter_add_", c(5, 4), 1, ids(4, 5, 2), c(5, 3)),
        *each("scatter_reduce scatter_reduce_", c(5, 4), 1, ids(4, 5, 2), c(5, 2), "amax"),
    ],
    "indexing": lambda: [
        aten.index_select(c(5, 4), 0, ROWS),
        *each("index_add index_add_ index_copy index_copy_", c(5, 4), 0, ROWS, c(3, 4)),
        *each("index_fill index_fill_", c(5, 4), 0, ROWS, 2),
        *each("index _unsafe_index", c(2, 5, 4), [None, ids(5, 4, 2)]),
        c(5, 4, 5)[ROWS, :, ROWS],
        *each("index_put index_put_ _index_put_impl_", c(5, 4), [ROWS], c(4), True),
    ],
    "embedding": lambda: F.embedding(ids(7, 5, 2), t(7, 4), padding_idx=1),
    "norms": lambda: [F.layer_norm(t(5, 2, 4), [4], t(4), t(4)), F.rms_norm(t(5, 4), [4], t(4))],
    "attention": lambda: [
        F.scaled_dot_product_attention(
            t(4, 6, 3, 4), t(4, 3, 5, 4), t(4, 3, 5, 4), enable_gqa=True
        ),
        F.scaled_dot_product_attention(t(4, 5, 3, 4), t(4, 5, 2, 4), t(4, 5, 2, 4), c(4, 1, 3, 2)),
    ],
    "grouped products": lambda: [
        aten._grouped_mm(
            c(5, 12).float(), c(2, 12, 24).float(), torch.tensor([2, 5], dtype=torch.int32)
        ),
        aten._grouped_mm(
            c(12, 8).float(), c(8, 24).float(), torch.tensor([4, 8], dtype=torch.int32)
        ),
    ],
    "convolution": lambda: F.conv1d(t(5, 4, 6), t(2, 4, 3), t(2)),
    "pooling": lambda: [
        F.avg_pool2d(t(5, 4, 4, 2), 2),
        F.max_pool2d(t(5, 4, 4, 2), 2),
        F.adaptive_avg_pool2d(t(5, 4, 4, 2), (3, 2)),
    ],
    "padding": lambda: [
        F.pad(t(5, 4, *size), [1, 0] * len(size), mode)
        for mode in ("reflect", "replicate")
        for size in ([3], [3, 2])
    ],
    "regression losses": lambda: [
        losses(loss, t(5, 2), c(5, 2)) for loss in (F.mse_loss, F.smooth_l1_loss, F.huber_loss)
    ],
    "class losses": lambda: [
        losses(F.binary_cross_entropy_with_logits, c(5, 2), c(5, 2).sigmoid()),
        losses(F.nll_loss, t(5, 4), ids(4, 5), c(4).abs(), ignore_index=1),
        losses(F.nll_loss, t(5, 4, 2, 3), ids(4, 5, 2, 3)),
    ],
    "factories": lambda: [
        *each("zeros_like ones_like is_pinned", c(5, 2)),
        aten.full_like(c(5, 2), 3),
        *(each("new_zeros new_ones", c(5, 2), size) for size in ([5, 2], [3])),
        aten.new_full(c(5, 2), [5, 2], 3),
    ],
    "our products": lambda: [
        ops.product(c(2, 5), c(5, 4)),
        ops.product(c(2, 5), c(5, 4), c(4)),
        ops.add_product_(c(2, 4), c(2, 5), c(5, 4), beta=2),
        ops.add_product_(c(4, 2, 3), c(4, 2, 5), c(4, 5, 3)),
    ],
    "our layers": lambda: [
        ops.rms_norm(t(5, 2, 4), t(4), 1e-3),
        ops.layer_norm(t(5, 2, 4), t(4), t(4), 1e-3),
        ops.swiglu(t(5, 2), t(5, 2)),
        ops.gelu(t(5, 2)),
        ops.gelu(t(5, 2), t(5, 2), approximate="tanh"),
        ops.rotary_embedding(c(2, 5, 4, 6), c(1, 4, 4), c(1, 4, 4)),
        *(ops.rotary_embedding(c(2, 5, 4, 6), c(n, 4, 6), c(n, 4, 6)) for n in (1, 2)),
        ops.linear_cross_entropy(t(5, 2, 4), t(7, 4), t(7), ids(7, 5, 2), 0.3),
        ops.linear_cross_entropy(t(5, 4), t(7, 4), None, ids(7, 5), 0.3, 9, softcap=0.7),
        *ops.linear_log_probs(t(5, 2, 4), t(7, 4), t(7), ids(7, 5, 2))[:2],
    ],
    "our attention": lambda: [
        ops.attention(
            *(t(2, heads, 3, 4).float() for heads in (6, 2, 2)),
            *(ids(2, rows, 3), 2 + ids(2, rows, 3), ids(9, rows, 3) > 0),
        )
        for rows in (1, 2)
    ],
    "our frozen layers": lambda: [
        ops.frozen_linear(t(5, 4), c(7, 4), t(7), 7, t(2, 4), t(7, 2), 0.5),
        *(
            ops.frozen_linear(t(3, n), quantized(5, n), t(5), 5, t(2, n), t(5, 2))
            for n in (192, 10)
        ),
        ops.dequantize(quantized(5, 128), 5, 128),
    ],
    "unscaling": lambda: torch._amp_foreach_non_finite_check_and_unscale_(
        [c(5, 2), c(3)], torch.zeros(1), torch.full((1,), 0.5)
    ),
    "out": lambda: [torch.add(c(5, 2), c(2), out=c(5, 2)), torch.sum(c(5, 2), 0, out=c(0))],
}

# These have no one result to compare with, or no CPU kernel.
UNCOMPARABLE = re.compile(
    r"empty|rand|normal|uniform|cauchy|exponential|geometric|bernoulli|dropout|_fused_rms_norm"
    r"|dot_product.*attention(?!_for_cpu)"
)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        copies = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs or {}))
        has_tensors = any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(copies))
        if has_tensors and not UNCOMPARABLE.search(op.name()):
            signature = str(pytree.tree_map_only(torch.Tensor, lambda x: x.shape, copies))
            self.calls.setdefault((op, signature), (op, *copies))
        return op(*args, **(kwargs or {}))


def calls_in(name):
    torch.manual_seed(0)
    with Recorder() as recorder:
        for result in pytree.tree_leaves(EXAMPLES[name]()):
            if getattr(result, "requires_grad", False):
                result.backward(torch.randn_like(result), retain_graph=True)
    return recorder.calls.values()


@pytest.mark.filterwarnings("ignore:shardwise has no sharding rule", "ignore:An output with")
@pytest.mark.parametrize("name", EXAMPLES)
def test_rules_give_the_whole_ops_result(name):
    for op, args, kwargs in calls_in(name):
        assert sw.debug.check_rule(op, *args, **kwargs) > 0


def test_the_examples_reach_every_rule():
    reached = set()
    for op, _, _ in (call for name in EXAMPLES for call in calls_in(name)):
        reached |= {op._schema.name, f"{op._schema.name}.{op._schema.overload_name}"}
    names = _C.ops_with_rules()
    assert len(names) > 200
    assert [name for name in names if name not in reached and not UNCOMPARABLE.search(name)] == []


def test_the_checker_finds_a_wrong_rule():
    @torch.library.custom_op("shardwise_test::running_sum", mutates_args=())
    def running_sum(x: torch.Tensor) -> torch.Tensor:
        return x.cumsum(1)

    sw.register_rule(running_sum, "ab->ab")
    with pytest.raises(AssertionError, match=r"under \[Shard\(1\)\]"):
        sw.debug.check_rule(running_sum, c(5, 4))
    sw.register_rule(running_sum, "a*->a*")
    assert sw.debug.check_rule(running_sum, c(5, 4)) == 8
