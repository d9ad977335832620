"""Judges from a trace whether packing would make XLA much slower to compile it.

XLA compiles like kernels only once, so a long run of like operations on separate scalars is cheap.
Cut from one buffer, each scalar has an offset of its own, and no two kernels are alike. They also
fuse into one huge kernel, whose compile time grows faster than its length. Arithmetic on arrays is
spared both. `bench/scaling.py` measures the cases on either side of these limits.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

from sapwood import _compat

_FEW_SCALARS = 128
"""So few are always packed: they cost at most a second or two."""

_HARMLESS_WORK, _UNBEARABLE_WORK = 1000, 8000
"""These many operations on packed scalars take XLA a few seconds, and about half a minute."""

_WORK_PER_KERNEL = 3
"""A scalar that is returned, or that enters a branch or a loop, needs a kernel to itself."""

_MOVES = frozenset({"convert_element_type", "broadcast_in_dim", "reshape", "squeeze"})
CONTROL_FLOW = frozenset({"cond", "while", "scan"})


def _is_scalar(variable: Any) -> bool:
    return getattr(variable.aval, "size", None) == 1


def _are_read(jaxpr: Any) -> list[bool]:
    """XLA drops an input that is only passed on to calls which ignore it."""
    read = set(map(id, jaxpr.outvars))
    for equation in jaxpr.eqns:
        operands, bodies = equation.invars, _compat.jaxprs_in(equation)
        if len(bodies) == 1 and len(bodies[0].invars) == len(operands):
            operands = itertools.compress(operands, _are_read(bodies[0]))
        read.update(map(id, operands))
    return [id(each) in read for each in jaxpr.invars]


def _count(jaxpr: Any, from_buffer: Sequence[bool], counts: dict[str, int]) -> list[bool]:
    """Count the operations. The result says which outputs are scalars made from packed ones."""
    if len(from_buffer) != len(jaxpr.invars):  # A branch or a loop has arguments of its own.
        from_buffer = [any(from_buffer) and _is_scalar(each) for each in jaxpr.invars]
    scalars = {id(each) for each in itertools.compress(jaxpr.invars, from_buffer)}
    for equation in jaxpr.eqns:
        inputs = [id(each) in scalars for each in equation.invars]
        bodies = [_count(body, inputs, counts) for body in _compat.jaxprs_in(equation)]
        if equation.primitive.name in CONTROL_FLOW:
            read = sum(sum(_are_read(body)) for body in _compat.jaxprs_in(equation))
            counts["scalar"] += _WORK_PER_KERNEL * min(sum(inputs), read)
        elif bodies:
            scalars.update(map(id, itertools.compress(equation.outvars, bodies[0])))
        else:
            made = list(filter(_is_scalar, equation.outvars)) if any(inputs) else []
            scalars.update(map(id, made))
            counts["scalar" if made else "other"] += equation.primitive.name not in _MOVES
    return [id(each) in scalars for each in jaxpr.outvars]


def is_too_costly(jaxpr: Any, is_packed: Sequence[bool]) -> bool:
    """Whether work on packed scalars would take seconds and outweigh the rest, or take minutes."""
    if sum(is_packed) <= _FEW_SCALARS:
        return False
    counts: dict[str, int] = collections.Counter()
    results = sum(_count(jaxpr, is_packed, counts))
    work = counts["scalar"] + _WORK_PER_KERNEL * results
    return work > min(max(_HARMLESS_WORK, 2 * counts["other"]), _UNBEARABLE_WORK)
