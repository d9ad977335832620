"""Keeps a table that is keyed by `id` truthful.

Several modules remember facts about objects that they may neither hash nor add attributes to. An
address is reused as soon as its object dies, so each entry must go when its object does.
"""

import weakref
from typing import Any


def forget_with(obj: object, *tables: dict[int, Any]) -> weakref.ref[Any]:
    """Remove `id(obj)` from the tables when `obj` dies. The caller must keep the result alive."""
    address = id(obj)

    def forget(_: object) -> None:
        for table in tables:
            table.pop(address, None)

    return weakref.ref(obj, forget)
