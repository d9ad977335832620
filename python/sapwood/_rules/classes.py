"""The table of registered classes, and the rule for which other classes could join it.

This module only knows and judges. `_declare/registry.py` does the registering, and is the only
writer of `registered`. Registration with JAX is global and permanent, so no entry is ever removed.
"""

import enum
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from sapwood import _compat
from sapwood._locks import lockless_cached_property, registry_lock, see_through
from sapwood._rules import adapters, introspection, leaves, libraries, roles
from sapwood._rules.findings import Findings
from sapwood._rules.roles import ClassRules, Factory, Option, Told

lock = registry_lock

registered: dict[type, "Registration"] = {}
opaque_classes: set[type] = set()


class Registration:
    """What sapwood has been told about one class."""

    def __init__(self, cls: type, start_afresh: Callable[[type], None]) -> None:
        self.cls, self.slots = cls, introspection.slot_descriptors(cls)
        introspection.known_descriptors[cls] = self.slots, introspection.dict_descriptor(cls)
        self.start_afresh = start_afresh
        """This applies a change in what is known of the class."""
        self.own_options: dict[str, Option] = {}
        self.own_factories: dict[str, Factory] = {}
        self.opaque_names: set[str] = set()
        """These classes are opaque where this class holds them. A pickle gives only names."""
        self.declared_by: object = None
        """This stands for the first `register_model` call that reached the class, if one has."""
        self.is_built_per_sample = False
        """A fitting library runs the constructor for each sample, so nothing on it goes stale."""

    @lockless_cached_property
    def rules(self) -> ClassRules:
        """These are made on first use, since a class may be registered before it is complete."""
        return roles.make_rules(self.cls, told_of(self.cls))

    def forget_rules(self) -> None:
        vars(self).pop("rules", None)


def rules_of(cls: type) -> ClassRules:
    """The rules of a class, or those that it would get. This registers nothing."""
    registration = registered.get(cls)
    return registration.rules if registration else roles.make_rules(cls, told_of(cls))


def rules_for(obj: object) -> ClassRules:
    """As `rules_of`, for an instance that may keep what its class derives."""
    return rules_of(type(obj)).for_instance(obj)


_findings: weakref.WeakKeyDictionary[type, Findings] = weakref.WeakKeyDictionary()


def findings_of(cls: type) -> Findings:
    """These are facts about the constructor, so a class may have some before it is registered."""
    return _findings.get(cls) or _findings.setdefault(cls, Findings())


def carried_findings(cls: type) -> dict[str, Any]:
    """What a process that has only seen rebuilt instances must be told. This is a stored format."""
    findings = findings_of(cls)
    computed = sorted(findings.computed | findings.derived)
    ranks = {path: sorted(some) for path, some in sorted(findings.ranks.items())}
    return {"computed": computed, "ranks": ranks} if computed else {}


def adopt_findings(cls: type, carried: Mapping[str, Any]) -> None:
    caches = carried.get("caches", ())
    learn(cls, computed=carried.get("computed", ()), derived=caches, caches=caches)
    findings_of(cls).add_ranks(carried.get("ranks", {}))


def learn(cls: type, **names: Iterable[Any]) -> None:
    """Add to the sets of the class's findings."""
    findings = findings_of(cls)

    def change() -> None:
        findings.add(names)
        if cls in registered:
            registered[cls].start_afresh(cls)

    if findings.lacks(names):
        see_through(change)


def _registered_bases(cls: type) -> list[Registration]:
    return [registered[base] for base in reversed(cls.__mro__) if base in registered]


def told_of(cls: type) -> Told:
    """Options are inherited, and the nearest class wins. What is learnt holds for one class."""
    bases, findings = _registered_bases(cls), findings_of(cls)
    return Told(
        {name: option for base in bases for name, option in base.own_options.items()},
        {name: factory for base in bases for name, factory in base.own_factories.items()},
        findings.computed,
        findings.derived,
        findings.floats,
    )


def opaque_names_in(owner: type) -> set[str]:
    return {name for base in _registered_bases(owner) for name in base.opaque_names}


def await_registration() -> None:
    """Wait for any thread that has told JAX of a class, but has yet to tell the backend."""
    with lock:
        pass


def is_named_opaque(cls: type, owner: type = object) -> bool:
    """Whether `opaque=` named the class: in this process, or in one that pickled an `owner`."""
    if cls in registered:
        return False
    if not opaque_classes.isdisjoint(cls.__mro__):
        return True
    names = () if owner is object else opaque_names_in(owner)
    return bool(names) and any(introspection.full_name(base) in names for base in cls.__mro__)


def is_opaque(cls: type, owner: type = object) -> bool:
    return is_named_opaque(cls, owner) or (cls not in registered and libraries.is_general(cls))


def is_foreign(cls: type) -> bool:
    """Whether someone else has registered the class with JAX."""
    with lock:
        return cls not in registered and _compat.is_node_class(cls)


def is_value_class(cls: type) -> bool:
    """Whether this is a frozen dataclass, so that instances with equal contents are one value."""
    params = getattr(cls, "__dataclass_params__", None)
    return bool(params and params.frozen and params.eq) and not is_opaque(cls)


def why_not_registrable(cls: type, is_named: bool = False) -> str | None:
    """The reason, worded for a message. Leaf types end here, so flatten needs no guard for them.

    A few classes are registered only if the user has named them, and not when they are just met.
    """
    if introspection.is_library_class(cls):
        return "it belongs to the standard library, NumPy, JAX or sapwood"
    if issubclass(cls, (enum.Enum, leaves.Interned, jax.Array)) or _compat.has_jax_type(cls):
        return "it is a leaf type"
    if introspection.has_c_state(cls):
        return "it keeps state in C, which a rebuild would lose"
    if not (cls.__dictoffset__ or roles.is_sapwood_dataclass(cls)):
        if not introspection.field_records(cls):
            return "it has only __slots__; declare it with sapwood.dataclass(slots=True)"
        if not (is_named or _registered_bases(cls)):
            return "it has only __slots__; pass the class itself to register_model"
    if is_named_opaque(cls):
        return "it was named in opaque="
    if libraries.is_general(cls) and not (is_named or cls in registered):
        return f"it belongs to {libraries.package_of(cls)}; pass the class itself to register_model"
    if adapters.for_model_type(cls):
        return "it is left to its own library"
    return None


def can_register(cls: type, is_named: bool = False) -> bool:
    return why_not_registrable(cls, is_named) is None


def must_be_named(cls: type) -> bool:
    """Whether a registered class is one that just meeting it would not have registered."""
    return libraries.is_general(cls) or not (cls.__dictoffset__ or roles.is_sapwood_dataclass(cls))


def is_part(value: object) -> bool:
    """Whether the value's class is registered, or would be if the value were met in a model."""
    cls = type(value)
    return cls not in leaves.ATOMS and (cls in registered or can_register(cls))
