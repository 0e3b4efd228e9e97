"""Gathers the findings as plain data. A check that fails is a finding too."""

import json
import mmap
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from shardwise import accelerator, native

RANKS = 2
_LIMIT_SECONDS = 120


def examine() -> dict[str, Any]:
    findings = native.build_info()
    is_loaded = findings["error"] is None
    self_test = _self_test() if is_loaded else {"ok": False, "error": "the core is not loaded"}
    findings |= {
        "vector_instructions": sys.modules["shardwise._C"].vector_instructions()
        if is_loaded
        else None,
        "devices": _devices(),
        "shared_memory": _shared_memory(),
        "direct_reads": self_test.pop("direct_reads", None),
        "self_test": self_test,
    }
    return findings | {"ok": self_test["ok"]}


def _devices() -> list[str]:
    devices = [f"cpu ({len(os.sched_getaffinity(0))} cores)"]
    # A torch that failed to import must not be tried again.
    if (torch := sys.modules.get("torch")) is None:
        return devices
    try:
        if accelerator.is_available():
            device_type = accelerator.current_accelerator().type
            vendor = getattr(torch, device_type)
            name_of = getattr(vendor, "get_device_name", lambda index: "no name")
            devices += [f"{device_type}:{i} ({name_of(i)})" for i in range(vendor.device_count())]
    except Exception as error:
        devices.append(f"an accelerator that failed with {error!r}")
    return devices


def _shared_memory() -> dict[str, Any]:
    try:
        with os.fdopen(os.memfd_create("shardwise-doctor"), "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, 1 << 20)
            with mmap.mmap(file.fileno(), 0) as memory:
                memory[-1] = 1
    except (OSError, AttributeError) as error:
        return {"ok": False, "error": str(error)}
    return {"ok": True, "error": None}


def _self_test() -> dict[str, Any]:
    """Runs the self-test in new processes, so that a crash or a hang is only a finding."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, f"rank{rank}") for rank in range(RANKS)]
        ranks = [_start_rank(rank, Path(folder, "store"), logs[rank]) for rank in range(RANKS)]
        codes = _wait_for(ranks, start + _LIMIT_SECONDS)
        outputs = [log.read_text(errors="replace").strip().splitlines() or [""] for log in logs]
    failures = [
        f"rank {rank} ended with code {code}: {outputs[rank][-1]}"
        for rank, code in enumerate(codes)
        if code
    ]
    if failures or None in codes:
        return {"ok": False, "error": "; ".join(failures) or f"no end after {_LIMIT_SECONDS} s"}
    results = [
        json.loads(line) for lines in outputs for line in lines if line.startswith('{"direct')
    ]
    return {
        "ok": True,
        "error": None,
        "seconds": round(time.monotonic() - start, 1),
        "direct_reads": all(result["direct_reads"] for result in results),
    }


def _start_rank(rank: int, store: Path, log: Path) -> subprocess.Popen[bytes]:
    command = [
        sys.executable,
        "-P",
        "-m",
        "shardwise._cli.doctor.self_test",
        str(rank),
        str(RANKS),
        str(store),
    ]
    with log.open("wb") as output:
        return subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)


def _wait_for(ranks: list[subprocess.Popen[bytes]], deadline: float) -> list[int | None]:
    """Returns the exit codes once all have ended, one has failed or time is up. Kills the rest."""
    try:
        while True:
            codes = [rank.poll() for rank in ranks]
            if None not in codes or any(codes) or time.monotonic() > deadline:
                return codes
            time.sleep(0.05)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
