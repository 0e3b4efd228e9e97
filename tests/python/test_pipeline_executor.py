"""Stages and plans of a user's own, and what happens when a stage fails."""

import copy
import os
import signal
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise as sw
from models import relative_error
from pipelines import SCHEDULES, assert_own_gradients
from shardwise.pipeline import Plan, Schedule, Stage


class Link(nn.Module):
    """Passes on tensors of many kinds, with shapes that depend on the data."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 5)
        self.scaled = nn.utils.parametrizations.weight_norm(nn.Linear(5, 5))
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, x, skip=None, count=None, nothing=None, *rest, gain):
        if skip is not None:
            x = x.relu_() + skip.t().float() * count + rest[0].real
        y = self.scaled(self.linear(x).tanh() * gain)
        empties = [torch.empty(0, *[1] * 9, dtype=torch.bfloat16)] * 12  # For a long header.
        extras = torch.complex(x, y).conj(), y[y > 0].sin(), y > 0, *empties
        return y + 0, (x * y).t().double(), torch.tensor(2), None, *extras


def run_links(links, x, y):
    values = [x]
    for link in links:
        values = link(*values, gain=0.5)
    return first_squared_error(values, y)


def first_squared_error(values, y):
    return F.mse_loss(values[0], y)


def stages_of(modules, plan, mesh=None, **options):
    rank = dist.get_rank() if mesh is None else mesh.get_local_rank()
    indices = (index for index, holder in enumerate(plan.placement) if holder == rank)
    return [Stage(copy.deepcopy(modules[index]), index, mesh, **options) for index in indices]


def check_plan(plan):
    plan = Plan.named(plan, dist.get_world_size(), 3) if plan in SCHEDULES else Plan(plan)
    links = [Link() for _ in plan.placement]
    stages = stages_of(links, plan)
    x, y = torch.randn(2, 8, 5)
    theirs, ours = x.clone().requires_grad_(), x.clone().requires_grad_()
    expected = run_links(links, theirs, y)
    expected.backward()
    schedule = Schedule(stages, plan, loss_fn=first_squared_error)
    assert relative_error(schedule.step(ours, target=y, gain=0.5), expected) < 1e-6
    for stage in stages:
        assert_own_gradients(stage.module, links[stage.index])
        assert stage.index > 0 or relative_error(ours.grad, theirs.grad) < 1e-5
    costs = schedule.measured_costs()
    assert min(costs["forward"]) > 0
    assert plan.simulate(**costs).duration > sum(costs["forward"])


OWN_PLANS = [
    # Microbatches in different orders, both kinds of backward, and the first stage on rank 1.
    ["1F1 1F0 1I1 1B0 1W1", "0F0 0F1 0I0 0B1 0W0"],
    ["0F0 1F0 0F1 1F1 3F0 3B0 3F1 3I1 1B1 1B0 0B0 0B1 3W1", "2F1 2F0 2B0 2B1"],
]


@pytest.mark.parametrize("backend", ["shardwise", "gloo"])
@pytest.mark.parametrize("plan", ["1f1b", "zbv", *OWN_PLANS], ids=str)
def test_any_plan_runs_stages_that_pass_tuples(ranks, plan, backend):
    ranks.run(2, check_plan, plan, backend=backend)


def check_token_mean(label_counts):
    """The labelled tokens of the first microbatch have a loss of 4, and the others of 2."""
    scales = [nn.Linear(1, 1, bias=False) for _ in range(2)]
    for scale in scales:
        nn.init.ones_(scale.weight)
    [stage] = stages_of(scales, Plan.named("gpipe", 2, 2))
    x = torch.tensor([4.0, 2.0]).view(2, 1, 1).expand(2, 3, 1)
    labels = torch.where(torch.arange(3) < torch.tensor(label_counts)[:, None], 0, -100)
    schedule = Schedule(stage, "gpipe", 2, lambda out, y: out[y == 0].sum() / (y == 0).sum())
    return schedule.step(x, target=labels).item(), stage.module.weight.grad.item()


@pytest.mark.parametrize(("label_counts", "mean"), [([1, 3], 2.5), ([0, 3], 2), ([0, 0], 0)])
def test_the_loss_is_the_mean_over_all_labelled_tokens(ranks, label_counts, mean):
    assert ranks.run(2, check_token_mean, label_counts) == [(mean, mean)] * 2


class Spread(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(7, 7))
        self.mesh = mesh

    def forward(self, x, partial=0, strided=0):
        if self.mesh is None:
            return x @ self.weight, (x + strided) @ self.weight + partial * 0, x.tanh() + partial
        weight = sw.DTensor.from_local(self.weight, self.mesh, [sw.Replicate()])
        by_rows = weight.redistribute(self.mesh, [sw.Shard(0)])
        by_columns = weight.redistribute(self.mesh, [sw.Shard(1)])
        third = sw.DTensor.from_local(x, self.mesh) if type(x) is torch.Tensor else x
        third = (third.tanh() + partial).redistribute(self.mesh, [sw.StridedShard(0, 2)])
        return x @ by_columns, (x + strided) @ by_rows + partial * 0, third


def check_dtensors():
    mesh = sw.init_device_mesh("cpu", (2, 2), mesh_dim_names=("tp", "pp"))
    plan = Plan.named("zbv", 2, 2)
    references = [Spread(None) for _ in range(4)]
    stages = stages_of(references, plan, mesh["pp"])
    seen = []
    for stage in stages:
        stage.module.mesh = mesh["tp"]
        stage.module.register_forward_pre_hook(lambda _, args: seen.append(args))

    def loss_fn(values, _target):
        return sum(value.square().mean() for value in values)

    values = x = [torch.randn(8, 7)]
    for reference in references:
        values = reference(*values)
    loss_fn(values, None).backward()
    loss = Schedule(stages, plan, loss_fn=loss_fn).step(*x)
    assert relative_error(loss, loss_fn(values, None)) < 1e-5
    for stage in stages:
        assert_own_gradients(stage.module, references[stage.index])
    arrived = next(args for args in seen if len(args) == 3)
    assert [one.device_mesh for one in arrived] == [mesh["tp"]] * 3
    assert (arrived[0].placements, arrived[2].placements) == (
        (sw.Shard(1),),
        (sw.StridedShard(0, 2),),
    )

    along = sw.ones(8, 7, device_mesh=mesh["pp"])
    stages[0].module.register_forward_hook(lambda *_: along)
    with pytest.raises((ValueError, sw.Error), match="different dimensions of one mesh"):
        Schedule(stages, plan, loss_fn=loss_fn).step(*x)


def test_dtensors_arrive_on_the_receivers_mesh(ranks):
    ranks.run(4, check_dtensors)


class CountingProducts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.name() in ("aten::mm", "aten::addmm", "shardwise::product")
        return func(*args, **(kwargs or {}))


def check_split_backward():
    layers = [nn.Sequential(nn.Linear(5, 5), nn.LayerNorm(5), nn.Linear(5, 5, False))] * 2
    stages = stages_of(layers, Plan(["0F0 1F0 1I0 0I0 1W0 0W0"]))
    events = []
    with CountingProducts() as products:
        for stage in stages:
            stage.module[0].register_forward_hook(
                lambda _, __, out, index=stage.index: (
                    out.register_hook(
                        lambda _: events.append((index, "activation", products.count))
                    )
                    and None
                )
            )
            for name in ("2.weight", "1.weight"):
                stage.module.get_parameter(name).register_hook(
                    lambda _, key=(stage.index, name): events.append((*key, products.count))
                )
        plan = Plan(["0F0 1F0 1I0 0I0 1W0 0W0"])
        Schedule(stages, plan, loss_fn=F.mse_loss).step(torch.ones(2, 5), target=torch.ones(2, 5))
    return events, products.count


def test_the_halves_of_backward_share_out_its_products(ranks):
    [(events, products)] = ranks.run(1, check_split_backward)
    assert products == 4 + 3 + 4  # The data needs no gradient.
    assert events == [
        (1, "activation", 5),
        (1, "2.weight", 7),
        (1, "1.weight", 7),
        (0, "2.weight", 10),
        (0, "1.weight", 10),
        (0, "activation", 10),
    ]


def most_alive(name):
    plan = Plan.named(name, 2, 12)
    stages = stages_of([nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))] * 4, plan)
    alive, counts = weakref.WeakSet(), []

    def watch(_module, _args, output):
        alive.add(output.untyped_storage())
        counts.append(len(alive))

    for stage in stages:
        stage.module[1].register_forward_hook(watch)
    Schedule(stages, plan, loss_fn=F.mse_loss).step(torch.ones(12, 5), target=torch.ones(12, 5))
    assert not alive
    return max(counts)


@pytest.mark.parametrize("name", SCHEDULES)
def test_activations_live_as_long_as_simulated(ranks, name):
    assert ranks.run(2, most_alive, name) == Plan.named(name, 2, 12).simulate().peak_activations


def check_own_ties():
    table = nn.Linear(5, 5)
    references = [nn.Sequential(table, nn.Tanh()), nn.Linear(5, 5), table, nn.Sequential(table)]
    paths = ["0.weight", None, "weight", "0.weight"]
    rank = dist.get_rank()
    table.bias.requires_grad_(False)
    stage = Stage(copy.deepcopy(references[rank]), rank, tied=paths[rank] and {"t": paths[rank]})
    x, y = torch.randn(2, 4, 5)
    whole = nn.Sequential(*references)
    F.mse_loss(whole(x), y).backward()
    Schedule(stage, "1f1b", 4, F.mse_loss).step(x, target=y)
    norms = (
        sw.clip_grad_norm_(stage.parameters(), 0.01),
        sw.clip_grad_norm_(whole.parameters(), 0.01),
    )
    assert relative_error(*norms) < 1e-6
    assert_own_gradients(stage.module, references[rank])


def test_a_weight_tied_across_three_stages_counts_once(ranks):
    ranks.run(4, check_own_ties)


class Faulty(nn.Linear):
    def __init__(self):
        super().__init__(5, 5)
        self.fault, self.calls = None, 0

    def forward(self, x):
        self.calls += 1
        y = super().forward(x)
        if self.calls == 3 and self.fault == "backward":
            y.register_hook(self.fail)
        if self.calls == 3 and self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.calls == 3 and self.fault == "output":
            return {"y": y}
        return self.fail() if self.calls == 3 and self.fault == "forward" else y

    def fail(self, *_):
        raise KeyError("boom")


def check_exception(name, index, fault):
    plan = Plan.named(name, 3, 3)
    layers = [Faulty() for _ in plan.placement]
    stages = stages_of(layers, plan)
    for stage in stages:
        stage.module.fault = fault if stage.index == index else None
    schedule = Schedule(stages, plan, loss_fn=F.mse_loss)
    x, y = torch.randn(2, 6, 5)
    culprit = plan.placement[index]
    kind, text = (TypeError, "returned a dict") if fault == "output" else (KeyError, "boom")
    with pytest.raises(kind if dist.get_rank() == culprit else sw.RankFailedError) as caught:
        schedule.step(x, target=y)
    assert text in str(caught.value)
    if dist.get_rank() != culprit:
        assert caught.value.ranks == [culprit]
        assert f"of microbatch 2 in stage {index} raised" in str(caught.value)

    for stage in stages:
        stage.module.zero_grad()
    F.mse_loss(nn.Sequential(*layers)(x), y).backward()
    schedule.step(x, target=y)
    for stage in stages:
        assert_own_gradients(stage.module, layers[stage.index])


@pytest.mark.parametrize("backend", ["shardwise", "gloo"])
@pytest.mark.parametrize(
    "case",
    [
        ("1f1b", 2, "forward"),
        ("gpipe", 0, "backward"),
        ("zbv", 4, "backward"),
        ("1f1b", 1, "output"),
    ],
    ids=str,
)
def test_an_exception_raises_on_all_ranks_and_the_next_step_works(ranks, case, backend):
    ranks.run(3, check_exception, *case, backend=backend, timeout=20)


def fail_among_replicas(fault, culprit):
    mesh = sw.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    [stage] = stages_of([Faulty()] * 2, Plan.named("1f1b", 2, 4), mesh["pp"])
    stage.module.fault = fault if dist.get_rank() == culprit else None
    sw.fully_shard(stage.module, mesh=mesh["dp"])
    rows = 3 if fault == "rows" and dist.get_rank() % 2 else 4
    with pytest.raises((KeyError, ValueError, sw.Error)) as caught:
        Schedule(stage, "1f1b", 4, F.mse_loss).step(torch.ones(rows, 5), target=torch.ones(rows, 5))
    if fault != "kill":
        dist.barrier()  # None has had to wait for another to exit.
    return str(caught.value)


@pytest.mark.parametrize("fault", ["forward", "backward", "rows", "kill"])
def test_a_failure_reaches_the_other_replicas_of_the_pipeline(ranks, fault):
    victim = 3 if fault == "kill" else None
    messages = ranks.run(4, fail_among_replicas, fault, 3, timeout=20, victim=victim)
    expected = "have 3 and 4 microbatches" if fault == "rows" else "rank 3 failed"
    assert all(expected in message for message in messages[:3]), messages


def test_a_subclass_of_plan_keeps_its_type_and_attributes():
    class Titled(Plan):
        def __init__(self, title):
            super().__init__(["0F0 0B0"])
            self.title = title

    duplicate = copy.copy(Titled("one step"))
    assert (type(duplicate), duplicate.title) == (Titled, "one step")
    assert type(named := Titled.named("gpipe", 1, 1)) is Titled
    assert {named, duplicate} == {Plan("0F0 0B0")}
    assert repr(named) == "Plan(['0F0 0B0'])"


def test_plans_are_data(tmp_path):
    plan = Plan.named("1F1B", 2, 2)
    assert plan == Plan(["0F0 0F1 0B0 0B1", ["1F0", "1B0", "1F1", "1B1"]]) == Plan(str(plan))
    assert plan.actions(transfers=True)[1][:4] == ["1RECV_F0", "1F0", "1B0", "1SEND_B0"]
    simulation = plan.simulate(forward=[1, 3], backward_weight=0, transfer=1, activations=[10, 4])
    assert (simulation.duration, simulation.peak_activations) == (12, [20, 4])
    assert simulation.bubble == 0.5
    assert simulation.timelines[1][0] == ("1F0", 2, 5)
    assert str(simulation).splitlines()[1].startswith("........1F0---")
    Plan.named("zbv", 4, 8).simulate().plot(tmp_path / "plan.png")
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    for make, message in [
        (lambda: Plan(["0F0 0B0 0F1 0B1", "1F0 1F1 1B0 1B1"]), "rank 0 waits at 0B0 for 1B0"),
        (lambda: Plan(["0F0"]), "needs either 0B0"),
        (lambda: plan.simulate([1, 2, 3]), "2 stages, but a cost is given for 3"),
        (lambda: plan.simulate(-1), "not negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


def check_hooks_see_every_gradient(name):
    plan = Plan.named(name, 2, 4)
    layers = [nn.Sequential(*(nn.Linear(3, 3) for _ in range(3))) for _ in plan.placement]
    stages = stages_of(layers, plan)
    calls = []
    for module in [*layers, *(stage.module for stage in stages)]:
        module[0].weight.register_hook(lambda gradient: 2 * gradient)
    for stage in stages:
        stage.module[1].weight.register_post_accumulate_grad_hook(calls.append)
    x, y = torch.randn(2, 8, 3)
    F.mse_loss(nn.Sequential(*layers)(x), y).backward()
    with torch.profiler.profile() as profile:
        Schedule(stages, plan, loss_fn=F.mse_loss).step(x, target=y)
    for stage in stages:
        assert_own_gradients(stage.module, layers[stage.index])
    assert len(calls) == 4 * len(stages)
    # The weight without a hook, in all microbatches but the first.
    assert sum(event.name == "aten::addmm_" for event in profile.events()) == 3 * len(stages)


@pytest.mark.parametrize("name", ["1f1b", "zbv"])
def test_weight_gradients_add_up_in_place_unless_a_hook_wants_them(ranks, name):
    ranks.run(2, check_hooks_see_every_gradient, name)
