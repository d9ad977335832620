"""Remembers which types are traced whatever their value, so that most values need no scan.

`_rules/scanning.py` gives each type's category. Flatten and unflatten both ask here first.
"""

from sapwood._rules.leaves import ATOMS
from sapwood._rules.scanning import TypeCategory, category_of

_NUMERIC = (TypeCategory.ARRAY, TypeCategory.NUMPY_SCALAR)

traced_types: set[type] = {float}
"""It holds only registered classes and those of NumPy and JAX, which live for ever anyway."""


harmless_types: set[type] = {*ATOMS, complex}
"""A traced field that holds one of these needs no look. They live for ever too."""


def is_plainly_traced(value: object) -> bool:
    """Whether the type alone makes the value traced. False says nothing."""
    cls = type(value)
    if cls not in traced_types and category_of(value) in _NUMERIC:
        traced_types.add(cls)
    return cls in traced_types


def has_instance_dict(cls: type, /) -> bool:
    return cls.__dictoffset__ != 0


def reads_in_place() -> bool:
    return False
