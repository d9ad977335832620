import argparse
import collections
import copy
import dataclasses
import enum
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    Bag,
    Gaussian,
    Pair,
    Tuned,
    arr,
    assert_close,
    counting,
    leaves,
    raises,
    rebuilt,
    run_script,
    structure,
    through_jit,
    tree_map,
)

import sapwood as sw
from sapwood import adapters

Point = collections.namedtuple("Point", "x y")


class Order(enum.IntEnum):
    LOW = 1


class Colour(enum.Enum):
    RED = 0.5


class Kelvin(float): ...


class Image(np.ndarray): ...


class Shelf(list): ...


class Compact:
    __slots__ = ("value",)


def new_class(name="Part"):
    def __init__(self, x=1.0, n=2):
        self.x, self.n = x, n

    return type(name, (), {"__init__": __init__})


def is_leaf(value):
    return jax.tree_util.all_leaves([value])


def test_int_typed_parts_leave_int_a_leaf():
    shapelet = sw.register_model([int, Bag(n=2, m=Order.LOW, beta=arr(1, 2))])[1]
    total = jax.vmap(jax.jit(lambda s, k: s.beta * jnp.ones(s.n + s.m).sum() + k), (0, None))
    assert_close(total(shapelet, 5), [8, 11])


@pytest.mark.parametrize(
    "value",
    [
        5, 2.0, "s", b"", True, 1j, Order.LOW, Colour.RED, Kelvin(1), np.zeros(2).view(Image),
        np.float32(1), Shelf(), Compact(), ValueError(), type("Failure", (Exception,), {})(), len,
        is_leaf, Bag, enum, types.SimpleNamespace(), argparse.Namespace(), np.random.default_rng(0),
        np.poly1d([1]), jax.nn.relu,
    ],
    ids=lambda value: type(value).__name__,
)  # fmt: skip
@pytest.mark.filterwarnings("ignore:register_model cannot register (Shelf|Compact|Failure),")
def test_never_registered(value):
    sw.register_model([type(value), value, Bag(part=value)])
    assert is_leaf(value)


def test_a_users_module_may_share_a_standard_modules_name(tmp_path):
    (tmp_path / "wave.py").write_text("class Wave:\n    def __init__(self): self.x = 1.0")
    source = """
        import jax, sapwood, wave
        assert jax.tree.leaves(sapwood.register_model(wave.Wave())) == [1.0]
    """
    run_script(tmp_path, source)


def test_has_instance_dict():
    grown = type("Grown", (Compact,), {})
    assert [sw.has_instance_dict(c) for c in (Bag, grown, Kelvin, Order)] == [True] * 4
    assert [sw.has_instance_dict(c) for c in (int, tuple, object, Compact)] == [False] * 4
    with raises(sw.DeclarationError, "takes a class", "Bag"):
        sw.has_instance_dict(Bag())


@pytest.mark.parametrize(
    "value",
    [1.0, 1j, np.float32(1), np.int64(1), np.ones(2), jnp.ones(2), Kelvin(1), (1, 2.0), [[1.0]],
     {"a": 1.0}, Point(1.0, 2), collections.OrderedDict(a=1.0), Gaussian(), Pair(1, 2),
     jax.random.key(0), jax.ShapeDtypeStruct((), float), jnp.bfloat16.dtype.type(1)],
    ids=lambda value: type(value).__name__,
)  # fmt: skip
def test_goes_to_children(value):
    assert structure(Bag(v=value)).children() == [structure(value)]


@pytest.mark.parametrize(
    "value",
    [
        1, True, "s", b"b", None, Order.LOW, Colour.RED, int, len, is_leaf, jnp.sin, (), (1, "a"),
        [1], {"a": [1]}, {1, 2}, Point(1, 2), collections.defaultdict(list, a=[1]), np.dtype("f4"),
        range(3), object(), bytearray(2), slice(1),
    ],
    ids=lambda value: type(value).__name__,
)  # fmt: skip
def test_is_static(value):
    assert leaves(Bag(v=value)) == []
    back = through_jit(Bag(v=value)).v
    assert type(back) is type(value)
    assert back == value


