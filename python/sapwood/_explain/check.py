"""`check`: looks at every place in a tree for what would make a transform fail or go wrong.

It finds what one flatten cannot see, such as a part that stands at two paths, or a static function
that holds a parameter. Nodes that other code registered are tried by `laws`. The tree is not
touched.
"""

import itertools
from typing import Any

import numpy as np

from sapwood._errors import CheckError, SapwoodError, StructureError, first_line, type_name
from sapwood._explain.laws import Copies, Trial
from sapwood._paths.cursor import Cursor
from sapwood._rules import closures, contents, introspection, leaves, wording


def _is_mutable(value: object) -> bool:
    params = getattr(value, "__dataclass_params__", None)
    is_frozen = (params and params.frozen) or isinstance(value, tuple)
    has_contents = isinstance(value, dict | list) or introspection.stored_attributes(value)
    return not is_frozen and bool(has_contents)


class _Checker:
    def __init__(self) -> None:
        self.problems: list[str] = []
        self.seen: dict[int, tuple[Cursor, Copies]] = {}
        self.traced: dict[int, Cursor] = {}
        self.static: list[Cursor] = []

    def report(self, cursor: Cursor, problem: str) -> None:
        self.problems.append(f"{cursor.label}: {problem}")

    def visit(self, cursor: Cursor) -> Copies:
        value = cursor.value
        try:
            is_leaf = cursor.inner is None
        except StructureError:
            raise
        except Exception as error:
            known = isinstance(error, SapwoodError)
            failure = f"{type_name(value)} cannot be flattened ({first_line(error)})."
            self.report(cursor, str(error) if known else failure)
            return Copies(introspection.shallow_copy(value), object())
        if is_leaf:
            self.note_traced(cursor)
            if problem := wording.leaf_problem(value):
                self.report(cursor, problem)
            return Copies(value.copy() if isinstance(value, np.ndarray) else value, object())
        if id(value) in self.seen and _is_mutable(value):
            first, copies = self.seen[id(value)]
            if first.leaves():
                self.report(
                    cursor,
                    f"this {type_name(value)} is also at {first.label}, and a rebuild would untie "
                    "them. Keep it in one place, copy it, or use Parameters(tied=...).",
                )
            return copies
        self.static += [each for each in cursor.inner or () if each.is_static]
        copies = self.rebuild(cursor, list(map(self.visit, cursor.children)))
        self.seen[id(value)] = cursor, copies
        return copies

    def note_traced(self, leaf: Cursor) -> None:
        if leaves.is_array(leaf.value):
            self.traced[id(leaf.value)] = leaf
        for above in itertools.islice(leaf.lineage(), 1, None):
            if id(above.value) in self.traced:
                break
            if type(above.value) is not tuple:  # Python makes one tuple of equal constants.
                self.traced[id(above.value)] = above

    def look_into_static_values(self) -> None:
        """Flatten refuses only what one instance can see. Here the whole tree is known."""
        for cursor in self.static:
            # Unrelated floats are often one object, so they count only within one instance.
            siblings = cursor.parent.children if cursor.parent and callable(cursor.value) else ()
            floats = {id(each.value): each for each in siblings if type(each.value) is float}
            held = map(id, closures.reachable([cursor.value]))
            culprits = filter(None, (self.traced.get(n) or floats.get(n) for n in held))
            if culprit := next(culprits, None):
                self.report(
                    cursor,
                    f"it is static, but holds {culprit.label}, and would go on reading the "
                    "original after a transform. Pass that as an argument, or use "
                    "jax.tree_util.Partial.",
                )

    def rebuild(self, cursor: Cursor, below: list[Copies]) -> Copies:
        if cursor.value is None:
            return Copies(None, None)
        is_namedtuple = isinstance(cursor.value, tuple) and type(cursor.value) is not tuple
        if not cursor.is_registered and (not contents.is_container(cursor.value) or is_namedtuple):
            trial = Trial(cursor, below)
            for problem in trial.problems():
                self.report(cursor, problem)
            return trial.result
        try:
            return Copies(
                *(cursor.with_children([each[side] for each in below]) for side in (0, 1))
            )
        except Exception as error:  # It comes from a `__post_init__` that runs again.
            self.report(
                cursor, f"{type_name(cursor.value)} cannot be rebuilt ({first_line(error)})."
            )
            return Copies(introspection.shallow_copy(cursor.value), object())


def check(tree: Any) -> None:
    """Look for anything that would make a transform of `tree` fail or go silently wrong.

    Classes that others registered are tried too. The trials run on copies.

    Raises:
        CheckError: With one line for each problem, giving its path and the fix.

    Examples:
        >>> sw.check({"mass": 2.0})
        >>> sw.check({"mass": "2.0"})
        Traceback (most recent call last):
        sapwood.CheckError: Found 1 problem:
          mass: '2.0' (str) is not a JAX type. Make it static, or use numbers.
    """
    checker = _Checker()
    try:
        checker.visit(Cursor(tree))
        checker.look_into_static_values()
    except StructureError as error:
        checker.problems.append(str(error))
    if count := len(checker.problems):
        lines = "".join(f"\n  {problem}" for problem in checker.problems)
        raise CheckError(f"Found {count} problem{'s' * (count > 1)}:{lines}")
