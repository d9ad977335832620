import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    Bag,
    Gaussian,
    Pair,
    Tuned,
    arr,
    assert_close,
    assert_same_tree,
    both_ways,
    files_called,
    leaves,
    raises,
    scene,
    structure,
)

import sapwood as sw

pytestmark = pytest.mark.device


def mixed():
    return Bag(
        a=0.1,
        weights=np.array([[1, 2], [3, 4]], np.float32),
        half=np.float16(0.5),
        z=1 + 2j,
        waves=np.array([3 + 4j], np.complex64),
        mask=np.array([True]),
        name="m",
    )


def test_names_and_vector():
    p = sw.Parameters(mixed())
    assert p.names == [
        "a", "weights[0, 0]", "weights[0, 1]", "weights[1, 0]", "weights[1, 1]", "half", "z.real",
        "z.imag", "waves[0].real", "waves[0].imag",
    ]  # fmt: skip
    assert p.size == 10
    assert p.ravel().dtype == np.float64
    assert p.ravel().tolist() == [0.1, 1, 2, 3, 4, 0.5, 1, 2, 3, 4]
    for name, number in zip(p.names, p.ravel()):
        assert sw.Parameters(mixed(), free=name).ravel().tolist() == [number]


@both_ways
def test_mixed_precisions_and_complex_values_round_trip(to_array):
    p = sw.Parameters(mixed())
    back = p.unravel(to_array(p.ravel()))
    assert_same_tree(back, mixed())
    assert_close(p.ravel(back), p.ravel())


def test_numpy_in_numpy_out_with_no_jax_call():
    model = Bag(g=Gaussian((0.1, 1e-300), 0.3), w=np.ones(2), s=np.float64(2))
    p = sw.Parameters(model)
    back = p.unravel(p.ravel(model))
    files = files_called(lambda: p.unravel(p.ravel(model)))
    assert not [file for file in files if "/jax/" in file]
    assert back.g.centre == (0.1, 1e-300)
    assert list(map(type, leaves(back))) == list(map(type, leaves(model)))


@both_ways
def test_nothing_is_truncated(to_array):
    p = sw.Parameters(Pair(Gaussian(sigma=500), np.array([1])), free=["a.sigma", "b"])
    assert_close(np.hstack(leaves(p.unravel(to_array([238.9, 0.5])))), [0, 0, 238.9, 0.5])
    assert p.unravel([1, 2]).a.sigma == 1.0


def test_free_and_fixed():
    p = sw.Parameters(scene(), free=["lens", "**.sigma"], fixed=["lens.centre[1]", "lens.order"])
    assert p.names == ["lens.centre[0]", "lens.sigma", "source.x.sigma"]
    assert leaves(p.unravel([-1, -2, -3])) == [-1, 2, -2, 4, 5, -3, 7]


@both_ways
def test_single_entries_of_an_array(to_array):
    p = sw.Parameters(Bag(w=np.arange(4.0)), fixed="w[1]", tied={"w[3]": "w[0]"})
    assert p.names == ["w[0]", "w[2]"]
    assert_close(p.unravel(to_array([7.0, 8.0])).w, [7, 1, 8, 7])


@both_ways
def test_ties_hold_through_chains_subtrees_and_fixed_leaders(to_array):
    model = Bag(a=Gaussian(), b=Gaussian(), c=Gaussian(), k=9.0)
    tied = {"*.centre": "a.centre", "c.sigma": "b.sigma", "b.sigma": "k"}
    p = sw.Parameters(model, fixed="k", tied=tied)
    assert p.names == ["a.centre[0]", "a.centre[1]", "a.sigma"]
    assert leaves(p.unravel(to_array([1.0, 2.0, 3.0]))) == [1, 2, 3, 1, 2, 9, 1, 2, 9, 9]


def test_gradients_add_up_through_ties():
    p = sw.Parameters(Pair(1.0, [2.0, 3.0]), tied={"b[0]": "a"})
    loss = lambda vector: (m := p.unravel(vector)).a + 10 * m.b[0] + m.b[1] ** 2
    assert_close(jax.jit(jax.grad(loss))(p.ravel()), [11, 6])
    assert_close(jax.grad(lambda m: p.ravel(m).sum())(Pair(1.0, [2.0, 3.0])).b, [0, 1])


@both_ways
def test_a_batch_axis_gives_a_stacked_model(to_array):
    p = sw.Parameters(mixed(), fixed="half")
    vectors = np.stack([p.ravel() + n for n in range(3)])
    stacked = p.unravel(to_array(vectors))
    assert structure(stacked) == structure(mixed())
    assert [np.shape(leaf) for leaf in leaves(stacked)] == [
        (3,),
        (3, 2, 2),
        (3,),
        (3,),
        (3, 1),
        (3, 1),
    ]
    assert_close(p.ravel(stacked), vectors)
    assert_close(jax.vmap(p.ravel)(jax.vmap(p.unravel)(vectors)), vectors)


def test_device_models_give_device_vectors():
    model = Pair(arr(1, 2), Tuned(arr(3), "k"))
    p = sw.Parameters(model, tied={"b.x[0]": "a[1]"})
    with jax.transfer_guard("disallow"):
        back = p.unravel(p.ravel(model))
    assert isinstance(back.b.x, jax.Array)
    assert back == Pair(arr(1, 2), Tuned(arr(2), "k"))
    assert sw.Parameters(Pair(arr(1), 0.1)).ravel().tolist() == [1, 0.1]


def test_fixed_entries_and_bounds_send_nothing_to_the_device():
    p = sw.Parameters(Pair(arr(1, 2), arr(3)), fixed="a[0]", bounds={"b": (2, 4)})
    q, vector = p.unconstrained(), arr(5, 0)
    with jax.transfer_guard("disallow"):
        found = p.unravel(vector).a, q.unravel(vector).b, q.log_jacobian(vector)
    assert_close(np.hstack(found), [1, 5, 3, np.log(0.5)])


