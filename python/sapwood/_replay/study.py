"""Sorts an instance's attributes by how they follow its constructor's arguments.

What a stored argument moves is derived. The only trace of an argument that is not stored stands for
it. What is neither is a constant, a random draw, or something that was filled in later. The
resulting `Recipe` serves all instances with the same attributes and settings.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from sapwood._errors import DeclarationError, listing
from sapwood._replay import arguments, caches, running, sandbox
from sapwood._replay.arguments import Arguments, Home, Search, Slot
from sapwood._replay.comparing import ABSENT, Comparison, Kind, is_stored_as_given
from sapwood._replay.running import Path, Run, can_scale, try_run
from sapwood._rules import classes, contents, introspection, leaves
from sapwood._rules.constructors import constructor_of, literals_in
from sapwood._rules.contents import Holds
from sapwood._rules.roles import ClassRules
from sapwood._steps import attribute

_FAR = (0.45, 2.3, 0.04, 27.0, -1.0)
"""A number is also multiplied by each of these, to find a rounding or a branch that it decides."""

_MOST_MOVED_FAR = 1000
_MOST_THRESHOLDS = 6
_FARTHEST_THRESHOLD = 1e4


class Problem(NamedTuple):
    """Why some attributes of an instance cannot be kept in step."""

    values: Mapping[Any, Any]  # These are the attributes in question.
    reason: str
    is_cache: bool = False
    can_derive: bool = False

    def error(self, cls: type) -> DeclarationError:
        def quoted(names: list[Any]) -> str:
            sites = [attribute(cls, name) for name in names]
            return repr(sites if sites[1:] else sites[0])

        names, is_field = list(self.values), classes.rules_of(cls).traces_all
        parameters = Holds.TRACED | Holds.UNREGISTERED
        traced = [n for n in names if is_field or contents.scan(self.values[n]) & parameters]
        options = {"dynamic": traced, "static": [name for name in names if name not in traced]}
        keep = ", ".join(f"{word}={quoted(some)}" for word, some in options.items() if some)
        message = (
            f"sapwood cannot keep {listing(attribute(cls, name) for name in names)} in step with "
            f"the arguments of {cls.__name__}: {self.reason}. To keep "
            f"{'each' if names[1:] else 'it'} as a value of its own, which follows nothing, pass "
            f"{keep} to register_model."
        )
        if self.can_derive:
            message += (
                f" To have the constructor compute it, pass derived={quoted(names)}, without "
                "any that you gave as an argument."
            )
        if self.is_cache:
            makers: dict[type, str] = {dict: "dict", list: "list"}
            made = {n: makers.get(type(self.values[n]), "lambda: None") for n in names}
            factories = ", ".join(f"{quoted([name])}: {made[name]}" for name in names)
            message += f" To start it afresh after each transform, pass transient={{{factories}}}."
        return DeclarationError(message)


class Recipe:
    """What a study finds out about one kind of instance. Each set holds names of attributes.

    Attributes:
        arguments: How to call the constructor.
        can_run: Whether that works. It is also False if there was no need to try.
        is_provisional: Whether the constructor has rejected the numbers, so nothing was found.
        problem: Why such an instance is refused, if it is.
        made: What the constructor sets, in its order.
        follows: For each derived attribute, the arguments whose smallest move changes it.
        may_follow: For each that changes at all, also those that decide a far branch.
        irregular: What a move has changed in more than its numbers.
        sometimes_float: What a move has made a float.
        noise: For each attribute, the places in it that differ although no argument does.
        random: What is drawn at random.
        bound: The derived attributes that lead back to the instance, as its methods do.
        optional: The arguments that the constructor fills in from others, if they are left out.
        named: All that `derived=` or `derived=True` can mean here.
        idle: The traced arguments that move nothing.
        unexplained: All that the constructor makes, and that is neither an argument nor derived.
        constants: Those of them that are numbers, in a class that takes floats.
        tables: Those of them that are arrays and parts, likewise.
        caches: The derived attributes that a replay only starts afresh.
        floats: What stands for an argument that is meant to be a float.
        unfilled: What is still as empty as the constructor left it.
        edits_parts: Whether the constructor changes a part that it is given.
        drops_arguments: Whether a replay relies on a default, or on a made-up value.
        converts_arguments: Whether a far value was stored as another, as by `min(ratio, 1)`.
        suits_any_settings: Whether instances with other settings need no look.
        example: Numbers that the constructor takes together, to stand in for tracers.
        ways: What `evaluating` has tried, for arguments of certain shapes.
    """

    def __init__(
        self, arguments: Arguments, can_run: bool = True, is_provisional: bool = False
    ) -> None:
        self.arguments, self.can_run, self.is_provisional = arguments, can_run, is_provisional
        self.problem: Problem | None = None
        self.made: tuple[Any, ...] = ()
        self.follows: dict[Any, set[Any]] = {}
        self.may_follow: dict[Any, set[Any]] = {}
        self.irregular: set[Any] = set()
        self.sometimes_float: set[Any] = set()
        self.noise: dict[Any, dict[Path, Kind]] = {}
        self.random: set[Any] = set()
        self.bound: set[Any] = set()
        self.optional: set[Any] = set()
        self.named: set[Any] = set()
        self.idle: set[Any] = set()
        self.unexplained: set[Any] = set()
        self.constants: set[Any] = set()
        self.tables: set[Any] = set()
        self.caches: set[Any] = set()
        self.floats: set[Any] = set()
        self.unfilled: set[Any] = set()
        self.edits_parts = self.suits_any_settings = False
        self.drops_arguments = self.converts_arguments = False
        self.example: dict[Path, Any] = {}
        self.ways: dict[Any, Any] = {}

    @property
    def moving(self) -> set[Any]:
        """The derived attributes that change with the numbers."""
        return set(self.may_follow)

    def refuse(self, rules: ClassRules, problem: Problem) -> None:
        """Only the first reason is given, but the fix must settle all that no option has."""
        unsettled = (n for n in problem.values if rules.is_undecided(n) or n in rules.derived)
        if values := {name: problem.values[name] for name in unsettled}:
            first = self.problem or problem._replace(values={})
            self.problem = first._replace(values={**first.values, **values})


def _stores(cls: type, homes: Mapping[Slot, Home], values: Mapping[str, Any]) -> bool:
    """Whether the constructor makes just these homes, each with its argument or its default."""
    outcome = try_run(cls, values)
    expected = {
        home.attribute: outcome.given.get(slot.parameter, arguments.default_of(cls, slot))
        for slot, home in homes.items()
    }
    has_names = not outcome.error and outcome.made.keys() == expected.keys()
    return has_names and all(outcome.made[name] is expected[name] for name in expected)


def recipe_if_plain(cls: type, kept: Mapping[Any, Any], traced: set[Any]) -> Recipe | None:
    """The recipe of a constructor that only stores its arguments, which needs no study.

    Names alone cannot show that, since `self.amp = amp * norm(alpha)` has the right ones. So it is
    run with a new float for each float, and for each other traced argument an object that is good
    for nothing but being stored. That copies no part and no array.
    """
    named = arguments.by_name(cls, kept)
    others = kept.keys() - {home.attribute for home in named.values()}
    can_be_keywords = constructor_of(cls).is_open and all(type(name) is str for name in others)
    if others and not can_be_keywords:
        return None
    homes = named | {Slot(name): Home(name) for name in kept if name in others}
    marks = {name: object() if name in traced else value for name, value in kept.items()}
    marks |= running.moved({name: value for name, value in kept.items() if type(value) is float})
    given = Arguments(homes, {})
    if not _stores(cls, homes, given.values(marks)):
        return None
    # What is left out might be computed: a keyword that overwrites, or an argument with a default.
    required = {slot: named[slot] for slot in named if arguments.default_of(cls, slot) is ABSENT}
    is_plain = required == homes or _stores(cls, named, Arguments(required, {}).values(marks))
    return Recipe(given) if is_plain else None


def _differences(first: Run, second: Run) -> dict[Any, dict[Path, Kind]]:
    comparison, found = Comparison((first.scratch, second.scratch)), {}
    for name in first.made | second.made:
        values = first.made.get(name, ABSENT), second.made.get(name, ABSENT)
        if places := comparison.differences(*values):
            found[name] = places
    return found


class _Moves:
    """Moves the arguments that a search has found, and sees which attributes change.

    What else the runs show goes into the recipe. `homes` has the attributes that are arguments.
    """

    def __init__(self, search: Search, rules: ClassRules, recipe: Recipe) -> None:
        self.search, self.rules, self.recipe = search, rules, recipe
        self.homes = set(search.arguments.attributes)
        again = self._with_other_draws(search.values)
        again = try_run(search.cls, search.values) if again.error else again
        noise = recipe.noise = _differences(search.base, again)
        kinds = {name: set(noise[name].values()) for name in noise.keys() - self.homes}
        recipe.random = {name for name in kinds if Kind.NUMBERS in kinds[name]}
        recipe.bound = {name for name in kinds if Kind.OWNER in kinds[name]} - recipe.random

    def _with_other_draws(self, values: Mapping[str, Any]) -> Run:
        others = running.mapped(values, running.with_other_draws)
        with sandbox.other_draws(self.search.constructor.scopes):
            return try_run(self.search.cls, others)

    def with_all_moved(self, values: Mapping[str, Any], **others: Any) -> Run:
        return try_run(self.search.cls, running.moved(values) | others)

    def changed(self, outcome: Run, before: Run | None = None) -> set[Any]:
        """The attributes that differ from those of another run, apart from noise."""
        changed, recipe, rules = set[Any](), self.recipe, self.rules
        if outcome.error or (before and before.error):
            return changed
        for name, places in _differences(before or self.search.base, outcome).items():
            noise = recipe.noise.get(name, {})
            found = [(at, kind) for at, kind in places.items() if at not in noise]
            is_transient = rules.is_dropped(name) and name not in rules.derived
            if is_transient or name in recipe.random or all(k is Kind.OWNER for _, k in found):
                continue
            changed.add(name)
            if isinstance(outcome.made.get(name), float):
                recipe.sometimes_float.add(name)
            if any(kind is Kind.FORM or (kind is Kind.WHOLE and at) for at, kind in found):
                recipe.irregular.add(name)
        return changed

    def by(self, slot: Slot) -> set[Any]:
        """The attributes that a small move of this argument changes."""
        for _, outcome in self.search.moves(slot):
            return self.changed(outcome)
        made = self.search.base.made
        if slot in self.search.homes and running.has_floats(self.search.value_of(slot)):
            # The constructor takes no other value, so anything might follow this one.
            others = made.keys() - self.homes - self.recipe.random
            return {name for name in others if running.has_floats(made[name])}
        return set()

    def by_others_once_moved(self, slot: Slot) -> set[Any]:
        """What the stored arguments change once this one has moved. A zero would hide that."""
        for other, outcome in self.search.moves(slot):
            return self.changed(self.search.run_with_others_moved(slot, other), outcome)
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
            if not outcome.error and not is_stored_as_given(value, stored):
                self.recipe.converts_arguments = True
        return changed

    def _far_values(self, slot: Slot, is_size: bool) -> Iterator[Any]:
        value = self.search.value_of(slot)
        numbers = {at: x for at, x in running.items_in(value).items() if leaves.is_inexact(x)}
        if type(value) is int and self.search.homes[slot].attribute in self.search.traced:
            numbers = {(): value}
        if not numbers or sum(map(np.size, numbers.values())) > _MOST_MOVED_FAR:
            return
        for factor in _FAR[:2] if is_size else _FAR:
            others = {at: x * factor if can_scale(x) else x + factor for at, x in numbers.items()}
            yield running.with_items(value, others)
        if isinstance(value, int | float) and not is_size:
            methods = introspection.methods_of(self.search.cls)
            builders = (method for name, method in methods if name.endswith("init__"))
            written = {each for builder in builders for each in literals_in(builder)}
            reach = _FARTHEST_THRESHOLD * max(abs(value), 1)
            near = [each for each in written if abs(each) < reach]
            for each in sorted(near, key=lambda each: (abs(each - value), each))[:_MOST_THRESHOLDS]:
                yield each + (each - value) * 0.01

    def is_filled_in(self, slot: Slot) -> bool:
        """Whether the argument's home follows the other arguments, if this one is left out."""
        cls, name = self.search.cls, self.search.homes[slot].attribute
        values = {n: value for n, value in self.search.values.items() if n != slot.parameter}
        without, default = try_run(cls, values), arguments.default_of(cls, slot)
        if without.error or is_stored_as_given(default, without.made.get(name)):
            return False
        again, moved = self._with_other_draws(values), self.with_all_moved(values)
        is_drawn = again.error or name in _differences(without, again)
        return not (is_drawn or moved.error) and name in _differences(without, moved)

    def unlike(self, held: Mapping[Any, Any], outcome: Run) -> set[Any]:
        """What the instance holds that the run did not make, apart from its arguments."""
        agrees = Comparison(digits=0.5).agrees
        names = (outcome.made.keys() & held.keys()) - self.homes - self.recipe.noise.keys()
        return {name for name in names if not agrees(held[name], outcome.made[name])}


