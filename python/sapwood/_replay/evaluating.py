"""Chooses how to replay for some inputs: on the host, with tracers, or sample by sample."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax

from sapwood import _compat
from sapwood._replay import batches, replayer, running, tracing
from sapwood._replay.replayer import Replayer
from sapwood._rules import leaves


def for_one(player: Replayer, inputs: Mapping[Any, Any], name: Any) -> tuple[Any, dict[Any, Any]]:
    if not leaves.ATOMS.issuperset(map(type, inputs.values())):
        items, example = running.items_in(dict(inputs)), player.recipe.example
        if traced := {at: x for at, x in items.items() if running.is_tracer(x)}:
            return tracing.derive(player, inputs, traced, name)
        given = {
            at: replayer.like_example(x, example.get(at))
            for at, x in items.items()
            if leaves.is_array(x)
        }
        if any(x is not items[at] for at, x in given.items()):
            inputs = running.mapped(dict(inputs), lambda x, at: given.get(at, x), opens_parts=False)
    with _compat.outside_any_trace():
        outcome = player.run_checked(inputs)
    return outcome.scratch, player.derived(outcome)


def for_all(
    player: Replayer, inputs: Mapping[Any, Any], items: Any, name: Any
) -> tuple[Any, dict[Any, Any]]:
    shapes = batches.leading_shapes(player, inputs, items, name)
    if not shapes:
        return for_one(player, inputs, name)
    is_traced = any(map(running.is_tracer, items.values()))
    is_on_device = is_traced or any(isinstance(items[at], jax.Array) for at in shapes)
    with contextlib.nullcontext() if is_traced else _compat.outside_any_trace():
        way = batches.under_vmap if is_on_device else batches.on_host
        return way(player, lambda sample: for_one(player, sample, name), inputs, shapes, name)
