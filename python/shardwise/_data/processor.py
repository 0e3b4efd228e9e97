"""A model's processor, which makes the tokens and the pixels of pictures."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image

from shardwise._data.errors import RecordError
from shardwise._utils.input_errors import explained, first_line
from shardwise.errors import InputError

Size = tuple[int, int]  # Width and height.

_SAMPLE_SIZES = (112, 84), (56, 168)
_OF_TEXT = ("input_ids", "attention_mask")
_OFFSETS = "text_replacement_offsets"


class Expansion(NamedTuple):
    """What stands for a picture in the text. Each run of the image token is written as one."""

    text: str
    runs: list[int]  # The lengths of those runs.


class Processor:
    """Takes pictures apart from any text, since rows are packed long after they are tokenised.

    A trial confirms that this gives the inputs which the processor makes for a whole record.

    Args:
        own: The processor of transformers.
        token: The id of the *image token*, in whose places the model puts a picture's features.

    Attributes:
        placeholder: What a chat template writes for a picture.
        type_arguments: The model's arguments that mark the image tokens with 1.
        values_per_token: About how many values of pixels there are for each image token.
    """

    def __init__(self, own: Any, token: int) -> None:
        self.own, self.token = own, token
        self.placeholder = str(getattr(own, "image_token", None) or "")
        self._token_text = own.tokenizer.convert_ids_to_tokens(token)
        self.expansion_of = functools.lru_cache(4096)(self._expansion_of)
        self.type_arguments: Collection[str] = ()
        self.values_per_token = 0.0
        problem = f"the model's {type(own).__name__} cannot be used for training"
        with explained(problem):
            obstacle = self._obstacle()
        if obstacle:
            raise InputError(f"{problem}: it {obstacle}; choose another model")

    def pixels_of(self, images: Sequence[Image.Image]) -> dict[str, torch.Tensor]:
        """Returns the model's arguments for the pictures of a microbatch, in their order."""
        inputs = self._run(self.placeholder * len(images), images, return_tensors="pt")
        others = inputs.keys() - {*_OF_TEXT, *self.type_arguments}
        return {name: inputs[name] for name in sorted(others)}

    def written_out(self, size: Size) -> str:
        """What stands for a picture of this size, in full."""
        first, *rest = (expansion := self.expansion_of(size)).text.split(self._token_text)
        pairs = zip(expansion.runs, rest, strict=True)
        return first + "".join(self._token_text * run + text for run, text in pairs)

    def _expansion_of(self, size: Size) -> Expansion:
        try:
            blank = Image.new("RGB", size, "gray")
            inputs = self._run(self.placeholder, [blank], return_text_replacement_offsets=True)
        except Exception as error:  # A processor may raise anything.
            raise RecordError(
                f"the model's processor refuses a picture of {size[0]} x {size[1]} "
                f"({first_line(error)})"
            ) from error
        [[replaced]] = inputs[_OFFSETS]
        run = re.compile(f"(?:{re.escape(self._token_text)})+")
        text = replaced["replacement"]
        lengths = [len(found) // len(self._token_text) for found in run.findall(text)]
        return Expansion(run.sub(lambda _: self._token_text, text), lengths)

    def _run(self, text: str, images: Sequence[Image.Image], **options: Any) -> Any:
        return self.own(text=[text], images=[list(images)], add_special_tokens=False, **options)

    def _obstacle(self) -> str | None:
        if not (self.placeholder and self._token_text):
            return "has no token for a picture"
        images = [Image.linear_gradient("L").resize(size).convert("RGB") for size in _SAMPLE_SIZES]
        words = "a ", " b\n", "c"
        if not self._run(self.placeholder, images[:1], return_text_replacement_offsets=True).get(
            _OFFSETS
        ):
            return "does not say which tokens stand for a picture"
        whole = self._run(self.placeholder.join(words), images, return_tensors="pt")
        ids = whole["input_ids"]
        pieces = itertools.zip_longest(words, map(self.written_out, _SAMPLE_SIZES), fillvalue="")
        text = "".join(itertools.chain(*pieces))
        if self.own.tokenizer.encode(text, add_special_tokens=False) != ids[0].tolist():
            return "gives a picture tokens that depend on what is around it"
        is_picture = ids == self.token
        self.type_arguments = [
            name
            for name, value in whole.items()
            if name not in _OF_TEXT and torch.is_tensor(value) and value.shape == ids.shape
            if torch.equal(value.long(), is_picture.long())
        ]
        one = self.pixels_of(images[:1]).values()
        self.values_per_token = max(map(torch.numel, one)) / sum(
            self.expansion_of(images[0].size).runs
        )
        for name, value in self.pixels_of(images).items():
            if not (torch.is_tensor(value) and torch.equal(value, whole[name])):
                return f"makes the input {name}, which cannot be made for packed rows"
        return None


class ProcessorSource(NamedTuple):
    """Data without pictures needs no processor, and a model's folder may lack one."""

    token: int
    opens_chats: bool  # Whether even chats without pictures are tokenised as the processor does.
    identity: object  # All that decides how it treats a picture.
    open: Callable[[], Processor]
