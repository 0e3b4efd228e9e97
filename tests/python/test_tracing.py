import json
import threading
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import renamed
import shardwise as sw
from models import Stack, sharded_twin
from shardwise.debug import CollectiveTracer, CommDebugMode

on_both_backends = pytest.mark.parametrize("backend", ["shardwise", "gloo"])


def every_call():
    rank, events = dist.get_rank(), []
    group = dist.new_group([1, 2])
    if rank == 0:
        return
    x, whole = torch.ones(3, dtype=torch.int16), torch.empty(6, dtype=torch.int16)
    with CollectiveTracer(events.append):
        renamed.all_gather_single(whole, x, group, async_op=True).wait()
        assert len(events) == 1
        dist.send(x, 2, group) if rank == 1 else dist.recv(x, 1, group)
        dist.barrier(group)
    dist.barrier(group)
    assert [event.name for event in events] == [
        "all_gather",
        [None, "send", "recv"][rank],
        "barrier",
    ]
    first = events[0]
    assert first.inputs[0] is x
    assert first.outputs[0] is whole
    assert (first.bytes, first.dtype, first.ranks) == (12, torch.int16, [1, 2])
    assert 0 < first.seconds < 60
    assert (events[2].bytes, events[2].dtype, events[2].module) == (0, None, "")


def test_every_call_on_our_backend_is_seen_once(ranks):
    ranks.run(3, every_call)


class Gathering(torch.nn.Module):
    def forward(self, x):
        return sw.collectives.all_gather(x, 0, None).sum(0, keepdim=True)


def phases_and_modules():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Sequential(Gathering()))
    mesh = sw.init_device_mesh("cpu", (2,))
    sw.fully_shard(model[0], mesh=mesh, pooled=False)
    sw.fully_shard(model, mesh=mesh, pooled=False)
    events = []
    with CollectiveTracer(events.append):
        sw.collectives.all_reduce(model(torch.ones(1, 2))).sum().backward()
        sw.clip_grad_norm_(model.parameters(), 1.0)
    assert all(event.ranks == [0, 1] for event in events)
    return [(event.phase, event.module, event.name) for event in events]


@on_both_backends
def test_the_librarys_calls_have_their_phase_and_module(ranks, backend):
    # In shared memory, ranks agree on which gradients there are, and then sum each.
    summed = ["all_reduce", "reduce_scatter", "reduce_scatter"]
    reduction = summed if backend == "shardwise" else summed[-1:]
    assert Counter(ranks.run(2, phases_and_modules, backend=backend)[0]) == Counter(
        [
            ("forward", "0", "all_gather"),
            ("forward", "1.0", "all_gather"),
            ("forward", "", "all_reduce"),
            ("backward", "", "all_reduce"),
            ("backward", "1.0", "reduce_scatter"),
            ("backward", "0", "all_gather"),
            *[("backward", "0", name) for name in reduction],
            ("optimizer", "", "all_reduce"),
        ]
    )


def nesting():
    seen = []

    def meddle(event):
        dist.barrier()
        raise KeyError("a bug in the callback")

    outer, inner = (CollectiveTracer(lambda _, n=n: seen.append(n)) for n in ["outer", "inner"])
    with CollectiveTracer(meddle):
        outer.install()
        inner.install().install()
        dist.all_reduce(total := torch.ones(1))
        remover = threading.Thread(target=outer.uninstall)
        remover.start()
        remover.join()
        dist.barrier()
    dist.barrier()
    inner.uninstall()
    inner.uninstall()
    dist.barrier()
    assert not torch.nn.modules.module._global_forward_hooks
    return seen, total.item()


def test_tracers_nest_and_a_callback_cannot_break_the_collective(ranks):
    assert ranks.run(2, nesting)[0] == (["outer", "inner", "inner", "inner"], 2)


def beside_stock_pytorch():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    phases = []
    with CollectiveTracer(lambda event: phases.append(event.phase)):
        torch.compile(model, backend="eager", fullgraph=True)(torch.ones(2)).sum().backward()
        optimizer.step()
        assert phases == ["optimizer"] * 4
        for count in range(6, 400, 2):
            dist.all_reduce(torch.ones(1), async_op=True)
            dist.barrier()
            assert len(phases) == count


def test_compiled_modules_nested_optimizers_and_calls_that_nobody_waits_for(ranks):
    ranks.run(2, beside_stock_pytorch)


def outputs(folder):
    model = sharded_twin(Stack(depth=1), mesh=sw.init_device_mesh("cpu", (2,)))
    with CommDebugMode(model) as mode, torch.profiler.profile() as profile:
        model(torch.ones(5)).sum().backward()
        counts = mode.get_comm_counts()
        mode.export_chrome_trace(folder / "trace.json")
        assert mode.get_comm_counts() == counts
    assert (counts["reduce_scatter"], counts["all_gather"]) == (10, 0)
    assert mode.get_total_counts() == sum(counts.values())
    assert [event.name for event in profile.events()].count("shardwise:reduce_scatter") == 10

    rows = [line.split()[:5] for line in mode.table().splitlines()]
    block_bytes = 4 * sum(p.numel() for p in model.blocks.parameters())
    assert ["blocks.0", "backward", "reduce_scatter", "6", str(block_bytes)] in rows
    assert ["Stack", "backward", "reduce_scatter", "4", "200"] in rows

    mode.export_json(path := folder / f"{dist.get_rank()}.json")
    assert Counter(record["name"] for record in json.loads(path.read_text())) == counts
    slices = json.loads((folder / "trace.json").read_text())["traceEvents"]
    total = mode.get_total_counts()
    assert Counter(s["pid"] for s in slices if s["ph"] == "X") == {0: total, 1: total}
    with pytest.raises(sw.Error, match=r"FileNotFoundError: .* \(on rank 0\)"):
        mode.export_chrome_trace(folder / "missing" / "trace.json")


def test_the_table_the_files_and_the_profiler(ranks, tmp_path):
    ranks.run(2, outputs, tmp_path)
