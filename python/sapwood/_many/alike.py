"""Runs parts with `alike=True`: the function is traced once for each structure, under `vmap`."""

import numbers
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._errors import LeafError, OptionError, PathError, type_name
from sapwood._many import batches
from sapwood._many.columns import Columns
from sapwood._many.results import Results, type_of, with_type
from sapwood._paths import patterns
from sapwood._paths.changes import Changes
from sapwood._paths.cursor import Cursor
from sapwood._rules import classes, meanings, static_keys
from sapwood._rules.leaves import can_stack
from sapwood._rules.wording import leaf_problem, show


def run_alike(
    fn: Callable[[Any], Any], results: Results, vary: Sequence[str], batch_size: int | None
) -> None:
    parts = results.parts
    for pattern in vary if parts else ():
        _require_match(pattern, parts)
    structures: dict[Hashable, tuple[Any, dict[int, list[Any]]]] = {}
    for member, part in enumerate(parts):
        varied = []
        if vary:
            root = Cursor(part)
            places = _varied(root, vary)
            varied = [place.value for place in places]
            part = _with_values(root, places, [type(value)(0) for value in varied])
        leaves, treedef = _compat.flatten(part)
        leaves += varied
        key = treedef, *(_leaf_key(leaf, part) for leaf in leaves)
        structures.setdefault(key, (treedef, {}))[1][member] = leaves
    for treedef, table in structures.values():
        if len(table) == 1:
            [member] = table
            results.add(member, fn(parts[member]))
        else:
            _run_structure(fn, results, treedef, table, vary, batch_size)


def _run_structure(
    fn: Callable[[Any], Any],
    results: Results,
    treedef: Any,
    table: dict[int, list[Any]],
    vary: Sequence[str],
    batch_size: int | None,
) -> None:
    members, columns = list(table), Columns(list(table.values()))

    def for_row(row: Any) -> batches.Outputs:
        values = columns.values(row)
        part = treedef.unflatten(values[: treedef.num_leaves])
        if vary:
            root = Cursor(part)
            part = _with_values(root, _varied(root, vary), values[treedef.num_leaves :])
        leaves = results.open(members[0], fn(part))
        terms = [
            with_type(jnp.asarray(leaf), collector.type_on_device(leaf) or type_of(leaf))
            for collector, leaf in zip(results.collectors, leaves, strict=True)
        ]
        return (terms, []) if results.is_sum else ([], terms)

    added, stacked = batches.mapped(for_row, columns.blocks, batch_size)
    for collector, merged in zip(results.collectors, added + stacked, strict=True):
        collector.add_merged(members, merged)


def _leaf_key(leaf: Any, part: Any) -> Hashable:
    """Equal for leaves that can share a column."""
    if isinstance(leaf, _compat.Tracer) or (can_stack(leaf) and not meanings.is_array_subclass(leaf)):
        return jax.typeof(leaf)
    if classes.can_register(type(leaf)):
        place = next(each for each in Cursor(part).leaves() if each.value is leaf)
        raise LeafError(f"Cannot see inside {place.label} of a part: {leaf_problem(leaf)}")
    return static_keys.key_if_any(leaf) or id(leaf)


def _require_match(pattern: str, parts: Sequence[Any]) -> None:
    tokens = patterns.parse(pattern)
    if not any(patterns.search(Cursor(part), tokens) for part in parts):
        raise PathError(
            f"vary= names a path that no part has. Paths start inside a part: in part 0 "
            f"({type_name(parts[0])}), {patterns.no_match(Cursor(parts[0]), pattern)}"
        )


def _varied(root: Cursor, vary: Sequence[str]) -> list[Cursor]:
    """The static numbers at or below the places that the patterns name."""
    named = [place for each in vary for place in patterns.search(root, patterns.parse(each))]
    for place in named:
        if place.is_static and not place.inner and not _is_number(place.value):
            raise OptionError(
                f"vary= names {place.label} of a {type_name(root.value)}, which holds "
                f"{show(place.value)}. Only numbers can be traced: leave it out, and each of its "
                "values gets a trace of its own."
            )
    return list(dict.fromkeys(each for place in named for each in _static_numbers(place)))


def _static_numbers(place: Cursor) -> Iterator[Cursor]:
    if place.is_static and _is_number(place.value):
        yield place
    for each in place.inner or ():
        yield from _static_numbers(each)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Number | np.bool_) and can_stack(value)


def _with_values(root: Cursor, places: Sequence[Cursor], values: Sequence[Any]) -> Any:
    changes = Changes()
    for place, value in zip(places, values, strict=True):
        changes.replace(place, value)
    return changes.result(root)
