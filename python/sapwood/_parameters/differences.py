"""Finds the derivatives of code that cannot be traced, by differences on the host."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sapwood._parameters.numbering import Array
from sapwood._rules.leaves import epsilon

_RATIO = 7.3  # Each step is so much longer than the last. A round ratio would round them alike.
_SHORTEST = 1e-5  # This is a share of the entry's error.
_CLOSE_ENOUGH = 1e-8


def longest_step(at: Any, error: Any) -> Any:
    """A small error may be lost in rounding, but an absurd argument may take all the memory."""
    return np.minimum(1e13 * error, 10 * np.maximum(np.maximum(abs(at), 1e3 * error), 1))


def derivative(function: Callable[[float], Array], at: float, error: float) -> Array:
    """The slopes of a function that gives NaN where it is not defined.

    Steps grow from a small share of the entry's error until rounding no longer shows. Each gives a
    central difference and one to either side, as a jump or an edge on the other side needs. For
    each result, the difference is taken that agrees best with the one at the next step.
    """
    middle, earlier = function(at), None
    best, doubt = np.full(middle.shape, np.nan), np.full(middle.shape, np.inf)
    steepest, is_done = np.full(middle.shape, np.inf), ~np.isfinite(middle)
    step = _SHORTEST * min(error, abs(at) or error) / _RATIO
    while not is_done.all() and (step := step * _RATIO) < longest_step(at, error):
        above, below = at + step, at - step
        if at in (above, below):
            continue
        ends = np.array([function(above), function(below), middle])
        if step > error and np.isnan(ends[:2]).all():
            break
        widths = np.array([[above - below], [above - at], [at - below]])
        slopes = (ends[[0, 0, 2]] - ends[[1, 2, 1]]) / widths
        size = np.nanmax(abs(ends), axis=0, initial=0.0)
        is_single = ((ends.astype(np.float32) == ends) | np.isnan(ends)).all(axis=0)
        noise = np.where(is_single, epsilon(np.float32), epsilon(float)) * size / step
        gentlest = _where_least(abs(slopes), slopes)
        best = np.where(np.isnan(best), gentlest, best)  # This stands if no two steps agree.
        if earlier is not None:
            found, its_noise = earlier
            doubts = (abs(slopes - found) + its_noise) / abs(found)
            found, new_doubt = _where_least(doubts, found), _where_least(doubts, doubts)
            # Far from the point, a slope may be steady and still be another.
            is_alike = np.isinf(doubt) | (
                abs(found - best) <= np.minimum(30 * doubt, 0.5) * abs(best)
            )
            is_better = ~is_done & (new_doubt < np.minimum(doubt, 0.3)) & is_alike
            is_better &= abs(found) <= steepest
            best, doubt = np.where(is_better, found, best), np.where(is_better, new_doubt, doubt)
            is_done |= (doubt < _CLOSE_ENOUGH) | ((doubt < 1e-3) & ~(new_doubt < 300 * doubt))
        if step >= error:  # The code may have rounded to float32 on its way.
            steepest = np.fmin(steepest, 2 * abs(gentlest) + epsilon(np.float32) * size / step)
        earlier = slopes, noise
    return best


def _where_least(keys: Array, values: Array) -> Array:
    """For each column, the value in the row whose key is least. A NaN is never the least."""
    rows = np.where(np.isnan(keys), np.inf, keys).argmin(axis=0)
    return values[rows, np.arange(rows.size)]
