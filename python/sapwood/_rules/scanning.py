"""Says what kinds of thing a value holds, as far as the split cares.

`scan` looks through a value's containers and gives `Holds` bits, from which `split` decides. The
native core scans the common types itself. For any other type it asks `category_of` once, and calls
`scan` for each value only if the type does not settle the answer.
"""

import enum
import functools
import types
from typing import Any, Final

import jax
import jax.export
import numpy as np

from sapwood import _compat
from sapwood._rules import classes, contents, cycles, introspection, leaves, meanings

_COMPARED_BY_IDENTITY = (type, types.FunctionType, types.ModuleType, enum.Enum, leaves.Interned)


class TypeCategory(enum.Enum):
    """What is true of all of a type's values. `csrc/rules.h` has the same numbers.

    Someone may yet register a static type with JAX, so a backend asks JAX before it relies on that.
    """

    UNCACHEABLE = 0  # JAX may learn of this type later, so look at each value afresh.
    ARRAY = 1
    NUMPY_SCALAR = 2
    NODE = 3
    STATIC_BY_IDENTITY = 4  # A value is equal only to itself.
    STATIC_BY_VALUE = 5  # A value is immutable, and C code compares it.


class Holds:
    """The bits of what `scan` finds. `None` sets none. `csrc/rules.h` has the same numbers."""

    TRACED: Final = 1  # It holds a float, an array or a node.
    UNREGISTERED: Final = 2  # It holds an instance of a class that could be registered.
    INT: Final = 4
    OTHER: Final = 8
    SUSPECT: Final = 16  # It holds an array with a unit or a mask, or a dict keyed by parts.


def _is_node(value: object) -> bool:
    if not _compat.is_node(value):
        return False
    classes.await_registration()
    return True


def category_of(value: object) -> TypeCategory:
    cls = type(value)
    if cls in classes.registered:
        return TypeCategory.NODE
    if contents.is_container(value):
        return TypeCategory.UNCACHEABLE
    if _is_node(value):
        return TypeCategory.NODE
    if issubclass(cls, _COMPARED_BY_IDENTITY) or cls is object:
        return TypeCategory.STATIC_BY_IDENTITY
    if not introspection.is_library_class(cls) or meanings.meaning_of(value):
        return TypeCategory.UNCACHEABLE
    if leaves.is_array(value) or cls is jax.ShapeDtypeStruct:
        return TypeCategory.ARRAY
    if leaves.is_numpy_scalar(value):
        return TypeCategory.NUMPY_SCALAR
    if isinstance(value, np.dtype | types.BuiltinFunctionType):
        return TypeCategory.STATIC_BY_VALUE
    wraps_a_function = callable(value) and not isinstance(value, functools.partial)
    if wraps_a_function and introspection.compares_by_identity(cls):
        return TypeCategory.STATIC_BY_IDENTITY
    return TypeCategory.UNCACHEABLE


def scan(value: Any, depth: int = 0, scanned: set[int] | None = None) -> int:
    """The `Holds` bits of a value, but for those of the containers that `scanned` has by id."""
    cls = type(value)
    if cls is float or cls in classes.registered:
        return Holds.TRACED
    if cls in leaves.ATOMS:
        return 0 if value is None else Holds.INT if cls is int else Holds.OTHER
    items = contents.container_items(value)
    if items is not None:
        if depth > cycles.MAX_DEPTH:
            raise cycles.TooDeep
        if scanned is None:
            scanned = set()
        elif id(value) in scanned:
            return 0
        holds = Holds.SUSPECT if cls in contents.DICTS and contents.parts_as_keys(value) else 0
        for item in tuple(items):  # Another thread might edit the container.
            holds |= scan(item, depth + 1, scanned)
        scanned.add(id(value))
        return holds
    if meanings.meaning_of(value):
        return Holds.TRACED | Holds.SUSPECT
    if leaves.is_plain_data(value) or cls is jax.ShapeDtypeStruct or _is_node(value):
        return Holds.TRACED
    # JAX also has types for some settings: strings, ints, symbolic sizes and `jnp.float32` itself.
    if _compat.has_jax_type(cls) and not isinstance(value, int | str | type | enum.Enum):
        return Holds.OTHER if jax.export.is_symbolic_dim(value) else Holds.TRACED
    return Holds.UNREGISTERED if classes.can_register(cls) else Holds.OTHER


def holds_parameters(value: object) -> bool:
    return bool(scan(value) & Holds.TRACED)
