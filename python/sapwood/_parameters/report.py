"""What `Parameters.report` returns: rows to look up by name, and a table to read.

A `Report` keeps its figures as columns, and makes a row only when it is asked for, since a model
may hold millions of numbers as fixed data.
"""

import bisect
import collections
import contextlib
import functools
import itertools
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sapwood._errors import PathError, nearest
from sapwood._explain.describe import table_as_html, table_as_text
from sapwood._parameters import digits
from sapwood._parameters.bounds import in_words
from sapwood._parameters.estimates import PERCENTILES
from sapwood._parameters.extras import Leaf
from sapwood._parameters.numbering import Array, library_for, names_in
from sapwood._paths import access, patterns
from sapwood._paths.elements import HALVES
from sapwood._stored import stable

_ROLES = ("free", "tied", "fixed", "derived")
FREE, TIED, FIXED, DERIVED = range(4)
_PLACES = ("", "ON ITS LOWER BOUND", "ON ITS UPPER BOUND", "OUTSIDE ITS BOUNDS")
ON_LOWER, ON_UPPER, OUTSIDE = 1, 2, 3
_MOST_ROWS = 500
_LARGEST_LISTED = 12  # A larger array that is all fixed or derived gets one line in the table.
_ENDING = re.compile(r"(.*?)(?:\[([0-9]{1,18}(?:, [0-9]{1,18})*)\])?(?:\.?(real|imag))?", re.DOTALL)


