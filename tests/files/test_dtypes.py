"""Every dtype of NumPy's, and JAX's typed literals, go through a file with all their digits."""

import datetime

import jax
import numpy as np
import pytest
from saved import both_formats, document, round_trip
from support import Bag, Tuned, raises

import sapwood as sw

RECORDS = [
    [("x", ">f8"), ("n", "<i2", (2,)), ("name", "U3"), ("inner", [("z", "c8"), ("t", "M8[s]")])],
    [("$array", "g"), ("\N{GREEK SMALL LETTER ALPHA}", "bfloat16"), (("A title", "a b"), "S2")],
    {"names": ["b", "a"], "formats": ["u1", "f4"], "offsets": [8, 0], "itemsize": 12},
    np.dtype([("a", "u1"), ("b", "f8")], align=True),
]
SIZED = ["U4", "S4", "V3", "M8[D]", "M8[ns]", "M8[5s]", "M8[Y]", "m8[us]", "m8[M]", *RECORDS]
NAMES = {np.dtype(each).name for each in np.sctypeDict.values()} - {"datetime64", "timedelta64"}
PLAIN = [
    each for each in sorted(NAMES) if each[-1].isdigit() and not each.startswith(("date", "time"))
]
NATIVE = list(map(np.dtype, ["bool", *PLAIN, *SIZED]))
DTYPES = [*NATIVE, *(each.newbyteorder() for each in NATIVE)]
if hasattr(np.dtypes, "StringDType"):
    DTYPES.append(np.dtype("T"))

has_long_doubles = pytest.mark.skipif(np.finfo("g").nmant == 52, reason="They are doubles here.")


def sample(dtype, shape=(2, 3)):
    if dtype.names:
        array = np.zeros(shape, dtype)
        for name in dtype.names:
            array[name] = sample(dtype[name].base, shape + dtype[name].shape)
        return array
    if not dtype.isnative:
        return sample(dtype.newbyteorder(), shape).byteswap().view(dtype)
    if dtype.kind in "UT":
        items = np.array(["", "a\0b", 'H\N{GREEK SMALL LETTER BETA}"', " 1 ", "nan"], dtype)
    elif dtype.kind == "S" or dtype.type is np.void:
        items = np.frombuffer(b"\0\xff\x80a\0\0\0\0" * dtype.itemsize, dtype)
    elif dtype.kind in "mM":
        items = np.array([0, -1, 51, 1_234_567, -(2**63)], "i8").view(dtype)
    elif dtype.type in (np.longdouble, np.clongdouble):
        span = np.finfo("g")
        reals = [1 / np.longdouble(3), span.max, span.smallest_subnormal, -0.0, -np.inf, -np.nan]
        items = np.array(reals, dtype)
        if dtype.kind == "c":
            items.imag = items.real[::-1].copy()
    else:
        items = (np.array([1, 0.5, 1 / 3, 3]) if dtype.kind in "fc" else np.arange(4)).astype(dtype)
    return np.resize(items, shape)


def bits(array):
    """All that an array holds, without the padding of records and of long doubles."""
    if array.dtype.names:
        return [bits(array[name]) for name in array.dtype.names]
    if array.dtype.type in (np.longdouble, np.clongdouble):
        halves = np.ravel([array.real, array.imag])
        return list(map(repr, halves)), np.signbit(halves).tolist()
    return array.tolist() if array.dtype.kind == "T" else array.tobytes()


@both_formats
def test_every_dtype_in_either_byte_order(suffix):
    for dtype in DTYPES:
        array = sample(dtype)
        tree = [array, array.T, array[:, :0], array[0, 1:2].reshape(()), array[0, 1], array[1, 2]]
        if dtype.kind in "SUT":  # Such a scalar is a static value.
            tree[4:] = []
        like = [np.zeros_like(each) for each in tree]
        like[4:] = [each[()] for each in like[4:]]
        for found in (
            round_trip(tree, suffix),
            round_trip(tree, suffix, like=like),
            sw.load(tree, like=like),
            sw.load(document(tree)["model"], like=like),
        ):
            for one, other in zip(found, tree, strict=True):
                assert (type(one), one.dtype, one.shape) == (type(other), other.dtype, other.shape)
                assert bits(np.asarray(one)) == bits(np.asarray(other)), dtype


