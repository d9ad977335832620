"""Ties that pair by wildcard or by name, ties that a function computes, and shared parts."""

import collections
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    Bag,
    Gaussian,
    Pair,
    Tuned,
    assert_close,
    both_ways,
    leaves,
    raises,
    watched,
)

import sapwood as sw

pytestmark = pytest.mark.device
Point = collections.namedtuple("Point", "x y")
Flipped = collections.namedtuple("Flipped", "y x")


def tied_up(model, tied, **options):
    p = sw.Parameters(model, tied=tied, **options)
    return p.unravel(p.ravel())


def doublet(strong):
    return Bag(weak=Bag(flux=0.0), strong=Bag(flux=strong))


@pytest.mark.parametrize(
    "tied",
    [
        {"*.*.weak.flux": "*.*.strong.flux"},
        {"**.weak": "**.strong"},
        {"*[*].weak.flux": "*[*].strong.flux"},
        {"*[0].weak": "*[0].strong", "*[-1].weak": "*[-1].strong"},
    ],
)
def test_wildcards_pair_up(tied):
    model = {"a": [doublet(1.0), doublet(2.0)], "b.c": [doublet(3.0), doublet(4.0)]}
    assert leaves(tied_up(model, tied)) == [1, 1, 2, 2, 3, 3, 4, 4]


def test_wildcards_within_names_elements_and_a_leader_with_fewer():
    model = Bag(z_red=1.0, z_blue=2.0, v_blue=0.0, v_red=0.0)
    assert leaves(tied_up(model, {"v_*": "z_*"})) == [1, 2, 2, 1]
    model = [np.array([0.0, n]) for n in (1, 2)]
    assert np.array(tied_up(model, {"[*][0]": "[*][1]"})).tolist() == [[1, 1], [2, 2]]
    model = [Bag(z=z, lines=[Bag(z=0.0), Bag(z=0.0)]) for z in (1.0, 2.0)]
    assert leaves(tied_up(model, {"*.lines[*].z": "*.z"})) == [1, 1, 1, 2, 2, 2]


def test_a_follower_without_a_leader_beside_it():
    model = Bag(a=doublet(1.0), b=doublet(2.0), c=Bag(weak=Bag(flux=0.0)))
    with raises(sw.PathError, "no leader for c.weak", "a.strong, b.strong"):
        sw.Parameters(model, tied={"*.weak": "*.strong"})
    del model.b
    with raises(sw.PathError, "no leader for c.weak", "write 'a.strong'"):
        sw.Parameters(model, tied={"*.weak": "*.strong"})
    assert leaves(tied_up(model, {"*.weak": "a.strong"})) == [1, 1, 1]


@both_ways
def test_a_scalar_leads_an_array(to_array):
    model = Bag(s=1.0, w=np.zeros((2, 2)), z=1j, waves=np.zeros(2, complex))
    p = sw.Parameters(model, tied={"w": "s", "waves": "z"})
    back = p.unravel(to_array([3.0, 4.0, 5.0]))
    assert (back.w.tolist(), back.waves.tolist()) == ([[3, 3], [3, 3]], [4 + 5j] * 2)
    with raises(sw.StructureError, "z is complex", "s is real"):
        sw.Parameters(model, tied={"z": "s"})


@pytest.mark.parametrize(
    ("follower", "expected"),
    [
        (Bag(y=0.0, x=0.0), [2, 1]),
        (Flipped(0.0, 0.0), [2, 1]),
        ({"x": 0.0, "y": 0.0}, [1, 2]),
        ([0.0, 0.0], [1, 2]),
    ],
)
def test_subtrees_pair_by_name(follower, expected):
    assert leaves(tied_up(Pair(Point(1.0, 2.0), follower), {"b": "a"}).b) == expected


@pytest.mark.parametrize(
    "follower", [Bag(x=0.0, z=0.0), Bag(x=0.0, y=None), Bag(x=0.0, y=0.0, z=0.0), (0.0, 0.0)]
)
def test_subtrees_with_other_names_are_refused(follower):
    with raises(sw.StructureError, "tie b to a", "by name", "a.x, a.y"):
        sw.Parameters(Pair(Bag(x=1.0, y=2.0), follower), tied={"b": "a"})


def test_one_number_leads_a_subtree_only_when_asked():
    with raises(sw.StructureError, "'b.*'"):
        sw.Parameters(Pair(1.0, (0.0, 0.0)), tied={"b": "a"})
    assert tied_up(Pair(1.0, (0.0, 0.0)), {"b.*": "a"}).b == (1, 1)


