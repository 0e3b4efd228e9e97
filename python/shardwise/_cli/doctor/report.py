import json
from typing import Any

from shardwise._cli.doctor.checks import RANKS, examine


def doctor(as_json: bool) -> int:
    """Prints the findings, and returns the exit code."""
    findings = examine()
    print(json.dumps(findings, indent=2) if as_json else _as_text(findings))
    return 0 if findings["ok"] else 1


def _as_text(findings: dict[str, Any]) -> str:
    running, packaged = findings["running"], findings["packaged"]
    rows = [
        ("shardwise", running["shardwise"] or "not installed"),
        ("Python", f"{running['python']} ({running['python_abi']}) on {running['architecture']}"),
        ("torch", running["torch"] or "not installed"),
        ("torch_npu", running["torch_npu"]),
        ("CANN", running["cann"]),
        ("payload", findings["payload"] or "none that can be read"),
    ]
    for variant in packaged["variants"] if packaged else ():
        description = (
            f"torch {variant['torch']}, {'' if variant['cxx11_abi'] else 'pre-'}C++11 ABI, "
            f"{packaged['python_abi']} on {packaged['architecture']}, {variant['compiler']}, "
            f"commit {variant['commit'] or 'unknown'}"
        )
        rows.append(("loaded" if variant == findings["loaded"] else "packaged", description))
    reads = {
        True: "work",
        False: "off or forbidden; large messages are copied twice",
        None: "not tried",
    }
    rows += [
        ("vector instructions", findings["vector_instructions"]),
        ("devices", ", ".join(findings["devices"])),
        ("shared memory", _verdict(findings["shared_memory"], "works")),
        ("direct peer reads", reads[findings["direct_reads"]]),
        (f"{RANKS}-rank self-test", _verdict(findings["self_test"], "passed")),
    ]
    lines = [f"{name:21}{value}" for name, value in rows if value]
    return "\n".join(lines + (["", findings["error"]["message"]] if findings["error"] else []))


def _verdict(check: dict[str, Any], success: str) -> str:
    return success if check["ok"] else f"FAILED: {check['error']}"
