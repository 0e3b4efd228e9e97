"""What is installed, read without importing it. A fact that cannot be read is None."""

import json
import os
import platform
import re
import shlex
import sys
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from shardwise.native._manifest import Manifest, release_of

PYTHON_ABI = f"{sys.implementation.cache_tag}{getattr(sys, 'abiflags', '')}"
PIP_INSTALL = f"{shlex.quote(sys.executable)} -m pip install"
_REINSTALL = f"{PIP_INSTALL} --force-reinstall --no-deps --no-cache-dir"
_CHECKOUT = Path(__file__).parents[3]  # If the package runs from its source.


def _distribution(name: str) -> Any:
    from importlib import metadata  # Slow, and not needed if all goes well.

    return metadata.distribution(name)


def _version_of(name: str) -> str | None:
    try:
        return str(_distribution(name).metadata["Version"] or "") or None
    except Exception:
        return None


def _cann_version() -> str | None:
    homes = [os.environ.get(name) for name in ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME")]
    files = [f"{platform.machine()}-linux/ascend_toolkit_install.info", "opp/version.info"]
    for home in filter(None, [*homes, "/usr/local/Ascend/ascend-toolkit/latest"]):
        for file in files:
            try:
                text = Path(home, file).read_text(errors="replace")
            except OSError:
                continue
            if found := re.search(r"(?im)^version\s*=\s*(\S+)", text):
                return found[1]
    return None


def running() -> dict[str, str | None]:
    imported = getattr(sys.modules.get("torch"), "__version__", None)
    return {
        "shardwise": _version_of("shardwise"),
        "python": platform.python_version(),
        "python_abi": PYTHON_ABI,
        "architecture": platform.machine(),
        "torch": _version_of("torch") if imported is None else str(imported),
        "torch_npu": _version_of("torch_npu"),
        "cann": _cann_version(),
    }


def describe_running() -> str:
    facts = running()
    parts = [f"{facts['python_abi']} on {facts['architecture']}"]
    parts.append(f"torch {facts['torch']}" if facts["torch"] else "no torch")
    optional = {"torch_npu": facts["torch_npu"], "CANN": facts["cann"]}
    return ", ".join(parts + [f"{name} {version}" for name, version in optional.items() if version])


def describe_packaged(manifest: Manifest) -> str:
    variants = [
        f"torch {variant.torch}{'' if variant.cxx11_abi else ' (pre-C++11 ABI)'}"
        for variant in manifest.variants
    ]
    return ", ".join([f"{manifest.python_abi} on {manifest.architecture}", *variants])


def torch_command(manifest: Manifest | None, *flags: str) -> str:
    version = "" if manifest is None else f"=={release_of(manifest.variants[0].torch)}"
    return " ".join([PIP_INSTALL, *flags, shlex.quote(f"torch{version}")])


def _origin() -> list[str]:
    """The arguments with which pip would install shardwise from where it came."""
    try:
        origin = json.loads(_distribution("shardwise").read_text("direct_url.json"))
        url = str(origin["url"])
        if vcs := origin.get("vcs_info"):
            return [f"{vcs['vcs']}+{url}@{vcs['commit_id']}"]
        is_editable = origin.get("dir_info", {}).get("editable")
        return ["--editable", unquote(urlparse(url).path)] if is_editable else [url]
    except Exception:
        is_checkout = (_CHECKOUT / "CMakeLists.txt").exists()
        return ["--editable", str(_CHECKOUT)] if is_checkout else ["shardwise"]


def reinstall_command() -> str:
    if Path(sys.prefix) == _CHECKOUT / ".venv":
        return f"cd {shlex.quote(str(_CHECKOUT))} && rm -f .venv/.built && make build"
    return f"{_REINSTALL} {shlex.join(_origin())}"


def rebuild_advice() -> str:
    """How to compile shardwise for the torch that is here."""
    origin = _origin()[-1]
    if origin == "shardwise" or origin.endswith(".whl"):
        return f"run `{_REINSTALL} .` in a checkout or an unpacked sdist of shardwise"
    return f"run `{reinstall_command()}`"
