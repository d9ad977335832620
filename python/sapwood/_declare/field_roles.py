"""The policy for `sapwood.dataclass` classes and their subclasses."""

import dataclasses
import types
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from sapwood._backend import classes, values
from sapwood._backend.interface import Rule
from sapwood._declare.roles import CACHED, Option, Role, fields_of, marked_as
from sapwood._errors import DeclarationError

DECLARATION = "__sapwood__"
"""The class attribute that holds what the decorator was told."""

_RULES = {"static": Rule.HASHABLE, "dynamic": Rule.FIELD, "transient": None}


def is_sapwood_dataclass(cls: type) -> bool:
    return classes.find_in_mro(cls, DECLARATION) is not None


def inherited_options(cls: type) -> tuple[dict[str, Option], bool]:
    """Each marked field's option, and `rerun_post_init`. A marking outlasts a new default."""
    options: dict[str, Option] = {}
    rerun, seen = False, set()
    for base in reversed(cls.__mro__):
        for field in vars(base).get("__dataclass_fields__", {}).values():
            if field not in seen and (option := marked_as(field.metadata)):
                options[field.name] = option
            seen.add(field)
        if declaration := vars(base).get(DECLARATION):
            options |= declaration.options
            rerun |= declaration.rerun_post_init
    return options, rerun


def _is_managed(cls: type, name: str) -> bool:
    """Whether a descriptor, not the instance, decides where the field is stored."""
    found = classes.find_in_mro(cls, name)
    return hasattr(type(found), "__set__") and not isinstance(found, types.MemberDescriptorType)


class FieldRoles:
    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.fields = {field.name: field for field in fields_of(cls)}
        options, rerun = inherited_options(cls)
        self.after = self.rerun_post_init if rerun and hasattr(cls, "__post_init__") else None
        self.fresh: dict[str, Any] = {}
        self.roles = {name: self.decide(field, options) for name, field in self.fields.items()}
        self.kept_names = tuple(n for n, role in self.roles.items() if role.rule is not None)
        self.static_names = tuple(n for n, role in self.roles.items() if role.rule is Rule.HASHABLE)
        self.managed = [name for name in self.fields if _is_managed(cls, name)]
        self.aliases = {f"_{name}": name for name in self.managed if f"_{name}" not in self.fields}

    def decide(self, field: dataclasses.Field[Any], options: dict[str, Option]) -> Role:
        if self.after and not field.init:
            return Role(None, "set by __post_init__")
        option = options.get(field.name, "dynamic")
        return Role(_RULES[option], "field" if option == "dynamic" else f"{option} field")

    def of(self, name: Any, /) -> Role:
        if role := self.roles.get(self.public_name(name)):
            return role
        if classes.is_cached(self.cls, name):
            return CACHED
        if name == "__orig_class__":  # left by calling `Box[int](...)`
            return Role(Rule.STATIC, "type arguments")
        return Role(Rule.FIELD, "undeclared attribute")

    def public_name(self, name: Any, /) -> Any:
        return self.aliases.get(name, name)

    def arrange(self, names: Sequence[Any], /) -> Iterable[Any]:
        rank = {name: index for index, name in enumerate(self.fields)}
        present = set(map(self.public_name, names))
        for name in self.managed:
            rule = self.roles[name].rule
            # A traced value that is stored under some other name still travels, as undeclared.
            travels = name in present or (rule is Rule.FIELD and present - rank.keys())
            if rule is not None and self.fields[name].init and not travels:
                raise DeclarationError(
                    f"{self.cls.__name__}.{name} is managed by a descriptor, and its value is not "
                    f"on the instance, so a rebuild would lose it. Store it as '_{name}'."
                )
        return sorted(names, key=lambda n: (rank.get(self.public_name(n), len(rank)), str(n)))

    def rerun_post_init(self, obj: Any) -> None:
        """Run the hook, but keep placeholders from being rejected or converted by it."""
        given = classes.stored_attributes(obj)
        leaves = jax.tree.leaves(
            [v for name, v in given.items() if self.of(name).rule is Rule.FIELD]
        )
        arrays = sum(map(values.is_array, leaves))
        numbers, ints = sum(map(values.is_number, leaves)), sum(isinstance(x, int) for x in leaves)
        is_data = arrays + numbers + ints == len(leaves) and (arrays or numbers)
        forgiven: tuple[type[Exception], ...] = (Exception,)
        if is_data:  # jax.export and `annotate` put a bare 0.0 where an array belongs
            forgiven = () if arrays else (AttributeError, IndexError, TypeError)
        try:
            obj.__post_init__()
        except forgiven:
            is_data = False
        if not is_data:
            for name, value in given.items():
                classes.store(obj, name, value)
