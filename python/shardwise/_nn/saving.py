"""Makes `save_pretrained` write the whole of a model whose weights are spread over ranks."""

import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise._compat import parameter_table, pytree, saves_only_adapters
from shardwise._distributed.agreement import all_gather_values, on_every_rank, rank
from shardwise._distributed.groups import AnyGroup, groups_of
from shardwise._distributed.mesh import DeviceMesh
from shardwise._dtensor.tensor import DTensor
from shardwise._nn.changes import Patch
from shardwise._nn.missing import check_unsplit
from shardwise._nn.paths import is_within
from shardwise._utils import safetensors_file
from shardwise.errors import CheckpointError

PROMPT_ENCODER = "prompt_encoder"  # peft runs this module on one rank, to save its output.
_LEAST_SPILLED_BYTES = 1 << 20

Write = Callable[[Any], object]  # It is given the whole state.


def save_whole(model: nn.Module, patch: Patch) -> None:
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and not isinstance(module, _SavedWhole):
            patch.mix_in(module, _SavedWhole)


class _SavedWhole(nn.Module):
    def save_pretrained(
        self, save_directory: str | os.PathLike[str], *args: Any, **options: Any
    ) -> None:
        """Collective, unless it is given a `state_dict` that is whole already."""
        save = functools.partial(super().save_pretrained, save_directory, *args)  # type: ignore[misc]
        if (state := options.get("state_dict")) is None:
            state = state_to_save(self)
        if not _meshes_in(state):
            save(**options)
            return
        write_model(
            self,
            state,
            Path(save_directory),
            lambda whole: save(**options | {"state_dict": whole}),
            options.get("is_main_process", rank() == 0),
        )


def state_to_save(model: Any) -> dict[str, Any]:
    """The state dict, less the large frozen weights that peft would not look at."""
    check_unsplit(model, "save_pretrained")
    state: dict[str, Any] = model.state_dict(keep_vars=True)
    if not saves_only_adapters(model):
        return state
    adapters = set(model.peft_config)
    blocks = (one for stack in model.modules() if isinstance(stack, nn.ModuleList) for one in stack)
    frozen = {
        id(p) for one in blocks for p in one.parameters() if p.dim() > 1 and not p.requires_grad
    }
    return {
        key: value
        for key, value in state.items()
        if id(value) not in frozen or not adapters.isdisjoint(key.split("."))
    }


def write_model(
    model: nn.Module, state: dict[str, Any], folder: Path, write: Write, is_writer: bool
) -> None:
    """`write_whole` for the state of `model`, with whole weights in any prompt encoder."""

    def write_with_whole_encoder(whole: dict[str, Any]) -> None:
        with Patch() as patch:
            for name, weight in list(model.named_parameters()):
                if is_within(name, PROMPT_ENCODER) and name in whole:
                    path, _, key = name.rpartition(".")
                    plain = nn.Parameter(whole[name].to(weight.device), weight.requires_grad)
                    patch.set(model.get_submodule(path), key, plain, parameter_table)
            write(whole)

    write_whole(state, folder, write_with_whole_encoder, is_writer)


def write_whole(state: Any, folder: Path, write: Write, is_writer: bool) -> None:
    """Gathers the DTensors in `state`, and has the writers `write` it. Collective.

    A writer keeps them in temporary files in `folder`, so they need not fit in its memory.
    """
    meshes = _meshes_in(state)
    groups: Sequence[AnyGroup] = groups_of(meshes) if meshes else [None]
    for group in groups:  # If only some ranks have called, the error has these words.
        all_gather_values(None, group, "a save of a sharded model, which every rank must call")

    def failing_together() -> Any:
        return on_every_rank(Exception, groups, "a save", _as_checkpoint_error(folder))

    @functools.cache  # So that tied weights stay tied.
    def whole(tensor: torch.Tensor) -> torch.Tensor | None:
        if not isinstance(tensor, DTensor):
            return tensor.detach()
        gathered = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
        with failing_together():
            if is_writer:
                return _spilled(gathered.cpu(), folder)
        return None

    state = pytree.tree_map_only(torch.Tensor, whole, state)
    with failing_together():
        if is_writer:
            write(state)


def _as_checkpoint_error(folder: Path) -> Callable[..., Exception]:
    def merge(failures: Any, _is_unanimous: bool) -> Exception:
        writer, failure = min(failures.items())
        return CheckpointError(f"rank {writer} cannot save to {folder}: {failure.message}")

    return merge


def _meshes_in(state: Any) -> list[DeviceMesh]:
    return [one.device_mesh for one in pytree.tree_leaves(state) if isinstance(one, DTensor)]


def _spilled(tensor: torch.Tensor, folder: Path) -> torch.Tensor:
    if tensor.nbytes < _LEAST_SPILLED_BYTES:
        return tensor
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".gathered-") as file:
        file.write(safetensors_file.bytes_of(tensor))
        file.flush()
        mapped = torch.from_file(file.name, size=tensor.numel(), dtype=tensor.dtype, device="cpu")
    return mapped.view(tensor.shape)
