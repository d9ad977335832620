"""`check`: looks at every place in a tree for what would make a transform fail or go wrong.

It finds what one flatten cannot see, such as a part that stands at two paths, or a static function
that holds a parameter. Nodes that other code registered are tried by `laws`, and the user's
function by `calls`. The tree is left as it was.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax

from sapwood._errors import (
    CheckError,
    OptionError,
    SapwoodError,
    StructureError,
    first_line,
    type_name,
)
from sapwood._explain.calls import Calls
from sapwood._explain.laws import Copies, Trial
from sapwood._paths.cursor import Cursor
from sapwood._replay import proof
from sapwood._rules import closures, contents, introspection, leaves, losses, meanings, wording


def _is_mutable(value: object) -> bool:
    params = getattr(value, "__dataclass_params__", None)
    is_frozen = (params and params.frozen) or isinstance(value, tuple)
    has_contents = isinstance(value, dict | list) or introspection.stored_attributes(value)
    return not is_frozen and bool(has_contents)


class _Checker:
    def __init__(self) -> None:
        self.problems: list[str] = []
        self.seen: dict[int, tuple[Cursor, Copies]] = {}
        self.with_leaves: set[int] = set()  # It has the ids of leaves, and of nodes above one.
        self.traced: dict[int, Cursor] = {}
        self.static: list[Cursor] = []
        self.dicts: list[Cursor] = []

    def report(self, cursor: Cursor, problem: str) -> None:
        self.problems.append(f"{cursor.label}: {problem}")

    def visit(self, cursor: Cursor) -> Copies:
        value = cursor.value
        try:
            if cursor.is_registered:
                proof.prove_strictly(value)
            is_leaf = cursor.inner is None
        except (StructureError, Warning):
            raise
        except Exception as error:
            known = isinstance(error, SapwoodError)
            failure = f"{type_name(value)} cannot be flattened ({first_line(error)})."
            self.report(cursor, str(error) if known else failure)
            return Copies(introspection.shallow_copy(value), object())
        if is_leaf:
            self.note_traced(cursor)
            self.with_leaves.add(id(value))
            if problem := wording.leaf_problem(value, cursor.holder) or meanings.loss(
                value, "it", "JAX"
            ):
                self.report(cursor, problem)
            return Copies(leaves.unshared(value), object())
        if id(value) in self.seen and _is_mutable(value):
            first, copies = self.seen[id(value)]
            if id(value) in self.with_leaves:
                self.report(
                    cursor,
                    f"this {type_name(value)} is also at {first.label}, and a rebuild would untie "
                    "them. Keep it in one place, copy it, or fit it through Parameters.",
                )
            return copies
        self.dicts += [cursor] * isinstance(value, dict)
        self.static += [each for each in cursor.inner or () if each.is_static]
        copies = self.rebuild(cursor, list(map(self.visit, cursor.children)))
        self.seen[id(value)] = cursor, copies
        if not self.with_leaves.isdisjoint(id(each.value) for each in cursor.children):
            self.with_leaves.add(id(value))
        return copies

    def look_at_keys(self) -> None:
        for cursor in (*self.dicts, *self.static):
            keys = (
                key for key in losses.parts_used_as_keys(cursor.value) if id(key) in self.traced
            )
            for key in itertools.islice(keys, 1):
                self.report(cursor, f"it {losses.keyed_by_part_message(key)}")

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


def check(tree: Any, fn: Callable[[Any], Any] | None = None) -> None:
    """Look for anything that would make a transform of `tree` fail or go silently wrong.

    Classes that others registered are tried too, and constructors may be run on scratch instances.

    Args:
        tree: Any pytree. It is left as it was.
        fn: A function of the tree, such as a loss. If the tree has no other problem, this is called
            on it, on a rebuilt copy and under `jit`, and the results must agree to rounding. There
            is a warning for float leaves that it never reads.

    Raises:
        CheckError: With one line for each problem, giving its path and the fix.

    Examples:
        >>> sw.check({"mass": 2.0})
        >>> sw.check({"mass": "2.0"})  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        sapwood.CheckError: Found 1 problem:
          mass: '2.0' (str) is not a JAX type. Move it out of the dict, ...
    """
    if fn is not None and not callable(fn):
        raise OptionError(
            f"check was given a {type_name(fn)} as fn. Pass the tree, then a function."
        )
    checker, root = _Checker(), Cursor(tree)
    try:
        checker.visit(root)
        checker.look_at_keys()
        checker.look_into_static_values()
    except StructureError as error:
        checker.problems.append(str(error))
    if fn is not None and not checker.problems:
        with jax.default_matmul_precision("highest"):  # A GPU would round more than a CPU.
            checker.problems += Calls(root, fn).problems()
    if count := len(checker.problems):
        lines = "".join(f"\n  {problem}" for problem in checker.problems)
        raise CheckError(f"Found {count} problem{'s' * (count > 1)}:{lines}")
