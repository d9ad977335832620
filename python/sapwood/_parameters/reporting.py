"""Makes a `Report`, by joining the estimates of a buffer to all the numbers of the model."""

import math
from typing import Any

import numpy as np

from sapwood._batching import rows
from sapwood._errors import listing
from sapwood._parameters import constants, report
from sapwood._parameters.bounds import UNBOUNDED, Bounds, is_outside
from sapwood._parameters.estimates import Estimates, Fits
from sapwood._parameters.extras import Leaf
from sapwood._parameters.numbering import is_traced, library_for, on_the_host
from sapwood._parameters.places import Places
from sapwood._parameters.report import Report
from sapwood._parameters.values import Values, aligned

_NEARLY = 1e-5  # A solver that ends within this share of its way to a bound has run into it.
_MOST_REASONS = 8


def _places(bounds: Bounds, figures: dict[str, Any]) -> Any:
    """Where each value lies among its bounds, as `report` numbers those places."""
    values, layout, xp = bounds.values, bounds.values.layout, library_for(figures["value"])
    value, (low, high) = figures["value"][..., layout.bounded], bounds.sides(figures["value"])
    error = figures["error"][..., layout.bounded] if "error" in figures else np.nan
    if values.batch or values.is_traced:
        start = values.for_each_row(values.read(layout.free))
    else:  # The model may be abstract.
        start, _ = layout.numbering.read_known(values.leaves, layout.free)
    start = aligned(values.blank_buffer(start)[..., layout.bounded], 1, value)
    is_beyond = is_outside(value, low, high, layout.rounding) & (value == value)
    places = xp.where(is_beyond, report.OUTSIDE, 0)
    for place, bound, other in ((report.ON_LOWER, low, high), (report.ON_UPPER, high, low)):
        distance, way = abs(value - bound), abs(start - bound)
        has_come = distance <= _NEARLY * xp.where(way > 0, way, xp.maximum(abs(bound), 1))
        # This is Minuit's rule. Without an error, only the way from the start gives a scale.
        is_near = xp.where((error > 0) & (error < np.inf), distance < error / 2, has_come)
        is_near |= distance <= 2 * layout.rounding * abs(bound)
        is_nearer = xp.isfinite(bound) & (distance <= abs(value - other))
        places = xp.where(is_near & is_nearer & (has_come | ~is_beyond), place, places)
    columns = np.full(figures["value"].shape[-1], layout.bounded.size)
    is_varying = layout.bounded < layout.varying
    columns[layout.bounded[is_varying]] = np.flatnonzero(is_varying)
    return rows.side_by_side([places, np.zeros(1, int)])[..., columns].astype(np.int8)


def _basis(estimates: Estimates, has_covariance: bool) -> str:
    basis = "Errors are from the covariance." if has_covariance else ""
    if estimates.is_traced:
        return "The figures are traced, so read them by name."
    if estimates.samples:
        basis = f"Medians and standard deviations of {math.prod(estimates.samples):,} samples."
    if estimates.batch:
        basis += f" The table has the medians of {math.prod(estimates.batch):,} fits."
    failures = [(reason, mask) for reason, mask in estimates.failures.items() if mask.any()]
    for reason, mask in failures[:_MOST_REASONS]:
        indices, count = (str(index) for index in np.argwhere(mask).tolist()), int(mask.sum())
        basis += f"\nFailed, since {reason}: {listing(indices, total=count)}."
    if failures[_MOST_REASONS:]:
        basis += "\nMore have failed for other reasons, and report.failed marks them all."
    return basis.lstrip(" ")


def _with_fixed(
    values: Values, estimates: Estimates, figures: dict[str, Any], numbers: Any
) -> None:
    """Add figures for fixed numbers that may differ from fit to fit."""
    xp, fixed = library_for(figures["value"]), values.read(numbers)
    shape = (*estimates.batch, numbers.size)
    fixed = xp.broadcast_to(aligned(fixed, 1, figures["value"]), shape)
    for key, figure in figures.items():
        more = xp.zeros(numbers.size, figure.dtype) if key in ("error", "place") else fixed
        figures[key] = rows.side_by_side([figure, more])


