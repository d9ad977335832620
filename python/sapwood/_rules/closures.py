"""Finds out whether a static function leads back to the model that holds it.

A transform rebuilds the model, but a function goes on reading the objects that it captured. If one
of those is a part of the model, gradients would be silently wrong, so `static_keys` refuses it.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

from sapwood._by_id import forget_with
from sapwood._rules import classes, contents, introspection, leaves, scanning

_MOST_FOLLOWED = 256  # A closure may hold a whole data set.

harmless_callables: dict[int, object] = {}
"""These callables, by id, hold nothing that could be a part of any model. The core reads this."""

global_functions: dict[int, object] = {}
"""These are the harmless ones that a module held when they were met, so a cache may keep them."""


def _held_by(value: object) -> list[object]:
    """Containers come last, so that a data set does not hide what stands beside it."""
    inside = contents.container_items(value) or contents.captured_by(value)
    nearest = itertools.islice(inside, _MOST_FOLLOWED)
    held = (item for item in nearest if type(item) not in leaves.NON_FLOAT_ATOMS)
    return sorted(held, key=contents.is_container)


def reachable(start: Iterable[object]) -> list[Any]:
    """These values, and what they lead to through callables, weak references and containers."""
    everything: Iterable[object] = contents.walk(list(start), _held_by)
    return list(itertools.islice(everything, 1, _MOST_FOLLOWED + 1))


def _could_be_a_part(value: object) -> bool:
    cls = type(value)
    return cls is list or cls in contents.DICTS or classes.is_part(value)


def captured_parts(value: object) -> list[Any]:
    """Whatever the value captures that could be a part of some model."""
    if id(value) in harmless_callables:
        return []
    parts = list(filter(_could_be_a_part, reachable(contents.captured_by(value))))
    # A partial is never cleared for good, since its keywords can be edited.
    is_lasting = type(value) is not functools.partial and callable(value)
    if not parts and is_lasting and type(value).__weakrefoffset__:
        harmless_callables[id(value)] = forget_with(value, harmless_callables, global_functions)
        if introspection.is_library_class(type(value)) and introspection.is_global(value):
            global_functions[id(value)] = True
    return parts


def leads_back(value: object, owner: object) -> bool:
    """Whether the value captures its owner, a part of the owner, or a model around the owner."""
    parts = captured_parts(value)
    models = (part for part in parts if type(part) in classes.registered)
    return bool(parts) and (
        not traced_parts(owner).isdisjoint(map(id, parts))
        or any(id(owner) in traced_parts(model) for model in models)
    )


def traced_parts(owner: object) -> set[int]:
    """The ids of the owner, and of the parts and containers below it that hold parameters."""

    def inside(part: object) -> Iterable[object] | None:
        if type(part) in classes.registered or (part is owner and classes.is_part(part)):
            return classes.rules_of(type(part)).possible_children(part).values()
        items = contents.container_items(part)
        return items if items and scanning.holds_parameters(part) else None

    return {id(part) for part in contents.walk(owner, inside) if inside(part) is not None}
