"""`Parameters.report`: its numbers, and how it shows them."""

import html.parser
import math

import jax.numpy as jnp
import numpy as np
import pytest
from support import Bag, Pair, both_ways, raises

import sapwood as sw


class Line:
    def __init__(self, flux, fwhm):
        self.flux, self.fwhm = flux, fwhm
        self.height, self.edges, self.memo = flux / math.sqrt(fwhm), (-fwhm, fwhm), {}


def doublet():
    model = Bag(a=line(1.0, 1.0), b=line(0.0, 1.0), sky=0.25)
    tied = {"b.flux": lambda m: m.a.flux / 3, "b.fwhm": "a.fwhm"}
    return sw.Parameters(model, fixed="sky", tied=tied, bounds={"a": (0, None), "a.fwhm": (0, 9)})


def line(flux, fwhm):
    return sw.register_model(Line(flux, fwhm), derived=True)


BEST, COVARIANCE = np.array([6.0, 4.0]), np.array([[0.09, 0.03], [0.03, 0.04]])
HEIGHT_SLOPES = np.array([1 / 2, -6 / 16])
HEIGHT_ERROR = math.sqrt(HEIGHT_SLOPES @ COVARIANCE @ HEIGHT_SLOPES)
EXPECTED = {
    "a.flux": ("free", 6, 0.3),
    "a.fwhm": ("free", 4, 0.2),
    "b.flux": ("tied", 2, 0.1),
    "b.fwhm": ("tied", 4, 0.2),
    "sky": ("fixed", 0.25, 0),
    "a.edges[0]": ("derived", -4, 0.2),
    "a.edges[1]": ("derived", 4, 0.2),
    "a.height": ("derived", 3, HEIGHT_ERROR),
    "b.edges[0]": ("derived", -4, 0.2),
    "b.edges[1]": ("derived", 4, 0.2),
    "b.height": ("derived", 1, HEIGHT_ERROR / 3),
}


def assert_expected(report, tolerance):
    assert list(report) == list(EXPECTED)
    for name, (role, value, error) in EXPECTED.items():
        row = report[name]
        assert (row.name, row.role, row.on_bound) == (name, role, False)
        np.testing.assert_allclose([row.value, row.error], [value, error], rtol=tolerance)


def test_errors_go_through_ties_and_derived_values():
    p = doublet()
    assert_expected(p.report(BEST, COVARIANCE), 1e-8)
    assert_expected(p.report(jnp.asarray(BEST), jnp.asarray(COVARIANCE)), 1e-6)
    assert [(row.error, row.interval) for row in p.report(BEST).values()] == [(None, None)] * 11
    for name, row in p.report(BEST).items():
        assert sw.get(p.unravel(BEST), name) == row.value


def test_errors_go_through_the_transform():
    p = doublet()
    q = p.unconstrained()
    to_free = lambda vector: q.ravel(p.unravel(vector))
    slopes = np.diag((to_free(BEST + 1e-5) - to_free(BEST - 1e-5)) / 2e-5)
    assert_expected(q.report(to_free(BEST), slopes @ COVARIANCE @ slopes), 1e-7)


@both_ways
def test_a_chain_gives_medians_deviations_and_intervals(to_array):
    p = doublet()
    q = p.unconstrained()
    chain = np.random.default_rng(0).multivariate_normal(BEST, COVARIANCE, (2, 150))
    heights = chain[..., 0] / np.sqrt(chain[..., 1]) / 3
    for report in (p.report(to_array(chain)), q.report(to_array(q.ravel(p.unravel(chain))))):
        _, _, value, error, interval, _ = report["b.height"]
        expected = [np.median(heights), heights.std(ddof=1), *np.percentile(heights, [16, 84])]
        np.testing.assert_allclose([value, error, *interval], expected, rtol=1e-5)
        assert report["sky"][2:5] == (0.25, 0, (0.25, 0.25))
        assert "16%" in str(report) and "of 300 samples" in str(report)


@pytest.mark.parametrize(
    ("start", "error", "function", "slope", "tolerance"),
    [
        (2459000.5, 1e-3, lambda x: math.sin(x - 2459000.5), 1, 1e-5),
        (3e-18, 1e-19, math.log, 1 / 3e-18, 1e-8),
        (1e-13, 1.0, lambda x: 1 + x, 1, 1e-8),
        (0.5, 100.0, math.log, 2, 1e-5),
        (2.0, 0.01, lambda x: jnp.exp(jnp.float32(x)), math.exp(2), 1e-2),
        (np.float32(2), 0.01, lambda x: x**2, 4, 1e-2),
    ],
)
def test_errors_at_any_scale_and_precision(start, error, function, slope, tolerance):
    p = sw.Parameters(Pair(start, 0.0), tied={"b": lambda m: function(m.a)})
    assert p.report(p.ravel(), [[error**2]])["b"].error == pytest.approx(
        slope * error, tolerance, 0
    )


