"""Runs transforms on this process's devices, and compares the results with NumPy's.

Each trial uses a small spectrum, declared in both of the ways that a user can declare a class.
"""

import functools
import timeit
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import sapwood as sw

_PEAKS = 27
Comparison = tuple[Any, Any]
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


def _jit() -> Comparison:
    compiled = jax.jit(_total)
    actual = [compiled(_spectrum(), jax.device_put(_grid(), at)) for at in jax.local_devices()]
    return actual, [_total(_spectrum(), _grid())] * len(actual)


def _grad() -> Comparison:
    slopes = jax.jit(jax.grad(_total))(_spectrum(), _grid())
    return [p.height for p in slopes.peaks], [p.shape(_grid()).sum() for p in _spectrum().peaks]


def _vmap() -> Comparison:
    models = [_spectrum(scale) for scale in (1.0, 2.0, 3.0)]
    actual = jax.jit(sw.vmap(_total, [0, None]))(sw.stack(models), _grid())
    return actual, [_total(model, _grid()) for model in models]


def _packing() -> Comparison:
    model, x, parameters = _spectrum(), _grid(), sw.Parameters(_spectrum())
    actual = [
        sw.jit(_total)(model, x),
        jax.jit(lambda packed: _total(packed.unpack(), x))(sw.pack(model)),
        jax.jit(lambda vector: _total(parameters.unravel(vector), x))(parameters.ravel()),
    ]
    return actual, [_total(model, x)] * 3


def _sharding() -> Comparison:
    mesh = Mesh(np.array(jax.local_devices()), ("pixels",))
    everywhere = sw.annotate(_spectrum(), {"**": NamedSharding(mesh, PartitionSpec())})
    model = jax.device_put(_spectrum(), everywhere)
    x = jax.device_put(_grid(), NamedSharding(mesh, PartitionSpec("pixels")))
    return sw.jit(Spectrum.__call__)(model, x), _spectrum()(_grid())


TRIALS: dict[str, Callable[[], Comparison]] = {
    "jit": _jit,
    "grad": _grad,
    "vmap": _vmap,
    "packing": _packing,
    "sharding": _sharding,
}


def verdict(trial: Callable[[], Comparison]) -> str:
    """The word `ok`, or what went wrong."""
    try:
        actual, expected = (np.asarray(jax.device_get(side), float) for side in trial())
    except Exception as error:  # The report must reach the log, whatever the device does.
        return f"failed: {type(error).__name__}: {error}"
    if actual.shape == expected.shape and np.allclose(actual, expected, rtol=1e-4, atol=0):
        return "ok"
    return f"wrong: got {actual.ravel()[:4]}, but NumPy gives {expected.ravel()[:4]}"


def dispatch_times() -> dict[str, float]:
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
