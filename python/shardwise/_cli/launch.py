"""Starts the ranks of `shardwise train`, and turns their failures into one message."""

import contextlib
import functools
import gc
import importlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch
import torch.distributed as dist

from shardwise import _C, accelerator
from shardwise._cli.failure import INTERRUPTED, Failure
from shardwise._cli.spawn import Job
from shardwise._cli.supervisor import Supervisor
from shardwise._compat import exit_at_once, is_from_compiler
from shardwise._distributed import backend, teardown
from shardwise._distributed.agreement import on_every_rank
from shardwise._distributed.cores import MOST_PLANNED_RANKS, MOST_RANKS, share_cores, using_threads
from shardwise._distributed.groups import native_group
from shardwise._train import out_of_memory, output
from shardwise._train.events import Listener
from shardwise._train.recipe import Recipe
from shardwise._train.recipe_file import load_recipe
from shardwise._train.recovery.attempt import Attempt, DamagedStateError
from shardwise._train.signals import StoppedError
from shardwise._train.status import Status, restore
from shardwise._utils.forking import call_in_fork
from shardwise._utils.input_errors import first_line
from shardwise._utils.text import printable
from shardwise.errors import CheckpointError, Error, InputError, PooledWriteError, RankFailedError

if TYPE_CHECKING:
    from shardwise._train.preparation import Prepared

Result = TypeVar("Result")


@dataclass(frozen=True)
class Request:
    """The command line, or the arguments of `sw.train`."""

    recipe: Path | Recipe
    overrides: Sequence[str] = ()
    nproc: int | None = None
    max_restarts: int | None = None
    dry_run: bool = False
    listener: Listener | None = None
    began: float = field(default_factory=time.time)


def is_under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def launch(request: Request) -> int:
    """Trains in this process or in ranks that it starts, and returns the exit code."""
    if is_under_torchrun():
        if request.max_restarts:
            return _report(Failure("give --max-restarts to torchrun, before -m shardwise", 2))
        return _report(_run_rank(request), is_reported=True)
    try:
        request = _settled(request)
    except (InputError, KeyboardInterrupt) as error:
        return _report(_failure_from(error))
    if not request.dry_run and (request.nproc != 1 or request.max_restarts != 0):
        return _report(_supervise(request))
    share_cores(1)
    with contextlib.nullcontext() if request.dry_run else out_of_memory.watched(_plan_of(request)):
        return _report(_run_rank(request), is_reported=True)


def start_ranks(request: Request) -> Failure | None:
    """Trains in new processes."""
    try:
        request = _settled(request)
    except (InputError, KeyboardInterrupt) as error:
        return _failure_from(error)
    return _supervise(request)


def _supervise(request: Request) -> Failure | None:
    assert isinstance(request.recipe, Recipe)
    folder = request.recipe.output
    if backend.default_device_type() != "cpu":
        return _run_job(request, prepared=None)
    try:
        with output.claimed(folder):
            earlier = Status.read(folder)
            Status(step=output.newest_step(folder), began=request.began).write(folder)
            failure = _prepare_and_run(request)
            status = Status.read(folder)
            if failure is not None and status is not None and status.steps is None:
                # It has not begun to train, so only a real failure is news.
                status.state = "failed"
                status.write(folder) if failure.exit_code == 1 else restore(folder, earlier)
            return failure
    except (InputError, KeyboardInterrupt) as error:
        return _failure_from(error)


def _prepare_and_run(request: Request) -> Failure | None:
    assert isinstance(request.recipe, Recipe)
    try:
        with out_of_memory.watched(_plan_of(request)):
            prepared = _prepare_to_fork(request.recipe, request.nproc or 1)
    except (Exception, KeyboardInterrupt) as error:
        return _failure_from(error)
    return _run_job(request, prepared)


