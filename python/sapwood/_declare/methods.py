"""The methods of `sapwood.dataclass` classes that make instances, and take them apart."""

import dataclasses
from collections.abc import Iterable
from typing import Any, cast

import jax

from sapwood._backend import classes, core
from sapwood._declare import registry
from sapwood._declare.field_roles import FieldRoles
from sapwood._declare.roles import default_of, has_default, is_given
from sapwood._errors import OptionError, StructureError, listing, nearest
from sapwood._stable import stable


def roles_of(cls: type) -> FieldRoles:
    return cast(FieldRoles, registry.spec_of(cls).roles)


@stable("validate")
def validate(obj: object) -> None:
    """Refuse a bad static value where it is given, before JAX is involved."""
    core.validate(obj, roles_of(type(obj)).static_names)


@stable("fill_defaults")
def fill_defaults(obj: object, names: tuple[str, ...]) -> None:
    """Store defaults that would otherwise be read from the class, so that they are leaves too."""
    stored = classes.stored_attributes(obj)
    for name in names:
        default = roles_of(type(obj)).fields[name].default
        if name not in stored and is_given(default):
            classes.store(obj, name, default)


def _undeclared(obj: object) -> dict[Any, Any]:
    roles = roles_of(type(obj))
    stored = sorted(classes.stored_attributes(obj).items(), key=lambda item: str(item[0]))
    return {
        name: value
        for name, value in stored
        if roles.public_name(name) not in roles.fields and roles.of(name).rule is not None
    }


def _transient_defaults(roles: FieldRoles) -> dict[str, Any]:
    """A cache must not go with the copy: it describes the old values."""
    return {
        name: default_of(field)
        for name, field in roles.fields.items()
        if field.init and name not in roles.kept_names and has_default(field)
    }


@stable("replace")
def replace(self: Any, /, **changes: Any) -> Any:
    """A copy with some fields changed. The constructor runs, unless it is hand-written."""
    cls = type(self)
    roles = roles_of(cls)
    for name in changes.keys() - cls.__dataclass_fields__.keys():
        raise OptionError(f"{cls.__name__} has no field {name!r}.{nearest(name, roles.fields)}")
    if cls.__dataclass_params__.init and is_generated(cls.__init__):
        new = dataclasses.replace(self, **_transient_defaults(roles) | changes)
        carried = _undeclared(self)
        for name in carried.keys() - _undeclared(new).keys():
            classes.store(new, name, carried[name])
        return new
    new = classes.build(cls, registry.specs[cls].kept(self))
    for name, value in changes.items():
        object.__setattr__(new, name, value)
    return _finished(new)


def _finished(obj: object) -> Any:
    validate(obj)
    if after := roles_of(type(obj)).after:
        after(obj)
    return obj


def is_generated(method: Any) -> bool:
    """Whether the standard library's decorator wrote the method."""
    while hasattr(method, "__wrapped__"):
        method = method.__wrapped__
    code = getattr(method, "__code__", None)
    return code is not None and code.co_qualname.startswith("__create_fn__.")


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
    declared = roles_of(type(self)).kept_names
    found = {name: getattr(self, name) for name in declared if hasattr(self, name)}
    found |= _undeclared(self)
    if tuple(found) == declared:
        return tuple(found.values())
    return NamedValues.of(tuple(found), found.values())


@stable("from_tuple")
def from_tuple(cls: type, values: Iterable[Any]) -> Any:
    """The inverse of `to_tuple`. No constructor runs."""
    roles = roles_of(cls)
    names = values.names if isinstance(values, NamedValues) else roles.kept_names
    values = tuple(values)
    if len(values) != len(names):
        raise StructureError(
            f"{cls.__name__}.from_tuple takes {len(names)} values ({listing(names)}), but was "
            f"given {len(values)}. With undeclared attributes, pass the very tuple that to_tuple "
            "returned."
        )
    new: object = object.__new__(cls)
    for name, value in zip(names, values, strict=True):
        (object.__setattr__ if name in roles.managed else classes.store)(new, name, value)
    return _finished(new)
