"""Makes a forked rank fail at a chosen place in a step."""

import ctypes
import importlib
import mmap
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

from shardwise._cli.spawn import _DISMISSAL
from shardwise._dtensor.tensor import to_local
from shardwise._optim.chained import parameters_of
from shardwise._train.loop import Loop
from shardwise._train.recovery.keeper import Keeper

# The fault comes right before this function is called.
PLACES = {
    "loading": "shardwise._train.trainer:Trainer.probe",
    "forward": "shardwise._train.trainer:loss_from",
    "a collective": "shardwise._train.trainer:clip_grad_norm_",
    "the optimizer's state": "shardwise._C:adamw_update_state",
    "the weights": "shardwise._C:adamw_update_weights",
    "Muon's state": "shardwise._C:Muon.update_state",
    "Muon's weights": "shardwise._C:Muon.update_weights",
    "backward": "torch.autograd:backward",
    "evaluation": "shardwise._train.trainer:Trainer.evaluate",
    "after the report": "shardwise._train.monitor:Monitor.end_step",
    "a save": "shardwise._utils.safetensors_file:Writer.write",
    "a save's last rename": "shardwise._checkpoint.folder:StagedSave.commit",
    "the export": "shardwise._models.export.export:export",
    "recovery": "shardwise._train.recovery.in_place:InPlaceKeeper._verify",
}

_seen = {"step": 0}


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_together():
    """Every rank counts as lost, however soon the launcher ends those that outlive the first."""
    signal.signal(_DISMISSAL, signal.SIG_IGN)
    try:
        dist.barrier()
    finally:
        kill()


def crash():
    ctypes.string_at(0)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    time.sleep(3600)


def raise_error():
    raise ZeroDivisionError("the model has a bug")


def write_wildly():
    weight = to_local(next(_seen["keeper"].trainer.model.parameters()))
    ctypes.memset(weight.data_ptr() + 4, 0x3F, 2)


def write_wildly_and_crash():
    write_wildly()
    crash()


def crash_halfway_through(kind):
    """Muon's native call goes on until it writes to a page in the midst of these tensors."""
    muon = _seen["keeper"].trainer.optimizer.optimizers[0]
    weight = (weights := list(parameters_of(muon)))[len(weights) // 2]
    shard = to_local(weight if kind == "weights" else muon.state[weight]["momentum_buffer"])
    page = (shard.data_ptr() + shard.nbytes // 2) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, mmap.PROT_READ)


def dawdle():
    time.sleep(0.05)


@dataclass
class Fault:
    """It strikes at the `call`th call from `step` on, in each of `ranks`, `times` times in all."""

    place: str
    step: int
    ranks: tuple = (0,)
    action: object = kill
    call: int = 1
    times: float = 1
    marks: Path = None  # Files here count the strikes, since a rank cannot.

    def __call__(self):
        module, _, path = PLACES[self.place].partition(":")
        *owners, name = path.split(".")
        owner = importlib.import_module(module)
        for inner in owners:
            owner = getattr(owner, inner)
        original, calls = getattr(owner, name), []

        def faulty(*arguments, **options):
            rank = int(os.environ.get("RANK", -1))
            if rank in self.ranks and _seen["step"] >= self.step:
                calls.append(None)
                if len(calls) >= self.call and self._strikes(rank):
                    self.action()
            return original(*arguments, **options)

        setattr(owner, name, faulty)

    def _strikes(self, rank):
        mark = self.marks / f"{self.place}-{self.step}-{rank}"
        if mark.exists() and mark.stat().st_size >= self.times:
            return False
        with mark.open("a") as file:
            file.write("x")
        return True


def follow_steps():
    step, run, take_over = Loop._step, Loop.run, Keeper.take_over

    def following(function, ahead):
        def call(loop, position):
            _seen["step"] = position.progress.step + ahead
            return function(loop, position)

        return call

    def noting(keeper, trainer):
        _seen["keeper"] = keeper
        return take_over(keeper, trainer)

    Loop._step, Loop.run, Keeper.take_over = following(step, 1), following(run, 0), noting