def test_a_function_is_not_tried_beyond_a_bound():
    tied = {"b": lambda m: m.a + math.sqrt(m.a) ** 5}
    p = sw.Parameters(Pair(1.0, 0.0), tied=tied, bounds={"a": (0, None)})
    assert p.report([0.0], [[4.0]])["b"].error == pytest.approx(2)


def test_an_unknown_variance_spoils_only_what_depends_on_it():
    report = doublet().report(BEST, [[0.09, np.inf], [np.inf, np.inf]])
    assert report["b.flux"].error == pytest.approx(0.1)
    assert report["a.fwhm"].error == np.inf and math.isnan(report["a.height"].error)
    assert "nan" in str(report)


@pytest.mark.parametrize(
    ("value", "error", "is_marked"),
    [
        (0, None, True),
        (1e-10, 0.1, True),
        (5, 0.1, True),
        (1e-7, 1e-9, False),
        (0.01, None, False),
        (0.049, 0.1, True),
        (0.051, 0.1, False),
        (4, 30, True),
    ],
)
def test_a_value_on_a_bound_is_marked(value, error, is_marked):
    p = sw.Parameters(Pair(1.0, 1.0), tied={"b": "a"}, bounds={"a": (0, 5)})
    report = p.report([value], error and [[error**2]])
    assert report["a"].on_bound is report["b"].on_bound is is_marked
    assert (f"ON ITS {'UPPER' if value > 1 else 'LOWER'} BOUND" in str(report)) is is_marked


def test_a_free_value_that_has_left_its_bounds_is_marked():
    p = sw.Parameters(Pair(0.5, 0.5), bounds={"a": (0, 1)})
    assert "OUTSIDE ITS BOUNDS; bounds (0, 1)" in str(p.report([2.0, 2.0], np.eye(2) * 9))


def test_the_text_is_aligned_with_the_digits_that_the_errors_justify():
    values = {"a": 6563.28149, "b": -0.0004, "c": 3.14159e-17, "d": 123456789.0, "e": 0.1 + 0.2}
    p = sw.Parameters(values | {"f": np.ones(50)}, fixed=["e", "f"], bounds={"a": (0, 1e4)})
    assert str(p.report(p.ravel(), np.diag([0.0312, 0.0998, 2.5e-19, 4321]) ** 2)) == (
        "name  role   value              error         note\n"
        "a     free        6563.281         0.031      bounds (0, 10000)\n"
        "b     free           0.00          0.10\n"
        "c     free           3.142e-17     0.025e-17\n"
        "d     free   123456800          4300\n"
        "e     fixed          0.3\n"
        "f     fixed                                   50 numbers\n"
        "4 free, 0 tied, 51 fixed, 0 derived. Errors are from the covariance."
    )


def test_a_row_says_what_its_bare_number_leaves_out():
    p = sw.Parameters(Pair(1.0, np.ma.masked_less([0.0, 1.0], 1)), fixed="b")
    assert "b[0]  fixed  0      has a mask" in str(p.report([1.0]))


def test_users_text_stays_text_in_html():
    class Cells(html.parser.HTMLParser):
        tags, texts = set(), []
        handle_starttag = lambda self, tag, _: self.tags.add(tag)
        handle_data = lambda self, text: self.texts.append(text)

    key = "<script>alert(1)</script> & $x$"
    p = sw.Parameters({key: 1.0, "b": 1.0}, tied={"b": f"[{key!r}]"})
    Cells().feed(p.report([2.0], [[1.0]])._repr_html_())
    assert Cells.tags == {"div", "table", "thead", "tbody", "tr", "th", "td", "p"}
    assert {f"[{key!r}]", f"= [{key!r}]"} <= set(Cells.texts)


def test_a_long_report_is_cut_short_and_keeps_every_row():
    p = sw.Parameters({"image": np.ones((1000, 1000))})
    report = p.report(np.arange(1e6))
    assert (len(report), report["image[999, 998]"].value) == (10**6, 999_998)
    assert "... and 999,500 more numbers" in str(report)
    assert "0 free" in str(sw.Parameters({}).report([], np.empty((0, 0))))


