"""Kernels of the simulated device that take and give what an H100's do, and not a CPU's."""

import functools
import itertools
import math

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

_library = torch.library.Library("aten", "IMPL")


def _scores(query, key, bias, scale):
    key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    return query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5) + bias


def _attend(query, key, value, bias, scale):
    scores = _scores(query, key, bias, scale)
    value = value.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    return scores.softmax(-1).nan_to_num() @ value.float(), scores.logsumexp(-1)


def _gradients(gradient, query, key, value, output, lse, bias, scale):
    """Like a real kernel, this trusts the `output` and the `lse` that it is given."""
    copies = query.shape[-3] // key.shape[-3]
    keys, values = (one.float().repeat_interleave(copies, -3) for one in (key, value))
    weights = (_scores(query, key, bias, scale) - lse[..., None]).exp().nan_to_num()
    gradient = gradient.float()
    mean = (gradient * output).sum(-1, keepdim=True)
    slopes = weights * (gradient @ values.mT - mean) * (scale or query.shape[-1] ** -0.5)
    to_keys, to_values = slopes.mT @ query.float(), weights.mT @ gradient
    return slopes @ keys, *(one.unflatten(-3, (-1, copies)).sum(-3) for one in (to_keys, to_values))


def _by_position(heads, dtype):
    return heads.to(dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _bias_of(query, key, bias, is_causal):
    if is_causal:
        return torch.full((query.shape[2], key.shape[2]), -math.inf).triu(1)
    return 0 if bias is None else bias


def efficient(query, key, value, bias, _wants_lse, _dropout=0, is_causal=False, *, scale=None):
    bias = _bias_of(query, key, bias, is_causal)
    output, lse = _attend(query, key, value, bias, scale)
    seeds = torch.zeros(2, dtype=torch.long).clone().unbind()
    return _by_position(output, query.dtype), F.pad(lse, (0, -lse.shape[2] % 32)), *seeds


def efficient_backward(gradient, query, key, value, bias, output, lse, *rest, scale=None):
    # The kernel does not ask for the output's strides, but takes them to be what forward gave.
    output = output.as_strided(output.shape, _by_position(output, output.dtype).stride())
    bias = _bias_of(query, key, bias, is_causal=len(rest) > 4 and rest[4])
    inputs = gradient, query, key, value, output, lse[..., : query.shape[2]], bias
    found = _gradients(*inputs, scale)
    return *(_by_position(one, query.dtype) for one in found), None


def _sequences(query, key, query_ends, key_ends, most_queries, most_keys, is_causal, window):
    """Yields the queries, the keys and the mask of each, whose last query is at its last key."""
    assert query.dtype in (torch.bfloat16, torch.float16), "flash attention takes 16-bit floats"
    assert query.dim() == 3 and query.shape[2] % 8 == 0 and query.stride(2) == key.stride(2) == 1  # noqa: PT018
    assert query_ends.dtype == key_ends.dtype == torch.int32
    assert (query_ends[-1], key_ends[-1]) == (len(query), len(key))
    left, right = window.get("window_size_left", -1), window.get("window_size_right", -1)
    right = 0 if is_causal else right
    spans = (itertools.pairwise(ends.tolist()) for ends in (query_ends, key_ends))
    for (a, b), (c, d) in zip(*spans, strict=True):
        assert b - a <= most_queries and d - c <= most_keys  # noqa: PT018
        ahead = torch.arange(c - d, 0) - torch.arange(a - b, 0)[:, None]
        hidden = (ahead > right) & (right >= 0) | (-ahead > left) & (left >= 0)
        yield slice(a, b), slice(c, d), torch.zeros(hidden.shape).masked_fill(hidden, -math.inf)


def flash(query, key, value, *rest, scale=None, **window):
    *lengths, _dropout, is_causal, _wants_mask = rest
    output, lse = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    for queries, keys, bias in _sequences(query, key, *lengths, is_causal, window):
        heads = (one.transpose(0, 1) for one in (query[queries], key[keys], value[keys]))
        result, lse[:, queries] = _attend(*heads, bias, scale)
        output[queries] = result.transpose(0, 1)
    seeds = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return output, lse.masked_fill(lse.isneginf(), math.inf), *seeds, torch.empty(0)


def flash_backward(gradient, query, key, value, output, lse, *rest, scale=None, **window):
    *lengths, _dropout, is_causal, _seed, _unused = rest
    lse = lse.as_strided((query.shape[1], len(query)), (len(query), 1))
    results = [torch.empty_like(one) for one in (query, key, value)]
    for queries, keys, bias in _sequences(query, key, *lengths, is_causal, window):
        inputs = gradient[queries], query[queries], key[keys], value[keys], output[queries]
        found = _gradients(*(one.transpose(0, 1) for one in inputs), lse[:, queries], bias, scale)
        for result, place, part in zip(results, (queries, keys, keys), found, strict=True):
            result[place] = part.transpose(0, 1)
    return tuple(results)


def convolution_backward(gradient, inputs, weight, *options):
    return torch.ops.aten.convolution_backward(gradient, inputs, weight, [len(weight)], *options)


def histogram(values, *options):
    return values.float().histc(*options).to(values.dtype)


def register(host_view):
    def on_device(kernel, *args, **kwargs):
        def uploaded(result):
            copy = torch.empty_like(result, device=args[0].device)
            host_view(copy).copy_(result)
            return copy

        views = (host_view(one) if torch.is_tensor(one) else one for one in args)
        return tree_map_only(torch.Tensor, uploaded, kernel(*views, **kwargs))

    for name, kernel in {
        "_scaled_dot_product_efficient_attention": efficient,
        "_scaled_dot_product_efficient_attention_backward": efficient_backward,
        "convolution_overrideable": torch.convolution,
        "convolution_backward_overrideable": convolution_backward,
        "_flash_attention_forward": flash,
        "_flash_attention_backward": flash_backward,
        "histc": histogram,
        "_grouped_mm": torch._grouped_mm,  # Without it, ATen would read the offsets on the host.
    }.items():
        _library.impl(name, functools.partial(on_device, kernel), "PrivateUse1")
