"""Deals a batch's rows out to ranks and microbatches."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence

from shardwise._C import DOCUMENT_START, ID_BITS, LABELLED, PADDING

IGNORED = -100


class Batching(enum.Enum):
    """How documents are given to the model, from the fastest way to the most careful."""

    PACKED = enum.auto()  # Several in a row, with positions that start again.
    PADDED = enum.auto()  # Each in a row of its own, padded to the longest of its microbatch.
    UNPADDED = enum.auto()  # Each in a microbatch of its own.


def count_labels(rows: torch.Tensor) -> int:
    return int((rows & LABELLED).count_nonzero())


@dataclass(frozen=True)
class Microbatch:
    inputs: torch.Tensor
    labels: torch.Tensor  # For each position, the token after it.
    is_token: torch.Tensor  # It is false for padding.
    positions: torch.Tensor | None  # It is None unless a row has several documents.

    @classmethod
    def of(cls, rows: torch.Tensor) -> "Microbatch":
        # Padding is only ever at the end, where causal attention hides it from the real tokens.
        inputs = (rows & ID_BITS).long()
        labels = inputs.masked_fill(rows & LABELLED == 0, IGNORED).roll(-1, dims=1)
        opens = rows & DOCUMENT_START != 0
        columns = torch.arange(rows.shape[1], device="cpu")
        positions = columns - (columns * opens).cummax(dim=1).values
        return cls(inputs, labels, rows >= 0, positions if opens[:, 1:].any() else None)

    def to(self, device: torch.device) -> "Microbatch":
        positions = None if self.positions is None else self.positions.to(device)
        tensors = self.inputs, self.labels, self.is_token
        inputs, labels, is_token = (tensor.to(device) for tensor in tensors)
        return Microbatch(inputs, labels, is_token, positions)


def count_microbatches(rows: int, size: int, ranks: int) -> int:
    return math.ceil(rows / (size * ranks))


def microbatches_for_rank(
    batch: torch.Tensor, batching: Batching, seq_len: int, size: int, rank: int, ranks: int
) -> list[torch.Tensor]:
    """This rank's microbatches of a global batch, each with the documents of up to `size` rows.

    A row that is longer than `seq_len` runs alone and without padding. All ranks must run the
    model equally often, so one that runs out gets a row of padding.
    """
    is_long = (batch[:, seq_len:] >= 0).any(dim=1)
    rows = batch[~is_long, :seq_len]
    if batching is Batching.UNPADDED:
        # A document without labels adds nothing to the loss.
        microbatches = [one[None] for one in documents_in(batch) if count_labels(one)]
        return _round_robin(microbatches, rank, ranks)

    def arranged(rows: torch.Tensor) -> torch.Tensor:
        return rows if batching is Batching.PACKED else unpacked(rows)

    if not is_long.any():
        return [arranged(microbatch) for microbatch in _in_order(rows, size, rank, ranks)]
    microbatches = [row[row >= 0][None] for row in batch[is_long]]
    microbatches += [arranged(rows[start : start + size]) for start in range(0, len(rows), size)]
    return _round_robin(microbatches, rank, ranks)


def _in_order(rows: torch.Tensor, size: int, rank: int, ranks: int) -> Iterator[torch.Tensor]:
    """Dropout's masks follow this split and these shapes, so stored runs depend on them."""
    own = rows.tensor_split(ranks)[rank]
    for index in range(count_microbatches(len(rows), size, ranks)):
        microbatch = own[index * size : (index + 1) * size]
        yield microbatch if len(microbatch) > 0 else torch.full_like(rows[:1], PADDING)


def _round_robin(microbatches: list[torch.Tensor], rank: int, ranks: int) -> list[torch.Tensor]:
    """The ranks wait for each other in each microbatch, so those of like size run together."""
    microbatches = sorted(microbatches, key=torch.Tensor.numel, reverse=True)
    padding = torch.full_like(microbatches[-1][:1], PADDING)
    return [*microbatches, *[padding] * (-len(microbatches) % ranks)][rank::ranks]


def documents_in(rows: torch.Tensor) -> list[torch.Tensor]:
    tokens = rows[rows >= 0]
    starts = (tokens & DOCUMENT_START).nonzero().flatten().tolist()
    return list(tokens.tensor_split(starts[1:]))


def unpacked(rows: torch.Tensor) -> torch.Tensor:
    """Gives each document a padded row of its own."""
    if (rows < 0).all():
        return rows
    return pad_sequence(documents_in(rows), batch_first=True, padding_value=PADDING)
