import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Bag, Gaussian, Pair, Tuned, arr, counting, scene

import sapwood as sw

Point = collections.namedtuple("Point", "x y")
LOOSE = [
    1.0, 2.0, 1, True, np.float32(1), np.float64(1), jnp.asarray(1.0), arr(1), np.ones(1, "f4"),
    arr(1, 2), None, [1.0], (1.0,), (1.0, 2.0), Point(1.0, 2.0), {"a": 1.0}, {"b": 1.0},
    {"a": 1.0, "b": 1.0}, {"b": 2.0, "a": 1.0}, collections.OrderedDict(a=1.0, b=1.0),
    collections.OrderedDict(b=1.0, a=1.0), Bag(a=1.0, b=1.0), Bag(b=1.0, a=1.0), Bag(a=1.0, b=1),
    Bag(a=1.0, b=True), Bag(a=1.0), Bag(a=[1]), Bag(a=[1]), Bag(a=[2]), Tuned(1.0, 0.0),
    Tuned(1.0, -0.0), Tuned(1.0, float("nan")), Tuned(2.0, float("nan")), Tuned(1.0, object()),
    Tuned(1.0, object()), jax.tree_util.Partial(max, 1.0), jax.tree_util.Partial(min, 1.0),
    jax.tree_util.Partial(min, 2.0),
]  # fmt: skip


def test_is_empty_exactly_when_jit_reuses_its_trace():
    counter = itertools.count()
    trace_number = jax.jit(lambda tree: next(counter))
    traced = [(Pair(value, 0.0), int(trace_number(Pair(value, 0.0)))) for value in LOOSE]
    assert 20 < len({number for _, number in traced}) < len(LOOSE)
    for (a, first), (b, second) in itertools.product(traced, repeat=2):
        assert (sw.diff(a, b) == []) == (first == second), (a, b)


def test_lists_every_difference_with_both_sides():
    other = sw.update(
        scene(), {"lens.order": 3, "lens.sigma": np.ones(2, "f2"), "source.x": Bag(), "sky": 1.0}
    )
    other.extra = "new"
    found = {(d.path, d.kind): (d.left, d.right) for d in sw.diff(scene(), other)}
    assert found == {
        ("extra", "attribute set"): ("absent", "'new'"),
        ("sky", "role"): ("static None", "traced 1.0"),
        ("lens.order", "static value"): ("2", "3"),
        ("lens.sigma", "shape"): ("()", "(2,)"),
        ("lens.sigma", "dtype"): (jnp.result_type(float).name, "float16"),
        ("lens.sigma", "weak type"): ("True", "False"),
        ("source.x", "class"): ("Gaussian", "Bag"),
    }


@pytest.mark.parametrize(
    ("a", "b", "text"),
    [
        (Bag(a=1, b=2), Bag(b=2, a=1), "the root: attribute order differs: a, b vs b, a"),
        ([Gaussian()], [], "the root: length differs: 1 vs 0"),
        (*(sw.register_model(type("Cell", (), {}))() for _ in range(2)), "defined twice"),
    ],
)
def test_wording(a, b, text):
    [difference] = sw.diff(a, b)
    assert text in str(difference)


def test_placement_counts():
    a, b = (jax.device_put(arr(1), device) for device in jax.devices("cpu")[:2])
    fn, _ = counting(lambda x: x)
    assert fn(a).devices() != fn(b).devices()
    assert [d.kind for d in sw.diff([a], [b])] == ["sharding"]