def chained():
    """Its ties are listed against the order in which they can be computed."""
    tied = {
        "e": lambda m: m.d / m.b + m.k,
        "d": "c",
        "c": lambda m: m.b * m.a,
        "b": lambda m: 2 * m.a,
    }
    return sw.Parameters(Bag(e=0.0, d=0.0, c=0.0, b=0.0, a=1.0, k=10.0), fixed="k", tied=tied)


@both_ways
def test_functions_build_on_each_other_in_any_order(to_array):
    p = chained()
    assert p.names == ["a"]
    assert leaves(p.unravel(to_array([3.0]))) == [13, 18, 18, 6, 3, 10]
    assert_close(p.unravel(to_array([[[3.0], [1.0]]])).e, [[13, 11]])
    assert p.unravel(to_array(np.empty((0, 1)))).e.shape == (0,)


def test_gradients_go_through_functions():
    p = chained()
    assert_close(
        jax.jit(jax.grad(lambda v: p.unravel(v).d + p.unravel(v).e))(jnp.array([3.0])), [13]
    )


@both_ways
def test_a_function_sees_one_model_even_in_a_batch(to_array):
    tied = {"w[2]": lambda m: 1 - m.w[:2].sum(), "top": lambda m: m.w.max()}
    p = sw.Parameters(Bag(top=0.0, w=np.full(3, 0.25)), tied=tied)
    stacked = p.unravel(to_array([[0.5, 0.25], [0.0, 0.25]]))
    assert (stacked.w[:, 2].tolist(), stacked.top.tolist()) == ([0.25, 0.75], [0.5, 0.75])


@both_ways
def test_a_function_may_give_an_array_a_complex_number_or_a_subtree(to_array):
    model = Bag(
        a=1.0, w=np.zeros(2), u=np.zeros(3), z=0j, g=Gaussian(), c=(0.0, 0.0), p=Point(0.0, 0.0)
    )
    tied = {
        "w": lambda m: (m.a, 2 * m.a),
        "u": lambda m: m.a,
        "z": lambda m: m.a + 1j * m.w[1],
        "g": lambda m: {"sigma": m.a, "centre": m.c},
        "c": lambda m: 2 * m.w,
        "p": lambda m: Flipped(m.a, 7.0),
    }
    back = sw.Parameters(model, tied=tied).unravel(to_array([3.0]))
    assert np.hstack(leaves(back)).tolist() == [3, 3, 6, 3, 3, 3, 3 + 6j, 6, 12, 3, 6, 12, 7, 3]


def test_a_function_leads_every_match_that_no_later_tie_takes():
    model = Bag(a=1.0, x1=0.0, x2=0.0, x3=np.zeros(2), y=0.0)
    tied = {"x*": lambda m: 2 * m.a, "x1": "a", "y": lambda m: 1 / 0, "y*": "x2"}
    assert np.hstack(leaves(tied_up(model, tied))).tolist() == [1, 1, 2, 2, 2, 2]


@pytest.mark.parametrize(
    "run", [lambda f, v: f(np.array(v)), lambda f, v: jax.jit(f)(jnp.array(v))]
)
@pytest.mark.parametrize("start", [[0.0] * 4, np.zeros(4)], ids=["list", "array"])
def test_a_branch_that_is_not_taken_at_the_start(run, start):
    tied = {
        1: lambda m: jnp.where(m[0] > 1, m[2], 0.0),
        2: lambda m: jnp.where(m[0] > 1, m[3], 0.0),
        3: lambda m: 5 * m[0],
    }
    p = sw.Parameters(start, tied=tied)
    assert list(run(p.unravel, [2.0])) == [2, 10, 10, 10]
    assert_close(jax.grad(lambda v: p.unravel(v)[1])(jnp.array([2.0])), [5])


@pytest.mark.parametrize("seed", range(6))
def test_random_ties_against_substitution(seed):
    rng = random.Random(seed)
    order = rng.sample(range(8), 8)
    get = lambda m, n: m["w"][n] if n < 4 else m["s"][n - 4]
    name = lambda n: f"w[{n}]" if n < 4 else f"s[{n - 4}]"
    expected, tied = {order[0]: 0.5, order[1]: 0.5}, {}
    for count, n in enumerate(order[2:], 2):
        one, other = rng.sample(order[:count], 2)
        is_copy = rng.random() < 0.3
        function = lambda m, one=one, other=other: get(m, one) * get(m, other) + 0.25
        tied[name(n)] = name(one) if is_copy else function
        expected[n] = expected[one] if is_copy else expected[one] * expected[other] + 0.25
    tied = dict(rng.sample(list(tied.items()), len(tied)))
    p = sw.Parameters({"w": np.zeros(4), "s": [0.0] * 4}, tied=tied)
    for unravel in (p.unravel, jax.jit(p.unravel)):
        back = unravel(np.full(2, 0.5))
        assert_close([get(back, n) for n in order], [expected[n] for n in order])


