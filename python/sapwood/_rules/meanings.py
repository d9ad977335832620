"""Recognises arrays that mean more than their numbers: a unit, a mask, or a matrix's algebra.

JAX and NumPy's own joining functions keep only the numbers. So sapwood's tools keep such an array
whole or refuse it, and flatten refuses one that is on its way into JAX.
"""

from typing import Any, NamedTuple

import numpy as np

from sapwood._errors import LeafError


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


def loss(value: object, where: str, by: str) -> str | None:
    """A message that says what `by` would lose of the value, or None if it would lose nothing."""
    meaning = meaning_of(value)
    return meaning and f"{where} has {meaning.words}, which {by} cannot keep. {meaning.fix}"


def are_alike(first: object, second: object) -> bool:
    """Whether two values' numbers mean the same. A mask that hides nothing is as good as none."""
    masks = [False if (mask := mask_of(each)) is None else mask for each in (first, second)]
    if any(map(np.any, masks)) and not np.array_equal(masks[0], masks[1]):
        return False
    units = unit_of(first), unit_of(second)
    has_both = units[0] is not None and units[1] is not None
    same_units = bool(units[0] == units[1]) if has_both else units[0] is units[1]
    return same_units and isinstance(first, np.matrix) == isinstance(second, np.matrix)


def would_lose(value: Any) -> bool:
    """Whether the bare numbers would mean something else."""
    return is_array_subclass(value) and not are_alike(value, np.asarray(value))


def require_bare(value: object, where: str, by: str, other_fix: str = "") -> None:
    if would_lose(value):
        raise LeafError(f"{loss(value, where, by)} {other_fix}".rstrip())
