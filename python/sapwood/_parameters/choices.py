"""Reads what a user asks of a `Parameters` into arrays over the model's numbers.

`Choices` says which numbers are free and what each of the others copies. A `Chooser` works that
out from the patterns, and notes a refusal where one has less effect than the user must expect.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sapwood._errors import OptionError, PathError, listing
from sapwood._parameters import constants, ties
from sapwood._parameters.numbering import Indices, Mask, Numbering
from sapwood._parameters.places import Match, Places, numbers_of
from sapwood._paths import patterns
from sapwood._paths.cursor import Cursor
from sapwood._rules import classes, contents
from sapwood._rules.leaves import is_array, is_inexact, is_scalar


class Request(NamedTuple):
    """The arguments of `Parameters`. Pickles store these fields, the later ones by name."""

    free: tuple[str, ...]
    fixed: tuple[str, ...]
    tied: Mapping[str, Any]
    bounds: Mapping[str, Any]
    shared: bool | None
    # The first release paired two subtrees by position, and its pickles may rely on that.
    may_pair_by_position: bool = False
    # In the releases a bare wildcard freed a constructor's constants, and bounded nothing computed.
    frees_constants: bool = True


def is_outright(pattern: object) -> bool:
    """Whether a pattern names what it matches, rather than taking in whatever is there."""
    last = patterns.parse(pattern)[-1:]
    return last not in ((), (patterns.ANY_STEP,), (patterns.ANY_STEPS,))


class Choices(NamedTuple):
    """Its arrays have an entry for each of the model's numbers, then one for each computed one."""

    numbering: Numbering
    source: Indices  # Each number copies this one, which is itself unless it follows a tie.
    is_follower: Mask
    is_free: Mask
    computed: list[ties.Computed]

    def leader_of(self, number: Any) -> str:
        """What a follower follows, for a message."""
        leader = self.source[number]
        return self.numbering.name(leader) if leader < self.numbering.total else "a function"


class Chooser:
    """A stored `Parameters` is spared its `refusals`, since it has been accepted before."""

    def __init__(self, places: Places, request: Request) -> None:
        self.places, self.request = places, request
        self.refusals: list[Exception] = []
        self._found: dict[str, dict[object, list[Cursor]]] = {"free": {}, "fixed": {}}
        freed = {pattern: self.find(pattern, "free") for pattern in request.free}
        fixed = {pattern: self.find(pattern, "fixed") for pattern in request.fixed}
        tied = [ties.Tie(key, self.find(key, "tied"), by) for key, by in request.tied.items()]
        source, computed = ties.resolve(places, tied, request.may_pair_by_position, self.refusals)
        is_follower, is_free = source != np.arange(source.size), np.zeros(source.size, bool)
        self.choices = Choices(places.numbering, source, is_follower, is_free, computed)
        for option, chosen in (("free", freed), ("fixed", fixed)):
            for pattern, matches in chosen.items():
                numbers = numbers_of(matches)
                is_free[numbers] = option == "free"
                if pattern != "**" and numbers.size and is_follower[numbers].all():
                    self._refuse_followers(option, pattern, numbers[0])
        is_free &= ~is_follower
        if not request.frees_constants:
            self._hold_constants(is_free)
        self._refuse_integer_arrays(freed)

    def find(self, pattern: object, option: str) -> list[Match]:
        """The matches that hold numbers. Those that it passes over may be refused."""
        matches = self.places.find(pattern)
        self._found.get(option, {})[pattern] = [match.cursor for match in matches]
        if option == "fixed":
            return [match for match in matches if match.leaves]
        useful, selectors = self.places.with_numbers(matches, pattern), patterns.parse(pattern)
        if option != "bounds":
            self._refuse_static_numbers(option, pattern, matches)
        if patterns.has_wildcard(selectors) and is_outright(pattern) and self._has_derived:
            for owner, name, _ in patterns.derived_matches(self.places.root, selectors):
                error = patterns.derived_error(owner, name, pattern)
                message = f"{option} does not reach {owner.path_to(name)}. {error}"
                self.refusals.append(PathError(message))
                break
        return useful

    @functools.cached_property
    def _has_derived(self) -> bool:
        kinds = {type(cursor.value) for cursor in self.places.root.walk() if cursor.is_registered}
        return any(classes.rules_of(kind).derived for kind in kinds)

    def _hold_constants(self, is_free: Mask) -> None:
        """A constructor's constants vary only where the request names them."""
        at, found = self.places.at, constants.constants_in(self.places.root)
        doubtful = {*found.numbers, *found.tables}
        is_named = np.zeros(is_free.size, bool)
        for pattern, places in self._found["free"].items() if doubtful else ():
            words = {name for selector in patterns.parse(pattern) for name in selector.names}
            for place in places:
                above = [each for each in place.lineage() if each in doubtful]
                if above and (is_outright(pattern) or above[0].step.name in words):
                    is_named[at(place).indices] = True
        for cursor in found.numbers:
            numbers = at(cursor).indices
            is_free[numbers] &= is_named[numbers]
        is_in_doubt = is_free & ~is_named
        if tables := [each for each in found.tables if is_in_doubt[at(each).indices].any()]:
            self.refusals.append(constants.table_error(tables, self._found["free"]))
        free, fixed = (set().union(*self._found[each].values()) for each in ("free", "fixed"))
        for cursor in found.closed:
            if fixed.isdisjoint(cursor.lineage()) and not free.isdisjoint(cursor.lineage()):
                self.refusals.append(constants.closed_error(cursor))

    def _refuse_followers(self, option: str, pattern: str, number: int) -> None:
        message = (
            f"{option}={pattern!r} can have no effect, since a tie decides all that it names: "
            f"{self.choices.numbering.name(number)} follows {self.choices.leader_of(number)}. "
            "Name what leads instead, or remove the tie."
        )
        self.refusals.append(OptionError(message))

    def _refuse_static_numbers(self, option: str, pattern: object, matches: list[Match]) -> None:
        def counts(value: object) -> bool:
            # A static float was made so on purpose. Only a tie could still be meant to change it.
            is_number = is_scalar(value) and not isinstance(value, bool)
            return is_number and (option == "tied" or isinstance(value, int))

        def holds_some(value: Any) -> bool:
            return any(map(counts, value if contents.is_container(value) else [value]))

        static = (match.cursor for match in matches if match.cursor.is_static)
        if paths := [cursor.path for cursor in static if holds_some(cursor.value)]:
            message = (
                f"{option}={pattern!r} matches {listing(paths)}, but a number that is declared "
                "static keeps its value. To make it a parameter, take that declaration away. To "
                "keep it, narrow the pattern."
            )
            self.refusals.append(PathError(message))

    def _refuse_integer_arrays(self, freed: Mapping[str, list[Match]]) -> None:
        places, outright = self.places, filter(is_outright, freed)
        named = {places.index_of.get(match.cursor) for each in outright for match in freed[each]}
        paths = [
            cursor.path
            for index, cursor in enumerate(places.cursors)
            if is_array(cursor.value) and cursor.parent and index not in named
            if not is_inexact(cursor.value)
            if self.choices.is_free[places.numbering.span(index)].any()
        ]
        if paths:
            names = paths[0] if len(paths) == 1 else paths[:6]
            message = (
                f"The integers in {listing(paths)} may be indices or counts, or the start of "
                f"parameters. To hold them, pass fixed={names!r}. To fit them, store floats, "
                f"or name them: free={[*freed, *paths[:6]]}."
            )
            self.refusals.append(OptionError(message))
