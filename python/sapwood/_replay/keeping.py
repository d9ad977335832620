"""Lets one instance keep, as leaves or settings, attributes that its class derives or refuses.

Stored data needs this. What is derived now was a leaf in the release that stored it, so a fit may
have moved it, and that value must not be lost. A given optional argument and a search's sample
are kept in the same way.
"""

from collections.abc import Iterable
from typing import Any, Final

from sapwood._by_id import forget_with
from sapwood._rules import classes, introspection
from sapwood._rules.roles import keep_marker

AS_BUILT: Final = "as built"
"""A marker with this value keeps an attribute only for as long as no argument is to change."""

_stored: dict[int, object] = {}
"""These instances, by id, come from stored data and have yet to be proven."""


def note_stored(obj: object) -> None:
    """If this instance turns out to differ from a replay, it keeps its values."""
    if type(obj).__weakrefoffset__ and type(obj).__dictoffset__:
        _stored[id(obj)] = forget_with(obj, _stored)


def was_stored(obj: object) -> bool:
    return id(obj) in _stored


def forget(obj: object) -> None:
    _stored.pop(id(obj), None)


def keep(obj: object, names: Iterable[str], marker: object = True) -> None:
    for name in sorted(names):
        introspection.store(obj, keep_marker(name), marker)
    classes.findings_of(type(obj)).version += 1  # Whoever is reading the instance must start again.


def kept_as_built(obj: object) -> dict[str, Any]:
    """The attributes with such a marker, unless an option has since said what they are."""
    stored = introspection.stored_attributes(obj)
    names = sorted(classes.rules_of(type(obj)).learnt.intersection(stored))
    return {name: stored[name] for name in names if stored.get(keep_marker(name)) == AS_BUILT}
