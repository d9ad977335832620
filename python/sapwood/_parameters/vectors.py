"""Moves numbers between a model's leaves and its vector, with NumPy or under a trace.

A `Gatherer` serves `ravel` and a `Scatterer` serves `unravel`. Both work out all their indices when
the `Parameters` is made, so that a call does only a few array operations.
"""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._backend import Buffer
from sapwood._batching import rows
from sapwood._batching.buffers import block_from, compact, cutter_of_blocks
from sapwood._parameters.numbering import Indices, LeafType, Numbering
from sapwood._rules import meanings
from sapwood._rules.leaves import can_stack

_FLOAT64 = np.dtype(np.float64)
_LARGEST_COPIED = 1024  # A leaf with more elements than this is not worth copying.


class Source(NamedTuple):
    """A leaf that gives the vector some of its numbers."""

    at: int
    leaf: LeafType
    taken: slice | Indices  # These of the leaf's numbers are free.
    span: slice  # They go to this stretch of the vector.


class Gatherer:
    """Goes from leaves to the vector."""

    def __init__(self, numbering: Numbering, is_free: np.ndarray[Any, Any]) -> None:
        self.sources: list[Source] = []
        self.size = 0
        for index, leaf in enumerate(numbering.leaves):
            taken = np.flatnonzero(is_free[numbering.span(index)])
            if leaf and taken.size:
                span = slice(self.size, self.size + taken.size)
                self.sources.append(Source(index, leaf, compact(taken), span))
                self.size = span.stop
        # The backend writes the real scalars as it walks, and hands the other leaves back.
        scalars = [source for source in self.sources if not source.leaf.real_shape]
        self.arrays = [source for source in self.sources if source.leaf.real_shape]
        self.buffer = Buffer(
            _FLOAT64, self.size, [s.at for s in scalars], [s.span.start for s in scalars]
        )
        self.on_device = jax.jit(functools.partial(_concatenate, self.sources, jnp), inline=True)

    def complete(self, vector: Any, arrays: Sequence[Any]) -> bool:
        """Write ordinary NumPy leaves into the backend's vector. Any other leaf gives False."""
        for source, array in zip(self.arrays, arrays, strict=True):
            is_plain = type(array) is np.ndarray and array.dtype.kind in "fi"
            if not is_plain or array.shape != source.leaf.shape or source.leaf.is_complex:
                return False
            vector[source.span] = array.ravel()[source.taken]
        return True

    def on_host(self, leaves: Sequence[Any]) -> Any:
        return _concatenate(self.sources, np, leaves)


def _concatenate(sources: list[Source], xp: Any, leaves: Sequence[Any]) -> Any:
    pairs = zip(sources, leaves, strict=True)
    chunks = [source.leaf.numbers(value, xp)[..., source.taken] for source, value in pairs]
    dtypes = [c.dtype if jnp.issubdtype(c.dtype, jnp.floating) else _FLOAT64 for c in chunks]
    is_wide = xp is np or (_FLOAT64 in dtypes and jax.config.jax_enable_x64)
    dtype = np.float64 if is_wide else np.float32
    return xp.concatenate([chunk.astype(dtype) for chunk in chunks], axis=-1)


class _Block(NamedTuple):
    """Leaves of one shape and type that are cut from the vector together."""

    leaf: LeafType
    leaf_count: int
    positions: slice | Indices  # These are the places in the vector, leaf after leaf.


