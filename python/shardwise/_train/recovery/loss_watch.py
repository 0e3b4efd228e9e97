"""Acts on the loss of another rank, even if this one is stuck in a wait for its device."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import torch.distributed as dist

from shardwise._distributed.groups import native_group
from shardwise._utils.input_errors import first_line
from shardwise.errors import RankFailedError

_LOOK_SECONDS = 0.05


@contextlib.contextmanager
def on_loss(act: Callable[[Sequence[int], str], None]) -> Iterator[None]:
    """Calls `act` at most once, with the ranks that are lost within the block and the cause.

    The block does not end before that has returned.
    """
    world, is_over = native_group(None), threading.Event()
    losses: list[tuple[Sequence[int], str]] = []

    def watch() -> None:
        while not is_over.wait(_LOOK_SECONDS):
            if (loss := world.loss()) is not None:
                losses.append(loss)
                break
        if losses:
            act(*losses[0])

    thread = threading.Thread(target=watch, name="loss watch", daemon=True)
    thread.start()
    try:
        yield
    except (RankFailedError, dist.DistError) as error:
        losses.append(
            (error.ranks if isinstance(error, RankFailedError) else (), first_line(error))
        )
        world.pass_on(*losses[-1])  # The others may not have seen a timeout.
        raise
    finally:
        is_over.set()
        thread.join()
