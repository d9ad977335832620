import abc
import copy
import dataclasses
import functools
import inspect
import pickle
from typing import Any, ClassVar, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    Pair,
    Tuned,
    arr,
    assert_close,
    leaves,
    raises,
    rebuilt,
    structure,
    through_jit,
    tree_map,
)

import sapwood as sw

shapes = pytest.mark.parametrize(
    "options", [{}, {"frozen": True}, {"slots": True}, {"frozen": True, "slots": True}], ids=str
)


@shapes
@pytest.mark.device
def test_transforms(options):
    @sw.dataclass(**options)
    class Line:
        slope: Any
        inner: Any = None
        power: int = sw.field(static=True, default=2)

    line = Line(arr(1, 2), Line(arr(3, 4)))
    total = lambda m: (m.slope**m.power * m.inner.slope).sum()
    assert_close(jax.jit(jax.grad(total))(line).slope, [6, 16])
    assert_close(jax.vmap(total)(line), [3, 16])
    flipped, _ = jax.lax.scan(lambda m, _: (tree_map(jnp.negative, m), None), line, length=3)
    assert flipped == tree_map(jnp.negative, line)
    assert hasattr(flipped, "__dict__") != options.get("slots", False)


def test_leaves_are_fields_in_order_then_undeclared_by_name():
    @sw.dataclass
    class Odd:
        z: Any
        a: Any
        shared: ClassVar[int] = 0

    one, other = Odd(1, 2), Odd(1, 2)
    one.y, one._b = 4, 3
    other._b, other.y = 3, 4
    assert leaves(one) == [1, 2, 3, 4]
    assert sw.paths(one) == ["z", "a", "_b", "y"]
    assert structure(one) == structure(other)
    assert vars(rebuilt(one)) == vars(one)


@shapes
def test_rebuilding_runs_no_user_code(options):
    calls = []

    class Base:
        __slots__ = ()

        def __new__(cls, *args):
            calls.append("new")
            return super().__new__(cls)

        def __setattr__(self, name, value):
            calls.append("setattr")
            super().__setattr__(name, value)

    @sw.dataclass(**options)
    class Watched(Base):
        x: Any

        def __post_init__(self):
            calls.append("post_init")

    watched = Watched(1.0)
    calls.clear()
    assert tree_map(lambda x: x + 1, watched).x == 2.0
    assert calls == []


def test_map_reaches_a_leaf_that_the_constructor_wrote():
    @sw.dataclass
    class Options:
        table: dict

        def __post_init__(self):
            self.table["a"] = 42

    assert tree_map(lambda x: x + 1, Options({})).table == {"a": 43}


def test_every_way_to_mark_a_field_static_is_inherited():
    @sw.dataclass(static_fields="a")
    class Base:
        x: Any
        a: Any
        b: Any = sw.field(static=True, metadata={"unit": "m"})
        c: Any = dataclasses.field(metadata={"static": True})
        d: Any = dataclasses.field(metadata={"pytree_node": False})

    @sw.dataclass
    class Child(Base):
        d: Any = "a new default"
        y: Any = 6

    assert leaves(Child(1, 2, 3, 4)) == [1, 6]
    assert dataclasses.fields(Base)[2].metadata["unit"] == "m"


def test_a_child_can_make_a_static_field_traced_by_saying_so():
    @sw.dataclass(frozen=True)
    class Loosened(Tuned):
        knob: Any = dataclasses.field(default=2.0, metadata={"static": False})

    assert leaves(Loosened(1.0)) == [1.0, 2.0]


@pytest.mark.parametrize("option", ["static_fields", "transient_fields"])
def test_a_misspelt_name_is_refused_and_registers_nothing(option):
    class Lens:
        radius: float

    with raises(sw.OptionError, "Lens", "'raduis'", "'radius'"):
        sw.dataclass(Lens, **{option: ["raduis"]})
    assert isinstance(leaves(Lens(1.0))[0], Lens)
    assert leaves(sw.dataclass(Lens)(1.0)) == [1.0]


@pytest.mark.parametrize("name", ["replace", "to_tuple", "from_tuple"])
def test_reserved_names(name):
    with raises(sw.OptionError, f"Clash.{name}"):
        sw.dataclass(type("Clash", (), {"__annotations__": {name: int}}))
    own = sw.dataclass(type("Own", (), {name: lambda self: "mine"}))
    assert getattr(own(), name)() == "mine"


