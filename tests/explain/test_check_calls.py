"""`check` replays constructors, and with a function compares three ways of calling it."""

import collections
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Bag, adds_attributes, raises, scene, warnings_of

import sapwood as sw

in_float32 = pytest.mark.skipif(jax.config.jax_enable_x64, reason="float64 holds these numbers")


def test_a_computed_attribute_is_an_error_and_a_constant_a_warning():
    @sw.register_model
    class Line:
        def __init__(self, fwhm):
            self.fwhm, self.sigma, self.power = fwhm, fwhm / 2.5, 2.0

    with raises(sw.CheckError, "1 problem", "a: Line's constructor computes sigma", "derived="):
        sw.check({"a": Line(0.0), "b": Line(1.0)})
    sw.register_model(Line, derived="sigma")
    for _ in range(2):
        with pytest.warns(sw.SapwoodWarning, match="a: Line stores power"):
            sw.check({"a": Line(1.0)})
    sw.register_model(Line, static="power")
    sw.check(Line(1.0))


def test_it_proves_what_the_signature_cannot_tell():
    class Halo:
        def __init__(self, mass, redshift=0.5):
            self.mass, self.radius = mass, np.cbrt(mass) / (1 + redshift)

    with raises(sw.CheckError, "computes radius"):
        sw.check(sw.register_model(Halo(2.0)))


def test_it_guesses_a_constant_beside_an_argument_that_is_stored_under_another_name():
    class Shapelet:
        def __init__(self, beta, phi=0.0):
            self.beta, self.angle, self.intensity = beta, phi, 1.0

    [message] = warnings_of(lambda: sw.check(sw.register_model(Shapelet(2.0))))
    assert "Shapelet stores intensity besides" in message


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


@adds_attributes
@pytest.mark.filterwarnings("ignore:fn never reads h")
@pytest.mark.parametrize("is_filled", [False, True])
def test_a_stale_cache_is_proved_and_the_tree_is_left_as_it_was(is_filled):
    model = cosmology()
    if is_filled:
        model.distance()
    with raises(sw.CheckError, "_workspace", "does not follow the parameters"):
        sw.check(model, type(model).distance)
    assert len(model._workspace) == is_filled
    sw.check(sw.register_model(model, transient={"_workspace": dict}), type(model).distance)


def test_a_dicts_order():
    stages = {"scale": 3.0, "offset": 1.0}
    fn = lambda m: (
        functools.reduce(lambda x, y: 2 * x + y, m.stages.values()) + sum(m.free.values())
    )
    with raises(sw.CheckError, "1 problem", "stages: JAX sorts this dict", "6.5 instead of 8.5"):
        sw.check(Bag(free={"z": 1.0, "a": 0.5}, stages=stages), fn)
    sw.check(Bag(free={"z": 1.0, "a": 0.5}, stages=collections.OrderedDict(stages)), fn)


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
