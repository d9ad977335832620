"""Keeps cycles and errors from using up the interpreter's recursion budget.

JAX's flatten takes one unit of the budget per level and, before Python 3.14, does not return the
units when an exception passes through it. So cycles are caught before the budget runs out, and
before any error leaves a backend's flatten, what earlier errors lost is given back.
"""

import functools
import sys
import threading
from typing import Any

from sapwood._errors import type_name
from sapwood._rules import cycles

_BUDGET_IS_COUNTED = sys.version_info < (3, 14)
_LONGEST_PROBE = 12_000  # This is above every default limit, and safe on a thread's stack.
_RESERVE = 150  # This is enough to word an error, and for JAX to descend until the next look.


@functools.cache
def _nests(count: int) -> list[Any]:
    nests: list[Any] = [()]
    for _ in range(count):
        nests.append((nests[-1],))
    return nests


def _has_room(units: int) -> bool:
    nest = _nests(_RESERVE if units <= _RESERVE else _LONGEST_PROBE)[units]
    try:
        isinstance(0, nest)  # This spends one unit for each level of the tuple.
    except RecursionError:
        return False
    return True


def _room(most: int) -> int:
    """The units left, up to `most`. This is quick when the answer is near `most`."""
    low, high, gap = most, most + 1, 1
    while low and not _has_room(low):
        low, high, gap = max(low - gap, 0), low, gap * 2
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if _has_room(middle) else (low, middle)
    return low


@functools.cache
def _full_budget(recursion_limit: int) -> int:
    """Measure it in a new thread, which no error has touched. The limit only keys the cache."""
    measured: list[int] = []
    thread = threading.Thread(target=lambda: measured.append(_room(_LONGEST_PROBE)))
    thread.start()
    thread.join()
    return measured[0]


def restore_budget() -> None:
    """Give back the units in use beyond one per Python frame.

    The target is absolute, so repeated errors can neither drain nor inflate the budget.
    """
    if not _BUDGET_IS_COUNTED:
        return
    import ctypes

    frames, frame = 0, sys._getframe()
    while frame.f_back:
        frames, frame = frames + 1, frame.f_back
    try:
        target = max(_full_budget(sys.getrecursionlimit()) - frames, 0)
        lost = target - _room(target)
    except RuntimeError:  # There is no stack or thread to spare. The caller's error matters more.
        return
    leave = ctypes.pythonapi["Py_LeaveRecursiveCall"]
    leave.restype = None
    for _ in range(lost):
        leave()


def check_room(obj: object) -> None:
    """Raise while there is still the budget to do so, if JAX is about to run out."""
    if _BUDGET_IS_COUNTED and not _has_room(_RESERVE):
        cycles.check_cycle(obj)
        raise cycles.too_deep(f"A {type_name(obj)}")
