"""The samples of a search are spared a replay, and then refuse an update or a derivative."""

import autofit as af
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from autofit.non_linear.fitness import Fitness
from jax.flatten_util import ravel_pytree
from saved import assert_identical, round_trip
from support import class_with, raises

import sapwood as sw

ON_THE_HOST = "q=1.0", "self.q, self.e = q, np.cbrt(float(q))"
OPTIONAL = "q=1.0, e=None", "self.q, self.e = q, q ** (1 / 3) if e is None else e"
TANGLED = "q=1.0", "self.half, self.e = q / 2, q ** (1 / 3)"
IN_TUPLES = "q=1.0", "self.half, self.e = (q / 2,), (q ** (1 / 3),)"
CONVERTED = "q=0.5", "self.q, self.e = q - (q > 1) * (q - 1), q ** (1 / 3)"


def free():
    return af.UniformPrior(0.0, 100.0)


def model_of(signature, body):
    left_out = {"e": None} if "e=" in signature else {}
    return sw.register_model(af.Model(class_with(signature, body), q=free(), **left_out))


def search(model, likelihood, use_jax=False):
    """The function that every one of autofit's searches calls for each sample."""

    class Analysis(af.Analysis):
        def log_likelihood_function(self, instance):
            return likelihood(instance)

    return Fitness(model, Analysis(use_jax=use_jax)).call


def total(part):
    return jnp.sum(jnp.asarray(part.e))


def differentiate(part):
    return jax.grad(total)(part)


CHANGES = [
    sw.Parameters,
    lambda part: sw.update(part, {sw.paths(part)[0]: 1.0}),
    differentiate,
    jax.jit(differentiate),
    jax.grad(jax.jit(total)),
    jax.jacfwd(total),
]


@pytest.mark.parametrize("source", [ON_THE_HOST, OPTIONAL])
def test_outside_a_search_an_instance_follows_its_arguments(source):
    model = model_of(*source)
    assert search(model, jax.jit(total))([8.0]) == pytest.approx(2)
    part = model.instance_from_vector([8.0])
    assert sw.paths(part) == ["q"]
    assert differentiate(part).q == pytest.approx(1 / 12, rel=1e-4)
    assert jax.tree.map(lambda x: 8 * x, part).e == pytest.approx(4)
    assert sw.update(part, {"q": 27.0}).e == pytest.approx(3)
    vector, unravel = ravel_pytree(part)
    assert jax.jit(lambda v: unravel(v).e)(8 * vector) == pytest.approx(4)


def test_a_search_is_not_sent_to_the_host_and_compiles_once():
    runs, programs = [], []

    class Halo:
        def __init__(self, mass=1.0):
            runs.append(mass)
            self.mass, self.radius = mass, np.cbrt(float(mass))

    @jax.jit
    def radius(halo):
        programs.append(str(jax.make_jaxpr(lambda h: h.radius)(halo)))
        return halo.radius

    step = search(sw.register_model(af.Model(Halo, mass=free())), radius)
    for root in (1.0, 2.0, 3.0):
        runs.clear()
        assert step([root**3]) == pytest.approx(root)
    assert runs == [27.0]
    assert ["callback" in each for each in programs] == [False]


def test_a_search_may_read_what_no_callback_could_return():
    model = model_of("q=1.0", "self.q, self.kind = q, 'heavy' if q > 2 else 'light'")
    step = search(model, jax.jit(lambda part: part.q * {"heavy": 10, "light": 1}[part.kind]))
    assert [step([q]) for q in (1.0, 3.0, 2.0)] == [1, 30, 2]


def test_a_search_that_flattens_nothing_runs_no_replay():
    runs = []

    class Halo:
        def __init__(self, mass=1.0):
            runs.append(mass)
            self.mass, self.radius = mass, np.cbrt(float(mass))

    step = search(sw.register_model(af.Model(Halo, mass=free())), lambda halo: halo.radius)
    runs.clear()
    assert [step([mass]) for mass in (1.0, 8.0)] == [1, 2]
    assert runs == [1, 8]


@pytest.mark.parametrize("change", CHANGES)
def test_a_sample_that_keeps_its_values_is_refused_a_change(change):
    samples = []
    step = search(model_of(*ON_THE_HOST), lambda part: samples.append(part) or jax.jit(total)(part))
    step([8.0])
    name = f"{type(samples[-1]).__name__}.e"
    with raises(sw.DeclarationError, name, f"derived={name!r}"):
        change(samples[-1])
    assert_identical(round_trip(samples[-1]), samples[-1])
    sample = sw.register_model(samples[-1], derived=name)
    assert differentiate(sample).q == pytest.approx(1 / 12, rel=1e-4)


@pytest.mark.parametrize("source", [TANGLED, IN_TUPLES, CONVERTED])
@pytest.mark.parametrize("change", CHANGES)
def test_what_no_replay_could_give_crosses_jit_but_is_refused_a_change(source, change):
    model = model_of(*source)
    for q in (0.125, 8.0):
        part = model.instance_from_vector([q])
        assert jax.jit(total)(part) == pytest.approx(q ** (1 / 3))
    names = [f"{model.cls.__name__}.{name}" for name in ("e", "half") if hasattr(part, name)]
    with raises(sw.DeclarationError, *names, "dynamic="):
        change(part)
    assert total(differentiate(sw.register_model(part, dynamic=names))) == 1


@pytest.mark.parametrize("source", [TANGLED, OPTIONAL])
@pytest.mark.parametrize("rebuild", [jax.jit(lambda x: x), lambda x: sw.stack([x])])
def test_a_search_by_gradients_may_rebuild_its_samples(source, rebuild):
    step = search(model_of(*source), lambda part: total(rebuild(part)), use_jax=True)
    for slope in (jax.grad(step), jax.jit(jax.grad(step)), jax.jacfwd(step)):
        assert slope(jnp.array([8.0])) == pytest.approx(1 / 12)


def test_the_samples_of_a_search_are_not_replayed():
    runs = []

    class Ring:
        def __init__(self, radius=1.0, inner=None):
            runs.append(radius)
            self.radius, self.inner, self.area = radius, inner, 3 * radius**2

    inner = model_of("q=1.0", "self.q, self.e = q, 2 * q")
    model = sw.register_model(af.Model(Ring, radius=free(), inner=inner))
    area = jax.jit(lambda ring: ring.area)
    for radius in (0.5, 1.0, 2.0):
        runs.clear()
        assert area(model.instance_from_vector([radius, radius])) == 3 * radius**2
    assert runs == [2.0]


@pytest.mark.parametrize(
    ("signature", "body"),
    [
        ("q=0.5", "self.q, self.e = q - (q > 1) * (q - 1), 1 - q"),
        ("q=0.5, r=0.5", "self.q, self.e = q, 1 - (q + r) / 2"),
    ],
)
def test_a_sample_keeps_what_a_replay_would_not_give(signature, body):
    cls = class_with(signature, body)
    prior = free()
    model = sw.register_model(af.Model(cls, **dict.fromkeys("qr"[: signature.count("=")], prior)))
    for q in (0.5, 0.5, 2.0):
        assert jax.jit(lambda part: part.e)(model.instance_from_vector([q])) == 1 - q
