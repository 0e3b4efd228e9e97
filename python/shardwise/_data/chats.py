"""A chat as its template writes it, cut into what the assistant generates and what it reads.

Few templates say which text is the assistant's, and many rewrite a turn once others follow it. So
the chat is rendered with sentinels in its strings. A reply starts where the generation prompt for
it ends, and ends with the first stop token after its last sentinel. A sentinel that is not printed
shows what the template drops.
"""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardwise._data.errors import RecordError
from shardwise._data.messages import Message, Turn, function_of, with_function
from shardwise._data.segments import Segment
from shardwise._data.sentinels import Kind, Sentinel, TracedChat
from shardwise._data.template import Template


class _Reply(NamedTuple):
    start: int
    end: int
    stop: str = ""  # The token that it ends with, if generation is to stop there.
    addition: str = ""  # What the template would write only if another message followed.


class Chat:
    """A chat with at least one turn that is learnt.

    Attributes:
        text: What the template writes for it.
    """

    def __init__(self, turns: list[Turn], variables: dict[str, Any], template: Template) -> None:
        self._turns = turns
        self._variables = variables
        self._template = template
        self._learnt = [index for index, turn in enumerate(turns) if turn.is_learnt]
        messages, self.text = _rendered([turn.message for turn in turns], variables, template)
        for is_thorough in (True, False):
            self._traced = TracedChat(messages, variables, self.text, is_thorough)
            with contextlib.suppress(RecordError):
                self._set_text(self._render(self._traced.messages))
                if self._traced.plain(self._text) == self.text:
                    return
        raise RecordError(
            "the chat template cuts or rewrites its messages, so the answers cannot be found; set "
            "model.chat_template to a Jinja file that prints them as they are"
        )

    def segments(self) -> Iterator[Segment]:
        last = self._learnt[-1]
        if last + 1 == len(self._turns):
            self._use_generation_prompt(last)
        elif self._is_spoilt_by_what_follows(last):
            yield from Chat(self._turns[: last + 1], self._variables, self._template).segments()
            return
        if dropped := self._dropped():
            raise _dropping(dropped[0])

        done, plain = 0, self._traced.plain
        replies = (reply for turn in self._learnt for reply in self._replies(turn))
        for start, end, stop, addition in replies:
            yield Segment(plain(self._text[done:start]))
            yield Segment(plain(self._text[max(done, start) : end]) + addition, True, stop)
            done = max(done, end)
        yield Segment(plain(self._text[done:]))

    def _set_text(self, text: str) -> None:
        self._text = text
        self._positions = self._traced.positions_in(text)

    def _render(self, messages: list[Message], is_prompt: bool = False) -> str:
        return self._template.render(messages, self._traced.variables, is_prompt)

    def _prompt(self, turn: int) -> str | None:
        """Returns the turn's generation prompt, or None, as when the assistant speaks first."""
        with contextlib.suppress(RecordError):
            return self._render(self._traced.messages[:turn], is_prompt=True) if turn else None
        return None

    def _use_generation_prompt(self, turn: int) -> None:
        """Adds what only a prompt has, such as an opening <think> or a system message."""
        if (prompt := self._prompt(turn)) is None or self._text.startswith(prompt):
            return
        in_text, in_prompt = self._anchor(turn, prompt)
        reply = self._text[self._start(turn, prompt) :]
        if self._traced.positions_in(prompt).keys() & self._dropped():
            self._set_text(prompt + reply)
        elif not any(one.turn == turn and one.kind is Kind.REASONING for one in self._positions):
            # An answer with reasoning is not for a prompt that has closed an empty thought.
            self._set_text(self._text[:in_text] + prompt[in_prompt:] + reply)

    def _is_spoilt_by_what_follows(self, last: int) -> bool:
        """Later messages may take the last answer's reasoning, stop token or system message."""
        if dropped := self._dropped():
            return all(one.turn <= last for one in dropped)
        reply = list(self._replies(last))[-1]
        moved = (one for one, at in self._positions.items() if one.turn < last and at > reply.end)
        return not reply.stop or any(moved)

    def _dropped(self) -> list[Sentinel]:
        missing = [one for one in self._traced.sentinels if one not in self._positions]
        return [one for one in missing if not self._is_hidden_on_purpose(one)]

    def _is_hidden_on_purpose(self, sentinel: Sentinel) -> bool:
        if sentinel.turn == self._learnt[-1]:
            return False
        if sentinel.kind is Kind.ANSWER and self._first_word(sentinel.turn) < len(self._text):
            # A template may take a part of the text for reasoning, such as that beside a call.
            return sentinel.code in self._render(self._traced.messages[: sentinel.turn + 1])
        return sentinel.kind is Kind.REASONING

    def _replies(self, turn: int) -> Iterator[_Reply]:
        """Yields a turn's reply, in parts if the template puts a tool's result within it."""
        start = self._start(turn, self._prompt(turn))
        runs = itertools.groupby(self._positions, lambda one: _is_written_in(one, turn))
        own = [list(run) for is_own, run in runs if is_own]
        if not own:  # An empty answer.
            yield self._reply(turn, start, None)
        for run in own:
            begin = start if run is own[0] else self._start_of_content(turn, self._start_of(run[0]))
            yield self._reply(turn, begin, run[-1])

    def _start_of_content(self, turn: int, first_word: int) -> int:
        """Content that opens with a tag starts before its first word, which has the sentinel."""
        content = self._traced.messages[turn]["content"].strip()
        at = self._text.find(content) if content else -1
        return at if 0 <= at < first_word < at + len(content) else first_word

    def _start_of(self, sentinel: Sentinel) -> int:
        return self._positions[sentinel] - len(sentinel.code) - len(sentinel.word)

    def _first_word(self, turn: int) -> int:
        own = (self._start_of(one) for one in self._positions if _is_written_in(one, turn))
        return next(own, len(self._text))

    def _anchor(self, turn: int, other: str) -> tuple[int, int]:
        """Finds the last sentinel before the turn, in our text and in another rendering."""
        limit = self._first_word(turn)
        before = [one for one, at in self._positions.items() if one.turn < turn and at <= limit]
        for sentinel in sorted(before, key=lambda one: (-one.turn, -self._positions[one])):
            if (at := other.find(sentinel.code)) >= 0:
                return self._positions[sentinel], at + len(sentinel.code)
        return 0, 0

    def _start(self, turn: int, prompt: str | None) -> int:
        limit = self._first_word(turn)
        if prompt is None:
            return self._start_of_content(turn, limit)
        in_text, in_prompt = self._anchor(turn, prompt)
        text, ending = self._text[in_text:limit], prompt[in_prompt:]
        if text.startswith(ending):
            return in_text + len(ending)

        # The prompt has more than the turn starts with, or ends the last message in another way.
        history = self._render(self._traced.messages[:turn])
        history = history[self._anchor(turn, history)[1] :]
        header = ending[self._template.shared_length(history, ending) :].lstrip()
        shared = self._template.shared_length(ending, text)
        if shared >= len(ending) - len(header):
            return in_text + shared
        opening = self._template.first_unit(header) or self._template.last_unit(ending)
        if (at := text.rfind(opening)) < 0:
            if limit < len(self._text) and "tool_calls" not in self._traced.messages[turn]:
                return self._start_of_content(turn, limit)  # It goes on in an earlier turn.
            raise RecordError(f"message {turn + 1} cannot be found in what the template writes")
        header = ending[ending.rindex(opening) :]
        return in_text + at + self._template.shared_length(header, text[at:])

    def _reply(self, turn: int, start: int, last: Sentinel | None) -> _Reply:
        """Returns the reply from `start` to its stop token, which follows the sentinel `last`."""
        after = start if last is None else self._positions[last]
        later = (self._start_of(one) for one, at in self._positions.items() if at > after)
        following = self._text[after : next(later, None)]
        if stop := self._template.first_stop(following):
            return _Reply(start, after + stop.end(), stop[0])

        closing = self._after(turn, last, self._traced.messages[: turn + 1])
        shared = self._template.shared_length(closing, following)
        if shared == len(closing) and (token := self._template.last_special(closing)):
            return _Reply(start, after + len(closing.rstrip()), token)
        if turn + 1 < len(self._turns) or after + shared < len(self._text):
            # A token that closes only earlier turns is not learnt: generation would go on after it.
            return _Reply(start, after + shared)
        return _Reply(start, len(self._text), *self._final_stop(turn, last, closing))

    def _final_stop(self, turn: int, last: Sentinel | None, closing: str) -> tuple[str, str]:
        """Returns the stop token and the text to add, for a last turn that is left open."""
        messages = self._traced.messages
        role = "tool" if "tool_calls" in messages[turn] else "user"
        with contextlib.suppress(RecordError):
            following = self._after(turn, last, [*messages, {"role": role, "content": "."}])
            stop = self._template.first_stop(following)
            if stop and following[: stop.start()].rstrip() == closing.rstrip():
                return stop[0], following[min(len(closing), stop.start()) : stop.end()]
        return self._template.eos, self._template.eos

    def _after(self, turn: int, last: Sentinel | None, messages: list[Message]) -> str:
        """What follows the turn's last sentinel, or its prompt, if the chat is `messages`."""
        text = self._render(messages)
        if last is not None:
            return text.partition(last.code)[2]
        return text[self._template.shared_length(self._prompt(turn) or "", text) :]


