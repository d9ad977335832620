"""An infinite slope that the loop never takes does not reach a merged derivative either."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Bag, arr, assert_close, leaves

import sapwood as sw

pytestmark = pytest.mark.device

ZERO = np.float32(0)


def loop(fn, parts, **_):
    return sum(map(fn, parts))


def weighted(fn, parts, **options):
    return sw.map_parts(fn, parts, **options) @ np.arange(1.0, len(parts) + 1)


def weighted_loop(fn, parts, **_):
    return sum(fn(part) * n for n, part in enumerate(parts, 1))


def partly_fixed(vector):
    """The second and the last are circles, whose ellipticity has no slope."""
    rows = [vector[:3], (vector[3], ZERO, ZERO), vector[1:], (np.float32(2), ZERO, ZERO)]
    return [Bag(flux=flux, e1=e1, e2=e2) for flux, e1, e2 in rows]


def elongation(part):
    return part.flux * jnp.sqrt(part.e1**2 + part.e2**2)


def in_a_branch(part):
    return jax.lax.cond(part.flux > 0, elongation, lambda part: part.flux, part)


def with_a_callback(part):
    shape = jax.ShapeDtypeStruct((), np.float32)
    flux = jax.lax.stop_gradient(part.flux).astype(np.float32)
    return elongation(part) * jax.pure_callback(np.cos, shape, flux, vmap_method="sequential")


def assert_same(found, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.grad, jax.hessian])
@pytest.mark.parametrize("ways", [(sw.sum_parts, loop), (weighted, weighted_loop)])
def test_a_compiled_function_may_have_fixed_arguments(derivative, ways):
    def slopes(way):
        compiled = jax.jit(functools.partial(way, elongation))
        return derivative(lambda vector: compiled(partly_fixed(vector)))(arr(1, 2, 3, 4))

    with jax.checking_leaks():
        assert_same(*map(slopes, ways))


@pytest.mark.parametrize("fn", [elongation, in_a_branch, with_a_callback])
@pytest.mark.parametrize("enclose", [sw.jit, jax.checkpoint])
def test_fixed_arguments_in_every_way_of_running_a_kind(fn, enclose):
    def slopes(way):
        compiled = enclose(lambda parts: way(fn, parts, batch_size=3))
        return jax.jit(jax.jacfwd(lambda vector: compiled(partly_fixed(vector))))(arr(1, 2, 3, 4))

    assert_same(slopes(sw.sum_parts), slopes(loop))


@pytest.mark.parametrize("enclose", [jax.jit, sw.jit])
def test_fixed_arguments_in_a_kind_with_effects(enclose):
    seen = []
    fn = lambda part: jax.debug.callback(seen.append, part.flux) or elongation(part)

    def slopes(way, fn):
        compiled = enclose(lambda parts: way(fn, parts))
        return jax.jacfwd(lambda vector: compiled(partly_fixed(vector)))(arr(1, 2, 3, 4))

    assert_same(slopes(sw.sum_parts, fn), slopes(loop, elongation))
    jax.effects_barrier()
    assert sorted(map(float, seen)) == [1, 2, 2, 4]


def test_results_that_no_free_number_reaches_have_no_slope():
    fn = lambda part: (elongation(part), part.e1 * 0, (part.flux > 1).astype(int))

    @jax.jit
    def cost(parts):
        total, nothing, count = sw.sum_parts(fn, parts)
        return total * count + jnp.sqrt(nothing)

    run = lambda flux: cost([Bag(flux=flux, e1=arr(3)[0], e2=ZERO), *partly_fixed(arr(1, 0, 0, 4))])
    assert_close(jax.jacfwd(run)(arr(2)[0]), 9)


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.grad])
@pytest.mark.parametrize("enclose", [jax.jit, sw.jit])
@pytest.mark.parametrize("ways", [(sw.sum_parts, loop), (weighted, weighted_loop)])
def test_fixed_arguments_in_a_nested_sum(derivative, enclose, ways):
    def slopes(way):
        def inner(numbered):
            first, parts = numbered
            term = lambda pair: elongation(pair[1]) * arr(*range(9))[pair[0]] * (pair[0] + 0.5)
            return jnp.sin(way(term, list(enumerate(parts, first))))

        compiled = enclose(lambda groups: way(inner, list(enumerate(groups))))
        groups = lambda v: [partly_fixed(v), partly_fixed(v / 2), partly_fixed(v)[::-1]]
        return derivative(lambda vector: compiled(groups(vector)))(arr(1, 2, 3, 4))

    with jax.checking_leaks():
        assert_same(*map(slopes, ways))


@pytest.mark.parametrize("batch_size", [None, 2])
def test_inner_parts_that_the_outer_function_computes(batch_size):
    def curvature(way):
        inner = lambda x: way(jnp.sin, [x * 2, x * x, x + 1], batch_size=batch_size) ** 2
        return jax.jit(jax.hessian(lambda v: way(inner, v, batch_size=batch_size)))(arr(1, 2, 3))

    assert_same(curvature(sw.sum_parts), curvature(loop))


def test_fixed_arguments_three_sums_deep():
    def slopes(way):
        middle = lambda groups: way(lambda parts: way(elongation, parts) ** 2, groups) ** 0.5
        compiled = jax.jit(lambda tops: way(middle, tops))
        groups = lambda v: [partly_fixed(v), partly_fixed(v)[::-1]]
        return jax.jacfwd(lambda v: compiled([groups(v), groups(v * 2)]))(arr(1, 2, 3, 4))

    assert_same(slopes(sw.sum_parts), slopes(loop))


def test_nested_sums_that_differ_in_host_numbers_are_still_merged():
    inner = lambda xs, n: sw.sum_parts(lambda pair: jnp.sin(pair[1] * (n + pair[0])), enumerate(xs))
    total = lambda xs: sw.sum_parts(lambda n: inner(xs, n), [0.25, 0.5, 0.75])
    assert str(jax.make_jaxpr(total)([1.0, 2.0, 3.0])).count("= sin") == 1


def test_a_nested_sum_over_arguments_is_still_merged():
    pairs = lambda xs: sw.sum_parts(lambda x: sw.sum_parts(lambda y: jnp.sin(x * y), xs), xs)
    assert str(jax.make_jaxpr(pairs)([1.0, 2.0, 3.0])).count("= sin") == 1


def storing(part):
    part.root = jnp.sqrt(part.x)
    return part.x * 2


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda parts: parts[1].root, [2, 2.5, 2]),
        (lambda parts: sw.sum_parts(lambda part: part.root * 4, parts[1:]), [2, 4, 3]),
    ],
)
def test_a_stored_value_that_is_unused_has_no_slope(use, expected):
    cost = lambda parts: sw.sum_parts(storing, parts) + use(parts)
    slopes = jax.jit(jax.grad(cost))([Bag(x=x) for x in (0.0, 1.0, 4.0)])
    assert_close(leaves(slopes), expected)


def test_a_value_stored_from_a_fixed_argument_is_fixed():
    @jax.jit
    def cost(parts):
        return sw.sum_parts(storing, parts) + sw.sum_parts(lambda part: part.root**0.5, parts)

    assert_close(jax.jacfwd(lambda x: cost([Bag(x=x), Bag(x=ZERO)]))(np.float32(1)), 2.25)


def test_a_second_sum_over_all_the_stored_values_is_merged():
    def lines(count):
        parameters = sw.Parameters([Bag(x=n + 1.0) for n in range(count)])

        def cost(vector):
            parts = parameters.unravel(vector)
            return sw.sum_parts(storing, parts) + sw.sum_parts(lambda p: p.root * p.x, parts)

        slopes, vector = jax.jit(jax.grad(cost)), parameters.ravel()
        assert_close(slopes(vector), 2 + 1.5 * np.sqrt(vector))
        return slopes.lower(vector).as_text().count("\n")

    assert lines(24) == lines(12)


@pytest.mark.parametrize("source", ["callback", "generator"])
def test_a_stored_random_number_is_the_one_that_was_added(source):
    generator, shape = np.random.default_rng(0), jax.ShapeDtypeStruct((), np.float32)

    def draw(x):
        if source == "generator":
            return jax.lax.rng_uniform(x, x + 1, ())
        return jax.pure_callback(lambda _: generator.random((), np.float32), shape, x)

    def run(xs):
        kept = []
        return sw.sum_parts(lambda x: kept.append(draw(x)) or kept[-1], xs), sum(kept)

    assert_close(*jax.jit(run)(list(arr(1, 2, 3))))


def test_packed_scalars_beside_arrays_that_are_partly_fixed():
    cost = sw.jit(lambda parts: sw.sum_parts(lambda p: p.flux * jnp.linalg.norm(p.e), parts))
    run = lambda e: cost([Bag(flux=2.0, e=e), Bag(flux=3.0, e=arr(0, 0))])
    assert_close(jax.jacfwd(run)(arr(3, 4)), [1.2, 1.6])
