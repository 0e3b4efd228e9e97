"""Faults in a record, which are reported with its place."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardwise.errors import InputError


class RecordError(Exception):
    """A fault in one record of the data. Whoever catches it knows the place."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Turns a `RecordError` into an `InputError` that names the record."""
    try:
        yield
    except RecordError as error:
        raise InputError(f"{place}: {error}") from error
