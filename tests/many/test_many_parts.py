"""`map_parts` and `sum_parts`: which parts share a trace, what comes back, and what is refused."""

import collections
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    Bag,
    Pair,
    Tuned,
    arr,
    assert_close,
    assert_same_tree,
    leaves,
    raises,
    watched,
)

import sapwood as sw

pytestmark = pytest.mark.device

Point = collections.namedtuple("Point", "x y")


def test_results_are_stacked_in_the_order_of_the_parts():
    makers = [lambda x: Bag(x=x), lambda x: Tuned(x), lambda x: Point(x, None)]
    parts = [makers[n * n % 5 % 3](arr(n, 1)) for n in range(12)] + [Bag(x=arr(7, 7), y=1.0)]
    fn = lambda part: Tuned({"twice": 2 * part.x, "one": 1.0}, "label")
    counted, calls = watched(fn)
    assert_same_tree(sw.map_parts(counted, iter(parts)), sw.stack([fn(part) for part in parts]))
    assert len(calls) == 3


def test_a_sum_goes_leaf_by_leaf():
    parts = [Pair(arr(n, 1), n + 0.5) for n in range(4)] + [Bag(a=arr(10, 0), b=1.0)]
    total = sw.sum_parts(lambda part: {"a": part.a, "b": (part.b, 1)}, parts)
    assert_close(total["a"], [16, 4])
    assert total["b"] == (9.0, 5)


def test_an_empty_sum_is_zero():
    assert sw.sum_parts(lambda part: 1 / 0, [], vary="n") == 0


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "complex64"])
def test_a_sum_has_the_dtype_that_the_loop_gives(dtype, batch_size):
    parts = [jnp.asarray([n % 2, 1], dtype) for n in range(5)]
    assert_same_tree(sw.sum_parts(lambda x: x, parts, batch_size=batch_size), sum(parts))


def test_a_kind_of_one_is_called_directly():
    part, seen = Bag(x=1.0), []
    sw.map_parts(lambda each: seen.append(each) or 0.0, [part])
    assert len(seen) == 1 and seen[0] is part


def test_shapes_and_dtypes_make_kinds():
    parts = [arr(1), arr(2, 3), arr(4), arr(5, 6), jnp.asarray([7]), jnp.asarray([8])]
    fn, calls = watched(jnp.sum)
    assert_close(sw.map_parts(fn, parts), [1, 5, 4, 11, 7, 8])
    assert len(calls) == 3


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit, sw.jit])
def test_weak_types_are_kept(transform):
    half = jnp.ones(2, jnp.float16)
    parts = [Bag(x=n + 0.5) for n in range(3)]
    assert transform(lambda ps: sw.map_parts(lambda p: p.x * half, ps))(parts).dtype == "float16"
    total = transform(lambda ps: sw.sum_parts(lambda p: jnp.sin(p.x), ps))(parts)
    assert jax.typeof(total).weak_type


def test_each_dict_keeps_its_order():
    parts = [{"b": arr(1), "a": arr(2)}, {"a": arr(3), "b": arr(4)}] * 2
    parts += [{"b": arr(5), "a": arr(6)}]
    first = lambda part: next(iter(part.values()))[0]
    assert_close(sw.map_parts(first, parts), [1, 3, 1, 3, 5])


def test_a_shared_value_is_not_mapped():
    grid, geometry, seen = np.arange(3.0), Bag(angle=arr(0.5)), []
    parts = [Bag(x=arr(n), grid=grid, geometry=geometry) for n in range(3)]
    sw.sum_parts(lambda part: seen.append((part.grid, part.geometry)) or part.x, parts)
    [(seen_grid, seen_geometry)] = seen
    assert seen_grid is grid and seen_geometry is geometry


def test_a_tied_parameter_is_not_mapped():
    parameters = sw.Parameters(
        [Pair(n + 0.5, 2.0) for n in range(3)], tied={"[1].b": "[0].b", "[2].b": "[0].b"}
    )

    @jax.jit
    def run(vector):
        parts = parameters.unravel(vector)
        return sw.map_parts(lambda part: part.a * (part.b is parts[0].b), parts)

    assert_close(run(parameters.ravel()), [0.5, 1.5, 2.5])