@both_formats
def test_the_gradient_of_an_int(suffix):
    gradient = jax.grad(lambda counts: 1.0, allow_int=True)(np.ones(2, "i4"))
    found = round_trip(gradient, suffix)
    assert (found.dtype, found.shape) == (jax.dtypes.float0, (2,))


def test_a_date_that_has_no_text_needs_an_archive():
    distant = np.array([2**62 + 1]).view("M8[W]")
    with raises(sw.LeafError, "Cannot save [0]", ".npz"):
        round_trip([distant])
    assert round_trip([distant], ".npz")[0].tobytes() == distant.tobytes()


def test_static_dtypes_and_scalars():
    values = [*DTYPES, np.str_("a\0"), np.bytes_(b"\xff\0"), np.datetime64("2020-02-29")]
    for found, value in zip(round_trip([Tuned(1.0, each) for each in values]), values, strict=True):
        assert (type(found.knob), repr(found.knob)) == (type(value), repr(value))


@has_long_doubles
def test_a_long_double_is_written_with_its_digits_and_its_precision():
    third = 1 / np.longdouble(3)
    saved = document([third])
    assert saved["model"][0].startswith("3.33333333333333333")
    assert saved["form"][1][1] == f"longdouble{np.finfo('g').nmant + 1}"
    assert sw.load(saved, like=[0.0]) == [1 / 3]
    assert sw.load(["0.1"], like=[third]) == [np.longdouble("0.1")] != [np.longdouble(0.1)]
    with raises(sw.StructureError, "float64 cannot hold"):
        round_trip([np.finfo("g").max], like=[0.0])


def test_text_and_dates_are_readable_and_take_the_leafs_type():
    tree = {"band": np.array(["g", "r"]), "day": np.array(["2020-02-29", "NaT"], "M8[D]")}
    assert document(tree)["model"] == {"band": ["g", "r"], "day": ["2020-02-29", "NaT"]}
    like = {"band": np.zeros(2, "U5"), "day": np.zeros(2, "M8[s]")}
    typed = {"band": ["g", "r"], "day[0]": datetime.date(2020, 2, 29), "day[1]": "NaT"}
    for found in (round_trip(tree, like=like), sw.load(typed, like=like)):
        assert found["band"].dtype == "U5" and found["band"].tolist() == ["g", "r"]
        assert found["day"].tolist() == [datetime.datetime(2020, 2, 29), None]
    assert round_trip([np.timedelta64(2, "h")], like=[np.timedelta64(0, "m")])[0].astype(int) == 120


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        ("U2", ["long"]),
        ("U2", np.array(["long"])),
        ("U2", [1]),
        ("S2", ["\N{GREEK SMALL LETTER BETA}"]),
        ("M8[D]", ["2020-02-29T12"]),
        ("M8[D]", ["today"]),
        ("M8[ns]", ["3000-01-01"]),
        ("M8[ns]", ["3000-01-01T00:00:00.000000001"]),
        ("m8[s]", [1.5]),
        ("m8[s]", np.array([1], "m8[ms]")),
        ("m8[D]", np.array([1], "m8[Y]")),
        ("f8", [np.timedelta64(1, "ns")]),
        ("g", [1j]),
        ("V2", ["ff"]),
        ([("a", "f8")], np.zeros(1, [("b", "f8")])),
        ([("a", "f8")], {"b": [1]}),
    ],
)
def test_nothing_is_cut_short_to_fit(dtype, given):
    with raises(sw.StructureError, "x"):
        sw.load({"x": given}, like={"x": np.zeros(1, dtype)})


@both_formats
def test_the_literals_that_jax_hands_back(suffix):
    start = [Bag(x=0.1, z=0.1j, w=np.full(2, 0.1), n=np.int8(3)), 2]
    (_, as_aux), _ = jax.value_and_grad(lambda x: (x, start), has_aux=True)(1.0)
    for tree in (as_aux, jax.lax.stop_gradient(start)):
        for found in (round_trip(tree, suffix), round_trip(tree, suffix, like=tree)):
            for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(tree), strict=True):
                assert jax.typeof(one) == jax.typeof(other) and np.array_equal(one, other)
            assert complex(found[0].x + found[0].z) == complex(tree[0].x + tree[0].z)
        found = sw.load({"[0].x": 0.3, "[0].w[1]": 2}, like=tree, missing="keep")[0]
        assert (found.x, found.w[1], jax.typeof(found.x)) == (0.3, 2, jax.typeof(tree[0].x))
