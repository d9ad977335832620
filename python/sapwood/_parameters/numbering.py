"""Gives every real number in a model an index, and finds numbers by pattern.

A `Numbering` counts all the numbers, free or not, in leaf order. The rest of the package works on
arrays of these indices, and comes back here to turn an index into a name.
"""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._batching import rows
from sapwood._errors import LeafError, PathError, listing
from sapwood._paths import elements, patterns, rebuilding
from sapwood._paths.cursor import Cursor
from sapwood._rules.leaves import WEAK_TYPES, is_host_scalar

Array = np.ndarray[Any, Any]
Indices = np.ndarray[Any, np.dtype[np.intp]]
Mask = np.ndarray[Any, np.dtype[np.bool_]]

# These are NumPy's codes for the dtypes, whatever their byte order.
_LONG_DOUBLES, _WIDE_INTS = frozenset("gG"), frozenset("iIlLqQ")


class LeafType(NamedTuple):
    """What a vector needs to know of a leaf. A complex number counts as two."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # It is inexact, so that an int is not truncated on its way back.
    is_python: bool
    weak: bool

    @classmethod
    def of(cls, value: Any) -> "LeafType | None":
        """This is None for bools, random keys and whatever else cannot vary continuously."""
        if isinstance(value, np.ndarray | np.generic) and value.dtype.char in "efdFD":
            return cls(value.shape, value.dtype, False, False)  # These need no word from JAX.
        if hasattr(value, "dtype") and hasattr(value, "shape"):
            # `PRNGKey` makes these.
            is_raw_key = value.dtype == np.uint32 and value.shape[-1:] == (2,)
            if is_raw_key or not jnp.issubdtype(value.dtype, jnp.number):
                return None
            dtype = np.dtype(value.dtype if jnp.issubdtype(value.dtype, jnp.inexact) else float)
            if dtype.kind != "f" and dtype.itemsize == 4:  # JAX cannot use ml_dtypes' complex32.
                dtype = np.dtype(np.complex64)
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
        if xp is jnp and self.shape:
            value = rows.unsharded(value, range(len(batch), value.ndim))
        if self.is_complex:
            if value.dtype.kind == "V":  # NumPy takes any such dtype of ml_dtypes for a real one.
                value = value.astype(self.dtype)
            value = xp.stack([value.real, value.imag], axis=-1)
        return value.reshape(*batch, math.prod(self.real_shape))


def names_in(path: str, real_shape: tuple[int, ...], is_complex: bool, offsets: Any) -> list[str]:
    """The names of some of the numbers of the leaf at `path`."""
    if not real_shape:
        return [path] * len(offsets)
    names = []
    for place in np.transpose(np.unravel_index(offsets, real_shape)).tolist():
        half = f".{elements.HALVES[place.pop()]}" if is_complex else ""
        names.append(f"{path}{place or ''}{half}".removeprefix("."))
    return names


def is_on_host(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_host_scalar(value)


def has_symbolic_shape(value: Any) -> bool:
    return not all(isinstance(size, int) for size in getattr(value, "shape", ()))


def would_round(value: Any) -> bool:
    """Whether a vector's floats lack some digits of a long double or of a large int."""
    code = getattr(getattr(value, "dtype", None), "char", None)
    if code in _LONG_DOUBLES and is_on_host(value):
        with np.errstate(over="ignore"):
            return not np.array_equal(np.asarray(value, complex), value, equal_nan=True)
    if code in _WIDE_INTS and (is_on_host(value) or can_be_donated(value)):
        real = np.dtype(float) if is_on_host(value) else jax.dtypes.canonicalize_dtype(float)
        ints = np.ravel(jax.device_get(value))
        large = ints[abs(ints) > 2 ** np.finfo(real).nmant]
        return bool(large.tolist() != large.astype(real).tolist())  # Python compares exactly.
    return False


def can_be_donated(value: object) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, _compat.Tracer)


def require_not_donated(value: Any, cursor: Cursor) -> None:
    if can_be_donated(value) and value.is_deleted():
        raise LeafError(
            f"The array at {cursor.label} has been deleted, probably by a call that it was donated "
            "to. A Parameters shares JAX arrays with its model, and fixed ones of over 16 MiB "
            "with each result of unravel. Donate a copy, from jax.tree.map(jnp.copy, model)."
        )


class Numbers(NamedTuple):
    """The indices of a leaf's numbers, or of some of them, in their shape."""

    indices: Indices
    is_complex: bool  # If so, the last axis is that of the real and imaginary halves.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.indices.shape[:-1] if self.is_complex else self.indices.shape)


class Match(NamedTuple):
    """One place that a pattern matches."""

    cursor: Cursor
    way: tuple[patterns.Selector, ...]  # These steps of the pattern led to the cursor.
    leaves: dict[Cursor, Numbers]  # A leaf that is no number is left out.

    @property
    def indices(self) -> Indices:
        """They keep their shape if they are of one leaf."""
        arrays = [numbers.indices for numbers in self.leaves.values()]
        return arrays[0] if len(arrays) == 1 else _joined(arrays)


def _joined(arrays: Iterable[Indices]) -> Indices:
    return np.concatenate([np.empty(0, np.intp), *arrays], axis=None)


def numbers_of(matches: Iterable[Match]) -> Indices:
    return _joined(numbers.indices for match in matches for numbers in match.leaves.values())


