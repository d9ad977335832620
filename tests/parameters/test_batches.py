"""A `Parameters` as a pytree: an argument of `jit`, made under `vmap`, stacked, and reported."""

import copy
import gc
import math
import pickle
import weakref

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support import (
    Bag,
    Pair,
    assert_close,
    both_ways,
    class_with,
    leaves,
    raises,
    structure,
    through_jit,
)

import sapwood as sw

pytestmark = pytest.mark.device
set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh


@sw.register_model
class Line:
    def __init__(self, flux, centre, width, echo):
        self.flux, self.centre, self.width, self.echo = flux, centre, width, echo
        self.height = flux / width


def echo_of(line):
    return line.flux * line.width


def choose(start, room=2.0):
    bounds = {"centre": (start.centre - room, start.centre + 3 * room), "flux": (0, None)}
    return sw.Parameters(start, fixed="width", tied={"echo": echo_of}, bounds=bounds)


LINES = [Line(1.0 + n, 10.0 * n, 0.5 * (n + 1), 0.0) for n in range(4)]
WIDTHS = np.array([0.5, 1, 1.5, 2])
BEST = np.array([[2.0, 1], [3, 11], [4, 21], [5, 31]])
COVARIANCE = np.stack([np.diag([0.01, 0.04]) * (n + 1) ** 2 for n in range(4)])
STACKS = {
    "stack": lambda: sw.stack([choose(line) for line in LINES]),
    "vmap": lambda: jax.jit(jax.vmap(choose))(sw.stack(LINES)),
}
stacks = pytest.mark.parametrize("make", STACKS.values(), ids=STACKS)


def test_its_leaves_are_the_numbers_and_the_bounds():
    p = choose(LINES[1])
    assert sw.paths(p) == ["model.flux", "model.centre", "model.width", "model.echo", "bounds"]
    for each in (p, p.unconstrained()):
        twin = through_jit(each)
        assert (type(twin), twin.names, repr(twin)) == (type(each), p.names, repr(each))
        assert_close([twin.ravel(), *twin.bounds], [each.ravel(), *each.bounds])
    assert sw.update(p, {"model.width": 3.0}).unravel([2.0, 10.0]).echo == 6


def test_other_values_and_bounds_compile_nothing():
    traces = []

    @jax.jit
    def height(q):
        traces.append(q.names)
        return q.unravel(q.ravel()).height

    heights = [height(choose(line, room).unconstrained()) for line in LINES for room in (1.0, 2.0)]
    assert_close(heights, [2] * 8)
    assert len(traces) == 1


def test_other_choices_are_another_structure():
    model = {"b": 1.0, "a": 2.0, "c": 3.0}
    options = [{}, {"fixed": "a"}, {"fixed": "b"}, {"tied": {"a": "b"}}, {"tied": {"a": "c"}}]
    options += [{"tied": {"a": lambda m, n=n: n * m["b"]}} for n in (1, 2)]
    every = [sw.Parameters(model, **each) for each in options]
    every += [every[0].unconstrained(), sw.Parameters(dict(sorted(model.items())))]
    assert len(set(map(structure, every))) == len(every)
    assert list(through_jit(every[0]).unravel(np.ones(3))) == ["b", "a", "c"]


def test_a_shared_part_stays_one_through_jit():
    part = Bag(z=0.5)
    back = through_jit(sw.Parameters([part, part])).unravel([2.0])
    assert back[0] is back[1] and back[1].z == 2


def test_a_structure_holds_no_data_and_no_tracer():
    data = jnp.ones(5)
    watcher, kept = weakref.ref(data), structure(sw.Parameters(Pair(1.0, data), fixed="b"))
    del data
    gc.collect()
    assert watcher() is None and kept.num_leaves == 3
    with jax.checking_leaks():
        jax.jit(jax.vmap(lambda line: choose(line).unconstrained()))(sw.stack(LINES))


def test_gradients_reach_fixed_numbers_and_bounds():
    def total(p):
        line = p.unravel(jnp.zeros(2))
        return line.echo + line.centre

    slopes = jax.grad(total)(choose(LINES[0]).unconstrained())
    assert_close(sw.get(slopes, "model.width"), np.log(2))
    assert_close(sw.get(slopes, "bounds"), [[0.5, 0], [0.5, 0.5]])


