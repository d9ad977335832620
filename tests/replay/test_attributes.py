"""With no option, a changed model has the attributes that its constructor would give."""

import copy
import dataclasses
import functools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.interpolate
from numpy.random import default_rng
from support import (
    Bag,
    assert_close,
    assert_same_tree,
    class_with,
    leaves,
    options_in,
    raises,
    rebuilt,
    structure,
)

import sapwood as sw


class Sersic:
    def __init__(self, x=1.0, index=4.0):
        self.x, self.index = x, index


def made(signature, body, *args, **kwargs):
    names = {"scipy": scipy, "functools": functools, "random": random, "default_rng": default_rng}
    return class_with(signature, body, Sersic, Bag=Bag, **names)(*args, **kwargs)


@pytest.mark.parametrize(
    ("signature", "body", "home"),
    [
        ("x", "self.x, self.y = x, 2 * x", "x"),
        ("x", "self._x, self.y = x, (x, [x + 1], {'k': x * x})", "_x"),
        ("x", "self.y, self.A = 2 * x, x", "A"),
        ("x", "self.x = self.y = x", "x"),
        ("x", "self.x = np.asarray(x)\nself.y = self.x * np.arange(3)", "x"),
        ("x", "self.x, self.y = x, int(x)", "x"),
        ("x", "self.x, self.y = x, f'{x:.0f}'", "x"),
        ("x", "self.x, self.y = x, x > 150", "x"),
        ("x", "self.x, self.y = x, x < 0", "x"),
        ("x", "self.x, self.y = x, max(x, 200.0)", "x"),
        ("x", "self.x, self.y = x, np.arange(int(abs(x)))", "x"),
        ("x, zero=25.0", "self.x, self.y = x, zero - x", "x"),
        ("x, n=3", "self.x, self.order, self.y = x, n, x**n", "x"),
        ("x, y=None", "self.x, self.y = x, x / 10 if y is None else y", "x"),
        ("x, y=0.0", "self.x, self.y = x, y or x / 10", "x"),
        ("x, **kwargs", "self.x, self.y = x, 2 * x\nvars(self).update(kwargs)", "x"),
        ("x, /", "self.x, self.y = x, 2 * x", "x"),
    ],
)
def test_what_follows_an_argument_is_made_again(signature, body, home):
    model = sw.register_model(made(signature, body, 2.5))
    assert sw.paths(model) == [home]
    for x in (3.75, 300.0, -1.5):
        np.testing.assert_equal(sw.update(model, {home: x}).y, type(model)(x).y)


@pytest.mark.parametrize(
    ("signature", "body", "args", "changes", "expected"),
    [
        ("a, b", "self.a, self.b, self.y = a, b, a * b", (0.0, 0.0), {"a": 2.0, "b": 3.0}, 6),
        ("c", "self.u, self.v = c\nself.y = c[0] * c[1]", ((1.0, 2.0),), {"u": 3.0}, 6),
        ("a, b", "self.c, self.y = (a, b), a * b", (1.0, 2.0), {"c[0]": 3.0}, 6),
        ("a", "self.p, self.y = Bag(k=a), 2 * a", (1.0,), {"p.k": 3.0}, 6),
        ("p", "self.p, self.y = p, 2 * p.k", (Bag(k=1.0),), {"p.k": 3.0}, 6),
        ("w", "self.W, self.y = w, w.sum()", (np.ones((2, 2)),), {"W[0, 0]": 3.0}, 6),
        ("n", "self.n, self.y = n, n.mean()", (np.array([1, 3]),), {"n[0]": 9}, 6),
        ("*xs", "self.all, self.y = list(xs), sum(xs)", (1.0, 2.0), {"all[0]": 4.0}, 6),
        ("a, **k", "super().__init__(a, **k)\nself.y = a * self.index", (1.0,), {"index": 6.0}, 6),
        (
            "a, **k",
            "self.b = k.get('z', 1.0)\nself.a, self.y = a, a * self.b",
            (2.0,),
            {"b": 3.0},
            6,
        ),
        ("a, n", "self.a, self.n, self.y = a, n, 2 * n", (1.0, 1), {"n": 3}, 6),
        ("w", "self.w, self.y = w, len(w)", (np.ones(2),), {"w": np.ones(6)}, 6),
        ("a", "self.a, self.y = a, 2 * a", (1,), {"a": 3.0}, 6),
    ],
)
def test_arguments_in_other_places(signature, body, args, changes, expected):
    assert sw.update(sw.register_model(made(signature, body, *args)), changes).y == expected


