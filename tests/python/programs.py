"""Draws programs of 3 to 8 steps that PyTorch runs on plain tensors, as lines of Python."""

import math
import random
import re

import torch

import program_steps as steps
from program_runs import PlainRun, execute, outcome

MESHES = [(2,), (3,), (2, 2)]
MESH_DIM_NAMES = ("dp", "tp")
SIZES = [1, 2, 2, 3, 3, 4, 4, 5, 6, 7]
MOST_ELEMENTS = 1000
MEMORIES = [
    "contiguous",
    "permuted",
    "sliced",
    "permuted, sliced",
    "offset",
    "expanded",
    "conj",
    "neg",
]
WAYS = ["distribute_tensor", "shards", "uneven shards", "shards and shape", "shards and stride"]
WEIGHTED_STEPS = [
    (steps.VIEWS, 8),
    (steps.COMPLEX_VIEWS, 8),
    (steps.VIEWS_OR_COPIES, 4),
    (steps.POINTWISE, 4),
    (steps.REDUCTIONS, 2),
    (steps.PRODUCTS, 4),
    (steps.LAYERS, 5),
    (steps.INDEXING, 4),
    (steps.AWAY_FROM_ZERO, 1),
    (steps.WITHOUT_TIES, 2),
    (steps.WITHOUT_RULES, 2),
    (steps.SECOND_ORDER, 1),
    (steps.WRITES, 8),
    (steps.FOREACH_WRITES, 5),
]


class UnsuitableError(Exception):
    """What was drawn has no one right result."""


def require(condition):
    if not condition:
        raise UnsuitableError


def has_own_addresses(x):
    span = 1 + sum(
        max(size - 1, 0) * stride for size, stride in zip(x.shape, x.stride(), strict=True)
    )
    return torch.arange(span).as_strided(x.shape, x.stride()).unique().numel() == x.numel()


def is_tame(x, bound):
    return x is None or x.dtype == torch.bool or bool((x.detach().abs() <= bound).all())


