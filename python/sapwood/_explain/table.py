"""Lays out the tables of `describe` and `Parameters.report`, as aligned text and as HTML.

A table is a heading and rows of strings, and lines to go below them. In each row the first cell is
a path, the second a role, and the last a remark in words.
"""

import html
from collections.abc import Sequence

_Rows = Sequence[Sequence[str]]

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


def as_text(rows: _Rows, footer: Sequence[str]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, *footer])


def as_html(rows: _Rows, footer: Sequence[str]) -> str:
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
