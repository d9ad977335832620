"""What a study finds out about one kind of instance."""

from typing import Any

from sapwood._replay.arguments import Arguments
from sapwood._replay.comparing import Kind
from sapwood._replay.refusals import Problem
from sapwood._replay.running import Path


class Recipe:
    """Each set holds names of attributes.

    Attributes:
        arguments: How to call the constructor.
        can_run: Whether that works. It is also False if there was no need to try.
        problem: Why such an instance is refused, if it is.
        made: What the constructor sets, in its order.
        follows: For each derived attribute, the arguments whose smallest move changes it.
        may_follow: For each that changes at all, also those that decide a far branch.
        irregular: Those of them that change in more than their numbers.
        sometimes_float: Those of them that some run has made a float.
        bound: The derived attributes that lead back to the instance, as its methods do.
        caches: Those that a replay only starts afresh.
        optional: The arguments that the constructor fills in from others, if they are left out.
        named: All that `derived=` or `derived=True` can mean here.
        idle: The traced arguments that move nothing.
        floats: What stands for an argument that is meant to be a float.
        random: What is drawn at random.
        constants: The numbers that no argument moves, in a class that takes floats.
        tables: The arrays and parts that no argument moves, likewise.
        unfilled: What is still as empty as the constructor left it.
        unexplained: All that the constructor makes, and that is neither an argument nor derived.
        noise: For each attribute, the places in it that differ from one run to the next.
        edits_parts: Whether the constructor changes a part that it is given.
        drops_arguments: Whether a replay relies on a default, or on a made-up value.
        converts_arguments: Whether the constructor stores some values of an argument as others.
        suits_any_settings: Whether instances with other settings need no look.
        is_provisional: Whether the constructor has rejected the numbers, so nothing was found.
        example: Numbers that the constructor takes together, to stand in for tracers.
        ways: What `tracing` and `batches` have tried, for arguments of certain shapes.
    """

    def __init__(self, arguments: Arguments, can_run: bool = True) -> None:
        self.arguments, self.can_run = arguments, can_run
        self.problem: Problem | None = None
        self.made: tuple[Any, ...] = ()
        self.follows: dict[Any, set[Any]] = {}
        self.may_follow: dict[Any, set[Any]] = {}
        self.irregular: set[Any] = set()
        self.sometimes_float: set[Any] = set()
        self.bound: set[Any] = set()
        self.caches: set[Any] = set()
        self.optional: set[Any] = set()
        self.named: set[Any] = set()
        self.idle: set[Any] = set()
        self.floats: set[Any] = set()
        self.random: set[Any] = set()
        self.constants: set[Any] = set()
        self.tables: set[Any] = set()
        self.unfilled: set[Any] = set()
        self.unexplained: set[Any] = set()
        self.noise: dict[Any, dict[Path, Kind]] = {}
        self.edits_parts = self.drops_arguments = self.suits_any_settings = False
        self.is_provisional = self.converts_arguments = False
        self.example: dict[Path, Any] = {}
        self.ways: dict[Any, Any] = {}

    @property
    def moving(self) -> set[Any]:
        """The derived attributes that change with the numbers."""
        return set(self.may_follow)
