"""Warnings for what a call loses on its way into JAX, and that no one instance can see.

`jit`, `vmap` and `pack` see a whole argument, so they can name a unit in a plain container, or an
assignment that will not reach the caller. `jit` looks only when it traces, not at each call.
"""

from collections.abc import Callable, Iterable
from typing import Any

from sapwood._errors import listing, warn
from sapwood._paths.cursor import Cursor
from sapwood._paths.edits import Watch
from sapwood._rules import contents, meanings


def warn_of_meanings(leaves: Iterable[Cursor], is_owner_warned: bool = True) -> None:
    """Unless told otherwise, this leaves an instance's arrays to the warning of its flatten."""
    for leaf in leaves:
        if meanings.would_lose(leaf.value) and not (
            is_owner_warned and any(above.is_registered for above in leaf.lineage())
        ):
            warn(str(meanings.loss(leaf.value, leaf.label, "JAX")))


def call_watched(call: Callable[[], Any], arguments: Iterable[Cursor], name: str) -> Any:
    """Make the call, and warn if it assigns to one of these arguments without returning that."""
    watch = Watch(arguments)
    result = call()
    if edits := list(watch.edits()):
        returned = list(contents.everything_below(result))
        if lost := [edit.path for edit in edits if not any(map(edit.is_in, returned))]:
            warn(
                f"{name} assigns to {listing(lost)}, but under jit it has only a copy of its "
                "argument, so the caller will not see that. Return the changed object, and use "
                "what is returned. For a cache, name the attribute in transient=."
            )
    return result
