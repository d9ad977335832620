import collections
import concurrent.futures
import dataclasses
import datetime
import enum
import functools
import gc
import json
import math
import os
import pathlib
import struct
import threading
import weakref
import zipfile

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import recipes
from saved import assert_identical, both_formats, document, round_trip
from support import Bag, Gaussian, Pair, Tuned, raises, run_script, scene

import sapwood as sw
from sapwood._files import disk
from sapwood._rules import limits

Point = collections.namedtuple("Point", "x y")


class Band(enum.Enum):
    G = "green"


class Access(enum.Flag):
    READ, WRITE = 1, 2


@dataclasses.dataclass(frozen=True)
class Config:
    steps: int
    rate: float = 0.1


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Foreign:
    mass: float
    unit: str = dataclasses.field(default="kg", metadata={"static": True})


@sw.register_model(derived=True, transient={"handle": dict})
class Line:
    made = 0

    def __init__(self, fwhm):
        Line.made += 1
        self.fwhm, self.sigma, self.handle = fwhm, fwhm / 2, {"lock": threading.Lock()}

    @functools.cached_property
    def area(self):
        return self.fwhm * 3


@sw.dataclass(rerun_post_init=True, slots=True)
class Disc:
    radius: float
    area: float = sw.field(init=False)

    def __post_init__(self):
        if self.radius < 0:
            raise ValueError("a radius is positive")
        self.area = 3 * self.radius**2


def scaled(factor, x, offset=0):
    return factor * x + offset


def odd_nan():
    return struct.unpack("d", struct.pack("Q", 0xFFF0_0000_DEAD_BEEF))[0]


@both_formats
def test_python_numbers_stay_python_numbers(suffix):
    floats = [0.1, -0.0, 5e-324, 1e308, math.inf, -math.inf, math.nan, -math.nan, odd_nan(), 2.0]
    others = [0, -(2**53) - 1, 2**64, 10**5000, True, complex(-0.0, math.nan), 1 + 2j]
    found = round_trip([*floats, *others], suffix)
    assert [struct.pack("d", x) for x in found[:10]] == [struct.pack("d", x) for x in floats]
    assert list(map(type, found[10:])) == list(map(type, others))
    assert found[10:15] == others[:5] and repr(found[15:]) == repr(others[5:])


DTYPES = "? i1 u1 i2 u4 i8 u8 f2 f4 f8 c8 c16 >f4 >i2 >c16 bfloat16 float8_e4m3fn float8_e5m2"


@both_formats
@pytest.mark.parametrize("dtype", DTYPES.split())
def test_every_bit_of_an_array(suffix, dtype):
    dtype = jnp.dtype(dtype)
    bits = np.random.default_rng(0).integers(0, 2 if dtype.kind == "b" else 256, 8160, np.uint8)
    bits[:32] = 0 if dtype.kind == "b" else 255
    array = bits.view(dtype).reshape(2, 3, -1)
    tree = [array, array.T[::2], np.asfortranarray(array[0]), array[0, 0, :1].reshape(())]
    tree += [array[:, :0], array[0, 0, 0]]
    for found, expected in zip(round_trip(tree, suffix), tree, strict=True):
        assert (type(found), found.dtype, found.shape) == (
            type(expected),
            expected.dtype,
            expected.shape,
        )
        assert found.tobytes() == expected.tobytes()
        assert not isinstance(found, np.ndarray) or found.flags.writeable


@pytest.mark.parametrize("dtype", ["?", ">f8", "c8", "bfloat16"])
def test_an_array_that_is_written_in_several_chunks(dtype):
    array = (np.arange(1_200_006) % 251).astype(jnp.dtype(dtype)).reshape(2, -1)
    tree = [array, array.T, array[:, ::2]]
    assert_identical(round_trip(tree, ".npz"), tree)


def test_a_float32_is_written_with_its_own_digits_unless_they_would_round_twice():
    # Read through a double, this float's digits, 7.038531e-26, give its neighbour.
    twice = np.array(0x15AE43FD, "u4").view("f4")
    array = np.array([0.1, twice], "f4")
    assert document(array)["model"][0] == 0.1
    assert round_trip(array).tobytes() == array.tobytes()


