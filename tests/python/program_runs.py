"""Runs the text of a program on plain tensors and on DTensors, and compares all that it computes.

Beside torch, a program may call the public methods of `PlainRun`. They are all that differs between
the two runs.
"""

import math
import random

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

import shardwise as sw
from shardwise import DTensor, Partial, Replicate, Shard, StridedShard

NAMES = {
    "torch": torch,
    "F": F,
    **{kind.__name__: kind for kind in (Partial, Replicate, Shard, StridedShard)},
}
DTYPES = {"real": torch.float64, "complex": torch.complex128}


def values_of(seed, shape, kind, constant_along=None):
    """`kind` is "real", "complex", "bool", or the number below which indices are drawn."""
    generator = torch.Generator().manual_seed(seed)
    own = [1 if dim == constant_along else size for dim, size in enumerate(shape)]
    if kind in DTYPES:
        values = torch.randn(own, dtype=DTYPES[kind], generator=generator)
    elif kind == "bool":
        values = torch.rand(own, generator=generator) < 0.5
    else:
        values = torch.randint(kind, own, generator=generator)
    return values.expand(shape).clone(memory_format=torch.contiguous_format)


def in_memory(values, memory, seed, constant_along):
    """A new tensor with these values, which lies in memory as `memory` says."""
    rng, shape = random.Random(seed), values.shape
    if memory == "expanded" and constant_along is not None and values.numel() > 0:
        return values.narrow(constant_along, 0, 1).clone().expand(shape).detach()
    if memory == "conj" and values.is_complex():
        return values.conj_physical().conj().detach()
    if memory == "neg" and values.is_floating_point():
        return torch.complex(values, -values).conj().imag.detach()
    order, steps, starts = list(range(values.ndim)), [1] * values.ndim, [0] * values.ndim
    if "permuted" in memory:
        rng.shuffle(order)
    if "sliced" in memory:
        steps, starts = ([rng.choice(choices) for _ in shape] for choices in ([1, 2], [0, 1]))
    room = [start + size * step for start, size, step in zip(starts, shape, steps, strict=True)]
    offset = 3 if memory == "offset" else 0
    # A kernel that ignores strides reads the sevens.
    base = values.new_full((offset + math.prod(room),), 7)[offset:].view([room[d] for d in order])
    base = base.permute([order.index(dim) for dim in range(values.ndim)])
    return base[tuple(map(slice, starts, room, steps))].copy_(values).detach()


def reduced(placements):
    return [Replicate() if p.is_partial() else p for p in placements]


class PlainRun:
    def __init__(self, rank=0):
        """Inputs lie in memory as they do on `rank`; with None, they are all contiguous."""
        self._rank = rank
        self._scope = NAMES | {name: getattr(self, name) for name in dir(self) if name[0] != "_"}
        self._variables = {}
        self._gradient_readers = []
        self._records = []

    def given(self, seed, shape, kind, *, memory, grad=None, constant_along=None, **spread):
        """An input. `memory` says how each rank's part lies, or all ranks'."""
        values = values_of(seed, shape, kind, constant_along)
        own = "contiguous" if self._rank is None else memory[self._rank % len(memory)]
        whole = in_memory(values, own, seed, constant_along)
        if grad:
            self._gradient_readers.append(lambda: whole.grad)
        return whole.requires_grad_(bool(grad))

    def redistribute(self, x, placements):
        return x

    def on_shards(self, function, x, placements):
        """A pointwise `function`, between to_local() and from_local()."""
        return function(x)

    def gathered(self, x):
        """A round trip through full_tensor()."""
        return x.clone()


class SpreadRun(PlainRun):
    def __init__(self, mesh):
        super().__init__(dist.get_rank())
        self._mesh = mesh

    def given(
        self,
        seed,
        shape,
        kind,
        *,
        memory,
        by,
        placements=(),
        on=None,
        grad=None,
        constant_along=None,
    ):
        """`by` is how it becomes a DTensor, and `grad` is whether that or its shard is the leaf."""
        mesh = self._mesh[on] if on else self._mesh

        def draw(seed):
            return values_of(seed, shape, kind, constant_along)

        def lay_out(values):
            return in_memory(values, memory[self._rank % len(memory)], seed, constant_along)

        if by == "plain":
            x = lay_out(draw(seed))
        elif by == "distribute_tensor":
            x = sw.distribute_tensor(lay_out(draw(seed)), mesh, placements)
        else:
            term = _own_term(draw, seed, mesh, placements)
            local = lay_out(_own_shard(term, seed, mesh, placements, by == "uneven shards"))
            options = {
                "shards and shape": {"shape": shape},
                "shards and stride": {"shape": shape, "stride": _strides(shape, memory[0], seed)},
            }.get(by, {})
            x = DTensor.from_local(
                local.requires_grad_(grad == "shard"), mesh, placements, **options
            )
            if grad == "shard":
                whole_shape = options.get("shape")
                self._gradient_readers.append(
                    lambda: _joined(local.grad, mesh, placements, whole_shape)
                )
                return x
        if grad:
            self._gradient_readers.append(lambda: _gradient_of(x))
        return x.requires_grad_(bool(grad))

    def redistribute(self, x, placements):
        return x.redistribute(self._mesh, placements)

    def on_shards(self, function, x, placements):
        local = x.redistribute(self._mesh, reduced(placements)).to_local()
        return DTensor.from_local(function(local), self._mesh, reduced(placements), x.shape)

    def gathered(self, x):
        return DTensor.from_local(x.full_tensor(), self._mesh)


