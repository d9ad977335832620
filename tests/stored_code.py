"""Writes the files in tests/stored/ that hold code, or refer to sapwood's own functions.

Frozen, like `stored_models`. cloudpickle stores a class that it cannot import as bytecode, together
with the methods that sapwood gave it, so there is one such file for each version of Python.
"""

import functools
import pathlib
import pickle
import sys

import cloudpickle
import stored_models

import sapwood as sw
from sapwood import adapters

BY_VALUE = "by-value-{}.{}".format(*sys.version_info)


def instances_of_local_classes():
    @sw.register_model(static="step")
    class Line:
        def __init__(self, flux: float, step):
            self.flux, self.step = flux, step

        @functools.cached_property
        def doubled(self):
            return 2 * self.flux

    @sw.dataclass(frozen=True, slots=True, transient_fields="handle")
    class Spectrum:
        line: Line
        handle: object
        unit: str = sw.field(static=True, default="Jy")
        order: int = sw.field(static=True, default=2, init=False)
        notes: list = sw.field(transient=True, default_factory=list)

    @sw.dataclass(rerun_post_init=True)
    class Disc:
        radius: float
        area: float = sw.field(init=False)

        def __post_init__(self):
            self.area = 3 * self.radius**2

    return stored_models.doubled(Spectrum(Line(2, 0.5), None)), Disc(2.0)


def scaled(x, times):
    return x * times


def references():
    """A user's class may hold any of these, or call it from a method that is stored by value."""
    public = {name: getattr(sw, name) for name in sw.__all__ if name != "backend"}
    return public | {name: getattr(adapters, name) for name in adapters.__all__}


def samples():
    galaxy = stored_models.galaxy()
    object.__setattr__(galaxy, "redshift", 0.5)
    return {
        "named-values": galaxy.to_tuple(),
        "jitted": sw.jit(scaled, static_argnames="times"),
        "references": references(),
        "explanations": (sw.diff([1.0], [1]), sw.describe([1.0])),
        "stable-explanations": (sw.diff([1.0], [1]), sw.describe([1.0])),
    }


def write(folder):
    """Adds what the folder lacks. Run it with each version of Python."""
    contents = {name: pickle.dumps(sample, 4) for name, sample in samples().items()}
    contents[BY_VALUE] = cloudpickle.dumps(instances_of_local_classes(), 4)
    for name, content in contents.items():
        path = pathlib.Path(folder) / f"{name}.pickle"
        if not path.exists():
            path.write_bytes(content)
