"""Remembers the keys of static settings objects, which are slow to work out on every call.

It takes frozen dataclasses and partials of immutable values. Even those can be edited, so each use
checks that they still hold the very same objects.
"""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from sapwood._backend import captures, classes, values
from sapwood._backend.interface import Kind

_MOST_PARTS = 256
_States = list[tuple[Any, tuple[Any, ...]]]


class _Entry(NamedTuple):
    key: tuple[Any, ...]
    states: _States  # None stands for the value itself, which must be free to die
    watcher: weakref.ref[Any]


_by_id: dict[int, _Entry] = {}


def _state(holder: Any) -> tuple[Any, ...]:
    if type(holder) is functools.partial:
        return holder.func, holder.args, *holder.keywords, *holder.keywords.values()
    stored = holder.__dict__
    return type(holder), *stored, *stored.values()


def _is_holder(value: object) -> bool:
    cls = type(value)
    if cls is functools.partial:
        return True
    has_only_a_dict = cls.__dictoffset__ and not classes.slot_descriptors(cls)
    return bool(has_only_a_dict) and is_frozen_record(cls) and values.is_hashable(value)


def is_frozen_record(cls: type) -> bool:
    """Whether a hashable instance may stand in for any other with the same contents."""
    options = getattr(cls, "__dataclass_params__", None)
    is_frozen = options and options.frozen and options.eq
    return bool(is_frozen) and not values.Newcomers.is_opaque(cls)


def _is_immutable(value: object) -> bool:
    if type(value) in values.ATOMS or type(value) in (float, complex):
        return True
    is_plain = values.kind_of(value) in (Kind.IDENTITY, Kind.VALUE)
    return is_plain and not captures.suspects(value)


def _states(value: object) -> _States:
    """Of the value and each holder inside it. Empty if anything else in it could change."""
    found, pending = [], [value]
    for part in itertools.islice(pending, _MOST_PARTS):  # the list grows as it is read
        if _is_holder(part):
            found.append((part, _state(part)))
            pending += found[-1][1]
        elif type(part) in (tuple, frozenset):
            pending += part  # type: ignore[arg-type]
        elif not _is_immutable(part):
            return []
    return found if len(pending) <= _MOST_PARTS else []


def recall(value: object) -> tuple[Any, ...] | None:
    entry = _by_id.get(id(value))
    if entry is None:
        return None
    for holder, before in entry.states:
        now = _state(value if holder is None else holder)
        if len(now) != len(before) or not all(map(operator.is_, now, before)):
            _by_id.pop(id(value), None)
            return None
    return entry.key


def remember(value: object, make_key: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
    # The states come first, so that an edit made while the key is worked out spoils the entry.
    states = _states(value) if type(value).__weakrefoffset__ and _is_holder(value) else []
    key = make_key()
    if states:
        states[0] = None, states[0][1]
        _by_id[id(value)] = _Entry(key, states, values.forget_with(value, _by_id))
    return key
