"""Reaches one place of many trees that have one structure, at the cost of the place's depth.

A route has a step for each node on the way: the key in a dict, and otherwise the position among the
children. Unlike a cursor, it holds no values.
"""

import itertools
from typing import Any

from sapwood import _compat
from sapwood._paths.cursor import SORTED_BY_JAX, Cursor

Route = tuple[Any, ...]


def routes_in(root: Cursor) -> dict[Cursor, Route]:
    """The route to every place that is not static."""
    routes: dict[Cursor, Route] = {root: ()}
    for cursor in root.walk():
        if not cursor.is_static and cursor.inner:
            keys = (
                sorted(cursor.value) if type(cursor.value) in SORTED_BY_JAX else itertools.count()
            )
            pairs = zip(cursor.children, keys, strict=False)
            routes.update((child, (*routes[cursor], key)) for child, key in pairs)
    return routes


def _opened(node: Any) -> tuple[Any, Any]:
    """The children, and their treedef. A list or a dict stands for its own children."""
    if type(node) in (list, *SORTED_BY_JAX):
        return node, None
    return _compat.flatten(node, is_leaf=lambda each: each is not node)


def follow(tree: Any, route: Route) -> Any:
    for step in route:
        tree = (tree if type(tree) is tuple else _opened(tree)[0])[step]
    return tree


def replace(tree: Any, route: Route, value: Any) -> Any:
    """The tree with another value. Its lists and dicts are edited, so they must be the caller's."""
    if not route:
        return value
    children, treedef = _opened(tree)
    children[route[0]] = replace(children[route[0]], route[1:], value)
    return tree if treedef is None else treedef.unflatten(children)
