"""Sees a change to the registry through, even if Ctrl-C or a fork cuts it short.

JAX cannot forget a class, so a change that has begun can only be finished. Each is therefore a
function that may be run again from its start.
"""

import os
from collections.abc import Callable

from sapwood._locks import make_lock

lock = make_lock()
"""Whoever registers a class, or changes its options, holds this."""

_unfinished: list[Callable[[], object]] = []


def see_through(change: Callable[[], object]) -> None:
    """Make the change. If that is interrupted, make it again, and only then raise."""
    with lock:
        try:
            _unfinished.append(change)
            change()
        except BaseException:
            change()
            raise
        finally:
            if change in _unfinished:
                _unfinished.remove(change)


def _finish_in_child() -> None:
    """The thread that was making these changes did not survive the fork. Inner ones go first."""
    for change in reversed(_unfinished[:]):
        see_through(change)
    _unfinished.clear()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_finish_in_child)
