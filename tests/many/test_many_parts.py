"""`map_parts` and `sum_parts`: what comes back, and what is refused, in each way that they run."""

import collections
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Bag, Pair, Tuned, arr, assert_close, assert_same_tree, leaves, raises

import sapwood as sw

pytestmark = pytest.mark.device

Point = collections.namedtuple("Point", "x y")


@pytest.fixture(params=["plain", "recorded", "alike"])
def run(request):
    """Calls `map_parts` or `sum_parts` in one of their three ways."""

    def call(function, fn, parts, **options):
        if request.param == "recorded":
            return jax.jit(lambda: function(fn, parts, **options))()
        return function(fn, parts, alike=request.param == "alike", **options)

    return call


def test_results_are_stacked_in_the_order_of_the_parts(run):
    makers = [lambda x: Bag(x=x), lambda x: Tuned(x), lambda x: Point(x, None)]
    parts = [makers[n * n % 5 % 3](arr(n, 1)) for n in range(12)] + [Bag(x=arr(7, 7), y=1.0)]
    fn = lambda part: Tuned({"twice": 2 * part.x, "one": 1.0}, "label")
    found = run(sw.map_parts, fn, iter(parts))
    assert found.knob == "label"
    assert_close(found.x["twice"], [2 * part.x for part in parts])
    assert_close(found.x["one"], np.ones(13))


def test_a_sum_goes_leaf_by_leaf(run):
    parts = [Pair(arr(n, 1), n + 0.5) for n in range(4)] + [Bag(a=arr(10, 0), b=1.0)]
    total = run(sw.sum_parts, lambda part: {"a": part.a, "b": (part.b, 1)}, parts)
    assert_close(total["a"], [16, 4])
    assert total["b"] == (9.0, 5)


def test_a_sum_broadcasts(run):
    parts = [0.5, arr(1, 2), 0.25, arr(3, 4), arr(10)[None], arr(20)[None]]
    assert_close(run(sw.sum_parts, lambda x: x * 2, parts), [[69.5, 73.5]])


def test_an_empty_sum_is_zero(run):
    assert run(sw.sum_parts, lambda part: 1 / 0, [], vary="n") == 0


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "complex64"])
def test_a_sum_has_the_dtype_that_the_loop_gives(run, dtype, batch_size):
    parts = [jnp.asarray([n % 2, 1], dtype) for n in range(5)]
    assert_same_tree(run(sw.sum_parts, lambda x: x, parts, batch_size=batch_size), sum(parts))


def test_narrow_results_are_added_in_the_type_of_the_total(run):
    parts = [jnp.int32(1), *(jnp.int8(100 + n) for n in range(3))]
    assert run(sw.sum_parts, jnp.abs, parts) == 304


def test_parts_may_differ_in_shape_and_dtype(run):
    parts = [arr(1), arr(2, 3), arr(4), arr(5, 6), jnp.asarray([7]), jnp.asarray([8])]
    assert_close(run(sw.map_parts, jnp.sum, parts), [1, 5, 4, 11, 7, 8])


@pytest.mark.parametrize("alike", [False, True])
@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit, sw.jit])
def test_weak_types_are_kept(transform, alike):
    half, parts = jnp.ones(2, jnp.float16), [Bag(x=n + 0.5) for n in range(3)]
    stacked = transform(lambda ps: sw.map_parts(lambda p: p.x * half, ps, alike=alike))(parts)
    assert stacked.dtype == "float16"
    total = transform(lambda ps: sw.sum_parts(lambda p: jnp.sin(p.x), ps, alike=alike))(parts)
    assert jax.typeof(total).weak_type


def test_each_dict_keeps_its_order(run):
    parts = [{"b": arr(1), "a": arr(2)}, {"a": arr(3), "b": arr(4)}] * 2
    parts += [{"b": arr(5), "a": arr(6)}]
    first = lambda part: next(iter(part.values()))[0]
    assert_close(run(sw.map_parts, first, parts), [1, 3, 1, 3, 5])


def test_what_a_part_holds_twice_is_one_object(run):
    parts = [Pair(inner, inner) for inner in (arr(n) for n in (1, 2))]
    assert_close(run(sw.sum_parts, lambda part: part.a * (part.a is part.b), parts), [3])


def test_random_keys_are_mapped(run):
    keys = [jax.random.key(n) for n in range(3)]
    assert_close(run(sw.map_parts, jax.random.normal, keys), list(map(jax.random.normal, keys)))
    split = run(sw.map_parts, jax.random.split, keys)
    assert (split == jnp.stack(list(map(jax.random.split, keys)))).all()


@pytest.mark.parametrize(
    "knobs", [(2, 3), (True, False), ("up", "down"), (None, 1.0), (jnp.sin, jnp.cos), (1, 1.0)]
)
def test_each_part_keeps_its_settings(run, knobs):
    parts = [Tuned(arr(n), knobs[n % 2]) for n in range(6)]
    fn = lambda part: part.x[0] + 10 * (repr(part.knob) == repr(knobs[1]))
    assert_close(run(sw.map_parts, fn, parts), [0, 11, 2, 13, 4, 15])


@pytest.mark.parametrize("batch_size", [1, 3, 4, 50])
def test_batches_change_nothing(run, batch_size):
    parts = [Pair(n + 0.5, n / 4) for n in range(8)]
    fn = lambda part: jnp.sin(part.a * arr(1, 2)) * part.b
    assert_close(run(sw.map_parts, fn, parts, batch_size=batch_size), [fn(p) for p in parts])
    slopes = jax.grad(lambda ps: run(sw.sum_parts, fn, ps, batch_size=batch_size).sum())(parts)
    assert_close(leaves(slopes), leaves(jax.grad(lambda ps: sum(map(fn, ps)).sum())(parts)))


