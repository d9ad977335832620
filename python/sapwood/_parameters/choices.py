"""Reads what a user asks of a `Parameters` into arrays over the model's numbers.

`Choices` says which numbers are free and what each of the others copies. Where a pattern has less
effect than the user must have expected, it notes a refusal, or a doubt that is a warning.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sapwood._errors import PathError, listing
from sapwood._parameters import constants, ties
from sapwood._parameters.numbering import Indices, Match, Numbering, numbers_of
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
    # In the releases a wildcard also freed the numbers that a constructor fixes.
    frees_constants: bool = True


def is_outright(pattern: object) -> bool:
    """Whether a pattern names what it matches, rather than taking in whatever is there."""
    last = patterns.parse(pattern)[-1:]
    return last not in ((), (patterns.ANY_STEP,), (patterns.ANY_STEPS,))


class Choices:
    """Its arrays have an entry for each of the model's numbers, then one for each computed one.

    Attributes:
        source: The number that each one copies, which is itself unless it follows a tie.
        is_free: Whether each one is an entry of the vector.
        free: The numbers that are.
        computed: The functions that lead ties.
    """

    def __init__(self, model: Any, request: Request) -> None:
        numbering = self.numbering = Numbering(model, request.shared)
        self.doubts: list[str] = []
        self._refusals: list[Exception] = []
        self._places: dict[str, dict[object, list[Cursor]]] = {"free": {}, "fixed": {}, "tied": {}}
        freed = {pattern: self.find(pattern, "free") for pattern in request.free}
        fixed = {pattern: self.find(pattern, "fixed") for pattern in request.fixed}
        tied = [ties.Tie(key, self.find(key, "tied"), by) for key, by in request.tied.items()]
        self.source, self.computed = ties.resolve(
            numbering, tied, request.may_pair_by_position, self.doubts
        )
        self.is_follower = self.source != np.arange(self.source.size)
        self.is_free = np.zeros(self.source.size, bool)
        for option, chosen in (("free", freed), ("fixed", fixed)):
            for pattern, matches in chosen.items():
                numbers = numbers_of(matches)
                self.is_free[numbers] = option == "free"
                if pattern != "**" and numbers.size and self.is_follower[numbers].all():
                    self._doubt_followers(option, pattern, numbers)
        self.is_free &= ~self.is_follower
        if not request.frees_constants:
            self._hold_constants()
        self.free = np.flatnonzero(self.is_free)
        self._doubt_integer_arrays(freed)

    def find(self, pattern: object, option: str) -> list[Match]:
        """The matches that hold numbers. Those that it passes over may raise doubts."""
        matches = self.numbering.find(pattern)
        self._places.get(option, {})[pattern] = [match.cursor for match in matches]
        useful = [match for match in matches if match.leaves]
        if option != "fixed":
            useful = self.numbering.with_numbers(matches, pattern)
        if option in ("free", "tied"):
            self._note_static_numbers(option, pattern, matches)
        selectors = patterns.parse(pattern)
        if is_outright(pattern) and patterns.has_wildcard(selectors) and self._has_derived:
            for owner, name, _ in patterns.derived_matches(self.numbering.root, selectors):
                error = patterns.derived_error(owner, name, pattern)
                if option != "fixed":
                    self._refusals.append(
                        PathError(f"{option} does not reach {owner.path_to(name)}. {error}")
                    )
                break
        return useful

    @functools.cached_property
    def _has_derived(self) -> bool:
        walk = self.numbering.root.walk()
        kinds = {type(cursor.value) for cursor in walk if cursor.is_registered}
        return any(classes.rules_of(kind).derived for kind in kinds)

    @functools.cached_property
    def entry_of(self) -> Indices:
        """Where each number comes from in the vector, with the computed ones after it; or -1."""
        given = np.append(self.free, np.arange(self.numbering.total, self.source.size))
        entries: Indices = np.full(self.source.size, -1)
        entries[given] = np.arange(given.size)
        return entries[self.source]

    def leader_of(self, number: Any) -> str:
        """What a follower follows, for a message."""
        leader = self.source[number]
        return self.numbering.name(leader) if leader < self.numbering.total else "a function"

    def refuse_what_is_undecided(self) -> None:
        """A stored `Parameters` is spared this, since it has been accepted before."""
        for error in self._refusals:
            raise error

    def _hold_constants(self) -> None:
        """A constructor's constants vary only where the request names them."""
        numbering, found = self.numbering, constants.constants_in(self.numbering.root)
        doubtful = {*found.numbers, *found.tables}
        is_named = np.zeros(self.source.size, bool)
        for pattern, places in self._places["free"].items() if doubtful else ():
            words = {name for selector in patterns.parse(pattern) for name in selector.names}
            for place in places:
                above = [each for each in place.lineage() if each in doubtful]
                if above and (is_outright(pattern) or above[0].step.name in words):
                    is_named[numbering.at(place).indices] = True
        for cursor in found.numbers:
            numbers = numbering.at(cursor).indices
            self.is_free[numbers] &= is_named[numbers]
        is_in_doubt = self.is_free & ~is_named
        tables = [each for each in found.tables if is_in_doubt[numbering.at(each).indices].any()]
        self._refusals += [constants.table_error(tables, self._places["free"])] if tables else []
        free, fixed = (set().union(*self._places[each].values()) for each in ("free", "fixed"))
        for cursor in found.closed:
            if fixed.isdisjoint(cursor.lineage()) and not free.isdisjoint(cursor.lineage()):
                self._refusals.append(constants.closed_error(cursor))

    def _doubt_followers(self, option: str, pattern: str, numbers: Indices) -> None:
        self.doubts.append(
            f"{option}={pattern!r} has no effect, since a tie decides all that it names: "
            f"{self.numbering.name(numbers[0])} follows {self.leader_of(numbers[0])}. Name what "
            "leads instead, or remove the tie."
        )

    def _note_static_numbers(self, option: str, pattern: object, matches: list[Match]) -> None:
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
            self._refusals.append(PathError(message))

    def _doubt_integer_arrays(self, freed: Mapping[str, list[Match]]) -> None:
        numbering = self.numbering
        named = {
            numbering.index_of.get(match.cursor)
            for pattern, matches in freed.items()
            if is_outright(pattern)
            for match in matches
        }
        paths = [
            cursor.path
            for index, cursor in enumerate(numbering.cursors)
            if is_array(cursor.value) and cursor.parent and index not in named
            if not is_inexact(cursor.value) and self.is_free[numbering.span(index)].any()
        ]
        if paths:
            self.doubts.append(
                f"The integers in {listing(paths)} are free, so unravel will make floats of them. "
                f"If they are indices or counts, pass fixed={paths[0]!r}. If they should vary, "
                f"store floats, or name them: free={[*freed, paths[0]]}."
            )