class Numbering:
    """Unless `shared` is False, a part's numbers have the same indices at each of its paths."""

    def __init__(self, model: Any, shared: bool | None) -> None:
        self.root = Cursor(model)
        self.repeats = rebuilding.repeats_in(self.root, rebuilding.what_is_joined(shared))
        self.cursors = rebuilding.distinct_leaves(self.root, self.repeats)
        self.leaves = [LeafType.of(cursor.value) for cursor in self.cursors]
        for index, leaf in enumerate(self.leaves):
            if leaf and leaf.shape and has_symbolic_shape(leaf):
                # It can only be fixed, and one number stands for it so that a pattern finds it.
                self.leaves[index] = leaf._replace(shape=())
        sizes = (math.prod(leaf.real_shape) if leaf else 0 for leaf in self.leaves)
        self.starts = [0, *itertools.accumulate(sizes)]
        self.total = self.starts[-1]
        self.index_of = {cursor: index for index, cursor in enumerate(self.cursors)}
        for later, first in self.repeats.items():
            indices = [self.index_of[leaf] for leaf in first.leaves()]
            self.index_of.update(zip(later.leaves(), indices, strict=True))

    def span(self, index: int) -> slice:
        return slice(self.starts[index], self.starts[index + 1])

    def _leaves_holding(self, numbers: Indices) -> Indices:
        """For each number, the index of its leaf."""
        return np.searchsorted(self.starts[1:], numbers, side="right")

    def at(self, cursor: Cursor, way: tuple[patterns.Selector, ...] = ()) -> Match:
        leaves = {}
        for below in cursor.leaves():
            index = self.index_of[below]
            if leaf := self.leaves[index]:
                indices = np.arange(*self.starts[index : index + 2]).reshape(leaf.real_shape)
                leaves[below] = Numbers(indices, leaf.is_complex)
        return Match(cursor, way, leaves)

    def _within(self, element: elements.Element) -> Match:
        match = self.at(element.cursor, element.way)
        half = (..., elements.HALVES.index(element.half)) if element.half else ()
        for cursor, (indices, is_complex) in match.leaves.items():
            chosen = np.asarray(indices[(*element.key, *half)])
            match.leaves[cursor] = Numbers(chosen, is_complex and not half)
        return match

    def find(self, pattern: object) -> list[Match]:
        """Every match, also those that hold no numbers."""
        places, within_arrays = elements.find(self.root, pattern)
        way = patterns.parse(pattern)
        return [*(self.at(cursor, way) for cursor in places), *map(self._within, within_arrays)]

    def with_numbers(self, matches: list[Match], pattern: object) -> list[Match]:
        """Those of a pattern's matches that hold numbers. It is an error if none does."""
        useful = [match for match in matches if match.leaves]
        if not useful and pattern != "**":
            if all(match.cursor.is_static for match in matches):
                patterns.find_traced(self.root, pattern)  # This says how to trace them.
            names = listing(match.cursor.label for match in matches)
            raise PathError(f"{pattern!r} matches no numbers, only {names}. Leave it out.")
        return useful

    def find_some(self, pattern: object) -> list[Match]:
        return self.with_numbers(self.find(pattern), pattern)

    def name(self, number: Any) -> str:
        index = bisect.bisect_right(self.starts, number) - 1
        return self._names_in(index, [number - self.starts[index]])[0]

    def names(self, numbers: Indices) -> list[str]:
        """The numbers must be in ascending order, as they must for `read` too."""
        by_leaf = self._by_leaf(numbers)
        return [name for index, offsets in by_leaf for name in self._names_in(index, offsets)]

    def listing(self, numbers: Indices) -> str:
        return listing(map(self.name, numbers), total=len(numbers))

    def _names_in(self, index: int, offsets: Any) -> list[str]:
        leaf = self.leaves[index]
        assert leaf is not None
        return names_in(self.cursors[index].path, leaf.real_shape, leaf.is_complex, offsets)

    def _by_leaf(self, numbers: Indices) -> Iterator[tuple[int, Indices]]:
        ends = np.searchsorted(numbers, self.starts)
        for index in np.flatnonzero(np.diff(ends)).tolist():
            yield index, numbers[ends[index] : ends[index + 1]] - self.starts[index]

    def read(self, numbers: Indices) -> Any:
        """The starting values of some numbers. They are on the host, unless one is traced."""
        chunks: list[Any] = [np.empty(0)]
        for index, offsets in self._by_leaf(numbers):
            leaf, cursor = self.leaves[index], self.cursors[index]
            assert leaf is not None
            value = cursor.value
            if not is_on_host(value):
                value = value[...] if isinstance(value, _compat.REF_TYPES) else value
                if isinstance(value, _compat.Tracer):
                    chunks.append(leaf.numbers(value, jnp)[offsets])
                    continue
                require_not_donated(value, cursor)
                value = jax.device_get(value)
            chunks.append(leaf.numbers(value, np)[offsets].astype(np.float64))
        is_traced = any(isinstance(chunk, _compat.Tracer) for chunk in chunks)
        return (jnp if is_traced else np).concatenate(chunks)

    def known_values(self, numbers: Indices) -> tuple[Array, Mask]:
        """As `read`, in any order, and whether each has a value. A tracer has none, and gives 1."""
        abstract = (_compat.Tracer, jax.ShapeDtypeStruct)
        has_value = np.array([not isinstance(each.value, abstract) for each in self.cursors], bool)
        is_known = has_value[self._leaves_holding(numbers)]
        distinct, places = np.unique(numbers[is_known], return_inverse=True)
        values = np.ones(len(numbers))
        values[is_known] = self.read(distinct)[places]
        return values, is_known
