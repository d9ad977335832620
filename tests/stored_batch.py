"""What is in tests/stored/v1/batch-of-fits.pickle. Frozen, as `stored_models` is."""

import pathlib
import pickle

import numpy as np
from stored_fit import a_third

import sapwood as sw


def samples():
    def choose(start):
        model = {"strong": start, "weak": 0.0, "sky": 10 * start}
        bounds = {"strong": (start - 1, start + 1)}
        return sw.Parameters(model, fixed="sky", tied={"weak": a_third}, bounds=bounds)

    stack = sw.stack([choose(1.0), choose(2.0)])
    return stack, stack.report([[1.5], [np.nan]], np.full((2, 1, 1), 0.09))


if __name__ == "__main__":
    path = pathlib.Path(__file__).parent / "stored" / "v1" / "batch-of-fits.pickle"
    with path.open("xb") as file:
        pickle.dump(samples(), file, protocol=4)
