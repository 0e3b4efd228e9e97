"""A chat as its template writes it, cut into what the assistant generates and what it reads.

Few templates say which text is the assistant's, and many rewrite a turn once others follow it. So
the chat is rendered with marks in its strings. A reply starts where the generation prompt for it
ends, and ends with the first stop token after its last mark. A mark that is not printed shows what
the template drops.
"""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardwise._data.errors import RecordError
from shardwise._data.marks import Kind, Mark, MarkedChat
from shardwise._data.messages import Message, Turn, function_of, with_function
from shardwise._data.pieces import Piece
from shardwise._data.template import Template


class _Reply(NamedTuple):
    start: int
    end: int
    stop: str = ""  # The token that it ends with, if generation is to stop there.
    addition: str = ""  # What the template would write only if another message followed.


class Chat:
    """It has at least one turn that is learnt.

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
            self._marked = MarkedChat(messages, variables, self.text, is_thorough)
            with contextlib.suppress(RecordError):
                self._set_text(self._render(self._marked.messages))
                if self._marked.unmarked(self._text) == self.text:
                    return
        raise RecordError(
            "the chat template cuts or rewrites its messages, so the answers cannot be found; set "
            "model.chat_template to a Jinja file that prints them as they are"
        )

    def pieces(self) -> Iterator[Piece]:
        last = self._learnt[-1]
        if last + 1 == len(self._turns):
            self._use_generation_prompt(last)
        elif self._is_spoilt_by_what_follows(last):
            yield from Chat(self._turns[: last + 1], self._variables, self._template).pieces()
            return
        if dropped := self._dropped():
            raise _dropping(dropped[0])

        done, unmarked = 0, self._marked.unmarked
        replies = (reply for turn in self._learnt for reply in self._replies(turn))
        for start, end, stop, addition in replies:
            yield Piece(unmarked(self._text[done:start]))
            yield Piece(unmarked(self._text[max(done, start) : end]) + addition, True, stop)
            done = max(done, end)
        yield Piece(unmarked(self._text[done:]))

    def _set_text(self, text: str) -> None:
        self._text = text
        self._places = self._marked.places_in(text)

    def _render(self, messages: list[Message], is_prompt: bool = False) -> str:
        return self._template.render(messages, self._marked.variables, is_prompt)

    def _prompt(self, turn: int) -> str | None:
        """None if the template has none, as when the assistant speaks first."""
        with contextlib.suppress(RecordError):
            return self._render(self._marked.messages[:turn], is_prompt=True) if turn else None
        return None

    def _use_generation_prompt(self, turn: int) -> None:
        """Adds what only a prompt has, such as an opening <think> or a system message."""
        if (prompt := self._prompt(turn)) is None or self._text.startswith(prompt):
            return
        in_text, in_prompt = self._anchor(turn, prompt)
        reply = self._text[self._start(turn, prompt) :]
        if self._marked.places_in(prompt).keys() & self._dropped():
            self._set_text(prompt + reply)
        elif not any(mark.turn == turn and mark.kind is Kind.REASONING for mark in self._places):
            # An answer with reasoning is not for a prompt that has closed an empty thought.
            self._set_text(self._text[:in_text] + prompt[in_prompt:] + reply)

    def _is_spoilt_by_what_follows(self, last: int) -> bool:
        """Later messages may take the last answer's reasoning, stop token or system message."""
        if dropped := self._dropped():
            return all(mark.turn <= last for mark in dropped)
        reply = list(self._replies(last))[-1]
        moved = (mark for mark, at in self._places.items() if mark.turn < last and at > reply.end)
        return not reply.stop or any(moved)

    def _dropped(self) -> list[Mark]:
        missing = [mark for mark in self._marked.marks if mark not in self._places]
        return [mark for mark in missing if not self._is_hidden_on_purpose(mark)]

    def _is_hidden_on_purpose(self, mark: Mark) -> bool:
        if mark.turn == self._learnt[-1]:
            return False
        if mark.kind is Kind.ANSWER and self._first_word(mark.turn) < len(self._text):
            # A template may take a part of the text for reasoning, such as that beside a call.
            return mark.code in self._render(self._marked.messages[: mark.turn + 1])
        return mark.kind is Kind.REASONING

    def _replies(self, turn: int) -> Iterator[_Reply]:
        """More than one if the template puts a tool's result within the turn."""
        start = self._start(turn, self._prompt(turn))
        runs = itertools.groupby(self._places, lambda mark: _is_written_in(mark, turn))
        own = [list(run) for is_own, run in runs if is_own]
        if not own:  # An empty answer.
            yield self._reply(turn, start, None)
        for run in own:
            begin = start if run is own[0] else self._start_of_content(turn, self._start_of(run[0]))
            yield self._reply(turn, begin, run[-1])

    def _start_of_content(self, turn: int, first_word: int) -> int:
        """It lies before the first word if it starts with a tag."""
        content = self._marked.messages[turn]["content"].strip()
        at = self._text.find(content) if content else -1
        return at if 0 <= at < first_word < at + len(content) else first_word

    def _start_of(self, mark: Mark) -> int:
        return self._places[mark] - len(mark.code) - len(mark.word)

    def _first_word(self, turn: int) -> int:
        own = (self._start_of(mark) for mark in self._places if _is_written_in(mark, turn))
        return next(own, len(self._text))

    def _anchor(self, turn: int, other: str) -> tuple[int, int]:
        """The last mark before the turn, in our text and in another rendering of the chat."""
        limit = self._first_word(turn)
        before = [mark for mark, at in self._places.items() if mark.turn < turn and at <= limit]
        for mark in sorted(before, key=lambda mark: (-mark.turn, -self._places[mark])):
            if (at := other.find(mark.code)) >= 0:
                return self._places[mark], at + len(mark.code)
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
        history = self._render(self._marked.messages[:turn])
        history = history[self._anchor(turn, history)[1] :]
        header = ending[self._template.shared_length(history, ending) :].lstrip()
        shared = self._template.shared_length(ending, text)
        if shared >= len(ending) - len(header):
            return in_text + shared
        opening = self._template.first_unit(header) or self._template.last_unit(ending)
        if (at := text.rfind(opening)) < 0:
            if limit < len(self._text) and "tool_calls" not in self._marked.messages[turn]:
                return self._start_of_content(turn, limit)  # It goes on in an earlier turn.
            raise RecordError(f"message {turn + 1} cannot be found in what the template writes")
        header = ending[ending.rindex(opening) :]
        return in_text + at + self._template.shared_length(header, text[at:])

    def _reply(self, turn: int, start: int, last: Mark | None) -> _Reply:
        """From `start` to its stop token, which comes after the mark `last`."""
        after = start if last is None else self._places[last]
        later = (self._start_of(mark) for mark, at in self._places.items() if at > after)
        following = self._text[after : next(later, None)]
        if stop := self._template.first_stop(following):
            return _Reply(start, after + stop.end(), stop[0])

        closing = self._after(turn, last, self._marked.messages[: turn + 1])
        shared = self._template.shared_length(closing, following)
        if shared == len(closing) and (token := self._template.last_special(closing)):
            return _Reply(start, after + len(closing.rstrip()), token)
        if turn + 1 < len(self._turns) or after + shared < len(self._text):
            # A token that closes only earlier turns is not learnt: generation would go on after it.
            return _Reply(start, after + shared)
        return _Reply(start, len(self._text), *self._final_stop(turn, last, closing))

    def _final_stop(self, turn: int, last: Mark | None, closing: str) -> tuple[str, str]:
        """For a last turn that the template leaves open: its stop token, and the text to add."""
        messages = self._marked.messages
        role = "tool" if "tool_calls" in messages[turn] else "user"
        with contextlib.suppress(RecordError):
            following = self._after(turn, last, [*messages, {"role": role, "content": "."}])
            stop = self._template.first_stop(following)
            if stop and following[: stop.start()].rstrip() == closing.rstrip():
                return stop[0], following[min(len(closing), stop.start()) : stop.end()]
        return self._template.eos, self._template.eos

    def _after(self, turn: int, last: Mark | None, messages: list[Message]) -> str:
        """What follows the turn's last mark, or its prompt, if the chat is `messages`."""
        text = self._render(messages)
        if last is not None:
            return text.partition(last.code)[2]
        return text[self._template.shared_length(self._prompt(turn) or "", text) :]


def _dropping(mark: Mark) -> RecordError:
    where, fix = f" in message {mark.turn + 1}", "remove that, write it as the template expects"
    if mark.turn < 0:
        where, fix = "", "set data.columns to {tools: null}"
    return RecordError(
        f"the chat template drops {mark.what} (at {mark.word!r:.40}{where}); {fix}, or set "
        "model.chat_template to a Jinja file that prints it"
    )


def _is_written_in(mark: Mark, turn: int) -> bool:
    return mark.turn == turn and mark.kind is not Kind.INPUT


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
        if not any(one and repr(one) in text for one in arguments):  # Python's way to print them.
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
