"""Decides what follows what, when a tie's two sides are more than one number each.

Wildcards pair the matches of two patterns, and names pair the leaves of two subtrees. `ties` asks
when the `Parameters` is made, and again when a function returns a subtree.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from sapwood._errors import PathError, StructureError, listing
from sapwood._parameters.places import Match
from sapwood._paths import patterns
from sapwood._paths.cursor import Cursor
from sapwood._steps import Name, bare


def _stood_for(root: Cursor, matches: list[Match]) -> list[tuple[object, ...]]:
    """For each match, what each wildcard of the pattern stood for."""
    ends = {way: dict(patterns.matches(root, way)) for way in {match.way for match in matches}}

    def words(cursor: Cursor, way: tuple[patterns.Selector, ...]) -> Iterator[object]:
        steps, depths = [bare(each.step.name) for each in cursor.lineage()][-2::-1], ends[way]
        for selector, start, end in zip(way, (0, *depths[cursor]), depths[cursor], strict=False):
            if selector is patterns.ANY_STEPS:
                yield steps[start] if end == start + 1 else tuple(steps[start:end])
            elif selector.glob:
                stars = "(.*)".join(map(re.escape, selector.glob.split("*")))
                yield from next(re.finditer(rf"(?s)\A{stars}\Z", steps[start])).groups()

    return [tuple(words(match.cursor, match.way)) for match in matches]


def leaders_for(
    root: Cursor, followers: list[Match], leaders: list[Match], tie: str, refusals: list[Exception]
) -> list[Match]:
    """For each follower, the leader for which the first wildcards stand for the same steps."""
    if not patterns.has_wildcard(leaders[0].way):
        return leaders * len(followers)
    by_wildcards = dict(zip(_stood_for(root, leaders), leaders, strict=True))
    count = len(next(iter(by_wildcards)))
    keys = [key[:count] for key in _stood_for(root, followers)]
    alone = [f.cursor.label for f, k in zip(followers, keys, strict=True) if k not in by_wildcards]
    lack_of_leaders = PathError(
        f"In the tie {tie}, there is no leader for {listing(alone)}: wildcards pair up, and the "
        f"leaders are {listing(each.cursor.label for each in leaders)}. Name only the followers "
        f"that have one. For one to lead them all, write {leaders[0].cursor.path!r}."
    )
    if len(leaders) == 1:  # A pattern's only match leads every follower, unless some pair with it.
        if 0 < len(alone) < len(followers):
            refusals.append(lack_of_leaders)
        return leaders * len(followers)
    if len(keys[0]) < count or len(by_wildcards) < len(leaders):
        raise PathError(
            f"In the tie {tie}, the leader matches {len(leaders)} parts. Name one, or give the "
            "followers a wildcard for each of the leader's."
        )
    if alone:
        raise lack_of_leaders
    return [by_wildcards[key] for key in keys]


class Side(NamedTuple):
    """The names in one side of a tie, without its values."""

    label: str
    labels: list[str]  # There is one for each leaf.
    keys: list[tuple[Name, ...]]  # These are the steps from the side's top to each leaf.
    numbered_keys: list[tuple[Name, ...]]  # Here a namedtuple's fields are numbered.

    @classmethod
    def of(cls, top: Cursor, leaves: Collection[Cursor]) -> "Side":
        def numbered(cursor: Cursor) -> Name:
            if cursor.parent and hasattr(cursor.holder, "_fields"):
                return cursor.parent.children.index(cursor)
            return cursor.step.name

        ways = [[each for each in leaf.lineage() if each.depth > top.depth] for leaf in leaves]
        keys = [tuple(each.step.name for each in way) for way in ways]
        numbered_keys = [tuple(map(numbered, way)) for way in ways]
        return cls(top.label, [leaf.label for leaf in leaves], keys, numbered_keys)


def by_name(follower: Side, leader: Side, may_go_by_position: bool = False) -> list[int]:
    """For each of the follower's leaves, the position of the leader's that has its name."""
    if len(follower.keys) == len(leader.keys) == 1 and () in follower.keys + leader.keys:
        return [0]
    # A plain tuple has no names, so it can only meet a namedtuple by position.
    for wanted, offered in (
        (follower.keys, leader.keys),
        (follower.numbered_keys, leader.keys),
        (follower.keys, leader.numbered_keys),
    ):
        positions = {key: position for position, key in enumerate(offered)}
        if positions.keys() == set(wanted):
            return [positions[key] for key in wanted]
    if may_go_by_position:
        return list(range(len(leader.keys)))
    fix = "Tie them one by one."
    if len(leader.keys) == 1:
        fix += f" For one number to lead them all, write {f'{follower.label}.*'!r}."
    raise StructureError(
        f"Cannot tie {follower.label} to {leader.label}: subtrees pair by name, and "
        f"{listing(follower.labels)} do not pair with {listing(leader.labels) or 'no numbers'}. "
        f"{fix}"
    )
