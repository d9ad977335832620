import collections
import gc
import inspect
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import (
    Bag,
    Gaussian,
    Pair,
    Tuned,
    arr,
    assert_close,
    assert_same_tree,
    counting,
    leaves,
    raises,
    scene,
)

import sapwood as sw
from sapwood._dispatch import jit

pytestmark = pytest.mark.device
Point = collections.namedtuple("Point", "x y")
SCALARS = [
    0.1, -0.0, float("inf"), float("nan"), 3, -(2**31), True, False, 1 + 2j, 1j, np.float32(0.1),
    np.float64(0.1), np.int32(4), np.int64(5), np.True_, np.complex64(1j), np.complex128(2j),
    np.int8(6), np.float16(7), np.ones(()), np.ones(2),
]  # fmt: skip


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", request.param)
    yield request.param
    jax.config.update("jax_enable_x64", before)


def probe(*args, **kwargs):
    """The product shows whether each leaf is weak."""
    return args, kwargs, [leaf * jnp.ones((), jnp.float16) for leaf in leaves((args, kwargs))]


def test_agrees_with_jax(x64):
    args, kwargs = (
        (Pair(SCALARS, scene()), Point(1.5, None)),
        {"z": 1.0, "self": {"b": 2, "a": 3.0}},
    )
    ours = sw.jit(probe)
    for _ in range(2):  # the second call takes the short way
        assert_same_tree(ours(*args, **kwargs), jax.jit(probe)(*args, **kwargs))


def test_follows_a_change_of_x64(x64):
    fn = sw.jit(lambda pair: pair.a)
    fn(Pair(0.1, 0.2))
    jax.config.update("jax_enable_x64", not x64)
    assert_same_tree(fn(Pair(0.1, 0.2)), jax.jit(lambda x: x)(0.1))


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_overflow_is_jaxs(x64):
    fn = sw.jit(lambda a, b: a)
    assert fn(1, 2) == 1
    for _ in range(2):
        with pytest.raises(OverflowError):
            fn(2**63 if x64 else 2**31, 2)
        for big in (1e300, np.int64(2**40 + 1)):
            assert_same_tree(fn(big, big), jax.jit(lambda a: a)(big))


def test_sends_one_buffer_for_each_dtype():
    fn = sw.jit(lambda *args: args)
    jaxpr = jax.make_jaxpr(lambda x: fn(scene(), 1, 2, x))(arr(1, 2, 3))
    assert [v.aval.shape for v in jaxpr.eqns[-1].invars] == [(7,), (2,), (3,)]


def test_sees_changes_and_compiles_once_for_each_structure():
    fn, traces = counting(lambda g: g.sigma**g.order + g.centre[0], sw.jit)
    model = Gaussian(sigma=2.0)
    assert fn(model) == 4
    model.sigma = 3.0
    assert (fn(model), fn(Gaussian()), len(traces)) == (9, 1, 1)
    model.order = 3
    assert (fn(model), fn(Gaussian()), len(traces)) == (27, 1, 2)
    model.centre = [1.0, 0.0]
    assert fn(model) == 28
    model.centre[0] = 2.0
    assert (fn(model), len(traces)) == (29, 3)
    fn.clear_cache()
    assert (fn(model), len(traces)) == (29, 4)


def test_keys_types_and_foreign_aux_data_tell_calls_apart():
    fn = sw.jit(lambda **kwargs: kwargs)
    trees = [
        {"a": 1.0, "b": 2.0}, {"a": 1.0, "c": 2.0}, (1.0, 2.0), [1.0, 2.0], Point(1.0, 2.0), (1, 2),
        (1.0, 2), jax.tree_util.Partial(max, 1.0, 2.0), jax.tree_util.Partial(min, 1.0, 2.0),
    ]  # fmt: skip
    for tree in trees * 2:
        for name in "xy":
            assert_same_tree(fn(**{name: tree}), {name: tree})


def test_results_do_not_depend_on_later_calls():
    fn = sw.jit(lambda pair, x: (x @ x).sum() * 0 + pair.a)
    results = [fn(Pair(float(n), 0.0), jnp.ones((200, 200))) for n in range(50)]
    assert list(map(float, results)) == list(range(50))


@pytest.mark.parametrize(
    "options", [{"static_argnums": 1}, {"static_argnames": "mode"}, {"static_argnums": iter([1])}]
)
def test_static_arguments(options):
    @sw.jit(**options)
    def scale(pair, mode, shift=0.0):
        return {"a": pair.a, "b": pair.b}[mode] + shift

    pair = Pair(1.0, 2.0)
    assert [scale(pair, "a"), scale(pair, "b"), scale(pair, mode="b", shift=1.0)] == [1, 2, 3]
    assert [scale(pair, shift=2.0, mode="a"), scale(pair, "a", 4.0)] == [3, 5]
    with pytest.raises(ValueError, match="hashable"):
        scale(pair, ["a"])


def test_several_static_arguments_keep_their_places():
    fn = sw.jit(
        lambda z, x, y, *, b, a: (x + y) * z + 10 * a + 100 * b,
        static_argnums=(2, 0),
        static_argnames=("b", "a"),
    )
    for z, y, a, b in [(1, 2, 3, 4), (4, 3, 2, 1), (1, 2, 3, 4)]:
        assert (
            fn(z, 0.5, y, b=b, a=a) == fn(z, 0.5, y, a=a, b=b) == (0.5 + y) * z + 10 * a + 100 * b
        )