@both_formats
@pytest.mark.device
def test_device_arrays_and_keys(suffix):
    key = jax.random.key(3)
    tree = [
        jnp.array([1.5, jnp.nan, -0.0], jnp.bfloat16), jnp.asarray(-0.0), jnp.asarray(2),
        jnp.full((2, 1), 1j), jnp.arange(3, dtype=jnp.int4), key, jax.random.split(key, 3),
        jax.random.key(1, impl="rbg"), jax.random.PRNGKey(0), jnp.zeros((0, 2)),
        jax.device_put(jnp.ones(2), jax.devices()[-1]),
    ]  # fmt: skip
    with jax.transfer_guard("disallow"):
        found = round_trip(tree, suffix)
    assert_identical(found, tree)
    assert_identical(round_trip(tree, suffix, like=tree), tree)
    assert jax.random.normal(found[5]) == jax.random.normal(key)


def test_a_double_is_not_rounded_just_because_x64_is_off():
    saved = document({"z": np.array([0.1])})
    saved["form"][1][1][0] = "jax"
    if jax.config.jax_enable_x64:
        assert sw.load(saved)["z"].dtype == np.float64
    else:
        with raises(sw.StructureError, "z is a JAX array of float64", "jax_enable_x64", "like="):
            sw.load(saved)
    assert sw.load(saved, like={"z": jnp.zeros(1, "f4")})["z"] == np.float32(0.1)


@both_formats
def test_static_values(suffix):
    values = [
        None, True, 2**80, "Hβ\udcff\n", b"\0", -0.0, math.nan, 1j, (1, (1.0,)), (), Band.G,
        frozenset([1, "a", 0.5]), Access.READ | Access.WRITE, np.dtype("f2"), jnp.dtype("bfloat16"),
        np.float32(0.1), jnp.float32, int, jnp.tanh, jax.nn.relu, scaled, len, math.sin,
        Config(3), Tuned(1, 2), Band, Gaussian, jnp, np, functools.partial(scaled, 2, offset=0.5),
        pathlib.Path("a/b.fits"), datetime.date(2020, 2, 29), np.str_("g"), range(1, 9, 2),
        datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), Point(1, 2),
    ]  # fmt: skip
    tree = [[Tuned(1.0, value) for value in values], Bag(x=1.0, a=[1, {"k": {2}, 3: None}])]
    blank = [[Tuned(0.0, "other")] * len(values), Bag(x=0.0, a=None)]
    assert_identical(round_trip(tree, suffix), tree)
    assert_identical(round_trip(tree, suffix, like=blank), tree)
    assert_identical(round_trip(tree, suffix, like=tree), tree)


def test_a_slice_and_a_part_that_is_static_by_identity():
    tree = Bag(x=1.0, crop=np.s_[:3, 1::2], lens=Gaussian(sigma=2.0))
    sw.adapters.mark(tree, fixed=["lens"])
    found = round_trip(tree)
    assert (sw.paths(found), found.crop, found.lens.sigma) == (["x"], tree.crop, 2)


@both_formats
def test_containers_and_other_libraries_nodes(suffix):
    keys = ["z", "a", "", "$type", "$same", "[0]", "a.b", "0", "../x", "é", "A", "a/b", "a_b"]
    tree = {
        "odd keys": {key: np.full(1, index) for index, key in enumerate(keys)},
        "ints": {2: 1.0, -1: 2.0},
        "mixed": collections.OrderedDict({1: 1.0, "1": 2.0, (1, "a"): 3.0, Band.G: 4.0}),
        "default": collections.defaultdict(list, b=1.0, a=2.0),
        "empty": [{}, [], (), None],
        "point": Point(1.0, [np.ones(2)]),
        "foreign": Foreign(2.0, "g"),
        "partial": jax.tree_util.Partial(scaled, 2.0, offset=np.ones(2)),
        "packed": sw.pack([scene(), np.ones(2000)]),
    }
    assert_identical(round_trip(tree, suffix), tree)
    assert round_trip({None: 1.0}, suffix) == {None: 1.0}  # JAX 0.6 has no path for this key.
    blank = jax.tree.map(lambda leaf: leaf * 0, tree)
    assert_identical(round_trip(tree, suffix, like=blank), jax.tree.map(lambda leaf: leaf, tree))


