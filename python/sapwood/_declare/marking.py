"""Lets a fitting library say, for one instance, what its model fixes and what it varies.

`mark` writes the two things that can overrule the split by value: pins for what is fixed, and
traced names for what is free. `_rules/split.py` explains both.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from sapwood._declare import registry
from sapwood._rules import classes, introspection, split, static_keys
from sapwood._rules.roles import SPLIT_BY_VALUE, TRACED_NAMES


def _can_be_static(value: object) -> bool:
    is_number = type(value) in (float, int)  # This is the usual case, and needs no further look.
    return is_number or (split.can_pin(value) and bool(static_keys.key_if_any(value)))


def mark(instance: Any, *, fixed: Iterable[str] = (), free: Iterable[str] = ()) -> None:
    """Overrule the split by value on a new instance of a class that `register_model` registered.

    Other instances, names that the instance lacks, and names given in `register_model`'s options
    are passed over, so a library can call this for every part that it builds.

    Args:
        instance: The instance. Its copies, pickles and rebuilds keep the marks.
        fixed: Attributes that stay concrete for as long as they hold their present value, unless
            that holds an array.
        free: Attributes that are traced even if they hold ints.

    Examples:
        >>> @sw.register_model
        ... class Halo:
        ...     def __init__(self, mass, redshift):
        ...         self.mass, self.redshift = mass, redshift
        >>> halo = Halo(mass=2, redshift=0.5)
        >>> sw.adapters.mark(halo, fixed=["redshift"], free=["mass"])
        >>> sw.paths(halo)
        ['mass']
    """
    registration = classes.registered.get(type(instance))
    if registration is None:
        return
    stored = introspection.stored_attributes(instance)

    def split_by_value(names: Iterable[str], as_traced: bool) -> Iterator[str]:
        for name in filter(stored.__contains__, names):
            role = registration.rules.role_of(name)
            if role in SPLIT_BY_VALUE and (
                split.decide(role, stored[name], registry.meet, instance, name).is_traced
                == as_traced
            ):
                yield name

    to_pin = (name for name in split_by_value(fixed, True) if _can_be_static(stored[name]))
    pins = {name: static_keys.snapshot(stored[name]) for name in to_pin}
    if pins and type(instance).__weakrefoffset__:
        split.pin(instance, pins)
    ints = [n for n in split_by_value(free, False) if split.is_traced_as_parameter(stored[n])]
    if ints:
        introspection.store(instance, TRACED_NAMES, (*stored.get(TRACED_NAMES, ()), *ints))
