import collections
import contextlib
import copy
import io
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import shardwise as sw
from families import (
    FAMILIES,
    assert_close_gradients,
    assert_same_step,
    blocks_of,
    model_of,
    tokens,
    twins,
)
from models import Stack, relative_error, whole
from shardwise import (
    ColwiseParallel,
    Partial,
    PrepareModuleInput,
    Replicate,
    RowwiseParallel,
    SequenceParallel,
    Shard,
    StridedShard,
)


def line():
    return sw.init_device_mesh("cpu", (dist.get_world_size(),))


def check_derived_plan(family, changes, options):
    reference, model = twins(family, **changes)
    sw.parallelize_module(model, line(), **options)
    output = assert_same_step(model, reference)
    assert output.logits.placements == (Shard(2),)
    weights = [p for block in blocks_of(model).values() for p in block.parameters()]
    split = [p for p in weights if sw.is_dtensor(p) and p.placements[0].is_shard()]
    assert sum(p.nbytes for p in split) >= 0.9 * sum(p.nbytes for p in weights)
    padding = (torch.arange(13) >= torch.tensor([[0], [4]])).long()
    labels = tokens().masked_fill(padding.roll(1, 1) * padding == 0, -100)
    with torch.no_grad():
        ours, theirs = (
            one(tokens(), attention_mask=padding, labels=labels).loss for one in (model, reference)
        )
    assert relative_error(ours, theirs) < 1e-5


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_derived_plan_gives_the_one_device_result(ranks, family, size):
    ranks.run(size, check_derived_plan, family, {}, {})


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "opt", "qwen3_moe"])
def test_with_sequence_parallelism(ranks, family):
    ranks.run(3, check_derived_plan, family, {}, {"sequence_parallel": True})


@pytest.mark.parametrize(
    ("size", "family", "changes"),
    [
        (1, "llama", {}),
        (2, "llama", {"num_attention_heads": 3, "num_key_value_heads": 1}),
        (2, "llama", {"num_attention_heads": 3, "num_key_value_heads": 3}),
        (2, "gpt2", {"num_attention_heads": 3}),
        (4, "qwen3", {"num_attention_heads": 4}),
        (4, "qwen3", {"attn_implementation": "eager"}),
        (4, "llama", {"num_attention_heads": 2}),
        (2, "qwen3_moe", {"_experts_implementation": "eager"}),
    ],
    ids=str,
)
def test_sizes_that_do_not_divide(ranks, size, family, changes):
    ranks.run(size, check_derived_plan, family, changes, {})


def collectives_of_a_block(family, changes, options):
    """What one more block adds, by phase and kind."""
    counts = []
    for depth in (1, 2):
        model = model_of(family, num_hidden_layers=depth, **changes)
        sw.parallelize_module(model, line(), **options)
        events = []
        with sw.debug.CollectiveTracer(events.append):
            model(tokens(), labels=tokens()).loss.backward()
        counts.append(collections.Counter((event.phase, event.name) for event in events))
    return dict(counts[1] - counts[0])


MEGATRON = {("forward", "all_reduce"): 2, ("backward", "all_reduce"): 2}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", {"attn_implementation": "eager"}),
        ("llama", {"num_attention_heads": 3, "num_key_value_heads": 3}),
        ("gpt2", {"num_attention_heads": 3}),
        ("opt", {}),
        ("gpt_neox", {}),
    ],
    ids=str,
)
def test_a_block_needs_two_all_reduces_each_way(ranks, family, changes):
    assert ranks.run(2, collectives_of_a_block, family, changes, {})[0] == MEGATRON


def test_sequence_parallelism_gathers_once_for_each_sublayer(ranks):
    counts = ranks.run(2, collectives_of_a_block, "llama", {}, {"sequence_parallel": True})[0]
    assert counts.pop(("backward", "all_reduce")) == 2  # The norms' weights.
    assert counts == {
        (phase, name): 2
        for phase in ("forward", "backward")
        for name in ("all_gather", "reduce_scatter")
    }


def check_any_plan(family, seed):
    draw = random.Random(seed)
    reference, model = twins(family, num_hidden_layers=1)
    plan = {}
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Embedding) or type(module).__name__ == "Conv1D":
            layout = draw.choice([None, Replicate(), Shard(0), Shard(1), Shard(-1), Partial()])
            style = draw.choice([ColwiseParallel, RowwiseParallel, None])
            plan[path] = style and style(output_layouts=layout)
        elif "Norm" in type(module).__name__:
            plan[path] = draw.choice([SequenceParallel(), None])
    sw.parallelize_module(model, line(), {path: style for path, style in plan.items() if style})
    assert_same_step(model, reference)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", ["qwen3", "llama", "gpt2"])
def test_any_plan_gives_the_one_device_result(ranks, family, seed):
    ranks.run(2 + seed % 2, check_any_plan, family, seed)


