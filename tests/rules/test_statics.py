import collections
import dataclasses
import functools
import gc
import itertools
import types
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    Bag,
    Pair,
    Tuned,
    arr,
    counting,
    leaves,
    raises,
    rebuilt,
    structure,
    through_jit,
    tree_map,
)

import sapwood as sw

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Config:
    value: object


@sw.register_model(static="knob")
class Pinned:
    def __init__(self, x, knob):
        self.x, self.knob = x, knob


holders = pytest.mark.parametrize("holder", [Tuned, Pinned])
wrappers = pytest.mark.parametrize(
    "wrap",
    [lambda v: v, lambda v: (0, (v,)), lambda v: frozenset([v]), lambda v: Point(v, 0), Config,
     Tuned, lambda v: functools.partial(max, v)],
)  # fmt: skip


def aux(node):
    return structure(node).node_data()[1]


@holders
@wrappers
def test_static_means_exactly_equal(holder, wrap):
    values = [
        1,
        1.0,
        True,
        np.float32(1),
        1 + 0j,
        0.0,
        -0.0,
        -0j,
        0j,
        "1",
        b"1",
        -1,
        -2,
        2**61 - 1,
        0,
        None,
    ]
    treedefs = [structure(holder(0.0, wrap(value))) for value in values]
    assert not any(one == other for one, other in itertools.combinations(treedefs, 2))


@holders
@wrappers
@pytest.mark.parametrize(
    "make",
    [
        lambda: float("nan"), lambda: np.float32("nan"), lambda: complex("nan"),
        lambda: int("9" * 30), lambda: "ab".upper(), lambda: np.dtype([("a", "f4")]),
    ],
)  # fmt: skip
def test_equal_static_data_is_one_object(holder, wrap, make):
    assert aux(holder(0.0, wrap(make()))) is aux(holder(1.0, wrap(make())))


def test_nesting_and_position_count():
    values = [((1,), 2), (1, (2,)), ((1, 2),), (1, 2), [1, 2], {1: 2}, (tuple, 2), ()]
    assert len({aux(Bag(v=value)) for value in values}) == len(values)
    assert aux(Bag(a=1, b=0.0)) is not aux(Bag(a=0.0, b=1))


@holders
def test_values_of_different_types_never_meet(holder):
    class Touchy:
        def __hash__(self):
            return 1

        def __eq__(self, other):
            assert type(other) is type(self)
            return True

    values = [1, Touchy(), (1,), (Touchy(),), type("Child", (Touchy,), {})()]
    kept = [aux(holder(0.0, value)) for value in values]
    assert len(set(kept)) == len(values)
    assert aux(holder(0.0, Touchy())) is kept[1]


def test_jit_compiles_once_for_each_static_value():
    fn, traces = counting(lambda tuned: tuned.x * tuned.knob)
    dtypes = [fn(Tuned(jnp.int8(1), knob)).dtype.kind for knob in (1, 1.0, 1, 1.0)]
    assert dtypes == ["i", "f", "i", "f"]
    assert len(traces) == 2


@pytest.mark.parametrize("value", [[1], {"a": 1}, {1}, (1, [2]), np.ones(2), jnp.ones(2)])
def test_a_bad_static_field_is_refused_at_construction(value):
    found = "list" if type(value) is tuple else type(value).__name__
    with raises(sw.StaticValueError, "Tuned.knob", found):
        Tuned(1.0, value)


def test_a_bad_static_field_is_refused_at_flatten_if_set_later():
    tuned = Tuned(1.0)
    object.__setattr__(tuned, "knob", [1])
    with raises(sw.StaticValueError, "Tuned.knob", "list"):
        jax.jit(lambda t: t)(tuned)


def test_a_subclass_constructor_may_mend_a_static_value():
    class Mending(Tuned):
        def __init__(self, x):
            super().__init__(x, [1])
            object.__setattr__(self, "knob", tuple(self.knob))

    assert rebuilt(Mending(1.0)).knob == (1,)


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Unhashable(Slotted):
    __slots__ = ()
    __eq__ = lambda *_: True


