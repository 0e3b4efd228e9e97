import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import shardwise as sw
from models import language_model, relative_error, shard_language_model, whole
from plain_muon import DEFAULT_STEPS, PlainMuon
from shardwise import Partial, Replicate, Shard, StridedShard

LR = 0.02
# A number of ranks or their hosts, and the backend: shared desks, and all-to-alls on two backends.
WAYS = {"shared": (4, "shardwise"), "hosts": ("aabb", "shardwise"), "gloo": (4, "gloo")}


@pytest.fixture(params=WAYS)
def on_four(request, ranks):
    hosts, backend = WAYS[request.param]
    return lambda function, *args: ranks.run(hosts, function, *args, backend=backend)


def spread(value, mesh, placements):
    return value.clone() if mesh is None else sw.distribute_tensor(value, mesh, placements)


def gradient_for(shape, step):
    """Of rank one, zero, and full rank in turn; the first is the hardest to get right."""
    if step == 0:
        return torch.randn(*shape[:-1], 1) * torch.randn(shape[-1])
    return torch.randn(shape) * (step - 1)


def assert_follows_plain_muon(cases, matrices_of=lambda p: [p], group=(), **settings):
    """A case is a shape, a mesh, placements, and perhaps other placements for the gradient."""
    plain = [nn.Parameter(torch.randn(shape)) for shape, *_ in cases]
    ours = [nn.Parameter(spread(p.detach(), *c[1:3])) for p, c in zip(plain, cases, strict=True)]
    steps = settings.get("ns_coefficients", DEFAULT_STEPS)
    reference = PlainMuon(plain, LR, matrices_of, steps)
    optimizer = sw.optim.Muon(
        [{"params": ours, **dict(group)}], LR, ns_dtype=torch.float32, **settings
    )
    for step in range(3):
        starts = [
            (p.detach().clone(), whole(q.detach()).clone())
            for p, q in zip(plain, ours, strict=True)
        ]
        for p, q, case in zip(plain, ours, cases, strict=True):
            p.grad = gradient_for(p.shape, step)
            q.grad = spread(p.grad, case[1], case[-1])
        reference.step()
        optimizer.step()
        for p, q, (p0, q0), case in zip(plain, ours, starts, cases, strict=True):
            assert relative_error(whole(q.detach()) - q0, p - p0) < 1e-3, (step, case)
    for q, momentum in zip(ours, reference.momenta, strict=True):
        kept = optimizer.state[q]["momentum_buffer"]
        assert sw.to_local(kept).shape == sw.to_local(q).shape
        assert_close(whole(kept), momentum)


def check_one_dimension():
    mesh = sw.init_device_mesh("cpu", (dist.get_world_size(),))
    shapes = [(10, 6), (6, 10), (1, 5), (2, 1), (0, 3)]
    placements = [Shard(0), Shard(1), Replicate(), StridedShard(0, split_factor=2)]
    cases = [(shape, mesh, [one]) for shape in shapes for one in placements]
    assert_follows_plain_muon([*cases, ((10, 6), mesh, [Shard(0)], [Partial()])])


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_a_sharded_matrix_gets_the_whole_matrix_update(ranks, size):
    ranks.run(size, check_one_dimension)


def check_two_dimensions(bucket_bytes):
    mesh = sw.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    layouts = [
        (mesh, [StridedShard(0, split_factor=2), Shard(0)]),
        (mesh, [Shard(0), Shard(1)]),
        (mesh, [Shard(1), Shard(1)]),
        (mesh, [Replicate(), Shard(0)], [Partial("avg"), Shard(1)]),
        (mesh, [Replicate(), Replicate()]),
        (mesh["tp", "dp"], [Shard(0), Shard(1)]),
        (mesh["tp"], [Shard(1)]),
        (mesh["dp"], [Shard(0)]),
        (None, None),
    ]
    cases = [(shape, *layout) for shape in [(10, 6), (5, 7), (1, 3)] for layout in layouts]
    assert_follows_plain_muon(cases, bucket_bytes=bucket_bytes)
    assert_follows_plain_muon(cases, bucket_bytes=bucket_bytes, replica_mesh=mesh)