def test_ints_given_for_float_parameters_are_children():
    @sw.register_model
    class Source:
        def __init__(
            self,
            flux: float,
            size: "float | None",
            centre=(0.0, 0.0),
            n: int = 1,
            *,
            z=0.5,
            on: float = 1,
        ):
            self.flux, self.centre, self.n, self._z, self.on = flux, centre, n, z, on
            self.radius = size

    source = Source(500, 3, (1, 2), 7, z=4, on=True)
    assert sorted(sw.paths(source)) == ["_z", "centre[0]", "centre[1]", "flux", "radius"]
    assert vars(rebuilt(source)) == vars(source)
    assert structure(Gaussian((0, 0), 1)) == structure(Gaussian())
    with pytest.raises(TypeError, match="real- or complex-valued"):
        jax.grad(lambda g: g.sigma * 1.0)(Gaussian(sigma=2))


def test_the_split_is_per_instance_and_keeps_order():
    assert leaves(Bag(z=1.0, n=2, a=3.0)) == [1.0, 3.0]
    assert leaves(Bag(z=1, n=2.0)) == [2.0]
    assert list(vars(rebuilt(Bag(z=1.0, n=2, _a=3.0)))) == ["z", "n", "_a"]


@pytest.mark.parametrize(
    "placeholder",
    [object(), 0, "s", True, None, new_class()(), jax.sharding.PartitionSpec()],
    ids=lambda value: type(value).__name__,
)
def test_any_object_can_be_a_leaf_also_in_copies(placeholder):
    treedef = structure(Bag(a=1.0, n=2, pair=(1.0, 2.0), part=Gaussian()))
    blank = treedef.unflatten([placeholder] * treedef.num_leaves)
    for twin in (blank, copy.copy(blank), copy.deepcopy(blank), sw.register_model(blank)):
        assert structure(twin, is_leaf=lambda x: x is None) == treedef


def test_the_split_survives_a_pickle_and_leaves_no_trace_afterwards():
    blank = pickle.loads(pickle.dumps(tree_map(lambda _: 0, Bag(a=1.0, n=2))))
    assert leaves(blank) == [0]
    assert vars(tree_map(float, blank)) == {"a": 0.0, "n": 2}


def test_a_constructors_write_can_be_mapped_over():
    @sw.register_model
    class Options:
        def __init__(self):
            self.table = {"b": 1.0}
            self.table["a"] = 42

    assert tree_map(lambda x: x + 1, Options()).table == {"a": 43, "b": 2.0}


def test_walks_containers_dataclasses_and_other_peoples_nodes():
    parts = [new_class() for _ in range(5)]
    foreign = jax.tree_util.Partial(max, parts[2]())
    model = {
        "a": [parts[0]],
        "b": Pair(parts[1](), foreign),
        "c": Bag(kind=parts[3], s=Tuned(0, parts[4]())),
    }
    assert sw.register_model(model) is model
    assert [is_leaf(part()) for part in parts] == [False, False, False, True, True]


def test_ends_on_cycles():
    loop = new_class()()
    loop.items = [loop]
    assert not is_leaf(sw.register_model(loop))


def test_a_class_that_someone_else_registered_is_left_to_them():
    theirs = new_class()
    jax.tree_util.register_pytree_node(theirs, lambda t: ([t.n], None), lambda _, c: theirs(n=c[0]))
    assert leaves(sw.register_model(theirs())) == [2]


@pytest.mark.parametrize(
    "wrap", [lambda part: part, lambda part: [0.5, {"k": part}], lambda p: Point(p, 0.5)]
)
def test_a_part_is_registered_on_first_sight(wrap):
    part = type("Callable", (new_class(),), {"__call__": lambda self: self.x})
    assert 3.0 in leaves(Bag(part=wrap(part(3.0))))


