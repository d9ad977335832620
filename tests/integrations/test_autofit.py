import copy
import pickle

import autofit as af
import autogalaxy as ag
import autolens as al
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from autofit.non_linear.fitness import Fitness
from saved import assert_identical, round_trip
from support import (
    assert_close,
    count_kinds,
    counting,
    leaves,
    rebuilt,
    run_script,
    structure,
    through_jit,
)

import sapwood as sw


class Peak:
    def __init__(self, centre=(0.0, 0.0), width=1.0, count=None):
        self.centre, self.width, self.count = centre, width, count
        self.area = width**2


def free():
    return af.UniformPrior(0.5, 2.0)


def peak(**given):
    model = af.Model(Peak, **{"centre": (0.0, 1.0), "width": free(), "count": 2, **given})
    return sw.register_model(model)


def at(model, unit=0.6):
    return model.instance_from_unit_vector([unit] * model.prior_count)


def test_priors_are_traced_and_constants_are_not():
    assert sw.paths(at(peak())) == ["width"]
    assert sw.paths(at(peak(width=free() + free()))) == ["width"]
    assert sw.paths(peak(width=2.0, count=free()).instance_from_vector([1])) == ["count"]
    assert "fixed by the model" in str(sw.describe(at(peak())))


def test_tuple_priors():
    half, whole = af.Model(ag.lp.Gaussian), af.Model(ag.lp.Gaussian)
    half.centre.centre_0 = whole.centre.centre_0 = whole.centre.centre_1 = 0.25
    sw.register_model([half, whole])
    assert sw.paths(through_jit(at(half)), "centre") == ["centre[0]", "centre[1]"]
    assert jax.jit(lambda g: float(g.centre[1]))(at(whole)) == 0.25


@pytest.mark.parametrize("frozen", [False, True])
def test_a_free_parameter_that_holds_a_fixed_float_keeps_its_gradient(frozen):
    pinned, loose = peak(width=1.5), peak()
    both = sw.register_model(af.Collection(pinned=pinned, loose=loose))
    if frozen:
        both.freeze()
    instance = both.instance_from_vector([at(pinned).width])
    assert instance.loose.width is instance.pinned.width
    loss = lambda i: i.loose.width * (2 if i.pinned.width > 1 else 3)
    assert jax.jit(jax.grad(loss))(instance).loose.width == 2


def test_marks_follow_copies_and_do_not_show_to_autofit():
    model = sw.register_model(af.Model(ag.lp.Gaussian, sigma=2.0))
    instance = at(model)
    for twin in (copy.deepcopy(instance), pickle.loads(pickle.dumps(instance)), rebuilt(instance)):
        assert structure(twin) == structure(instance)
        assert twin == instance
    assert not any("sapwood" in name for name in vars(instance))


def test_ints_and_functions_as_cls():
    shapelet = af.Model(
        ag.lp.ShapeletPolar, centre=(0.0, 0.0), ell_comps=(0.0, 0.0), intensity=free(), beta=free()
    )
    sw.register_model(af.Collection(shapelet=shapelet, made=af.Model(lambda x=1.0: x, x=free())))
    assert leaves([5]) == [5]
    assert jax.jit(lambda s: jnp.zeros(s.n + s.m + 1))(at(shapelet)).shape == (1,)


def test_collections_have_readable_paths_also_when_empty():
    model = sw.register_model(
        af.Collection(listed=af.Collection([peak()]), none=af.Collection(), z=free(), k=2.0)
    )
    instance = through_jit(at(model))
    assert sw.paths(instance) == ["listed[0].width", "z"]
    assert (len(instance.none), instance.k, instance.listed[0].count) == (0, 2.0, 2)
    assert sw.paths(sw.register_model(af.ModelInstance([1.0]))) == ["[0]"]


def test_fixed_instances_in_a_collection():
    lens = ag.Galaxy(redshift=0.5, light=ag.lp.Exponential(intensity=0.3))
    model = af.Collection(far=af.Model(ag.Galaxy, redshift=1.0, light=ag.lp.Gaussian), lens=lens)
    sw.register_model(model)
    nearest = jax.jit(lambda instance: min(instance, key=lambda g: g.redshift).light.intensity)
    assert_close(nearest(at(model)), 0.3)
    lens.light.intensity = 0.4
    assert_close(nearest(at(model)), 0.4)
    assert "redshift" in sw.paths(lens)  # on its own, it is anyone's to differentiate


