"""With `alike=True`, the function is traced once for each structure among the parts."""

import enum

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Bag, Pair, Tuned, arr, assert_close, leaves, raises, watched

import sapwood as sw

pytestmark = pytest.mark.device


def test_each_structure_is_traced_once():
    parts = [cls(arr(n), "same") for n in range(20) for cls in (Tuned, Pair)]
    parts += [Tuned(arr(1, 2), "same"), Tuned(arr(3, 4), "same"), Tuned(arr(5), "other")]
    fn, calls = watched(lambda part: leaves(part)[0].sum())
    assert_close(sw.sum_parts(fn, parts, alike=True), 395)
    assert len(calls) == 4


def test_a_part_of_its_own_structure_is_passed_as_it_is():
    part, seen = Bag(x=1.0), []
    sw.map_parts(lambda each: seen.append(each) or 0.0, [part], alike=True)
    assert len(seen) == 1 and seen[0] is part


def test_a_shared_value_is_not_mapped():
    grid, angle, seen = np.arange(3.0), arr(0.5), []
    parts = [Bag(x=arr(n), grid=grid, geometry=Bag(angle=angle)) for n in range(3)]
    sw.sum_parts(lambda part: seen.append(part) or part.x, parts, alike=True)
    [part] = seen
    assert part.grid is grid and part.geometry.angle is angle


def test_a_fixed_number_does_not_spoil_the_slopes_of_free_ones():
    parameters = sw.Parameters([Pair(4.0, 1.0), Pair(0.0, 2.0), Pair(1.0, 3.0)], fixed="[1].a")
    fn = lambda part: jnp.sqrt(part.a) * part.b
    slopes = jax.jit(jax.jacfwd(lambda v: sw.sum_parts(fn, parameters.unravel(v), alike=True)))
    assert_close(slopes(parameters.ravel()), [0.25, 2, 0, 1.5, 1])


def test_transient_attributes_are_each_parts_own():
    class Cached:
        def __init__(self, x, memo):
            self.x, self.memo = x, memo

    sw.register_model(Cached, transient="memo")
    parts = [Cached(arr(1), {"scale": arr(n)}) for n in range(3)]
    fn = lambda part: (part.x * part.memo["scale"])[0]
    assert_close(jax.jit(lambda: sw.map_parts(fn, parts))(), [0, 1, 2])
    with pytest.raises((AttributeError, TypeError)):  # As under `vmap`, the attribute is not there.
        sw.map_parts(fn, parts, alike=True)


def test_what_vmap_cannot_do_is_an_error_from_jax():
    with pytest.raises(jax.errors.TracerBoolConversionError):
        sw.sum_parts(lambda x: x if x > 1 else -x, [1.0, 2.0], alike=True)


def test_varied_ints_share_a_trace_and_are_no_leaves():
    parts = [Bag(x=n + 0.5, order=Bag(n=3 - n)) for n in range(4)]
    table = arr(1, 10, 100, 1000)
    fn, calls = watched(lambda part: part.x * table[part.order.n])
    slopes = jax.jit(jax.grad(lambda ps: sw.sum_parts(fn, ps, alike=True, vary="order.n")))(parts)
    assert leaves(slopes) == [1000, 100, 10, 1]
    assert len(calls) == 1


def test_varied_floats_share_a_trace():
    parts = [Tuned(2.0, ("name", n + 0.5)) for n in range(4)]
    fn, calls = watched(lambda part: part.x * part.knob[1])
    assert_close(sw.map_parts(fn, parts, alike=True, vary="knob"), [1, 3, 5, 7])
    assert len(calls) == 1


def test_an_enum_of_ints_can_be_varied():
    Level = enum.IntEnum("Level", "low high")
    parts = [Tuned(2.0, level) for level in Level]
    assert_close(sw.map_parts(lambda p: p.x * p.knob, parts, alike=True, vary="knob"), [2, 4])


def test_vary_needs_to_match_in_only_some_parts():
    parts = [Bag(x=arr(1), n=n) for n in range(3)] + [Tuned(arr(5))]
    fn = lambda part: part.x * getattr(part, "n", 1)
    assert_close(sw.sum_parts(fn, parts, alike=True, vary=["n"]), [8])


def test_ints_too_large_for_jax_never_wrap():
    parts = [{"count": 3_000_000_000 + n} for n in range(3)]
    parts += [{"count": np.array(5_000_000_000 + n)} for n in range(3)]
    found = sw.map_parts(lambda part: jnp.asarray(part["count"], float), parts, alike=True)
    assert_close(found, [3e9] * 3 + [5e9] * 3)


@pytest.mark.parametrize("function", [sw.map_parts, sw.sum_parts])
class TestRefusals:
    def test_a_vary_that_matches_nothing(self, function):
        parts = [Bag(x=1.0, order=n) for n in range(2)]
        with raises(sw.PathError, "vary=", "part 0 (Bag)", "order"):
            function(lambda part: part.x, parts, alike=True, vary="ordre")

    def test_a_vary_that_names_text(self, function):
        parts = [Tuned(1.0, "a"), Tuned(2.0, "b")]
        with raises(sw.OptionError, "knob", "Tuned", "leave it out"):
            function(lambda part: part.x, parts, alike=True, vary="knob")

    def test_parts_of_an_unregistered_class(self, function):
        class Stranger:
            x = 1.0

        with raises(sw.LeafError, "Stranger", "register_model"):
            function(lambda part: part.x, [Stranger(), Stranger()], alike=True)
