"""Tells of what a call loses on its way into JAX, and that no one instance can see.

`jit`, `vmap` and `pack` see a whole argument, so they can name a unit in a plain container, or an
assignment that will not reach the caller. `jit` looks only when it traces, not at each call.
"""

from collections.abc import Callable, Iterable
from typing import Any

from sapwood._errors import listing, warn
from sapwood._paths.cursor import Cursor
from sapwood._paths.edits import Watch
from sapwood._rules import contents, losses, meanings


def refuse_meanings(leaves: Iterable[Cursor]) -> None:
    for leaf in leaves:
        if meanings.would_lose(leaf.value):
            members = (each for each in leaf.lineage() if each.parent and each.parent.is_registered)
            member = next(members, None)
            if not (member and losses.may_lose_meaning(member.holder, member.step.name)):
                meanings.require_bare(leaf.value, leaf.label, "JAX")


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