@pytest.mark.parametrize(
    "body",
    [
        "self.f = lambda: 2 * x",
        "self.f = lambda: 2 * self.x",
        "self.f = functools.partial(jnp.multiply, 2, x)",
        "self.f = self.double",
        "self.f = jax.jit(self.double)",
        "self.f = Bag(call=self.double).call",
    ],
)
def test_stored_methods_and_closures(body):
    methods = "def double(self): return 2 * self.x"
    cls = class_with("x", f"self.x = x\n{body}", methods=methods, functools=functools, Bag=Bag)
    model = sw.register_model(cls(1.0))
    assert sw.update(model, {"x": 3.0}).f() == 6
    assert jax.jit(jax.grad(lambda m: m.f()))(model).x == 2


def test_a_stored_method_belongs_to_the_rebuilt_instance_even_if_its_sizes_are_dropped():
    body = "self.w, self.f, self.g = np.ones((n, m)), self.total, lambda: self.w.sum()"
    model = sw.register_model(
        class_with("n, m", body, methods="def total(self): return self.w.sum()")(1, 2)
    )
    new = rebuilt(model)
    assert new.f.__self__ is new
    new.w = np.ones(5)
    assert new.f() == new.g() == 5


def test_a_spline_and_a_part_that_holds_an_argument():
    body = "self.x, self.p = x, p\nself.f = scipy.interpolate.CubicSpline([0, 1], [0, x])"
    model = made("x, p", f"{body}\nself.outer = Bag(inner=p, k=2 * x)", 1.0, Bag(z=1.0))
    new = sw.update(sw.register_model(model), {"x": 4.0})
    assert (new.f(0.5), new.outer.k) == (2, 8) and new.outer.inner is new.p


def test_code_that_looks_through_its_own_dict_finds_derived_parts():
    methods = "def total(self): return sum(p.k for p in vars(self).values() if isinstance(p, Bag))"
    body = "self.x, self.a, self.b = x, Bag(k=x * x), Bag(k=2 * x)"
    model = sw.register_model(class_with("x", body, methods=methods, Bag=Bag)(1.0))
    assert jax.grad(type(model).total)(model).x == 4


def test_a_constructor_that_asks_for_what_it_has_yet_to_set():
    cls = type(sw.register_model(made("x", "self.x = x\nself.y = getattr(self, 'y', 1) + x", 1.0)))
    assert cls(2.0).y == 3


def test_a_setting_may_choose_the_branch_that_computes():
    cls = sw.register_model(
        class_with("x, how", "self.x, self.how = x, how\nself.y = 2 * x if how == 'on' else 1.0")
    )
    for n in range(20):
        assert sw.update(cls(1.0, f"off {n}"), {"x": 3.0}).y == 1
    assert jax.grad(lambda m: m.y)(cls(1.0, "on")).x == 2


def test_one_optional_argument_may_be_filled_in_from_another():
    body = "self.r, self.h = r, h or r / 10\nself.w = w or 2 * self.h"
    cls = sw.register_model(class_with("r, h=None, w=None", body))
    assert [sw.paths(cls(1.0, *each)) for each in ([], [3.0], [None, 3.0])] == [
        ["r"],
        ["r", "h"],
        ["r", "w"],
    ]
    assert sw.update(cls(1.0, 3.0), {"h": 4.0}).w == 8


@pytest.mark.parametrize("fwhm", ["fwhm or 2 * sigma", "2 * sigma if sigma else fwhm"])
def test_two_that_are_filled_in_from_each_other_are_refused_until_one_is_derived(fwhm):
    body = f"self.sigma, self.fwhm = sigma or fwhm / 2, {fwhm}"
    model = class_with("sigma=None, fwhm=None", body)(fwhm=4.0)
    with raises(sw.DeclarationError, "each other", "derived="):
        sw.register_model(model)
    assert sw.update(sw.register_model(model, derived="sigma"), {"fwhm": 6.0}).sigma == 3


def test_an_optional_argument_that_was_given_is_a_leaf():
    cls = sw.register_model(
        class_with("r, h=None", "self.r, self.h = r, r / 10 if h is None else h")
    )
    given, left_out = cls(2.0, 1.0), cls(2.0)
    assert (sw.paths(given), sw.paths(left_out)) == (["r", "h"], ["r"])
    assert sw.update(given, {"r": 5.0}).h == 1
    assert structure(jax.tree.map(jnp.zeros_like, given)) == structure(copy.deepcopy(given))


@pytest.mark.parametrize(
    ("body", "paths"),
    [
        ("self.log_x = np.log(x)", ["log_x"]),
        ("self.x = math.radians(x)", ["x"]),
        ("self.x, self.w = x, x * np.random.normal(size=2)", ["x", "w"]),
        ("self.x, self.w = x, x * random.Random(1).random()", ["x", "w"]),
        ("self.x, self.w = x, x * default_rng(0).normal(size=2)", ["x", "w"]),
        ("self.x, self.w = x, x * np.random.RandomState(0).randn(2)", ["x", "w"]),
        ("self.x, self.w = x, x * jax.random.normal(jax.random.key(0), (2,))", ["x", "w"]),
    ],
)
def test_the_only_trace_of_an_argument_and_a_random_draw_are_free_leaves(body, paths):
    model = sw.register_model(made("x", body, 2.0))
    assert sw.paths(model) == paths
    assert sw.Parameters(model).size == sum(map(np.size, leaves(model)))