def _has_own_floats(value: Any) -> bool:
    """Unlike `running.has_floats`, this does not look into parts."""
    return any(map(leaves.is_inexact, contents.innermost_items(value)))


def _is_lone_numbers(value: Any) -> bool:
    items = contents.innermost_items(value)
    return all(leaves.is_numeric(item) and not getattr(item, "ndim", 0) for item in items)


def without_replay(rules: ClassRules, held: dict[Any, Any], error: BaseException) -> Recipe:
    """The recipe for a constructor that must not, or cannot, be run again.

    If it merely cannot, as with a network that drops its configuration, other numbers are in doubt
    only if they could have come from a stored one.
    """
    kept = {name: value for name, value in held.items() if name not in rules.derived}
    recipe = Recipe(Arguments(arguments.by_name(rules.cls, kept), {}), can_run=False)
    homes = recipe.arguments.attributes
    others = {name: value for name, value in held.items() if name not in homes}
    doubtful = {n: v for n, v in others.items() if n in rules.derived or running.has_floats(v)}
    if isinstance(error, sandbox.Stopped):
        reason = f"its constructor {error}, so sapwood will not run it again"
        recipe.refuse(rules, Problem(doubtful, reason))
    elif rules.derived or any(_has_own_floats(held[name]) for name in homes):
        failure = running.failure(rules.cls, error)
        reason = f"its constructor cannot be run again, and fails at {failure}"
        recipe.refuse(rules, Problem(doubtful, reason))
    return recipe


