"""While JAX compiles, the function still meets the real parts, and its effects are the loop's."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback
from jax.sharding import PartitionSpec
from support import Bag, Pair, arr, assert_close, count_kinds, leaves, run_script

import sapwood as sw

pytestmark = pytest.mark.device

NUMBERS = [1.0, 2.0, 4.0]


def compiled(function, fn, parts=NUMBERS):
    return jax.jit(functools.partial(function, fn))(parts)


def test_the_function_meets_each_real_part_once_in_order():
    class Unregistered:
        pass

    parts, seen = [Unregistered() for _ in range(5)], []
    jax.jit(lambda x: sw.sum_parts(lambda part: seen.append(part) or x * 2, parts))(1.0)
    assert seen == parts


def test_a_generator_may_reuse_one_object():
    def changing(xs):
        part = Bag(x=0.0)
        for x in xs:
            part.x = x * 2
            yield part

    run = lambda xs: sw.map_parts(lambda part: part.x + 1, changing(xs))
    assert_close(run(NUMBERS), [3, 5, 9])
    assert_close(jax.jit(run)(NUMBERS), [3, 5, 9])


def test_parts_can_be_compared_with_each_other():
    def totals(bodies):
        masked, weights = bodies[:1], {bodies[1]: 10.0}
        functions = [
            lambda b: 0.0 if b in masked else b.mass,
            lambda b: weights.get(b, 1.0) * b.mass,
            lambda b: sum(b.mass * other.mass for other in bodies if other != b),
        ]
        return [sw.sum_parts(fn, bodies) for fn in functions]

    assert jax.jit(totals)([Bag(mass=mass) for mass in NUMBERS]) == [6, 25, 28]


def test_an_exception_that_is_caught_concerns_only_its_part():
    def term(residual, sigma):
        try:
            return residual**2 / sigma**2 * (1 / sigma) * sigma
        except ZeroDivisionError:
            return 0.0 * residual

    total = lambda rs: sw.sum_parts(lambda pair: term(*pair), zip(rs, [0.5, 0.0, 1.0]))
    assert jax.jit(total)([1.0, 2.0, 3.0]) == 13


@pytest.mark.parametrize(
    "mistake", [lambda x: x if x > 0 else -x, lambda x: x * jnp.ones(2) + jnp.ones(3), np.asarray]
)
def test_an_error_from_jax_is_the_loops_own(mistake):
    fn = lambda x: mistake(x * 2)
    with pytest.raises(Exception) as expected:
        jax.jit(lambda xs: sum(map(fn, xs)))(NUMBERS)
    with pytest.raises(expected.type) as found:
        compiled(sw.sum_parts, fn)
    assert str(found.value)[:60] == str(expected.value)[:60]


def test_in_place_operators_are_pythons():
    def run(x):
        counts = np.zeros(2)

        def fn(step):
            np.add(counts, step, out=counts)
            return x * counts.copy()

        return sw.map_parts(fn, NUMBERS)

    assert_close(jax.jit(run)(1.0), [[1, 1], [3, 3], [7, 7]])


@pytest.mark.parametrize("dtype", ["int32", "float32", "float64"])
def test_a_counter_in_a_numpy_array_is_read_before_it_moves_on(dtype):
    counter = np.zeros((), dtype)

    def fn(x):
        counter[...] += 1
        return x * counter

    assert_close(compiled(sw.map_parts, fn), [1, 4, 12])


def test_what_the_function_stores_can_be_used_afterwards():
    def cost(parts):
        def fn(part):
            part.square = part.x**2
            return part.square + 1

        return sw.sum_parts(fn, parts) + parts[1].square * jnp.sin(parts[2].square)

    value, slopes = jax.jit(jax.value_and_grad(cost))([Bag(x=x) for x in NUMBERS])
    assert_close(value, 24 + 4 * np.sin(16))
    assert_close(leaves(slopes), [2, 4 + 4 * np.sin(16), 8 + 32 * np.cos(16)])


def test_a_stored_value_can_be_returned_from_the_compiled_function():
    def run(xs):
        kept = []
        return sw.sum_parts(lambda x: kept.append(x * 2) or x, xs), kept

    assert jax.jit(run)(NUMBERS) == (7, [2, 4, 8])


def test_a_cache_that_the_first_part_fills_serves_the_others():
    def run(count, scale):
        shared = functools.cache(lambda: jnp.exp(scale))
        return sw.sum_parts(lambda n: jnp.sin(shared() * n), range(count))

    assert_close(jax.jit(run, static_argnums=0)(9, 0.0), np.sin(np.arange(9)).sum())
    assert str(jax.make_jaxpr(run, static_argnums=0)(9, 0.0)).count("= sin") == 2


def test_each_part_may_depend_on_the_one_before():
    def run(xs):
        state = [0.0]

        def fn(x):
            state[0] = state[0] * 2 + x
            return state[0]

        return sw.map_parts(fn, xs)

    assert_close(jax.jit(run)(NUMBERS), [1, 4, 12])


def test_what_was_stored_before_an_error_can_still_be_used():
    def run(xs):
        kept = []
        try:
            sw.sum_parts(lambda x: kept.append(x * 2) or 1 / (3 - len(kept)), xs)
        except ZeroDivisionError:
            return sum(kept)

    assert jax.jit(run)(NUMBERS) == 14


def test_cyclic_parts_work():
    def run(xs):
        parts = [[x] for x in xs]
        for part in parts:
            part.append(part)
        return sw.sum_parts(lambda part: part[1][0] * 2, parts)

    assert jax.jit(run)(NUMBERS) == 14


def test_under_grad_alone_the_function_can_read_values():
    fn = lambda x: x**2 if x > 1.5 else -x
    assert jax.grad(functools.partial(sw.sum_parts, fn))(NUMBERS) == [-1, 4, 8]


def test_a_branch_keeps_a_part_out_of_an_endless_loop(tmp_path):
    source = """
        import jax, sapwood as sw

        def first_past_ten(step):
            walk = lambda: jax.lax.while_loop(lambda x: x < 10, lambda x: x + step, 0.0 * step)
            return jax.lax.cond(step > 0, walk, lambda: 0.0 * step)

        print(jax.jit(lambda steps: sw.sum_parts(first_past_ten, steps))([0.0, 4.0]))
    """
    assert run_script(tmp_path, source).split()[-1] == "12.0"


def test_a_rule_for_the_gradient_may_read_its_own_part():
    def clipped(x, limit):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g: (jnp.minimum(g, limit),))
        return 3 * identity(x)

    cost = lambda xs: sw.sum_parts(lambda pair: clipped(*pair), zip(xs, [0.5, 1.5, 2.5]))
    assert jax.jit(jax.grad(cost))(NUMBERS) == jax.grad(jax.jit(cost))(NUMBERS) == [0.5, 1.5, 2.5]


def test_a_rule_may_be_put_on_a_function_from_jax():
    def rounded(x, slope):
        straight_through = jax.custom_jvp(jnp.floor)
        straight_through.defjvps(lambda tangent, *_: slope * tangent)
        return straight_through(x)

    cost = lambda xs: sw.sum_parts(lambda pair: rounded(*pair), zip(xs, [0.5, 1.5, 2.5]))
    assert jax.jit(jax.grad(cost))(NUMBERS) == [0.5, 1.5, 2.5]


def test_rules_may_differ_only_in_their_second_derivative():
    def with_curvature(x, curvature):
        slope = jax.custom_jvp(lambda x: x)
        slope.defjvps(lambda tangent, *_: curvature * tangent)
        value = jax.custom_jvp(lambda x: x)
        value.defjvps(lambda tangent, _, x: slope(x) * tangent)
        return value(x)

    cost = lambda xs: sw.sum_parts(lambda pair: with_curvature(*pair), zip(xs, [0.5, 1.5, 2.5]))
    assert_close(jax.jit(jax.hessian(cost))(arr(*NUMBERS)), np.diag([0.5, 1.5, 2.5]))


def test_a_custom_rule_keeps_no_tracer_alive():
    with jax.checking_leaks():
        assert compiled(sw.sum_parts, jax.nn.relu) == 7


def test_a_rule_that_cannot_be_traced_matters_only_to_a_gradient():
    forward_only = jax.custom_jvp(jnp.square)
    forward_only.defjvp(lambda xs, dxs: 1 / 0)
    assert compiled(sw.sum_parts, lambda x: forward_only(x + 1)) == 38


@pytest.fixture(params=["arguments", "vector"])
def parts_from(request):
    """Makes a function of a list take either. A kind with effects is merged only from a vector."""

    def convert(fn, numbers):
        if request.param == "arguments":
            return fn, numbers
        parameters = sw.Parameters(numbers)
        return lambda vector: fn(parameters.unravel(vector)), parameters.ravel()

    return convert


def test_a_kind_with_effects_is_merged_if_it_comes_from_one_vector():
    parameters = sw.Parameters([n + 0.5 for n in range(9)])
    fn = lambda x: jax.debug.print("{}", x) or x
    assert count_kinds(fn, parameters.ravel(), parameters.unravel) == 1


def test_ordered_callbacks_keep_their_order_across_kinds(parts_from):
    seen = []

    def run(xs):
        def fn(pair):
            n, x = pair
            note = lambda value: seen.append((n, float(value)))
            io_callback(note, None, x * 2 if n % 3 else -x, ordered=True)
            return x

        return sw.sum_parts(fn, enumerate(xs))

    run, argument = parts_from(run, [1.0] * 6)
    jax.block_until_ready(jax.jit(run)(argument))
    jax.effects_barrier()
    assert seen == [(0, -1), (1, 2), (2, 2), (3, -1), (4, 2), (5, 2)]


def test_a_debug_callback_runs_once_for_each_part_under_a_gradient():
    seen = []
    fn = lambda x: jax.debug.callback(lambda value: seen.append(float(value)), x) or x**2
    assert jax.jit(jax.grad(functools.partial(sw.sum_parts, fn)))(NUMBERS) == [2, 4, 8]
    jax.effects_barrier()
    assert sorted(seen) == NUMBERS


def test_a_callback_of_a_shared_value_runs_once_for_each_part():
    seen = []

    def run(xs):
        fn = lambda x: jax.debug.callback(seen.append, xs[0]) or x**2
        return sw.sum_parts(fn, xs[1:] * 2)

    jax.jit(jax.grad(run))(NUMBERS)
    jax.effects_barrier()
    assert len(seen) == 4


def test_a_check_reports_the_first_part_that_fails(parts_from):
    fn = lambda x: checkify.check(x < 1.5, "too large: {}", x) or x
    run, argument = parts_from(functools.partial(sw.sum_parts, fn), NUMBERS)
    error, _ = jax.jit(checkify.checkify(run))(argument)
    assert "too large: 2.0" in error.get()


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_each_part_draws_from_its_own_key(generator):
    with jax.default_prng_impl(generator):
        for make in (jax.random.key, jax.random.PRNGKey):
            keys = [make(seed) for seed in range(3)]
            draw = lambda key: jax.random.normal(jax.random.split(key)[1])
            assert_close(compiled(sw.map_parts, draw, keys), list(map(draw, keys)))


def test_a_mutable_array_is_written_in_order():
    if not hasattr(jax, "new_ref"):
        pytest.skip("This JAX has no array references.")

    def run(xs):
        state = jax.new_ref(0.0)

        def fn(x):
            state[...] = state[...] * 2 + x
            return state[...]

        return sw.map_parts(fn, xs)

    assert_close(jax.jit(run)(NUMBERS), [1, 4, 12])


def test_the_function_may_shard_its_work():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))
    grid = np.arange(2.0 * jax.device_count(), dtype="f4")
    shard = functools.partial(jax.shard_map, mesh=mesh, in_specs=PartitionSpec("d"))

    def fn(x):
        summed = shard(lambda block: lax.psum(block.sum(), "d"), out_specs=PartitionSpec())
        return summed(grid * x) + x

    assert_close(compiled(sw.map_parts, fn), (grid.sum() + 1) * np.array(NUMBERS))


def test_the_call_may_be_inside_sharded_work():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))
    grid = np.arange(2.0 * jax.device_count(), dtype="f4")

    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(PartitionSpec("d"), None), out_specs=PartitionSpec()
    )
    def total(block, xs):
        return sw.sum_parts(lambda x: lax.psum((block * x).sum(), "d"), xs)

    assert_close(jax.jit(total)(grid, NUMBERS), 7 * grid.sum())


def test_the_function_may_use_the_axis_of_an_outer_vmap():
    fn = lambda x: x / lax.psum(x, "rows") + lax.axis_index("rows")
    mapped = jax.vmap(functools.partial(sw.sum_parts, fn), axis_name="rows")
    assert_close(jax.jit(mapped)([arr(1, 3), arr(2, 2)]), [0.75, 3.25])


def test_shapes_may_be_symbolic():
    def run(grid):
        return sw.sum_parts(lambda n: jnp.sin(grid * n) / grid.shape[0] + grid[0], NUMBERS)

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("size"), "f4")
    assert_close(jax.export.export(jax.jit(run))(shape).call(arr(1, 2)), run(arr(1, 2)))


def test_a_setting_that_the_function_changes_holds_for_its_work():
    def fn(x):
        with jax.default_matmul_precision("highest"), jax.named_scope("inner"):
            return (x * jnp.ones(2)) @ jnp.ones(2)

    lowered = jax.jit(functools.partial(sw.sum_parts, fn)).lower(NUMBERS)
    assert "HIGHEST" in lowered.as_text() and "inner" in lowered.as_text(debug_info=True)


def test_a_tied_parameter_is_worked_on_once():
    tied = {"[1].b": "[0].b", "[2].b": "[0].b"}
    parameters = sw.Parameters([Pair(n + 0.5, 2.0) for n in range(3)], tied=tied)
    run = lambda v: sw.map_parts(lambda p: p.a * jnp.exp(p.b), parameters.unravel(v))
    assert "[] = exp" in str(jax.make_jaxpr(run)(parameters.ravel()))


def test_repeated_calls_leave_no_objects_behind():
    def objects_after(calls):
        for n in range(calls):
            parts = [{"h": 1.0 + n + k, "w": 2.0 + k} for k in range(3)]
            jax.eval_shape(lambda x: sw.sum_parts(lambda p: p["h"] * x * p["w"], parts), 1.0)
        jax.clear_caches()
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(10)
    assert objects_after(100) - before < 100
