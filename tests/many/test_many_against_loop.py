"""Seeded random models: values and gradients of `map_parts` and `sum_parts` are the loop's."""

import collections
import dataclasses
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Bag, leaves, structure

import sapwood as sw

SEEDS = int(os.environ.get("SAPWOOD_TEST_SEEDS", 6))
X = np.linspace(0, 1, 3, dtype="f4")
Named = collections.namedtuple("Named", "a b")


@sw.dataclass(slots=True)
class Declared:
    a: float
    b: float
    scale: float = sw.field(static=True)
    n: int = sw.field(static=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Foreign:
    a: float
    b: float
    scale: float = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_pytree_node_class
class ByHand:
    def __init__(self, a, b, n):
        self.a, self.b, self.n = a, b, n

    def tree_flatten(self):
        return (self.b, self.a), self.n

    @classmethod
    def tree_unflatten(cls, n, children):
        return cls(*reversed(children), n)


def random_part(rng, form):
    a, b, scale, n = rng.uniform(0.5, 2), rng.uniform(0.5, 2), rng.random(), rng.randrange(3)
    return [
        Declared(a, b, scale, n),
        Bag(a=a, b=b, n=n),
        Bag(b=np.full(3, b, "f4"), a=a),
        {"b": b, "a": a},
        Named(a, b),
        Foreign(a, b, scale),
        ByHand(a, b, n),
    ][form]


def curve(part):
    read = part.get if isinstance(part, dict) else lambda name, *default: getattr(part, name, 1)
    scale = read("scale", 1)
    wave = jnp.sin(read("a") * X + read("n", 1)) * read("b")
    return {"wave": wave * scale if scale > 0.5 else wave, "size": read("a") ** 2}


def random_source(rng, model):
    """A vector, and a function that makes the parts from it."""
    if rng.random() < 0.3:
        buffers, treedef = jax.tree.flatten(sw.pack(model))
        return buffers[0], lambda vector: treedef.unflatten([vector, *buffers[1:]]).unpack()
    scalars = [path for path in sw.paths(model) if np.ndim(sw.get(model, path)) == 0]
    rng.shuffle(scalars)
    tied = dict.fromkeys(scalars[3 : 3 + rng.randrange(4)], scalars[0])
    parameters = sw.Parameters(model, fixed=scalars[1 : 1 + rng.randrange(3)], tied=tied)
    return jnp.asarray(parameters.ravel()), parameters.unravel


def edited(rng, parts):
    """Swaps leaves, changes some in place, and repeats and reorders parts."""
    mutable = [part for part in parts if hasattr(part, "a") and not isinstance(part, tuple)]
    for _ in range(rng.randrange(4) if mutable else 0):
        one, other = rng.choice(mutable), rng.choice(mutable)
        one.a, other.a = other.a, rng.choice([one.a, one.a * 2, 0.75])
    return rng.choice([parts, parts[::-1], rng.choices(parts, k=len(parts))])


def in_scan(fn):
    def step(vector, _):
        value, slope = jax.value_and_grad(fn, has_aux=True)(vector)
        return vector - 0.01 * slope, value

    return lambda vector: jax.lax.scan(step, vector, length=2)


def in_vmap(fn):
    return lambda v: jax.vmap(jax.value_and_grad(fn, has_aux=True))(jnp.stack([v, v * 1.1]))


TRANSFORMS = [
    lambda fn: jax.jit(jax.value_and_grad(fn, has_aux=True)),
    lambda fn: jax.jit(in_vmap(fn)),
    in_scan,
    lambda fn: jax.value_and_grad(fn, has_aux=True),
]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_values_and_gradients(seed):
    rng = random.Random(seed)
    forms = [seed % 7, rng.randrange(7)]
    model = [Bag(a=1.0, b=0.5, n=1)]
    model += [random_part(rng, rng.choice(forms)) for _ in range(rng.randrange(5, 10))]
    vector, make_parts = random_source(rng, model)
    options = {"batch_size": rng.choice([None, None, 2]), "alike": seed % 3 == 1}

    def ours(parts):
        can_vary = any(isinstance(part, Bag | Declared) and hasattr(part, "n") for part in parts)
        vary = "n" if seed % 3 and can_vary else ()
        return (
            sw.map_parts(curve, parts, vary=vary, **options),
            sw.sum_parts(curve, parts, vary=vary, **options),
        )

    def loop(parts):
        each = [curve(part) for part in parts]
        return sw.stack(each), jax.tree.map(lambda *terms: sum(terms), *each)

    def run(way):
        def loss(vector):
            stacked, total = way(edited(random.Random(seed), make_parts(vector)))
            weights = np.arange(len(stacked["size"]), dtype="f4")
            return (weights @ stacked["wave"] + total["wave"]).sum() + total["size"], stacked

        return TRANSFORMS[seed % len(TRANSFORMS)](loss)(vector)

    found, expected = run(ours), run(loop)
    assert structure(found) == structure(expected)
    for one, other in zip(leaves(found), leaves(expected)):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-4)
