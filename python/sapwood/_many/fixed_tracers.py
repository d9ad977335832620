"""Keeps a derivative away from the tracers that turn out to be fixed.

`jacfwd` around a compiled function may move only some of its arguments. A column that holds both
sorts gives the fixed ones a tangent of zero, and zero times an infinite slope is a NaN that the
loop does not have. Which are fixed is known only when JAX differentiates, so a derivative rule
looks then, and runs the kind again for each pattern of free and fixed.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.custom_derivatives import SymbolicZero

from sapwood import _compat
from sapwood._batching import rows
from sapwood._many.batches import Outputs
from sapwood._many.results import type_of, with_type
from sapwood._rules.leaves import has_inexact_dtype

Table = Sequence[Sequence[Any]]


class _Operand(NamedTuple):
    """Takes a tracer's place in a table, since a rule outlives the trace that it was made in."""

    at: int


def may_be_mixed(column: Sequence[Any]) -> bool:
    """Whether a later derivative could move some of these values, and leave others fixed."""
    first = column[0]
    if not isinstance(first, _compat.Tracer) or _compat.has_tangent(first):
        return False
    return has_inexact_dtype(first) and len({id(rows.block_of(value)) for value in column}) > 1


def guarded(outputs: Outputs, run: Callable[[Table], Outputs], table: Table) -> Outputs:
    """The outputs of `run(table)`, with the rule attached."""
    tracers = {id(each): each for row in table for each in row if isinstance(each, _compat.Tracer)}
    operands = {identity: _Operand(at) for at, identity in enumerate(tracers)}
    places = [[operands.get(id(each), each) for each in row] for row in table]
    mixed = filter(may_be_mixed, zip(*table, strict=True))
    are_arguments = all(map(rows.are_stand_ins, mixed))
    unchanged = jax.custom_jvp(rows.watch_stand_ins if are_arguments else lambda first, _: first)

    def rule(primals: Any, tangents: Any) -> tuple[Outputs, Outputs]:
        return _by_pattern(run, places, *primals, *tangents)

    unchanged.defjvp(rule, symbolic_zeros=True)
    watched: Outputs = unchanged(outputs, list(tracers.values()))
    return watched


def _by_pattern(
    run: Callable[[Table], Outputs],
    places: Table,
    outputs: Outputs,
    values: list[Any],
    output_tangents: Outputs,
    tangents: list[Any],
) -> tuple[Outputs, Outputs]:
    is_free = [not isinstance(each, SymbolicZero) for each in tangents]
    groups: dict[tuple[bool, ...], list[int]] = {}
    for number, row in enumerate(places):
        pattern = tuple(is_free[each.at] for each in row if isinstance(each, _Operand))
        groups.setdefault(pattern, []).append(number)
    if len(groups) == 1:
        return outputs, output_tangents

    def run_groups(free: dict[int, Any]) -> Outputs:
        def read(each: Any) -> Any:
            return free.get(each.at, values[each.at]) if isinstance(each, _Operand) else each

        results = [run([list(map(read, places[n])) for n in each]) for each in groups.values()]
        terms, blocks = (zip(*side, strict=True) for side in zip(*results, strict=True))
        joined = (
            [functools.reduce(operator.add, each) for each in terms],
            [rows.merge(list(map(rows.Segment, groups.values(), each))) for each in blocks],
        )
        typed: Outputs = jax.tree.map(
            lambda new, old: with_type(new, type_of(old)), joined, outputs
        )
        return typed

    free = [at for at, each in enumerate(values) if is_free[at] and has_inexact_dtype(each)]
    again, slopes = jax.jvp(
        run_groups, [{at: values[at] for at in free}], [{at: tangents[at] for at in free}]
    )
    # An output that no free value reaches has no slope at all, as in the loop.
    return again, jax.tree.map(
        lambda old, new: old if isinstance(old, SymbolicZero) else new, output_tangents, slopes
    )