def report_of(bounds: Bounds, fits: Fits) -> Report:
    values, layout = bounds.values, bounds.values.layout
    choices, numbering, total = layout.choices, layout.numbering, layout.numbering.total
    estimates, source = Estimates(bounds, fits), choices.source[:total]
    figures = estimates.figures | {"place": _places(bounds, estimates.figures)}
    width = figures["value"].shape[-1]
    extras = np.arange(layout.varying + layout.constants.size, width)
    slots = np.append(layout.position[:total], extras)
    fixed = np.flatnonzero((slots[:total] < 0) | (slots[:total] >= layout.varying))
    slots[fixed] = -1
    if not estimates.is_one:
        is_stacked = np.isin(numbering.leaves_holding(source[fixed]), values.stacked)
        own = fixed if estimates.is_traced else fixed[is_stacked]
        slots[own] = width + np.arange(own.size)
        _with_fixed(values, estimates, figures, source[own])

    role = np.select(
        [choices.is_free, choices.is_follower], [report.FREE, report.TIED], report.FIXED
    )
    leader = np.where(choices.is_follower[:total] & (source < total), source, -1)
    limits = np.full((layout.varying + layout.constants.size + 1, 2), UNBOUNDED)
    if values.bounds.ndim == 2 and not is_traced(values.bounds):
        limits[layout.bounded] = on_the_host(values.bounds)
    columns = {
        "role": np.append(role[:total], [report.DERIVED] * extras.size).astype(np.int8),
        "leader": np.append(leader, np.full(extras.size, -1)),
        "bounds": limits[np.append(layout.position[:total], np.full(extras.size, -1))],
    }
    start = np.zeros(slots.size)
    start[slots < 0], _ = numbering.read_known(values.leaves, source[slots[:total] < 0])
    for key, figure in figures.items():
        column = (
            start.copy() if key not in ("error", "place") else np.zeros(slots.size, figure.dtype)
        )
        if estimates.is_one:
            column[slots >= 0] = figure[slots[slots >= 0]]
        elif key != "place":
            column[slots >= 0] = _medians(figure)[slots[slots >= 0]]
        columns[key] = column
    if "low" in columns:
        columns["interval"] = np.stack([columns.pop("low"), columns.pop("high")], axis=1)

    places = estimates.places or Places(values.first_model(), layout.request.shared)
    typed = zip(numbering.paths, places.values, numbering.leaves, strict=True)
    leaves = [Leaf.of(path, value, leaf) for path, value, leaf in typed if leaf]
    leaves += [leaf for extra in estimates.extras for leaf in extra.leaves]
    basis = _basis(estimates, fits.covariance is not None) + constants.left_out(places.root)
    if estimates.is_one:
        return Report(leaves, columns, basis, None, _repeats(places))
    batch = figures | {"failed": sum(estimates.failures.values()) > 0}
    return Report(leaves, columns | {"slot": slots}, basis, batch, _repeats(places))


def _medians(figure: Any) -> Any:
    if is_traced(figure):
        return np.full(figure.shape[-1], np.nan)
    flat = figure.reshape(math.prod(figure.shape[:-1]), figure.shape[-1])
    is_known = ~np.isnan(flat).all(axis=0)
    medians = np.full(figure.shape[-1], np.nan)
    medians[is_known] = np.nanmedian(flat[:, is_known], axis=0) if is_known.any() else ()
    return medians


def _repeats(places: Places) -> list[tuple[str, str, int]]:
    repeats, count = [], 0
    for cursor in places.root.walk(not_below=places.repeats) if places.repeats else ():
        if cursor in places.repeats:
            repeats.append((cursor.path, places.repeats[cursor].path, count))
        elif cursor in places.index_of and places.numbering.leaves[places.index_of[cursor]]:
            count += 1
    return repeats