def test_negative_static_argnums_and_their_types():
    fn = sw.jit(lambda a, b, k: jnp.int8(1) * k, static_argnums=-1)
    assert [fn(1.0, 2.0, k).dtype.kind for k in (1, 1.0)] == ["i", "f"]


@pytest.mark.parametrize("options", [{"donate_argnums": 1}, {"donate_argnames": "state"}])
@pytest.mark.parametrize("by_name", [False, True])
def test_donation(options, by_name):
    fn = sw.jit(lambda model, state: (model.b + 1, state.b + model.a + state.a), **options)
    model, state = Pair(1.0, arr(1, 2)), Pair(2.0, arr(3, 4) + 0)
    assert_close((fn(model, state=state) if by_name else fn(model, state))[1], [6, 7])
    assert (model.b.is_deleted(), state.b.is_deleted()) == (False, True)


def test_shardings():
    mesh = Mesh(np.array(jax.devices()), ("d",))
    split, model = NamedSharding(mesh, PartitionSpec("d")), Bag(a=1.0, b=2.0, x=np.ones(4, "f4"))
    fn = lambda m: m.x * m.a + m.b
    for result in (
        sw.jit(fn, in_shardings=(sw.annotate(model, {"x": split}),))(model),
        sw.jit(fn, out_shardings=split)(model),
        sw.jit(fn)(sw.update(model, {"x": jax.device_put(model.x, split)})),
    ):
        assert result.sharding.is_equivalent_to(split, 1)
        assert_close(result, [3] * 4)


@sw.jit
def area(model, scale=1.0):
    """The docstring."""
    return model.sigma**2 * scale


def test_lowering_metadata_and_pickling():
    model = Gaussian(sigma=3.0)
    assert area.lower(model).compile()(model) == 9
    assert area.eval_shape(model).shape == ()
    assert (area.__name__, area.__doc__) == ("area", "The docstring.")
    assert list(inspect.signature(area).parameters) == ["model", "scale"]
    assert pickle.loads(pickle.dumps(area)) is area
    assert pickle.loads(pickle.dumps(sw.jit(abs)))(-1.0) == 1


def test_methods_and_nesting():
    class Scaled(Tuned):
        @sw.jit
        def times(self, k):
            return self.x * k

    assert Scaled(2.0).times(3.0) == Scaled.times(Scaled(2.0), 3.0) == 6
    assert jax.grad(area)(Gaussian(sigma=3.0), 2.0).sigma == 12
    assert jax.grad(area, 1)(Gaussian(sigma=3.0), 2.0) == 9
    assert_close(jax.jit(jax.vmap(lambda k: area(Gaussian(sigma=3.0), k)))(arr(1, 2)), [9, 18])
    assert sw.jit(area)(Gaussian(sigma=3.0)) == 9
    with jax.disable_jit():
        assert sw.jit(lambda g: 1 if g.sigma > 0 else 0)(Gaussian()) == 1


def test_errors_name_the_path():
    fn = sw.jit(lambda model, extra=None: model.a)
    for _ in range(2):
        with raises(sw.LeafError, "model.b[1]", "str"):
            fn(Pair(1.0, [2.0, "text"]))
    with raises(sw.LeafError, "extra", "Stranger", "register_model"):
        fn(Pair(1.0, 2.0), extra=type("Stranger", (), {})())
    with pytest.raises(jax.errors.TracerBoolConversionError, match="model.sigma"):
        sw.jit(lambda model: 1 if model.sigma else 0)(Gaussian())
    with pytest.raises(TypeError, match=r"argument model\.b"):
        sw.jit(lambda model: jnp.ones(model.b))(Pair(1, 2))
    with raises(sw.StructureError, "keys of model.b", "OrderedDict"):
        fn(Pair(1.0, {1: 1.0, "a": 2.0}))
    with pytest.raises(TypeError, match="has no len"):
        sw.jit(lambda a, b: len(5))(1.0, 2.0)


def test_caches_are_bounded_and_keep_no_model_alive(monkeypatch):
    monkeypatch.setattr(jit, "_KEPT_PLANS", 3)
    fn, models = sw.jit(lambda bag: bag.a), [Bag(a=1.0, b=2.0, x=arr(1), n=n) for n in range(6)]
    assert [fn(model) for model in models * 2] == [1] * 12
    assert sum(map(len, fn._programs.plans.values())) == 3
    watched = [weakref.ref(each) for each in (models[-1], models[-1].x)]
    del models
    gc.collect()
    assert [ref() for ref in watched] == [None, None]


def test_a_function_that_refers_to_itself_is_collected():
    def make():
        fn = sw.jit(lambda a, b: a if fn else b)
        fn(1.0, 2.0)
        return weakref.ref(fn)

    watched = make()
    gc.collect()
    assert watched() is None


def test_disable_jit_hands_over_the_very_numbers():
    fn, table = sw.jit(lambda a, b: (a, b)), {"z": arr(1)}
    assert isinstance(fn(0.1, 2.0)[0], jax.Array) and fn(table, None)[0] is not table
    with jax.disable_jit():
        assert [type(x) for x in fn(0.1, 2.0)] == [float, float]
        assert fn(table, None)[0] is table
