"""Makes the package's locks, which a forked child must not inherit in a held state."""

import os
import threading
from typing import Any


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
