"""Reads the kinds of argument that several public functions take, and refuses anything else.

It stands below all of them, so that `register_model`, `Parameters` and `map_parts` accept the same
forms, and word their errors alike.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from sapwood._errors import OptionError, PathError, brief, type_name


def as_names(given: str | Iterable[str], option: str) -> tuple[str, ...]:
    """One name or several, as a tuple. A bare string is one name, not its letters."""
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise OptionError(f"{option}= was given {brief(given)}. Pass a string or several.")
    return names


def by_pattern(given: object, function: str) -> Iterable[tuple[Any, Any]]:
    """The items of a dict from path patterns to values."""
    if not isinstance(given, Mapping):
        raise PathError(
            f"{function} takes a dict such as {{'lens.mass': value}}, "
            f"but was given a {type_name(given)}."
        )
    return given.items()


def as_sharing(given: object) -> bool | None:
    if given is not None and not isinstance(given, bool):
        raise OptionError(
            f"shared= was given {brief(given)}. Pass True or False. To join parts by path in a "
            "fit, use tied=."
        )
    return given
