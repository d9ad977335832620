"""The twin's flatten, which splits an instance into its children and its aux data.

The usual instance takes a few dict lookups. Its type gives a `NodeClass`, the names that it stores
give a `Splitter`, the types of its values give a `Split`, and its static values give the aux data.
An instance with derived attributes must also be among the proofs, as `Backend.note_proof` says.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sapwood._backend import callbacks
from sapwood._backend.interface import CHILD, AttributeOrder, FindOrder, Hooks
from sapwood._backend.pure.rebuilding import (
    Aux,
    ReadAgain,
    harmless_types,
    intern,
    is_plainly_traced,
    recent_aux,
    remember_aux,
    traced_types,
)
from sapwood._rules import classes, contents, introspection, leaves, limits
from sapwood._rules.limits import has_room_for, watch_descent
from sapwood._rules.split import AdmitValue, decide, pins_in_class, pins_of
from sapwood._tables import remember

_ROOM_TO_KEEP = 800  # These are levels of recursion.
_MOST_SPLITS = 256
_MOST_PROOFS = 1 << 18
_DEEPEST = 4
_MOST_BYTES = 1 << 16
_LONGEST_TEXT_IN_TOKEN = 256

# The twin cannot tell how deep JAX has gone, so it looks for a cycle on about one flatten in
# sixteen. The pattern is irregular, so that no cycle, whatever its length, can keep step with it.
is_time_to_watch = itertools.cycle([n * n % 251 < 16 for n in range(251)]).__next__


def restore_recursion_budget() -> None:
    """Give back what earlier errors have lost, as `csrc/descent.h` explains, once room is short.

    Python itself has no way to do that, and some 30 refused cycles would leave the thread unusable.
    """
    for _ in range(_ROOM_TO_KEEP):
        if has_room_for(_ROOM_TO_KEEP):
            break
        import ctypes  # Few processes ever get here.

        ctypes.pythonapi.Py_LeaveRecursiveCall()


_are_numbers = frozenset({float, int, bool, complex, np.float64, type(None)}).issuperset
_proven: set[Any] = set()


def _token(values: Any, depth: int, by_address: list[Any]) -> tuple[Any, ...]:
    if _are_numbers(map(type, values)):
        return tuple(values)
    return tuple([_token_of_one(value, depth, by_address) for value in values])


def _token_of_one(value: Any, depth: int, by_address: list[Any]) -> Any:
    cls = type(value)
    if cls in (str, bytes):
        return value if len(value) <= _LONGEST_TEXT_IN_TOKEN else hash(value)
    if value is None or leaves.is_host_scalar(value):
        return value
    if cls is np.ndarray:
        return value.shape, hash(value.flat[:: value.nbytes // _MOST_BYTES + 1].tobytes())
    if isinstance(value, dict):
        items = [*value, *value.values()]
    elif isinstance(value, tuple | list):
        items = list(value)
    elif cls in classes.registered:
        items = list(introspection.stored_attributes(value).values())
    else:
        by_address.append(value)
        return object, id(value)
    return id(cls), depth == _DEEPEST or _token(items, depth + 1, by_address)


def is_proven(watch: object, values: tuple[Any, ...]) -> bool:
    return (watch, _token(values, 0, [])) in _proven


def note_proof(watch: object, values: tuple[Any, ...], /) -> tuple[Any, list[Any]]:
    if len(_proven) >= _MOST_PROOFS:
        _proven.clear()
    by_address: list[Any] = []
    token = watch, _token(values, 0, by_address)
    _proven.add(token)
    return token, by_address


def forget_proof(token: Any, /) -> None:
    _proven.discard(token)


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

    def aux(self, stored: tuple[Any, ...], owner: object, admit_instance: Any) -> Aux:
        values = tuple([CHILD if traced else stored[position] for position, traced in self.rows])
        return intern(self.layout, values, owner, admit_instance)


class Splitter:
    """Splits the instances that have one attribute set."""

    def __init__(self, order: AttributeOrder, admit_value: AdmitValue) -> None:
        layout: Any = order.layout
        self.order, self.admit_value = order, admit_value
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
                decision = decide(role, stored[at], self.admit_value, obj, name, traced_names, pins)
            except contents.TooDeep:
                raise limits.nesting_error(layout.cls, name, stored[at], obj) from None
            are_traced.append(decision.is_traced)
        if max(len(self.by_decisions), len(self.by_types)) >= _MOST_SPLITS:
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
                decide(role, stored[at], self.admit_value, obj, name)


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
        return remember(
            self.splitters, names, Splitter(order, self.hooks.admit_value), _MOST_SPLITS
        )


node_classes: dict[type, NodeClass] = {}


def declare(cls: type, slots: Any, find_order: FindOrder, hooks: Hooks, /) -> None:
    node_classes[cls] = NodeClass(cls, slots, find_order, hooks)
    traced_types.add(cls)


_can_be_a_key, _are_known_types = leaves.NON_FLOAT_ATOMS.issuperset, harmless_types.issuperset


def flatten(obj: Any, /) -> tuple[tuple[Any, ...], Aux]:
    try:
        node_class = node_classes[type(obj)]
    except KeyError:
        classes.await_registration()
        if type(obj) not in node_classes:
            raise callbacks.undeclared_error(obj) from None
        node_class = node_classes[type(obj)]
    try:
        # This is a copy, so that names and values agree even if another thread edits the instance.
        if dict_of := node_class.only_dict_of:
            attributes = dict.copy(dict_of(obj))
        else:
            attributes = introspection.read_attributes(obj, node_class.slots, node_class.descriptor)
        names, stored = tuple(attributes), tuple(attributes.values())
        splitter = node_class.splitters.get(names) or node_class.new_splitter(names, obj)
        if splitter is None:
            return flatten(obj)
        watch = splitter.watch
        if watch and not (is_proven(watch, splitter.watched(stored)) or watch.prove(obj)):
            return flatten(obj)
        split = splitter.fixed
        key: tuple[Any, ...] = ()  # It stays empty if the static values are unfit for `recent_aux`.
        if (
            not split
            and not (node_class.pins_by_id and id(obj) in node_class.pins_by_id)
            and (split := splitter.by_types.get((*map(type, stored),)))
        ):
            key, are_plain = (split, split.statics(stored)), True
        else:
            split, are_plain = split or splitter.split(obj, stored), False
            statics = split.statics(stored)
            types = (*map(type, statics),)
            if _can_be_a_key(types):
                key = (split, types, statics)  # The types come first, so that 1 never meets True.
        aux = recent_aux.get(key) or remember_aux(
            key, split.aux(stored, obj, node_class.hooks.admit_instance)
        )
        children = split.children(stored)
        if not (are_plain or _are_known_types(map(type, children))):
            if splitter.fixed:
                splitter.look_at_children(obj, stored)
            aux = node_class.hooks.keep_order(aux, children)  # type: ignore[assignment]
        if is_time_to_watch():
            watch_descent(obj, children)
    except ReadAgain:
        return flatten(obj)
    except BaseException:
        restore_recursion_budget()
        raise
    return children, aux


def flatten_with_keys(obj: Any, /) -> tuple[tuple[tuple[Any, Any], ...], Aux]:
    children, aux = flatten(obj)
    return tuple(zip(aux.child_keys, children, strict=True)), aux
