"""The README.md of an export, with the metadata that the hub reads from it."""

import contextlib
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

NAME = "README.md"
_INHERITED = ("license", "license_name", "license_link", "language")


@dataclass(frozen=True)
class ModelCard:
    text: str  # This is Markdown.
    base_model: str | None  # It is None unless the run began from weights on the hub.
    of_base: Path | None  # The card of the model that the run began from.

    def write(self, folder: Path, library: str) -> None:
        """`library` is the one that opens `folder`, which may have come with cards of its own."""
        metadata: dict[str, Any] = {"library_name": library, "pipeline_tag": "text-generation"}
        if self.base_model is not None:
            metadata["base_model"] = self.base_model
        if self.of_base is not None:
            metadata |= _inherited_from(self.of_base)
        text = self.text
        if (folder / NAME).is_file():
            # It has the model's terms, so it is kept, and so are those that it has kept itself.
            names = (
                f"README.base{number if number > 1 else ''}.md" for number in itertools.count(1)
            )
            kept = (folder / NAME).replace(
                folder / next(one for one in names if not (folder / one).exists())
            )
            text += f"\nThe model that it began from has [its own card]({kept.name}).\n"
        header = yaml.safe_dump(metadata | {"tags": ["shardwise"]}, sort_keys=False)
        (folder / NAME).write_text(f"---\n{header}---\n\n{text}", encoding="utf-8")


def _inherited_from(card: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, AttributeError, RecursionError, yaml.YAMLError):
        before, header, _ = f"\n{card.read_text('utf-8-sig')}".split("\n---", 2)
        # This loader keeps every value as text, as it must for the language "no".
        metadata = {} if before.strip() else yaml.load(header, yaml.BaseLoader)
        return {key: value for key, value in metadata.items() if key in _INHERITED}
    return {}
