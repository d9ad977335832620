"""Looks over a model for what would make a fit by `Parameters` silently wrong.

It runs once, when the `Parameters` is made. It refuses what a vector cannot carry, an instance
that differs from a replay of its constructor, and numbers that may be meant as one.
"""

from typing import Any

import jax
import numpy as np

from sapwood._errors import DeclarationError, LeafError, StructureError, listing, type_name
from sapwood._parameters.choices import Choices
from sapwood._parameters.numbering import Indices, can_be_donated, is_reference
from sapwood._parameters.places import Places, has_symbolic_shape, numbers_of
from sapwood._paths import rebuilding
from sapwood._paths.cursor import Cursor
from sapwood._replay import proof
from sapwood._rules import classes, leaves
from sapwood._rules.diagnosis import leaf_problem

# These are NumPy's codes for the dtypes, whatever their byte order.
_LONG_DOUBLES, _WIDE_INTS = frozenset("gG"), frozenset("iIlLqQ")


def vet_parts(root: Cursor) -> None:
    """This needs the user's own tree, since a copy has dropped the derived attributes."""
    if isinstance(root.value, type):
        raise LeafError(
            f"Parameters was given the class {root.value.__name__}. Pass an instance of it."
        )
    seen: set[object] = set()
    for cursor in root.walk():
        value = cursor.value
        if cursor.is_static or type(value) is float:
            continue
        if cursor.inner is None and classes.can_register(type(value)):  # It would be left out.
            raise LeafError(f"Cannot see inside {cursor.label}: {leaf_problem(value)}")
        if not cursor.is_registered:
            continue
        # Flatten has proven each instance, but for what derived= names.
        rules = classes.rules_of(type(value))
        if cursor.aux not in seen or rules.derived != rules.learnt:
            seen.add(cursor.aux)
            try:
                proof.prove_strictly(value)
            except DeclarationError as error:
                raise DeclarationError(f"At {cursor.label}, {error}") from None


def would_round(value: Any) -> bool:
    """Whether a vector's floats lack some digits of a long double or of a large int."""
    code = getattr(getattr(value, "dtype", None), "char", None)
    is_on_host = isinstance(value, np.ndarray | np.generic)
    if code in _LONG_DOUBLES and is_on_host:
        with np.errstate(over="ignore"):
            return not np.array_equal(np.asarray(value, complex), value, equal_nan=True)
    if code in _WIDE_INTS and (is_on_host or can_be_donated(value)):
        real = np.dtype(float) if is_on_host else jax.dtypes.canonicalize_dtype(float)
        ints = np.ravel(jax.device_get(value))
        large = ints[abs(ints) > 2 ** np.finfo(real).nmant]
        return bool(large.tolist() != large.astype(real).tolist())  # Python compares exactly.
    return False


def require_only_numbers(leaf: object, path: str) -> None:
    """Refuse a leaf that is more than a vector can hold."""
    label = path or "the root"
    if would_round(leaf):
        problem = (
            f"{label} has more digits than a vector's floats can hold. Fit a small offset from it, "
            "or round it yourself with astype(float)."
        )
    elif is_reference(leaf):
        problem = f"{label} is a jax.Ref, which unravel cannot give back. Store ref[...] instead."
    elif leaves.would_lose_meaning(leaf):
        problem = str(leaves.lost_meaning(leaf, label, "a vector"))
    else:
        return
    raise LeafError(f"{problem} If it is data, pass fixed={path!r}.")


def refuse_what_a_vector_would_lose(places: Places, choices: Choices) -> None:
    """A fixed leaf is kept whole. One that the vector or a tie touches keeps only its numbers."""
    numbering = choices.numbering
    is_touched = choices.is_free | choices.is_follower
    is_touched[choices.source[is_touched]] = True
    for index, cursor in enumerate(places.cursors):
        may_lose = type(cursor.value) is not float and is_touched[numbering.span(index)].any()
        if may_lose and has_symbolic_shape(cursor.value):
            raise LeafError(
                f"{cursor.label} has the symbolic shape {cursor.value.shape}, but a vector needs "
                f"a known length. Give it a known shape, or pass fixed={cursor.path!r}."
            )
        if may_lose:
            require_only_numbers(cursor.value, cursor.path)


def _is_array_or_part(value: object) -> bool:
    return isinstance(value, np.ndarray) or rebuilding.is_any_part(value)


def refuse_what_may_be_one(
    root: Cursor, places: Places, choices: Choices, shared: bool | None
) -> None:
    """Refuse an object at two paths whose numbers would vary apart. `root` is the user's tree."""
    if shared is False:
        return
    repeats = rebuilding.repeats_in(root, _is_array_or_part if shared else rebuilding.is_any_part)
    if not repeats:
        return
    in_copy = dict(zip(root.leaves(), places.root.leaves(), strict=True))

    def sources(part: Cursor) -> Indices:
        return choices.source[numbers_of(places.at(in_copy[leaf]) for leaf in part.leaves())]

    def varies_apart(later: Cursor) -> bool:
        here, there = sources(later), sources(repeats[later])
        return bool(((here != there) & (choices.is_free[here] | choices.is_free[there])).any())

    if apart := list(filter(varies_apart, repeats)):
        later, first = apart[0], repeats[apart[0]]
        tie = f"tied={{{later.path!r}: {first.path!r}}}"
        fix = f"To fit it as one, pass shared=True, or {tie}. For two, pass shared=False."
        if shared:
            fix = f"shared=True joins only parts. To fit it as one, pass {tie}. For two, copy it."
        others = listing((each.path for each in apart[1:]), total=len(apart) - 1)
        raise StructureError(
            f"One {type_name(later.value)} is both {first.path} and {later.path}, and may be "
            f"meant as one set of parameters or as two. {fix}"
            + (f" Also shared: {others}." if others else "")
        )
