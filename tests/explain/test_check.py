import collections
import copy
import dataclasses
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import GetAttrKey
from support import Bag, Gaussian, Pair, Tuned, arr, raises, scene

import sapwood as sw


def by_hand(init, flatten=lambda o: ((o.a, o.b), None), keyed=None):
    """An instance of a class that is registered the usual way: rebuilt by its constructor."""
    cls = type("Hand", (), {"__init__": init})
    jax.tree_util.register_pytree_node(cls, flatten, lambda _, children: cls(*children), keyed)
    return cls


def store(self, a, b):
    self.a, self.b = a, b


def test_sound_trees_pass():
    frozen = Tuned(arr(1))
    theirs = jax.tree_util.register_dataclass(dataclasses.make_dataclass("Theirs", ["x"]))
    tree = [
        scene(), frozen, frozen, by_hand(store)(arr(1), {"k": Gaussian()}), theirs(1.0), None,
        collections.namedtuple("P", "x")(1), collections.OrderedDict(a=1.0),
        jax.tree_util.Partial(max, 1.0), sw.pack(scene()), jax.random.key(0),
    ]  # fmt: skip
    assert sw.check(tree) is None
    jax.jit(sw.check)(tree)


def test_an_unflatten_that_edits_its_children_is_found_and_does_no_harm():
    def init(self, a, b):
        store(self, a, b)
        b["calls"] = b.get("calls", 0) + 1 if isinstance(b.get("calls", 0), int) else 0
        if isinstance(a, np.ndarray):
            a *= 2

    hand = by_hand(init)(np.ones(2), {})
    before = copy.deepcopy(vars(hand))
    with raises(sw.CheckError, "part: Hand.b is edited"):
        sw.check(Bag(part=hand))
    assert hand.b == before["b"]
    assert (hand.a == before["a"]).all()


def test_an_unflatten_that_converts_rejects_placeholders_and_edits():
    hand = by_hand(lambda self, a, b: store(self, a, jnp.asarray(b) * 2))(1.0, 2.0)
    with raises(sw.CheckError, "Hand.b rejects placeholders", "Hand.b is edited") as caught:
        sw.check(hand)
    assert "Hand.a" not in str(caught.value)


def test_lost_and_reset_attributes():
    def init(self, a, b, mode="default"):
        store(self, a, b)
        self.mode = mode

    hand = by_hand(init)(1.0, 2.0, "chosen")
    hand.note = "kept?"
    with raises(sw.CheckError, "Hand.note is lost", "Hand.mode is 'chosen', but 'default'"):
        sw.check(hand)


@pytest.mark.parametrize(
    ("value", "words"), [([1], "unhashable"), (np.ones(2), "array"), (jnp.ones(2), "array")]
)
def test_bad_aux_data(value, words):
    hand = by_hand(store, lambda o: ((o.a, o.b), (o.shape,) if hasattr(o, "shape") else None))(
        1.0, 2.0
    )
    hand.shape = value
    with raises(sw.CheckError, "Hand.shape", words):
        sw.check(hand)


def test_flattens_that_disagree_or_fail():
    swapped = lambda o: (((GetAttrKey("b"), o.b), (GetAttrKey("a"), o.a)), None)
    tree = [by_hand(store, keyed=swapped)(1.0, 2.0), by_hand(store, lambda o: o.missing)(1.0, 2.0)]
    with raises(
        sw.CheckError,
        "[0]: Hand's flatten and flatten_with_keys disagree",
        "[1]: Hand cannot be flattened",
    ):
        sw.check(tree)


def test_a_nodes_own_copy_hooks_are_not_relied_on():
    hand = by_hand(store)(1.0, 2.0)
    type(hand).__copy__ = lambda self: 1 / 0
    assert sw.check(hand) is None


def test_lists_every_problem_with_its_path():
    shared, spoilt = Gaussian(), Tuned(1.0)
    object.__setattr__(spoilt, "knob", [1])
    tree = {
        "a": Pair("text", type("Stranger", (), {})()),
        "b": [shared, shared],
        "c": spoilt,
        "d": 2**70,
    }
    with raises(sw.CheckError, "Found 5 problems") as caught:
        sw.check(tree)
    expected = [
        "a.a: 'text'",
        "a.b: Stranger is not registered",
        "b[1]: this Gaussian is also at b[0]",
        "c: Tuned.knob",
        "d: 118",
    ]
    for line, start in zip(str(caught.value).splitlines()[1:], expected, strict=True):
        assert line.strip().startswith(start)


def test_a_static_value_that_holds_another_part_of_the_tree():
    lens, weights, width = Bag(mass=1.0), jnp.ones(2), 0.25
    model = Bag(
        lens=lens,
        source=Bag(deflect=[jax.jit(lambda: lens.mass)]),
        psf=Bag(weights=weights, blur=lambda: weights),
        sky=Bag(width=width, spread=lambda: width),
        other=Bag(spread=lambda: width),
    )
    found = ("source.deflect: it is static, but holds lens,", "psf.weights", "sky.width")
    with raises(sw.CheckError, "3 problems", *found):
        sw.check(model)


def test_a_setting_that_is_an_object_is_compared_by_its_contents():
    def init(self, a, b, shape=lambda x: x):
        store(self, a, b)
        self.shape, self.lock, self.method = shape, threading.Lock(), self.__init__

    cls = by_hand(init)
    assert sw.check(cls(1.0, 2.0)) is None
    with raises(sw.CheckError, "1 problem", "Hand.shape is", "after a rebuild"):
        sw.check(cls(1.0, 2.0, lambda x: x**2))


@pytest.mark.parametrize(
    "init",
    [lambda self, a, b: store(self, b, a), lambda self, a, b: store(self, np.asarray(a), b)],
)
def test_an_unflatten_that_swaps_or_wraps_its_placeholders(init):
    with raises(sw.CheckError, "is edited by a rebuild"):
        sw.check(by_hand(init)(1.0, 2.0))


def test_a_node_is_not_blamed_for_its_parts():
    inner = by_hand(lambda self, a, b: store(self, a * 2, b))

    def init(self, *parts):
        self.parts = list(parts)

    outer = by_hand(init, lambda o: (o.parts, None))
    with raises(sw.CheckError, "2 problems", "[0]: Hand.a rejects", "[0]: Hand.a is edited"):
        sw.check(outer(inner(1.0, 2.0), 3.0))


def test_a_node_of_other_code_at_two_paths():
    hand = by_hand(store)(1.0, 2.0)
    with raises(sw.CheckError, "1 problem", "[1]: this Hand is also at [0]"):
        sw.check([hand, hand])
