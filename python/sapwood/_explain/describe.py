"""`describe`: a table of what is traced, static, derived and transient in a tree, and why.

The roles come from a real flatten, through cursors, and the reasons from the same rules that made
the split. This module words them, and lays out the table as text and as HTML, which it also does
for `Parameters.report`.
"""

import collections
import html
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sapwood._errors import type_name
from sapwood._paths.cursor import Cursor
from sapwood._replay import evaluating, recipes
from sapwood._rules import classes, contents, introspection, split
from sapwood._rules.diagnosis import show
from sapwood._rules.leaves import is_array, is_scalar, jax_type
from sapwood._rules.roles import Role
from sapwood._stored import stable

_MOST_ROWS = 60
_WIDEST_CELL = 56
_CODE = "font-family:monospace;white-space:pre"
_COLOURS = {
    "traced": "#1a9850",
    "free": "#1a9850",
    "static": "#3d85c6",
    "tied": "#3d85c6",
    "derived": "#b8860b",
    "transient": "#999",
    "fixed": "#999",
    "opaque": "#d73027",
}

_Rows = Sequence[Sequence[str]]
"""The first row is the heading. Each begins with a path and a role, and ends with a remark."""


def table_as_text(rows: _Rows, footer: Sequence[str]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, *footer])


def table_as_html(rows: _Rows, footer: Sequence[str]) -> str:
    def line(tag: str, row: Sequence[str]) -> str:
        styles = (_CODE, f"color:{_COLOURS.get(row[1], 'inherit')}", *[_CODE] * (len(row) - 3), "")
        cells = (
            f'<{tag} style="text-align:left;padding:2px 10px;{style if tag == "td" else ""}">'
            f"{html.escape(text)}</{tag}>"
            for text, style in zip(row, styles, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    head, *body = rows
    # The classes keep MathJax from reading dollar signs in users' text.
    return (
        '<div class="tex2jax_ignore mathjax_ignore"><table>'
        f"<thead>{line('th', head)}</thead>"
        f"<tbody>{''.join(line('td', row) for row in body)}</tbody></table>"
        f"<p>{'<br>'.join(map(html.escape, footer))}</p></div>"
    )


@stable("Row")
class _Row(NamedTuple):
    path: str
    role: str
    value: str
    why: str


def _cut(text: str) -> str:
    text = text if text.isprintable() else repr(text)[1:-1]
    half = (_WIDEST_CELL - 3) // 2
    return text if len(text) <= _WIDEST_CELL else f"{text[:half]}...{text[-half:]}"


@stable("Description")
class Description:
    """What `describe` returns: text when printed, and a table in a notebook."""

    def __init__(self, rows: list[_Row], footer: Iterable[str]) -> None:
        self._rows = [_Row._make(_Row._fields), *(_Row._make(map(_cut, row)) for row in rows)]
        self._footer = list(footer)

    def __repr__(self) -> str:
        return table_as_text(self._rows, self._footer)

    def _repr_html_(self) -> str:
        return table_as_html(self._rows, self._footer)


def _why(cursor: Cursor) -> str:
    """Why the nearest class above this place made it traced or static."""
    member = cursor
    while member.parent and contents.is_container(member.parent.value):
        member = member.parent
    owner = member.parent
    if owner is None:
        return "leaf" if cursor.inner is None else ""
    if not owner.is_registered:
        return f"set by {type_name(owner.value)}'s own registration"
    name = owner.aux.layout.names[(owner.inner or []).index(member)]
    recipe = recipes.recipe_for(owner.value)
    if name in recipe.constants | recipe.tables:
        return "no argument of the constructor moves it"
    return split.explain(owner.value, name, _article(cursor.value))


def _article(value: object) -> str:
    name = "array" if is_array(value) else type_name(value)
    return "None" if value is None else f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"


def _row(cursor: Cursor) -> _Row:
    path, value = cursor.path or "(root)", cursor.value
    if cursor.is_static:
        return _Row(path, "static", show(value), _why(cursor))
    if cursor.inner is not None:
        is_foreign = not (cursor.is_registered or value is None or contents.is_container(value))
        shown = "None" if value is None else type_name(value)
        return _Row(path, "node", shown, "registered by other code" if is_foreign else "")
    aval = jax_type(value)
    if aval is None:
        is_new = classes.can_register(type(value))
        return _Row(path, "opaque", show(value), "not registered" if is_new else "not a JAX type")
    shown = f"{aval.dtype}{list(aval.shape)}{' weak' if aval.weak_type else ''}"
    shown += f" = {show(value)}" if is_scalar(value) else ""
    return _Row(path, "traced", shown, _why(cursor))


def _on_the_host(cursor: Cursor) -> str | None:
    """A line that says why a transform must call back for this part's derived attributes, if so."""
    obj = cursor.value
    recipe, rules = recipes.recipe_for(obj), classes.rules_for(obj)
    if not (names := recipe.moving & rules.derived):
        return None
    inputs = recipes.inputs_of(obj, rules, recipe)
    way = evaluating.way_for_all_numbers(
        evaluating.Replayer(type(obj), recipe, rules.derived), inputs
    )
    if not way or way.direct >= names:
        return None
    return f"{type_name(obj)}'s constructor runs on the host under a transform: {way.obstacle}"


def _dropped_rows(cursor: Cursor) -> Iterator[_Row]:
    if cursor.is_registered and not cursor.is_static:
        rules = classes.rules_for(cursor.value)
        stored = introspection.stored_attributes(cursor.value)
        for name in (*stored, *sorted(rules.derived - stored.keys())):
            role, why = rules.explain(name)
            if role is Role.TRANSIENT:
                path = cursor.path_to(name)
                shown = show(stored[name]) if name in stored else "computed when it is read"
                yield _Row(path, "derived" if name in rules.derived else "transient", shown, why)


def _leaf_counts(leaf: Any) -> dict[str, int]:
    if (aval := jax_type(leaf)) is None:
        return {"opaque": 1}
    size = math.prod(aval.shape)
    return {"traced": 1, "numbers": size, "bytes": size * aval.dtype.itemsize if size else 0}


def _totals(count: collections.Counter[str]) -> Iterator[str]:
    if count["rows"] > _MOST_ROWS:
        yield f"... and {count['rows'] - _MOST_ROWS:,} more rows"
    derived = f"{count['derived']:,} derived, " if count["derived"] else ""
    opaque = f", {count['opaque']:,} that jit will refuse" if count["opaque"] else ""
    sizes = count["numbers"], count["bytes"]  # These are symbolic if a shape is.
    numbers, in_bytes = (f"{n:,}" if isinstance(n, int) else str(n) for n in sizes)
    yield (
        f"{count['traced']:,} traced ({numbers} numbers, {in_bytes} bytes), "
        f"{count['static']:,} static, {derived}{count['transient']:,} transient{opaque}"
    )


def describe(tree: Any) -> Description:
    """A table of each path: whether it is traced, static, derived or transient, and why.

    It also says which line keeps a constructor from taking tracers. Long tables are cut short.

    Examples:
        >>> class Peak:
        ...     def __init__(self, height, power):
        ...         self.height, self.power = height, power
        >>> sw.describe(sw.register_model(Peak(2.0, power=2)))
        path    role    value                 why
        (root)  node    Peak
        height  traced  float32[] weak = 2.0  holds a float
        power   static  2                     holds an int
        1 traced (1 numbers, 4 bytes), 1 static, 0 transient
    """
    rows: list[_Row] = []
    count: collections.Counter[str] = collections.Counter()
    notes: dict[type, str | None] = {}
    for cursor in Cursor(tree).walk():
        if cursor.is_static:
            count["static"] += 1
        elif cursor.inner is None:
            for what, how_many in _leaf_counts(cursor.value).items():
                count[what] += how_many
        elif cursor.inner and contents.is_container(cursor.value):
            continue  # The paths of its items show it.
        dropped = list(_dropped_rows(cursor))
        if dropped and type(cursor.value) not in notes:
            notes[type(cursor.value)] = _on_the_host(cursor)
        if len(rows) < _MOST_ROWS:
            rows += [_row(cursor), *dropped]
        count["rows"] += 1 + len(dropped)
        for row in dropped:
            count[row.role] += 1
    footer = [*_totals(count), *filter(None, notes.values())]
    return Description(rows[:_MOST_ROWS], footer)
