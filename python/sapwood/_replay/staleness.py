"""Finds the derived attributes of an instance that a replay would not make again."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from sapwood import _compat
from sapwood._errors import first_line
from sapwood._replay import batches, evaluating, running
from sapwood._replay.comparing import ABSENT, Comparison
from sapwood._replay.replayer import Replayer
from sapwood._rules import classes, leaves
from sapwood._rules.wording import show

_DIGITS = 2 / 3  # The arguments may have been rounded since, as to float32.


class Verdict(NamedTuple):
    stale: list[Any]
    reason: str = ""
    is_batch: bool = False  # The attributes are right for each sample, and have been read before.


def _differing(
    obj: object, player: Replayer, inputs: Any, held: Mapping[Any, Any], scratch: Any, made: Any
) -> list[Any]:
    arrays = (x for x in running.items_in(inputs).values() if hasattr(x, "dtype"))
    epsilon = max((leaves.epsilon(x.dtype) for x in arrays if leaves.is_inexact(x)), default=0.0)
    agrees, recipe = Comparison((obj, scratch), _DIGITS, epsilon).agrees, player.recipe
    serials = {name: places for name, places in recipe.noise.items() if name not in recipe.random}
    return [n for n in held if not agrees(held[n], made.get(n, ABSENT), serials.get(n, ()))]


def on_the_host(
    obj: object, player: Replayer, inputs: dict[Any, Any], held: Mapping[Any, Any]
) -> Verdict:
    """`held` has the derived attributes to compare."""
    with _compat.outside_any_trace():
        scratch, made, _, error = player.run(inputs)
    stale = list(held) if error else _differing(obj, player, inputs, held, scratch, made)
    if not stale:
        return Verdict([])
    name, items = stale[0], running.items_in(inputs)
    with contextlib.suppress(Exception):
        if batches.leading_shapes(player, inputs, items, name):
            for_each = evaluating.for_all(player, inputs, items, name)
            if not _differing(obj, player, inputs, held, *for_each):
                return Verdict([], is_batch=True)
    if error:
        return Verdict(stale, f"its constructor fails on the stored ones ({first_line(error)})")
    found, expected = show(held[name]), show(made[name]) if name in made else "none"
    expected = "another value" if expected == found else expected
    return Verdict(stale, f"{name} is {found}, but its arguments give {expected}")


def under_a_trace(
    player: Replayer, inputs: dict[Any, Any], held: Mapping[Any, Any], ids: Mapping[Any, int] | None
) -> Verdict:
    """Tracers cannot be compared. For a rebuilt instance, `ids` says what it has been given."""
    reason = "it was assigned under a transform, or an argument that it follows was"
    if ids is not None:
        is_moved = any(ids.get(name, id(value)) != id(value) for name, value in inputs.items())
        return Verdict([n for n in held if is_moved or ids.get(n) != id(held[n])], reason)
    # The constructor ran under the transform, so what follows a tracer is one, and nothing else is.
    abstract = {name for name, value in inputs.items() if not _compat.is_concrete(value)}
    traced = [name for name, value in held.items() if running.is_tracer(value)]
    numbers = (name for name in held if leaves.is_inexact(held[name]) and name not in traced)
    stale = [
        name for name in numbers if not abstract.isdisjoint(player.recipe.follows.get(name, ()))
    ]
    if not running.holds(inputs, running.is_tracer):
        with _compat.outside_any_trace():
            made = player.run(inputs).made
        stale += [name for name in traced if not isinstance(made.get(name), jax.Array)]
    # An optional argument may have been given, and keeping it is right either way.
    return Verdict([*stale, *classes.findings_of(player.cls).optional.intersection(held)], reason)
