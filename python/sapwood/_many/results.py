"""Checks that the results of all the parts are alike, and stacks or adds them.

Each kind of part gives one `Outcome`. `loops` compares each with the first, and at the end has this
module put them together, leaf by leaf, in the order of the parts.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._batching import rows
from sapwood._errors import LeafError, StructureError, type_name
from sapwood._explain.diff import structural_summary
from sapwood._paths import ordering
from sapwood._paths.cursor import Cursor
from sapwood._rules import meanings
from sapwood._rules.leaves import can_stack


class Form(NamedTuple):
    """All that must be the same in every part's result."""

    treedef: Any
    shapes: Sequence[tuple[int, ...]]
    paths: Sequence[str]  # These are for messages.
    rebuild: ordering.Rebuild

    def example(self) -> Any:
        return self.treedef.unflatten([np.broadcast_to(0.0, shape) for shape in self.shapes])


class Outcome(NamedTuple):
    """The results of some parts. Each leaf, known by its number, is in one of the two dicts."""

    members: Sequence[int]
    form: Form
    separate: dict[int, Sequence[Any]]  # One value for each member.
    together: dict[int, Any]  # A row for each member, or for a sum, the total of those rows.


def open_result(result: Any, member: int) -> tuple[list[Any], Form]:
    root = Cursor(result)
    leaves, treedef = root.leaves(), _compat.structure(result)
    for leaf in leaves:
        if not can_stack(leaf.value):
            raise LeafError(
                f"The result for part {member} holds a {type_name(leaf.value)} at {leaf.label}, "
                "not a number or an array. Return its numbers, or pass its class to register_model."
            )
    shapes = [np.shape(leaf.value) for leaf in leaves]
    paths, rebuild = [leaf.path for leaf in leaves], ordering.rebuilder(root, treedef.unflatten)
    return [leaf.value for leaf in leaves], Form(treedef, shapes, paths, rebuild)


def of_one_part(result: Any, member: int) -> Outcome:
    leaves, form = open_result(result, member)
    return Outcome([member], form, {number: [leaf] for number, leaf in enumerate(leaves)}, {})


def require_alike(first: Outcome, other: Outcome, all_parts: Sequence[Any]) -> None:
    one, two = (
        f"part {each.members[0]} ({type_name(all_parts[each.members[0]])})"
        for each in (first, other)
    )
    left, right = first.form, other.form
    if left.treedef != right.treedef:
        raise StructureError(
            f"The results for {one} and {two} differ in structure. Return the same structure for "
            f"every part:{structural_summary(left.example(), right.example())}"
        )
    for path, shape, other_shape in zip(left.paths, left.shapes, right.shapes, strict=True):
        if shape != other_shape:
            raise StructureError(
                f"The result{path and f' at {path}'} has the shape {shape} for {one}, but "
                f"{other_shape} for {two}. Give them one shape, with jnp.broadcast_to or by "
                "padding, or pass those parts in separate calls."
            )


def _separate_values(outcomes: Sequence[Outcome], number: int) -> dict[int, Any]:
    """One leaf's values, for the members that have their own, in the order of the parts."""
    by_member: dict[int, Any] = {}
    for each in outcomes:
        if number in each.separate:
            by_member.update(zip(each.members, each.separate[number], strict=True))
    return {member: by_member[member] for member in sorted(by_member)}


def _require_bare(by_member: dict[int, Any], path: str, by: str) -> None:
    for member, value in by_member.items():
        if meanings.is_array_subclass(value):
            meanings.require_bare(
                value, f"The result for part {member}{path and f' at {path}'}", by
            )


def stack_leaf(outcomes: Sequence[Outcome], number: int) -> Any:
    separate = _separate_values(outcomes, number)
    segments = [
        rows.Segment(each.members, each.together[number])
        for each in outcomes
        if number in each.together
    ]
    _require_bare(separate, outcomes[0].form.paths[number], "map_parts")
    column = list(separate.values())
    if not segments and not any(isinstance(value, jax.Array) for value in column):
        return np.array(column)
    if column:
        segments.append(rows.Segment(list(separate), rows.join(column)))
    return rows.merge(segments)


def sum_leaf(outcomes: Sequence[Outcome], number: int) -> Any:
    terms = [each.together[number] for each in outcomes if number in each.together]
    separate = _separate_values(outcomes, number)
    if any(isinstance(term, jax.Array) for term in (*terms, *separate.values())):
        _require_bare(separate, outcomes[0].form.paths[number], "a sum with JAX arrays")
    terms += separate.values()
    # Python's `sum` would start from 0, and so send a host number to the device.
    return functools.reduce(operator.add, map(_counted, terms))


def _counted(term: Any) -> Any:
    """Bools as ints, since adding two arrays of bools would give their `or`."""
    return 0 + term if np.dtype(getattr(term, "dtype", type(term))).kind == "b" else term


@functools.partial(jax.jit, inline=True)
def sum_rows(block: Any) -> Any:
    """What adding the rows to 0 gives: their own dtype and weak type, or for bools, a count."""
    is_bool = block.dtype == bool
    total = jnp.sum(block, axis=0, promote_integers=is_bool)
    return rows.weaken(total) if is_bool or jax.typeof(block).weak_type else total
