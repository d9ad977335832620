"""A unit, a mask or a matrix is kept or refused. tests/ecosystem tries astropy's own units."""

import jax
import numpy as np
import pytest
from support import Bag, Pair, raises

import sapwood as sw


class Measured(np.ndarray):
    def __array_finalize__(self, source):
        self.unit = getattr(source, "unit", None)


def measured(unit):
    array = np.array([1.0, 2.0]).view(Measured)
    array.unit = unit
    return array


def masked(*mask):
    return np.ma.array([1.0, 2.0], mask=mask)


meaningful = pytest.mark.parametrize(
    ("array", "words"),
    [
        (measured("km"), "the unit km"),
        (masked(False, True), "a mask"),
        (np.array([[1.0, 2.0]]).view(np.matrix), "np.matrix"),
    ],
)


@meaningful
def test_tools_that_cannot_keep_it_refuse_by_path(array, words):
    model, bare = Pair(1.0, [array]), Pair(1.0, [np.asarray(array)])
    with raises(sw.LeafError, "In tree 1, b[0]", words):
        sw.stack([bare, model])
    with raises(sw.LeafError, "part 0 at b[0]", words):
        sw.map_parts(lambda part: part, [model])
    with raises(sw.LeafError, "b[0]", words, "fixed='b[0]'"):
        sw.Parameters(model)
    with raises(sw.LeafError, "[0]", words):
        sw.Parameters([array, np.asarray(array)], fixed="[0]", tied={"[1]": "[0]"})
    with raises(sw.LeafError, "b[0]", words):
        sw.Parameters(bare).ravel(model)
    with raises(sw.CheckError, "b[0]", words):
        sw.check(model)
    assert model != bare
    assert [(each.path, each.kind) for each in sw.diff(model, bare)] == [("b[0]", "unit or mask")]


def test_a_fixed_array_keeps_it():
    p = sw.Parameters(Bag(x=1.0, length=measured("km"), data=masked(False, True)), free="x")
    for shape in [(), (3,)]:
        model = p.unravel(np.ones((*shape, 1)))
        assert (model.length.unit, model.length.shape) == ("km", (*shape, 2))
        assert model.data.sum() == np.prod(shape)
    assert sw.unstack(model)[0].data.mask.tolist() == [False, True]


def test_equality():
    assert Pair(measured("km"), 0) == Pair(measured("km"), 0) != Pair(measured("m"), 0)
    assert Pair(masked(True, False), 0) != Pair(masked(False, True), 0)
    assert Pair(masked(True, False), 0) == Pair(np.ma.array([9.0, 2.0], mask=[True, False]), 0)


def test_a_subclass_that_means_nothing_more_is_just_an_array():
    for array in (masked(False, False), measured(None)):
        assert sw.stack([array, array]).shape == (2, 2)
        assert sw.Parameters(array).size == 2


@pytest.mark.parametrize("declare", [sw.dataclass, sw.register_model])
def test_an_instance_is_refused_on_its_way_into_jax_even_after_bare_ones(declare):
    @declare
    class Track:
        length: object

        def __init__(self, length):
            self.length = length

    total = jax.jit(lambda track: track.length.sum())
    total(Track(np.ones(2)))
    for _ in range(2):
        with raises(sw.LeafError, "Track.length has the unit km", "dynamic='Track.length'"):
            total(Track(measured("km")))
    sw.register_model(Track, dynamic="Track.length")
    assert total(Track(measured("km"))) == sw.jit(total)(Track(measured("km"))) > 0


@pytest.mark.parametrize("enter", [sw.jit(lambda tree: tree), sw.vmap(lambda tree: tree), sw.pack])
def test_so_is_an_array_in_a_plain_container(enter):
    with raises(sw.LeafError, "length has the unit km"):
        enter({"length": measured("km")})
