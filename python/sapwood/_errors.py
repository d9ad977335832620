"""The public exceptions, the helpers that all messages share, and the checks of common arguments.

Each exception also derives from the builtin that a caller would think of catching. A message names
the class, the field or path, and a fix. Every layer may import this module.
"""

import contextlib
import difflib
import functools
import itertools
import os
import reprlib
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax


class SapwoodError(Exception):
    """Base of every error that sapwood raises."""


class DeclarationError(SapwoodError, TypeError):
    """A class or function cannot be used in the way that was asked."""


class OptionError(SapwoodError, ValueError):
    """A name or option is unknown, reserved, or contradicts an earlier one."""


class StaticValueError(SapwoodError, TypeError):
    """A static attribute holds a value that cannot safely be static."""


class LeafError(SapwoodError, TypeError):
    """A leaf is of a type that the operation cannot use."""


class PathError(SapwoodError, ValueError, LookupError):
    """A path or pattern is malformed, or matches nothing."""


class StructureError(SapwoodError, ValueError):
    """Trees, shapes or axes do not fit together, or a tree is cyclic or too deep."""


class CheckError(SapwoodError, ValueError):
    """`check` found problems; the message has one line for each."""


class FormatError(SapwoodError, ValueError):
    """Stored data is damaged, or was written by a later release."""


class SapwoodWarning(UserWarning):
    """Something works, but probably not as intended."""


_PASSED_OVER = tuple(
    os.path.dirname(str(path)) + os.sep for path in (__file__, jax.__file__)
) + tuple(os.path.splitext(module.__file__ or "")[0] for module in (contextlib, functools))


def warn(message: str) -> None:
    """Give a warning that points at the user's own line, however deep in a transform we are."""
    if sys.version_info >= (3, 12):
        warnings.warn(message, SapwoodWarning, skip_file_prefixes=_PASSED_OVER)
    else:  # Python 3.11 cannot pass over files, so the warning points at our line.
        warnings.warn(message, SapwoodWarning, stacklevel=2)


def first_line(error: BaseException) -> str:
    return f"{type_name(error)}: {str(error).strip().partition(chr(10))[0][:120]}"


_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 60
_BRIEF.maxlevel = 3


def brief(value: object) -> str:
    """A short, one-line repr that survives a broken `__repr__`."""
    return _BRIEF.repr(value).replace("\n", " ")


def type_name(value: object) -> str:
    return type(value).__name__


def nearest(word: str, candidates: Iterable[object]) -> str:
    """A sentence that offers the likeliest candidates, with a leading space; or nothing."""
    known = list(dict.fromkeys(map(str, candidates)))
    close = difflib.get_close_matches(word, known, n=3, cutoff=0.6)
    if close:
        return f" Did you mean {' or '.join(map(repr, close))}?"
    return f" There are: {listing(map(repr, known))}." if known else ""


def listing(items: Iterable[str], most: int = 6, total: int | None = None) -> str:
    """The first few items. If their `total` is given, the others are never made."""
    words = list(items if total is None else itertools.islice(items, most))
    left_out = (len(words) if total is None else total) - most
    shown = ", ".join(words[:most])
    return f"{shown} and {left_out} more" if left_out > 0 else shown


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