@pytest.mark.parametrize("name", ["a.flx", "a", "a.edges[2]", "a.flux[0]", "a.flux.real", 0])
def test_an_unknown_row(name):
    report = doublet().report(BEST)
    assert name not in report and report.get(name) is None
    with raises(sw.PathError, f"no row {name!r}", "'a.flux'" if name == "a.flx" else ""):
        report[name]


@pytest.mark.parametrize(
    ("vector", "covariance", "error", "words"),
    [
        (BEST, np.eye(3), sw.StructureError, ["(3, 3)", "(2, 2)", "a.flux, a.fwhm"]),
        (BEST, [0.1, 0.1], sw.StructureError, ["(2,)", "np.diag"]),
        (BEST, "wide", sw.StructureError, ["'wide'"]),
        (BEST, np.diag([1, -1]), sw.OptionError, ["negative variance for a.fwhm"]),
        (BEST, np.linalg.cholesky(COVARIANCE), sw.OptionError, ["symmetric for a.flux, a.fwhm"]),
        (np.ones((5, 2)), COVARIANCE, sw.OptionError, ["chain", "(5, 2)"]),
        (np.ones((1, 2)), None, sw.StructureError, ["two samples"]),
        (np.ones(3), None, sw.StructureError, ["report", "2 entries"]),
    ],
)
def test_bad_input(vector, covariance, error, words):
    with raises(error, *words):
        doublet().report(vector, covariance)


def test_rows_that_are_not_in_the_model():
    computed = {"a / b": lambda m: m.a.flux / m.b.flux, "pair": lambda m: (m.a.height, m.a.fwhm**2)}
    report = doublet().report(BEST, COVARIANCE, computed=computed)
    assert list(report) == [*EXPECTED, "a / b", "pair[0]", "pair[1]"]
    assert report["a / b"][2:4] == pytest.approx((3, 0), abs=1e-15)
    np.testing.assert_allclose(report["pair[*]"].error, [HEIGHT_ERROR, 1.6], 1e-8)
    chain = doublet().report([[1.0, 1.0], [1.0, 2.0], [1.0, 3.0]], computed=computed)
    assert chain["pair[1]"].value == 4


@pytest.mark.parametrize(
    ("computed", "error", "words"),
    [
        ({"sky": lambda m: 1.0}, sw.OptionError, ["'sky'", "a row already"]),
        ({"x": "a.flux"}, sw.OptionError, ["'x'", "a function"]),
        ({"x": lambda m: "wide"}, sw.LeafError, ["'x'", "numbers"]),
    ],
)
def test_bad_computed_rows(computed, error, words):
    with raises(error, *words):
        doublet().report(BEST, computed=computed)


def test_a_wildcard_gives_the_columns_that_get_gives():
    shared = Bag(z=0.5)
    stars = [
        Bag(flux=float(n), at=np.array([n, -n], float), wave=1j * n, motion=shared)
        for n in range(12)
    ]
    p = sw.Parameters({"stars": stars, "lines": [line(1.0, 4.0), line(3.0, 9.0)]})
    errors = np.arange(1.0, 1 + p.size)
    report, model = p.report(p.ravel(), np.diag(errors**2)), p.unravel(p.ravel())
    for pattern in ("stars[*].flux", "**.flux", "stars[*].at", "*[*].at[-1]", "stars[*].motion.z",
                    "stars[*].wave.imag", "lines[*].height", "stars[-1].at[*]"):  # fmt: skip
        assert report[pattern].value.tolist() == sw.get(model, pattern).tolist()
    names = sw.paths(model, "stars[*].flux")
    assert report["stars[*].flux"].error.tolist() == [report[name].error for name in names]
    assert report["lines[*].height"].role == "derived" and "stars[*].flx" not in report


def test_an_error_beyond_the_last_digit_is_not_printed_as_zero():
    assert "1.0e-20" in str(sw.Parameters([1.0]).report([1.0], [[1e-40]]))


def test_values_by_name_must_be_in_the_order_of_a_bare_covariance():
    p, values = sw.Parameters(Pair(1.0, 2.0)), {"b": 2.0, "a": 1.0}
    with raises(sw.OptionError, "order b, a", "no labels"):
        p.report(values, np.eye(2))
    assert p.report(values)["a"].value == p.report(p.to_dict(values), np.eye(2))["a"].value == 1
