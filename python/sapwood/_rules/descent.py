"""Notices, from inside one flatten, that JAX's walk is going round in a cycle or too deep.

JAX tells a node nothing of its ancestors, so this goes by what the walk leaves behind it. Each
backend calls `watch_descent` only now and then.
"""

import functools
import itertools
import sys
from collections.abc import Iterable
from typing import Any

from sapwood._errors import type_name
from sapwood._rules import classes, contents, cycles

_SUSPECT_REFERENCES = 16
_RESERVED_LEVELS = 200  # JAX can descend until the next look, and an error can be worded.
_is_time_to_probe = itertools.cycle([True, False]).__next__


@functools.cache
def _nested_tuple(levels: int) -> Any:
    nested: Any = int
    for _ in range(levels):
        nested = (nested,)
    return nested


def has_room_for(levels: int) -> bool:
    """Whether C code can recurse so much further. `isinstance` does, through nested tuples."""
    try:
        return isinstance(0, _nested_tuple(levels))
    except RecursionError:
        return False


def watch_descent(obj: object, children: Iterable[Any]) -> None:
    """Raise before JAX reaches the recursion limit, which it would not survive."""
    if _is_time_to_probe() and not has_room_for(_RESERVED_LEVELS):
        cycles.check_tree(obj)
        raise cycles.too_deep(f"A {type_name(obj)}")
    # Each lap of a cycle leaves JAX holding one more reference to the child that continues it.
    for child in children:
        is_suspect = type(child) is not float and sys.getrefcount(child) > _SUSPECT_REFERENCES
        if is_suspect and (type(child) in classes.registered or contents.container_items(child)):
            cycles.check_tree(child)
