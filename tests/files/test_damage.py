"""Whatever a file holds, `load` gives a model or one of its own errors, and soon."""

import contextlib
import copy
import functools
import io
import json
import os
import pickle
import random
import struct
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import stored_files
from saved import assert_identical, both_formats, document
from support import Bag, Gaussian, Tuned, raises

import sapwood as sw
from sapwood._rules import classes

SEEDS = int(os.environ.get("SAPWOOD_TEST_SEEDS", "12"))
REFUSALS = (sw.FormatError, sw.StructureError)


def small():
    return Bag(lens=Gaussian(), w=np.arange(3.0))


@contextlib.contextmanager
def in_little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


@both_formats
def test_a_file_that_is_cut_short_anywhere(folder, suffix):
    path = folder / f"fit{suffix}"
    sw.save(path, small())
    whole = path.read_bytes()
    for length in range(0, len(whole) - 1, 7):
        path.write_bytes(whole[:length])
        with raises(sw.FormatError, path.name, "from a copy"):
            sw.load(path)


def test_a_changed_byte_of_an_archive_never_changes_a_number(folder):
    path = folder / "fit.npz"
    sw.save(path, small())
    whole, refused = path.read_bytes(), 0
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        try:
            assert_identical(sw.load(path), small())
        except sw.FormatError:
            refused += 1
    assert refused > len(whole) / 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", ["line 1 column 1", "Expecting value"]),
        ('{"x": 1,\n}', ["not valid JSON", "line"]),
        ('{"x": 1 // guess\n}', ["line 1 column 9", "Expecting ','"]),
        ("{'x': 1}", ["double quotes"]),
        ("{\N{LEFT DOUBLE QUOTATION MARK}x\N{RIGHT DOUBLE QUOTATION MARK}: 1}", ["double quotes"]),
        ('```json\n{"x": 1}\n```', ["line 1 column 1", "Expecting value"]),
        ('{"x": .5}', ["line 1 column 7", "Expecting value"]),
        ('{"x": 1,5}', ["line 1 column 9", "Expecting property name"]),
        ('{"x": True}', ["line 1 column 7", "Expecting value"]),
        ('{"x": 1, "x": 2}', ["'x' twice", "1 and 2"]),
        ('{"x": ' + "1" * 5000 + "}", ["not valid JSON"]),
        ('{"é": 1}'.encode("cp1252"), ["UTF-8"]),
        (pickle.dumps({"x": 1.0}), ["never a pickle"]),
        ("[" * 1_000_000, ["200 levels"]),
    ],
    ids=lambda each: repr(each)[:20],
)
def test_text_that_is_not_json_names_its_cause(folder, text, words):
    (folder / "start.json").write_bytes(text.encode() if isinstance(text, str) else text)
    with raises(sw.FormatError, "start.json", *words):
        sw.load(folder / "start.json", like={"x": 0.0})


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"x = 1\ny = 1,5", ["not valid TOML", "line 2, column 6"]),
        ("x = 1".encode("utf-16"), ["UTF-8"]),
        (b"x = " + b"[" * 100_000, ["200 levels"]),
    ],
    ids=["comma", "utf-16", "deep"],
)
def test_text_that_is_not_toml_names_its_cause(folder, data, words):
    (folder / "start.toml").write_bytes(data)
    with raises(sw.FormatError, "start.toml", *words):
        sw.load(folder / "start.toml", like={"x": 0.0})


def edited(tree, *edits):
    text = json.dumps(document(tree))
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    return json.loads(text)


