"""The policy for classes that `register_model` registered."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sapwood._backend import classes
from sapwood._backend.interface import Rule
from sapwood._declare import adapters, hints
from sapwood._declare.roles import CACHED, Option, Role, fields_of, marked_as

_RULES = {"static": Rule.STATIC, "dynamic": Rule.DYNAMIC, "transient": None}


class PlainRoles:
    def __init__(self, cls: type, options: Mapping[str, Option]) -> None:
        self.cls = cls
        self.floats = hints.float_attributes(cls)
        self.fresh = {
            name: make
            for adapter in adapters.active()
            for name, make in adapter.fresh_attributes(cls).items()
        }
        self.after = self.refresh if self.fresh else None
        self.named = {
            field.name: Role(_RULES[option], f"marked {option}")
            for field in (*fields_of(cls), *getattr(cls, "__attrs_attrs__", ()))
            if (option := marked_as(field.metadata))
        }
        self.named |= {name: Role(_RULES[how], f"named in {how}=") for name, how in options.items()}
        self.named |= dict.fromkeys(self.fresh, Role(None, "new for each instance"))

    def refresh(self, obj: object) -> None:
        for name, make in self.fresh.items():
            classes.store(obj, name, make())

    def of(self, name: Any, /) -> Role:
        if name in self.named:
            return self.named[name]
        if classes.is_cached(self.cls, name):
            return CACHED
        return Role(Rule.BY_VALUE_OR_INT if name in self.floats else Rule.BY_VALUE, "")

    def arrange(self, names: Sequence[Any], /) -> Iterable[Any]:
        return names

    def public_name(self, name: Any, /) -> Any:
        return name
