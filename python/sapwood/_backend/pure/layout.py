"""A layout lists the attributes that an instance keeps, in leaf order, each with its role.

`_declare/registry.py` makes one for each class and attribute set. This adds what unflatten needs.
"""

from collections.abc import Callable
from typing import Any

from sapwood._rules import introspection
from sapwood._rules.roles import LOOKS_AT_VALUE, Role


class Layout:
    def __init__(
        self,
        cls: type,
        names: tuple[Any, ...],
        roles: tuple[Role, ...],
        keys: tuple[Any, ...],
        slots: tuple[Any, ...],
        after_rebuild: Callable[[Any], None] | None,
        reduce_aux: Callable[[Any], Any],
    ) -> None:
        self.cls, self.names, self.roles, self.keys = cls, names, roles, keys
        self.after_rebuild, self.reduce_aux = after_rebuild, reduce_aux
        self.on_tracers: Any = None
        self.slots = slots if any(slots) else ()
        self.dict_of: Any = getattr(introspection.dict_descriptor(cls), "__get__", None)
        self.looks_at_values = any(role in LOOKS_AT_VALUE for role in roles)
        self.seen_splits: set[tuple[bool, ...]] = set()
