"""Looks over a model for what would make a fit by `Parameters` silently wrong.

It runs once, when the `Parameters` is made. It refuses what a vector cannot carry, and warns of
numbers that would vary although they are not parameters, or vary apart although they are one.
"""

from typing import Any

import numpy as np

from sapwood._declare import derived
from sapwood._errors import LeafError, type_name, warn
from sapwood._parameters.numbering import Indices, Numbering
from sapwood._paths.cursor import Cursor
from sapwood._rules import classes, meanings, suspects
from sapwood._rules.wording import leaf_problem

_Mask = np.ndarray[Any, Any]


def vet_parts(root: Cursor) -> None:
    """This needs the user's own tree, since a copy has dropped the derived attributes."""
    seen: set[type] = set()
    for cursor in root.walk():
        value = cursor.value
        if cursor.is_static:
            continue
        if cursor.inner is None and classes.can_register(type(value)):  # It would be left out.
            raise LeafError(f"Cannot see inside {cursor.label}: {leaf_problem(value)}")
        if cursor.is_registered:
            if type(value) not in seen:  # Flatten keeps quiet about a fitting library's classes.
                seen.add(type(value))
                suspects.warn_of_not_parameters(value)
            if problem := derived.out_of_step(value):
                warn(f"At {cursor.label}, {problem}")


def refuse_meanings(numbering: Numbering, is_free: _Mask, source: Indices) -> None:
    """A fixed array is kept whole. One that the vector or a tie touches would lose its unit."""
    with_meanings = [n for n, p in enumerate(numbering.cursors) if meanings.would_lose(p.value)]
    if not with_meanings:
        return
    is_touched = is_free | (source != np.arange(numbering.total))
    is_touched[source[is_touched]] = True
    for index in with_meanings:
        if is_touched[numbering.span(index)].any():
            cursor = numbering.cursors[index]
            fix = f"If it is data, pass fixed={cursor.path!r}."
            meanings.require_bare(cursor.value, cursor.label, "a vector", fix)


def warn_of_shared_parts(
    root: Cursor, numbering: Numbering, is_free: _Mask, source: Indices
) -> None:
    """`root` is the user's own tree, whose leaves are in the order of the numbering's."""
    first_met: dict[int, tuple[Cursor, int]] = {}
    warned: set[int] = set()
    count = 0  # This many leaves have been passed.
    for cursor in root.walk():
        if cursor.is_static:
            continue
        count += cursor.inner is None
        if suspects.is_shareable(cursor.value) and cursor.parent:
            if id(cursor.value) not in first_met:
                first_met[id(cursor.value)] = cursor, numbering.starts[count]
                continue
            start, stop = (numbering.starts[count + n] for n in (0, len(cursor.leaves())))
            first, first_start = first_met[id(cursor.value)]
            here, there = source[start:stop], source[first_start:][: stop - start]
            is_apart = ((here != there) & (is_free[here] | is_free[there])).any()
            if is_apart and warned.isdisjoint(id(each.value) for each in cursor.lineage()):
                warned.add(id(cursor.value))
                warn(
                    f"One {type_name(cursor.value)} is both {first.path} and {cursor.path}, but "
                    "each path gets parameters of its own. To fit it as one, pass "
                    f"tied={{{cursor.path!r}: {first.path!r}}}. For two, make a copy."
                )
