"""What is in tests/stored/v1/derived-parts.pickle. Frozen, as `stored_models` is."""

import pathlib

import cloudpickle
import jax

import sapwood as sw


class Mixture:
    def __init__(self, weights):
        self.weights, self.shares = weights, weights / weights.sum()

    def names(self):
        return list(vars(self))


if __name__ == "__main__":
    import numpy as np
    import stored_parts

    # This class is stored by value, with its hooks. It has no bytecode, so any Python reads it.
    local = sw.register_model(type("Local", (stored_parts.Mixture,), {}))
    batch = jax.tree.map(lambda x: np.stack([x, x[::-1]]), local(np.array([1.0, 3.0])))
    with (pathlib.Path(__file__).parent / "stored" / "v1" / "derived-parts.pickle").open(
        "xb"
    ) as file:
        cloudpickle.dump(batch, file)
