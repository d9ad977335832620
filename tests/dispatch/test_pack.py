import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import (
    Bag,
    Pair,
    arr,
    assert_close,
    assert_same_tree,
    counting,
    leaves,
    raises,
    scene,
    structure,
    through_jit,
    tree_map,
)

import sapwood as sw

pytestmark = pytest.mark.device


def mixed():
    return Pair(
        [1.5, 2, True, 1j, np.float32(3), np.float64(0.1), np.int8(4), jnp.full((2,), 5.0), None],
        Bag(
            w=arr(1, 2).reshape(2, 1), none=np.ones((0, 3), "f4"), h=jnp.ones(2, jnp.bfloat16), n=3
        ),
    )


@pytest.mark.parametrize(
    "trip",
    [
        lambda tree: sw.pack(tree).unpack(),
        lambda tree: jax.jit(sw.pack)(tree).unpack(),
        lambda tree: jax.jit(sw.Packed.unpack)(sw.pack(tree)),
        lambda tree: jax.jit(lambda t: sw.pack(t).unpack())(tree),
        lambda tree: pickle.loads(pickle.dumps(sw.pack(tree))).unpack(),
        lambda tree: sw.pack(through_jit(tree)).unpack(),
    ],
)
def test_restores_shapes_dtypes_and_weak_types(trip):
    assert_same_tree(trip(mixed()), mixed())


def test_one_buffer_for_each_dtype():
    assert [leaf.shape for leaf in leaves(sw.pack(scene()))] == [(7,)]
    dtypes = [leaf.dtype for leaf in leaves(sw.pack(mixed()))]
    assert len(dtypes) == len(set(dtypes))
    assert sw.pack(None).unpack() is None


def test_large_sharded_and_odd_leaves_stay_as_they_are():
    devices = jax.devices("cpu")
    sharding = NamedSharding(Mesh(np.array(devices), ("d",)), PartitionSpec("d"))
    here, there = (jax.device_put(arr(1), device) for device in devices[:2])
    kept = [
        jnp.ones(1025),
        np.ones(1025),
        jax.device_put(jnp.ones(4), sharding),
        there,
        jax.random.key(0),
        "text",
    ]
    packed = sw.pack([here, np.ones(1024, "f4"), kept])
    assert len(leaves(packed)) == len(kept) + 1
    assert all(a is b for a, b in zip(packed.unpack()[2], kept, strict=True))


def loss(packed):
    model = packed.unpack()
    return model.lens.sigma**2 * model.table["a b"]


def test_grad_vmap_and_scan():
    packed = sw.pack(scene())
    assert leaves(jax.jit(jax.grad(loss))(packed).unpack()) == [0, 0, 42, 0, 0, 0, 9]
    batch = sw.stack([packed, sw.pack(sw.update(scene(), {"lens.sigma": 1.0}))])
    assert_close(jax.vmap(loss)(batch), [63, 7])
    assert_close(batch.unpack().lens.sigma, [3, 1])
    step = lambda p, _: (sw.pack(tree_map(lambda x: x * 2, p.unpack())), None)
    assert jax.lax.scan(step, packed, length=3)[0].unpack().lens.sigma == 24


def test_gradients_pass_over_ints():
    slopes = jax.grad(lambda p: p.unpack().a * p.unpack().b, allow_int=True)(
        sw.pack(Pair(2.0, 3))
    ).unpack()
    assert (slopes.a, slopes.b.dtype) == (3, jax.dtypes.float0)


def test_an_update_loop_compiles_once():
    step, traces = counting(lambda p: sw.pack(tree_map(lambda x: x + 1, p.unpack())))
    assert step(step(step(sw.pack(scene())))).unpack().lens.sigma == 6
    assert len(traces) == 1


def test_the_layout_is_part_of_the_structure():
    trees = [
        Pair(1.0, 2.0),
        Pair(np.float32(1), 2.0),
        [1.0, 2.0],
        Bag(a=1.0, n=1),
        Bag(a=1.0, n=True),
    ]
    assert len({structure(sw.pack(tree)).node_data()[1] for tree in trees}) == len(trees)


def test_a_reduced_buffer_is_refused():
    with raises(sw.StructureError, "Packed.buffers", "size 7"):
        tree_map(jnp.sum, sw.pack(scene())).unpack()


def test_a_mismatch_shows_both_structures():
    [difference] = sw.diff(sw.pack({"a": 1.0}), sw.pack({"b": 1.0}))
    assert "'a'" in difference.left and "'b'" in difference.right


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Theirs:
    x: float
    power: object = dataclasses.field(metadata={"static": True})


@pytest.mark.parametrize(
    "make",
    [lambda v: Theirs(1.0, v), lambda v: Theirs(1.0, ("a", frozenset([v]))), lambda v: {v: 1.0}],
)
def test_static_values_are_not_borrowed_from_another_packed(make):
    values = [0, 0.0, -0.0, False, np.float32(0), 0j]
    alive = [sw.pack(make(value)) for value in values]
    assert [repr(structure(each.unpack())) for each in alive] == [
        repr(structure(make(v))) for v in values
    ]
    assert [structure(sw.pack(make(value))) for value in values] == list(map(structure, alive))
