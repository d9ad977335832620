"""A class that JAX has a type for is one of its leaves, and stays one inside a model."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import sapwood as sw

hijax = pytest.importorskip("jax.experimental.hijax")
if not hasattr(hijax, "HiPrim"):
    pytest.skip("These tests use the newest form of hijax.", allow_module_level=True)

SCALAR = jax.core.ShapedArray((), jnp.float32)


class Boxed:
    def __init__(self, value):
        self.value = value


@dataclasses.dataclass(frozen=True)
class BoxedType(hijax.HiType):
    def lo_ty(self):
        return [SCALAR]

    def lower_val(self, boxed):
        return [boxed.value]

    def raise_val(self, value):
        return Boxed(value)

    def to_tangent_aval(self):
        return SCALAR


hijax.register_hitype(Boxed, lambda _: BoxedType())


class Unbox(hijax.HiPrim):
    def __init__(self):
        self.in_avals, self.out_aval, self.params = (BoxedType(),), SCALAR, {}
        super().__init__()

    def expand(self, boxed):
        return boxed.value

    def vjp_fwd(self, _, boxed):
        return self(boxed), None

    def vjp_bwd_retval(self, _, slope):
        return (slope,)


@pytest.mark.parametrize("jit", [jax.jit, sw.jit])
@pytest.mark.parametrize("is_met_by_a_flatten", [False, True])
def test_a_hijax_value_stays_a_traced_leaf(jit, is_met_by_a_flatten):
    class Model:
        def __init__(self, scale, boxes):
            self.scale, self.boxes, self.dtype = scale, boxes, jnp.float32

    boxed = Boxed(jnp.float32(3.0))
    model = Model(jnp.float32(2.0), [boxed])
    sw.register_model(Model if is_met_by_a_flatten else [model, boxed])
    assert jax.tree.leaves(model) == [2.0, boxed]
    assert jax.tree.leaves(boxed) == [boxed]
    product = lambda model: model.scale * Unbox()(model.boxes[0])
    assert jit(product)(model) == 6.0
    assert jit(product)(Model(jnp.float32(2.0), [Boxed(jnp.float32(4.0))])) == 8.0
    slopes = jax.grad(product)(model)
    assert (slopes.scale, slopes.boxes) == (3.0, [2.0])
