"""Runs the launcher in a process of its own, for `sw.train`.

The caller may have threads, a GPU in use, or a `__main__` that cannot be imported again, so it is
neither forked nor spawned. Its callbacks stay with it: the launcher passes it each event, while
the first rank waits for the reply.
"""

import codecs
import contextlib
import functools
import os
import signal
import subprocess
import sys
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe, wait

from shardwise._cli import launch
from shardwise._cli.failure import INTERRUPTED, Failure
from shardwise._cli.spawn import ask, signals_held, stop_with
from shardwise._train.events import Listener
from shardwise._train.signals import stop_signals
from shardwise._utils.text import printable
from shardwise.errors import Error, InputError


def run(request: launch.Request) -> None:
    """Returns or raises once the launcher and its ranks have ended."""
    assert request.listener is not None
    launch.checked_recipe(
        request, launch.count_devices() if request.nproc is None else request.nproc
    )
    (control, their_control), (events, their_events) = Pipe(), Pipe()
    descriptors = [their_control.fileno(), their_events.fileno()]
    # A notebook shows only what is written to its own `sys.stdout`.
    relay = None if sys.stdout is sys.__stdout__ else subprocess.PIPE
    sys.stdout.flush()
    with their_control, their_events, signals_held():
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=relay,
            stderr=relay and subprocess.STDOUT,
            pass_fds=descriptors,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C then reaches it once, from here.
        )
    with process, control, events:
        control.send(replace(request, listener=None))
        _serve(process, control, events, request.listener)
        try:
            failure = control.recv()
        except (EOFError, ConnectionError):
            failure = Failure(f"the launcher ended with code {process.wait()}")
    if failure is not None:
        raise (InputError if failure.exit_code == 2 else Error)(printable(failure.message))


def _serve(
    process: "subprocess.Popen[bytes]", control: Connection, events: Connection, listener: Listener
) -> None:
    """Answers events and shows the output, until the launcher has a verdict or has died."""
    output = [process.stdout.fileno()] if process.stdout else []
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    interrupt = None
    while True:
        try:
            ready = wait([*output, control, *([] if events.closed else [events])])
            if output and output[0] in ready:
                if not (data := os.read(output[0], 1 << 16)):
                    output = []
                print(decoder.decode(data), end="", flush=True)
            elif control in ready:
                break
            else:
                _answer(events, listener)
        except KeyboardInterrupt as error:
            # The first lets the step finish and save, and the second ends the ranks at once.
            interrupt = error
            process.send_signal(signal.SIGINT)
            events.close()  # The first rank may be waiting for a reply.
    if interrupt is not None:
        raise interrupt


def _answer(events: Connection, listener: Listener) -> None:
    try:
        events.send(listener(events.recv()))
    except (EOFError, ConnectionError):  # The launcher is about to say what has happened.
        events.close()


def _launch(control: Connection, events: Connection) -> None:
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
        request = replace(control.recv(), listener=functools.partial(ask, events))
        stop_with(control)
        failure = launch.start_ranks(request)
    except KeyboardInterrupt:
        failure = INTERRUPTED
    with contextlib.suppress(ConnectionError):
        control.send(failure)


if __name__ == "__main__":
    _launch(*(Connection(int(descriptor)) for descriptor in sys.argv[1:]))