def test_wrong_declarations():
    with raises(sw.DeclarationError, "'static'", "'static_fields'"):
        sw.dataclass(static=("a",))
    with raises(sw.DeclarationError, "decorates a class"):
        sw.dataclass(len)
    with raises(sw.OptionError, "both"):
        sw.field(static=True, transient=True)
    with raises(sw.OptionError, "Tuned.knob", "both"):
        sw.dataclass(Tuned, transient_fields="knob")
    with raises(sw.DeclarationError, "Shelf", "list"):
        sw.dataclass(type("Shelf", (list,), {}))
    with raises(sw.DeclarationError, "Mixed", "dict"):
        type("Mixed", (Pair, dict), {})
    with raises(sw.DeclarationError, "Thawed", "Tuned", "frozen=True"):
        sw.dataclass(type("Thawed", (Tuned,), {}))
    with raises(sw.DeclarationError, "Taken", "already registered"):
        sw.dataclass(jax.tree_util.register_static(type("Taken", (), {})))


def test_subclasses_work_undecorated_and_can_be_decorated_later():
    seen = []

    @sw.dataclass
    class Base:
        x: Any

        def __init_subclass__(cls, tag=None, **options):
            super().__init_subclass__(**options)
            seen.append(tag)

    class Child(Base, tag="child"):
        y: Any = 2.0

    assert leaves(Child(1.0)) == [1.0]
    assert sw.dataclass(Child, static_fields="y") is Child
    assert through_jit(Child(1.0, "text")).y == "text"

    @dataclasses.dataclass
    class Standard(Child):
        z: Any = 3.0

    assert leaves(Standard(1.0)) == [1.0, 3.0]
    assert seen == ["child", None]


def test_decorating_again_is_harmless_unless_it_asks_for_something_new():
    def define():
        @sw.dataclass(frozen=True)
        class Cell:
            x: Any = sw.field(default_factory=float)

        return Cell

    first, second = define(), define()
    assert sw.dataclass(first, frozen=True) is first is sw.dataclass(first)
    assert leaves([first(), second()]) == [0.0, 0.0]
    assert structure(first()) != structure(second())
    with raises(sw.OptionError, "Cell", "slots=True"):
        sw.dataclass(first, slots=True)


def test_standard_options_and_the_signature_survive():
    @sw.dataclass(order=True, kw_only=True, static_fields="n")
    class Ranked:
        n: int = 1
        self: float

    assert Ranked(self=1.0) < Ranked(self=2.0)
    assert list(inspect.signature(Ranked).parameters) == ["n", "self"]


def test_super_with_slots():
    @sw.dataclass(slots=True, frozen=True)
    class Base(abc.ABC):
        x: Any

        @abc.abstractmethod
        def score(self):
            return self.x

    @sw.dataclass(slots=True, frozen=True)
    class Child(Base):
        y: Any

        def score(self):
            return super().score() + self.y

    assert jax.jit(Child.score)(Child(1.0, 2.0)) == 3.0
    with pytest.raises(dataclasses.FrozenInstanceError):
        Child(1.0, 2.0).z = 3.0


def test_generic_classes():
    @sw.dataclass
    class Box(Generic[TypeVar("T")]):
        item: Any

    assert through_jit(Box[float](1.0)).item == 1.0


@shapes
def test_transient_fields_read_as_their_default_after_a_rebuild(options):
    @sw.dataclass(transient_fields="handle", **options)
    class Cached:
        x: Any
        handle: Any
        hits: int = sw.field(transient=True, default=0)
        memo: dict = sw.field(transient=True, default_factory=dict)

    original = Cached(1.0, object(), 5, {"a": 1})
    new = rebuilt(original)
    assert leaves(original) == [1.0]
    assert (new.hits, new.memo) == (0, {})
    assert new.memo is new.memo is not rebuilt(original).memo
    assert new == original
    assert "handle" not in repr(new)
    with pytest.raises(AttributeError, match="Cached.handle is transient"):
        new.handle
    with pytest.raises(AttributeError, match="other"):
        new.other
    assert copy.deepcopy(new) == new
    assert not hasattr(copy.copy(new), "handle")
    assert copy.copy(original).hits == 5


@shapes
def test_replace_leaves_caches_behind(options):
    @sw.dataclass(**options)
    class Cached:
        x: Any
        hits: int = sw.field(transient=True, default=0)
        memo: dict = sw.field(transient=True, default_factory=dict)

    original = Cached(1.0, 5, {"double": 2.0})
    new = original.replace(x=3.0)
    assert (new.x, new.hits, new.memo) == (3.0, 0, {})
    assert original.replace(hits=6).hits == 6