def _dropping(sentinel: Sentinel) -> RecordError:
    where, fix = f" in message {sentinel.turn + 1}", "remove that, write it as the template expects"
    if sentinel.turn < 0:
        where, fix = "", "set data.columns to {tools: null}"
    return RecordError(
        f"the chat template drops {sentinel.what} (at {sentinel.word!r:.40}{where}); {fix}, or set "
        "model.chat_template to a Jinja file that prints it"
    )


def _is_written_in(sentinel: Sentinel, turn: int) -> bool:
    return sentinel.turn == turn and sentinel.kind is not Kind.INPUT


def _rendered(
    messages: list[Message], variables: dict[str, Any], template: Template
) -> tuple[list[Message], str]:
    """The messages with the arguments of calls as the template takes them, and their text."""
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if not calls:
        return messages, template.render(messages, variables)
    with contextlib.suppress(RecordError):
        text = template.render(messages, variables)
        arguments = (function_of(call)["arguments"] for call in calls)
        if not any(one and repr(one) in text for one in arguments):  # A repr is not JSON.
            return messages, text
    messages = list(map(_with_arguments_as_json, messages))
    return messages, template.render(messages, variables)


def _with_arguments_as_json(message: Message) -> Message:
    calls = [
        with_function(
            call, arguments=json.dumps(function_of(call)["arguments"], ensure_ascii=False)
        )
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message
