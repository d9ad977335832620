"""`derived=` and `transient=` factories: what is no parameter follows those that are."""

import copy
import dataclasses
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    Bag,
    assert_close,
    counting,
    leaves,
    raises,
    rebuilt,
    run_script,
    structure,
    through_jit,
)

import sapwood as sw


def line_class():
    class Line:
        built = 0

        def __init__(self, fwhm: float, name="Ha", terms=3):
            type(self).built += 1
            self.fwhm, self.name, self._terms = fwhm, name, terms
            self.sigma, self.power, self.label = fwhm / 2.5, 2.0, name.upper()
            self._norm, self.tables = None, {}

        def value(self):
            if self._norm is None:
                self._norm = 3 * self.fwhm
            return self.sigma**self.power + self._norm + self.tables.setdefault("t", self.fwhm)

    return Line


def value(line):
    return line.value()


@pytest.fixture(params=["instance", "used instance", "class", "names", "met later"])
def line(request):
    cls = line_class()
    line = cls(5.0)
    if request.param == "used instance":
        line.value()
    if request.param == "names":
        return sw.register_model(line, derived=["sigma", "Line.power", "_norm", "tables"])
    sw.register_model(line if "instance" in request.param else cls, derived=True)
    return type("Child", (cls,), {})(5.0) if request.param == "met later" else line


def test_every_transform_and_tool_sees_only_the_arguments(line):
    model = Bag(line=line)
    line.value()
    assert sw.paths(model) == ["line.fwhm"]
    assert_close(jax.grad(value)(line).fwhm, 5.6)
    assert_close(sw.jit(jax.grad(value))(line).fwhm, 5.6)
    assert_close(jax.hessian(value)(line).fwhm.fwhm, 0.32)
    wide = sw.update(line, {"fwhm": 10.0})
    assert (wide.value(), wide.label, line.value()) == (56, "HA", 24)
    assert_close(jax.vmap(value)(sw.stack([line, wide])), [24, 56])
    assert_close(sw.map_parts(value, [line, wide, rebuilt(wide)]), [24, 56, 56])
    assert_close(value(sw.pack(wide).unpack()), 56)
    p = sw.Parameters(line)
    assert (p.names, p.unravel(np.array([10.0])).value()) == (["fwhm"], 56)
    assert_close(jax.grad(lambda v: p.unravel(v).value())(jnp.array([5.0])), [5.6])
    assert_close(
        jax.grad(lambda v: sw.sum_parts(value, sw.unstack(p.unravel(v))))(jnp.full((2, 1), 5.0)),
        [[5.6]] * 2,
    )


def test_a_rebuild_runs_nothing_and_the_first_read_runs_the_constructor_once():
    cls = line_class()
    line = sw.register_model(cls(5.0), derived=True)
    cls.built = 0
    blank, again = jax.tree.map(lambda _: object(), line), rebuilt(line)
    assert structure(blank) == structure(again) == structure(line)
    assert cls.built == 0
    assert (again.sigma, again.power, again.value(), cls.built) == (2, 2, 24, 1)


def test_a_filled_cache_does_not_compile_again():
    line = sw.register_model(line_class()(5.0), derived=True)
    compiled, traces = counting(value)
    assert compiled(line) == line.value() == compiled(line)
    assert len(traces) == 1


def test_no_tracer_stays_on_an_instance_that_outlives_the_trace():
    class Wave:
        def __init__(self, k):
            self.k, self.table = k, jnp.sin(k * jnp.arange(3.0))

    wave = rebuilt(sw.register_model(Wave(1.0), derived=True))
    with jax.checking_leaks():
        assert_close(jax.jit(lambda x: x * wave.table)(2.0), 2 * Wave(1.0).table)

        def total(wave):
            inner = jax.lax.scan(lambda c, _: (c + wave.table.sum(), None), 0.0, length=2)[0]
            return inner + wave.table.sum()

        assert_close(jax.jit(jax.grad(total))(wave).k, 3 * (math.cos(1) + 2 * math.cos(2)))
    assert not isinstance(wave.table, jax.core.Tracer)


def test_parts_closures_and_methods_that_the_constructor_makes():
    class Inner:
        def __init__(self, x):
            self.x = x

    class Outer:
        def __init__(self, scale, **options):
            self.scale = scale
            vars(self).update(options)
            self.inner, self.f, self.g = Inner(2 * scale), lambda: 3 * scale, self.method

        def method(self):
            return self.scale * self.gain

    outer = sw.register_model(Outer(1.0, gain=4.0), derived=True)
    slopes = jax.grad(lambda o: o.inner.x + o.f() + o.g())(outer)
    assert (sw.paths(outer), slopes.scale, slopes.gain) == (["scale", "gain"], 9, 1)


