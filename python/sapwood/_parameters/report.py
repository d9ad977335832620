"""What `Parameters.report` returns: rows to look up by name, and a table to read.

`report_of` joins the estimates to the model's numbers. A `Report` keeps them as columns, and makes
a row only when it is asked for, since a model may hold millions of numbers as fixed data.
"""

import bisect
import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sapwood._errors import PathError, nearest
from sapwood._explain.describe import table_as_html, table_as_text
from sapwood._parameters import digits
from sapwood._parameters.bounds import UNBOUNDED, Bounds, in_words, is_outside
from sapwood._parameters.choices import Choices
from sapwood._parameters.estimates import PERCENTILES, Estimates, Leaf
from sapwood._parameters.numbering import Array, names_in
from sapwood._paths.elements import HALVES
from sapwood._stored import stable

_ROLES = ("free", "tied", "fixed", "derived")
_FREE, _TIED, _FIXED, _DERIVED = range(4)
_PLACES = ("", "ON ITS LOWER BOUND", "ON ITS UPPER BOUND", "OUTSIDE ITS BOUNDS")
_ON_LOWER, _ON_UPPER, _OUTSIDE = 1, 2, 3
_NEARLY = 1e-5  # A solver that ends within this share of its way to a bound has run into it.
_MOST_ROWS = 500
_LARGEST_LISTED = 12  # A larger array that is all fixed or derived gets one line in the table.
_ENDING = re.compile(r"(.*?)(?:\[([0-9]{1,18}(?:, [0-9]{1,18})*)\])?(?:\.?(real|imag))?", re.DOTALL)


@stable("report_row")
class Row(NamedTuple):
    name: str
    role: str
    value: float
    error: float | None
    interval: tuple[float, float] | None
    on_bound: bool


class _NoRow(PathError, KeyError):
    """`in` and `get` need a KeyError, whose own text would be in quotes."""

    __str__ = PathError.__str__


@stable("report")
class Report(Mapping[str, Row]):
    """The arguments are a stored format.

    Args:
        leaves: The fields of a `Leaf` for each one.
        columns: For each number, its `role`, `value`, `bounds`, `place` among them and `leader`,
            which is -1 unless it copies a number. It may also have an `error` and an `interval`.
        basis: A sentence that says where the errors come from, and any further lines of text.
    """

    def __init__(self, leaves: Sequence[Any], columns: dict[str, Array], basis: str) -> None:
        self._leaves = [Leaf(*leaf) for leaf in leaves]
        self._columns, self._basis = columns, basis
        sizes = (math.prod(leaf.real_shape) for leaf in self._leaves)
        self._starts = [0, *itertools.accumulate(sizes)]

    def __reduce__(self) -> Any:
        return Report, (list(map(tuple, self._leaves)), self._columns, self._basis)

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[str]:
        return map(self._name, range(len(self)))

    def _name(self, number: int) -> str:
        index = bisect.bisect_right(self._starts, number) - 1
        path, real_shape, is_complex, _ = self._leaves[index]
        return names_in(path, real_shape, is_complex, [number - self._starts[index]])[0]

    @functools.cached_property
    def _index_of(self) -> dict[str, int]:
        return {leaf.path: index for index, leaf in enumerate(self._leaves)}

    def _number(self, name: str) -> int | None:
        if (index := self._index_of.get(name)) is not None and not self._leaves[index].real_shape:
            return self._starts[index]
        ending = _ENDING.fullmatch(name)
        assert ending is not None
        path, words, half = ending.groups()
        # The brackets before a half may be the last step of a complex number's own path.
        for where, place in ((path, words), (f"{path}[{words}]", None)):
            if (index := self._index_of.get(where)) is not None:
                key = [int(word) for word in place.split(",")] if place else []
                key += [HALVES.index(half)] if half else []
                shape = self._leaves[index].real_shape
                if len(key) == len(shape) and all(map(int.__lt__, key, shape)):
                    number = self._starts[index] + int(np.ravel_multi_index(key, shape))
                    return number if self._name(number) == name else None
        return None

    def __getitem__(self, name: str) -> Row:
        number = self._number(name) if isinstance(name, str) else None
        if number is None:
            hint = nearest(str(name), itertools.islice(self, _MOST_ROWS))
            raise _NoRow(f"The report has no row {name!r}.{hint}")
        own = {key: column[number].tolist() for key, column in self._columns.items()}
        interval = tuple(own["interval"]) if "interval" in own else None
        on_bound = own["place"] in (_ON_LOWER, _ON_UPPER)
        return Row(name, _ROLES[own["role"]], own["value"], own.get("error"), interval, on_bound)

    def _line(self, number: int, remark: str) -> list[str]:
        own = {key: column[number].tolist() for key, column in self._columns.items()}
        figures = [
            own["value"],
            *([own["error"]] if "error" in own else []),
            *own.get("interval", ()),
        ]
        cells = digits.to_the_error(figures, own.get("error"))
        if own["role"] == _FIXED:
            cells[1:] = [""] * len(cells[1:])
        notes = [_PLACES[own["place"]], remark]
        if own["role"] == _TIED:
            notes.append(f"= {self._name(own['leader'])}" if own["leader"] >= 0 else "computed")
        if np.isfinite(own["bounds"]).any() and (own["role"] == _FREE or own["place"]):
            notes.append(f"bounds {in_words(*own['bounds'])}")
        name = self._name(number) or "(root)"
        return [name, _ROLES[own["role"]], *cells, "; ".join(filter(None, notes))]

    def _lines(self, figures: int) -> Iterator[tuple[list[str], int]]:
        """Each line of the table, and how many numbers it stands for."""
        spans = itertools.pairwise(self._starts)
        for leaf, (start, stop) in zip(self._leaves, spans, strict=True):
            roles = self._columns["role"][start:stop]
            if stop - start > _LARGEST_LISTED and roles.min() >= _FIXED:
                note = f"{stop - start:,} numbers"
                yield [leaf.path, _ROLES[roles[0]], *[""] * figures, note], stop - start
            else:
                yield from ((self._line(number, leaf.remark), 1) for number in range(start, stop))

    def _table(self) -> tuple[list[Sequence[str]], list[str]]:
        figures = ["value", *["error"] * ("error" in self._columns)]
        figures += [f"{each}%" for each in PERCENTILES if "interval" in self._columns]
        shown = list(itertools.islice(self._lines(len(figures)), _MOST_ROWS))
        columns: list[Sequence[str]] = list(zip(*(line for line, _ in shown), strict=True))
        columns[2:-1] = map(digits.aligned, columns[2:-1])
        rows = [["name", "role", *figures, "note"], *zip(*columns, strict=True)]

        counts = np.bincount(self._columns["role"], minlength=len(_ROLES))
        totals = ", ".join(f"{count:,} {role}" for count, role in zip(counts, _ROLES, strict=True))
        footer = [line.rstrip() for line in f"{totals}. {self._basis}".splitlines()]
        if omitted := len(self) - sum(count for _, count in shown):
            footer.insert(0, f"... and {omitted:,} more numbers")
        if marked := np.count_nonzero(self._columns["place"]):
            footer.append(f"{marked:,} on or outside a bound, where an error means little.")
        return rows, footer

    def __repr__(self) -> str:
        return table_as_text(*self._table())

    def _repr_html_(self) -> str:
        return table_as_html(*self._table())


