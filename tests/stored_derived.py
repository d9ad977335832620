"""The classes in tests/stored/v1/derived*. Frozen, as `stored_models` is."""

import pathlib
import pickle

import cloudpickle
import jax

import sapwood as sw


class Line:
    def __init__(self, fwhm):
        self.fwhm, self.sigma, self.memo = fwhm, fwhm / 2, {}


def line(cls=Line):
    return sw.register_model(cls(4.0), derived=True, transient={"memo": dict})


if __name__ == "__main__":
    import stored_derived

    folder = pathlib.Path(__file__).parent / "stored" / "v1"
    rebuilt = lambda model: jax.tree.map(lambda x: x, model)
    # This class is stored by value, with its hooks. It has no bytecode, so any Python reads it.
    local = type("Local", (stored_derived.Line,), {})
    with (folder / "derived-by-value.pickle").open("xb") as file:
        cloudpickle.dump(rebuilt(stored_derived.line(local)), file)
    with (folder / "derived.pickle").open("xb") as file:
        pickle.dump(
            [rebuilt(stored_derived.line()), jax.tree.structure(stored_derived.line())], file
        )
