"""Keeps cycles and errors from using up the interpreter's recursion budget.

JAX's flatten takes one unit of the budget per level and, before Python 3.14, does not return the
units when an exception passes through it. So cycles are caught before the budget runs out, and
before any error leaves a backend's flatten, what earlier errors lost is given back.

The budget is read from the thread's state. Recursing to measure it would overrun a small stack.
"""

import ctypes
import functools
import sys
import threading

_RESERVE = 150  # This is enough to word an error, and for JAX to descend until the next look.
_Counters = ctypes.c_int * 24  # A thread's state begins with these, and is several times as long.

# Each is a new function object, so other users of `ctypes.pythonapi` are not disturbed.
_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_spend = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(
    ("Py_EnterRecursiveCall", ctypes.pythonapi)
)
_give_back = ctypes.PYFUNCTYPE(None)(("Py_LeaveRecursiveCall", ctypes.pythonapi))


def _find_counter() -> int | None:
    """Which counter falls when a unit is spent. None does, from Python 3.14 on."""
    counters = _Counters.from_address(_thread_state())
    before = counters[:]
    _spend(b"")
    during = counters[:]
    _give_back()
    after = counters[:]
    places = [at for at, count in enumerate(before) if count == during[at] + 1 == after[at]]
    return places[0] if len(places) == 1 else None


_COUNTER = _find_counter()


def _units_left(counter: int) -> int:
    return int(_Counters.from_address(_thread_state())[counter])


@functools.cache
def _full_budget(counter: int, recursion_limit: int) -> int:
    """Read it in a new thread, which no error has touched. The limit only keys the cache."""
    measured: list[int] = []
    thread = threading.Thread(target=lambda: measured.append(_units_left(counter)))
    thread.start()
    thread.join()
    return measured[0]


def restore_budget() -> None:
    """Give back the units in use beyond one per Python frame.

    The target is absolute, so repeated errors can neither drain nor inflate the budget.
    """
    if _COUNTER is None:
        return
    frames, frame = 0, sys._getframe()
    while frame.f_back:
        frames, frame = frames + 1, frame.f_back
    try:
        lost = _full_budget(_COUNTER, sys.getrecursionlimit()) - frames - _units_left(_COUNTER)
    except RuntimeError:  # There is no stack or thread to spare. The caller's error matters more.
        return
    for _ in range(lost):
        _give_back()


def is_nearly_spent() -> bool:
    return _COUNTER is not None and _units_left(_COUNTER) < _RESERVE
