"""Each reported error, held against float64 autodiff of the same arithmetic written by hand."""

import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Bag, Pair, class_with, watched

import sapwood as sw
from sapwood import _compat
from sapwood._parameters.values import Values

pytestmark = pytest.mark.device

LIBRARIES = {
    "jax": jnp,
    "numpy": np,
    "math": types.SimpleNamespace(**vars(math), arctan2=math.atan2),
}
FORMULAS = [  # Each takes numbers of about 1, and a library.
    lambda xp, a, b: a * b,
    lambda xp, a, b: a / b,
    lambda xp, a, b: a + 3 * b,
    lambda xp, a, b: xp.hypot(a, 2 * b),
    lambda xp, a, b: xp.sqrt(a) * xp.exp(b / 3),
    lambda xp, a, b: 2 + xp.log(a) * xp.sin(b),
    lambda xp, a, b: xp.arctan2(a, b),
]


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    with _compat.X64(request.param):
        yield request.param


def random_problem(rng, library):
    """Three free numbers, a copy, a chain of two functions, and a derived value."""
    units = (10.0 ** rng.uniform(-30, 30, 6)).tolist()
    picks = [FORMULAS[n] for n in rng.integers(len(FORMULAS), size=4)]
    kinds = [[float, np.float64, np.float32, jnp.float32][n] for n in rng.integers(4, size=3)]

    def rules(xp):
        return (
            lambda a, b: units[3] * picks[0](xp, a / units[0], b / units[1]),
            lambda first, c: units[4] * picks[1](xp, first / units[3], c / units[2]),
            lambda second, a: units[5] * picks[2](xp, second / units[4], a / units[0]),
            lambda derived, copy: picks[3](xp, derived / units[5], copy / units[1]),
        )

    first, second, derive, last = rules(LIBRARIES[library])
    body = "self.x, self.y, self.z = x, y, derive(x, y)"
    part = sw.register_model(class_with("x, y", body, derive=derive), derived="z")
    starts = (rng.uniform(1, 2, 3) * units[:3]).tolist()
    a, b, c = (kind(start) for kind, start in zip(kinds, starts))
    model = Bag(a=a, b=b, c=c, copy=0.0, first=0.0, part=part(units[4], starts[0]))
    tied = {
        "part.x": lambda m: second(m.first, m.c),
        "first": lambda m: first(m.a, m.copy),
        "copy": "b",
        "part.y": "a",
    }
    sides = [(0, None), (0.5, 3), (-3, 4), (None, None), (0, 1e3)]
    pairs = [sides[n] for n in rng.integers(len(sides), size=3)]
    pairs = [tuple(x and x * unit for x in pair) for pair, unit in zip(pairs, units)]
    p = sw.Parameters(model, tied=tied, bounds=dict(zip("abc", pairs)))

    def by_hand(vector):
        (a, b, c), (first, second, derive, last) = vector, rules(jnp)
        x = second(first(a, b), c)
        return jnp.stack([a, b, c, b, first(a, b), x, a, derive(x, a), last(derive(x, a), b)])

    return p, pairs, {"last": lambda m: last(m.part.z, m.copy)}, by_hand


def bounded_by_hand(u, low, high):
    if high is None:
        return u if low is None else low + jnp.logaddexp(0.0, u)
    return low + (high - low) * jax.nn.sigmoid(u)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("seed", range(8))
def test_against_autodiff(x64, library, seed):
    rng = np.random.default_rng([seed, len(library), x64])
    p, pairs, computed, by_hand = random_problem(rng, library)
    root = rng.normal(size=(3, 6))
    correlations = np.corrcoef(root)
    shares = 10.0 ** rng.uniform(-12, -2, 3) if seed % 2 else np.full(3, 10.0 ** -(12 - seed))
    to_values = lambda u: [bounded_by_hand(x, *pair) for x, pair in zip(u, pairs)]
    for each, change in ((p, lambda vector: vector), (p.unconstrained(), to_values)):
        best = np.asarray(each.ravel(), float)
        covariance = correlations * np.outer(*[abs(best) * shares] * 2)
        report = each.report(best, covariance, computed=computed)
        with _compat.X64(True):
            values = np.asarray(by_hand(change(best)))
            slopes = np.asarray(jax.jacfwd(lambda u: by_hand(change(u)))(best.copy()))
        expected = np.sqrt(np.diag(slopes @ covariance @ slopes.T))
        _, _, found, errors, *_ = zip(*report.values())
        np.testing.assert_allclose(found, values, 1e-10)
        # Where an entry's effects cancel, what is left has the rounding of the larger terms.
        terms = abs(values) * max(expected[:3] / values[:3])
        precision = 1e-12 if library == "jax" else 1e-7
        assert (abs(errors - expected) <= precision * (100 * expected + terms)).all()


def error_of(function, x, error, **others):
    p = sw.Parameters(Bag(x=x, y=0.0, **others), tied={"y": lambda m: function(m.x)})
    return p.report(p.ravel(), np.eye(p.size) * error**2)["y"].error


