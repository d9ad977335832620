"""Says which instances are of one kind, and so share a recipe.

They must have the same attributes and the same settings, since a setting may choose a branch of the
constructor. A rebuild changes no signature, whatever it puts in the leaves.
"""

from collections.abc import Mapping
from typing import Any, Final

from sapwood._replay import running
from sapwood._rules import introspection, leaves, scanning, split, static_keys
from sapwood._rules.constructors import constructor_of
from sapwood._rules.roles import LOOKS_AT_VALUE, TRACED_NAMES, ClassRules, Role, is_keep_marker
from sapwood._rules.scanning import Holds

TRACED: Final = "traced"

Signature = dict[Any, Any]
"""For each attribute, TRACED or what stands for its setting. It keeps no object of the user's."""


def available(obj: object, rules: ClassRules) -> dict[Any, Any]:
    """The attributes that could be arguments. A factory stands for one that is transient."""
    kept = {name: value for name, value in rules.kept(obj).items() if not is_keep_marker(name)}
    for name in rules.told.factories.keys() & constructor_of(rules.cls).parameters.keys():
        kept[name] = rules.told.factories[name]()
    return kept


def _is_traced(role: Role, value: Any) -> bool:
    has_new_part = role in LOOKS_AT_VALUE and scanning.scan(value) & Holds.UNREGISTERED
    return bool(has_new_part) or split.decide(role, value).is_traced


def signature_of(obj: object, rules: ClassRules, kept: Mapping[Any, Any]) -> Signature:
    signature: Signature = {}
    traced_names = introspection.stored_attributes(obj).get(TRACED_NAMES, ())
    for name, value in kept.items():
        is_traced = type(value) is float or name in traced_names
        if not running.is_empty(value) and (is_traced or _is_traced(rules.role_of(name), value)):
            signature[name] = TRACED
        elif isinstance(value, int):
            signature[name] = id(type(value)), int(value)
        else:
            key = value if type(value) in leaves.ATOMS else static_keys.key_if_any(value)
            signature[name] = id(type(value)), hash(key)
    return signature


def without_settings(signature: Signature) -> tuple[Any, ...]:
    """What instances have in common that differ only in the values of their settings."""
    return tuple((name, each if each is TRACED else each[0]) for name, each in signature.items())
