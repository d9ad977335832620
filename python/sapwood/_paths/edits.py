"""Notices what a function assigns to the trees that it is given.

A transform hands its function a rebuilt copy of each argument, so an assignment never reaches the
caller. `jit` warns of that, and `check` undoes what its function does to the user's own tree.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from sapwood._paths.cursor import Cursor
from sapwood._rules import classes, contents, introspection
from sapwood._rules.roles import TRACED_NAMES

_ABSENT = object()


def _entries(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | dict):
        return dict(enumerate(value) if isinstance(value, list) else value)
    return introspection.stored_attributes(value)


class Edit(NamedTuple):
    holder: Cursor
    name: Any
    value: Any

    @property
    def path(self) -> str:
        return self.holder.path_to(self.name)

    def is_in(self, other: object) -> bool:
        """Whether `other` is the edited holder, or a copy of it that has the edit too."""
        is_alike = type(other) is type(self.holder.value)
        return is_alike and _entries(other).get(self.name, _ABSENT) is self.value


class Watch:
    """Remembers what each registered instance, list and dict in some trees holds."""

    def __init__(self, roots: Iterable[Cursor]) -> None:
        self._before = {
            cursor: _entries(cursor.value)
            for root in roots
            for cursor in root.walk()
            if type(cursor.value) in (list, *contents.DICTS)
            or (cursor.is_registered and not cursor.is_static)
        }

    def edits(self) -> Iterator[Edit]:
        """What has been assigned or deleted since, apart from what a rebuild drops anyway."""
        for holder, before in self._before.items():
            now = _entries(holder.value)
            rules = classes.rules_for(holder.value) if holder.is_registered else None
            for name in before | now:
                value = now.get(name, _ABSENT)
                is_changed = value is not before.get(name, _ABSENT) and name != TRACED_NAMES
                if is_changed and not (rules and rules.is_dropped(name)):
                    yield Edit(holder, name, value)

    def undo(self) -> None:
        for holder, before in self._before.items():
            value, now = holder.value, _entries(holder.value)
            if list(now) == list(before) and all(now[name] is before[name] for name in now):
                continue
            if isinstance(value, list):
                value[:] = before.values()
            elif isinstance(value, dict):
                value.clear()
                value.update(before)
            else:
                for name in now:
                    introspection.remove(value, name)
                for name, item in before.items():
                    introspection.store(value, name, item)
