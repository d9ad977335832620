"""Keeps a `cached_property` or an `lru_cache` from leaving a tracer behind, or hiding one.

An instance that a compiled function closes over would otherwise keep the tracer, and fail on its
next use. And a cache that is keyed by `==` would answer for a tracer with a number, which has no
gradient. The registry gives each new class a safe version of each such property and method.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

from sapwood import _compat
from sapwood._replay.proof import is_safe_to_keep
from sapwood._rules import introspection
from sapwood._stable import stable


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


_LRU_CACHE = type(functools.lru_cache(len))


class _TraceSafeMethod:
    """Stands for a method behind `functools.lru_cache`, and goes around the cache under a trace."""

    def __init__(self, cached: Any) -> None:
        self.cached = cached
        functools.update_wrapper(self, cached.__wrapped__)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self.cached.__wrapped__ if _compat.under_trace() else self.cached)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cached, name)

    def __reduce__(self) -> str:
        return str(self.cached.__qualname__)


def guard(cls: type) -> None:
    """Shadow each cached member on `cls` itself, since its bases may be someone else's."""
    for name in {name for base in cls.__mro__[:-1] for name in vars(base)}:
        member = introspection.find_in_mro(cls, name)
        if type(member) is functools.cached_property:
            type.__setattr__(cls, name, TraceSafeProperty(member.func, member.attrname))
        elif type(member) is _LRU_CACHE:
            type.__setattr__(cls, name, _TraceSafeMethod(member))
        elif type(member) is property and type(member.fget) is _LRU_CACHE:
            type.__setattr__(cls, name, member.getter(_TraceSafeMethod(member.fget)))
