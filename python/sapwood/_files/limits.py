"""How much a file may ask for, so that a damaged one is refused before it takes time or memory.

`docs/stored-data.md` states each limit. They may rise, but never fall, since files must go on
opening. The limits on nesting and on shared parts are those of all of sapwood's walks, in
`_rules/cycles.py` and `_rules/unfolding.py`.
"""

import math
from collections.abc import Iterable
from typing import Final

from sapwood._rules import unfolding

MOST_AXES: Final = 32
MOST_ARRAY_BYTES: Final = 2**40

MOST_EXPANSION: Final = 100
"""A compressed archive may unpack to this many times its size, or to `ALWAYS_UNPACKED`."""
ALWAYS_UNPACKED: Final = 2**25

MOST_UNWRITTEN: Final = 1_000_000
"""Reading may make this many places that the source does not spell out, as YAML's aliases do."""


def is_too_large(shape: Iterable[int], itemsize: int) -> bool:
    """An axis of length 0 does not excuse the others, since code may loop over those."""
    return math.prod(filter(None, shape)) * itemsize > MOST_ARRAY_BYTES


class Unfolding:
    """Counts the values of a model as JAX would meet them, while a shared part is visited once."""

    def __init__(self) -> None:
        self.count = self._repeated = 0

    def repeat(self, size: int, path: str) -> None:
        self.count += size
        self._repeated += size
        if self._repeated > unfolding.MOST_REPEATED:
            raise unfolding.too_large(path)