@pytest.mark.parametrize("bucket_bytes", [1, 600, 1 << 20])
def test_meshes_and_layouts_mix_in_one_optimizer(on_four, bucket_bytes):
    on_four(check_two_dimensions, bucket_bytes)


def check_slice_of_three_dimensions():
    mesh = sw.init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
    if mesh.get_local_rank("pp") == 0:  # The other stage has no matrices.
        stage = mesh["dp", "tp"]
        assert_follows_plain_muon([((10, 6), stage, [Shard(0), Shard(1)])] * 3)
    dist.barrier(dist.new_group())


def test_a_slice_of_the_mesh_needs_no_other_rank(ranks):
    ranks.run(8, check_slice_of_three_dimensions)


def check_readings():
    mesh = sw.init_device_mesh("cpu", (2, 2))
    layouts = [[Shard(0), Shard(0)], [Shard(0), Shard(1)], [Replicate(), Shard(-1)]]

    def check(shape, matrices_of, **group):
        assert_follows_plain_muon([(shape, mesh, one) for one in layouts], matrices_of, group)

    check((5, 6, 4), torch.unbind)
    check((5, 3, 2, 2), lambda p: [p.flatten(1)])
    check((5, 3, 4), lambda p: [p.flatten(1)], flatten=True)
    check((2, 3, 4, 5), lambda p: p.flatten(0, 1).unbind(), flatten=False)
    check((15, 4), lambda p: p.split([9, 3, 3]), split=[3, 1, 1])
    check((4, 15), lambda p: p.chunk(3, 1), split=3, split_dim=1)
    check((3, 10, 4), lambda p: [part for one in p for part in one.chunk(2)], split=2)


def test_stacks_kernels_and_fused_weights(on_four):
    on_four(check_readings)


@pytest.mark.parametrize(
    "shape", [(200, 200), (193, 700), (700, 193), (97, 400), (800, 810)], ids=str
)
def test_symmetric_products_and_the_gram_form_are_as_accurate(shape):
    torch.manual_seed(0)
    side = min(shape)
    left, right = (torch.linalg.qr(torch.randn(size, side)).Q for size in shape)
    for spectrum in [torch.logspace(0, -8, side), torch.arange(side) < 3, torch.ones(side)]:
        for coefficients in [DEFAULT_STEPS, sw._C.polar_express(5)]:
            p, q = (nn.Parameter(torch.zeros(shape)) for _ in range(2))
            p.grad = q.grad = left * spectrum @ right.T
            PlainMuon([p], LR, steps=coefficients).step()
            sw.optim.Muon([q], LR, ns_coefficients=coefficients, ns_dtype=torch.float32).step()
            assert relative_error(q, p) < 1e-3


def test_a_stack_of_large_matrices():
    """Some CPUs multiply these in tiles, one at a time."""
    torch.manual_seed(0)
    cases = [(shape, None, None) for shape in [(3, 171, 301), (3, 301, 171)]]
    assert_follows_plain_muon(cases, matrices_of=list)


def test_coefficients_step_by_step():
    steps = [(4.0, -6.0, 2.9), (3.7, -5.5, 2.4), (1.5, -0.5, 0)]
    assert_follows_plain_muon([((6, 30), None, None)], ns_coefficients=steps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_polar_express_converges(dtype):
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(size, 20)).Q for size in (20, 50))
    p = nn.Parameter(torch.zeros(20, 50))
    p.grad = left * torch.logspace(0, -2.5, 20) @ right.T
    sw.optim.Muon([p], 1, ns_coefficients="polar_express", ns_steps=9, ns_dtype=dtype).step()
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    assert_close(torch.linalg.svdvals(p.detach()), torch.ones(20), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lr": torch.tensor(0.1), "nesterov": False, "momentum": 0.5, "weight_decay": 0},
        {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "ns_coefficients": (2, -1.5, 0.5)},
        {"eps": 100.0},
    ],
    ids=["defaults", "momentum", "iteration", "eps"],
)
@pytest.mark.parametrize("ns_dtype", [None, torch.bfloat16, torch.float32])
def test_it_is_torchs_muon_and_resumes_from_its_state(settings, ns_dtype):
    torch.manual_seed(0)
    plain = [nn.Parameter(torch.zeros(shape)) for shape in [(40, 16), (16, 40)]]
    twins = copy.deepcopy(plain)
    theirs = torch.optim.Muon(plain, **settings)
    ours = sw.optim.Muon(twins, **settings, ns_dtype=ns_dtype)
    assert ours.defaults.items() >= theirs.defaults.items()
    for step in range(4):
        for p, q in zip(plain, twins, strict=True):
            p.grad = q.grad = torch.randn_like(p)
        if step == 2:
            ours = sw.optim.Muon(twins, ns_dtype=ns_dtype)
            ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
        theirs.step()
        with torch.autocast("cpu", torch.float16):
            ours.step()
    assert ours.param_groups[0]["ns_dtype"] == ns_dtype
    for p, q in zip(plain, twins, strict=True):
        assert relative_error(q, p) < 0.03
        assert_close(ours.state[q], theirs.state[p])


