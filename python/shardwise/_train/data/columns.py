"""Which of a record's columns are read, and which would change its meaning if they were."""

from collections.abc import Mapping
from typing import Any

from shardwise._train.problems import RecordError

EXPECTED = '"text", "prompt" with "completion", or "messages"'

_CONTENT = ("text", "prompt", "completion", "messages")  # They mark a header or a record.
_FOR_TEMPLATE = ("system", "tools", "chat_template_kwargs")
READ = (*_CONTENT, *_FOR_TEMPLATE)

_SYNONYMS = {"system_prompt": "system", "system_message": "system"}
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_PREFERENCES = ("chosen", "rejected")
_VERDICTS = ("label", "weight", "train")
_CONTEXT = ("context", "documents", "functions", "history", "input", "instruction")
_REASONING = ("reasoning", "reasoning_content", "thinking")
_KNOWN = (*READ, *_MEDIA, *_PREFERENCES, *_VERDICTS, *_CONTEXT, *_REASONING)


def plain(name: str) -> str:
    return name.strip(' \t"\ufeff\xa0').lower()


def is_filled(value: Any) -> bool:
    return (value.strip() if isinstance(value, str) else value) not in (
        None,
        "",
        [],
        "[]",
        {},
        "{}",
    )


def truth_of(value: Any) -> bool | None:
    """What a flag says, as JSON or a spreadsheet writes it. None if it is no flag."""
    text = str(value).strip().lower()
    if text in ("true", "yes", "1", "1.0"):
        return True
    return False if text in ("false", "no", "0", "0.0") else None


class Columns:
    """Our name for each of a file's columns, given a recipe's `data.columns`."""

    def __init__(self, mapping: Mapping[str, str | None] | None = None) -> None:
        mapping = mapping or {}
        self._names: dict[str, str | None] = {name: name for name in _KNOWN} | _SYNONYMS
        self._names |= {key: None for key, name in self._names.items() if name in mapping}
        self._names |= dict.fromkeys(mapping)
        self._names |= {plain(key): name for name, key in mapping.items() if key is not None}

    def name_of(self, key: str) -> str | None:
        return self._names.get(plain(key))

    def has_content(self, key: str) -> bool:
        return self.name_of(key) in _CONTENT

    def values_of(self, record: Any) -> dict[str, Any]:
        """The record's values by our names."""
        if not isinstance(record, dict):
            raise RecordError(f"a record must be an object with {EXPECTED}, got {record!r:.60}")
        values = {}
        for key, value in record.items():
            if (name := self.name_of(key)) in values:
                raise RecordError(f'two keys stand for "{name}"; rename one')
            if name is not None:
                values[name] = value
        return values


def check_is_text_to_imitate(values: dict[str, Any]) -> None:
    for name, value in values.items():
        if name in _MEDIA and is_filled(value):
            raise unread(name, "the trainer takes only text")
        if name in _PREFERENCES and is_filled(value):
            raise unread(name, "the trainer does not learn from preferences")


def check_answer_stands_alone(values: dict[str, Any], read: list[str], text: str) -> None:
    """Refuses a column that bears on the answer, unless it only repeats a part of `text`."""
    for name, value in values.items():
        if name in read or not is_filled(value):
            continue
        if name in _VERDICTS and truth_of(value) is False:
            raise unread(name, f"{value!r} says that this answer must not be learnt; remove it")
        is_repeated = isinstance(value, str) and value.strip() in text
        if name in (*_FOR_TEMPLATE, *_CONTEXT, *_REASONING) and not is_repeated:
            raise unread(name, "the model would not see it; make it a part of the messages")


def unread(name: str, reason: str) -> RecordError:
    return RecordError(
        f'the record has the column "{name}", but {reason}. To ignore the column, set data.columns '
        f"to {{{name}: null}}"
    )
