"""Works out, for each number of a model, which number it copies.

It turns the entries of `Parameters(tied=...)` into one array of indices, with chains of ties
followed to their ends, and refuses ties that do not fit or that form a cycle. What a function
computes gets indices of its own, after the model's, and its followers copy those.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sapwood._errors import PathError, StructureError, brief
from sapwood._parameters import pairing
from sapwood._parameters.numbering import Indices, Match, Numbering, Numbers, numbers_of
from sapwood._paths import patterns

_MOST_LINKS = 12  # An error names this many numbers of a cycle.


class Tie(NamedTuple):
    pattern: object
    followers: list[Match]
    leader: Any  # This is a pattern or a function.


class Computed(NamedTuple):
    """A function that leads some numbers."""

    function: Callable[[Any], Any]
    follower: Match  # The result must fit this. Any other follower has the same form.
    span: slice  # The result's numbers have these indices.


def resolve(
    numbering: Numbering, ties: Iterable[Tie], may_pair_by_position: bool, doubts: list[str]
) -> tuple[Indices, list[Computed]]:
    """For each number, its ultimate leader, or itself if it follows none; and the functions."""
    leader_of, computed = np.arange(numbering.total), []
    count = numbering.total
    for tie in ties:
        if not callable(tie.leader):
            for followers, leaders in _copies(numbering, tie, may_pair_by_position, doubts):
                is_other = followers != leaders  # A shared part may lie on both sides.
                leader_of[followers[is_other]] = leaders[is_other]
            continue
        for alike in _of_one_form(tie.followers):
            span = slice(count, count := count + alike[0].indices.size)
            computed.append(Computed(tie.leader, alike[0], span))
            leader_of[numbers_of(alike)] = np.tile(np.arange(span.start, span.stop), len(alike))
    source = _follow_chains(numbering, np.append(leader_of, np.arange(numbering.total, count)))
    # A later tie may have taken all of a function's followers.
    is_used = np.zeros(count, bool)
    is_used[source[: numbering.total]] = True
    return source, [each for each in computed if is_used[each.span].any()]


def _of_one_form(matches: list[Match]) -> Iterable[list[Match]]:
    groups: dict[object, list[Match]] = {}
    for match in matches:
        skipped = len(match.cursor.path)
        form = [(c.path[skipped:], n.shape, n.is_complex) for c, n in match.leaves.items()]
        groups.setdefault(tuple(form), []).append(match)
    return groups.values()


def _copies(
    numbering: Numbering, tie: Tie, may_pair_by_position: bool, doubts: list[str]
) -> Iterator[tuple[Indices, Indices]]:
    """The indices of each following leaf, and of what it copies, in one shape."""
    if not isinstance(tie.leader, str | int):
        raise PathError(
            f"{tie.pattern!r} is tied to {brief(tie.leader)}. Give the path of its leader, or a "
            "function of the model. To hold it at a value, set that in the model and use fixed=."
        )
    words = f"{tie.pattern!r}: {tie.leader!r}"
    try:
        offered = numbering.find_some(tie.leader)
    except PathError as error:
        if not any(patterns.derived_matches(numbering.root, patterns.parse(tie.leader))):
            raise
        fix = f"Or follow it with a function: lambda m: sapwood.get(m, {tie.leader!r})."
        raise PathError(f"{error} {fix}") from None
    leaders = pairing.leaders_for(tie.followers, offered, words, doubts)
    # A pattern may take in the leader along with its followers, as "*.sigma" does.
    pairs = [pair for pair in zip(tie.followers, leaders, strict=True) if not _is_same(*pair)]
    if not pairs:
        raise StructureError(f"{tie.pattern!r} is tied to itself, a cycle. Remove the tie.")
    for follower, leader in pairs:
        leaves = pairing.by_name(follower.cursor, follower.leaves, leader.cursor, leader.leaves)
        if leaves is None and may_pair_by_position:
            leaves = list(leader.leaves)
        if leaves is None:
            raise pairing.mismatch(follower, leader.cursor.label, leader.leaves)
        for (cursor, numbers), leaf in zip(follower.leaves.items(), leaves, strict=True):
            leading = leader.leaves[leaf]
            is_spread = not leading.shape and leading.is_complex == numbers.is_complex
            if not is_spread and leading.indices.shape != numbers.indices.shape:
                raise StructureError(
                    f"Cannot make the tie {words}: {cursor.label} is {_form(numbers)}, and "
                    f"{leaf.label} is {_form(leading)}. A leader must have its follower's shape or "
                    "be a scalar, and both must be real or both complex."
                )
            yield numbers.indices, np.broadcast_to(leading.indices, numbers.indices.shape)


def _form(numbers: Numbers) -> str:
    return f"{'complex' if numbers.is_complex else 'real'} with the shape {numbers.shape}"


def _is_same(first: Match, second: Match) -> bool:
    return first.cursor is second.cursor and np.array_equal(first.indices, second.indices)


def _follow_chains(numbering: Numbering, leader_of: Indices) -> Indices:
    followers = np.flatnonzero(leader_of != np.arange(leader_of.size))
    source = leader_of.copy()
    for _ in range(len(followers).bit_length()):  # Each round doubles the distance covered.
        source[followers] = source[source[followers]]
    ends = source[followers]
    for start in ends[leader_of[ends] != ends][:1]:
        cycle = [start]
        while (following := leader_of[cycle[-1]]) != start:
            cycle.append(following)
        raise cycle_error(list(map(numbering.name, cycle[:_MOST_LINKS])), len(cycle))
    return source


def cycle_error(names: list[str], length: int, more: str = "") -> StructureError:
    chain = " -> ".join([*names[:_MOST_LINKS], *["..."] * (length > _MOST_LINKS), names[0]])
    return StructureError(
        f"The ties form a cycle: {chain}. Remove one, so that a leader is left.{more}"
    )
