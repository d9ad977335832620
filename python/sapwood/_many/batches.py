"""Runs one function on every row of some columns: all at once, in batches, or one by one.

The function takes a row and gives two lists: values to add up over the rows, and values to stack.
A sum never holds the results of more than one batch.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sapwood import _compat
from sapwood._batching import rows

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
