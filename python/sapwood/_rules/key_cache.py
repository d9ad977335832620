"""Remembers the keys of static settings objects, which are slow to work out on every flatten.

It serves `static_keys`, for frozen dataclasses and partials that hold only immutable values. Even
those can be edited by force, so each use checks that they still hold the very same objects.
"""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

from sapwood._by_id import forget_with
from sapwood._rules import classes, closures, introspection, leaves
from sapwood._rules.scanning import TypeCategory, category_of

_MOST_VALUES = 256
_IMMUTABLE = (TypeCategory.STATIC_BY_IDENTITY, TypeCategory.STATIC_BY_VALUE)


class Snapshots(list[tuple[Any, tuple[Any, ...]]]):
    """Each holder in a value, with its fields. `csrc/recent_aux.cpp` checks these too.

    The value itself comes first. It must be free to die, so a weak reference stands for it.
    """


keys_by_id: dict[int, tuple[tuple[Any, ...], Snapshots]] = {}


def _fields(holder: Any) -> tuple[Any, ...]:
    """The objects that a holder refers to. This runs at each use, so it takes the shortest way."""
    if type(holder) is functools.partial:
        return holder.func, holder.args, *holder.keywords, *holder.keywords.values()
    stored = holder.__dict__
    return type(holder), *stored, *stored.values()


def _is_holder(value: object) -> bool:
    cls = type(value)
    if cls is functools.partial:
        return True
    has_only_a_dict = bool(cls.__dictoffset__) and not introspection.slot_descriptors(cls)
    return has_only_a_dict and classes.is_value_class(cls)


def _is_immutable(value: object) -> bool:
    if type(value) in leaves.ATOMS or type(value) is complex:
        return True
    return category_of(value) in _IMMUTABLE and not closures.captured_parts(value)


def _snapshots(value: object) -> list[tuple[Any, tuple[Any, ...]]]:
    """Snapshot the fields of `value` and of each dataclass or partial in it, to notice later edits.

    The result is empty if anything else in the value could change.
    """
    snapshots, pending = [], [value]
    for item in pending:  # The list grows as it is read.
        if _is_holder(item):
            snapshots.append((item, _fields(item)))
            pending += snapshots[-1][1]
        elif type(item) in (tuple, frozenset):
            pending += item  # type: ignore[arg-type]
        elif not _is_immutable(item):
            return []
        if len(pending) > _MOST_VALUES:
            return []
    # Hashing comes last, since it would visit a shared holder once for each path to it.
    return snapshots if all(introspection.is_hashable(holder) for holder, _ in snapshots) else []


def recall(value: object) -> tuple[Any, ...] | None:
    """The value's key, if it is known and the value has not been edited since."""
    entry = keys_by_id.get(id(value))
    if entry is None:
        return None
    key, snapshots = entry
    for holder, before in snapshots:
        now = _fields(value if type(holder) is weakref.ref else holder)
        if len(now) != len(before) or not all(map(operator.is_, now, before)):
            keys_by_id.pop(id(value), None)
            return None
    return key


def remember(value: object, make_key: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
    # The snapshots come first, so that an edit made while the key is worked out spoils the entry.
    snapshots = _snapshots(value) if type(value).__weakrefoffset__ and _is_holder(value) else []
    key = make_key()
    if snapshots:
        snapshots[0] = forget_with(value, keys_by_id), snapshots[0][1]
        keys_by_id[id(value)] = key, Snapshots(snapshots)
    return key
