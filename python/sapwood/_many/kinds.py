"""Runs a kind: the parts whose programs have one key, and so differ only in their constants.

The constants become columns, with a row for each part, and the first part's program is run on every
row.
"""

import contextlib
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax

from sapwood._many import batches, replay
from sapwood._many.columns import Columns
from sapwood._many.programs import Program, value_key
from sapwood._many.results import ResultType, with_type


class Kind:
    def __init__(self, program: Program, has_effects: bool) -> None:
        self.program, self.has_effects = program, has_effects
        self.members: list[int] = []  # These are the parts' positions in the loop.
        self._table: list[list[Any]] = []  # It has the constants of each member.

    def add(self, member: int, constants: list[Any]) -> None:
        """A constant that equals the first member's is dropped now, since it may be large."""
        first = self.program.constants
        for at in itertools.compress(itertools.count(), map(operator.is_not, constants, first)):
            is_on_host = not isinstance(first[at], jax.Array)
            if is_on_host and value_key(constants[at]) == value_key(first[at]):
                constants[at] = first[at]
        self.members.append(member)
        self._table.append(constants)

    def run(
        self,
        added: Sequence[tuple[int, ResultType]],
        stacked: Sequence[int],
        batch_size: int | None,
    ) -> batches.Outputs:
        """The totals of some slots, each added up in a given type, and the rows of some others."""
        columns = Columns(self._table)
        wanted = [*(slot for slot, _ in added), *stacked]

        def for_row(row: Any) -> batches.Outputs:
            values = replay.evaluate(self.program, (), columns.values(row), wanted)
            terms = [
                with_type(value, each) for value, (_, each) in zip(values, added, strict=False)
            ]
            return terms, values[len(added) :]

        if not self.has_effects and not replay.is_changed_by_vmap(self.program, (), columns.varies):
            # A primitive may refuse `vmap`, with any error. Other errors are raised again below.
            with contextlib.suppress(Exception):
                return batches.mapped(for_row, columns.blocks, batch_size)
        saves_memory = batch_size is not None and not self.has_effects
        return batches.one_by_one(
            batches.recomputed(for_row) if saves_memory else for_row, columns.blocks
        )