def test_what_a_part_holds_twice_is_one_object():
    parts = [Pair(inner, inner) for inner in (Bag(x=arr(n)) for n in (1, 2))]
    assert_close(sw.sum_parts(lambda part: part.a.x * (part.a is part.b), parts), [3])


def test_transient_attributes_are_each_parts_own():
    class Cached:
        def __init__(self, x, memo):
            self.x, self.memo = x, memo

    sw.register_model(Cached, transient="memo")
    parts = [Cached(arr(1), {"scale": arr(n)}) for n in range(3)]
    assert_close(sw.map_parts(lambda part: (part.x * part.memo["scale"])[0], parts), [0, 1, 2])


def test_random_keys_are_mapped():
    keys = [jax.random.key(n) for n in range(3)]
    assert_close(sw.map_parts(jax.random.normal, keys), [jax.random.normal(key) for key in keys])


@pytest.mark.parametrize(
    "knobs", [(2, 3), (True, False), ("up", "down"), (None, 1.0), (jnp.sin, jnp.cos), (1, 1.0)]
)
def test_settings_split_a_kind(knobs):
    parts = [Tuned(arr(n), knobs[n % 2]) for n in range(6)]
    fn, calls = watched(lambda part: part.x[0] + 10 * (part.knob is knobs[1]))
    assert_close(sw.map_parts(fn, parts), [0, 11, 2, 13, 4, 15])
    assert len(calls) == 2


def test_varied_ints_share_a_trace_and_are_no_leaves():
    parts = [Bag(x=n + 0.5, order=Bag(n=3 - n)) for n in range(4)]
    table = arr(1, 10, 100, 1000)
    fn, calls = watched(lambda part: part.x * table[part.order.n])
    slopes = jax.jit(jax.grad(lambda ps: sw.sum_parts(fn, ps, vary="order.n")))(parts)
    assert leaves(slopes) == [1000, 100, 10, 1]
    assert len(calls) == 1


def test_vary_needs_to_match_in_only_some_parts():
    parts = [Bag(x=arr(1), n=n) for n in range(3)] + [Tuned(arr(5))]
    assert_close(sw.sum_parts(lambda p: p.x * getattr(p, "n", 1), parts, vary=["n"]), [8])


def test_a_varied_int_that_is_needed_concretely_gives_the_right_answer_and_a_warning():
    parts = [Bag(x=arr(n), n=n % 2) for n in range(4)]
    with pytest.warns(sw.SapwoodWarning, match="vary= names n.*JAX array") as caught:
        total = sw.sum_parts(lambda part: part.x * [1, 10][part.n], parts, vary="n")
    assert_close(total, [42])
    assert caught[0].filename == __file__


@pytest.mark.parametrize("batch_size", [1, 3, 4, 50])
def test_batches_change_nothing(batch_size):
    parts = [Tuned(n + 0.5, n / 4) for n in range(8)]
    fn = lambda part: jnp.sin(part.x * arr(1, 2)) * part.knob
    counted, calls = watched(fn)
    assert_close(sw.map_parts(counted, parts, batch_size=batch_size), [fn(p) for p in parts])
    slopes = jax.grad(lambda ps: sw.sum_parts(counted, ps, batch_size=batch_size).sum())(parts)
    assert_close(leaves(slopes), leaves(jax.grad(lambda ps: sum(map(fn, ps)).sum())(parts)))
    assert len(calls) == 2


def test_batches_bound_the_memory_of_a_gradient():
    grid = jnp.linspace(0, 1, 20_000)
    parameters = sw.Parameters([Bag(x=n / 200) for n in range(200)])

    def scratch_bytes(batch_size):
        def loss(vector):
            curve = lambda part: jnp.cumsum(jnp.sin(part.x * grid)) ** 2
            total = sw.sum_parts(curve, parameters.unravel(vector), batch_size=batch_size)
            return jnp.sum(total**2)

        compiled = jax.jit(jax.grad(loss)).lower(parameters.ravel()).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch_bytes(5) < scratch_bytes(None) / 5