class StagedSave:
    """A program so far, and its variables on plain tensors."""

    def __init__(self, rng, mesh_shape):
        self.rng, self.mesh_shape = rng, mesh_shape
        # A foreach op refuses tensors on different slices of the mesh.
        self.uses_slices = len(mesh_shape) > 1 and rng.random() < 0.2
        self.lines, self.run = [], PlainRun()
        self.bases = {}  # For each variable that steps may take, the one whose memory it may share.
        self.read_only = set()  # Bases.

    def __getitem__(self, expression):
        return eval(expression, self.run._scope, self.run._variables)

    def append(self, line):
        self.lines.append(line)
        execute(self.run, line)

    def assign(self, expression, base=None):
        name = f"v{len(self.lines) + 1}"
        self.append(f"{name} = {expression}")
        self.bases[name] = base or name
        return name

    def placements(self, ndim, mesh_ndim, reductions=("sum", "sum", "avg"), is_strided=True):
        def one():
            dim = self.rng.randrange(max(ndim, 1))
            choices = ["Replicate()"] * 2 + [f"Partial({r!r})" for r in reductions[:2]]
            if ndim > 0:
                choices += [f"Shard({dim})"] * 6 + [f"StridedShard({dim}, 2)"] * is_strided
            return self.rng.choice(choices)

        reductions = self.rng.sample(reductions, len(reductions))
        return f"[{', '.join(one() for _ in range(mesh_ndim))}]"

    def given(self, shape, kind, *, may_be_plain=False, is_gradient=False, is_written=False):
        """Adds an input, and returns its name."""
        rng, is_inexact = self.rng, kind in ("real", "complex")
        by = "plain" if may_be_plain and rng.random() < 0.25 else rng.choice(WAYS)
        memories = [one for one in MEMORIES if one != "expanded" or not is_written]
        # ATen chooses by a plain operand's strides which ops to run, so all ranks need the same.
        may_differ = by != "plain" or is_gradient
        count = rng.choice([1, math.prod(self.mesh_shape)]) if may_differ else 1
        options = {"by": by, "memory": rng.choices(memories, k=count)}
        if "expanded" in options["memory"] and shape:
            options["constant_along"] = rng.randrange(len(shape))
        if is_inexact and not is_gradient and not is_written and rng.random() < 0.7:
            options["grad"] = rng.choice(["whole", "shard"]) if "shards" in by else "whole"
        if self.uses_slices and by != "plain" and rng.random() < 0.6:
            options["on"] = rng.choice(MESH_DIM_NAMES)
        arguments = [repr(one) for one in (rng.randrange(1000), tuple(shape), kind)]
        arguments += [f"{key}={value!r}" for key, value in options.items()]
        if by != "plain":
            reductions = ("sum", "sum", "avg") if is_inexact else ()
            if kind == "real" and options.get("grad") != "shard" and rng.random() < 0.1:
                reductions = (rng.choice(["max", "min"]),) * 2
            mesh_ndim = 1 if "on" in options else len(self.mesh_shape)
            is_strided = by not in ("shards", "uneven shards")
            placements = self.placements(len(shape), mesh_ndim, reductions, is_strided)
            arguments.append(f"placements={placements}")

        name = self.assign(f"given({', '.join(arguments)})")
        if "grad" in options or "constant_along" in options:
            self.read_only.add(name)
        if by == "plain" or not is_inexact:
            del self.bases[name]
        return name

    def try_step(self):
        """Adds a step and returns True, or leaves the program as it was."""
        lines, bases, read_only = len(self.lines), dict(self.bases), set(self.read_only)
        family = self.rng.choices(*zip(*WEIGHTED_STEPS, strict=True))[0]
        blanks = Blanks(self, writes=family in (steps.WRITES, steps.FOREACH_WRITES))
        try:
            self.add_step(family, blanks)
        except (UnsuitableError, RuntimeError, IndexError, ValueError, TypeError):
            kept, has_run = self.lines[:lines], len(self.lines) > lines
            self.bases, self.read_only = bases, read_only
            if has_run:
                self.lines = kept
            if has_run and blanks.writes:  # It may have written something before it failed.
                self.lines, self.run = [], PlainRun()
                for line in kept:
                    self.append(line)
            return False
        return True

    def add_step(self, family, blanks):
        step, x, base = self.rng.choice(family), blanks.tensor, self.bases[blanks["x"]]
        require(not (self.uses_slices and "_foreach_" in step))
        require(x.is_complex() or family is not steps.COMPLEX_VIEWS)
        if family is steps.AWAY_FROM_ZERO:
            require((x.abs() > 1e-4).all())
        if family is steps.WITHOUT_TIES:
            require((x.flatten().sort().values.diff() > 1e-7).all())
        if blanks.writes:
            require(base not in self.read_only and has_own_addresses(x))
            if re.search(r"(transpose|squeeze)_\(", step) and x.requires_grad and not x._is_view():
                # A DTensor refuses if it has views, and a later op may have saved one.
                require(self.lines[-1].startswith(f"{blanks['x']} = "))
            self.append(step.format_map(blanks))
            require(is_tame(x, 1e3))
            return
        if family is steps.VIEWS_OR_COPIES:
            self.read_only.add(base)
        is_alias = family in (steps.VIEWS, steps.COMPLEX_VIEWS, steps.VIEWS_OR_COPIES)
        result = self[self.assign(step.format_map(blanks), base if is_alias else None)]
        require(result.numel() <= MOST_ELEMENTS and result.ndim <= 5 and is_tame(result, 1e3))

    def add_backward(self, names):
        outputs = sorted({names[-1], *self.rng.choices(names, k=2)})
        gradients = [
            self.given(self[name].shape, kind_of(self[name]), may_be_plain=True, is_gradient=True)
            for name in outputs
        ]
        call = f"torch.autograd.backward([{', '.join(outputs)}], [{', '.join(gradients)}], True)"
        self.append(call)


def kind_of(x):
    return "complex" if x.is_complex() else "real"


