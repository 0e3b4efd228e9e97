"""Loads the one variant that fits the running torch. No native code runs before it is checked."""

import contextlib
import ctypes
import importlib
import importlib.util
import os
import platform
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from shardwise.errors import NativeUnavailableError
from shardwise.native import _facts
from shardwise.native._manifest import Manifest, ManifestError, Variant, find_manifest, release_of

_EXTENSION = "shardwise._C"

_lock = threading.RLock()
_variant: Variant | None = None  # Set from when its registration begins.
# Neither torch nor the core can be initialised twice in a process, so these are for good.
_torch_failure: Exception | None = None
_registration_failure: BaseException | None = None


def load() -> Variant:
    """Completes the `shardwise` package, once, or raises `NativeUnavailableError`."""
    with _lock:
        if _registration_failure is not None:
            raise failure(
                "earlier_initialisation_failed",
                "its core failed halfway through registering with torch, which cannot be undone. "
                f"The first cause was {_quote(_registration_failure)}",
                "restart this process; if it happens again, run "
                f"`{_facts.reinstall_command(must_compile=True)}`",
            ) from _registration_failure
        if _variant is not None:
            return _variant
        try:
            return _load()
        except NativeUnavailableError:
            raise
        except ManifestError as error:
            mend = f"run `{_facts.reinstall_command(must_compile=False)}`"
            raise failure(error.code, str(error), mend) from error
        except Exception as error:
            problem = f"its core failed to load with {_quote(error)}"
            mend = f"run `{_facts.reinstall_command(must_compile=True)}`"
            raise failure("load_failed", problem, mend) from error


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


def _load() -> Variant:
    global _variant, _registration_failure
    torch = _import_torch()
    manifest = find_manifest()
    variant = _choose(manifest, str(torch.__version__), torch.compiled_with_cxx11_abi())
    core, extension = (manifest.verified(variant.libraries[role]) for role in ("core", "extension"))
    module = _open(core, extension)
    _variant = variant
    try:
        _register(module)
    except BaseException as error:
        _registration_failure = error
        raise
    return variant


def _import_torch() -> ModuleType:
    global _torch_failure
    if _torch_failure is None:
        try:
            if "torch" not in sys.modules:
                importlib.invalidate_caches()  # It may have been installed since the last try.
            return importlib.import_module("torch")
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == "torch":
                mend = f"run `{_facts.torch_command(_readable_manifest())}`"
                raise failure("torch_missing", "torch is not installed", mend) from error
            _torch_failure = error

    problem = f"importing torch failed with {_quote(_torch_failure)}"
    if _torch_failure.__cause__ is not None:
        problem += f", from {_quote(_torch_failure.__cause__)}"
    if "backend extension" in str(_torch_failure):  # Torch imports a package like torch_npu itself.
        mend = (
            "give the device's package the torch and the drivers that it needs, or run "
            "`export TORCH_DEVICE_BACKEND_AUTOLOAD=0` to do without it; then restart this process"
        )
        raise failure("device_backend_unavailable", problem, mend) from _torch_failure
    command = _facts.torch_command(_readable_manifest(), "--force-reinstall")
    mend = f"run `{command}`, and restart this process"
    raise failure("torch_import_failed", problem, mend) from _torch_failure


def _choose(manifest: Manifest, torch_version: str, cxx11_abi: bool) -> Variant:
    mend = f"run `{_facts.reinstall_command(must_compile=True)}`"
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
    raise failure("abi_mismatch", problem, f"{mend}, or else `{_facts.torch_command(manifest)}`")


@contextlib.contextmanager
def _private_symbols() -> Iterator[int]:
    flags = sys.getdlopenflags()
    sys.setdlopenflags(os.RTLD_NOW | os.RTLD_LOCAL)
    try:
        yield sys.getdlopenflags()
    finally:
        sys.setdlopenflags(flags)


def _open(core: Path, extension: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_EXTENSION, extension)
    if spec is None:
        raise ManifestError(f"{extension} is not an extension module")
    with _private_symbols() as mode:
        # By its path and first, so that no other library of its name is taken for it.
        ctypes.CDLL(str(core), mode)
        return importlib.util.module_from_spec(spec)


def _register(extension: ModuleType) -> None:
    assert extension.__spec__ is not None
    assert extension.__spec__.loader is not None
    extension.__spec__.loader.exec_module(extension)
    package = vars(sys.modules["shardwise"])
    sys.modules[_EXTENSION] = package["_C"] = extension
    try:
        api = importlib.import_module("shardwise._api")
    except BaseException:
        # The modules that were imported so far must not pass for a working package.
        for name in ("_C", *package["_NATIVE_NAMES"]):
            sys.modules.pop(f"shardwise.{name}", None)
            package.pop(name, None)
        raise
    package.update({name: getattr(api, name) for name in package["_NATIVE_NAMES"]})
