"""Which files a recipe's path stands for, and of what kind each is."""

import glob
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from shardwise._data.settings import Data, Sources, entries_of
from shardwise._utils.text import listed
from shardwise.errors import InputError

_KINDS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ""), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+){0,2}")
_NOTES = re.compile(r"(readme|licen[cs]e)(\.(md|rst|txt))?|dataset_infos?\.json", re.IGNORECASE)


# Says which files of a folder or a glob are not data, such as those that the run itself writes.
Skip = Callable[[Path], bool]


class DataSource(NamedTuple):
    """Where the records of one path are."""

    path: Path  # A relative path is a name on the hub.
    split: str  # This split of the hub's dataset is read, unless the name gives one.
    files: list[Path]
    left_out: list[Path]  # The path matches these too, but they belong to the other corpus.
    weight: float | None = None
    columns: dict[str, str | None] | None = None  # These replace `data.columns`.


class Origins(NamedTuple):
    training: list[DataSource]
    evaluation: list[DataSource]


def origins_of(settings: Data, skip: Skip) -> Origins:
    """Finds the training and the evaluation data. They share no file, unless both have one path."""

    def origins(sources: Sources | None, key: str, split: str) -> list[DataSource]:
        return [
            DataSource(one.path, split, _files_of(one.path, key, skip), [], one.weight, one.columns)
            for one in entries_of(sources)
        ]

    trained = origins(settings.path, "data.path", "train")
    held_out = origins(settings.eval_path, "data.eval_path", "validation")
    paths, eval_paths = ({one.path.resolve() for one in some} for some in (trained, held_out))
    are_two_files = len(paths) == len(eval_paths) == 1 and all(
        map(Path.is_file, paths | eval_paths)
    )
    is_meant = paths == eval_paths or are_two_files
    trained = [_without(origin, held_out) for origin in trained]
    held_out = [_without(origin, trained) for origin in held_out]
    for first, second in itertools.product(trained, held_out):
        if set(map(_inode, first.files)) & set(map(_inode, second.files)) and not is_meant:
            fix = "take it out of data.path" if len(trained) > 1 else "give each its own"
            raise InputError(
                f"data.path, {first.path}, and data.eval_path, {second.path}, have the same files "
                f"that can be read, so nothing is held out; {fix}"
            )
    return Origins(trained, held_out)


def names_of(origins: list[DataSource]) -> str:
    return listed((str(origin.path) for origin in origins), 5)


def _without(origin: DataSource, others: list[DataSource]) -> DataSource:
    theirs = {_inode(file) for other in others for file in other.files}
    own = [file for file in origin.files if _inode(file) not in theirs]
    shared = [file for file in origin.files if _inode(file) in theirs]
    return origin._replace(files=own, left_out=shared) if own else origin


def _inode(file: Path) -> tuple[int, int]:
    """Identifies a file, since a link or another spelling of a path may lead to the same one."""
    return (stat := file.stat()).st_dev, stat.st_ino


def _suffix(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def kind_of(path: Path) -> str | None:
    return _KINDS.get(_suffix(path))


def _has_known_suffix(path: Path) -> bool:
    return _suffix(path) != "" and kind_of(path) is not None


def is_hub_name(text: str, base: Path) -> bool:
    """Whether it has the form `owner/name[[:config]:split]`, and does not look like a path."""
    is_like_a_file = _has_known_suffix(Path(text))
    owner = base / text.partition("/")[0]
    return bool(_HUB_NAME.fullmatch(text)) and not is_like_a_file and not owner.exists()


def _files_of(path: Path, key: str, skip: Skip) -> list[Path]:
    """Lists the data files that a file, a folder or a glob stands for, sorted by name."""
    if not path.is_absolute():
        return []  # It is on the hub.
    if path.is_file():
        found = [path]
    elif path.is_dir():
        if (path / "dataset_dict.json").exists():
            raise InputError(
                f"{key} names {path}, which has several splits; name the folder of one"
            )
        found = [file for file in _matches(path, "**/*") if _has_known_suffix(file)]
    elif glob.has_magic(str(path)):
        root = next(folder for folder in path.parents if folder.is_dir())
        found = _matches(root, str(path.relative_to(root)))
    else:
        raise InputError(f"{key} must name a file, a folder or a glob, but {path} does not exist")

    if not path.is_file():
        found = [file for file in found if not skip(file)]
    kinds = "text, JSON, JSON Lines, CSV, TSV or Parquet"
    if not found:
        raise InputError(f"{key} names {path}, which has no files of {kinds}")
    for file in found:
        if kind_of(file) is None:
            raise InputError(
                f"{key} names {file}, a kind of file that cannot be read; give {kinds}"
            )
    return found


def skipped_files(path: Path, skip: Skip) -> list[Path]:
    """The files of a folder that are not read because of their suffixes."""
    files = _matches(path, "**/*") if path.is_absolute() and path.is_dir() else []
    return [file for file in files if not (_has_known_suffix(file) or skip(file))]


def _matches(root: Path, pattern: str) -> list[Path]:
    names = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207 (it skips hidden ones)
    paths = (root / name for name in sorted(names))
    return [path for path in paths if not path.is_dir() and not _is_about_the_data(path)]


def _is_about_the_data(path: Path) -> bool:
    if path.name == "state.json":
        return path.with_name("dataset_info.json").exists()  # `save_to_disk` writes both.
    return bool(_NOTES.fullmatch(path.name))
