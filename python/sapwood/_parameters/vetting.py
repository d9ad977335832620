"""Looks over a model for what would make a fit by `Parameters` silently wrong.

It runs once, when the `Parameters` is made. It refuses what a vector cannot carry, and warns of
numbers that would vary although they are not parameters, or vary apart although they are one.
"""

from typing import NoReturn

import numpy as np

from sapwood import _compat
from sapwood._declare import derived
from sapwood._errors import LeafError, listing, type_name, warn
from sapwood._parameters.choices import Choices
from sapwood._parameters.numbering import Indices, is_on_host, numbers_of
from sapwood._paths import sharing
from sapwood._paths.cursor import Cursor
from sapwood._rules import classes, meanings, suspects
from sapwood._rules.wording import leaf_problem


def vet_parts(root: Cursor) -> None:
    """This needs the user's own tree, since a copy has dropped the derived attributes."""
    seen: set[type] = set()
    for cursor in root.walk():
        value = cursor.value
        if cursor.is_static or type(value) is float:
            continue
        if cursor.inner is None and classes.can_register(type(value)):  # It would be left out.
            raise LeafError(f"Cannot see inside {cursor.label}: {leaf_problem(value)}")
        if cursor.is_registered:
            if type(value) not in seen:  # Flatten keeps quiet about a fitting library's classes.
                seen.add(type(value))
                suspects.warn_of_not_parameters(value)
            if problem := derived.out_of_step(value):
                warn(f"At {cursor.label}, {problem}")


def is_more_than_numbers(leaf: object) -> bool:
    return meanings.would_lose(leaf) if is_on_host(leaf) else isinstance(leaf, _compat.REF_TYPES)


def refuse_leaf(leaf: object, cursor: Cursor) -> NoReturn:
    problem = meanings.loss(leaf, cursor.label, "a vector") or (
        f"{cursor.label} is a jax.Ref, which unravel cannot give back. Store its value, ref[...]."
    )
    raise LeafError(f"{problem} If it is data, pass fixed={cursor.path!r}.")


def refuse_what_a_vector_would_lose(choices: Choices) -> None:
    """A fixed leaf is kept whole. One that the vector or a tie touches keeps only its numbers."""
    numbering = choices.numbering
    is_touched = choices.is_free | choices.is_follower
    is_touched[choices.source[is_touched]] = True
    for index, cursor in enumerate(numbering.cursors):
        if is_more_than_numbers(cursor.value) and is_touched[numbering.span(index)].any():
            refuse_leaf(cursor.value, cursor)


def _may_be_meant_as_one(value: object) -> bool:
    """Python itself shares equal numbers and tuples, so their identity means nothing."""
    return isinstance(value, np.ndarray) or (type(value) is not tuple and _compat.is_node(value))


def warn_of_shared_parts(root: Cursor, choices: Choices, shared: bool | None) -> None:
    """`root` is the user's own tree, in which the parts are still shared."""
    if shared is False:
        return
    repeats = sharing.repeats_in(root, _may_be_meant_as_one if shared else suspects.is_shareable)
    if not repeats:
        return
    numbering = choices.numbering
    in_copy = dict(zip(root.leaves(), numbering.root.leaves(), strict=True))

    def sources(part: Cursor) -> Indices:
        return choices.source[numbers_of(numbering.at(in_copy[leaf]) for leaf in part.leaves())]

    def varies_apart(later: Cursor) -> bool:
        here, there = sources(later), sources(repeats[later])
        return bool(((here != there) & (choices.is_free[here] | choices.is_free[there])).any())

    if apart := list(filter(varies_apart, repeats)):
        later, first = apart[0], repeats[apart[0]]
        tie = f"tied={{{later.path!r}: {first.path!r}}}"
        fix = f"To fit it as one, pass shared=True, or {tie}. For two, pass shared=False."
        if shared:
            fix = (
                "shared=True joins only dicts, lists and sapwood's mutable parts. To fit it as "
                f"one, pass {tie}. For two, make a copy."
            )
        others = listing((each.path for each in apart[1:]), total=len(apart) - 1)
        warn(
            f"One {type_name(later.value)} is both {first.path} and {later.path}, but each path "
            f"gets parameters of its own. {fix}{f' Also shared: {others}.' * bool(others)}"
        )
