import collections
import dataclasses
import enum
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Bag, Gaussian, Tuned, assert_same_tree, raises, run_script, scene, structure

import sapwood as sw
from sapwood._declare import codec, registry

Point = collections.namedtuple("Point", "x y")


class Band(enum.Enum):
    G = "green"


class Access(enum.Flag):
    READ, WRITE = 1, 2


@dataclasses.dataclass(frozen=True)
class Config:
    steps: int


def serialized(tree):
    return jax.export.export(jax.jit(lambda t: t))(tree).serialize()


def test_static_values_round_trip_exactly():
    values = [
        None, True, 2**80, "é", b"\0", -0.0, float("nan"), 1j, (1, (1.0,)), frozenset([1, "a"]),
        Band.G, Access.READ | Access.WRITE, np.dtype("f2"), jnp.dtype("bfloat16"), np.float32(0.1),
        np.dtype(">f8"), frozenset({np.dtype(">i2")}),
        jnp.float32, int, jnp.tanh, jax.nn.relu, serialized, len, Point(1, 2), Config(3),
        Tuned(1, 2),
    ]  # fmt: skip
    tree = [
        [Tuned(1.0, value) for value in values],
        Bag(x=1.0, a=[1, {"k": {2}}]),
        scene(),
        sw.pack([scene(), Point(1.0, None)]),
    ]
    tree = jax.tree.map(jnp.float32, tree)  # older JAX does not store weak types
    loaded = jax.export.deserialize(serialized(tree))
    assert loaded.out_tree == structure(tree)
    assert_same_tree(loaded.call(tree), tree)


@pytest.mark.parametrize("value", [lambda: 1, object(), (1, range(2))])
def test_a_value_with_no_portable_form_is_refused_by_name(value):
    with raises(sw.StaticValueError, "Tuned.knob", "portable"):
        serialized(Tuned(1.0, value))


def test_loads_in_another_process(tmp_path):
    (tmp_path / "export").write_bytes(serialized(scene()))
    source = """
        import jax, support
        loaded = jax.export.deserialize(bytearray(open("export", "rb").read()))
        assert jax.tree.structure((( support.scene(),), {})) == loaded.in_tree
        if loaded.platforms == ("cpu",):
            assert loaded.call(support.scene()).source.x.sigma == 6
    """
    run_script(tmp_path, source)


def test_a_redefined_class_exports_too():
    for _ in range(2):
        model = sw.register_model(type("Cell", (Bag,), {}))(x=1.0)
        assert type(jax.export.deserialize(serialized(model)).call(model)) is type(model)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"sapwood": 2}, ["format 2", "Upgrade"]),
        ({"sapwood": 1}, ["Gaussian", "damaged"]),
        ({"sapwood": 1, "attributes": [["a"], ["a"]]}, ["damaged"]),
        ({"sapwood": 1, "attributes": [["a", ["name", "this:s"]]]}, ["Import this"]),
        (
            {"sapwood": 1, "attributes": [["a", ["enum", "builtins:print", "x"]]]},
            ["different kind"],
        ),
    ],
)
def test_bad_data(data, words):
    with raises(sw.FormatError, *words):
        codec.decode(Gaussian, registry.load_aux, json.dumps(data).encode())
