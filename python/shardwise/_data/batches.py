"""Turns rows of packed tokens into a model's inputs and labels."""

from dataclasses import dataclass, replace

import torch

from shardwise._C import DOCUMENT_START, ID_BITS, LABELLED, PICTURE
from shardwise._data.prefetching import Prefetcher, Request
from shardwise._distributed.devices import upload
from shardwise._nn.lazy_logits import IGNORED


def count_labels(rows: torch.Tensor) -> int:
    return int((rows & LABELLED).count_nonzero())


def text_ids_in(rows: torch.Tensor) -> torch.Tensor:
    """The ids of all tokens that are neither padding nor part of a picture."""
    return rows[(rows >= 0) & (rows & PICTURE == 0)] & ID_BITS


@dataclass(frozen=True)
class Microbatch:
    inputs: torch.Tensor
    labels: torch.Tensor  # The token after each position. These stay on the CPU.
    is_token: torch.Tensor  # It is false for padding.
    positions: torch.Tensor | None  # It may be None if no row has several documents.
    rows: torch.Tensor  # The tokens with their flags, which stay on the CPU too.
    pictures: Request | None = None

    @classmethod
    def of(
        cls, rows: torch.Tensor, needs_positions: bool = False, prefetcher: Prefetcher | None = None
    ) -> "Microbatch":
        """The `prefetcher` starts on the rows' pictures."""
        # Padding is only ever at the end, where causal attention hides it from the real tokens.
        inputs = (rows & ID_BITS).long()
        pictures = None
        if prefetcher is not None:
            inputs[rows & PICTURE != 0] = prefetcher.token
            pictures = prefetcher.request(rows)
        labels = inputs.masked_fill(rows & LABELLED == 0, IGNORED).roll(-1, dims=1)
        opens = rows & DOCUMENT_START != 0
        columns = torch.arange(rows.shape[1], device="cpu")
        positions = columns - (columns * opens).cummax(dim=1).values
        has_positions = needs_positions or opens[:, 1:].any()
        return cls(inputs, labels, rows >= 0, positions if has_positions else None, rows, pictures)

    def to(self, device: torch.device) -> "Microbatch":
        """Returns at once. The copies are queued behind the device's work, ahead of their use."""
        inputs, is_token = upload(self.inputs, device), upload(self.is_token, device)
        positions = None if self.positions is None else upload(self.positions, device)
        return replace(self, inputs=inputs, is_token=is_token, positions=positions)