def _places(
    value: Array, error: Array | None, bounds: Array, start: Array, rounding: Array
) -> Array:
    """Where each value lies among its bounds, as an index of `_PLACES`."""
    places = np.zeros(value.size, np.int8)
    with np.errstate(invalid="ignore"):
        is_bounded = np.isfinite(bounds).any(axis=1)
        places[is_bounded & is_outside(value, bounds[:, 0], bounds[:, 1], rounding)] = _OUTSIDE
        for place, bound in zip((_ON_LOWER, _ON_UPPER), bounds.T, strict=True):
            distance, way = abs(value - bound), abs(start - bound)
            is_near = distance <= _NEARLY * np.where(way > 0, way, np.maximum(abs(bound), 1))
            if error is not None:  # A small value that is well measured is not at zero.
                is_near &= ~((error > 0) & (error < distance))
            is_near |= distance <= 2 * rounding * abs(bound)
            places[is_near & np.isfinite(bound)] = place
    return places


def report_of(choices: Choices, bounds: Bounds, estimates: Estimates, basis: str) -> Report:
    numbering = choices.numbering
    total, given = numbering.total, choices.free.size + choices.source.size - numbering.total
    source, derived = choices.source[:total], np.arange(given, estimates.value.size)
    entries = np.append(choices.entry_of[:total], derived)
    start, _ = numbering.known_values(np.where(source < total, source, np.arange(total)))

    def padded(of_model: Any, for_derived: Any) -> Array:
        rest = np.full((derived.size, *np.shape(for_derived)), for_derived, of_model.dtype)
        return np.concatenate([of_model[:total], rest])

    def for_each_number(of_entries: Array, otherwise: Array) -> Array:
        column = otherwise.copy()
        column[entries >= 0] = of_entries[entries[entries >= 0]]
        return column

    role = np.select([choices.is_free, choices.is_follower], [_FREE, _TIED], _FIXED).astype(np.int8)
    columns = {
        "role": padded(role, _DERIVED),
        "value": for_each_number(estimates.value, start := padded(start, 0.0)),
        "bounds": padded(bounds.of_numbers, UNBOUNDED),
        "leader": padded(np.where(choices.is_follower[:total] & (source < total), source, -1), -1),
    }
    if estimates.error is not None:
        columns["error"] = for_each_number(estimates.error, np.zeros(entries.size))
    if estimates.interval is not None:
        columns["interval"] = for_each_number(estimates.interval.T, np.stack([start, start], 1))
    rounding = padded(bounds.rounding_of_numbers, 0.0)
    places = _places(columns["value"], columns.get("error"), columns["bounds"], start, rounding)
    columns["place"] = np.where(entries >= 0, places, np.int8(0))
    leaves = [
        Leaf.at(cursor, leaf)
        for cursor, leaf in zip(numbering.cursors, numbering.leaves, strict=True)
        if leaf
    ]
    return Report(leaves + estimates.leaves, columns, basis)
