"""The static half of a `Packed`: where each leaf of one structure went.

`_dispatch/pack.py` makes and uses packings. They are defined here because exports and pickles store
them, and the codec must be able to read one back.
"""

import weakref
from typing import Any, NamedTuple

from sapwood._errors import listing
from sapwood._locks import make_lock
from sapwood._rules import leaves, static_keys
from sapwood._stable import stable
from sapwood._storage import flax

Entry = tuple[str, tuple[int, ...], bool] | None
"""A leaf's buffer, shape and weak type, or None if it stays a leaf. This form is stored."""


class Piece(NamedTuple):
    """The stretch of a buffer that one leaf takes up."""

    shape: tuple[int, ...]
    weak: bool


Members = tuple[list[int], tuple[Piece, ...]]
"""The leaves that share one buffer: their numbers among all the leaves, and their pieces."""


class Packing(leaves.Interned):
    """Equal packings are one object, so that a compiled call compares only an address."""

    def __init__(self, treedef: Any, entries: tuple[Entry, ...]) -> None:
        self.treedef, self.entries = treedef, entries
        self.unpacked = [index for index, entry in enumerate(entries) if entry is None]
        pieces: dict[str, dict[int, Piece]] = {}
        for index, entry in enumerate(entries):
            if entry is not None:
                pieces.setdefault(entry[0], {})[index] = Piece(*entry[1:])
        self.members = {name: (list(of), tuple(of.values())) for name, of in pieces.items()}

    def __repr__(self) -> str:
        def shown(entry: Entry) -> str:
            return f"{'weak ' * entry[2]}{entry[0]}{list(entry[1])}" if entry else "unpacked"

        tree = str(self.treedef).removeprefix("PyTreeDef(").removesuffix(")")
        return f"<{listing(dict.fromkeys(map(shown, self.entries)), 3)} in {tree}>"

    def __reduce__(self) -> Any:
        return packing_for, (self.treedef, self.entries)


_lock = make_lock()
_packings: weakref.WeakValueDictionary[Any, Packing] = weakref.WeakValueDictionary()


def _fine_points(treedef: Any) -> tuple[Any, ...]:
    """What `==` passes over in dict keys and other libraries' aux data, such as 2 against 2.0."""
    every_aux: list[Any] = []
    treedef.walk(lambda _, aux: every_aux.append(aux), lambda _: None, range(treedef.num_leaves))
    return tuple(map(static_keys.fine_points, every_aux))


@stable("packing")
def packing_for(treedef: Any, entries: tuple[Entry, ...]) -> Packing:
    key = treedef, entries, _fine_points(treedef)
    with _lock:
        packing = _packings.get(key)
        if packing is None:
            packing = _packings[key] = Packing(treedef, entries)
            flax.catch_up()  # A program may use `Packed`, and never register a class.
        return packing