def test_an_optional_argument_that_the_constructor_fills_in_is_given():
    class Disc:
        def __init__(self, radius, height=None):
            self.radius, self.height = radius, radius / 10 if height is None else height

    assert sw.paths(sw.register_model(Disc(2.0), derived=True)) == ["radius", "height"]


def test_other_options_outrank_derived_true():
    line = sw.register_model(line_class()(5.0), derived=True, dynamic="sigma", static="power")
    assert (sw.paths(line), vars(through_jit(line))["power"]) == (["fwhm", "sigma"], 2.0)


def test_what_a_setter_stores_is_kept():
    class Image:
        def __init__(self, gain):
            self.gain, self.mask = gain, None

        def set_mask(self, mask):
            self.mask = mask

    image = sw.register_model(Image(2.0), derived=True)
    image.set_mask(np.ones(2))
    assert through_jit(image).mask.tolist() == [1, 1]


@pytest.mark.parametrize("declare", [dataclasses.dataclass, sw.dataclass])
@pytest.mark.parametrize("frozen", [False, True])
def test_dataclasses(declare, frozen):
    @declare(frozen=frozen)
    class Disc:
        radius: float

        def __post_init__(self):
            object.__setattr__(self, "area", 3 * self.radius**2)

    disc = sw.register_model(Disc(2.0), derived="area")
    assert (sw.paths(disc), jax.grad(lambda d: d.area)(disc).radius) == (["radius"], 12)


def test_a_derived_slot():
    @dataclasses.dataclass(slots=True)
    class Disc:
        radius: float
        area: float = dataclasses.field(init=False)

        def __post_init__(self):
            self.area = 3 * self.radius**2

    disc = sw.register_model(Disc(2.0), derived=True)
    assert jax.grad(lambda d: d.area)(disc).radius == 12
    assert copy.deepcopy(rebuilt(disc)) == disc


class Unstored:
    def __init__(self, mass, redshift):
        self.mass, self.radius = mass, mass / (1 + redshift)


class Converted:
    def __init__(self, angle):
        self.angle = math.radians(angle)
        self.cosine = math.cos(self.angle)


class Random:
    def __init__(self, scale):
        self.scale, self.weights = scale, np.random.default_rng().normal(size=3)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Unstored(1.0, 0.5), ["radius", "keeps of redshift", "dynamic="]),
        (Converted(30.0), ["cosine from angle", "dynamic="]),
        (Converted(0.0), ["cosine from angle"]),
        (Random(1.0), ["weights", "dynamic="]),
    ],
)
def test_a_constructor_that_cannot_be_replayed_is_refused_and_nothing_is_registered(model, words):
    with raises(sw.DeclarationError, type(model).__name__, *words):
        sw.register_model(model, derived=True)
    assert leaves(model) == [model]


def test_a_class_is_proved_on_its_first_instance():
    cls = sw.register_model(type("Late", (Converted,), {}), derived=True)
    for _ in range(2):
        with raises(sw.DeclarationError, "Late.cosine"):
            leaves(cls(30.0))


def test_a_constructor_that_cannot_take_tracers():
    class Halo:
        def __init__(self, mass):
            self.mass = mass
            self.radius = math.sqrt(mass)

    halo = sw.register_model(Halo(4.0), derived=True)
    assert sw.Parameters(halo).unravel(np.array([9.0])).radius == 3
    assert jax.jit(lambda h: h.mass)(halo) == 4
    assert jax.jit(lambda h: h.radius)(halo) == 2
    assert "self.radius = math.sqrt(mass)" in str(sw.describe(halo))


def test_a_value_that_the_constructor_would_change_is_refused_at_the_read():
    class Width:
        def __init__(self, width):
            self.width = abs(width)
            self.area = self.width**2

    flipped = sw.update(sw.register_model(Width(2.0), derived=True), {"width": -1.0})
    with raises(sw.LeafError, "Width.area", "width=-1.0"):
        flipped.area


def test_a_derived_attribute_cannot_be_set_by_path():
    line = sw.register_model(line_class()(5.0), derived=True)
    model = {"a": line, "b": Bag(sigma=1.0)}
    for pattern in ("a.sigma", "**.sigma", "*.sigma"):
        with raises(sw.PathError, "Line.sigma", "derived", "a.fwhm"):
            sw.update(model, {pattern: 1.0})
    with raises(sw.PathError, "Line.sigma", "a.fwhm"):
        sw.Parameters(model, free="a.sigma")
    with raises(sw.OptionError, "'fwhm'", "argument"):
        sw.register_model(line, derived="fwhm")


