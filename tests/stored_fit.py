"""What is in tests/stored/v1/fit.pickle. Frozen, as `stored_models` is."""

import pathlib
import pickle

import numpy as np

import sapwood as sw


def a_third(model):
    return model["strong"] / 3


def samples():
    motion = {"z": 0.5}
    model = {"strong": 3.0, "weak": 0.0, "motions": [motion, motion]}
    bounds = {"strong": (0, None), "motions[1].z": (0, 1)}
    parameters = sw.Parameters(model, tied={"weak": a_third}, bounds=bounds, shared=True)
    report = parameters.report(np.array([[0.25, 3.0], [0.5, 6.0], [0.75, 9.0]]))
    return parameters, parameters.unconstrained(), report, report["weak"]


if __name__ == "__main__":
    import stored_fit

    with (pathlib.Path(__file__).parent / "stored" / "v1" / "fit.pickle").open("xb") as file:
        pickle.dump(stored_fit.samples(), file)
