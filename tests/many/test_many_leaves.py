"""Many leaves from one array, and one array from many leaves, make only small programs."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Pair, assert_close, assert_same_tree, leaves

import sapwood as sw

pytestmark = pytest.mark.device


def pairs(count):
    return [Pair(n + 0.5, -1.0 * n) for n in range(count)]


def total(parts):
    return sw.sum_parts(lambda part: jnp.sin(part.a) * part.b, parts)


def lines(lowered):
    return lowered.as_text().count("\n")


@pytest.mark.parametrize("use", [total, lambda parts: sw.stack(parts).a.sum()])
def test_the_program_does_not_grow_with_the_parts(use):
    def sizes(count):
        parameters, packed = sw.Parameters(pairs(count)), sw.pack(pairs(count))
        return [
            lines(
                jax.jit(jax.grad(lambda v: use(parameters.unravel(v)))).lower(parameters.ravel())
            ),
            lines(jax.jit(jax.grad(lambda p: use(p.unpack()))).lower(packed)),
        ]

    assert sizes(20) == sizes(700)


def test_the_arguments_of_sapwood_jit_are_read_from_their_buffer():
    def operands(count):
        seen = []

        def fn(parts):
            seen.append(jax.make_jaxpr(lambda: total(parts))())
            return total(parts)

        assert_close(sw.jit(fn)(pairs(count)), sum(np.sin(p.a) * p.b for p in pairs(count)))
        # A derivative rule watches the separate scalars, but only a derivative reads them.
        work = [each for each in seen[0].eqns if each.primitive.name != "custom_jvp_call"]
        return len(
            {id(v) for each in work for v in each.invars} & set(map(id, seen[0].jaxpr.constvars))
        )

    assert operands(10) == operands(50) > 0


@pytest.mark.parametrize("jit", [sw.jit, jax.jit])
def test_derivatives_by_many_scalar_arguments(jit):
    parts = pairs(70)
    slopes = jit(jax.grad(total))(parts)
    assert_close(leaves(slopes), np.ravel([(np.cos(p.a) * p.b, np.sin(p.a)) for p in parts]))
    along = jit(lambda parts: jax.jvp(total, [parts], [parts])[1])(parts)
    np.testing.assert_allclose(along, np.dot(leaves(slopes), leaves(parts)), rtol=1e-4)
    column = lambda parts: sw.stack(parts).a
    pulled = jit(lambda parts, g: jax.vjp(column, parts)[1](g))(parts, np.arange(70.0))
    assert leaves(pulled)[::2] == list(range(70))


def test_a_column_is_read_as_it_now_is():
    parameters = sw.Parameters(pairs(40))

    @jax.jit
    def column(vector):
        parts = parameters.unravel(vector)
        parts[0].a, parts[39].b = parts[39].b, parts[0].a
        parts[1].a += 100
        parts[2].a = 7.0
        return sw.stack(parts).a

    assert_close(column(parameters.ravel())[:4], [-39, 101.5, 7, 3.5])


def test_a_buffer_is_forgotten_with_its_pieces():
    parameters, watchers = sw.Parameters(pairs(40)), []

    def fn(vector):
        parts = parameters.unravel(vector)
        watchers.extend(map(weakref.ref, leaves(parts)))
        return total(parts)

    with jax.checking_leaks():
        jax.make_jaxpr(jax.grad(fn))(parameters.ravel())
    gc.collect()
    assert [watcher() is None for watcher in watchers] == [True] * 80


@pytest.mark.parametrize("count", [32, 33, 65, 128, 1100])
def test_outside_a_trace_nothing_is_transferred(count):
    model = pairs(count)
    parameters, packed = sw.Parameters(model), sw.pack(model)
    vector = jax.device_put(parameters.ravel())
    with jax.transfer_guard("disallow"):
        unravelled, unpacked = parameters.unravel(vector), packed.unpack()
        stacked = sw.stack(unravelled)
        unstacked = sw.unstack(stacked)
    for found in (unravelled, unpacked, unstacked):
        assert [float(leaf) for leaf in leaves(found)] == leaves(model)
    assert stacked.a.tolist() == [part.a for part in model]


def test_outside_a_trace_the_programs_do_not_grow(caplog):
    def longest_message(count):
        vector = jnp.arange(count, dtype="float16")
        caplog.clear()
        with jax.log_compiles():  # Each message lists a program's arguments.
            sw.stack(sw.unstack({"x": vector}))
        return max(message.count("float16") for message in caplog.messages)

    assert longest_message(1500) <= 32


def test_rows_keep_their_types_and_their_device():
    device = jax.devices()[-1]
    block = Pair(jax.random.split(jax.random.key(0), 70), jax.vmap(lambda _: 2.0)(np.arange(70)))
    rows = sw.unstack(jax.device_put(block, device))
    assert {leaf.device for leaf in leaves(rows)} == {device}
    assert_same_tree(rows[69].b, block.b[69])
    again = sw.stack(rows)
    assert np.array_equal(jax.random.key_data(again.a), jax.random.key_data(block.a))


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_rows_keep_their_sharding(axis_type):
    mesh = jax.make_mesh(
        (jax.device_count(),), ("d",), axis_types=(getattr(jax.sharding.AxisType, axis_type),)
    )
    sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec(None, "d"))
    host = np.arange(70 * 2 * jax.device_count(), dtype="f4").reshape(70, -1)
    rows = sw.unstack(jax.device_put(host, sharding))
    assert rows[69].addressable_shards[0].data.shape == (2,)
    assert_close(sw.stack(rows), host)
    total = jax.jit(lambda rows: sw.sum_parts(jnp.sqrt, rows))(rows)
    assert total.addressable_shards[0].data.shape == (2,)
    assert_close(total, np.sqrt(host).sum(0))


def test_a_sharded_leading_axis_can_be_unstacked():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))
    host = np.arange(70 * jax.device_count(), dtype="f4")
    rows = sw.unstack(
        jax.device_put(host, jax.NamedSharding(mesh, jax.sharding.PartitionSpec("d")))
    )
    assert_close(np.array(rows), host)
