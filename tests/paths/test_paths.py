import collections
import dataclasses
import enum
import functools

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
    leaves,
    raises,
    scene,
    structure,
)

import sapwood as sw

Point = collections.namedtuple("Point", "x y")
LENS = ["lens.centre[0]", "lens.centre[1]", "lens.sigma"]
SOURCE = ["source.x.centre[0]", "source.x.centre[1]", "source.x.sigma"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("**", [*LENS, *SOURCE, "table['a b']"]),
        ("lens", LENS),
        ("lens.*", LENS),
        ("lens.**", LENS),
        ("s*e", SOURCE),
        ("*.sigma", ["lens.sigma"]),
        ("**.sigma", ["lens.sigma", "source.x.sigma"]),
        ("**.**.centre[-1]", ["lens.centre[1]", "source.x.centre[1]"]),
        ("lens.centre[*]", LENS[:2]),
        ("  .lens.centre.0 ", LENS[:1]),
        ("['lens'][\"centre\"][ 0 ]", LENS[:1]),
        ("sky", []),
    ],
)
def test_patterns(pattern, expected):
    assert sw.paths(scene(), pattern) == expected


class Band(enum.Enum):
    G = 1


class Awkward:
    def __repr__(self):
        return "it's ] odd"


KEYS = [
    "a.b", "*", "**", "it's", '"', "both ' \"", "é", "", " ", "0", 0, -1, "[", "a\nb", "\\",
    "class", 1.5, (1, "]"), False, b"x", Band.G, Awkward(), "<flat index 0>",
]  # fmt: skip


def test_every_printed_path_is_accepted_back():
    tree = Pair(
        collections.OrderedDict(zip([k for k in KEYS if k is not False], range(99))),
        [{False: 30}, Point(31, 32)],
    )
    tree.named = Bag(**{key: 40.0 + n for n, key in enumerate(KEYS) if isinstance(key, str)})
    tree.keyless = jax.tree_util.Partial(max, 33)
    for path, leaf in zip(sw.paths(tree), leaves(tree), strict=True):
        assert sw.paths(tree, path) == [path]
        assert sw.get(tree, path) == leaf
        assert sw.get(sw.update(tree, {path: -5.0}), path) == -5.0


def test_keystr_output_is_accepted():
    tree = [scene(), {(1, "a"): 8.0}, {2: Point(9.0, jax.tree_util.Partial(max, 10.0))}]
    for keys, leaf in jax.tree.leaves_with_path(tree):
        assert sw.get(tree, jax.tree_util.keystr(keys)) == leaf


def test_a_bare_leaf_and_an_empty_tree():
    assert (sw.paths(1.0), sw.get(1.0, ""), sw.update(1.0, {"": 2.0})) == ([""], 1.0, 2.0)
    assert sw.paths({}) == sw.paths(None) == []


@pytest.mark.parametrize(
    ("pattern", "position"),
    [
        ("a..b", 2),
        ("a.", 2),
        ("a[", 1),
        ("a[]", 1),
        ("a]", 1),
        ("a[0]b", 4),
        ("a['b]", 1),
        ("a**", 0),
        (r"a['\x']", 1),
    ],
)
def test_a_malformed_pattern_gives_its_position(pattern, position):
    with raises(sw.PathError, f"position {position}"):
        sw.paths(scene(), pattern)


def test_an_unmatched_pattern_offers_the_nearest_paths():
    with raises(sw.PathError, "'lens.center'", "'lens.centre'"):
        sw.get(scene(), "lens.center")
    with raises(sw.PathError, "'source.x.sigma'"):
        sw.update(scene(), {"sigma": 1.0})
    with raises(sw.PathError, "lens.order", "static"):
        sw.annotate(scene(), {"lens.order": 0})
    with raises(sw.PathError, "register_model"):
        sw.get(type("Unknown", (), {})(), "x")
    with raises(sw.PathError, "2 parts", "one shape"):
        sw.get(scene(), "lens.*")
    with raises(sw.PathError, "tuple"):
        sw.get(scene(), ("lens",))
    with raises(sw.PathError, "takes a dict"):
        sw.update(scene(), ["lens"])


def test_many_double_stars_do_not_multiply_the_work():
    tree = functools.reduce(lambda inner, _: {"a": inner}, range(150), 1.0)
    with raises(sw.PathError, "matches nothing"):
        sw.paths(tree, "**.a." * 12 + "b")


