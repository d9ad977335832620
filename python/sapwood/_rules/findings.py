"""What replays of a class's constructor have shown. `_replay` writes this for the rules."""

from collections.abc import Iterable, Mapping
from typing import Any


class Findings:
    """These only grow. The sets hold names of attributes.

    Attributes:
        derived: Those that follow the arguments in some instance, so that a rebuild drops them.
        caches: The derived ones that a replay only starts afresh.
        optional: The derived ones that an instance may also have been given as an argument.
        computed: Those that a replay can give to an instance that lacks them.
        floats: Those that stand for an argument that is meant to be a float.
        inputs: Those on which a derived attribute may depend.
        unfilled: A dataclass's empty ones, which would split alike if they were filled.
        spared: Those that would be refused, but that a fitting library builds the instances.
        ranks: For each number among the inputs, how many axes it has had in proven instances.
        example: Numbers that the constructor has taken, to stand in for tracers.
        drops_arguments: Whether a replay relies on a default.
        draws: Whether the constructor has been seen to use a global random generator.
        sample_markers: What lets a search's samples keep their values, once one was flattened.
    """

    def __init__(self) -> None:
        self.derived = self.caches = self.optional = self.computed = frozenset[Any]()
        self.floats = self.inputs = self.unfilled = self.spared = frozenset[Any]()
        self.ranks: dict[str, frozenset[int]] = {}
        self.example: dict[tuple[Any, ...], Any] = {}
        self.drops_arguments = self.draws = False
        self.sample_markers: dict[str, str] | None = None
        self.version = 0  # It grows whenever a set does.
        self.recipes: dict[Any, dict[Any, Any]] = {}

    def lacks(self, names: Mapping[str, Iterable[Any]]) -> bool:
        return not all(getattr(self, kind).issuperset(some) for kind, some in names.items())

    def add(self, names: Mapping[str, Iterable[Any]]) -> None:
        for kind, some in names.items():
            setattr(self, kind, getattr(self, kind).union(some))
        self.version += 1

    def add_ranks(self, ranks: Mapping[str, Iterable[int]]) -> bool:
        """The result says whether a number has turned up with another rank than before."""
        is_other = False
        for path, some in ranks.items():
            known = self.ranks.get(path, frozenset())
            if not known.issuperset(some):
                self.ranks[path], is_other = known.union(some), is_other or bool(known)
        return is_other
