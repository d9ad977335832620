"""What a transform would get silently wrong is warned of, and ordinary classes hear nothing."""

import dataclasses
import functools
import warnings

import jax
import numpy as np
import pytest
import scipy.interpolate
from support import Bag, leaves, raises, rebuilt, warnings_of

import sapwood as sw


def class_with(signature, body, base=object):
    scope = {"Base": base, "np": np, "scipy": scipy, "functools": functools, "__name__": __name__}
    lines = "".join(f"\n        {line}" for line in body.splitlines())
    exec(f"class Model(Base):\n    def __init__(self, {signature}):{lines}", scope)
    return scope["Model"]


class Sersic:
    def __init__(self, x=1.0, index=4.0):
        self.x, self.index = x, index


@pytest.mark.parametrize(
    ("signature", "body", "named"),
    [
        ("x", "self.x, self.y = x, 2 * x", "y"),
        ("x", "self._x, self.table = x, np.ones(3)", "table"),
        ("x, name='a', flag=True", "self.x, self.y, self.z = x, 1.0, (x, x)", "y, z"),
        ("x", "super().__init__(x, index=1.0)", "index"),
        ("x, **kwargs", "super().__init__(x, index=1.0, **kwargs)", "index"),
        ("x", "self.x, self.f = x, lambda: x", "f"),
        ("x", "self.x, self.f = x, scipy.interpolate.CubicSpline([0, 1], [0, x])", "f"),
        ("x", "k = 1 / x\nself.x, self.f = x, lambda t: k * t", "f"),
        ("x", "self.x, self.f = x, functools.partial(np.add, 2 * x)", "f"),
        ("x, zero=25.0", "self.x, self.flux = x, 10 ** (zero - x)", "flux"),
        ("x, y=1.0", "self.x = float(x)\nself.width, self.scale = y, self.x", "scale"),
        ("x, y=1.0", "super().__init__(x, index=x * y)", "index"),
        ("x, z=1.0", "self.x, self._cache = x + z, {'k': 1.0}", "_cache"),
    ],
)
def test_numbers_besides_the_arguments_warn_once(signature, body, named):
    cls = class_with(signature, body, Sersic)
    sw.register_model(cls)
    with pytest.warns(sw.SapwoodWarning, match=f"Model stores {named} besides") as caught:
        leaves(cls(2.5))
    assert [each.filename for each in caught] == [__file__]
    assert "derived=" in str(caught[0].message)
    sw.Parameters(sw.register_model(cls(3.5)))


@pytest.mark.parametrize(
    ("signature", "body"),
    [
        ("x", "self.x, self.name, self.count, self.cache = x, 'a', 3, {}"),
        ("x", "self._x = x"),
        ("x", "self.log_x = np.log(x)"),
        ("x, y=1.0", "self.x, self.width = x, y"),
        ("x, n=3", "self.x, self.weights = x, np.ones(n)"),
        ("x, **kwargs", "super().__init__(x, **kwargs)"),
        ("x, **kwargs", "self.x, self.y = x, kwargs.get('y', 1.0)"),
        ("*parts", "self.parts = parts"),
        ("x", "self.x, self.f = x, lambda t: 2 * t"),
    ],
)
def test_ordinary_classes_hear_nothing(signature, body):
    model = class_with(signature, body, Sersic)(2.5)
    assert warnings_of(lambda: sw.Parameters(rebuilt(sw.register_model(model)))) == []


@pytest.mark.parametrize(("option", "paths"), [("derived", ["x"]), ("dynamic", ["x", "y"])])
def test_each_fix_in_the_warning_works(option, paths):
    make = lambda: class_with("x", "self.x, self.y = x, 2 * x")(1.0)
    [message] = warnings_of(lambda: sw.register_model(make()))
    assert f"{option}='Model.y'" in message
    assert sw.paths(sw.register_model(make(), **{option: "Model.y"})) == paths


def test_a_cache_is_noticed_when_it_has_been_filled():
    model = sw.register_model(class_with("x", "self.x, self._workspace = x, {}")(1.0))
    assert leaves(model) == [1.0]
    model._workspace["distance"] = np.ones(3)
    with pytest.warns(sw.SapwoodWarning, match="_workspace"):
        jax.grad(lambda m: m.x)(model)
    assert "not an argument of the constructor" in str(sw.describe(model))


def test_an_undeclared_attribute_of_a_dataclass():
    @sw.dataclass
    class Disc:
        radius: float

        def __post_init__(self):
            self.area = self.radius**2

    with pytest.warns(sw.SapwoodWarning, match="Disc stores area"):
        leaves(Disc(2.0))


def test_a_warning_that_is_an_error_is_raised_each_time():
    model = sw.register_model(class_with("x", "self.x, self.y = x, x / 2"))(1.0)
    for _ in range(2):
        with warnings.catch_warnings(action="error"), pytest.raises(sw.SapwoodWarning):
            leaves(model)


@pytest.mark.filterwarnings("ignore:Model.weights holds a set")
@pytest.mark.parametrize(
    "table", [lambda p: {p: 2.0}, lambda p: {p: 2}, lambda p: [{(p, 1): 2.0}], lambda p: {p}]
)
def test_a_dict_that_is_keyed_by_parts_is_refused(table):
    part = class_with("x", "self.x = x")(1.0)
    model = class_with("part, weights", "self.part, self.weights = part, weights")(
        part, table(part)
    )
    with raises(sw.StructureError, "Model.weights", "keyed by", "by name"):
        jax.jit(lambda m: m.part.x)(sw.register_model(model))


def test_check_finds_such_a_dict_outside_any_instance():
    part = Bag(x=1.0)
    with raises(sw.CheckError, "[1]", "keyed by a Bag"):
        sw.check([part, {part: 2.0}])


def test_a_dict_may_be_keyed_by_settings():
    key = dataclasses.make_dataclass("Band", ["name"], frozen=True, order=True)("g")
    assert rebuilt(Bag(fluxes={key: 2.0})).fluxes[key] == 2


def shared():
    part = class_with("z", "self.z = z")(0.5)
    return sw.register_model(class_with("a, b", "self.a, self.b = a, b")([part], {"k": part}))


def test_a_shared_part_warns_on_its_way_into_jax():
    model = shared()
    with pytest.warns(sw.SapwoodWarning, match=r"both Model.a\[0\] and Model.b.k"):
        jax.grad(lambda m: m.a[0].z)(model)


def test_parameters_warns_of_a_shared_part_unless_it_is_tied_or_fixed():
    model = shared()
    [message] = warnings_of(lambda: sw.Parameters(model))
    assert "tied={'b.k': 'a[0]'}" in message
    assert sw.Parameters(model, tied={"b.k": "a[0]"}).names == ["a[0].z"]
    assert sw.Parameters(model, fixed="**.z").size == 0


def test_a_shared_dict_of_numbers_is_a_shared_part():
    numbers = {"z": 0.5}
    model = class_with("a, b", "self.a, self.b = a, b")(Bag(p=numbers), Bag(p=numbers))
    [message] = warnings_of(lambda: sw.Parameters(sw.register_model(model)))
    assert "tied={'b.p': 'a.p'}" in message


def test_derived_true_warns_of_a_computed_int_that_is_the_only_other_attribute():
    model = class_with("x", "self.x, self.n = x, int(10 * x)")(2.0)
    [message] = warnings_of(lambda: sw.register_model(model, derived=True))
    assert "derived='Model.n'" in message
    assert sw.update(sw.register_model(model, derived="Model.n"), {"x": 3.0}).n == 30
