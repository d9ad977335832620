"""Turns a table, with a row of values for each part, into arrays that a function is mapped over.

A value that is the same for all the parts is used as it is, so that work on it is done once.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._batching import rows
from sapwood._rules.leaves import can_stack


class Choice(NamedTuple):
    """Takes the place of a callback that differs between the parts."""

    callbacks: Sequence[Callable[..., Any]]
    position: Any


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
            return lambda row: Choice(column, row[0])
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
