"""Reads the instances of one registered class, and remembers how each attribute set was split.

`flatten` finds an instance's `NodeClass` by its type, and then a `Splitter` by the names that the
instance stores. A splitter gives the `Split` that the present values call for.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from sapwood._backend.interface import CHILD, AttributeOrder, FindOrder, Hooks
from sapwood._backend.pure.statics import Aux, intern
from sapwood._backend.pure.types import harmless_types, is_plainly_traced, traced_types
from sapwood._rules import cycles, introspection, leaves
from sapwood._rules.split import Meet, decide, pins_in_class, pins_of

_MOST_KEPT = 256


def _picker(indices: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """This is like `itemgetter`, but its result is a tuple even for one index or none."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


class Split:
    """One way to divide an attribute set into children and static values."""

    def __init__(self, order: AttributeOrder, are_traced: Sequence[bool]) -> None:
        self.layout: Any = order.layout
        self.rows = list(zip(order.positions, are_traced, strict=True))
        self.children = _picker([position for position, traced in self.rows if traced])
        self.statics = _picker([position for position, traced in self.rows if not traced])

    def aux(self, stored: tuple[Any, ...], owner: object, look_over: Any) -> Aux:
        values = tuple([CHILD if traced else stored[position] for position, traced in self.rows])
        return intern(self.layout, values, owner, look_over)


class Splitter:
    """Splits the instances that have one attribute set."""

    def __init__(self, order: AttributeOrder, meet: Meet) -> None:
        layout: Any = order.layout
        self.order, self.meet = order, meet
        self.watch, self.watched = order.watch, _picker(order.watched)
        self.by_decisions: dict[tuple[bool, ...], Split] = {}
        # Each row of types gets a Split of its own, so that a Split in a key tells 1 from True.
        self.by_types: dict[tuple[type, ...], Split] = {}
        self.fixed: Split | None = None
        if not layout.looks_at_values:
            self.fixed = Split(order, [decide(role, None).is_traced for role in layout.roles])

    def split(self, obj: object, stored: tuple[Any, ...]) -> Split:
        layout, positions, names_at, *_ = self.order
        pins, traced_names = pins_of(obj), stored[names_at] if names_at >= 0 else ()
        are_traced = []
        for name, role, at in zip(layout.names, layout.roles, positions, strict=True):
            try:
                decision = decide(role, stored[at], self.meet, obj, name, traced_names, pins)
            except cycles.TooDeep:
                raise cycles.nesting_error(layout.cls, name, stored[at], obj) from None
            are_traced.append(decision.is_traced)
        if max(len(self.by_decisions), len(self.by_types)) >= _MOST_KEPT:
            self.by_decisions, self.by_types = {}, {}
        split = self.by_decisions.get(tuple(are_traced))
        if split is None:
            split = self.by_decisions[tuple(are_traced)] = Split(self.order, are_traced)
        types_decide = not pins and all(
            type(value) in leaves.ATOMS or is_plainly_traced(value) for value in stored
        )
        if types_decide and leaves.NON_FLOAT_ATOMS.issuperset(map(type, split.statics(stored))):
            self.by_types[tuple(map(type, stored))] = Split(self.order, are_traced)
        return split

    def look_at_children(self, obj: object, stored: tuple[Any, ...]) -> None:
        """Where the roles alone decide the split, a field may still hold an array with a unit."""
        layout, positions, *_ = self.order
        for name, role, at in zip(layout.names, layout.roles, positions, strict=True):
            if is_plainly_traced(stored[at]):
                harmless_types.add(type(stored[at]))
            elif type(stored[at]) not in harmless_types:
                decide(role, stored[at], self.meet, obj, name)


class NodeClass:
    def __init__(self, cls: type, slots: Any, find_order: FindOrder, hooks: Hooks) -> None:
        self.slots, self.find_order, self.hooks = slots, find_order, hooks
        self.pins_by_id = pins_in_class(cls)
        self.descriptor = introspection.dict_descriptor(cls)
        # Most instances have only a dict, and this is the quickest way to it.
        self.only_dict_of = self.descriptor.__get__ if self.descriptor and not slots else None
        self.splitters: dict[tuple[Any, ...], Splitter] = {}

    def new_splitter(self, names: tuple[Any, ...], obj: object) -> Splitter | None:
        if (order := self.find_order(names, obj)) is None:
            return None
        if len(self.splitters) >= _MOST_KEPT:
            self.splitters.clear()
        splitter = self.splitters[names] = Splitter(order, self.hooks.meet)
        return splitter


node_classes: dict[type, NodeClass] = {}


def declare(cls: type, slots: Any, find_order: FindOrder, hooks: Hooks, /) -> None:
    node_classes[cls] = NodeClass(cls, slots, find_order, hooks)
    traced_types.add(cls)
