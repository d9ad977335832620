"""Answers "is this a number?" and "is it more than its numbers?" for the whole package.

`_sort_of` puts every value into one sort. Callers mean different things by a number, so each of
the questions about numbers names the sorts that it accepts.

An array may also have a *meaning*: a unit, a mask, or a matrix's algebra. JAX and NumPy's joining
functions keep only the numbers, so sapwood's tools keep such an array whole or refuse it.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from sapwood import _compat
from sapwood._errors import LeafError

NON_FLOAT_ATOMS = frozenset({type(None), bool, int, str, bytes})
"""Two of one type are interchangeable exactly if `==` says so, unlike 0.0 and -0.0, or NaNs."""

ATOMS = NON_FLOAT_ATOMS | {float}
"""Immutable values with nothing inside them, whose hash and `==` run no user's code."""

WEAK_TYPES = (float, int, complex)
"""JAX lets the other operand of these Python numbers choose the dtype."""


# The sorts are bits, and no enum, since they are tested for each leaf of a model.
_OTHER = 1
_TEXT = 2  # This is None, a string or bytes.
_HOST_SCALAR = 4  # This is exactly a Python or NumPy number, bools and bfloat16 included.
_FLOAT_SUBCLASS = 8  # It may carry more than its number, such as a unit.
_INT_SUBCLASS = 16
_FLOAT_CHOICE = 32  # An enum's member names a choice, even if it is a float.
_NUMPY_VALUE = 64  # This is a scalar of NumPy's that is no number, such as a date.
_ARRAY = 128
_ARRAY_REFERENCE = 256

_NUMBERS = (float, complex, np.number, np.bool_)
_sorts: dict[type, int] = dict.fromkeys(NON_FLOAT_ATOMS, _TEXT)
"""Users' classes are not listed, since that would keep them alive."""
_sorts |= dict.fromkeys((*WEAK_TYPES, bool), _HOST_SCALAR)
_sorts |= dict.fromkeys((tuple, list, dict), _OTHER)


class Interned:
    """The base of sapwood's own static values, of which equal ones are the same object."""


class Snapshot:
    """The base of sapwood's own nodes that never change, and so may be static, by identity."""


LEAF_TYPES = (*WEAK_TYPES, str, bytes, enum.Enum, np.generic, Interned, *_compat.ARRAY_TYPES)
"""Nobody expects JAX to look inside these, or inside their subclasses."""


def _sort_of(value: object) -> int:
    package = str(type(value).__module__).partition(".")[0]
    if isinstance(value, _compat.ARRAY_TYPES):
        sort = _ARRAY_REFERENCE if type(value) in _compat.REF_TYPES else _ARRAY
    elif isinstance(value, np.generic) and package in ("numpy", "ml_dtypes"):
        is_number = package == "ml_dtypes" or isinstance(value, _NUMBERS)
        sort = _HOST_SCALAR if is_number else _NUMPY_VALUE
    elif isinstance(value, _NUMBERS):
        sort = _FLOAT_CHOICE if isinstance(value, enum.Enum) else _FLOAT_SUBCLASS
    else:
        sort = _INT_SUBCLASS if isinstance(value, int) else _OTHER
    if package in ("numpy", "ml_dtypes", "jax", "jaxlib"):
        _sorts[type(value)] = sort
    return sort


def _question(sorts: int) -> Callable[[object], bool]:
    return lambda value: (_sorts.get(type(value)) or _sort_of(value)) & sorts != 0


_SCALARS = _HOST_SCALAR | _FLOAT_SUBCLASS | _INT_SUBCLASS
_ARRAYS = _ARRAY | _ARRAY_REFERENCE

is_array = _question(_ARRAYS)
is_host_scalar = _question(_HOST_SCALAR)
"""Whether the value is nothing but its number, so that it is safe to copy into a buffer."""
is_scalar = _question(_SCALARS)
is_numeric = _question(_SCALARS | _FLOAT_CHOICE | _ARRAYS)
"""Whether `==` compares the value as numbers."""
can_stack = _question(_SCALARS | _FLOAT_CHOICE | _NUMPY_VALUE | _ARRAY)
is_plain_data = _question(_TEXT | _HOST_SCALAR | _FLOAT_SUBCLASS | _ARRAYS)
"""Whether the value is an atom, a number or an array, and so hides no other object."""


def is_numpy_scalar(value: object) -> bool:
    return isinstance(value, np.generic) and is_host_scalar(value)


def is_abstract(value: object) -> bool:
    """Whether the value only describes an array, as the leaves that `eval_shape` gives do."""
    return isinstance(value, jax.ShapeDtypeStruct | jax.core.ShapedArray)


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


class Meaning(NamedTuple):
    words: str  # What the array has, as in "it has the unit km".
    fix: str


def is_array_subclass(value: object) -> bool:
    return isinstance(value, np.ndarray) and type(value) is not np.ndarray


def unit_of(value: Any) -> Any:
    """astropy calls it `unit`, and unyt `units`. A record array's column of that name is none."""
    if not is_array_subclass(value):
        return None
    units = (getattr(value, name, None) for name in ("unit", "units"))
    return next((unit for unit in units if unit is not None and np.ndim(unit) == 0), None)


def mask_of(value: Any) -> np.ndarray[Any, Any] | None:
    """An entry for each of the array's own, or None if the array cannot have a mask."""
    if not is_array_subclass(value) or not hasattr(type(value), "mask"):
        return None
    return np.broadcast_to(value.mask, value.shape)


def meaning_of(value: object) -> Meaning | None:
    if not is_array_subclass(value):
        return None
    if mask_of(value) is not None:
        return Meaning("a mask", "Store array.filled(0) and array.mask as two arrays.")
    if (unit := unit_of(value)) is not None:
        return Meaning(f"the unit {unit}", f"Store bare numbers, as from .to_value({str(unit)!r}).")
    if isinstance(value, np.matrix):
        return Meaning("np.matrix's own *", "Store np.asarray(matrix), and multiply with @.")
    return None


def lost_meaning(value: object, where: str, by: str) -> str | None:
    """A message that says what `by` would lose of the value, or None if it would lose nothing."""
    meaning = meaning_of(value)
    return meaning and f"{where} has {meaning.words}, which {by} cannot keep. {meaning.fix}"


def mean_the_same(first: object, second: object) -> bool:
    """Whether two values' numbers mean the same. A mask that hides nothing is as good as none."""
    masks = [False if (mask := mask_of(each)) is None else mask for each in (first, second)]
    if any(map(np.any, masks)) and not np.array_equal(masks[0], masks[1]):
        return False
    units = unit_of(first), unit_of(second)
    has_both = units[0] is not None and units[1] is not None
    same_units = bool(units[0] == units[1]) if has_both else units[0] is units[1]
    return same_units and isinstance(first, np.matrix) == isinstance(second, np.matrix)


def would_lose_meaning(value: Any) -> bool:
    """Whether the bare numbers would mean something else."""
    return is_array_subclass(value) and not mean_the_same(value, np.asarray(value))


def require_bare(value: object, where: str, by: str, other_fix: str = "") -> None:
    if would_lose_meaning(value):
        raise LeafError(f"{lost_meaning(value, where, by)} {other_fix}".rstrip())
