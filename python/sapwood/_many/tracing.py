"""Runs the user's function for all the parts of one kind, with one trace.

The function gets a stand-in for the parts, under `vmap`. If it cannot work with that, for whatever
reason, the answer here is a way to split the kind. Splitting ends at single parts, which are called
directly, so the worst case is the plain loop, and an error that reaches the user is the loop's own.
"""

import operator
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sapwood._batching import rows
from sapwood._errors import SapwoodWarning
from sapwood._many import host_columns, results
from sapwood._many.host_columns import HostColumn, HostTracers
from sapwood._many.kinds import DeviceColumn, Kind


class Retry(NamedTuple):
    """The kind could not be traced as one. Members whose keys are equal may be."""

    keys: Sequence[Hashable]
    warning: str | None  # What to tell the user if the smaller kinds succeed.


def run(
    fn: Callable[[Any], Any], kind: Kind, batch_size: int | None, is_sum: bool
) -> results.Outcome | Retry:
    tracers = HostTracers()
    try:
        outcome = _trace(fn, kind, tracers, batch_size, is_sum)
    except Exception as error:
        return _retry(kind, tracers.needed, error)
    if tracers.refused:  # The function caught the error, and went a way that the loop would not.
        return _retry(kind, tracers.refused, TypeError("A concrete value is needed."))
    if tracers.has_rounded:
        warnings.warn(
            "The function combines a large float64 NumPy array with numbers that differ between "
            "the parts. A loop would do that in float64, but here JAX does it in float32. Enable "
            "jax_enable_x64; or, if float32 is enough, convert the array with jnp.asarray.",
            SapwoodWarning,
            stacklevel=4,
        )
    return outcome


def _trace(
    fn: Callable[[Any], Any], kind: Kind, tracers: HostTracers, batch_size: int | None, is_sum: bool
) -> results.Outcome:
    count = len(kind.members)
    forms: list[results.Form] = []
    on_host: dict[int, Sequence[Any]] = {}  # These leaves of the result never needed JAX.

    def for_one_part(index: Any, traced: Sequence[Any]) -> dict[int, Any]:
        tracers.index, remaining = index, iter(traced)
        try:
            row = [
                tracers.tracer_for(column) if isinstance(column, HostColumn) else next(remaining)
                for column in kind.columns
            ]
            leaves, form = results.open_result(fn(kind.stand_in(row)), kind.members[0])
        finally:
            tracers.index = None
        forms.append(form)
        for number, leaf in enumerate(leaves):
            if column := tracers.column_of(leaf):
                on_host[number] = column.values
            elif not isinstance(leaf, jax.Array):
                on_host[number] = [leaf] * count
        return {number: leaf for number, leaf in enumerate(leaves) if number not in on_host}

    # Without the barrier, XLA would repeat the gradient's work in each separate leaf's own kernel.
    blocks = [
        rows.join(column.values, jax.lax.optimization_barrier)
        for column in kind.columns
        if isinstance(column, DeviceColumn)
    ]
    inputs = jnp.arange(count), blocks
    if batch_size is None or batch_size >= count:
        on_device = jax.vmap(for_one_part)(*inputs)
        on_device = _totals(on_device) if is_sum else on_device
    else:
        # With the checkpoint, a gradient recomputes each batch instead of keeping all of them.
        traced_once = jax.jit(jax.checkpoint(for_one_part, prevent_cse=False))
        if is_sum:
            on_device = _sum_in_batches(traced_once, inputs, batch_size)
        else:
            on_device = jax.lax.map(lambda row: traced_once(*row), inputs, batch_size=batch_size)
    return results.Outcome(kind.members, forms[0], on_host, on_device)


def _totals(blocks: dict[int, Any]) -> dict[int, Any]:
    return {number: results.sum_rows(block) for number, block in blocks.items()}


def _sum_in_batches(for_one_part: Callable[..., Any], inputs: Any, size: int) -> Any:
    """Unlike `lax.map`, this never holds the results of more than one batch."""

    def total_of(batch: Any) -> Any:
        return _totals(jax.vmap(for_one_part)(*batch))

    def add_batch(total: Any, batch: Any) -> tuple[Any, None]:
        return jax.tree.map(operator.add, total, total_of(batch)), None

    count = len(inputs[0])
    head = count % size or size  # The first batch takes the remainder, and starts the total.
    first = jax.tree.map(lambda block: block[:head], inputs)
    shape = (count - head) // size, size
    rest = jax.tree.map(lambda block: block[head:].reshape(shape + block.shape[1:]), inputs)
    return jax.lax.scan(add_batch, total_of(first), rest)[0]


def _retry(kind: Kind, needed: HostColumn | None, error: Exception) -> Retry:
    """Split by the values that were asked for; failing that, as little as might help."""
    suspects = [column for column in kind.columns if isinstance(column, HostColumn)]
    if needed is None and not suspects:
        return Retry(kind.members, None)
    column = needed or min(suspects, key=lambda each: len(set(_keys(each))))
    # A test such as `n == 0` splits a kind only in two, and the int is still traced in both.
    is_branch = isinstance(column.values[0], bool)
    if column.varied_path is None or is_branch:
        return Retry(_keys(column), None)
    reason = str(error).strip().partition("\n")[0]
    return Retry(
        _keys(column),
        f"vary= names {column.varied_path}, but the function fails when that is traced, so it was "
        f"traced again for each value. The failure was {type(error).__name__}: {reason} To index "
        f"with it, make the table a JAX array; otherwise leave {column.varied_path} out of vary=.",
    )


def _keys(column: HostColumn) -> list[Hashable]:
    return list(map(host_columns.value_key, column.values))
