"""Runs a kind: the parts whose programs have one key, and so differ only in their constants.

The constants become columns, with a row for each part, and the first part's program is run on every
row.
"""

import contextlib
import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from sapwood import _compat
from sapwood._batching import rows
from sapwood._many import evaluation
from sapwood._many.programs import Program, value_key
from sapwood._many.results import ResultType, type_of, with_type
from sapwood._rules.leaves import can_stack, has_inexact_dtype

Table = Sequence[Sequence[Any]]

Outputs = tuple[list[Any], list[Any]]
"""The values to add up, and the values to stack."""


def mapped(for_row: Callable[[Any], Outputs], columns: Any, batch_size: int | None) -> Outputs:
    """Under `vmap`."""
    if batch_size is None or batch_size >= _length(columns):
        return _at_once(for_row, columns)
    traced_once = jax.jit(recomputed(for_row))
    return _in_batches(functools.partial(_at_once, traced_once), columns, batch_size)


def one_by_one(for_row: Callable[[Any], Outputs], columns: Any) -> Outputs:
    """In a compiled loop, in the order of the rows."""
    traced_once = jax.jit(for_row)

    def for_batch(batch: Any) -> Outputs:
        added, stacked = traced_once(jax.tree.map(operator.itemgetter(0), batch))
        return added, [jnp.expand_dims(value, 0) for value in stacked]

    return _in_batches(for_batch, columns, 1)


def recomputed(for_row: Callable[[Any], Outputs]) -> Callable[[Any], Outputs]:
    """A gradient then computes each batch again, instead of keeping all of them."""
    return jax.checkpoint(for_row, prevent_cse=False)


def _length(columns: Any) -> int:
    return len(jax.tree.leaves(columns)[0])


def _at_once(for_row: Callable[[Any], Outputs], columns: Any) -> Outputs:
    added, stacked = jax.vmap(for_row)(columns)
    return list(map(_sum_rows, added)), stacked


@functools.partial(jax.jit, inline=True)
def _sum_rows(block: Any) -> Any:
    """What adding the rows to 0 gives: their own dtype and weak type, or for bools, a count."""
    is_bool = block.dtype == bool
    total = jnp.sum(block, axis=0, promote_integers=is_bool)
    return rows.weaken(total) if is_bool or jax.typeof(block).weak_type else total


def _in_batches(for_batch: Callable[[Any], Outputs], columns: Any, size: int) -> Outputs:
    def add_batch(totals: list[Any], batch: Any) -> Outputs:
        added, stacked = for_batch(batch)
        return list(map(operator.add, totals, added)), stacked

    count = _length(columns)
    head = count % size or size  # The first batch takes the remainder, and starts the totals.
    shape = (count - head) // size, size
    first_batch = jax.tree.map(lambda block: block[:head], columns)
    totals, first = for_batch(first_batch)
    batches = jax.tree.map(lambda block: block[head:].reshape(shape + block.shape[1:]), columns)
    scan = _unrolled if _compat.is_changed_by_scan(for_batch, first_batch) else jax.lax.scan
    totals, others = scan(add_batch, totals, batches)
    others = [block.reshape((count - head, *block.shape[2:])) for block in others]
    return totals, list(map(jnp.concatenate, zip(first, others, strict=True)))


def _unrolled(add_batch: Callable[[Any, Any], Outputs], totals: Any, batches: Any) -> Outputs:
    """What `scan` gives, from a Python loop."""
    results = []
    for index in range(_length(batches)):
        totals, stacked = add_batch(totals, jax.tree.map(operator.itemgetter(index), batches))
        results.append(stacked)
    return totals, list(map(rows.join, zip(*results, strict=True)))


class Columns:
    """The values that differ between the parts are rows of `blocks`."""

    def __init__(self, table: Sequence[Sequence[Any]]) -> None:
        self.blocks: list[Any] = [jnp.arange(len(table), dtype=jnp.int32)]
        self.varies: list[bool] = []
        self._readers: list[Callable[[Any], Any]] = []
        by_identity: dict[tuple[int, ...], Callable[[Any], Any]] = {}
        for column in zip(*table, strict=True):
            identity = tuple(map(id, column))
            if identity not in by_identity:
                by_identity[identity] = self._reader(column, identity)
            self._readers.append(by_identity[identity])
            self.varies.append(identity.count(identity[0]) < len(identity))

    def values(self, row: Sequence[Any]) -> list[Any]:
        """One part's row of the table, given its row of `blocks`."""
        return [read(row) for read in self._readers]

    def _reader(self, column: Sequence[Any], identity: Sequence[int]) -> Callable[[Any], Any]:
        distinct = dict(zip(identity, column, strict=True))
        if len(distinct) == 1:
            return lambda _: column[0]
        if not can_stack(column[0]):
            return lambda row: evaluation.Choice(column, row[0])
        at = len(self.blocks)
        if len(distinct) == len(column) or not np.shape(column[0]):
            self.blocks.append(_join(column))
            return operator.itemgetter(at)
        # Parts that choose among a few large arrays do not each get a copy.
        choices, position = _join(list(distinct.values())), dict(zip(distinct, itertools.count()))
        self.blocks.append(np.array([position[each] for each in identity], np.int32))
        return lambda row: rows.gather(choices, row[at])


