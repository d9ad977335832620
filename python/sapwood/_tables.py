"""Keeps the package's shared tables sound, through threads, forks, Ctrl-C and growth.

There are two locks. A fork waits for both, so a child never inherits half a change, nor a lock that
no thread of its own will release. Whoever needs both takes them in the order in which they stand.
Take them with `holding`, and never with a `with` statement.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_Value = TypeVar("_Value")
_Arguments = ParamSpec("_Arguments")

registry_lock = threading.RLock()
"""Whoever registers a class, or changes its rules, holds this. Users' code may run under it."""

table_lock = threading.RLock()
"""This guards the edits of small tables. No user's code runs under it, and it takes no other."""

if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    for _lock in (table_lock, registry_lock):  # Python calls the latest `before` first.
        os.register_at_fork(
            before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
        )


def holding(
    lock: "threading.RLock",
) -> Callable[[Callable[_Arguments, _Value]], Callable[_Arguments, _Value]]:
    """Decorate a function, so that it runs under the lock.

    On Python 3.14, a Ctrl-C just after `with lock:` has taken the lock keeps it for good, and every
    other thread then waits for ever. That is CPython's issue 148874.
    """

    def decorate(work: Callable[_Arguments, _Value]) -> Callable[_Arguments, _Value]:
        @functools.wraps(work)
        def locked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Value:
            try:
                lock.acquire()
                return work(*args, **kwargs)
            finally:
                try:  # noqa: SIM105  Ctrl-C could stop `suppress`, which is written in Python.
                    lock.release()
                except RuntimeError:
                    pass  # The wait for another thread was interrupted, so the lock was not taken.

        return locked

    return decorate


@holding(registry_lock)
def see_through(change: Callable[[], object]) -> None:
    """Change the registry. If that is interrupted, start again, and only then raise.

    JAX cannot forget a class, so a change that has begun can only be finished. Each of its steps
    must therefore be safe to repeat.
    """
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


def forget_with(obj: object, *tables: dict[int, Any]) -> weakref.ref[Any]:
    """Remove `id(obj)` from the tables when `obj` dies. The caller must keep the result alive.

    Such tables hold facts about objects that may be neither hashed nor given attributes. An address
    is reused as soon as its object dies, so each entry must go when its object does.
    """
    address = id(obj)

    def forget(_: object) -> None:
        for table in tables:
            table.pop(address, None)

    return weakref.ref(obj, forget)


def remember(table: dict[Any, Any], key: Any, value: _Value, most: int = 4096) -> _Value:
    """Add to a table of what can be worked out again, and empty it first if it is full."""
    if len(table) >= most:
        table.clear()
    table[key] = value
    return value