@pytest.mark.parametrize(
    ("old", "new", "kind", "words"),
    [
        ('"sapwood": 1', '"sapwood": 2', sw.FormatError, ["format 2", "Upgrade sapwood"]),
        ('"sapwood": 1', '"sapwood": true', sw.FormatError, ["is True", "from a copy"]),
        ('"sapwood": 1', '"sapwood": "1"', sw.FormatError, ["is '1'", "must be the number"]),
        ('"float"', '"FLOAT"', sw.FormatError, ["lens.", "unknown form 'FLOAT'"]),
        ('"sapwood": 1, ', "", sw.FormatError, ["not written by save"]),
        ('"form"', '"from"', sw.FormatError, ['lacks "form"']),
        ('"form"', '"lens.sigma": 2, "form"', sw.FormatError, ["'lens.sigma' outside"]),
        ("support:Gaussian", "support:Gauss", sw.FormatError, ["lens", "support:Gauss", "rename="]),
        ("support:Gaussian", "pathlib:Path", sw.FormatError, ["lens", "not registered"]),
        ("support:Gaussian", "os:system", sw.FormatError, ["lens", "as a class"]),
        ('"$type": "Gaussian"', '"$type": "Gauss"', sw.FormatError, ["lens", "'Gaussian'"]),
        ('"sigma": 1.0', '"sigma": "wide"', sw.StructureError, ["lens.sigma", "real number"]),
        ('"sigma": 1.0', '"sigam": 1.0', sw.StructureError, ["lens.sigam", "'sigma'"]),
        ('"sigma": 1.0, ', "", sw.StructureError, ["lacks lens.sigma", "put that back"]),
        ('"order": 2', '"order": 2.5', sw.StructureError, ["lens.order", "whole"]),
        ("[0.0, 0.0]", "[0, 0, 0]", sw.StructureError, ["lens.centre", "3 items", "with 2"]),
        ("[0.0, 0.0]", "0.0", sw.StructureError, ["lens.centre", "a list"]),
        ("[0.0, 0.0]", "null", sw.StructureError, ["lens.centre", "null"]),
        ("[0.0, 0.0]", '{"$same": "lens"}', sw.FormatError, ["lens.centre", "contains it"]),
        ("[0.0, 0.0]", '{"$same": "lense"}', sw.FormatError, ["lens.centre", "written out"]),
        ("[0.0, 1.0, 2.0]", "[1.0]", sw.StructureError, ["w has 1 items", "(3,)"]),
        ("[0.0, 1.0, 2.0]", '{"$array": "w"}', sw.FormatError, ["w refers", ".npz"]),
        ('"float64"', '"object"', sw.FormatError, ["no dtype of numbers"]),
        ("[3]", "[100000, 100000]", sw.StructureError, ["w has 3 items"]),
        ("[3]", "[0, 1000000000000]", sw.FormatError, ["1 TiB"]),
        ('"float64"', '"longdouble999"', sw.FormatError, ["longdouble999", "this machine"]),
        ('"float64"', '"<U100000000"', sw.FormatError, ["does not spell out"]),
        ('"holds"', '"held"', sw.FormatError, ["damaged"]),
    ],
)
def test_each_edit_is_refused_with_the_file_the_path_and_a_fix(folder, old, new, kind, words):
    (folder / "fit.json").write_text(json.dumps(edited(small(), (old, new))))
    with raises(kind, "fit.json", *words), in_little_memory():
        sw.load(folder / "fit.json")


@pytest.mark.parametrize(
    "name", ["os:system", "support:os.system", "builtins:eval", "os:environ", "this:s"]
)
def test_a_file_cannot_name_just_any_function(name):
    with raises(sw.FormatError, "knob", name):
        sw.load(edited(Tuned(1.0, abs), ("builtins:abs", name)))
    assert "this" not in sys.modules


def test_a_file_cannot_put_a_function_in_the_place_of_a_hook():
    with raises(sw.StructureError, "__init__"):
        sw.load(edited(Bag(hook=abs), ("hook", "__init__")))


class Unregistered:
    pass


def test_a_file_registers_nothing():
    for tree in (Gaussian(), sw.pack(Gaussian())):
        with raises(sw.FormatError, "register_model(Unregistered)"):
            sw.load(edited(tree, ("support:Gaussian", f"{__name__}:Unregistered")))
    assert Unregistered not in classes.registered


