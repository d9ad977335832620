"""Flatten and unflatten."""

import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sapwood._backend import classes, pins, policy, values
from sapwood._backend.interface import CHILD, RECORD, Found, Kind, Reading, Rule, is_child
from sapwood._backend.pure.statics import Aux, intern, picker, recent, remember

_KEPT_READERS = 256
_SUSPECT_REFERENCES = 16
# Irregular, so that a cycle of no length can keep step with it.
_time_to_look = itertools.cycle([n * n % 251 < 16 for n in range(251)]).__next__
_all_atoms = values.ATOMS.issuperset
_new = object.__new__
_pinned = pins.by_id
_traced_types: set[type] = {float}
_all_traced = _traced_types.issuperset


def has_instance_dict(cls: type, /) -> bool:
    return cls.__dictoffset__ != 0


class _Split:
    """One way to divide an attribute set into children and statics."""

    def __init__(self, reading: Reading, goes_to_child: Sequence[bool]) -> None:
        self.layout: Any = reading.layout
        self.rows = list(zip(reading.positions, goes_to_child, strict=True))
        self.children = picker([position for position, child in self.rows if child])
        self.statics = picker([position for position, child in self.rows if not child])

    def aux(self, stored: tuple[Any, ...], owner: object) -> Aux:
        marked = tuple([CHILD if child else stored[position] for position, child in self.rows])
        return intern(self.layout, marked, owner)


