"""The classes in tests/stored/. Frozen: changing them would hide a break in a stored format."""

import enum
import pathlib
import pickle

import jax
import numpy as np

import sapwood as sw
from sapwood import adapters


class Band(enum.Enum):
    G = "green"


class Profile:
    def __init__(self, centre, step, orders):
        self.centre, self.step, self.orders = centre, step, orders


@sw.dataclass(frozen=True)
class Galaxy:
    profile: Profile
    flux: np.ndarray
    setup: tuple = sw.field(static=True)


@sw.dataclass(frozen=True, slots=True)
class Exposure:
    seconds: float
    handle: object = sw.field(transient=True)


def galaxy():
    model = Galaxy(Profile((0.5, 1.5), 0.25, [1, 2]), np.array([2, 3], "f4"), (Band.G, -0.0, "a"))
    return sw.register_model(model, static="step")


def as_float32(model):
    return jax.tree.map(np.float32, model)


def doubled(model):
    return jax.tree.map(lambda x: x * 2, model)


def samples():
    marked = galaxy()
    adapters.mark(marked.profile, fixed=["centre"])
    return {
        "instance": galaxy(),
        "placeholders": sw.annotate(galaxy(), {"**": 0}),
        "marked": marked,
        "dropped": doubled(Exposure(15.0, None)),
        "treedef": jax.tree.structure(galaxy()),
        "parameters": sw.Parameters(galaxy(), fixed="flux[0]", tied={"**.centre[1]": "flux[1]"}),
        "packed": sw.pack(as_float32(galaxy())),
    }


def write(folder):
    folder = pathlib.Path(folder)
    folder.mkdir()  # never over an earlier release's
    for name, sample in samples().items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(sample, 4))
    (folder / "protocol-2.pickle").write_bytes(pickle.dumps(samples()["marked"], 2))
    write_export(folder)


def write_export(folder):
    """JAX reads its own format for about six months, so add a file for each new JAX."""
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")  # record no folder
    exporter = jax.export.export(jax.jit(doubled), platforms=("cpu", "cuda", "tpu"))
    path = pathlib.Path(folder) / f"jax-{jax.__version__}.export"
    path.write_bytes(exporter(as_float32(galaxy())).serialize())