def test_a_file_teaches_a_class_only_what_could_be_derived_and_only_if_it_loads():
    @sw.register_model(derived=True)
    class Line:
        def __init__(self, fwhm):
            self.fwhm = fwhm

        def profile(self):
            return self.fwhm

    claim = ('"node": true', '"node": true, "derived": ["fwhm", "profile", "__eq__", "spare"]')
    with raises(sw.StructureError, "[1]"):
        sw.load(edited([Line(1.0), 7.5], claim, ("7.5", "null")))
    assert not classes.facts_of(Line).computed
    assert sw.load(edited(Line(1.0), claim)).profile() == 1
    assert classes.facts_of(Line).computed == {"spare"}


def archive_with(folder, member, method=zipfile.ZIP_STORED):
    """A saved archive whose one array has been replaced by these bytes."""
    sw.save(folder / "fit.npz", small())
    with zipfile.ZipFile(folder / "fit.npz") as file:
        described = file.read("$sapwood.npy")
    with zipfile.ZipFile(folder / "fit.npz", "w", method) as file:
        file.writestr("$sapwood.npy", described)
        file.writestr("w.npy", member)
    return folder / "fit.npz"


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def header(shape):
    fields = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), fields)
    return file.getvalue()


class Trap:
    def __reduce__(self):
        return pytest.fail, ("A pickle was opened.",)


@pytest.mark.parametrize(
    ("member", "words"),
    [
        (lambda: npy(np.array([Trap()])), ["w.npy", "pickle"]),
        (lambda: pickle.dumps(Trap()), ["w.npy", "damaged"]),
        (lambda: header((10**9,)), ["w.npy", "declares the shape"]),
        (lambda: header((-1,)), ["w.npy"]),
        (lambda: header((0, 10**13)), ["w.npy", "declares the shape"]),
        (lambda: b"\x93NUMPY\x02\x00\xff\xff\xff\xff", ["w.npy", "damaged"]),
    ],
)
def test_a_member_that_is_no_honest_array(folder, member, words):
    path = archive_with(folder, member())
    with raises(sw.FormatError, "fit.npz", *words), in_little_memory():
        sw.load(path)


def test_an_archive_that_would_unpack_to_far_more_than_it_holds(folder):
    path = archive_with(folder, npy(np.zeros(5_000_000)), zipfile.ZIP_DEFLATED)
    with raises(sw.FormatError, "would unpack", "np.savez"), in_little_memory():
        sw.load(path)
    np.savez(folder / "plain.npz", **np.load(path))
    with raises(sw.StructureError, "w has the shape (5000000,)", "(3,)"):
        sw.load(folder / "plain.npz")


def test_an_archive_that_lies_about_a_members_size(folder):
    data = bytearray(archive_with(folder, header((10**8,))).read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, 8 * 10**8 + 128)
    (folder / "fit.npz").write_bytes(data)
    with raises(sw.FormatError, "declares 800,00"), in_little_memory():
        sw.load(folder / "fit.npz")


def test_an_array_that_is_added_to_an_archive_is_not_passed_over(folder):
    sw.save(folder / "fit.npz", small())
    np.savez(folder / "new.npz", **np.load(folder / "fit.npz"), **{"lens.sigma": 2.0})
    with raises(sw.FormatError, "lens.sigma"):
        sw.load(folder / "new.npz")


def test_nesting_past_the_limit():
    nested = functools.reduce(lambda inner, _: [inner], range(300), 1.0)
    form = functools.reduce(lambda inner, _: ["list", inner], range(300), "float")
    with raises(sw.StructureError, "200 levels"):
        sw.load({"sapwood": 1, "model": nested, "form": form, "types": {}})


def test_references_that_unfold_without_end():
    levels = [[1]] + [[{"$same": f"[{n}]"}] * 2 for n in range(60)]
    form = ["list", ["list", "int"], *[["list", "same", "same"]] * 60]
    with raises(sw.StructureError, "unfold to more than 10,000,000"), in_little_memory():
        sw.load({"sapwood": 1, "model": levels, "form": form, "types": {}})


