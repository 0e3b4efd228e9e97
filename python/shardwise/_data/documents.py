"""What a record gives the model to read, and which of that it is to learn."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise._data import columns, token_ids
from shardwise._data.chats import Chat
from shardwise._data.column_advice import advice_on
from shardwise._data.columns import Columns, is_filled
from shardwise._data.errors import RecordError
from shardwise._data.messages import (
    PARTS,
    Message,
    as_tool,
    from_alpaca,
    is_chat,
    messages_in,
    turns_of,
)
from shardwise._data.picture_files import Picture
from shardwise._data.placeholders import place_pictures
from shardwise._data.records import TextFile
from shardwise._data.segments import Document, Segment, in_parts, without_blank_ends
from shardwise._data.template import Template
from shardwise._data.values import as_container, as_text

_ONLY_TEXT = "the model takes only text"
_ONLY_IN_CHATS = (
    'pictures are read only in chats, such as "messages", or "instruction" with "output"'
)


@dataclass(frozen=True)
class DocumentReader:
    """Finds the form of each record. The first that it has counts."""

    names: Columns
    template: Template
    vocabulary: int
    max_len: int
    takes_pictures: bool
    folder: Path | None = None  # The paths of pictures are relative to this.

    def read(self, location: str, record: Any) -> Document | None:
        """Returns the record's document, or None if it has nothing to learn."""
        if isinstance(record, TextFile):
            parts = without_blank_ends(in_parts(record.blocks))
            return Document(location, (Segment(part, True) for part in parts))
        values = {"text": record} if isinstance(record, str) else self.names.values_of(record)
        columns.check_is_to_imitate(values)
        if not self.takes_pictures:
            columns.check_has_no_pictures(values, _ONLY_TEXT)
        filled = {name for name, value in values.items() if is_filled(value)}
        has_pair = {"prompt", "completion"} <= values.keys()
        is_alpaca = "output" in values and bool(values.keys() & {"instruction", "input"})

        if "messages" in filled:
            return self._of_messages(location, "messages", values)
        if has_pair and ("completion" in filled or ("prompt" in filled and "text" not in filled)):
            return self._of_prompt(location, values)
        if "text" in filled:
            return self._of_text(location, values)
        if "conversations" in filled:
            return self._of_messages(location, "conversations", values)
        if is_alpaca and filled & {"instruction", "input", "output"}:
            read = ["instruction", "input", "history"]
            return self._of_chat(location, from_alpaca(values), values, made_from=read)
        if "input_ids" in filled:
            columns.check_has_no_pictures(values, _ONLY_IN_CHATS)
            limits = self.vocabulary, self.max_len
            return token_ids.document_of(location, values, self.template, *limits)
        if "text" in values:
            return self._of_text(location, values)
        if has_pair or is_alpaca or values.keys() & {"messages", "conversations", "input_ids"}:
            return None  # Its columns are empty, as in the sums below a table.
        raise RecordError(f"the record has {advice_on(record, self.names)}")

    def _of_text(self, location: str, values: dict[str, Any]) -> Document | None:
        text = as_text(values["text"], "text")
        columns.check_has_no_pictures(values, _ONLY_IN_CHATS)
        columns.check_text_stands_alone(values, text)
        self.names.note_text_was_read(values)
        return Document(location, [Segment(text, True)]) if text.strip() else None

    def _of_messages(self, location: str, name: str, values: dict[str, Any]) -> Document | None:
        messages = messages_in(values[name], name)
        if is_filled(values.get("completion")) and messages[-1]["role"] != "assistant":
            raise columns.unread("completion", 'it is not learnt unless its chat is the "prompt"')
        if name == "conversations" and is_filled(values.get("tools")):
            values = values | {"tools": list(map(as_tool, _tools_in(values["tools"])))}
        return self._of_chat(location, messages, values)

    def _of_prompt(self, location: str, values: dict[str, Any]) -> Document | None:
        prompt, completion = values["prompt"], values["completion"]
        if not is_chat(prompt):
            return _of_pair(location, values, self.template)
        if not is_chat(completion):
            completion = [{"role": "assistant", "content": as_text(completion, "completion")}]
        first, rest = messages_in(prompt, "prompt"), messages_in(completion, "completion")
        return self._of_chat(location, first + rest, values, prompt_length=len(first))

    def _of_chat(
        self,
        location: str,
        messages: list[Message],
        values: dict[str, Any],
        prompt_length: int = 0,
        made_from: Sequence[str] = (),
    ) -> Document | None:
        template, pictures = self.template, list[Picture]()
        if self.takes_pictures:
            messages, pictures = place_pictures(messages, values, self.folder)
        elif any(message.get(PARTS) for message in messages):
            raise RecordError(f"a message has a part of type 'image', but {_ONLY_TEXT}; remove it")
        prompt, rest = messages[:prompt_length], messages[prompt_length:]
        system = as_text(values["system"], "system") if is_filled(values.get("system")) else None
        variables = _variables_of(values, template)
        turns = turns_of(prompt, rest, system, variables.get("tools", []))
        if not any(turn.is_learnt for turn in turns):
            return None
        parts = {f"message {n}": turn.message for n, turn in enumerate(turns, start=1)}
        for where, part in (parts | {'"tools"': variables.get("tools")}).items():
            text = json.dumps(part, ensure_ascii=False, default=str)
            template.check_spells_no_control_token(text, where)
        chat = Chat(turns, variables, template)
        as_text(chat.text, "messages")  # A call's arguments are checked nowhere else.
        read = ["system", "tools", "chat_template_kwargs", *made_from]
        # The prompt and completion count as read if the chat was made from them, or if they are
        # lists of messages, which only repeat it.
        read += [name for name in ("prompt", "completion") if prompt or is_chat(values.get(name))]
        columns.check_answer_stands_alone(values, read, chat.text)
        return Document(
            location, chat.segments(), has_prompt=True, has_special_tokens=True, pictures=pictures
        )


def _of_pair(location: str, values: dict[str, Any], template: Template) -> Document:
    columns.check_has_no_pictures(values, _ONLY_IN_CHATS)
    prompt, completion = (as_text(values[name], name) for name in ("prompt", "completion"))
    columns.check_answer_stands_alone(values, ["prompt", "completion"], prompt + completion)
    stop = last if template.is_stop(last := template.last_unit(completion)) else ""
    answer = completion.rstrip() if stop else completion
    template.check_spells_no_control_token(answer.removesuffix(stop), '"completion"')
    segments = [Segment(prompt), Segment(answer, True, stop), Segment(completion[len(answer) :])]
    if not stop and template.needs_own_stop:
        segments.append(Segment(template.eos, True, template.eos))
    return Document(location, segments, has_prompt=True)


def _variables_of(values: dict[str, Any], template: Template) -> dict[str, Any]:
    """What the template gets besides the messages."""
    variables: dict[str, Any] = {}
    if is_filled(given := values.get(key := "chat_template_kwargs")):
        variables |= as_container(given, dict, key, '{"enable_thinking": false}')
        for name in variables:
            if not template.reads(name):
                raise columns.unread(key, f"the chat template takes no {name!r:.60}")
    if is_filled(given := values.get("tools")):
        variables["tools"] = _tools_in(given)
    return variables


def _tools_in(value: Any) -> list[dict[str, Any]]:
    example = '{"type": "function", "function": {...}}'
    tools = as_container(value, list, "tools", f"[{example}]")
    return [as_container(tool, dict, "tools", example) for tool in tools]
