"""Whatever the function does, values and derivatives are the loop's, from a program of fixed size.

A *stage* takes three numbers and a part, and gives three numbers. Each is tried alone, and then in
seeded chains.
"""

import functools
import math
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import leaves, structure

import sapwood as sw

pytestmark = pytest.mark.device

SEEDS = int(os.environ.get("SAPWOOD_TEST_SEEDS", 2))
EPOCH = 2_459_000.0  # A Julian date. The nearest float32 numbers are a quarter of a day apart.
X = np.array([0.1, 0.4, 0.9], "f4")
TABLE = np.random.default_rng(0).uniform(0.5, 1, (50, 3)).astype("f4")
STAGES = {}


@sw.register_model(static=["scale", "epoch"])
class Part:
    def __init__(self, a, b, scale, epoch, n: int):
        self.a, self.b, self.scale, self.epoch, self.n = a, b, scale, epoch, n


def model(count, rng):
    """Parts with even and odd `n` take different paths through some stages."""
    number = functools.partial(rng.uniform, 0.5, 1.5)
    return [Part(number(), number(), number(), EPOCH + number(), n) for n in range(count)]


def stage(fn):
    STAGES[fn.__name__] = fn
    return fn


@stage
def arithmetic(y, part, parts):
    return part.a * jnp.sin(y + part.b) * math.sqrt(part.scale)


@stage
def python_branch(y, part, parts):
    return y * part.a if part.n % 2 else jnp.cos(y * part.b) ** 2


@stage
def table_row(y, part, parts):
    return (y * part.a * jnp.asarray(TABLE))[part.n] + TABLE[part.n]


@stage
def strided_window(y, part, parts):
    return y * jnp.sin(part.b * jnp.arange(60.0))[part.n : part.n + 6 : 2]


@stage
def indexed_update(y, part, parts):
    return y.at[part.n % 3].multiply(part.a**2)


@stage
def guarded_branch(y, part, parts):
    # The branch that is not taken has no finite slope, so it must not run.
    shifted = part.a - 1
    return lax.cond(shifted > 0, lambda: y * jnp.sqrt(shifted + 0.1), lambda: y * part.scale)


@stage
def switch(y, part, parts):
    branches = [lambda z: z * part.scale, lambda z: z * part.b**2, jnp.tanh]
    return lax.switch(part.n % 3, branches, y)


@stage
def while_loop(y, part, parts):
    count = lax.while_loop(lambda k: k < part.n % 4, lambda k: k + part.scale, 0.0)
    return y * part.a + count


@stage
def fori_loop(y, part, parts):
    return lax.fori_loop(0, 3, lambda k, z: jnp.sin(z * part.scale + k * part.a), y)


@stage
def scan(y, part, parts):
    def step(carry, item):
        return carry * part.scale + item * part.b, jnp.sin(carry) * part.a

    last, seen = lax.scan(step, part.a * y[0], y, reverse=True)
    return seen + last


@stage
def inner_jit(y, part, parts):
    weights = TABLE[part.n]
    return jax.jit(lambda z: jnp.tanh(z * part.scale * weights) * part.b)(y)


@stage
def jit_of_the_part(y, part, parts):
    return sw.jit(lambda z, each: z * each.a * each.scale)(y, part)


@stage
def inner_vmap(y, part, parts):
    return jax.vmap(lambda z: jnp.sin(z * part.a) * part.scale)(y)


@stage
def inner_grad(y, part, parts):
    return jax.grad(lambda z: jnp.sum(jax.nn.softplus(z * part.a) * part.scale))(y)


@stage
def checkpoint(y, part, parts):
    return jax.checkpoint(lambda z: jnp.sin(z * part.scale) * part.a)(y)


@stage
def library_rule(y, part, parts):
    return jax.nn.relu(y * part.a - 0.3) + jnp.logaddexp(y, part.b)


@stage
def linear_solve(y, part, parts):
    return jnp.linalg.solve(jnp.eye(3) * (2 + part.a) + part.scale / 10, y)


@stage
def custom_jvp(y, part, parts):
    slope = 2.0 + part.n % 2  # Rules that read different numbers are different kinds.

    @jax.custom_jvp
    def rounded(z):
        return jnp.sin(z)

    rounded.defjvp(lambda zs, dzs: (rounded(zs[0]), slope * jnp.cos(zs[0]) * dzs[0]))
    return rounded(y * part.a)


@stage
def custom_vjp(y, part, parts):
    slope = 2.0 + part.n % 2

    @jax.custom_vjp
    def scaled(z):
        return z * z

    scaled.defvjp(lambda z: (z * z, z), lambda z, g: (slope * z * g,))
    return scaled(jnp.sin(y * part.b))


@stage
def callback(y, part, parts):
    on_host = lambda z: np.float32(np.cos(z) * part.scale)
    shape = jax.ShapeDtypeStruct((), np.float32)
    return y * jax.pure_callback(
        on_host, shape, lax.stop_gradient(part.a), vmap_method="sequential"
    )