def count_work(shape, placements, count, settings):
    """The matrices that this rank orthogonalises in a step, and the collectives that move data."""
    mesh = sw.init_device_mesh("cpu", (2, 2))
    home = None if placements is None else mesh
    parameters = [nn.Parameter(spread(torch.randn(shape), home, placements)) for _ in range(count)]
    for p in parameters:
        p.grad = p.detach().clone()
    replicas = {"replica_mesh": mesh} if placements is None else {}
    optimizer = sw.optim.Muon(parameters, ns_dtype=torch.float32, **settings, **replicas)
    optimizer.step()
    events = []
    with (
        sw.debug.CollectiveTracer(events.append),
        torch.profiler.profile(record_shapes=True) as profile,
    ):
        optimizer.step()
    assert all(event.phase == "optimizer" for event in events)
    batches = [
        e.input_shapes[0][0] for e in profile.events() if e.name == "shardwise::orthogonalize"
    ]
    return sum(batches), [event.name for event in events if event.bytes > 0]


@pytest.mark.parametrize(
    ("shape", "placements", "settings", "each", "exchanges"),
    [
        ((8, 6), [Shard(0), Shard(1)], {}, 2, 2),
        ((8, 6), [Shard(0), Shard(1)], {"bucket_bytes": 8 * 6 * 4}, 2, 4),
        ((8, 6), [Replicate(), Shard(0)], {}, 2, 2),
        ((8, 6), [Replicate(), Replicate()], {}, 2, 1),
        ((8, 6), None, {}, 2, 1),
        ((4, 8, 6), [Shard(0), Shard(0)], {}, 8, 0),
    ],
    ids=["sharded", "two buckets", "hybrid", "replicated", "plain", "experts"],
)
def test_each_matrix_is_orthogonalised_once(ranks, shape, placements, settings, each, exchanges):
    arguments = shape, placements, 8, settings
    assert ranks.run(4, count_work, *arguments) == [(each, [])] * 4
    assert (
        ranks.run(4, count_work, *arguments, backend="gloo")
        == [(each, ["all_to_all"] * exchanges)] * 4
    )


def check_changing_gradients():
    mesh = sw.init_device_mesh("cpu", (2,))
    plain = [nn.Parameter(torch.randn(shape)) for shape in [(3, 4), (30, 7), (3, 4)]]
    ours = [nn.Parameter(spread(p.detach(), mesh, [Shard(0)])) for p in plain]
    reference, optimizer = PlainMuon(plain, LR), sw.optim.Muon(ours, LR, ns_dtype=torch.float32)

    def give_gradients(used):
        for index, (p, q) in enumerate(zip(plain, ours, strict=True)):
            p.grad = torch.randn_like(p) if index in used else None
            q.grad = spread(p.grad, mesh, [Shard(0)]) if index in used else None

    for used in [{0}, {0, 1, 2}, set(), {2}, {0, 2}]:
        give_gradients(used)
        reference.step()
        optimizer.step()
    assert_close([whole(q.detach()) for q in ours], [p.detach() for p in plain])

    before = [q.to_local().clone() for q in ours]
    ours[2 * dist.get_rank()].grad = None
    with pytest.raises(sw.CollectiveMismatchError, match="Muon's step"):
        optimizer.step()
    assert_close([q.to_local() for q in ours], before, atol=0, rtol=0)


def test_parameters_without_gradients_are_left_alone_if_the_ranks_agree(ranks):
    ranks.run(2, check_changing_gradients)


