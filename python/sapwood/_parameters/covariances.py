"""Checks a covariance, and carries it through slopes to the errors of other numbers."""

from typing import Any

import numpy as np

from sapwood._errors import OptionError, StructureError, brief
from sapwood._parameters import computing
from sapwood._parameters.layout import Layout
from sapwood._parameters.numbering import Array, is_traced, library_for, on_the_host
from sapwood._parameters.slopes import Slopes

_BAND = 32  # Symmetry is checked this far from the diagonal, so that the work stays linear.


def as_matrix(given: Any, vector: Any, layout: Layout) -> Any:
    """The covariance for each row of the vector, on the host unless it is traced."""
    shape = (*vector.shape, layout.size)
    try:
        matrix = on_the_host(given)
    except (TypeError, ValueError):
        matrix = np.empty(0)
    if vector.ndim > 1 and matrix.shape == shape[-2:]:
        raise OptionError(
            f"report was given vectors of the shape {vector.shape}, and one covariance. A chain "
            "has errors of its own, so pass it alone. For a batch of fits, pass covariances of the "
            f"shape {shape}."
        )
    if matrix.shape != shape:
        form = (
            f"has the shape {matrix.shape}"
            if matrix.ndim > 1 or matrix.size
            else f"is {brief(given)}"
        )
        raise StructureError(
            f"The covariance {form}, but must be an array of the shape {shape}, for "
            f"{layout.labels}. For independent standard errors, pass np.diag(errors**2)."
        )
    return matrix


def errors_in(matrix: Any, layout: Layout) -> Any:
    """The entries' errors. A matrix that is no covariance is refused, or in a batch gives NaN."""
    xp, size = library_for(matrix), layout.size
    variances = xp.diagonal(matrix, axis1=-2, axis2=-1)
    errors = xp.sqrt(variances)
    first, offset = np.nonzero(np.add.outer(np.arange(size), np.arange(1, _BAND + 1)) < size)
    second = first + offset + 1
    gap = abs(matrix[..., first, second] - matrix[..., second, first])
    is_lopsided = gap > 0.1 * errors[..., first] * errors[..., second]
    if matrix.ndim == 2 and not is_traced(matrix):
        if (negative := layout.free[variances < 0]).size:
            raise OptionError(
                f"The covariance has a negative variance for {layout.numbering.listing(negative)}. "
                "An inverse Hessian has that away from a minimum. Fit on, or fix what the data "
                "leave open."
            )
        for at in np.flatnonzero(is_lopsided)[:1]:
            raise OptionError(
                "The covariance is not symmetric for "
                f"{layout.numbering.listing(layout.free[[first[at], second[at]]])}. From a "
                "Jacobian J of the scaled residuals, it is np.linalg.inv(J.T @ J)."
            )
    is_wrong = (variances < 0).any(-1, keepdims=True) | is_lopsided.any(-1, keepdims=True)
    return xp.where(is_wrong, np.nan, errors)


def propagated(slopes: Any, errors: Any, among: Any) -> Any:
    """The errors of some numbers, from their slopes by entries that have these errors.

    `among` gives the entries' correlations alone, so it may be the covariance of another vector
    that rises with them. All is scaled to about 1, since a square may leave a float's range.
    """
    xp = library_for(slopes, errors, among)
    own = xp.sqrt(xp.diagonal(among, axis1=-2, axis2=-1))
    # An entry whose variance is unknown must spoil only the numbers that depend on it.
    is_known = xp.isfinite(errors)
    counts = is_known & (own > 0)
    correlations = among / own[..., :, np.newaxis] / own[..., np.newaxis, :]
    correlations = xp.where(
        counts[..., :, np.newaxis] & counts[..., np.newaxis, :], correlations, 0
    )
    shares = slopes * xp.where(is_known, errors, 0)[..., np.newaxis, :]
    largest = abs(shares).max(axis=-1, initial=0)
    shares = shares / xp.where(largest > 0, largest, 1)[..., np.newaxis]
    variance = ((shares @ correlations) * shares).sum(axis=-1)
    # Errors that cancel may leave a little below zero. More than that is no covariance's doing.
    is_real = variance >= -1e-6 * (shares**2).sum(axis=-1)
    is_sound = is_real & ~((slopes != 0) & ~is_known[..., np.newaxis, :]).any(axis=-1)
    return xp.where(is_sound, largest * xp.sqrt(abs(variance)), np.nan)


def errors_from(slopes: list[Slopes], layout: Layout, errors: Array, matrix: Array) -> list[Array]:
    """For each formula, the errors of its numbers in each row. The ties are the first formulas."""
    writer = np.full(layout.varying, -1)
    for each, span in enumerate(layout.spans):
        writer[span] = each
    used = [each.matrix.any(axis=(0, 1)) for each in slopes]
    slopes = [Slopes(x.inputs[at], x.matrix[..., at]) for x, at in zip(slopes, used, strict=True)]
    reads = {each: set(writer[inputs].tolist()) - {-1} for each, (inputs, _) in enumerate(slopes)}
    found = {}
    for each in computing.in_order(layout, reads):
        inputs, own = slopes[each]
        pieces = [Slopes(inputs[inputs < layout.size], own[..., inputs < layout.size])]
        for tie in reads[each]:  # By the chain rule, its slopes become ones by the entries.
            is_read = writer[inputs] == tie
            theirs = slopes[tie].matrix[:, inputs[is_read] - layout.spans[tie].start]
            pieces.append(Slopes(slopes[tie].inputs, own[..., is_read] @ theirs))
        entries, at = np.unique(np.concatenate([x.inputs for x in pieces]), return_inverse=True)
        summed = np.zeros((*own.shape[:2], entries.size))
        np.add.at(summed, (..., at), np.concatenate([x.matrix for x in pieces], axis=-1))
        slopes[each] = Slopes(entries, summed)
        among = matrix[:, entries[:, np.newaxis], entries]
        found[each] = propagated(summed, errors[:, entries], among)
    return [found[each] for each in range(len(slopes))]
