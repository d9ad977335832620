"""Each tool is held against the same code by hand, on explicitly sharded and symbolic arrays.

Where JAX refuses the code by hand, the tool may do either.
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support import Bag, assert_close, leaves, raises, tree_map

import sapwood as sw

pytestmark = pytest.mark.device
NUMBERS = np.arange(1, 17, dtype=np.float32).reshape(4, 4)
set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh


@sw.register_model
class Area:
    def __init__(self, side):
        self.side, self.area = side, side * side


def sharded(fn, spec, is_in_mesh, is_compiled):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(AxisType.Explicit,), devices=jax.devices()[:2])
    numbers = jax.device_put(NUMBERS, NamedSharding(mesh, PartitionSpec(*spec)))
    with set_mesh(mesh) if is_in_mesh else contextlib.nullcontext():
        return (jax.jit(fn) if is_compiled else fn)(numbers)


def symbolic(fn, shape="n, 4"):
    numbers = jax.ShapeDtypeStruct(export.symbolic_shape(shape), NUMBERS.dtype)
    return export.export(jax.jit(fn))(numbers).call(NUMBERS)


WAYS = {
    "rows": functools.partial(sharded, spec=["d"], is_in_mesh=False, is_compiled=False),
    "rows in a mesh": functools.partial(sharded, spec=["d"], is_in_mesh=True, is_compiled=True),
    "columns": functools.partial(sharded, spec=[None, "d"], is_in_mesh=False, is_compiled=True),
    "columns in a mesh": functools.partial(
        sharded, spec=[None, "d"], is_in_mesh=True, is_compiled=False
    ),
    "symbolic": symbolic,
}


def parts(x):
    return [Bag(x=x + n, weight=float(n)) for n in range(3)]


def term(part):
    return part.x * part.weight


def restacked(x):
    first, second, third = sw.unstack(jnp.stack([x, x + 1, x + 2]))
    return sw.stack([third, first, x, second])


def looked_over(x):
    assert "x" in str(sw.describe(Bag(x=x)))
    assert sw.diff(Bag(x=x + 1), Bag(x=x + 2)) == []
    sw.check(Bag(x=x))
    return x


def through_a_vector(x, **options):
    parameters = sw.Parameters(Bag(x=x, weight=2.0), **options)
    return term(parameters.unravel(parameters.ravel()))


def from_vectors(x, leader="a", mapped=lambda fn: fn):
    model = {"a": 1.0, "b": np.arange(4.0), "c": 0.0, "d": 3.0}
    parameters = sw.Parameters(model, fixed=["b[2]", "d"], tied={"c": leader})
    model = mapped(parameters.unravel)(x)
    return model["b"][:, 2] * model["b"][:, 3] + model["c"] * model["d"]


def from_vectors_by_hand(x):
    return 2 * x[:, 3] + x[:, 0] * 3


CASES = {
    "stack": (lambda x: sw.stack(parts(x)).x, lambda x: jnp.stack([p.x for p in parts(x)])),
    "stack out of order": (restacked, lambda x: jnp.stack([x + 2, x, x, x + 1])),
    "unstack": (lambda x: sw.unstack(Bag(x=x)), list),
    "unstack a vector": (lambda x: sw.unstack(x[:, 0]), lambda x: list(x[:, 0])),
    "vmap": (lambda x: sw.vmap(term, {"x": 0})(Bag(x=x, weight=2.0)), jax.vmap(lambda x: x * 2)),
    "pack": (lambda x: term(sw.pack(Bag(x=x, weight=2.0)).unpack()), lambda x: x * 2),
    "jit": (lambda x: sw.jit(lambda p, y: term(p) + y)(parts(x)[1], 1.0), lambda x: x + 2),
    "get": (lambda x: sw.get(Bag(x=x), "x[*, 1]"), lambda x: x[:, 1]),
    "update": (lambda x: sw.update(Bag(x=x), {"x[*, 1]": 7.0}), lambda x: x.at[:, 1].set(7.0)),
    "derived": (lambda x: tree_map(lambda _: x, Area(1.0)).area, lambda x: x * x),
    "describe, diff and check": (looked_over, lambda x: x),
    "fixed": (functools.partial(through_a_vector, fixed="x"), lambda x: x * 2),
}
if jax.__version_info__ >= (0, 10):  # JAX 0.6.2 gathers from no sharded array.
    CASES["vectors"] = from_vectors, from_vectors_by_hand
    CASES["mapped vectors"] = (lambda x: from_vectors(x, mapped=jax.vmap), from_vectors_by_hand)
    CASES["computed tie"] = (lambda x: from_vectors(x, lambda m: m["a"]), from_vectors_by_hand)
for options in ({}, {"batch_size": 2}, {"alike": True}, {"alike": True, "batch_size": 2}):
    CASES[f"map_parts {options}"] = (
        lambda x, options=options: sw.map_parts(term, parts(x), **options),
        lambda x: jnp.stack(list(map(term, parts(x)))),
    )
    CASES[f"sum_parts {options}"] = (
        lambda x, options=options: sw.sum_parts(lambda w: w * x, [1.0, 2.0, 3.0], **options),
        lambda x: 6 * x,
    )


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize(("tool", "by_hand"), CASES.values(), ids=CASES)
def test_a_tool_works_wherever_the_code_by_hand_does(tool, by_hand):
    compared = 0
    for way in WAYS.values():
        try:
            expected = way(by_hand)
        except Exception:  # JAX has no public type for its refusals of a sharding.
            continue
        compared += 1
        for found, wanted in zip(leaves(way(tool)), leaves(expected), strict=True):
            assert_close(found, wanted)
    assert compared


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("way", [name for name in WAYS if name != "symbolic"])
def test_a_sharded_leaf_goes_through_a_vector(way):
    assert_close(WAYS[way](through_a_vector), NUMBERS * 2)


def test_a_symbolic_length_that_must_be_known_is_refused_by_name():
    with raises(sw.StructureError, "x", "symbolic", "vmap"):
        symbolic(lambda x: sw.unstack(Bag(x=x)))
    with raises(sw.LeafError, "x has the symbolic shape", "fixed='x'"):
        symbolic(through_a_vector)
