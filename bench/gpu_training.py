"""One contender of the GPU benchmark, as a program for each rank. The first writes the figures."""

import argparse
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface, LlamaForCausalLM

from gpu_workloads import LEARNING_RATE, LORA_RANK, WORKLOADS, Workload, batch_of, fill_weights

Step = Callable[[torch.Tensor, torch.Tensor], float]  # Takes a batch, and returns the loss.
IGNORED = -100


def model_on_meta(workload: Workload) -> Any:
    """Whatever is trained has fp32 weights, and a frozen base is in bf16."""
    with torch.device("meta"):
        model = LlamaForCausalLM(workload.shape.config())
        if workload.has_lora:
            from peft import LoraConfig, inject_adapter_in_model

            config = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
            inject_adapter_in_model(config, model)
    for weight in model.parameters():
        weight.data = weight.data.to(torch.float32 if weight.requires_grad else torch.bfloat16)
    return model.train()


def materialize(model: Any, device: torch.device) -> None:
    model.to_empty(device=device)
    model.tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    fill_weights(model, device)


def shardwise(workload: Workload, device: torch.device, figures: dict[str, Any]) -> Step:
    """The trainer's own step, without the files that `shardwise train` would read and write."""
    from shardwise import _C
    from shardwise._models.structure import describe
    from shardwise._parallelize.compilation import compile_blocks
    from shardwise._parallelize.layout import apply_layout
    from shardwise._train.recipe import Recipe
    from shardwise._train.trainer import Trainer
    from shardwise._train.utilization import UsefulWork, product_rate

    def rows_of(ids: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        return (ids | torch.where(starts, _C.DOCUMENT_START, _C.LABELLED)).int()

    shape, ranks, model = workload.shape, dist.get_world_size(), model_on_meta(workload)
    recipe = Recipe.model_validate(
        {
            "model": {"name": "generated"},
            "data": {"path": "generated", "seq_len": shape.row_length},
            "train": {"global_batch": ranks * shape.rows, "micro_batch": shape.rows},
            "output": "nowhere",
        }
    )
    first = rows_of(*batch_of(shape, ranks, step=0))
    figures["operations_per_token"] = (
        UsefulWork.of(model, describe(model)).in_batch(first) / first.numel()
    )
    figures["product_rate"] = product_rate(torch.bfloat16, device)
    layout = apply_layout(model, recipe.parallel, torch.bfloat16, device.type)
    materialize(model, device)
    trainer = Trainer(model, recipe, layout)
    if "fake" in dist.get_backend():  # The probe needs the other ranks' results.
        trainer.batching = _C.Batching.PACKED
    else:
        trainer.probe(first)
    assert trainer.batching == _C.Batching.PACKED, "the probe has switched packing off"
    compile_blocks(model)

    def step(ids: torch.Tensor, starts: torch.Tensor) -> float:
        result = trainer.step(
            rows_of(ids, starts), LEARNING_RATE, lambda _: trainer.optimizer.step()
        )
        assert result.grad_norm < torch.inf, "the gradient is not finite"
        return result.loss

    return step


def labels_and_positions(ids: torch.Tensor, starts: torch.Tensor) -> tuple[torch.Tensor, ...]:
    columns = torch.arange(ids.shape[1])
    labels = ids.masked_fill(starts, IGNORED).roll(-1, dims=1)
    return labels, columns - (columns * starts).cummax(dim=1).values


def summed_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")


def update_of(model: nn.Module) -> Callable[[], None]:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, fused=True)

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return update


def varlen_attention(
    module: Any, *heads: torch.Tensor, ends: torch.Tensor, longest: int, **_: object
) -> tuple[torch.Tensor, None]:
    from torch.nn.attention.varlen import varlen_attn

    attend: Any = varlen_attn
    query, key, value = (one.transpose(1, 2).flatten(0, 1) for one in heads[:3])
    options = {"enable_gqa": True} if "enable_gqa" in attend.__kwdefaults__ else {}
    output = attend(query, key, value, ends, ends, longest, longest, window_size=(-1, 0), **options)
    return output.unflatten(0, (-1, heads[0].shape[2])), None


