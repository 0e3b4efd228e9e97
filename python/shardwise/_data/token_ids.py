"""Records that are tokenised already. Their tokens are taken as they are, with none added."""

import itertools
from collections.abc import Iterator
from typing import Any

from shardwise._data import columns
from shardwise._data.columns import is_filled
from shardwise._data.errors import RecordError
from shardwise._data.segments import Document, Segment
from shardwise._data.template import Template
from shardwise._data.values import as_container
from shardwise._nn.lazy_logits import IGNORED


def document_of(
    location: str, values: dict[str, Any], template: Template, vocabulary: int, max_len: int
) -> Document | None:
    ids = _integers(values, "input_ids")
    for position, token in enumerate(ids):
        if not 0 <= token < vocabulary:
            raise RecordError(
                f'"input_ids" has {token} at index {position}, but the model has the tokens 0 to '
                f"{vocabulary - 1}; tokenise the data with this model's tokenizer"
            )
    columns.check_answer_stands_alone(values, [], "")
    _check_is_one_document(values, len(ids))
    flagged = list(zip(ids, _which_are_learnt(values, ids), strict=True))[_unpadded(values, ids)]
    if not any(is_learnt for _, is_learnt in flagged[1:]):
        return None
    # Without a prompt, a record that is too long can run on from row to row, as a text does.
    is_text = len(flagged) > max_len and all(is_learnt for _, is_learnt in flagged[1:])
    return Document(location, _segments(flagged, template), not is_text, has_special_tokens=True)


def _integers(values: dict[str, Any], name: str, count: int | None = None) -> list[int]:
    numbers = as_container(values[name], list, name, "[5, 17, 2]")
    for number in numbers:
        is_whole = isinstance(number, int) or (isinstance(number, float) and number.is_integer())
        if not is_whole or (isinstance(number, bool) and "mask" not in name):
            raise RecordError(f'"{name}" must have whole numbers, but has {number!r:.60}')
    if count not in (None, len(numbers)):
        raise RecordError(
            f'"{name}" has {len(numbers)} items and "input_ids" has {count}; give each token one'
        )
    return list(map(int, numbers))


def _which_are_learnt(values: dict[str, Any], ids: list[int]) -> list[bool]:
    labels = _integers(values, "labels", len(ids)) if is_filled(values.get("labels")) else ids
    for position, (token, label) in enumerate(zip(ids, labels, strict=True)):
        if label not in (token, IGNORED):
            raise RecordError(
                f'"labels" has {label} at index {position}, where "input_ids" has {token}; a label '
                f"must be its own token or {IGNORED}, as in transformers, and must not be shifted"
            )
    masks = [
        _integers(values, one, len(ids)) for one in columns.MASKS if is_filled(values.get(one))
    ]
    return [label != IGNORED and all(bits) for label, *bits in zip(labels, *masks, strict=True)]


def _unpadded(values: dict[str, Any], ids: list[int]) -> slice:
    if not is_filled(values.get(name := "attention_mask")):
        return slice(None)
    mask = _integers(values, name, len(ids))
    start, count = mask.index(1) if 1 in mask else 0, sum(map(bool, mask))
    if mask[start : start + count] != [1] * count:
        raise columns.unread(name, "it is not one run of ones, with zeros only at the ends")
    return slice(start, start + count)


def _check_is_one_document(values: dict[str, Any], count: int) -> None:
    for name, of_one in zip(columns.PACKING, (range(count), [count]), strict=True):
        if is_filled(values.get(name)) and _integers(values, name) != list(of_one):
            raise columns.unread(name, "a record must be one document, which the trainer packs")


def _segments(flagged: list[tuple[int, bool]], template: Template) -> Iterator[Segment]:
    for is_learnt, run in itertools.groupby(flagged, lambda pair: pair[1]):
        ids = [token for token, _ in run]
        yield Segment("", is_learnt, template.stop_with_id(ids[-1]) if is_learnt else "", ids)
