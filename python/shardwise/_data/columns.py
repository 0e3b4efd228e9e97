"""Which of a record's columns are read, and which would change its meaning if they were."""

import math
from collections.abc import Mapping
from typing import Any

from shardwise._data.errors import RecordError

# A record that has a text as well as one of these is read as that text.
_AFTER_TEXT = ("conversations", "instruction", "output", "input_ids")
# A table's header has at least one of these.
_CONTENT = ("text", "prompt", "completion", "messages", *_AFTER_TEXT)
_FOR_TEMPLATE = ("system", "tools", "chat_template_kwargs")
MASKS = ("completion_mask", "assistant_masks")  # TRL's names for which tokens are learnt.
_BESIDE_CONTENT = ("input", "history", "images", "labels", "attention_mask")
READ = (*_CONTENT, *_BESIDE_CONTENT, *MASKS, *_FOR_TEMPLATE)
PICTURES = ("images", "image", "image_path", "image_url")

_EXAMPLE = '{"text": "..."}'
_SYNONYMS = {"system_prompt": "system", "system_message": "system", "conversation": "conversations"}
MEDIA = tuple(
    medium + ending
    for medium in ("image", "audio", "video")
    for ending in ("", "s", "_url", "_path")
)
_PREFERENCES = ("chosen", "rejected", "chosen_response", "rejected_response")
_VERDICTS = ("label", "weight", "train")
_CONTEXT = ("context", "documents", "functions", "history", "input", "instruction")
_REASONING = ("reasoning", "reasoning_content", "thinking")
PACKING = ("position_ids", "seq_lengths")
_KNOWN = (*READ, *MEDIA, *_PREFERENCES, *_VERDICTS, *_CONTEXT, *_REASONING, *PACKING)
_USUAL = {name: name for name in _KNOWN} | _SYNONYMS
_FALSE = ("false", "no", "0", "0.0", "falsch", "faux", "falso", "onwaar", "ложь")


def plain(name: str) -> str:
    return name.strip(' \t"\ufeff\xa0').lower()


def is_filled(value: Any) -> bool:
    if isinstance(value, float):
        return not math.isnan(value)  # pandas has NaN for an empty cell.
    return (value.strip() if isinstance(value, str) else value) not in (
        None,
        "",
        [],
        "[]",
        {},
        "{}",
    )


def truth_of(value: Any) -> bool | None:
    """Reads a flag as JSON or a spreadsheet writes it. Returns None for any other value."""
    text = str(value).strip().lower()
    if text in ("true", "yes", "1", "1.0"):
        return True
    return False if text in _FALSE else None


class Columns:
    """Our name for each of a file's columns, given a recipe's `data.columns`."""

    def __init__(self, mapping: Mapping[str, str | None] | None = None) -> None:
        mapping = mapping or {}
        self._unseen = {name: key for name, key in mapping.items() if key is not None}
        # The mapping hides the usual column for each of its names. The columns that it names count,
        # so it also hides the forms that would come before theirs.
        hidden = set(mapping)
        if self._unseen.keys() & set(_AFTER_TEXT) and "text" not in self._unseen:
            hidden |= {"messages", "prompt", "completion", "text"}
        self._names = {key: name for key, name in _USUAL.items() if not {key, name} & hidden}
        self._names |= {plain(key): name for name, key in self._unseen.items()}
        self._is_renaming = bool(self._unseen)
        self.passed_over: set[str] = set()  # These have been found beside a text that was read.

    def hides(self, key: str) -> bool:
        """Whether a column would have given a record its form, had others not been named."""
        return self._is_renaming and _USUAL.get(plain(key)) in _CONTENT and not self.name_of(key)

    def name_of(self, key: str) -> str | None:
        return self._names.get(plain(key))

    def has_content(self, key: str) -> bool:
        return self.name_of(key) in _CONTENT

    def is_read(self, key: str) -> bool:
        return self.name_of(key) in READ

    def values_of(self, record: Any) -> dict[str, Any]:
        """The record's values by our names."""
        if not isinstance(record, dict):
            raise RecordError(f"a record must be an object, such as {_EXAMPLE}, got {record!r:.60}")
        values: dict[str, Any] = {}
        for key, value in record.items():
            if (name := self.name_of(key)) is None:
                continue
            self._unseen.pop(name, None)
            if not is_filled(values.get(name)):
                values[name] = value
            elif is_filled(value):
                raise RecordError(f'two keys stand for "{name}"; rename one')
        return values

    def check_all_were_found(self) -> None:
        """Call this after the last record, since a single record may lack a column."""
        for name, key in self._unseen.items():
            raise RecordError(f"no record has the column {key!r}, which data.columns.{name} names")

    def note_text_was_read(self, values: dict[str, Any]) -> None:
        self.passed_over.update(name for name in _AFTER_TEXT if is_filled(values.get(name)))


def check_is_to_imitate(values: dict[str, Any]) -> None:
    for name, value in values.items():
        if name in MEDIA and name not in PICTURES and is_filled(value):
            raise unread(name, "the trainer takes only text and pictures")
        if name in _PREFERENCES and is_filled(value):
            raise unread(name, "the trainer does not learn from preferences")
        if name in ("weight", "train") and truth_of(value) is False:
            raise unread(name, f"{value!r} says that it must not be learnt; remove the record")


def check_has_no_pictures(values: dict[str, Any], reason: str) -> None:
    for name in PICTURES:
        if is_filled(values.get(name)):
            raise unread(name, reason)


def check_text_stands_alone(values: dict[str, Any], text: str) -> None:
    """Refuses only a few columns, since others beside a text are its sources or facts about it."""
    for name in ("system", "completion"):
        if _says_more(values.get(name), text):
            raise unread(name, 'only its "text" would be read')
    if is_filled(values.get("instruction")) and _says_more(values.get("output"), text):
        raise RecordError(
            'the record has a "text", which would be read alone, and an "output" that is not in '
            "it. Set data.columns to {input: text} if the text belongs to the question, to "
            "{text: null} to ignore it, or to {output: null} to learn it"
        )
    is_masked = "-100" in str(values.get("labels")) or any(
        "0" in str(values.get(one)) for one in MASKS
    )
    if is_masked and is_filled(values.get("input_ids")):
        raise unread("text", 'only some of its "input_ids" are to be learnt')


def check_answer_stands_alone(values: dict[str, Any], read: list[str], text: str) -> None:
    """Refuses a column that bears on the answer, unless it only repeats a part of `text`."""
    for name, value in values.items():
        if name in read or not is_filled(value):
            continue
        if name == "label" and (truth_of(value) is False or str(value).lower() in ("-1", "bad")):
            raise unread(name, f"{value!r} says that it must not be learnt; remove the record")
        if name == "weight" and not truth_of(value):
            raise unread(name, f"all records weigh the same, and none {value!r:.60}")
        is_input = name in ("prompt", "completion", *_FOR_TEMPLATE, *_CONTEXT, *_REASONING)
        if is_input and _says_more(value, text):
            raise unread(name, "the model would not see it; make it a part of the messages")


def _says_more(value: Any, text: str) -> bool:
    return is_filled(value) and not (isinstance(value, str) and value.strip() in text)


def unread(name: str, reason: str) -> RecordError:
    return RecordError(
        f'the record has the column "{name}", but {reason}. To ignore the column, set data.columns '
        f"to {{{name}: null}}"
    )
