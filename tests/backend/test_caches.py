"""Caches never lie: whatever is done to an instance or a class, the answer is right or an error."""

import dataclasses
import enum
import functools
import gc
import weakref

import jax
import pytest
from support import Bag, Gaussian, Pair, Tuned, leaves, raises, rebuilt, structure

import sapwood as sw
from sapwood._backend import core


def warmed(tree):
    for _ in range(3):
        leaves(tree)
    return tree


@pytest.mark.parametrize("make", [lambda: Bag(a=1.0, b=2.0), lambda: Pair(1.0, 2.0)])
def test_attributes_added_deleted_reordered_and_replaced(make):
    obj = warmed(make())
    obj.c = 3.0
    assert leaves(warmed(obj)) == [1.0, 2.0, 3.0]
    del obj.a
    assert leaves(warmed(obj)) == [2.0, 3.0]
    obj.a = 4.0
    assert leaves(warmed(obj)) == ([2.0, 3.0, 4.0] if type(obj) is Bag else [4.0, 2.0, 3.0])
    obj.__dict__ = {"".join(["a", "b"]): 5.0, 7: 6.0}
    assert vars(rebuilt(warmed(obj))) == {"ab": 5.0, 7: 6.0}
    vars(obj).clear()
    assert leaves(obj) == []


def test_edits_from_a_loop_that_the_interpreter_has_specialized():
    plain, pair, frozen = Gaussian(), Pair(0.0, 0.0), Tuned(0.0)
    for n in range(3000):
        plain.sigma = pair.b = vars(pair)["a"] = float(n)
        plain.order = n % 3
        object.__setattr__(frozen, "x", float(n))
        object.__setattr__(frozen, "knob", n % 5)
        new = rebuilt((plain, pair, frozen))
        assert (new[0].sigma, new[1].a, new[1].b, new[2].x) == (n,) * 4
        assert (new[0].order, new[2].knob) == (n % 3, n % 5)


def test_short_lived_instances_at_one_address():
    assert all(leaves(warmed(Bag(v=float(n)))) == [n] for n in range(1000))


def test_short_lived_static_values_at_one_address():
    obj = Bag()
    for n in range(600):
        obj.label = None  # so that the next label can take the last one's place
        obj.label = f"label {n // 2}"
        assert rebuilt(obj).label == obj.label


def test_class_reassigned_or_dict_shared():
    obj = warmed(Pair(1, 2.0))
    twin = Bag()
    twin.__dict__ = obj.__dict__
    assert (leaves(twin), leaves(obj)) == ([2.0], [1, 2.0])
    obj.__class__ = Bag
    assert (leaves(obj), type(rebuilt(obj))) == ([2.0], Bag)


def test_a_class_changed_after_registration():
    cls = sw.register_model(type("Changing", (Bag,), {}))
    obj = warmed(cls(x=1.0, y=2.0))
    old = structure(obj)
    cls.total = functools.cached_property(lambda self: self.x + self.y)
    cls.total.__set_name__(cls, "total")
    cls.__setattr__ = cls.__init__ = cls.__getattr__ = None
    assert (obj.total, leaves(obj)) == (3.0, [1.0, 2.0])
    warmed(obj)
    sw.register_model(cls, static="y")
    assert leaves(obj) == [1.0]
    assert vars(old.unflatten([3.0, 4.0])) == {"x": 3.0, "y": 4.0}


def test_a_type_registered_by_someone_else_after_we_met_it():
    late = type("Late", (), {"__slots__": ()})
    bag, fn = warmed(Bag(part=late())), sw.jit(lambda b: len(leaves(b)))
    assert fn(bag) == 0
    jax.tree_util.register_pytree_node(late, lambda _: ([1.0], None), lambda *_: late())
    assert (leaves(bag), fn(bag)) == ([1.0], 1)


def test_a_dead_classes_address_reused():
    """The two kinds are split differently, and the allocator hands out the last address."""
    for n in range(10):
        if n % 2:
            cls = type("Number", (float,), {"__slots__": ()})
            assert len(leaves(Bag(v=cls(1)))) == 1
        else:
            cls = type("Meta", (type,), {})
            assert leaves(Bag(v=cls("Setting", (), {}))) == []
        assert sw.has_instance_dict(cls) != bool(n % 2)
        watched = weakref.ref(cls)
        del cls
        gc.collect()
        gc.collect()
        assert watched() is None


class Hostile:
    """A static value that does something whenever it is hashed or compared."""

    __slots__ = ("on_eq", "on_hash")

    def __init__(self, on_hash=lambda: None, on_eq=lambda: None):
        self.on_hash, self.on_eq = on_hash, on_eq

    def __hash__(self):
        self.on_hash()
        return 1

    def __eq__(self, other):
        self.on_eq()
        other.on_eq()
        return True


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize("moment", ["on_hash", "on_eq"])
def test_a_hash_or_eq_that_raises(moment):
    kept = structure(Bag(v=Hostile()))
    with pytest.raises(ZeroDivisionError):
        leaves(Bag(v=Hostile(**{moment: fail})))
    assert structure(Bag(v=Hostile())) == kept


