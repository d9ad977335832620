"""`pack` and `Packed`."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._address import parts
from sapwood._address.compare import abstract
from sapwood._backend import values
from sapwood._declare.dataclass import dataclass, field
from sapwood._errors import StructureError, listing
from sapwood._fast.buffers import Piece, cutter_for
from sapwood._stable import stable

_Tree = TypeVar("_Tree")

LARGEST_PACKED = 1024
"""Elements. Past about this size, copying a leaf costs more than passing it; see bench/."""

Entry = tuple[str, tuple[int, ...], bool] | None
"""A leaf's buffer, shape and weak type; None if it stays a leaf. This form is stored."""


class _Group(NamedTuple):
    leaves: list[int]
    pieces: tuple[Piece, ...]


class Packing(values.Interned):
    """Where each leaf of one structure went. Interned, so a call compares one pointer."""

    def __init__(self, treedef: Any, entries: tuple[Entry, ...]) -> None:
        self.treedef, self.entries = treedef, entries
        self.loose = [index for index, entry in enumerate(entries) if entry is None]
        members: dict[str, dict[int, Piece]] = {}
        for index, entry in enumerate(entries):
            if entry is not None:
                members.setdefault(entry[0], {})[index] = Piece(*entry[1:])
        self.groups = {
            n: _Group(list(found), tuple(found.values())) for n, found in members.items()
        }

    def __repr__(self) -> str:
        def shown(entry: Entry) -> str:
            return f"{'weak ' * entry[2]}{entry[0]}{list(entry[1])}" if entry else "unpacked"

        tree = str(self.treedef).removeprefix("PyTreeDef(").removesuffix(")")
        return f"<{listing(dict.fromkeys(map(shown, self.entries)), 3)} in {tree}>"

    def __reduce__(self) -> Any:
        return packing_for, (self.treedef, self.entries)


observers: list[Callable[[Packing], None]] = []
"""Told of each new packing, for a program that uses `Packed` but registers no class."""
_lock = threading.RLock()
_packings: weakref.WeakValueDictionary[Any, Packing] = weakref.WeakValueDictionary()


@stable("packing")
def packing_for(treedef: Any, entries: tuple[Entry, ...]) -> Packing:
    with _lock:
        found = _packings.get((treedef, entries))
        if found is None:
            found = _packings[treedef, entries] = Packing(treedef, entries)
            for observer in observers:
                observer(found)
        return found


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _concatenate(members: Sequence[Any], dtype: Any) -> jax.Array:
    return jnp.concatenate([jnp.ravel(member) for member in members], dtype=dtype)


@dataclass(frozen=True)
class Packed(Generic[_Tree]):
    """A tree whose small leaves share one buffer for each dtype. Make one with `pack`.

    It is a pytree itself, so transforms and optimizers work on the buffers directly.
    """

    __module__ = "sapwood"

    # These names are checkpoint keys.
    buffers: dict[str, Any]
    large: tuple[Any, ...]
    packing: Packing = field(static=True)

    def unpack(self) -> _Tree:
        """The tree, with JAX arrays of the shapes, dtypes and weak types that went in."""
        leaves = dict(zip(self.packing.loose, self.large, strict=True))
        for name, (indices, pieces) in self.packing.groups.items():
            buffer, size = self.buffers[name], sum(math.prod(piece.shape) for piece in pieces)
            if np.shape(buffer)[-1:] != (size,):
                raise StructureError(
                    f"Packed.buffers.{name} has the shape {np.shape(buffer)}, but its last axis "
                    f"must have size {size}. Unpack before you reduce or slice the leaves."
                )
            if buffer.dtype == jax.dtypes.float0:  # the gradient of ints
                found = [
                    np.zeros(buffer.shape[:-1] + piece.shape, buffer.dtype) for piece in pieces
                ]
            else:
                found = cutter_for(pieces)(buffer)
            leaves.update(zip(indices, found, strict=True))
        tree: _Tree = self.packing.treedef.unflatten([leaves[i] for i in range(len(leaves))])
        return tree


class _Sorter:
    """Decides which leaves can share a buffer."""

    def __init__(self) -> None:
        self.home: Any = None  # where the first committed leaf is

    def entry(self, leaf: Any) -> Entry:
        is_number = isinstance(leaf, int | jax.Array | np.ndarray) or values.is_number(leaf)
        aval = abstract(leaf) if is_number else None
        if aval is None or not (jnp.issubdtype(aval.dtype, jnp.number) or aval.dtype == bool):
            return None
        if not all(isinstance(n, int) for n in aval.shape) or aval.size > LARGEST_PACKED:
            return None
        return (
            None if self.is_elsewhere(leaf, aval) else (aval.dtype.name, aval.shape, aval.weak_type)
        )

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
    # An explicit move, so that it is allowed under a transfer guard.
    return _concatenate(
        [m if isinstance(m, jax.Array) else jax.device_put(m) for m in members], dtype
    )


def pack(tree: _Tree) -> Packed[_Tree]:
    """Gather the small leaves of a tree into one device buffer for each dtype.

    Arrays of more than 1,024 elements, sharded arrays and leaves that are not numbers stay as they
    are, uncopied. Python and NumPy numbers get the dtype that `jit` would give them.
    """
    found, treedef = parts.flatten(tree)
    leaves = [part.value for part in found]
    packing = packing_for(treedef, tuple(map(_Sorter().entry, leaves)))
    buffers = {
        name: _buffer([leaves[index] for index in group.leaves], jnp.dtype(name))
        for name, group in packing.groups.items()
    }
    return Packed(buffers, tuple(leaves[index] for index in packing.loose), packing)
