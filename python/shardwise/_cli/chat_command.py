"""`shardwise chat`."""

import contextlib
import datetime
import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from shardwise._data import picture_files
from shardwise._data.errors import RecordError, located
from shardwise._data.messages import MARK, Message
from shardwise._data.template import Template
from shardwise._data.tokenizing import special_tokens_around
from shardwise._data.values import as_text
from shardwise._distributed.backend import default_device_type
from shardwise._models.files import remote_code
from shardwise._models.generation import Generator
from shardwise._models.loading.source import Source, silence_transformers
from shardwise._train import output
from shardwise._utils.input_errors import explained
from shardwise._utils.text import printable
from shardwise.errors import InputError


@dataclass(frozen=True)
class Sampling:
    most_tokens: int
    temperature: float | None  # By default the model's generation config decides.


class _Pictures(NamedTuple):
    processor: Any
    images: list[Image.Image]


def run(
    name: str,
    prompt: str | None,
    system: str | None,
    pictures: list[str],
    sampling: Sampling,
    trusts_code: bool,
) -> None:
    silence_transformers()
    with located("--system"):
        as_text(system or "", "text")
    with located("--image"):
        files = [picture_files.picture_in(one, Path()) for one in pictures]
        images = [
            picture_files.decoded(picture_files.contents_of(one), picture_files.name_of(one))
            for one in files
        ]
    try:
        with contextlib.redirect_stdout(sys.stderr):  # The standard output has the answers alone.
            source = Source.open(_model_in(name), trusts_code=trusts_code)
            if system is not None and not source.tokenizer.chat_template:
                raise InputError(f"'{name}' has no chat template; leave --system out")
            if images and source.image_token is None:
                raise InputError(f"'{name}' takes only text; leave --image out")
            shown = _Pictures(source.open_processor({}), images) if images else None
            source = source.for_pictures() if images else source
            chat = _Chat(Generator(source, default_device_type()), system, shown, sampling)
    except InputError as error:
        raise InputError(str(error).replace(remote_code.RECIPE_KEY, remote_code.OPTION)) from error
    if prompt is not None:
        chat.answer(prompt)
        return
    for line in _lines():
        if line.strip() == "/reset":
            chat.reset()
        elif line.strip():
            try:
                chat.answer(line)
            except (InputError, KeyboardInterrupt) as error:
                if not sys.stdin.isatty():
                    raise
                print(printable(str(error)), file=sys.stderr)


def _model_in(name: str) -> str:
    """Takes the output of a run, a model's folder or a name on the hub."""
    folder = Path(name).absolute()
    if (folder / output.MODEL / "config.json").exists() and not (folder / "config.json").exists():
        return str(folder / output.MODEL)
    is_checkpoint = folder in output.checkpoints_in(folder.parent).values()
    if is_checkpoint or output.checkpoints_in(folder / output.CHECKPOINTS):
        raise InputError(f"{name} has no model yet; make one with `shardwise export {name} DIR`")
    is_folder = folder.exists() or name.startswith(".") or ("/" in name and folder.parent.exists())
    return str(folder) if is_folder else name


def _lines() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # It lets `input` edit lines and recall them.
        print("Ctrl-C cuts an answer short, /reset starts over, and Ctrl-D quits.")
    while True:
        try:
            yield input("> " * is_terminal)
        except EOFError:
            return
        except KeyboardInterrupt:
            if not is_terminal:
                raise
            print()  # Only the line that was being typed is dropped.


class _Chat:
    """A model with no chat template continues each text that it is given, and remembers none."""

    def __init__(
        self,
        generator: Generator,
        system: str | None,
        pictures: _Pictures | None,
        sampling: Sampling,
    ) -> None:
        self._generator, self._pictures, self._sampling = generator, pictures, sampling
        self._template = Template(generator.tokenizer, generator.stop_ids, datetime.date.today())
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []

    def reset(self) -> None:
        self._turns.clear()

    def answer(self, question: str) -> None:
        asked = {"role": "user", "content": question}
        with located("the prompt"):
            inputs = self._fitting_prompt(asked)
        room = (self._generator.context or sys.maxsize) - inputs["input_ids"].numel()
        pieces: list[str] = []

        def show(piece: str) -> None:
            pieces.append(piece)
            print(printable(piece), end="", flush=True)

        try:
            self._generator.stream(
                inputs,
                show,
                {*self._generator.stop_ids, *self._template.stop_ids},
                min(self._sampling.most_tokens, room),
                self._sampling.temperature,
            )
        finally:
            print(flush=True)
            self._turns += [asked, {"role": "assistant", "content": "".join(pieces)}]

    def _fitting_prompt(self, asked: Message) -> dict[str, torch.Tensor]:
        """Forgets the oldest turns, as far as that leaves room for the answer."""
        context = self._generator.context or sys.maxsize
        wanted = context - min(self._sampling.most_tokens, context // 2)
        while (inputs := self._prompt(asked))["input_ids"].numel() > wanted and self._turns:
            del self._turns[:2]
        if not 0 < (length := inputs["input_ids"].numel()) < context:
            raise InputError(f"the prompt has {length:,} tokens; give 1 to {context - 1:,}")
        return inputs

    def _prompt(self, asked: Message) -> dict[str, torch.Tensor]:
        tokenizer, text = self._generator.tokenizer, as_text(asked["content"], "text")
        if self._pictures is not None:
            return self._prompt_with(self._pictures, *self._turns, asked)
        if tokenizer.chat_template:
            text = self._template.render([*self._system, *self._turns, asked], {}, is_prompt=True)
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        opening = special_tokens_around(tokenizer)[0]
        # Unlike a tokenizer, a processor adds the opening token that a template lacks.
        lacks_opening = self._generator.source.is_only_for_pictures and ids[:1] != opening
        is_opened = lacks_opening or not tokenizer.chat_template
        return {"input_ids": torch.tensor([[*opening, *ids] if is_opened else ids])}

    def _prompt_with(
        self, pictures: _Pictures, first: Message, *rest: Message
    ) -> dict[str, torch.Tensor]:
        """The pictures go with the oldest question that is remembered."""
        processor, images = pictures
        token = processor.tokenizer.convert_ids_to_tokens(self._generator.source.image_token)
        if any(token in turn["content"] for turn in (*self._system, first, *rest)):
            raise RecordError(f"it has {token!r}, which stands for a picture; remove that")
        first = first | {"content": MARK * len(images) + first["content"]}
        text = self._template.render([*self._system, first, *rest], {}, is_prompt=True)
        with explained("the model's processor refuses the prompt"):
            is_open = text.startswith(processor.tokenizer.bos_token or ())
            options = {"add_special_tokens": not is_open, "return_tensors": "pt"}
            return dict(processor(text=[text], images=[images], **options))