def _strides(shape, memory, seed):
    return in_memory(torch.zeros(shape), memory, seed, None).stride()


def _own_term(draw, seed, mesh, placements):
    """What this rank holds of the values before they are sharded: all ranks' terms differ."""
    term = draw(seed)
    for dim, placement in enumerate(placements):
        if not placement.is_partial():
            continue
        size, own = mesh.shape[dim], mesh.get_coordinate()[dim]
        noise = [draw(seed + 1000 * (dim + 1) + member) for member in range(size)]
        if placement.reduce_op in ("sum", "avg"):
            share = term / size if placement.reduce_op == "sum" else term
            term = share + noise[own] - sum(noise) / size
        else:
            distance = noise[own] - torch.stack(noise).amin(0)
            term = term + (distance if placement.reduce_op == "min" else -distance)
    return term


def _own_shard(whole, seed, mesh, placements, is_uneven):
    if not is_uneven:
        return sw.distribute_tensor(whole, mesh, reduced(placements), src_data_rank=None).to_local()
    for dim, placement in enumerate(placements):
        if isinstance(placement, Shard):
            rng, length = random.Random(seed + dim), whole.size(placement.dim)
            cuts = sorted(rng.randint(0, length) for _ in range(mesh.shape[dim] - 1))
            whole = whole.tensor_split(cuts, placement.dim)[mesh.get_coordinate()[dim]]
    return whole


def _joined(gradient, mesh, placements, shape):
    """The gradient of a DTensor, given that of this rank's shard."""
    if gradient is None:
        return None
    averaged = math.prod(
        n for n, p in zip(mesh.shape, placements, strict=True) if p == Partial("avg")
    )
    return DTensor.from_local(gradient * averaged, mesh, reduced(placements), shape)


def _gradient_of(leaf):
    assert isinstance(leaf, DTensor) or not isinstance(leaf.grad, DTensor), "it must be plain"
    return leaf.grad


def execute(run, line):
    exec(line, run._scope, run._variables)


def _record(run, label, value):
    """Keeps the whole value, and the geometry that all ranks must agree on."""
    geometry = None
    if isinstance(value, DTensor):
        geometry = str((value.placements, value.stride(), value.is_conj(), value.is_neg()))
        value = value.detach().full_tensor()
    elif value is not None:
        value = value.detach().clone()
    run._records.append((label, value, geometry))


def outcome(run, lines):
    """The records of each new variable, of all variables after a write, and of each gradient."""
    for number, line in enumerate(lines, 1):
        before = set(run._variables)
        try:
            execute(run, line)
            if line.startswith("torch.autograd.backward"):
                continue  # It may take a gradient that it is given for a leaf's own, and add to it.
            for name in [name for name in run._variables if name not in before] or run._variables:
                _record(run, f"{name} after line {number}", run._variables[name])
        except Exception as error:
            error.add_note(f"at line {number}")
            raise
    for index, read in enumerate(run._gradient_readers):
        _record(run, f"the gradient of leaf {index + 1}", read())
    return run._records


def assert_runs_as_on_plain_tensors(mesh, lines):
    expected, actual = outcome(PlainRun(), lines), outcome(SpreadRun(mesh), lines)
    geometries = sw.lifecycle.exchange([geometry for *_, geometry in actual])
    for (label, ours, _), (_, theirs, _), *seen in zip(actual, expected, *geometries, strict=True):
        assert len(set(seen)) == 1, f"the ranks disagree about {label}: {seen}"
        assert_close(ours, theirs, rtol=1e-7, atol=1e-8, msg=lambda text, at=label: f"{at}: {text}")
