"""Moves each argument of a constructor, and sorts an instance's attributes by what follows.

The result is a `Recipe`. It holds for every instance with the same attributes and settings, and
`proof` then holds each one against it.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from sapwood._errors import first_line, listing
from sapwood._replay import arguments, caches, running, sandbox
from sapwood._replay.arguments import Arguments, Home, Search, Slot
from sapwood._replay.comparing import ABSENT, Comparison, Kind
from sapwood._replay.refusals import Problem
from sapwood._replay.running import Path, Run
from sapwood._rules import classes, contents, introspection, leaves
from sapwood._rules.constructors import constructor_of, literals_in
from sapwood._rules.roles import ClassRules

_FAR = (0.45, 2.3, 0.04, 27.0, -1.0)
"""A number is also multiplied by each of these, to find a rounding or a branch that it decides."""

_MOST_MOVED_FAR = 1000
_MOST_THRESHOLDS = 6


class Recipe:
    """What a study has found. Each set holds names of attributes.

    Attributes:
        arguments: How to call the constructor.
        follows: For each derived attribute, those that move it.
        moving: The derived attributes that change with the numbers, if only at a far branch.
        irregular: Those that change in more than their numbers.
        caches: The derived attributes that a replay starts afresh.
        optional: Those that are also arguments, which the constructor fills in if they are None.
        named: All that `derived=` or `derived=True` can mean here.
        floats: The attributes that stand for arguments that are meant to be floats.
        constants: The numbers that no argument moves.
        tables: The arrays and parts that no argument moves.
        unexplained: All that the constructor makes, and that is neither an argument nor derived.
        noise: For each attribute, the places in it that differ from one run to the next.
        problem: Why such an instance is refused, if it is.
        can_run: Whether the constructor can be replayed.
    """

    def __init__(self, given: Arguments, can_run: bool = True) -> None:
        self.arguments, self.can_run = given, can_run
        self.follows: dict[Any, set[Any]] = {}
        self.may_follow: dict[Any, set[Any]] = {}  # These also count the far branches.
        self.moving: set[Any] = set()
        self.bound: set[Any] = set()  # These lead back to the instance, as its methods do.
        self.random: set[Any] = set()
        self.sometimes_float: set[Any] = set()
        self.irregular: set[Any] = set()
        self.caches: set[Any] = set()
        self.optional: set[Any] = set()
        self.named: set[Any] = set()
        self.floats: set[Any] = set()
        self.constants: set[Any] = set()
        self.tables: set[Any] = set()
        self.unexplained: set[Any] = set()
        self.unfilled: set[Any] = set()  # These are empty, as the constructor left them.
        self.idle: set[Any] = set()  # These are traced arguments that move nothing.
        self.noise: dict[Any, dict[Path, Kind]] = {}
        self.problem: Problem | None = None
        self.edits_parts = self.drops_arguments = False
        self.suits_any_settings = False  # Whether other settings need no look.
        self.example: dict[Path, Any] = {}  # These numbers are known to be valid together.
        self.ways: dict[Any, Any] = {}  # `tracing` and `deriving` keep what they have tried here.


def only_stores(cls: type, kept: Mapping[Any, Any], traced: set[Any]) -> Recipe | None:
    """The recipe of a constructor that stores its arguments and does nothing else, in one run.

    Each traced argument is replaced by a new float, or by an object with which nothing can be done.
    """
    if hasattr(cls, "__del__"):
        return None
    constructor, homes = constructor_of(cls), arguments.by_name(cls, kept)
    if constructor.is_open:
        claimed = {home.attribute for home in homes.values()}
        homes |= {Slot(name): Home(name) for name in kept if name not in claimed}
    given = Arguments(homes, {})
    if len(given.attributes) < len(kept) or not all(isinstance(name, str) for name in kept):
        return None
    move = running.mover(arguments.NEAR)
    marks = {
        name: move(value, ()) if type(value) is float else object() if name in traced else value
        for name, value in kept.items()
    }
    outcome = arguments.try_run(cls, given.values(marks))
    passed = {home.attribute: outcome.given[slot.parameter] for slot, home in homes.items()}
    is_plain = outcome.made.keys() == passed.keys() and all(
        outcome.made[n] is passed[n] for n in passed
    )
    if is_plain and constructor.is_open:  # A keyword might have overwritten a computed attribute.
        named = Arguments(arguments.by_name(cls, kept), {})
        without = arguments.try_run(cls, named.values(marks))
        is_plain = not without.error and len(without.made) == len(named.homes)
    defaults = {slot.parameter: _default_of(cls, slot) for slot in homes}
    if is_plain and any(each is not ABSENT for each in defaults.values()):
        # An argument that is left out might be filled in from the others.
        required = {n: v for n, v in given.values(marks).items() if defaults[n] is ABSENT}
        without = arguments.try_run(cls, required)
        is_plain = not without.error and all(
            without.made.get(name) is without.given.get(slot.parameter, defaults[slot.parameter])
            for slot, (name, _) in homes.items()
        )
    return Recipe(given) if is_plain and not outcome.error else None


def _default_of(cls: type, slot: Slot) -> Any:
    constructor = constructor_of(cls)
    parameter = (constructor.inherited | constructor.parameters).get(slot.parameter)
    return (
        ABSENT if parameter is None or parameter.default is parameter.empty else parameter.default
    )


def _is_plainly_numbers(value: Any) -> bool:
    return any(map(leaves.is_inexact, contents.innermost_items(value)))


class Study:
    """`held` is all that the instance stores, with numbers in the place of any tracers."""

    def __init__(
        self, rules: ClassRules, held: dict[Any, Any], kept: dict[Any, Any], traced: set[Any]
    ) -> None:
        self.cls, self.rules, self.held, self.kept, self.traced = (
            rules.cls,
            rules,
            held,
            kept,
            traced,
        )
        self.made: dict[Any, Any] = {}
        # A scratch instance's finalizer could free what it shares with the real one.
        if hasattr(self.cls, "__del__"):
            self.recipe = Recipe(Arguments({}, {}), can_run=False)
            self._cannot_run(sandbox.Stopped("makes an object with a __del__"))
            return
        self.search = search = Search(self.cls, kept, traced)
        self.recipe = recipe = Recipe(search.arguments, can_run=not search.base.error)
        if search.base.error:
            self._cannot_run(search.base.error)
            return
        self.base, recipe.edits_parts = search.base, search.edits_parts
        self.made = self.base.made
        self.homes = set(search.arguments.attributes)
        self.reshaped: set[Any] = set()
        self.stand_ins: set[Any] = set()
        self._find_noise()
        self.by_stored = {slot: self._moved_by(slot) for slot in search.homes}
        self.by_dropped = dict(self._move_dropped())
        self._follow_stored()
        self._untangle()
        self._find_optional()
        self._sort_the_rest()

    def _refuse(self, names: Iterable[Any], reason: str, is_cache: bool = False) -> None:
        names = [
            name for name in names if self.rules.is_undecided(name) or name in self.rules.derived
        ]
        if names:  # The first reason is given, but the fix must settle them all.
            first = self.recipe.problem or Problem({}, reason, is_cache)
            values = {
                **first.values,
                **{
                    name: (self.made | self.held).get(name)
                    if name not in self.made or type(self.held.get(name)) is not int
                    else self.made[name]
                    for name in names
                },
            }
            self.recipe.problem = first._replace(values=values)

    def _cannot_run(self, error: BaseException) -> None:
        """Without a replay, only attributes that could have come from a stored number are in doubt."""
        self.recipe.arguments = given = Arguments(arguments.by_name(self.cls, self.kept), {})
        others = [name for name in self.held if name not in given.attributes]
        doubtful = [
            n
            for n in others
            if n in self.rules.derived or running.holds(self.held[n], leaves.is_inexact)
        ]
        if isinstance(error, sandbox.Stopped):
            self._refuse(doubtful, f"its constructor {error}, so sapwood will not run it again")
        elif self.rules.derived or any(
            _is_plainly_numbers(self.kept[n]) for n in given.attributes if n in self.traced
        ):
            failure = f"{running.failing_line(self.cls, error)} ({first_line(error)})"
            self._refuse(doubtful, f"its constructor cannot be run again: it fails at {failure}")

    def _differences(self, first: Run, second: Run) -> dict[Any, dict[Path, Kind]]:
        comparison, found = Comparison((first.scratch, second.scratch)), {}
        for name in first.made | second.made:
            values = first.made.get(name, ABSENT), second.made.get(name, ABSENT)
            if places := comparison.differences(*values):
                found[name] = places
        return found

    def _find_noise(self) -> None:
        """Find what is drawn at random, is a serial number, or leads back to the instance."""
        values = running.mapped(self.search.values, running.with_other_draws)
        with sandbox.other_draws(constructor_of(self.cls).scopes):
            again = arguments.try_run(self.cls, values)
        again = arguments.try_run(self.cls, self.search.values) if again.error else again
        noise = self.recipe.noise = self._differences(self.base, again)
        kinds = {name: set(places.values()) for name, places in noise.items()}
        self.random = self.recipe.random = {
            name for name in kinds if Kind.NUMBERS in kinds[name]
        } - self.homes
        self.bound = self.recipe.bound = (
            {name for name in kinds if Kind.OWNER in kinds[name]} - self.homes - self.random
        )

    def _changed(self, outcome: Run, before: Run | None = None) -> set[Any]:
        """The attributes that differ from those of another run, apart from noise."""
        changed = set()
        for name, places in self._differences(before or self.base, outcome).items():
            noise = self.recipe.noise.get(name, {})
            places = {
                at: kind
                for at, kind in places.items()
                if at not in noise and kind is not Kind.OWNER
            }
            if places and name not in self.random and not self._is_dropped_anyway(name):
                changed.add(name)
                if isinstance(outcome.made.get(name), float):
                    self.recipe.sometimes_float.add(name)
                if any(
                    kind is Kind.FORM or (kind is Kind.WHOLE and at) for at, kind in places.items()
                ):
                    self.reshaped.add(name)
        return changed

    def _is_dropped_anyway(self, name: Any) -> bool:
        return self.rules.is_dropped(name) and name not in self.rules.derived

    def _moved_by(self, slot: Slot) -> set[Any]:
        for _, outcome in self.search.moves(slot):
            return self._changed(outcome)
        if slot in self.search.homes and running.holds(
            self.search.value_of(slot), leaves.is_inexact
        ):
            # The constructor takes no other value, so anything might follow this one.
            made = self.base.made
            return (
                {n for n in made if running.holds(made[n], leaves.is_inexact)}
                - self.homes
                - self.random
            )
        return set()

    def _mismatches(self, outcome: Run) -> set[Any]:
        """What the instance holds that the run did not make, apart from its arguments."""
        comparison = Comparison(digits=0.5)
        names = (outcome.made.keys() & self.held.keys()) - self.homes - self.recipe.noise.keys()
        return {
            name for name in names if not comparison.agrees(self.held[name], outcome.made[name])
        }

    def _move_dropped(self) -> Iterator[tuple[Slot, set[Any]]]:
        """For each number that is not stored, the attributes that it moves."""
        search, mismatches = self.search, self._mismatches(self.base)
        left_out = classes.findings_of(self.cls).optional - self.kept.keys()
        split = {slot.parameter for slot in search.homes if slot.index is not None}
        for name in search.parameters:
            slot, value = Slot(name), search.value_of(Slot(name))
            if slot in search.homes:
                continue
            self.recipe.drops_arguments |= (
                name in constructor_of(self.cls).parameters or value is not ABSENT
            )
            if name in split:
                items = (Slot(name, index) for index in range(len(value)))
                yield from (
                    (each, self._moved_by(each)) for each in items if each not in search.homes
                )
            elif moved := self._moved_by(slot):
                yield from [(slot, moved)] if moved.isdisjoint(left_out) else ()
            elif (
                mismatches
                and (value is None or type(value) is int)
                and name not in search.arguments.made_up
            ):
                # The instance may have been given a float here.
                runs = [search.run_with(slot, (value or 1) * share, True) for share in (0.61, 0.53)]
                if not any(each.error for each in runs) and (mismatches - left_out) & (
                    moved := self._changed(*runs) - self.homes
                ):
                    yield slot, moved
            elif mismatches and type(value) is bool:
                self._try_other_flag(slot, not value, mismatches)

    def _try_other_flag(self, slot: Slot, value: bool, mismatches: set[Any]) -> None:
        flipped = self.search.run_with(slot, value, is_far_fetched=True)
        explained = set() if flipped.error else mismatches - self._mismatches(flipped)
        if not explained:
            return
        values = running.mapped(self.search.values, running.mover(arguments.NEAR))
        moved = arguments.try_run(self.cls, values | {slot.parameter: value})
        if not moved.error:
            self._refuse(
                explained & self._changed(moved, flipped),
                f"it was made with {slot.parameter}={value}, which it does not store",
            )

    def _follow_stored(self) -> None:
        """Whatever a stored argument moves is derived, unless it is the home of another."""
        search, recipe = self.search, self.recipe
        for slot, moved in self.by_stored.items():
            own = search.homes[slot].attribute
            for name in moved - {own}:
                recipe.follows.setdefault(name, set()).add(own)
        if tangled := [name for name in recipe.follows if name in self.homes]:
            sources = listing(sorted(map(str, recipe.follows[tangled[0]])))
            self._refuse(tangled, f"{tangled[0]} is an argument, but also changes with {sources}")
            recipe.edits_parts = True
        recipe.moving = recipe.follows.keys() - self.homes
        recipe.follows = {name: recipe.follows[name] for name in recipe.moving}
        recipe.may_follow = {name: set(movers) for name, movers in recipe.follows.items()}
        by_dropped = set().union(*self.by_dropped.values())
        if self.base.made.keys() - self.homes - self.random - self.rules.fresh.keys():
            for attribute, outcome in self._far_runs():
                for name in self._changed(outcome) - self.homes - (by_dropped - recipe.moving):
                    if attribute is not ABSENT or name not in recipe.moving:
                        movers = self.homes if attribute is ABSENT else {attribute}
                        recipe.may_follow.setdefault(name, set()).update(movers)
        recipe.moving = set(recipe.may_follow)
        recipe.idle = (self.homes & self.traced).difference(*recipe.may_follow.values())
        recipe.irregular = self.reshaped & recipe.moving
        for name in recipe.moving | self.bound:
            recipe.follows.setdefault(name, set())

    def _far_runs(self) -> Iterator[tuple[Any, Run]]:
        """Runs that may cross a threshold, each with the attribute that was moved."""
        search = self.search
        # A product stays at zero for as long as one of its factors does.
        together = arguments.try_run(
            self.cls, running.mapped(search.values, running.mover(arguments.NEAR))
        )
        yield from [] if together.error else [(ABSENT, together)]
        builders = (
            each for name, each in introspection.methods_of(self.cls) if name.endswith("init__")
        )
        literals = sorted({each for builder in builders for each in literals_in(builder)})
        for slot, home in search.homes.items():
            value = search.value_of(slot)
            numbers = {
                at: x
                for at, x in running.items_in(value).items()
                if leaves.is_inexact(x)
                or (type(x) is int and home.attribute in self.traced and x is value)
            }
            if not numbers or sum(map(np.size, numbers.values())) > _MOST_MOVED_FAR:
                continue
            # An array whose size follows the number must not be made to fill the memory.
            is_size = bool(self.by_stored[slot] & self.reshaped)
            others = [
                running.with_items(
                    value,
                    {at: x * factor if np.any(x) else x + factor for at, x in numbers.items()},
                )
                for factor in (_FAR[:2] if is_size else _FAR)
            ]
            if isinstance(value, int | float) and not is_size:
                near = [each for each in literals if abs(each) < 1e4 * max(abs(value), 1)]
                near.sort(key=lambda each: abs(each - value))
                others += [each + (each - value) * 0.01 for each in near[:_MOST_THRESHOLDS]]
            for other in others:
                if not (outcome := search.run_with(slot, other, is_far_fetched=True)).error:
                    yield home.attribute, outcome

    def _untangle(self) -> None:
        """The only trace of a dropped argument stands for it. More than that cannot be kept in step."""
        search, recipe = self.search, self.recipe
        for slot, moved in self.by_dropped.items():
            name = slot.parameter
            own = {
                each for each in moved if each not in recipe.follows or each in (name, f"_{name}")
            }
            own -= (
                self.rules.derived - self.rules.learnt - {name, f"_{name}"}
                if name not in search.arguments.made_up
                else set()
            )
            if not own and name not in search.arguments.made_up:
                continue  # It takes its default, as the proof of each instance will confirm.
            if not any(
                running.holds(self.base.made.get(each), leaves.is_inexact) for each in moved
            ):
                if moved.isdisjoint(recipe.follows):
                    continue
            names = [each for each in self.base.made if each in moved]
            open_names = [n for n in names if self.rules.is_undecided(n) or n in self.rules.derived]
            others = sorted({str(each) for n in open_names for each in recipe.follows.get(n, ())})
            if (len(names) > 1 and open_names not in ([], [name], [f"_{name}"])) or (
                len(names) == 1
                and open_names
                and (names[0] in self.homes or names[0] in self.rules.derived)
            ):
                self._refuse(
                    names,
                    f"it computes {listing(map(str, names))} from {name}, which it does not store",
                )
            elif set(open_names) & recipe.follows.keys():
                self._refuse(
                    open_names,
                    f"{open_names[0]} is all that it keeps of {name}, but also changes with {listing(others) or 'the other arguments'}",
                )
            self.stand_ins |= moved
            recipe.floats |= moved if constructor_of(self.cls).is_float(name) else set()
        for name, value in search.arguments.made_up.items():
            if recipe.follows and not running.holds(value, leaves.is_inexact):
                # What was made up for a setting must have no part in a derived attribute.
                outcome = (
                    search.run_with(Slot(name), value + 1, True) if type(value) is int else None
                )
                moved = recipe.moving if not outcome or outcome.error else self._changed(outcome)
                is_used = outcome and not outcome.error
                self._refuse(
                    sorted(moved & recipe.follows.keys()) if is_used else (),
                    f"it needs {name}, which it does not store",
                )
        for name in self.stand_ins:
            recipe.follows.pop(name, None)

    def _is_filled_in(self, slot: Slot, name: Any) -> bool:
        """Whether the attribute follows the other arguments, if this one is left out."""
        values = {
            each: value for each, value in self.search.values.items() if each != slot.parameter
        }
        without = arguments.try_run(self.cls, values)
        if without.error or arguments.is_stored_as_given(
            _default_of(self.cls, slot), without.made.get(name)
        ):
            return False
        moved = arguments.try_run(self.cls, running.mapped(values, running.mover(arguments.NEAR)))
        with sandbox.other_draws(constructor_of(self.cls).scopes):
            again = arguments.try_run(self.cls, running.mapped(values, running.with_other_draws))
        is_drawn = again.error or name in self._differences(without, again)
        return not moved.error and not is_drawn and name in self._differences(without, moved)

    def _find_optional(self) -> None:
        """An argument that was left out may have been filled in from the others."""
        search, recipe = self.search, self.recipe
        if self.rules.derives_all or not self.cls.__dictoffset__:
            return
        for slot, (name, key) in search.homes.items():
            has_default = _default_of(self.cls, slot) is not ABSENT and slot.index is None
            may_be = (
                has_default
                and key is ABSENT
                and name in self.traced
                and self.rules.is_undecided(name)
            )
            if may_be and self._is_filled_in(slot, name):
                recipe.optional.add(name)
                recipe.idle = set()
        # Of two that are filled in from each other, neither can be left out.
        if len(recipe.optional) > 1:
            values = search.arguments.values(
                {n: v for n, v in self.kept.items() if n not in recipe.optional}
            )
            outcome = arguments.try_run(self.cls, values)
            if (
                outcome.error
                or any(outcome.made.get(name) is None for name in recipe.optional)
                or not values
            ):
                recipe.optional = set()

    def _sort_the_rest(self) -> None:
        search, recipe, made, rules = self.search, self.recipe, self.base.made, self.rules
        constructor = constructor_of(self.cls)
        recipe.floats |= {
            home.attribute
            for slot, home in search.homes.items()
            if constructor.is_float(slot.parameter)
        }
        takes_floats = any(
            _is_plainly_numbers(search.value_of(slot))
            or (constructor.is_float(slot.parameter) and search.value_of(slot) is not None)
            for slot in (*search.homes, *self.by_dropped)
        )
        private_homes = {
            home.attribute for slot, home in search.homes.items() if slot.parameter.startswith("_")
        }
        rest = [
            n
            for n in made | self.kept
            if n not in recipe.follows
            and n not in self.stand_ins
            and (n not in self.homes or n in private_homes)
        ]
        blank = {n: v for n, v in search.values.items() if not n.startswith("_")}
        starts = made
        if private_homes and not (outcome := arguments.try_run(self.cls, blank)).error:
            starts = outcome.made
        filled, mismatches = {}, self._mismatches(self.base)
        for name in rest:
            start, value = starts.get(name, ABSENT), self.held.get(name, ABSENT)
            is_blank = start is ABSENT or running.is_empty(start)
            if name in self.homes and not is_blank:
                continue
            if (
                name in made
                and name not in self.homes
                and (name in rules.derived or (rules.derives_all and self.rules.is_undecided(name)))
            ):
                is_setting = (
                    isinstance(start, str | int) and name not in self.traced | rules.derived
                )
                if not is_setting and not (
                    is_blank
                    and name not in rules.derived
                    and caches.is_given_later(self.cls, made, name)
                ):
                    recipe.named.add(name)
                    recipe.caches |= {name} if is_blank else set()
                    continue
            if not self.rules.is_undecided(name) or name in rules.learnt:
                continue
            recipe.unexplained |= {name} if name in made and name not in self.homes else set()
            if running.is_empty(value) and is_blank:
                recipe.unfilled.add(name)
            elif name not in self.traced or name in self.random:
                continue
            elif is_blank or (str(name).startswith("_") and name in mismatches):
                filled[name] = start
            if not is_blank and takes_floats and name in self.traced:
                is_numbers = all(
                    leaves.is_scalar(x) or (leaves.is_array(x) and not x.ndim)
                    for x in contents.innermost_items(start)
                )
                (recipe.constants if is_numbers else recipe.tables).add(name)
        recipe.named |= recipe.follows.keys() & made.keys()
        found = caches.sort_filled(self.cls, self.held, starts, filled, self.traced, takes_floats)
        recipe.caches |= found.caches
        recipe.follows |= {name: set() for name in found.caches}
        for name in found.caches & self.homes:
            recipe.arguments = Arguments(
                {s: h for s, h in search.homes.items() if h.attribute != name},
                search.arguments.made_up,
            )
        self._refuse(
            found.doubtful,
            f"{listing(map(str, found.doubtful))} was filled after the constructor had run, and may be a cache that would go stale",
            is_cache=True,
        )