def test_a_function_may_read_a_derived_value_beside_its_own_follower():
    class Line:
        def __init__(self, fwhm, flux):
            if flux < 0:
                raise ValueError("negative")
            self.fwhm, self.flux, self.sigma, self.height = fwhm, flux, fwhm / 2, flux / fwhm

    line = sw.register_model(Line(1.0, 1.0), derived=True)
    back = sw.Parameters(line, tied={"flux": lambda m: 6 * m.sigma}).unravel([4.0])
    assert (back.flux, back.height) == (12, 3)
    with raises(sw.PathError, "derived", "lambda m: sapwood.get(m, 'sigma')"):
        sw.Parameters(line, tied={"flux": "sigma"})
    assert tied_up(line, {"flux": lambda m: sw.get(m, "sigma")}).flux == 0.5


def test_a_function_never_sees_a_stale_value_that_it_reads():
    tied = {"c": lambda m: math.sqrt(m.b - m.a), "b": lambda m: 2 * m.a}
    assert sw.Parameters(Bag(a=1.0, b=0.0, c=math.nan), tied=tied).unravel([9.0]).c == 3


def test_in_a_large_model_each_function_sees_the_results_before_it():
    class Group:
        def __init__(self, parts):
            self.parts, self.total = parts, sum(part.a for part in parts)

    model = {
        "group": sw.register_model(Group([Pair(1.0, 0.0) for _ in range(100)])),
        "point": Point(0.0, (None, 0.0)),
        "table": collections.defaultdict(float, y=0.0, x=5.0),
        "last": 0.0,
    }
    tied = {
        "point.y[1]": lambda m: m["group"].total,
        "group.parts[3].a": lambda m: 2 * m["group"].parts[2].a,
        "table.y": lambda m: m["point"].y[1] + 1,
        "last": lambda m: next(iter(m["table"].values())),
    }
    p = sw.Parameters(model, tied=tied)
    assert p.unravel(2 * p.ravel())["last"] == 203


def test_one_function_is_called_once():
    function, calls = watched(lambda m: 2 * m.a)
    p = sw.Parameters(Pair(1.0, [0.0, 0.0]), tied={"b[*]": function})
    calls.clear()
    assert (p.unravel([2.0]).b, len(calls)) == ([4, 4], 1)


@pytest.mark.parametrize(
    ("tied", "error", "words"),
    [
        ({"a": lambda m: m.a + 1}, sw.StructureError, ["cycle: a -> a"]),
        ({"a": lambda m: m.b, "b": lambda m: m.a}, sw.StructureError, ["cycle: a -> b -> a"]),
        ({"a": lambda m: m.b / 2, "b": "a"}, sw.StructureError, ["cycle: a (with b) -> a"]),
        ({"a": lambda m: max(m.b, 5), "b": lambda m: min(m.a, -5)}, sw.StructureError, ["cycle"]),
        (
            {"c": lambda m: m.a, "a": lambda m: 1 / m.b, "b": lambda m: 1 / m.a},
            sw.StructureError,
            ["cycle: a -> b -> a"],
        ),
        ({"w[0]": lambda m: m.w.sum()}, sw.StructureError, ["cycle: w[0] -> w[0]"]),
        ({"a": lambda m: m.b, "b": lambda m: m.typo}, sw.OptionError, ["for b fails", "typo"]),
        ({"a": lambda: 1.0}, sw.OptionError, ["for a fails", "whole model"]),
        ({"a": lambda m: random.random()}, sw.OptionError, ["for a", "from call to call"]),
        ({"a": lambda m: None}, sw.LeafError, ["for a gave None"]),
        ({"a": lambda m: 1j}, sw.LeafError, ["for a", "real"]),
        ({"a": lambda m: m.w}, sw.StructureError, ["for a", "(2,)"]),
        ({"t": lambda m: (1.0, 2.0, 3.0)}, sw.StructureError, ["tie t to its function", "[2]"]),
        ({"a": 2.0}, sw.PathError, ["'a'", "fixed="]),
    ],
)
def test_bad_functions(tied, error, words):
    with raises(error, *words):
        sw.Parameters(Bag(a=0.0, b=0.0, c=0.0, w=np.ones(2), t=(0.0, 0.0)), tied=tied)


def test_a_cycle_in_a_branch_is_refused_when_it_is_taken():
    tied = {"b": lambda m: jnp.where(m.a > 1, m.c + 1, 0.0), "c": lambda m: m.b + 1}
    p = sw.Parameters(Bag(a=0.0, b=0.0, c=0.0), tied=tied)
    assert p.unravel([0.5]).c == 1
    with raises(sw.StructureError, "cycle", "b", "c"):
        p.unravel([2.0])
    under_trace = p.unravel(jnp.array([[0.5], [2.0]]))
    assert under_trace.c[0] == 1 and np.isnan([under_trace.b[1], under_trace.c[1]]).all()


