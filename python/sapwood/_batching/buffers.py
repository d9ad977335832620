"""Cuts a JAX buffer into leaves, for `Packed.unpack`, `Parameters.unravel` and `jit`'s arguments.

Leaves of one shape and type are first gathered into one block, and are then its rows. That keeps
the program small, and lets `stack` and `map_parts` read the leaves back from the block.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._batching import rows
from sapwood._declare.codec import Piece

Cutter = Callable[[Any], list[Any]]
"""From a buffer to leaves. The buffer's leading axes, as `vmap` leaves them, go to every leaf."""


def compact(positions: Any) -> Any:
    """A slice where one will do: it is far cheaper than a gather, to run and to compile."""
    indices = np.asarray(positions, np.intp)
    first = int(indices[0]) if indices.size else 0
    is_run = np.array_equal(indices, np.arange(first, first + indices.size))
    return slice(first, first + indices.size) if is_run else indices


def block_from(buffer: Any, positions: Any, count: int, shape: tuple[int, ...]) -> Any:
    """A block with a row for each of `count` leaves, from these positions along the last axis."""
    batch = buffer.shape[:-1]
    numbers = buffer[..., _compat.fresh_view(positions)]
    return jnp.moveaxis(numbers.reshape(*batch, count, *shape), len(batch), 0)


def cutter_of_blocks(make_blocks: Callable[[Any], list[Any]], order: Sequence[int]) -> Cutter:
    """A cutter that numbers the rows of all the blocks, and gives those that `order` lists."""
    blocks_of = jax.jit(make_blocks, inline=True)

    def cut(buffer: Any) -> list[Any]:
        made = [row for block in blocks_of(buffer) for row in rows.split(block)]
        return [made[index] for index in order]

    if len(order) > rows.WIDEST:
        return cut
    # A few leaves are quickest as one program. Tracers go around it, since a `jit` hands back new
    # tracers, of which the origin is not known.
    cut_at_once = jax.jit(cut, inline=True)
    return lambda buffer: (cut if isinstance(buffer, _compat.Tracer) else cut_at_once)(buffer)


@functools.lru_cache(maxsize=256)
def cutter_for(pieces: tuple[Piece, ...]) -> Cutter:
    """A cutter for buffers that hold these pieces end to end."""
    starts = np.cumsum([0, *(math.prod(piece.shape) for piece in pieces)])
    members: dict[Piece, list[int]] = {}
    for index, piece in enumerate(pieces):
        members.setdefault(piece, []).append(index)

    def make_blocks(buffer: Any) -> list[Any]:
        strong = jax.lax.convert_element_type(buffer, buffer.dtype)
        blocks = []
        for piece, indices in members.items():
            positions = np.add.outer(starts[indices], np.arange(math.prod(piece.shape)))
            block = block_from(strong, compact(positions.ravel()), len(indices), piece.shape)
            blocks.append(rows.weaken(block) if piece.weak else block)
        return blocks

    grouped = [index for indices in members.values() for index in indices]
    return cutter_of_blocks(make_blocks, np.argsort(grouped).tolist())
