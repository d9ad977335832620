"""Gives every real number in a model an index, and goes from indices to names and to values.

A `Numbering` counts all the numbers, free or not, in leaf order. The rest of the package works on
arrays of these indices. It holds none of the model's values, so one serves any number of models.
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
from sapwood._errors import LeafError, listing
from sapwood._paths import elements
from sapwood._rules.leaves import WEAK_TYPES, is_abstract

Array = np.ndarray[Any, Any]
Indices = np.ndarray[Any, np.dtype[np.intp]]
Mask = np.ndarray[Any, np.dtype[np.bool_]]

_PLAIN = frozenset({np.ndarray, float, np.float64, np.bool_, type(None)})
_WIDEST_IN_JAX = {np.longdouble: np.float64, np.clongdouble: np.complex128}


def _is_jax(value: object) -> bool:
    """Asking JAX runs some of its Python code, which the path for NumPy should be spared."""
    return type(value) not in _PLAIN and isinstance(value, jax.Array | _compat.Tracer)


def is_traced(*values: object) -> bool:
    return any(isinstance(value, _compat.Tracer) for value in filter(_is_jax, values))


def can_be_donated(value: object) -> bool:
    return _is_jax(value) and not isinstance(value, _compat.Tracer)


def is_reference(value: object) -> bool:
    return type(value) not in _PLAIN and isinstance(value, _compat.REF_TYPES)


def library_for(*arrays: object) -> Any:
    """NumPy, unless one of these is a JAX array."""
    return jnp if any(map(_is_jax, arrays)) else np


def on_the_host(array: Any) -> Any:
    """The array in float64 NumPy, unless it is traced."""
    if is_traced(array):
        return array
    return np.asarray(jax.device_get(array) if _is_jax(array) else array, float)


def indices_in(spans: Iterable[slice]) -> Indices:
    return np.concatenate([np.arange(span.start, span.stop) for span in spans])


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

    def widened(self) -> "LeafType":
        return LeafType(
            self.shape, np.dtype(complex if self.is_complex else float), self.is_python, False
        )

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

    def holding(self, numbers: Any) -> Any:
        """The inverse of `numbers`. On the host, the leaf never shares memory with them."""
        numbers = numbers.reshape(numbers.shape[:-1] + self.real_shape)
        if type(numbers) is np.ndarray:
            if self.is_complex:
                numbers = np.ascontiguousarray(numbers).view(np.complex128)[..., 0]
            array = numbers.astype(self.dtype)
            return array if array.ndim else array.item() if self.is_python else array[()]
        scalar_type = self.dtype.type  # It has no byte order.
        dtype = jax.dtypes.canonicalize_dtype(_WIDEST_IN_JAX.get(scalar_type, scalar_type))
        if self.is_complex:
            numbers = numbers.astype(np.finfo(dtype).dtype)
            numbers = jax.lax.complex(numbers[..., 0], numbers[..., 1])
        return rows.weaken(numbers.astype(dtype)) if self.weak else numbers.astype(dtype)


def names_in(path: str, real_shape: tuple[int, ...], is_complex: bool, offsets: Any) -> list[str]:
    """The names of some of the numbers of the leaf at `path`."""
    if not real_shape:
        return [path] * len(offsets)
    names = []
    for place in np.transpose(np.unravel_index(offsets, real_shape)).tolist():
        half = f".{elements.HALVES[place.pop()]}" if is_complex else ""
        names.append(f"{path}{place or ''}{half}".removeprefix("."))
    return names


class Numbering:
    """Methods that take several numbers need them in ascending order, unless they say otherwise."""

    def __init__(self, paths: list[str], leaves: list[LeafType | None]) -> None:
        self.paths, self.leaves = paths, leaves
        sizes = (math.prod(leaf.real_shape) if leaf else 0 for leaf in leaves)
        self.starts = [0, *itertools.accumulate(sizes)]
        self.total, self._ends = self.starts[-1], np.array(self.starts[1:], np.intp)

    def span(self, index: int) -> slice:
        return slice(self.starts[index], self.starts[index + 1])

    def label(self, index: int) -> str:
        return self.paths[index] or "the root"

    def leaves_holding(self, numbers: Indices) -> Indices:
        """For each number, in any order, the index of its leaf."""
        return np.searchsorted(self._ends, numbers, side="right")

    def by_leaf(self, numbers: Indices) -> Iterator[tuple[int, Any, Indices]]:
        """The index and the type of each leaf that has some of them, and their offsets in it."""
        holders = self.leaves_holding(numbers)
        cuts = np.flatnonzero(np.diff(holders, prepend=-1, append=-1)).tolist()
        for first, last in itertools.pairwise(cuts):
            index = int(holders[first])
            yield index, self.leaves[index], numbers[first:last] - self.starts[index]

    def name(self, number: Any) -> str:
        index = bisect.bisect_right(self.starts, number) - 1
        return self._names_in(index, self.leaves[index], [number - self.starts[index]])[0]

    def names(self, numbers: Indices) -> list[str]:
        return [name for each in self.by_leaf(numbers) for name in self._names_in(*each)]

    def _names_in(self, index: int, leaf: Any, offsets: Any) -> list[str]:
        return names_in(self.paths[index], leaf.real_shape, leaf.is_complex, offsets)

    def listing(self, numbers: Indices) -> str:
        return listing(map(self.name, numbers), total=len(numbers))

    def require_not_donated(self, index: int, value: Any) -> None:
        if can_be_donated(value) and value.is_deleted():
            raise LeafError(
                f"The array at {self.label(index)} has been deleted, probably by a call that it "
                "was donated to. A Parameters shares JAX arrays with its model, and fixed ones of "
                "over 16 MiB with each result of unravel. Donate a copy, from "
                "jax.tree.map(jnp.copy, model)."
            )

    def read(self, values: Any, numbers: Indices) -> Any:
        """Some numbers of these leaves, along a last axis: on the host, unless one is traced."""
        chunks: list[Any] = []
        for index, leaf, offsets in self.by_leaf(numbers):
            value = values[index]
            value = value[...] if is_reference(value) else value
            if can_be_donated(value):
                self.require_not_donated(index, value)
                value = jax.device_get(value)
            chunk = leaf.numbers(value, library_for(value))
            chunk = chunk if offsets.size == chunk.shape[-1] else chunk[..., rows.compact(offsets)]
            chunks.append(chunk if is_traced(chunk) else chunk.astype(float))
        if not is_traced(*chunks):
            return rows.side_by_side(chunks or [np.empty(0)])
        is_wide = any(x.dtype == float or not jnp.issubdtype(x.dtype, jnp.floating) for x in chunks)
        return rows.side_by_side([jnp.asarray(x, float if is_wide else np.float32) for x in chunks])

    def read_known(self, values: Any, numbers: Indices) -> tuple[Array, Mask]:
        """As `read`, in any order, and whether each has a value. A tracer has none, and gives 1."""
        has_value = np.array([not (is_traced(each) or is_abstract(each)) for each in values], bool)
        is_known = has_value[self.leaves_holding(numbers)]
        distinct, places = np.unique(numbers[is_known], return_inverse=True)
        known = np.ones(len(numbers))
        known[is_known] = self.read(values, distinct)[places]
        return known, is_known
