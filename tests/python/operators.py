"""What plain PyTorch computes for each operator, and how to compare with that."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise as sw

ops = torch.ops.shardwise
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-6, torch.bfloat16: 1e-2, torch.float16: 2e-3}
# The levels of nf4, as QLoRA defines them.
NF4 = torch.tensor(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ]
)


def random(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape).to(device, dtype).requires_grad_()


def constant(*shape, **options):
    return random(*shape, **options).detach()


def plain_rotary_embedding(x, cos, sin):
    turned = x[..., : cos.shape[2]]
    first, second = turned.chunk(2, -1)
    turned = turned * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
    return torch.cat([turned, x[..., cos.shape[2] :]], -1)


def plain_loss(hidden, weight, bias, labels, scale, _chunk=None, logit_scale=1, softcap=None):
    logits = logit_scale * F.linear(hidden, weight, bias).flatten(0, -2)
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    return scale * F.cross_entropy(logits, labels.flatten(), reduction="sum")


def plain_log_probs(hidden, weight, bias, labels, _chunk=None, logit_scale=1, softcap=None):
    logits = logit_scale * F.linear(hidden, weight, bias)
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    logs = logits.log_softmax(-1)
    return (
        logs.gather(-1, labels[..., None])[..., 0],
        -(logs.exp() * logs).sum(-1),
        logs.exp().square().sum(-1).log(),
        logits.mean(-1),
        logits.argmax(-1) == labels,
    )


def plain_attention(query, key, value, first, stop, is_token=None, scale=None, softcap=None):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    keys = torch.arange(key.shape[2])
    sees = (keys >= first[:, None, :, None]) & (keys < stop[:, None, :, None])
    sees = sees if is_token is None else sees & is_token[:, None, None]
    return scores.masked_fill(~sees, -1e300).softmax(-1) * sees @ value


def plain_frozen_linear(x, weight, bias, _outputs, down=None, up=None, scale=1, dropped=None):
    result = F.linear(x, weight, bias)
    low = 0 if down is None else F.linear(F.linear(x if dropped is None else dropped, down), up)
    return result + scale * low


PLAIN = {
    "rms_norm": lambda x, weight, eps, offset=0: F.rms_norm(x, weight.shape, offset + weight, eps),
    "layer_norm": lambda x, weight, bias, eps: F.layer_norm(x, weight.shape, weight, bias, eps),
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "gelu": lambda x, up=None, **form: F.gelu(x, **form) * (1 if up is None else up),
    "rotary_embedding": plain_rotary_embedding,
    "attention": plain_attention,
    "linear": F.linear,
    "frozen_linear": plain_frozen_linear,
    "product": lambda left, right, bias=None, route=None: F.linear(left, right.t(), bias),
    "linear_cross_entropy": plain_loss,
}


def examples(**options):
    """The arguments of one call of each operator."""
    r, c = functools.partial(random, **options), functools.partial(constant, **options)
    labels = torch.tensor([[4, -100, 0], [6, 6, 1]]).to(options.get("device", "cpu"))
    stop = torch.tensor([[1, 2, 3]]).to(labels.device)
    heads, ranges = [(2, count, 3, 5) for count in (4, 2, 2)], (stop // 3, stop)
    blocks = ops.quantize(torch.randn(7, 5), "nf4").to(labels.device)
    return {
        "rms_norm": (r(2, 3, 5), r(5), 1e-3),
        "layer_norm": (r(2, 3, 5), r(5), r(5), 1e-3),
        "norm_backward": (c(2, 3, 5), c(2, 3, 5), c(5), 1e-3, 1.0, True),
        "swiglu": (r(3, 5), r(3, 5)),
        "gelu": (r(3, 5), r(3, 5)),
        "activation_backward": (c(3, 5), c(3, 5), c(3, 5), "gelu"),
        "attention": (*(r(*shape) for shape in heads), *ranges),
        "flash_attention": (*(r(*shape) for shape in heads), *ranges, None, 0.5, 2.0),
        "flash_attention_backward": (
            *(c(*shape) for shape in (heads[0], *heads, heads[0], heads[0][:3])),
            *(*ranges, None, 0.5, None),
        ),
        "frozen_linear": (r(2, 3, 5), c(7, 5), r(7), 7, r(2, 5), r(7, 2), 0.5),
        "frozen_product": (c(3, 5), blocks, [3, 7], False, c(7), c(3, 2), c(2, 7)),
        "quantize": (c(7, 5), "int8"),
        "dequantize": (blocks, 7, 5),
        "rotary_embedding": (r(2, 3, 5, 4), c(1, 5, 4), c(1, 5, 4)),
        "linear": (r(2, 3, 5), r(7, 5), r(7)),
        "product": (r(3, 5), r(5, 7), r(7)),
        "add_product_": (c(3, 7), c(3, 5), c(5, 7)),
        "linear_cross_entropy": (r(2, 3, 5), r(7, 5), r(7), labels, 0.3, 14),
        "linear_cross_entropy_with_gradients": (
            *(c(2, 3, 5), c(7, 5), None, labels, 0.3, 14, 1.0, None),
            [True, True, False],
        ),
        "linear_log_probs": (r(2, 3, 5), r(7, 5), r(7), labels.abs() % 7, 14),
        "linear_log_probs_backward": (
            *(c(2, 3), c(2, 3), c(2, 3, 5), c(7, 5), None, labels.abs() % 7, 14, 1.0, None),
            [True, True, False],
        ),
    }


def results_of(function, inputs, gradient):
    """The output, and the gradient of each input that requires one."""
    output = function(*inputs)
    wanted = [x for x in inputs if getattr(x, "requires_grad", False)]
    return [output, *torch.autograd.grad(output, wanted, gradient.to(output.device, output.dtype))]


def exact(x):
    if not isinstance(x, torch.Tensor):
        return x
    x = x.cpu()
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def assert_as_plain(name, *inputs, **options):
    """Plain PyTorch runs in fp64."""
    dtype, wide = inputs[0].dtype, [exact(x) for x in inputs]
    plain = functools.partial(PLAIN[name], **options)
    gradient = torch.randn(plain(*wide).shape).to(dtype)
    ours = results_of(functools.partial(getattr(ops, name), **options), inputs, gradient)
    for got, wanted in zip(ours, results_of(plain, wide, gradient), strict=True):
        assert got.shape == wanted.shape
        assert (exact(got) - wanted).norm() <= TOLERANCES[dtype] * wanted.norm()


def on_threads(count, function):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return function()
    finally:
        torch.set_num_threads(before)


def rounded(model, format):
    """Gives the linear layers of the blocks the values that they have once quantised."""
    found = sw.describe(model)
    for layer in map(model.get_submodule, found.quantizable):
        weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.t()
        weight.copy_(ops.dequantize(ops.quantize(weight, format), *weight.shape))
    return model


KERNELS = "rms_norm", "layer_norm", "swiglu", "gelu", "rotary_embedding", "flash_attention"
RMS, LAYER_NORM, SWIGLU, GELU, ROTARY, ATTENTION = KERNELS
LOSS = "linear_cross_entropy_with_gradients"


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        self.names.add(op.name().partition(".")[0])
        return op(*args, **kwargs or {})

    def kernels(self):
        ours = {name.partition("::")[2] for name in self.names if name.startswith("shardwise::")}
        return ours & {*KERNELS, LOSS}
