"""A dict that an instance holds keeps its order, and its leaves stay in JAX's."""

import collections
import pickle

import jax
import pytest
from support import Bag, Pair, leaves, rebuilt, structure, through_jit

import sapwood as sw
from sapwood._declare import codec, registry


def stages():
    return {"z": 1.0, "m": [{2: 2.0, 1: 3.0}], "a": collections.defaultdict(list, y=4.0, x=5.0)}


def orders(value):
    return list(value), list(value["m"][0]), list(value["a"])


@pytest.mark.parametrize("hold", [lambda x: Bag(a=x), lambda x: Pair(x, None)])
def test_every_rebuild_keeps_it(hold):
    model = hold(stages())
    assert leaves(model) == [5, 4, 3, 2, 1]
    treedef = pickle.loads(pickle.dumps(structure(model)))
    exported = codec.decode(type(model), registry.load_aux, codec.encode(treedef.node_data()[1]))
    assert treedef == structure(model) and exported is treedef.node_data()[1]
    for new in (
        rebuilt(model),
        through_jit(model),
        sw.jit(lambda m: m)(model),
        sw.pack(model).unpack(),
    ):
        assert orders(new.a) == orders(stages())


def test_another_order_compiles_again_and_diff_says_why():
    first = jax.jit(lambda m: next(iter(m.a.values())))
    one, other = Bag(a={"y": 1.0, "x": 2.0}), Bag(a={"x": 2.0, "y": 1.0})
    assert (first(one), first(other)) == (1, 2)
    assert [each.kind for each in sw.diff(one, other)] == ["key order"]
    assert list(sw.update(one, {"a": other.a}).a) == ["x", "y"]
    assert sw.stack([one, other]).a["y"].tolist() == [1, 1]


def test_dynamic_leaves_the_dict_to_jax():
    cls = sw.register_model(type("Loose", (Bag,), {}), dynamic="a")
    assert structure(cls(a={"y": 1.0, "x": 2.0})) == structure(cls(a={"x": 2.0, "y": 1.0}))
