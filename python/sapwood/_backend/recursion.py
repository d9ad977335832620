"""Keeps cycles and errors from using up the interpreter's recursion budget.

JAX's flatten takes one unit of the budget per level and, before Python 3.14, does not return the
units when an exception passes through it. So cycles are caught before the budget runs out, and
before any error leaves a callback, what earlier errors lost is given back.
"""

import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

from sapwood import _compat
from sapwood._backend import values
from sapwood._backend.interface import MAX_DEPTH
from sapwood._errors import StructureError, type_name
from sapwood._steps import Step, attribute, step, step_for_key

_BUDGET_IS_COUNTED = sys.version_info < (3, 14)
_LONGEST_PROBE = 12_000  # above every version's default limit, and safe on a thread's stack
_RESERVE = 150  # enough to word an error, and for JAX to descend until the next look


@functools.cache
def _nests(count: int) -> list[Any]:
    nests: list[Any] = [()]
    for _ in range(count):
        nests.append((nests[-1],))
    return nests


def _has_room(units: int) -> bool:
    nest = _nests(_RESERVE if units <= _RESERVE else _LONGEST_PROBE)[units]
    try:
        isinstance(0, nest)  # spends one unit for each level of the tuple
    except RecursionError:
        return False
    return True


def _room(most: int) -> int:
    """The units left, up to `most`. Quick when the answer is near `most`."""
    low, high, gap = most, most + 1, 1
    while low and not _has_room(low):
        low, high, gap = max(low - gap, 0), low, gap * 2
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if _has_room(middle) else (low, middle)
    return low


@functools.cache
def _full_budget(recursion_limit: int) -> int:
    """Measured in a new thread, whose budget no error has touched. The limit keys the cache."""
    found: list[int] = []
    thread = threading.Thread(target=lambda: found.append(_room(_LONGEST_PROBE)))
    thread.start()
    thread.join()
    return found[0]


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
    except RuntimeError:  # no stack or no thread to be had; the caller's error matters more
        return
    leave = ctypes.pythonapi["Py_LeaveRecursiveCall"]
    leave.restype = None
    for _ in range(lost):
        leave()


def _edges(value: Any) -> Iterator[tuple[Step, Any]]:
    """What JAX would descend into. Our own nodes are read directly, so nothing re-enters."""
    spec = values.declared.get(type(value))
    if spec is not None:
        return ((step(name), item) for name, item in spec.possible_children(value).items())
    flat = _compat.flatten_one_level_with_keys(value)
    return ((step_for_key(key), item) for key, item in (flat[0] if flat else ()))


def _cycle_error(loop: list[tuple[Any, Step]]) -> StructureError:
    # Start at a fixed member, so that the text does not depend on where the cycle was noticed.
    members = [type(value) in values.declared for value, _ in loop]
    starts = [index for index, ours in enumerate(members) if ours] or [0]
    name, path = min(
        (type_name(loop[start][0]), "".join(to.text for _, to in loop[start:] + loop[:start]))
        for start in starts
    )
    return StructureError(
        f"{name}{path} is the {name} itself, and a pytree cannot contain itself. "
        "Remove the reference, or make the attribute transient."
    )


def check_cycle(root: object) -> None:
    """Raise if a cycle can be reached from `root`."""
    trail: list[tuple[Any, Step]] = []
    stack = [(root, _edges(root))]
    depth_of = {id(root): 0}
    cleared = {}
    while stack and len(stack) < 10 * MAX_DEPTH:  # a flatten may make up new children for ever
        parent, edges = stack[-1]
        for to, child in edges:
            if id(child) in depth_of:
                raise _cycle_error([*trail, (parent, to)][depth_of[id(child)] :])
            if id(child) not in cleared and _compat.is_node(child):
                depth_of[id(child)] = len(stack)
                trail.append((parent, to))
                stack.append((child, _edges(child)))
                break
        else:
            stack.pop()
            del trail[-1:], depth_of[id(parent)]
            cleared[id(parent)] = parent


def too_deep(where: str) -> StructureError:
    return StructureError(
        f"{where} is nested more than {MAX_DEPTH} levels deep. "
        "Keep a long chain of parts in a list, instead of each inside the last."
    )


def check_room(obj: object) -> None:
    """Raise while there is still the budget to do so, if JAX is about to run out."""
    if _BUDGET_IS_COUNTED and not _has_room(_RESERVE):
        check_cycle(obj)
        raise too_deep(f"A {type_name(obj)}")


def nesting_error(cls: type, name: object, value: object, owner: object = None) -> StructureError:
    """The error for an attribute whose containers have no bottom."""
    try:
        check_cycle(owner)
        check_cycle(value)
    except StructureError as cycle:
        return StructureError(f"In {attribute(cls, name)}: {cycle}")
    return too_deep(attribute(cls, name))
