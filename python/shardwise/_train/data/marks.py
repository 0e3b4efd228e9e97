"""Marks in a chat's strings, which show where a template prints each, and which it leaves out."""

import enum
import re
from typing import Any, NamedTuple

from shardwise._train.data.messages import Message, function_of, with_function
from shardwise._train.data.template import TAG

# Templates look for tags and for switches such as /no_think, so no mark may break one.
_MARKUP = re.compile(rf"({TAG}|(?<!\S)/\w+)")
_WORD = re.compile(r"\S+")
_MOST_PARTS = 16
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")


class Kind(enum.Enum):
    INPUT = enum.auto()  # What the assistant does not write.
    ANSWER = enum.auto()
    REASONING = enum.auto()  # Templates hide it in earlier turns.
    REMARK = enum.auto()  # Text beside a call, which some templates take for reasoning.


class Mark(NamedTuple):
    code: str  # It follows `word` in the marked chat.
    word: str
    turn: int  # Or -1 for a tool's description.
    kind: Kind
    what: str  # For messages.


class MarkedChat:
    """A mark is a long number, since no filter of a template escapes or changes digits."""

    def __init__(self, messages: list[Message], variables: dict[str, Any], text: str) -> None:
        """`text` is what the template writes for the chat."""
        self._prefix = "900000001"
        while self._prefix in text:
            self._prefix = self._prefix.replace("0", "00")
        self._pattern = re.compile(rf"{self._prefix}(\d{{8}})")
        self.marks: list[Mark] = []
        self.messages = [self._message(one, turn) for turn, one in enumerate(messages)]
        self.variables = dict(variables)
        if "tools" in variables:
            self.variables["tools"] = list(map(self._tool, variables["tools"]))

    def places_in(self, text: str) -> dict[Mark, int]:
        """Where each mark first ends, in that order."""
        places: dict[Mark, int] = {}
        for match in self._pattern.finditer(text):
            places.setdefault(self.marks[int(match[1])], match.end())
        return places

    def unmarked(self, text: str) -> str:
        return self._pattern.sub("", text)

    def _message(self, message: Message, turn: int) -> Message:
        role, content = message["role"], message["content"]
        marked = dict(message)
        if role != "assistant":
            marked["content"] = self._value(content, turn, Kind.INPUT, f"its {role} message")
        elif "tool_calls" in message:
            marked["content"] = self._text(content, turn, Kind.REMARK, "the text beside its call")
        else:
            marked["content"] = self._text(content, turn, Kind.ANSWER, "its answer")
        thoughts: dict[str, str] = {}  # Data often has one thought under several keys.
        for key in _REASONING_KEYS:
            if isinstance(thought := message.get(key), str):
                if thought not in thoughts:
                    kind = Kind.REASONING if role == "assistant" else Kind.INPUT
                    thoughts[thought] = self._text(thought, turn, kind, f'its "{key}"')
                marked[key] = thoughts[thought]
        for key, kind in (("refusal", Kind.ANSWER), ("tool_responses", Kind.INPUT)):
            if key in message:
                marked[key] = self._value(message[key], turn, kind, f'its "{key}"')
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call, turn) for call in message["tool_calls"]]
        return marked

    def _call(self, call: dict[str, Any], turn: int) -> dict[str, Any]:
        function = function_of(call)
        what = f"its call of {function['name']!r:.60}"
        parts = {key: function[key] for key in ("name", "arguments")}
        return with_function(call, **self._value(parts, turn, Kind.ANSWER, what))

    def _tool(self, tool: Any) -> Any:
        if not isinstance(tool, dict) or not isinstance(name := function_of(tool).get("name"), str):
            return tool
        return with_function(tool, name=self._text(name, -1, Kind.INPUT, f"the tool {name!r:.60}"))

    def _value(self, value: Any, turn: int, kind: Kind, what: str) -> Any:
        if isinstance(value, dict):
            return {key: self._value(item, turn, kind, what) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item, turn, kind, what) for item in value]
        return self._text(value, turn, kind, what) if isinstance(value, str) else value

    def _text(self, text: str, turn: int, kind: Kind, what: str) -> str:
        """Marks the first word of each part between tags, since a template may drop any part."""
        parts = _MARKUP.split(text, _MOST_PARTS)
        for index in range(0, len(parts), 2):
            if word := _WORD.search(part := parts[index]):
                code = f"{self._prefix}{len(self.marks):08}"
                may_be_thought = kind is not Kind.INPUT and index < len(parts) - 1
                own_kind = Kind.REASONING if may_be_thought else kind
                self.marks.append(Mark(code, word[0], turn, own_kind, what))
                parts[index] = part[: word.end()] + code + part[word.end() :]
        return "".join(parts)
