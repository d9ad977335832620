"""The table of registered classes, and the rule for which other classes could join it.

This module only knows and judges. `_declare/registry.py` does the registering, and is the only
writer of `registered`. Registration with JAX is global and permanent, so no entry is ever removed.
"""

import enum
import functools
import threading

import jax

from sapwood import _compat
from sapwood._rules import adapters, introspection, leaves, roles
from sapwood._rules.roles import ClassRules, Option

lock = threading.RLock()
"""Whoever registers a class, or changes its options, holds this."""

registered: dict[type, "Registration"] = {}
opaque_classes: set[type] = set()
opaque_names: set[str] = set()
"""These classes are opaque too, but a pickle gave only their names."""


class Registration:
    """What sapwood has been told about one class."""

    def __init__(self, cls: type) -> None:
        self.cls, self.slots = cls, introspection.slot_descriptors(cls)
        self.own_options: dict[str, Option] = {}
        self.is_declared_here = False  # It stays False if a pickle or a flatten brought the class.

    @functools.cached_property
    def rules(self) -> ClassRules:
        """These are made on first use, since a class may be registered before it is complete."""
        if roles.is_sapwood_dataclass(self.cls):
            return roles.DataclassRules(self.cls)
        return roles.PlainRules(self.cls, inherited_options(self.cls))

    def forget_rules(self) -> None:
        vars(self).pop("rules", None)


def rules_of(cls: type) -> ClassRules:
    """The rules of a class, or those that it would get. This registers nothing."""
    return (registered.get(cls) or Registration(cls)).rules


def inherited_options(cls: type) -> dict[str, Option]:
    """The `register_model` options of a class and its bases. The nearest class wins."""
    bases = (registered[base] for base in reversed(cls.__mro__) if base in registered)
    return {name: option for base in bases for name, option in base.own_options.items()}


def await_registration() -> None:
    """Wait for any thread that has told JAX of a class, but has yet to tell the backend."""
    with lock:
        pass


def is_opaque(cls: type) -> bool:
    return cls not in registered and any(
        base in opaque_classes or introspection.full_name(base) in opaque_names
        for base in cls.__mro__
    )


def is_foreign(cls: type) -> bool:
    """Whether someone else has registered the class with JAX."""
    with lock:
        return cls not in registered and _compat.is_node_class(cls)


def is_value_class(cls: type) -> bool:
    """Whether this is a frozen dataclass, so that instances with equal contents are one value."""
    params = getattr(cls, "__dataclass_params__", None)
    return bool(params and params.frozen and params.eq) and not is_opaque(cls)


def why_not_registrable(cls: type) -> str | None:
    """The reason, worded for a message. Leaf types end here, so flatten needs no guard for them."""
    if introspection.is_library_class(cls):
        return "it belongs to the standard library, NumPy, JAX or sapwood"
    if issubclass(cls, (enum.Enum, leaves.Interned, jax.Array, _compat.Tracer)):
        return "it is a leaf type"
    if introspection.has_c_state(cls):
        return "it keeps state in C, which a rebuild would lose"
    if not (cls.__dictoffset__ or roles.is_sapwood_dataclass(cls)):
        return "it has only __slots__; declare it with sapwood.dataclass(slots=True)"
    if is_opaque(cls):
        return "it was named in opaque="
    if adapters.for_model_type(cls):
        return "it is left to its own library"
    return None


def can_register(cls: type) -> bool:
    return why_not_registrable(cls) is None
