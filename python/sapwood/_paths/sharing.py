"""Finds the objects that stand at several paths of a model.

With `shared=True`, `Parameters` counts a mutable one's numbers only once, and otherwise warns of
those that would vary apart. `load` keeps each as one object in the copy that it fills.
"""

from collections.abc import Callable

from sapwood._paths.cursor import Cursor
from sapwood._rules import suspects

Repeats = dict[Cursor, Cursor]
"""For each later place of an object, its first place. Places below a later one are not listed."""


def repeats_in(root: Cursor, counts: Callable[[object], bool] = suspects.is_shareable) -> Repeats:
    first_met: dict[int, Cursor] = {}
    repeats: Repeats = {}
    for cursor in root.walk(not_below=repeats):
        if not cursor.is_static and type(cursor.value) is not float and counts(cursor.value):
            first = first_met.setdefault(id(cursor.value), cursor)
            if first is not cursor:
                repeats[cursor] = first
    return repeats


def distinct_leaves(root: Cursor, repeats: Repeats) -> list[Cursor]:
    walk = root.walk(not_below=repeats)
    return [cursor for cursor in walk if not cursor.is_static and cursor.inner is None]
