"""The core reads and writes attributes where CPython keeps them, in each way that it can."""

import copy
import gc
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import leaves, rebuilt

import sapwood as sw
from sapwood._backend import core

NAMES = st.sampled_from("abcdefghij")
EDITS = st.one_of(
    st.tuples(st.just("set"), NAMES),
    st.tuples(st.just("set"), NAMES),
    st.tuples(st.sampled_from(["delete", "set item", "pop item", "update"]), NAMES),
    st.tuples(
        st.sampled_from(["rebuild", "copy", "look", "clear", "replace", "reclass", "crowd"]), NAMES
    ),
)


def sibling_classes(body=()):
    """Two that differ in the order of their shared names."""
    base = type("Base", (), dict(body))
    classes = [sw.register_model(type("Model", (base,), {})) for _ in range(2)]
    for cls, names in zip(classes, ("abc", "fca")):
        first = cls()
        for name in names:
            setattr(first, name, 0.0)
    return classes


def apply(obj, expected, edit, name, value, classes):
    """Edits the instance and the dict that it should equal. Most edits make no `__dict__`."""
    if edit == "set":
        setattr(obj, name, value)
        expected[name] = value
    elif edit == "set item":
        vars(obj)[name] = expected[name] = value
    elif edit == "update":
        for target in (vars(obj), expected):
            target.update({name: value, "a": value})
    elif edit == "delete" and expected.pop(name, None):
        delattr(obj, name)
    elif edit == "pop item" and expected:
        assert vars(obj).popitem() == expected.popitem()
    elif edit == "look":
        assert vars(obj) == expected
    elif edit == "clear":
        vars(obj).clear()
        expected.clear()
    elif edit == "replace":
        obj.__dict__ = dict(expected)
    elif edit == "reclass":
        obj.__class__ = classes[type(obj) is classes[0]]
    elif edit == "crowd":  # more names than a class can share
        for number in range(35):
            setattr(obj, f"x{number}", expected.setdefault(f"x{number}", value))
    return {"rebuild": rebuilt, "copy": copy.copy}.get(edit, lambda same: same)(obj)


class Unusual:
    """To the probe, this looks like a CPython that keeps attributes in another order."""

    def __setattr__(self, name, value):
        object.__setattr__(self, {"a": "b", "b": "a"}.get(name, name), [value])


@pytest.fixture(params=["proved", "disproved"], scope="module", autouse=True)
def layout(request):
    """Every test here also runs as it would if the probe at import had failed."""
    is_known = sw.backend == "native" and sys.version_info < (3, 15) and "t" not in sys.abiflags
    assert core.reads_in_place() == is_known
    if is_known and request.param == "disproved":
        assert not core.prove_layout(Unusual) and not core.reads_in_place()
    yield
    assert not is_known or core.prove_layout(type("Ordinary", (), {}))


@pytest.mark.parametrize("body", [{}, {"__slots__": ("unused",)}], ids=["dict", "slots and dict"])
@given(runs=st.lists(st.lists(EDITS, max_size=12), min_size=2, max_size=4))
def test_any_history_of_edits_is_read_and_rebuilt_rightly(body, runs):
    classes = sibling_classes(body)
    for edits in runs * 2:  # the second time, every form has been seen
        obj, expected = classes[0](), {}
        for number, (edit, name) in enumerate(edits):
            obj = apply(obj, expected, edit, name, number + 0.5 if number % 3 else "text", classes)
            assert leaves(obj) == [value for value in expected.values() if value != "text"]
            new = rebuilt(obj)
            assert [getattr(new, name) for name in expected] == list(expected.values())
            assert list(vars(new).items()) == list(expected.items())


def test_a_finalizer_may_flatten_an_instance_that_is_being_cleared():
    class Watcher(float):
        def __del__(self):
            seen.append(len(leaves(obj)))

    seen, obj = [], sibling_classes()[0]()
    obj.a, obj.b, obj.c = Watcher(1), Watcher(2), Watcher(3)
    assert len(leaves(obj)) == 3
    vars(obj).clear()
    assert seen == [0, 0, 0]


def test_a_rebuilt_instance_is_collected_with_its_cycle():
    class Leaf:
        def __del__(self):
            freed.append(self)

    cls, freed = sibling_classes()[0], []
    obj = cls()
    obj.a = [1.0]
    for _ in range(3):
        new = rebuilt(obj)
        new.a += [new, Leaf()]
    del new
    gc.collect()
    assert len(freed) == 3


def test_a_reassigned_instance_keeps_the_names_of_its_old_class():
    old, new = sibling_classes()
    obj, resident = old(), new()
    obj.a, resident.f = 1.0, 2.0  # the first name of each class
    assert leaves([obj, resident] * 2) == [1.0, 2.0] * 2
    obj.__class__ = new
    assert sw.paths(obj) == ["a"]


@pytest.mark.parametrize("swapped", range(11))
def test_the_order_of_many_attributes_is_told_apart(swapped):
    cls, names = sibling_classes()[0], list("abcdefghijkl")
    other = [*names[:swapped], names[swapped + 1], names[swapped], *names[swapped + 2 :]]
    for order in (names, other) * 2:
        obj = cls()
        for name in order:
            setattr(obj, name, float(ord(name)))
        assert leaves(obj) == list(map(ord, order))
