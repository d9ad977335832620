"""`describe`: a table of what is traced, static and transient."""

import collections
import html
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from sapwood import _steps
from sapwood._address.compare import abstract, show
from sapwood._address.parts import Part
from sapwood._backend import classes, values
from sapwood._backend.interface import RECORD, Rule, is_child
from sapwood._declare import registry
from sapwood._errors import type_name

_MOST_ROWS = 60
_WIDEST_CELL = 56
_COLOURS = {"traced": "#1a9850", "static": "#3d85c6", "transient": "#999", "opaque": "#d73027"}


class _Row(NamedTuple):
    path: str
    role: str
    value: str
    why: str


def _cut(text: str) -> str:
    text = text if text.isprintable() else repr(text)[1:-1]
    half = (_WIDEST_CELL - 3) // 2
    return text if len(text) <= _WIDEST_CELL else f"{text[:half]}...{text[-half:]}"


class Description:
    """What `describe` returns: text when printed, and a table in a notebook."""

    def __init__(self, rows: list[_Row], omitted: int, totals: str) -> None:
        self._rows = [_Row._make(_Row._fields), *(_Row._make(map(_cut, row)) for row in rows)]
        self._footer = [f"... and {omitted:,} more rows"] * bool(omitted) + [totals]

    def __repr__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self._rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in self._rows]
        return "\n".join(lines + self._footer)

    def _repr_html_(self) -> str:
        def line(tag: str, row: _Row) -> str:
            code = "font-family:monospace;white-space:pre"
            styles = (code, f"color:{_COLOURS.get(row.role, 'inherit')}", code, "")
            cells = (
                f'<{tag} style="text-align:left;padding:2px 10px;{style if tag == "td" else ""}">'
                f"{html.escape(text)}</{tag}>"
                for text, style in zip(row, styles, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        head, *rows = self._rows
        # The classes keep MathJax from reading dollar signs in users' text.
        return (
            '<div class="tex2jax_ignore mathjax_ignore"><table>'
            f"<thead>{line('th', head)}</thead>"
            f"<tbody>{''.join(line('td', row) for row in rows)}</tbody></table>"
            f"<p>{'<br>'.join(map(html.escape, self._footer))}</p></div>"
        )


def _why(part: Part) -> str:
    """Why the nearest class above the part gave it its role."""
    member = next(p for p in part.lineage() if not p.parent or not _is_container(p.parent.value))
    owner = member.parent
    if owner is None:
        return "leaf" if part.inner is None else ""
    if not owner.is_ours:
        return f"set by {type_name(owner.value)}'s own registration"
    name = owner.aux.layout.names[(owner.inner or []).index(member)]
    rule, why = registry.specs[type(owner.value)].roles.of(name)
    if why or rule is None:
        return why
    if name in classes.stored_attributes(owner.value).get(RECORD, ()):
        return "was traced before a rebuild"
    if member.is_static:
        is_pinned = is_child(rule, values.scan(member.value, False))
        return "fixed by the model" if is_pinned else f"holds {_article(member.value)}"
    if not is_child(Rule.BY_VALUE, values.scan(member.value, False)):
        return "int given for a float parameter"
    return f"holds {_article(part.value)}"


def _is_container(value: object) -> bool:
    return values.container_items(value) is not None


def _article(value: object) -> str:
    name = "array" if values.is_array(value) else type_name(value)
    return "None" if value is None else f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"


def _row(part: Part) -> _Row:
    path, value = part.path or "(root)", part.value
    if part.is_static:
        return _Row(path, "static", show(value), _why(part))
    if part.inner is not None:
        is_foreign = not (part.is_ours or value is None or _is_container(value))
        shown = "None" if value is None else type_name(value)
        return _Row(path, "node", shown, "registered by other code" if is_foreign else "")
    aval = abstract(value)
    if aval is None:
        is_new = registry.can_register(type(value))
        return _Row(path, "opaque", show(value), "not registered" if is_new else "not a JAX type")
    shown = f"{aval.dtype}{list(aval.shape)}{' weak' if aval.weak_type else ''}"
    is_host_number = isinstance(value, int) or values.is_number(value)
    return _Row(path, "traced", f"{shown} = {show(value)}" if is_host_number else shown, _why(part))


def _transient_rows(part: Part) -> Iterator[_Row]:
    if part.is_ours and not part.is_static:
        roles = registry.specs[type(part.value)].roles
        for name, value in classes.stored_attributes(part.value).items():
            if name != RECORD and (role := roles.of(name)).rule is None:
                path = (part.path + _steps.step(name).text).removeprefix(".")
                yield _Row(path, "transient", show(value), role.why)


def describe(tree: Any) -> Description:
    """A table of each path: whether it is traced, static or transient, and why, with totals.

    It reads no array, so it never waits for a device. Long tables are cut short.
    """
    rows: list[_Row] = []
    count: collections.Counter[str] = collections.Counter()
    for part in Part(tree).walk():
        if not part.is_static and part.inner and _is_container(part.value):
            continue  # its items' paths show it
        transient = list(_transient_rows(part))
        if len(rows) < _MOST_ROWS:
            rows += [_row(part), *transient]
        count.update(rows=1 + len(transient), transient=len(transient), static=part.is_static)
        if not part.is_static and part.inner is None:
            aval = abstract(part.value)
            size = math.prod(aval.shape) if aval is not None else 0
            nbytes = size * aval.dtype.itemsize if size else 0
            count.update(["opaque" if aval is None else "traced"], numbers=size, bytes=nbytes)
    totals = (
        f"{count['traced']:,} traced ({count['numbers']:,} numbers, {count['bytes']:,} bytes), "
        f"{count['static']:,} static, {count['transient']:,} transient"
    )
    opaque = f", {count['opaque']:,} that jit will refuse" if count["opaque"] else ""
    return Description(rows[:_MOST_ROWS], max(count["rows"] - _MOST_ROWS, 0), totals + opaque)