def test_instances_compile_once_stack_and_are_dict_keys():
    model = sw.register_model(af.Model(ag.Galaxy, redshift=0.5, light=ag.lp_linear.Gaussian))
    galaxies = [at(model, unit) for unit in np.linspace(0.4, 0.6, 5)]
    sigma, traces = counting(lambda galaxy: galaxy.light.sigma)
    assert_close([sigma(g) for g in galaxies], sw.stack(galaxies).light.sigma)
    assert len(traces) == 1
    again = sw.unstack(sw.stack(galaxies))
    assert len({each: 0 for g in again for each in (g, g.light)}) == 10


def test_cached_properties_are_transient():
    from autofit.mapper.model import ModelObject
    from autonerves import cached_property

    class Lazy(ModelObject):
        def __init__(self, x=1.0):
            super().__init__()
            self.x = x

        @cached_property
        def twice(self):
            return self.x * 2

    instance = at(sw.register_model(af.Model(Lazy, x=free())))
    instance.twice
    assert sw.update(instance, {"x": 4.0}).twice == 8


def test_a_lens_fit_beside_autofits_and_autoarrays_own_registration():
    shape = {"shape_native": (9, 9), "pixel_scales": 0.3}
    psf = al.Convolver.from_gaussian(shape_native=(3, 3), pixel_scales=0.3, sigma=0.3)
    dataset = al.Imaging(data=al.Array2D.ones(**shape), noise_map=al.Array2D.ones(**shape), psf=psf)
    dataset = dataset.apply_mask(al.Mask2D.circular(radius=0.8, **shape))
    galaxies = af.Collection(
        source=af.Model(al.Galaxy, redshift=1.0, light=al.lp.Gaussian),
        lens=af.Model(al.Galaxy, redshift=0.5, mass=al.mp.IsothermalSph),
    )
    model = sw.register_model(af.Collection(galaxies=galaxies))
    vector = np.array(model.physical_values_from_prior_medians) + 0.05
    instance = model.instance_from_vector(vector)
    expected = al.AnalysisImaging(dataset=dataset, use_jax=False).log_likelihood_function(instance)
    analysis = al.AnalysisImaging(dataset=dataset, use_jax=True)
    assert Fitness(model, analysis).call(vector) == pytest.approx(expected, rel=1e-3)
    assert jax.jit(analysis.fit_from)(instance).log_likelihood == pytest.approx(expected, rel=1e-3)
    sw.register_model(model)  # warnings are errors here


def test_warns_once_if_autofit_came_first(tmp_path):
    source = """
        import warnings, autofit as af, autofit.jax, sapwood as sw
        model = af.Collection(peak=af.Model(af.ex.Gaussian))
        autofit.jax.register_model(model)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            sw.register_model(sw.register_model(model))
        [warning] = seen
        assert warning.filename == __file__, warning.filename
        assert "Gaussian, ModelInstance" in str(warning.message)
        assert "before you create a Fitness" in str(warning.message)
    """
    run_script(tmp_path, source)


def test_a_compiled_gradient_may_branch_on_a_fixed_number():
    model = sw.register_model(af.Collection(peak=af.Model(af.ex.Gaussian, centre=1.0)))
    instance = model.instance_from_vector([2.0, 3.0])
    assert sw.paths(instance) == ["peak.normalization", "peak.sigma"]
    slopes = jax.jit(jax.grad(lambda i: i.peak.sigma**2 if i.peak.centre > 0 else 0.0))(instance)
    assert slopes.peak.sigma == 6


def gaussian_expansion():
    model = ag.model_util.mge_model_from(mask_radius=3.0, total_gaussians=6)
    return model, "profile_list", "image_2d_from"


def lens_cluster():
    """Each galaxy has a fixed centre and radii of its own, and all follow one free scale."""
    scale = af.UniformPrior(lower_limit=0.0, upper_limit=2.0)
    masses = [
        af.Model(ag.mp.dPIEMassB0Sph, centre=(n / 3, -n / 5), ra=n / 9, rs=3.0 + n, b0=scale * n)
        for n in (1.0, 2.0, 3.0, 4.0)
    ]
    galaxies = af.Collection([af.Model(ag.Galaxy, redshift=0.5, mass=mass) for mass in masses])
    return af.Collection(galaxies=galaxies), "galaxies", "deflections_yx_2d_from"


