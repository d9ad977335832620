"""Makes the package's locks, which a forked child must not inherit in a held state."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_Value = TypeVar("_Value")


def make_lock() -> "threading.RLock":
    """A reentrant lock that lasts as long as the process. It suits a module, not an instance."""
    lock: Any = threading.RLock()

    def free_if_orphaned() -> None:
        """Only the forking thread lives on in a child, so no other will release what it held."""
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()

    if hasattr(os, "register_at_fork"):  # Windows cannot fork.
        os.register_at_fork(after_in_child=free_if_orphaned)
    return lock  # type: ignore[no-any-return]


def lockless_cached_property(method: Callable[[Any], _Value]) -> functools.cached_property[_Value]:
    """On Python 3.11 a `cached_property` has a lock, which a fork could also leave held."""
    cached = functools.cached_property(method)
    vars(cached)["lock"] = contextlib.nullcontext()
    return cached
