"""`bounds=`, `unconstrained` and `log_jacobian`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Bag, Gaussian, Pair, assert_close, both_ways, leaves, raises, warnings_of

import sapwood as sw

pytestmark = pytest.mark.device
INF = np.inf
KINDS = {"above": (2, None), "below": (None, -0.1), "between": (-3, 0.1), "upper": (0.1, 7)}


def of_each_kind():
    model = Bag(above=2.5, below=-4.0, open=9.0, between=-1.0, upper=0.3)
    return sw.Parameters(model, bounds=KINDS)


def test_bounds_go_by_pattern_and_later_ones_win():
    bounds = {"**": (-9, 9), "g.centre": ((-1, -2), None), "w[1]": [None, 2], "z.imag": (0, INF)}
    p = sw.Parameters(Bag(g=Gaussian(), w=np.ones(2), z=1j), fixed="z.real", bounds=bounds)
    assert p.bounds.tolist() == [[-1, INF], [-2, INF], [-9, 9], [-9, 9], [-INF, 2], [0, INF]]
    assert sw.Parameters([1.0]).bounds.tolist() == [[-INF, INF]]
    assert sw.Parameters([1.0], free=()).bounds.shape == (0, 2)


def test_nothing_reaches_the_bounds_afterwards():
    low = np.zeros(2)
    p = sw.Parameters(Bag(w=np.ones(2)), bounds={"w": (low, [None, 3])})
    low[:] = p.bounds[:] = 5
    assert p.bounds.tolist() == [[0, INF], [0, 3]]


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ({"b": (0, 5)}, [0, 5]),
        ({"a": (0, 5), "b": (0.5, None)}, [0.5, 5]),
        ({"b": (0.5, 9), "a": (0, 5)}, [0.5, 5]),
        ({"*": (0, 2), "a": (-5, 5)}, [-5, 5]),
        ({"b": (0, 2), "*": (-5, 5)}, [-5, 5]),
    ],
)
def test_a_followers_bound_reaches_its_leader(bounds, expected):
    assert sw.Parameters(Pair(1.0, 99.0), tied={"b": "a"}, bounds=bounds).bounds.tolist() == [
        expected
    ]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"bounds": {"a": (2, 0)}}, sw.OptionError, ["'a'", "reversed"]),
        ({"bounds": {"w": ([0, 5], 4)}}, sw.OptionError, ["'w'", "reversed"]),
        ({"bounds": {"a": (np.nan, 2)}}, sw.OptionError, ["'a'", "NaN", "None"]),
        ({"bounds": {"a": (1, 1)}}, sw.OptionError, ["'a'", "fixed="]),
        ({"bounds": {"a": 0}}, sw.OptionError, ["'a'", "(low, high)"]),
        ({"bounds": {"a": (0, 1, 2)}}, sw.OptionError, ["'a'", "(low, high)"]),
        ({"bounds": {"a": (0, "wide")}}, sw.OptionError, ["'a'", "(low, high)"]),
        ({"bounds": {"a": (0, 2j)}}, sw.OptionError, ["'a'", "real"]),
        ({"bounds": {"w": [(0, 1), (2, 3)]}}, sw.OptionError, ["'w'", "a tuple (low, high)"]),
        ({"bounds": {"w": ([0, 0, 0], 4)}}, sw.StructureError, ["'w'", "(2,)"]),
        ({"bounds": [(0, 1)]}, sw.PathError, ["bounds=", "dict"]),
        ({"bounds": {"aa": (0, 1)}}, sw.PathError, ["'aa'", "'a'"]),
        ({"bounds": {"w": (0, 1.5)}}, sw.OptionError, ["w[1] starts at 2", "(0, 1.5)"]),
        ({"bounds": {"*": (5, 6)}}, sw.OptionError, ["a starts", "Also outside: b, w[0], w[1]"]),
        ({"bounds": {"a": (2, 3)}, "fixed": "a"}, sw.OptionError, ["a starts at 1"]),
        ({"bounds": {"b": (2, 4)}, "tied": {"b": "a"}}, sw.OptionError, ["b, which follows a,"]),
        ({"bounds": {"a": (0, 1), "b": (1, 4)}, "tied": {"b": "a"}}, sw.OptionError, ["a, b are"]),
        ({"bounds": {"b": (0, 9)}, "tied": {"b": lambda m: m.a}}, sw.PathError, ["computes b"]),
    ],
)
def test_bad_bounds(options, error, words):
    with raises(error, *words):
        sw.Parameters(Bag(a=1.0, b=3.0, w=np.array([1.0, 2.0]), n=3), **options)


def test_a_pattern_that_takes_in_a_computed_number_checks_its_start():
    def make(factor):
        tied = {"b.x": lambda m: factor * m.a.x}
        return sw.Parameters(Pair(Bag(x=1.0), Bag(x=5.0)), tied=tied, bounds={"*.x": (0, None)})

    assert make(2).bounds.tolist() == [[0, INF]]
    with raises(sw.OptionError, "b.x, which follows a function, starts at -2"):
        make(-2)


def test_a_nan_start_is_outside_and_fixed_data_under_a_bare_wildcard_is_not():
    with raises(sw.OptionError, "a starts at nan"):
        sw.Parameters(Pair(np.nan, 1.0), bounds={"*": (0, None)})
    p = sw.Parameters(Pair(1.0, -np.ones(3)), free="a", bounds={"**": (0, None)})
    assert p.bounds.tolist() == [[0, INF]]


@both_ways
def test_unconstrained_is_the_inverse_of_itself(to_array):
    p = of_each_kind()
    q = p.unconstrained()
    assert isinstance(q, sw.Parameters) and q.unconstrained() is q
    assert (q.names, q.size, np.isinf(q.bounds).all()) == (p.names, p.size, True)
    assert_close(leaves(q.unravel(to_array(q.ravel()))), p.ravel())
    vectors = np.random.default_rng(0).normal(size=(2, 3, 5))
    np.testing.assert_allclose(q.ravel(q.unravel(to_array(vectors))), vectors, atol=1e-5)
    assert q.ravel()[2] == 9


def test_on_the_host_it_keeps_every_digit_near_a_bound_at_zero():
    model = [1e-200, -1e-30, 1e-18, -1e-18, 1e12]
    bounds = dict(enumerate([(0, None), (None, 0), (0, 1), (-1, 0), (0, None)]))
    q = sw.Parameters(model, bounds=bounds).unconstrained()
    np.testing.assert_allclose(q.unravel(q.ravel()), model, rtol=1e-13)


@both_ways
@pytest.mark.parametrize("kind", [float, np.float32, np.float16])
def test_any_vector_lands_inside_also_after_rounding(to_array, kind):
    p = sw.Parameters(
        jax.tree.map(kind, of_each_kind().unravel(of_each_kind().ravel())), bounds=KINDS
    )
    q = p.unconstrained()
    vectors = np.outer([-6e4, -700, -40, -17, 0, 17, 40, 700, 6e4], np.ones(5))
    values = np.asarray(p.ravel(q.unravel(to_array(vectors))), float)
    assert ((p.bounds[:, 0] <= values) & (values <= p.bounds[:, 1])).all()
    assert (np.diff(values, axis=0) >= 0).all()
    assert np.isfinite(q.ravel(q.unravel(to_array(vectors)))).all()


@pytest.mark.parametrize("extreme", [-1e30, -1e3, 0.0, 1e3, 1e30])
def test_gradients_are_finite_at_both_extremes(extreme):
    q = of_each_kind().unconstrained()
    vector = jnp.full(5, extreme)
    assert np.isfinite(jax.grad(lambda v: sum(leaves(q.unravel(v))))(vector)).all()
    assert np.isfinite(jax.grad(q.log_jacobian)(vector)).all()
    assert np.isfinite(q.log_jacobian(vector)) and np.isfinite(q.log_jacobian(np.asarray(vector)))


def test_log_jacobian_is_that_of_unravel():
    p = of_each_kind()
    q, vectors = (
        p.unconstrained(),
        np.random.default_rng(1).normal(size=(4, 5)) * [[0], [1], [2], [3]],
    )
    jacobians = jax.vmap(jax.jacobian(lambda v: p.ravel(q.unravel(v))))(vectors)
    expected = np.linalg.slogdet(jacobians)[1]
    for computed in (q.log_jacobian(vectors), jax.jit(q.log_jacobian)(vectors)):
        np.testing.assert_allclose(computed, expected, atol=1e-4)
    assert p.log_jacobian(vectors).tolist() == p.log_jacobian(jnp.ones((4, 5))).tolist() == [0] * 4
    assert p.log_jacobian(vectors[0]) == sw.Parameters([1.0]).unconstrained().log_jacobian([2]) == 0
    with raises(sw.StructureError, "log_jacobian", "5 entries"):
        p.log_jacobian(np.ones(4))


def test_ravel_has_a_gradient():
    q = of_each_kind().unconstrained()
    assert_close(jax.jacobian(lambda v: q.ravel(q.unravel(v)))(jnp.ones(5)), np.eye(5))


def test_ravel_refuses_a_value_outside_or_gives_nan_under_a_trace():
    q = sw.Parameters(Pair(1.0, 1.0), bounds={"b": (0, 2)}).unconstrained()
    with raises(sw.OptionError, "b is 3", "(0, 2)"):
        q.ravel(Pair(1.0, 3.0))
    assert np.isnan(jax.jit(q.ravel)(Pair(1.0, 3.0))).tolist() == [False, True]


def test_a_start_on_a_bound_warns_that_it_could_never_leave():
    q = sw.Parameters(Pair(1.0, 0.0), bounds={"*": (0, None)}).unconstrained()
    for ravel in (q.ravel, lambda: q.ravel(Pair(1.0, 0.0))):
        [message] = warnings_of(ravel)
        assert message.startswith("b would start on a bound")
    assert np.isfinite(q.ravel(Pair(0.0, 1.0))).all()


def test_bounds_too_far_away_for_the_precision_warn():
    [message] = warnings_of(
        sw.Parameters(Pair(1.0, 1.0), bounds={"b": (-1e30, 1e30)}).unconstrained
    )
    assert "from b that in float64" in message
    q = sw.Parameters(Pair(1.0, 1.0), bounds={"a": (0, 1e30), "b": (-1e6, 1e6)}).unconstrained()
    assert_close(leaves(q.unravel(q.ravel())), [1, 1])
    messages = warnings_of(lambda: q.unravel(jnp.asarray(q.ravel())))
    assert ["from b that in float32" in m for m in messages] == [True] * (jnp.ones(1).itemsize == 4)


def test_the_program_does_not_grow_with_the_number_of_bounds():
    def operations(count):
        bounds = {n: [(0, None), (None, 2), (0, 2)][n % 3] for n in range(0, 2 * count, 2)}
        q = sw.Parameters([1.0] * 81, bounds=bounds).unconstrained()
        return [len(jax.make_jaxpr(f)(q.ravel()).eqns) for f in (q.unravel, q.log_jacobian)]

    assert operations(3) == operations(40)


def test_columns_still_come_straight_from_the_buffer():
    def operations(count):
        parts = [Pair(1.0 + n, 2.0) for n in range(count)]
        tied = {"[0].b": lambda m: 2 * m[1].b}
        q = sw.Parameters(parts, tied=tied, bounds={"*.a": (0, None)}).unconstrained()
        total = jax.jit(lambda v: sw.sum_parts(lambda part: part.a * part.b, q.unravel(v)))
        assert_close(total(q.ravel()), count * (count + 1) + 2)
        return total.lower(q.ravel()).as_text().count("stablehlo.")

    assert operations(300) < operations(20) + 40


def test_made_under_a_trace():
    def unravelled(model):
        q = sw.Parameters(model, fixed="b", bounds={"a": (0, None), "b": (0, 1)}).unconstrained()
        return q.unravel(q.ravel())

    assert_close(leaves(jax.jit(unravelled)(Pair(2.0, 0.5))), [2, 0.5])
