"""`check`: tries the laws on every node of a tree, on copies."""

import itertools
from typing import Any

import numpy as np

from sapwood._address.compare import abstract, show
from sapwood._address.parts import Part
from sapwood._backend import captures, classes, values
from sapwood._declare import registry
from sapwood._errors import CheckError, SapwoodError, StructureError, type_name
from sapwood._explain.laws import Copies, Trial, first_line


def leaf_problem(value: object) -> str | None:
    """Why JAX will refuse a leaf, if it will."""
    if abstract(value) is not None:
        return None
    cls = type(value)
    if cls is int:
        return f"{value} is too large for JAX's ints. Use a float, or make it static."
    if registry.can_register(cls):
        return (
            f"{cls.__name__} is not registered, so JAX sees one opaque leaf. "
            f"Call sapwood.register_model({cls.__name__})."
        )
    if classes.is_library_class(cls):
        return f"{show(value)} ({cls.__name__}) is not a JAX type. Make it static, or use numbers."
    return f"{cls.__name__} is not a JAX type, nor a node: {registry.why_not_registrable(cls)}."


def _is_mutable(value: object) -> bool:
    params = getattr(value, "__dataclass_params__", None)
    is_frozen = (params and params.frozen) or isinstance(value, tuple)
    return not is_frozen and (
        isinstance(value, dict | list) or bool(classes.stored_attributes(value))
    )


class _Checker:
    def __init__(self) -> None:
        self.problems: list[str] = []
        self.seen: dict[int, tuple[Part, Copies]] = {}
        self.traced: dict[int, Part] = {}
        self.static: list[Part] = []

    def report(self, part: Part, problem: str) -> None:
        self.problems.append(f"{part.label}: {problem}")

    def visit(self, part: Part) -> Copies:
        value = part.value
        try:
            is_leaf = part.inner is None
        except StructureError:
            raise
        except Exception as error:
            known = isinstance(error, SapwoodError)
            failure = f"{type_name(value)} cannot be flattened ({first_line(error)})."
            self.report(part, str(error) if known else failure)
            return Copies(classes.shallow_copy(value), object())
        if is_leaf:
            self.note_traced(part)
            if problem := leaf_problem(value):
                self.report(part, problem)
            return Copies(value.copy() if isinstance(value, np.ndarray) else value, object())
        if id(value) in self.seen and _is_mutable(value):
            first, copies = self.seen[id(value)]
            if first.leaves():
                self.report(
                    part,
                    f"this {type_name(value)} is also at {first.label}, and a rebuild would untie "
                    "them. Keep it in one place, copy it, or use Parameters(tied=...).",
                )
            return copies
        self.static += [each for each in part.inner or () if each.is_static]
        copies = self.rebuild(part, list(map(self.visit, part.children)))
        self.seen[id(value)] = part, copies
        return copies

    def note_traced(self, leaf: Part) -> None:
        if values.is_array(leaf.value):
            self.traced[id(leaf.value)] = leaf
        for above in itertools.islice(leaf.lineage(), 1, None):
            if id(above.value) in self.traced:
                break
            if type(above.value) is not tuple:  # equal constants are one tuple
                self.traced[id(above.value)] = above

    def look_into_static_values(self) -> None:
        """Flatten refuses only what one instance can see. Here the whole tree is known."""
        for part in self.static:
            # Unrelated floats are often one object, so they count only within one instance.
            siblings = part.parent.children if part.parent and callable(part.value) else ()
            floats = {id(each.value): each for each in siblings if type(each.value) is float}
            held = map(id, captures.reachable([part.value]))
            if found := next(
                filter(None, (self.traced.get(n) or floats.get(n) for n in held)), None
            ):
                self.report(
                    part,
                    f"it is static, but holds {found.label}, and would go on reading the original "
                    "after a transform. Pass that as an argument, or use jax.tree_util.Partial.",
                )

    def rebuild(self, part: Part, below: list[Copies]) -> Copies:
        if part.value is None:
            return Copies(None, None)
        is_namedtuple = isinstance(part.value, tuple) and type(part.value) is not tuple
        if not part.is_ours and (values.container_items(part.value) is None or is_namedtuple):
            trial = Trial(part, below)
            for problem in trial.problems():
                self.report(part, problem)
            return trial.result
        try:
            return Copies(*(part.with_children([each[side] for each in below]) for side in (0, 1)))
        except Exception as error:  # from a `__post_init__` that runs again
            self.report(part, f"{type_name(part.value)} cannot be rebuilt ({first_line(error)}).")
            return Copies(classes.shallow_copy(part.value), object())


def check(tree: Any) -> None:
    """Look for anything that would make a transform of `tree` fail or go silently wrong.

    Classes that others registered are tried too. The trials run on copies.

    Raises:
        CheckError: With one line for each problem, giving its path and the fix.
    """
    checker = _Checker()
    try:
        checker.visit(Part(tree))
        checker.look_into_static_values()
    except StructureError as error:
        checker.problems.append(str(error))
    if count := len(checker.problems):
        lines = "".join(f"\n  {problem}" for problem in checker.problems)
        raise CheckError(f"Found {count} problem{'s' * (count > 1)}:{lines}")