class Scatterer:
    """Goes from the vector to leaves."""

    def __init__(
        self, numbering: Numbering, is_free: np.ndarray[Any, Any], source: Indices
    ) -> None:
        size = int(is_free.sum())
        changes = is_free | (source != np.arange(numbering.total))
        rebuilt = [i for i in range(len(numbering.leaves)) if changes[numbering.span(i)].any()]
        for index in rebuilt:
            changes[numbering.span(index)] = True
        # Fixed numbers that a rebuilt leaf needs are appended to the vector.
        needed = np.setdiff1d(source[changes], np.flatnonzero(is_free))
        self.constants = _read(numbering, needed)
        self.is_traced = isinstance(self.constants, _compat.Tracer)
        position = np.cumsum(is_free) - 1
        position[needed] = size + np.arange(needed.size)

        alike: dict[LeafType, dict[int, Indices]] = {}
        for index in rebuilt:
            leaf = numbering.leaves[index]
            assert leaf is not None
            alike.setdefault(leaf, {})[index] = position[source[numbering.span(index)]]
        # The leaves are made in this order: group by group, with the scalars first.
        alike = dict(sorted(alike.items(), key=lambda group: bool(group[0].real_shape)))
        groups = [(leaf, list(members.values())) for leaf, members in alike.items()]
        self.blocks = list(_in_blocks(groups))
        self.scalars = [(leaf, at) for leaf, _, at in self.blocks if not leaf.real_shape]
        self.arrays = [(leaf, compact(at)) for leaf, of in groups if leaf.real_shape for at in of]
        self.first_equal = _first_equal(groups)
        kept = sorted(set(range(len(numbering.leaves))).difference(rebuilt))
        # An edit of one model's fixed array must not reach the next model.
        self.kept = [_protected(numbering.cursors[index].value) for index in kept]
        self.copied = [n for n, value in enumerate(self.kept) if _is_small_array(value)]
        order = np.argsort([*(i for members in alike.values() for i in members), *kept]).tolist()
        self.reorder = None if order == sorted(order) else operator.itemgetter(*order)
        # For the commonest model, nothing but free Python floats, the leaves are the vector.
        self.is_direct = len(alike) == 1 and size == len(order) and not (self.arrays or kept)
        self.is_direct &= all(leaf.is_python for leaf in alike) and not needed.size
        self.cut = cutter_of_blocks(self._blocks, range(len(rebuilt)))

    def in_leaf_order(self, made: list[Any], batch: tuple[int, ...]) -> list[Any]:
        kept = self.kept.copy()
        for index in self.copied:
            kept[index] = kept[index].copy()
        made = made + ([_broadcast(value, batch) for value in kept] if batch else kept)
        return made if self.reorder is None else list(self.reorder(made))

    def _extended(self, vector: Any, xp: Any) -> Any:
        if not self.constants.size:
            return vector
        constants = xp.broadcast_to(self.constants, vector.shape[:-1] + self.constants.shape)
        return xp.concatenate([vector.astype(constants.dtype), constants], axis=-1)

    def on_host(self, vector: Any) -> list[Any]:
        """Leaves never share memory with the vector, which an optimizer may go on to edit."""
        vector, made = self._extended(vector, np), []
        for leaf, positions in self.scalars:
            if vector.ndim == 1 and leaf.is_python:
                made += vector[positions].tolist()
            else:
                columns = np.moveaxis(vector[..., positions], -1, 0)
                made += list(columns.astype(leaf.dtype, order="C"))
        for leaf, positions in self.arrays:
            numbers = vector[..., positions].reshape(vector.shape[:-1] + leaf.real_shape)
            if leaf.is_complex:
                numbers = np.ascontiguousarray(numbers).view(np.complex128)[..., 0]
            array = numbers.astype(leaf.dtype)
            made.append(array if array.ndim else array.item() if leaf.is_python else array[()])
        return made

    def on_device(self, vector: Any) -> list[Any]:
        made = self.cut(vector)
        if made and isinstance(made[0], _compat.Tracer):
            # Tied leaves become one object, so that `map_parts` sees that they are shared. Concrete
            # ones stay apart, since a buffer cannot be donated twice.
            return [made[index] for index in self.first_equal]
        return made

    def _blocks(self, vector: Any) -> list[Any]:
        vector, blocks = self._extended(vector, jnp), []
        for leaf, count, positions in self.blocks:
            block = block_from(vector, positions, count, leaf.real_shape)
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
            if leaf.is_complex:
                block = block.astype(np.finfo(dtype).dtype)
                block = jax.lax.complex(block[..., 0], block[..., 1])
            blocks.append(rows.weaken(block.astype(dtype)) if leaf.weak else block.astype(dtype))
        return blocks


def _in_blocks(groups: Iterable[tuple[LeafType, list[Indices]]]) -> Iterator[_Block]:
    """One block for each group of like leaves, except that a few large leaves get one each."""
    for leaf, members in groups:
        is_large = members[0].size > _LARGEST_COPIED and len(members) <= rows.WIDEST
        for together in [[member] for member in members] if is_large else [members]:
            yield _Block(leaf, len(together), compact(np.concatenate(together)))


def _first_equal(groups: Iterable[tuple[LeafType, list[Indices]]]) -> list[int]:
    """For each leaf, the first that has its type and takes the very same numbers."""
    keys = ((leaf, member.tobytes()) for leaf, members in groups for member in members)
    first: dict[tuple[LeafType, bytes], int] = {}
    return [first.setdefault(key, index) for index, key in enumerate(keys)]


def _read(numbering: Numbering, needed: Indices) -> Any:
    """The values of some numbers, in order. They are on the host, unless one is traced."""
    chunks: list[Any] = [np.empty(0)]
    bounds = np.searchsorted(needed, numbering.starts)
    for index, leaf in enumerate(numbering.leaves):
        if leaf and bounds[index] < bounds[index + 1]:
            offsets = needed[bounds[index] : bounds[index + 1]] - numbering.starts[index]
            value = numbering.cursors[index].value
            if isinstance(value, _compat.Tracer):
                chunks.append(leaf.numbers(value, jnp)[offsets])
            else:
                chunks.append(leaf.numbers(jax.device_get(value), np)[offsets].astype(np.float64))
    return (jnp if any(isinstance(c, _compat.Tracer) for c in chunks) else np).concatenate(chunks)


def _is_small_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.size <= _LARGEST_COPIED


def _protected(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def _broadcast(value: Any, batch: tuple[int, ...]) -> Any:
    if isinstance(value, jax.Array):
        return jnp.broadcast_to(value, batch + value.shape)
    if meanings.meaning_of(value):  # Indexing keeps a unit or a mask, and broadcasting does not.
        return value[np.newaxis][np.zeros(batch, int)]
    if can_stack(value):
        return np.broadcast_to(value, batch + np.shape(value))
    return value
