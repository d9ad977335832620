"""Notices, from inside one flatten, that JAX's walk is going round in a cycle or too deep.

JAX tells a node nothing of its ancestors, so this goes by what the walk leaves behind it. Each
backend calls `watch_descent` only now and then.
"""

import sys
from collections.abc import Iterable
from typing import Any

from sapwood._errors import type_name
from sapwood._rules import classes, contents, cycles, recursion_budget

_SUSPECT_REFERENCES = 16


def watch_descent(obj: object, children: Iterable[Any]) -> None:
    """Each lap of a cycle leaves JAX holding one more reference to the child that continues it."""
    if recursion_budget.is_nearly_spent():
        cycles.check_cycle(obj)
        raise cycles.too_deep(f"A {type_name(obj)}")
    for child in children:
        is_suspect = type(child) is not float and sys.getrefcount(child) > _SUSPECT_REFERENCES
        if is_suspect and (type(child) in classes.registered or contents.container_items(child)):
            cycles.check_cycle(child)
