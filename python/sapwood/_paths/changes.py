"""Replaces values in a tree, for `update` and `load`, and rebuilds the nodes above them.

It asks `_rules/split.py` whether each changed attribute is still traced.
"""

from typing import Any

from sapwood import _compat
from sapwood._backend import CHILD, core
from sapwood._declare import registry
from sapwood._paths.cursor import Cursor
from sapwood._paths.sharing import Repeats
from sapwood._replay import recipes
from sapwood._rules import split
from sapwood._rules.roles import LOOKS_AT_VALUE, SPLIT_BY_VALUE, Role


class Changes:
    """They are made to cursors, and never to the tree itself."""

    def __init__(self, repeats: Repeats | None = None) -> None:
        self.repeats = repeats or {}  # Each of these parts is rebuilt once, for all of its places.
        self._made: dict[Cursor, Any] = {}
        self.replaced: set[Cursor] = set()
        self.opened: set[Cursor] = set()  # These have a change somewhere below them.

    def replace(self, cursor: Cursor, value: Any) -> None:
        self.replaced.add(cursor)
        owner = next((p for p in cursor.lineage() if p is not cursor and p.is_registered), None)
        roles = owner.aux.layout.roles if owner and not cursor.is_static else ()
        if owner and any(map(LOOKS_AT_VALUE.__contains__, roles)):
            # Unflatten would take a part of a new class for a placeholder, so register it first.
            member = next(p for p in cursor.lineage() if p.parent is owner)
            registry.admit_value(owner.value, member.step.name, value)
        cursor.hold(value)
        self.opened.update(cursor.lineage())
        self.opened.remove(cursor)

    def result(self, cursor: Cursor) -> Any:
        cursor = self.repeats.get(cursor, cursor)
        if cursor not in self.opened:
            return cursor.value
        if cursor not in self._made:
            self._made[cursor] = self.rebuilt(cursor)
        return self._made[cursor]

    def rebuilt(self, cursor: Cursor) -> Any:
        inner = cursor.inner or []
        new = list(map(self.result, inner))
        if cursor.is_registered:
            return self.registered_node(cursor, inner, new)
        flat = _compat.flatten_one_level(cursor.value)
        count = len(tuple(flat[0])) if flat else 0
        node = cursor.with_children(new[:count])
        for each, value in zip(inner[count:], new[count:], strict=True):
            object.__setattr__(node, str(each.step.name), value)
        return node

    def registered_node(self, cursor: Cursor, inner: list[Cursor], new: list[Any]) -> Any:
        layout, values = cursor.aux.layout, list(cursor.aux.values)
        children = []
        for index, (each, role, value) in enumerate(zip(inner, layout.roles, new, strict=True)):
            is_traced = values[index] is CHILD
            if role in SPLIT_BY_VALUE and (each in self.replaced or each in self.opened):
                is_traced = _is_traced_now(each, role, values[index], value, each in self.replaced)
            values[index] = CHILD if is_traced else value
            if is_traced:
                children.append(value)
        node = core.unflatten(core.make_aux(layout, tuple(values)), children)
        rows = list(zip(layout.names, inner, strict=True))
        replaced = {name for name, each in rows if each in self.replaced}
        if changed := replaced | {name for name, each in rows if each in self.opened}:
            recipes.follow_settings(cursor.value, node, changed, replaced)
        return node


def _is_traced_now(member: Cursor, role: Role, old: Any, new: Any, is_replaced: bool) -> bool:
    """A changed attribute stays what it was, a parameter or a pinned value, if it can."""
    if old is CHILD:
        return not is_replaced or split.is_traced_as_parameter(new)
    if split.needs_pin(role, old):
        return not split.can_pin(new)
    owner = member.holder
    return split.decide(role, new, registry.admit_value, owner, member.step.name).is_traced
