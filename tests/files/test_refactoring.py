"""A file outlives the classes that it was saved from."""

import dataclasses
import json

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from saved import assert_identical, both_formats, document, round_trip
from support import Bag, Gaussian, raises

import sapwood as sw


@sw.register_model
class Old:
    def __init__(self, r, flux):
        self.r, self.flux = r, flux


@sw.register_model
class Renamed:
    radius = 99.0  # This would stand in for a value that was loaded under the old name.

    def __init__(self, radius, flux):
        self.radius, self.flux = radius, flux


@sw.register_model
class Grown:
    def __init__(self, r, flux, angle):
        self.r, self.flux, self.angle = r, flux, angle


@sw.dataclass
class GrownFields:
    r: float
    flux: float
    bands: list = dataclasses.field(default_factory=list)


@sw.register_model(derived="flux")
class Deriving:
    def __init__(self, r):
        self.r, self.flux = r, r * 2


@sw.register_model
class Guarded:
    def __init__(self, r, flux):
        self.r, self.flux = r, flux

    r = property(lambda self: self._r, lambda self, r: setattr(self, "_r", r))


@sw.register_model
class Sometimes:
    def __init__(self, r, flux=None):
        self.r = r
        if flux is not None:
            self.flux = flux


def saved_as(cls):
    """A file of `Old`, as it looks once the class of that name has become `cls`."""
    text = json.dumps(document({"lens": Old(2.0, 3.0)}))
    return json.loads(text.replace(":Old", f":{cls.__name__}"))


def test_a_renamed_attribute():
    with raises(sw.StructureError, "lens.r", "Renamed.r", "rename={'**.r': '**.radius'}"):
        sw.load(saved_as(Renamed))
    for rename in ({"**.r": "**.radius"}, {"lens.r": "lens.radius"}, {"r": "radius"}):
        for like in (None, {"lens": Renamed(0.0, 0.0)}):
            found = sw.load(saved_as(Renamed), like, rename=rename)
            assert_identical(found, {"lens": Renamed(2.0, 3.0)})
    with raises(sw.StructureError, "Renamed.radios", "'radius'"):
        sw.load(saved_as(Renamed), rename={"r": "radios"})


def test_a_gained_attribute():
    with raises(sw.StructureError, "lens.angle", "like=", "missing='keep'"):
        sw.load(saved_as(Grown), missing="keep")
    assert (
        sw.load(saved_as(Grown), {"lens": Grown(0.0, 0.0, 5.0)}, missing="keep")["lens"].angle == 5
    )
    with raises(sw.StructureError, "lens.bands", "its default"):
        sw.load(saved_as(GrownFields))
    assert sw.load(saved_as(GrownFields), missing="keep") == {"lens": GrownFields(2.0, 3.0)}


@pytest.mark.parametrize("like", [None, {"lens": Deriving(0.0)}])
def test_an_attribute_that_is_now_derived(like):
    with raises(sw.StructureError, "lens.flux", "derived", ": None}"):
        sw.load(saved_as(Deriving), like)
    assert sw.load(saved_as(Deriving), like, rename={"**.flux": None})["lens"].flux == 4


def test_an_attribute_that_is_now_behind_a_property():
    with raises(sw.StructureError, "rename={'**.r': '**._r'}"):
        sw.load(saved_as(Guarded))
    assert sw.load(saved_as(Guarded), rename={"**.r": "**._r"})["lens"].r == 2
    assert round_trip(Guarded(1.0, 2.0)).r == 1


def test_an_attribute_that_only_some_instances_have():
    tree = [Sometimes(1.0), Sometimes(1.0, 2.0)]
    assert_identical(round_trip(tree), tree)


def test_a_class_that_has_moved():
    saved = json.loads(json.dumps(document([Old(2.0, 3.0)])).replace(f"{__name__}:", "elsewhere:"))
    with raises(sw.FormatError, "[0]", "Import elsewhere", "rename={'elsewhere:Old'", "like="):
        sw.load(saved)
    for rename in ({"elsewhere:Old": Old}, {"Old": Old}, {"elsewhere:Old": f"{__name__}:Old"}):
        assert_identical(sw.load(saved, rename=rename), [Old(2.0, 3.0)])
    found = sw.load(saved, rename={"Old": Renamed, "*.r": "*.radius"})
    assert_identical(found, [Renamed(2.0, 3.0)])


@both_formats
@pytest.mark.parametrize(
    ("old", "rename", "new"),
    [
        ({"a": 1.0, "b": 2.0}, {"a": "b", "b": "a"}, {"b": 1.0, "a": 2.0}),
        ({"a": {"x": 1.0, "y": 2.0}}, {"a": "b", "a.x": "b.z"}, {"b": {"z": 1.0, "y": 2.0}}),
        ({"a": {"x": 1.0}}, {"a": "b", "**.x": "**.z"}, {"b": {"z": 1.0}}),
        ({"x": 1.0, "a": {"x": 2.0}}, {"x": "y"}, {"y": 1.0, "a": {"x": 2.0}}),
        ({"x": 1.0, "a": {"y": 2.0}}, {"x": "a.x"}, {"a": {"y": 2.0, "x": 1.0}}),
        ([1.0, 2.0, np.ones(2)], {"[0]": "[1]", "[1]": "[0]", "[2]": None}, [2.0, 1.0]),
        ({"new": 1.0}, {"old": "new", "gone": None}, {"new": 1.0}),
    ],
)
def test_renaming_with_and_without_a_model(suffix, old, rename, new):
    assert_identical(round_trip(old, suffix, rename=rename), new)
    assert_identical(round_trip(old, suffix, rename=rename, like=new), new)
    assert_identical(sw.load(old, rename=rename, like=new), new)


