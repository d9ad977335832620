"""Moves a constructor's arguments, and sees which attributes change, for `study`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sapwood._replay import arguments, running, sandbox
from sapwood._replay.arguments import Search, Slot
from sapwood._replay.comparing import ABSENT, Comparison, Kind
from sapwood._replay.running import Path, Run
from sapwood._rules import introspection, leaves, meanings
from sapwood._rules.constructors import literals_in
from sapwood._rules.roles import ClassRules

_FAR = (0.45, 2.3, 0.04, 27.0, -1.0)
"""A number is also multiplied by each of these, to find a rounding or a branch that it decides."""

_MOST_MOVED_FAR = 1000
_MOST_THRESHOLDS = 6
_FARTHEST_THRESHOLD = 1e4


def _differences(first: Run, second: Run) -> dict[Any, dict[Path, Kind]]:
    comparison, found = Comparison((first.scratch, second.scratch)), {}
    for name in first.made | second.made:
        values = first.made.get(name, ABSENT), second.made.get(name, ABSENT)
        if places := comparison.differences(*values):
            found[name] = places
    return found


class Moves:
    """The search must have found a call that works.

    Attributes:
        homes: The attributes that are arguments.
        noise: For each attribute, the places in it that differ although no argument does.
        random: The attributes whose numbers are drawn at random.
        bound: Those that lead back to the instance.
        reshaped: Those that a move has changed in more than their numbers.
        sometimes_float: Those that a move has made a float.
        converts: Whether a far value was stored as another, as by `min(ratio, 1)`.
    """

    def __init__(self, search: Search, rules: ClassRules) -> None:
        self.search, self._rules = search, rules
        self.homes = set(search.arguments.attributes)
        self.reshaped: set[Any] = set()
        self.sometimes_float: set[Any] = set()
        self.converts = False
        again = self._with_other_draws(search.values)
        again = arguments.try_run(search.cls, search.values) if again.error else again
        self.noise = _differences(search.base, again)
        kinds = {name: set(self.noise[name].values()) for name in self.noise.keys() - self.homes}
        self.random = {name for name in kinds if Kind.NUMBERS in kinds[name]}
        self.bound = {name for name in kinds if Kind.OWNER in kinds[name]} - self.random

    def _with_other_draws(self, values: Mapping[str, Any]) -> Run:
        others = running.mapped(values, running.with_other_draws)
        with sandbox.other_draws(self.search.constructor.scopes):
            return arguments.try_run(self.search.cls, others)

    def with_all_moved(self, values: Mapping[str, Any], **others: Any) -> Run:
        moved = running.mapped(values, running.mover(arguments.NEAR))
        return arguments.try_run(self.search.cls, moved | others)

    def changed(self, outcome: Run, before: Run | None = None) -> set[Any]:
        """The attributes that differ from those of another run, apart from noise."""
        changed: set[Any] = set()
        if outcome.error or (before and before.error):
            return changed
        for name, places in _differences(before or self.search.base, outcome).items():
            noise = self.noise.get(name, {})
            found = [(at, kind) for at, kind in places.items() if at not in noise]
            is_transient = self._rules.is_dropped(name) and name not in self._rules.derived
            if all(kind is Kind.OWNER for _, kind in found) or is_transient or name in self.random:
                continue
            changed.add(name)
            if isinstance(outcome.made.get(name), float):
                self.sometimes_float.add(name)
            if any(kind is Kind.FORM or (kind is Kind.WHOLE and at) for at, kind in found):
                self.reshaped.add(name)
        return changed

    def by(self, slot: Slot) -> set[Any]:
        """The attributes that a small move of this argument changes."""
        for _, outcome in self.search.moves(slot):
            return self.changed(outcome)
        made = self.search.base.made
        if slot in self.search.homes and running.has_floats(self.search.value_of(slot)):
            # The constructor takes no other value, so anything might follow this one.
            return {n for n in made if running.has_floats(made[n])} - self.homes - self.random
        return set()

    def by_others_once_moved(self, slot: Slot) -> set[Any]:
        """What the stored arguments change once this one has moved. A zero would hide that."""
        for other, outcome in self.search.moves(slot):
            stored = running.mapped(dict(self.search.kept), running.mover(arguments.NEAR))
            values = {slot.parameter: self.search.value_of(Slot(slot.parameter))}
            values = arguments.with_slot(values | self.search.arguments.values(stored), slot, other)
            return self.changed(arguments.try_run(self.search.cls, values), outcome)
        return set()

    def far(self, slot: Slot, is_size: bool) -> set[Any]:
        """The attributes that change when this argument is taken past a threshold.

        If the size of an array follows the argument, that must not be made to fill the memory.
        """
        changed: set[Any] = set()
        for value in self._far_values(slot, is_size):
            outcome = self.search.run_with(slot, value, True)
            changed |= self.changed(outcome)
            stored = self.search.homes[slot].read(outcome.made)
            self.converts |= not (outcome.error or arguments.is_stored_as_given(value, stored))
        return changed

    def _far_values(self, slot: Slot, is_size: bool) -> Iterator[Any]:
        value = self.search.value_of(slot)
        numbers = {at: x for at, x in running.items_in(value).items() if leaves.is_inexact(x)}
        if type(value) is int and self.search.homes[slot].attribute in self.search.traced:
            numbers = {(): value}
        if not numbers or sum(map(np.size, numbers.values())) > _MOST_MOVED_FAR:
            return
        for factor in _FAR[:2] if is_size else _FAR:
            others = {
                at: x * factor if meanings.meaning_of(x) or np.any(x) else x + factor
                for at, x in numbers.items()
            }
            yield running.with_items(value, others)
        if isinstance(value, int | float) and not is_size:
            methods = introspection.methods_of(self.search.cls)
            builders = (method for name, method in methods if name.endswith("init__"))
            written = {each for builder in builders for each in literals_in(builder)}
            near = [
                each for each in written if abs(each) < _FARTHEST_THRESHOLD * max(abs(value), 1)
            ]
            for each in sorted(near, key=lambda each: (abs(each - value), each))[:_MOST_THRESHOLDS]:
                yield each + (each - value) * 0.01

    def is_filled_in(self, slot: Slot) -> bool:
        """Whether the argument's home follows the other arguments, if this one is left out."""
        cls, name = self.search.cls, self.search.homes[slot].attribute
        values = {n: value for n, value in self.search.values.items() if n != slot.parameter}
        without, default = arguments.try_run(cls, values), arguments.default_of(cls, slot)
        if without.error or arguments.is_stored_as_given(default, without.made.get(name)):
            return False
        again, moved = self._with_other_draws(values), self.with_all_moved(values)
        is_drawn = again.error or name in _differences(without, again)
        return not (is_drawn or moved.error) and name in _differences(without, moved)

    def unlike(self, held: Mapping[Any, Any], outcome: Run) -> set[Any]:
        """What the instance holds that the run did not make, apart from its arguments."""
        agrees = Comparison(digits=0.5).agrees
        names = (outcome.made.keys() & held.keys()) - self.homes - self.noise.keys()
        return {name for name in names if not agrees(held[name], outcome.made[name])}
