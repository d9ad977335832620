"""The public `Parameters` class.

It reads the user's patterns once, and keeps a plan of the model's structure. `ravel` and `unravel`
then take a short path for a NumPy vector, and leave everything else to `vectors`.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from sapwood import _compat
from sapwood._arguments import as_names, by_pattern
from sapwood._backend import core
from sapwood._errors import LeafError, StructureError, brief, listing, type_name
from sapwood._explain.diff import structural_summary
from sapwood._parameters import ties, vetting
from sapwood._parameters.numbering import LeafType, Numbering
from sapwood._parameters.vectors import Gatherer, Scatterer
from sapwood._paths import ordering
from sapwood._paths.cursor import Cursor
from sapwood._rules import meanings
from sapwood._rules.leaves import unshared
from sapwood._rules.wording import show
from sapwood._stable import stable

_Model = TypeVar("_Model")
_FLOAT64 = np.dtype(np.float64)


class Parameters(Generic[_Model]):
    """The numbers of a model as one real vector, for optimizers and samplers.

    Patterns may reach into arrays, as in `weights[2]`. A complex number takes two entries, `.real`
    and `.imag`. Bools and random keys are always fixed. Later edits to `model` are not seen.

    Args:
        model: Any pytree. It gives the structure, the starting values and the fixed ones.
        free: Patterns for the numbers that vary.
        fixed: Patterns for numbers that do not, even if `free` covers them.
        tied: For each follower pattern, the path of the leader that it copies.

    Attributes:
        size: The length of the vector.

    Examples:
        >>> model = {"a": {"flux": 1.0, "z": 0.5}, "b": {"flux": 2.0, "z": 0.5}}
        >>> parameters = sw.Parameters(model, fixed="a.flux", tied={"b.z": "a.z"})
        >>> parameters.names
        ['a.z', 'b.flux']
        >>> parameters.unravel(np.array([0.7, 3.0]))
        {'a': {'flux': 1.0, 'z': 0.7}, 'b': {'flux': 3.0, 'z': 0.7}}
    """

    def __init__(
        self,
        model: _Model,
        free: str | Iterable[str] = "**",
        fixed: str | Iterable[str] = (),
        tied: Mapping[str, str] | None = None,
    ) -> None:
        self._free, self._fixed = as_names(free, "free"), as_names(fixed, "fixed")
        self._tied = dict(by_pattern({} if tied is None else tied, "tied="))
        root = Cursor(model)
        self._model, treedef = _snapshot(root)
        numbering = self._numbering = Numbering(self._model)
        is_free = np.zeros(numbering.total, bool)
        for chosen, verdict in ((self._free, True), (self._fixed, False)):
            for pattern in chosen:
                for match in numbering.find_some(pattern) if verdict else numbering.find(pattern):
                    for indices in match:
                        is_free[indices] = verdict
        source = ties.resolve(numbering, self._tied.items())
        self._is_free = is_free & (source == np.arange(numbering.total))
        vetting.refuse_meanings(numbering, self._is_free, source)
        vetting.warn_of_shared_parts(root, numbering, self._is_free, source)
        self._gatherer = Gatherer(numbering, self._is_free)
        self._scatterer = Scatterer(numbering, self._is_free, source)
        self.size = self._gatherer.size
        self._shape = (self.size,)
        passed = [each.at for each in self._gatherer.arrays]
        buffers = [self._gatherer.buffer]
        self._plan = core.make_plan(self._model, None, buffers, passed, treedef, None)
        self._rebuild = ordering.rebuilder(numbering.root, self._plan.rebuild)

    @functools.cached_property
    def _names(self) -> tuple[str, ...]:
        numbering = self._numbering
        return tuple(
            name
            for each in self._gatherer.sources
            for name in numbering.names(
                each.at, np.flatnonzero(self._is_free[numbering.span(each.at)])
            )
        )

    @property
    def names(self) -> list[str]:
        """The path of each entry of the vector."""
        return list(self._names)

    def ravel(self, model: _Model | None = None) -> Any:
        """The vector of `model`, or of the original one. A stacked model gives one row each.

        It is a float64 NumPy array, unless a free leaf is traced or all of them are JAX arrays.

        Examples:
            >>> sw.Parameters({"centre": (0.0, 1.0), "mass": 2.0}).ravel()
            array([0., 1., 2.])
        """
        if model is None:
            model = self._model
        gathered = self._plan.gather(model)
        if gathered is not None and (
            len(gathered) == 1 or self._gatherer.complete(gathered[0], gathered[1:])
        ):
            return gathered[0]
        leaves = self._free_leaves(model)
        if not leaves:
            return np.empty(0)
        is_traced = any(isinstance(leaf, _compat.Tracer) for leaf in leaves)
        on_device = [isinstance(leaf, jax.Array) for leaf in leaves]
        if is_traced or all(on_device):
            return self._gatherer.on_device(leaves)
        return self._gatherer.on_host(jax.device_get(leaves) if any(on_device) else leaves)

    def _free_leaves(self, model: _Model) -> list[Any]:
        leaves = self._plan.leaves(model)
        if leaves is None:
            leaves = ordering.leaves_by_name(self._numbering.root, model)
        if leaves is None:
            raise StructureError(
                "This model's structure is not that of the one the Parameters were made from "
                f"(original vs this):{structural_summary(self._model, model)}"
            )
        batch = None
        for index, expected, *_ in self._gatherer.sources:
            actual, cursor = LeafType.of(leaves[index]), self._numbering.cursors[index]
            if actual is None or actual.is_complex > expected.is_complex:
                raise LeafError(
                    f"{cursor.label} is {show(leaves[index])}, but was a real parameter when "
                    "the Parameters were made. Give it a number of that kind."
                )
            if meanings.is_array_subclass(leaves[index]):
                meanings.require_bare(leaves[index], cursor.label, "a vector")
            if batch is None:
                batch = actual.shape[: max(len(actual.shape) - len(expected.shape), 0)]
            if actual.shape != batch + expected.shape:
                raise StructureError(
                    f"{cursor.label} has the shape {actual.shape}, not {batch + expected.shape}. "
                    "Keep each leaf's shape, or give all of them the same leading axes."
                )
        return [leaves[each.at] for each in self._gatherer.sources]

    def unravel(self, vector: Any) -> _Model:
        """The model with these values. Leading axes give a stacked model.

        A NumPy vector gives Python floats and NumPy arrays, without any JAX call. A JAX array
        gives JAX arrays, and can be differentiated through.

        Examples:
            >>> parameters = sw.Parameters({"mass": 2.0, "width": 1.0})
            >>> jax.grad(lambda v: parameters.unravel(v)["mass"] ** 2)(jnp.ones(2)).tolist()
            [2.0, 0.0]
        """
        scatterer = self._scatterer
        if type(vector) is np.ndarray and vector.dtype is _FLOAT64 and vector.shape == self._shape:
            if scatterer.is_direct:
                return self._rebuild(vector.tolist())  # type: ignore[no-any-return]
        else:
            vector = self._checked(vector)
        stays_on_host = type(vector) is np.ndarray and not scatterer.is_traced
        made = (scatterer.on_host if stays_on_host else scatterer.on_device)(vector)
        return self._rebuild(scatterer.in_leaf_order(made, vector.shape[:-1]))  # type: ignore[no-any-return]

    def _checked(self, vector: Any) -> Any:
        if isinstance(vector, tuple | list) and any(isinstance(x, _compat.Tracer) for x in vector):
            vector = jax.numpy.stack(vector)
        given = type_name(vector)
        meanings.require_bare(vector, "The vector", "unravel")
        if not isinstance(vector, jax.Array):
            vector = np.asarray(vector)
        if vector.dtype.kind in "cOSU":
            raise LeafError(
                f"unravel takes a vector of real numbers, but was given a {given} of the dtype "
                f"{vector.dtype}. To go from a model to its vector, use ravel."
            )
        if vector.shape[-1:] != self._shape:
            raise StructureError(
                f"unravel was given the shape {vector.shape}, but the last axis must have "
                f"{self.size} entries: {listing(self._names)}."
            )
        return vector if isinstance(vector, jax.Array) else vector.astype(np.float64, copy=False)

    def fill(self, values: Mapping[str, Any], default: Any) -> np.ndarray[Any, Any]:
        """An entry for each free number, in the vector's order: bounds, step sizes and the like.

        Later patterns win. A value is broadcast over what its pattern matches. If `default` is a
        pair, as SciPy's bounds are, each entry is one.

        Examples:
            >>> parameters = sw.Parameters({"centre": 0.0, "width": 1.0})
            >>> parameters.fill({"width": (0, 5)}, default=(-np.inf, np.inf)).tolist()
            [[-inf, inf], [0.0, 5.0]]
        """
        entries = list(by_pattern(values, "fill"))
        is_numeric = all(np.asarray(v).dtype.kind in "iuf" for v in (default, *values.values()))
        is_mask = all(np.asarray(v).dtype.kind == "b" for v in (default, *values.values()))
        dtype = float if is_numeric else bool if is_mask else object
        result = np.full((self.size, *np.shape(default)), default, dtype)
        position = np.cumsum(self._is_free) - 1
        for pattern, value in entries:
            for match in self._numbering.find_some(pattern):
                indices = match[0] if len(match) == 1 else np.concatenate(match, axis=None)
                shape = indices.shape + result.shape[1:]
                try:
                    spread = np.broadcast_to(np.asarray(value, dtype), shape)
                except ValueError:
                    raise StructureError(
                        f"fill has {brief(value)} for {pattern!r}, which has the shape "
                        f"{indices.shape}. Give a value like the default, or one for each number."
                    ) from None
                is_free = self._is_free[indices]
                result[position[indices][is_free]] = spread[is_free]
        return result

    def __repr__(self) -> str:
        return f"Parameters({type_name(self._model)}, {self.size} free: {listing(self._names)})"

    def __reduce__(self) -> Any:
        return _load, (self._model, self._free, self._fixed, self._tied)


def _snapshot(root: Cursor) -> tuple[Any, Any]:
    """A copy that later edits cannot reach, and its treedef."""
    if isinstance(model := root.value, type):
        raise LeafError(f"Parameters was given the class {model.__name__}. Pass an instance of it.")
    vetting.vet_parts(root)
    treedef = _compat.structure(model)
    leaves = [unshared(cursor.value) for cursor in root.leaves()]
    return ordering.rebuilder(root, treedef.unflatten)(leaves), treedef


@stable("parameters")
def _load(model: Any, free: Sequence[str], fixed: Sequence[str], tied: Mapping[str, str]) -> Any:
    return Parameters(model, free, fixed, tied)
