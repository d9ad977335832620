"""The tracers that a function sees while its operations are being recorded.

A `Pending` has a type and no value, as any tracer under `jit` has. The function may keep one, in a
cache or a list. Once its value exists it is *settled*, and from then on it passes for that value.
"""

from typing import Any

import jax

from sapwood import _compat
from sapwood._many.programs import Program


class Pending(_compat.RecordedTracer):
    """It stands for the value in one slot of a program."""

    __slots__ = ("place", "slot")

    def __init__(self, recorder: object, aval: Any, program: Program, slot: int) -> None:
        self.recorder, self.aval, self.slot = recorder, aval, slot
        self.place: Any = program  # Once this is settled, it is the value.


class _Settled(Pending):
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "place"), name)


def settle(tracer: Pending, value: Any) -> None:
    if not isinstance(value, _compat.Tracer):  # One tracer can pass only for another.
        value = jax.lax.optimization_barrier(value)
    _compat.add_alias(value, tracer)
    tracer.place, tracer.recorder = value, None
    tracer.__class__ = _Settled


def real(value: Any) -> Any:
    """What a settled tracer passes for. Any other value is itself."""
    while type(value) is _Settled:
        value = object.__getattribute__(value, "place")
    return value
