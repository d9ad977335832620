import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import Bag, Tuned, arr, assert_close, leaves, rebuilt

import sapwood as sw

pytestmark = pytest.mark.device


@pytest.fixture
def mesh():
    return Mesh(np.array(jax.devices()), ("d",))


def sharded(mesh):
    model = Bag(x=np.arange(8, dtype="f4"), inner=Tuned(np.float32(2), "k"), n=3)
    specs = sw.annotate(model, {"x": PartitionSpec("d")}, default=PartitionSpec())
    return jax.device_put(model, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)), specs


def test_shard_map(mesh):
    model, specs = sharded(mesh)
    scale = lambda m: sw.update(m, {"x": m.x * m.inner.x * m.n})
    result = jax.shard_map(scale, mesh=mesh, in_specs=(specs,), out_specs=specs)(model)
    assert_close(result.x, np.arange(8) * 6)
    assert result.x.sharding.is_equivalent_to(model.x.sharding, 1)


@pytest.mark.parametrize("jit", [jax.jit, sw.jit])
def test_donating_sharded_leaves(mesh, jit):
    model, _ = sharded(mesh)
    model = jax.tree.map(lambda x: x + 0, model)
    result = jit(lambda m, a, b: jax.tree.map(lambda x: x * a + b, m), donate_argnums=0)(
        model, 2.0, 1.0
    )
    assert model.x.is_deleted()
    assert_close(result.x, np.arange(8) * 2 + 1)


def test_packing_under_an_explicit_mesh():
    mesh = jax.make_mesh(
        (jax.device_count(),), ("d",), axis_types=(jax.sharding.AxisType.Explicit,)
    )
    model, _ = sharded(mesh)
    with (getattr(jax, "set_mesh", None) or jax.sharding.use_mesh)(mesh):
        result = sw.jit(lambda m, a, b: sw.pack([m, a]).unpack()[0].x * a + b)(model, 2.0, 1.0)
    assert_close(result, np.arange(8) * 2 + 1)


def test_no_tree_operation_moves_data(mesh):
    model, _ = sharded(mesh)
    small = Bag(a=arr(1, 2), inner=Tuned(jnp.float32(3), "k"))
    with jax.transfer_guard("disallow_explicit"):
        for tree in (model, small):
            sw.register_model(tree)
            sw.check(tree)
            hash(tree.inner)
            assert sw.diff(tree, rebuilt(copy.copy(tree))) == []
            assert sw.get(sw.update(tree, {"inner.knob": "j"}), "inner.x") is tree.inner.x
            assert len(sw.paths(tree)) == len(leaves(sw.annotate(tree, {"**": 0}))) == 2
            assert "inner.x" in sw.describe(tree)._repr_html_()
            assert len(sw.unstack(sw.stack([tree, tree]))) == 2
            assert sw.pack(tree).unpack().inner.knob == "k"
            parameters = sw.Parameters(tree)
            assert parameters.unravel(parameters.ravel()).inner.knob == "k"