@both_formats
@pytest.mark.parametrize("tree", [1.5, None, "text", np.ones(2), [], Point(1, 2)], ids=repr)
def test_any_root(suffix, tree):
    assert_identical(round_trip(tree, suffix), tree)


@both_formats
def test_a_shared_part_is_one_object(suffix):
    part, frozen, items, image = Gaussian(), Tuned(1.0), [1.0], np.ones(200)
    tree = {"z": {"a b": [part, frozen, items, image]}, "a": (part, frozen, items, image)}
    found = round_trip(tree, suffix)
    assert_identical(found, tree)
    assert all(one is other for one, other in zip(found["a"], found["z"]["a b"], strict=True))
    assert found["a"][0] is not part


def test_equal_numbers_that_happen_to_be_one_object_are_edited_apart():
    start, centre = jnp.zeros(2), (0.0, 0.0)
    saved = document({"a": [start, centre], "b": [start, centre]})
    saved["model"]["a"] = [[1, 2], [3, 4]]
    found = sw.load(saved)
    assert found["b"][0].tolist() == [0, 0] and found["b"][1] == (0, 0)


@both_formats
def test_marks_from_adapters(suffix):
    part = Bag(redshift=0.5, centre=[0.0, 1.0], mass=2, flux=1.0)
    sw.adapters.mark(part, fixed=["redshift", "centre"], free=["mass"])
    found = round_trip(part, suffix)
    assert_identical(found, part)
    assert sw.paths(found) == ["mass", "flux"]
    found.redshift = 0.75  # A mark lapses, as it does on the original.
    assert sw.paths(found) == ["redshift", "mass", "flux"]


@both_formats
def test_derived_and_transient_attributes_are_left_out_and_no_constructor_runs(suffix):
    line = Line(4.0)
    assert line.area == 12
    assert document(line)["model"] == {"$type": "Line", "fwhm": 4.0}
    made = Line.made
    found, filled = round_trip(line, suffix), sw.load({"fwhm": 6}, like=line)
    assert Line.made == made
    assert (found.sigma, found.handle, found.area) == (2, {}, 12)
    assert (filled.sigma, filled.area) == (3, 18)


def test_rerun_post_init_follows_an_edit():
    saved = document([Disc(2.0)])
    saved["model"][0]["radius"] = 3
    assert sw.load(saved)[0].area == 27
    saved["model"][0]["radius"] = -1
    with raises(sw.StructureError, "Disc.__post_init__", "[0]", "a radius is positive"):
        sw.load(saved)
    with raises(sw.StructureError, "a radius is positive"):
        sw.load(saved, like=[Disc(1.0)])


def test_classes_of_one_name_that_a_function_made():
    def profile(power):
        @sw.register_model
        class Profile:
            def __init__(self, x):
                self.x = x

            def value(self):
                return self.x**power

        return Profile(2.0)

    assert [each.value() for each in round_trip([profile(3), profile(1), profile(2)])] == [8, 2, 4]


@hypothesis.given(recipes.ANY_TREE)
def test_generated_trees(recipe):
    tree = recipes.build(recipe)
    try:
        jax.tree.leaves(tree)
    except sw.StaticValueError:
        hypothesis.reject()
    built = len(recipes.constructed)
    for found in (round_trip(tree), round_trip(tree, ".npz"), round_trip(tree, like=tree)):
        if sw.diff(recipes.build(recipe), tree) == []:  # It has no part that is static by identity.
            assert_identical(found, tree)
    assert document(round_trip(tree)) == document(tree)
    assert len(recipes.constructed) == built


def test_the_json_is_shaped_like_the_model_and_can_be_edited(folder):
    path = folder / "fit.json"
    sw.save(path, Bag(lens=Bag(radius=2.5, terms=3, mask=None), name="M51"))
    text = path.read_text(encoding="utf-8")
    assert '\n      "radius": 2.5,\n' in text
    for old, new in [("2.5", "4"), (": 3", ": 5"), ("M51", "M87"), ("null", '"disc"')]:
        text = text.replace(old, new)
    path.write_text(text, encoding="utf-8")
    assert_identical(sw.load(path), Bag(lens=Bag(radius=4.0, terms=5, mask="disc"), name="M87"))


