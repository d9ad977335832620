"""Recognises a constructor that only stores its arguments, so that its class needs no study.

Names alone cannot show that, since `self.amp = amp * norm(alpha)` has the right ones. So it is run
with a new float for each float, and for each other traced argument an object that is good for
nothing but being stored. That copies no part and no array.
"""

from collections.abc import Mapping
from typing import Any

from sapwood._replay import arguments, running
from sapwood._replay.arguments import Arguments, Home, Slot
from sapwood._replay.comparing import ABSENT
from sapwood._replay.recipe import Recipe
from sapwood._rules.constructors import constructor_of


def _stores(cls: type, homes: Mapping[Slot, Home], values: Mapping[str, Any]) -> bool:
    """Whether the constructor makes just these homes, each with its argument or its default."""
    outcome = arguments.try_run(cls, values)
    expected = {
        home.attribute: outcome.given.get(slot.parameter, arguments.default_of(cls, slot))
        for slot, home in homes.items()
    }
    has_names = not outcome.error and outcome.made.keys() == expected.keys()
    return has_names and all(outcome.made[name] is expected[name] for name in expected)


def recipe_if_plain(cls: type, kept: Mapping[Any, Any], traced: set[Any]) -> Recipe | None:
    named = arguments.by_name(cls, kept)
    others = kept.keys() - {home.attribute for home in named.values()}
    can_be_keywords = constructor_of(cls).is_open and all(type(name) is str for name in others)
    if others and not can_be_keywords:
        return None
    homes = named | {Slot(name): Home(name) for name in kept if name in others}
    move = running.mover(arguments.NEAR)
    marks = {
        name: move(value, ()) if type(value) is float else object() if name in traced else value
        for name, value in kept.items()
    }
    given = Arguments(homes, {})
    if not _stores(cls, homes, given.values(marks)):
        return None
    # What is left out might be computed: a keyword that overwrites, or an argument with a default.
    required = {slot: named[slot] for slot in named if arguments.default_of(cls, slot) is ABSENT}
    if len(required) < len(homes) and not _stores(
        cls, named, Arguments(required, {}).values(marks)
    ):
        return None
    return Recipe(given)
