"""These run in this process on purpose: if they harmed the interpreter, later tests would fail."""

import dataclasses
import functools
import sys

import jax
import pytest
from support import Bag, Pair, Tuned, leaves, raises, rebuilt

import sapwood as sw
from sapwood._rules import limits


def looped(make):
    loop = make(a=1.0, b=[{"k": make(a=2.0, b=None)}])
    loop.b[0]["k"].b = loop
    return loop


def chain(depth):
    return functools.reduce(lambda inner, _: Pair(inner, None), range(depth), 1.0)


def assert_usable():
    assert leaves(functools.reduce(lambda inner, _: [inner], range(600), 1.0)) == [1.0]


WALKS = [
    leaves, jax.tree.leaves_with_path, jax.jit(lambda t: t), sw.jit(lambda t: t), sw.paths,
    sw.describe, sw.check, sw.pack, sw.Parameters, sw.unstack, lambda t: sw.stack([t]),
    lambda t: sw.diff(t, t), lambda t: sw.annotate(t, {}), lambda t: sw.update(t, {"**": 0.0}),
    sw.vmap(lambda t: t),
]  # fmt: skip


def error_of(walk):
    return sw.CheckError if walk is sw.check else sw.StructureError


@pytest.mark.parametrize("make", [Bag, Pair])
@pytest.mark.parametrize("walk", WALKS)
def test_a_cycle_is_refused_by_path(make, walk):
    with raises(error_of(walk), f"{make.__name__}.b.b[0].k is the {make.__name__} itself"):
        walk([looped(make)])
    assert_usable()


def test_a_long_cycle_and_a_wide_one():
    first = last = Pair(None, None)
    for _ in range(150):
        last = Pair(last, None)
    first.a = last
    wide = Pair([Tuned(float(n)) for n in range(200)], None)
    wide.b = wide
    for tree in (first, wide):
        with raises(sw.StructureError, "Pair itself"):
            leaves(tree)
    assert_usable()


def test_a_container_that_holds_itself():
    items = [1]
    items.append(items)
    with raises(sw.StructureError, "Bag.v", "list[1] is the list itself"):
        leaves(Bag(v=items))
    for walk in WALKS[3:]:
        with raises(error_of(walk), "list[1] is the list itself"):
            walk(items)


def test_a_part_used_many_times_is_no_cycle():
    shared = chain(30)
    assert leaves([shared] * 100) == [1.0] * 100


def test_thousands_of_caught_errors_leave_the_interpreter_usable():
    spoilt = Tuned(1.0)
    object.__setattr__(spoilt, "knob", [1])
    tree, loop = [[[[{"k": Pair(spoilt, 0)}]]]], looped(Pair)
    for n in range(3000):
        with pytest.raises(sw.SapwoodError):
            leaves(tree if n % 100 else loop)
    assert_usable()
    with pytest.raises(RecursionError):  # the limit still protects
        (runaway := lambda: runaway())()


@pytest.mark.parametrize("walk", WALKS[3:6] + WALKS[7:9] + WALKS[10:14])
def test_the_nesting_limit(walk):
    walk(chain(199))
    with raises(sw.StructureError, "more than 200 levels"):
        walk(chain(50_000))


def test_check_and_vmap_reach_the_limit_too():
    sw.check(chain(199))
    assert leaves(sw.vmap(lambda t, x: x, [{"**": None}, 0])(chain(199), jax.numpy.ones(1))) == [1]


def test_deep_static_values_are_refused():
    with raises(sw.StructureError, "Tuned.knob", "more than 200 levels"):
        Tuned(1.0, functools.reduce(lambda inner, _: (inner,), range(5000), 1))


def test_jaxs_walk_is_stopped_before_it_runs_out():
    assert leaves(chain(400)) == [1.0]
    if sys.version_info < (3, 14):  # later versions recover from running out
        with raises(sw.StructureError, "Pair", "levels deep"):
            leaves(chain(20_000))
    assert_usable()


@pytest.mark.slow
def test_a_hundred_thousand_nodes():
    tree = [Bag(v=float(n), n=n % 2000) for n in range(100_000)]
    assert rebuilt(tree)[-1].n == 1999
    assert sw.paths(tree, "**.v")[-1] == "[99999].v"


def doubled(make, leaf=1.0, levels=30):
    return functools.reduce(lambda inner, _: make(inner, inner), range(levels), leaf)


@pytest.mark.filterwarnings("ignore:One Bag is both")
@pytest.mark.parametrize("make", [lambda a, b: Bag(v=(a, b)), lambda a, b: (a, b)])
@pytest.mark.parametrize("walk", [*WALKS[3:6], *WALKS[7:]])
def test_a_tree_that_unfolds_without_end_is_refused(make, walk, monkeypatch):
    monkeypatch.setattr(limits, "LONG_WALK", 100)  # It only decides how soon a walk looks.
    with raises(sw.StructureError, "Shared parts", "more than 10,000,000 values"):
        walk(doubled(make))


@pytest.mark.parametrize("walk", WALKS[3:5])
@pytest.mark.parametrize("leaf", [1.0, 1])
def test_so_are_containers_in_one_attribute(walk, leaf):
    with raises(sw.StructureError, "Shared parts", "unfold"):
        walk(Bag(v=doubled(lambda a, b: (a, b), leaf, 40)))


@pytest.mark.slow
def test_so_is_a_static_dataclass():
    frozen = dataclasses.make_dataclass("Frozen", "ab", frozen=True)
    with raises(sw.StructureError, "Tuned.knob", "unfold"):
        Tuned(1.0, doubled(frozen, 1))


def test_check_and_save_answer_at_once_for_shared_levels(folder):
    with raises(sw.CheckError, "b: this Pair is also at a,"):
        sw.check(doubled(Pair))
    with raises(sw.CheckError, "unfold"):
        sw.check(doubled(lambda a, b: (a, b)))
    with raises(sw.StructureError, "unfold"):
        sw.save(folder / "model.json", doubled(lambda a, b: (a, b)))


def test_much_sharing_within_the_limit_is_accepted():
    assert len(sw.paths(doubled(Pair, levels=15))) == 2**15