def test_a_function_that_fails_later_is_named():
    p = sw.Parameters(Pair(1.0, 1.0), tied={"b": lambda m: math.sqrt(m.a)})
    with pytest.raises(ValueError, match="function that b is tied to"):
        p.unravel([-1.0])
    with raises(sw.LeafError, "for b cannot take tracers", "jax.numpy"):
        jax.jit(p.unravel)(p.ravel())


@pytest.mark.parametrize("traced", ["model", "closure", "neither"])
def test_functions_of_a_parameters_that_is_made_under_a_trace(traced):
    def last(x, cyclic=False):
        model = Bag(a=x if traced == "model" else 3.0, b=0.0, c=0.0, d=1.0)
        factor = x if traced == "closure" else 3.0
        tied = {"c": lambda m: jnp.square(m.b), "b": lambda m: factor * m.a * m.d}
        if cyclic:
            tied["d"] = lambda m: m.c
        return sw.Parameters(model, fixed="a", tied=tied).unravel(np.ones(1 - cyclic)).c

    assert jax.jit(jax.value_and_grad(last))(3.0) == (81, 0 if traced == "neither" else 54)
    with raises(sw.StructureError, "cycle", "c -> b -> d"):
        jax.jit(lambda x: last(x, cyclic=True))(3.0)


def nine_lines():
    motion = Bag(z=0.1, inner={"b": 1.0, "a": 2.0})
    return {"red": [Pair(float(n), motion) for n in range(9)], "also": motion.inner}


@both_ways
def test_a_shared_part_is_one_set_of_parameters_and_one_object(to_array):
    p = sw.Parameters(nine_lines(), fixed="red[*].a", shared=True)
    assert p.names == ["also.a", "also.b", "red[0].b.z"]
    for vector in ([3.0, 4.0, 0.5], [[3.0, 4.0, 0.5]]):
        back = p.unravel(to_array(vector))
        assert len({id(line.b) for line in back["red"]}) == 1
        assert back["red"][8].b.inner is back["also"]
        assert (list(back), list(back["also"])) == (["red", "also"], ["b", "a"])
        assert_close(p.ravel(back), vector)
    assert p.unravel(p.ravel())["also"] is not p.unravel(p.ravel())["also"]


def test_gradients_of_a_shared_part_add_up():
    p = sw.Parameters(nine_lines(), free="**.z", shared=True)
    total = lambda v: sw.sum_parts(lambda line: line.a * line.b.z, p.unravel(v)["red"])
    assert jax.jit(jax.grad(total))(p.ravel()).tolist() == [36]


def test_any_path_of_a_shared_part_reaches_it():
    p = sw.Parameters(
        nine_lines(),
        free=["red[3].b", "red[5].a"],
        fixed="red[4].b.inner.a",
        tied={"red[5].b.inner.b": "red[5].a", "red[7].b": "red[0].b"},
        bounds={"red[6].b.z": (0, 1)},
        shared=True,
    )
    assert (p.names, p.bounds[0].tolist()) == (["red[0].b.z", "red[5].a"], [0, 1])
    assert p.fill({"red[8].b.z": 1}, 0).tolist() == [1, 0]
    assert p.unravel([0.5, 7.0])["also"] == {"a": 2, "b": 7}


def test_parts_are_shared_unless_asked():
    assert sw.Parameters(nine_lines()).names == sw.Parameters(nine_lines(), shared=True).names
    p = sw.Parameters(nine_lines(), shared=False)
    first, second, *_ = p.unravel(p.ravel())["red"]
    assert p.size == 38 and first.b is not second.b
    with raises(sw.OptionError, "shared=", "tied="):
        sw.Parameters(nine_lines(), shared="red")


@pytest.mark.parametrize("part", [Tuned(0.1), Point(0.1, 0.2)])
def test_a_frozen_part_at_two_paths_is_refused_until_shared_says_which_is_meant(part):
    model = Pair(part, part)
    with raises(sw.StructureError, "both a and b", "shared=True", "shared=False"):
        sw.Parameters(model)
    sizes = [sw.Parameters(model, **each).size for each in ({"shared": True}, {"tied": {"b": "a"}})]
    assert sizes == [sw.Parameters(model, shared=False).size / 2] * 2


def test_an_array_at_two_paths_is_two_values_and_shared_cannot_join_it():
    model = Pair(*[np.ones(2)] * 2)
    assert sw.Parameters(model).size == 4
    with raises(sw.StructureError, "tied={'b': 'a'}"):
        sw.Parameters(model, shared=True)
    assert sw.Parameters(model, shared=True, tied={"b": "a"}).size == 2
