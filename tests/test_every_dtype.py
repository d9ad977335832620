"""Every dtype and byte order keeps its digits in every tool, or is refused by name."""

import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from support import Bag, assert_same_tree, counting, raises

import sapwood as sw

HAS_LONG_DOUBLES = np.finfo(np.longdouble).nmant > np.finfo(float).nmant


def of_ml_dtypes(names):
    return [np.dtype(getattr(ml_dtypes, name)) for name in names if hasattr(ml_dtypes, name)]


NATIVE = [np.dtype(code) for code in "?bBhHiIlLefdFD"]
NATIVE += of_ml_dtypes(["bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4"])
SWAPPED = [np.dtype(code).newbyteorder() for code in "hilefdFD"]
LONG = [np.dtype("g"), np.dtype("G"), np.dtype("g").newbyteorder()]
ONLY_ON_THE_HOST = LONG + of_ml_dtypes(["float6_e2m3fn", "complex32", "bcomplex32"])


def is_complex(value):
    return "complex" in np.asarray(value).dtype.name


def values_of(dtype):
    """An array, one with no axes, and a scalar. Floats have all the digits that a double has."""
    numbers = np.array([4, 1, 17]) / 3
    numbers = numbers + 1j * numbers[::-1] if "complex" in dtype.name else numbers
    array = numbers.astype(dtype)
    return [array, array[:1].reshape(()), array[0]]


def literals():
    """Newer versions of JAX hand these back in types of their own."""
    given = [0.1, 3, 0.1j, np.float64(0.1), np.array([0.1, 0.2])]
    as_aux = jax.value_and_grad(lambda x: (x, x), has_aux=True)(0.1)[0][1]
    return [*map(jax.lax.stop_gradient, given), as_aux]


def native(value):
    is_swapped = isinstance(value, np.ndarray) and not value.dtype.isnative
    return value.astype(value.dtype.newbyteorder()) if is_swapped else value


def assert_same_digits(found, expected):
    def widened(values):
        for value in values:
            value = np.asarray(value)
            yield value.astype(complex if is_complex(value) else float).tolist()

    assert list(widened(found)) == list(widened(expected))


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", request.param)
    yield request.param
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def values(x64):
    return [value for dtype in NATIVE + SWAPPED for value in values_of(dtype)] + literals()


def in_jax(values):
    return jax.jit(lambda each: each)(list(map(native, values)))


def test_jit_and_pack_give_what_jax_does(values):
    expected, echo = in_jax(values), sw.jit(lambda each: each)
    for given in (values, list(map(native, values)), values):  # The last meets compiled code.
        assert_same_tree(echo(given), expected)
    assert_same_tree(sw.pack(values).unpack(), expected)


@pytest.mark.parametrize("options", [{}, {"static_argnames": "n"}, {"in_shardings": None}], ids=str)
def test_jit_reads_a_big_endian_array_after_a_native_one(options):
    def scaled(model, a, b, n=1):
        return model.x * a * b * n

    fn, array = sw.jit(scaled, **options), np.array([1.5, 2.5], "f4")
    keywords = {"n": 1} if "static_argnames" in options else {}
    for x in (array, array, array.astype(">f4"), array.astype(">f4")):
        assert fn(Bag(x=x), 2.0, 3.0, **keywords).tolist() == [9, 15]
    assert fn.eval_shape(Bag(x=x), 2.0, 3.0).dtype == np.float32


def test_a_big_endian_array_costs_no_further_trace():
    fn, traces = counting(lambda x: x + 1, sw.jit)
    assert [int(fn(np.ones((), code))) for code in (">i4", "<i4", ">i4")] == [2, 2, 2]
    assert len(traces) == 1


def test_jit_does_not_convert_inside_a_node_that_a_rebuild_changes():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Shifting:
        x: float

        def __post_init__(self):
            self.x = self.x + 1

    with raises(sw.LeafError, "image", "byte order"):
        sw.jit(lambda node, image: node.x + image)(Shifting(1.0), np.ones(2, ">f4"))


def every_number(model):
    """An array of integers is free only if it is named."""
    is_int = lambda path: jnp.issubdtype(np.asarray(sw.get(model, path)).dtype, np.integer)
    return ["**", *filter(is_int, sw.paths(model))]