def check_fused_by_hand(style):
    reference, model = twins("gpt2")
    plan = {"transformer.h.*.attn.c_attn": style, "transformer.h.[01].*.c_proj": RowwiseParallel()}
    sw.parallelize_module(model, line(), plan)
    assert_same_step(model, reference)
    return model.transformer.h[0].attn.c_attn.weight.placements


@pytest.mark.parametrize(
    ("style", "placement"),
    [
        (ColwiseParallel(), Shard(1)),
        (ColwiseParallel(parts=3), StridedShard(1, 3)),
        (ColwiseParallel(output_layouts=StridedShard(-1, 3)), StridedShard(1, 3)),
    ],
    ids=str,
)
def test_a_fused_weight(ranks, style, placement):
    assert ranks.run(2, check_fused_by_hand, style)[0] == (placement,)


def check_pytorchs_defaults(family, columns, rows):
    from torch.distributed.tensor import parallel as theirs

    reference, model = twins(family)
    plan = {columns: theirs.ColwiseParallel(), rows: theirs.RowwiseParallel()}
    assert_same_step(sw.parallelize_module(model, line(), plan), reference)


@pytest.mark.parametrize(
    ("family", "columns", "rows"),
    [
        ("qwen3", "*.layers.*.self_attn.[qkv]_proj", "*.layers.*.self_attn.o_proj"),
        ("phi3", "*.layers.*.mlp.gate_up_proj", "*.layers.*.mlp.down_proj"),
        ("gpt2", "*.h.*.attn.c_attn", "*.h.*.attn.c_proj"),
    ],
)
def test_pytorchs_own_styles_give_the_one_device_result(ranks, family, columns, rows):
    ranks.run(2, check_pytorchs_defaults, family, columns, rows)


def check_local_tensors(is_ours):
    from torch.distributed.tensor import parallel as theirs

    styles = sw if is_ours else theirs
    shard, replicate = (
        (sw if is_ours else dist.tensor).Shard,
        (sw if is_ours else dist.tensor).Replicate,
    )
    local = {"use_local_output": True}
    reference = nn.Sequential(nn.LayerNorm(7), nn.Linear(7, 11), nn.ReLU(True), nn.Linear(11, 7))
    model = copy.deepcopy(reference)
    plan = {
        "0": styles.SequenceParallel(**local),
        "1": styles.ColwiseParallel(input_layouts=shard(1), **local),
        "3": styles.RowwiseParallel(output_layouts=shard(1), **local),
        "": styles.PrepareModuleOutput(
            output_layouts=shard(1), desired_output_layouts=replicate(), **local
        ),
    }
    sw.parallelize_module(model, line(), plan)
    x = torch.randn(2, 5, 7, requires_grad=True)
    part = x.detach().chunk(2, 1)[dist.get_rank()].requires_grad_()
    ours, expected = model(part), reference(x)
    assert type(ours) is torch.Tensor
    assert_close(ours, expected)
    (ours.square().sum() + expected.square().sum()).backward()
    assert_close_gradients(model, reference)
    assert_close(part.grad, x.grad.chunk(2, 1)[dist.get_rank()])


@pytest.mark.parametrize("is_ours", [True, False], ids=["ours", "PyTorch's"])
def test_styles_on_local_tensors(ranks, is_ours):
    ranks.run(2, check_local_tensors, is_ours)


class Pair(nn.Module):
    def forward(self, a, b, *, c):
        return a, b, c


def check_prepare_input():
    style = PrepareModuleInput(
        input_layouts=(Shard(0), None),
        desired_input_layouts=(Replicate(), None),
        input_kwarg_layouts={"c": Replicate()},
        desired_input_kwarg_layouts={"c": Shard(0)},
    )
    module = sw.parallelize_module(Pair(), line(), style)
    a, b, c = module(torch.tensor([dist.get_rank()]), "b", c=torch.arange(3))
    assert (a.to_local().tolist(), b, c.placements, c.tolist()) == (
        [0, 1],
        "b",
        (Shard(0),),
        [0, 1, 2],
    )
    with pytest.raises(ValueError, match="layouts for 2 positional"):
        module(a, c=c)


def test_prepare_module_input(ranks):
    ranks.run(2, check_prepare_input)


def check_plain_modules():
    torch.manual_seed(0)
    reference = Stack()
    torch.manual_seed(dist.get_rank())  # The first rank's weights count.
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        model = sw.parallelize_module(Stack(), line())
    x = torch.ones(4, 5)
    for one in (model, reference):
        one(x).square().sum().backward()
    assert_close_gradients(model, reference)
    return printed.getvalue()


def test_a_plan_comes_from_the_structure_and_is_printed_once(ranks):
    first, second = ranks.run(2, check_plain_modules)
    assert "blocks.*.1  ColwiseParallel()\n  blocks.*.3  RowwiseParallel()" in first
    assert second == ""