@holders
@pytest.mark.parametrize(
    "wrap",
    [
        lambda v: v, lambda v: (v,), Config, Tuned, lambda v: Bag(v=v), Slotted, Unhashable,
        lambda v: functools.partial(max, v), lambda v: jax.tree_util.Partial(max, v),
        lambda v: types.SimpleNamespace(v=v), lambda v: collections.deque([v]),
    ],
)  # fmt: skip
def test_no_array_or_tracer_is_ever_static(holder, wrap):
    with raises(sw.StaticValueError, f"{holder.__name__}.knob", "an array"):
        leaves(holder(0.0, wrap(arr(1))))
    with raises(sw.StaticValueError, f"{holder.__name__}.knob", "a traced value"):
        jax.jit(lambda v: holder(v, wrap(v)))(1.0)


@pytest.mark.parametrize(
    ("value", "edit", "read"),
    [
        ([1], lambda v: v.append(4), sum),
        ({1}, lambda v: v.add(4), sum),
        ({"a": [1]}, lambda v: v["a"].append(4), lambda v: sum(v["a"])),
        (Point([1], 0), lambda v: v.x.append(4), lambda v: sum(v.x)),
        (collections.OrderedDict(a=1), lambda v: v.update(b=4), lambda v: sum(v.values())),
        (types.SimpleNamespace(a=1), lambda v: setattr(v, "a", 5), lambda v: v.a),
        (Unhashable(1), lambda v: setattr(v, "value", 5), lambda v: v.value),
        (Slotted(1), lambda v: setattr(v, "value", 5), lambda v: v.value),
    ],
)
def test_an_edit_to_a_static_container_is_seen(value, edit, read):
    bag, fn = Bag(x=1.0, v=value), jax.jit(lambda bag: bag.x * read(bag.v))
    assert fn(bag) == 1
    edit(value)
    assert fn(bag) == 5


def test_rebuilt_instances_get_their_own_containers():
    original = Bag(v={"a": [1]})
    treedef = structure(original)
    treedef.unflatten([]).v["a"].append(2)
    original.v["a"].append(3)
    assert treedef.unflatten([]).v == {"a": [1]}


@pytest.mark.parametrize(
    "tie",
    [
        lambda bag: bag.__repr__.__self__.read,
        lambda bag: lambda: bag.x,
        lambda bag: functools.partial(getattr, bag, "x"),
        lambda bag: [bag.read],
        lambda bag: jax.jit(bag.read),
        lambda bag: sw.jit(bag.read),
        lambda bag: jax.vmap(jax.checkpoint(bag.read)),
        lambda bag: jax.grad(lambda v: v * bag.x),
        lambda bag: jax.custom_jvp(bag.read),
        lambda bag: functools.lru_cache(bag.read),
        lambda bag: functools.partial(jax.jit(bag.read)),
        lambda bag: lambda held=bag: held.x,
        lambda bag: lambda *, held={"bag": (bag,)}: held,
        lambda bag: (lambda read: lambda: read())(bag.read),
        weakref.ref,
        weakref.proxy,
        lambda bag: weakref.WeakMethod(bag.read),
    ],
)
def test_a_callable_that_leads_back_to_its_instance_is_refused(tie):
    class Reading(Bag):
        def read(self):
            return self.x

    bag = sw.register_model(Reading)(x=1.0)
    bag.callback = tie(bag)
    with raises(sw.StaticValueError, "Reading.callback", "leads back"):
        leaves(bag)


@pytest.mark.parametrize(
    "tie",
    [
        lambda parts: parts[0].__reduce_ex__,
        lambda parts: parts.__getitem__,
        lambda parts: parts.copy,
        lambda parts: jax.jit(lambda: parts[0].x),
        lambda parts: (lambda part: lambda: part.x)(parts[0]),
        lambda parts: lambda: parts[0].x,
        lambda parts: functools.partial(getattr, parts[0], "x"),
    ],
)
def test_a_callable_that_holds_a_part_of_its_instance_is_refused(tie):
    parts = [Bag(x=1.0)]
    with raises(sw.StaticValueError, "Bag.callback", "a part of it"):
        leaves(Bag(parts=parts, callback=tie(parts)))


@pytest.mark.parametrize("tie", [weakref.ref, lambda model: lambda: model.x])
def test_a_reference_to_the_model_around_an_instance_is_refused(tie):
    model = Bag(x=1.0)
    model.parts = [Bag(parent=tie(model))]
    with raises(sw.StaticValueError, "Bag.parent", "around it"):
        leaves(model)


