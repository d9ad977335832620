"""Compiles one structure of arguments, with some of its scalars arriving in buffers.

The compiled function cuts the buffers into leaves, asks JAX for its trace of the user's function,
and runs that trace on them. It never calls the function itself, so a new way of packing the same
arguments costs a compilation, but no trace.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sapwood import _compat
from sapwood._batching import rows
from sapwood._batching.buffers import cutter_for
from sapwood._declare.codec import Piece
from sapwood._dispatch import compile_cost, watched
from sapwood._dispatch.arguments import ARGUMENT_OPTIONS, Chosen
from sapwood._rules.leaves import has_inexact_dtype


class LeaveToJax(Exception):
    """Packing would change the result, or be slow to compile. The caller must use `jax.jit`."""


class Group(NamedTuple):
    """The scalars that share one buffer."""

    dtype: np.dtype[Any]
    leaves: tuple[int, ...]
    pieces: tuple[Piece, ...]


def passed_leaves(groups: Sequence[Group], count: int) -> list[int]:
    return sorted(set(range(count)).difference(*(group.leaves for group in groups)))


def _rebuild(treedef: Any, leaves: Sequence[Any]) -> Any:
    """This rebuild is one more than `jax.jit` makes, so it must not change anything.

    Another library's node may, if its constructor runs each time and converts what it is given.
    """
    tree = treedef.unflatten(leaves)
    leaves_again, treedef_again = _compat.flatten(tree)
    if treedef_again != treedef or not all(map(operator.is_, leaves_again, leaves)):
        raise LeaveToJax
    return tree


def _unwatched(equation: Any) -> list[Any]:
    """No derivative moves a packed scalar, and a rule that watched it would keep its slice."""
    if rows.is_watch_of_stand_ins(equation):
        copy = functools.partial(equation.replace, primitive=jax.lax.copy_p, params={})
        pairs = zip(equation.invars, equation.outvars, strict=False)
        return [copy(invars=[source], outvars=[result]) for source, result in pairs]
    if equation.primitive.name not in compile_cost.CONTROL_FLOW:
        return [equation]

    def rewrite(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(rewrite, value))
        return _compat.with_rewritten(value, _unwatched) if _compat.is_jaxpr(value) else value

    return [equation.replace(params={name: rewrite(v) for name, v in equation.params.items()})]


def _run_trace(closed: Any, leaves: Sequence[Any]) -> list[Any]:
    """Run a jaxpr, but read the columns that it stacks straight from the buffers."""
    jaxpr = closed.jaxpr
    leaf_of = dict(zip(map(id, jaxpr.invars), leaves, strict=True))
    columns, others = {}, []
    for equation in jaxpr.eqns:
        if rows.is_stack_of_rows(equation) and leaf_of.keys() >= set(map(id, equation.invars)):
            columns[equation.outvars[0]] = rows.join([leaf_of[id(v)] for v in equation.invars])
        else:
            others.append(equation)
    if columns:
        inputs = [*jaxpr.invars, *columns]
        debug_info = jaxpr.debug_info._replace(arg_names=("",) * len(inputs))
        jaxpr = jaxpr.replace(invars=inputs, eqns=others, debug_info=debug_info)
    return jax.core.eval_jaxpr(jaxpr, closed.consts, *leaves, *columns.values())


def compile_packed(
    plain: Any,
    options: Mapping[str, Any],
    treedef: Any,
    chosen: Chosen,
    groups: Sequence[Group],
    donated: set[int],
) -> Any:
    """A compiled function of the static arguments, then the buffers, then the other leaves.

    `plain` is `jax.jit` of the watched function, with these options.
    """
    passed = passed_leaves(groups, treedef.num_leaves)
    static_count = len(chosen.static)

    def run(statics: Sequence[Any], flat: Sequence[Any]) -> Any:
        by_index = dict(zip(passed, flat[len(groups) :], strict=True))
        for group, buffer in zip(groups, flat, strict=False):
            by_index.update(zip(group.leaves, cutter_for(group.pieces)(buffer), strict=True))
        leaves = [by_index[index] for index in range(len(by_index))]
        args, kwargs = _rebuild(treedef, leaves)
        args, kwargs = chosen.with_statics(args, kwargs, statics)
        traced = plain.trace(*args, **kwargs)
        jaxpr, is_packed = traced.jaxpr.jaxpr, np.isin(range(len(leaves)), passed, invert=True)
        # A function that closes over a tracer has further inputs.
        if len(jaxpr.invars) != len(leaves) or compile_cost.is_too_costly(jaxpr, list(is_packed)):
            raise LeaveToJax
        closed = traced.jaxpr
        passed_types = (jaxpr.invars[index].aval for index in passed)
        if not any(not each.shape and has_inexact_dtype(each) for each in passed_types):
            closed = _compat.with_rewritten(closed, _unwatched)
        return _rebuild(_compat.result_treedef(traced), _run_trace(closed, leaves))

    def call(*packed_arguments: Any) -> Any:
        try:
            return run(packed_arguments[:static_count], packed_arguments[static_count:])
        except Exception as error:
            if watched.comes_from_the_function(error):
                raise
            # JAX will either cope, or word the error in terms of the user's own arguments.
            raise LeaveToJax from error

    call.__name__ = call.__qualname__ = plain.__name__
    first = static_count + len(groups)
    return jax.jit(
        call,
        static_argnums=tuple(range(static_count)),
        donate_argnums=tuple(first + at for at, index in enumerate(passed) if index in donated),
        **{name: value for name, value in options.items() if name not in ARGUMENT_OPTIONS},
    )
