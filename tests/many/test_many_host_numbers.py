"""Python and NumPy numbers that differ between parts act as they do in the loop."""

import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Bag, Tuned, arr, assert_close, watched

import sapwood as sw

pytestmark = pytest.mark.device

EPOCH = 2_459_000.0  # A Julian date. The nearest float32 numbers are a quarter of a day apart.
TIMES = EPOCH + np.linspace(0, 1, 7)


def calls_to_agree(fn, parts, **options):
    """Checks `map_parts` against the loop, under `jit`, and says how often it called `fn`."""
    counted, calls = watched(fn)
    found = jax.jit(lambda ps: sw.map_parts(counted, ps, **options))(parts)
    assert_close(found, jax.jit(lambda ps: sw.stack([fn(part) for part in ps]))(parts))
    return len(calls)


def tuned(*knobs):
    return [Tuned(n + 0.5, knob) for n, knob in enumerate(knobs)]


@pytest.mark.parametrize("number", [float, np.float64, np.float32])
def test_static_floats_share_a_trace(number):
    assert calls_to_agree(lambda p: p.x * jnp.exp(p.knob), tuned(*map(number, range(5)))) == 1


def test_static_floats_inside_a_tuple_share_a_trace():
    assert calls_to_agree(lambda p: p.x * p.knob[1], tuned(("a", 1.5), ("a", 2.5))) == 1


@pytest.mark.parametrize(
    "need", [math.sqrt, np.log1p, int, {1.0: 3, 2.0: 4}.get, lambda x: len(f"{x**9}")]
)
def test_a_float_that_is_needed_concretely_splits_the_kind_by_its_value(need):
    assert calls_to_agree(lambda p: p.x * need(p.knob), tuned(*[1.0, 2.0] * 5)) == 1 + 2


@pytest.mark.parametrize("need", [float, np.sqrt, lambda x: 2.0 if x > 1 else 3.0])
def test_a_function_that_catches_the_error_still_gets_the_value(need):
    def fn(part):
        try:
            return part.x * need(part.knob)
        except TypeError:
            return 0.0

    assert calls_to_agree(fn, tuned(1.0, 2.0, 1.0, 2.0)) == 1 + 2


def test_a_varied_power_has_the_loops_gradient_at_zero_and_below():
    parts = [Tuned(x, n) for x in (-2.0, 0.0) for n in range(4)]
    fn, calls = watched(lambda part: part.x**part.knob)
    slopes = jax.jit(jax.grad(lambda ps: sw.sum_parts(fn, ps, vary="knob")))(parts)
    assert_close(jax.tree.leaves(slopes), [0, 1, -4, 12, 0, 1, 0, 0])
    assert len(calls) == 1


def test_a_branch_splits_the_kind_in_two():
    fn = lambda part: part.x * part.knob if part.knob > 4 else -part.x
    assert calls_to_agree(fn, tuned(*map(float, range(10)))) == 1 + 2


def test_a_branch_on_a_varied_int_gives_no_warning():
    fn = lambda part: part.x / part.knob if part.knob else part.x
    assert calls_to_agree(fn, tuned(*range(10)), vary="knob") == 1 + 2


@pytest.mark.parametrize(
    "is_plain", [lambda x: isinstance(x, float), lambda x: isinstance(x, numbers.Real), np.isscalar]
)
def test_a_static_float_is_still_an_instance_of_float(is_plain):
    fn = lambda part: part.x * (jnp.sin(part.knob) if is_plain(part.knob) else 0)
    assert calls_to_agree(fn, tuned(1.0, 2.0, 3.0)) == 1


def test_signed_zeros_and_nan_are_told_apart():
    calls_to_agree(lambda p: jnp.copysign(p.x, p.knob), tuned(0.0, -0.0))
    calls_to_agree(lambda p: p.x * jnp.isnan(p.knob), tuned(math.nan, 1.0, math.nan))


def test_host_arithmetic_keeps_float64():
    parts = tuned(*(EPOCH + n / 10 for n in range(5)))
    assert calls_to_agree(lambda p: p.x * jnp.sin(TIMES - p.knob), parts) == 1
    assert calls_to_agree(lambda p: p.x * ((TIMES - p.knob) ** 2)[1:].mean(), parts) == 1
    assert calls_to_agree(lambda p: p.x * (p.knob - round(p.knob, 0)), parts) == 1


def test_numbers_beyond_the_range_of_jax_can_be_scaled_first():
    assert calls_to_agree(lambda p: p.x * (p.knob / 1e45), tuned(1e45, 3e45, 5e45)) == 1
    with pytest.warns(sw.SapwoodWarning, match="leave knob out of vary="):
        calls_to_agree(lambda p: p.x * (p.knob % 7), tuned(2**70, 2**71), vary="knob")


def test_results_that_never_needed_jax_stay_on_the_host():
    parts = [Bag(x=0.1 * n) for n in range(4)]
    stacked = sw.map_parts(lambda part: part.x / 3, parts)
    assert type(stacked) is np.ndarray and stacked.tolist() == [part.x / 3 for part in parts]
    assert sw.sum_parts(lambda part: part.x / 4, parts) == pytest.approx(0.15, rel=1e-15)


def test_a_fixed_number_joins_the_free_ones():
    parameters = sw.Parameters([Bag(x=n + 0.1) for n in range(4)], fixed="[2].x")
    fn, calls = watched(lambda part: jnp.sin(part.x))
    found = jax.jit(lambda v: sw.map_parts(fn, parameters.unravel(v)))(parameters.ravel())
    assert_close(found, np.sin(np.arange(4) + 0.1))
    assert len(calls) == 1


def test_a_fixed_date_among_free_numbers_keeps_its_precision():
    parameters = sw.Parameters([Bag(x=EPOCH + n / 10) for n in range(4)], fixed=["[1].x", "[2].x"])
    offsets = lambda vector: sw.map_parts(lambda p: TIMES - p.x, parameters.unravel(vector))
    assert_close(jax.jit(offsets)(parameters.ravel())[1], TIMES - (EPOCH + 0.1))


def test_nested_calls_keep_float64():
    dates = [EPOCH + n / 10 for n in range(3)]
    expected = [sum(date - other for other in dates) for date in dates]
    scaled = lambda number: arr(1)[0] * number
    across = lambda date: sw.sum_parts(lambda other: scaled(date - other), dates)
    assert_close(sw.map_parts(across, dates), expected)
    inside = lambda group: sw.sum_parts(lambda date: scaled(date - EPOCH), group)
    assert_close(sw.map_parts(inside, [dates, dates[::-1]]), [0.3, 0.3])


def test_a_float64_result_too_large_to_keep_is_warned_of():
    grid, parts = np.linspace(0, 1, 1 << 20), tuned(*map(float, range(5)))
    total = lambda grid: sw.sum_parts(lambda part: jnp.mean(grid - part.knob), parts)
    was_enabled = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", False)
    try:
        with pytest.warns(sw.SapwoodWarning, match="float32.*jnp.asarray"):
            assert_close(total(grid), -7.5)
        assert_close(total(jnp.asarray(grid)), -7.5)
    finally:
        jax.config.update("jax_enable_x64", was_enabled)


def test_a_function_that_flattens_its_part_gets_the_loops_leaves():
    class Scaled:
        def __init__(self, x, scale):
            self.x, self.scale = x, scale

    sw.register_model(Scaled, static="scale")
    parts = [Scaled(n + 0.5, n + 2.0) for n in range(3)]
    calls_to_agree(lambda part: sum(jax.tree.leaves(part)), parts)
    calls_to_agree(jax.jit(lambda part: part.x * part.scale), parts)
