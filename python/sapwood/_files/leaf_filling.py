"""Fills one number or array of `like=`: whole, or by names such as `w[1]` and `z.real`."""

from typing import Any

import numpy as np

from sapwood._errors import StructureError
from sapwood._files import numbers
from sapwood._files.entries import Entry
from sapwood._files.numbers import Array, NumberType
from sapwood._paths.cursor import Cursor
from sapwood._paths.elements import HALVES
from sapwood._rules import leaves
from sapwood._steps import Label

_MOST_NAMED = 7


class LeafFiller:
    __slots__ = ("_converted", "_cursor", "_filled", "_first", "_numbers", "_type")

    def __init__(
        self, cursor: Cursor, leaf_type: NumberType, converted: dict[tuple[Entry, NumberType], Any]
    ) -> None:
        self._cursor, self._type = cursor, leaf_type
        self._converted = converted  # An array that the file has once is converted once.
        self._first: Entry | None = None
        self._numbers: Any = None
        # Once it is filled in pieces, this is 1 for each real number that has been given.
        self._filled: Array | None = None

    @staticmethod
    def given_twice(path: str, first: Entry, second: Entry) -> StructureError:
        if first.label == second.label or second.label.startswith(path):
            return StructureError(f"It gives {path} two different values. Keep one.")
        return StructureError(
            f"{first.label} and {second.label} differ, but both stand for {path} of like=. Keep "
            "one, or pass like= a model in which they are separate."
        )

    def fill(self, entry: Entry) -> None:
        if self._first is None and not self._is_in_pieces(entry):
            self._first, self._numbers = entry, self._read(entry, self._type)
            return
        if self._filled is None:
            is_given = self._first is not None
            start = self._numbers if is_given else self._present_numbers()
            self._numbers = np.array(start, self._type.dtype)
            is_complex = self._type.dtype.kind == "c"
            self._filled = np.zeros(self._type.shape, np.complex64 if is_complex else np.uint8)
            self._filled[...] = is_given and (1 + 1j if is_complex else 1)
        self._first = self._first or entry
        self._fill_piece(self._numbers, self._filled, entry, self._cursor.label)

    def _present_numbers(self) -> Any:
        value = self._cursor.value
        if not leaves.is_numeric(value):
            raise StructureError(
                f"like= has only a shape for {self._cursor.label}, so it cannot be filled in "
                "pieces. Give the whole array."
            )
        return value if type(value) is int else numbers.on_host(value)

    @staticmethod
    def _is_in_pieces(entry: Entry) -> bool:
        return entry.is_group or entry.tag in ("tuple", "list")

    def _read(self, entry: Entry, wanted: NumberType) -> Any:
        given, saved = entry.given, numbers.type_in(entry.form)
        if type(given) is float and wanted.holder == "float" and entry.form in ("float", None):
            return given
        if (entry, wanted) not in self._converted:
            if saved and saved.key and wanted.key and saved.key != wanted.key:
                raise StructureError(
                    f"{entry.label} is a random key of {saved.key}, but like= has one of "
                    f"{wanted.key}. Make that with jax.random.key(0, impl={saved.key!r})."
                )
            # Only the saved dtype tells which float its digits stand for. A person may have given
            # an array the model's new shape, though.
            if saved and numbers.category(saved.dtype) in (float, complex):
                as_saved = saved._replace(holder="numpy", shape=wanted.shape)
                given = numbers.to_host(given, as_saved, entry.label)
            host = numbers.to_host(given, wanted, entry.label)
            # Any other array is the caller's, or another leaf's. JAX may not copy it either.
            self._converted[entry, wanted] = host if entry.is_spare else leaves.unshared(host)
            entry.is_spare = False
        return self._converted[entry, wanted]

    def _fill_piece(self, view: Array, filled: Array, entry: Entry, path: str) -> None:
        if self._is_in_pieces(entry):
            for member in entry.members or ():
                views = _select(view, member, path), _select(filled, member, path)
                self._fill_piece(*views, member.target, path)
            return
        holder = self._type.holder if view.dtype.hasobject else "numpy"
        new = np.asarray(self._read(entry, NumberType(holder, view.dtype, view.shape)), view.dtype)
        for half in HALVES if view.dtype.kind == "c" else HALVES[:1]:
            old_half, new_half = (getattr(each, half) for each in (view, new))
            differs = (old_half != new_half) & ((old_half == old_half) | (new_half == new_half))
            if np.any(differs & (getattr(filled, half) != 0)):
                assert self._first
                raise self.given_twice(path, self._first, entry)
        view[...] = new
        filled[...] = 1 + 1j if filled.dtype.kind == "c" else 1

    def missing(self) -> list[str]:
        """The first few of its numbers that no entry has given."""
        if self._filled is None:
            return []
        halves = HALVES if self._filled.dtype.kind == "c" else HALVES[:1]
        return [
            numbers.element_path(self._cursor.label, self._type.shape, int(index))
            + f".{half}" * (len(halves) > 1)
            for half in halves
            for index in np.flatnonzero(getattr(self._filled, half) == 0)[:_MOST_NAMED]
        ]

    def result(self) -> Any:
        return self._type.leaf(self._numbers, self._cursor.label)


def _select(view: Array, member: Entry, path: str) -> Array:
    """The part of an array that a member's name stands for, as a view."""
    name = member.name
    if name in HALVES and view.dtype.kind == "c":
        return view.real if name == "real" else view.imag
    try:
        words = (name.text if isinstance(name, Label) else str(name)).split(",")
        index: Any = (*map(int, words), ...)
        selected: Array = view[index]
    except (ValueError, IndexError, OverflowError):
        found = f"an array of the shape {view.shape}" if view.shape else "one number"
        raise StructureError(
            f"It has {member.label}, but like= has {found} there, in {path}. Correct the name, or "
            "pass like= a model with this shape."
        ) from None
    return selected
