"""Keeps the order of dicts, and forgives the order of attributes, in sapwood's own tools.

JAX sorts a dict's keys, so code that iterates over a rebuilt dict would meet its items in another
order. And two instances whose constructor took another branch may store the same attributes in two
orders, which JAX takes for two structures.
"""

from collections.abc import Callable
from typing import Any

from sapwood import _compat
from sapwood._backend import CHILD, core
from sapwood._paths.cursor import Cursor

Rebuild = Callable[[list[Any]], Any]
"""From leaves, in JAX's order, to a tree."""


def rebuilder(root: Cursor, otherwise: Rebuild) -> Rebuild:
    """A rebuild that keeps each dict's order. It is `otherwise` if all of them are sorted."""
    unsorted = (cursor for cursor in root.walk() if cursor.is_unsorted_dict)
    spine = {above for cursor in unsorted for above in cursor.lineage()}
    return _rebuilder_of(root, spine) if spine else otherwise


def _rebuilder_of(node: Cursor, spine: set[Cursor]) -> Rebuild:
    """Only nodes on the way to an unsorted dict are made in Python. A plan makes all the rest."""
    inner: list[tuple[slice, Rebuild]] = []
    start = 0
    for child in node.children:
        stop = start + len(child.leaves())
        if child in spine:
            inner.insert(0, (slice(start, stop), _rebuilder_of(child, spine)))
        start = stop
    others = [0.0 if child in spine else child.value for child in node.children]
    children_from = core.make_plan(others, None, (), (), _compat.structure(others), None).rebuild
    assemble = node.assembler()

    def rebuild(leaves: list[Any]) -> Any:
        if inner:
            leaves = leaves.copy()
            for span, rebuild_child in inner:  # The last comes first, so the others stay in place.
                leaves[span] = [rebuild_child(leaves[span])]
        return assemble(children_from(leaves))

    return rebuild


def leaves_by_name(model: Cursor, tree: Any) -> list[Any] | None:
    """The leaves of `tree` in the order of `model`'s; None if more than attribute order differs."""
    leaves, pending = [], [(model, Cursor(tree))]
    while pending:
        expected, actual = pending.pop()
        if expected.inner is None and actual.inner is None:
            leaves.append(actual.value)
            continue
        children = _matching_children(expected, actual)
        if children is None or len(children) != len(expected.children):
            return None
        pending += reversed(list(zip(expected.children, children, strict=True)))
    return leaves


def _matching_children(expected: Cursor, actual: Cursor) -> list[Cursor] | None:
    if type(expected.value) is not type(actual.value) or not (expected.inner and actual.inner):
        is_same_empty = _compat.structure(expected.value) == _compat.structure(actual.value)
        return [] if is_same_empty else None
    if not expected.is_registered:
        return actual.children if _compat.equal_aux(expected.aux, actual.aux) else None
    layout = expected.aux.layout
    position = {name: index for index, name in enumerate(actual.aux.layout.names)}
    if position.keys() != set(layout.names):
        return None
    order = [position[name] for name in layout.names]
    values = actual.aux.values
    if core.make_aux(layout, tuple(values[index] for index in order)) is not expected.aux:
        return None
    return [actual.inner[index] for index in order if values[index] is CHILD]
