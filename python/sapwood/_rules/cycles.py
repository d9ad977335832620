"""Finds the path by which a tree contains itself, and words the errors for endless nesting.

Looking for a cycle costs a walk of its own, so nothing here runs on an ordinary flatten. A walk
calls in once it has grown suspiciously deep.
"""

from typing import Any, Final

from sapwood import _compat, _steps
from sapwood._errors import StructureError, type_name
from sapwood._rules import classes, contents

MAX_DEPTH: Final = 200
"""sapwood's own walks accept this many levels of nesting. Real models have about ten."""


class TooDeep(StructureError):
    """Containers nest past MAX_DEPTH. A caller that knows whose they are words a better error."""

    def __str__(self) -> str:
        return f"A value contains itself, or is nested more than {MAX_DEPTH} levels deep."


def cycle_error(loop: list[tuple[Any, Any]]) -> StructureError:
    """The loop has each node of the cycle, with the key that leads on to the next one."""
    steps = [_steps.step_for_key(key).text for _, key in loop]
    # Start at a fixed member, so that the text does not depend on where the cycle was noticed.
    starts = [at for at, (node, _) in enumerate(loop) if classes.is_part(node)] or [0]
    name, path = min((type_name(loop[at][0]), "".join(steps[at:] + steps[:at])) for at in starts)
    return StructureError(
        f"{name}{path} is the {name} itself, and a pytree cannot contain itself. "
        "Remove the reference that leads back, and pass that object to the methods that need it. "
        "If nothing reads it after a transform, name it in transient= instead."
    )


def check_cycle(root: object) -> None:
    """Raise if a cycle can be reached from `root`."""
    trail: list[tuple[Any, Any]] = []
    stack = [(root, iter(contents.possible_children(root)))]
    depth_of = {id(root): 0}
    cleared = {}  # It keeps each finished node alive, so that its id is not reused.
    while stack and len(stack) < 10 * MAX_DEPTH:  # A flatten may make up new children for ever.
        parent, children = stack[-1]
        for key, child in children:
            if id(child) in depth_of:
                raise cycle_error([*trail, (parent, key)][depth_of[id(child)] :])
            if id(child) not in cleared and _compat.is_node(child):
                depth_of[id(child)] = len(stack)
                trail.append((parent, key))
                stack.append((child, iter(contents.possible_children(child))))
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


def nesting_error(cls: type, name: object, value: object, owner: object = None) -> StructureError:
    """The error for an attribute whose containers have no bottom."""
    try:
        check_cycle(owner)
        check_cycle(value)
    except StructureError as cycle:
        return StructureError(f"In {_steps.attribute(cls, name)}: {cycle}")
    return too_deep(_steps.attribute(cls, name))
