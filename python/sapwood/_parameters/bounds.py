"""Reads `Parameters(bounds=...)`, and checks the starting values against it.

The result is a low and a high bound for each entry of the vector. Nothing here enforces them: a
solver does that, or `transform`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sapwood._errors import OptionError, SapwoodError, brief, by_pattern
from sapwood._parameters.choices import Choices
from sapwood._parameters.numbering import Array, Mask
from sapwood._parameters.spreading import spread
from sapwood._rules import leaves
from sapwood._rules.leaves import epsilon

UNBOUNDED = np.array([-np.inf, np.inf])


def _side(given: Any, infinity: float, pattern: object) -> Array:
    leaves.require_bare(given, f"A bound for {pattern!r}", "a vector")
    side = np.asarray(given)
    if side.dtype.kind == "O":
        side = np.where(np.equal(side, np.array(None)), infinity, side)
    elif side.dtype.kind in "bc":
        raise TypeError
    return side.astype(float)


def _pair(pattern: object, given: Any) -> tuple[Array, Array]:
    try:
        # A list or an array of pairs is SciPy's form, and one of two would be misread.
        if not isinstance(given, tuple) and np.ndim(given) != 1:
            raise TypeError
        low, high = given
        sides = np.broadcast_arrays(_side(low, -np.inf, pattern), _side(high, np.inf, pattern))
    except (TypeError, ValueError) as error:
        if isinstance(error, SapwoodError):
            raise
        raise OptionError(
            f"bounds has {brief(given)} for {pattern!r}. Give a tuple (low, high), in which each "
            "is None, a concrete real number, or an array with one for each number."
        ) from None
    low, high = (side.copy() for side in sides)
    for is_wrong, problem in (
        (np.isnan(low) | np.isnan(high), "one is NaN. Write None for no bound"),
        (low > high, "they are reversed. Write (low, high)"),
        (low == high, "they leave no room. To hold a number at its value, use fixed="),
    ):
        if is_wrong.any():
            raise OptionError(f"The bounds of {pattern!r} are {brief(given)}: {problem}.")
    return low, high


def as_pairs(given: Mapping[str, Any] | None) -> dict[str, tuple[Array, Array]]:
    """The user's bounds as arrays, which later edits cannot reach."""
    items = by_pattern({} if given is None else given, "bounds=")
    return {pattern: _pair(pattern, value) for pattern, value in items}


def is_outside(values: Any, low: Any, high: Any, rounding: Any) -> Any:
    """A value that differs from a bound only by the relative `rounding` of its dtype is inside."""
    larger, smaller = values * (1 + rounding), values * (1 - rounding)
    return ~(((larger >= low) | (smaller >= low)) & ((larger <= high) | (smaller <= high)))


def in_words(low: float, high: float) -> str:
    return f"({low:.15g}, {high:.15g})"


class Bounds:
    """The bounds that were asked for, with each follower's carried to its leader.

    Attributes:
        of_entries: A low and a high bound for each entry of the vector.
        of_numbers: The same for each number of the model. A copy has its leader's.
        rounding_of_numbers: The relative precision of each number's leaf, or zero for float64.
        rounding: The same for each entry, of the coarsest leaf that it goes to.
    """

    def __init__(self, choices: Choices, pairs: Mapping[str, Any], computed_start: Any) -> None:
        """`computed_start` has what the ties' functions give at the start, or is None."""
        self._choices = choices
        entries = [
            (pattern, choices.find(pattern, "bounds"), np.stack(pair, axis=-1))
            for pattern, pair in pairs.items()
        ]
        asked = spread(choices, entries, UNBOUNDED, "bounds")
        has_entry, is_asked = choices.is_free[choices.source], asked.turn >= 0
        # A pattern such as "**" is about the parameters, and not about data beside them.
        is_bounded = is_asked & (has_entry | asked.is_outright)
        self.of_numbers = np.where(is_bounded[:, np.newaxis], asked.values, UNBOUNDED)
        rounding = self.rounding_of_numbers = self._rounding_of_numbers()
        self._check_start(is_bounded, rounding, computed_start)

        self.of_entries = np.full((choices.free.size, 2), UNBOUNDED)
        low, high = self.of_entries.T
        reaching = np.flatnonzero(is_bounded & has_entry)
        np.maximum.at(low, choices.entry_of[reaching], self.of_numbers[reaching, 0])
        np.minimum.at(high, choices.entry_of[reaching], self.of_numbers[reaching, 1])
        for number in choices.free[low >= high][:1]:
            tied = choices.numbering.listing(reaching[choices.source[reaching] == number])
            raise OptionError(f"{tied} are tied, but their bounds leave no room. Widen one.")
        self.of_numbers[has_entry] = self.of_entries[choices.entry_of[has_entry]]
        self.rounding = np.zeros(choices.free.size)
        coarse = np.flatnonzero(has_entry & (rounding > 0))
        np.maximum.at(self.rounding, choices.entry_of[coarse], rounding[coarse])

    def _rounding_of_numbers(self) -> Array:
        numbering, rounding = self._choices.numbering, np.zeros(self._choices.source.size)
        for index, leaf in enumerate(numbering.leaves):
            if leaf and leaf.dtype.itemsize < (16 if leaf.is_complex else 8):
                rounding[numbering.span(index)] = epsilon(leaf.dtype)
        return rounding

    def _check_start(self, is_bounded: Mask, rounding: Array, computed_start: Any) -> None:
        choices, numbering = self._choices, self._choices.numbering
        numbers = np.flatnonzero(is_bounded)
        sources = choices.source[numbers]
        is_computed = sources >= numbering.total
        start, is_known = numbering.known_values(np.where(is_computed, numbers, sources))
        if computed_start is None:
            is_known &= ~is_computed
        else:
            start[is_computed] = computed_start[sources[is_computed] - numbering.total]
        slack = np.maximum(rounding[numbers], rounding[sources])
        low, high = self.of_numbers[numbers].T
        outside = is_known & is_outside(start, low, high, slack)
        for at in np.flatnonzero(outside)[:1]:
            number, others = numbers[at], numbering.listing(numbers[outside][1:])
            tie = f", which follows {choices.leader_of(number)}," if sources[at] != number else ""
            raise OptionError(
                f"{numbering.name(number)}{tie} starts at {start[at]:.15g}, outside its bounds "
                f"{in_words(low[at], high[at])}. Start it inside them, with sapwood.update, or "
                f"widen them.{f' Also outside: {others}.' * bool(others)}"
            )
