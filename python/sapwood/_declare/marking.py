"""Lets a fitting library say, for one instance, what its model fixes and what it varies."""

from collections.abc import Iterable
from typing import Any

import jax

from sapwood._backend import classes, pins, statics, values
from sapwood._backend.interface import RECORD, Found, Rule, is_child
from sapwood._declare import registry


def _can_be_static(value: object) -> bool:
    if type(value) in (float, int):
        return True
    return not any(map(values.is_array, jax.tree.leaves(value))) and statics.same_static(
        value, value
    )


def mark(instance: Any, *, fixed: Iterable[str] = (), free: Iterable[str] = ()) -> None:
    """Overrule the split by value on a new instance of a class that `register_model` registered.

    Other instances, names that the instance lacks, and names given in `register_model`'s options
    are passed over, so a library can call this for every part that it builds.

    Args:
        instance: The instance. Its copies, pickles and rebuilds keep the marks.
        fixed: Attributes that stay concrete for as long as they hold their present value, unless
            that holds an array.
        free: Attributes that are traced even if they hold ints.
    """
    spec = registry.specs.get(type(instance))
    if spec is None:
        return
    stored = classes.stored_attributes(instance)

    def split_by_value(names: Iterable[str]) -> Iterable[tuple[str, int, bool]]:
        for name in names:
            rule = spec.roles.of(name).rule if name in stored else None
            if rule is not None and rule >= Rule.BY_VALUE:
                found = values.scan(stored[name], True)
                yield name, found, is_child(rule, found)

    pinned = {
        name: statics.snapshot(stored[name])
        for name, _, traced in split_by_value(fixed)
        if traced and _can_be_static(stored[name])
    }
    if pinned and type(instance).__weakrefoffset__:
        pins.pin(instance, pinned)
    ints = [
        name for name, found, traced in split_by_value(free) if found == Found.INT and not traced
    ]
    if ints:
        classes.store(instance, RECORD, (*stored.get(RECORD, ()), *ints))