@pytest.mark.parametrize(
    ("function", "x", "error", "slope"),
    [
        (lambda x: 6562.8 * jnp.exp(x), 1e-4, 3e-6, 6562.8 * math.exp(1e-4)),
        (lambda x: 5000.0 + jnp.abs(x), 0.01, 1e-9, 1),
        (lambda x: jnp.hypot(100.0, x), 1.0, 0.03, 1 / math.hypot(100, 1)),
        (lambda x: 2459000.123456 + float(x), 0.01, 1e-12, 1),
        (lambda x: 1e12 + float(x), 0.01, 1e-9, 1),
        (lambda x: float(5000.0 + jnp.abs(x)), 3.0, 1e-6, 1),
        (lambda x: float(np.float32(x)) ** 2, 2.0, 1e-9, 4),
        (lambda x: np.sin(4 * np.pi * (x - 2459000)), 2459000.0, 1e-4, 4 * np.pi),
        (lambda x: np.degrees(np.arctan2(x, -0.4)), 0.0, 0.02, np.degrees(2.5)),
        (lambda x: np.degrees(np.arctan2(x, -0.4)), -1e-12, 0.02, np.degrees(2.5)),
        (lambda x: float(x) % 1, 3.0, 0.1, 1),
        (lambda x: max(float(x), 5.0), 1.0, 0.1, 0),
        (lambda x: math.cos(x), 0.0, 0.1, 0),
        (lambda x: math.exp(-(x**2) / 2e-60), 1e-30, 1e-32, math.exp(-0.5) * 1e30),
        (lambda x: 1e200 * x, 1.0, 1e-3, 1e200),
        (lambda x: jnp.where(x > 0, x, jnp.sqrt(-x)), 2.0, 0.1, 1),
        (lambda x: math.log(x) if isinstance(x, float) else 0.0, 2.0, 0.1, 0.5),
        (lambda x: jax.lax.while_loop(lambda v: v < 9, lambda v: 2 * v, x), 3.0, 0.1, 4),
    ],
)
def test_hard_slopes(x64, function, x, error, slope):
    found = error_of(function, x, error, unrelated=np.ones(2, np.float16))
    assert found == pytest.approx(slope * error, 2e-3, 0)


def test_a_result_in_float32_does_not_spoil_what_reads_it():
    tied = {"time": lambda m: jnp.add(2459000.0, m.x), "wave": lambda m: jnp.sin(m.time - 2459000)}
    report = sw.Parameters(Bag(x=0.1, time=0.0, wave=0.0), tied=tied).report([0.1], [[1e-12]])
    assert report["time"].value == 2459000.1
    assert report["wave"][2:4] == pytest.approx((math.sin(0.1), 1e-6 * math.cos(0.1)), 1e-8)


@pytest.mark.parametrize("is_compiled_first", [False, True])
@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["plain", "jit"])
def test_a_functions_own_tables_work_before_and_after(wrap, is_compiled_first, capfd):
    knots, heights = np.array([0.0, 1.0, 2.0]), np.array([0.0, 0.3, 0.9])
    function = wrap(lambda x: jnp.interp(x, knots, heights) + (x * heights).sum() + 1e6)
    p = sw.Parameters(Pair(1.5, 0.0), tied={"b": lambda m: function(m.a)})
    compiled = jax.jit(p.unravel)
    if is_compiled_first:
        compiled(p.ravel())
    assert p.report([1.5], [[1e-12]])["b"].error == pytest.approx(1.8e-6, 1e-6)
    assert compiled(p.ravel()).b == jax.jit(lambda v: p.unravel(v).b)(p.ravel())
    assert not capfd.readouterr().err


@pytest.mark.parametrize("xp", [np, jnp])
def test_arrays_complex_numbers_and_functions_that_read_their_own_array(xp):
    tied = {"w[2]": lambda m: 1 - m.w[:2].sum(), "z": lambda m: xp.exp(1j * m.w[2]) * m.gain}
    p = sw.Parameters(Bag(w=np.full(4, 0.25), gain=2 + 0j, z=0j), fixed="w[3]", tied=tied)
    report = p.report(p.ravel(), np.diag([0.09, 0.16, 0, 0.01]))
    expected = [0.5, 0, math.sin(0.5) * math.sqrt(1.01), math.cos(0.5) * math.sqrt(1.01)]
    found = [report[name].error for name in ("w[2]", "w[3]", "z.real", "z.imag")]
    np.testing.assert_allclose(found, expected, 1e-6)


@pytest.mark.parametrize("order", ["forward", "backward", "shuffled"])
@pytest.mark.parametrize("scale", [lambda x: x, float], ids=["traceable", "not"])
def test_work_grows_with_the_ties_and_not_with_their_square(order, scale, monkeypatch):
    """This counts the functions' calls and the whole models that are built. It times nothing."""

    def work(count):
        steps = list(range(1, count))[:: -1 if order == "backward" else 1]
        steps = (
            np.random.default_rng(0).permutation(steps).tolist() if order == "shuffled" else steps
        )
        function, calls = watched(lambda model, n: scale(model[n - 1].a) + 1)
        tied = {f"[{n}].a": lambda model, n=n: function(model, n) for n in steps}
        built.clear()
        p = sw.Parameters([Pair(0.0, 1.0) for _ in range(count)], tied=tied)
        report = p.report(p.ravel(), np.eye(p.size))
        assert report[f"[{count - 1}].a"][2:4] == pytest.approx((count - 1, 1))
        return len(calls), len(built)

    built, model_of = [], Values.model
    monkeypatch.setattr(Values, "model", lambda *args: built.append(1) or model_of(*args))
    (few_calls, few_models), (calls, models) = work(200), work(800)
    assert calls < 5.5 * few_calls and models < 2 * few_models
