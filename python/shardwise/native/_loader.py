"""Loads the one variant that fits the running torch. No native code runs before it is checked."""

import contextlib
import ctypes
import importlib
import importlib.util
import os
import platform
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType

from shardwise.errors import NativeUnavailableError
from shardwise.native import _facts
from shardwise.native._manifest import (
    ROLES,
    Manifest,
    ManifestError,
    Variant,
    find_manifest,
    release_of,
)

_EXTENSION = "shardwise._C"
_PRIVATE = os.RTLD_NOW | os.RTLD_LOCAL
_SUPPORTED_TORCHES = ("2.11.", "2.12.", "2.13.", "2.14.", "2.15.")  # As in build_support/.

after_load: list[Callable[[], object]] = []  # These complete the package once the core is loaded.

_lock = threading.RLock()
_variant: Variant | None = None  # Set once its extension is loaded.
# Neither torch nor the core can be initialised twice in a process, so these failures are final.
_torch_failure: Exception | None = None
_registration_failure: BaseException | None = None


def load() -> Variant:
    """Completes the `shardwise` package, once, or raises `NativeUnavailableError`."""
    global _variant
    with _lock:
        _check_registration()
        variant = _variant = _variant or _load_extension()
    # This runs without the lock, for which a thread that is importing these modules may be waiting.
    with _registering():
        for complete in after_load:
            complete()
    return variant


def _check_registration() -> None:
    if _registration_failure is not None:
        raise failure(
            "earlier_initialisation_failed",
            "its core failed halfway through registering with torch, which cannot be undone. "
            f"The first cause was {_quote(_registration_failure)}",
            f"restart this process; if it happens again, {_facts.rebuild_advice()}",
        ) from _registration_failure


@contextlib.contextmanager
def _registering() -> Iterator[None]:
    global _registration_failure
    try:
        yield
    except BaseException as error:
        _registration_failure = _registration_failure or error
        # The modules that were imported so far must not pass for a working package.
        package = vars(sys.modules["shardwise"])
        for name in ("_C", *package["_NATIVE_NAMES"]):
            sys.modules.pop(f"shardwise.{name}", None)
            package.pop(name, None)
        if isinstance(error, Exception):
            _check_registration()
        raise


def failure(code: str, problem: str, mend: str) -> NativeUnavailableError:
    manifest = _readable_manifest()
    packaged = "nothing readable" if manifest is None else _facts.describe_packaged(manifest)
    return NativeUnavailableError(
        f"shardwise cannot run: {problem} [{code}]\n"
        f"  running:  {_facts.describe_running()}\n"
        f"  packaged: {packaged}\n"
        f"  to mend:  {mend}",
        code,
    )


def _readable_manifest() -> Manifest | None:
    with contextlib.suppress(Exception):
        return find_manifest()
    return None


def _quote(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _load_extension() -> Variant:
    torch = import_torch()
    try:
        manifest = find_manifest()
        variant = _choose(manifest, str(torch.__version__), torch.compiled_with_cxx11_abi())
        core, extension = (manifest.verified(variant.libraries[role]) for role in ROLES)
        # The core is loaded first and by path, so that no library of the same name is taken for it.
        ctypes.CDLL(str(core), _PRIVATE)
    except NativeUnavailableError:
        raise
    except ManifestError as error:
        raise failure(error.code, str(error), f"run `{_facts.reinstall_command()}`") from error
    except Exception as error:
        problem = f"its core failed to load with {_quote(error)}"
        raise failure("load_failed", problem, _facts.rebuild_advice()) from error
    with _registering():
        sys.modules[_EXTENSION] = vars(sys.modules["shardwise"])["_C"] = _import_privately(
            extension
        )
    return variant


def import_torch() -> ModuleType:
    global _torch_failure
    if _torch_failure is None:
        try:
            if "torch" not in sys.modules:
                importlib.invalidate_caches()  # It may have been installed since the last try.
            torch = importlib.import_module("torch")
            if not hasattr(torch, "__version__") and getattr(torch, "__file__", None) is None:
                del sys.modules["torch"]  # A folder that an uninstall has left behind.
                raise ModuleNotFoundError(name="torch")
            return torch
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == "torch":
                mend = f"run `{_facts.torch_command(_readable_manifest())}`"
                raise failure("torch_missing", "torch is not installed", mend) from error
            _torch_failure = error

    problem = f"importing torch failed with {_quote(_torch_failure)}"
    if _torch_failure.__cause__ is not None:
        problem += f", from {_quote(_torch_failure.__cause__)}"
    # Torch imports a package like torch_npu itself, and wraps what that raises.
    if type(_torch_failure) is RuntimeError and _torch_failure.__cause__ is not None:
        mend = (
            "give the device's package the torch and the drivers that it needs, or run "
            "`export TORCH_DEVICE_BACKEND_AUTOLOAD=0` to do without it; then restart this process"
        )
        raise failure("device_backend_unavailable", problem, mend) from _torch_failure
    command = _facts.torch_command(_readable_manifest(), "--force-reinstall")
    mend = f"run `{command}`, and restart this process"
    raise failure("torch_import_failed", problem, mend) from _torch_failure


def _choose(manifest: Manifest, torch_version: str, cxx11_abi: bool) -> Variant:
    mend = _facts.rebuild_advice()
    if (manifest.python_abi, manifest.architecture) != (_facts.PYTHON_ABI, platform.machine()):
        raise failure("abi_mismatch", "its core was built for another Python or CPU", mend)
    alike = [one for one in manifest.variants if release_of(one.torch) == release_of(torch_version)]
    for variant in alike:
        if variant.cxx11_abi == cxx11_abi:
            return variant
    if alike:
        problem = f"its core was built for another C++ ABI than that of this torch {torch_version}"
        raise failure("abi_mismatch", problem, mend)
    built_for = " and ".join(variant.torch for variant in manifest.variants)
    problem = f"its core was built for torch {built_for}, but torch {torch_version} is running"
    change_torch = f"run `{_facts.torch_command(manifest)}` and restart this process"
    is_supported = torch_version.startswith(_SUPPORTED_TORCHES)
    raise failure(
        "abi_mismatch", problem, f"{mend}; or {change_torch}" if is_supported else change_torch
    )


def _import_privately(path: Path) -> ModuleType:
    loader = ExtensionFileLoader(_EXTENSION, str(path))
    flags = sys.getdlopenflags()
    sys.setdlopenflags(_PRIVATE)
    try:
        module = importlib.util.module_from_spec(ModuleSpec(_EXTENSION, loader, origin=str(path)))
    finally:
        sys.setdlopenflags(flags)
    loader.exec_module(module)
    return module
