"""The table of registered classes, what is known of each, and which other classes could join it.

This module only knows and judges. `_declare/registry.py` does the registering, and is the only
writer of `registered`. Registration with JAX is global and permanent, so no entry is ever removed.
"""

import enum
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from sapwood import _compat
from sapwood._rules import adapters, introspection, leaves, roles
from sapwood._rules.roles import ClassFacts, ClassRules, Factory, Option
from sapwood._tables import holding, lockless_cached_property, registry_lock, see_through


class Findings:
    """What replays of a class's constructor have shown. `_replay` writes this, and only adds to it.

    The sets hold names of attributes.

    Attributes:
        derived: Those that follow the arguments in some instance, so that a rebuild drops them.
        caches: The derived ones that a replay only starts afresh.
        optional: The derived ones that an instance may also have been given as an argument.
        computed: Those that a replay can give to an instance that lacks them.
        floats: Those that stand for an argument that is meant to be a float.
        inputs: Those on which a derived attribute may depend.
        unfilled: A dataclass's empty ones, which would split alike if they were filled.
        spared: Those that would be refused, but that a fitting library builds the instances.
        ranks: For each number among the inputs, how many axes it has had in proven instances.
        example: Numbers that the constructor has taken, to stand in for tracers.
        drops_arguments: Whether a replay relies on a default.
        draws: Whether the constructor has been seen to use a global random generator.
        sample_markers: What lets a search's samples keep their values, once one was flattened.
    """

    def __init__(self) -> None:
        self.derived = self.caches = self.optional = self.computed = frozenset[Any]()
        self.floats = self.inputs = self.unfilled = self.spared = frozenset[Any]()
        self.ranks: dict[str, frozenset[int]] = {}
        self.example: dict[tuple[Any, ...], Any] = {}
        self.drops_arguments = self.draws = False
        self.sample_markers: dict[str, str] | None = None
        self.version = 0  # It grows whenever a set does.
        self.recipes: dict[Any, dict[Any, Any]] = {}

    def lacks(self, names: Mapping[str, Iterable[Any]]) -> bool:
        return not all(getattr(self, kind).issuperset(some) for kind, some in names.items())

    def add(self, names: Mapping[str, Iterable[Any]]) -> None:
        for kind, some in names.items():
            setattr(self, kind, getattr(self, kind).union(some))
        self.version += 1

    def add_ranks(self, ranks: Mapping[str, Iterable[int]]) -> bool:
        """The result says whether a number has turned up with another rank than before."""
        is_other = False
        for path, some in ranks.items():
            known = self.ranks.get(path, frozenset())
            if not known.issuperset(some):
                self.ranks[path], is_other = known.union(some), is_other or bool(known)
        return is_other


registered: dict[type, "Registration"] = {}
opaque_classes: set[type] = set()


class Registration:
    """What sapwood has been told about one class."""

    def __init__(self, cls: type, declare_again: Callable[[type], None]) -> None:
        self.cls, self.slots = cls, introspection.slot_descriptors(cls)
        introspection.known_descriptors[cls] = self.slots, introspection.dict_descriptor(cls)
        self.declare_again = declare_again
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
        return roles.make_rules(self.cls, facts_of(self.cls))

    def forget_rules(self) -> None:
        vars(self).pop("rules", None)


def rules_of(cls: type) -> ClassRules:
    """The rules of a class, or those that it would get. This registers nothing."""
    registration = registered.get(cls)
    return registration.rules if registration else roles.make_rules(cls, facts_of(cls))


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
            registered[cls].declare_again(cls)

    if findings.lacks(names):
        see_through(change)


def _registered_bases(cls: type) -> list[Registration]:
    return [registered[base] for base in reversed(cls.__mro__) if base in registered]


def facts_of(cls: type) -> ClassFacts:
    """Options are inherited, and the nearest class wins. What is learnt holds for one class."""
    bases, findings = _registered_bases(cls), findings_of(cls)
    return ClassFacts(
        {name: option for base in bases for name, option in base.own_options.items()},
        {name: factory for base in bases for name, factory in base.own_factories.items()},
        findings.computed,
        findings.derived,
        findings.floats,
    )


def opaque_names_in(owner: type) -> set[str]:
    return {name for base in _registered_bases(owner) for name in base.opaque_names}


@holding(registry_lock)
def await_registration() -> None:
    """Wait for any thread that has told JAX of a class, but has yet to tell the backend."""


def is_named_opaque(cls: type, owner: type = object) -> bool:
    """Whether `opaque=` named the class: in this process, or in one that pickled an `owner`."""
    if cls in registered:
        return False
    if not opaque_classes.isdisjoint(cls.__mro__):
        return True
    names = () if owner is object else opaque_names_in(owner)
    return bool(names) and any(introspection.full_name(base) in names for base in cls.__mro__)


def is_opaque(cls: type, owner: type = object) -> bool:
    return is_named_opaque(cls, owner) or (
        cls not in registered and introspection.is_general_library_class(cls)
    )


@holding(registry_lock)
def is_foreign(cls: type) -> bool:
    """Whether someone else has registered the class with JAX."""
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
    if introspection.is_general_library_class(cls) and not (is_named or cls in registered):
        package = introspection.package_of(cls)
        return f"it belongs to {package}; pass the class itself to register_model"
    if adapters.for_model_type(cls):
        return "it is left to its own library"
    return None


def can_register(cls: type, is_named: bool = False) -> bool:
    return why_not_registrable(cls, is_named) is None


def must_be_named(cls: type) -> bool:
    """Whether a registered class is one that just meeting it would not have registered."""
    return introspection.is_general_library_class(cls) or not (
        cls.__dictoffset__ or roles.is_sapwood_dataclass(cls)
    )


def is_part(value: object) -> bool:
    """Whether the value's class is registered, or would be if the value were met in a model."""
    cls = type(value)
    return cls not in leaves.ATOMS and (cls in registered or can_register(cls))
