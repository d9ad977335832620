"""Says whether two results of a user's function differ by more than rounding.

Each array is measured against its own largest entry, and must agree to half the digits of the
coarser dtype. That passes a sum that was taken in another order, and fails a lost unit or date.
"""

from typing import Any

import numpy as np

from sapwood._paths.cursor import Cursor
from sapwood._rules import leaves


def _largest(array: np.ndarray[Any, Any]) -> float:
    sizes = np.abs(array.astype(complex)) if leaves.is_inexact(array) else np.zeros(())
    return float(np.max(sizes, initial=0, where=np.isfinite(sizes)))


class Result:
    def __init__(self, result: Any) -> None:
        # These are copies, since the next call of the function may edit what this one returned.
        self.arrays = {p.path: leaves.host_array(p.value).copy() for p in Cursor(result).leaves()}
        self.scales = {path: _largest(array) for path, array in self.arrays.items()}
        self.zeros = {path for path, scale in self.scales.items() if not scale}

    def widen(self, before: "Result", after: "Result", only_zeros: bool = False) -> None:
        """Measure by how far a small change of the parameters moves the result, if that is more."""
        for path in self.zeros if only_zeros else self.arrays:
            if leaves.is_inexact(self.arrays[path]):
                moved = _largest(after.arrays[path] - before.arrays[path])
                self.scales[path] = max(self.scales[path], moved)

    def difference(self, other: "Result", epsilon: float = 0.0) -> str | None:
        """The first entry that differs, as in "2.0 instead of 3.0".

        `epsilon` is that of the inputs, if they were coarser than the result shows.
        """
        if self.arrays.keys() != other.arrays.keys():
            return "a result of another structure"
        for path, expected in self.arrays.items():
            actual, where = other.arrays[path], path and f" at {path}"
            if actual.shape != expected.shape:
                return f"the shape {actual.shape} instead of {expected.shape}{where}"
            if leaves.is_inexact(expected) or leaves.is_inexact(actual):
                dtypes = (x.dtype for x in (expected, actual) if leaves.is_inexact(x))
                tolerance = max(epsilon, *map(leaves.epsilon, dtypes)) ** 0.5
                pair = expected.astype(complex), actual.astype(complex)
                same = np.isclose(*pair, tolerance, tolerance * self.scales[path], True)
            else:
                same = (expected == actual) | (expected.dtype == object)
            if not np.all(same):
                index = np.argmin(same)
                return f"{actual.flat[index]} instead of {expected.flat[index]}{where}"
        return None
