"""The command line and the report of `python -m sapwood`.

The report is built as a dict, which `--json` prints as it is, and `_lines` lays out for people.
"""

import argparse
import collections
import importlib.metadata
import json
import platform
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from sapwood import _backend
from sapwood._selfcheck import trials


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def _unmet(required: Sequence[str], devices: Sequence[Any]) -> Iterator[str]:
    platforms = sorted({device.platform for device in devices})
    available = " and ".join(platforms) or "no device"
    for need in dict.fromkeys(required):
        if need == "native" and _backend.why_python:
            yield f"The native core is required. {_backend.why_python}"
        elif need != "native" and need not in platforms:
            yield (
                f"A {need.upper()} is required, but JAX found {available}. "
                f"Install JAX's {'cuda' if need == 'gpu' else 'tpu'} extra, and check the driver "
                "and JAX_PLATFORMS."
            )


def report(required: Sequence[str]) -> dict[str, Any]:
    """`--json` prints this, so keys may be added but not changed."""
    problems = []
    try:
        devices = jax.local_devices()
    except (RuntimeError, AssertionError) as error:
        devices = []
        problems.append(f"JAX could not start a device: {error or 'no such platform'}")
    problems += _unmet(required, devices)
    checks = {name: trials.verdict(trial) for name, trial in trials.TRIALS.items() if devices}
    problems += [f"{name}: {text}" for name, text in checks.items() if text != "ok"]
    all_passed = set(checks.values()) == {"ok"}
    return {
        "ok": not problems,
        "versions": {"python": platform.python_version()}
        | {package: _version(package) for package in ("sapwood", "jax", "jaxlib", "numpy")},
        "backend": _backend.name,
        "backend_note": _backend.why_python,
        "attributes": "in place" if _backend.core.reads_in_place() else "through __dict__",
        "x64": jax.config.jax_enable_x64,
        "devices": [{"platform": each.platform, "kind": each.device_kind} for each in devices],
        "checks": checks,
        "dispatch_us": trials.dispatch_times() if all_passed else None,
        "problems": problems,
    }


def _lines(findings: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield (
        "versions",
        ", ".join(f"{name} {version}" for name, version in findings["versions"].items()),
    )
    yield "backend", ". ".join(filter(None, (findings["backend"], findings["backend_note"])))
    yield "reads", f"attributes {findings['attributes']}"
    kinds = collections.Counter(
        f"{each['kind']} ({each['platform']})" for each in findings["devices"]
    )
    yield "devices", ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "none"
    yield "x64", "on" if findings["x64"] else "off"
    yield from findings["checks"].items()
    if times := findings["dispatch_us"]:
        plain, packed = times["jax.jit"], times["sapwood.jit"]
        yield (
            "dispatch",
            f"81 floats: {plain} us with jax.jit, {packed} us packed ({plain / packed:.1f}x)",
        )
    yield from (("PROBLEM", problem) for problem in findings["problems"])
    yield "result", "ok" if findings["ok"] else "FAILED"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m sapwood",
        description="Check sapwood and JAX on this machine's devices. Exits with 1 on any problem.",
    )
    parser.add_argument(
        "--json", action="store_true", help="print one line of JSON instead of text"
    )
    parser.add_argument(
        "--require",
        action="extend",
        nargs="+",
        choices=("gpu", "tpu", "native"),
        default=[],
        help="fail unless this is in use; may be repeated",
    )
    options = parser.parse_args(arguments)
    findings = report(options.require)
    text = "\n".join(f"{label:10}{value}" for label, value in _lines(findings))
    print(json.dumps(findings) if options.json else text)
    return 0 if findings["ok"] else 1
