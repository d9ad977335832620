"""`stack` and `unstack`: between a list of trees and one tree with a leading axis.

A plan checks that the trees have one structure while it collects their leaves. Host values are then
stacked by NumPy, and device arrays by `rows`.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from sapwood import _compat
from sapwood._backend import plan_for
from sapwood._batching import rows
from sapwood._errors import LeafError, StructureError, listing, type_name
from sapwood._explain.diff import leaves_by_name, structural_summary
from sapwood._paths import ordering
from sapwood._paths.cursor import Cursor
from sapwood._rules import meanings, wording
from sapwood._rules.leaves import can_stack

_Tree = TypeVar("_Tree")


def _one_of_each_type(column: Sequence[Any]) -> Collection[Any]:
    """A sample on which to run the checks that depend only on a value's type."""
    return dict(zip(map(type, column), column, strict=True)).values()


def _stack_column(column: Sequence[Any], leaf: Cursor) -> Any:
    one_of_each = _one_of_each_type(column)
    for item in one_of_each:
        if not can_stack(item):
            raise LeafError(
                f"Cannot stack {leaf.label}: it holds a {type_name(item)}, not a number or an "
                "array. Make it static, or pass its class to register_model."
            )
    if any(map(meanings.is_array_subclass, one_of_each)):
        for index, item in enumerate(column):
            meanings.require_bare(item, f"In tree {index}, {leaf.label}", "stack")
    try:
        if any(isinstance(item, jax.Array) for item in one_of_each):
            return rows.join(column)
        return np.array(column)
    except (TypeError, ValueError):
        shapes = [np.shape(item) for item in column]
        for index, shape in enumerate(shapes):
            if shape != shapes[0]:
                raise StructureError(
                    f"Cannot stack {leaf.label}: its shape is {shapes[0]} in tree 0 and {shape} in "
                    f"tree {index}. Pad them to one shape, or stack them apart."
                ) from None
        raise


def stack(trees: Iterable[_Tree]) -> _Tree:
    """One tree whose leaves have a new leading axis, from trees of one structure.

    Host values become NumPy arrays without any JAX call. Device arrays stay on the device.
    Attributes are matched by name, and dicts keep the first tree's order.

    Examples:
        >>> sw.stack([{"mass": 1.0}, {"mass": 2.0}])
        {'mass': array([1., 2.])}
    """
    if not isinstance(trees, Iterable):
        raise StructureError(f"stack was given one {type_name(trees)}. Pass a list of trees.")
    trees = list(trees)
    if not trees:
        raise StructureError("stack was given no trees. Pass at least one.")
    root = Cursor(trees[0])
    leaves = root.leaves()
    plan = plan_for(trees[0])
    leaves_of, table = _compat.own_flatten(plan.leaves), []
    for index, tree in enumerate(trees):
        row = leaves_of(tree)
        if row is None and (row := leaves_by_name(root, tree)) is None:
            raise StructureError(
                f"Cannot stack tree 0 with tree {index}, since only leaves may differ:"
                + structural_summary(trees[0], tree)
            )
        table.append(row)
    columns = list(map(_stack_column, zip(*table, strict=True), leaves))
    stacked: _Tree = ordering.rebuilder(root, plan.rebuild)(columns)
    return stacked


def unstack(tree: _Tree) -> list[_Tree]:
    """The inverse of `stack`: one tree for each index of the leaves' leading axis.

    Examples:
        >>> [float(tree["mass"]) for tree in sw.unstack({"mass": np.array([1.0, 2.0])})]
        [1.0, 2.0]
    """
    root = Cursor(tree)
    leaves = root.leaves()
    by_size: dict[int, list[Cursor]] = {}
    for leaf in leaves:
        if not getattr(leaf.value, "shape", ()):
            raise StructureError(
                f"Cannot unstack {leaf.label}: {wording.show(leaf.value)} has no leading axis. "
                "Broadcast it to the others' length first."
            )
        if not isinstance(leaf.value.shape[0], int):
            raise StructureError(
                f"Cannot unstack {leaf.label}: {wording.show(leaf.value)} has a leading axis of "
                "symbolic length, and a list cannot. Map over it with vmap or scan."
            )
        by_size.setdefault(leaf.value.shape[0], []).append(leaf)
    if not by_size:
        raise StructureError("Cannot unstack a tree without leaves: its length is unknown.")
    if len(by_size) > 1:
        sizes = (f"\n  {n}: {listing((p.label for p in at), 3)}" for n, at in by_size.items())
        raise StructureError(f"Cannot unstack: the leading axes differ in size:{''.join(sizes)}")
    if 0 in by_size:
        return []
    columns = [
        rows.split(leaf.value) if isinstance(leaf.value, jax.Array) else list(leaf.value.copy())
        for leaf in leaves
    ]
    rebuild = ordering.rebuilder(root, _compat.structure(tree).unflatten)
    return [rebuild(list(row)) for row in zip(*columns, strict=True)]
