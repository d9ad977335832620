"""Reads `Parameters(bounds=...)` into one array, and checks numbers against it.

What is known to be wrong is refused by name. What is traced cannot be known, so `faults` marks it
for each row. A solver keeps the bounds of the vector's own entries, or `transform` does.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._batching import rows
from sapwood._errors import OptionError, SapwoodError, brief, by_pattern, listing
from sapwood._parameters import computing
from sapwood._parameters.choices import Chooser
from sapwood._parameters.numbering import Array, Indices, is_traced, library_for, on_the_host
from sapwood._parameters.spreading import spread
from sapwood._parameters.values import Values, aligned, remembered_unless_traced
from sapwood._rules import leaves

UNBOUNDED = np.array([-np.inf, np.inf])


def _side(given: Any, infinity: float, pattern: object) -> Any:
    leaves.require_bare(given, f"A bound for {pattern!r}", "a vector")
    items, treedef = _compat.flatten(given, is_leaf=lambda item: item is None)
    given = treedef.unflatten([infinity if item is None else item for item in items])
    side: Any = jnp.asarray(given) if is_traced(*items) else np.asarray(given)
    if side.dtype.kind == "O":
        side = np.where(np.equal(side, np.array(None)), infinity, side)
    elif side.dtype.kind in "bc":
        raise TypeError
    return side.astype(float)


def _pair(pattern: object, given: Any) -> tuple[Any, Any]:
    try:
        low, high = given
        low, high = _side(low, -np.inf, pattern), _side(high, np.inf, pattern)
        # A list or an array of pairs is SciPy's form, and one of two would be misread.
        if np.broadcast_shapes(low.shape, high.shape) and not isinstance(given, tuple):
            raise TypeError
    except (TypeError, ValueError) as error:
        if isinstance(error, SapwoodError):
            raise
        raise OptionError(
            f"bounds has {brief(given)} for {pattern!r}. Give a tuple (low, high), in which each "
            "is None, a real number, or an array with one for each match or each number."
        ) from None
    least, most = -np.inf if is_traced(low) else low, np.inf if is_traced(high) else high
    for is_wrong, problem in (
        (np.isnan(least) | np.isnan(most), "one is NaN. Write None for no bound"),
        (least > most, "they are reversed. Write (low, high)"),
        (least == most, "they leave no room. To hold a number at its value, use fixed="),
    ):
        if np.any(is_wrong):
            raise OptionError(f"The bounds of {pattern!r} are {brief(given)}: {problem}.")
    return low, high


def as_pairs(given: Mapping[str, Any] | None) -> dict[str, tuple[Any, Any]]:
    """The user's bounds as arrays, which later edits cannot reach."""
    items = by_pattern({} if given is None else given, "bounds=")
    return {pattern: _pair(pattern, value) for pattern, value in items}


class Asked(NamedTuple):
    """The bounds of the free numbers and then of some others. A leader has its followers'."""

    others: Indices
    bounds: Any
    known: Array  # Here a traced bound counts as none.


def asked_of(chooser: Chooser) -> Asked:
    choices, request, pool, entries, size = chooser.choices, chooser.request, [], [], 0
    for pattern, pair in request.bounds.items():
        # A traced bound is spread as its place in the pool. Each number gets two of those after its
        # two known bounds.
        columns: list[Any] = [*pair, -1, -1]
        for side in (side for side in (0, 1) if is_traced(pair[side])):
            places = np.arange(size, size := size + pair[side].size).reshape(pair[side].shape)
            columns[side], columns[side + 2] = UNBOUNDED[side], places
            pool.append(pair[side].ravel())
        value = np.stack(np.broadcast_arrays(*columns), axis=-1)
        entries.append((pattern, chooser.find(pattern, "bounds"), value))
    free = np.flatnonzero(choices.is_free)
    if not entries:
        nothing = np.broadcast_to(UNBOUNDED, (free.size, 2))
        return Asked(free[:0], nothing, nothing)
    asked = spread(choices, entries, np.array([*UNBOUNDED, -1, -1]), "bounds")
    # A pattern such as "**" is about the parameters, and not about data beside them.
    varies = choices.is_free.copy()
    varies[choices.numbering.total :] = not request.frees_constants
    numbers = np.flatnonzero((asked.turn >= 0) & (varies[choices.source] | asked.is_outright))
    sources, given = choices.source[numbers], asked.values[numbers]
    others = np.unique(sources[~choices.is_free[sources]])
    row_of = np.zeros(choices.source.size, np.intp)
    row_of[np.append(free, others)] = np.arange(free.size + others.size)
    known, targets = np.full((free.size + others.size, 2), UNBOUNDED), row_of[sources]
    np.maximum.at(known[:, 0], targets, given[:, 0])
    np.minimum.at(known[:, 1], targets, given[:, 1])
    if not pool:
        return Asked(others, known, known)
    sides, traced = [], rows.side_by_side(pool)
    for side, tightest in enumerate((jnp.max, jnp.min)):
        places = _by_row(targets, given[:, side + 2].astype(int), len(known))
        found = rows.gather(traced, np.maximum(places, 0))
        sides.append(tightest(jnp.where(places >= 0, found, known[:, [side]]), 1, keepdims=True))
    return Asked(others, rows.side_by_side(sides), known)


