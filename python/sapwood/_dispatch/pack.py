"""`pack` and `Packed`: a tree whose small leaves stay together in one device buffer for each dtype.

A `Packed` is an ordinary `sapwood.dataclass`. Its buffers are its leaves, and its one static field
is the `Packing` that says how to cut them up again.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._batching import rows
from sapwood._declare.codec import Entry, Packing, packing_for
from sapwood._declare.dataclass import dataclass, field
from sapwood._errors import StructureError
from sapwood._explain import entering
from sapwood._paths.cursor import leaves_and_treedef
from sapwood._rules import leaves
from sapwood._rules.leaves import is_scalar, jax_type

_Tree = TypeVar("_Tree")

LARGEST_PACKED = 1024
"""Past about this many elements, copying a leaf costs more than passing it. See `bench/`."""


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _concatenate(members: Sequence[Any], dtype: Any) -> jax.Array:
    return jnp.concatenate([jnp.ravel(member) for member in members], dtype=dtype)


@dataclass(frozen=True)
class Packed(Generic[_Tree]):
    """A tree whose small leaves share one buffer for each dtype. Make one with `pack`.

    It is a pytree itself, so transforms and optimizers work on the buffers directly.

    Examples:
        >>> packed = sw.pack({"a": 1.0, "b": 2.0})
        >>> halved = jax.jit(lambda p: jax.tree.map(lambda x: x / 2, p))(packed)
        >>> halved.buffers["float32"].tolist()
        [0.5, 1.0]
    """

    __module__ = "sapwood"  # It is part of the name in exports, so it is set before registration.

    # These names are checkpoint keys.
    buffers: dict[str, Any]
    large: tuple[Any, ...]
    packing: Packing = field(static=True)

    def unpack(self) -> _Tree:
        """The tree, with JAX arrays of the shapes, dtypes and weak types that went in.

        Examples:
            >>> sw.pack({"centre": np.ones(2), "mass": 2.0}).unpack()["centre"].tolist()
            [1.0, 1.0]
        """
        leaves = dict(zip(self.packing.unpacked, self.large, strict=True))
        for name, (indices, pieces) in self.packing.members.items():
            buffer, size = self.buffers[name], sum(math.prod(piece.shape) for piece in pieces)
            if np.shape(buffer)[-1:] != (size,):
                raise StructureError(
                    f"Packed.buffers.{name} has the shape {np.shape(buffer)}, but its last axis "
                    f"must have size {size}. Unpack before you reduce or slice the leaves."
                )
            if buffer.dtype == jax.dtypes.float0:  # This is the gradient of ints.
                cut = [np.zeros(buffer.shape[:-1] + piece.shape, buffer.dtype) for piece in pieces]
            else:
                cut = rows.cutter_for(pieces)(buffer)
            leaves.update(zip(indices, cut, strict=True))
        tree: _Tree = self.packing.treedef.unflatten([leaves[i] for i in range(len(leaves))])
        return tree


class _Sorter:
    """Decides which leaves can share a buffer."""

    def __init__(self) -> None:
        self.home: Any = None  # This is where the first committed leaf is.

    def entry(self, leaf: Any) -> Entry:
        is_number = is_scalar(leaf) or isinstance(leaf, jax.Array | np.ndarray)
        aval = jax_type(leaf) if is_number and not leaves.would_lose_meaning(leaf) else None
        if aval is None or not (jnp.issubdtype(aval.dtype, jnp.number) or aval.dtype == bool):
            return None
        # One of JAX's literals keeps the dtype that it had before x64 was switched.
        if aval.dtype != jax.dtypes.canonicalize_dtype(aval.dtype):
            return None
        if not all(isinstance(n, int) for n in aval.shape) or aval.size > LARGEST_PACKED:
            return None
        entry = aval.dtype.name, aval.shape, aval.weak_type
        return None if self.is_elsewhere(leaf, aval) else entry

    def is_elsewhere(self, leaf: Any, aval: Any) -> bool:
        if isinstance(leaf, _compat.Tracer):
            return any(aval.sharding.spec)
        if not isinstance(leaf, jax.Array) or not leaf.committed:
            return False
        if len(leaf.sharding.device_set) > 1:
            return True
        place = (leaf.sharding.device_set, leaf.sharding.memory_kind)
        self.home = self.home or place
        return bool(place != self.home)


def _buffer(members: list[Any], dtype: Any) -> Any:
    if not any(isinstance(member, jax.Array) for member in members):
        return jax.device_put(np.concatenate([np.asarray(m, dtype).ravel() for m in members]))
    # The move is explicit, so that a transfer guard allows it.
    on_device = [m if isinstance(m, jax.Array) else jax.device_put(m) for m in members]
    return _concatenate(on_device, dtype)


def pack(tree: _Tree) -> Packed[_Tree]:
    """Gather the small leaves of a tree into one device buffer for each dtype.

    Arrays of more than 1,024 elements, sharded arrays, arrays with a unit or a mask, and leaves
    that are not numbers stay as they are, uncopied.
    Python and NumPy numbers get the dtype that `jit` would give them.

    Examples:
        >>> packed = sw.pack({"centre": np.ones(2), "mass": 2.0, "image": np.zeros((64, 64))})
        >>> [leaf.shape for leaf in jax.tree.leaves(packed)]
        [(3,), (64, 64)]
    """
    cursors, treedef = leaves_and_treedef(tree)
    entering.refuse_meanings(cursors)
    leaves = [rows.in_native_order(cursor.value) for cursor in cursors]
    packing = packing_for(treedef, tuple(map(_Sorter().entry, leaves)))
    buffers = {
        name: _buffer([leaves[index] for index in indices], jnp.dtype(name))
        for name, (indices, _) in packing.members.items()
    }
    return Packed(buffers, tuple(leaves[index] for index in packing.unpacked), packing)
