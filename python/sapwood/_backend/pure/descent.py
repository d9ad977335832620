"""Says when a flatten should look for a cycle, which JAX's walk would not survive.

The looking is done by `_rules/descent.py`, for both backends. It is slow, and the twin cannot tell
how deep JAX has gone, so it looks on about one call in sixteen.
"""

import itertools

from sapwood._rules.descent import has_room_for

_ROOM_TO_KEEP = 800

# The pattern is irregular, so that no cycle, whatever its length, can keep step with it.
is_time_to_watch = itertools.cycle([n * n % 251 < 16 for n in range(251)]).__next__


def restore_recursion_budget() -> None:
    """Give back what earlier errors have lost, as `csrc/descent.h` explains, once room is short.

    Python itself has no way to do that, and a dozen refused cycles would leave the thread unusable.
    """
    for _ in range(_ROOM_TO_KEEP):
        if has_room_for(_ROOM_TO_KEEP):
            break
        import ctypes  # Few processes ever get here.

        ctypes.pythonapi.Py_LeaveRecursiveCall()
