"""Runs ranks on this host through PyTorch's launcher, and finds the failure that came first."""

import logging
import multiprocessing
import os
import threading
import uuid
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from shardwise._train.problems import INTERRUPTED, Failure

# Once a rank has failed, the others get this long to say why and end.
_GRACE_SECONDS = 5


class _Warden:
    """Collects the ranks' failures, and kills ranks that outlast one, such as a frozen one."""

    def __init__(self) -> None:
        self.queue: SimpleQueue[Failure | None] = multiprocessing.get_context("spawn").SimpleQueue()
        self.has_killed = False
        self._failures: list[Failure] = []
        self._timer = threading.Timer(_GRACE_SECONDS, self._kill_ranks)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def dismiss(self) -> Failure | None:
        """Returns a failure that is not the consequence of another, if there is one."""
        self.queue.put(None)
        self._listener.join()
        self._timer.cancel()
        return min(self._failures, key=lambda failure: failure.is_consequence, default=None)

    def _listen(self) -> None:
        for failure in iter(self.queue.get, None):
            if not self._failures:
                self._timer.start()
            self._failures.append(failure)

    def _kill_ranks(self) -> None:
        self.has_killed = True
        for rank in multiprocessing.active_children():
            rank.kill()


def _run_and_tell(run_rank: Callable[[], Failure | None], queue: "SimpleQueue[Failure]") -> None:
    if (failure := run_rank()) is not None:
        queue.put(failure)


def _death_of(error: ChildFailedError) -> Failure:
    rank, first = error.get_first_failure()
    if first.exitcode >= 0:
        return Failure(f"rank {rank} exited with code {first.exitcode}")
    hint = "; was it out of memory?" if first.signal_name() == "SIGKILL" else ""
    return Failure(f"rank {rank} was killed by {first.signal_name()}{hint}")


def spawn(run_rank: Callable[[], Failure | None], ranks: int) -> Failure | None:
    threads = str(max(1, len(os.sched_getaffinity(0)) // ranks))
    for variable in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ.setdefault(variable, threads)
    logging.disable(logging.ERROR)  # The launcher would tell each failure in its own words too.

    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="localhost:0",
        local_addr="localhost",
        max_restarts=0,
    )
    warden = _Warden()
    try:
        elastic_launch(config, _run_and_tell)(run_rank, warden.queue)
    except ChildFailedError as error:
        if not warden.has_killed:
            return _death_of(error)
    except SignalException:
        return INTERRUPTED
    finally:
        failure = warden.dismiss()
    return failure