def test_slots_beside_a_dict_are_carried():
    grown = sw.register_model(type("Grown", (Compact,), {}))()
    grown.other = 2.0
    assert not hasattr(rebuilt(grown), "value")
    grown.value = 1.0
    new = tree_map(lambda x: x * 2, grown)
    assert (new.value, vars(new)) == (2.0, {"other": 4.0})


def test_options_add_up_and_are_inherited():
    cls, other = new_class("Lens"), new_class()
    assert leaves(sw.register_model(cls())) == [1.0]
    sw.register_model([cls, other], static="Lens.x")
    assert leaves([cls(), other()]) == [1.0]
    sw.register_model(cls, dynamic=["n"])
    assert leaves(cls()) == leaves(sw.register_model(type("Child", (cls,), {}))()) == [2]
    with raises(sw.OptionError, "Lens.x", "static=", "transient="):
        sw.register_model(cls, transient="x")


def test_transient_attributes_are_dropped_and_not_walked():
    helper = new_class()

    @sw.register_model(transient="cache")
    class Cached:
        def __init__(self):
            self.x, self.cache = 1.0, helper()

    assert vars(rebuilt(sw.register_model(Cached()))) == {"x": 1.0}
    assert is_leaf(helper())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"static": "xx"}, ["'xx'", "Part", "'x'"]),
        ({"static": "Other.x"}, ["'Other.x'", "Part"]),
        ({"static": "n", "dynamic": "n"}, ["Part.n"]),
        ({"static": [1]}, ["static="]),
        ({"opaque": ["Part"]}, ["opaque="]),
        ({"opaque": Bag}, ["Bag", "already registered"]),
        ({"dynamic": "knob"}, ["Tuned", "static"]),
    ],
)
def test_bad_options_register_nothing(options, words):
    model = Tuned(new_class()())
    with raises(sw.OptionError, *words):
        sw.register_model(model, **options)
    assert is_leaf(model.x)


def test_opaque_classes_are_static_and_need_no_hash():
    table = type("Table", (new_class(),), {"__eq__": lambda *_: True})
    one, other = table(jnp.ones(2)), type("Child", (table,), {})(arr(5, 5))
    sw.register_model(Bag(table=one), opaque=table)
    total, traces = counting(lambda bag: bag.table.x.sum())
    assert [total(Bag(table=t)) for t in (one, other, one)] == [2, 10, 2]
    assert len(traces) == 2


def test_standard_dataclasses_keep_their_markers():
    @sw.register_model
    @dataclasses.dataclass(frozen=True)
    class Standard:
        flux: float
        step: float = dataclasses.field(metadata={"static": True})

    assert leaves(Standard(5, 0.1)) == [5]


def test_another_library_can_plug_in_its_model_type():
    part, serials = new_class(), iter(range(1, 100))

    class Recipe:
        def build(self):
            instance = part(0.5, 3)
            instance.serial = next(serials)
            adapters.mark(instance, fixed=["x", "absent"], free=["n"])
            return instance

    class RecipeAdapter(adapters.Adapter):
        model_types = (Recipe,)

        def parts(self, model):
            return [part]

        def fresh_attributes(self, cls):
            return {"serial": serials.__next__} if cls is part else {}

    adapters.register_adapter(RecipeAdapter())
    recipe = sw.register_model(Recipe())
    one, other = recipe.build(), recipe.build()
    assert is_leaf(recipe)
    assert leaves(one) == leaves(copy.deepcopy(one)) == leaves(rebuilt(one)) == [3]
    assert structure(one) == structure(other)
    assert rebuilt(one).serial not in (one.serial, other.serial)
    assert leaves(sw.update(one, {"x": 0.7})) == [3]
    assert len(leaves(sw.update(one, {"x": jnp.ones(())}))) == 2
    one.x = 0.6
    assert leaves(one) == [0.6, 3]
    with raises(sw.DeclarationError, "Adapter"):
        adapters.register_adapter(RecipeAdapter)
