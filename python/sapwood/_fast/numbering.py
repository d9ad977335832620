"""Gives every real number in a model an index, and finds numbers by pattern."""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from sapwood._address import patterns
from sapwood._address.parts import Part
from sapwood._errors import PathError, listing
from sapwood._steps import Label

Indices = np.ndarray[Any, np.dtype[np.intp]]
_HALVES = ("real", "imag")


class Leaf(NamedTuple):
    """What a vector needs to know of a leaf. A complex number counts as two."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # inexact, so that an int is not truncated on its way back
    is_python: bool
    weak: bool

    @classmethod
    def of(cls, value: Any) -> "Leaf | None":
        """None for bools, random keys and whatever else cannot be a parameter."""
        if hasattr(value, "dtype") and hasattr(value, "shape"):
            is_raw_key = value.dtype == np.uint32 and value.shape[-1:] == (2,)  # from `PRNGKey`
            if is_raw_key or not jnp.issubdtype(value.dtype, jnp.number):
                return None
            dtype = np.dtype(value.dtype if jnp.issubdtype(value.dtype, jnp.inexact) else float)
            return cls(tuple(value.shape), dtype, False, getattr(value, "weak_type", False))
        if isinstance(value, int | float | complex) and not isinstance(value, bool):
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
        self.root = Part(model)
        self.parts = self.root.leaves()
        self.leaves = [Leaf.of(part.value) for part in self.parts]
        sizes = (math.prod(leaf.real_shape) if leaf else 0 for leaf in self.leaves)
        self.starts = [0, *itertools.accumulate(sizes)]
        self.total = self.starts[-1]
        self._index_of = {part: index for index, part in enumerate(self.parts)}

    def span(self, index: int) -> slice:
        return slice(self.starts[index], self.starts[index + 1])

    def _of_leaf(self, part: Part) -> Indices | None:
        index = self._index_of[part]
        leaf, span = self.leaves[index], self.span(index)
        return np.arange(span.start, span.stop).reshape(leaf.real_shape) if leaf else None

    def find(self, pattern: object) -> list[list[Indices]]:
        """For each match, the indices of each numeric leaf under it, in the leaf's shape."""
        tokens = patterns.parse(pattern)
        matches = patterns.search(self.root, tokens)
        if not matches:
            if elements := [[element] for element in self._elements(tokens)]:
                return elements
            raise patterns.no_match(self.root, pattern)
        found = [
            [indices for leaf in part.leaves() if (indices := self._of_leaf(leaf)) is not None]
            for part in matches
        ]
        return [match for match in found if match]

    def find_some(self, pattern: object) -> list[list[Indices]]:
        found = self.find(pattern)
        if not found and pattern != "**":
            names = listing(part.label for part in patterns.find_traced(self.root, pattern))
            raise PathError(f"{pattern!r} matches no numbers, only {names}. Leave it out.")
        return found

    def _elements(self, tokens: tuple[patterns.Token, ...]) -> Iterator[Indices]:
        """What a pattern means if it goes on into arrays, as `weights[2]` does."""
        for count in reversed(range(len(tokens))):
            for part in patterns.search(self.root, tokens[:count]):
                indices = self._of_leaf(part) if part in self._index_of else None
                leaf = self.leaves[self._index_of[part]] if indices is not None else None
                if indices is not None and leaf and (key := _array_key(tokens[count:], leaf)):
                    yield np.asarray(indices[key])

    def name(self, number: int) -> str:
        index = bisect.bisect_right(self.starts, number) - 1
        return next(self.names(index, [number - self.starts[index]]))

    def names(self, index: int, offsets: Any) -> Iterator[str]:
        leaf, path = self.leaves[index], self.parts[index].path
        assert leaf is not None
        for offset in offsets:
            place = [int(n) for n in np.unravel_index(offset, leaf.real_shape)]
            half = f".{_HALVES[place.pop()]}" if leaf.is_complex else ""
            yield f"{path}{place or ''}{half}".removeprefix(".")


def _array_key(tokens: tuple[patterns.Token, ...], leaf: Leaf) -> tuple[Any, ...] | None:
    """The NumPy index that the steps spell, if they spell one that fits the leaf."""
    half: tuple[Any, ...] = ()
    if leaf.is_complex and tokens[-1].names in [(name,) for name in _HALVES]:
        tokens, half = tokens[:-1], (..., _HALVES.index(str(tokens[-1].names[0])))
    words = []
    for token in tokens:
        first = "*" if token == patterns.ANY_STEP else token.names[0] if token.names else "?"
        words += (first.text if isinstance(first, Label) else str(first)).split(",")
    try:
        key = [slice(None) if word.strip() == "*" else int(word) for word in words]
    except ValueError:
        return None
    fits = all(
        isinstance(n, slice) or -size <= n < size for n, size in zip(key, leaf.shape, strict=False)
    )
    return (*key, *half) if fits and len(key) <= len(leaf.shape) else None