@pytest.mark.parametrize(
    ("signature", "body", "args"),
    [
        ("n, m", "self.w, self.b = np.ones((n, m)) / n, 0.0", (2, 3)),
        (
            "n, key, p=0.1",
            "self.p, self.w = p, jax.random.normal(key, (n,))",
            (2, jax.random.key(1)),
        ),
        ("n, rng, p=0.1", "self.p, self.w = p, p * rng.normal(size=n)", (2, default_rng(1))),
        ("sizes", "self.w = [np.zeros(n) for n in sizes]", ([2, 3],)),
        ("config", "self.w, self.b = np.zeros(config.n), np.ones(1)", (Bag(n=2),)),
    ],
)
def test_layers_that_make_their_own_weights(signature, body, args):
    layer = sw.register_model(made(signature, body, *args))
    trained = jax.tree.map(lambda x: x + 1, layer)
    layer.w = trained.w
    assert_same_tree(rebuilt(layer).w, trained.w)
    assert sw.Parameters(layer).size == sum(map(np.size, leaves(layer)))


@pytest.mark.parametrize(
    ("signature", "body", "args", "words"),
    [
        ("fwhm", "self.s = fwhm / 2\nself.v = self.s**2", (1.0,), "s, v from fwhm"),
        ("fwhm=1.0", "self.s = fwhm / 2\nself.f = lambda: fwhm", (), "s, f from fwhm"),
        ("fwhm=None", "self.s, self.v = (fwhm or 1) / 2, (fwhm or 1) ** 2", (3.0,), "from fwhm"),
        ("amp, a", "self.amp, self.a = amp * math.gamma(a), a", (1.0, 2.5), "also changes with a"),
        ("amp, a", "self.amp, self.a = amp * a, a", (2.0, 1.0), "also changes with a"),
        ("a, amp=0.0", "self.a, self.y = a, amp * a", (2.0, 1.0), "all that it keeps of amp"),
        ("x, zero=25.0", "self.x, self.y = x, zero - x", (1.0, 20.0), "its arguments give 24.0"),
        ("x, n", "self.x, self.y = x, x * np.ones(n)", (1.0, 3), "depends on n"),
        ("x, on=False", "self.x, self.y = x, 2 * x if on else 1.0", (2.0, True), "on=True"),
        ("x, c", "self.x, self.y = x, c.scale * x", (1.0, Bag(scale=2.0)), "cannot be run again"),
    ],
)
def test_what_cannot_be_untangled_is_refused_and_the_option_settles_it(
    signature, body, args, words
):
    model = made(signature, body, *args)
    with raises(sw.DeclarationError, "Model.", words) as caught:
        sw.register_model(model)
    assert leaves(model) == [model]
    sw.register_model(type(model))
    with raises(sw.DeclarationError, words):
        leaves(model)
    sw.register_model(model, **options_in(caught.value))
    assert vars(rebuilt(model)).keys() == vars(model).keys()


def line():
    body = "self.x, self.p, self.y, self.t, self.q = x, p, x * p.k, x * np.ones(2), Bag(k=2 * x)"
    return sw.register_model(made("x, p", body, 2.0, Bag(k=1.0)))


@pytest.mark.parametrize(
    "edit", ["m.y = 9.0", "m.x = 9.0", "m.t[1] = 9", "m.q.k = 9.0", "m.p.k = 9.0"]
)
@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_an_assignment_is_noticed_by_the_next_flatten(edit, is_rebuilt):
    model = rebuilt(line()) if is_rebuilt else line()
    total = sw.jit(lambda m: m.x)
    assert model.y == total(model) == 2
    exec(edit, {"m": model})
    for enter in (leaves, total, sw.Parameters):
        with raises(sw.DeclarationError, "Model.", "dynamic=") as caught:
            enter(model)
    sw.register_model(model, **options_in(caught.value))
    assert (rebuilt(model).y, rebuilt(model).q.k) == (model.y, model.q.k)


def test_an_array_at_the_address_of_a_proven_one_is_not_taken_for_it():
    model = sw.register_model(made("x", "self.x, self.y = x, jnp.full(2, x)", 1.0))
    leaves(model)
    for n in range(2, 12):
        model.y = None
        model.y = jnp.full(2, float(n))
        with raises(sw.DeclarationError, "Model.y"):
            leaves(model)