class _Reader:
    """Splits the instances that have one attribute set."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.splits: dict[tuple[bool, ...], _Split] = {}
        # One for each row of types, so that it tells 1 from True. Their static values are atoms.
        self.by_types: dict[tuple[type, ...], _Split] = {}
        rules = reading.layout.rules
        by_value = any(rule >= Rule.DYNAMIC for rule in rules)
        self.fixed = None if by_value else _Split(reading, [rule is Rule.FIELD for rule in rules])

    def split(self, obj: object, stored: tuple[Any, ...]) -> _Split:
        reading, layout = self.reading, self.reading.layout
        pinned = pins.by_id.get(id(obj))
        recorded = stored[reading.record] if reading.record >= 0 else ()
        verdicts = []
        for name, rule, position in zip(layout.names, layout.rules, reading.positions, strict=True):
            value = stored[position]
            if rule < Rule.DYNAMIC:
                verdicts.append(rule is Rule.FIELD)
            elif name in recorded:
                verdicts.append(True)
            elif pinned and rule is not Rule.DYNAMIC and pins.holds(pinned, name, value):
                verdicts.append(False)
            else:
                verdicts.append(is_child(rule, _scan(value, True, layout.cls, name, obj)))
        if max(len(self.splits), len(self.by_types)) >= _KEPT_READERS:
            self.splits, self.by_types = {}, {}
        split = self.splits.get(tuple(verdicts))
        if split is None:
            split = self.splits[tuple(verdicts)] = _Split(reading, verdicts)
        is_decided_by_types = all(type(v) in values.ATOMS or _is_always_traced(v) for v in stored)
        if is_decided_by_types and not pinned and _all_atoms(map(type, split.statics(stored))):
            self.by_types[tuple(map(type, stored))] = _Split(reading, verdicts)
        return split


def _is_always_traced(value: object) -> bool:
    """Whether the type alone makes the value a child, and is one that lives for ever anyway."""
    cls = type(value)
    if cls not in _traced_types and values.kind_of(value) in (Kind.ARRAY, Kind.NUMBER):
        _traced_types.add(cls)
    return cls in _traced_types


def _scan(value: object, register: bool, cls: type, name: object, owner: object) -> int:
    try:
        return values.scan(value, register)
    except values.TooDeep:
        raise policy.nesting_error(cls, name, value, owner) from None


class _Node:
    def __init__(
        self, cls: type, slots: tuple[Any, ...], read: Callable[[tuple[Any, ...]], Reading]
    ) -> None:
        self.slots, self.read = slots, read
        descriptor = classes.dict_descriptor(cls)
        self.dict_of: Any = descriptor.__get__ if descriptor else lambda _: {}
        self.readers: dict[tuple[Any, ...], _Reader] = {}

    def with_slots(self, obj: object) -> dict[Any, Any]:
        state = {}
        for slot in self.slots:
            try:
                state[slot] = slot.__get__(obj)
            except AttributeError:
                continue
        state.update(self.dict_of(obj))
        return state

    def new_reader(self, stored: tuple[Any, ...]) -> _Reader:
        if len(self.readers) >= _KEPT_READERS:
            self.readers.clear()
        reader = self.readers[stored] = _Reader(self.read(stored))
        return reader


nodes: dict[type, _Node] = {}


def declare(
    cls: type,
    slots: tuple[Any, ...],
    readings: dict[tuple[Any, ...], Reading],
    read: Callable[[tuple[Any, ...]], Reading],
    /,
) -> None:
    nodes[cls] = _Node(cls, slots, read)
    _traced_types.add(cls)


def _look_for_trouble(obj: object, children: tuple[Any, ...]) -> None:
    """Each lap of a cycle leaves JAX holding one more reference to the child that continues it."""
    policy.check_room(obj)
    for child in children:
        if type(child) is not float and sys.getrefcount(child) > _SUSPECT_REFERENCES:
            is_parent = type(child) in nodes or values.container_items(child)
            if is_parent:
                policy.check_cycle(child)


def flatten(obj: Any, /) -> tuple[tuple[Any, ...], Aux]:
    try:
        node = nodes[type(obj)]
    except KeyError:
        policy.await_registration()
        if type(obj) not in nodes:
            raise policy.undeclared_error(obj) from None
        node = nodes[type(obj)]
    try:
        # A copy, so that names and values agree even if another thread edits the instance.
        state = node.with_slots(obj) if node.slots else dict.copy(node.dict_of(obj))
        names, stored = tuple(state), tuple(state.values())
        reader = node.readers.get(names) or node.new_reader(names)
        split = reader.fixed
        key: tuple[Any, ...] = ()
        if (
            not split
            and id(obj) not in _pinned
            and (split := reader.by_types.get((*map(type, stored),)))
        ):
            key = (split, split.statics(stored))
        else:
            split = split or reader.split(obj, stored)
            statics = split.statics(stored)
            types = (*map(type, statics),)
            if _all_atoms(types):
                key = (split, types, statics)  # the types first, so that 1 never meets True
        aux = recent.get(key) or remember(key, split.aux(stored, obj))
        children = split.children(stored)
        if _time_to_look():
            _look_for_trouble(obj, children)
    except BaseException:
        policy.restore_budget()
        raise
    return children, aux


def flatten_with_keys(obj: Any, /) -> tuple[tuple[tuple[Any, Any], ...], Aux]:
    children, aux = flatten(obj)
    return tuple(zip(aux.child_keys, children, strict=True)), aux


def _to_record(aux: Aux, children: tuple[Any, ...]) -> tuple[Any, ...]:
    """The names of the children that a fresh split would not leave as they are."""
    names = []
    for name, rule, child in zip(aux.child_names, aux.child_rules, children, strict=True):
        if rule >= Rule.DYNAMIC and not _is_always_traced(child):
            found = _scan(child, False, aux.layout.cls, name, None)
            if found & Found.UNSEEN or not is_child(rule, found):
                names.append(name)
    return tuple(names)


def unflatten(aux: Any, children: Iterable[Any], /) -> Any:
    if type(aux) is not Aux:
        raise policy.not_aux_error(aux)
    layout, names, children = aux.layout, aux.child_names, tuple(children)
    if len(children) != len(names):
        raise policy.child_count_error(aux, len(children))
    obj: Any = _new(layout.cls)
    state = layout.dict_of(obj) if aux.is_simple else {}  # type: ignore[misc]
    state.update(aux.template)
    state.update(zip(names, children))  # noqa: B905 - the keyword costs a fifth of this function
    may_move = layout.by_value and not _all_traced(map(type, children))
    if may_move and (recorded := _to_record(aux, children)):
        state[RECORD] = recorded
    if not aux.is_simple:
        _finish(obj, aux, state)
    return obj


def _finish(obj: object, aux: Aux, state: dict[Any, Any]) -> None:
    layout = aux.layout
    for name in aux.copied:
        state[name] = policy.snapshot(state[name])
    for name, slot in zip(layout.names, layout.slots, strict=False):
        if slot is not None:
            slot.__set__(obj, state.pop(name))
    if state:
        nodes[layout.cls].dict_of(obj).update(state)
    if aux.pins:
        pins.pin(obj, aux.pins)
    if layout.after is not None:
        layout.after(obj)
