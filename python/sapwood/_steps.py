"""Writes the steps of a path, such as `.centre` and `[0]`.

Paths and error messages in every layer are made of these. `_paths/patterns.py` reads them back, so
each step is written in a form that it can parse.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
BARE = rf"""(?:[^\[\]'"]|{QUOTED})+"""
"""This may stand between a step's brackets."""

_NUMERAL = re.compile(r"0|[1-9][0-9]*")
_READS_AS_ITSELF = rf"""(?![\s'"]|\*|-?[0-9]+$|<['"]){BARE}(?<!\s)"""
"""Few programs have keys that need this pattern, so it is not compiled at import."""


class Label(NamedTuple):
    """A key that is neither a string nor an int, known by how it prints."""

    text: str


Name = str | int | Label


class Step(NamedTuple):
    name: Name
    text: str


def step_for_key(key: Any) -> Step:
    """The step for one of JAX's key entries."""
    if isinstance(key, GetAttrKey):
        # Containers that keep their items in attributes number them: print those as items.
        return Step(key.name, f"[{key.name}]") if _NUMERAL.fullmatch(key.name) else step(key.name)
    if isinstance(key, SequenceKey):
        return step(key.idx)
    return step(key.key if isinstance(key, DictKey | FlattenedIndexKey) else key)


def step(name: object) -> Step:
    """The step for an attribute name, an index or a mapping's key."""
    if type(name) is int:
        return Step(name, f"[{name}]")
    if isinstance(name, str):
        text = str.__str__(name)
        return Step(text, f".{text}" if text.isidentifier() else f"[{text!r}]")
    text = name.text if isinstance(name, Label) else repr(name)
    is_plain = re.fullmatch(_READS_AS_ITSELF, text)
    return Step(Label(text), f"[{text}]" if is_plain else f"[<{text!r}>]")


def bare(name: Name) -> str:
    """The name as text, with no dot, brackets or quotes."""
    return name.text if isinstance(name, Label) else str(name)


def join(steps: Iterable[Step]) -> str:
    return "".join(each.text for each in steps).removeprefix(".")


def path(names: Iterable[object]) -> str:
    return join(map(step, names))


def attribute(cls: type, name: object) -> str:
    """`Class.name`, as messages write it."""
    return cls.__name__ + step(name).text