@pytest.mark.parametrize("innermost", [1, 1.5])
@pytest.mark.parametrize("like", [None, Bag(x=None), Tuned(None), {"x": None}])
@pytest.mark.parametrize("notes", [{}, {"static": True, "fixed": True}], ids=repr)
def test_such_references_inside_a_part(innermost, like, notes):
    saved = document(Bag(x=None))
    saved["model"]["x"] = [[innermost]] + [[{"$same": f"x[{n}]"}] * 2 for n in range(60)]
    form = ["list", ["list", type(innermost).__name__], *[["list", "same", "same"]] * 60]
    saved["types"]["Bag"]["holds"] = [["x", form, notes]]
    with raises(sw.StructureError, "unfold to more than 10,000,000"), in_little_memory():
        sw.load(saved, like, missing="keep")


def test_aliases_that_unfold_without_end(monkeypatch):
    monkeypatch.setattr("sapwood._files.source.MOST_UNWRITTEN", 1000)
    aliases = functools.reduce(lambda inner, _: [inner, inner], range(60), 1)
    for like in (np.ones(2), (), None, "text", 1.0):
        for rename in ({}, {"**.a": None}):
            with pytest.raises(REFUSALS):
                sw.load({"x": aliases}, like=Bag(x=like), rename=rename)


ODD = [
    None, True, 0, -1, 2**70, 1.5, float("nan"), "", "x", "part", "float", "real", "same", "none",
    "[0]", "[", "nan(0x7f)", "Galaxy", "builtins:int", "stored_files:Band", "a#0", "a#b", [], [[]],
    {}, {"$same": "lens"}, {"$same": 0}, {"$same": ""}, {"$array": "image"}, {"$type": "Line"},
    ["name"], ["jax", "bool", []], ["jax", ">f4", [1]], {"static": True}, {"key": ["list"]},
    {"key": "x"}, {"weak": True}, {"fixed": True, "free": True}, {"real": 1, "imag": 2},
]  # fmt: skip


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutated(original, rng):
    changed = copy.deepcopy(original)
    for _ in range(rng.choice([1, 1, 2, 4])):
        every = list(places(changed))
        (holder, key), (other, other_key) = rng.choice(every), rng.choice(every)
        new = copy.deepcopy(rng.choice([rng.choice(ODD), other[other_key]]))
        match rng.choice(["replace", "replace", "delete", "add"]):
            case "replace":
                holder[key] = new
            case "delete":
                del holder[key]
            case "add" if isinstance(holder, list):
                holder.insert(key, new)
            case "add":
                holder[str(rng.choice([other_key, f"{key}[0]", f"{key}.x"]))] = new
    return changed


@pytest.mark.filterwarnings("ignore::sapwood.SapwoodWarning")
@pytest.mark.parametrize("seed", range(SEEDS))
def test_fuzzing_a_document(seed):
    like, rng, refused = stored_files.everything(), random.Random(seed), 0
    saved = document(like)
    renamings = [{}, {}, {"**.flux": None}, {"**.centre": "**.middle", "lens": "other"}]
    for _ in range(25):
        changed, options = mutated(saved, rng), {"missing": rng.choice(["error", "keep"])}
        options["rename"] = rng.choice(renamings)
        for source, model in [
            (changed, None),
            (changed, like),
            (mutated(saved["model"], rng), like),
        ]:
            try:
                sw.load(source, model, **options)
            except (*REFUSALS, sw.PathError) as error:
                assert str(error).startswith("Cannot load the dict: ")
                refused += 1
    assert 0 < refused < 75


@both_formats
@pytest.mark.parametrize("seed", range(SEEDS))
def test_fuzzing_the_bytes(folder, suffix, seed):
    path, rng, refused = folder / f"fit{suffix}", random.Random(seed), 0
    sw.save(path, small())
    whole = path.read_bytes()
    for _ in range(40):
        data = bytearray(whole)
        for _ in range(rng.choice([1, 3])):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 4])] = rng.choice([b"", b"\xff" * 4, rng.randbytes(1)])
        path.write_bytes(data)
        try:
            sw.load(path)
        except REFUSALS as error:
            assert path.name in str(error)
            refused += 1
    assert refused
