"""What a record gives the model to read, and which of that it is to learn."""

import json
from typing import Any

from shardwise._data import columns
from shardwise._data.chats import Chat
from shardwise._data.columns import Columns, is_filled
from shardwise._data.errors import RecordError
from shardwise._data.messages import Message, is_chat, messages_in, turns_of
from shardwise._data.records import TextFile
from shardwise._data.segments import Document, Segment, in_parts, without_blank_ends
from shardwise._data.template import Template
from shardwise._data.values import as_container, as_text


def of_record(location: str, record: Any, names: Columns, template: Template) -> Document | None:
    """Returns the record's document, or None if it has nothing to learn."""
    if isinstance(record, TextFile):
        parts = without_blank_ends(in_parts(record.blocks))
        return Document(location, (Segment(part, True) for part in parts))
    values = {"text": record} if isinstance(record, str) else names.values_of(record)
    columns.check_is_text_to_imitate(values)
    filled = {name for name, value in values.items() if is_filled(value)}

    if "messages" in filled:
        messages = messages_in(values["messages"], "messages")
        if "completion" in filled and messages[-1]["role"] != "assistant":
            raise columns.unread("completion", 'it is not learnt unless its chat is the "prompt"')
        return _of_chat(location, [], messages, values, template)
    has_pair = {"prompt", "completion"} <= values.keys()
    if has_pair and ("completion" in filled or ("prompt" in filled and "text" not in filled)):
        prompt, completion = values["prompt"], values["completion"]
        if is_chat(prompt):
            if not is_chat(completion):
                completion = [{"role": "assistant", "content": as_text(completion, "completion")}]
            first, rest = messages_in(prompt, "prompt"), messages_in(completion, "completion")
            return _of_chat(location, first, rest, values, template)
        return _of_pair(location, values, template)
    if "text" in values:
        text = as_text(values["text"], "text")
        columns.check_text_stands_alone(values, text)
        return Document(location, [Segment(text, True)]) if text.strip() else None
    if has_pair or "messages" in values:
        return None  # Its columns are empty, as in the sums below a table.
    raise RecordError(
        f"the record must have {columns.EXPECTED}, got the keys {list(record)!s:.200}; name others "
        "in data.columns, as in {prompt: question, completion: answer}"
    )


def _of_pair(location: str, values: dict[str, Any], template: Template) -> Document:
    prompt, completion = (as_text(values[name], name) for name in ("prompt", "completion"))
    columns.check_answer_stands_alone(values, ["prompt", "completion"], prompt + completion)
    stop = last if template.is_stop(last := template.last_unit(completion)) else ""
    answer = completion.rstrip() if stop else completion
    template.check_spells_no_control_token(answer.removesuffix(stop), '"completion"')
    segments = [Segment(prompt), Segment(answer, True, stop), Segment(completion[len(answer) :])]
    if not stop and template.needs_own_stop:
        segments.append(Segment(template.eos, True, template.eos))
    return Document(location, segments, has_prompt=True)


def _of_chat(
    location: str,
    prompt: list[Message],
    rest: list[Message],
    values: dict[str, Any],
    template: Template,
) -> Document | None:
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
    read = ["system", "tools", "chat_template_kwargs"]
    # The prompt and completion count as read if the chat was made from them, or if they are lists
    # of messages, which only repeat it.
    read += [name for name in ("prompt", "completion") if prompt or is_chat(values.get(name))]
    columns.check_answer_stands_alone(values, read, chat.text)
    return Document(location, chat.segments(), has_prompt=True, is_chat=True)


def _variables_of(values: dict[str, Any], template: Template) -> dict[str, Any]:
    """What the template gets besides the messages."""
    variables: dict[str, Any] = {}
    if is_filled(given := values.get(key := "chat_template_kwargs")):
        variables |= as_container(given, dict, key, '{"enable_thinking": false}')
        for name in variables:
            if not template.reads(name):
                raise columns.unread(key, f"the chat template takes no {name!r:.60}")
    if is_filled(given := values.get("tools")):
        example = '{"type": "function", "function": {...}}'
        tools = as_container(given, list, "tools", f"[{example}]")
        variables["tools"] = [as_container(tool, dict, "tools", example) for tool in tools]
    return variables
