import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from support import Bag, Gaussian, Pair, arr, assert_close, assert_same_tree, leaves, raises

import sapwood as sw

pytestmark = pytest.mark.device
Point = collections.namedtuple("Point", "x y")
XS = np.array([1, 2, 3], np.float32)
GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


def total(*args, **kwargs):
    return sum(jnp.sum(leaf) for leaf in leaves((args, kwargs)))


@pytest.mark.parametrize(
    ("in_axes", "args"),
    [
        ([{"b": 0}, None], ({"a": 5.0, "b": XS}, 1.0)),
        ({"b": 0}, (Pair(6.0, XS),)),
        ({"**": 0, "a": None}, (Pair(6.0, XS),)),
        ([[None, (0,)]], ((6.0, [XS]),)),
        ([[None, 0]], (Point(6.0, XS),)),
        ([{"part": {"centre": [0, None]}}], (Bag(part=Gaussian((XS, 1.0), 5.0)),)),
        ([{"*.centre.0": np.int64(0)}], (Bag(part=Gaussian((XS, 1.0), 5.0)),)),
        ([Bag(a=None, b=0)], (Bag(a=6.0, b=XS),)),
        ([{1: 0}], ([6.0, XS],)),
        ([{"a.b": 0}], ({"a.b": XS, "a": {"b": 6.0}},)),
    ],
)
def test_what_people_type(in_axes, args):
    assert_close(sw.vmap(total, in_axes)(*args), XS + 6)


@pytest.mark.parametrize(
    ("options", "args"),
    [
        ({}, (XS, {"a": XS})),
        ({"in_axes": (-1, None), "out_axes": -1}, (GRID, None)),
        (
            {"in_axes": ({"a": 1, "b": None}, 0), "out_axes": ({"a": 1, "b": None}, 0)},
            ({"a": GRID, "b": 1.0}, XS),
        ),
        ({"in_axes": (Pair(0, None),), "out_axes": (Pair(0, None),)}, (Pair(XS, [1.0, None]),)),
        ({"in_axes": None, "axis_size": 4}, (1.0,)),
    ],
)
def test_whatever_jax_accepts_means_the_same(options, args):
    echo = lambda *args: args
    assert_same_tree(sw.vmap(echo, **options)(*args), jax.vmap(echo, **options)(*args))


def test_keywords_axis_names_nesting_and_special_nodes():
    assert_close(sw.vmap(total, [None])(1.0, extra=XS), XS + 1)
    assert_close(sw.vmap(lambda x: jax.lax.psum(x, "i"), axis_name="i")(XS), [6, 6, 6])
    inner = sw.vmap(total, {"a": 0})
    assert_close(jax.jit(sw.vmap(inner, {"b": 0}))(Pair(XS, arr(0, 10))), [XS, XS + 10])
    matrix = sparse.BCOO.fromdense(GRID, n_batch=1)
    assert_close(sw.vmap(lambda t: t["m"].todense(), {"m": 0})({"m": matrix, "k": 1.0}), GRID)


def test_out_axes_take_patterns_and_lists():
    fn = lambda x: (Gaussian((x, 1.0), 2.0), jnp.stack([x, x]))
    model, both = sw.vmap(fn, out_axes=[{"centre[0]": 0}, 1])(XS)
    assert [np.shape(leaf) for leaf in leaves((model, both))] == [(3,), (), (), (2, 3)]


def fit(model, data): ...


@pytest.mark.parametrize(
    ("in_axes", "model", "error", "words"),
    [
        (
            0,
            Pair(XS, XS[:2]),
            sw.StructureError,
            ["size 3: model.a (axis 0), data (axis 0)", "size 2: model.b"],
        ),
        (0, Pair(XS, 1.0), sw.StructureError, ["model.b", "axis 0", "()"]),
        (0, Pair(XS, "text"), sw.LeafError, ["model.b", "str"]),
        ([0], Pair(XS, XS), sw.StructureError, ["1 entries", "model, data"]),
        ({"a": 0}, Pair(XS, XS), sw.StructureError, ["one dict", "model, data"]),
        ([{"c": 0}, 0], Pair(XS, XS), sw.PathError, ["'c'", "in model", "'a'"]),
        ([[0, 0, 0], 0], (XS, XS), sw.StructureError, ["list of 3", "model", "tuple of 2"]),
        ([0, [0]], XS, sw.StructureError, ["data", "float32[3]"]),
        ([{"a": "0"}, 0], Pair(XS, XS), sw.StructureError, ["'0'", "model.a"]),
        (
            [{"a": 0}, 0],
            type("Stranger", (), {})(),
            sw.StructureError,
            ["Stranger to register_model"],
        ),
        (None, XS, sw.StructureError, ["maps no leaf"]),
    ],
)
def test_errors_are_short_and_name_the_argument(in_axes, model, error, words):
    with raises(error, *words) as caught:
        sw.vmap(fit, in_axes)(model, XS)
    assert len(str(caught.value).splitlines()) <= 3
    assert "PyTreeDef" not in str(caught.value)


def test_output_errors_and_the_functions_own():
    with raises(sw.StructureError, "result.b", "out_axes"):
        sw.vmap(lambda x: Pair(x, x), out_axes={"a": 0})(XS)
    with raises(sw.StructureError, "result[1] varies", "out_axes"):
        jax.vmap(lambda y: sw.vmap(lambda x: (y, x, 1.0), out_axes=None)(XS))(XS)
    with pytest.raises(ValueError, match="invalid literal"):
        sw.vmap(lambda x: int("mine"))(XS)
