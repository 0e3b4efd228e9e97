"""Tells the core which module or optimizer is running, for as long as any tracer is installed."""

import threading

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from shardwise import _C


class _Running(threading.local):
    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.optimizers: list[object] = []


class ModuleTracker:
    """A module is named by its path in the outermost one, and that by its class."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._hooks: list[RemovableHandle] = []
        self._names = WeakIdKeyDictionary()
        self._running = _Running()

    def acquire(self) -> None:
        with self._lock:
            self._users += 1
            if self._users > 1:
                return
            self._forget()
            self._hooks = [
                register_module_forward_pre_hook(self._enter),
                register_module_forward_hook(self._leave, always_call=True),
                register_optimizer_step_pre_hook(self._begin_step),
                register_optimizer_step_post_hook(self._end_step),
            ]

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users > 0:
                return
            for hook in self._hooks:
                hook.remove()
            self._forget()

    def name_modules_in(self, model: nn.Module) -> None:
        for path, module in model.named_modules():
            self._names[module] = path or type(module).__name__

    def _forget(self) -> None:
        self._names.clear()
        self._running = _Running()
        _C.enter_module("")
        _C.set_optimizing(False)

    def _begin_step(self, optimizer: object, _args: object, _kwargs: object) -> None:
        if torch.compiler.is_compiling():
            return
        running = self._running.optimizers
        if optimizer in running:  # Its last step raised, so the hook after it never ran.
            del running[running.index(optimizer) :]
        running.append(optimizer)
        _C.set_optimizing(True)

    def _end_step(self, optimizer: object, _args: object, _kwargs: object) -> None:
        if torch.compiler.is_compiling():
            return
        running = self._running.optimizers
        if optimizer in running:
            del running[running.index(optimizer) :]
        _C.set_optimizing(bool(running))

    def _enter(self, module: nn.Module, _args: object) -> None:
        if torch.compiler.is_compiling():  # A compiled region counts as the module around it.
            return
        if module not in self._names:
            self.name_modules_in(module)
        self._running.modules.append(module)
        _C.enter_module(self._names[module])

    def _leave(self, module: nn.Module, _args: object, _output: object) -> None:
        if torch.compiler.is_compiling():
            return
        running = self._running.modules
        if running and running[-1] is module:  # It may have begun before any tracer.
            running.pop()
        _C.enter_module(self._names.get(running[-1], "") if running else "")


tracker = ModuleTracker()
