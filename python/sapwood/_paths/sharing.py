"""Finds the objects that stand at several paths of a model.

`Parameters` counts such a part's numbers only once, and `update` and `load` keep it one object.
"""

import collections
from collections.abc import Callable, Iterable
from typing import Any

from sapwood import _compat
from sapwood._errors import PathError, listing, type_name
from sapwood._paths.cursor import Cursor
from sapwood._rules import classes, contents, introspection, leaves

Repeats = dict[Cursor, Cursor]
"""For each later place of an object, its first place. Places below a later one are not listed."""

Counts = Callable[[object], bool]


def is_mutable_part(value: object) -> bool:
    """Whether the value's identity matters to Python itself. A frozen one is just its numbers."""
    params = getattr(type(value), "__dataclass_params__", None)
    is_open_part = type(value) in classes.registered and not (params and params.frozen)
    return is_open_part or isinstance(value, dict | list)


def is_any_part(value: object) -> bool:
    """Python itself shares equal numbers and tuples, so their identity means nothing."""
    return value is not None and type(value) is not tuple and _compat.is_node(value)


def what_is_joined(shared: bool | None) -> Counts:
    """The parts that are one, by the option `shared=`."""
    return {None: is_mutable_part, True: is_any_part, False: lambda _: False}[shared]


def repeats_in(root: Cursor, counts: Counts = is_mutable_part) -> Repeats:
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


def may_have_repeats(values: object) -> bool:
    """This is much quicker than `repeats_in`, since it flattens none of sapwood's own classes."""
    met: list[int] = []

    def nodes_in(value: object) -> list[object]:
        if type(value) in classes.registered:
            items: Iterable[object] = introspection.stored_attributes(value).values()
        else:
            items = (child for _, child in contents.possible_children(value))
        nodes = [item for item in items if type(item) is not float and _may_hold_parts(item)]
        met.extend(map(id, nodes))
        return nodes

    collections.deque(contents.walk(values, nodes_in), maxlen=0)
    return len(set(met)) < len(met)


def _may_hold_parts(value: Any) -> bool:
    if type(value) is tuple:
        return not leaves.ATOMS.issuperset(map(type, value))
    return type(value) in classes.registered or (
        not leaves.is_plain_data(value) and is_any_part(value)
    )


class Twins:
    """Says which other places a change must reach, so that a shared part stays one."""

    def __init__(self, root: Cursor, shared: bool | None) -> None:
        self._shared, self._places = shared, collections.defaultdict(list)
        counts = what_is_joined(shared)
        for cursor in () if shared is False else root.walk():
            if not cursor.is_static and cursor.inner and counts(cursor.value):
                self._places[id(cursor.value)].append(cursor)

    def _of(self, cursor: Cursor) -> tuple[list[Cursor], list[Cursor]]:
        """The places of the nearest part above the cursor, and those of the cursor in each."""
        steps = []
        for below in cursor.lineage():
            steps.append(below.step.name)
            if below.parent and (places := self._places.get(id(below.parent.value))):
                twins = places
                for name in reversed(steps):
                    twins = [twin for each in twins if (twin := each.named(name))]
                return places, twins
        return [], [cursor]

    def widened(self, matches: list[Cursor], pattern: object) -> dict[Cursor, Cursor]:
        """Every place to change, each with the match whose new value it gets."""
        reached = {cursor: cursor for cursor in matches}
        done: set[Cursor] = set()
        for cursor in matches:
            places, twins = ([], []) if cursor in done else self._of(cursor)
            done.update(twins)
            if self._shared is None and (missed := [each for each in twins if each not in reached]):
                paths = listing(each.path for each in missed)
                raise PathError(
                    f"{pattern!r} names {cursor.path}, but not {paths}, although they are in one "
                    f"{type_name(places[0].value)}. Pass shared=True to change it at every path, "
                    "or shared=False to part it from the others."
                )
            reached |= {twin: cursor for twin in twins if twin not in reached}
        return reached

    def repeats(self) -> Repeats:
        return {later: first for first, *others in self._places.values() for later in others}
