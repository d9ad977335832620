"""Keeps a `cached_property` from leaving a tracer on an instance that outlives the trace.

An instance that a compiled function closes over would otherwise keep the tracer, and fail on its
next use. The registry gives each new class a safe version of each such property.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from sapwood import _compat
from sapwood._rules import introspection, leaves
from sapwood._stable import stable


def is_safe_to_keep(value: object) -> bool:
    if not _compat.under_trace():
        return True
    # Any other kind of object, a closure for one, might hide a tracer.
    held = jax.tree.leaves(value)
    return all(leaves.is_plain_data(x) and not isinstance(x, _compat.Tracer) for x in held)


@stable("TraceSafeProperty")
class TraceSafeProperty(functools.cached_property[Any]):
    def __init__(self, func: Callable[[Any], Any], name: str | None) -> None:
        # The base class's constructor is skipped, since its lock on Python 3.11 cannot be pickled.
        self.func, self.attrname, self.__doc__ = func, name, func.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        stored = instance.__dict__
        if self.attrname in stored:
            return stored[self.attrname]
        value = self.func(instance)
        return stored.setdefault(self.attrname, value) if is_safe_to_keep(value) else value


def guard(cls: type) -> None:
    """Shadow each `cached_property` on `cls` itself, since its bases may be someone else's."""
    for name in {name for base in cls.__mro__[:-1] for name in vars(base)}:
        member = introspection.find_in_mro(cls, name)
        if type(member) is functools.cached_property:
            type.__setattr__(cls, name, TraceSafeProperty(member.func, member.attrname))
