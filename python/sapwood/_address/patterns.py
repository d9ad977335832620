"""The path language: parsing, and matching in time linear in the tree."""

import ast
import difflib
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sapwood._address.parts import Part
from sapwood._backend import values
from sapwood._errors import PathError, brief, listing, type_name
from sapwood._steps import BARE, QUOTED, Label, Name

_WORD = re.compile(r"""[^.\[\]'"]+""")
_BRACKETS = re.compile(rf"\[({BARE})\]")
_STRING = re.compile(QUOTED)
_INDEX = re.compile(r"-?[0-9]{1,4000}|<flat index ([0-9]{1,18})>")
_MOST_PATHS_COMPARED = 2000


class Token(NamedTuple):
    """One step of a pattern."""

    names: tuple[Name, ...] = ()  # what a literal step may mean, likeliest first
    pieces: tuple[str, ...] = ()  # a glob, split at its stars


ANY_STEP = Token(pieces=("", ""))
ANY_STEPS = Token()


def _literal(text: str, in_brackets: bool) -> Token:
    if found := _INDEX.fullmatch(text):
        number = int(found[1] or text)
        return Token((number, text) if in_brackets else (text, number))
    return Token((Label(text), text) if in_brackets else (text,))


def _unquote(text: str) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # an unknown escape keeps its backslash
        return str(ast.literal_eval(text))


def _bracketed(text: str) -> Token:
    if _STRING.fullmatch(text):
        return Token((_unquote(text) if "\\" in text else text[1:-1],))
    if text[:1] + text[-1:] == "<>" and _STRING.fullmatch(text[1:-1]):
        return Token((Label(_unquote(text[1:-1])),))
    return ANY_STEP if text == "*" else _literal(text, in_brackets=True)


def parse(pattern: object) -> tuple[Token, ...]:
    if type(pattern) is int:
        return (_literal(str(pattern), in_brackets=True),)
    if not isinstance(pattern, str):
        raise PathError(
            f"A path is a string such as 'lens.centre[0]', but this is a {type_name(pattern)}: "
            f"{brief(pattern)}."
        )
    tokens = []
    start = position = len(pattern) - len(pattern.lstrip())
    end = len(pattern.rstrip())

    def malformed(problem: str) -> PathError:
        return PathError(f"Cannot read {pattern!r} at position {position}: {problem}.")

    while position < end:
        if pattern[position] == "[":
            if not (found := _BRACKETS.match(pattern, position, end)):
                raise malformed("expected an index, a quoted key or *, and then ']'")
            try:
                tokens.append(_bracketed(found[1].strip()))
            except (SyntaxError, ValueError):
                raise malformed("the quoted key is not a valid Python string") from None
        else:
            if pattern[position] != "." and position > start:
                raise malformed("expected '.' or '['")
            position += pattern[position] == "."
            if not (found := _WORD.match(pattern, position, end)):
                raise malformed("expected a name; write an unusual key as ['key']")
            word = found[0]
            if "**" in word and word != "**":
                raise malformed("** must be a whole step, as in 'lens.**.sigma'")
            if "*" in word:
                tokens.append(ANY_STEPS if word == "**" else Token(pieces=tuple(word.split("*"))))
            else:
                tokens.append(_literal(word, in_brackets=False))
        position = found.end()
    return tuple(tokens)


def _glob_matches(pieces: tuple[str, ...], name: Name) -> bool:
    text = name.text if isinstance(name, Label) else str(name)
    first, *middle, last = pieces
    position = len(first) if text.startswith(first) else -1
    for piece in middle:
        if position >= 0 and (position := text.find(piece, position)) >= 0:
            position += len(piece)
    return 0 <= position <= len(text) - len(last) and text.endswith(last)


def _selected(part: Part, token: Token) -> Iterable[Part]:
    """The parts that one step leads to. Bare wildcards pass over static attributes."""
    if token is ANY_STEPS:
        return part.children
    if token == ANY_STEP:
        return (part.inner or ()) if part.is_static else part.children
    if token.pieces:
        return [each for each in part.inner or () if _glob_matches(token.pieces, each.step.name)]
    for name in token.names:
        if type(name) is int and name < 0 and isinstance(part.value, tuple | list):
            name += len(part.value)
        if found := part.named(name):
            return (found,)
    return ()


def search(root: Part, tokens: tuple[Token, ...]) -> list[Part]:
    """The outermost parts that match, in leaf order. Each part is visited once."""
    found, pending = [], [(root, {0})]
    while pending:
        part, states = pending.pop()
        for state in sorted(states):
            while state < len(tokens) and tokens[state] is ANY_STEPS:
                states.add(state := state + 1)
        if len(tokens) in states:
            found.append(part)
            continue
        reached: dict[Part, set[int]] = {}
        for state in states:
            for below in _selected(part, tokens[state]):
                reached.setdefault(below, set()).add(state + (tokens[state] is not ANY_STEPS))
        order = [p for p in part.inner or () if p in reached] if len(reached) > 1 else list(reached)
        pending += [(below, reached[below]) for below in reversed(order)]
    return found


def no_match(root: Part, pattern: object) -> PathError:
    tokens, nearest = parse(pattern), [root]
    for count in range(1, len(tokens)):  # suggest from where the pattern still matched
        nearest = search(root, tokens[:count]) or nearest
    if nearest[0] is not root and values.is_array(nearest[0].value):
        return PathError(
            f"{pattern!r} matches nothing: {nearest[0].path} is an array of the shape "
            f"{nearest[0].value.shape}. Only Parameters takes an index into one, and it must fit. "
            "Elsewhere, name the whole array."
        )
    skipped = len(root.path)
    walks = (part for start in (*nearest, root) for part in start.walk())
    known = [
        part.path[skipped:].removeprefix(".")
        for part, _ in zip(walks, range(_MOST_PATHS_COMPARED), strict=False)
    ]
    known = list(dict.fromkeys(filter(None, known)))
    text = str(pattern).strip()
    last = text.rpartition(".")[2]
    close = [path for path in known if path.endswith(f".{last}")][:3]
    close = list(dict.fromkeys(difflib.get_close_matches(text, known, n=3, cutoff=0.55) + close))
    if close:
        hint = f"The nearest paths are {listing(map(repr, close), 4)}."
    elif known:
        hint = f"The paths are {listing(map(repr, known))}."
    elif (
        root.inner is None and hasattr(root.value, "__dict__") and not hasattr(root.value, "shape")
    ):
        hint = f"JAX sees this {type_name(root.value)} as one leaf: pass it to register_model."
    else:
        hint = "There is nothing inside it."
    where = f" in {root.path}" if root.path else ""
    return PathError(f"{pattern!r} matches nothing{where}. {hint}")


def find(root: Part, pattern: object) -> list[Part]:
    """As `search`, but at least one."""
    found = search(root, parse(pattern))
    if not found:
        raise no_match(root, pattern)
    return found


def find_traced(root: Part, pattern: object) -> list[Part]:
    """As `find`, for callers that have no use for static values."""
    found = find(root, pattern)
    traced = [part for part in found if not part.is_static or part.value is None]
    if not traced:
        raise PathError(
            f"{pattern!r} matches only static values: {listing(part.path for part in found)}. "
            "To trace one, give it a float, name it in register_model(dynamic=...), "
            "or do not declare the field static."
        )
    return traced


def entries(given: object, function: str) -> Iterable[tuple[Any, Any]]:
    if not isinstance(given, Mapping):
        raise PathError(
            f"{function} takes a dict such as {{'lens.mass': value}}, "
            f"but was given a {type_name(given)}."
        )
    return given.items()