def _join(column: Sequence[Any]) -> Any:
    if any(isinstance(value, _compat.Tracer) for value in column):
        return rows.join(column, jax.lax.optimization_barrier)
    if any(isinstance(value, jax.Array) for value in column):
        with jax.core.eval_context():  # The compiled program then has one constant, not many.
            return rows.join(column)
    value_type = jax.typeof(column[0])
    with np.errstate(over="ignore"):
        block = np.array([np.asarray(each).astype(value_type.dtype, copy=False) for each in column])
    return rows.compiled_weaken(block) if value_type.weak_type else block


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


class Kind:
    def __init__(self, program: Program, has_effects: bool, is_nested: bool) -> None:
        self.program, self.has_effects, self._is_nested = program, has_effects, is_nested
        self.members: list[int] = []  # These are the parts' positions in the loop.
        self.table: list[list[Any]] = []  # It has the constants of each member.

    def add(self, member: int, constants: list[Any]) -> None:
        """A constant that equals the first member's is dropped now, since it may be large."""
        first = self.program.constants
        for at in itertools.compress(itertools.count(), map(operator.is_not, constants, first)):
            is_on_host = not isinstance(first[at], jax.Array)
            if is_on_host and value_key(constants[at]) == value_key(first[at]):
                constants[at] = first[at]
        self.members.append(member)
        self.table.append(constants)

    def can_repeat(self) -> bool:
        return not self.has_effects and evaluation.can_repeat(self.program)

    def may_have_fixed_tracers(self) -> bool:
        """A nested kind ignores them, since their rule would keep the outer parts apart."""
        columns = zip(*self.table, strict=True)
        return not self._is_nested and any(map(may_be_mixed, columns))

    def run(
        self,
        added: Sequence[tuple[int, ResultType]],
        stacked: Sequence[int],
        batch_size: int | None,
    ) -> Outputs:
        """The totals of some slots, each added up in a given type, and the rows of some others."""
        program = copy.copy(self.program)
        program.constants = []  # A derivative rule keeps the program, and must not keep tracers.
        run = functools.partial(_run, program, self.has_effects, added, stacked, batch_size)
        # The rule would make the effects happen twice.
        if not self.has_effects and self.may_have_fixed_tracers():
            return guarded(run(self.table), run, self.table)
        return run(self.table)

    def run_separately(self, numbers: Iterable[int], slots: Sequence[int]) -> Iterator[list[Any]]:
        """The slots of some rows, each from a call of its own, which JAX drops if it is unused."""
        first = self.table[0]
        columns = enumerate(zip(*self.table, strict=True))
        varying = [at for at, column in columns if any(each is not first[at] for each in column)]

        @jax.jit
        def for_part(own: dict[int, Any]) -> list[Any]:
            constants = [own.get(*each) for each in enumerate(first)]
            return evaluation.evaluate(self.program, (), constants, slots)

        return (for_part({at: self.table[number][at] for at in varying}) for number in numbers)


def _run(
    program: Program,
    has_effects: bool,
    added: Sequence[tuple[int, ResultType]],
    stacked: Sequence[int],
    batch_size: int | None,
    table: Table,
) -> Outputs:
    columns = Columns(table)
    wanted = [*(slot for slot, _ in added), *stacked]

    def for_row(row: Any) -> Outputs:
        values = evaluation.evaluate(program, (), columns.values(row), wanted)
        terms = [with_type(value, each) for value, (_, each) in zip(values, added, strict=False)]
        return terms, values[len(added) :]

    if not has_effects and not evaluation.is_changed_by_vmap(program, (), columns.varies):
        # A primitive may refuse `vmap`, with any error. Other errors are raised again below.
        with contextlib.suppress(Exception):
            return mapped(for_row, columns.blocks, batch_size)
    saves_memory = batch_size is not None and not has_effects
    return one_by_one(recomputed(for_row) if saves_memory else for_row, columns.blocks)
