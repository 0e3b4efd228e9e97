"""A tokenizer's chat template, and the tokens that end the assistant's turns."""

import datetime
import functools
import itertools
import json
import os
import re
import string
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from shardwise._data.errors import RecordError
from shardwise._data.messages import MARK, Message, with_parts
from shardwise._utils.input_errors import first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TAG = r"<[^<>\s]{1,64}>|\[/?[A-Z_]{1,64}\]"  # Such as <think> and [/INST].

_LONGEST_TOKEN = 128  # Characters.
_EXCHANGE = ("Hello", "Pebble", "Again", "Lantern")


def shows_date(tokenizer: "PreTrainedTokenizerBase") -> bool:
    return "strftime_now" in str(tokenizer.chat_template)


class Template:
    """Renders chats, and knows which tokens end or structure their turns.

    Args:
        stop_ids: The tokens at which the model's generation config stops.
        today: The date that the template sees, so that a run's tokens are the same on any day.
        allowed: The special tokens that a record may spell.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        stop_ids: Collection[int],
        today: datetime.date,
        allowed: Collection[str] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._prelude = _clock_stopped_at(today) if shows_date(tokenizer) else ""
        added = {n: one for n, one in tokenizer.added_tokens_decoder.items() if one.content.strip()}
        self._added = {token.content for token in added.values()}
        self._special = {token.content for token in added.values() if token.special}
        self._unit = re.compile(f"{_any_of(self._added).pattern}|{TAG}|\\w+|\\S")
        known = [added[n].content for n in (tokenizer.eos_token_id, *stop_ids) if n in added]
        self.eos = str(tokenizer.eos_token or next(iter(known), ""))
        self.needs_own_stop = tokenizer.eos_token is None  # Tokenising then adds no stop token.
        self._needs_parts = False
        exchange, prompt = self._plain_exchange()
        if not _has_all_words(exchange):  # LLaVA's template prints only content that is in parts.
            self._needs_parts = True
            self._needs_parts = _has_all_words(self._plain_exchange()[0])
            exchange, prompt = self._plain_exchange()
        stops = {*known, *self._end_of_turn(set(known), exchange, exchange == prompt)}
        self._stop = _any_of(stops)
        self._stops_by_id = {n: one.content for n, one in added.items() if one.content in stops}
        around_turns = self._added.intersection(self._unit.findall(exchange))
        # Templates expect reasoning in an answer's text, between tags that may be special.
        candidates = self._special | stops | around_turns
        controls = {token for token in candidates if "think" not in token.lower()}
        self._control = _any_of(controls - set(allowed))

    def render(
        self, messages: list[Message], variables: dict[str, Any], is_prompt: bool = False
    ) -> str:
        if not self._tokenizer.chat_template:
            raise RecordError(
                "the model's tokenizer has no chat template for messages; set model.chat_template "
                'to a Jinja file, or give "prompt" and "completion"'
            )
        messages = [
            with_parts(one) if self._needs_parts or MARK in one["content"] else one
            for one in messages
        ]
        try:
            source = self._tokenizer.get_chat_template(tools=variables.get("tools"))
            text = self._tokenizer.apply_chat_template(
                messages,
                chat_template=self._prelude + source,
                tokenize=False,
                add_generation_prompt=is_prompt,
                **variables,
            )
        except Exception as error:  # A template may raise anything.
            raise RecordError(f"the chat template refuses it ({first_line(error)})") from error
        return str(text)

    @property
    def stop_ids(self) -> list[int]:
        return list(self._stops_by_id)

    def reads(self, variable: str) -> bool:
        return variable in str(self._tokenizer.chat_template)

    def first_stop(self, text: str) -> re.Match[str] | None:
        return self._stop.search(text)

    def first_unit(self, text: str) -> str:
        """Returns the *unit* that `text` starts with: an added token, a tag, a word or a sign."""
        match = self._unit.match(text)
        return match[0] if match else ""

    def last_unit(self, text: str) -> str:
        return "".join(self._unit.findall(text.rstrip()[-_LONGEST_TOKEN:])[-1:])

    def last_special(self, text: str) -> str:
        """The special token that `text` ends with but for white space, if any."""
        last = self.last_unit(text)
        return last if last in self._special or self.is_stop(last) else ""

    def is_stop(self, token: str) -> bool:
        return bool(self._stop.fullmatch(token))

    def stop_with_id(self, number: int) -> str:
        """The token that has this id, if generation is to stop at it."""
        return self._stops_by_id.get(number, "")

    def shared_length(self, first: str, second: str) -> int:
        """The length of their common start, which ends within no unit of either."""
        if second.startswith(first):
            return len(first)
        length = len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are no paths)
        window = max(length - _LONGEST_TOKEN, 0), length + _LONGEST_TOKEN
        units = itertools.chain(*(self._unit.finditer(text, *window) for text in (first, second)))
        return min([length, *(unit.start() for unit in units if unit.end() > length)])

    def check_spells_no_control_token(self, text: str, where: str) -> None:
        if match := self._control.search(text):
            token = match[0]
            raise RecordError(
                f"{where} has {token!r}, which the tokenizer would turn into a control token; "
                f"remove it or break it up, as in {token[0] + ' ' + token[1:]!r}. If that token is "
                f"meant, set data.special_tokens to {json.dumps([token], ensure_ascii=False)}"
            )

    def _plain_exchange(self) -> tuple[str, str]:
        """Renders a sample chat, whole and as a prompt. Both are empty if the template refuses."""
        roles = ["user", "assistant"] * 2
        chat = [{"role": r, "content": c} for r, c in zip(roles, _EXCHANGE, strict=True)]
        try:
            return self.render(chat, {}), self.render(chat, {}, is_prompt=True)
        except RecordError:
            return "", ""

    def _end_of_turn(self, stops: set[str], exchange: str, always_prompts: bool) -> set[str]:
        """The token that ends an answer, if none of `stops` does, as in a base model's config."""
        _, first, question, second = _EXCHANGE
        following = exchange.partition(first)[2].partition(question)[0]
        closing = exchange.partition(second)[2]
        # What follows only the last answer, such as an end-of-text token, does not end a turn.
        for ending in (closing[: self.shared_length(closing, following)], closing):
            if tokens := [unit for unit in self._unit.findall(ending) if unit in self._added]:
                return set() if stops & set(tokens) else {tokens[0 if always_prompts else -1]}
        return set()


def _has_all_words(exchange: str) -> bool:
    """Words in quotes do not count: the template has then printed a list of parts as it is."""
    return all(word in exchange and repr(word) not in exchange for word in _EXCHANGE)


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


@functools.cache
def _clock_stopped_at(day: datetime.date) -> str:
    """Jinja that redefines `strftime_now`. transformers takes no function as a variable."""
    codes = (f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters)
    values = {code: day.strftime(code) for code in codes}
    calls = "".join(f"|replace({code!r}, {value!r})" for code, value in values.items())
    return f"{{% macro strftime_now(format) %}}{{{{ format{calls} }}}}{{% endmacro %}}\n"
