"""The names that pickles use.

A pickle refers to functions and classes by module and name. Whatever of ours can end up in one is
published as `sapwood._v1.<name>`, so that private modules stay free to move. These names and their
arguments are a stored format: add to them, and never change or remove one.
"""

from collections.abc import Callable
from typing import Any, TypeVar

_Named = TypeVar("_Named", bound=Callable[..., Any])


class _v1:
    __module__ = "sapwood"


def stable(name: str) -> Callable[[_Named], _Named]:
    def publish(target: _Named) -> _Named:
        target.__module__, target.__qualname__ = "sapwood", f"_v1.{name}"
        setattr(_v1, name, target)
        return target

    return publish