@stacks
@both_ways
def test_a_stack_goes_row_by_row(make, to_array):
    p = make()
    assert (p.size, p.bounds.shape, p.bounds[3, 1].tolist()) == (2, (4, 2, 2), [28, 36])
    assert_close(p.ravel(), [[1, 0], [2, 10], [3, 20], [4, 30]])
    assert_close(p.unravel(to_array(BEST)).echo, BEST[:, 0] * WIDTHS)
    assert_close(p.unravel(to_array([2.0, 0.0])).height, 2 / WIDTHS)
    chains = p.unravel(to_array(np.stack([BEST] * 3, axis=1)))
    assert_close([chains.width[:, 2], chains.echo[:, 2]], [WIDTHS, BEST[:, 0] * WIDTHS])
    q, rows = p.unconstrained(), [choose(line).unconstrained() for line in LINES]
    assert_close(q.ravel(), [row.ravel() for row in rows])
    assert_close(
        q.unravel(to_array(BEST / 9)).centre, [r.unravel(v / 9).centre for r, v in zip(rows, BEST)]
    )
    assert_close(q.log_jacobian(to_array(BEST)), [r.log_jacobian(v) for r, v in zip(rows, BEST)])
    assert p.fill({"centre": 1}, 0).tolist() == [0, 1]
    assert sw.unstack(p)[2].unravel(BEST[2]).echo == 6
    with raises(sw.StructureError, "stack of the shape (4,)", "(3, 2)"):
        p.unravel(BEST[:3])


@stacks
def test_the_report_of_a_batch_is_that_of_each_fit(make):
    computed = {"root": lambda line: math.sqrt(line.flux * line.width)}
    for change in (lambda p: p, sw.Parameters.unconstrained):
        report = change(make()).report(BEST / 9, COVARIANCE, computed=computed)
        assert not report.failed.any() and "medians of 4 fits" in str(report)
        for row, line in enumerate(LINES):
            alone = change(choose(line)).report(BEST[row] / 9, COVARIANCE[row], computed=computed)
            for name, (_, role, value, error, _, on_bound) in alone.items():
                found = report[name]
                assert (found.role, found.on_bound[row]) == (role, on_bound)
                np.testing.assert_allclose(
                    [found.value[row], found.error[row]], [value, error], 1e-6
                )
    assert make().report(BEST)["echo"].error is None
    assert make().report(BEST)["*"].value.shape == (5, 4)


@stacks
def test_a_stack_takes_a_chain_for_each_fit(make):
    chains = BEST[:, np.newaxis] + np.random.default_rng(0).normal(0, 0.1, (4, 50, 2))
    row = make().report(chains)["echo"]
    assert_close(row.error, chains[..., 0].std(axis=1, ddof=1) * WIDTHS)
    assert_close(row.interval, np.percentile(chains[..., 0], [16, 84], axis=1) * WIDTHS)


def test_one_parameters_takes_a_batch_of_any_shape():
    p = sw.Parameters(Bag(a=1.0, b=0.0, data=np.arange(10.0**6)), "a", tied={"b": lambda m: m.a**2})
    best = np.arange(6000.0).reshape(2, 3000, 1)
    report = p.report(best, np.full((2, 3000, 1, 1), 0.01))
    assert_close(report["b"].error, 0.2 * best[..., 0])
    assert report["data[7]"].value.tolist() == [[7] * 3000] * 2
    assert p.report(np.empty((0, 1)), np.empty((0, 1, 1)))["b"].error.shape == (0,)


@pytest.mark.parametrize(
    ("flux", "room", "name"),
    [
        (-1.0, 2.0, "flux"),
        (np.nan, 2.0, "flux"),
        (1.0, -2.0, "centre"),
        (1.0, 0.0, "centre"),
        (1.0, np.nan, "centre"),
    ],
)
def test_one_bad_row_spoils_no_other(flux, room, name):
    def fit(start, room):
        p = choose(start, room)
        q = p.unconstrained()
        return p, p.ravel(), q.ravel(), q.unravel(jnp.zeros(2)).centre, q.log_jacobian(jnp.zeros(2))

    starts = sw.stack([LINES[0], Line(flux, 10.0, 1.0, 0.0), *LINES[2:]])
    p, *found = jax.jit(jax.vmap(fit))(starts, jnp.array([2.0, room, 2.0, 2.0]))
    _, *expected = jax.vmap(fit)(sw.stack(LINES), jnp.full(4, 2.0))
    for one, other in zip([*found, p.ravel()], [*expected, expected[0]]):
        assert np.isnan(one[1]).all()
        assert_close(np.delete(one, 1, 0), np.delete(other, 1, 0))
    report = p.report(BEST, COVARIANCE)
    assert report.failed.tolist() == np.isnan(report["height"].value).tolist() == [0, 1, 0, 0]
    assert_close(np.delete(report["height"].error, 1), [0.2] * 3)
    assert f"since {name} starts outside its bounds, or they leave no room: [1]." in str(report)
    for action in (sw.Parameters.ravel, sw.Parameters.unconstrained, lambda p: p.report(BEST[1])):
        with raises(sw.OptionError, name):
            action(sw.unstack(p)[1])


