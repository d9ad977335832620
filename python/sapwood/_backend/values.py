"""Which values are traced. The native core asks here about every type that it does not know."""

import collections
import enum
import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import jax
import numpy as np

from sapwood import _compat
from sapwood._backend.classes import compares_by_identity, is_library_class
from sapwood._backend.interface import MAX_DEPTH, Aux, Found, Kind
from sapwood._errors import StructureError


class Interned:
    """Base of sapwood's own static values of which equal ones are the same object."""


class Declared(Protocol):
    """What the backend's policy needs to know of a registered class."""

    def kept(self, obj: Any, /) -> dict[Any, Any]:
        """The stored attributes that a rebuild keeps."""

    def possible_children(self, obj: Any, /) -> dict[Any, Any]:
        """Those of them that are not declared static."""

    def may_be_child(self, name: Any, /) -> bool: ...
    def reduce_aux(self, aux: Aux, /) -> Any: ...


class Newcomers:
    """What to do on meeting an unknown class. The layer above fills these in."""

    can_register: Callable[[type], bool]
    register: Callable[[type], object]
    is_opaque: Callable[[type], bool]


class TooDeep(StructureError):
    """Containers nest past MAX_DEPTH. A caller that knows whose they are words a better error."""

    def __str__(self) -> str:
        return f"A value contains itself, or is nested more than {MAX_DEPTH} levels deep."


declared: dict[type, Declared] = {}
registration_lock = threading.RLock()


def await_registration() -> None:
    """JAX learns of a class before the backend does. Wait if another thread is between the two."""
    with registration_lock:
        pass


def _is_node(value: object) -> bool:
    if not _compat.is_node(value):
        return False
    await_registration()
    return True


ATOMS = frozenset({type(None), bool, int, str, bytes})
_COMPARED_BY_IDENTITY = (type, types.FunctionType, types.ModuleType, enum.Enum, Interned)
DICTS = (dict, collections.OrderedDict, collections.defaultdict)


def forget_with(obj: object, *tables: dict[int, Any]) -> weakref.ref[Any]:
    """While the result is kept, the tables lose `id(obj)` before that address can be reused."""
    address = id(obj)

    def forget(_: object) -> None:
        for table in tables:
            table.pop(address, None)

    return weakref.ref(obj, forget)


def is_array(value: object) -> bool:
    return isinstance(value, _compat.ARRAY_TYPES)


def is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def is_plain_tuple(value: object) -> bool:
    """A tuple or a namedtuple."""
    return isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_fields"))


def container_items(value: Any) -> Iterable[Any] | None:
    """The items of a container that JAX looks into by default; otherwise None."""
    cls = type(value)
    if cls is list or is_plain_tuple(value):
        return value  # type: ignore[no-any-return]
    return value.values() if cls in DICTS else None


def kind_of(value: object) -> Kind:
    """What holds for every instance of the value's type, now and later."""
    cls = type(value)
    if cls in declared:
        return Kind.NODE
    if container_items(value) is not None:
        return Kind.ASK
    if _is_node(value):
        return Kind.NODE
    if issubclass(cls, _COMPARED_BY_IDENTITY) or cls is object:
        return Kind.IDENTITY
    if not is_library_class(cls):
        return Kind.ASK
    if is_array(value) or cls is jax.ShapeDtypeStruct:
        return Kind.ARRAY
    if isinstance(value, np.number | np.bool_) or _is_extended_number(value):
        return Kind.NUMBER
    if isinstance(value, np.dtype | types.BuiltinFunctionType):
        return Kind.VALUE
    wraps_a_function = callable(value) and not isinstance(value, functools.partial)
    return Kind.IDENTITY if wraps_a_function and compares_by_identity(cls) else Kind.ASK


def _is_extended_number(value: object) -> bool:
    return isinstance(value, np.generic) and type(value).__module__ == "ml_dtypes"


def is_number(value: object) -> bool:
    """Whether the value is a float, a complex or a NumPy number."""
    numeric = isinstance(value, float | complex | np.number | np.bool_)
    return (numeric or _is_extended_number(value)) and not isinstance(value, enum.Enum)


def scan(value: Any, register: bool, depth: int = 0) -> int:
    """The `Found` bits of a value. With `register`, new classes in it become nodes."""
    cls = type(value)
    if cls is float or cls in declared:
        return Found.TRACED
    if cls in ATOMS:
        return 0 if value is None else Found.INT if cls is int else Found.OTHER
    items = container_items(value)
    if items is not None:
        if depth > MAX_DEPTH:
            raise TooDeep
        found = 0
        for item in tuple(items):
            found |= scan(item, register, depth + 1)
        return found
    if is_array(value) or is_number(value) or cls is jax.ShapeDtypeStruct or _is_node(value):
        return Found.TRACED
    if not Newcomers.can_register(cls):
        return Found.OTHER
    if not register:
        return Found.UNSEEN
    Newcomers.register(cls)
    return Found.TRACED
