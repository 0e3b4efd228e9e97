"""The `shardwise` command."""

import argparse
import math
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from shardwise._cli import installation
from shardwise._utils.sizes import parse_size
from shardwise._utils.text import printable
from shardwise.errors import InputError, NativeUnavailableError


def _at_least(least: int, kind: type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be {least} or more, got {text}")
        return value

    return number


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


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
    train.add_argument(
        "--nproc", type=int, metavar="N", help="ranks to start (default: one for each GPU, or 1)"
    )
    train.add_argument(
        "--max-restarts",
        type=int,
        metavar="N",
        help="recover from a lost rank at most so often; 0 turns recovery off (default: no limit)",
    )
    train.add_argument(
        "--dry-run", action="store_true", help="check recipe, model and data, and print the plan"
    )
    plan = commands.add_parser(
        "plan",
        help="say whether a run fits, how long it takes, and which layout is best",
        epilog="Any key of the recipe can be set as --section.key=value, and then stays as it is.",
        allow_abbrev=False,
    )
    plan.add_argument("recipe", type=Path, help="a YAML file")
    plan.add_argument(
        "--nproc", type=int, metavar="N", help="ranks on each host (default: the best)"
    )
    plan.add_argument("--hosts", type=int, default=1, metavar="N", help="(default: 1)")
    plan.add_argument(
        "--memory", type=_size, metavar="SIZE", help="of each GPU, or else of each host"
    )
    plan.add_argument(
        "--cluster", metavar="FILE", help="h100, a100, or a file that describes other devices"
    )
    plan.add_argument("--json", action="store_true", help="print JSON")
    export = commands.add_parser("export", help="turn a checkpoint into a Hugging Face folder")
    export.add_argument("checkpoint", type=Path, help="or a run's output, for its newest")
    export.add_argument("dir", type=Path, help="the folder to create")
    export.add_argument("--max-shard-size", type=_size, metavar="SIZE", help="(default: 2GiB)")
    export.add_argument("--tokenizer", metavar="NAME", help="for a checkpoint that has none")
    export.add_argument("--base", metavar="NAME", help="where the base of its adapters is now")
    export.add_argument("--adapter-only", action="store_true", help="write DIR/adapter alone")
    export.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="(default: the checkpoint's)"
    )
    chat = commands.add_parser("chat", help="talk to the result of a run, or to any model")
    chat.add_argument("output", help="a run's output, a model's folder, or a name on the hub")
    chat.add_argument("--prompt", metavar="TEXT", help="answer this, and exit")
    chat.add_argument(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="a picture that goes before the first question; give it once for each",
    )
    chat.add_argument("--system", metavar="TEXT", help="the system message")
    chat.add_argument(
        "--max-new-tokens", type=_at_least(1, int), default=512, metavar="N", help="(default: 512)"
    )
    chat.add_argument(
        "--temperature",
        type=_at_least(0, float),
        metavar="T",
        help="0 for the likeliest tokens (default: as the model's generation config says)",
    )
    for command in (export, chat):
        command.add_argument(
            "--trust-remote-code",
            action="store_true",
            help="run the code that comes with the model",
        )
    doctor = commands.add_parser(
        "doctor", help="say what was built, what is running, and what does not fit"
    )
    doctor.add_argument("--json", action="store_true", help="print JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments, overrides = _parser().parse_known_args(argv)
    if arguments.command not in ("train", "plan"):
        _parser().parse_args(argv)
    if arguments.command == "doctor":
        from shardwise._cli.doctor.report import doctor

        return doctor(arguments.json)
    try:
        installation.check()
    except (NativeUnavailableError, ImportError) as error:
        print(f"shardwise: error: {error}", file=sys.stderr)
        return 1
    if arguments.command == "train":
        return _train(arguments, overrides)
    try:
        if arguments.command == "plan":
            _plan(arguments, overrides)
        else:
            (_export if arguments.command == "export" else _chat)(arguments)
    except InputError as error:
        print(f"shardwise: error: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    return 0


def _train(arguments: argparse.Namespace, overrides: list[str]) -> int:
    from shardwise._cli.launch import Request, launch

    return launch(
        Request(
            arguments.recipe, overrides, arguments.nproc, arguments.max_restarts, arguments.dry_run
        )
    )


def _plan(arguments: argparse.Namespace, overrides: list[str]) -> None:
    from shardwise._cli import plan_command

    hardware = arguments.nproc, arguments.hosts, arguments.memory, arguments.cluster
    plan_command.run(plan_command.Request(arguments.recipe, overrides, *hardware, arguments.json))


def _export(arguments: argparse.Namespace) -> None:
    from shardwise._cli import export_command

    export_command.run(
        arguments.checkpoint,
        arguments.dir,
        arguments.max_shard_size,
        arguments.tokenizer,
        arguments.base,
        arguments.adapter_only,
        arguments.dtype,
        arguments.trust_remote_code,
    )


def _chat(arguments: argparse.Namespace) -> None:
    from shardwise._cli import chat_command

    sampling = chat_command.Sampling(arguments.max_new_tokens, arguments.temperature)
    chat_command.run(
        arguments.output,
        arguments.prompt,
        arguments.system,
        arguments.image,
        sampling,
        arguments.trust_remote_code,
    )
