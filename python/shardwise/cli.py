"""The `shardwise` command."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from shardwise.errors import NativeUnavailableError
from shardwise.native import _loader

_TRAIN_EXTRA = ("numpy", "pydantic", "rich", "safetensors", "tensorboard", "transformers", "yaml")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shardwise", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train",
        help="fine-tune a Hugging Face causal language model",
        epilog="Any key of the recipe can be set as --section.key=value, such as --train.steps=50.",
        allow_abbrev=False,
    )
    train.add_argument("recipe", type=Path, help="a YAML file")
    train.add_argument("--nproc", type=int, metavar="N", help="ranks to start (default: 1)")
    train.add_argument("--max-restarts", type=int, default=0, help=argparse.SUPPRESS)
    train.add_argument(
        "--dry-run", action="store_true", help="check recipe, model and data, and print the plan"
    )
    doctor = commands.add_parser(
        "doctor", help="say what was built, what is running, and what does not fit"
    )
    doctor.add_argument("--json", action="store_true", help="print JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments, overrides = _parser().parse_known_args(argv)
    if arguments.command == "train":
        return _train(arguments, overrides)

    from shardwise._doctor.report import doctor

    return doctor(_parser().parse_args(argv).json)


def _train(arguments: argparse.Namespace, overrides: list[str]) -> int:
    try:
        _loader.load()
    except NativeUnavailableError as error:
        print(f"shardwise: error: {error}", file=sys.stderr)
        return 1
    if missing := [name for name in _TRAIN_EXTRA if importlib.util.find_spec(name) is None]:
        print(
            f"shardwise: error: training needs {', '.join(missing)}; "
            "run `pip install 'shardwise[train]'`",
            file=sys.stderr,
        )
        return 1

    from shardwise._train.launch import Request, launch

    return launch(
        Request(
            arguments.recipe, overrides, arguments.nproc, arguments.max_restarts, arguments.dry_run
        )
    )