def test_nothing_shares_memory():
    model = Bag(w=np.ones(2))
    p, vector = sw.Parameters(model), np.zeros(2)
    back = p.unravel(vector)
    vector[:] = model.w[:] = p.ravel()[:] = 5
    assert (back.w.tolist(), p.ravel().tolist()) == ([0, 0], [1, 1])


def test_fill():
    p = sw.Parameters(Bag(g=Gaussian(), w=np.ones(3)), fixed="g.centre[0]")
    assert p.fill({"w": 2, "w[1]": 3, "g.centre": (4, 5)}, -np.inf).tolist() == [
        5,
        -np.inf,
        2,
        3,
        2,
    ]
    assert p.fill({"w": [1, 2, 3]}, default=0).tolist() == [0, 0, 1, 2, 3]
    assert p.fill({"*.sigma": (0, None)}, (None, None))[:2].tolist() == [[None, None], [0, None]]
    with raises(sw.StructureError, "'w'", "(3,)"):
        p.fill({"w": [1, 2]}, 0)


def test_no_free_numbers_and_bare_leaves():
    p = sw.Parameters(scene(), free=())
    assert (p.size, p.names, p.ravel().shape) == (0, [], (0,))
    assert leaves(p.unravel([])) == leaves(scene())
    assert sw.Parameters(np.ones(2)).names == ["[0]", "[1]"]
    assert sw.Parameters(2.0).unravel([3.0]) == 3.0


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"tied": {"a": "b", "b": "a"}}, sw.StructureError, ["cycle", "a -> b"]),
        ({"tied": {"a": "b", "b": "c", "c": "b"}}, sw.StructureError, ["cycle", "b", "c"]),
        ({"tied": {"a": "a"}}, sw.StructureError, ["'a'", "itself"]),
        ({"tied": {"a": "w"}}, sw.StructureError, ["'a'", "'w'", "(2,)"]),
        ({"tied": {"a": "*"}}, sw.PathError, ["Name one"]),
        ({"free": "ww"}, sw.PathError, ["'ww'", "'w'"]),
        ({"free": "w[2]"}, sw.PathError, ["'w[2]'"]),
        ({"free": "on"}, sw.PathError, ["no numbers"]),
        ({"fixed": "typo"}, sw.PathError, ["'typo'"]),
    ],
)
def test_bad_choices(options, error, words):
    with raises(error, *words):
        sw.Parameters(Bag(a=1.0, b=1.0, c=1.0, w=np.ones(2), n=3, on=np.True_), **options)


def test_bad_vectors_and_models():
    p = sw.Parameters(scene())
    with raises(sw.StructureError, "(6,)", "7 entries"):
        p.unravel(np.ones(6))
    with raises(sw.LeafError, "complex"):
        p.unravel(np.ones(7, complex))
    with raises(sw.StructureError, "lens.order", "2 vs 3"):
        p.ravel(sw.update(scene(), {"lens.order": 3}))
    with raises(sw.StructureError, "lens.sigma", "(1,)"):
        p.ravel(sw.update(scene(), {"lens.sigma": np.ones(1)}))
    with raises(sw.LeafError, "lens.sigma", "real"):
        p.ravel(sw.update(scene(), {"lens.sigma": np.complex64(1j)}))
    with raises(sw.LeafError, "Bag", "use ravel"):
        p.unravel(scene())
    with raises(sw.LeafError, "class Gaussian"):
        sw.Parameters(Gaussian)
    with raises(sw.LeafError, "Stranger", "register_model"):
        sw.Parameters(Pair(1.0, type("Stranger", (), {})()))


def test_pickles_and_copies():
    p = sw.Parameters(scene(), fixed="table", tied={"lens.sigma": "source.x.sigma"})
    for twin in (pickle.loads(pickle.dumps(p)), copy.deepcopy(p)):
        assert twin.names == p.names
        assert_same_tree(twin.unravel(np.arange(5)), p.unravel(np.arange(5)))


@pytest.mark.parametrize("xp", [np, jnp])
def test_made_under_a_trace_it_carries_the_gradients_of_fixed_numbers(xp):
    def total(model):
        p = sw.Parameters(model, fixed=["w[0]", "a"], tied={"b": "a"})
        new = p.unravel(xp.ones(1))
        return 2 * new["w"].sum() + 3 * new["b"]

    slopes = jax.jit(jax.grad(total))({"a": 1.0, "b": 1.0, "w": jnp.ones(2)})
    assert (slopes["a"], slopes["b"], slopes["w"].tolist()) == (3, 0, [2, 0])


def test_an_edit_of_one_models_fixed_array_does_not_reach_the_next():
    p = sw.Parameters({"x": 1.0, "small": np.ones(2), "large": np.ones(5000)}, free="x")
    first = p.unravel(p.ravel())
    first["small"][0] = 9
    with pytest.raises(ValueError, match="read-only"):
        first["large"][0] = 9
    assert p.unravel(p.ravel())["small"].tolist() == [1, 1]


def test_neither_kind_of_random_key_is_free():
    p = sw.Parameters({"new": jax.random.key(0), "old": jax.random.PRNGKey(0), "x": 1.0})
    assert p.names == ["x"]
    assert p.unravel([2.0])["old"].dtype == np.uint32


def test_an_index_past_an_arrays_end_is_refused():
    with raises(sw.PathError, "'w[5]'", "w is an array of the shape (3,)"):
        sw.Parameters({"w": np.ones(3)}, fixed="w[5]")
