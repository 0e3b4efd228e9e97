"""The rows that a run of format 1 trained on, to confirm that its data is still the same.

Such a run knows its data only by a digest of those rows. They had long records cut into pieces,
and other labels in most chats, so today's rows do not give that digest. Nothing here may change.
"""

import copy
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from shardwise._C import DOCUMENT_START, ID_BITS, LABELLED
from shardwise._data import packing, records
from shardwise._data.building import Tokenization
from shardwise._data.columns import Columns
from shardwise._data.errors import located
from shardwise._data.files import DataSource
from shardwise._data.messages import Message, is_chat, messages_in
from shardwise._data.segments import in_parts, without_blank_ends
from shardwise._data.tokenizing import Chunk, special_tokens_around

_STAND_IN = "\ufdd0"


def fingerprint_of(origin: DataSource, reading: Tokenization, template: str | None) -> str:
    """`template` is the run's own, since one that drops a part of a chat has to be replaced."""
    if template is not None and isinstance(reading.tokenizer.chat_template, str):
        reading = replace(reading, tokenizer=copy.copy(reading.tokenizer))
        reading.tokenizer.chat_template = template
    everything = origin._replace(files=sorted([*origin.files, *origin.left_out], key=str))
    reader, columns, digest = _Reader(reading), Columns(), hashlib.sha256()

    def chunks() -> Iterator[Chunk]:
        for location, record in records.of(everything, reading.settings.encoding, columns, int):
            with located(location):
                yield from reader.chunks_of(record, columns)

    for row in packing.packed(chunks(), int(reading.settings.seq_len)):
        digest.update(row)
    return digest.hexdigest()


class _Reader:
    def __init__(self, reading: Tokenization) -> None:
        self._tokenizer = reading.tokenizer
        self._template = reading.template()
        self._seq_len = int(reading.settings.seq_len)
        self._opening, self._closing = special_tokens_around(reading.tokenizer)

    def chunks_of(self, record: Any, columns: Columns) -> Iterator[Chunk]:
        if isinstance(record, records.TextFile):
            return self._text(without_blank_ends(in_parts(record.blocks)))
        values = {"text": record} if isinstance(record, str) else columns.values_of(record)
        filled = {name: value for name, value in values.items() if value not in (None, "")}
        tools = filled.get("tools")
        variables = {"tools": json.loads(tools) if isinstance(tools, str) else tools}
        if "messages" in filled:
            return self._chat([], messages_in(values["messages"], "messages"), variables)
        has_pair = {"prompt", "completion"} <= values.keys()
        if not has_pair or ("text" in filled and "completion" not in filled):
            return self._text(in_parts([filled.get("text", "")]))
        prompt, completion = values["prompt"] or "", values["completion"] or ""
        if is_chat(prompt) and is_chat(completion):
            return self._chat(messages_in(prompt, ""), messages_in(completion, ""), variables)
        return self._cut(prompt + completion, [(len(prompt), len(prompt + completion))], False)

    def _text(self, parts: Iterator[str]) -> Iterator[Chunk]:
        before, ids = "", []
        for part in parts:
            if not before and not part.strip():
                return
            context, ids = self._ids(before), self._ids(before + part)
            ids = ids[len(context) :] if ids[: len(context)] == context else self._ids(part)
            tokens = [token | LABELLED for token in ids]
            if not before:
                tokens = _opened(tokens if ids[:1] == self._opening else self._opening + tokens)
            yield Chunk(np.array(tokens, np.int32), False)
            before = part[-64:]
        if self._tokenizer.eos_token_id not in ids[-1:]:
            yield Chunk(np.array(self._closing, np.int32) | np.int32(LABELLED), False)

    def _chat(self, prompt: list[Message], rest: list[Message], variables: Any) -> Iterator[Chunk]:
        def render(messages: list[Message], is_prompt: bool = False) -> str:
            return self._template.render(messages, variables, is_prompt)

        def reply(turn: int) -> tuple[int, int]:
            if turn > 0 and text.startswith(with_reply := render(chat[: turn + 1])):
                start = render(chat[:turn], is_prompt=True)
                if text.startswith((start, render(chat[:turn]))):
                    return _shared(start, text), len(with_reply)
            swapped = [*chat[:turn], {"role": "assistant", "content": _STAND_IN}, *chat[turn + 1 :]]
            before, _, after = render(swapped).partition(_STAND_IN)
            closing = render(swapped[: turn + 1]).partition(_STAND_IN)[2]
            return _shared(before, text), len(text) - len(after) + _shared(closing, after)

        text = render(chat := prompt + rest)
        turns = (n for n in range(len(prompt), len(chat)) if chat[n]["role"] == "assistant")
        return self._cut(text, list(map(reply, turns)), True)

    def _cut(self, text: str, replies: list[tuple[int, int]], is_chat: bool) -> Iterator[Chunk]:
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        encoded = self._tokenizer(text, **options)
        ids, tokens = encoded["input_ids"], []
        for token, (first, last) in zip(ids, encoded["offset_mapping"], strict=True):
            is_label = any(last > start and min(first, last - 1) < end for start, end in replies)
            tokens.append(token | LABELLED * is_label)
        if not is_chat and ids[:1] != self._opening:
            tokens = self._opening + tokens
        if self._tokenizer.eos_token_id not in ids[-3 if is_chat else -1 :]:
            tokens += [token | LABELLED * (replies[-1][1] == len(text)) for token in self._closing]
        for end in range(len(tokens), 0, -self._seq_len):
            yield Chunk(np.array(tokens[max(end - self._seq_len, 0) : end], np.int32), True)

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _opened(tokens: list[int]) -> list[int]:
    return [tokens[0] & ID_BITS | DOCUMENT_START, *tokens[1:]]


def _shared(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are no paths)
