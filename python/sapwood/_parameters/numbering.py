"""Gives every real number in a model an index, and finds numbers by pattern.

A `Numbering` counts all the numbers, free or not, in leaf order. `Parameters` and `ties` work on
arrays of these indices, and come back here to turn an index into a name.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from sapwood._errors import PathError, listing
from sapwood._paths import patterns
from sapwood._paths.cursor import Cursor
from sapwood._rules.leaves import WEAK_TYPES
from sapwood._steps import Label

Indices = np.ndarray[Any, np.dtype[np.intp]]
_HALVES = ("real", "imag")


class LeafType(NamedTuple):
    """What a vector needs to know of a leaf. A complex number counts as two."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # It is inexact, so that an int is not truncated on its way back.
    is_python: bool
    weak: bool

    @classmethod
    def of(cls, value: Any) -> "LeafType | None":
        """This is None for bools, random keys and whatever else cannot vary continuously."""
        if hasattr(value, "dtype") and hasattr(value, "shape"):
            is_raw_key = value.dtype == np.uint32 and value.shape[-1:] == (
                2,
            )  # `PRNGKey` makes these.
            if is_raw_key or not jnp.issubdtype(value.dtype, jnp.number):
                return None
            dtype = np.dtype(value.dtype if jnp.issubdtype(value.dtype, jnp.inexact) else float)
            return cls(tuple(value.shape), dtype, False, getattr(value, "weak_type", False))
        if isinstance(value, WEAK_TYPES) and not isinstance(value, bool):
            return cls((), np.dtype(complex if isinstance(value, complex) else float), True, True)
        return None

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def real_shape(self) -> tuple[int, ...]:
        return (*self.shape, 2) if self.is_complex else self.shape

    def numbers(self, value: Any, xp: Any) -> Any:
        """The value's real numbers along a last axis, after any batch axes."""
        value = xp.asarray(value)
        batch = value.shape[: value.ndim - len(self.shape)]
        if self.is_complex:
            value = xp.stack([value.real, value.imag], axis=-1)
        return value.reshape(*batch, math.prod(self.real_shape))


class Numbering:
    def __init__(self, model: Any) -> None:
        self.root = Cursor(model)
        self.cursors = self.root.leaves()
        self.leaves = [LeafType.of(cursor.value) for cursor in self.cursors]
        sizes = (math.prod(leaf.real_shape) if leaf else 0 for leaf in self.leaves)
        self.starts = [0, *itertools.accumulate(sizes)]
        self.total = self.starts[-1]
        self._index_of = {cursor: index for index, cursor in enumerate(self.cursors)}

    def span(self, index: int) -> slice:
        return slice(self.starts[index], self.starts[index + 1])

    def _of_leaf(self, cursor: Cursor) -> Indices | None:
        index = self._index_of[cursor]
        leaf, span = self.leaves[index], self.span(index)
        return np.arange(span.start, span.stop).reshape(leaf.real_shape) if leaf else None

    def find(self, pattern: object) -> list[list[Indices]]:
        """For each match, the indices of each numeric leaf under it, in the leaf's shape."""
        selectors = patterns.parse(pattern)
        matches = patterns.search(self.root, selectors)
        if not matches:
            if elements := [[element] for element in self._elements(selectors)]:
                return elements
            raise patterns.no_match(self.root, pattern)
        numbers = [
            [indices for leaf in cursor.leaves() if (indices := self._of_leaf(leaf)) is not None]
            for cursor in matches
        ]
        return [match for match in numbers if match]

    def find_some(self, pattern: object) -> list[list[Indices]]:
        numbers = self.find(pattern)
        if not numbers and pattern != "**":
            names = listing(cursor.label for cursor in patterns.find_traced(self.root, pattern))
            raise PathError(f"{pattern!r} matches no numbers, only {names}. Leave it out.")
        return numbers

    def _elements(self, selectors: tuple[patterns.Selector, ...]) -> Iterator[Indices]:
        """What a pattern means if it goes on into arrays, as `weights[2]` does."""
        for count in reversed(range(len(selectors))):
            for cursor in patterns.search(self.root, selectors[:count]):
                indices = self._of_leaf(cursor) if cursor in self._index_of else None
                leaf = self.leaves[self._index_of[cursor]] if indices is not None else None
                if indices is not None and leaf and (key := _array_key(selectors[count:], leaf)):
                    yield np.asarray(indices[key])

    def name(self, number: int) -> str:
        index = bisect.bisect_right(self.starts, number) - 1
        return next(self.names(index, [number - self.starts[index]]))

    def names(self, index: int, offsets: Any) -> Iterator[str]:
        leaf, path = self.leaves[index], self.cursors[index].path
        assert leaf is not None
        for offset in offsets:
            place = [int(n) for n in np.unravel_index(offset, leaf.real_shape)]
            half = f".{_HALVES[place.pop()]}" if leaf.is_complex else ""
            yield f"{path}{place or ''}{half}".removeprefix(".")


def _array_key(selectors: tuple[patterns.Selector, ...], leaf: LeafType) -> tuple[Any, ...] | None:
    """The NumPy index that the steps spell, if they spell one that fits the leaf."""
    half: tuple[Any, ...] = ()
    if leaf.is_complex and selectors[-1].names in [(name,) for name in _HALVES]:
        selectors, half = selectors[:-1], (..., _HALVES.index(str(selectors[-1].names[0])))
    words = []
    for selector in selectors:
        first = (
            "*" if selector == patterns.ANY_STEP else selector.names[0] if selector.names else "?"
        )
        words += (first.text if isinstance(first, Label) else str(first)).split(",")
    try:
        key = [slice(None) if word.strip() == "*" else int(word) for word in words]
    except ValueError:
        return None
    fits = all(
        isinstance(n, slice) or -size <= n < size for n, size in zip(key, leaf.shape, strict=False)
    )
    return (*key, *half) if fits and len(key) <= len(leaf.shape) else None
