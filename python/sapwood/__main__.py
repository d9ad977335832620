"""`python -m sapwood`: a short real job, for a machine whose set-up is in doubt.

Each trial runs a transform on a small spectrum, through the public API and on this process's
devices, and the result is compared with NumPy's. The report is a dict, which `--json` prints as it
is. The exit status is 1 if anything is wrong, so that a job script can stop before it wastes a
device.
"""

import argparse
import collections
import functools
import importlib.metadata
import json
import platform
import sys
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import sapwood as sw
from sapwood import _backend

_PEAKS = 27
_Outcome = tuple[Any, Any]
"""What JAX gave, and what it should have."""


class Peak:
    __module__ = "__main__"  # It stands for a user's class, since our own are never registered.

    def __init__(self, height: Any, centre: Any, width: Any, power: int) -> None:
        self.height, self.centre, self.width, self.power = height, centre, width, power

    def shape(self, x: Any) -> Any:
        return 1 / (1 + ((x - self.centre) / self.width) ** self.power)


@sw.dataclass(frozen=True)
class Spectrum:
    peaks: list[Peak]

    def __call__(self, x: Any) -> Any:
        return sum(peak.height * peak.shape(x) for peak in self.peaks)


def _spectrum(scale: float = 1.0) -> Spectrum:
    peaks = [Peak(scale * (1 + n), n / _PEAKS, 0.2, 2 + 2 * (n % 2)) for n in range(_PEAKS)]
    return sw.register_model(Spectrum(peaks))


def _grid() -> Any:
    return np.linspace(0, 1, 8 * jax.local_device_count())


def _total(model: Spectrum, x: Any) -> Any:
    return model(x).sum()


def _jit() -> _Outcome:
    compiled = jax.jit(_total)
    actual = [compiled(_spectrum(), jax.device_put(_grid(), at)) for at in jax.local_devices()]
    return actual, [_total(_spectrum(), _grid())] * len(actual)


def _grad() -> _Outcome:
    slopes = jax.jit(jax.grad(_total))(_spectrum(), _grid())
    return [p.height for p in slopes.peaks], [p.shape(_grid()).sum() for p in _spectrum().peaks]


def _vmap() -> _Outcome:
    models = [_spectrum(scale) for scale in (1.0, 2.0, 3.0)]
    actual = jax.jit(sw.vmap(_total, [0, None]))(sw.stack(models), _grid())
    return actual, [_total(model, _grid()) for model in models]


def _packing() -> _Outcome:
    model, x, parameters = _spectrum(), _grid(), sw.Parameters(_spectrum())
    actual = [
        sw.jit(_total)(model, x),
        jax.jit(lambda packed: _total(packed.unpack(), x))(sw.pack(model)),
        jax.jit(lambda vector: _total(parameters.unravel(vector), x))(parameters.ravel()),
    ]
    return actual, [_total(model, x)] * 3


def _sharding() -> _Outcome:
    mesh = Mesh(np.array(jax.local_devices()), ("pixels",))
    everywhere = sw.annotate(_spectrum(), {"**": NamedSharding(mesh, PartitionSpec())})
    model = jax.device_put(_spectrum(), everywhere)
    x = jax.device_put(_grid(), NamedSharding(mesh, PartitionSpec("pixels")))
    return sw.jit(Spectrum.__call__)(model, x), _spectrum()(_grid())


TRIALS: dict[str, Callable[[], _Outcome]] = {
    "jit": _jit,
    "grad": _grad,
    "vmap": _vmap,
    "packing": _packing,
    "sharding": _sharding,
}


def _verdict(trial: Callable[[], _Outcome]) -> str:
    """The word `ok`, or what went wrong."""
    try:
        actual, expected = (np.asarray(jax.device_get(side), float) for side in trial())
    except Exception as error:  # The report must reach the log, whatever the device does.
        return f"failed: {type(error).__name__}: {error}"
    if actual.shape == expected.shape and np.allclose(actual, expected, rtol=1e-4, atol=0):
        return "ok"
    return f"wrong: got {actual.ravel()[:4]}, but NumPy gives {expected.ravel()[:4]}"


def _dispatch_times() -> dict[str, float]:
    """The best microseconds for one finished call on 81 Python floats, in interleaved rounds."""
    model, x = _spectrum(), jax.device_put(_grid())

    def finish(fn: Any) -> None:
        fn(model, x).block_until_ready()

    calls = {"jax.jit": jax.jit(_total), "sapwood.jit": sw.jit(_total)}
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(8):  # The first round compiles.
        for name, fn in calls.items():
            seconds = timeit.timeit(functools.partial(finish, fn), number=20) / 20
            best[name] = min(best[name], seconds)
    return {name: round(seconds * 1e6, 1) for name, seconds in best.items()}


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


def _report(required: Sequence[str]) -> dict[str, Any]:
    """`--json` prints this, so keys may be added but not changed."""
    problems = []
    try:
        devices = jax.local_devices()
    except (RuntimeError, AssertionError) as error:
        devices = []
        problems.append(f"JAX could not start a device: {error or 'no such platform'}")
    problems += _unmet(required, devices)
    checks = {name: _verdict(trial) for name, trial in TRIALS.items() if devices}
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
        "dispatch_us": _dispatch_times() if all_passed else None,
        "problems": problems,
    }


def _lines(findings: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "versions", ", ".join(map(" ".join, findings["versions"].items()))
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
    findings = _report(options.require)
    text = "\n".join(f"{label:10}{value}" for label, value in _lines(findings))
    print(json.dumps(findings) if options.json else text)
    return 0 if findings["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
