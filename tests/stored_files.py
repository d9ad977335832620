"""What is in tests/stored/v1/saved.json and saved.npz. Frozen, as `stored_models` is."""

import collections
import dataclasses
import datetime
import enum
import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import sapwood as sw

Point = collections.namedtuple("Point", "x y")


class Band(enum.Enum):
    G = "green"


class Access(enum.Flag):
    READ, WRITE = 1, 2


@dataclasses.dataclass(frozen=True)
class Config:
    steps: int


@sw.register_model(derived=True, static="rest", transient={"memo": dict})
class Line:
    def __init__(self, rest: float, fwhm: float, flux: float, memo=None):
        self.rest, self.fwhm, self.flux, self.memo = rest, fwhm, flux, memo
        self.sigma = fwhm / 2


@sw.register_model
class Halo:
    def __init__(self, centre, redshift, mass, label=None, **others):
        self.centre, self.redshift, self.mass = centre, redshift, mass
        vars(self).update(others)
        if label:
            self.label = label


@sw.dataclass(frozen=True, slots=True)
class Galaxy:
    lines: list
    setup: tuple = sw.field(static=True)


def scaled(factor, x, offset=0):
    return factor * x + offset


def everything():
    """A value of every form."""
    lens, items = Halo((0.5, -0.0), 0.25, 3, bands={"r": 1, "g": None}), [1.0]
    sw.adapters.mark(lens, fixed=["redshift"], free=["mass"])
    setup = (
        "Hβ", b"\0", True, 2**64, Band.G, Access.READ | Access.WRITE, frozenset([1, 0.5]),
        Config(3), np.dtype("f2"), jax.nn.relu, jnp, functools.partial(scaled, 2, offset=1),
        pathlib.Path("a/b.fits"), datetime.date(2020, 2, 29), datetime.datetime(2020, 1, 2, 3),
        np.str_("g"), range(1, 9, 2),
    )  # fmt: skip
    return {
        "lens": lens,
        "galaxy": Galaxy([Line(6562.8, 4.0, 2)], setup),
        "again": (lens, items, items),
        "numbers": [float("nan"), float("-inf"), 5e-324, 1 - 2j, np.float16(0.1), None],
        "image": np.array([[0.1, np.inf], [-0.0, 1e-40]], ">f4"),
        "odd nan": np.array([0xFFC0_1234], "u4").view("f4"),
        "waves": np.array([1j, 0.1], "c8"),
        "counts": np.array([2**63 + 1], "u8"),
        "empty": np.zeros((2, 0), bool),
        "device": Point(jnp.array([1.5, -3], jnp.bfloat16), jnp.asarray(np.int32(7))),
        "key": jax.random.wrap_key_data(np.array([0, 7], "u4"), impl="threefry2x32"),
        "by key": collections.OrderedDict({2: 1.0, Band.G: 2.0, "$x": 3.0}),
        "default": collections.defaultdict(list, b=1.0, a=2.0),
        "partial": jax.tree_util.Partial(scaled, 2.0),
        "packed": sw.pack(Point(np.float32(1), np.ones(2, "f4"))),
    }


def others():
    """These depend on x64, on the device, or on whether Python can hash a slice."""
    return [jnp.asarray(0.5), jax.device_put(np.ones(1, "f4"), jax.devices("cpu")[0]), slice(3)]


if __name__ == "__main__":
    import stored_files

    folder = pathlib.Path(__file__).parent / "stored" / "v1"
    trees = {"saved.json": stored_files.everything(), "saved.npz": stored_files.everything()}
    for name, tree in (trees | {"saved-others.json": stored_files.others()}).items():
        (folder / name).touch(exist_ok=False)  # never over an earlier release's
        sw.save(folder / name, tree)
