import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Bag, Gaussian, Pair, arr, assert_close, leaves, raises, scene, structure

import sapwood as sw

pytestmark = pytest.mark.device


def test_host_values_stay_on_the_host_at_full_precision():
    models = [sw.update(scene(), {"lens.sigma": value}) for value in (0.1, 2, 1e-300)]
    stacked = sw.stack(iter(models))
    assert structure(stacked) == structure(scene())
    assert all(type(leaf) is np.ndarray for leaf in leaves(stacked))
    assert [leaves(model) for model in sw.unstack(stacked)] == [leaves(model) for model in models]


def test_device_arrays_stay_on_the_device():
    pairs = [Pair(arr(n, 1), jax.random.key(n)) for n in range(3)]
    with jax.transfer_guard("disallow"):
        stacked = sw.stack(pairs)
        back = sw.unstack(stacked)
    assert isinstance(stacked.a, jax.Array)
    assert stacked.a.shape == (3, 2)
    assert back == pairs


def test_under_a_trace():
    def weighted(x):
        stacked = sw.stack([Bag(v=x), Bag(v=2.0), Bag(v=x**2)])
        return sum(n * bag.v for n, bag in enumerate(sw.unstack(stacked), 1))

    assert_close(jax.jit(jax.grad(weighted))(3.0), 19)


def test_unstacked_arrays_share_no_memory_with_the_stack():
    stacked = Bag(v=np.zeros((2, 2)))
    sw.unstack(stacked)[0].v[0] = 1
    assert not stacked.v.any()


@pytest.mark.parametrize(
    ("trees", "error", "words"),
    [
        (
            [scene(), scene(), sw.update(scene(), {"lens.order": 3})],
            sw.StructureError,
            ["tree 2", "lens.order", "2 vs 3"],
        ),
        ([Bag(a=1.0), Bag(a=1.0, b=1.0)], sw.StructureError, ["b: attribute set"]),
        ([Pair(Gaussian(), 0), Pair(1.0, 0)], sw.StructureError, ["a: class", "Gaussian"]),
        ([Bag(v=np.ones(2)), Bag(v=np.ones(3))], sw.StructureError, ["v", "(2,)", "(3,)"]),
        ([Bag(v=jnp.ones(2)), Bag(v=jnp.ones(3))], sw.StructureError, ["v", "(2,)", "(3,)"]),
        ([Pair(1.0, "x"), Pair(1.0, "y")], sw.LeafError, ["b", "str"]),
        ([], sw.StructureError, ["no trees"]),
        (Bag(), sw.StructureError, ["one Bag", "list"]),
    ],
)
def test_stack_refuses_by_path(trees, error, words):
    with raises(error, *words):
        sw.stack(trees)


@pytest.mark.parametrize(
    ("tree", "words"),
    [
        (Pair(np.ones(2), 1.0), ["b"]),
        (Pair(np.ones(2), np.ones(3)), ["2: a", "3: b"]),
        (Bag(), ["without leaves"]),
    ],
)
def test_unstack_refuses_by_path(tree, words):
    with raises(sw.StructureError, *words):
        sw.unstack(tree)
