"""What a static callable holds. After a transform it would go on reading the originals."""

import collections
import functools
import itertools
import types
import weakref
from collections.abc import Iterable
from typing import Any

from sapwood._backend import classes, values
from sapwood._backend.interface import Found

_MOST_FOLLOWED = 256  # a closure may hold a whole data set
_UNASSIGNED: list[None] = []  # stands for an empty cell, which may yet hold anything

harmless: dict[int, weakref.ref[Any]] = {}
"""By id, the callables that hold nothing that could be a part of any model."""


def _cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNASSIGNED


def _held_by(value: Any) -> Iterable[object]:
    cls = type(value)
    if cls is types.FunctionType:
        cells = map(_cell_contents, value.__closure__ or ())
        return *cells, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
    if cls is types.MethodType:
        return value.__self__, value.__func__
    if cls in (types.BuiltinMethodType, types.MethodWrapperType):
        return (value.__self__,)
    if cls in weakref.ProxyTypes:
        return (getattr(value.__repr__, "__self__", None),)
    if issubclass(cls, weakref.ref):
        return (value(),)
    if issubclass(cls, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if callable(value) and not issubclass(cls, type) and classes.is_library_class(cls):
        return (getattr(value, "__wrapped__", None),)  # jit, custom_jvp, lru_cache and the like
    return ()


def reachable(start: Iterable[object]) -> list[Any]:
    """These values, and what they lead to through callables, weak references and containers."""
    found: dict[int, object] = {}
    pending = collections.deque(start)
    while pending and len(found) < _MOST_FOLLOWED:
        item = pending.popleft()
        if id(item) not in found and type(item) not in values.ATOMS:
            found[id(item)] = item
            inside = values.container_items(item) or _held_by(item)
            pending += itertools.islice(inside, _MOST_FOLLOWED)
    return list(found.values())


def _could_be_a_part(value: object) -> bool:
    cls = type(value)
    is_editable = cls is list or cls in values.DICTS
    return is_editable or cls in values.declared or values.Newcomers.can_register(cls)


def suspects(value: object) -> list[Any]:
    """What the value captures that could be a part of some model."""
    if id(value) in harmless:
        return []
    found = list(filter(_could_be_a_part, reachable(_held_by(value))))
    is_lasting = type(value) is not functools.partial and callable(value)  # keywords can be edited
    if not found and is_lasting and type(value).__weakrefoffset__:
        harmless[id(value)] = values.forget_with(value, harmless)
    return found


def leads_back(value: object, owner: object) -> bool:
    """Whether the value captures its owner, a part of the owner, or a model around the owner."""
    held = suspects(value)
    return bool(held) and (
        not _traced_parts(owner).isdisjoint(map(id, held))
        or any(id(owner) in _traced_parts(each) for each in held if type(each) in values.declared)
    )


def traced_values(obj: object) -> list[Any]:
    return list(values.declared[type(obj)].possible_children(obj).values())


def _traced_parts(owner: object) -> set[int]:
    """The ids of the owner, and of the parts and containers below it that hold parameters."""
    found, pending = set(), [owner]
    while pending:
        part = pending.pop()
        if id(part) in found:
            continue
        if type(part) in values.declared:
            found.add(id(part))
            pending += traced_values(part)
        elif (items := values.container_items(part)) and values.scan(part, False) & Found.TRACED:
            found.add(id(part))
            pending += items
    return found