@pytest.mark.parametrize(
    ("shape", "group", "message"),
    [
        ((5,), {}, r"w: Muon takes only matrices, got a parameter of shape \(5,?\)"),
        ((4, 4), {"weight_decy": 0}, "no setting 'weight_decy'; did you mean 'weight_decay'"),
        ((4, 4), {"split": 3}, r"cannot be split in the ratio \(1, 1, 1\)"),
        ((4, 4), {"split": [4, 0]}, "positive sizes"),
        ((4, 4), {"betas": (0.9, 0.9)}, "no setting 'betas'"),
        ((4, 4), {"split": [2**62] * 4}, "positive sizes"),
        ((4, 4), {"split": 0}, "number of parts"),
        ((4, 4), {"split_dim": 2}, "0 for rows"),
        ((4, 4), {"lr": -1}, "lr must not be negative"),
        ((4, 4), {"momentum": math.nan}, "momentum must not be negative"),
        ((4, 4), {"adjust_lr_fn": "rms"}, "match_rms_adamw"),
        ((4, 4), {"ns_dtype": torch.float16}, "ns_dtype must be"),
        ((4, 4), {"ns_steps": 100}, "below 100"),
        ((4, 4), {"ns_coefficients": "polar"}, "polar_express"),
        ((4, 4), {"ns_coefficients": [(1, 2, 3)], "ns_steps": 2}, "lists 1 steps"),
    ],
)
def test_a_bad_group_is_refused_and_not_added(shape, group, message):
    optimizer = sw.optim.Muon([("first", nn.Parameter(torch.ones(2, 2)))])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [("w", nn.Parameter(torch.ones(shape)))], **group})
    assert len(optimizer.param_groups) == 1


def check_accumulation():
    tokens = torch.randint(97, (16, 9)).chunk(2)[dist.get_rank()]
    results = []
    for microbatches in (1, 4):
        model = shard_language_model(language_model("qwen3_moe"))
        start = [whole(p.detach()) for p in model.parameters()]
        optimizer = sw.optim.muon_with_adamw(model, ns_dtype=torch.float32, adamw={"eps": 1e-4})
        with torch.profiler.profile(record_shapes=True) as profile:
            for part in tokens.chunk(microbatches):
                (model(part, labels=part).loss / microbatches).backward()
            optimizer.step()
        calls = [e for e in profile.events() if e.name == "shardwise::orthogonalize"]
        moves = [whole(p.detach()) - p0 for p, p0 in zip(model.parameters(), start, strict=True)]
        results.append(
            (
                torch.cat([move.flatten() for move in moves]),
                sum(e.input_shapes[0][0] for e in calls),
            )
        )
    (one, one_count), (four, four_count) = results
    assert relative_error(four, one) < 1e-3
    assert one_count == four_count
    return one_count


def test_microbatches_give_the_same_weights_with_one_orthogonalisation(ranks):
    # Each of two layers has four attention matrices, a router, and five experts of two.
    assert sum(ranks.run(2, check_accumulation)) == 2 * (4 + 1 + 5 * 2)


def final_loss(create_optimizer):
    """A student learns a random teacher of its own shape, from inputs of unequal scales."""
    torch.manual_seed(0)

    def network():
        return nn.Sequential(
            nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8)
        )

    teacher, student = network(), network()
    mixing = torch.randn(32, 32) * torch.logspace(0, -1, 32)[:, None]
    inputs = torch.randn(201, 128, 32) @ mixing
    targets = teacher(inputs).detach()
    optimizer = create_optimizer(student)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 200)
    for x, y in zip(inputs[1:], targets[1:], strict=True):
        F.mse_loss(student(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return F.mse_loss(student(inputs[0]), targets[0]).item()


def test_it_reaches_a_lower_loss_than_adamw_each_at_its_best_rate():
    rates = [1e-3, 3e-3, 1e-2, 3e-2, 1e-1]
    muon = [
        final_loss(lambda m, lr=lr: sw.optim.muon_with_adamw(m, lr, 0, ns_dtype=torch.float32))
        for lr in rates
    ]
    adamw = [
        final_loss(lambda m, lr=lr: sw.optim.AdamW(m.parameters(), lr, weight_decay=0))
        for lr in rates
    ]
    print(muon, adamw)
    assert min(muon) < 0.8 * min(adamw)