def test_a_tool_may_sort_the_keys_and_write_doubles_as_it_likes():
    tree = {"z": Pair(2.0, {"b": 2**60 + 1, "a": np.ones(2)}), "a": Bag(y=1.0, x=3)}
    tree["b"] = tree["z"]
    text = json.dumps(document(tree), sort_keys=True)
    whole = lambda digits: int(float(digits)) if float(digits).is_integer() else float(digits)
    assert_identical(sw.load(json.loads(text, parse_float=whole)), tree)


def test_an_int_that_was_given_for_a_float_may_be_edited_into_one():
    saved = document(Gaussian(centre=(0, 0), sigma=2))
    assert_identical(sw.load(saved), Gaussian(centre=(0, 0), sigma=2))
    saved["model"] |= {"sigma": 2.5, "centre": [0.5, 0]}
    assert_identical(sw.load(saved), Gaussian(centre=(0.5, 0), sigma=2.5))


def test_a_static_value_may_be_edited_more_freely_than_a_traced_one():
    saved = document(Bag(x=1.0, orders=(1, 2), bands={"g": 1, "r": 2}, mode=Band.G))
    saved["model"] |= {"orders": [1, 2, 3.0], "bands": {"g": 1, "i": 3}, "mode": None}
    assert_identical(
        sw.load(saved), Bag(x=1.0, orders=(1, 2, 3), bands={"g": 1, "i": 3}, mode=None)
    )


def test_numpy_reads_and_rewrites_an_archive(folder):
    sw.save(folder / "fit.npz", Bag(lens=Bag(psf=np.eye(2, dtype="f4")), sky=0.5))
    with np.load(folder / "fit.npz") as file:
        members = dict(file)
    assert json.loads(members["$sapwood"].item())["model"]["sky"] == 0.5
    np.savez_compressed(folder / "new.npz", **members | {"lens.psf": members["lens.psf"] * 2.0})
    assert_identical(sw.load(folder / "new.npz").lens.psf, np.eye(2, dtype="f4") * 2)


@pytest.mark.parametrize("like", [None, [Bag(image=np.ones(3))]])
def test_an_array_is_freed_as_soon_as_its_model_is_dropped(like):
    gc.disable()
    try:
        image = weakref.ref(round_trip([Bag(image=np.zeros(3))], ".npz", like=like)[0].image)
        assert image() is None
    finally:
        gc.enable()


def test_names_in_an_archive_are_safe_to_unzip(folder):
    sw.save(folder / "fit.npz", {"../../x": np.ones(1), "\0": np.ones(1), "a" * 70000: np.ones(1)})
    with zipfile.ZipFile(folder / "fit.npz") as file:
        assert all("/" not in name and len(name) < 255 for name in file.namelist())


def chain(depth):
    return functools.reduce(
        lambda inner, n: Pair(inner, 1) if n % 2 else [inner], range(depth), 1.0
    )


@both_formats
def test_the_deepest_model_that_saves_also_loads(suffix):
    assert jax.tree.leaves(round_trip(chain(200), suffix))[0] == 1
    assert jax.tree.leaves(round_trip(chain(200), suffix, like=chain(200)))[0] == 1
    with raises(sw.StructureError, "200 levels"):
        round_trip(chain(201), suffix)


@jax.tree_util.register_pytree_node_class
class ByHand:
    def tree_flatten(self):
        return (), None

    @classmethod
    def tree_unflatten(cls, aux, children):
        return cls()


class Stranger:
    pass


def donated():
    array = jnp.ones(2)
    array.delete()
    return array


def looped():
    items = [1.0]
    items.append(items)
    return items


