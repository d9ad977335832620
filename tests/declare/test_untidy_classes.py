"""Values that live in odd places, attributes that are no parameters, and slotted classes."""

import copy
import dataclasses
import pickle
import sys
import typing

import jax
import pytest
from support import Bag, leaves, raises, rebuilt, structure, through_jit

import sapwood as sw


@pytest.mark.parametrize("declare", [sw.dataclass, sw.register_model])
def test_a_default_that_hides_a_base_slot(declare):
    class Base:
        __slots__ = ("width",)

    @declare
    class Child(Base):
        width: float = 1.0

        def __init__(self, width):
            self.width = width

    assert through_jit(Child(3.0)).width == 3
    assert jax.grad(lambda c: c.width**2)(Child(3.0)).width == 6


@pytest.mark.parametrize(
    "declare", [sw.dataclass, lambda c: sw.register_model(dataclasses.dataclass(c))]
)
def test_a_field_that_an_old_pickle_lacks(declare):
    @declare
    class Line:
        slope: float
        offset: float = 5.0

    old = Line(2.0)
    del vars(old)["offset"]
    slopes = jax.grad(lambda line: line.slope + 3 * line.offset)(old)
    assert (slopes.offset, structure(old)) == (3, structure(Line(2.0)))


def test_defaults_under_a_hand_written_constructor():
    @sw.dataclass
    class Own:
        x: float
        gain: float = 2.0
        history: list = dataclasses.field(default_factory=list)

        def __init__(self, x):
            self.x = x

    assert Own(1.0).history == [] and Own(1.0).history is not Own(1.0).history
    assert jax.grad(lambda own: own.x * own.gain)(Own(3.0)).gain == 3


def test_transient_fields_takes_an_undeclared_attribute_but_not_a_near_miss():
    body = lambda: type("Table", (), {"__annotations__": {"values": float}})
    table = sw.dataclass(body(), transient_fields="_shape_cache")(1.0)
    before = structure(table)
    table._shape_cache = (3.0,)
    assert structure(table) == before and not hasattr(rebuilt(table), "_shape_cache")
    with raises(sw.OptionError, "'valeus'", "'values'"):
        sw.dataclass(body(), transient_fields="valeus")


@pytest.mark.parametrize(
    "declare", [sw.dataclass, lambda c: sw.register_model(dataclasses.dataclass(c))]
)
def test_type_arguments_do_not_split_structures(declare):
    T = typing.TypeVar("T")

    @declare
    class Box(typing.Generic[T]):
        item: T

    assert structure(Box[float](1.0)) == structure(Box(1.0))


@pytest.mark.skipif(sys.version_info < (3, 13), reason="copy.replace is new in 3.13")
def test_copy_replace_is_replace():
    @sw.dataclass
    class Own:
        x: float
        cache: object = sw.field(transient=True, default=None)

    own = Own(1.0, cache="stale")
    own.note = "kept"
    assert vars(copy.replace(own, x=2.0)) == vars(own.replace(x=2.0))
    assert copy.replace(own, x=2.0).cache is None


@dataclasses.dataclass(slots=True)
class Slotted:
    width: float
    order: int
    centre: tuple[float, float] = (0.0, 0.0)
    name: str = "a"


def test_a_slotted_standard_dataclass_is_registered_when_it_is_named():
    model = sw.register_model(Slotted(2.0, 3))
    assert sw.paths(model) == ["width", "centre[0]", "centre[1]"]
    assert jax.grad(lambda m: m.width**m.order)(model).width == 12
    assert pickle.loads(pickle.dumps(model)) == through_jit(model)
    assert jax.vmap(lambda m: m.width, (sw.annotate(model, {"**": 0}),))(sw.stack([model])) == 2


def test_one_that_is_only_met_is_refused_by_a_fit_with_that_fix():
    cls = dataclasses.make_dataclass("Met", [("x", float)], slots=True)
    model = Bag(slotted=cls(1.0))
    assert leaves(model) == []
    with raises(sw.LeafError, "slotted", "register_model(Met)"):
        sw.Parameters(model)
    sw.register_model(cls)
    assert leaves(model) == [1.0]


@pytest.mark.parametrize(
    "cls", [type("Compact", (), {"__slots__": ("x",)}), type("Shelf", (list,), {})]
)
def test_a_named_class_that_cannot_be_registered_warns(cls):
    for named in (cls, cls()):
        with pytest.warns(sw.SapwoodWarning, match=f"cannot register {cls.__name__}"):
            sw.register_model(named)
    assert sw.register_model([int, float, str, 5, len]) == [int, float, str, 5, len]