@stage
def random_key(y, part, parts):
    return y * part.a + jax.random.uniform(jax.random.key(part.n), (3,))


@stage
def rbg_key(y, part, parts):
    return y * part.a + jax.random.uniform(jax.random.key(part.n, impl="rbg"), (3,))


@stage
def caught_exception(y, part, parts):
    try:
        return y * part.a * (1 / (part.n % 2))
    except ZeroDivisionError:
        return y + part.b


@stage
def identity(y, part, parts):
    return y if part in parts[:2] else y * parts[0].a * {parts[2]: 3.0}.get(part, part.b)


@stage
def nested_sum(y, part, parts):
    pull = lambda other: jnp.sin(y * other.a - part.b) * other.scale
    return sw.sum_parts(pull, parts[:3])


@stage
def float64_on_the_host(y, part, parts):
    return y * part.a * ((EPOCH + X.astype("f8")).ravel() - part.epoch)


@stage
def known_while_tracing(y, part, parts):
    with jax.ensure_compile_time_eval():
        factor = float(jnp.cos(part.scale))
    return y * part.b * factor


def ours(fn, parts, **options):
    return sw.sum_parts(fn, parts, **options), sw.map_parts(fn, parts, **options)


def loop(fn, parts):
    return sum(fn(part) for part in parts), jnp.stack([fn(part) for part in parts])


def cost_of(way, stages, parameters):
    def cost(vector):
        parts = parameters.unravel(vector)
        chain = lambda part: functools.reduce(
            lambda y, f: f(y, part, parts), stages, jnp.asarray(X)
        )
        total, stacked = way(chain, parts)
        return jnp.sum(jnp.sin(total)) + jnp.sum(stacked**2 * TABLE[: len(parts)])

    return cost


def assert_agree(transform, stages, parameters, **options):
    found, expected = (
        jax.jit(transform(cost_of(way, stages, parameters)))(parameters.ravel())
        for way in (functools.partial(ours, **options), loop)
    )
    assert structure(found) == structure(expected)
    for one, other in zip(leaves(found), leaves(expected)):
        assert one.dtype == other.dtype and np.isfinite(other).all()
        np.testing.assert_allclose(one, other, rtol=1e-3, atol=1e-4 * abs(other).max())


def to_second_order(cost):
    # Reverse mode twice is the one way to a Hessian that `custom_vjp` allows.
    return lambda v: (*jax.value_and_grad(cost)(v), jax.jacrev(jax.grad(cost))(v))


def in_vmap(fn):
    return lambda v: jax.vmap(fn)(jnp.stack([v, v * 1.01]))


@pytest.mark.parametrize("name", STAGES)
def test_each_stage(name):
    parameters = sw.Parameters(model(6, random.Random(1)))
    assert_agree(jax.value_and_grad, [STAGES[name]], parameters)


@pytest.mark.parametrize("name", STAGES)
def test_each_stage_with_fixed_arguments_and_stored_values(name):
    parameters = sw.Parameters(model(4, random.Random(1)), fixed=["[1].a", "[2].b"])

    def slopes(way):
        @jax.jit
        def cost(parts):
            kept = []
            fn = lambda part: kept.append(STAGES[name](jnp.asarray(X), part, parts)) or kept[-1]
            return jnp.sum(jnp.sin(way(fn, parts)) * kept[1] + kept[2])

        def of_vector(vector):
            parts = parameters.unravel(vector)
            for part in parts:  # Fixed numbers then arrive as arguments, as the free ones do.
                part.a, part.b = jnp.float32(part.a), jnp.float32(part.b)
            return cost(parts)

        return jax.jit(jax.grad(of_vector))(parameters.ravel())

    expected = slopes(lambda fn, parts: sum(map(fn, parts)))
    np.testing.assert_allclose(slopes(sw.sum_parts), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", STAGES)
def test_the_program_does_not_grow_with_the_parts(name):
    def lines(count):
        parameters = sw.Parameters(model(count, random.Random(1)))
        cost = cost_of(ours, [STAGES[name]], parameters)
        return jax.jit(jax.grad(cost)).lower(parameters.ravel()).as_text().count("\n")

    assert lines(48) <= lines(24) + 5  # Unmerged parts would need several lines each.


@pytest.mark.parametrize("seed", range(SEEDS))
def test_chains_of_stages(seed):
    rng = random.Random(seed)
    names = sorted(STAGES)
    stages = [STAGES[name] for name in (*names[seed % 12 :: 12][:2], rng.choice(names))]
    rng.shuffle(stages)
    parts = model(rng.randrange(4, 6), rng)
    tied = rng.choice([{}, {"[1].a": "[3].a"}])
    parameters = sw.Parameters(parts, fixed=rng.choice([(), "[2].b", "*.b"]), tied=tied)
    transform = [to_second_order, lambda cost: in_vmap(to_second_order(cost))][seed % 2]
    assert_agree(transform, stages, parameters, batch_size=rng.choice([None, None, 2]))
