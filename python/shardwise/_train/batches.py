"""Packs documents into rows of tokens, and deals the rows out to steps and ranks."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from shardwise._train.documents import read_documents
from shardwise._train.problems import InputError

IGNORED = -100
_DOCUMENTS_AT_ONCE = 1024


def pack(path: Path, tokenizer: PreTrainedTokenizerBase, seq_len: int) -> torch.Tensor:
    """All documents end to end, each closed by the end-of-text token, as rows of `seq_len`.

    The last row is filled up with `IGNORED`.
    """
    end = tokenizer.eos_token_id
    documents = (document for document in read_documents(path) if document.strip())
    pieces = [np.empty(0, np.int32)]
    while texts := list(itertools.islice(documents, _DOCUMENTS_AT_ONCE)):
        for ids in tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"]:
            is_closed = end is None or ids[-1:] == [end]
            pieces.append(np.array(ids if is_closed else [*ids, end], np.int32))
    tokens = np.concatenate(pieces)
    if len(tokens) % seq_len == 1:
        tokens = tokens[:-1]  # Alone in a row, a token predicts nothing.
    if len(tokens) == 0:
        raise InputError(f"{path} has no text to learn from")
    padded = np.pad(tokens, (0, -len(tokens) % seq_len), constant_values=IGNORED)
    return torch.from_numpy(padded).view(-1, seq_len)


def shuffled_batches(rows: torch.Tensor, size: int, seed: int) -> Iterator[torch.Tensor]:
    """Global batches without end. Each epoch's order depends on the seed alone."""
    order = itertools.chain.from_iterable(
        np.random.default_rng([seed, epoch]).permutation(len(rows)).tolist()
        for epoch in itertools.count()
    )
    while True:
        yield rows[list(itertools.islice(order, size))]


def count_labels(rows: torch.Tensor) -> int:
    """Every token but the first of a row is predicted."""
    return int((rows[:, 1:] != IGNORED).sum())


@dataclass(frozen=True)
class Microbatch:
    inputs: torch.Tensor
    labels: torch.Tensor  # For each position, the token after it.


def microbatches(
    batch: torch.Tensor, size: int, rank: int, ranks: int, device: torch.device
) -> Iterator[Microbatch]:
    """This rank's share of a global batch.

    All ranks must run the model equally often, so one that runs out gets a row with no labels.
    """
    shares: Sequence[torch.Tensor] = batch.tensor_split(ranks)
    for index in range(math.ceil(len(shares[0]) / size)):
        rows = shares[rank][index * size : (index + 1) * size]
        if len(rows) == 0:
            rows = torch.full_like(batch[:1], IGNORED)
        rows = rows.to(device, torch.long)
        labels = torch.cat([rows[:, 1:], torch.full_like(rows[:, :1], IGNORED)], dim=1)
        # Padding is only ever at the end, where causal attention hides it from the real tokens.
        yield Microbatch(rows.clamp(min=0), labels)
