"""The keywords of `attach`."""

import difflib
from typing import Any, Self

from pydantic import ValidationError

from shardwise._parallelize.settings import Memory, Parallel
from shardwise.errors import InputError


class Settings(Parallel, Memory):
    fuse: bool = True

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> Self:
        for key in sorted(keywords.keys() - cls.model_fields.keys()):
            nearest = difflib.get_close_matches(key, cls.model_fields, n=1, cutoff=0)[0]
            raise TypeError(f"attach has no keyword {key!r}; did you mean {nearest!r}?")
        try:
            return cls(**keywords)
        except ValidationError as error:
            problem = error.errors()[0]
            key, rule = str(problem["loc"][0]), problem["msg"].removeprefix("Value error, ")
            raise InputError(f"attach got {key}={keywords[key]!r}. {rule}") from None
