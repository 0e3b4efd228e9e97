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


def reinstall_command(must_compile: bool) -> str:
    """It installs shardwise again from where it came, for the torch that is here."""
    checkout = Path(__file__).parents[3]
    if Path(sys.prefix) == checkout / ".venv":
        return f"cd {shlex.quote(str(checkout))} && rm -f .venv/.built && make build"
    source = ["--no-binary", "shardwise", "shardwise"] if must_compile else ["shardwise"]
    try:
        origin = json.loads(_distribution("shardwise").read_text("direct_url.json"))
        url = origin["url"]
        if vcs := origin.get("vcs_info"):
            source = [f"{vcs['vcs']}+{url}@{vcs['commit_id']}"]
        elif origin.get("dir_info", {}).get("editable"):
            source = ["--editable", unquote(urlparse(url).path)]
        elif not (must_compile and url.endswith(".whl")):
            source = [url]
    except Exception:
        if (checkout / "CMakeLists.txt").exists():
            source = ["--editable", str(checkout)]
    return f"{PIP_INSTALL} --force-reinstall --no-deps --no-cache-dir {shlex.join(source)}"