def test_an_init_false_field_that_follows_nothing_is_a_leaf():
    @sw.dataclass
    class Counter:
        x: Any
        count: Any = sw.field(init=False, default=0)

    assert leaves(Counter(1.0)) == [1.0, 0]


@sw.dataclass(frozen=True, rerun_post_init=True)
class Square:
    side: Any
    area: Any = sw.field(init=False)

    def __post_init__(self):
        if isinstance(self.side, float) and self.side < 0:
            raise ValueError("negative side")
        object.__setattr__(self, "side", jnp.asarray(self.side))
        object.__setattr__(self, "area", self.side**2)


def test_rerun_post_init_lets_gradients_through():
    assert jax.grad(lambda square: square.area)(Square(3.0)).side == 6.0
    assert sw.update(Square(3.0), {"side": 4.0}).area == 16.0
    with pytest.raises(ValueError, match="negative side"):
        tree_map(lambda _: -1.0, Square(3.0))


@pytest.mark.parametrize("placeholder", [object(), 0, "label", True])
def test_rerun_post_init_leaves_placeholders_alone(placeholder):
    treedef = structure(Square(3.0))
    assert treedef.unflatten([placeholder]).side is placeholder
    assert structure(treedef.unflatten([placeholder])) == treedef


def test_rerun_post_init_cannot_supply_an_init_var():
    with raises(sw.DeclarationError, "Scaled", "InitVar"):

        @sw.dataclass(rerun_post_init=True)
        class Scaled:
            factor: dataclasses.InitVar[float]

            def __post_init__(self, factor): ...


@pytest.mark.parametrize(
    "declare", [sw.dataclass, lambda c: sw.register_model(dataclasses.dataclass(c))]
)
def test_cached_properties_are_transient_and_keep_no_tracer(declare):
    class Base:
        @functools.cached_property
        def scaler(self):
            total = self.total
            return lambda y: y * total

    @declare
    class Lazy(Base):
        x: Any

        @functools.cached_property
        def total(self):
            return jnp.sum(self.x)

    lazy = Lazy(arr(1, 2))
    before = structure(lazy)
    with jax.checking_leaks():
        assert jax.jit(lambda y: lazy.scaler(y))(2.0) == 6
    assert lazy.total is lazy.total
    assert lazy.scaler(1.0) == 3
    assert structure(lazy) == before
    assert tree_map(lambda x: x * 2, lazy).total == 6
    assert type(vars(Base)["scaler"]) is functools.cached_property


class Stored:
    def __init__(self, where):
        self.where = where

    def __get__(self, obj, owner=None):
        return 0.0 if obj is None else self.where(obj)["_x"]

    def __set__(self, obj, value):
        self.where(obj)["_x"] = value * 2


def test_descriptor_fields():
    def holder(where, **options):
        body = {"__annotations__": {"x": Any, "y": Any}, "x": Stored(where), "y": 5.0}
        return sw.dataclass(type("Holder", (), body), **options)(1.0)

    assert sw.paths(holder(vars)) == ["x", "y"]
    assert through_jit(holder(vars)).x == 2.0
    assert leaves(holder(vars, static_fields="x")) == [5.0]
    elsewhere = {}
    with raises(sw.DeclarationError, "Holder.x", "'_x'"):
        leaves(holder(lambda _: elsewhere))


def test_to_tuple_and_back():
    @sw.dataclass(static_fields="unit")
    class Length:
        mm: Any
        unit: str

        def __post_init__(self):
            self.mm = self.mm * 10

    length = Length(1.0, "cm")
    assert length.to_tuple() == (10.0, "cm")
    assert Length.from_tuple([10.0, "cm"]) == length
    length.extra = 3.0
    assert length.to_tuple() == (10.0, "cm", 3.0)
    for values in (length.to_tuple(), rebuilt(length.to_tuple()), copy.deepcopy(length.to_tuple())):
        assert vars(Length.from_tuple(values)) == vars(length)
    with raises(sw.StructureError, "Length.from_tuple", "mm, unit"):
        Length.from_tuple((1.0,))
    with raises(sw.StaticValueError, "Length.unit"):
        Length.from_tuple((1.0, []))


def test_replace():
    pair = Pair(1.0, 2.0)
    pair.note = 3.0
    assert vars(pair.replace(b=5.0)) == {"a": 1.0, "b": 5.0, "note": 3.0}
    assert pair.b == 2.0
    with raises(sw.OptionError, "Tuned", "'nob'", "'knob'"):
        Tuned(1.0).replace(nob=2)
    with raises(sw.StaticValueError, "Tuned.knob"):
        Tuned(1.0).replace(knob=[])

    @sw.dataclass(frozen=True, init=False)
    class Ramp:
        points: Any

        def __init__(self, count):
            object.__setattr__(self, "points", jnp.arange(count))

    assert Ramp(3).replace(points=1.0).points == 1.0