def test_what_is_known_to_be_wrong_is_refused_under_a_trace():
    def made(x, **bounds):
        return sw.Parameters(Pair(x, 5.0), bounds={"a": (x - 1, None)} | bounds).unconstrained()

    with raises(sw.OptionError, "b starts at 5"):
        jax.vmap(lambda x: made(x, b=(x, 4)))(jnp.ones(2))
    with raises(sw.OptionError, "'b'", "NaN"):
        jax.vmap(lambda x: made(x, b=(x, np.nan)))(jnp.ones(2))


def test_traced_bounds_of_followers_narrow_their_leaders():
    def bounds(x):
        given = {"a": (x - 5, 9), "w": ((x - 1, None), x + jnp.array([4, 2])), "c": [x - 3, x + 3]}
        return sw.Parameters(Bag(a=x, w=np.zeros(2), c=x), tied={"w": "a"}, bounds=given).bounds

    assert jax.vmap(bounds)(jnp.array([1.0, 8.0])).tolist() == [
        [[0, 3], [-2, 4]],
        [[7, 9], [5, 11]],
    ]


def test_a_function_of_an_arrays_other_entries_under_vmap():
    def last(shares):
        p = sw.Parameters(shares, tied={"[2]": lambda w: 1 - w[:2].sum()}, bounds={"*": (0, 1)})
        return p.unravel(p.ravel())[2]

    found = jax.vmap(last)(jnp.array([[0.25, 0.5, 0], [0.75, 0.5, 0]]))
    assert found[0] == 0.25 and np.isnan(found[1])


def test_the_report_says_why_each_fit_failed():
    p = sw.Parameters(Bag(a=1.0, c=1.0, b=1.0), tied={"b": lambda m: math.sqrt(m.a)})
    best, covariance = np.full((5, 2), 4.0), np.stack([np.eye(2)] * 5)
    best[1], best[2, 0], covariance[3, 0, 0] = np.nan, -1, -1
    report = p.report(best, covariance)
    assert report.failed.tolist() == [0, 1, 1, 1, 0]
    np.testing.assert_allclose(report["b"].value, [2, np.nan, np.nan, 2, 2])
    np.testing.assert_allclose(report["b"].error, [0.25, np.nan, np.nan, np.nan, 0.25])
    lines = str(report).splitlines()[-3:]
    assert lines[0] == "Failed, since the vector is not finite: [1]."
    assert "ValueError" in lines[1] and lines[1].endswith("[2].")
    assert lines[2] == "Failed, since the covariance is not valid: [3]."
    assert p.report(best * np.nan, covariance).failed.all()
    with pytest.raises(AttributeError, match="typo"):
        p.report(best, covariance, computed={"x": lambda m: m.typo})


def test_fits_that_all_failed_still_have_every_row():
    report = STACKS["vmap"]().report(
        BEST * np.nan, COVARIANCE, computed={"twice": lambda m: 2 * m.flux}
    )
    assert np.isnan([report["height"].value, report["twice"].error]).all()


def test_a_number_tied_to_a_fixed_one_keeps_its_digits():
    model = {"depth": 1.0, "t0": 2459000.123456, "t1": 0.0, "more": np.zeros(2)}
    p = sw.Parameters(model, fixed="t0", tied={"t1": "t0", "more": "t0"})
    offsets = lambda v: [p.unravel(v)[key] - 2459000 for key in ("t1", "more")]
    assert_close(np.hstack(jax.jit(offsets)(p.ravel())), [0.123456] * 3)
    assert p.unravel(jnp.ones((3, 1)))["t1"].tolist() == [2459000.123456] * 3


@stacks
@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda x: pickle.loads(cloudpickle.dumps(x))])
def test_a_stack_and_its_report_pickle(make, twin_of):
    for p in (make(), make().unconstrained()):
        report, twin = p.report(BEST, COVARIANCE), twin_of(p)
        assert twin.bounds.tolist() == p.bounds.tolist()
        for other in (twin.report(BEST, COVARIANCE), twin_of(report)):
            assert str(other) == str(report)
            assert other["echo"].error.tolist() == report["echo"].error.tolist()