def _run_job(request: Request, prepared: "Prepared | None") -> Failure | None:
    assert isinstance(request.recipe, Recipe)
    for_rank = replace(request, listener=None)  # Its events go by way of the supervisor.
    run_rank = functools.partial(_run_rank, for_rank, prepared=prepared)
    job = Job(run_rank, request.nproc or 1, is_on_cpu=prepared is not None)
    supervisor = Supervisor(job, request.recipe.output, request.max_restarts)
    failure = supervisor.run(request.listener, request.began)
    if failure is None or not failure.is_killed:
        return failure
    explanation = out_of_memory.explanation(_plan_of(request))
    return replace(failure, message=f"{failure.message}\n{explanation}")


def _prepare_to_fork(recipe: Recipe, ranks: int) -> "Prepared":
    """Ranks that replace lost ones then start at once, and with the very same inputs."""
    import_trainer()
    from shardwise._train.preparation import prepare

    threads = torch.get_num_threads()

    def call_planner(plan: Callable[[], Result]) -> Result:
        return call_in_fork(using_threads(threads)(plan))

    with using_threads(1):  # A fork hangs if it inherits OpenMP's pool of threads.
        prepared = prepare(recipe, ranks, torch.device("cpu"), call_planner)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The same goes for that of the tokenizer.
    return prepared


def _settled(request: Request) -> Request:
    """Counts the ranks. It reads the file once, so that an edit cannot reach only some of them."""
    ranks = count_devices() if request.nproc is None else request.nproc
    recipe = checked_recipe(request, ranks)
    if request.nproc is None and recipe.parallel.auto and backend.default_device_type() == "cpu":
        import_trainer()
        from shardwise._train.preparation import rank_count_for

        # Measuring starts threads, after which this process could not fork the ranks.
        ranks = call_in_fork(functools.partial(rank_count_for, recipe))
    return replace(request, recipe=recipe, nproc=ranks)


def _plan_of(request: Request) -> Path:
    assert isinstance(request.recipe, Recipe)
    return request.recipe.output / output.PLAN


def import_trainer() -> None:
    """This takes seconds, so it comes after the checks that need no model."""
    if "shardwise._train.run" not in sys.modules:
        # Imports make many objects and little garbage, and each collection would walk them all.
        gc.disable()
        try:
            importlib.import_module("shardwise._train.run")
        finally:
            gc.freeze()
            gc.enable()


def _report(failure: Failure | None, is_reported: bool = False) -> int:
    if failure is None:
        return 0
    if not is_reported:
        kind = "" if failure.exit_code > 128 else "error: "
        print(f"shardwise: {kind}{printable(failure.message)}", file=sys.stderr, flush=True)
    return failure.exit_code


def checked_recipe(request: Request, ranks: int) -> Recipe:
    """Reads the recipe, and checks all that needs neither the model nor the data."""
    most = MOST_PLANNED_RANKS if request.dry_run else MOST_RANKS
    if request.nproc is not None and not 1 <= request.nproc <= most:
        raise InputError(f"--nproc must be at least 1 and at most {most}, got {request.nproc}")
    if request.nproc not in (None, ranks):
        raise InputError(f"the launcher has started {ranks} rank(s); leave --nproc out")
    if (request.max_restarts or 0) < 0:
        raise InputError(f"--max-restarts must not be negative, got {request.max_restarts}")
    given = request.recipe
    recipe = load_recipe(given, request.overrides) if isinstance(given, Path) else given
    recipe = recipe.on_hosts(int(os.environ.get("GROUP_WORLD_SIZE", 1)))
    if not recipe.parallel.auto:
        recipe.parallel.sizes(ranks)
    recipe.origins()
    return recipe


def count_devices() -> int:
    device_type = backend.default_device_type()
    return 1 if device_type == "cpu" else int(torch.get_device_module(device_type).device_count())


def _claim_device() -> torch.device:
    device_type = backend.default_device_type()
    if device_type == "cpu":
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    vendor = torch.get_device_module(device_type)
    if index >= vendor.device_count():
        raise InputError(
            f"local rank {index} has no device: this host has {vendor.device_count()} of type "
            f"{device_type}; start no more ranks than that, or hide the devices to train on the "
            "CPU, as with CUDA_VISIBLE_DEVICES=''"
        )
    vendor.set_device(index)
    return torch.device(device_type, index)


