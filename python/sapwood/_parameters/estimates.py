"""Works out the value and the error of every number in a report.

A fit is either a point, perhaps with a covariance, or a chain of samples, and there may be a batch
of either. Concrete fits are worked out on the host, in float64. One fit that fails is refused. In
a batch or under a trace it gets NaN instead, and the reason is noted.
"""

import contextlib
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sapwood._batching import rows
from sapwood._errors import OptionError, StructureError, first_line
from sapwood._parameters import computing, covariances, slopes
from sapwood._parameters.bounds import Bounds, in_words
from sapwood._parameters.drafts import Formula
from sapwood._parameters.extras import Extra, extras_in
from sapwood._parameters.numbering import indices_in, is_traced, library_for
from sapwood._parameters.places import Places
from sapwood._parameters.values import Values, aligned

PERCENTILES = (16, 84)
"""These are the ends of a chain's interval. For a normal distribution it is one error each way."""


class Fits(NamedTuple):
    """The arguments of a report, in the model's own values."""

    vector: Any
    covariance: Any  # It may be None. Only its correlations count.
    errors: Any
    computed: Mapping[str, Any]


class Estimates:
    """The figures of each place in the buffer, and then of the extras.

    Attributes:
        figures: The `value`, and perhaps the `error` and the interval's `low` and `high` end. Each
            has the batch's axes, and then one for the places.
        failures: For each reason, a mask of the fits that it has spoilt.
        places: Those of the first model that could be made.
    """

    def __init__(self, bounds: Bounds, fits: Fits) -> None:
        own, vector = bounds.values, fits.vector
        self._bounds, self._fits = bounds, fits
        self._values = Values(own.layout.widened(), own.leaves, own.bounds)
        self.is_traced = own.is_traced or is_traced(own.bounds, vector, fits.covariance)
        self.batch = vector.shape[:-1] if fits.covariance is not None else own.batch
        self.samples = vector.shape[len(self.batch) : -1]
        if self.samples and math.prod(self.samples) in (0, 1):
            raise StructureError(
                f"report was given the shape {vector.shape}, but a chain needs at least two "
                "samples. For one point, pass a vector with one axis."
            )
        self.failures: dict[str, Any] = {}
        self.extras: list[Extra] = []
        self.places: Places | None = None
        self._is_spoilt: Any = np.zeros((), bool)
        self.is_one = not self.batch and not self.is_traced
        self._note_wrong_starts()
        numbers, errors = self._on_device() if self.is_traced else self._on_host()
        self._note_computed_outside(numbers, errors)
        xp, self.figures = library_for(numbers), {"value": numbers}
        if self.samples:
            self.figures = _of_chain(numbers.reshape(*self.batch, -1, numbers.shape[-1]), xp)
        elif errors is not None:
            self.figures["error"] = errors
        is_spoilt = self._is_spoilt[..., np.newaxis]
        self.figures = {key: xp.where(is_spoilt, np.nan, x) for key, x in self.figures.items()}
        if errors is not None and not self.is_one:
            is_unknown = xp.isnan(fits.errors).any(axis=-1) & ~self._is_spoilt
            self.failures["the covariance is not valid"] = is_unknown

    def _note(self, reason: str, is_wrong: Any) -> None:
        """Each fit is listed under the first reason that spoils it."""
        xp = library_for(is_wrong, self._is_spoilt)
        is_wrong = is_wrong.any(axis=tuple(range(len(self.batch), is_wrong.ndim)))
        is_wrong = xp.broadcast_to(is_wrong, self.batch) & ~self._is_spoilt
        self.failures[reason] = self.failures.get(reason, False) | is_wrong
        self._is_spoilt = self._is_spoilt | is_wrong

    def _note_places(self, problem: str, are_wrong: Any, positions: Any) -> None:
        if is_traced(are_wrong):
            return self._note(f"a number {problem}", are_wrong)
        for at in np.flatnonzero(are_wrong.reshape(-1, len(positions)).any(axis=0)):
            name = self._values.layout.name_at(positions[at])
            self._note(f"{name} {problem}", are_wrong[..., at])
        return None

    def _note_wrong_starts(self) -> None:
        self._bounds.require_sound()
        if (faults := self._bounds.faults) is not None:
            faults = aligned(faults, 1, self._fits.vector)
            problem = "starts outside its bounds, or they leave no room"
            self._note_places(problem, faults, self._values.layout.bounded)
        if not self.is_one:
            vector = self._fits.vector
            self._note("the vector is not finite", ~library_for(vector).isfinite(vector))

    def _note_computed_outside(self, numbers: Any, errors: Any) -> None:
        layout = self._values.layout
        if not (places := layout.computed_bounded).size:
            return
        positions, (low, high) = layout.bounded[places], self._bounds.sides(numbers)
        found, low, high = numbers[..., positions], low[..., places], high[..., places]
        is_outside = self._bounds.outside_in(numbers, places) & (found == found)
        if errors is not None:  # A solver that keeps a constraint ends within its tolerance of it.
            beyond = library_for(numbers).maximum(low - found, found - high)
            is_outside &= ~(beyond < 1e-6 * errors[..., positions])
        for place in np.argwhere(is_outside)[:1] if self.is_one else ():
            at, count = place[-1], np.count_nonzero(is_outside[..., place[-1]])
            raise OptionError(
                f"{layout.name_at(positions[at])} is computed to be {found[tuple(place)]:.15g}, "
                f"outside its bounds {in_words(low.flat[at], high.flat[at])}"
                + (f", as in {count:,} samples" if self.samples else "")
                + ". A solver keeps only the bounds of free numbers. Make this one free and "
                "compute another, or add log_jacobian to the log density."
            )
        self._note_places("is outside its bounds", is_outside, positions)

    def _on_host(self) -> tuple[Any, Any]:
        values, fits, layout = self._values, self._fits, self._values.layout
        shape, failed = fits.vector.shape[:-1], dict[Any, Exception]()
        buffers = computing.buffer_for(values, fits.vector, None if self.is_one else failed)
        is_good = ~np.broadcast_to(aligned(self._is_spoilt[..., None], 1, buffers)[..., 0], shape)
        results: dict[tuple[int, ...], list[Any]] = {}
        for index in map(tuple, np.argwhere(is_good).tolist()):
            if self.places and not self.extras:
                break
            try:
                if index not in failed:
                    model = values.row(index).model(buffers[index])
                    self._find_extras(model)
                    results[index] = [each.numbers(model, np) for each in self.extras]
            except Exception as error:
                failed[index] = error
                if self.is_one:
                    raise
        self._note_errors({index: x for index, x in failed.items() if is_good[index]}, is_good)
        if self.places is None:  # No fit has a model, so the start must show which rows there are.
            with contextlib.suppress(Exception):
                self._find_extras(values.first_model())
        width, sizes = buffers.shape[-1], [each.size for each in self.extras]
        numbers = np.concatenate([buffers, np.full((*shape, sum(sizes)), np.nan)], axis=-1)
        for index, found in results.items() if self.extras else ():
            numbers[index][width:] = np.concatenate(found)
        if fits.covariance is None:
            return numbers, None
        errors = np.zeros(numbers.shape)
        errors[..., : layout.size] = fits.errors
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=width))
        spans = [*layout.spans, *itertools.starmap(slice, ends)]
        is_good = np.broadcast_to(~self._is_spoilt, shape)
        if spans and is_good.any():
            formulas: list[Formula] = [*layout.choices.computed, *self.extras]
            indices = list(map(tuple, np.argwhere(is_good).tolist()))
            points = slopes.Points(values, indices, numbers[is_good], fits.errors[is_good])
            found = slopes.of_formulas(points, formulas, spans)
            matrix = fits.covariance[is_good] if shape else fits.covariance[np.newaxis]
            own = errors[is_good]
            own[:, indices_in(spans)] = np.hstack(
                covariances.errors_from(found, layout, points.errors, matrix)
            )
            own[np.isnan(points.numbers)] = np.nan
            numbers[is_good], errors[is_good] = points.numbers, own
        return numbers, errors

    def _find_extras(self, model: Any) -> None:
        if self.places is None:
            places = Places(model, self._values.layout.request.shared)
            self.extras, self.places = extras_in(places, self._fits.computed), places

    def _note_errors(self, failed: dict[Any, Exception], is_good: Any) -> None:
        """A function that fails for every fit is at fault itself."""
        if failed and len(failed) == np.count_nonzero(is_good):
            raise list(failed.values())[-1]
        by_kind: dict[type, tuple[str, Any]] = {}
        for index, error in failed.items():
            if type(error) not in by_kind:
                by_kind[type(error)] = first_line(error), np.zeros(is_good.shape, bool)
            by_kind[type(error)][1][index] = True
        for words, mask in by_kind.values():
            self._note(f"a function fails ({words})", mask)

    def _on_device(self) -> tuple[Any, Any]:
        """Under a trace everything must be traceable, and has the trace's precision."""
        fits = self._fits

        def numbers_of(values: Values, vector: Any) -> tuple[Any, Any]:
            model = values.model(buffer := computing.buffer_for(values, vector))
            self._find_extras(model)
            extras = [each.numbers(model, jnp) for each in self.extras]
            return (rows.side_by_side([buffer, *extras]),) * 2

        def with_slopes(values: Values, vector: Any) -> Any:
            return jax.jacfwd(numbers_of, 1, has_aux=True)(values, vector)

        vector = jnp.asarray(fits.vector, float)
        if fits.covariance is None:
            return self._values.mapped(numbers_of, vector)[0], None
        found, numbers = self._values.mapped(with_slopes, vector)
        with jax.default_matmul_precision("highest"):
            errors = covariances.propagated(found, fits.errors, fits.covariance)
        return numbers, rows.side_by_side(
            [jnp.asarray(fits.errors), errors[..., vector.shape[-1] :]]
        )


def _of_chain(samples: Any, xp: Any) -> dict[str, Any]:
    """The samples are along the last axis but one."""
    if xp is jnp:
        samples = rows.unsharded(samples, [-2])
    median, low, high = xp.percentile(samples, np.array([50.0, *PERCENTILES]), axis=-2)
    # Taking off one sample makes the error of a constant exactly zero.
    error = (samples - samples[..., :1, :]).std(axis=-2, ddof=1)
    return {"value": median, "error": error, "low": low, "high": high}
