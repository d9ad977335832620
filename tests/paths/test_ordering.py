"""sapwood's own tools keep each dict's order, and match attributes by name."""

import collections
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Bag, Pair, leaves, raises, structure

import sapwood as sw


def model(x=1.0):
    stages = collections.defaultdict(list, z=x, a=(2 * x, {"n": 3 * x, "m": 4 * x}))
    return {"tail": [Pair(5 * x, Bag(stages=stages, k=2))], "head": 6 * x, "none": None}


def orders(tree):
    stages = tree["tail"][0].b.stages
    return [list(each) for each in (tree, stages, stages["a"][1])], stages.default_factory


def unravelled(convert, parameters=lambda p: p):
    p = parameters(sw.Parameters(model()))
    return p.unravel(convert(p.ravel()))


@pytest.mark.parametrize(
    "make",
    [
        lambda: sw.update(model(), {"**.m": 4.0}),
        lambda: sw.stack([model()]),
        lambda: sw.unstack(sw.stack([model(2.0), model()]))[1],
        lambda: sw.map_parts(model, [1.0]),
        lambda: sw.sum_parts(model, [jnp.array(0.25), jnp.array(0.75)]),
        lambda: unravelled(np.asarray),
        lambda: unravelled(jnp.asarray),
        lambda: unravelled(np.atleast_2d),
        lambda: unravelled(np.asarray, lambda p: pickle.loads(pickle.dumps(p))),
    ],
)
def test_dicts_keep_their_order(make):
    made = make()
    assert orders(made) == orders(model())
    assert structure(made) == structure(model())
    assert np.hstack(leaves(made)).tolist() == leaves(model())


def test_unravel_keeps_it_under_a_trace():
    p = sw.Parameters({"z": 1.0, "a": 2.0})
    first = lambda vector: next(iter(p.unravel(vector).values()))
    assert (p.names, jax.jit(first)(p.ravel())) == (["a", "z"], 1)


def test_attributes_are_matched_by_name():
    one = {"k": [Bag(x=1.0, n=2, inner=Bag(u=2.0, v=3.0), e=Bag(s="s", t=None)), None, ()]}
    other = {"k": [Bag(e=Bag(t=None, s="s"), inner=Bag(v=6.0, u=5.0), n=2, x=4.0), None, ()]}
    assert np.array(leaves(sw.stack([one, other]))).tolist() == [[1, 4], [2, 5], [3, 6]]
    assert sw.Parameters(one).ravel(other).tolist() == [4, 5, 6]


@pytest.mark.parametrize(
    "other", [Bag(n=3, x=1.0), Bag(n=2.0, x=1.0), Bag(n=2, y=1.0), Bag(n=2, x=[1.0])]
)
def test_any_other_difference_is_still_refused(other):
    with raises(sw.StructureError, "only leaves may differ"):
        sw.stack([Bag(x=1.0, n=2), other])
