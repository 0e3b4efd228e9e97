"""Describes an installed payload. It runs last, since installing and stripping change the files.

The variants of the payloads that SHARDWISE_OTHER_PAYLOADS lists are copied in and described too.
"""

import argparse
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[1]


def commit() -> str | None:
    """An sdist has no repository, but a note of the commit that it was made from."""
    if (SOURCE / ".git").exists() and shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return (
            subprocess.run(command, cwd=SOURCE, capture_output=True, text=True).stdout.strip()
            or None
        )
    note = SOURCE / "COMMIT"
    return note.read_text().strip() if note.exists() else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("payload", type=Path)
    for name in ("torch", "cxx11-abi", "compiler", "core", "extension"):
        parser.add_argument(f"--{name}", required=True)
    given = parser.parse_args()

    def library(path: str) -> dict[str, str]:
        return {
            "path": path,
            "sha256": hashlib.sha256((given.payload / path).read_bytes()).hexdigest(),
        }

    variants = [
        {
            "torch": given.torch,
            "cxx11_abi": given.cxx11_abi == "1",
            "compiler": given.compiler,
            "commit": commit(),
            "libraries": {"core": library(given.core), "extension": library(given.extension)},
        }
    ]
    for other in os.environ.get("SHARDWISE_OTHER_PAYLOADS", "").split():
        variants += json.loads(Path(other, "manifest.json").read_bytes())["variants"]
        shutil.copytree(other, given.payload, dirs_exist_ok=True)
    manifest = {
        "schema_version": 1,
        "python_abi": f"{sys.implementation.cache_tag}{sys.abiflags}",
        "architecture": platform.machine(),
        "variants": variants,
    }
    (given.payload / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")


if __name__ == "__main__":
    main()