@pytest.mark.parametrize("alike", [False, True])
def test_batches_bound_the_memory_of_a_gradient(alike):
    grid = jnp.linspace(0, 1, 20_000)
    parameters = sw.Parameters([Bag(x=n / 200) for n in range(200)])

    def scratch_bytes(batch_size):
        def loss(vector):
            curve = lambda part: jnp.cumsum(jnp.sin(part.x * grid)) ** 2
            parts = parameters.unravel(vector)
            return jnp.sum(sw.sum_parts(curve, parts, alike=alike, batch_size=batch_size) ** 2)

        compiled = jax.jit(jax.grad(loss)).lower(parameters.ravel()).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch_bytes(5) < scratch_bytes(None) / 5


def test_a_custom_rule_holds_to_second_order_in_batches(run):
    """At 0, the code of `softplus` has another slope than its rule gives."""
    cost = lambda v: run(sw.sum_parts, jax.nn.softplus, list(v), batch_size=1) ** 2
    curvature = jax.jit(jax.jacrev(jax.grad(cost)))(jnp.zeros(3))
    assert_close(curvature, 0.5 + 1.5 * np.log(2) * np.eye(3))


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
def test_calls_can_be_nested(outer, inner):
    groups = [Bag(scale=g + 1.0, parts=[Bag(x=g + n / 2) for n in range(3)]) for g in range(3)]
    nested = lambda group: group.scale * sw.sum_parts(lambda p: p.x**2, group.parts, alike=inner)
    found = jax.jit(functools.partial(sw.map_parts, nested, alike=outer))(groups)
    assert_close(found, [1.25, 14.5, 57.75])


@pytest.mark.parametrize("alike", [False, True])
def test_nothing_outlives_the_call(alike):
    watchers = []

    def fn(part):
        result = jnp.sin(part.x * part.knob)
        watchers.extend(map(weakref.ref, (part.x, result)))
        return result

    parameters = sw.Parameters([Tuned(n + 0.5, n % 2 / 2) for n in range(40)])
    total = lambda vector: sw.sum_parts(fn, parameters.unravel(vector), alike=alike)
    with jax.checking_leaks():
        jax.make_jaxpr(jax.grad(total))(parameters.ravel())
    gc.collect()
    assert watchers and not any(watcher() is not None for watcher in watchers)


def test_an_error_in_the_function_is_the_loops_own(run):
    parts = [Tuned(arr(n), float(n)) for n in (2, 1, 0)]
    with pytest.raises(ZeroDivisionError) as caught:
        run(sw.sum_parts, lambda part: part.x * (1 / part.knob), parts)
    assert caught.value.__context__ is None


@pytest.mark.parametrize("function", [sw.map_parts, sw.sum_parts])
class TestRefusals:
    def test_results_of_unequal_shape(self, run, function):
        parts = [Bag(x=arr(1, 2, 3)), Bag(x=arr(2, 3, 4)), Tuned(arr(3, 4))]
        words = "at a", "(3,) for part 0 (Bag)", "(2,) for part 2 (Tuned)", "padding"
        with raises(sw.StructureError, *words):
            run(function, lambda part: Pair(part.x, 0.0), parts)
        padded = lambda part: jnp.pad(part.x, (0, 3 - len(part.x)))
        assert run(function, padded, parts).shape[-1] == 3

    def test_results_of_unequal_structure(self, run, function):
        with raises(sw.StructureError, "part 0 (Tuned)", "part 1 (Tuned)", "same structure"):
            run(function, lambda part: {part.knob: part.x}, [Tuned(1.0, "a"), Tuned(2.0, "b")])

    def test_keys_among_numbers(self, run, function):
        parts = [Bag(x=arr(1)[0]), Tuned(jax.random.key(0))]
        with raises(sw.StructureError, "numbers for part 0 (Bag)", "random keys", "part 1 (Tuned)"):
            run(function, lambda part: part.x, parts)

    def test_a_result_that_is_no_number(self, run, function):
        with raises(sw.LeafError, "part 0", "str", "Return its numbers"):
            run(function, lambda part: (part, "text"), [arr(1), arr(2)])

    @pytest.mark.parametrize("size", [0, -1, 2.5, True, "3"])
    def test_a_bad_batch_size(self, function, size):
        with raises(sw.OptionError, "batch_size=", "positive int"):
            function(abs, [1.0], batch_size=size)

    def test_parts_that_are_no_list(self, function):
        with raises(sw.StructureError, "parts.values()"):
            function(abs, {"a": 1.0})
        with raises(sw.StructureError, "function first"):
            function([1.0], abs)


def test_results_that_only_broadcast_cannot_be_stacked(run):
    with raises(sw.StructureError, "() for part 0 (float)", "(2,) for part 1", "broadcast_to"):
        run(sw.map_parts, jnp.sin, [1.0, arr(1, 2)])
    assert run(sw.map_parts, lambda x: jnp.broadcast_to(x, 2), [1.0, arr(1, 2)]).shape == (2, 2)


def test_an_empty_map_is_refused():
    with raises(sw.StructureError, "no parts", "sum_parts"):
        sw.map_parts(abs, [])
