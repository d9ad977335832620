"""A document as text: JSON that is laid out for people, and the parsing of JSON and TOML."""

import collections
import json
import re
import tomllib
from typing import Any

from sapwood._errors import FormatError, brief
from sapwood._rules import cycles

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
_NESTED = {dict, list}

_LEVELS = {"model": 2 * cycles.MAX_DEPTH, "types": 3}
"""This many levels of each half are opened onto lines of their own."""

_SLIPS = {
    ("//", "/*", "#"): 'JSON has no comments. Remove it, or put it under a "$comment" key.',
    ("'", "\N{LEFT DOUBLE QUOTATION MARK}", "\N{RIGHT DOUBLE QUOTATION MARK}"): (
        'Use straight double quotes (").'
    ),
    (",", "}", "]"): "Look for a comma with nothing after it, or a bracket too many.",
    ("True", "False", "None"): "JSON spells these true, false and null.",
    ("nan", "inf", "-inf"): 'Put it in quotes, as in "nan" or "inf".',
    (".", "+", "-."): "Write a number as 0.5, -0.5 or 5.0.",
    ("```",): "Remove the lines that begin and end the code block.",
    ("\N{NO-BREAK SPACE}",): "Replace the no-break space with a plain one.",
}


def to_json(document: dict[str, Any]) -> bytes:
    """Each of the model's names gets a line, as does each row of an array and of a type."""
    lines = [
        f'  "{word}": {_laid_out(value, "  ", _LEVELS.get(word, 0))}'
        for word, value in document.items()
    ]
    # A string that came from a file's name may hold lone surrogates, which this leaves as escapes.
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode(errors="backslashreplace")


def _laid_out(value: Any, indent: str, levels: int) -> str:
    if type(value) is float:
        return repr(value)
    if type(value) is dict:
        is_one_line = not value or "$same" in value or "$array" in value
    else:
        is_one_line = type(value) is not list or _NESTED.isdisjoint(map(type, value))
    if is_one_line or not levels:
        return _encode(value)
    inner, lines = indent + "  ", []
    for name, item in value.items() if type(value) is dict else enumerate(value):
        label = f"{_encode(name)}: " if type(value) is dict else ""
        lines.append(inner + label + _laid_out(item, inner, levels - 1))
    opening, closing = ("{", "}") if type(value) is dict else ("[", "]")
    return f"{opening}\n" + ",\n".join(lines) + f"\n{indent}{closing}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A parser would keep the last of two values for one name, and say nothing."""
    members = dict(pairs)
    if len(members) < len(pairs):
        [(name, _)] = collections.Counter(name for name, _ in pairs).most_common(1)
        values = " and ".join([brief(value) for each, value in pairs if each == name][:2])
        raise FormatError(f"It gives {name!r} twice in one object, as {values}. Keep one.")
    return members


def parse(data: bytes, is_toml: bool = False) -> Any:
    language = "TOML" if is_toml else "JSON"
    try:
        if is_toml:
            return tomllib.loads(data.decode("utf-8-sig"))
        return json.loads(data, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise FormatError(
            f"It is not UTF-8 text ({error.reason} at byte {error.start}). If it is {language}, "
            "save it as UTF-8. load reads only .json, .toml and .npz files, and never a pickle."
        ) from None
    except json.JSONDecodeError as error:
        raise FormatError(_json_slip(error)) from None
    except RecursionError:
        raise FormatError(
            f"It is nested more than {cycles.MAX_DEPTH} levels deep. Restore it from a copy."
        ) from None
    except FormatError:
        raise
    except ValueError as error:
        raise FormatError(f"It is not valid {language}: {error}. {_line_of(error, data)}") from None


def _line_of(error: ValueError, data: bytes) -> str:
    at = re.search(r"at line (\d+)", str(error))
    line = data.split(b"\n")[int(at[1]) - 1].decode(errors="replace").strip() if at else ""
    return f"Correct {line[:80]!r}." if line else "Correct that, or restore it from a copy."


def _json_slip(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "It is empty. Save it again, or restore it from a copy."
    rest = error.doc[error.pos :]
    before = error.doc[: error.pos].rpartition("\n")[2][-40:]
    line = (before + rest[:40].partition("\n")[0]).strip()
    fixes = (fix for starts, fix in _SLIPS.items() if rest.startswith(starts))
    fix = next(fixes, "Names need double quotes, items a comma between them, and decimals a point.")
    if error.doc.count("{") > error.doc.count("}"):
        fix = "It has been cut short, or lacks a closing brace. Restore it from a copy."
    return (
        f"It is not valid JSON at line {error.lineno}, column {error.colno}, in {line!r} "
        f"({error.msg}). {fix}"
    )