def test_get_reaches_subtrees_and_static_values():
    model = scene()
    assert sw.get(model, "lens") is model.lens
    assert (sw.get(model, "source.knob"), sw.get(model, "sky")) == ("wide", None)
    assert sw.get(Tuned(1.0, (4, 5)), "knob[1]") == 5


def test_update_changes_only_the_new_tree():
    model = scene()
    new = sw.update(
        model, {"**.sigma": 0.5, "lens.sigma": 9.0, "source.knob": "narrow", "*.order": 7}
    )
    assert (new.lens.sigma, new.source.x.sigma, new.source.knob, new.lens.order) == (
        9.0,
        0.5,
        "narrow",
        7,
    )
    assert not sw.diff(model, scene())
    assert leaves(model) == leaves(scene())
    assert sw.update(model, {}) is not model


def test_update_replaces_subtrees_and_none():
    part = type("Fresh", (), {})()
    part.level = 8.0
    new = sw.update(scene(), {"sky": part, "lens": Gaussian(), "lens.sigma": 2.0, "source": None})
    assert leaves(new) == [0.0, 0.0, 2.0, 7.0, 8.0]
    assert structure(new) == structure(Bag(**vars(new)))
    assert sw.update(scene(), {"lens.sigma": 2.0, "lens": Gaussian()}).lens.sigma == 1.0


def test_wildcards_cover_leaves_and_spare_static_values():
    assert vars(sw.update(scene(), {"lens.*": 0.0}).lens) == vars(Gaussian((0.0, 0.0), 0.0))
    assert leaves(sw.update(scene(), {"**": 1.0})) == [1.0] * 7
    assert sw.update([1.0, 2.0], {"*": (3.0,)}) == [(3.0,), (3.0,)]


def test_update_keeps_a_parameter_traced_and_resplits_the_rest():
    assert leaves(sw.update(Bag(a=1.0), {"a": 2})) == [2]
    assert leaves(sw.update(Bag(a=1.0), {"a": "off"})) == []
    assert leaves(sw.update(Bag(a=1), {"a": 2.0})) == [2.0]
    assert jax.grad(lambda v: sw.update(Bag(a=1), {"a": v}).a ** 2)(3.0) == 6.0
    with raises(sw.StaticValueError, "Tuned.knob", "list"):
        sw.update(Tuned(1.0), {"knob": [1]})


def test_update_runs_no_constructor_and_drops_caches():
    @sw.dataclass(frozen=True)
    class Doubled:
        part: Gaussian

        def __post_init__(self):
            built.append(self)

        @functools.cached_property
        def twice(self):
            return self.part.sigma * 2

    built = []
    model = Doubled(Gaussian())
    assert model.twice == 2.0
    assert sw.update(model, {"part.sigma": 4.0}).twice == 8.0
    assert len(built) == 1


def test_update_on_other_nodes_and_inside_static_values():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Theirs:
        x: float
        mode: str = dataclasses.field(metadata={"static": True})

    config = dataclasses.make_dataclass("Config", ["steps"], frozen=True)(1)
    tree = {"z": Theirs(1.0, "a"), "a": Point(2.0, Tuned(3.0, config))}
    new = sw.update(tree, {"z.mode": "b", "a.x": 4.0, "a.y.knob.steps": 5})
    assert (list(new), new["z"], new["a"].x, new["a"].y.knob.steps) == (
        ["z", "a"],
        Theirs(1.0, "b"),
        4.0,
        5,
    )
    assert (tree["z"].mode, config.steps) == ("a", 1)