@pytest.mark.parametrize("edit", ["m.y = m.x", "m.y = m.y + 1", "m.x = m.y + 1"])
def test_an_assignment_under_jit_is_refused_when_the_instance_is_returned(edit):
    model = sw.register_model(made("x", "self.x, self.y = x, 2 * x", 1.0))
    with raises(sw.DeclarationError, "Model.y", "under a transform"):
        jax.jit(lambda m: exec(edit, {"m": m}) or m)(model)
    assert jax.jit(type(model))(3.0).y == jax.jit(lambda m: (m.y, m)[1])(type(model)(3.0)).y == 6


def test_state_that_a_loop_assigns_is_kept():
    body = (
        "self.rate, self.half, self.w, self.loss, self.past = rate, rate / 2, np.zeros(2), 0.0, []"
    )
    model = sw.register_model(made("rate", body, 0.5))
    for _ in range(3):
        model.w, model.loss, model.best = model.w + model.half, model.loss + 1, model.w
        model.past.append(model.loss)
        model = jax.tree.map(np.asarray, model)
    assert (model.w[0], model.loss, model.best[0], model.past) == (0.75, 3, 0.5, [1, 2, 3])


@pytest.mark.parametrize("declare", [dataclasses.dataclass, sw.dataclass])
@pytest.mark.parametrize("slots", [False, True])
def test_an_init_false_field(declare, slots):
    @declare(frozen=True, slots=slots)
    class Disc:
        radius: float
        area: float = dataclasses.field(init=False)

        def __post_init__(self):
            object.__setattr__(self, "area", 3 * self.radius**2)

    disc = sw.register_model(Disc(2.0))
    assert (sw.paths(disc), jax.grad(lambda d: d.area)(disc).radius) == (["radius"], 12)
    assert sw.update(disc, {"radius": 1.0}) == Disc(1.0)
    assert sw.paths(sw.register_model(disc, dynamic="area")) == ["radius", "area"]


def test_the_fields_of_a_dataclass_are_held_to_the_same_rules():
    @sw.dataclass
    class Disc:
        radius: float
        height: float = None

        def __post_init__(self):
            self.height = self.height or self.radius / 10

    @sw.dataclass
    class Halo:
        amp: float
        alpha: float

        def __post_init__(self):
            self.amp *= self.alpha

    assert sw.update(Disc(1.0), {"radius": 5.0}).height == 0.5
    assert sw.update(Disc(1.0, 2.0), {"radius": 5.0}) == Disc(5.0, 2.0)
    with raises(sw.DeclarationError, "Halo.amp", "also changes with alpha") as caught:
        leaves(Halo(2.0, 3.0))
    assert leaves(sw.register_model(Halo(2.0, 3.0), **options_in(caught.value))) == [6, 3]


def test_the_edit_of_a_derived_part_whose_class_was_never_passed_is_noticed():
    model = made(
        "x, cls",
        "self.x, self.cls, self.p = x, cls, cls(2 * x)",
        1.0,
        class_with("k", "self.k = k"),
    )
    new = rebuilt(sw.register_model(model))
    new.p.k = 7.0
    with raises(sw.DeclarationError, "Model.p"):
        leaves(new)


def test_a_gradient_prints_although_the_constructor_would_reject_it():
    @sw.dataclass
    class Decay:
        tau: float
        rate: float = sw.field(init=False)

        def __post_init__(self):
            self.rate = 1 / math.sqrt(self.tau)

    assert repr(sw.update(Decay(2.0), {"tau": -1.0})).endswith("Decay(tau=-1.0)")


def test_many_instances_are_each_proven_and_their_sum_is_one_kind():
    cls = class_with(
        "x, name", "self.x, self.name, self.y = x, name, jnp.arcsinh(x) if name is None else x / 2"
    )
    parts = [cls(float(n), f"line {n}") for n in range(40)]
    parts[31].y = 0.0
    with raises(sw.DeclarationError, "[31]", "y is 0.0"):
        sw.register_model(parts)
    p = sw.Parameters(sw.register_model([cls(float(n), None) for n in range(20)]))
    total = lambda v: sw.sum_parts(lambda part: part.y, p.unravel(v))
    assert str(jax.make_jaxpr(total)(p.ravel())).count("= asinh") == 1
    assert_close(jax.jit(total)(p.ravel()), np.arcsinh(np.arange(20)).sum())


@pytest.mark.parametrize("declare", [sw.dataclass(frozen=True), dataclasses.dataclass(frozen=True)])
def test_lru_cache_does_not_cut_the_gradient(declare):
    @declare
    class Disc:
        radius: float

        @functools.lru_cache  # noqa: B019
        def area(self):
            return 3 * self.radius**2

    disc = sw.register_model(Disc(2.0))
    assert disc.area() == disc.area() == 12 and Disc.area.cache_info().hits == 1
    assert jax.grad(Disc.area)(disc).radius == jax.jit(jax.grad(Disc.area))(disc).radius == 12
