import collections
import dataclasses
import enum
import json
import pathlib
import tomllib

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import recipes
from saved import assert_identical, both_formats, document, round_trip
from support import Bag, Gaussian, Pair, Tuned, raises, scene

import sapwood as sw

Point = collections.namedtuple("Point", "x y")
Band = enum.Enum("Band", {"G": "green", "R": "red"})


@dataclasses.dataclass(frozen=True)
class Config:
    steps: int
    rate: float = 0.1


@dataclasses.dataclass(frozen=True)
class OtherConfig:
    steps: int
    rate: float = 0.1


def model():
    return Bag(lens=Gaussian((0.0, 0.0), 1.0), w=np.zeros(2, "f4"), name="M51")


def filled():
    return Bag(lens=Gaussian((1.0, 2.0), 0.001), w=np.array([3, 4], "f4"), name="M51")


@pytest.mark.parametrize(
    "typed",
    [
        {"lens": {"centre": [1, 2], "sigma": "1e-3"}, "w": [3, 4]},
        {"lens.centre[0]": 1, "lens.centre[1]": 2, "lens.sigma": 1e-3, "w[0]": 3, "w[-1]": "4"},
        {"w": {"1": 4, 0: 3}, "lens": {"centre.0": 1, "sigma": 1e-3}, "lens.centre": {1: 2}},
        {"lens": {"centre": np.array([1, 2]), "sigma": np.float64(1e-3)}, "w": jnp.array([3, 4])},
        {"lens": {"centre": (1, 2), "sigma": " +1E-3 "}, "w": [np.int8(3), jnp.asarray(4.0)]},
        {"$comment": "x", "lens": {"centre": [1, 2], "sigma": 1e-3}, "w": [3, 4], "w[0]": 3.0},
        document(filled()),
        document(filled())["model"],
    ],
)
def test_every_way_to_name_and_write_a_number(typed):
    like = model()
    assert_identical(sw.load(typed, like=like), filled())
    assert_identical(like, model())


TYPED_FILES = {
    "start.toml": "w = [3, 4]\nlens.sigma = 1e-3  # guess\n'lens.centre' = [1, 2.0]\n",
    "start.json": '{"w": [3, 4],\n"lens": {"sigma": 1e-3, "centre": [1, 2.0]}}\n',
}


