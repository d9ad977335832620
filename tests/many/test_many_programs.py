"""The key of a jaxpr, used by itself."""

import jax
import jax.numpy as jnp

from sapwood._many.programs import Reader


def test_jaxprs_that_differ_only_in_constants_have_one_number():
    reader = Reader()
    read = lambda fn: reader.program(jax.make_jaxpr(fn)(jnp.ones(3)))
    first, second = read(lambda x: x[0] * 2.0), read(lambda x: x[1] * 3.0)
    assert first.number == second.number != read(lambda x: x[0] + 2.0).number
    assert (float(first.constants[-1]), float(second.constants[-1])) == (2, 3)