def test_calls_can_be_nested():
    groups = [Bag(scale=g + 1.0, parts=[Bag(x=g + n / 2) for n in range(3)]) for g in range(3)]
    fn, calls = watched(lambda part: part.x**2)
    nested = lambda group: group.scale * sw.sum_parts(fn, group.parts)
    assert_close(jax.jit(functools.partial(sw.map_parts, nested))(groups), [1.25, 14.5, 57.75])
    assert len(calls) == 1


def test_cyclic_parts_get_the_loop():
    parts = [[arr(n)] for n in range(3)]
    for part in parts:
        part.append(part)
    assert_close(sw.sum_parts(lambda part: part[1][0], parts), [3])


@pytest.mark.parametrize("fn", [lambda p: p.x * p.knob, lambda p: p.x * float(p.knob)])
def test_nothing_outlives_the_call(fn):
    watchers = []

    def watching(part):
        watchers.extend(weakref.ref(x) for x in (part.x, part.knob) if isinstance(x, jax.Array))
        return fn(part)

    parameters = sw.Parameters([Tuned(n + 0.5, n / 2) for n in range(40)])
    with jax.checking_leaks():
        jax.make_jaxpr(lambda v: sw.sum_parts(watching, parameters.unravel(v)))(parameters.ravel())
    gc.collect()
    assert watchers and not any(watcher() is not None for watcher in watchers)


def test_an_error_in_the_function_is_the_loops_own():
    parts = [Tuned(arr(n), float(n)) for n in (2, 1, 0)]
    with pytest.raises(ZeroDivisionError) as caught:
        sw.sum_parts(lambda part: part.x * (1 / part.knob), parts)
    assert caught.value.__context__ is None


@pytest.mark.parametrize("function", [sw.map_parts, sw.sum_parts])
class TestRefusals:
    def test_results_of_unequal_shape(self, function):
        parts = [Bag(x=arr(1)), Bag(x=arr(2)), Tuned(arr(3, 4))]
        words = "at a", "(1,) for part 0 (Bag)", "(2,) for part 2 (Tuned)", "broadcast_to"
        with raises(sw.StructureError, *words):
            function(lambda part: Pair(part.x, 0.0), parts)
        assert function(lambda part: jnp.broadcast_to(part.x, 2), parts).shape[-1] == 2

    def test_results_of_unequal_structure(self, function):
        with raises(sw.StructureError, "part 0 (Tuned)", "part 1 (Tuned)", "same structure"):
            function(lambda part: {part.knob: part.x}, [Tuned(1.0, "a"), Tuned(2.0, "b")])

    def test_a_result_that_is_no_number(self, function):
        with raises(sw.LeafError, "part 0", "str", "Return its numbers"):
            function(lambda part: (part, "text"), [arr(1), arr(2)])

    def test_a_vary_that_matches_nothing(self, function):
        with raises(sw.PathError, "vary=", "part 0 (Bag)", "order"):
            function(lambda part: part.x, [Bag(x=1.0, order=n) for n in range(2)], vary="ordre")

    def test_a_vary_that_names_text(self, function):
        with raises(sw.OptionError, "knob", "Tuned", "leave it out"):
            function(lambda part: part.x, [Tuned(1.0, "a"), Tuned(2.0, "b")], vary="knob")

    @pytest.mark.parametrize("size", [0, -1, 2.5, True, "3"])
    def test_a_bad_batch_size(self, function, size):
        with raises(sw.OptionError, "batch_size=", "positive int"):
            function(abs, [1.0], batch_size=size)

    def test_parts_that_are_no_list(self, function):
        with raises(sw.StructureError, "parts.values()"):
            function(abs, {"a": 1.0})
        with raises(sw.StructureError, "function first"):
            function([1.0], abs)

    def test_parts_of_an_unregistered_class(self, function):
        class Stranger:
            x = 1.0

        with raises(sw.LeafError, "Stranger", "register_model"):
            function(lambda part: part.x, [Stranger(), Stranger()])


def test_an_empty_map_is_refused():
    with raises(sw.StructureError, "no parts", "sum_parts"):
        sw.map_parts(abs, [])
