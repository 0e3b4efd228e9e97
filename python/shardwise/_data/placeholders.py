"""Matches a record's pictures with their places in its messages."""

from pathlib import Path
from typing import Any

from shardwise._data.columns import PICTURES, is_filled
from shardwise._data.errors import RecordError
from shardwise._data.messages import MARK, PARTS, Message
from shardwise._data.picture_files import Picture, picture_in
from shardwise._data.values import as_container

PLACEHOLDER = "<image>"  # As LLaVA's and LLaMA-Factory's data have it, whatever the model's is.


def place_pictures(
    messages: list[Message], values: dict[str, Any], folder: Path | None
) -> tuple[list[Message], list[Picture]]:
    """Returns the messages with a `MARK` for each picture, and the pictures in that order.

    A part may name its own picture. The other places take those of the record's column in turn.
    """
    cells = _cells_in(values)
    places = [cell for message in messages for cell in message.get(PARTS, ())]
    if not places and not values.keys().isdisjoint(PICTURES):
        messages = [m | {"content": m["content"].replace(PLACEHOLDER, MARK)} for m in messages]
        if not any(MARK in message["content"] for message in messages):
            messages = _before_the_question(messages, len(cells))
        places = [None] * sum(message["content"].count(MARK) for message in messages)
    elif not places:
        _check_asks_for_no_picture(messages)
    elif None not in places and len(cells) == len(places):
        # The column repeats the names in the parts, or has the contents of those files.
        if all(cell in places for cell in cells):
            cells = []
        elif not any(isinstance(cell, str) for cell in cells):
            places = [None] * len(cells)
    if len(cells) != (wanted := places.count(None)):
        raise RecordError(
            f'the record has {len(cells)} picture(s) in "images", but its messages have {wanted} '
            f'placeholder(s); give each picture one {{"type": "image"}} part or one {PLACEHOLDER}'
        )
    in_turn = iter(cells)
    return messages, [picture_in(next(in_turn) if one is None else one, folder) for one in places]


def _check_asks_for_no_picture(messages: list[Message]) -> None:
    """At either end of a question it is no mere word, even if the data has no pictures at all."""
    questions = (message["content"].strip() for message in messages if message["role"] == "user")
    if any(one.startswith(PLACEHOLDER) or one.endswith(PLACEHOLDER) for one in questions):
        raise RecordError(
            f'the record has the placeholder {PLACEHOLDER}, but no "images"; if they are in '
            "another column, set data.columns to {images: ITS_NAME}, or else remove the placeholder"
        )


def _cells_in(values: dict[str, Any]) -> list[Any]:
    """The first column that is filled counts, since the others say where its pictures came from."""
    value: Any = next(filter(is_filled, map(values.get, PICTURES)), [])
    if isinstance(value, str) and value.lstrip().startswith(('["', "['", "[{", "[ ")):
        return as_container(value, list, "images", '["cats/1.jpg"]')
    return value if isinstance(value, list) else [value]


def _before_the_question(messages: list[Message], count: int) -> list[Message]:
    """TRL puts the pictures there if a chat is plain text, and says nothing of their places."""
    for index, message in enumerate(messages):
        if message["role"] == "user" and PARTS not in message:
            opened = message | {"content": MARK * count + message["content"]}
            return [*messages[:index], opened, *messages[index + 1 :]]
        if message["role"] == "user":
            break
    return messages
