"""Generated classes and trees, as plain data, so that another process can build the same ones."""

import collections
import enum
import functools
import pickle
import sys

import jax
import numpy as np
from hypothesis import strategies as st

import sapwood as sw

Point = collections.namedtuple("Point", "x y")
Mode = enum.IntEnum("Mode", "A B")
OBJECTS = {"function": abs, "type": int, "enum": Mode.A, "dtype": np.dtype("f4"), "range": range(2)}
NAMES = ["a", "b", "_c", "é"]
ROLES = ["default", "default", "static", "transient", "dynamic"]
constructed = []


@functools.cache
def make_class(kind, roles):
    """`roles` has one entry for each of the first few NAMES."""
    named = lambda role: [name for name, each in zip(NAMES, roles) if each == role]
    note = lambda self, *args: constructed.append(self)
    if kind in ("plain", "plain with slots"):
        base = type("Base", (), {"__slots__": ("a",)}) if kind != "plain" else object
        cls = type(
            "Plain",
            (base,),
            {
                "__init__": note,
                "__annotations__": {"a": object, "b": float, "_c": object, "é": object},
            },
        )
        return sw.register_model(cls, **{role: named(role) for role in ROLES[2:]})
    body = {"__annotations__": dict.fromkeys(NAMES[: len(roles)], object), "__post_init__": note}
    options = {"frozen": "frozen" in kind, "slots": "slots" in kind}
    cls = sw.dataclass(
        type("Data", (), body),
        static_fields=named("static"),
        transient_fields=named("transient"),
        **options,
    )
    return type("Child", (cls,), {}) if "child" in kind else cls


def build(recipe):
    match recipe:
        case ("value", value):
            return value
        case ("object", name):
            return OBJECTS[name]
        case ("array", dtype, shape):
            return (np.arange(np.prod(shape, dtype=int)).reshape(shape) + 0.5).astype(dtype)[()]
        case ("tuple", items):
            return tuple(map(build, items))
        case ("list", items):
            return list(map(build, items))
        case ("point", x, y):
            return Point(build(x), build(y))
        case ("dict", items):
            return {key: build(item) for key, item in items.items()}
        case ("node", kind, roles, attributes):
            obj = object.__new__(make_class(kind, roles))
            for name, item in attributes.items():
                if hasattr(obj, "__dict__") or name in NAMES[: len(roles)]:
                    object.__setattr__(obj, name, build(item))
            return obj


tagged = lambda tag, *parts: st.tuples(st.just(tag), *parts)
FLOATS = st.floats(width=32, allow_subnormal=False) | st.sampled_from([0.0, -0.0, 1.0])
NUMBERS = tagged("value", FLOATS | st.integers(-2, 2) | st.booleans() | st.just(1 + 2j)) | tagged(
    "array",
    st.sampled_from(["f2", "f4", "f8", "i4", "i8", "c8", "?"]),
    st.sampled_from([(), (), (0,), (2,), (2, 3)]),
)
SETTINGS = tagged(
    "value", st.none() | st.sampled_from(["", "a", b"a", frozenset([1]), frozenset([True])])
) | tagged("object", st.sampled_from(sorted(OBJECTS)))
KINDS = [
    "plain",
    "plain",
    "plain with slots",
    "data",
    "frozen",
    "slots",
    "frozen slots",
    "frozen child",
]


def trees(leaves, roles):
    def nodes(inner):
        attributes = st.dictionaries(st.sampled_from(NAMES), inner)
        return tagged(
            "node",
            st.sampled_from(KINDS),
            st.lists(st.sampled_from(roles), max_size=3).map(tuple),
            attributes,
        )

    def parents(inner):
        items = st.lists(inner, max_size=3)
        keyed = st.dictionaries(st.text(max_size=3), inner, max_size=3)
        return st.one_of(
            nodes(inner),
            nodes(inner),
            tagged("tuple", items),
            tagged("list", items),
            tagged("point", inner, inner),
            tagged("dict", keyed),
        )

    return nodes(st.recursive(leaves, parents, max_leaves=8))


ANY_TREE = trees(NUMBERS | SETTINGS, ROLES)
"""Many of these are refused: they put arrays in static fields, say."""
NUMERIC_TREE = trees(NUMBERS, ["default", "transient"])


def attempt(action):
    try:
        return action()
    except sw.SapwoodError as error:
        return type(error).__name__, str(error)


def transcript(first, second):
    """All that a user could observe of two trees, as text."""
    a, b = build(first), build(second)
    flat = lambda tree: [
        (jax.tree_util.keystr(keys), leaf) for keys, leaf in jax.tree.leaves_with_path(tree)
    ]
    actions = [
        lambda: flat(a),
        lambda: jax.tree.structure(a) == jax.tree.structure(b),
        lambda: sw.paths(jax.tree.map(lambda _: 0, a)),
        lambda: sw.describe(a),
        lambda: [(each.path, each.kind) for each in sw.diff(a, b)],
        lambda: sw.Parameters(a).ravel(a).tolist(),
        lambda: sw.check(a),
    ]
    return [repr(attempt(action)) for action in actions]


def serve():
    """Answer a parent process's requests for transcripts, until it closes the pipe."""
    while sys.stdin.buffer.peek():
        pickle.dump((sw.backend, transcript(*pickle.load(sys.stdin.buffer))), sys.stdout.buffer)
        sys.stdout.buffer.flush()
