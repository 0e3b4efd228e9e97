"""Adapts a module that is slow to import, without importing it for programs that never do."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def when_imported(name: str, adapt: Callable[[ModuleType], None]) -> None:
    """Calls `adapt(module)` now if the module is there, and else before its import returns."""
    if name in sys.modules:
        adapt(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, adapt))


class _Finder(importlib.abc.MetaPathFinder):
    """Lets the usual finders find the module, and appends a step to their loader."""

    def __init__(self, name: str, adapt: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._adapt = adapt
        self._is_searching = False

    def find_spec(
        self, fullname: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(fullname)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            self._adapt(module)

        spec.loader.exec_module = execute_and_adapt
        return spec  # type: ignore[no-any-return]
