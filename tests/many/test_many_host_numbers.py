"""Python and NumPy numbers that differ between parts act as in the loop, and the work is merged."""

import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Bag, Tuned, arr, assert_close, count_kinds

import sapwood as sw

pytestmark = pytest.mark.device

EPOCH = 2_459_000.0  # A Julian date. The nearest float32 numbers are a quarter of a day apart.
TIMES = EPOCH + np.linspace(0, 1, 7)


def kinds(fn, parts):
    """Checks `map_parts` against the loop, under `jit`, and counts the copies of the function."""
    found = jax.jit(lambda ps: sw.map_parts(fn, ps))(parts)
    assert_close(found, jax.jit(lambda ps: sw.stack(list(map(fn, ps))))(parts))
    return count_kinds(fn, parts)


def tuned(*knobs):
    return [Tuned(n + 0.5, knob) for n, knob in enumerate(knobs)]


@pytest.mark.parametrize("number", [float, int, np.float64, np.float32])
def test_static_numbers_share_a_kind(number):
    assert kinds(lambda p: p.x * jnp.exp(p.knob), tuned(*map(number, range(5)))) == 1


@pytest.mark.parametrize(
    "need",
    [math.sqrt, np.log1p, int, {1.0: 3, 2.0: 4}.get, lambda x: len(f"{x**9}"), lambda x: x > 1],
)
def test_the_function_may_need_their_values(need):
    assert kinds(lambda p: p.x * need(p.knob), tuned(*[1.0, 2.0] * 5)) == 1


def test_a_branch_makes_two_kinds():
    fn = lambda part: part.x * part.knob if part.knob > 4 else -part.x
    assert kinds(fn, tuned(*map(float, range(10)))) == 2


def test_each_power_is_a_kind():
    assert kinds(lambda part: part.x**part.knob, tuned(*[2, 3, 4] * 3)) == 3
    assert kinds(lambda part: part.x ** jnp.asarray(part.knob), tuned(*[2, 3, 4] * 3)) == 1


def test_monomials_have_their_slope_and_curvature_at_zero():
    terms = tuned(*range(5))
    polynomial = lambda x: sw.sum_parts(lambda term: term.x * x**term.knob, terms, vary="knob")
    derivatives = polynomial, jax.grad(polynomial), jax.hessian(polynomial)
    assert [jax.jit(each)(0.0) for each in derivatives] == [0.5, 1.5, 5]


def test_a_number_keeps_its_type():
    fn = lambda part: part.x * (type(part.knob) is float)
    assert_close(jax.jit(lambda ps: sw.map_parts(fn, ps))(tuned(1.0, 2, 3.0)), [0.5, 0, 2.5])


def test_signed_zeros_and_nan_are_told_apart():
    assert kinds(lambda p: jnp.copysign(p.x, p.knob), tuned(0.0, -0.0)) == 1
    assert kinds(lambda p: p.x * jnp.isnan(p.knob), tuned(math.nan, 1.0, math.nan)) == 1


@pytest.mark.parametrize(
    "hours",
    [
        lambda window: operator.sub(*window),
        lambda window: (window.copy() - EPOCH).sum(),
        lambda window: (window.ravel() - EPOCH).sum(),
        lambda window: (np.squeeze(window.reshape(-1, 1)) - EPOCH).sum(),
        lambda window: np.searchsorted(window, EPOCH + 0.05),
        lambda window: divmod(window[0], 0.7)[1],
        lambda window: jnp.sin(TIMES - window[0]),
    ],
)
def test_host_arithmetic_keeps_float64(hours):
    windows = {n: EPOCH + np.array([0.01, 0.07]) + 0.01 * n for n in range(5)}
    assert kinds(lambda part: part.x * hours(windows[part.knob]), tuned(*windows)) == 1


def test_numbers_beyond_the_range_of_jax_can_be_scaled_first():
    assert kinds(lambda p: p.x * (p.knob / 1e45), tuned(1e45, 3e45, 5e45)) == 1
    assert kinds(lambda p: p.x * (p.knob % 7), tuned(2**70, 2**71)) == 1


@pytest.mark.parametrize("holder", [int, np.int64, lambda n: np.array([n, 5_000_000_000])])
def test_large_ints_become_floats_without_wrapping(holder):
    counts = [holder(3_000_000_000 + 1000 * n) for n in range(3)]
    found = jax.jit(lambda: sw.map_parts(lambda count: jnp.asarray(count, float), counts))()
    assert_close(found, np.array(counts, float))


def test_results_that_never_needed_jax_stay_on_the_host():
    parts = [Bag(x=0.1 * n) for n in range(4)]

    def check():
        stacked = sw.map_parts(lambda part: part.x / 3, parts)
        assert type(stacked) is np.ndarray and stacked.tolist() == [part.x / 3 for part in parts]
        assert sw.sum_parts(lambda part: part.x / 4, parts) == sum(part.x / 4 for part in parts)

    check()
    jax.make_jaxpr(check)()


def test_a_fixed_date_among_free_numbers_keeps_its_precision():
    parameters = sw.Parameters([Bag(x=EPOCH + n / 10) for n in range(4)], fixed=["[1].x", "[2].x"])
    offsets = lambda vector: sw.map_parts(lambda p: TIMES - p.x, parameters.unravel(vector))
    assert_close(jax.jit(offsets)(parameters.ravel())[1], TIMES - (EPOCH + 0.1))


def test_a_fixed_number_has_no_slope_to_multiply_by_infinity():
    parameters = sw.Parameters([Bag(x=x, y=1.0) for x in (4.0, 0.0, 1.0)], fixed="[1].x")
    fn = lambda part: jnp.sqrt(part.x) * part.y
    slopes = jax.jit(jax.jacfwd(lambda v: sw.sum_parts(fn, parameters.unravel(v))))
    assert_close(slopes(parameters.ravel()), [0.25, 2, 0, 0.5, 1])


def test_nested_calls_keep_float64():
    dates = [EPOCH + n / 10 for n in range(3)]
    across = lambda date: sw.sum_parts(lambda other: arr(1)[0] * (date - other), dates)
    expected = [sum(date - other for other in dates) for date in dates]
    assert_close(jax.jit(lambda: sw.map_parts(across, dates))(), expected)
