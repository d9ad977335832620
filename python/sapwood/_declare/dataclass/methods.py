"""The methods of a `sapwood.dataclass` that make instances, and take them apart.

They are plain functions that look up the rules of `type(self)`, so one copy serves every class and
its subclasses.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any, cast

import jax

from sapwood._backend import core
from sapwood._declare.dropped import default_of, has_default
from sapwood._errors import OptionError, StructureError, listing, nearest
from sapwood._replay import recipes
from sapwood._rules import classes, introspection
from sapwood._rules.roles import DataclassRules
from sapwood._stable import stable


def dataclass_rules(cls: type) -> DataclassRules:
    return cast(DataclassRules, classes.rules_of(cls))


@stable("validate")
def validate(obj: object) -> None:
    """Refuse a bad static value where it is given, before JAX is involved."""
    core.validate(obj, dataclass_rules(type(obj)).static_names)


@stable("fill_defaults")
def fill_defaults(obj: object, names: tuple[str, ...]) -> None:
    """Give the fields that a hand-written constructor has left out their defaults."""
    rules = dataclass_rules(type(obj))
    rules.store_class_defaults(obj)
    stored = introspection.stored_attributes(obj)
    for name in names:
        if name not in stored and has_default(rules.fields[name]):
            introspection.store(obj, name, default_of(rules.fields[name]))


def _undeclared(obj: object) -> dict[Any, Any]:
    rules = dataclass_rules(type(obj))
    kept = sorted(rules.kept(obj).items(), key=lambda item: str(item[0]))
    return {name: value for name, value in kept if rules.public_name(name) not in rules.fields}


def _transient_defaults(rules: DataclassRules) -> dict[str, Any]:
    """A cache must not go with the copy, since it describes the old values."""
    return {
        name: default_of(field)
        for name, field in rules.fields.items()
        if field.init and name not in rules.kept_names and has_default(field)
    }


@stable("replace")
def replace(self: Any, /, **changes: Any) -> Any:
    """A copy with some fields changed. The constructor runs, unless it is hand-written."""
    cls = type(self)
    recipes.recipe_for(self)  # What turns out to be derived must not go with the copy.
    rules = dataclass_rules(cls)
    for name in changes.keys() - cls.__dataclass_fields__.keys():
        raise OptionError(f"{cls.__name__} has no field {name!r}.{nearest(name, rules.fields)}")
    if cls.__dataclass_params__.init and introspection.is_generated(cls.__init__):
        new = dataclasses.replace(self, **_transient_defaults(rules) | changes)
        carried = _undeclared(self)
        for name in carried.keys() - _undeclared(new).keys():
            introspection.store(new, name, carried[name])
        return new
    new = introspection.build(cls, rules.kept(self))
    for name, value in changes.items():
        object.__setattr__(new, name, value)
    return _finished(new)


def _finished(obj: object) -> Any:
    validate(obj)
    if after := dataclass_rules(type(obj)).after_rebuild:
        after(obj)
    return obj


@stable("NamedValues")
class NamedValues(tuple[Any, ...]):
    """What `to_tuple` gives when the field list alone cannot tell what each value is."""

    names: tuple[Any, ...]

    @classmethod
    def of(cls, names: tuple[Any, ...], items: Iterable[Any]) -> "NamedValues":
        new = cls(items)
        new.names = names
        return new


jax.tree_util.register_pytree_node(NamedValues, lambda t: (tuple(t), t.names), NamedValues.of)


@stable("to_tuple")
def to_tuple(self: Any) -> tuple[Any, ...]:
    """The fields in order, static ones too, then the undeclared attributes sorted by name."""
    declared = dataclass_rules(type(self)).kept_names
    by_name = {name: getattr(self, name) for name in declared if hasattr(self, name)}
    by_name |= _undeclared(self)
    if tuple(by_name) == declared:
        return tuple(by_name.values())
    return NamedValues.of(tuple(by_name), by_name.values())


@stable("from_tuple")
def from_tuple(cls: type, values: Iterable[Any]) -> Any:
    """The inverse of `to_tuple`. No constructor runs."""
    rules = dataclass_rules(cls)
    names = values.names if isinstance(values, NamedValues) else rules.kept_names
    values = tuple(values)
    if len(values) != len(names):
        raise StructureError(
            f"{cls.__name__}.from_tuple takes {len(names)} values ({listing(names)}), but was "
            f"given {len(values)}. With undeclared attributes, pass the very tuple that to_tuple "
            "returned."
        )
    new: object = object.__new__(cls)
    for name, value in zip(names, values, strict=True):
        (object.__setattr__ if name in rules.managed else introspection.store)(new, name, value)
    return _finished(new)