def test_equality_compares_arrays_by_value():
    make = lambda last: Pair({"k": [arr(1, np.nan, last)]}, Tuned(jax.random.key(0)))
    assert make(2) == make(2)
    assert make(2) != make(3)
    assert Pair(arr(1, 1), 0) != Pair(arr(1), 0)
    assert Pair(arr(1), 0) != Pair(None, 0)
    assert Pair(arr(1), 0) != Pair(jnp.array([1]), 0)
    assert through_jit(Pair(0.5, 2)) == Pair(0.5, 2) != (0.5, 2)


def test_frozen_instances_hash_without_reading_arrays():
    one, other = Tuned([arr(1, 2)], "a"), Tuned([arr(3, 4)], "a")
    one.x[0].delete()
    assert hash(one) == hash(other) != hash(Tuned([arr(3, 4)], "b"))
    assert {Tuned(0.5): "found"}[through_jit(Tuned(0.5))] == "found"
    with pytest.raises(TypeError, match="unhashable"):
        hash(Pair(1, 2))


def test_own_equality_and_eq_false_are_respected():
    own = sw.dataclass(type("Own", (), {"__eq__": lambda *_: "mine"}))
    assert (own() == own()) == "mine"
    plain = sw.dataclass(type("Plain", (), {}), eq=False)
    assert plain() != plain()


def test_copies_and_pickles_show_nothing_of_ours():
    tuned = through_jit(Tuned(arr(1), "a"))
    for twin in (copy.copy(tuned), copy.deepcopy(tuned), pickle.loads(pickle.dumps(tuned))):
        assert list(vars(twin)) == ["x", "knob"]
        assert twin == tuned


def test_slots_with_a_method_that_closes_over_a_variable_named_cls():
    @sw.dataclass(slots=True)
    class Part:
        x: float

        def twin(self):
            return cls(self.x)

    cls = Part
    assert Part(1.0).twin() == Part(1.0)


def test_order_passes_over_transient_fields_as_equality_does():
    @sw.dataclass(order=True)
    class Part:
        x: float
        hits: int = sw.field(default=0, transient=True)

    a, b = Part(1.0, 1), Part(1.0, 2)
    assert (a == b, a < b, a <= b, b > a, a >= b) == (True, False, True, False, True)
    assert Part(0.5, 9) < a


@sw.dataclass(slots=True)
class Slotted:
    width: float


def test_a_stored_treedef_with_a_field_that_has_no_slot_now():
    stored = pickle.dumps(jax.tree.structure(Slotted(1.0))).replace(b"width", b"sigma")
    with raises(sw.DeclarationError, "Slotted", "sigma", "no slots"):
        pickle.loads(stored)


@shapes
@pytest.mark.parametrize("route", ["read", "replace", "cached property"])
def test_a_transient_default_leaves_no_tracer_behind(options, route):
    @sw.dataclass(**options)
    class Model:
        scale: float
        grid: jax.Array = sw.field(transient=True, default_factory=lambda: jnp.arange(3.0))

    @sw.dataclass
    class Holder:
        @functools.cached_property
        def model(self):
            return Model(1.0)

    model, holder = rebuilt(Model(1.0)), Holder()
    reach = {
        "read": lambda: model,
        "replace": functools.cache(lambda: model.replace(scale=2.0)),
        "cached property": lambda: holder.model,
    }[route]
    assert_close(jax.jit(lambda x: x * reach().grid)(2.0) + reach().grid, [0, 3, 6])


def test_a_default_that_a_hand_written_constructor_leaves_out_is_no_tracer():
    @sw.dataclass(init=False)
    class Model:
        grid: jax.Array = dataclasses.field(default_factory=lambda: jnp.arange(3.0))

        def __init__(self): ...

    make = functools.cache(Model)
    assert_close(jax.jit(lambda x: x * make().grid)(2.0) + make().grid, [0, 3, 6])


def test_a_fresh_attribute_is_no_tracer():
    class Stamped:
        pass

    class Stamps(sw.adapters.Adapter):
        def fresh_attributes(self, cls):
            return {"stamp": lambda: jnp.arange(3.0)} if cls is Stamped else {}

    sw.adapters.register_adapter(Stamps())
    model = sw.register_model(Stamped())
    make = functools.cache(lambda: rebuilt(model))
    assert_close(jax.jit(lambda x: x * make().stamp)(2.0) + make().stamp, [0, 3, 6])
