"""Goes between a vector and its entries by name.

`as_vector` takes whatever a user may give for a vector, and reads a mapping, a series or a table
by its labels. `by_name` goes the other way. Neither imports the libraries that those come from.
"""

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._batching import rows
from sapwood._errors import (
    LeafError,
    OptionError,
    PathError,
    StructureError,
    listing,
    nearest,
    type_name,
)
from sapwood._parameters.numbering import Indices, Numbering, on_the_host
from sapwood._parameters.vetting import would_round
from sapwood._rules import leaves

_MOST_NAMES_COMPARED = 2000


class Labels:
    def __init__(self, numbering: Numbering, free: Indices) -> None:
        self._numbering, self._free = numbering, free
        self._names: list[str] | None = None

    @property
    def names(self) -> list[str]:
        """They are made only when they are needed, since there may be millions."""
        if self._names is None:
            self._names = self._numbering.names(self._free)
        return self._names

    def __str__(self) -> str:
        return self._numbering.listing(self._free)

    def order_of(self, labels: Sequence[Any], what: str) -> list[int]:
        """For each entry of the vector, the place of its name among the labels."""
        places = {label: place for place, label in enumerate(labels)}
        if len(places) < len(labels):
            [(label, _)] = collections.Counter(labels).most_common(1)
            raise PathError(f"{what} has the label {label!r} more than once. Keep one of them.")
        # Of too few labels, the first names already show one that is missing.
        is_short = len(labels) + _MOST_NAMES_COMPARED < self._free.size
        first = self._free[: len(labels) + _MOST_NAMES_COMPARED]
        names = self._numbering.names(first) if is_short else self.names
        missing = [name for name in names if name not in places]
        if not missing and len(labels) == len(names):
            return [places[name] for name in names]
        known = set(names)
        unknown = [] if is_short else [label for label in labels if label not in known]
        if not unknown:
            raise PathError(
                f"{what} lacks {listing(missing, total=self._free.size - len(labels))}. To change "
                "only some numbers, start from to_dict(ravel())."
            )
        hint = nearest(str(unknown[0]), missing[:_MOST_NAMES_COMPARED])
        raise PathError(
            f"{what} has {listing(map(repr, unknown))}, but no entry of the vector has such a "
            f"name.{hint} Give exactly the entries in Parameters.names. To go from a model to its "
            "vector, use ravel."
        )

    def as_vector(self, given: Any, method: str) -> Any:
        """A float64 NumPy array or a JAX array, with the vector's entries along its last axis."""
        vector = given
        if type(given) is not np.ndarray and not isinstance(given, jax.Array):
            vector = self._as_array(given, method)
        if vector.dtype.kind in "cOSU":
            raise LeafError(
                f"{method} takes a vector of real numbers, but was given a {type_name(given)} of "
                f"the dtype {vector.dtype}. To go from a model to its vector, use ravel."
            )
        if vector.dtype.names:
            return self.as_vector(self._as_array(vector, method), method)
        if vector.shape[-1:] != self._free.shape:
            raise StructureError(
                f"{method} was given the shape {vector.shape}, but the last axis must have "
                f"{self._free.size} entries: {self}."
            )
        if type(vector) is not np.ndarray:
            return vector
        if vector.dtype != np.float64 and would_round(vector):
            raise LeafError(
                f"{method} was given {vector.dtype} numbers with more digits than a vector's "
                "floats can hold. Round them yourself, with astype(float)."
            )
        return vector.astype(np.float64, copy=False)

    def _as_array(self, given: Any, method: str) -> Any:
        if isinstance(given, tuple | list):
            is_traced = any(issubclass(kind, _compat.Tracer) for kind in set(map(type, given)))
            return jnp.stack(given) if is_traced else np.asarray(given)
        if (labelled := self.columns_of(given)) is not None:
            labels, column = labelled
            order = self.order_of(labels, f"The {type_name(given)} given to {method}")
            return self._joined([column(labels[place]) for place in order])
        if isinstance(given, _compat.REF_TYPES):
            return given[...]
        leaves.require_bare(given, "The vector", method)
        return np.asarray(given)

    def _joined(self, columns: list[Any]) -> Any:
        """A single number goes with every row of the other columns."""
        shapes = [np.shape(column) for column in columns]
        shape = max(shapes, key=len, default=())
        for name, column, own in zip(self.names, columns, shapes, strict=True):
            leaves.require_bare(column, name, "a vector")
            if own not in (shape, ()):
                raise StructureError(
                    f"{name} has the shape {own}, but {self.names[shapes.index(shape)]} has "
                    f"{shape}. Give each name a number, or a column of one shape."
                )
        is_traced = any(isinstance(column, _compat.Tracer) for column in columns)
        is_on_device = is_traced or {isinstance(column, jax.Array) for column in columns} == {True}
        if is_on_device:
            columns = [c if np.shape(c) == shape else jnp.full(shape, c) for c in columns]
            return jnp.moveaxis(rows.join(columns), 0, -1)
        return np.moveaxis(np.array([np.broadcast_to(c, shape) for c in columns]), 0, -1)

    def by_name(self, vector: Any) -> dict[str, Any]:
        """Concrete entries go to the host, where pandas and ArviZ expect them."""
        if isinstance(vector, _compat.Tracer):
            columns = rows.split(jnp.moveaxis(vector, -1, 0))
        else:
            on_host = np.moveaxis(on_the_host(vector), -1, 0)
            columns = list(on_host.copy()) if on_host.ndim > 1 else on_host.tolist()
        return dict(zip(self.names, columns, strict=True))

    def columns_of(self, given: Any) -> tuple[list[Any], Callable[[Any], Any]] | None:
        """The labels of a mapping, a series or a table, and what reads each; otherwise None."""
        read: Callable[[Any], Any] = functools.partial(operator.getitem, given)
        if hasattr(given, "keys"):
            labels = list(given.keys())
        elif axis := _indexed_axis(given, -1):
            labels, read = list(given.indexes[axis]), lambda label: given.sel({axis: label})
        elif hasattr(given, "to_dict") and not hasattr(given, "shape"):  # This is iminuit's.
            labels = self._unless_in_place(list(given.to_dict()))
        else:
            labels = list(getattr(getattr(given, "dtype", None), "names", None) or [0])
        return (labels, read) if _are_names(labels) else None

    def _unless_in_place(self, labels: list[Any]) -> list[Any]:
        """iminuit may make names up, so its labels count only if one of our names has moved."""
        known = set(self.names)
        pairs = zip(labels, self.names, strict=False)
        return labels if any(label != name and label in known for label, name in pairs) else [0]

    def in_order(self, covariance: Any, matrix: Any, given_vector: Any) -> Any:
        """A covariance's `matrix`, with its rows and columns in the order of the names."""
        axes: list[list[Any]] = [[0], [0]]
        if hasattr(covariance, "columns"):
            axes = [list(covariance.index), list(covariance.columns)]
        elif all(dims := [_indexed_axis(covariance, axis) for axis in (-2, -1)]):
            axes = [list(covariance.indexes[dim]) for dim in dims]
        elif isinstance(covariance, np.ndarray) and hasattr(covariance, "to_dict"):
            # iminuit's has an item for each pair of names, with the diagonal in order.
            labels = [row for row, column in covariance.to_dict() if row == column]
            if labels == self.names:
                return matrix
            axes = [self._unless_in_place(labels)] * 2
        if named := list(filter(_are_names, axes)):
            for axis, labels in ((-2, named[0]), (-1, named[-1])):
                matrix = matrix.take(self.order_of(labels, "The covariance"), axis)
        elif (labelled := self.columns_of(given_vector)) and labelled[0] != self.names:
            raise OptionError(
                f"report was given values in the order {listing(map(str, labelled[0]))}, and a "
                f"covariance with no labels, which may be in that order or in that of names: "
                f"{self}. Label it, as pandas.DataFrame(covariance, order, order) does, or put "
                "both in the order of names."
            )
        return matrix


def _indexed_axis(given: Any, axis: int) -> Any:
    """xarray's `DataArray` keeps the labels of each axis in an index."""
    dims = getattr(given, "dims", ())
    return (
        dims[axis] if len(dims) >= -axis and dims[axis] in getattr(given, "indexes", ()) else None
    )


def _are_names(labels: Sequence[Any]) -> bool:
    """A series or a table that was given no labels numbers its entries, and is read in order."""
    return not labels or any(isinstance(label, str) for label in labels)
