"""Finds where an instance stores each of its constructor's arguments, by trying.

An attribute with a parameter's name is the first guess. An argument that is not stored takes its
default, or a made-up value if it has none. Each argument is then given another value, and its
*home* is the attribute that follows it unchanged.
"""

import itertools
from collections.abc import Iterator, Mapping
from inspect import Parameter
from typing import Any, NamedTuple

import jax
import numpy as np

from sapwood._replay import running, sandbox
from sapwood._replay.comparing import ABSENT, Comparison, is_stored_as_given
from sapwood._replay.running import NEAR, Run, try_run
from sapwood._rules import classes, contents, introspection, leaves
from sapwood._rules.constructors import KEYWORDS, constructor_of

_MOST_GUESSES = 300
_LONGEST_SPLIT = 8


class Slot(NamedTuple):
    """An argument, or one item of an argument that is a tuple."""

    parameter: str
    item: int | None = None


class Home(NamedTuple):
    """An attribute, or one item or attribute of what it holds."""

    attribute: Any
    key: Any = ABSENT

    def read(self, stored: Mapping[Any, Any]) -> Any:
        value = stored.get(self.attribute, ABSENT)
        return value if self.key is ABSENT else _inside(value, any_size=True).get(self.key, ABSENT)


def _inside(value: Any, any_size: bool = False) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple | list) or (leaves.is_array(value) and value.ndim == 1):
        return dict(enumerate(value)) if any_size or len(value) <= _LONGEST_SPLIT else {}
    return introspection.stored_attributes(value) if classes.is_part(value) else {}


def _with_slot(values: Mapping[str, Any], slot: Slot, value: Any) -> dict[str, Any]:
    if slot.item is not None:
        items = list(values[slot.parameter])
        items[slot.item] = value
        value = items if type(values[slot.parameter]) is list else tuple(items)
    return {**values, slot.parameter: value}


class Arguments(NamedTuple):
    """How to call the constructor for an instance."""

    homes: dict[Slot, Home]  # This says where each stored argument is.
    made_up: dict[str, Any]  # This has a value for each required argument that is not stored.

    @property
    def attributes(self) -> list[Any]:
        return list(dict.fromkeys(home.attribute for home in self.homes.values()))

    def values(self, stored: Mapping[Any, Any]) -> dict[str, Any]:
        values = dict(self.made_up)
        for slot, home in self.homes.items():
            if (value := home.read(stored)) is ABSENT:
                continue
            if slot.item is None:
                values[slot.parameter] = value
            else:
                values = _with_slot(values, slot, value)
        return values


def by_name(cls: type, stored: Mapping[Any, Any]) -> dict[Slot, Home]:
    """The first guess: an attribute has the name of its parameter, perhaps after an underscore."""
    constructor = constructor_of(cls)
    return {
        Slot(name): Home(name if name in stored else f"_{name}")
        for name in constructor.parameters | constructor.inherited
        if name in stored or f"_{name}" in stored
    }


def default_of(cls: type, slot: Slot) -> Any:
    constructor = constructor_of(cls)
    parameter = (constructor.inherited | constructor.parameters).get(slot.parameter)
    return ABSENT if not parameter or parameter.default is Parameter.empty else parameter.default


def _made_up_values(parameter: Parameter, position: int, unclaimed: list[Any]) -> list[Any]:
    """The name and the annotation only say what to try first."""
    number, size = 0.7 - 0.043 * (position % 9), 2 + position
    words = f"{parameter.name} {parameter.annotation}".lower()
    generators = []
    if any(word in words for word in ("key", "rng", "random", "generator")):
        generators = [jax.random.key(0), np.random.default_rng(0)]
    numbers = [size, number] if parameter.annotation in (int, "int") else [number, size]
    tuples = [tuple(number - 0.11 * n for n in range(count)) for count in (2, 3, 4)]
    others = [np.array(tuples[1]), *tuples, [size, size + 1], (size, size + 1), "name", np.sin]
    return [*generators, *numbers, *unclaimed[position : position + 1], *unclaimed[:6], *others]