@stable("report_row")
class Row(NamedTuple):
    """For a batch of fits, or a pattern with a wildcard, the figures are arrays."""

    name: str
    role: str
    value: Any
    error: Any  # This is None without a covariance or a chain.
    interval: tuple[Any, Any] | None
    on_bound: Any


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
        batch: For a batch of fits, the `value`, `place` and perhaps `error`, `low` and `high` of
            each fit along a last axis. The column `slot` says where each number is on that, or is
            -1 if it is the same in all. The other columns have medians. `failed` is a mask.
        repeats: For each later path of a shared part, that path, the first, and how many of the
            leaves come before it.
    """

    def __init__(
        self,
        leaves: Sequence[Any],
        columns: dict[str, Array],
        basis: str,
        batch: dict[str, Any] | None = None,
        repeats: Sequence[tuple[str, str, int]] = (),
    ) -> None:
        self._leaves = [Leaf(*leaf) for leaf in leaves]
        self._columns, self._basis, self._batch, self._repeats = columns, basis, batch, repeats
        sizes = (math.prod(leaf.real_shape) for leaf in self._leaves)
        self._starts = [0, *itertools.accumulate(sizes)]

    def __reduce__(self) -> Any:
        leaves = list(map(tuple, self._leaves))
        return Report, (leaves, self._columns, self._basis, self._batch, self._repeats)

    @property
    def failed(self) -> Any:
        """For each fit of a batch, whether it lacks values or errors. The table says why."""
        return self._batch["failed"] if self._batch else False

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

    @functools.cached_property
    def _tree(self) -> Any:
        """A tree that has the rows' paths, and their numbers for leaves, for a pattern to match."""
        entries: list[tuple[float, str, Any]] = [
            (before - 0.5, later, first) for later, first, before in self._repeats
        ]
        for index, leaf in enumerate(self._leaves):
            numbers = np.arange(*self._starts[index : index + 2], dtype=float)
            numbers = numbers.reshape(leaf.real_shape)
            whole = numbers.view(complex)[..., 0] if leaf.is_complex else numbers
            entries.append((index, leaf.path, whole))
        top: dict[Any, Any] = collections.OrderedDict()

        def place_of(path: str) -> tuple[Any, Any]:
            node, (*way, last) = top, ["", *(each.names[0] for each in patterns.parse(path))]
            for name in way:
                node = node.setdefault(name, collections.OrderedDict())
            return node, last

        for _, path, value in sorted(entries, key=lambda entry: entry[0]):
            # A name in `computed=` need not be a path, and a shared part need not have numbers.
            with contextlib.suppress(PathError, LookupError, AttributeError, TypeError):
                shown = operator.getitem(*place_of(value)) if isinstance(value, str) else value
                operator.setitem(*place_of(path), shown)
        return _with_lists(top.get("", {}))

    def _numbers(self, name: Any) -> Any:
        """The number of one row, or an array of those for a pattern with a wildcard."""
        if isinstance(name, str) and (number := self._number(name)) is not None:
            return number
        if not isinstance(name, str) or "*" not in name:
            hint = nearest(str(name), itertools.islice(self, _MOST_ROWS))
            raise _NoRow(f"The report has no row {name!r}.{hint}")
        try:
            found = access.column_of(self._tree, name)
        except PathError as error:
            raise _NoRow(f"The report has no rows {name!r}: {error}") from None
        halves = [found.real, found.imag]
        return (np.stack(halves, axis=-1) if np.iscomplexobj(found) else found).astype(np.intp)

    def _figure(self, key: str, numbers: Any) -> Any:
        """The axes are those that `get` gives for a stacked model: the matches come first."""
        is_end = key in ("low", "high")
        if (column := self._columns.get("interval" if is_end else key)) is None:
            return None
        found = column[numbers, int(key == "high")] if is_end else column[numbers]
        if self._batch is None:
            return found if found.ndim else found.item()
        slots = self._columns["slot"][numbers]
        own = self._batch[key][..., slots]
        own = own if (slots >= 0).all() else np.where(slots >= 0, own, found)
        return library_for(own).moveaxis(own, -slots.ndim, 0) if slots.ndim else own

    def __getitem__(self, name: str) -> Row:
        numbers = self._numbers(name)
        keys = "value", "error", "low", "high", "place"
        value, error, low, high, place = (self._figure(key, numbers) for key in keys)
        roles = ", ".join(_ROLES[role] for role in np.unique(self._columns["role"][numbers]))
        interval = None if low is None else (low, high)
        return Row(name, roles, value, error, interval, (place == ON_LOWER) | (place == ON_UPPER))

    def _line(self, number: int, remark: str) -> list[str]:
        own = {key: column[number].tolist() for key, column in self._columns.items()}
        figures = [
            own["value"],
            *([own["error"]] if "error" in own else []),
            *own.get("interval", ()),
        ]
        cells = digits.to_the_error(figures, own.get("error"))
        if own["role"] == FIXED:
            cells[1:] = [""] * len(cells[1:])
        notes = [_PLACES[own["place"]], remark]
        if own["role"] == TIED:
            notes.append(f"= {self._name(own['leader'])}" if own["leader"] >= 0 else "computed")
        if np.isfinite(own["bounds"]).any() and (own["role"] == FREE or own["place"]):
            notes.append(f"bounds {in_words(*own['bounds'])}")
        name = self._name(number) or "(root)"
        return [name, _ROLES[own["role"]], *cells, "; ".join(filter(None, notes))]

    def _lines(self, figures: int) -> Iterator[tuple[list[str], int]]:
        """Each line of the table, and how many numbers it stands for."""
        spans = itertools.pairwise(self._starts)
        for leaf, (start, stop) in zip(self._leaves, spans, strict=True):
            roles = self._columns["role"][start:stop]
            if stop - start > _LARGEST_LISTED and roles.min() >= FIXED:
                note = f"{stop - start:,} numbers"
                yield [leaf.path, _ROLES[roles[0]], *[""] * figures, note], stop - start
            else:
                yield from ((self._line(number, leaf.remark), 1) for number in range(start, stop))

    def _table(self) -> tuple[list[Sequence[str]], list[str]]:
        figures = ["value", *["error"] * ("error" in self._columns)]
        figures += [f"{each}%" for each in PERCENTILES if "interval" in self._columns]
        shown = list(itertools.islice(self._lines(len(figures)), _MOST_ROWS))
        columns: list[Sequence[str]] = list(zip(*(line for line, _ in shown), strict=True))
        columns[2:-1] = map(digits.with_points_in_line, columns[2:-1])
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


def _with_lists(node: Any) -> Any:
    """A negative index needs a list."""
    if not isinstance(node, dict):
        return node
    inner = collections.OrderedDict((name, _with_lists(each)) for name, each in node.items())
    return list(inner.values()) if list(inner) == list(range(len(inner))) else inner
