"""The package's two locks, and what keeps a fork or Ctrl-C from cutting a change short.

A fork waits for both locks, so a child never inherits half a change, nor a lock that no thread of
its own will release. Whoever needs both takes them in the order in which they stand here.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_Value = TypeVar("_Value")

registry_lock = threading.RLock()
"""Whoever registers a class, or changes its rules, holds this. Users' code may run under it."""

table_lock = threading.RLock()
"""This guards the edits of small tables. No user's code runs under it, and it takes no other."""

if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    for _lock in (table_lock, registry_lock):  # Python calls the latest `before` first.
        os.register_at_fork(
            before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
        )


def see_through(change: Callable[[], object]) -> None:
    """Change the registry. If that is interrupted, start again, and only then raise.

    JAX cannot forget a class, so a change that has begun can only be finished. Each of its steps
    must therefore be safe to repeat.
    """
    with registry_lock:
        try:
            change()
        except BaseException:
            change()
            raise


def lockless_cached_property(method: Callable[[Any], _Value]) -> functools.cached_property[_Value]:
    """On Python 3.11 a `cached_property` has a lock, which a fork could leave held."""
    cached = functools.cached_property(method)
    vars(cached)["lock"] = contextlib.nullcontext()
    return cached
