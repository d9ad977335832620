"""Refuses a tree whose shared parts unfold into more values than any walk could visit.

JAX visits a part once for each path to it, so 30 levels that each hold the next twice are a billion
values. Counting them takes a walk of its own, which sees each object once. Other walks ask for it
only when they have met many repeats, or have gone on for very long.
"""

from typing import Final

from sapwood._rules import cycles

LONG_WALK: Final = 20_000


class Repeats:
    """Tells one walk when to call `check_size`, which it then need never do again."""

    __slots__ = ("_left", "_seen")

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._left = LONG_WALK

    def are_many(self, node: object, size: int = 1) -> bool:
        """Note that the walk has opened a node, which has this many values in it."""
        if id(node) not in self._seen:
            self._seen.add(id(node))
            return False
        before, self._left = self._left, self._left - size
        return self._left <= 0 < before


MOST_REPEATED, check_size, too_large = cycles.MOST_REPEATED, cycles.check_tree, cycles.too_large