@pytest.mark.parametrize("name", TYPED_FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_typed_files(folder, name, encoding):
    (folder / name).write_text(TYPED_FILES[name], encoding=encoding, newline="\r\n")
    assert_identical(sw.load(folder / name, like=model()), filled())
    with raises(sw.FormatError, name, "not written by save", "like="):
        sw.load(folder / name)


def test_an_archive_that_numpy_wrote(folder):
    np.savez(folder / "start.npz", w=[3, 4], **{"lens.centre": [1, 2], "lens.sigma": 1e-3})
    assert_identical(sw.load(folder / "start.npz", like=model()), filled())


@pytest.mark.filterwarnings("ignore::sapwood.SapwoodWarning")
@hypothesis.given(recipes.NUMERIC_TREE)
def test_the_names_that_parameters_prints(recipe):
    tree = recipes.build(recipe)
    try:
        parameters = sw.Parameters(tree)
    except sw.SapwoodError:
        hypothesis.reject()
    vector = np.arange(parameters.size) % 100 + 1.0
    found = sw.load(parameters.to_dict(vector), like=tree, missing="keep")
    assert parameters.ravel(found).tolist() == vector.tolist()
    assert jax.tree.structure(found) == jax.tree.structure(tree)


def test_each_value_takes_its_leafs_type():
    like = [
        1.0,
        1,
        True,
        1j,
        np.float32(1),
        np.zeros((1, 1), "i2"),
        jnp.asarray(1.0),
        Point(1.0, 2),
    ]
    like += [jnp.zeros(1, jnp.bfloat16), np.zeros(2, "c8"), jax.ShapeDtypeStruct((1,), "f4")]
    typed = [3, "1e3", "False", "1 - 2j", 3, [[3.0]], "\N{MINUS SIGN}3", [3, 3]]
    typed += [[3], {"0": 3, "[1].real": 1, "imag[1]": 2}, ["nan"]]
    expected = [3.0, 1000, False, 1 - 2j, np.float32(3), np.array([[3]], "i2"), jnp.asarray(-3.0)]
    expected += [Point(3.0, 3), jnp.full(1, 3, jnp.bfloat16), np.array([3, 1 + 2j], "c8")]
    assert_identical(sw.load(typed, like=like), [*expected, jnp.full(1, np.nan, "f4")])


@both_formats
def test_a_saved_number_takes_its_leafs_type_too(suffix):
    saved = {"a": jnp.float32(0.1), "b": 2, "c": np.array([1.0, 2.0]), "d": (1.0, 2.0), "e": 0.1}
    like = {"a": 0.0, "b": 0.0, "c": (0.0, 0.0), "d": np.zeros(2, "f2"), "e": jnp.float32(0)}
    expected = {"a": float(np.float32(0.1)), "b": 2.0, "c": (1.0, 2.0), "d": np.array([1, 2], "f2")}
    assert_identical(round_trip(saved, suffix, like=like), expected | {"e": jnp.float32(0.1)})


def test_an_int_given_for_a_float_takes_a_fraction():
    found = sw.load({"sigma": 2.5, "centre": [1, "0.5"]}, like=Gaussian((0, 0), 2))
    assert_identical(found, Gaussian((1, 0.5), 2.5))


@pytest.mark.parametrize(
    ("leaf", "given", "words"),
    [
        (1.0, "1,5", ["'1,5'", "no comma"]),
        (1.0, "3 km", ["unit"]),
        (1.0, True, ["True", "real number"]),
        (1.0, None, ["None", "missing='keep'"]),
        (1.0, 1j, ["real number"]),
        (1.0, 10**400, ["real number"]),
        (1.0, [1.0], ["one number"]),
        (1.0, {"value": 1.0}, ["x.value", "one number"]),
        (1.0, np.ones(1), ["shape (1,)"]),
        (1.0, np.ma.masked, ["mask"]),
        (1, 2.5, ["whole number"]),
        (1, "nan", ["whole number"]),
        (1, "9007199254740993.0", ["whole number"]),
        (True, 1, ["true or false"]),
        (np.zeros(2), 1.0, ["shape (2,)"]),
        (np.zeros(2), [1, 2, 3], ["3 items", "shape (2,)"]),
        (np.zeros((2, 2)), [[1, 2], [3]], ["x[1] has 1 items"]),
        (np.zeros((2, 2)), [[1, 2], [3, "four"]], ["x[1, 1]"]),
        (np.zeros(2), {"2": 1.0}, ["shape (2,)"]),
        (np.zeros(2), {"0": 1.0}, ["lacks x[1]"]),
        (np.zeros(2), np.ones((1, 2)), ["(1, 2)", "(2,)"]),
        (np.zeros(1), np.ones(1, complex), ["complex128"]),
        (np.zeros(1), np.ones(1, bool), ["bool"]),
        (np.zeros(1), np.array(["1"]), ["bare"]),
        (np.zeros(1, "u1"), [300], ["x[0] is 300", "uint8"]),
        (np.zeros(1, "u1"), np.array([-1]), ["-1", "uint8"]),
        (np.zeros(1, "i8"), np.array([0.5]), ["0.5", "int64"]),
        (np.float32(0), 1e50, ["1e+50", "float32"]),
        (np.float32(0), 1e-60, ["1e-60", "float32"]),
        (np.float32(0), "nan(0x1)", ["nan(0x1)"]),
        (1j, {"real": 1.0}, ["lacks x.imag"]),
        (np.ma.masked_array([1.0], [True]), [2.0], ["mask"]),
        ((1.0, 2.0), 3.0, ["x[0], x[1]"]),
        ((1.0, 2.0), [1, 2, 3], ["only 2 items"]),
        ((1.0, 2.0), [1], ["lacks x[1]"]),
        (Gaussian(), [1, 2], ["x[0]"]),
        ("text", 3, ["quotes"]),
        (None, {"radius": 1.0}, ["x.radius"]),
    ],
)
def test_a_value_that_does_not_fit_is_refused(leaf, given, words):
    with raises(sw.StructureError, "Cannot load the dict", "x", *words):
        sw.load({"x": given}, like={"x": leaf})


def test_unknown_and_missing_names():
    with raises(sw.StructureError, "lens.sigam", "Did you mean 'lens.sigma'", "rename="):
        sw.load({"lens.sigam": 1}, like=model(), missing="keep")
    for key in ("*", "lens..sigma", r"$\alpha$", 1.5, None):
        with raises(sw.StructureError, "like= lacks"):
            sw.load({key: 1}, like=model(), missing="keep")
    with raises(sw.StructureError, "lacks lens.centre[0], lens.centre[1], w", "missing='keep'"):
        sw.load({"lens.sigma": 2}, like=model())
    assert sw.load({"lens.sigma": 2}, like=model(), missing="keep").lens.centre == (0, 0)


@pytest.mark.parametrize(
    "typed",
    [
        {"lens.sigma": 1, "lens": {"sigma": 2}},
        {"w": [1, 2], "w[1]": 3},
        {"w[1]": 3, "w[-1]": 2},
        {"name": "a", "['name']": "b"},
        {"lens.order": None, "lens": {"order": 2}},
    ],
)
def test_two_values_for_one_place_are_refused(typed):
    with raises(sw.StructureError, "Keep one"):
        sw.load(typed, like=model(), missing="keep")


def test_a_key_that_looks_like_a_path_is_taken_as_it_is():
    like = {"a.b": 0.0, "w[0]": 0.0, r"$\alpha$": 0.0, "band": {1: 0.0, 2.5: 0.0}}
    typed = {"a.b": 1, "w[0]": 2, r"$\alpha$": 3, "band": {"1": 4, "[2.5]": 5}}
    assert jax.tree.leaves(sw.load(typed, like=like)) == [3, 1, 4, 5, 2]
    assert sw.load({"sapwood": 2}, like={"sapwood": 0.0}) == {"sapwood": 2}


def test_the_result_shares_nothing_that_can_be_edited():
    like, given = Bag(kept=Bag(w=np.ones(2), items=[]), w=np.ones(2)), np.zeros(2)
    found = sw.load({"w": given}, like=like, missing="keep")
    found.kept.w[0] = found.w[0] = found.kept.new = 5
    found.kept.items.append(1)
    assert_identical(like, Bag(kept=Bag(w=np.ones(2), items=[]), w=np.ones(2)))
    assert not given.any()


def test_an_array_that_was_saved_once_is_not_shared_with_jax():
    image = np.zeros(1000, "f4")
    loaded = round_trip([image, image], ".npz", like=[image, jnp.asarray(image)])
    loaded[0][:] = 1
    assert not loaded[1].any()


def test_a_numpy_leaf_is_a_plain_array_whatever_it_was_read_from(folder):
    mapped = np.memmap(folder / "data", "f4", "w+", shape=2)
    loaded = sw.load([mapped, jnp.zeros(2, "f4")], like=[np.ones(2, "f4"), np.ones(2, "f4")])
    loaded[0][:] = loaded[1][:] = 5
    assert not mapped.any()


def test_the_models_sharing_and_dict_order_are_kept():
    part = Gaussian()
    like = {"z": part, "a": part}
    for typed in ({"a.sigma": 2}, {"z.sigma": 2}, {"a.sigma": 2, "z.sigma": 2.0}):
        found = sw.load(typed, like=like, missing="keep")
        assert list(found) == ["z", "a"] and found["a"] is found["z"] and found["a"].sigma == 2
    assert sw.load({"z": {"sigma": 2, "centre": [1, 1]}}, like=like)["a"].centre == (1, 1)
    with raises(sw.StructureError, "a.sigma", "z.sigma", "separate"):
        round_trip({"a": Gaussian(), "z": Gaussian(sigma=2.0)}, like=like)
    apart = round_trip(like, like={"a": Gaussian(sigma=5.0), "z": Gaussian(sigma=6.0)})
    assert apart["a"] is not apart["z"] and apart["a"].sigma == apart["z"].sigma == 1


@both_formats
def test_classes_are_not_compared_and_static_values_are_applied(suffix):
    saved = Bag(a=Bag(x=1.0, knob=(1, "b")), b=Bag(centre=[1.0, 2.0], sigma=3.0, order=7))
    found = round_trip(saved, suffix, like=Pair(Tuned(0.0, 4), Gaussian()))
    assert_identical(found, Pair(Tuned(1.0, (1, "b")), Gaussian((1.0, 2.0), 3.0, 7)))


def test_what_was_absent_then_or_is_absent_now():
    full, bare = (
        Bag(sky=0.5, part=Gaussian(), peaks=[Gaussian()]),
        Bag(sky=None, part=None, peaks=[]),
    )
    assert_identical(round_trip(full, like=bare), full)
    assert_identical(
        round_trip(Bag(sky=None, part=None), like=Bag(sky=1.0, part=scene())),
        Bag(sky=None, part=None),
    )
    with raises(sw.StructureError, "lacks order", "missing='keep'"):
        round_trip(Bag(centre=(1.0, 2.0), sigma=3.0), like=Gaussian())


def test_a_static_dataclass_is_filled_by_name_unless_it_is_another_setting():
    assert round_trip(Tuned(1.0, Config(3)), like=Tuned(0.0, OtherConfig(1))).knob == Config(3)
    saved = json.loads(json.dumps(document(Tuned(1.0, Config(3)))).replace(":Config", ":Gone"))
    assert sw.load(saved, like=Tuned(0.0, OtherConfig(1))).knob == OtherConfig(3)


def test_a_saved_function_of_a_partial_is_applied():
    saved, like = (jax.tree_util.Partial(fn, 2.0) for fn in (jnp.add, jnp.multiply))
    assert round_trip(saved, like=like)(3.0) == 5


def test_a_key_of_another_generator_is_refused():
    with raises(sw.StructureError, "rbg", "impl="):
        round_trip([jax.random.key(0, impl="rbg")], like=[jax.random.key(0, impl="unsafe_rbg")])


def test_the_models_marks_stay():
    like = Bag(redshift=0.5, mass=2)
    sw.adapters.mark(like, fixed=["redshift"], free=["mass"])
    for found in (
        sw.load({"redshift": 1, "mass": 3}, like=like),
        round_trip(Bag(redshift=jnp.asarray(1.0), mass=3), like=like),
    ):
        assert (sw.paths(found), repr(found.redshift), found.mass) == (["mass"], "1.0", 3)


@pytest.mark.parametrize(
    ("old", "given", "new"),
    [
        (2, 3.0, 3),
        (0.5, 1, 1.0),
        ("a", "b", "b"),
        ("a", None, None),
        (None, [1, 2], (1, 2)),
        (False, True, True),
        ((1, 2), [3, 4], (3, 4)),
        ((0.5,), [1, "1e-3"], (1.0, 0.001)),
        ((), ["a"], ("a",)),
        ((1, "a"), {"1": "b"}, (1, "b")),
        (frozenset("g"), ["r", "i"], frozenset("ri")),
        (Band.G, "R", Band.R),
        (Band.G, "red", Band.R),
        (pathlib.Path("a"), "b/c", pathlib.Path("b/c")),
        (np.dtype("f4"), "float64", np.dtype("f8")),
        (jax.nn.relu, "jax.numpy:tanh", jnp.tanh),
        (lambda: 1, jnp.tanh, jnp.tanh),
        (Config(1), {"rate": "1e-3"}, Config(1, 0.001)),
    ],
)
def test_a_typed_static_value_takes_the_models_type(old, given, new):
    assert_identical(sw.load({"x": 2, "knob": given}, like=Tuned(1.0, old)), Tuned(2.0, new))


@pytest.mark.parametrize(
    ("old", "given", "words"),
    [
        (2, 2.5, ["whole number"]),
        (Band.G, "B", ["no Band", "'G'"]),
        ((1, 2), 3, ["must be a list"]),
        (np.dtype("f4"), "flaot", ["no 'dtype'"]),
        (lambda: 1, "relu", ["sapwood.update"]),
        (jax.nn.relu, "os:system", ["of your own"]),
        (Config(1), 3, ["by name"]),
        (Config(1), {"stpes": 3}, ["knob.steps"]),
    ],
)
def test_a_typed_static_value_that_does_not_fit(old, given, words):
    with pytest.raises((sw.StructureError, sw.FormatError)) as caught:
        sw.load({"x": 2, "knob": given}, like=Tuned(1.0, old))
    assert all(word in str(caught.value) for word in ["knob", *words])


def test_bad_arguments(folder):
    with raises(sw.OptionError, "'error' or 'keep'"):
        sw.load({}, like=model(), missing="ignore")
    with raises(sw.OptionError, "empty file"):
        sw.load(None, like=model())
    with raises(sw.StructureError, "register_model"):
        sw.load({"x": 1}, like=type("Plain", (), {})())
    (folder / "start.yaml").write_text("x: 1")
    with raises(sw.FormatError, "start.yaml", "yaml.safe_load"):
        sw.load(folder / "start.yaml", like=model())
    with pytest.raises(FileNotFoundError):
        sw.load(folder / "absent.json")
    assert sw.load(tomllib.loads("x = 1"), like={"x": 0.0}) == {"x": 1}
