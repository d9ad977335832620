import contextlib
import dataclasses
import gc
import os
import sys
import sysconfig
import tracemalloc
import weakref

import jax
import pytest
from support import Bag, Gaussian, Pair, Tuned, leaves, rebuilt, structure

import sapwood as sw
from sapwood._backend import core


class Token:
    __slots__ = ("__weakref__", "held")

    def __eq__(self, other):
        return self is other

    __hash__ = object.__hash__


def test_reference_counts_hold_on_success_and_on_errors():
    leaf, text, token = float("1.5"), "".join(["a", "b"]), Token()
    good = [
        Tuned(leaf, text),
        Tuned(leaf, (text, token)),
        Bag(x=[leaf], items=[text, token], t=token),
    ]
    bad = Tuned(leaf)
    object.__setattr__(bad, "knob", (text, token, []))
    parameters, aux, fn = sw.Parameters(good[0]), core.flatten(good[0])[1], sw.jit(lambda t, u: t.x)

    def work():
        rebuilt(good)
        jax.tree.leaves_with_path(good)
        parameters.unravel(parameters.ravel(good[0]))
        fn(good[0], good[0])
        for fail in (
            lambda: leaves(bad),
            lambda: fn(bad, bad),
            lambda: parameters.ravel(good),
            lambda: core.unflatten(aux, [leaf] * 2),
        ):
            with contextlib.suppress(sw.SapwoodError):
                fail()
        gc.collect(1)

    def counts():
        gc.collect()
        return [sys.getrefcount(each) for each in (leaf, text, token, aux, aux.layout, bad, *good)]

    for _ in range(3):
        work()
    before = counts()
    for _ in range(50):
        work()
    assert counts() == before


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


FILLS_EVERY_CACHE = 4096
"""Calls. Some caches empty themselves after 256 entries, so every count is a multiple of that."""


def assert_flat(work, count):
    """Python's allocator is counted exactly. C++'s shows in the resident size."""
    is_watchable = sys.platform == "linux" and "asan" not in os.environ.get("LD_PRELOAD", "")
    measures = (sys.getallocatedblocks, resident_bytes if is_watchable else int)

    def after(numbers):
        for n in numbers:
            work(n)
        gc.collect()
        return [measure() for measure in measures]

    blocks, size = after(range(FILLS_EVERY_CACHE))
    # A leak goes on in a second stretch. What xdist's thread allocates for more tests does not.
    for start in (FILLS_EVERY_CACHE, FILLS_EVERY_CACHE + count):
        later_blocks, later_size = after(range(start, start + count))
        more_blocks, more_bytes = later_blocks - blocks, later_size - size
        if more_blocks < 400:  # This allows for the interpreter's own free lists.
            break
        blocks, size = later_blocks, later_size
    assert more_blocks < 400
    assert more_bytes < 4_000_000


@pytest.mark.slow
@pytest.mark.skipif(not sys.getallocatedblocks(), reason="PYTHONMALLOC turns the count off.")
def test_a_leak_of_one_object_in_twenty_calls_would_be_noticed():
    leaked = []
    with pytest.raises(AssertionError):
        assert_flat(lambda n: n % 20 or leaked.append(object()), 10_240)


@pytest.mark.slow
def test_a_million_round_trips():
    tree = [Tuned(Gaussian(), "k"), Bag(x=1.0, items=[1]), *(Tuned(1.0, n) for n in range(97))]
    assert_flat(lambda _: rebuilt(tree), 10_240)  # 100 nodes each


@pytest.mark.parametrize(
    "make", [lambda n: Tuned(1.0, f"value {n}"), lambda n: Tuned(1.0, (n, Token()))]
)
@pytest.mark.slow
def test_a_hundred_thousand_static_values(make):
    assert_flat(lambda n: rebuilt(make(n)), 102_400)


@pytest.mark.slow
def test_ever_new_attribute_sets():
    assert_flat(lambda n: rebuilt(Bag(**{f"a{n % 150}": 1.0, f"b{n // 150}": 2})), 20_480)


@pytest.mark.parametrize(
    "hold",
    [
        lambda t: Pair(t, 0),
        lambda t: Tuned(0, t),
        lambda t: Tuned(0, (1, t)),
        lambda t: Bag(v=[t]),
        lambda t: Bag(v=lambda: t),
        lambda t: Bag(v={t}),
    ],
)
@pytest.mark.parametrize(
    "keep",
    [
        lambda tree: None,
        lambda tree: tree,
        jax.tree.flatten,
        lambda tree: [*core.flatten(tree)],
        lambda tree: iter(core.flatten(tree)[0]),
        sw.Parameters,
    ],
)
def test_leaves_and_static_values_are_freed_also_in_cycles(hold, keep):
    # The sequences in the core's pool have been frozen, as all older objects have. These empty it.
    _in_use = [core.flatten(Pair(0, 0)) for _ in range(128)]
    token = Token()
    token.held, watched = keep(rebuilt(hold(token))), weakref.ref(token)
    del token
    gc.collect()
    assert watched() is None


def test_a_treedef_keeps_no_leaf_and_no_cache_keeps_a_long_string():
    token, text = Token(), "x" * int("100000")
    watched, before = weakref.ref(token), sys.getrefcount(text)
    treedef = structure(Pair(token, 0))
    tuned = Tuned(0, text)
    held = [structure(tuned) for _ in range(3)]
    del token, tuned, held
    assert (watched(), treedef.num_leaves, sys.getrefcount(text)) == (None, 2, before)


@pytest.mark.parametrize("slots", [False, True])
def test_an_instance_is_no_larger_than_its_standard_twin(slots):
    def bytes_each(decorate, use):
        cls = decorate(
            type("Node", (), {"__annotations__": dict.fromkeys("abcde")}), frozen=True, slots=slots
        )

        def measure():
            tracemalloc.start()
            kept = [use(cls(1.0, 2.0, 3.0, 4.0, 5.0)) for _ in range(2000)]
            gc.collect()
            size = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
            return size / len(kept)

        # tracemalloc also counts the thread through which xdist hands this process more tests.
        # That can only add to a measure, so the least of several is the instances' own size.
        return min(measure() for _ in range(4))

    # Only the native core, on the Pythons whose layout it knows, does without a `__dict__` object.
    is_free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")
    needs_dict = sw.backend == "python" or is_free_threaded or sys.version_info >= (3, 15)

    def as_sapwood_reads_it(obj):
        if needs_dict and not slots:
            vars(obj)
        return obj

    most = bytes_each(dataclasses.dataclass, as_sapwood_reads_it) + 8
    assert bytes_each(sw.dataclass, rebuilt) <= most
    assert bytes_each(sw.dataclass, lambda obj: leaves(obj) and obj) <= most
