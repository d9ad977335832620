"""Finds a model's numbers by pattern. Unlike a bare `Numbering`, `Places` holds the model."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from sapwood._errors import PathError, listing
from sapwood._parameters.numbering import Indices, LeafType, Numbering
from sapwood._paths import elements, patterns, rebuilding
from sapwood._paths.cursor import Cursor


def has_symbolic_shape(value: Any) -> bool:
    return not all(isinstance(size, int) for size in getattr(value, "shape", ()))


class Numbers(NamedTuple):
    """The indices of a leaf's numbers, or of some of them, in their shape."""

    indices: Indices
    is_complex: bool  # If so, the last axis is that of the real and imaginary halves.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.indices.shape[:-1] if self.is_complex else self.indices.shape)


class Match(NamedTuple):
    """One place that a pattern matches."""

    cursor: Cursor
    way: tuple[patterns.Selector, ...]  # These steps of the pattern led to the cursor.
    leaves: dict[Cursor, Numbers]  # A leaf that is no number is left out.

    @property
    def indices(self) -> Indices:
        """They keep their shape if they are of one leaf."""
        is_one = len(self.leaves) == 1
        return next(iter(self.leaves.values())).indices if is_one else numbers_of([self])


def numbers_of(matches: Iterable[Match]) -> Indices:
    arrays = (numbers.indices for match in matches for numbers in match.leaves.values())
    return np.concatenate([np.empty(0, np.intp), *arrays], axis=None)


class Places:
    """Unless `shared` is False, a part's numbers have the same indices at each of its paths."""

    def __init__(self, model: Any, shared: bool | None) -> None:
        self.root = Cursor(model)
        self.repeats = rebuilding.repeats_in(self.root, rebuilding.what_is_joined(shared))
        self.cursors = rebuilding.distinct_leaves(self.root, self.repeats)
        self.values = [cursor.value for cursor in self.cursors]
        leaves = list(map(LeafType.of, self.values))
        for index, leaf in enumerate(leaves):
            if leaf and leaf.shape and has_symbolic_shape(leaf):
                # It can only be fixed, and one number stands for it so that a pattern finds it.
                leaves[index] = leaf._replace(shape=())
        self.numbering = Numbering([cursor.path for cursor in self.cursors], leaves)
        self.index_of = {cursor: index for index, cursor in enumerate(self.cursors)}
        for later, first in self.repeats.items():
            indices = [self.index_of[leaf] for leaf in first.leaves()]
            self.index_of.update(zip(later.leaves(), indices, strict=True))

    def at(self, cursor: Cursor, way: tuple[patterns.Selector, ...] = ()) -> Match:
        leaves = {}
        for below in cursor.leaves():
            index = self.index_of[below]
            if leaf := self.numbering.leaves[index]:
                indices = np.arange(*self.numbering.starts[index : index + 2])
                leaves[below] = Numbers(indices.reshape(leaf.real_shape), leaf.is_complex)
        return Match(cursor, way, leaves)

    def _within(self, element: elements.Element) -> Match:
        match = self.at(element.cursor, element.way)
        half = (..., elements.HALVES.index(element.half)) if element.half else ()
        for cursor, (indices, is_complex) in match.leaves.items():
            chosen = np.asarray(indices[(*element.key, *half)])
            match.leaves[cursor] = Numbers(chosen, is_complex and not half)
        return match

    def find(self, pattern: object) -> list[Match]:
        """Every match in leaf order, also those that hold no numbers."""
        (places, within), way = elements.find(self.root, pattern), patterns.parse(pattern)
        found = elements.in_leaf_order(self.root, [*places, *within]) if within else places
        return [self.at(x, way) if isinstance(x, Cursor) else self._within(x) for x in found]

    def with_numbers(self, matches: list[Match], pattern: object) -> list[Match]:
        """Those of a pattern's matches that hold numbers. It is an error if none does."""
        useful = [match for match in matches if match.leaves]
        if not useful and pattern != "**":
            if all(match.cursor.is_static for match in matches):
                patterns.find_traced(self.root, pattern)  # This says how to trace them.
            names = listing(match.cursor.label for match in matches)
            raise PathError(f"{pattern!r} matches no numbers, only {names}. Leave it out.")
        return useful

    def find_some(self, pattern: object) -> list[Match]:
        return self.with_numbers(self.find(pattern), pattern)