class Search:
    """`kept` has the attributes that a rebuild keeps, and `traced` those of them that JAX gets.

    Attributes:
        base: A replay with the arguments as they were found. It has an error if none worked.
        rejects_own_values: Whether it fails if it is given the attributes that have its names.
        edits_parts: Whether the constructor changes a part that it is given.
    """

    def __init__(self, cls: type, kept: Mapping[Any, Any], traced: set[Any]) -> None:
        self.cls, self.kept, self.traced = cls, kept, traced
        self.constructor = constructor_of(cls)
        self.parameters = self.constructor.parameters | self.constructor.inherited
        self.arguments, self.edits_parts = Arguments({}, {}), False
        self.base, named = self._first_run(), by_name(cls, kept)
        own = {slot for slot in named if slot.parameter in self.constructor.parameters}
        self.rejects_own_values = bool(self.base.error or own - self.homes.keys())
        if self.base.error:
            return
        for slot, home in named.items():
            if slot not in self.homes:
                self._adopt(slot, home)
        for slot in list(self.homes):
            self._confirm(slot)
        for name in self.parameters:
            if Slot(name) not in self.homes and self._unclaimed():
                self._look_for(name)
            takes_the_rest = name == self.constructor.starred and not self.constructor.is_open
            if takes_the_rest and Slot(name) in self.homes:  # Its bases' arguments are among those.
                self.parameters = self.constructor.parameters
                break
        if self.constructor.is_open:
            self._look_for_keywords()

    @property
    def homes(self) -> dict[Slot, Home]:
        return self.arguments.homes

    @property
    def values(self) -> dict[str, Any]:
        return self.arguments.values(self.kept)

    def value_of(self, slot: Slot) -> Any:
        """What the constructor now gets for the slot, perhaps as its default."""
        value = self.values.get(slot.parameter, default_of(self.cls, slot))
        return value if slot.item is None else value[slot.item]

    def run_with(self, slot: Slot, value: Any, is_far_fetched: bool = False) -> Run:
        return try_run(self.cls, _with_slot(self._values_for(slot), slot, value), is_far_fetched)

    def run_with_others_moved(self, slot: Slot, value: Any) -> Run:
        """As `run_with`, while the stored arguments are a little different too."""
        values = self._values_for(slot) | self.arguments.values(running.moved(dict(self.kept)))
        return try_run(self.cls, _with_slot(values, slot, value))

    def _values_for(self, slot: Slot) -> dict[str, Any]:
        """The values, with the slot's parameter spelt out even if it takes its default."""
        return self.values | {slot.parameter: self.value_of(Slot(slot.parameter))}

    def _unclaimed(self) -> list[Any]:
        taken = {home.attribute for home in self.homes.values() if home.key is ABSENT}
        return [name for name in self.kept if name not in taken]

    def _first_run(self) -> Run:
        """Find any call that works, with as many arguments by name as it can have."""
        named, own = by_name(self.cls, self.kept), self.constructor.parameters
        required = [n for n, each in self.parameters.items() if self.constructor.is_required(each)]
        choices = [named, *({s: h for s, h in named.items() if s != out} for out in named)]
        choices += [{s: h for s, h in named.items() if s.parameter in required}, {}]
        first, budget = None, _MOST_GUESSES
        own_required = [name for name in required if name in own]
        for homes, needed in itertools.product(choices, (own_required, required)):
            unknown = [name for name in needed if Slot(name) not in homes]
            self.arguments = Arguments(dict(homes), {})
            share = _MOST_GUESSES // 2 if homes is named else _MOST_GUESSES // 20
            for guess in itertools.islice(self._guesses(unknown), share):
                self.arguments = Arguments(dict(homes), guess)
                outcome = try_run(self.cls, self.values, is_far_fetched=bool(unknown))
                first, budget = first or outcome, budget - 1
                if not outcome.error:
                    return outcome
                if not budget or (isinstance(outcome.error, sandbox.Stopped) and not unknown):
                    return first
        assert first
        return first

    def _guesses(self, unknown: list[str]) -> Iterator[dict[str, Any]]:
        unclaimed = [self.kept[name] for name in self._unclaimed()]
        parameters = enumerate(self.parameters[name] for name in unknown)
        options = [_made_up_values(each, at, unclaimed) for at, each in parameters]
        # Most constructors take arguments of one kind, apart from a random key or a generator.
        sources = (0, 1) if any(leaves.is_array(each[0]) for each in options) else (0,)
        alike = [
            [each[source if leaves.is_array(each[0]) else kind] for each in options]
            for kind, source in itertools.product(range(3), sources)
        ]
        for guess in itertools.chain(alike if unknown else (), itertools.product(*options)):
            yield dict(zip(unknown, guess, strict=True))

    def _adopt(self, slot: Slot, home: Home) -> bool:
        """Pass the instance's own value for the slot from now on, if the constructor keeps it."""
        outcome = self.run_with(slot, value := home.read(self.kept))
        if outcome.error or not is_stored_as_given(value, home.read(outcome.made)):
            return False
        if slot.item is None:
            self.arguments.made_up.pop(slot.parameter, None)
        else:
            self.arguments.made_up[slot.parameter] = self.value_of(Slot(slot.parameter))
        self.homes[slot], self.base = home, outcome
        return True

    def moves(self, slot: Slot) -> Iterator[tuple[Any, Run]]:
        """Runs that work with the slot's numbers moved, each with the moved value."""
        value, home = self.value_of(slot), self.homes.get(slot)
        name = slot.parameter
        is_float = self.constructor.is_float(name) or name in self.arguments.made_up
        is_traced = home.attribute in self.traced if home else is_float
        moves_ints = is_traced and not running.has_floats(value)
        sizes = NEAR, -NEAR, 1e-3
        moved = [running.mapped(value, running.mover(size, moves_ints)) for size in sizes]
        if isinstance(value, tuple | list) or np.ndim(value if leaves.is_array(value) else 0):
            moved.append(value[::-1])  # Shares that must add up to one still do.
        for other in moved:
            is_other = not Comparison().agrees(value, other)
            if is_other and not (run := self.run_with(slot, other)).error:
                yield other, run

    def _confirm(self, slot: Slot) -> None:
        """A conversion may leave the present numbers alone, as one of 0 degrees to radians does."""
        home, value = self.homes[slot], self.value_of(slot)
        for given, outcome in [(value, self.base), *itertools.islice(self.moves(slot), 1)]:
            made = home.read(outcome.made)
            if is_stored_as_given(given, made):
                continue
            is_edited = made is outcome.given.get(slot.parameter) and running.has_floats(given)
            if is_edited and any(map(classes.is_part, contents.innermost_items(given))):
                self.edits_parts = True
                continue
            del self.homes[slot]
            outcome = try_run(self.cls, self.values)
            if outcome.error:
                self.arguments.made_up[slot.parameter] = value
            else:
                self.base = outcome
            return

    def _look_for(self, name: str) -> None:
        slot = Slot(name)
        value = self.value_of(slot)
        if any(self._follows(slot, other, outcome) for other, outcome in self._others(slot)):
            return
        if type(value) in (tuple, list) and len(value) <= _LONGEST_SPLIT:
            for slot in (Slot(name, index) for index in range(len(value))):
                any(self._follows(slot, *move) for move in itertools.islice(self.moves(slot), 1))

    def _others(self, slot: Slot) -> Iterator[tuple[Any, Run]]:
        """Other values to try for an argument that is not stored under its name."""
        value = self.value_of(slot)
        yield from itertools.islice(self.moves(slot), 1)
        if running.has_floats(value) and slot.parameter not in self.arguments.made_up:
            return
        others: list[Any] = []
        if isinstance(value, int):
            others = [not value if isinstance(value, bool) else value + 1]
        elif value is None or value is ABSENT:
            others = [(0.61, 0.53) if slot.parameter == self.constructor.starred else 0.61]
        made = self.base.made
        held = {name: self.kept[name] for name in self._unclaimed()}
        unlike = (x for n, x in held.items() if not is_stored_as_given(x, made.get(n, ABSENT)))
        others += itertools.islice(unlike, 6)
        for other in others:
            if not (outcome := self.run_with(slot, other, is_far_fetched=True)).error:
                yield other, outcome
        if slot.parameter in self.arguments.made_up:  # It may be the instance's own value already.
            yield value, self.base

    def _follows(self, slot: Slot, other: Any, outcome: Run) -> bool:
        """Adopt the first place that holds the other value, and did not before."""
        namesakes = slot.parameter, f"_{slot.parameter}"
        names = sorted(self._unclaimed(), key=lambda name: name not in namesakes)
        places = [Home(name) for name in names]
        if leaves.is_inexact(other):
            places += [Home(name, key) for name in names for key in _inside(self.kept[name])]
        is_unmoved = outcome is self.base
        if is_unmoved and (leaves.is_numeric(other) or type(other) is str):
            return False
        for home in places:
            is_new = is_unmoved or not is_stored_as_given(other, home.read(self.base.made))
            holds_it = is_stored_as_given(other, home.read(outcome.made))
            if is_new and holds_it and self._is_no_chance(slot, home, other):
                return self._adopt(slot, home)
        return False

    def _is_no_chance(self, slot: Slot, home: Home, other: Any) -> bool:
        """A product equals one factor while the other is 1, and a flag may only tell of a value."""
        before = self.value_of(slot)
        if isinstance(other, bool) and isinstance(before, bool):
            return home.read(self.base.made) is before
        outcome = try_run(self.cls, _with_slot(running.moved(self._values_for(slot)), slot, other))
        is_held = bool(outcome.error) or is_stored_as_given(other, home.read(outcome.made))
        return is_held and home not in self.homes.values()

    def _look_for_keywords(self) -> None:
        """Find the arguments that go through `**kwargs`, one by one or as a dict."""
        for name in self._unclaimed():
            value, made = self.kept[name], self.base.made.get(name, ABSENT)
            if type(value) is dict and type(made) is dict:
                outcome = try_run(self.cls, self.values | {KEYWORDS: {**value, "another": 0.5}})
                is_kept = not outcome.error and "another" in outcome.made.get(name, ())
                if is_kept and self._adopt(Slot(KEYWORDS), Home(name)):
                    continue
            # A keyword may also overwrite what the constructor computes, and is no argument then.
            if made is ABSENT and isinstance(name, str) and name not in self.parameters:
                self._adopt(Slot(name), Home(name))
        for text in self.constructor.keywords:
            if self._unclaimed() and Slot(text) not in self.homes and text not in self.parameters:
                self._look_for(text)