class Study:
    """`held` is all that the instance stores, with numbers in the place of any tracers."""

    def __init__(self, rules: ClassRules, held: dict[Any, Any], search: Search) -> None:
        self.rules, self.held, self.search, self.made = rules, held, search, search.base.made
        recipe = self.recipe = Recipe(search.arguments)
        recipe.made, recipe.edits_parts = tuple(self.made), search.edits_parts
        moves = self.moves = _Moves(search, rules, recipe)
        self.mismatches = moves.unlike(held, search.base)
        self.by_stored = {slot: moves.by(slot) for slot in search.homes}
        self.by_dropped = dict(self._move_dropped())
        self.stand_ins: set[Any] = set()
        self._follow_stored()
        for slot, moved in self.by_dropped.items():
            self._untangle(slot, moved)
        self._refuse_made_up_sizes()
        self._refuse_alternatives()
        if not recipe.problem:  # These take most of the runs.
            self._follow_far()
            self._find_optional()
        self._sort_the_rest()

    def _refuse(
        self, names: Iterable[Any], reason: str, is_cache: bool = False, can_derive: bool = False
    ) -> None:
        # What the constructor makes of floats shows best whether an attribute holds parameters.
        values = self.held if is_cache else self.held | self.made
        problem = Problem({name: values.get(name) for name in names}, reason, is_cache, can_derive)
        self.recipe.refuse(self.rules, problem)

    def _move_dropped(self) -> Iterator[tuple[Slot, set[Any]]]:
        """For each number that is not stored, the attributes that it moves."""
        search, moves = self.search, self.moves
        left_out = classes.findings_of(search.cls).optional - search.kept.keys()
        split = {slot.parameter for slot in search.homes if slot.item is not None}
        for name in search.parameters:
            slot, value = Slot(name), search.value_of(Slot(name))
            if slot in search.homes:
                continue
            self.recipe.drops_arguments = True
            if name in split:
                items = (Slot(name, index) for index in range(len(value)))
                yield from ((each, moves.by(each)) for each in items if each not in search.homes)
            elif (moved := moves.by(slot) or self._moved_if_given(slot)) and not moved & left_out:
                yield slot, moved

    def _moved_if_given(self, slot: Slot) -> set[Any]:
        """An instance that differs from the replay may have been given more than this default."""
        search, moves, value = self.search, self.moves, self.search.value_of(slot)
        if not self.mismatches or slot.parameter in search.arguments.made_up:
            return set()
        if value is None or type(value) is int:
            runs = [search.run_with(slot, (value or 1) * share, True) for share in (0.61, 0.53)]
            moved = moves.changed(*runs) - moves.homes
            return moved if moved & self.mismatches else set()
        if type(value) is bool:
            flipped = search.run_with(slot, not value, True)
            explained = self.mismatches - moves.unlike(self.held, flipped)
            if explained and not flipped.error:
                others = moves.with_all_moved(search.values, **{slot.parameter: not value})
                reason = f"it was made with {slot.parameter}={not value}, which it does not store"
                self._refuse(sorted(explained & moves.changed(others, flipped)), reason)
        return set()

    def _follow_stored(self) -> None:
        """What a stored argument moves is derived, unless it is an argument itself."""
        recipe, homes, follows = self.recipe, self.moves.homes, dict[Any, set[Any]]()
        for slot, moved in self.by_stored.items():
            own = self.search.homes[slot].attribute
            for name in moved - {own}:
                follows.setdefault(name, set()).add(own)
        if tangled := [name for name in self.made if name in follows and name in homes]:
            sources = listing(sorted(map(str, follows[tangled[0]])))
            self._refuse(tangled, f"{tangled[0]} is an argument, but also changes with {sources}")
            recipe.edits_parts = True
        recipe.may_follow = {name: follows[name].copy() for name in follows.keys() - homes}
        recipe.follows = {name: follows.get(name, set()) for name in recipe.moving | recipe.bound}

    def _untangle(self, slot: Slot, moved: set[Any]) -> None:
        """The only trace of a dropped argument stands for it. More cannot be kept in step."""
        recipe, rules, name = self.recipe, self.rules, slot.parameter
        namesakes, is_required = {name, f"_{name}"}, name in recipe.arguments.made_up
        derived = recipe.follows.keys() | (rules.derived - rules.learnt)
        if not is_required and moved <= derived - namesakes:
            return  # It takes its default, as the proof of each instance will confirm.
        names = [each for each in self.made if each in moved]
        if moved.isdisjoint(derived) and not any(running.has_floats(self.made[n]) for n in names):
            return  # It only chooses settings.
        undecided = [each for each in names if rules.is_undecided(each) or each in rules.derived]
        is_taken = not (self.moves.homes | rules.derived).isdisjoint(undecided)
        is_alone = len(names) == 1 or namesakes.issuperset(undecided)
        if undecided and (is_taken or not is_alone):
            made = listing(map(str, names))
            self._refuse(names, f"it computes {made} from {name}, which it does not store")
        elif undecided and undecided[0] in {*derived, *self.moves.by_others_once_moved(slot)}:
            others = listing(sorted(map(str, recipe.follows.get(undecided[0], ()))))
            reason = f"{undecided[0]} is all that it keeps of {name}, but also changes with "
            self._refuse(undecided, reason + (others or "the other arguments"))
        self.stand_ins |= moved
        if self.search.constructor.is_float(name):
            recipe.floats |= moved
        for each in moved:
            recipe.follows.pop(each, None)
            recipe.may_follow.pop(each, None)

    def _refuse_made_up_sizes(self) -> None:
        """A replay with a made-up int could match one instance by chance."""
        for name, value in self.recipe.arguments.made_up.items():
            if self.recipe.follows and type(value) is int:
                moved = self.moves.changed(self.search.run_with(Slot(name), value + 1, True))
                names = [each for each in self.made if each in moved & self.recipe.follows.keys()]
                self._refuse(names, f"that also depends on {name}, which it does not store")

    def _refuse_alternatives(self) -> None:
        """Of two arguments that say the same, the one that is outranked may have been given."""
        search, agrees = self.search, Comparison(digits=0.5).agrees
        named = arguments.by_name(search.cls, search.kept).items()
        for (slot, (name, _)), (other, (home, _)) in itertools.product(named, search.homes.items()):
            is_outranked = home in self.recipe.follows.get(name, ()) and self.rules.is_open(name)
            if is_outranked and arguments.default_of(search.cls, other) is None:
                values = {n: x for n, x in search.values.items() if n != other.parameter}
                outcome = try_run(search.cls, values | {slot.parameter: self.held[name]})
                if not outcome.error and agrees(self.held[home], outcome.made.get(home)):
                    reason = f"{name} and {home} give each other, and either may have been given"
                    self._refuse([name, home], reason, can_derive=True)

    def _follow_far(self) -> None:
        """A rounding or a branch may hide from a small move that an attribute is derived."""
        recipe, moves = self.recipe, self.moves
        settled = moves.homes | recipe.random | self.stand_ins | self.rules.fresh.keys()
        if self.made.keys() - settled:
            for slot, home in self.search.homes.items():
                is_size = not recipe.irregular.isdisjoint(self.by_stored[slot])
                for name in moves.far(slot, is_size) - settled:
                    recipe.may_follow.setdefault(name, set()).add(home.attribute)
            # A product stays at zero for as long as one of its factors does.
            for name in moves.changed(moves.with_all_moved(self.search.values)) - settled:
                recipe.may_follow.setdefault(name, set(moves.homes))
        recipe.follows = {name: set() for name in recipe.may_follow} | recipe.follows
        recipe.idle = (moves.homes & self.search.traced).difference(*recipe.may_follow.values())

    def _find_optional(self) -> None:
        search, cls = self.search, self.search.cls
        if self.rules.derives_all:
            return
        optional = {
            name
            for slot, (name, key) in search.homes.items()
            if key is ABSENT and slot.item is None and name in search.traced
            if arguments.default_of(cls, slot) is not ABSENT and self.rules.is_undecided(name)
            if self.moves.is_filled_in(slot)
        }
        if optional:
            self.recipe.optional, self.recipe.idle = optional, set()

    def _is_named(self, name: Any) -> bool:
        """Whether `derived=` or `derived=True` means this attribute, which no argument moves."""
        rules, start = self.rules, self.made.get(name, ABSENT)
        if start is ABSENT or name in self.moves.homes:
            return False
        if name in rules.derived or not (rules.derives_all and rules.is_undecided(name)):
            return name in rules.derived
        if running.is_empty(start):
            return not caches.is_given_later(self.search.cls, self.made, name)
        return name in self.search.traced or not isinstance(start, str | int)

    def _starts(self) -> dict[Any, Any]:
        """How each attribute starts that no argument accounts for.

        A dataclass's private field is one, although its constructor would take a value for it.
        """
        search = self.search
        public = {name: value for name, value in search.values.items() if name[0] != "_"}
        private = {home.attribute for s, home in search.homes.items() if s.parameter[0] == "_"}
        outcome = try_run(search.cls, public) if private else search.base
        made = self.made if outcome.error else outcome.made
        homes = self.moves.homes - {name for name in private if running.is_empty(made.get(name, 0))}
        settled = homes | self.stand_ins | self.recipe.follows.keys()
        return {n: made.get(n, ABSENT) for n in made | dict(search.kept) if n not in settled}

    def _sort_the_rest(self) -> None:
        """What no argument moves is named by an option, constant, still empty, or filled later."""
        search, recipe, rules = self.search, self.recipe, self.rules
        is_float = search.constructor.is_float
        recipe.floats |= {at.attribute for s, at in search.homes.items() if is_float(s.parameter)}
        recipe.named = recipe.follows.keys() & self.made.keys()
        values = {slot: search.value_of(slot) for slot in (*search.homes, *self.by_dropped)}
        takes_floats = any(
            _has_own_floats(value) or (is_float(slot.parameter) and value is not None)
            for slot, value in values.items()
        )
        filled = {}
        for name, start in self._starts().items():
            is_blank = start is ABSENT or running.is_empty(start)
            if self._is_named(name):
                recipe.named.add(name)
                if is_blank:
                    recipe.caches.add(name)
            elif rules.is_open(name):
                if start is not ABSENT and name not in self.moves.homes:
                    recipe.unexplained.add(name)
                if is_blank and running.is_empty(self.held.get(name, ABSENT)):
                    recipe.unfilled.add(name)
                elif name in search.traced and name not in recipe.random:
                    if is_blank or (str(name).startswith("_") and name in self.mismatches):
                        filled[name] = start
                    if takes_floats and not is_blank:
                        (recipe.constants if _is_lone_numbers(start) else recipe.tables).add(name)
        if filled:
            self._sort_filled(filled, is_layer=bool(recipe.random) or not takes_floats)

    def _sort_filled(self, filled: dict[Any, Any], is_layer: bool) -> None:
        search, recipe = self.search, self.recipe
        found, doubtful = caches.sort_filled(
            search.cls, self.held, self.made, filled, search.traced, is_layer
        )
        recipe.caches |= found
        recipe.follows |= {name: set() for name in found}
        homes = {slot: home for slot, home in search.homes.items() if home.attribute not in found}
        recipe.arguments = Arguments(homes, search.arguments.made_up)
        reason = "that was filled after the constructor had run, and may be a cache that goes stale"
        self._refuse(doubtful, reason, is_cache=True)
