"""Works out the value and the error of every number in a report, on the host and in float64.

A fit is either a point, perhaps with a covariance, or a chain of samples. Either gives estimates of
the entries of the vector, of what ties compute from them, and of derived attributes. The last two
come from ordinary Python code, which need not take tracers, so a point's errors go by central
differences.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sapwood import _compat, _steps
from sapwood._errors import OptionError, StructureError, brief
from sapwood._parameters import labels
from sapwood._parameters.bounds import Bounds
from sapwood._parameters.choices import Choices
from sapwood._parameters.numbering import Array, Indices, LeafType, numbers_of
from sapwood._paths import rebuilding
from sapwood._paths.cursor import Cursor
from sapwood._replay import recipes
from sapwood._rules import classes, leaves
from sapwood._rules.leaves import epsilon

PERCENTILES = (16, 84)
"""These are the ends of a chain's interval. For a normal distribution it is one error each way."""


class Leaf(NamedTuple):
    """What a report needs to name the numbers of a leaf."""

    path: str
    real_shape: tuple[int, ...]
    is_complex: bool
    remark: str = ""  # This tells of what the bare numbers leave out, such as a unit.

    @classmethod
    def at(cls, cursor: Cursor, leaf: LeafType) -> "Leaf":
        meaning = leaves.meaning_of(cursor.value)
        remark = f"has {meaning.words}" if meaning else ""
        return cls(cursor.path, leaf.real_shape, leaf.is_complex, remark)


class Derived:
    """Reads the derived attributes of one part, rebuilding only that part.

    Attributes:
        entries: The entries of the extended vector that the part holds.
        leaves: The leaves of the derived values, as they are in the best model.
        size: How many numbers those hold.
        epsilon: The relative precision of the coarsest of them.
    """

    def __init__(self, choices: Choices, owner: Cursor, names: list[str], best: list[Any]) -> None:
        numbering = choices.numbering
        self._owner, self._names = owner, names
        self._indices = [numbering.index_of[leaf] for leaf in owner.leaves()]
        self._rebuild = rebuilding.rebuilder(owner, _compat.structure(owner.value).unflatten)
        entries = np.unique(choices.entry_of[numbers_of([numbering.at(owner)])])
        self.entries: Indices = entries[entries >= 0]
        typed = list(self._typed_leaves(self._values(best)))
        self.leaves = [Leaf.at(cursor, leaf) for cursor, leaf in typed]
        self.epsilon = max((epsilon(leaf.dtype) for _, leaf in typed), default=0.0)
        self._shapes = [leaf.real_shape for leaf in self.leaves]
        self.size = sum(map(math.prod, self._shapes))

    def _values(self, leaves: list[Any]) -> list[Any]:
        part = self._rebuild([leaves[index] for index in self._indices])
        # Not every branch of a constructor sets every attribute.
        return [getattr(part, name, None) for name in self._names]

    def _typed_leaves(self, values: list[Any]) -> Iterator[tuple[Cursor, LeafType]]:
        for name, value in zip(self._names, values, strict=True):
            for cursor in Cursor(value, _steps.step(name), self._owner).leaves():
                if leaf := LeafType.of(cursor.value):
                    yield cursor, leaf

    def numbers(self, leaves: list[Any]) -> Array:
        """They are NaN where the attributes take another form than in the best model."""
        values = self._values(leaves)
        if len(values) == self.size and all(isinstance(value, float) for value in values):
            return np.array(values)
        typed = list(self._typed_leaves(values))
        if [leaf.real_shape for _, leaf in typed] != self._shapes:
            return np.full(self.size, np.nan)
        chunks = [leaf.numbers(cursor.value, np) for cursor, leaf in typed]
        return np.concatenate([np.empty(0), *chunks], dtype=float, casting="unsafe")


def derived_parts(choices: Choices, best: list[Any]) -> list[Derived]:
    numbering, parts = choices.numbering, []
    for cursor in numbering.root.walk(not_below=numbering.repeats):
        if cursor.is_registered and not cursor.is_static and cursor not in numbering.repeats:
            derived = classes.rules_for(cursor.value).derived
            names = sorted(derived - recipes.recipe_for(cursor.value).bound) if derived else []
            if names and (part := Derived(choices, cursor, names, best)).leaves:
                parts.append(part)
    return parts


class Estimates(NamedTuple):
    """Each array has the entries of the extended vector, and then the derived numbers."""

    leaves: list[Leaf]  # These are the derived ones.
    value: Array
    error: Array | None
    interval: Array | None  # It has a row for each percentile.


class Fit(NamedTuple):
    """What estimates need of a `Parameters`."""

    choices: Choices
    extended: Callable[[Array], Array]
    leaves: Callable[[Array], list[Any]]
    bounds: Bounds
    epsilon: float  # This is the relative precision of the computed ties.


def of_chain(fit: Fit, chain: Array) -> Estimates:
    samples = fit.extended(chain.reshape(math.prod(chain.shape[:-1]), chain.shape[-1]))
    if len(samples) < 2:
        raise StructureError(
            f"report was given the shape {chain.shape}, but a chain needs at least two samples. "
            "For one point, pass a vector with one axis."
        )
    parts = derived_parts(fit.choices, fit.leaves(samples[0]))
    if parts:
        derived = [_derived_numbers(parts, fit.leaves(sample)) for sample in samples]
        samples = np.concatenate([samples, derived], axis=1)
    median, *interval = np.percentile(samples, [50, *PERCENTILES], axis=0)
    # Taking off one sample makes the error of a constant exactly zero.
    error = (samples - samples[0]).std(axis=0, ddof=1)
    return Estimates(_leaves_of(parts), median, error, np.array(interval))


