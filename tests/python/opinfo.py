"""Runs PyTorch's own database of ops on DTensors, against the same calls on plain tensors.

As a script it runs all of it, on 2 ranks, 3 ranks and a 2x2 mesh, and prints the counts.
"""

import argparse
import contextlib
import io
import itertools
import random
import sys
import warnings
from collections import Counter

import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import shardwise as sw
from rank_pool import RankPool

MESHES = [(2,), (3,), (2, 2)]
SAMPLES = 12  # Of each op, drawn evenly from those that it has.
REFUSED = {"tensor_split"}  # ATen reads the storage of its tensor of indices.
TOLERANCES = {"rtol": 2e-3, "atol": 2e-4, "equal_nan": True}


def database():
    """The dense, deterministic fp32 ops by name."""
    from torch.testing._internal.common_methods_invocations import op_db

    return {
        op.full_name: op
        for op in op_db
        if torch.float32 in op.supported_dtypes("cpu")
        and not getattr(op, "has_nondeterministic_output", False)
        and not any(word in op.full_name for word in ["sparse", "empty"])
        and "wrapper_set_seed" not in getattr(getattr(op.op, "__code__", None), "co_names", ())
    }


def run_call(op, values, structure):
    """The results, and the gradients of the inputs that take one."""
    first, args, kwargs, process = pytree.tree_unflatten(values, structure)
    results = op(first, *args, **kwargs)
    leaves = [v for v in values if isinstance(v, torch.Tensor) and v.requires_grad]
    outputs = [
        out
        for out in pytree.tree_leaves(process(results))
        if isinstance(out, torch.Tensor) and out.requires_grad
    ]
    if not outputs or not leaves:
        return results, []
    weights = [torch.linspace(1, 2, out.numel()).view(out.shape).to(out.dtype) for out in outputs]
    return results, torch.autograd.grad(outputs, leaves, weights, allow_unused=True)


def gathered(tree):
    return [v.full_tensor() if isinstance(v, sw.DTensor) else v for v in pytree.tree_leaves(tree)]


def layouts(values, mesh):
    """Every dimension in turn on all inputs, and then on each input alone."""
    tensors = [i for i, v in enumerate(values) if isinstance(v, torch.Tensor)]
    rank = max((values[i].ndim for i in tensors), default=0)
    groups = [tensors, *([i] for i in tensors[:4] if len(tensors) > 1)]
    for sharded, dim in itertools.product(groups, range(max(rank, 1))):
        yield {
            i: [
                sw.Shard((dim + axis * (dim % 2 == 0)) % values[i].ndim)
                if i in sharded and values[i].ndim > 0
                else sw.Replicate()
                for axis in range(mesh.ndim)
            ]
            for i in tensors
        }


def check_op(op, mesh):
    """One of "rule", "fallback", "no tensors", "refused" and "wrong", and an example."""
    verdict = "no tensors", ""
    torch.manual_seed(0)
    random.seed(0)
    samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd))
    for sample in samples[:: max(1, len(samples) // SAMPLES)]:
        call = sample.input, sample.args, sample.kwargs, sample.output_process_fn_grad
        values, structure = pytree.tree_flatten(call, is_leaf=lambda v: isinstance(v, torch.Size))
        tensors = [v for v in values if isinstance(v, torch.Tensor)]
        if not tensors or any(t.layout != torch.strided for t in tensors):
            continue

        def copies(make, values=values):
            return [
                make(i, v.detach().clone()).requires_grad_(v.requires_grad)
                if isinstance(v, torch.Tensor)
                else v
                for i, v in enumerate(values)
            ]

        try:
            expected = pytree.tree_leaves(run_call(op, copies(lambda _, v: v), structure))
        except Exception:
            continue
        if any(isinstance(v, torch.Tensor) and v.layout != torch.strided for v in expected):
            continue
        for layout in layouts(values, mesh):
            where = f"{[tuple(t.shape) for t in tensors]} {list(layout.values())} {sample.kwargs}"[
                :300
            ]
            inputs = copies(
                lambda i, v, layout=layout: sw.distribute_tensor(
                    v, mesh, layout[i], src_data_rank=None
                )
            )
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    found = sw.debug.explain(run_call, op, inputs, structure)
            except sw.Error:
                raise
            except Exception as error:
                return "refused", f"{where}: {type(error).__name__}: {str(error)[:200]}"
            try:
                actual = gathered(found.result)
                for ours, theirs in zip(actual, expected, strict=True):
                    assert_close(ours, theirs, **TOLERANCES)
            except (AssertionError, ValueError) as error:
                return "wrong", f"{where}: {str(error)[:200]}"
            if found.fallbacks:
                verdict = "fallback", ", ".join(found.fallbacks)
            elif verdict[0] != "fallback":
                verdict = "rule", ""
    return verdict


def check_ops(shape, names):
    warnings.simplefilter("ignore")
    mesh, ops = sw.init_device_mesh("cpu", shape), database()
    verdicts = {}
    for name in names:
        verdict = check_op(ops[name], mesh)
        assert len({kind for kind, _ in sw.lifecycle.exchange(verdict)}) == 1, (name, verdict)
        verdicts[name] = verdict
    return verdicts


def main():
    import opinfo  # The ranks cannot find functions of __main__.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--meshes", type=int, nargs="*", default=range(len(MESHES)))
    arguments = parser.parse_args()
    names = arguments.names or list(database())
    pool, is_met = RankPool(), True
    for shape in (MESHES[index] for index in arguments.meshes):
        verdicts = {}
        for name in names:
            try:
                verdicts |= pool.run(
                    torch.Size(shape).numel(), opinfo.check_ops, shape, [name], timeout=20
                )[0]
            except AssertionError as error:
                verdicts[name] = "wrong", str(error)[-600:]
            if verdicts[name][0] in ("wrong", "refused"):
                print(shape, name, *verdicts[name], flush=True)
        counts = Counter(kind for kind, _ in verdicts.values())
        passed = counts["rule"] + counts["fallback"]
        share = passed / (len(verdicts) - counts["no tensors"])
        print(f"mesh {shape}: {dict(counts)}; {share:.1%} pass", flush=True)
        is_met &= counts["wrong"] == 0 and share >= 0.98
    pool.close()
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