@pytest.mark.parametrize(
    ("old", "rename", "new"),
    [
        ({"a": 1.0}, {"a": "a.x"}, {"a": {"x": 1.0}}),
        ({"a": {"b": {"x": 1.0}}}, {"a.b.x": "x"}, {"x": 1.0}),
        ({"x": 1.0, "y": 2.0}, {"x": "c[0]", "y": "c[1]"}, {"c": np.array([1.0, 2.0])}),
        ({"s": {"value": 1.0}}, {"s.value": "s"}, {"s": 1.0}),
        ({"x": {"x": 1.0}}, {"**.x": "**.y"}, {"y": {"y": 1.0}}),
        ({"a:b": 1.0}, {"a:b": "c:d"}, {"c:d": 1.0}),
        ({"c": (1.0, 2.0)}, {"c[0]": "x", "c[1]": "y"}, {"x": 1.0, "y": 2.0}),
        ({"p": [{"s": 1.0}, {"s": 2.0}]}, {"p.*.s": "w.*"}, {"w": np.array([1.0, 2.0])}),
    ],
)
def test_renaming_into_another_shape(old, rename, new):
    assert_identical(round_trip(old, rename=rename, like=new), new)
    assert_identical(sw.load(old, rename=rename, like=new), new)


def test_renaming_dotted_keys_and_shared_parts():
    typed = {"old.s": 2, "old.centre[1]": 3}
    found = sw.load(
        typed, Bag(lens=Gaussian()), rename={"old": "lens", "s": "sigma"}, missing="keep"
    )
    assert_identical(found, Bag(lens=Gaussian((0.0, 3.0), 2.0)))
    part = Old(2.0, 3.0)
    found = round_trip({"a": part, "b": part}, rename={"a": None, "Old": Renamed, "r": "radius"})
    assert_identical(found, {"b": Renamed(2.0, 3.0)})


WORDS = ["", "-1", "0", "a.b", "w[0]", " a", "*", "**", "?", "$same", "$array", "$type", "$comment"]
WORDS += ["sapwood", "types", "real", "a:b", "['a']", "Mobility [m2.s-1]"]
KEYS = st.sampled_from(WORDS) | st.text("a1-.[]'\" $*?:\\<>", max_size=5) | st.text(max_size=3)


@hypothesis.given(st.lists(KEYS, min_size=2, max_size=4, unique=True), KEYS)
@hypothesis.example(["sapwood", "types"], "$same")
def test_any_key_that_json_can_spell(keys, outer):
    values = {key: float(number + 1) for number, key in enumerate(keys)}
    tree, like = {outer: values}, {outer: dict.fromkeys(keys, 0.0)}
    assert sw.load(values, like=like[outer]) == values
    assert sw.load(tree, like=like) == round_trip(tree, like=like) == round_trip(tree) == tree
    by_path = {path: sw.get(tree, path) for path in sw.paths(tree)}
    hypothesis.assume(not by_path.keys() & {outer, *keys})  # Such a name would be taken as a key.
    assert sw.load(by_path, like=like) == tree

    plain = {f"x{number}": value for number, value in enumerate(values.values())}
    paths = {f"[{outer!r}][{key!r}]": name for key, name in zip(keys, plain)}
    blank, back = dict.fromkeys(plain, 0.0), {name: path for path, name in paths.items()}
    for source in (tree, document(tree)):
        assert sw.load(source, like=blank, rename=paths) == plain
    assert sw.load(plain, like=like, rename=back) == tree
    swap = {f"[{keys[0]!r}]": f"[{keys[1]!r}]", f"[{keys[1]!r}]": f"[{keys[0]!r}]"}
    assert round_trip(values, rename=swap) == values | {keys[0]: 2.0, keys[1]: 1.0}


@hypothesis.given(st.lists(st.integers() | st.integers(-2, 2), min_size=2, unique=True, max_size=3))
def test_int_keys_that_json_has_turned_into_strings(keys):
    values = {key: float(number + 1) for number, key in enumerate(keys)}
    typed, like = json.loads(json.dumps({"m": values})), {"m": dict.fromkeys(keys, 0.0)}
    assert sw.load(typed, like=like) == {"m": values}
    swap = {f"m[{keys[0]}]": f"m[{keys[1]}]", f"m[{keys[1]}]": f"m[{keys[0]}]"}
    for source in (typed, document({"m": values})):
        assert sw.load(source, like, rename=swap)["m"] == values | {keys[0]: 2.0, keys[1]: 1.0}


def test_a_renaming_that_is_of_no_use_to_this_file_is_passed_over():
    like = {"a": 0.0, "new": 5.0}
    assert sw.load({"a": 1}, like, rename={"old": "new"}, missing="keep") == {"a": 1, "new": 5}


@pytest.mark.parametrize(
    ("rename", "kind", "words"),
    [
        (["a"], sw.OptionError, ["takes a dict"]),
        ({"a": 1}, sw.OptionError, ["no renaming"]),
        ({"*.a": "b"}, sw.PathError, ["same wildcards"]),
        ({"": "b"}, sw.PathError, ["whole model"]),
        ({"c": "d"}, sw.PathError, ["matches nothing"]),
        ({"a": "b"}, sw.StructureError, ["'b' twice"]),
        ({"a": "b.x"}, sw.PathError, ["single value"]),
        ({"a": "c.x"}, sw.StructureError, ["like="]),
    ],
)
def test_bad_renamings(rename, kind, words):
    with raises(kind, *words):
        round_trip({"a": 1.0, "b": 2.0}, rename=rename)
