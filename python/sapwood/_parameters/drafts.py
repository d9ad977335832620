"""A model on the host that is changed a few numbers at a time, and what reads those numbers.

Thousands of functions may each read what the last one has computed. A `Draft` replaces only the
leaves that have changed, so their cost does not grow with the model. A function is any Python code,
so `readers` finds out what it reads by moving numbers and looking at its result.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from sapwood._parameters.numbering import Array
from sapwood._parameters.places import Places
from sapwood._parameters.values import Values
from sapwood._paths import routes

_LEAVES_PER_REPLACEMENT = 40  # So many leaves are rebuilt in the time that it takes to replace one.


class Formula(Protocol):
    """A tie's function, or one of a report's extras."""

    @property
    def function(self) -> Callable[[Any], Any]: ...

    def numbers(self, model: Any, xp: Any) -> Any:
        """What the function gives for one model, as a flat array of real numbers."""


class Draft:
    def __init__(self, values: Values, buffer: Array) -> None:
        """The buffer is for one fit, and is written to."""
        self.values, self.buffer = values, buffer
        self._model: Any = None
        self._written: list[slice] | None = None  # This is None if the whole model is out of date.

    def write(self, span: slice, numbers: Array) -> None:
        self.buffer[span] = numbers
        if self._written is not None:
            self._written.append(span)

    @property
    def model(self) -> Any:
        if self._written != []:
            written, self._written = self._written, None
            if written is None or not self._replace_leaves(written):
                self._model = self.values.model(self.buffer)
            self._written = []
        return self._model

    def _replace_leaves(self, written: list[slice]) -> bool:
        layout = self.values.layout
        most = len(self.values.leaves) // _LEAVES_PER_REPLACEMENT
        if len(written) > most:
            return False
        stale = {index for span in written for index in layout.holders(span)}
        if len(stale) > most:
            return False
        if layout.routes is None:
            layout.routes = _routes_to_leaves(Places(self._model, layout.request.shared))
        if not layout.routes.keys() >= stale:
            return False
        for index in stale:
            leaf, positions = layout.moving[index]
            value = leaf.holding(self.buffer[positions])
            self._model = routes.replace(self._model, layout.routes[index], value)
        return True

    def attempt(self, formula: Formula) -> Array | None:
        """The formula's numbers, or None if it fails."""
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            return np.asarray(formula.numbers(self.model, np), float)
        return None


def _routes_to_leaves(places: Places) -> dict[int, routes.Route]:
    """A leaf of a shared part is left out, since only a rebuild keeps that part one."""
    found, counts = routes.routes_in(places.root), collections.Counter(places.index_of.values())
    return {index: found[leaf] for leaf, index in places.index_of.items() if counts[index] == 1}


def moves(numbers: Array, near: Array, far: Array) -> list[Array]:
    """The numbers moved a little, and far in each direction, which gets past a `max` or a `min`."""
    uneven = np.random.default_rng(0).uniform(0.1, 0.3, numbers.size)
    return [numbers + uneven * distance for distance in (near, far, -far)]


def readers(
    draft: Draft,
    formulas: Sequence[Formula],
    spans: Sequence[slice],
    moved: list[Array],
    differ: Callable[[list[Array | None]], bool],
) -> Iterator[tuple[int, list[int]]]:
    """Each span that some formulas read, with those. `moved` has other buffers to take it from.

    Half of the spans are moved at once, and only the formulas that notice are asked about that half
    again. `differ` is given a formula's outcomes, of which the first is for the draft as it is.
    """
    as_it_is = list(map(draft.attempt, formulas))
    pending = [(0, len(spans), list(range(len(formulas))))]
    while pending:
        first, last, suspects = pending.pop()
        span = slice(spans[first].start, spans[last - 1].stop)
        kept, outcomes = draft.buffer[span].copy(), [[as_it_is[each]] for each in suspects]
        for other in moved:
            draft.write(span, other[span])
            for suspect, found in zip(suspects, outcomes, strict=True):
                if not differ(found):
                    found.append(draft.attempt(formulas[suspect]))
        draft.write(span, kept)
        suspects = [each for each, found in zip(suspects, outcomes, strict=True) if differ(found)]
        if suspects and last - first == 1:
            yield first, suspects
        elif suspects:
            middle = (first + last) // 2
            pending += [(first, middle, suspects), (middle, last, suspects)]
