"""Maps a vector that may be anything to one that is inside the bounds, and back.

Each bounded entry is `anchor + scale * t(sign * u)`. The anchor is a bound, and the sign points
inwards from it. For one bound `t` is the softplus, and for two the logistic function; both have
finite values and slopes for any finite `u`. All entries go through the same few array operations,
with NumPy or under a trace, so a program does not grow with the number of bounds.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sapwood._batching.rows import compact
from sapwood._errors import OptionError, warn
from sapwood._parameters.bounds import Bounds, in_words, is_outside
from sapwood._parameters.choices import Choices
from sapwood._parameters.numbering import Array, Mask
from sapwood._rules.leaves import epsilon


class _Constants(NamedTuple):
    """Each array has an item for each bounded entry."""

    xp: Any
    at: Any  # These are the bounded entries. It is None if all of them are.
    sign: Array
    anchor: Array
    scale: Array
    has_two: Mask
    least: Array  # These two are the bounds, moved inwards so far that rounding cannot cross them.
    most: Array
    low: Array
    high: Array
    rounding: Array

    def taken(self, vector: Any) -> Any:
        return vector if self.at is None else vector[..., self.at]

    def put(self, vector: Any, values: Any) -> Any:
        if self.at is None:
            return values
        if self.xp is jnp:
            return vector.astype(values.dtype).at[..., self.at].set(values)
        vector = vector.copy()
        vector[..., self.at] = values
        return vector


def _bounded(each: _Constants, vector: Any) -> Any:
    xp = each.xp
    softplus = xp.logaddexp(0.0, each.sign * each.taken(vector))
    values = each.anchor + each.scale * xp.where(each.has_two, -xp.expm1(-softplus), softplus)
    return each.put(vector, xp.minimum(xp.maximum(values, each.least), each.most))


def _log_slopes(each: _Constants, vector: Any) -> Any:
    xp, inwards = each.xp, each.sign * each.taken(vector)
    far_side = xp.where(each.has_two, xp.logaddexp(0.0, inwards), 0.0)
    return np.log(abs(each.scale)) - xp.logaddexp(0.0, -inwards) - far_side


def _log_jacobian(each: _Constants, vector: Any) -> Any:
    return _log_slopes(each, vector).sum(axis=-1)


def _unbounded(each: _Constants, vector: Any) -> Any:
    xp, values = each.xp, each.taken(vector)
    t = (values - each.anchor) / each.scale
    step = epsilon(t.dtype) if xp is jnp else np.finfo(float).eps
    # A value on a bound would be infinitely far away, so it counts as being just inside.
    t = xp.where(t > 0, t, step**2)
    share = xp.where(each.has_two, xp.minimum(t, 1 - step / 2), 0.5)
    inwards = xp.where(each.has_two, xp.log(share) - xp.log1p(-share), t + xp.log(-xp.expm1(-t)))
    outside = is_outside(values, each.low, each.high, each.rounding)
    return each.put(vector, xp.where(outside, np.nan, each.sign * inwards))


class Transform:
    """Its methods take a NumPy or a JAX vector, with any leading axes."""

    def __init__(self, choices: Choices, bounds: Bounds) -> None:
        self._numbering, self._bounds = choices.numbering, bounds
        self._entries = np.flatnonzero(np.isfinite(bounds.of_entries).any(axis=1))
        self._numbers = choices.free[self._entries]
        self._start, self._is_start_known = self._numbering.known_values(self._numbers)
        self._checked: set[Any] = set()
        self._on_host = self._constants(np, np.dtype(float))
        self.bounded = self._either_way(_bounded)
        self.log_jacobian = self._either_way(_log_jacobian)
        self._unbounded = self._either_way(_unbounded)

    def _either_way(self, function: Callable[[_Constants, Any], Any]) -> Callable[[Any], Any]:
        @functools.partial(jax.jit, inline=True)
        def on_device(vector: Any) -> Any:
            dtype = jax.dtypes.canonicalize_dtype(float)
            return function(self._constants(jnp, dtype), vector.astype(dtype))

        on_host = self._on_host
        return lambda v: function(on_host, v) if type(v) is np.ndarray else on_device(v)

    def _constants(self, xp: Any, dtype: Any) -> _Constants:
        """These are made anew for each trace, for the reason that `_compat.fresh_view` gives."""
        low, high = self._bounds.of_entries[self._entries].T.copy()
        # Numbers are densest near zero, so the bound that is nearer to it makes the better anchor.
        is_from_low = abs(low) <= abs(high)
        sign, anchor = np.where(is_from_low, 1.0, -1.0), np.where(is_from_low, low, high)
        has_two = np.isfinite(low) & np.isfinite(high)
        with np.errstate(over="ignore"):
            scale = sign * np.where(has_two, high - low, 1.0)
        own_rounding = 0.0 if dtype == np.float64 else epsilon(dtype)
        rounding = np.maximum(self._bounds.rounding[self._entries], own_rounding)
        least, most = low * (1 + np.sign(low) * rounding), high * (1 - np.sign(high) * rounding)
        is_all = self._entries.size == len(self._bounds.of_entries)
        at = None if is_all else compact(self._entries.copy())
        made = _Constants(xp, at, sign, anchor, scale, has_two, least, most, low, high, rounding)
        if dtype not in self._checked:
            self._warn_if_coarse(made, dtype)
            self._checked.add(dtype)
        return made

    def _warn_if_coarse(self, each: _Constants, dtype: Any) -> None:
        """A value is measured from its anchor, so a distant one takes away its last digits."""
        size = np.maximum(abs(self._start), 1.0)
        is_far = abs(self._start - each.anchor) * epsilon(dtype) ** 0.5 > size
        is_coarse = (is_far & self._is_start_known) | (abs(each.scale) > float(np.finfo(dtype).max))
        for at in np.flatnonzero(is_coarse)[:1]:
            warn(
                f"The bounds {in_words(each.low[at], each.high[at])} are so far from "
                f"{self._numbering.listing(self._numbers[is_coarse])} that in {dtype} the "
                "unconstrained vector keeps under half of the digits. Narrow them, or write None "
                "for no bound."
            )

    def slopes(self, vector: Array) -> Array:
        """The derivative of each bounded entry by its unconstrained one, on the host."""
        return self._on_host.put(np.ones_like(vector), np.exp(_log_slopes(self._on_host, vector)))  # type: ignore[no-any-return]

    def unbounded(self, vector: Any, is_start: bool) -> Any:
        """A value outside its bounds is refused on the host. In a JAX array it gives NaN."""
        if type(vector) is np.ndarray:
            values = self._on_host.taken(vector)
            self._vet(self._on_host, values)
            is_start = np.array_equal(values, self._start)
        if is_start:
            self._warn_if_stuck()
        return self._unbounded(vector)

    def _vet(self, each: _Constants, values: Array) -> None:
        for place in np.argwhere(is_outside(values, each.low, each.high, each.rounding))[:1]:
            at = place[-1]
            raise OptionError(
                f"{self._numbering.name(self._numbers[at])} is {values[tuple(place)]:.15g}, "
                f"outside its bounds {in_words(each.low[at], each.high[at])}, so no unconstrained "
                "vector gives it. Move it inside them, with sapwood.update."
            )

    def _warn_if_stuck(self) -> None:
        each = self._on_host
        is_stuck = self._is_start_known & ((self._start <= each.low) | (self._start >= each.high))
        if is_stuck.any():
            warn(
                f"{self._numbering.listing(self._numbers[is_stuck])} would start on a bound. An "
                "unconstrained vector has no gradient there, so a fit could never leave it. Start "
                "inside the bounds, with sapwood.update, or give Parameters.bounds to the solver."
            )