def _run_rank(
    request: Request,
    attempt: Attempt | None = None,
    store: Path | None = None,
    prepared: "Prepared | None" = None,
) -> Failure | None:
    """Runs one rank. It prints its failure unless `spawn` has started it, with a `store`."""
    try:
        run_in_this_process(request, attempt, store, prepared)
    except (Exception, KeyboardInterrupt) as error:
        failure = _failure_from(error)
        is_shared = failure.kind in ("on every rank", "damage")
        if store is None:
            _report(failure, is_reported=is_shared and int(os.environ.get("RANK", 0)) > 0)
        if dist.is_initialized():
            if store is None and failure.exit_code == 2:
                native_group(None).barrier()  # torchrun stops all ranks as soon as one exits.
            cause = f"{type(error).__name__}: {first_line(error)}"
            teardown.give_up(None if is_shared else printable(cause))
        if store is None and accelerator.is_available() and not is_shared:
            sys.stdout.flush()
            exit_at_once(failure.exit_code)  # An ordinary exit would wait for NCCL's watchdog.
        return failure
    dist.destroy_process_group()
    return None


def _failure_from(error: BaseException) -> Failure:
    match error:
        case InputError():
            return Failure(str(error), 2, "on every rank")
        case StoppedError():
            return Failure(str(error), error.exit_code, "on every rank")
        case CheckpointError():
            return Failure(str(error), kind="on every rank")
        case KeyboardInterrupt():
            return INTERRUPTED
        case DamagedStateError():
            return Failure(str(error), kind="damage")
        case RankFailedError():
            return Failure(str(error), kind="consequence", ranks=tuple(error.ranks))
        case dist.DistError():
            return Failure(f"a collective failed: {first_line(error)}", kind="consequence")
        case PooledWriteError():
            return Failure(f"{error}\nWith `shardwise train`, pass --parallel.pooled=false.")
        case Error():
            return Failure(str(error))
    trace = "".join(traceback.format_exception(error))
    if is_from_compiler(error):
        trace += "This comes from torch.compile; pass --model.compile=false to do without it."
    return Failure(f"rank {os.environ.get('RANK', 0)} failed:\n{trace}")


def start_world(device_type: str, store: Path | None = None) -> None:
    if store is not None or not is_under_torchrun():
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")  # On one host, nothing listens to the network.
    # After a timeout, NCCL waits four times this before it ends the process: by default a minute.
    os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "1000")
    backend.ensure_world(device_type, store)


def run_in_this_process(
    request: Request,
    attempt: Attempt | None = None,
    store: Path | None = None,
    prepared: "Prepared | None" = None,
) -> None:
    """Runs this process as one rank, and leaves its group open."""
    device = _claim_device()
    start_world(device.type, store)
    ranks = dist.get_world_size()
    if "WORLD_SIZE" not in os.environ and request.nproc is not None:
        ranks = request.nproc  # A dry run plans for ranks that it does not start.
    with on_every_rank(InputError):
        recipe = prepared.inputs.recipe if prepared else checked_recipe(request, ranks)

    import_trainer()
    from shardwise._train import preparation, run

    if request.dry_run:
        preparation.dry_run(recipe, ranks, device.type)
        return
    # `spawn` names a lost rank and ends the others itself, and on a CPU every wait is checked.
    is_unwatched = store is None and device.type != "cpu" and backend.has_own_backend()
    with contextlib.closing(_ExitOnFailure(is_unwatched)) as exit_on_failure:
        if attempt is None:
            may_rescue = is_under_torchrun() and request.max_restarts != 0
            while_rescuing = exit_on_failure.paused if may_rescue else None
            attempt = Attempt(request.listener, while_rescuing=while_rescuing, began=request.began)
        run.train(recipe, device, attempt, prepared)


class _ExitOnFailure:
    _native: _C.ExitOnFailure | None

    def __init__(self, is_needed: bool) -> None:
        self._is_needed = is_needed
        self._start()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.close()
        try:
            yield
        finally:
            self._start()

    def close(self) -> None:
        self._native = None

    def _start(self) -> None:
        prefix = "shardwise: error: "
        self._native = _C.ExitOnFailure(native_group(None), prefix) if self._is_needed else None