def test_a_closure_is_looked_at_again_until_its_cells_are_filled():
    bag = Bag(x=1.0, callback=lambda: later.x)
    assert leaves(bag) == [1.0]
    later = bag
    with raises(sw.StaticValueError, "Bag.callback"):
        leaves(bag)


def test_a_cleared_callable_does_not_vouch_for_the_next_at_its_address():
    for _ in range(20):
        assert leaves(Bag(x=1.0, callback=lambda: 0)) == [1.0]
        bag = Bag(x=1.0)
        bag.callback = lambda: bag.x
        with raises(sw.StaticValueError, "Bag.callback"):
            leaves(bag)


@pytest.mark.parametrize(
    "tool", [jnp.tanh, jnp.add, jax.nn.relu, np.exp, sw.jit(abs), sw.Parameters({"a": 1.0}).unravel]
)
def test_library_functions_and_sapwoods_own_objects_are_static(tool):
    bag = Bag(x=1.0, tool=tool)
    assert sw.paths(bag) == ["x"]
    assert through_jit(bag).tool is tool


@pytest.mark.parametrize(
    "holder",
    [
        types.SimpleNamespace(a=2.0),
        [types.SimpleNamespace(a=(1, 2.0))],
        collections.deque([type("Unseen", (), {})()]),
        type("Shelf", (list,), {})([Bag(a=2.0)]),
        type("Table", (dict,), {})(a=2.0),
        dataclasses.make_dataclass("Compact", ["a"], slots=True)(2.0),
    ],
)
def test_parameters_that_jax_cannot_reach_are_refused_by_a_fit(holder):
    model = sw.register_model(type("Holding", (Bag,), {}))(x=1.0, held=holder)
    assert leaves(model) == [1.0]
    with raises(sw.LeafError, "held is a", "fixed='held'"):
        sw.Parameters(model)
    p = sw.Parameters(model, fixed="held")
    assert "held as they are: held (" in str(p.report(p.ravel()))
    meant = sw.register_model(type("Holding", (Bag,), {}), static="Holding.held")
    assert sw.Parameters(meant(x=1.0, held=holder)).size == 1


def test_a_method_of_any_part_with_parameters_is_refused():
    with raises(sw.StaticValueError, "Bag.callback", "Pair that has parameters", "Partial"):
        leaves(Bag(callback=Pair(1.0, 2.0).to_tuple))
    constant, settings = Bag(x=3.0), [1]
    assert rebuilt(Bag(settings=settings, f=lambda: constant.x + settings[0])).f() == 4


@pytest.mark.parametrize("declare", [dataclasses.dataclass, sw.dataclass])
def test_even_a_frozen_setting_is_seen_to_change(declare):
    setting = declare(type("Setting", (), {"__annotations__": {"value": Any}}), frozen=True)
    scale = functools.partial(jnp.multiply, 1.0)
    inner = setting(scale)
    tuned = Tuned(1.0, setting((inner, 2)))
    seen = [aux(tuned)]
    for edit in (
        lambda: scale.keywords.update(out=None),
        lambda: object.__setattr__(inner, "value", 0.0),
        lambda: object.__setattr__(inner, "value", -0.0),
        lambda: object.__setattr__(inner, "__dict__", {"other": -0.0, "value": -0.0}),
        lambda: object.__setattr__(tuned.knob, "value", 1),
        lambda: object.__setattr__(tuned.knob, "value", True),
    ):
        assert aux(tuned) is seen[-1]
        edit()
        assert aux(tuned) not in seen
        seen.append(aux(tuned))
    watched = weakref.ref(tuned.knob)
    tuned = seen = None
    gc.collect()
    assert watched() is None


def test_bound_methods_compile_once():
    helper = type("Helper", (), {"shift": lambda self, v: v + 3})()
    fn, traces = counting(lambda tuned: tuned.knob(tuned.x))
    assert [fn(Tuned(1.0, helper.shift)) for _ in range(2)] == [4, 4]
    assert len(traces) == 1


def test_jaxs_own_errors_name_the_fields():
    assert repr(aux(Tuned(1.0, "up"))) == "Tuned(x=*, knob='up')"
    with pytest.raises(ValueError, match="knob='down'"):
        tree_map(jnp.add, Pair(Tuned(1.0, "up"), 0), Pair(Tuned(1.0, "down"), 0))
