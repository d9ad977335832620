"""Lets one instance keep, as leaves or settings, attributes that its class derives or refuses.

Stored data needs this. What is derived now was a leaf in the release that stored it, so a fit may
have moved it, and that value must not be lost.
"""

from collections.abc import Iterable

from sapwood._by_id import forget_with
from sapwood._rules import classes, introspection
from sapwood._rules.roles import keep_marker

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


def keep(obj: object, names: Iterable[str]) -> None:
    for name in sorted(names):
        introspection.store(obj, keep_marker(name), True)
    classes.findings_of(type(obj)).version += 1  # Whoever is reading the instance must start again.
