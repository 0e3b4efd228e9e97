"""What to say of columns that fit no form: those that were found, and the mapping to write."""

import json
import re
from collections.abc import Mapping
from typing import Any

from shardwise._data.columns import Columns, plain
from shardwise._data.messages import is_chat
from shardwise._utils.text import listed

_FORMS = (
    '"messages", "conversations", "instruction" with "output", "prompt" with "completion", "text" '
    'or "input_ids"'
)
# These only choose the example in a message. Nothing is read on a guess.
_QUESTION = re.compile("instruction|question|query|problem|prompt|request|user|human|^input$")
_ANSWER = re.compile("output|answer|response|solution|completion|reply|target|assistant")
_KEY = re.compile(r"(.*[ _])?(id|index|idx|no|nr|url|date)|unnamed.*|")


def advice_on(record: Mapping[str, Any], columns: Columns) -> str:
    """Completes a sentence such as "the record has". `record` may be a header with a row."""
    found = listed(json.dumps(key[:60], ensure_ascii=False) for key in record) or "none"
    if any(map(columns.hides, record)):
        return (
            f"the columns {found}, but data.columns names others. Correct that, or give this "
            "source its own in a list, as in `path: [a.csv, {path: b.csv, columns: {}}]`"
        )
    lead = f"the columns {found}, and not {_FORMS}."
    mappings = [f"{_in_yaml(one)}{use}" for one, use in _guesses(record, columns)]
    return f"{lead} Set data.columns to our names for yours, such as {', or '.join(mappings)}"


def _guesses(record: Mapping[str, Any], columns: Columns) -> list[tuple[dict[str, str], str]]:
    """Returns likely mappings, each with what it is for."""
    for key, value in record.items():
        if is_chat(value) and value:
            is_ids = isinstance(value[0], int)
            if is_ids or not isinstance(value[0], str) or isinstance(value, str):
                return [({"input_ids" if is_ids else "messages": key}, "")]
    texts = [
        key
        for key, value in record.items()
        if isinstance(value, str) and not (value.isdecimal() or _KEY.fullmatch(plain(key)))
        if columns.name_of(key) != "system"
    ]
    if len(texts) < 2:
        return [({"text": next(iter(texts), "body")}, "")]
    answer = next((key for key in texts if _ANSWER.search(plain(key))), None)
    others = [key for key in texts if key != answer]
    question = next((key for key in others if _QUESTION.search(plain(key))), others[0])
    answer = answer or next(key for key in texts if key != question)
    context = next(({"input": key} for key in others if plain(key) == "context"), {})
    return [
        ({"instruction": question, **context, "output": answer}, " for a chat"),
        ({"prompt": question, "completion": answer}, " to join the two as they are"),
        ({"text": max(texts, key=lambda key: len(record[key]))}, " to learn one whole"),
    ]


def _in_yaml(mapping: dict[str, str]) -> str:
    def quoted(key: str) -> str:
        is_word = re.fullmatch(r"\w{1,60}", key) and key.lower() != "null"
        return key if is_word else json.dumps(key[:60], ensure_ascii=False)

    return "{" + ", ".join(f"{ours}: {quoted(key)}" for ours, key in mapping.items()) + "}"
