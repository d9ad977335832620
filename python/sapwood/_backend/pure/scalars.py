"""Copies host scalars into a new NumPy vector, for a plan.

A number that does not fit is no error here. The caller then takes its slow path, which can say what
is wrong.
"""

from typing import Any

import numpy as np

from sapwood._backend.interface import Buffer

_PLAIN_REALS = frozenset({float, int, np.float64})


def fill(buffer: Buffer, leaves: list[Any], types_are_known: bool) -> Any:
    """The filled vector, or None if a leaf is not a number that fits."""
    numbers = [leaves[index] for index in buffer.leaves]
    if not types_are_known and not _PLAIN_REALS.issuperset(map(type, numbers)):
        return None
    if buffer.dtype.kind == "i":
        numbers = [int(x) for x in numbers]
        half = 1 << (8 * buffer.dtype.itemsize - 1)
        if not all(-half <= x < half for x in numbers):
            return None
    vector = np.empty(buffer.size, buffer.dtype)
    try:
        with np.errstate(over="ignore"):
            vector[slice(None) if len(numbers) == buffer.size else list(buffer.offsets)] = numbers
    except OverflowError:
        return None
    return vector
