"""A record's messages in the form that chat templates expect, and which of them are learnt."""

import contextlib
import difflib
import itertools
import json
import re
from typing import Any, NamedTuple

from shardwise._data.columns import MEDIA, is_filled, truth_of
from shardwise._data.errors import RecordError
from shardwise._data.values import as_container, as_text

MOST_MESSAGES = 2000  # The time to render a chat grows with the square of this.
# This stands for a picture in a message's text. No record can spell it, since half a character is
# refused, and it looks like a tag, so that no sentinel is put within it.
MARK = "<\ud800>"
_GAP = "<\ud801>"  # This keeps the parts of such a text apart.
# A message whose content came in parts has under this key what each of its pictures names, or None.
PARTS = "\ud800"

_EXAMPLE = '[{"role": "user", "content": "..."}]'
_CHAT_IN_JSON = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_OTHER_NAMES_OF_ASSISTANT = ("ai", "bot", "chatbot", "chatgpt", "gpt", "model")
_ROLES = ("assistant", "user", "system", "tool")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys((*_OTHER_NAMES_OF_ASSISTANT, "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_PICTURE = {"type": "image"}
_PICTURE_PARTS = ("image", "image_url", "input_image")
_PICTURE_KEYS = ("image", "path", "url", "image_url")
_SWITCHES = ("weight", "train", "training", "loss", "loss_mask")

Message = dict[str, Any]


class Turn(NamedTuple):
    message: Message
    is_learnt: bool


def is_chat(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and bool(_CHAT_IN_JSON.match(value)))


def messages_in(value: Any, name: str) -> list[Message]:
    if isinstance(value, dict) and all(isinstance(one, list) for one in value.values()):
        # `datasets` may keep a list for each key, in place of an object for each message.
        value = [
            dict(zip(value, row, strict=True)) for row in itertools.zip_longest(*value.values())
        ]
    messages = []
    for given in as_container(value, list, name, _EXAMPLE):
        pairs = given.items() if isinstance(given, dict) else ()
        message = {key.strip().lower(): item for key, item in pairs if item is not None}
        if name == "conversations" or "role" not in message:
            message = _from_sharegpt(message)
        if "role" not in message or not message.keys() & {"content", "tool_calls", "function_call"}:
            raise RecordError(f'"{name}" must be a list such as {_EXAMPLE}, but has {given!r:.60}')
        role = as_text(message["role"], "role").strip().lower()
        messages.append(message | {"role": role} | _with_text(message.get("content", ""), role))
    return messages


def _from_sharegpt(message: Message) -> Message:
    """Gives a message our keys and roles. What it lacks is left for the caller to refuse."""
    message = {_SHAREGPT_KEYS.get(key, key): item for key, item in message.items()}
    if not message.keys() >= {"role", "content"}:
        return message
    speaker = as_text(message["role"], "from").strip().lower()
    if speaker != "function_call":
        if (role := _SHAREGPT_ROLES.get(speaker, speaker)) not in (*_ROLES, "developer"):
            raise RecordError(
                f"a message is from {speaker!r:.60}, so it is not clear whether to learn it; write "
                '"human", "gpt", "system" or "observation"'
            )
        return message | {"role": role}
    value = message.pop("content")
    example = '{"name": ..., "arguments": {...}}'
    has_several = isinstance(value, list) or str(value).lstrip().startswith("[")
    functions = as_container(value, list, "value", f"[{example}]") if has_several else [value]
    calls = [as_tool(as_container(one, dict, "value", example)) for one in functions]
    return message | {"role": "assistant", "tool_calls": calls}


def as_tool(function: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT's calls and tools are bare functions, but templates expect them within an object."""
    return function if "function" in function else {"type": "function", "function": function}


def from_alpaca(values: dict[str, Any]) -> list[Message]:
    """Makes a chat of a record's `instruction`, `input` and `output`, after those of `history`."""
    # A spreadsheet takes an answer such as 4 for a number. A fraction's digits would be a guess.
    values = {name: str(one) if type(one) is int else one for name, one in values.items()}
    asked = (name for name in ("instruction", "input") if is_filled(values.get(name)))
    if not (question := "\n\n".join(as_text(values[name], name) for name in asked)):
        raise RecordError('the record has an "output", but its "instruction" is empty')
    pairs, example = [], '[["question", "answer"]]'
    if is_filled(values.get("history")):
        pairs = as_container(values["history"], list, "history", example)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise RecordError(f'"history" must be a list such as {example}, got {pairs!r:.60}')
    texts = [as_text(text, "history") for pair in pairs for text in pair]
    texts += [question, as_text(values["output"], "output")]
    roles = itertools.cycle(("user", "assistant"))
    return [{"role": role, "content": text} for text, role in zip(texts, roles, strict=False)]


def turns_of(
    prompt: list[Message], rest: list[Message], system: str | None, tools: list[Any]
) -> list[Turn]:
    """The assistant's turns in `rest` are learnt, unless they say otherwise."""
    if len(prompt) + len(rest) > MOST_MESSAGES:
        raise RecordError(f"the chat has more than {MOST_MESSAGES:,} messages; split it")
    turns = []
    for index, message in enumerate(prompt + rest):
        try:
            _check_role(message["role"])
            for key in MEDIA:
                if is_filled(message.get(key)):
                    raise RecordError(
                        f'"{key}" is filled, but is not read; pictures go in the record\'s "images"'
                    )
            message = {key: item for key, item in message.items() if key != PARTS}
            turns.append(
                Turn(_with_calls(message, tools), _is_learnt(message) and index >= len(prompt))
            )
        except RecordError as error:
            raise RecordError(f"in message {index + 1}, {error}") from None
    if "assistant" not in (roles := {message["role"] for message in rest}):
        raise RecordError(
            f'no message has the role "assistant" to learn from, only {sorted(roles)}; '
            "remove the record"
        )

    if system is None:
        return turns
    if turns[0].message["role"] != "system":
        return [Turn({"role": "system", "content": system}, False), *turns]
    if turns[0].message["content"].strip() != system.strip():
        raise RecordError(
            'the column "system" differs from the chat\'s own system message; remove one, or set '
            "data.columns to {system: null}"
        )
    return turns


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The part of a call or of a tool that has its name."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    function = function_of(call)
    return call | (changes if function is call else {"function": function | changes})


def _with_text(content: Any, role: str) -> Message:
    """The keys of a message that has this content, which may be a list of parts."""
    is_parts = isinstance(content, list) and all(
        isinstance(part, dict) and (part.keys() & {"type", "text"} or _is_picture(part, role))
        for part in content
    )
    # A tool may return any JSON, also with a key or a type that is called "image".
    is_content = is_parts and any("text" in part or part == _PICTURE for part in content)
    if role == "tool" and not (is_content or isinstance(content, str)):
        return {"content": json.dumps(content, ensure_ascii=False, default=str)}
    if not is_parts:
        return {"content": as_text(content, "content")}
    pieces: list[str] = []
    keys: Message = {PARTS: []}
    for part in content:
        kind = part.get("type") or "text"
        is_thought = kind in ("thinking", "reasoning")
        text = part.get("text", part.get(kind) if is_thought else None)
        if _is_picture(part, role):
            pieces += [MARK, as_text(text or "", "text")]
            keys[PARTS].append(next(filter(is_filled, map(part.get, _PICTURE_KEYS)), None))
        elif text is None:
            raise RecordError(
                f"a message has a part of type {kind!r:.60}, but the trainer takes only text and "
                "pictures; remove that part"
            )
        elif is_thought:
            keys["reasoning_content"] = keys.get("reasoning_content", "") + as_text(text, "text")
        else:
            pieces.append(as_text(text, "text"))
    return keys | {"content": (_GAP if keys[PARTS] else "").join(pieces)}


def _is_picture(part: dict[str, Any], role: str) -> bool:
    if part.get("type"):
        return part["type"] in _PICTURE_PARTS
    return role != "tool" and is_filled(part.get("image"))


def with_parts(message: Message) -> Message:
    """Gives a message the content that the templates of vision-language models take."""
    pieces = filter(None, message["content"].replace(MARK, _GAP + MARK + _GAP).split(_GAP))
    parts = [_PICTURE if one == MARK else {"type": "text", "text": one} for one in pieces]
    return message | {"content": parts or [{"type": "text", "text": ""}]}


def _check_role(role: str) -> None:
    """Refuses other names for the assistant, which a template would print as mere input."""
    if role in _ROLES:
        return
    if role in _OTHER_NAMES_OF_ASSISTANT or difflib.get_close_matches(role[:99], ["assistant"]):
        raise RecordError(f'the role {role!r:.60} would not be learnt; write "assistant"')


def _is_learnt(message: Message) -> bool:
    is_learnt: bool = message["role"] == "assistant"
    for key in _SWITCHES:
        if not is_filled(value := message.get(key)):
            continue
        if (is_on := truth_of(value)) is None:
            raise RecordError(f'"{key}" must be 0 or 1, or false or true, got {value!r:.60}')
        if is_on and key.startswith("train") and message["role"] != "assistant":
            raise RecordError(f'"{key}" is true, but only the assistant is learnt; remove the key')
        is_learnt &= is_on
    return is_learnt


def _with_calls(message: Message, tools: list[Any]) -> Message:
    """Makes a list of a message's calls, and objects of arguments that are strings of JSON."""
    rest = {key: message[key] for key in message if key not in ("tool_calls", "function_call")}
    calls = []
    if is_filled(listed := message.get("tool_calls")):
        calls += as_container(listed, list, "tool_calls", '[{"function": {"name": ...}}]')
    if is_filled(single := message.get("function_call")):
        function = as_container(single, dict, "function_call", '{"name": ...}')
        calls.append({"type": "function", "function": function})
    return (
        rest | {"tool_calls": [_with_arguments(call, tools) for call in calls]} if calls else rest
    )


def _with_arguments(given: Any, tools: list[Any]) -> dict[str, Any]:
    call = as_container(given, dict, "tool_calls", '{"function": {"name": ...}}')
    function = function_of(call)
    name = as_text(function.get("name"), "name")
    arguments = as_container(function.get("arguments") or {}, dict, "arguments", '{"city": ...}')
    # Arrow makes 2.0 of 2 if another tool has a fraction under the same key.
    for key, value in arguments.items():
        if isinstance(value, float) and value.is_integer() and _takes_integer(tools, name, key):
            arguments[key] = int(value)
    return with_function(call, arguments=arguments)


def _takes_integer(tools: list[Any], name: str, key: str) -> bool:
    for function in map(function_of, tools):
        with contextlib.suppress(LookupError, TypeError):
            if function["name"] == name:
                return bool(function["parameters"]["properties"][key]["type"] == "integer")
    return False
