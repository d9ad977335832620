"""`check` replays constructors, and with a function compares three ways of calling it."""

import collections
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Bag, class_with, raises, scene, warnings_of

import sapwood as sw

Stages = collections.namedtuple("Stages", "free stages")
in_float32 = pytest.mark.skipif(jax.config.jax_enable_x64, reason="float64 holds these numbers")


def test_a_random_start_is_not_taken_for_computed():
    class Layer:
        def __init__(self, scale, size=3):
            self.scale, self.weights = scale, np.random.default_rng().normal(0, scale, size)

    assert warnings_of(lambda: sw.check(sw.register_model(Layer(2.0)))) == []


def cosmology():
    @sw.register_model
    class Cosmology:
        def __init__(self, h):
            self.h, self._workspace = h, {}

        def distance(self):
            return self._workspace.setdefault("chi", 3 / self.h)

    return Cosmology(0.7)


def test_an_instance_that_differs_from_its_constructor():
    line = sw.register_model(class_with("fwhm", "self.fwhm, self.sigma = fwhm, fwhm / 2"))
    model = {"a": line(0.0), "b": line(1.0)}
    sw.check(model)
    model["b"].fwhm = 3.0
    with raises(sw.CheckError, "1 problem", "b: ", "sigma is 0.5, but its arguments give 1.5"):
        sw.check(model)


@pytest.mark.filterwarnings("ignore:fn never reads")
def test_a_cache_that_other_code_fills_is_found_and_the_tree_is_left_as_it_was():
    model = Bag(x=2.0, store={})
    fn = lambda m: m.store.setdefault("square", m.x**2)
    with raises(sw.CheckError, "store.square", "does not follow the parameters"):
        sw.check(model, fn)
    assert model.store == {}


def test_a_dicts_order():
    stages = {"scale": 3.0, "offset": 1.0}
    fn = lambda m: (
        functools.reduce(lambda x, y: 2 * x + y, m.stages.values()) + sum(m.free.values())
    )
    with raises(sw.CheckError, "1 problem", "stages: JAX sorts this dict", "6.5 instead of 8.5"):
        sw.check(Stages({"z": 1.0, "a": 0.5}, stages), fn)
    sw.check(Stages({"z": 1.0, "a": 0.5}, collections.OrderedDict(stages)), fn)
    sw.check(Bag(free={"z": 1.0, "a": 0.5}, stages=stages), fn)


def test_a_dropped_attribute_that_mattered():
    @sw.dataclass
    class Scaled:
        x: float
        gain: float = sw.field(transient=True, default=1.0)

    with raises(sw.CheckError, "[0].gain: a rebuild drops"):
        sw.check([Scaled(2.0, gain=3.0)], lambda m: m[0].x * m[0].gain)


@in_float32
@pytest.mark.parametrize(
    ("model", "fn", "culprit"),
    [
        (Bag(k=0.3, t0=2459000.1), lambda m: m.k * (2459000.5 - m.t0), "t0"),
        (Bag(k=0.3, t=2459000 + np.arange(9) / 10), lambda m: m.k * (m.t - m.t[0]), "t"),
        (Bag(k=0.3, mass=1e45), lambda m: m.k * m.mass / 1e30 / 1e15, "mass"),
    ],
)
def test_a_number_that_float32_cannot_hold(model, fn, culprit):
    with raises(sw.CheckError, "1 problem", f"{culprit}: float32 cannot hold", "jax_enable_x64"):
        sw.check(model, fn)


X = np.linspace(-3, 3, 2000)
peak = lambda m: m.height * jnp.exp(-((X - m.centre) ** 2))


@pytest.mark.parametrize(
    "fn",
    [
        peak,
        lambda m: jnp.sum((peak(m) - 1e6 * np.exp(-((X - 0.1) ** 2))) ** 2),
        lambda m: (m.height * m.centre - 1e5) ** 2,
        lambda m: {"nan": m.height * np.nan, "flag": m.centre > 0, "z": 1j * m.centre},
        jax.grad(lambda m: peak(m).sum()),
    ],
)
def test_rounding_is_no_problem(fn):
    assert sw.check(Bag(height=1e6, centre=0.1), fn) is None


def test_leaves_that_the_function_never_reads():
    fn = jax.jit(lambda m: m.lens.sigma * m.source.x.centre[0] + m.table["a b"])
    [message] = warnings_of(lambda: sw.check(scene(), fn))
    assert "never reads lens.centre[0], lens.centre[1], source.x.centre[1], source.x.sig" in message


def test_functions_that_fail_or_do_not_repeat():
    with raises(sw.CheckError, "fails under jit", "TracerBoolConversionError"):
        sw.check(1.0, lambda x: x if x > 0 else -x)
    counter = itertools.count()
    with raises(sw.CheckError, "on a second call"):
        sw.check(1.0, lambda x: x + next(counter))
    with pytest.raises(ZeroDivisionError):
        sw.check(1.0, lambda x: x / 0)
    with raises(sw.OptionError, "then a function"):
        sw.check(1.0, 2.0)


def test_a_function_that_relies_on_identity():
    model = Bag(x=2.0)
    with raises(sw.CheckError, "on a rebuilt copy", "identity"):
        sw.check(model, lambda m: m.x * (m is model))


@pytest.mark.filterwarnings("ignore:fn never reads")
def test_a_cache_of_an_entry_that_is_zero():
    model = Bag(angles=np.array([1.0, 0.0]), store={})
    with raises(sw.CheckError, "store.shift", "does not follow the parameters"):
        sw.check(model, lambda m: m.store.setdefault("shift", 1 + m.angles[1]))
