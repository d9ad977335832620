"""`==` and `hash` for dataclasses whose fields hold arrays.

The generated `==` would raise on an array, and the generated hash too. These compare arrays by
value, and hash without reading them, so that equal instances still have equal hashes.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from sapwood import _compat
from sapwood._declare.dataclass.methods import dataclass_rules
from sapwood._rules import meanings
from sapwood._rules.leaves import host_array, is_array, is_numeric
from sapwood._stable import stable


def _equal_arrays(first: Any, second: Any) -> bool:
    if not (is_numeric(first) and is_numeric(second)) or np.shape(first) != np.shape(second):
        return False
    if not meanings.are_alike(first, second):
        return False
    if isinstance(first, _compat.Tracer) or isinstance(second, _compat.Tracer):
        return bool((first == second).all())  # Under `jit`, JAX explains why this has no answer.
    both_typed = hasattr(first, "dtype") and hasattr(second, "dtype")
    if both_typed and len({_canonical(first.dtype), _canonical(second.dtype)}) > 1:
        return False
    mask = meanings.mask_of(first)
    first, second = (host_array(x) if hasattr(x, "dtype") else x for x in (first, second))
    same = (first == second) | ((first != first) & (second != second))
    return bool(np.all(same if mask is None else same | mask))


def _canonical(dtype: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype) if isinstance(dtype, np.dtype) else dtype


def equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if is_array(first) or is_array(second):
        return _equal_arrays(first, second)
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(equal(first[k], second[k]) for k in first)
    if any(isinstance(first, cls) and isinstance(second, cls) for cls in (tuple, list)):
        return len(first) == len(second) and all(map(equal, first, second))
    return bool(first == second)


def _compared(obj: object, for_hash: bool) -> dict[str, Any]:
    rules = dataclass_rules(type(obj))
    return {
        name: getattr(obj, name, dataclasses.MISSING)
        for name in rules.kept_names
        if rules.fields[name].compare and not (for_hash and rules.fields[name].hash is False)
    }


@stable("equals")
def equals(self: Any, other: object) -> Any:
    if type(other) is not type(self):
        return NotImplemented
    return equal(_compared(self, False), _compared(other, False))


def _hashable(value: Any) -> object:
    """This reads no array. A number can equal a 0-d array, so its value cannot count either."""
    if isinstance(value, _compat.Tracer):
        return id(value)  # A cache must not take it for a number, whose result has no gradient.
    if is_numeric(value):
        shape = np.shape(value)
        return (shape, getattr(value.dtype, "kind", None)) if shape else ()
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    return tuple(map(_hashable, value)) if isinstance(value, tuple | list) else value


@stable("hash")
def hash_of(self: Any) -> int:
    statics, compared = dataclass_rules(type(self)).static_names, _compared(self, True).items()
    return hash(tuple(value if name in statics else _hashable(value) for name, value in compared))