def test_a_vector_on_the_host_keeps_every_digit(values):
    values += [value for dtype in ONLY_ON_THE_HOST for value in values_of(dtype)]
    model = {"values": values, "other": 1.0}
    for free in (every_number(model), "other"):
        p = sw.Parameters(model, free=free)
        for vector in (p.ravel(), p.ravel(model), p.to_dict(p.ravel())):
            assert_same_digits(p.unravel(vector)["values"], values)


@pytest.mark.parametrize("is_free", [True, False])
def test_a_vector_under_jit_keeps_the_digits_that_jax_does(values, is_free):
    model = {"values": values, "other": 1.0}
    p = sw.Parameters(model, free=every_number(model) if is_free else "other")
    found = jax.jit(p.unravel)(p.ravel())["values"]
    assert_same_digits(found, in_jax(values))
    traced = jax.jit(lambda other: p.ravel({"values": values, "other": other}))(1.0)
    np.testing.assert_allclose(traced, p.ravel(), rtol=1e-7)


def test_stack_unstack_update_and_diff(values):
    values += [value for dtype in ONLY_ON_THE_HOST for value in values_of(dtype)]
    assert_same_digits(sw.unstack(sw.stack([values, values]))[1], values)
    assert sw.diff(values, list(values)) == []
    for array in (value for value in values if np.shape(value) == (3,)):
        changed = sw.update([array], {"[0][1]": sw.get([array], "[0][2]")})
        assert changed[0].dtype == array.dtype
        assert_same_digits(changed, [array[[0, 2, 2]]])


def test_stacking_beside_a_device_array_keeps_the_type(x64):
    for value in (*literals(), np.array([0.1, 0.2], ">f8")):
        [on_device] = in_jax([value])
        assert_same_tree(sw.stack([value, on_device]), jnp.stack([on_device, on_device]))


def test_a_fixed_big_endian_array_is_converted_only_for_jax():
    model = Bag(weight=2.0, template=np.array([1.0, 3.0], ">f8"))
    p = sw.Parameters(model, fixed="template")
    assert p.unravel(p.ravel()).template.dtype == model.template.dtype
    total = lambda m: (m.weight * m.template).sum()
    assert jax.jit(lambda vector: total(p.unravel(vector)))(p.ravel()) == 8


def too_many_digits():
    thirds = [np.ones(2, dtype) / 3 for dtype in LONG[:2]] if HAS_LONG_DOUBLES else []
    swapped = [each.astype(each.dtype.newbyteorder()) for each in thirds]
    ints = [np.full(2, 2**53 + 1), np.full(2, -(2**53) - 1), np.full(2, 2**64 - 1, np.uint64)]
    return [value for array in thirds + swapped + ints for value in (array, array[0])]


@pytest.mark.parametrize("value", too_many_digits(), ids=repr)
def test_digits_that_a_vector_cannot_hold_are_refused_by_name(value):
    with raises(sw.LeafError, "epoch has more digits", "fixed='epoch'"):
        sw.Parameters({"epoch": value, "rate": 1.0})
    p = sw.Parameters({"epoch": value, "rate": 1.0}, fixed="epoch")
    assert np.array_equal(p.unravel([2.0])["epoch"], value)
    p = sw.Parameters({"epoch": np.zeros_like(value)}, free="epoch")
    with raises(sw.LeafError, "epoch has more digits"):
        p.ravel({"epoch": value})
    if not is_complex(value):
        with raises(sw.LeafError, "unravel", "more digits"):
            p.unravel(np.ravel(value))


def test_an_int_on_the_device_must_fit_the_devices_floats(x64):
    model = {"count": jnp.array([2**24 + 1], np.int32)}
    if x64:
        assert sw.Parameters(model, free="count").ravel().tolist() == [2**24 + 1]
    else:
        with raises(sw.LeafError, "count has more digits"):
            sw.Parameters(model)


def test_what_jax_refuses_is_named():
    with raises(sw.LeafError, "model.x"):
        sw.jit(lambda model: model.x)(Bag(x=np.ones(2, np.longdouble)))
    with raises(sw.LeafError, "model.x", "byte order"):
        sw.vmap(lambda model: model.x)(Bag(x=np.ones(2, ">f4")))
    p = sw.Parameters(Bag(x=np.ones(2, np.longdouble)))
    assert jax.jit(p.unravel)(p.ravel()).x.tolist() == [1, 1]
