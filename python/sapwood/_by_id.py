"""Remembers a fact about an object for as long as the object lives.

Several modules keep such facts about objects that they may neither hash nor add attributes to, so
their tables are plain dicts keyed by `id`, which are quick to read. An address is reused as soon as
its object dies, so every entry must be added through `remember`.
"""

import weakref
from typing import Any

_watchers: dict[tuple[int, int], weakref.ref[Any]] = {}


def remember(table: dict[int, Any], obj: object, fact: Any) -> None:
    """Set `table[id(obj)]`, and remove it when `obj` dies. The fact must not keep `obj` alive."""
    address = id(obj)
    key, watchers = (id(table), address), _watchers  # The globals may be gone when Python exits.

    def forget(_: object) -> None:
        table.pop(address, None)
        watchers.pop(key, None)

    watchers[key] = weakref.ref(obj, forget)
    table[address] = fact
