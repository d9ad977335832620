"""A derived attribute can first be read under any transform, or of a batch."""

import math

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.interpolate
from jax.sharding import PartitionSpec
from support import Bag, assert_close, class_with, raises, rebuilt

import sapwood as sw

CUBES = {
    "traced": "self.y = jnp.power(x, 3)",
    "validating": "if x <= 0: raise ValueError('x must be positive')\nself.y = x**3",
    "both": "if x <= 0: raise ValueError\nself.y = jnp.power(x, 3)",
    "quad": "self.y = quad(lambda t: 3 * t**2, 0, x)[0]",
    "type test": "self.y = x**3 if isinstance(x, float) else 0 * x",
    "caught": "try: self.y = math.pow(x, 3)\nexcept TypeError: self.y = 0.0",
}


def cube(how):
    return sw.register_model(
        class_with("x", f"self.x = x\n{CUBES[how]}", quad=scipy.integrate.quad)(2.0)
    )


@pytest.mark.parametrize("how", CUBES)
def test_values_and_slopes(how):
    model = cube(how)
    y = lambda x: sw.update(model, {"x": x}).y
    with jax.checking_leaks():
        found = jax.jit(jax.vmap(jax.value_and_grad(y)))(jnp.array([1.0, 3.0]))
    np.testing.assert_allclose(found, [[1, 27], [3, 27]], rtol=1e-4)


@pytest.mark.parametrize("how", ["traced", "validating"])
def test_further_transforms(how):
    model = cube(how)
    y = lambda x: sw.update(model, {"x": x}).y
    np.testing.assert_allclose(jax.hessian(y)(2.0), 12, rtol=1e-4)
    assert_close(jax.lax.scan(lambda c, x: (c + y(x), None), 0.0, jnp.array([1.0, 2.0]))[0], 9)
    total = lambda xs: sw.sum_parts(
        lambda m: jnp.arcsinh(m.y), [sw.update(model, {"x": x}) for x in xs]
    )
    assert str(jax.make_jaxpr(total)([1.0] * 12)).count("= asinh") == 1
    assert_close(jax.jit(total)([1.0, 2.0, 2.0]), np.arcsinh([1, 8, 8]).sum())


@pytest.mark.parametrize("how", ["traced", "validating"])
def test_a_first_read_under_shard_map(how):
    mesh = jax.make_mesh((jax.device_count(),), ("i",))
    model = cube(how)
    closed_over = rebuilt(model)
    read = lambda xs: xs * 0 + closed_over.y + sw.update(model, {"x": xs[0]}).y
    spread = PartitionSpec("i")
    xs = jax.device_put(jnp.arange(1.0, mesh.size + 1), jax.NamedSharding(mesh, spread))
    found = jax.jit(jax.shard_map(read, mesh=mesh, in_specs=spread, out_specs=spread))(xs)
    assert_close(found, 8 + np.arange(1.0, mesh.size + 1) ** 3)
    assert closed_over.y == 8


@pytest.mark.parametrize(
    ("formula", "x", "slope"),
    [
        ("math.exp(-(((x - 2459000) / 0.5) ** 2))", 2459000.5, -4 / math.e),
        ("math.exp(1 + x)", 1e-14, math.e),
        ("math.log(x)", 1e-20, 1e20),
        ("math.sqrt(1 - x * x) + math.acos(x)", 0.0, -1),
        ("math.atan2(x, -0.4)", 0.0, -2.5),
        ("x * x if x <= 1 else 1 / 0", 1.0, 2),
    ],
)
def test_finite_differences_find_their_own_step(formula, x, slope):
    model = sw.register_model(class_with("x", f"self.x, self.y = x, {formula}")(x))
    np.testing.assert_allclose(jax.grad(lambda m: m.y)(model).x, slope, rtol=1e-4)


def test_the_host_gives_arrays_parts_and_ints_of_array_and_complex_arguments():
    body = "self.w, self.z, self.n = w, z, int(abs(z))\n"
    body += "self.p = Bag(t=np.cumsum(np.array(w) ** 2) * abs(z), name='a')"
    model = sw.register_model(class_with("w, z", body, Bag=Bag)(np.array([1.0, 2.0]), 3.3 + 4.4j))
    slopes = jax.jit(jax.grad(lambda m: m.p.t.sum() * m.n / len(m.p.name)))(model)
    np.testing.assert_allclose([*slopes.w, slopes.z], [110, 110, 18 - 24j], rtol=1e-4)