def test_an_assignment_from_outside_is_refused_and_so_is_a_fit_from_a_stale_value():
    line = sw.register_model(line_class()(5.0), derived=True)
    with raises(sw.DeclarationError, "Line.sigma is derived", "dynamic="):
        line.sigma = 9.0
    line.fwhm = 10.0
    assert rebuilt(line).sigma == 4
    with raises(sw.DeclarationError, "sigma is 2.0, but its arguments give 4.0"):
        sw.Parameters(line)
    with raises(sw.CheckError, "sigma is 2.0"):
        sw.check(line)
    assert sw.paths(sw.register_model(line, dynamic="sigma")) == ["fwhm", "sigma"]


def test_a_setting_that_is_computed_from_parameters_follows_them():
    class Grid:
        def __init__(self, length, step):
            self.length, self.step, self.half = length, step, length / 2
            self.count = round(length**2 / step)

    grid = sw.register_model(Grid(10.0, 0.1), derived=True)
    assert sw.update(grid, {"step": 1.0}).count == 100


def test_describe_shows_derived_attributes_before_and_after_a_rebuild():
    line = sw.register_model(line_class()(5.0), derived=True)
    rows = lambda tree: [" ".join(row.split()) for row in str(sw.describe(tree)).splitlines()]
    assert "sigma derived 2.0 set by the constructor" in rows(line)
    assert "sigma derived computed when it is read set by the constructor" in rows(rebuilt(line))
    assert "4 derived" in rows(line)[-1]


def test_a_transient_with_a_factory_is_fresh_for_each_rebuild():
    class Solver:
        def __init__(self, x):
            self.x, self.cache, self.last = x, {}, None

    solver = sw.register_model(Solver(1.0), transient={"cache": dict, "last": lambda: None})
    solver.cache["k"] = solver.last = 2.0
    one, two = rebuilt(solver), rebuilt(solver)
    one.cache["k"] = 3.0
    assert (one.cache, two.cache, two.last, sw.paths(one)) == ({"k": 3.0}, {}, None, ["x"])
    with raises(sw.OptionError, "transient=", "such as dict"):
        sw.register_model(solver, transient={"cache": {}})


def test_a_transient_without_one_says_why_it_is_missing():
    line = rebuilt(sw.register_model(line_class()(5.0), transient=["sigma", "power"]))
    assert not hasattr(line, "sigma")
    with pytest.raises(AttributeError, match=r"Line.sigma is transient.*factory.*derived="):
        line.sigma


ELSEWHERE = """
    import concurrent.futures, multiprocessing, pathlib, pickle, sys
    import cloudpickle, jax, jax.export, sapwood as sw

    class Disc:
        def __init__(self, radius):
            self.radius, self.area, self.memo = radius, 3 * radius**2, {}

    def slope(thing):
        if isinstance(thing, sw.Parameters):
            thing = thing.unravel([2.0])
        elif isinstance(thing, jax.tree_util.PyTreeDef):
            thing = thing.unflatten([2.0])
        assert sw.paths(thing) == ["radius"] and thing.area == 12
        return float(jax.grad(lambda d: d.memo.setdefault("a", d.area))(thing).radius)

    def things():
        disc = sw.register_model(Disc(2.0), derived=True, transient={"memo": lambda: {}})
        rebuilt = sw.update(disc, {"radius": 2.0})
        return [rebuilt, disc, jax.tree.structure(disc), sw.Parameters(disc)]

    if __name__ == "__main__":
        path = pathlib.Path("stored")
        exec(sys.argv[1])
"""


def test_workers(tmp_path):
    program = """
with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
    print(list(pool.map(slope, things())))
"""
    assert run_script(tmp_path, ELSEWHERE, program) == "[12.0, 12.0, 12.0, 12.0]\n"


@pytest.mark.parametrize("dumps", ["pickle.dumps", "cloudpickle.dumps"])
def test_a_pickled_treedef_in_a_process_that_never_saw_an_instance(tmp_path, dumps):
    run_script(tmp_path, ELSEWHERE, f"path.write_bytes({dumps}(things()[2]))")
    loading = "print(slope(pickle.loads(path.read_bytes())))"
    assert run_script(tmp_path, ELSEWHERE, loading) == "12.0\n"


def test_an_export_in_a_process_that_never_saw_an_instance(tmp_path):
    exporting = """
disc = things()[1]
make = jax.jit(lambda r: sw.update(disc, {"radius": r}))
path.write_bytes(jax.export.export(make)(2.0).serialize())
"""
    run_script(tmp_path, ELSEWHERE, exporting)
    loading = """
sw.register_model(Disc, derived=True, transient={"memo": dict})
print(slope(jax.export.deserialize(bytearray(path.read_bytes())).call(2.0)))
"""
    assert run_script(tmp_path, ELSEWHERE, loading) == "12.0\n"


@sw.register_model(derived=True)
class Square:
    def __init__(self, side):
        self.side, self.area = side, side**2


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_of_a_rebuilt_instance(duplicate):
    assert duplicate(sw.update(Square(2.0), {"side": 3.0})).area == 9
