"""Spreads the values of `{pattern: value}` over a model's numbers, for `fill` and `bounds=`.

The vector has no entry for a follower, so what is given for one has to reach its leader. `spread`
records what was asked for each number. `fill` then picks one value for each entry of the vector,
and `bounds` keeps what all of them allow.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from sapwood._errors import PathError, StructureError, brief, by_pattern, warn
from sapwood._parameters.choices import Choices, is_outright
from sapwood._parameters.numbering import Array, Indices, Mask, Match, numbers_of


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


def spread(
    choices: Choices, entries: Iterable[tuple[Any, list[Match], Any]], blank: Array, option: str
) -> Spread:
    """`entries` has each pattern with its matches and its value. `blank` stands for no value."""
    count, source = choices.source.size, choices.source
    values = np.full((count, *blank.shape), blank, blank.dtype)
    asked = Spread(values, np.full(count, -1), *np.zeros((3, count), bool))
    for turn, (pattern, matches, value) in enumerate(entries):
        for indices in (match.indices for match in matches):
            try:
                given = np.asarray(value, blank.dtype)
                values[indices, ...] = np.broadcast_to(given, indices.shape + blank.shape)
            except ValueError:
                raise StructureError(
                    f"{option} has {brief(value)} for {pattern!r}, which has the shape "
                    f"{indices.shape}. Give one value of the shape {blank.shape} for them all, or "
                    "one for each number."
                ) from None
        numbers = numbers_of(matches)
        if numbers.size and (source[numbers] >= choices.numbering.total).all():
            raise PathError(
                f"{option} has a value for {pattern!r}, but a function computes "
                f"{choices.numbering.listing(numbers)}, so the vector has no entry for it. Name "
                "the parameters that the function reads instead."
            )
        followers = numbers[choices.is_follower[numbers]]
        asked.turn[numbers] = turn
        asked.is_outright[numbers] = is_outright(pattern)
        asked.is_for_followers[numbers] = followers.size == numbers.size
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


def fill(choices: Choices, values: Mapping[str, Any], default: Any) -> Array:
    """What `Parameters.fill` gives."""
    numbering, size = choices.numbering, choices.free.size
    entries = [(key, numbering.find_some(key), value) for key, value in by_pattern(values, "fill")]
    kinds = {np.asarray(value).dtype.kind for value in (default, *values.values())}
    dtype = float if kinds <= set("iuf") else bool if kinds == {"b"} else object
    # A value for several numbers says nothing of the shape of one entry.
    for_scalars = [v for _, matches, v in entries if any(m.indices.size == 1 for m in matches)]
    is_whole = _is_whole_vector(default, size, for_scalars)
    result = np.full(np.shape(default) if is_whole else (size, *np.shape(default)), default, dtype)
    asked = spread(choices, entries, np.zeros(result.shape[1:], dtype), "fill")

    numbers = np.flatnonzero((asked.turn >= 0) & choices.is_free[choices.source])
    numbers = numbers[np.argsort(asked.turn[numbers], kind="stable")]
    # A leader's own value stands, unless that came from a pattern for leader and follower alike.
    may_write = (asked.turn[choices.source[numbers]] < 0) | asked.went_with_leader[numbers]
    writers = numbers[may_write | choices.is_free[numbers]]
    result[choices.entry_of[writers]] = asked.values[writers]
    is_lost = _differ(asked.values[numbers], result[choices.entry_of[numbers]])
    for number in numbers[is_lost & asked.is_for_followers[numbers]][:1]:
        leader = choices.leader_of(number)
        warn(
            f"fill has a value for {numbering.name(number)}, which follows {leader}, but their one "
            f"entry has been given another: {result[choices.entry_of[number]]}. Give a value only "
            f"for {leader}. To combine bounds, use Parameters(bounds=...)."
        )
    return result
