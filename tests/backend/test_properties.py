"""The laws, over generated classes and trees. `--hypothesis-profile long` tries many more."""

import copy
import json
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
import recipes
from hypothesis import assume, given
from hypothesis import strategies as st
from recipes import ANY_TREE, NUMERIC_TREE, build
from support import (
    TESTS,
    Bag,
    Gaussian,
    Tuned,
    assert_same_tree,
    child_environment,
    leaves,
    rebuilt,
    scene,
    structure,
)

import sapwood as sw
from sapwood._declare import codec, registry
from sapwood._rules import classes, introspection, roles


def accepted(recipe):
    tree = build(recipe)
    try:
        structure(tree)
    except sw.StaticValueError:
        assume(False)
    return tree


def contents(value):
    """All that a tree holds, exactly, worked out without any flatten."""
    if type(value) in classes.registered:
        role_of = classes.rules_of(type(value)).role_of
        is_dropped = lambda name: role_of(name) is roles.Role.TRANSIENT
        stored = introspection.stored_attributes(value).items()
        return type(value), {name: contents(item) for name, item in stored if not is_dropped(name)}
    if isinstance(value, dict):
        return {key: contents(item) for key, item in value.items()}
    return type(value), list(map(contents, value)) if isinstance(value, tuple | list) else repr(
        value
    )


@given(ANY_TREE)
def test_a_rebuild_runs_no_user_code_and_loses_nothing(recipe):
    tree = accepted(recipe)
    recipes.constructed.clear()  # The first flatten of a class may replay its constructor.
    assert contents(rebuilt(tree)) == contents(tree)
    assert structure(rebuilt(tree)) == structure(tree)
    assert recipes.constructed == []


@given(
    ANY_TREE,
    st.lists(
        st.sampled_from([object(), 0, "s", True, 1.0, None, type("Blank", (), {})()]), min_size=1
    ),
)
def test_any_object_can_be_a_leaf(recipe, placeholders):
    is_leaf = (lambda x: x is None) if None in placeholders else None
    treedef = structure(accepted(recipe), is_leaf=is_leaf)
    given_leaves = (placeholders * treedef.num_leaves)[: treedef.num_leaves]
    blank = treedef.unflatten(given_leaves)
    for twin in (blank, copy.copy(blank)) if hasattr(blank, "__dict__") else (blank,):
        assert jax.tree.flatten(twin, is_leaf=is_leaf) == (given_leaves, treedef)


@given(ANY_TREE)
def test_no_array_is_static(recipe):
    assert "array(" not in repr(contents(jax.tree.map(lambda _: 0, accepted(recipe))))


STATICS = st.recursive(
    st.sampled_from(
        [0, 1, -1, -2, True, False, None, "", "1", b"1", 0.0, -0.0, 1.0, np.float32(1), 1 + 0j]
    )
    | st.builds(float, st.just("nan")),
    lambda inner: st.lists(inner, max_size=2).map(tuple) | st.builds(recipes.Point, inner, inner),
    max_leaves=3,
)


@given(st.lists(STATICS, min_size=2, max_size=12))
def test_static_means_exactly_equal(values):
    found = [(repr(value), structure(Tuned(0.0, value)).node_data()[1]) for value in values]
    assert len({text for text, _ in found}) == len({aux for _, aux in found}) == len(set(found))


@given(ANY_TREE)
def test_paths_lead_back_to_their_leaves(recipe):
    tree = accepted(recipe)
    keyed = jax.tree.leaves_with_path(tree)
    for path, leaf, (keys, same) in zip(sw.paths(tree), leaves(tree), keyed, strict=True):
        assert sw.get(tree, path) is leaf is same is sw.get(tree, jax.tree_util.keystr(keys))


@given(ANY_TREE, ANY_TREE)
def test_diff_agrees_with_treedefs(first, second):
    a, b = (jax.tree.map(lambda _: 0.0, accepted(recipe)) for recipe in (first, second))
    assert (sw.diff(a, b) == []) == (structure(a) == structure(b))
    assert sw.diff(a, rebuilt(a)) == []


