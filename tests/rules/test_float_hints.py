"""An int given for a float parameter must be traced, wherever the constructor puts it."""

import sys
import typing

import jax
import pytest

import sapwood as sw


class Base:
    def __init__(self, first=None, second=None):
        self.first, self.second = first, second


def model_class(body, hint=float):
    """Made with `exec`, so that it has no source, like a class that cloudpickle carried."""
    lines = "".join(f"\n        {line}" for line in body.splitlines())
    scope = {"Base": Base, "Hint": hint, "__name__": __name__}
    exec(
        f"class Model(Base):\n    def __init__(self, x: Hint, pair=(0.0, 0.0), n=2):{lines}", scope
    )
    return sw.register_model(scope["Model"])


@pytest.mark.parametrize(
    "body",
    [
        "self.a, self.k = x, n",
        "self.k, self.a, self.b = n, x, x",
        "self.a, self.k, self.b, self.j = x, n, x, n",
        "self.a = self.b = x\nself.k = self.j = n",
        "self.a, self.b = pair",
        "self.a = pair[0]",
        "self.a = -x\nself.k = n * 2",
        "self.a = x if n else 0\nself.b = 0 if not n else x\nself.k = 1 if x else 2",
        "self.a = x or 1\nself.k = x > 0",
        "self.a = [x, n]\nself.b = {'x': x}\nself.c = {'x': x, 'n': n}\nself.k = [n, n]",
        "self.a = tuple(pair)\nself.b = max(x, 1)\nself.k = int(x)\nself.j = len(pair)",
        "self.k = round(x)\nself.j = x.__trunc__()\nself.a = x",
        "half = x // 2\nself.a = half\nu, v = x, n\nself.b = u\nself.k = v",
        "self.a = x\nself.b = self.a * 2\nself.k = n\nself.j = self.k",
        "other = Base()\nother.k = x\nself.k = n",
        "for _ in range(n):\n    self.a = x\nself.k = n",
        "try:\n    int('')\nexcept ValueError:\n    self.a, self.k = x, n",
        "if n is None:\n    raise ValueError\nself.a, self.k = x, n",
        "closure = lambda: (x, self)\nself.a, self.k = x, n",
        "super().__init__(x, n)",
        "super().__init__(n, second=x)",
        "super(Model, self).__init__(second=n, first=x)",
        "Base.__init__(self, n, x)",
    ],
)
def test_ints_are_split_as_floats_would_be(body):
    cls = model_class(body)
    assert sw.paths(cls(3, (1, 2))) == sw.paths(cls(3.0, (1.0, 2.0)))


@pytest.mark.parametrize(
    ("hint", "value", "traced"),
    [
        (jax.Array, 3, ["a"]),
        ("jax.typing.ArrayLike", 3, ["a"]),
        ("Float[Array, '']", 3, ["a"]),
        (dict[str, float], {"k": 3}, ["a.k"]),
        (tuple[float, float | None], (3, None), ["a[0]"]),
        (float | None, None, []),
        ("Int[Array, '']", 3, []),
        (dict[float, int], {0.5: 3}, []),
        (typing.Literal["float32", 3], 3, []),
        (typing.Annotated[int, "bits of a float"], 3, []),
    ],
)
def test_annotations(hint, value, traced):
    assert sw.paths(model_class("self.a = x", hint)(value)) == traced


@pytest.mark.parametrize(
    "body", ["setattr(self, 'x', x)", "vars(self).update(x=x)", "self._x = abs(x)"]
)
def test_an_attribute_with_the_name_of_a_float_parameter_is_one(body):
    assert len(sw.paths(model_class(body)(3))) == 1


@pytest.mark.parametrize(
    ("statement", "name"), [("import Base", "Base"), ("import Base as B", "B")]
)
def test_a_base_that_was_imported(statement, name):
    source = f"""
from {__name__} {statement}
class Model({name}):
    def __init__(self, x: float, n=2):
        {name}.__init__(self, n, x)
"""
    exec(source, scope := {"__name__": __name__})
    assert sw.paths(sw.register_model(scope["Model"](3))) == ["second"]


def test_aliases():
    hints = [typing.NewType("Length", float)]
    if sys.version_info >= (3, 12):
        exec("type Length = float\ntype Pair = tuple[Length, Pair]", scope := {})
        hints += [scope["Length"], scope["Pair"]]
    for hint in hints:
        assert sw.paths(model_class("self.a = x", hint)(3)) == ["a"]


def test_an_annotation_that_cannot_be_evaluated():
    hint = "np.missing[Unknown]" if sys.version_info >= (3, 14) else '"np.missing[Unknown]"'
    source = f"""
class Model:
    other: {hint}
    def __init__(self, x: float, other: {hint} = None):
        self.x, self.other = x, other
"""
    exec(source, scope := {"__name__": __name__, "np": typing})
    assert sw.paths(sw.register_model(scope["Model"](3))) == ["x"]
