"""Makes a float of a starting value that was typed as an int, where something shows it to be one.

An int is otherwise a setting, which a fit would leave at its start.
"""

import contextlib
import numbers
from collections.abc import Callable, Iterable
from typing import Any

from sapwood._errors import PathError
from sapwood._parameters.choices import Request, is_outright
from sapwood._paths import patterns, rebuilding
from sapwood._paths.cursor import Cursor
from sapwood._paths.rebuilding import Changes
from sapwood._replay import running
from sapwood._rules import classes, contents, leaves, split
from sapwood._rules.constructors import constructor_of
from sapwood._rules.contents import Holds
from sapwood._rules.roles import SPLIT_BY_VALUE


def _attributes(root: Cursor) -> list[Cursor]:
    return [each for each in root.walk() if each.parent and each.parent.is_registered]


def _is_int_start(cursor: Cursor) -> bool:
    if not cursor.is_static or contents.scan(cursor.value) != Holds.INT:
        return False
    owner, name = cursor.holder, cursor.step.name
    return classes.rules_for(owner).role_of(name) in SPLIT_BY_VALUE and name not in split.pins_of(
        owner
    )


def _kin(cursor: Cursor) -> tuple[Any, ...]:
    """Parts are siblings if they have one constructor. A lone number has no sibling in a tuple."""
    return type(cursor.holder).__init__, cursor.step.name, contents.is_container(cursor.value)


def _holds_lone_floats(value: Any) -> bool:
    items = contents.innermost_items(value)
    return any(leaves.is_inexact(item) and not getattr(item, "ndim", 0) for item in items)


def _is_declared_int(cursor: Cursor) -> bool:
    parameter = constructor_of(type(cursor.holder)).parameters.get(str(cursor.step.name))
    return parameter is not None and parameter.annotation in (int, "int", numbers.Integral)


def _named(root: Cursor, given: Iterable[Any]) -> set[Cursor]:
    """The places that the patterns name outright, with those around them."""
    named: set[Cursor] = set()
    for pattern in given:
        with contextlib.suppress(PathError):  # It is reported where the pattern is put to use.
            selectors = patterns.parse(pattern)
            for match in patterns.search(root, selectors):
                is_item = match.parent is not None and match.parent.is_static
                named.update(
                    match.lineage() if match.is_static and (is_item or is_outright(pattern)) else ()
                )
    return named


def _promoted(root: Cursor, is_chosen: Callable[[Cursor], bool], shared: bool | None) -> Any:
    ints = list(filter(_is_int_start, _attributes(root)))
    chosen = {(id(each.holder), each.step.name) for each in ints if is_chosen(each)}
    if not chosen:
        return root.value
    edit = Changes(rebuilding.repeats_in(root, rebuilding.what_is_joined(shared)))
    for cursor in ints:
        if (id(cursor.holder), cursor.step.name) in chosen:
            edit.replace(
                cursor, running.mapped(cursor.value, lambda n, _: n if n is None else float(n))
            )
    return edit.result(root)


def with_float_starts(root: Cursor, request: Request) -> Any:
    """The model, with a float for each int that is one in a sibling, or that the request varies."""
    attributes = _attributes(root)
    if not any(map(_is_int_start, attributes)):
        return root.value
    floats = {
        _kin(each) for each in attributes if not each.is_static and _holds_lone_floats(each.value)
    }
    leaders = [leader for leader in request.tied.values() if isinstance(leader, str)]
    varied = _named(root, [*request.free, *request.bounds, *request.tied, *leaders])
    fixed = _named(root, request.fixed)

    def is_chosen(cursor: Cursor) -> bool:
        is_like_sibling = (
            _kin(cursor) in floats and cursor not in fixed and not _is_declared_int(cursor)
        )
        return cursor in varied or is_like_sibling

    return _promoted(root, is_chosen, request.shared)


def with_floats_as_in(original: Cursor, model: Any) -> Any:
    """The model, with a float for each int where the original has a leaf."""
    traced = {each.path for each in _attributes(original) if not each.is_static}
    return _promoted(Cursor(model), lambda cursor: cursor.path in traced, False)