@pytest.mark.device
def test_annotations_are_axes_shardings_and_tangents():
    model = sw.update(scene(), {"lens.*": arr(1, 2, 3, 4)})
    axes = sw.annotate(model, {"lens.*": 0})
    same = jax.vmap(lambda m: m, in_axes=(axes,), out_axes=axes)(model)
    assert [np.shape(leaf) for leaf in leaves(same)] == [(4,)] * 3 + [()] * 4

    mesh = Mesh(np.array(jax.devices()), ("d",))
    split, whole = NamedSharding(mesh, PartitionSpec("d")), NamedSharding(mesh, PartitionSpec())
    shardings = sw.annotate(model, {"lens": split, "lens.sigma": whole}, default=whole)
    placed = jax.jit(lambda m: m, in_shardings=(shardings,), out_shardings=shardings)(
        jax.device_put(model, shardings)
    )
    assert (placed.lens.centre[0].sharding, placed.lens.sigma.sharding) == (split, whole)

    tangent = sw.annotate(scene(), {"lens.sigma": 1.0}, default=0.0)
    assert_close(
        jax.jvp(lambda m: jnp.square(m.lens.sigma) * m.table["a b"], (scene(),), (tangent,))[1], 42
    )


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize("path", ["z[1].real", "z.real[1]"])
def test_a_path_names_half_of_a_complex_number(xp, path):
    tree = {"z": xp.array([1 + 2j, 3 + 4j])}
    assert sw.get(tree, path) == 3
    assert sw.update(tree, {path: 9.0})["z"].tolist() == [1 + 2j, 9 + 4j]


def test_a_path_into_an_array_says_where_it_ends():
    with raises(sw.PathError, "'a.w[1]'", "a.w is an array", "whole array"):
        sw.annotate(Bag(a=Bag(w=arr(1, 2))), {"a.w[1]": 5.0})
    with raises(sw.PathError, "'w[2]'", "the shape (2,)"):
        sw.update(Bag(w=arr(1, 2)), {"w[2]": 5.0})


@pytest.mark.parametrize("xp", [np, jnp])
def test_update_reaches_into_an_array_and_truncates_nothing(xp):
    model = Bag(w=xp.array([[1, 2], [3, 4]]), t=(0.0, 0.0))
    new = sw.update(model, {"w[*, 1]": [0.5, 1.5], "*[0]": 7})
    assert (new.w.tolist(), new.t) == ([[7, 7], [3, 1.5]], (7, 0))
    assert (model.w.tolist(), sw.get(new, "w[-1][1]")) == ([[1, 2], [3, 4]], 1.5)
    assert sw.update(model, {"w[0, 0]": 1j}).w[0, 0] == 1j
    with raises(sw.StructureError, "w[0] has the shape (2,)", "(3,)"):
        sw.update(model, {"w[0]": np.ones(3)})
    with raises(sw.LeafError, "300 at w[0]", "int8"):
        sw.update(Bag(w=np.ones(2, np.int8)), {"w[0]": 300})
    for value in (None, "3", np.ma.masked):
        with raises(sw.LeafError, "w[0, 1]"):
            sw.update(model, {"w[0, 1]": value})


@pytest.mark.parametrize("xp", [np, jnp])
def test_update_wraps_no_integer(xp):
    model = Bag(w=xp.ones(2, np.uint8))
    for value in (-1, np.int64(300), np.array(-1), jnp.array(300), [300, 2]):
        with raises(sw.LeafError, "w[*]", "uint8 holds 0 to 255"):
            sw.update(model, {"w[*]": value})
    assert sw.update(model, {"w[*]": [0, 255]}).w.tolist() == [0, 255]
    traced = jax.jit(lambda n: sw.update(model, {"w[0]": n}).w)
    with raises(sw.LeafError, "w[0]", "may not fit in uint8", "Convert the value"):
        traced(300)
    assert traced(np.uint8(200)).tolist() == [200, 1]


def test_several_matches_give_a_column():
    @sw.register_model
    class Circle:
        def __init__(self, radius):
            self.radius, self.width = radius, 2 * radius

    parts = [Circle(1.0), Bag(width=5.0, radius=0.0), Circle(3.0)]
    assert sw.get(parts, "[*].radius").tolist() == [1, 0, 3]
    assert sw.get(parts, "[*].width").tolist() == [2, 5, 6]
    assert jax.jit(lambda tree: sw.get(tree, "*.width"))(parts).tolist() == [2, 5, 6]
    assert (sw.get(parts[:1], "[*].radius").shape, sw.get(parts[:1], "**.radius")) == ((1,), 1)
    assert sw.get([np.array([1.0, 2.0]), (3.0, 4.0)], "[*][1]").tolist() == [2, 4]
    assert sw.get({"w": np.ones((2, 3))}, "w[*]").shape == (2, 3)
    with raises(sw.LeafError, "[1] has a mask"):
        sw.get([np.ones(2), np.ma.masked_less([0.0, 1.0], 1)], "[*]")
