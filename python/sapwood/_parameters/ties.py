"""Works out, for each number of a model, which number it copies.

It turns the patterns of `Parameters(tied=...)` into one array of indices, with chains of ties
followed to their ends, and refuses ties that do not fit or that form a cycle.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sapwood._errors import PathError, StructureError
from sapwood._parameters.numbering import Indices, Numbering


def resolve(numbering: Numbering, ties: Iterable[tuple[Any, Any]]) -> Indices:
    """For each number, its ultimate leader, or itself if it follows none."""
    leader_of = np.arange(numbering.total)
    for followers, leader in ties:
        leaders = numbering.find_some(leader)
        if len(leaders) != 1:
            raise PathError(
                f"{followers!r} is tied to {leader!r}, which matches {len(leaders)} parts. "
                "Name one."
            )
        # A pattern may take in the leader along with its followers, as "*.sigma" does.
        matches = [m for m in numbering.find_some(followers) if not _same(m, leaders[0])]
        if not matches:
            raise StructureError(f"{followers!r} is tied to itself, a cycle. Remove the tie.")
        for match in matches:
            shapes = [[indices.shape for indices in side] for side in (match, leaders[0])]
            if shapes[0] != shapes[1]:
                left, right = (each[0] if len(each) == 1 else each for each in shapes)
                raise StructureError(
                    f"Cannot tie {followers!r} to {leader!r}: the shape is {left} at "
                    f"{numbering.name(int(match[0].flat[0]))}, and {right} at the leader. "
                    "Tie parts of one shape, both real or both complex."
                )
            for follower_indices, leader_indices in zip(match, leaders[0], strict=True):
                leader_of[follower_indices] = leader_indices
    return _follow_chains(numbering, leader_of)


def _same(first: list[Indices], second: list[Indices]) -> bool:
    return len(first) == len(second) and all(map(np.array_equal, first, second))


def _follow_chains(numbering: Numbering, leader_of: Indices) -> Indices:
    followers = np.flatnonzero(leader_of != np.arange(numbering.total))
    source = leader_of.copy()
    for _ in range(len(followers).bit_length()):  # Each round doubles the distance covered.
        source[followers] = source[source[followers]]
    ends = source[followers]
    for start in ends[leader_of[ends] != ends][:1]:
        cycle = [start]
        while (following := leader_of[cycle[-1]]) != start:
            cycle.append(following)
        chain = " -> ".join(numbering.name(number) for number in (*cycle, start))
        raise StructureError(
            f"The ties form a cycle: {chain}. Remove one, so that a leader is left."
        )
    return source
