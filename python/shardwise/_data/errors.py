"""Faults in a record, which are reported with its location."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardwise.errors import InputError


class RecordError(Exception):
    """A fault in one record of the data. The caller adds its location with `located`."""


class LostPictureError(InputError):
    """A picture has gone or changed since the data was read."""


@contextmanager
def located(location: str) -> Iterator[None]:
    """Turns a `RecordError` into an `InputError` that names the record."""
    try:
        yield
    except RecordError as error:
        raise InputError(f"{location}: {error}") from error
