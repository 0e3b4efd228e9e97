"""Chooses the torch that a build compiles against, and makes the wheel require that very one.

CMake runs this file, and scikit-build-core calls its hooks for dynamic metadata.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

OLDEST, NEWEST = (2, 11), (2, 15)
SUPPORTED = f"torch>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}"
_OTHER_DEPENDENCIES = ["filelock>=3.13"]
_MOST_PATCHES = 3  # Of one minor version of torch.

_PROBE = """
import os, torch
abi = int(torch.compiled_with_cxx11_abi())
print(os.path.dirname(torch.__file__), torch.__version__, abi, sep=";")
"""


class Torch(NamedTuple):
    root: str
    version: str
    cxx11_abi: str


def find_torch() -> Torch | None:
    # pip isolates a build through PYTHONPATH, so without it the interpreter sees the environment
    # that is being installed into.
    for flags in ([], ["-E"]):
        probe = subprocess.run(
            [sys.executable, *flags, "-c", _PROBE], capture_output=True, text=True
        )
        if probe.returncode == 0:
            return _checked(Torch(*probe.stdout.splitlines()[-1].split(";")))
        if "No module named 'torch'" not in probe.stderr:
            sys.exit(f"{sys.executable} has a torch that cannot be imported:\n{probe.stderr}")
    return None


def _checked(torch: Torch) -> Torch:
    if not OLDEST <= tuple(map(int, torch.version.split(".")[:2])) <= NEWEST:
        sys.exit(
            f"shardwise does not support torch {torch.version}; run `pip install '{SUPPORTED}'`"
        )
    return torch


def _required_torch() -> Torch:
    return find_torch() or sys.exit(
        f"{sys.executable} has no torch; run `pip install '{SUPPORTED}'`"
    )


def requirement_for(versions: list[str]) -> str:
    """One that only these versions meet. A requirement has no "or", so the others are ruled out."""
    releases = {version.partition("+")[0] for version in versions}
    if len(releases) == 1:
        return f"torch=={releases.pop()}"
    numbers = sorted(tuple(map(int, release.split(".")[:3])) for release in releases)
    first, last = numbers[0], numbers[-1]
    between = [
        (first[0], minor, patch)
        for minor in range(first[1], last[1] + 1)
        for patch in range(_MOST_PATCHES + 1)
    ]
    bounds = [(">=", first), ("<=", last)]
    bounds += [("!=", one) for one in between if first < one < last and one not in numbers]
    return "torch" + ",".join(sign + ".".join(map(str, one)) for sign, one in bounds)


class Dependencies:
    _state = "wheel"

    def build_state(self, state: str) -> None:
        self._state = state

    def get_requires_for_dynamic_metadata(self, settings: Mapping[str, Any]) -> list[str]:
        return [] if find_torch() else [SUPPORTED]

    def dynamic_wheel(self, settings: Mapping[str, Any]) -> dict[str, bool]:
        return {"dependencies": True}

    def dynamic_metadata(
        self, settings: Mapping[str, Any], project: Mapping[str, Any]
    ) -> dict[str, list[str]]:
        if self._state == "sdist":
            return {"dependencies": [SUPPORTED, *_OTHER_DEPENDENCIES]}
        others = [
            variant["torch"]
            for payload in os.environ.get("SHARDWISE_OTHER_PAYLOADS", "").split()
            for variant in json.loads(Path(payload, "manifest.json").read_bytes())["variants"]
        ]
        torch = requirement_for([_required_torch().version, *others])
        return {"dependencies": [torch, *_OTHER_DEPENDENCIES]}


if __name__ == "__main__":
    print(*_required_torch(), sep=";")
