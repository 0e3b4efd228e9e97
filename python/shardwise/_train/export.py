"""Writes a trained model as a folder that `from_pretrained` opens."""

import shutil
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from shardwise._dtensor import DTensor
from shardwise._train.problems import InputError, first_line, on_every_rank
from shardwise._train.source import Source


@torch.no_grad()
def export(model: PreTrainedModel, source: Source, folder: Path) -> None:
    """Collective. Rank 0 holds the whole model meanwhile, and the folder appears complete."""
    is_writer = dist.get_rank() == 0
    tensors = model.state_dict(keep_vars=True)
    wholes = {}
    for key, tensor in {id(tensor): tensor for tensor in tensors.values()}.items():
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if is_writer:
            wholes[key] = (whole.float() if whole.is_floating_point() else whole).cpu()

    with on_every_rank():
        if is_writer:
            _write({name: wholes[id(tensor)] for name, tensor in tensors.items()}, source, folder)


def _write(state: dict[str, torch.Tensor], source: Source, folder: Path) -> None:
    plain = source.build_on_meta()
    plain.load_state_dict(state, assign=True)
    plain.tie_weights()
    draft = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        plain.save_pretrained(draft)
        source.tokenizer.save_pretrained(draft)
        draft.rename(folder)
    except OSError as error:
        raise InputError(f"cannot write the model to {folder}: {first_line(error)}") from error
