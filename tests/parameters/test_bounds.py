"""`bounds=`, `unconstrained` and `log_jacobian`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
from support import Bag, Gaussian, Pair, assert_close, both_ways, leaves, raises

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
        ({"bounds": {"b": (2, 4)}, "tied": {"b": "a"}}, sw.OptionError, ["a (with b) st"]),
        ({"bounds": {"a": (0, 1), "b": (1, 4)}, "tied": {"b": "a"}}, sw.OptionError, ["(with b)"]),
        (
            {"bounds": {"b": (2, 9)}, "tied": {"b": lambda m: m.a}},
            sw.OptionError,
            ["b starts at 1"],
        ),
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
    with raises(sw.OptionError, "b.x starts at -2"):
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


@pytest.mark.parametrize("bounds", [(0, None), (None, 0), (0, 1), (-1, 0), (0, 50), (1e-10, 10)])
@pytest.mark.parametrize("method", ["lm", "trf", "BFGS"])
def test_a_start_on_a_bound_still_fits(bounds, method):
    start = bounds[0] if bounds[1] != 0 else 0
    truth = 0.4 if bounds[1] != 0 else -0.4
    q = sw.Parameters([float(start)], bounds={0: bounds}).unconstrained()
    misfit = lambda vector: [(q.unravel(vector)[0] - truth) / 0.1]
    if method == "BFGS":
        best = scipy.optimize.minimize(lambda v: misfit(v)[0] ** 2, q.ravel(), method=method).x
    else:
        best = scipy.optimize.least_squares(misfit, q.ravel(), method=method).x
    assert q.unravel(best)[0] == pytest.approx(truth, 1e-4)


def test_only_the_start_is_moved_off_its_bound():
    q = sw.Parameters(Pair(1.0, 0.0), bounds={"*": (0, None)}).unconstrained()
    for vector in (q.ravel(), q.ravel(Pair(1.0, 0.0)), jax.jit(q.ravel)(Pair(1.0, 0.0))):
        assert_close(leaves(q.unravel(vector)), [1, 0.01])
    assert 0 < q.unravel(q.ravel(Pair(0.0, 1.0))).a < 1e-30


@pytest.mark.parametrize("start", [0.7, 0.6, 1.1, -3.3, 0.0, 2459000.123, 1e-20])
@pytest.mark.parametrize("share", [0.3, 0.45, 7.1])
def test_a_start_midway_is_exactly_zero(start, share):
    room = share * min(abs(start) or 1, 1)
    q = sw.Parameters([start], bounds={0: (start - room, start + room)}).unconstrained()
    assert q.ravel().tolist() == [0] and q.unravel(q.ravel())[0] == pytest.approx(start, 1e-14)

    def traced(x):
        return sw.Parameters([x], bounds={0: (x - room, x + room)}).unconstrained().ravel()

    if abs(start) < 10:
        assert jax.jit(traced)(start).tolist() == [0]


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("start", [1e-30, -1e-17, 1e-9, 1e-3, 0.0, 0.9])
@pytest.mark.parametrize(
    "bounds", [(-1, 1), (-1e30, 1e30), (-1, 3), (None, 1), (-1e9, None), (-1e-3, 1e30), (-1e20, 2)]
)
def test_half_of_a_starts_digits_are_kept_or_it_is_refused(is_compiled, start, bounds):
    half = np.finfo(jnp.ones(1).dtype if is_compiled else float).eps ** 0.5
    try:
        q = sw.Parameters({"flux": start}, bounds={"flux": bounds}).unconstrained()
        found = (jax.jit(q.unravel) if is_compiled else q.unravel)(q.ravel())["flux"]
    except sw.OptionError as error:
        assert "flux starts at" in str(error) and "half of its digits" in str(error)
        assert bounds != (-1, 1) and (start, bounds) != (0.9, (-1, 3))
    else:
        assert abs(found - start) <= 4 * half * (abs(start) or 1)


def test_the_map_is_the_one_that_stored_chains_were_made_with():
    bounds = [(2, None), (None, -0.1), (-3, 0.1), (0.1, 7), (-1, 1), (-2, 3)]
    q = sw.Parameters([2.5, -1.0] + [0.1] * 4, bounds=dict(enumerate(bounds))).unconstrained()
    u = np.linspace(-30, 30, 41)
    expected = [2 + np.logaddexp(0, u), -0.1 - np.logaddexp(0, -u)]
    expected += [low + (high - low) * scipy.special.expit(u) for low, high in bounds[2:]]
    np.testing.assert_allclose(q.unravel(np.outer(u, np.ones(6))), expected, 1e-14, 1e-15)


@both_ways
def test_a_few_bounds_among_many_entries(to_array):
    q = sw.Parameters(Pair(np.ones(2000), 0.25), bounds={"a[7]": (0, None), "b": (0, 1)})
    q, vectors = q.unconstrained(), to_array(np.zeros((2, 2001)))
    back = q.unravel(vectors)
    assert_close([back.a[1, 6], back.a[1, 7], back.b[1]], [0, np.log(2), 0.5])
    assert_close(q.log_jacobian(vectors), [np.log(1 / 8)] * 2)
    assert_close(q.unravel(to_array(q.ravel())).b, 0.25)


def test_an_array_gives_a_bound_to_each_match():
    stars = [
        Bag(x=10.0, at=(1.0, 2.0)),
        Bag(x=20.0, at=np.array([3.0, 4.0])),
        Bag(x=30.0, at=[5.0, 6.0]),
    ]
    x, at = sw.get(stars, "[*].x"), sw.get(stars, "[*].at")

    def lows(pattern, low):
        bounds = sw.Parameters(stars, bounds={pattern: (low, None)}).bounds[:, 0]
        return bounds[np.isfinite(bounds)].tolist()

    assert lows("[*].x", x - 2) == [8, 18, 28]
    assert lows("[*].at", at - 1) == [0, 1, 2, 3, 4, 5]
    assert lows("[*].at[1]", at[:, 1]) == [2, 4, 6]
    assert lows("[*].at", (0, 1)) == [0, 1] * 3
    assert lows("[*].at", at[:, :1]) == [1, 1, 3, 3, 5, 5]
    with raises(sw.StructureError, "3 matches", "(3, 1) for each match"):
        lows("[*].at", at[:, 0])
    assert sw.Parameters(stars, free="[*].x").fill({"[*].x": x}, 0).tolist() == [10, 20, 30]


def shares():
    model, tied = {"a": 0.3, "b": 0.3, "c": 0.4}, {"c": lambda m: 1 - m["a"] - m["b"]}
    return sw.Parameters(model, tied=tied, bounds={"*": (0, 1)})


@both_ways
def test_a_bound_on_a_computed_number_holds(to_array):
    p, points = shares(), np.array([[0.3, 0.3], [0.7, 0.5]])
    q = p.unconstrained()
    vectors = q.ravel(p.unravel(points))
    assert p.log_jacobian(to_array(points)).tolist() == [0, -INF]
    for log_jacobian in (q.log_jacobian, jax.jit(q.log_jacobian)):
        assert_close(log_jacobian(to_array(vectors)), [2 * np.log(0.21), -INF])
    for arguments in ([vectors[1]], [vectors[1], np.eye(2)], [vectors]):
        with raises(sw.OptionError, "c is computed to be -0.2", "(0, 1)"):
            q.report(*arguments)
    report = p.report(points, np.stack([np.eye(2)] * 2))
    assert report.failed.tolist() == [False, True] and "c is outside its bounds: [1]" in str(report)
    assert p.report([0.5, 0.5 + 1e-12], np.eye(2) * 1e-4)["c"].on_bound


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