def test_what_is_no_array_of_one_shape_is_refused_only_when_it_is_read_under_a_trace():
    body = "self.x, self.k = x, k\nself.f = CubicSpline([0, 1], [0, x])"
    body += "\nself.t = np.arange(int(10 * x))"
    body += "\nself.label, self.y, self.g = f'{x}', math.sqrt(x), CubicSpline([0, 1], [0, k])"
    model = sw.register_model(
        class_with("x, k", body, CubicSpline=scipy.interpolate.CubicSpline)(4.0, 2.0)
    )
    for name in ("f", "t", "label"):
        with raises(sw.LeafError, f"Model.{name}", "takes no tracers", "line", "static="):
            jax.jit(lambda m: (getattr(m, name), 0)[1])(model)
    p = sw.Parameters(model, fixed="k")
    assert jax.jit(lambda v: p.unravel(v).y * p.unravel(v).g(0.5))(jnp.array([9.0])) == 3
    assert "Model's constructor runs on the host" in str(sw.describe(model))
    assert "on the host" not in str(sw.describe(cube("traced")))


def test_a_symbolic_size():
    model = sw.register_model(mixture()(np.ones(4, "f4")))
    shape = jax.export.symbolic_shape("n")
    spec = jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape, x.dtype), model)
    assert_close(jax.export.export(jax.jit(lambda m: m.y))(spec).call(model), [0.25] * 4)


def test_the_constructors_own_error_reaches_the_user():
    model = sw.update(cube("validating"), {"x": -1.0})
    with pytest.raises(ValueError, match="x must be positive"):
        model.y
    with pytest.raises(Exception, match="x must be positive"):
        jax.jit(lambda m: m.y)(model).block_until_ready()


def mixture(check=""):
    return class_with("w", f"{check}\nself.w, self.y, self.top = w, w / w.sum(), w.max()")


@pytest.mark.parametrize("check", ["", "assert w.min() > 0"])
def test_a_batch_is_replayed_for_each_sample(check):
    cls, chain = mixture(check), np.array([[1.0, 3.0], [2.0, 2.0], [4.0, 1.0]])
    p = sw.Parameters(sw.register_model(cls(chain[0])))
    expected = chain / chain.sum(axis=1, keepdims=True)
    batches = [p.unravel(chain), p.unravel(jnp.asarray(chain)), sw.stack(map(cls, chain))]
    with jax.checking_leaks():
        for batch in [*batches, jax.vmap(p.unravel)(chain)]:
            assert_close(batch.y, expected), assert_close(batch.top, [3, 2, 4])
            assert_close(jax.vmap(lambda m: m.y)(batch), expected)
    assert_close(jax.jit(lambda v: p.unravel(v).y)(np.stack([chain] * 2)), [expected] * 2)
    assert p.unravel(chain[:0]).y.shape == (0, 2)


def test_a_class_with_two_ranks_is_refused_only_if_the_two_readings_differ():
    cls = sw.register_model(class_with("x", "self.x, self.y, self.mean = x, 2 * x, np.mean(x)"))
    lone, several = cls(1.0), cls(np.array([1.0, 3.0]))
    assert rebuilt(lone).mean == 1 and rebuilt(several).y.tolist() == [2, 6]
    with raises(sw.StructureError, "Model.mean", "batch", "subclass"):
        rebuilt(several).mean
    assert rebuilt(sw.register_model(type("Several", (cls,), {})(np.array([1.0, 3.0])))).mean == 2


def test_what_differs_among_samples_in_more_than_numbers_is_refused():
    cls = sw.register_model(class_with("x", "self.x, self.label = x, f'{x}'"))
    batch = sw.stack([cls(1.0), cls(2.0)])
    with raises(sw.LeafError, "Model.label", "unstack"):
        batch.label
    assert [each.label for each in sw.unstack(batch)] == ["1.0", "2.0"]
