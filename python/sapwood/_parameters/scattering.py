"""Goes from a vector to a model's leaves, with NumPy or under a trace.

A `Scatterer` serves `unravel`. It works out all its indices when the `Parameters` is made, so that
a call does only a few array operations. Its vector has the computed numbers after the free ones.
"""

import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._batching import rows
from sapwood._batching.rows import block_from, compact, cutter_of_blocks
from sapwood._parameters.choices import Choices
from sapwood._parameters.numbering import Indices, LeafType, can_be_donated, require_not_donated
from sapwood._rules import leaves
from sapwood._rules.leaves import can_stack

_LARGEST_COPIED = 1024  # A leaf with more elements than this is not worth copying.
_MOST_LENT_BYTES = 2**24  # A second copy of a larger array might not fit on its device.
_WIDEST_IN_JAX = {np.longdouble: np.float64, np.clongdouble: np.complex128}


class _Block(NamedTuple):
    """Leaves of one shape and type that are cut from the vector together."""

    leaf: LeafType
    leaf_count: int
    positions: slice | Indices  # These are the places in the vector, leaf after leaf.


class Scatterer:
    """Gives the leaves in the order of a numbering's.

    Attributes:
        rebuilt: The indices of the leaves that are made from the vector. The others are kept.
        is_direct: Whether the leaves are just the vector's entries, as Python floats.
        is_traced: Whether a fixed number that those leaves need is a tracer.
    """

    def __init__(self, choices: Choices) -> None:
        numbering, source = choices.numbering, choices.source
        size = choices.free.size + source.size - numbering.total
        changes = (choices.is_free | choices.is_follower)[: numbering.total]
        rebuilt = [i for i in range(len(numbering.leaves)) if changes[numbering.span(i)].any()]
        for index in rebuilt:
            changes[numbering.span(index)] = True
        # Fixed numbers that a rebuilt leaf needs are appended to the vector.
        position = choices.entry_of.copy()
        needed = np.unique(source[np.flatnonzero(changes & (position[: numbering.total] < 0))])
        position[needed] = size + np.arange(needed.size)
        self.rebuilt, self.constants = rebuilt, numbering.read(needed)
        self.is_traced = isinstance(self.constants, _compat.Tracer)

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
        self.swapped = [n for n, value in enumerate(self.kept) if rows.is_byte_swapped(value)]
        cursors = enumerate(numbering.cursors[index] for index in kept)
        self.donatable = {n: cursor for n, cursor in cursors if can_be_donated(cursor.value)}
        self._lend_device_arrays()
        order = np.argsort([*(i for members in alike.values() for i in members), *kept]).tolist()
        self.reorder = None if order == sorted(order) else operator.itemgetter(*order)
        # For the commonest model, nothing but free Python floats, the leaves are the vector.
        self.is_direct = len(alike) == 1 and not (self.arrays or kept or choices.is_follower.any())
        self.is_direct &= all(leaf.is_python for leaf in alike)
        self.cut = cutter_of_blocks(self._blocks, range(len(rebuilt)))

    def leaves(self, vector: Any) -> list[Any]:
        stays_on_host = type(vector) is np.ndarray and not self.is_traced
        made = self._on_host(vector) if stays_on_host else self._on_device(vector)
        for index in self.donatable:
            if self.kept[index].is_deleted():
                self._lend_device_arrays()
        kept, batch = self.kept.copy(), vector.shape[:-1]
        for index in self.copied:
            kept[index] = kept[index].copy()
        for index in () if stays_on_host else self.swapped:
            kept[index] = rows.in_native_order(kept[index])
        made = made + ([_broadcast(value, batch) for value in kept] if batch else kept)
        return made if self.reorder is None else list(self.reorder(made))

    def _lend_device_arrays(self) -> None:
        """Models share a copy of each fixed JAX array, so a donated model leaves the original."""
        copies: dict[int, Any] = {}
        for index, cursor in self.donatable.items():
            array = cursor.value
            if self.kept[index] is not array and not self.kept[index].is_deleted():
                continue
            require_not_donated(array, cursor)
            if array.is_fully_addressable and array.nbytes <= _MOST_LENT_BYTES:
                if id(array) not in copies:
                    with jax.core.eval_context():
                        copies[id(array)] = jax.device_put(array, may_alias=False)
                self.kept[index] = copies[id(array)]

    def _extended(self, vector: Any, xp: Any) -> Any:
        if not self.constants.size:
            return vector
        constants = xp.asarray(_compat.fresh_view(self.constants))
        vector = vector.astype(constants.dtype)
        if xp is jnp:
            return rows.appended(vector, constants)
        shape = vector.shape[:-1] + constants.shape
        return np.concatenate([vector, np.broadcast_to(constants, shape)], axis=-1)

    def _on_host(self, vector: Any) -> list[Any]:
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

    def _on_device(self, vector: Any) -> list[Any]:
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
            scalar_type = leaf.dtype.type  # It has no byte order.
            dtype = jax.dtypes.canonicalize_dtype(_WIDEST_IN_JAX.get(scalar_type, scalar_type))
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
    if leaves.meaning_of(value):  # Indexing keeps a unit or a mask, and broadcasting does not.
        return value[np.newaxis][np.zeros(batch, int)]
    if can_stack(value):
        is_known = all(isinstance(size, int) for size in batch)
        return (np if is_known else jnp).broadcast_to(value, batch + np.shape(value))
    return value
