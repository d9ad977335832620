"""Decides what follows what, when a tie's two sides are more than one number each.

Wildcards pair the matches of two patterns, and names pair the leaves of two subtrees. `ties` asks
when the `Parameters` is made, and `formulas` when a function returns a subtree.
"""

import re
from collections.abc import Collection

from sapwood._errors import PathError, StructureError, listing
from sapwood._parameters.numbering import Match
from sapwood._paths import patterns
from sapwood._paths.cursor import Cursor
from sapwood._steps import Name, bare

_BREAK = "\0"
"""This starts each step in the text that wildcards are matched against."""


def _text(name: Name) -> str:
    return bare(name).replace(_BREAK, " ")


def _expression(selector: patterns.Selector) -> str:
    if selector is patterns.ANY_STEPS:
        return f"((?:{_BREAK}[^{_BREAK}]*)*?)"
    if selector.glob:
        return _BREAK + f"([^{_BREAK}]*)".join(map(re.escape, selector.glob.split("*")))
    words = ("[0-9]+" if type(n) is int and n < 0 else "(?!)" for n in selector.names)
    return f"{_BREAK}(?:{'|'.join([*words, *(re.escape(_text(n)) for n in selector.names)])})"


def _stood_for(match: Match) -> tuple[str, ...]:
    """What each wildcard of the pattern stood for."""
    *steps, _ = (_BREAK + _text(cursor.step.name) for cursor in match.cursor.lineage())
    matched = re.fullmatch("".join(map(_expression, match.way)), "".join(reversed(steps)))
    assert matched is not None
    return tuple(text.removeprefix(_BREAK) for text in matched.groups())


def leaders_for(
    followers: list[Match], leaders: list[Match], tie: str, doubts: list[str]
) -> list[Match]:
    """For each follower, the leader for which the first wildcards stand for the same steps."""
    if not patterns.has_wildcard(leaders[0].way):
        return leaders * len(followers)
    by_wildcards = {_stood_for(leader): leader for leader in leaders}
    count = len(next(iter(by_wildcards)))
    keys = [_stood_for(follower)[:count] for follower in followers]
    alone = [f.cursor.label for f, k in zip(followers, keys, strict=True) if k not in by_wildcards]
    if len(leaders) == 1:  # In the first release too, a leader's only match led every follower.
        if 0 < len(alone) < len(followers):
            only = leaders[0].cursor.label
            doubts.append(
                f"In the tie {tie}, there is no leader beside {listing(alone)}, so {only} leads "
                f"them all. If that is meant, write {only!r} for the leader. If not, name only the "
                "followers that have one."
            )
        return leaders * len(followers)
    if len(keys[0]) < count or len(by_wildcards) < len(leaders):
        raise PathError(
            f"In the tie {tie}, the leader matches {len(leaders)} parts. Name one, or give the "
            "followers a wildcard for each of the leader's."
        )
    if alone:
        raise PathError(
            f"In the tie {tie}, there is no leader for {listing(alone)}: wildcards pair up, and "
            f"the leaders are {listing(each.cursor.label for each in leaders)}. Name only the "
            "followers that have one."
        )
    return [by_wildcards[key] for key in keys]


def _by_key(top: Cursor, leaves: Collection[Cursor], as_tuples: bool) -> dict[object, Cursor]:
    """The leaves by their steps below `top`. `as_tuples` numbers a namedtuple's fields."""

    def name(cursor: Cursor) -> Name:
        if as_tuples and cursor.parent and isinstance(cursor.holder, tuple):
            return cursor.parent.children.index(cursor)
        return cursor.step.name

    return {
        tuple(name(each) for each in leaf.lineage() if each.depth > top.depth): leaf
        for leaf in leaves
    }


def by_name(
    follower: Cursor, followers: Collection[Cursor], leader: Cursor, leaders: Collection[Cursor]
) -> list[Cursor] | None:
    """The leaves below `leader` in the order of those below `follower`; None if names differ."""
    if len(followers) == len(leaders) == 1 and (follower in followers or leader in leaders):
        return list(leaders)
    # A plain tuple has no names, so it can only meet a namedtuple by position.
    for as_tuples in ((False, False), (True, False), (False, True)):
        wanted = _by_key(follower, followers, as_tuples[0])
        offered = _by_key(leader, leaders, as_tuples[1])
        if wanted.keys() == offered.keys():
            return [offered[key] for key in wanted]
    return None


def mismatch(follower: Match, leader: str, leaders: Collection[Cursor]) -> StructureError:
    path = follower.cursor.path
    fix = "Tie them one by one."
    if len(leaders) == 1:
        fix += f" For one number to lead them all, write {f'{path}.*'.removeprefix('.')!r}."
    return StructureError(
        f"Cannot tie {follower.cursor.label} to {leader}: subtrees pair by name, and "
        f"{listing(each.label for each in follower.leaves)} do not pair with "
        f"{listing(each.label for each in leaders) or 'no numbers'}. {fix}"
    )
