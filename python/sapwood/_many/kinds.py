"""Runs a kind: the parts whose programs have one key, and so differ only in their constants.

The constants become columns, with a row for each part, and the first part's program is run on every
row.
"""

import contextlib
import copy
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

from sapwood._many import batches, fixed_tracers, replay
from sapwood._many.columns import Columns
from sapwood._many.programs import Program, value_key
from sapwood._many.results import ResultType, with_type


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
        return not self.has_effects and replay.can_repeat(self.program)

    def may_have_fixed_tracers(self) -> bool:
        """A nested kind ignores them, since their rule would keep the outer parts apart."""
        columns = zip(*self.table, strict=True)
        return not self._is_nested and any(map(fixed_tracers.may_be_mixed, columns))

    def run(
        self,
        added: Sequence[tuple[int, ResultType]],
        stacked: Sequence[int],
        batch_size: int | None,
    ) -> batches.Outputs:
        """The totals of some slots, each added up in a given type, and the rows of some others."""
        program = copy.copy(self.program)
        program.constants = []  # A derivative rule keeps the program, and must not keep tracers.
        run = functools.partial(_run, program, self.has_effects, added, stacked, batch_size)
        # The rule would make the effects happen twice.
        if not self.has_effects and self.may_have_fixed_tracers():
            return fixed_tracers.guarded(run(self.table), run, self.table)
        return run(self.table)

    def run_separately(self, numbers: Iterable[int], slots: Sequence[int]) -> Iterator[list[Any]]:
        """The slots of some rows, each from a call of its own, which JAX drops if it is unused."""
        first = self.table[0]
        columns = enumerate(zip(*self.table, strict=True))
        varying = [at for at, column in columns if any(each is not first[at] for each in column)]

        @jax.jit
        def for_part(own: dict[int, Any]) -> list[Any]:
            constants = [own.get(*each) for each in enumerate(first)]
            return replay.evaluate(self.program, (), constants, slots)

        return (for_part({at: self.table[number][at] for at in varying}) for number in numbers)


def _run(
    program: Program,
    has_effects: bool,
    added: Sequence[tuple[int, ResultType]],
    stacked: Sequence[int],
    batch_size: int | None,
    table: fixed_tracers.Table,
) -> batches.Outputs:
    columns = Columns(table)
    wanted = [*(slot for slot, _ in added), *stacked]

    def for_row(row: Any) -> batches.Outputs:
        values = replay.evaluate(program, (), columns.values(row), wanted)
        terms = [with_type(value, each) for value, (_, each) in zip(values, added, strict=False)]
        return terms, values[len(added) :]

    if not has_effects and not replay.is_changed_by_vmap(program, (), columns.varies):
        # A primitive may refuse `vmap`, with any error. Other errors are raised again below.
        with contextlib.suppress(Exception):
            return batches.mapped(for_row, columns.blocks, batch_size)
    saves_memory = batch_size is not None and not has_effects
    return batches.one_by_one(
        batches.recomputed(for_row) if saves_memory else for_row, columns.blocks
    )
