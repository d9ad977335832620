"""Keeps the order of dicts in sapwood's own tools.

JAX sorts a dict's keys, so code that iterates over a rebuilt dict would meet its items in another
order. The rebuild that mends this can also keep a shared part as one object.
"""

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from sapwood import _compat
from sapwood._backend import plan_for
from sapwood._paths.cursor import Cursor

Rebuild = Callable[[list[Any]], Any]
"""From leaves, in JAX's order, to a tree."""


def rebuilder(
    root: Cursor, otherwise: Rebuild, repeats: Mapping[Cursor, Cursor] | None = None
) -> Rebuild:
    """A rebuild that keeps each dict's order. It is `otherwise` if there is nothing to keep.

    Each key of `repeats` gets the very object that is made for its value, which stands earlier in
    the tree. The leaves below those keys are left out of the list that the rebuild takes.
    """
    repeats = repeats or {}
    walked = list(root.walk(not_below=repeats))
    # A piece is built on its own, and the piece around it then takes it in the place of a leaf.
    pieces = {cursor for cursor in walked if cursor not in repeats and cursor.is_unsorted_dict}
    pieces.update(repeats.values())
    if not pieces:
        return otherwise
    leaves = (cursor for cursor in walked if not cursor.is_static and cursor.inner is None)
    position = {leaf: index for index, leaf in enumerate(leaves)}
    stops = pieces | repeats.keys()
    steps: list[tuple[Callable[[list[Any]], Any], Rebuild]] = []

    def add_step(piece: Cursor) -> int:
        if piece not in position:
            ends, build = _piece_builder(piece, stops)
            inputs = [add_step(repeats.get(end, end)) for end in ends]
            steps.append((_picker(inputs), build))
            position[piece] = len(position)
        return position[piece]

    add_step(root)

    def rebuild(leaves: list[Any]) -> Any:
        made = leaves.copy()
        for pick, build in steps:
            made.append(build(pick(made)))
        return made[-1]

    return rebuild


def _picker(positions: list[int]) -> Callable[[list[Any]], list[Any]]:
    start = positions[0] if positions else 0
    if positions == list(range(start, start + len(positions))):
        return operator.itemgetter(slice(start, start + len(positions)))
    pick = operator.itemgetter(*positions)
    return lambda made: list(pick(made))


def _piece_builder(piece: Cursor, stops: set[Cursor]) -> tuple[list[Cursor], Rebuild]:
    """The leaves and the other pieces that are next below this one, and what makes it of them."""
    nodes = [piece]
    for child in piece.children:
        nodes += [cursor for cursor in child.walk(not_below=stops) if not cursor.is_static]
    is_end = [node is not piece and (node in stops or node.inner is None) for node in nodes]
    ends = list(itertools.compress(nodes, is_end))
    answers = iter(is_end)  # JAX asks about the same nodes, in the same order.
    treedef = _compat.structure(piece.value, is_leaf=lambda _: next(answers))
    build: Rebuild = treedef.unflatten
    if stops.isdisjoint(ends):
        build = plan_for(piece.value).rebuild
    if not piece.is_unsorted_dict:
        return ends, build
    blank = piece.value.copy()
    blank.update(dict.fromkeys(blank))
    return ends, lambda leaves: blank | build(leaves)
