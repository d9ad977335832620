"""The contract between the policy and a backend. `csrc/` mirrors the numbers."""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, NamedTuple, Protocol

import numpy as np

MAX_DEPTH: Final = 200
"""Levels of nesting that sapwood's own walks accept. Real models have about ten."""

RECORD: Final = "__sapwood_traced__"
"""The attribute that lists which attributes stay children whatever they now hold.

Only a rebuilt plain instance whose values would be split differently has it. It is pickled with
the instance, so its name and its form, a tuple of names, are fixed.
"""

CHILD: Final = object()
"""Stands in `Aux.values` where the attribute is a child."""


class Rule(enum.IntEnum):
    """Where an attribute goes."""

    FIELD = 0  # a child, unexamined
    HASHABLE = 1  # static; must be hashable
    STATIC = 2  # static; lists, dicts and sets by a snapshot, other unhashables by identity
    DYNAMIC = 3  # a child; new classes in it are registered
    BY_VALUE = 4
    BY_VALUE_OR_INT = 5  # as BY_VALUE, but ints are children


class Kind(enum.IntEnum):
    """What a backend may remember about a type for as long as the type lives."""

    ASK = 0  # nothing: someone may yet register it
    ARRAY = 1
    NUMBER = 2  # a NumPy scalar
    NODE = 3
    IDENTITY = 4  # static, and equal only to itself
    VALUE = 5  # static, immutable, and compared by C code


class Found:
    """Bits that say what a value and its containers hold. `None` sets no bit."""

    TRACED: Final = 1
    UNSEEN: Final = 2  # an instance of a class that could be registered, but is not
    INT: Final = 4
    OTHER: Final = 8


def is_child(rule: Rule, found: int) -> bool:
    """The split, for the rules that look at the value."""
    return (
        bool(found & Found.TRACED)
        or rule is Rule.DYNAMIC
        or (rule is Rule.BY_VALUE_OR_INT and found == Found.INT)
    )


class Layout(Protocol):
    """The attributes that an instance keeps, in leaf order. One object per attribute set."""

    @property
    def cls(self) -> type: ...
    @property
    def names(self) -> tuple[Any, ...]: ...
    @property
    def rules(self) -> tuple[Rule, ...]: ...
    @property
    def keys(self) -> tuple[Any, ...]: ...


class Reading(NamedTuple):
    """How to get to the layout from `stored`: the filled slots' descriptors, then dict keys."""

    layout: Layout
    positions: tuple[int, ...]  # for each name of the layout, its index in `stored`
    record: int  # the index of RECORD in `stored`, or -1


class Aux(Protocol):
    """A node's aux data. Equal ones are the same object."""

    @property
    def layout(self) -> Layout: ...
    @property
    def values(self) -> tuple[Any, ...]: ...


class Buffer(NamedTuple):
    """A vector that a plan fills from host scalars. Entries that no leaf fills are undefined."""

    dtype: np.dtype[Any]
    size: int
    leaves: Sequence[int]
    offsets: Sequence[int]


class Plan(Protocol):
    """One tree structure, and where its leaves go."""

    @property
    def key(self) -> int: ...

    def leaves(self, tree: Any, /) -> list[Any] | None:
        """The leaves in JAX's order, or None if the structure is another."""

    def gather(self, tree: Any, /) -> tuple[Any, ...] | None:
        """The buffers, then the passed leaves; None if the tree or a number does not fit."""

    def rebuild(self, leaves: list[Any], /) -> Any:
        """The tree with these leaves."""


class Backend(Protocol):
    def has_instance_dict(self, cls: type, /) -> bool: ...

    def make_layout(
        self,
        cls: type,
        names: tuple[Any, ...],
        rules: tuple[Rule, ...],
        keys: tuple[Any, ...],
        slots: tuple[Any, ...],
        after: Callable[[Any], None] | None,
        /,
    ) -> Layout:
        """`slots` has a descriptor or None for each name. `after` sees each rebuilt instance."""

    def declare(
        self,
        cls: type,
        slots: tuple[Any, ...],
        readings: dict[tuple[Any, ...], Reading],
        read: Callable[[tuple[Any, ...]], Reading],
        /,
    ) -> None:
        """Start, or start afresh, to handle `cls`. `read` is called when `readings` misses."""

    def flatten(self, obj: Any, /) -> tuple[Sequence[Any], Aux]: ...
    def flatten_with_keys(self, obj: Any, /) -> tuple[Sequence[tuple[Any, Any]], Aux]: ...
    def unflatten(self, aux: Any, children: Iterable[Any], /) -> Any: ...

    def make_aux(self, layout: Layout, values: tuple[Any, ...], /) -> Aux:
        """Validate and intern; `values` has a static value or CHILD for each name."""

    def validate(self, obj: Any, names: tuple[str, ...], /) -> None:
        """Raise unless those of the attributes that exist could be static under HASHABLE."""

    def make_plan(
        self,
        tree: Any,
        x64: bool | None,
        buffers: Sequence[Buffer],
        passed: Sequence[int],
        treedef: Any,
        payload: Any,
        /,
    ) -> Plan:
        """Unless `x64` is None, the types of host scalars count as part of the structure."""

    def dispatch(
        self, plans: dict[int, tuple[Plan, ...]], tree: Any, /
    ) -> tuple[Any, tuple[Any, ...] | None] | None:
        """Walk once, and return the matching plan's payload and what it gathers; None on a miss.

        `plans` is keyed by `Plan.key`. A plan with buffers matches only in the x64 mode it names,
        and not under `jax.disable_jit`.
        """

    @property
    def Caller(self) -> Any:
        """A base class whose instances dispatch their arguments.

        It is made with `plans` or None, and the numbers and sorted names of the static arguments.
        Those count as None in the structure, and go to the plan's payload before what it gathers.
        A backend may leave any call to `_call_in_full(args, kwargs)`, and must if it finds no plan.
        On an error, `_explain(error, args, kwargs)` may raise a better one.
        """