class Blanks(dict):
    """What fills the blanks of one step. Each is drawn by the method of its name, when first asked
    for; a name that ends in 2 is a second draw."""

    def __init__(self, draft, writes):
        self.draft, self.rng, self.writes = draft, draft.rng, writes
        names = list(draft.bases)
        self["x"] = names[-1] if self.rng.random() < 0.6 else self.rng.choice(names)
        self.tensor = draft[self["x"]]
        self.sizes = tuple(self.tensor.shape)

    def __missing__(self, name):
        self[name] = getattr(self, name.removesuffix("2"))()
        return self[name]

    def operand(self, shape):
        """A variable of this shape, old or new, and no alias of what the step writes to."""
        bases = self.draft.bases
        fitting = [
            name
            for name in bases
            if self.draft[name].shape == tuple(shape)
            and not (self.writes and bases[name] == bases[self["x"]])
        ]
        if fitting and self.rng.random() < 0.4:
            return self.rng.choice(fitting)
        return self.draft.given(shape, kind_of(self.tensor), may_be_plain=True)

    def same(self):
        return self.operand(self.sizes)

    def y(self):
        """An operand that broadcasts."""
        kept = self.sizes[self.rng.choice([0, 0, 1]) :]
        return self.operand([size if self.rng.random() < 0.8 else 1 for size in kept])

    def target(self):
        return self.draft.given(self.sizes, kind_of(self.tensor), is_written=True)

    def source(self):
        return self.rng.choice([name for name, base in self.draft.bases.items() if name == base])

    def part(self):
        """A view that may be written to."""
        family = steps.VIEWS + steps.COMPLEX_VIEWS * 2 * self.tensor.is_complex()
        blanks = Blanks(self.draft, self.writes)
        blanks["x"], blanks.tensor, blanks.sizes = self["x"], self.tensor, self.sizes
        expression = self.rng.choice(family).format_map(blanks)
        require(has_own_addresses(self.draft[expression]))
        return expression

    def features(self):
        return self.operand(self.sizes[-1:])

    def matrix(self):
        return self.operand([self.sizes[-1], self.rng.choice(SIZES)])

    def square(self):
        return self.operand([self.sizes[-1]] * 2)

    def filters(self):
        return self.operand([2, self.sizes[-2], 2])

    def mask(self):
        return self.draft.given(self.sizes, "bool", may_be_plain=True)

    def rows(self):
        return self.draft.given(
            [self.rng.choice(SIZES)], self.sizes[self["dim"]], may_be_plain=True
        )

    def indices(self):
        return self.draft.given(self.sizes, self.sizes[self["dim"]], may_be_plain=True)

    def classes(self):
        return self.draft.given(self.sizes[:1] + self.sizes[2:], self.sizes[1], may_be_plain=True)

    def placements(self):
        return self.draft.placements(len(self.sizes), len(self.draft.mesh_shape))

    def dim(self):
        rank = max(len(self.sizes), 1)
        return self.rng.randrange(-rank, rank)

    def index(self):
        return self.rng.randrange(self.sizes[self["dim"]])

    def keep(self):
        return self.rng.random() < 0.5

    def order(self):
        return self.rng.sample(range(len(self.sizes)), len(self.sizes))

    def slices(self):
        def one(size):
            start = self.rng.randrange(size)
            stop = self.rng.randint(start + (self.rng.random() < 0.95), size)
            return self.rng.choice([":", ":", f"{start}:{stop}", f"{start}:", "::2", f"{start}"])

        return ", ".join(map(one, self.sizes)) or "..."

    def shape(self):
        """Another shape of as many elements."""
        left, shape = math.prod(self.sizes), []
        for _ in range(self.rng.randint(0, 3)):
            shape.append(self.rng.choice([n for n in range(1, left + 1) if left % n == 0]))
            left //= shape[-1]
        return [*shape, left]


def draw_program(seed, mesh_shape):
    rng = random.Random(seed)
    while True:
        draft = StagedSave(rng, mesh_shape)
        shape = rng.choices(SIZES, k=rng.choice([1, 2, 2, 2, 3, 3, 4]))
        if math.prod(shape) > MOST_ELEMENTS / 4:
            continue
        draft.given(shape, rng.choice(["real", "real", "complex"]))
        for _ in range(rng.randint(3, 8)):
            while not draft.try_step():
                pass
        names = [name for name in draft.bases if draft[name].requires_grad]
        try:
            for _ in range(rng.choice([1, 1, 1, 2]) if names else 0):
                draft.add_backward(names)
            # A write may change what backward needs, unless torch happened to save a copy for the
            # sake of its strides. A program must not owe it to such luck that it runs.
            ranks = [*range(math.prod(mesh_shape)), None]
            runs = [outcome(PlainRun(rank), draft.lines) for rank in ranks]
        except RuntimeError:
            continue
        if all(is_tame(value, 1e5) for _, value, _ in runs[0]):
            return draft.lines
