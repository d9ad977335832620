"""Cutting a buffer back into leaves, under a trace."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_PYTHON_ZERO = {"f": 0.0, "i": 0, "c": 0j}


class Piece(NamedTuple):
    shape: tuple[int, ...]
    weak: bool


def weaken(array: Any) -> Any:
    """The array with the type of a Python scalar, if its dtype is the one those have."""
    zero = _PYTHON_ZERO.get(array.dtype.kind)
    if zero is None or array.dtype != jax.typeof(zero).dtype:
        return array

    def convert(scalar: Any) -> Any:
        return jax.lax.full_like(zero, scalar)  # JAX's one public way to a weak type

    for _ in range(array.ndim):
        convert = jax.vmap(convert)
    return convert(array)


def cut(buffer: Any, pieces: Sequence[Piece]) -> list[Any]:
    """Split along the last axis. Leading axes, as `vmap` leaves them, go to every piece."""

    def split(source: Any) -> Sequence[Any]:
        if not any(piece.shape for piece in pieces):
            return jnp.unstack(source, axis=-1)
        ends = list(itertools.accumulate(math.prod(piece.shape) for piece in pieces))
        chunks = zip(jnp.split(source, ends[:-1], axis=-1), pieces, strict=True)
        return [chunk.reshape(source.shape[:-1] + piece.shape) for chunk, piece in chunks]

    # Changing the type of the whole buffer costs one operation instead of one for each piece.
    by_weakness = {
        weak: split(weaken(buffer) if weak else jax.lax.convert_element_type(buffer, buffer.dtype))
        for weak in sorted({piece.weak for piece in pieces})
    }
    return [by_weakness[piece.weak][index] for index, piece in enumerate(pieces)]
