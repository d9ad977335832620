"""Refuses what a transform would lose, although a flatten could accept it.

That is the unit or the mask of an array, and the identity of a part that is a dict's key. None of
this is on the hot path: `look_at_value` is called for a value that `scanning` has marked as
suspect, and for those of the first instance that splits in each way.
"""

from collections.abc import Iterator
from typing import Any

from sapwood import _compat
from sapwood._errors import LeafError, StructureError, type_name
from sapwood._rules import classes, closures, contents, leaves, meanings
from sapwood._steps import attribute


def _holds_numbers(value: object) -> bool:
    return any(map(leaves.is_numeric, contents.everything_below(value)))


def parts_used_as_keys(value: object) -> Iterator[Any]:
    """The parts by which the value's dicts and sets look things up, and that a rebuild unmakes."""
    for item in contents.walk(value, contents.container_items):
        if isinstance(item, dict | set | frozenset):
            for part in contents.parts_as_keys(item):
                if not classes.is_value_class(type(part)) or _holds_numbers(part):
                    yield part


def keyed_by_part_message(part: object) -> str:
    return (
        f"is keyed by a {type_name(part)} of the model. A transform makes new parts, which would "
        "not be found in it. Key it by name or by position, or store each value on its part."
    )


def may_lose_meaning(owner: object, name: object) -> bool:
    """Whether the user has said that the attribute's bare numbers will do."""
    return classes.rules_of(type(owner)).told.options.get(str(name)) == "dynamic"


def look_at_value(owner: object, name: object, value: object) -> None:
    site = attribute(type(owner), name)
    if keys := list(parts_used_as_keys(value)):
        own_parts = closures.traced_parts(owner)
        for part in keys:
            # Only the owner is known here, so any key with parameters may be in the same model.
            is_named = str(name) in classes.rules_of(type(owner)).told.options
            if id(part) in own_parts:
                raise StructureError(f"{site} {keyed_by_part_message(part)}")
            if type(part) in classes.registered and _holds_numbers(part) and not is_named:
                message = keyed_by_part_message(part).replace(" of the", ", which may be in the", 1)
                raise StructureError(
                    f"{site} {message} If the keys are no parts of it, pass dynamic={site!r} or "
                    f"static={site!r} to register_model."
                )
    for item in filter(meanings.would_lose, contents.walk(value, contents.container_items)):
        if not (_compat.is_own_flatten.get() or may_lose_meaning(owner, name)):
            raise LeafError(
                f"{meanings.loss(item, site, 'JAX')} If its bare numbers will do, pass "
                f"dynamic={site!r} to register_model."
            )
