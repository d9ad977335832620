"""The names by which a file refers to classes, functions and modules.

A name is only ever looked up among what the program has already imported or registered. A class
that no module holds, such as one defined in a function, is found among the registered ones.
"""

import sys
import types
from collections.abc import Mapping
from typing import Any

from sapwood._declare import codec
from sapwood._errors import FormatError, brief
from sapwood._rules import classes, introspection

_HARMLESS_MODULES = frozenset({"math", "cmath", "statistics"})
_HARMLESS_CALLS = frozenset(
    """
    abs bool bytes complex dict float frozenset int len list max min object pow round set str sum
    tuple OrderedDict add sub mul truediv floordiv mod matmul neg pos lt le eq ne ge gt
    """.split()  # noqa: SIM905 - A list would take a line for each name.
)


def _namesakes(name: str) -> list[type]:
    return [cls for cls in tuple(classes.registered) if introspection.full_name(cls) == name]


def name_of_class(cls: type) -> str:
    """A class that a notebook has since defined again is taken for its successor."""
    name = introspection.full_name(cls)
    try:
        if isinstance(codec.look_up(name), type):
            return name
    except FormatError:
        pass
    if cls not in classes.registered:
        raise codec.Unencodable(cls)
    return f"{name}#{_namesakes(name).index(cls) + 1}"


def may_be_named(value: Any) -> bool:
    """A model calls its static functions, so a file must not be able to make one `os.system`."""
    is_module = isinstance(value, types.ModuleType)
    module = str(value.__name__ if is_module else getattr(value, "__module__", None))
    if not introspection.is_standard_module(module):
        return is_module or callable(value)
    is_harmless = module.partition(".")[0] in _HARMLESS_MODULES
    is_basic = module in ("builtins", "_operator", "collections") and not is_module
    return is_harmless or (is_basic and getattr(value, "__name__", None) in _HARMLESS_CALLS)


class Finder:
    """Looks names up for one `load`. `renamed` has a new name, or the thing, for each old name."""

    def __init__(self, renamed: Mapping[str, Any]) -> None:
        self._renamed = renamed
        self._classes: dict[str, Any] = {}

    def _find(self, stored: str) -> Any:
        plain = stored.partition("#")[0]
        spellings = (stored, plain, plain.partition(":")[2])
        name = next((self._renamed[each] for each in spellings if each in self._renamed), stored)
        if not isinstance(name, str):
            return name
        plain, _, number = name.partition("#")
        if number and 0 < int(number) <= len(candidates := _namesakes(plain)):
            return candidates[int(number) - 1]
        try:
            return codec.look_up(plain)
        except FormatError as error:
            raise FormatError(
                f"{error} If it has moved, pass rename={{{stored!r}: its successor}}."
            ) from None

    def find_class(self, stored: str) -> type:
        if stored not in self._classes:
            self._classes[stored] = self._find(stored)
        cls = self._classes[stored]
        if not isinstance(cls, type):
            raise FormatError(f"It refers to {stored} as a class, but that is {brief(cls)}.")
        return cls

    def find_value(self, stored: str) -> Any:
        """A function or a class that stands in the model as a value."""
        value = self._find(stored)
        if not (may_be_named(value) or codec.is_enum(value)):
            raise FormatError(
                f"It refers to {stored}, but a file may name only arithmetic from the standard "
                "library. Wrap it in a function of your own."
            )
        return value

    def find_module(self, stored: str) -> types.ModuleType:
        module = sys.modules.get(stored)
        if module is None or not may_be_named(module):
            raise FormatError(
                f"It refers to the module {stored}. Import that before you load it. Of the "
                "standard library, a file may name only math, cmath and statistics."
            )
        return module
