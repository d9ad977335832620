"""Runs parts with `alike=True`: the function is traced once for each structure, under `vmap`."""

import dataclasses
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
from sapwood._many.programs import source_of
from sapwood._many.results import Results, type_of, with_type
from sapwood._paths import ordering, patterns
from sapwood._paths.cursor import Cursor
from sapwood._rules import classes, introspection, meanings, split, static_keys
from sapwood._rules.leaves import can_stack, jax_type
from sapwood._rules.wording import leaf_problem, show


def run_alike(
    fn: Callable[[Any], Any],
    parts: Sequence[Any],
    results: Results,
    vary: Sequence[str],
    batch_size: int | None,
) -> None:
    for pattern in vary if parts else ():
        _require_match(pattern, parts)
    tables: dict[Hashable, dict[int, list[Any]]] = {}
    for member, part in enumerate(parts):
        varied = []
        if vary:
            varied = [place.value for place in _varied(Cursor(part), vary)]
            part = _with_varied(part, vary, [0] * len(varied))
        leaves, structure = _flatten(part)
        leaves += varied
        key = structure, *(_leaf_key(leaf, part) for leaf in leaves)
        tables.setdefault(key, {})[member] = leaves
    for table in tables.values():
        if len(table) == 1:
            [member] = table
            results.add(member, fn(parts[member]))
        else:
            _run_structure(fn, parts, results, table, vary, batch_size)


def _flatten(part: Any) -> tuple[list[Any], Hashable]:
    """A part's leaves, and its structure with the order of each dict, which a treedef lacks."""
    orders: list[Hashable] = []

    def note_order(node: Any) -> bool:
        if isinstance(node, dict):
            orders.append(tuple(node))
        return False

    leaves, treedef = jax.tree.flatten(part, is_leaf=note_order)
    return leaves, (treedef, *orders)


def _run_structure(
    fn: Callable[[Any], Any],
    parts: Sequence[Any],
    results: Results,
    table: dict[int, list[Any]],
    vary: Sequence[str],
    batch_size: int | None,
) -> None:
    members, columns = list(table), Columns(list(table.values()))
    first = parts[members[0]]
    treedef = _compat.structure(first)
    rebuild = ordering.rebuilder(Cursor(first), treedef.unflatten)

    def for_row(row: Any) -> batches.Outputs:
        values = columns.values(row)
        part = rebuild(values[: treedef.num_leaves])
        if vary:
            part = _with_varied(part, vary, values[treedef.num_leaves :])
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
    if isinstance(leaf, jax.Array):
        return jax.typeof(leaf), source_of(leaf)
    if can_stack(leaf):
        leaf_type = None if meanings.is_array_subclass(leaf) else jax_type(leaf)
        return leaf_type if leaf_type and not _would_wrap(leaf, leaf_type.dtype) else id(leaf)
    if classes.can_register(type(leaf)):
        place = next(each for each in Cursor(part).leaves() if each.value is leaf)
        raise LeafError(f"Cannot see inside {place.label} of a part: {leaf_problem(leaf)}")
    return static_keys.key_if_any(leaf) or id(leaf)


def _would_wrap(leaf: Any, dtype: Any) -> bool:
    return dtype.kind in "iu" and not np.array_equal(np.asarray(leaf).astype(dtype), leaf)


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


def _with_varied(part: Any, vary: Sequence[str], values: Sequence[Any]) -> Any:
    """A copy that holds these values in the varied places. They are static, so `update` cannot."""
    root = Cursor(part)
    new = dict(zip(_varied(root, vary), values, strict=True))
    changed = {above for place in new for above in place.lineage()}

    def copy(place: Cursor) -> Any:
        if place in new or place not in changed:
            return new.get(place, place.value)
        inner = place.inner or []
        if not place.is_registered and not dataclasses.is_dataclass(place.value):
            return place.with_children(list(map(copy, inner)))
        names = place.aux.layout.names if place.is_registered else [c.step.name for c in inner]
        node, pins = introspection.shallow_copy(place.value), {}
        for name, each in zip(names, inner, strict=True):
            value = copy(each)
            introspection.store(node, name, value)
            if each.is_static and name in split.pins_of(place.value) and split.can_pin(value):
                pins[name] = value
        if pins:  # Without them, the copy's fixed floats would be leaves.
            split.pin(node, pins)
        return node

    return copy(root)