@both_formats
@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (
            lambda: Tuned(1.0, lambda: 1),
            sw.StaticValueError,
            ["[0].knob", "top level", "transient="],
        ),
        (lambda: Tuned(1.0, (1, os.system)), sw.StaticValueError, ["knob[1]", "of your own"]),
        (lambda: Tuned(1.0, os), sw.StaticValueError, ["knob", "portable"]),
        (lambda: Bag(data=threading.Lock()), sw.StaticValueError, ["[0].data", "portable"]),
        (Stranger, sw.LeafError, ["register_model(Stranger)"]),
        (ByHand, sw.LeafError, ["ByHand's own code"]),
        (lambda: np.ma.masked_array([1.0], [True]), sw.LeafError, ["a mask", "filled"]),
        (lambda: np.array([None]), sw.LeafError, ["dtype is object"]),
        (lambda: np.zeros(1, [("a", object)]), sw.LeafError, ["[('a', 'O')]", "portable"]),
        (lambda: np.ones(1).view(np.recarray), sw.LeafError, ["recarray", "np.asarray"]),
        (lambda: jax.ShapeDtypeStruct((), "f4"), sw.LeafError, ["ShapeDtypeStruct"]),
        (donated, sw.LeafError, ["donated"]),
        (looped, sw.StructureError, ["[0][1]", "itself"]),
        (lambda: {float("nan"): 1.0, float("nan"): 2.0}, sw.LeafError, ["two of its keys"]),
    ],
)
def test_what_cannot_be_saved_is_refused_before_anything_is_written(
    folder, suffix, make, kind, words
):
    path = folder / f"fit{suffix}"
    path.write_text("earlier")
    with raises(kind, "Cannot save parts[0]", *words):
        sw.save(path, {"a": np.ones(2), "parts": [make()]})
    assert path.read_text() == "earlier" and list(folder.iterdir()) == [path]


def test_a_tracer_is_refused(folder):
    with raises(sw.LeafError, "lens.sigma", "outside"):
        jax.grad(lambda x: sw.save(folder / "fit.json", {"lens": Gaussian(sigma=x)}))(1.0)


def test_sharded_arrays_stay_with_orbax():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    spread = lambda *axes: jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))
    tree = {"w": jax.device_put(np.arange(4, dtype="f4"), spread("x"))}
    with raises(sw.LeafError, "Cannot save w", "Orbax", "jax.device_get"):
        round_trip(tree)
    assert_identical(round_trip(jax.device_get(tree), like=tree), tree)
    assert round_trip(jax.device_put(np.arange(2), spread())).tolist() == [0, 1]


def test_parts_that_unfold_without_end_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "MOST_REPEATED", 1000)
    with raises(sw.StructureError, "unfold to more than"):
        round_trip(functools.reduce(lambda inner, _: [inner, inner], range(40), 1.0))


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_earlier_file_whole(folder, monkeypatch, error):
    def fail(file, *_):
        file.write(b"half")
        raise error

    path = folder / "fit.npz"
    sw.save(path, [1.0])
    monkeypatch.setattr(disk, "_write_archive", fail)
    with pytest.raises(type(error)):
        sw.save(path, [2.0])
    assert sw.load(path) == [1.0] and list(folder.iterdir()) == [path]


def test_a_disk_error_that_only_the_sync_hears_of(folder, monkeypatch):
    def fail(descriptor):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"Input/output error.*fit\.npz"):
        sw.save(folder / "fit.npz", [1.0])
    assert not list(folder.iterdir())


def test_a_write_protected_file_is_not_replaced(tmp_path):
    source = """
        import os, tempfile, sapwood as sw
        with tempfile.TemporaryDirectory() as folder:
            sw.save(path := os.path.join(folder, "best.json"), 1.0)
            os.chmod(path, 0o444)
            if (user := os.geteuid()) == 0:  # Modes do not bind root.
                for each in (folder, path):
                    os.chown(each, 65534, -1)
                os.seteuid(65534)
            try:
                sw.save(path, 2.0)
            except PermissionError as error:
                print(error.filename == path, end=" ")
            os.seteuid(user)
            print(sw.load(path), os.listdir(folder))
    """
    assert run_script(tmp_path, source) == "True 1.0 ['best.json']\n"


def test_the_drafts_of_killed_saves_do_not_pile_up(folder, tmp_path):
    source = """
        import os, sys, sapwood as sw
        os.fsync = lambda descriptor: os._exit(0)
        for _ in range(3):
            if os.fork() == 0:
                sw.save(sys.argv[1], [2.0])
            os.wait()
    """
    sw.save(path := folder / "fit.json", [1.0])
    run_script(tmp_path, source, path)
    assert sw.load(path) == [1.0] and len(list(folder.iterdir())) == 2
    sw.save(path, [3.0])
    assert list(folder.iterdir()) == [path]


