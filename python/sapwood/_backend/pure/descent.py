"""Notices when JAX's flatten goes round in a cycle, or too deep.

Looking on every call would be slow, so `flatten` looks on about one call in sixteen.
"""

import itertools
import sys
from typing import Any

from sapwood._rules import classes, contents, cycles, recursion_budget

_SUSPECT_REFERENCES = 16

# The pattern is irregular, so that no cycle, whatever its length, can keep step with it.
is_time_to_watch = itertools.cycle([n * n % 251 < 16 for n in range(251)]).__next__


def watch_descent(obj: object, children: tuple[Any, ...]) -> None:
    """Each lap of a cycle leaves JAX holding one more reference to the child that continues it."""
    recursion_budget.check_room(obj)
    for child in children:
        is_suspect = type(child) is not float and sys.getrefcount(child) > _SUSPECT_REFERENCES
        if is_suspect and (type(child) in classes.registered or contents.container_items(child)):
            cycles.check_cycle(child)
