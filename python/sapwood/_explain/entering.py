"""Tells of what a call loses on its way into JAX, and that no one instance can see.

`jit`, `vmap` and `pack` see a whole argument, so they can name a unit in a plain container, or an
assignment that will not reach the caller. `jit` looks only when it traces, not at each call.
`check` takes the same `Snapshot`, to undo what its function does to the user's own tree.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sapwood._errors import listing, warn
from sapwood._paths.cursor import Cursor
from sapwood._rules import classes, contents, diagnosis, introspection, leaves
from sapwood._rules.roles import TRACED_NAMES

_ABSENT = object()


def refuse_meanings(cursors: Iterable[Cursor]) -> None:
    for leaf in cursors:
        if leaves.would_lose_meaning(leaf.value):
            members = (each for each in leaf.lineage() if each.parent and each.parent.is_registered)
            member = next(members, None)
            if not (member and diagnosis.may_lose_meaning(member.holder, member.step.name)):
                leaves.require_bare(leaf.value, leaf.label, "JAX")


def _entries(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | dict):
        return dict(enumerate(value) if isinstance(value, list) else value)
    return introspection.stored_attributes(value)


class Snapshot:
    """Remembers what each registered instance, list and dict in some trees holds."""

    def __init__(self, roots: Iterable[Cursor]) -> None:
        self._before = {
            cursor: _entries(cursor.value)
            for root in roots
            for cursor in root.walk()
            if type(cursor.value) in (list, *contents.DICTS)
            or (cursor.is_registered and not cursor.is_static)
        }

    def edits(self) -> Iterator[tuple[Cursor, Any, Any]]:
        """The holder, name and value of each assignment or deletion that a rebuild would keep."""
        for holder, before in self._before.items():
            now = _entries(holder.value)
            rules = classes.rules_for(holder.value) if holder.is_registered else None
            for name in before | now:
                value = now.get(name, _ABSENT)
                is_changed = value is not before.get(name, _ABSENT) and name != TRACED_NAMES
                if is_changed and not (rules and rules.is_dropped(name)):
                    yield holder, name, value

    def restore(self) -> None:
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


def call_watched(call: Callable[[], Any], arguments: Iterable[Cursor], name: str) -> Any:
    """Make the call, and warn if it assigns to one of these arguments without returning that."""
    snapshot = Snapshot(arguments)
    result = call()
    edits = list(snapshot.edits())
    returned = list(contents.everything_below(result)) if edits else []
    lost = []
    for holder, key, value in edits:
        # A copy of the holder that has the edit too is as good as the holder.
        alike = (each for each in returned if type(each) is type(holder.value))
        if not any(_entries(each).get(key, _ABSENT) is value for each in alike):
            lost.append(holder.path_to(key))
    if lost:
        warn(
            f"{name} assigns to {listing(lost)}, but under jit it has only a copy of its "
            "argument, so the caller will not see that. Return the changed object, and use "
            "what is returned. For a cache, name the attribute in transient=."
        )
    return result
