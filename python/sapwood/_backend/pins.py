"""Values that stay static on one instance, though their type would make them children.

A fitting library pins what its model fixes. The pins live beside the instance, not in it, because
such libraries compare and copy their instances' `__dict__`. A pin holds only while the attribute
keeps the pinned value; after that the attribute is traced.
"""

import weakref
from typing import Any

from sapwood._backend.statics import same_static
from sapwood._backend.values import forget_with

by_id: dict[int, dict[Any, Any]] = {}
_watchers: dict[int, weakref.ref[Any]] = {}


def pin(obj: object, pinned: dict[Any, Any]) -> None:
    """Replace the instance's pins. `pinned` is shared, and must not change afterwards."""
    _watchers[id(obj)] = forget_with(obj, by_id, _watchers)
    by_id[id(obj)] = pinned


def holds(pinned: dict[Any, Any], name: object, value: object) -> bool:
    return name in pinned and (pinned[name] is value or same_static(pinned[name], value))
