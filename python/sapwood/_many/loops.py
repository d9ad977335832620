"""The public `map_parts` and `sum_parts`.

They check their arguments, and choose among three ways to run: the plain loop, a recording of every
part, or one trace for each structure.
"""

import dataclasses
import numbers
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._arguments import as_names
from sapwood._errors import (
    LeafError,
    OptionError,
    PathError,
    StructureError,
    brief,
    type_name,
    warn,
)
from sapwood._many import kinds
from sapwood._many.programs import source_of
from sapwood._many.recording import Recorder
from sapwood._many.results import Results, type_of, with_type
from sapwood._paths import ordering, patterns
from sapwood._paths.cursor import Cursor
from sapwood._rules import classes, introspection, meanings, split, static_keys
from sapwood._rules.leaves import can_stack, jax_type
from sapwood._rules.wording import leaf_problem, show

_Part = TypeVar("_Part")


def map_parts(
    fn: Callable[[_Part], Any],
    parts: Iterable[_Part],
    *,
    alike: bool = False,
    vary: str | Iterable[str] = (),
    batch_size: int | None = None,
) -> Any:
    """What `stack([fn(part) for part in parts])` gives, compiled once for each kind of part.

    `fn` is called on every part, in order. Inside a compiled function, the calls that do the same
    JAX work on different numbers are one kind, and the program holds that work only once.

    Args:
        fn: Takes one part. Its results must agree in structure and shape.
        parts: Any objects, of mixed classes, in any order.
        alike: A promise that `fn` would work under `jax.vmap`. It is then called only once for each
            pytree structure among the parts, on tracers, which is quicker for thousands of parts.
        vary: With `alike`, patterns for static numbers that are to be traced, so that they do not
            make structures differ. They start inside a part. Without `alike`, this has no effect.
        batch_size: The most parts to compute at once, to bound memory.

    Examples:
        >>> lines = [{"flux": 1.0, "width": 2.0}, {"flux": 3.0, "width": 4.0}]
        >>> sw.map_parts(lambda line: line["flux"] / line["width"], lines).tolist()
        [0.5, 0.75]
    """
    results = Results(is_sum=False)
    _run(fn, _iterator(parts, "map_parts"), results, alike, vary, batch_size)
    if not results.part_names:
        raise StructureError(
            "map_parts was given no parts, so the shape of its result is unknown. Pass at least "
            "one, or use sum_parts, for which an empty sum is 0."
        )
    return results.combined()


def sum_parts(
    fn: Callable[[_Part], Any],
    parts: Iterable[_Part],
    *,
    alike: bool = False,
    vary: str | Iterable[str] = (),
    batch_size: int | None = None,
) -> Any:
    """The sum of `fn(part)` over the parts, leaf by leaf; 0 if there are none.

    It works as `map_parts` does, and takes the same arguments. The results' shapes need only
    broadcast together.

    Examples:
        >>> lines = [{"flux": 1.0, "width": 2.0}, {"flux": 3.0, "width": 4.0}]
        >>> sw.sum_parts(lambda line: line["flux"] / line["width"], lines)
        1.25
    """
    results = Results(is_sum=True)
    _run(fn, _iterator(parts, "sum_parts"), results, alike, vary, batch_size)
    return results.combined() if results.part_names else 0


def _iterator(parts: Iterable[Any], function: str) -> Iterator[Any]:
    if isinstance(parts, Mapping):
        raise StructureError(
            f"{function} was given a {type_name(parts)}, whose items would be its keys. "
            "Pass parts.values()."
        )
    try:
        return iter(parts)
    except TypeError:
        raise StructureError(
            f"{function} was given one {type_name(parts)} as its parts. Pass the function first, "
            "and then a list of parts."
        ) from None


def _checked_batch_size(batch_size: Any) -> int | None:
    if batch_size is None:
        return None
    if isinstance(batch_size, bool) or not hasattr(batch_size, "__index__") or batch_size < 1:
        raise OptionError(
            f"batch_size= was given {brief(batch_size)}. Pass a positive int, or None to compute "
            "all the parts at once."
        )
    return operator.index(batch_size)


def _is_staging() -> bool:
    """Whether operations join a program, instead of running at once.

    They run at once under a `grad` or `vmap` with no `jit` around it. There is then nothing to
    compile, and the function may read the values that it computes.
    """
    return _compat.under_trace() and not _compat.is_concrete(jax.lax.iota(np.int32, 1))


def _can_record() -> bool:
    if _compat.LACKING_TO_RECORD:
        warn(f"{_compat.LACKING_TO_RECORD[0]} Until then each part is compiled by itself, slowly.")
    return not _compat.LACKING_TO_RECORD


def _run(
    fn: Callable[[Any], Any],
    parts: Iterator[Any],
    results: Results,
    alike: bool,
    vary: Any,
    batch_size: Any,
) -> None:
    vary, batch_size = as_names(vary, "vary"), _checked_batch_size(batch_size)
    if alike:
        run_alike(fn, [part for _, part in results.numbered(parts)], results, vary, batch_size)
    elif _is_staging() and _can_record():
        Recorder(_compat.current_trace(), results, batch_size).record(fn, parts)
    else:
        for member, part in results.numbered(parts):
            results.add(member, fn(part))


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
    members, columns = list(table), kinds.Columns(list(table.values()))
    first = parts[members[0]]
    treedef = _compat.structure(first)
    rebuild = ordering.rebuilder(Cursor(first), treedef.unflatten)

    def for_row(row: Any) -> kinds.Outputs:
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

    added, stacked = kinds.mapped(for_row, columns.blocks, batch_size)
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
