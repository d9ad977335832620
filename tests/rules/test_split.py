"""There is one decision, traced or static, and flatten and `describe` both follow it."""

import collections
import enum
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Bag, Gaussian, rebuilt

import sapwood as sw
from sapwood import adapters
from sapwood._backend import CHILD, core
from sapwood._rules import classes, split
from sapwood._rules.roles import Role


class Scale(float, enum.Enum):
    HALF = 0.5


Point = collections.namedtuple("Point", "x y")

PARAMETERS = [
    1.5, 1j, np.float32(1), np.int64(1), np.True_, jnp.bfloat16.dtype.type(1), np.ones(2), (1, 2.0),
    [None, {"a": 1.0}], Point(1, 2.0), collections.OrderedDict(a=1.0), Gaussian(),
    jax.ShapeDtypeStruct((), np.float32), jax.tree_util.Partial(max),
]  # fmt: skip
INTS = [1, (1, 2), [1, None], {"a": (1,)}, Point(1, 2)]
SETTINGS = [None, True, "a", b"a", (), (1, "a"), [True], Scale.HALF, len, int, np.dtype("f4"), {1}]


@sw.register_model(static="static", dynamic="dynamic", transient="transient")
class Plain:
    by_value_or_int: float

    def __init__(self, **attributes):
        vars(self).update(attributes)


def is_traced_by_backend(obj):
    [value] = core.flatten(obj)[1].values
    return value is CHILD


def reason_in_table(obj):
    return re.split("  +", str(sw.describe(obj)).splitlines()[2])[-1]


@pytest.mark.parametrize("role", [Role.DYNAMIC, Role.BY_VALUE, Role.BY_VALUE_OR_INT])
@pytest.mark.parametrize(
    ("values", "traced_under"),
    [
        (PARAMETERS, {Role.DYNAMIC, Role.BY_VALUE, Role.BY_VALUE_OR_INT}),
        (INTS, {Role.DYNAMIC, Role.BY_VALUE_OR_INT}),
        (SETTINGS, {Role.DYNAMIC}),
    ],
    ids=["parameters", "ints", "settings"],
)
def test_the_backend_makes_the_decision_of_the_rules(role, values, traced_under):
    name = role.name.lower()
    assert classes.rules_of(Plain).role_of(name) is role
    for value in values * 3:  # The later rounds go through the caches and the short path.
        obj = Plain(**{name: value})
        assert split.decide(role, value).is_traced == (role in traced_under), value
        assert is_traced_by_backend(obj) == (role in traced_under), value


@pytest.mark.parametrize("value", PARAMETERS + INTS + SETTINGS)
def test_a_child_stays_one_whatever_a_rebuild_puts_there(value):
    obj = core.unflatten(core.flatten(Plain(by_value=1.0))[1], [value])
    assert is_traced_by_backend(obj)
    assert ("__sapwood_traced__" in vars(obj)) == split.needs_traced_name(Role.BY_VALUE, value)


def marked(obj, **marks):
    adapters.mark(obj, **marks)
    return obj


@pytest.mark.parametrize(
    ("make", "is_traced", "reason"),
    [
        (lambda: Plain(by_value=1.0), True, "holds a float"),
        (lambda: Plain(by_value="{value}"), False, "holds a str"),
        (lambda: Plain(by_value_or_int=1), True, "int given for a float parameter"),
        (lambda: Plain(static=1.0), False, "named in static="),
        (lambda: Plain(dynamic=1), True, "named in dynamic="),
        (lambda: sw.annotate(Plain(dynamic=1), {}, default=True), True, "named in dynamic="),
        (lambda: sw.annotate(Bag(v=1.0), {}, default=0), True, "was traced before a rebuild"),
        (lambda: marked(Bag(v=1.0), fixed="v"), False, "fixed by the model"),
        (lambda: rebuilt(marked(Bag(v=1.0), fixed="v")), False, "fixed by the model"),
        (lambda: sw.update(marked(Bag(v=1.0), fixed="v"), {"v": 2.0}), False, "fixed by the model"),
        (
            lambda: sw.update(marked(Bag(v=1.0), fixed="v"), {"v": np.ones(1)}),
            True,
            "holds an array",
        ),
    ],
)
def test_describe_gives_the_reason_for_the_split_that_was_made(make, is_traced, reason):
    obj = make()
    assert (is_traced_by_backend(obj), reason_in_table(obj)) == (is_traced, reason)
