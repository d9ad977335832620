"""What is in tests/stored/v1/moved*. Frozen, as `stored_models` is.

Commit 2484319 wrote those files. Every number here was a leaf then, and a fit has moved them all.
"""

import pathlib
import pickle
import warnings

import jax
import numpy as np

import sapwood as sw


class Line:
    def __init__(self, fwhm):
        self.fwhm, self.sigma, self.index = fwhm, fwhm / 2, 1.0


class Tangled:
    def __init__(self, amp, alpha):
        self.amp, self.alpha = amp * alpha, alpha


class Table:
    def __init__(self, stages):
        self.stages = stages


def start():
    return [Line(4.0), Tangled(2.0, 3.0), Table({"z": 1.0, "a": 2.0})]


def total(model):
    return sum(jax.tree.leaves(model))


def write(folder):
    model = sw.register_model(start())
    fitted = jax.tree.map(lambda x: x + 10, model)
    samples = {
        "instance": fitted,
        "treedef": jax.tree.structure(fitted),
        "packed": sw.pack(jax.tree.map(np.float32, fitted)),
        "parameters": sw.Parameters([*model, model[0]]),
    }
    for name, sample in samples.items():
        with (folder / f"moved-{name}.pickle").open("xb") as file:
            pickle.dump(sample, file, 4)
    (folder / "moved.json").touch(exist_ok=False)
    sw.save(folder / "moved.json", fitted)
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")  # record no folder
    exported = jax.export.export(jax.jit(total), platforms=["cpu"])(jax.tree.map(np.float32, model))
    with (folder / f"moved-jax-{jax.__version__}.exported").open("xb") as file:
        file.write(exported.serialize())


if __name__ == "__main__":
    import stored_moved

    warnings.simplefilter("ignore")
    stored_moved.write(pathlib.Path(__file__).parent / "stored" / "v1")