def fsdp2(workload: Workload, device: torch.device, _figures: object) -> Step:
    """Compiled blocks and loss, flash attention on cumulative lengths, and fused AdamW."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    rank, ranks, model = dist.get_rank(), dist.get_world_size(), model_on_meta(workload)
    AttentionInterface.register("varlen", varlen_attention)
    model.set_attn_implementation("varlen")
    mesh = init_device_mesh(device.type, (ranks,))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for block in model.model.layers:
        block.compile(fullgraph=True)
    for unit in [*model.model.layers, model]:
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    materialize(model, device)
    update, loss_of = update_of(model), torch.compile(summed_loss)

    def step(ids: torch.Tensor, starts: torch.Tensor) -> float:
        count = int((~starts).sum())
        ids, starts = ids.chunk(ranks)[rank], starts.chunk(ranks)[rank]
        ends = F.pad(starts.flatten(), (0, 1), value=True).nonzero().flatten().int()
        longest = int(ends.diff().max())
        ids, labels, positions, ends = (
            one.pin_memory().to(device, non_blocking=True)
            for one in (ids, *labels_and_positions(ids, starts), ends)
        )
        logits = model(ids, position_ids=positions, ends=ends, longest=longest).logits
        loss = loss_of(logits, labels) / count
        del logits
        (loss * ranks).backward()
        dist.all_reduce(total := loss.detach())
        result = float(total)  # As ours does, it waits before the update and not after.
        update()
        return result

    return step


def plain(workload: Workload, device: torch.device, _figures: object) -> Step:
    """The reference for the losses: one process in fp32, on each document alone."""
    model = model_on_meta(workload).float()
    materialize(model, device)
    update = update_of(model)

    def step(ids: torch.Tensor, starts: torch.Tensor) -> float:
        count, total = int((~starts).sum()), 0.0
        for document in ids.flatten().tensor_split(starts.flatten().nonzero().flatten()[1:]):
            tokens = document[None].to(device)
            loss = summed_loss(model(tokens).logits[:, :-1], tokens[:, 1:]) / count
            loss.backward()
            total += loss.item()
        update()
        return total

    return step


def start_fake_group(ranks: int, device: torch.device) -> Any:
    """This process gets the shapes, the memory and the computation of the first of `ranks`."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    backend = f"cpu:fake,{device.type}:fake"
    dist.init_process_group(backend, store=FakeStore(), rank=0, world_size=ranks)
    # Older versions of the fake group leave this result unwritten, which would give NaN.
    name, key = "c10d::_reduce_scatter_base_", torch._C._dispatch_key_for_device(device.type)
    own: Any = torch.library.get_kernel(name, key)

    def reduce_scatter(keys: Any, part: torch.Tensor, whole: torch.Tensor, *rest: Any) -> Any:
        part.copy_(whole.view(ranks, -1)[0].view_as(part))
        return own.call_boxed(keys, part, whole, *rest)

    library = torch.library.Library("c10d", "IMPL")
    library.impl(name, reduce_scatter, key, with_keyset=True, allow_override=True)
    return library


CONTENDERS = {"shardwise": shardwise, "fsdp2": fsdp2, "plain": plain}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--ranks", type=int, required=True, help="how many share a batch")
    parser.add_argument("--steps", type=int, required=True)
    arguments = parser.parse_args()
    workload, ranks = WORKLOADS[arguments.workload], arguments.ranks
    kind = torch.accelerator.current_accelerator()
    assert kind is not None, "there is no accelerator"
    device = torch.device(kind.type, int(os.environ["LOCAL_RANK"]))
    vendor = torch.get_device_module(device)
    vendor.set_device(device.index)
    if arguments.contender != "plain" and int(os.environ["WORLD_SIZE"]) < ranks:
        _kept = start_fake_group(ranks, device)
    elif arguments.contender == "shardwise":
        import shardwise as sw

        sw.init_device_mesh(device.type, (ranks,))
    else:
        dist.init_process_group(dist.get_default_backend_for_device(device))

    figures: dict[str, Any] = {}
    step = CONTENDERS[arguments.contender](workload, device, figures)
    batches = [batch_of(workload.shape, ranks, index) for index in range(arguments.steps)]
    vendor.reset_peak_memory_stats()
    losses, ends = [], []
    for batch in batches:
        losses.append(step(*batch))
        ends.append(time.perf_counter())
    figures |= {"losses": losses, "ends": ends, "peak_bytes": vendor.max_memory_allocated()}
    if dist.get_rank() == 0:
        arguments.output.write_text(json.dumps(figures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
