"""Finds where a chat template prints each string of a chat, and which it leaves out.

A *sentinel* is a unique number that is put behind a word of the chat before it is rendered. A chat
with sentinels is *traced*.
"""

import enum
import re
from typing import Any, NamedTuple

from shardwise._data.messages import Message, function_of, with_function
from shardwise._data.template import TAG

# Templates look for tags and for switches such as /no_think, so no sentinel may break one.
_MARKUP = re.compile(rf"({TAG}|(?<!\S)/\w+)")
_TAG_OF_THOUGHT = re.compile(r"[<\[][/|\w:]{0,32}(think|thought|channel)[|\w]{0,32}[>\]]", re.I)
_WORD = re.compile(r"\S+")
_MOST_PARTS = 16


class Kind(enum.Enum):
    INPUT = enum.auto()  # What the assistant does not write.
    CALL = enum.auto()
    ANSWER = enum.auto()
    REASONING = enum.auto()  # Templates hide it in earlier turns.


_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
_OTHER_KEYS = {"refusal": Kind.ANSWER, "function_calls": Kind.CALL, "tool_responses": Kind.INPUT}


class Sentinel(NamedTuple):
    code: str  # It follows `word` in the traced chat.
    word: str
    turn: int  # It is -1 in a tool's description.
    kind: Kind
    what: str  # Error messages call the value this.


class _Subject(NamedTuple):
    """What all the sentinels in one value have in common."""

    turn: int
    kind: Kind
    what: str


class TracedChat:
    """A sentinel is a long number, since no filter of a template escapes or changes digits.

    Args:
        text: What the template writes for the chat.
        is_thorough: Whether to trace also what a template may compare or test for emptiness: the
            names of functions and arguments, a tool's empty result, and a text that is all markup.
    """

    def __init__(
        self, messages: list[Message], variables: dict[str, Any], text: str, is_thorough: bool
    ) -> None:
        self._prefix = "900000001"
        while self._prefix in text:
            self._prefix = self._prefix.replace("0", "00")
        self._pattern = re.compile(rf"{self._prefix}(\d{{8}})")
        self._is_thorough = is_thorough
        self.sentinels: list[Sentinel] = []
        self.messages = [self._message(one, turn) for turn, one in enumerate(messages)]
        self.variables = dict(variables)
        if "tools" in variables:
            self.variables["tools"] = list(map(self._tool, variables["tools"]))

    def positions_in(self, text: str) -> dict[Sentinel, int]:
        """Returns where each sentinel first ends in `text`, in the order of the text."""
        positions: dict[Sentinel, int] = {}
        for match in self._pattern.finditer(text):
            positions.setdefault(self.sentinels[int(match[1])], match.end())
        return positions

    def plain(self, text: str) -> str:
        """Takes the sentinels out of a rendered text."""
        return self._pattern.sub("", text)

    def _message(self, message: Message, turn: int) -> Message:
        traced = message | {"content": self._content(message["content"], message["role"], turn)}
        kind = Kind.REASONING if message["role"] == "assistant" else Kind.INPUT
        thoughts: dict[str, Any] = {}  # Data often has one thought under several keys.
        for key in filter(message.__contains__, _REASONING_KEYS):
            if (thought := repr(message[key])) not in thoughts:
                thoughts[thought] = self._value(message[key], _Subject(turn, kind, f'its "{key}"'))
            traced[key] = thoughts[thought]
        for key in filter(message.__contains__, _OTHER_KEYS):
            traced[key] = self._value(
                message[key], _Subject(turn, _OTHER_KEYS[key], f'its "{key}"')
            )
        if "tool_calls" in message:
            traced["tool_calls"] = [self._call(call, turn) for call in message["tool_calls"]]
        return traced

    def _content(self, text: str, role: str, turn: int) -> str:
        if role != "assistant":
            subject = _Subject(turn, Kind.INPUT, f"its {role} message")
            is_empty_result = role == "tool" and not text.strip() and self._is_thorough
            return self._add("", subject) + text if is_empty_result else self._text(text, subject)
        end = max((tag.end() for tag in _TAG_OF_THOUGHT.finditer(text)), default=0)
        thought = self._words(text[:end], _Subject(turn, Kind.REASONING, "its reasoning"))
        return thought + self._text(text[end:], _Subject(turn, Kind.ANSWER, "its answer"))

    def _call(self, call: dict[str, Any], turn: int) -> dict[str, Any]:
        name, given = (function_of(call)[key] for key in ("name", "arguments"))
        subject = _Subject(turn, Kind.CALL, f"its call of {name!r:.60}")
        name = self._name(name, subject)
        arguments = self._value(given, subject)
        if isinstance(given, dict) and arguments == given:  # No value is text, so trace the keys.
            arguments = {self._name(key, subject): value for key, value in given.items()}
        return with_function(call, name=name, arguments=arguments)

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(name := function_of(tool).get("name"), str):
            return tool
        subject = _Subject(-1, Kind.INPUT, f"the tool {name!r:.60}")
        return with_function(tool, name=self._name(name, subject))

    def _name(self, name: str, subject: _Subject) -> str:
        return name + self._add(name, subject) if self._is_thorough else name

    def _value(self, value: Any, subject: _Subject) -> Any:
        if isinstance(value, dict):
            return {key: self._value(item, subject) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item, subject) for item in value]
        return self._text(value, subject) if isinstance(value, str) else value

    def _text(self, text: str, subject: _Subject) -> str:
        traced, core = self._words(text, subject), text.rstrip()
        if traced == text and core and self._is_thorough:
            return core + self._add(core.lstrip(), subject) + text[len(core) :]
        return traced

    def _words(self, text: str, subject: _Subject) -> str:
        """Traces the first word of each part between tags, since a template may drop any part."""
        parts = _MARKUP.split(text, _MOST_PARTS)
        for index in range(0, len(parts), 2):
            if word := _WORD.search(part := parts[index]):
                parts[index] = part[: word.end()] + self._add(word[0], subject) + part[word.end() :]
        return "".join(parts)

    def _add(self, word: str, subject: _Subject) -> str:
        self.sentinels.append(Sentinel(f"{self._prefix}{len(self.sentinels):08}", word, *subject))
        return self.sentinels[-1].code
