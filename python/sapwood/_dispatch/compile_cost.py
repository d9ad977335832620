"""Judges from a trace whether packing would make XLA much slower to compile it.

XLA compiles like kernels only once, so a long run of like operations on separate scalars is cheap.
Cut from one buffer, each scalar has an offset of its own, and no two kernels are alike. They also
fuse into one huge kernel, whose compile time grows faster than its length. Arithmetic on arrays is
spared both. `bench/scaling.py` measures the cases on either side of these limits.
"""

import collections
from collections.abc import Sequence
from typing import Any

_FEW_SCALARS = 128
"""So few are always packed: they cost at most a second or two."""

_MOST_SCALAR_WORK = 1000
"""This many operations on packed scalars take XLA a few seconds."""

_WORK_PER_RESULT = 3
"""A scalar that is returned needs a kernel to itself."""

_MOVES = frozenset({"convert_element_type", "broadcast_in_dim", "reshape", "squeeze"})


def _count(jaxpr: Any, from_buffer: Sequence[bool], counts: dict[str, int]) -> list[bool]:
    """Count the operations. The result says which outputs are scalars made from packed ones."""
    scalars = {id(each) for each, is_so in zip(jaxpr.invars, from_buffer, strict=True) if is_so}
    for equation in jaxpr.eqns:
        inputs = [id(each) in scalars for each in equation.invars]
        if equation.primitive.name in ("jit", "pjit"):
            outputs = _count(equation.params["jaxpr"].jaxpr, inputs, counts)
        else:
            are_scalar = [getattr(each.aval, "size", None) == 1 for each in equation.outvars]
            outputs = [any(inputs) and is_scalar for is_scalar in are_scalar]
            if equation.primitive.name not in _MOVES:
                counts["scalar" if any(outputs) else "other"] += 1
        scalars.update(id(v) for v, is_so in zip(equation.outvars, outputs, strict=True) if is_so)
    return [id(each) in scalars for each in jaxpr.outvars]


def is_too_costly(jaxpr: Any, is_packed: Sequence[bool]) -> bool:
    """Whether work on packed scalars would take seconds, and outweigh all the rest."""
    if sum(is_packed) <= _FEW_SCALARS:
        return False
    counts: dict[str, int] = collections.Counter()
    results = sum(_count(jaxpr, is_packed, counts))
    return counts["scalar"] + _WORK_PER_RESULT * results > max(
        _MOST_SCALAR_WORK, 2 * counts["other"]
    )
