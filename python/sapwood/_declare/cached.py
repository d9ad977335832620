"""Keeps a `cached_property` from leaving a tracer on an instance that outlives the trace."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from sapwood import _compat
from sapwood._backend import classes, values
from sapwood._stable import stable


def _is_safe_to_keep(value: object) -> bool:
    if not _compat.under_trace():
        return True
    # Any other kind of object, a closure for one, might hide a tracer.
    return all(
        (type(leaf) in values.ATOMS or values.is_number(leaf) or values.is_array(leaf))
        and not isinstance(leaf, _compat.Tracer)
        for leaf in jax.tree.leaves(value)
    )


@stable("TraceSafeProperty")
class TraceSafeProperty(functools.cached_property[Any]):
    def __init__(self, func: Callable[[Any], Any], name: str | None) -> None:
        # Not through the base class, whose lock on Python 3.11 cannot be pickled.
        self.func, self.attrname, self.__doc__ = func, name, func.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        stored = instance.__dict__
        if self.attrname in stored:
            return stored[self.attrname]
        value = self.func(instance)
        return stored.setdefault(self.attrname, value) if _is_safe_to_keep(value) else value


def guard(cls: type) -> None:
    """Shadow each `cached_property` on `cls` itself; its bases may be someone else's."""
    for name in {name for base in cls.__mro__[:-1] for name in vars(base)}:
        found = classes.find_in_mro(cls, name)
        if type(found) is functools.cached_property:
            type.__setattr__(cls, name, TraceSafeProperty(found.func, found.attrname))