@given(NUMERIC_TREE)
def test_jit_and_pack_agree_with_jax(recipe):
    tree, ours = build(recipe), sw.jit(lambda t: t)
    expected = jax.jit(lambda t: t)(tree)
    for found in (ours(tree), ours(tree), sw.pack(tree).unpack()):
        assert_same_tree(found, expected)


def all_named(tree):
    """An array of integers is free only if it is named."""
    return [
        "**",
        *(path for path in sw.paths(tree) if np.asarray(sw.get(tree, path)).dtype.kind == "i"),
    ]


@given(NUMERIC_TREE)
def test_a_shared_tree_is_one_set_of_names_that_get_and_report_take(recipe):
    part = {"z": build(recipe), "a": 1.0}
    model = [part, Bag(held=part)]
    p = sw.Parameters(model, all_named(model), shared=True)
    vector = np.arange(p.size, dtype=float)
    back, report = p.unravel(vector), p.report(vector)
    assert back[0] is back[1].held and structure(back[0]) == structure(part)
    assert [sw.get(back, name) for name in p.names] == vector.tolist()
    assert [report[name].value for name in p.names] == vector.tolist()


@given(NUMERIC_TREE)
def test_unravel_undoes_ravel(recipe):
    tree = build(recipe)
    p = sw.Parameters(tree, all_named(tree))
    back = p.unravel(p.ravel(tree))
    assert structure(back) == structure(tree)
    assert len(set(p.names)) == p.size
    for found, original in zip(leaves(back), leaves(tree)):
        np.testing.assert_array_equal(
            found, original, strict=np.asarray(original).dtype.kind != "i"
        )


@pytest.fixture(scope="module")
def other_backend():
    other = "python" if sw.backend == "native" else "native"
    environment = child_environment(SAPWOOD_BACKEND=other)
    command = [sys.executable, "-c", "import recipes; recipes.serve()"]
    with subprocess.Popen(
        command, cwd=TESTS, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:

        def ask(*request):
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            name, answer = pickle.load(process.stdout)
            assert name == other
            return answer

        yield ask


@given(ANY_TREE, ANY_TREE)
def test_the_backends_agree_on_leaves_paths_equality_and_errors(other_backend, first, second):
    for pair in ((first, second), (second, second)):
        assert recipes.transcript(*pair) == other_backend(*pair)


PIECES = [
    *".[]'\"*\\ <>-0,é\n\0",
    "**",
    "lens",
    "centre",
    "<flat index ",
    "9" * 5000,
    "\ud800",
    "real",
]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text(max_size=8))
def test_any_text_is_a_path_or_a_path_error(pattern):
    arrays = Bag(lens=np.ones((2, 2), complex))
    for names in (lambda p: sw.paths(scene(), p), lambda p: sw.Parameters(arrays, free=p).names):
        try:
            assert set(names(pattern)) <= set(names("**"))
        except sw.PathError as error:
            assert repr(pattern) in str(error)


TAGS = """
    float bytes complex tuple list set dict enum dtype number packing namedtuple record name node
    NoneType f4 O support:Tuned support:Bag recipes:Mode recipes:Point builtins:exit 0x1p9999
"""
JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(TAGS.split()),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.tuples(st.sampled_from(TAGS.split()), inner, inner)
        | st.tuples(st.sampled_from(TAGS.split()), inner)
    ),
)
VALID = codec.encode(
    structure(Bag(x=1.0, v=(recipes.Mode.A, {"k": {b"b"}}, np.dtype("f4")))).node_data()[1]
)


@given(
    st.binary(max_size=20)
    | JSON.map(lambda value: json.dumps({"sapwood": 1, "attributes": [["v", value]]}).encode())
    | JSON.map(lambda value: json.dumps({"sapwood": 1, "attributes": value}).encode())
    | st.builds(
        lambda at, new: VALID[:at] + new + VALID[at + 1 :],
        st.integers(0, len(VALID)),
        st.binary(max_size=2),
    )
)
def test_any_bytes_are_aux_data_or_a_format_error(blob):
    try:
        aux = codec.decode(Gaussian, registry.load_aux, blob)
    except sw.FormatError as error:
        assert "export" in str(error)
    else:
        assert aux.layout.cls is Gaussian