@pytest.mark.parametrize("moment", ["on_hash", "on_eq"])
def test_a_hash_or_eq_that_re_enters(moment):
    def churn():
        for n in range(1200):  # enough to grow and evict every cache
            structure(Bag(**{f"a{n % 600}": n}))
        sw.register_model(type("Inner", (Bag,), {}), static="q")

    kept = structure(Bag(x=1.0, v=Hostile()))
    assert structure(Bag(x=2.0, v=Hostile(**{moment: churn}))) == kept


@pytest.mark.parametrize("moment", ["on_hash", "on_eq"])
def test_a_hash_or_eq_that_empties_the_instance(moment):
    kept = structure(Bag(v=Hostile(), x=[0.0], name="a" * 50))
    bag = Bag(
        v=Hostile(**{moment: lambda: vars(bag).clear()}), x=[float("2")], name="a" * int("50")
    )
    assert jax.tree.flatten(bag) == ([2.0], kept)
    assert vars(bag) == {}


def test_a_hash_that_edits_a_static_list_poisons_no_later_flatten():
    items = [1]
    kept = structure(Bag(items=items, v=Hostile(on_hash=lambda: items.append(2))))
    assert kept.num_leaves == 0
    assert rebuilt(Bag(items=[1], v=Hostile())).items == [1]


def test_wrong_arguments_to_the_callbacks():
    _, aux = core.flatten(Tuned(1.0, "k"))
    for wrong in (None, (), "aux", aux.layout):
        with raises(sw.StructureError, "Cannot rebuild from"):
            core.unflatten(wrong, [1.0])
    for children in ([], [1.0, 2.0]):
        with raises(sw.StructureError, "Tuned(x=*, knob='k')", f"{len(children)} children"):
            core.unflatten(aux, children)
    with pytest.raises(TypeError):
        core.unflatten(aux, 5)
    with raises(sw.DeclarationError, "int", "not registered"):
        core.flatten(5)
    assert core.unflatten(aux, iter([2.0])) == Tuned(2.0, "k")


def often(check):
    """Enough times for the core to have remembered the static values by their addresses."""
    return all(check() for _ in range(200))


@dataclasses.dataclass(frozen=True)
class Settings:
    method: object = "cubic"
    inner: object = None


def force(settings, **changes):
    for name, value in changes.items():
        object.__setattr__(settings, name, value)


@pytest.mark.parametrize(
    "edit",
    [
        lambda s: force(s, method="linear"),
        lambda s: force(s, extra=1),
        lambda s: force(s.inner[0], method=1.0),
        lambda s: s.inner[1].keywords.update(key=len),
        lambda s: s.inner[1].__setstate__((min, (), {"key": abs}, None)),
        lambda s: force(s, __dict__={"method": "linear", "inner": s.inner}),
        lambda s: force(s, __class__=type("Other", (Settings,), {})),
    ],
)
def test_a_settings_object_that_is_edited_by_force(edit):
    settings = Settings(inner=(Settings(1), functools.partial(max, key=abs)))
    model = Tuned(1.0, settings)
    before = structure(model)
    assert often(lambda: structure(model) == before)
    edit(settings)
    assert structure(model) != before


@pytest.mark.parametrize(
    "make", [Settings, lambda n: lambda: n, lambda n: (n, "a"), lambda n: functools.partial(max, n)]
)
def test_short_lived_static_objects_at_one_address(make):
    kept = []
    for n in range(100):
        model = Tuned(1.0, make(1000 + n))
        assert len({structure(warmed(model)), *kept[-3:]}) == len(kept[-3:]) + 1
        # An equal object stands in the aux data, so this one's address is free for the next.
        kept.append(structure(Tuned(1.0, make(1000 + n))))
        warmed(model)
        del model


@pytest.mark.parametrize("make", [Settings, lambda f: f, lambda f: functools.partial(f, 1)])
def test_remembered_static_values_are_free_to_die(make):
    function = lambda: None
    model, watched = Tuned(1.0, make(function)), weakref.ref(function)
    assert often(lambda model=model: leaves(model) == [1.0])
    del model, function
    assert watched() is None


def test_instances_of_one_class_that_split_in_turn():
    models = [Bag(a=a, b=b) for a in (1.0, 2, "s", (3.0,), (4,), None, abs) for b in (5.0, "t")]
    expected = [[x for x in leaves(vars(m)) if type(x) is float] for m in models]
    assert often(lambda: list(map(leaves, models)) == expected)


@pytest.mark.parametrize("base", [enum.Enum, enum.IntEnum])
def test_an_enum_that_becomes_a_node_later(base):
    order = base("Order", {"SEVENTH": 7})
    bag, fn = Bag(order=order.SEVENTH, x=1.0), sw.jit(lambda *args: leaves(args))
    assert often(lambda: leaves(bag) == [1.0])
    if base is enum.IntEnum:
        assert fn(order.SEVENTH, 1.0, 2.0) == [7, 1, 2]
    jax.tree_util.register_pytree_node(order, lambda _: ([0.5], None), lambda *_: order.SEVENTH)
    assert leaves(bag) == [0.5, 1.0]
    assert fn(order.SEVENTH, 1.0, 2.0) == [0.5, 1, 2]


@pytest.mark.parametrize("value", [2.0, 2])
def test_pins_belong_to_one_instance(value):
    marked, unset, free = (Gaussian(sigma=sigma) for sigma in (value, None, value))
    sw.adapters.mark(marked, fixed=["sigma"])
    kept = structure(marked)
    assert often(lambda: len(leaves(free)) - 1 == len(leaves(unset)) == kept.num_leaves)
