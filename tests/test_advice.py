"""Each fix that a message or `docs/reference.md` offers is followed here, and works."""

import jax
import numpy as np
import pytest
from support import Bag, holder_class, leaves, raises, through_jit

import sapwood as sw


def test_the_fixes_for_a_string_and_a_function_in_a_traced_container():
    first = sw.jit(lambda model: model.terms[0])
    with raises(sw.LeafError, "model.terms[1]", "Move it out of the tuple"):
        first(Bag(terms=(1.0, "Jy")))
    assert first(Bag(terms=(1.0,), unit="Jy")) == 1
    with raises(sw.CheckError, "terms[1]", "jax.tree_util.Partial"):
        sw.check(Bag(terms=(1.0, abs)))
    assert (
        sw.jit(lambda m: m.terms[1](m.terms[0]))(Bag(terms=(-1.0, jax.tree_util.Partial(abs)))) == 1
    )


def test_the_fix_for_a_big_endian_array():
    array = np.arange(3, dtype=">f4")
    with raises(sw.CheckError, "image", 'array.astype(array.dtype.newbyteorder("="))'):
        sw.check(Bag(image=array))
    native = array.astype(array.dtype.newbyteorder("="))
    assert jax.jit(lambda m: m.image.sum())(Bag(image=native)) == 3


def test_the_fixes_for_a_back_reference():
    def galaxy():
        part = holder_class("Part")(2.0)
        part.held = whole = holder_class("Whole")(1.0, part)
        return whole

    with raises(
        sw.StructureError, "Part.held.held", "pass that object to the methods", "transient="
    ):
        leaves(sw.register_model(galaxy()))
    assert leaves(through_jit(sw.register_model(galaxy(), transient="Part.held"))) == [1, 2]


@pytest.mark.parametrize(("start", "options"), [(0.0, {}), (0, {"dynamic": "step"})])
def test_the_fixes_for_an_int_that_becomes_a_float_in_a_carry(start, options):
    def run(state):
        advance = lambda state, dt: (type(state)(state.step + dt), None)
        return jax.lax.scan(advance, state, np.full(4, 0.5))[0].step

    with pytest.raises(TypeError, match="carry"):
        run(sw.register_model(holder_class()(0)))
    assert run(sw.register_model(holder_class()(start), **options)) == 2
