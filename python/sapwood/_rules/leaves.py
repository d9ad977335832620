"""Answers "is this a number?" for the whole package.

There are several answers, because callers mean different things. From narrow to wide:

    is_host_scalar     exactly a Python or NumPy number; it is safe to copy into a buffer
    is_traced_scalar   a number that makes an attribute traced: subclasses count, ints do not
    is_scalar          either of those, or any int
    is_numeric         anything that `==` compares as numbers, arrays included
    can_stack          anything that NumPy or JAX can stack, which includes NumPy's dates

Two callers are narrower on purpose, and say why: `jit` packs only the types for which a backend
has a buffer, and `Parameters` takes only numbers that can vary continuously.
"""

import enum
from typing import Any

import jax
import numpy as np

from sapwood import _compat

NON_FLOAT_ATOMS = frozenset({type(None), bool, int, str, bytes})
"""Two of one type are interchangeable exactly if `==` says so, unlike 0.0 and -0.0, or NaNs."""

ATOMS = NON_FLOAT_ATOMS | {float}
"""Immutable values with nothing inside them, whose hash and `==` run no user's code."""

WEAK_TYPES = (float, int, complex)
"""JAX lets the other operand of these Python numbers choose the dtype."""

_PYTHON_NUMBERS = frozenset({*WEAK_TYPES, bool})
_INEXACT_OR_NUMPY = (float, complex, np.number, np.bool_)
_STACKABLE = (*WEAK_TYPES, np.generic, np.ndarray, jax.Array)


class Interned:
    """The base of sapwood's own static values, of which equal ones are the same object."""


LEAF_TYPES = (*WEAK_TYPES, str, bytes, enum.Enum, np.generic, Interned, *_compat.ARRAY_TYPES)
"""Nobody expects JAX to look inside these, or inside their subclasses."""


def is_array(value: object) -> bool:
    return isinstance(value, _compat.ARRAY_TYPES)


def is_abstract(value: object) -> bool:
    """Whether the value only describes an array, as the leaves that `eval_shape` gives do."""
    return isinstance(value, jax.ShapeDtypeStruct | jax.core.ShapedArray)


def is_numpy_scalar(value: object) -> bool:
    """Whether the value is one of NumPy's own numbers, or of a JAX extension such as bfloat16."""
    if not isinstance(value, np.generic):
        return False
    module = type(value).__module__
    return module == "ml_dtypes" or (module == "numpy" and isinstance(value, _INEXACT_OR_NUMPY))


def is_host_scalar(value: object) -> bool:
    """A subclass does not count, since it may carry more than its number, such as a unit."""
    return type(value) in _PYTHON_NUMBERS or is_numpy_scalar(value)


def is_traced_scalar(value: object) -> bool:
    """An enum's member does not count even if it is a float, since it names a choice."""
    is_number = isinstance(value, _INEXACT_OR_NUMPY) or is_numpy_scalar(value)
    return is_number and not isinstance(value, enum.Enum)


def is_scalar(value: object) -> bool:
    return isinstance(value, int) or is_traced_scalar(value)


def is_numeric(value: object) -> bool:
    return isinstance(value, WEAK_TYPES) or is_traced_scalar(value) or is_array(value)


def can_stack(value: object) -> bool:
    return isinstance(value, _STACKABLE)


def is_plain_data(value: object) -> bool:
    """Whether the value is an atom, a number or an array, and so hides no other object."""
    return type(value) in ATOMS or is_traced_scalar(value) or is_array(value)


def jax_type(leaf: Any) -> Any:
    """The shape, dtype and weak type that JAX gives a leaf, or None if JAX would refuse it."""
    try:
        return jax.typeof(leaf)
    except (TypeError, OverflowError, ValueError):
        return leaf if isinstance(leaf, jax.ShapeDtypeStruct) else None


def epsilon(dtype: Any) -> float:
    """The relative spacing of an inexact dtype's numbers. NumPy's `finfo` lacks bfloat16."""
    return float(jax.numpy.finfo(dtype).eps)  # type: ignore[no-untyped-call]


def is_inexact(value: Any) -> bool:
    """Whether the value is a float or a complex number, or an array of those."""
    dtype = getattr(value, "dtype", type(value)) if is_numeric(value) else bool
    return bool(jax.numpy.issubdtype(dtype, np.inexact))


def has_inexact_dtype(typed: Any) -> bool:
    """Unlike `is_inexact`, this also takes the types in a jaxpr, which are not values."""
    return bool(jax.numpy.issubdtype(typed.dtype, np.inexact))


def unshared(leaf: Any) -> Any:
    """The leaf, or a copy if it is a NumPy array, which other code could edit in place."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def host_array(leaf: Any) -> np.ndarray[Any, Any]:
    """The leaf's numbers as a NumPy array, also if it is a random key."""
    if isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    return np.asarray(leaf)