def test_a_model_may_hold_the_parameters_of_another_fit():
    holder = Bag(x=1.0, inner=choose(LINES[0]))
    p = sw.Parameters(holder)
    assert p.names == ["x"] and p.unravel([2.0]).inner.unravel(BEST[0]).echo == 1
    assert jax.jit(lambda bag: bag.inner.unravel(BEST[0]).echo)(holder) == 1


def test_a_held_one_may_be_static():
    holder = sw.register_model(class_with("x, p", "self.x, self.p = x, p"), static="p")
    model = holder(1.0, choose(LINES[0]))
    assert sw.paths(model) == ["x"] and through_jit(model).p is model.p


def test_the_other_tools_take_it():
    p = choose(LINES[0])
    sw.check([p, choose(LINES[1]).unconstrained()])
    assert sw.jit(lambda p: p.unravel(p.ravel()).echo)(sw.pack(p).unpack()) == 0.5
    mixed = sw.stack([sw.Parameters([x]) for x in (1.0, np.float64(2))])
    assert mixed.ravel().tolist() == [[1], [2]]
    with raises(sw.StructureError, "Pickle it whole"):
        pickle.dumps(structure(p))


def test_a_function_that_closed_over_a_tracer_is_refused_afterwards():
    make = lambda x: sw.Parameters(Pair(x, 0.0), tied={"b": lambda m: m.a * x})
    with raises(sw.LeafError, "for b uses a value from a transform", "fixed="):
        jax.jit(jax.vmap(make))(jnp.ones(2)).unravel(np.ones(1))


def sharded(function, *arrays):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(AxisType.Explicit,), devices=jax.devices()[:2])
    arrays = jax.device_put(arrays, NamedSharding(mesh, PartitionSpec("d")))
    with set_mesh(mesh):
        return function(*arrays)


def symbolic(function, *arrays):
    arrays = list(map(jnp.asarray, arrays))
    types = export.symbolic_args_specs(arrays, ["n, ..."] * len(arrays))
    return export.export(jax.jit(function))(*types).call(*arrays)


def strict(function, *arrays):
    with jax.numpy_rank_promotion("raise"):
        return function(*map(jnp.asarray, arrays))


WAYS = {"symbolic": symbolic, "strict": strict, "strict jit": lambda f, *a: strict(jax.jit(f), *a)}
if jax.device_count() > 1 and jax.__version_info__ >= (
    0,
    10,
):  # 0.6.2 gathers from no sharded array.
    WAYS |= {"sharded": sharded, "sharded jit": lambda f, *arrays: sharded(jax.jit(f), *arrays)}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize(
    "change", [lambda p: p, sw.Parameters.unconstrained], ids=["bounded", "open"]
)
def test_batches_may_be_sharded_symbolic_or_strict_about_ranks(way, change):
    model = Bag(line=LINES[0], w=np.array([0.5, 0.25]), copy=0.0)
    tied = {"line.echo": lambda m: echo_of(m.line), "copy": "w[1]"}
    bounds = {"**.flux": (0, None), "**.echo": (0, 99), "w[0]": (-9, 9), "**.centre": (-1, 50)}
    p = change(sw.Parameters(model, fixed=["w[1]", "**.width"], tied=tied, bounds=bounds))
    vectors = np.linspace(0.5, 2, 12).reshape(4, 3)

    def work(vectors, covariances):
        row = p.report(vectors, covariances)["line.height"]
        chain = p.report(vectors)["line.echo"]
        mapped = jax.vmap(p.log_jacobian)(vectors), jax.vmap(p.unravel)(vectors).line.echo
        return leaves(p.unravel(vectors)), p.log_jacobian(vectors), mapped, row[2:4], chain[2:5]

    arguments = vectors, np.stack([np.eye(3)] * 4)
    for found, expected in zip(
        leaves(way(work, *arguments)), leaves(work(*arguments)), strict=True
    ):
        assert_close(found, expected)


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_so_may_the_starts(way):
    def fit(flux, centre):
        q = choose(Line(flux, centre, 0.5, 0.0)).unconstrained()
        return q, q.ravel()

    def work(flux, centre, covariances):
        q, best = jax.vmap(fit)(flux, centre)
        return q.unravel(best).echo, q.log_jacobian(best), q.report(best, covariances)["echo"][2:4]

    arguments = *BEST.T, COVARIANCE
    for found, expected in zip(
        leaves(way(work, *arguments)), leaves(work(*arguments)), strict=True
    ):
        assert_close(found, expected)
