"""Spreads the values of `{pattern: value}` over a model's numbers, for `fill` and `bounds=`.

The vector has no entry for a follower, so what is given for one has to reach its leader. `spread`
records what was asked for each number. `fill` then picks one value for each entry of the vector,
and `bounds` keeps what all of them allow.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from sapwood._errors import OptionError, PathError, StructureError, by_pattern
from sapwood._parameters.choices import Choices, is_outright
from sapwood._parameters.numbering import Array, Indices, Mask
from sapwood._parameters.places import Match, Places, numbers_of


class Spread(NamedTuple):
    """For each number, what the last pattern that matched it asked for."""

    values: Array
    turn: Indices  # This counts the patterns. It is -1 where the number has no value of its own.
    is_outright: Mask
    is_for_followers: Mask  # The pattern matched nothing but followers.
    went_with_leader: Mask  # Some pattern gave the number and its leader the same value.


def _differ(first: Array, second: Array) -> Mask:
    is_other = (first != second) & (first == first)  # A NaN counts as no difference.
    return np.asarray(is_other.any(axis=tuple(range(1, first.ndim))))


def _write(values: Array, matches: list[Match], given: Any, words: str) -> None:
    """The given value is broadcast to the column that `get` would give for the matches."""
    rank, indices = values.ndim - 1, numbers_of([])
    try:
        given = np.asarray(given, values.dtype)
        for count, indices in enumerate(match.indices for match in matches):
            is_column = given.ndim > indices.ndim + rank and len(given) in (1, len(matches))
            own = given[count % len(given)] if is_column else given
            values[indices, ...] = np.broadcast_to(own, indices.shape + values.shape[1:])
    except ValueError:
        for_each = (len(matches), *[1] * indices.ndim)
        raise StructureError(
            f"{words} do not fit its {len(matches)} matches of the shape {indices.shape}. Give one "
            f"for them all, or an array of the shape {for_each} for each match, or one of the "
            f"shape {indices.shape} or {(len(matches), *indices.shape)} for each number."
        ) from None


def spread(
    choices: Choices, entries: Iterable[tuple[Any, list[Match], Any]], blank: Array, option: str
) -> Spread:
    """`entries` has each pattern with its matches and its value. `blank` stands for no value."""
    count, source = choices.source.size, choices.source
    values = np.full((count, *blank.shape), blank, blank.dtype)
    asked = Spread(values, np.full(count, -1), *np.zeros((3, count), bool))
    for turn, (pattern, matches, value) in enumerate(entries):
        _write(values, matches, value, f"The {option} for {pattern!r}")
        numbers = numbers_of(matches)
        followers = numbers[choices.is_follower[numbers]]
        asked.turn[numbers] = turn
        asked.is_outright[numbers] = is_outright(pattern)
        asked.is_for_followers[numbers] = followers.size == numbers.size
        if followers.size:
            # If the pattern covers the leader too, it is about the leader, and so is a later one.
            leaders = source[followers]
            along = (asked.turn[leaders] == turn) & ~_differ(values[followers], values[leaders])
            asked.turn[followers[along]] = -1
            asked.went_with_leader[followers[along]] = True
    return asked


def _is_whole_vector(default: Any, size: int, values: list[Any]) -> bool:
    """With two entries, an array of two could also be the pair of bounds that each entry gets."""
    if isinstance(default, tuple) or np.shape(default)[:1] != (size,):
        return False
    if np.shape(default) != (2,):
        return True
    if not isinstance(default, np.ndarray | jax.Array) or default.dtype.kind == "O":
        return False
    is_finite = not np.isinf(np.asarray(default)).any()
    return is_finite and all(np.shape(value)[-1:] != (2,) for value in values)


def fill(places: Places, choices: Choices, values: Mapping[str, Any], default: Any) -> Array:
    """What `Parameters.fill` gives."""
    numbering, source, size = choices.numbering, choices.source, int(choices.is_free.sum())
    entries = [(key, places.find_some(key), value) for key, value in by_pattern(values, "fill")]
    for pattern, matches, _ in entries:
        if (numbers := numbers_of(matches)).size and (source[numbers] >= numbering.total).all():
            raise PathError(
                f"fill has a value for {pattern!r}, but a function computes "
                f"{numbering.listing(numbers)}, so the vector has no entry for it. Name the "
                "parameters that the function reads instead."
            )
    kinds = {np.asarray(value).dtype.kind for value in (default, *values.values())}
    dtype = float if kinds <= set("iuf") else bool if kinds == {"b"} else object
    # A value for several numbers says nothing of the shape of one entry.
    for_scalars = [v for _, matches, v in entries if any(m.indices.size == 1 for m in matches)]
    is_whole = _is_whole_vector(default, size, for_scalars)
    result = np.full(np.shape(default) if is_whole else (size, *np.shape(default)), default, dtype)
    asked = spread(choices, entries, np.zeros(result.shape[1:], dtype), "values")

    entry_of = (np.cumsum(choices.is_free) - 1)[source]
    numbers = np.flatnonzero((asked.turn >= 0) & choices.is_free[source])
    numbers = numbers[np.argsort(asked.turn[numbers], kind="stable")]
    # A leader's own value stands, unless that came from a pattern for leader and follower alike.
    may_write = (asked.turn[source[numbers]] < 0) | asked.went_with_leader[numbers]
    writers = numbers[may_write | choices.is_free[numbers]]
    result[entry_of[writers]] = asked.values[writers]
    is_lost = _differ(asked.values[numbers], result[entry_of[numbers]])
    for number in numbers[is_lost & asked.is_for_followers[numbers]][:1]:
        leader = choices.leader_of(number)
        raise OptionError(
            f"fill has a value for {numbering.name(number)}, which follows {leader}, but their one "
            f"entry has been given another: {result[entry_of[number]]}. Give a value only for "
            f"{leader}. To combine bounds, use Parameters(bounds=...)."
        )
    return result