def check_cross_entropy():
    mesh = line()
    scores, weight = 5 * torch.randn(7, 11), torch.rand(11)
    target = torch.tensor([0, 10, -100, 3, 4, 8, -100])
    cases = [
        (scores, target, {"reduction": reduction, "weight": w, "label_smoothing": smoothing})
        for reduction in ("mean", "sum", "none")
        for w in (None, weight)
        for smoothing in (0.0, 0.2)
    ]
    cases += [
        (scores, target.clamp(min=0), {"ignore_index": 3}),
        (scores.masked_fill(torch.arange(11) < 5, -torch.inf), target.clamp(min=6), {}),
        (scores, torch.rand(7, 11), {}),
        (torch.randn(2, 11, 7), target.expand(2, 7), {"weight": weight}),
    ]
    for values, labels, options in cases:
        plain = values.clone().requires_grad_()
        split = sw.distribute_tensor(values, mesh, [Shard(1)]).requires_grad_()
        events = []
        with sw.debug.CollectiveTracer(events.append):
            loss = F.cross_entropy(split, labels, **options)
            loss.sum().backward()
        assert max(event.bytes for event in events) <= values.nbytes // 11, options
        expected = F.cross_entropy(plain, labels, **options)
        expected.sum().backward()
        assert split.grad.placements == (Shard(1),)
        assert_close([whole(loss), whole(split.grad)], [expected, plain.grad])
    with pytest.raises(IndexError):
        F.cross_entropy(sw.distribute_tensor(scores, mesh, [Shard(1)]), target + 1)


def test_cross_entropy_never_gathers_the_logits(ranks):
    ranks.run(3, check_cross_entropy)


def check_embedding():
    reference = nn.Embedding(11, 4, padding_idx=5)
    model = sw.parallelize_module(copy.deepcopy(reference), line(), RowwiseParallel())
    indices = torch.tensor([[0, 5, 10, 10], [4, 3, 7, 8]])
    for _ in range(2):  # These compare the ranks' inputs.
        model(indices)
    events = []
    with sw.debug.CollectiveTracer(events.append):
        ours = model(indices)
        (ours + 1).square().sum().backward()
    (reference(indices) + 1).square().sum().backward()
    assert [event.name for event in events] == ["all_reduce"]
    assert torch.equal(ours.full_tensor(), reference(indices))
    assert_close_gradients(model, reference)
    for wrong in (11, -1):
        with pytest.raises(IndexError):
            model(torch.tensor([wrong]))


def test_a_vocabulary_parallel_embedding(ranks):
    ranks.run(3, check_embedding)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return F.dropout(self.down(self.up(F.dropout(x, 0.5))), 0.5)


def outputs_with_dropout():
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel(use_local_output=True)}
    reference = Noisy()
    model = sw.parallelize_module(copy.deepcopy(reference), line(), plan)
    torch.manual_seed(0)
    expected = [reference(torch.ones(4, 8)) for _ in range(2)]
    torch.manual_seed(dist.get_rank())
    assert_close([model(torch.ones(4, 8)) for _ in range(2)], expected)


def test_dropout_on_plain_tensors_draws_one_mask(ranks):
    ranks.run(2, outputs_with_dropout)


def check_generation():
    reference, model = (one.eval() for one in twins("llama"))
    sw.parallelize_module(model, line())
    ours, expected = (one.generate(tokens(5), max_new_tokens=4) for one in (model, reference))
    assert ours.tolist() == expected.tolist()
    with torch.inference_mode():
        assert relative_error(model(tokens()).logits, reference(tokens()).logits) < 1e-5


def test_generation_and_inference_mode(ranks):
    ranks.run(2, check_generation)


def check_refusals():
    model, mesh = model_of("llama"), line()
    q = "model.layers.*.self_attn.q_proj"
    for plan, kind, message in [
        ({"model.layers.*.self_attn.qproj": ColwiseParallel()}, ValueError, r"mean .*attn\.q_proj"),
        ({"model.norm": ColwiseParallel()}, TypeError, "'model.norm'.* got a LlamaRMSNorm"),
        ({"lm_head": "colwise"}, TypeError, "values are styles"),
        ({"lm_head": ColwiseParallel(parts=2)}, ValueError, "97 features"),
        ({"model.layers.0.*.q_proj": RowwiseParallel()}, ValueError, "second style"),
    ]:
        with pytest.raises(kind, match=message):
            sw.parallelize_module(model, mesh, {q: ColwiseParallel()} | plan)
    with pytest.raises(ValueError, match="1-D mesh"):
        sw.parallelize_module(model, sw.init_device_mesh("cpu", (1, 2)))
    assert not any(map(sw.is_dtensor, model.parameters()))

    with pytest.warns(UserWarning, match=r"stay whole .* model.embed_tokens.weight \[97, 48\]"):
        sw.parallelize_module(model, mesh, {q: ColwiseParallel()})
    with pytest.raises(ValueError, match="second style"):
        sw.parallelize_module(model, mesh)
    with pytest.raises(ValueError, match="before fully_shard"):
        sw.parallelize_module(sw.fully_shard(model_of("llama")), mesh)


def test_a_bad_plan_is_refused_before_anything_changes(ranks):
    ranks.run(2, check_refusals)
