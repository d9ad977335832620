"""Traces the rule of a `custom_jvp` or `custom_vjp` call, so that rules can be compared.

A jaxpr holds such a rule as a Python function, which JAX calls only when it differentiates. Two
calls with equal jaxprs can so have different derivatives, if their rules read different numbers.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from sapwood import _compat
from sapwood._rules.leaves import has_inexact_dtype

LAZY_PARAMETERS = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
}
"""For each primitive, the parameters that hold its rule."""

_JAX_SOURCE = os.path.join(os.path.dirname(jax.__file__), "_src")
_JAX_MATHEMATICS = [os.path.join(_JAX_SOURCE, name, "") for name in ("nn", "numpy", "scipy")]


def source(primitive: Any, params: Mapping[str, Any]) -> str:
    """The name of the rule, with its file and line."""
    return str(params[LAZY_PARAMETERS[primitive.name][0]].debug_info.func_src_info)


def follows_from_function(primitive: Any, params: Mapping[str, Any], is_in_a_rule: bool) -> bool:
    """Whether this is one of JAX's own mathematical functions, whose rules read nothing of a part.

    Tracing those is slow, since they call each other. A rule that `defjvps` made does not show who
    wrote it, so inside another rule the function's own file decides.
    """
    places = source(primitive, params)
    if is_in_a_rule and _JAX_SOURCE in places:
        places += str(_compat.with_constants(params["call_jaxpr"])[0].debug_info.func_src_info)
    return any(folder in places for folder in _JAX_MATHEMATICS)


def trace(primitive: Any, params: Mapping[str, Any], operand_types: Sequence[Any]) -> Any:
    """The jaxpr of the call's derivative with respect to all of its inexact arguments."""
    closed_over = params["num_consts"]
    free = [
        n for n, each in enumerate(operand_types) if n >= closed_over and has_inexact_dtype(each)
    ]
    result_types = list(filter(has_inexact_dtype, params["call_jaxpr"].out_avals))
    is_forward = primitive.name == "custom_jvp_call"

    def derivative(operands: list[Any], direction: list[Any]) -> Any:
        def call(values: list[Any]) -> Any:
            moved = dict(zip(free, values, strict=True))
            results = _compat.bind(
                primitive, [moved.get(*each) for each in enumerate(operands)], params
            )
            return list(filter(has_inexact_dtype, results))

        point = [operands[n] for n in free]
        if is_forward:
            return jax.jvp(call, [point], [direction])
        results, pull_back = jax.vjp(call, point)
        return results, pull_back(direction)

    direction_types = [operand_types[n] for n in free] if is_forward else result_types
    return jax.make_jaxpr(derivative)(list(operand_types), direction_types)
