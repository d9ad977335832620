"""Calls NumPy code from inside a transform, with derivatives by finite differences in float64."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from sapwood._rules import leaves

Array = np.ndarray[Any, Any]
HostFunction = Callable[[list[Array]], list[Array]]

_STEPS = (1e-3, 1e-4, 1e-5, 1e-6)
_AGREEMENT = 1e-5
_JUMP = 100
_FEW_NUMBERS = 32


def _widened(value: Any) -> Array:
    array = np.array(value)
    if not leaves.has_inexact_dtype(array):
        return array
    return array.astype(np.promote_types(array.dtype, float) if array.dtype.kind == "c" else float)


def _slopes(
    along: Callable[[float], Array | None], middle: Array, size: float, rounding: Array
) -> Array:
    """The derivative of `along` at zero. Steps shrink until two in a row agree, entry by entry.

    They are shares of the number's size, and then of 1, as a date or a tiny offset needs.
    """
    best, least = np.full_like(middle, np.nan), np.full(middle.shape, np.inf)
    is_settled = np.zeros(middle.shape, bool)
    shares = _STEPS if rounding.max(initial=0) < 1e-10 else (1e-1, 1e-2, *_STEPS)
    noise = rounding * np.nan_to_num(abs(middle), posinf=0)
    for scale in dict.fromkeys([size or 1.0, 1.0]):
        earlier, (rise, fall) = None, np.full((2, *middle.shape), np.inf)
        for step in (scale * share for share in shares):
            up, down = along(step), along(-step)
            if up is None and down is None:
                earlier = None
                continue
            has_up, has_down = (np.full(middle.shape, each is not None) for each in (up, down))
            up, down = (middle if each is None else each for each in (up, down))
            # A side that does not close in as the step shrinks is beyond a jump, as an angle has.
            stays_up, stays_down = abs(up - middle) > rise * 0.9, abs(down - middle) > fall * 0.9
            rise, fall = abs(up - middle), abs(down - middle)
            has_up &= ~(stays_up & (rise > _JUMP * fall) & has_down)
            has_down &= ~(stays_down & (fall > _JUMP * rise) & has_up)
            up, down = np.where(has_up, up, middle), np.where(has_down, down, middle)
            is_central = has_up & has_down
            slope = np.where(up == down, 0, (up - down) / (step * (1 + is_central)))
            if earlier is not None:
                error = abs(slope - earlier) + noise / step
                is_flat = (up == down) & (slope == earlier)
                # Two steps that both leap over a narrow feature agree, but tell nothing.
                error = np.where(is_flat & (up != middle), np.finfo(float).max, error)
                is_close = (error <= _AGREEMENT * abs(slope)) & (slope != 0)
                is_better = ~is_settled & (is_close | (error < least))
                refined = slope + (slope - earlier) / np.where(is_central, 99, 9)
                best, least = np.where(is_better, refined, best), np.where(is_better, error, least)
                is_settled |= is_close | (is_flat & (up == middle) & (scale >= 1e-3))
                if is_settled.all():
                    return best
            earlier = slope
    return best


def _jacobians(function: HostFunction, moved: Sequence[int], inputs: list[Array]) -> list[Array]:
    """For each inexact result, and within that for each moved input, all their derivatives."""
    results = [each for each in function(inputs) if leaves.has_inexact_dtype(each)]
    rounding = np.concatenate([np.full(each.size, leaves.epsilon(each.dtype)) for each in results])

    def joined(arrays: list[Array]) -> Array:
        inexact = filter(leaves.has_inexact_dtype, arrays)
        return np.concatenate([_widened(each).ravel() for each in inexact])

    def along(at: int, index: int, step: float) -> Array | None:
        other = inputs[at].copy()
        other.flat[index] += step
        with contextlib.suppress(Exception):  # At the edge of what is valid, one side must do.
            return joined(function([*inputs[:at], other, *inputs[at + 1 :]]))
        return None

    middle, columns = joined(results), []
    with np.errstate(all="ignore"):
        for at in moved:
            sizes = enumerate(abs(inputs[at]).ravel().tolist())
            lines = ((functools.partial(along, at, n), size) for n, size in sizes)
            slopes = [_slopes(line, middle, size, rounding) for line, size in lines]
            columns.append(np.reshape(slopes, (len(slopes), middle.size)).T)
    ends = np.cumsum([each.size for each in results])
    blocks = [
        (result, column[end - result.size : end].reshape(result.shape + inputs[at].shape))
        for result, end in zip(results, ends, strict=True)
        for at, column in zip(moved, columns, strict=True)
    ]
    return [block if np.iscomplexobj(result) else block.real for result, block in blocks]


def traceable(function: HostFunction, input_size: int, types: Sequence[Any]) -> Callable[..., Any]:
    """The function, for any transform. Its inputs are real, and its results have these types."""

    def callback(*operands: Any) -> list[Array]:
        results = function(list(map(_widened, operands)))
        with np.errstate(over="ignore"):
            return [np.asarray(x, each.dtype) for x, each in zip(results, types, strict=True)]

    @jax.custom_jvp
    def call(*operands: Any) -> Any:
        return jax.pure_callback(callback, list(types), *operands, vmap_method="sequential")

    @functools.cache
    def jacobians(moved: tuple[int, ...], shapes: tuple[Any, ...]) -> Callable[..., Any]:
        pairs = itertools.product(filter(leaves.has_inexact_dtype, types), shapes)
        blocks = [jax.ShapeDtypeStruct(each.shape + shape, each.dtype) for each, shape in pairs]
        return traceable(functools.partial(_jacobians, function, moved), input_size, blocks)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moved = {
            at: tangent
            for at, tangent in enumerate(tangents)
            if type(tangent) is not SymbolicZero and tangent.dtype != jax.dtypes.float0
        }
        has_slopes = bool(moved) and any(map(leaves.has_inexact_dtype, types))
        shapes = tuple(jnp.shape(primals[at]) for at in moved)
        blocks = iter(jacobians(tuple(moved), shapes)(*primals) if has_slopes else ())

        def change_of(result: Any) -> Any:
            if not leaves.has_inexact_dtype(result):
                return np.zeros(result.shape, jax.dtypes.float0)
            change = jnp.zeros(result.shape, result.dtype)
            for tangent in moved.values():
                term = jnp.tensordot(next(blocks), tangent, jnp.ndim(tangent), precision="highest")
                change += term.astype(result.dtype)
            return change

        return call(*primals), list(map(change_of, types))

    # Knowing which inputs are fixed saves runs, but `sum_parts` does not merge such a rule.
    call.defjvp(rule, symbolic_zeros=input_size > _FEW_NUMBERS)
    return jax.jit(call)