def _by_row(targets: Indices, places: Indices, count: int) -> Indices:
    """For each row, the places that are meant for it. Then -1 fills the row, at least once."""
    targets, places = np.unique([targets[places >= 0], places[places >= 0]], axis=1)
    ranks = np.arange(targets.size) - np.searchsorted(targets, targets)
    table = np.full((count, ranks.max(initial=0) + 2), -1)
    table[targets, ranks] = places
    return table


def is_outside(values: Any, low: Any, high: Any, rounding: Any) -> Any:
    """A value that differs from a bound only by the relative `rounding` of its dtype is inside."""
    larger, smaller = values * (1 + rounding), values * (1 - rounding)
    is_inside = ((larger >= low) | (smaller >= low)) & ((larger <= high) | (smaller <= high))
    return ~is_inside & ((low != -np.inf) | (high != np.inf))


def in_words(low: float, high: float) -> str:
    return f"({low:.15g}, {high:.15g})"


class Bounds:
    """Holds numbers against the bounds of some values."""

    def __init__(self, values: Values, is_vetted: bool) -> None:
        """If it `is_vetted`, `refuse_known_faults` has seen all the starts and the bounds."""
        self.values, self._is_vetted = values, is_vetted

    @remembered_unless_traced
    def _array(self) -> Any:
        return on_the_host(self.values.bounds)

    def sides(self, vector: Any) -> tuple[Any, Any]:
        """The low and the high bounds of all the bounded places, to broadcast to the vector."""
        bounds = aligned(self._array, 2, vector)
        return bounds[..., 0], bounds[..., 1]

    def outside_in(self, buffer: Any, places: Any = slice(None)) -> Any:
        """For some of the bounded places, whether the buffer is outside their bounds."""
        layout, (low, high) = self.values.layout, self.sides(buffer)
        numbers = buffer[..., rows.compact(layout.bounded[places])]
        rounding = aligned(layout.rounding[places], 1, buffer)
        return is_outside(numbers, low[..., places], high[..., places], rounding)

    @remembered_unless_traced
    def faults(self) -> Any:
        """For each row and bounded place, whether the start or the bounds are wrong; or None."""
        values = self.values
        if self._is_vetted or (not is_traced(values.bounds) and (self._array == UNBOUNDED).all()):
            return None
        start = values.for_each_row(values.read(values.layout.free))
        is_needed, (low, high) = values.layout.computed_bounded.size, self.sides(start)
        buffer = (
            computing.buffer_for(values, start, {}) if is_needed else values.blank_buffer(start)
        )
        return ~(low < high) | self.outside_in(buffer)

    def require_sound(self) -> None:
        """One fit that JAX has handed back is refused as it would have been when it was made."""
        if not self.values.batch and type(self.faults) is np.ndarray and self.faults.any():
            values, layout = self.values, self.values.layout
            buffer = computing.buffer_for(values, values.read(layout.free), {})
            refuse_known_faults(values, self._array, buffer[layout.size : layout.varying])

    def with_nan_where_wrong(self, vector: Any) -> Any:
        self.require_sound()
        vector = self.values.for_each_row(vector)
        if (faults := self.faults) is None:
            return vector
        is_wrong = aligned(faults.any(axis=-1, keepdims=True), 1, vector)
        return library_for(is_wrong, vector).where(is_wrong, np.nan, vector)

    def log_density(self, vector: Any) -> Any:
        """It is minus infinity where a computed number is outside its bounds, and otherwise 0."""
        if not self.values.layout.computed_bounded.size:
            return library_for(vector).zeros(vector.shape[:-1])[()]
        buffer = computing.buffer_for(self.values, vector)
        is_wrong = self.outside_in(buffer, self.values.layout.computed_bounded).any(axis=-1)
        return library_for(is_wrong).where(is_wrong, -np.inf, 0.0)[()]


def refuse_known_faults(values: Values, known: Array, computed: Array | None) -> None:
    """For one fit. `known` has no bound for a traced one. `computed` is None if it is unknown."""
    layout, (low, high) = values.layout, known.T
    if np.isinf(known).all() and (low < high).all():
        return
    for at in np.flatnonzero(~(low < high))[:1]:
        raise OptionError(
            f"The bounds of {layout.name_at(layout.bounded[at])} come to "
            f"{in_words(*known[at])}, which leaves no room. Widen them."
        )
    numbers = np.append(layout.free, layout.constants)
    start, is_known = layout.numbering.read_known(values.leaves, numbers)
    results = np.ones(layout.blank.size) if computed is None else computed
    start = np.insert(start, layout.size, results)[layout.bounded]
    is_known = np.insert(is_known, layout.size, [computed is not None] * results.size)
    wrong = np.flatnonzero(is_known[layout.bounded] & is_outside(start, low, high, layout.rounding))
    for at in wrong[:1]:
        others = listing(map(layout.name_at, layout.bounded[wrong[1:]]), total=wrong.size - 1)
        raise OptionError(
            f"{layout.name_at(layout.bounded[at])} starts at {start[at]:.15g}, outside its bounds "
            f"{in_words(*known[at])}. Start it inside them, with sapwood.update, or widen them."
            + (f" Also outside: {others}." if others else "")
        )
