"""One training step of the reference model, under each contender."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

from jobs import Contender, Step

TOKENS_PER_RANK = 256


def reference_model() -> LlamaForCausalLM:
    """A Llama of SmolLM2-135M's shape, in fp32."""
    torch.manual_seed(0)
    config = LlamaConfig.from_dict(
        {
            "vocab_size": 49_152,
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_hidden_layers": 30,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "tie_word_embeddings": True,
            "use_cache": False,
        }
    )
    return LlamaForCausalLM(config)


def _tokens(generator: torch.Generator) -> torch.Tensor:
    return torch.randint(49_152, (1, TOKENS_PER_RANK), generator=generator)


def _step(model: torch.nn.Module, update: Callable[[], object]) -> Step:
    generator = torch.Generator().manual_seed(dist.get_rank())

    def step() -> float:
        tokens = _tokens(generator)
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        update()
        model.zero_grad()
        return float(loss.detach())

    return step


def _training(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, clip: Callable[..., object]
) -> Step:
    return _step(model, lambda: (clip(model.parameters(), 1.0), optimizer.step()))


def _stock_training(model: torch.nn.Module) -> Step:
    # Fused is the fastest AdamW that PyTorch has on a CPU, and the leanest.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    return _training(model, optimizer, torch.nn.utils.clip_grad_norm_)


def forward_and_backward() -> Step:
    """No communication and no optimizer, on every rank at once."""
    dist.init_process_group("gloo")
    return _step(reference_model(), lambda: None)


def use_caching_allocator() -> None:
    """Gives a peer Shardwise's CPU allocator, to tell its gain from the rest."""
    import shardwise as sw

    sw.fully_shard(torch.nn.Identity(), mesh=sw.init_device_mesh("cpu", (dist.get_world_size(),)))


def forward_and_backward_cached() -> Step:
    step = forward_and_backward()
    use_caching_allocator()
    return step


def ddp() -> Step:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(
        reference_model(), gradient_as_bucket_view=True
    )
    return _stock_training(model)


def _under_fsdp2(model: LlamaForCausalLM) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    return _stock_training(model)


def fsdp2() -> Step:
    return _under_fsdp2(reference_model())


def fsdp2_with_our_products() -> Step:
    """To tell the gain of the trainer's choice of matrix library from the rest."""
    importlib.import_module("shardwise._C")  # It defines the operator.

    def forward(layer: torch.nn.Linear, input: torch.Tensor) -> Any:
        return torch.ops.shardwise.linear(input, layer.weight, layer.bias)

    model = reference_model()
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            vars(module)["forward"] = functools.partial(forward, module)
    return _under_fsdp2(model)


def shardwise(pooled: bool) -> Step:
    import shardwise as sw

    dist.init_process_group("shardwise")
    mesh = sw.init_device_mesh("cpu", (dist.get_world_size(),))
    model = reference_model()
    for module in [*model.model.layers, model]:
        sw.fully_shard(module, mesh=mesh, pooled=pooled, reshard_after_forward=module is not model)
    return _training(model, sw.optim.AdamW(model.parameters(), lr=1e-4), sw.clip_grad_norm_)


def trainer() -> Step:
    """The step of `shardwise train`, on the same weights and tokens."""
    from shardwise._C import DOCUMENT_START, LABELLED
    from shardwise._parallelize.layout import apply_layout
    from shardwise._train.recipe import Recipe
    from shardwise._train.trainer import Trainer

    dist.init_process_group("shardwise")
    data = {"path": "-", "seq_len": TOKENS_PER_RANK}
    recipe = Recipe.model_validate({"model": {"name": "-"}, "data": data, "output": "-"})
    model = reference_model()
    own = Trainer(model, recipe, apply_layout(model, recipe.parallel, torch.float32, "cpu"))
    own.probe(_tokens(torch.Generator().manual_seed(0)).int())
    generators = [torch.Generator().manual_seed(rank) for rank in range(dist.get_world_size())]

    def step() -> float:
        rows = torch.cat([_tokens(generator) for generator in generators]).int()
        rows[:, 0] |= DOCUMENT_START
        rows[:, 1:] |= LABELLED
        return own.step(rows, lr=1e-4).loss

    return step


TRAINER = "Shardwise's trainer"
LIBRARY = "Shardwise as a library"
ALONE = "forward and backward alone"
ALONE_CACHED = "alone, with Shardwise's allocator"
DDP = "DDP on Gloo"
FSDP2 = "FSDP2 on Gloo"
FSDP2_ROUTED = "FSDP2, with the trainer's products"
GATHERED = "Shardwise, pooled=False"

CONTENDERS: dict[str, Contender] = {
    TRAINER: trainer,
    LIBRARY: functools.partial(shardwise, pooled=True),
    ALONE: forward_and_backward,
    ALONE_CACHED: forward_and_backward_cached,
    DDP: ddp,
    FSDP2: fsdp2,
    FSDP2_ROUTED: fsdp2_with_our_products,
    GATHERED: functools.partial(shardwise, pooled=False),
}