def _leaves_of(parts: list[Derived]) -> list[Leaf]:
    return [leaf for part in parts for leaf in part.leaves]


def _derived_numbers(parts: list[Derived], leaves: list[Any]) -> Array:
    return np.concatenate([np.empty(0), *(part.numbers(leaves) for part in parts)])


def as_covariance(given: Any, names: labels.Labels, choices: Choices) -> Array:
    size = choices.free.size
    try:
        matrix = np.asarray(given, float)
    except (TypeError, ValueError):
        matrix = np.empty(0)
    if matrix.shape != (size, size):
        form = f"has the shape {matrix.shape}" if matrix.size else f"is {brief(given)}"
        raise StructureError(
            f"The covariance {form}, but must be an array of the shape {(size, size)}, for "
            f"{names}. For independent standard errors, pass np.diag(errors**2)."
        )
    for axis, attribute in enumerate(("index", "columns") if hasattr(given, "columns") else ()):
        if labels.are_names(own := list(getattr(given, attribute))):
            matrix = matrix.take(names.order_of(own, f"The covariance's {attribute}"), axis)
    if (negative := choices.free[np.diag(matrix) < 0]).size:
        raise OptionError(
            f"The covariance has a negative variance for {choices.numbering.listing(negative)}. An "
            "inverse Hessian has that away from a minimum. Fit on, or fix what the data leave open."
        )
    errors = np.sqrt(np.diag(matrix))
    with np.errstate(invalid="ignore"):
        is_lopsided = abs(matrix - matrix.T) > 0.1 * np.outer(errors, errors)
    for pair in np.argwhere(is_lopsided)[:1]:
        raise OptionError(
            f"The covariance is not symmetric for {choices.numbering.listing(choices.free[pair])}. "
            "From a Jacobian J of the scaled residuals, it is np.linalg.inv(J.T @ J)."
        )
    return matrix


def of_point(fit: Fit, vector: Array, covariance: Array | None) -> Estimates:
    extended = fit.extended(vector)
    best = fit.leaves(extended)
    parts = derived_parts(fit.choices, best)
    value = np.concatenate([extended, _derived_numbers(parts, best)])
    if covariance is None:
        return Estimates(_leaves_of(parts), value, None, None)
    errors = [np.sqrt(np.diag(covariance))]
    if value.size > vector.size:
        counts = [extended.size - vector.size, *(part.size for part in parts)]
        slopes = _slopes(fit, parts, vector, _steps_for(fit, parts, vector, errors[0]))
        errors += [_propagated(*each, covariance) for each in zip(slopes, counts, strict=True)]
    return Estimates(_leaves_of(parts), value, np.concatenate(errors), None)


def _steps_for(fit: Fit, parts: list[Derived], vector: Array, errors: Array) -> Array:
    """A step is small beside its entry's error, and large beside the rounding of its value."""
    of_results = [fit.epsilon, *(part.epsilon for part in parts)]
    coarsest = max(*of_results, fit.bounds.rounding.max(initial=0.0))
    scales = np.where(np.isfinite(errors) & (errors > 0), errors, abs(vector) + (vector == 0))
    share = np.cbrt(coarsest)
    steps: Array = np.maximum(scales * share, abs(vector) * share**2)
    return steps


def _slopes(fit: Fit, parts: list[Derived], vector: Array, steps: Array) -> list[dict[int, Array]]:
    """For the computed numbers, and then for each part, the derivatives by each entry."""
    holders: dict[int, list[int]] = {}
    for position, part in enumerate(parts):
        for entry in part.entries.tolist():
            holders.setdefault(entry, []).append(position)

    slopes: list[dict[int, Array]] = [{} for _ in range(1 + len(parts))]
    for entry, (step, (low, high)) in enumerate(zip(steps, fit.bounds.of_entries, strict=True)):
        if not fit.choices.computed and entry not in holders:
            continue
        # A function may be undefined beyond a bound.
        below, above = vector.copy(), vector.copy()
        below[entry] = max(vector[entry] - step, min(low, vector[entry]))
        above[entry] = min(vector[entry] + step, max(high, vector[entry]))
        width = above[entry] - below[entry]
        below, above = fit.extended(below), fit.extended(above)
        slopes[0][entry] = (above - below)[vector.size :] / width
        changed = np.flatnonzero(above != below).tolist()
        moved = {at for each in changed for at in holders.get(each, ())}
        if moved:
            lower, upper = fit.leaves(below), fit.leaves(above)
            for at in moved:
                slopes[1 + at][entry] = (
                    parts[at].numbers(upper) - parts[at].numbers(lower)
                ) / width
    return slopes


def _propagated(slopes: dict[int, Array], count: int, covariance: Array) -> Array:
    entries = [entry for entry, column in slopes.items() if column.any()]
    jacobian = np.reshape([slopes[entry] for entry in entries], (len(entries), count))
    among = covariance[np.ix_(entries, entries)]
    # An entry whose variance is unknown must spoil only the numbers that depend on it.
    is_known = np.isfinite(np.diag(among))
    among = np.where(np.outer(is_known, is_known), among, 0.0)
    variance = ((among @ jacobian) * jacobian).sum(axis=0)
    # Errors that cancel may leave a little below zero. More than that is no covariance's doing.
    is_real = variance >= -1e-6 * (np.diag(among) @ jacobian**2)
    is_sound = is_real & ~jacobian[~is_known].any(axis=0)
    errors: Array = np.where(is_sound, np.sqrt(abs(variance)), np.nan)
    return errors
