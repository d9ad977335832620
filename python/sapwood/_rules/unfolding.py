"""Refuses a tree whose shared parts unfold into more values than any walk could visit.

JAX visits a part once for each path to it, so 30 levels that each hold the next twice are a billion
values. Counting them takes a walk of its own, which sees each object once. Other walks ask for it
only when they have met many repeats, or have gone on for very long.
"""

from typing import Any, Final

from sapwood import _steps
from sapwood._errors import StructureError, type_name
from sapwood._rules import contents, cycles, leaves

MOST_REPEATED: Final = 10_000_000
"""Shared parts may add this many values to a tree."""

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


def too_large(example: str) -> StructureError:
    return StructureError(
        f"Shared parts, such as {example}, unfold to more than {MOST_REPEATED:,} values. "
        "Hold a large shared part in one place, and pass it to the methods that need it."
    )


def _inside(value: Any, is_static: bool) -> list[tuple[Any, Any]]:
    if is_static:
        return list(enumerate(contents.compared_contents(value) or ()))
    # A long list of settings is static, so it is not unfolded by being shared.
    keyed = contents.keyed_contents(value)
    return [(key, item) for key, item in keyed if type(item) not in leaves.NON_FLOAT_ATOMS]


def check_size(root: object, cls: type | None = None, name: object = None) -> None:
    """Raise if the tree unfolds too far. A static value comes with its class and attribute."""
    sizes: dict[int, int] = {}
    kept: list[object] = []  # These must stay alive, so that their ids are not reused.
    keys: list[Any] = []
    repeated = 0

    def size_of(value: object) -> int:
        nonlocal repeated
        if leaves.is_plain_data(value) or len(keys) > cycles.MAX_DEPTH:
            return 1
        if id(value) in sizes:  # In a cycle, which is for others to report, the size is still 0.
            repeated += sizes[id(value)]
            if repeated > MOST_REPEATED:
                path = type_name(root) + "".join(_steps.step_for_key(key).text for key in keys)
                raise too_large(path if cls is None else f"those in {_steps.attribute(cls, name)}")
            return sizes[id(value)]
        kept.append(value)
        sizes[id(value)], size = 0, 1
        for key, item in _inside(value, cls is not None):
            keys.append(key)
            size += size_of(item)
            keys.pop()
        sizes[id(value)] = size
        return size

    size_of(root)
