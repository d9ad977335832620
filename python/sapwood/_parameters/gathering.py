"""Goes from a model's leaves to its vector, with NumPy or under a trace.

A `Gatherer` serves `ravel`. It works out all its indices when the `Parameters` is made, so that a
call does only a few array operations.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._backend import Buffer, plan_for
from sapwood._batching.rows import compact, in_native_order
from sapwood._errors import LeafError, StructureError
from sapwood._explain.diff import leaves_by_name, structural_summary
from sapwood._parameters import vetting
from sapwood._parameters.numbering import Indices, LeafType, Mask, Numbering, require_not_donated
from sapwood._paths.cursor import Cursor
from sapwood._rules.diagnosis import show

_FLOAT64 = np.dtype(np.float64)
_EXACT_IN_FLOAT64 = "dfebhi"  # These are NumPy's codes for the floats, and for ints up to 32 bits.


class _Source(NamedTuple):
    """A leaf that gives the vector some of its numbers."""

    at: int  # This counts the leaves as JAX does, those of a shared part at each of its paths.
    cursor: Cursor
    leaf: LeafType
    taken: slice | Indices  # These of the leaf's numbers are free.
    span: slice  # They go to this stretch of the vector.


class Gatherer:
    def __init__(self, numbering: Numbering, is_free: Mask) -> None:
        self._root = numbering.root
        every_leaf = self._root.leaves() if numbering.repeats else numbering.cursors
        position = {cursor: at for at, cursor in enumerate(every_leaf)}
        self._sources: list[_Source] = []
        size = 0
        for index, (cursor, leaf) in enumerate(
            zip(numbering.cursors, numbering.leaves, strict=True)
        ):
            taken = np.flatnonzero(is_free[numbering.span(index)])
            if leaf and taken.size:
                span = slice(size, size := size + taken.size)
                chosen = compact(taken) if leaf.real_shape else slice(None)
                self._sources.append(_Source(position[cursor], cursor, leaf, chosen, span))
        # The backend writes the real scalars as it walks, and hands the other leaves back.
        scalars = [source for source in self._sources if not source.leaf.real_shape]
        self._arrays = [source for source in self._sources if source.leaf.real_shape]
        buffer = Buffer(_FLOAT64, size, [s.at for s in scalars], [s.span.start for s in scalars])
        model, passed = self._root.value, [source.at for source in self._arrays]
        self.plan = plan_for(model, [buffer], passed)
        self._on_device = jax.jit(functools.partial(_concatenate, self._sources, jnp), inline=True)

    def complete(self, vector: Any, arrays: Sequence[Any]) -> bool:
        """Write ordinary NumPy leaves into the plan's vector. Any other leaf gives False."""
        for source, array in zip(self._arrays, arrays, strict=True):
            is_plain = type(array) is np.ndarray and array.dtype.char in _EXACT_IN_FLOAT64
            if not is_plain or array.shape != source.leaf.shape or source.leaf.is_complex:
                return False
            vector[source.span] = array.ravel()[source.taken]
        return True

    def in_full(self, model: Any) -> Any:
        """The vector of a model that the plan's short path does not take."""
        leaves = self._free_leaves(model)
        if not leaves:
            return np.empty(0)
        is_traced = any(isinstance(leaf, _compat.Tracer) for leaf in leaves)
        on_device = [isinstance(leaf, jax.Array) for leaf in leaves]
        try:
            if is_traced or all(on_device):
                return self._on_device(list(map(in_native_order, leaves)) if is_traced else leaves)
            on_host = jax.device_get(leaves) if any(on_device) else leaves
            return _concatenate(self._sources, np, on_host)
        except (RuntimeError, ValueError):
            for source, leaf in zip(self._sources, leaves, strict=True):
                require_not_donated(leaf, source.cursor)
            raise

    def _free_leaves(self, model: Any) -> list[Any]:
        leaves = _compat.own_flatten(self.plan.leaves)(model)
        if leaves is None:
            leaves = leaves_by_name(self._root, model)
        if leaves is None:
            raise StructureError(
                "This model's structure is not that of the one the Parameters were made from "
                f"(original vs this):{structural_summary(self._root.value, model)}"
            )
        batch = None
        for index, cursor, expected, *_ in self._sources:
            actual = LeafType.of(leaves[index])
            if actual is None or actual.is_complex > expected.is_complex:
                raise LeafError(
                    f"{cursor.label} is {show(leaves[index])}, but was a real parameter when "
                    "the Parameters were made. Give it a number of that kind."
                )
            if vetting.is_more_than_numbers(leaves[index]):
                vetting.refuse_leaf(leaves[index], cursor)
            if batch is None:
                batch = actual.shape[: max(len(actual.shape) - len(expected.shape), 0)]
            if actual.shape != batch + expected.shape:
                raise StructureError(
                    f"{cursor.label} has the shape {actual.shape}, not {batch + expected.shape}. "
                    "Keep each leaf's shape, or give all of them the same leading axes."
                )
        return [leaves[each.at] for each in self._sources]


def _concatenate(sources: list[_Source], xp: Any, leaves: Sequence[Any]) -> Any:
    pairs = zip(sources, leaves, strict=True)
    chunks = [s.leaf.numbers(value, xp)[..., _compat.fresh_view(s.taken)] for s, value in pairs]
    dtype = np.float64 if xp is np or _is_wide(chunks) else np.float32
    return xp.concatenate([chunk.astype(dtype) for chunk in chunks], axis=-1)


def _is_wide(chunks: list[Any]) -> bool:
    dtypes = [c.dtype if jnp.issubdtype(c.dtype, jnp.floating) else _FLOAT64 for c in chunks]
    return _FLOAT64 in dtypes and bool(jax.config.jax_enable_x64)
