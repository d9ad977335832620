"""Finds out, for `check`, which attributes of an instance its constructor computes.

`suspects` can only guess from the signature. Here the constructor is run on scratch instances, with
the stored arguments and with slightly different ones. What changes with them is proved to be
computed. A constant or a cache stays a guess.
"""

import contextlib
from typing import Any, NamedTuple

from sapwood._rules import classes, introspection, replay, split, suspects
from sapwood._rules.constructors import constructor_of


class Findings(NamedTuple):
    computed: list[str]
    guessed: list[str]
    empty_caches: dict[str, Any]  # These of the guessed start empty, and have this value then.


def _constants(cls: type, kept: dict[Any, Any], made: dict[Any, Any]) -> list[str]:
    """The numbers that no argument moves, where some arguments are not stored under their names."""
    constructor, rules = constructor_of(cls), classes.rules_of(cls)
    unstored = filter(constructor.may_be_numeric, constructor.unstored(kept))
    defaults = {parameter.name: parameter.default for parameter in unstored}
    if not defaults or not all(map(suspects.holds_numbers, defaults.values())):
        return []
    moved = replay.rehearse(cls, replay.nudged(kept | defaults))
    return [
        name
        for name in made.keys() & moved.keys() & kept.keys()
        if rules.is_open(name) and suspects.holds_numbers(made[name])
        if replay.agrees(made[name], moved[name]) and name not in constructor.given(kept)
    ]


def examine(obj: object) -> Findings:
    cls, rules = type(obj), classes.rules_of(type(obj))
    kept, guessed = rules.kept(obj), suspects.not_parameters(obj)
    open_names = [name for name in kept if rules.is_open(name)]
    given = constructor_of(cls).given(kept) if open_names else []
    others = [name for name in open_names if name not in given]
    if not others or not suspects.holds_numbers([kept[name] for name in given]):
        return Findings([], guessed, {})
    made: dict[Any, Any] = {}
    follows: list[str] = []
    with contextlib.suppress(Exception):  # A constructor that cannot be run again proves nothing.
        made, again = replay.rehearse(cls, kept), replay.rehearse(cls, kept)
        decisions = split.decide_all(obj)
        traced = {name: kept[name] for name in given if decisions[name].is_traced}
        moved = replay.rehearse(cls, kept | replay.nudged(traced))
        follows = [
            name
            for name in others
            if name in made.keys() & again.keys() & moved.keys()
            if replay.agrees(made[name], again[name])  # A random start is a parameter of its own.
            if not replay.agrees(made[name], moved[name])
        ]
        guessed += [name for name in _constants(cls, kept, made) if decisions[name].is_traced]
    # An int or a string that is computed is often a size, and meant to stay as it is.
    computed = [n for n in follows if decisions[n].is_traced or not isinstance(kept[n], int | str)]
    guessed = [name for name in others if name in {*guessed, *follows} - {*computed}]
    starts_empty = [n for n in guessed if n in made and suspects.is_empty(made[n])]
    return Findings(computed, guessed, {name: made[name] for name in starts_empty})


def signature_of(obj: object) -> tuple[Any, ...]:
    """This is equal for instances about which `examine` would find the same."""
    stored = introspection.stored_attributes(obj)
    return type(obj), *(
        (name, type(value), suspects.is_empty(value)) for name, value in stored.items()
    )