def test_a_save_that_starts_during_another_leaves_that_ones_draft_alone(folder, monkeypatch):
    def interrupt(descriptor):
        monkeypatch.undo()
        sw.save(path, ["the second, and longer"])
        assert sw.load(path) == ["the second, and longer"]

    path = folder / "fit.json"
    monkeypatch.setattr(os, "fsync", interrupt)
    sw.save(path, [1.0])
    assert sw.load(path) == [1.0] and list(folder.iterdir()) == [path]


def test_many_saves_to_one_path_never_give_a_mixed_file(folder):
    def save_and_load(number):
        sw.save(folder / "fit.npz", np.full(number + 1000, number))
        found = sw.load(folder / "fit.npz")
        return found.tolist() == [found[0]] * (found[0] + 1000)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(save_and_load, range(60)))
    assert len(list(folder.iterdir())) == 1


def test_saving_as_python_exits(tmp_path):
    source = """
        import atexit, numpy, sapwood as sw
        atexit.register(sw.save, "fit.npz", [numpy.ones(3)])
    """
    run_script(tmp_path, source)
    assert sw.load(tmp_path / "fit.npz")[0].tolist() == [1, 1, 1]


def test_saving_over_a_file_keeps_its_mode_and_a_link_to_it(folder):
    path, link = folder / "fit.json", folder / "latest.JSON"
    sw.save(str(path), [1.0])
    path.chmod(0o640)
    link.symlink_to(path)
    sw.save(link, [2.0])
    assert link.is_symlink() and sw.load(path) == [2.0] and path.stat().st_mode & 0o777 == 0o640


def test_bad_paths(folder):
    with raises(sw.OptionError, "fit.pkl", ".json", ".npz"):
        sw.save(folder / "fit.pkl", [1.0])
    with raises(sw.OptionError, "the path first"):
        sw.save([1.0], "fit.json")
    with pytest.raises(FileNotFoundError, match=r"absent.fit\.json"):
        sw.save(folder / "absent" / "fit.json", [1.0])


def test_a_fresh_process_needs_only_the_classes_and_imports_nothing(tmp_path):
    (tmp_path / "lines.py").write_text(
        "class Line:\n"
        "    def __init__(self, fwhm):\n"
        "        print('constructed')\n"
        "        self.fwhm, self.sigma = fwhm, fwhm / 2\n"
    )
    saving = """
        import lines, numpy, sapwood as sw
        line = sw.register_model(lines.Line(numpy.array([4.0])), derived=True)
        sw.save("fit.json", [line]), sw.save("fit.npz", [line])
    """
    loading = """
        import sys, sapwood as sw
        def attempt():
            try:
                return sw.load("fit.json") and sw.load("fit.npz")
            except sw.SapwoodError as error:
                print(error)
        attempt()
        assert "lines" not in sys.modules
        import lines
        attempt()
        sw.register_model(lines.Line)
        before = set(sys.modules)
        [line] = attempt()
        print("loaded", set(sys.modules) - before)
        print(line.sigma, sw.paths(line))
    """
    run_script(tmp_path, saving)
    other = "python" if sw.backend == "native" else sw.backend
    lines = run_script(tmp_path, loading, SAPWOOD_BACKEND=other).splitlines()
    assert "Import lines" in lines[0] and "register_model(Line)" in lines[1]
    assert (lines[2], lines[-1]) == ("loaded set()", "[2.] ['fwhm']")


def test_a_disk_error_that_only_an_early_sync_hears_of(folder, monkeypatch):
    has_failed = threading.Event()

    def fail_once(descriptor):
        if not has_failed.is_set():
            has_failed.set()
            raise OSError(5, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail_once)
    monkeypatch.setattr(disk, "_write_archive", lambda *_: has_failed.wait(60))
    with pytest.raises(OSError, match=r"Input/output error.*fit\.npz"):
        sw.save(folder / "fit.npz", [1.0])
    assert not list(folder.iterdir())