@pytest.mark.parametrize("case", [gaussian_expansion, lens_cluster])
def test_the_parts_of_a_real_model_are_one_kind(case):
    model, attribute, method = case()
    sw.register_model(model)
    grid = ag.Grid2D.uniform(shape_native=(8, 8), pixel_scales=0.5, over_sample_size=1)
    vector = jnp.asarray(model.vector_from_unit_vector([0.6] * model.prior_count))
    image = lambda part: getattr(part, method)(grid=grid, xp=jnp).array
    parts = lambda v: getattr(model.instance_from_vector(v, xp=jnp), attribute)

    def value_and_gradient(add):
        return jax.jit(jax.value_and_grad(lambda v: jnp.mean(add(image, parts(v)) ** 2)))(vector)

    found = value_and_gradient(sw.sum_parts)
    expected = value_and_gradient(lambda fn, each: sum(map(fn, each)))
    assert count_kinds(image, vector, parts) == 1
    np.testing.assert_allclose(np.hstack(found), np.hstack(expected), rtol=1e-4, atol=1e-4)


def test_a_users_adapter_outranks_the_built_in_one(tmp_path):
    source = """
        import autofit as af, sapwood as sw

        class Own(sw.adapters.Adapter):
            model_types = (af.Model,)

            def parts(self, model):
                print("asked")
                return ()

        sw.adapters.register_adapter(Own())
        sw.register_model(af.Model(af.ex.Gaussian))
    """
    assert "asked" in run_script(tmp_path, source)


def test_autogalaxys_profiles_follow_their_arguments_with_no_option(tmp_path):
    source = """
        import inspect, jax, numpy as np, autogalaxy as ag, sapwood as sw

        jax.config.update("jax_enable_x64", True)
        count = 0
        members = [inspect.getmembers(each, inspect.isclass) for each in (ag.lp, ag.mp, ag.lmp)]
        for _, cls in sum(members, []):
            try:
                model = cls()
            except TypeError:  # It needs data.
                continue
            parameters = inspect.signature(cls.__init__).parameters.values()
            moved = {p.name: 0.9 * p.default for p in parameters if type(p.default) is float}
            moved = {name: x for name, x in moved.items() if x and name in vars(model)}
            found = sw.update(sw.register_model(model), moved)
            for name, value in vars(cls(**moved)).items():
                if isinstance(value, float | tuple):
                    np.testing.assert_allclose(getattr(found, name), value, err_msg=f"{cls} {name}")
            count += 1
        print(count)
    """
    assert int(run_script(tmp_path, source).split()[-1]) >= 100


def disc_model():
    class Disc:
        def __init__(self, radius=1.0, height=2.0):
            self.radius, self.height, self.area = radius, height, 3 * radius**2

    return af.Model(Disc, radius=free(), height=5.0)


def test_derived_attributes_of_a_model():
    disc = sw.register_model(disc_model(), derived=True).instance_from_vector([2.0])
    assert sw.paths(disc) == ["radius"]
    assert jax.grad(lambda d: d.area)(disc).radius == 12
    assert sw.Parameters(disc).unravel([1.0]).area == 3


def test_they_need_no_option_if_the_constructor_takes_tracers():
    model = sw.register_model(disc_model())
    assert jax.grad(lambda d: d.area)(model.instance_from_vector([2.0])).radius == 12
    assert jax.jit(lambda v: model.instance_from_vector(v))(np.array([1.0])).area == 3


def test_an_instance_from_path_arguments_is_marked():
    model = peak()
    instance = model.instance_from_path_arguments({("width",): 1.5})
    assert structure(instance) == structure(at(model))


def test_a_saved_instance_keeps_its_marks_and_its_image():
    galaxy = af.Model(ag.Galaxy, redshift=0.5, bulge=af.Model(ag.lp.Sersic))
    instance = at(sw.register_model(af.Collection(galaxy=galaxy)))
    loaded, grid = round_trip(instance), ag.Grid2D.uniform((3, 3), 0.1)
    assert_identical(loaded, instance)
    assert np.array_equal(loaded.galaxy.image_2d_from(grid), instance.galaxy.image_2d_from(grid))
