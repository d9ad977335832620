"""The one walk over raw values, and the answers to "what is inside this value?" that it takes.

There are several answers, because callers look for different things:

    container_items      the items of a tuple, list or dict, where parameters may hide
    possible_children    whatever JAX might walk into, for walks that must not use the backend
    compared_contents    whatever decides if two static values are the same
    captured_by          whatever a function will go on reading after a transform

`scan` sums up what a value's containers hold as `Holds` bits, from which `split` decides. The
native core scans the common types itself. For any other type it asks `category_of` once, and calls
`scan` for each value only if the type does not settle the answer.

To see a tree with its paths, as the backend really splits it, use a `Cursor` from `_paths`.
"""

import collections
import dataclasses
import enum
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, TypeVar

import jax
import jax.export
import numpy as np

from sapwood import _compat
from sapwood._errors import StructureError
from sapwood._rules import classes, introspection, leaves

_Item = TypeVar("_Item")

DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_MAPPINGS = (dict, types.MappingProxyType, collections.ChainMap)
_COLLECTIONS = (tuple, list, set, frozenset, collections.deque)


MAX_DEPTH: Final = 200
"""sapwood's own walks accept this many levels of nesting. Real models have about ten."""

_COMPARED_BY_IDENTITY = (type, types.FunctionType, types.ModuleType, enum.Enum, leaves.Interned)


def walk(root: _Item, inside: Callable[[_Item], Iterable[_Item] | None]) -> Iterator[_Item]:
    """`root` and all that `inside` leads to from it, depth first and in order.

    Each object is opened once, so a cycle or a shared part does no harm. What has nothing inside
    is given at each place that it has.
    """
    opened: dict[int, _Item] = {}  # It keeps the objects alive, so that their ids are not reused.
    pending = [root]
    while pending:
        item = pending.pop()
        if id(item) not in opened:
            yield item
            if (items := inside(item)) is not None:
                opened[id(item)] = item
                pending += reversed(tuple(items))


def is_plain_tuple(value: object) -> bool:
    """Whether the value is a tuple or a namedtuple. JAX takes any other subclass for a leaf."""
    return isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_fields"))


def container_items(value: Any) -> Iterable[Any] | None:
    """The items of a container that JAX opens by default, or None for any other value."""
    cls = type(value)
    if cls is list or is_plain_tuple(value):
        return value  # type: ignore[no-any-return]
    return value.values() if cls in DICTS else None


def is_container(value: object) -> bool:
    return container_items(value) is not None


def with_items(container: Any, items: Iterable[Any]) -> Any:
    """A new container like this one, which has these values for its `container_items`."""
    if isinstance(container, dict):
        new = container.copy()
        new.update(zip(container, items, strict=True))
        return new
    return list(items) if type(container) is list else tuple.__new__(type(container), items)


def innermost_items(value: object) -> Iterator[Any]:
    """Whatever is left once all containers have been opened."""
    return itertools.filterfalse(is_container, walk(value, container_items))


def parts_as_keys(keys: Iterable[Any]) -> list[Any]:
    """Those keys of a dict, or members of a set, that are parts or tuples with parts in them."""
    if leaves.ATOMS.issuperset(map(type, keys)):
        return []
    return [item for key in tuple(keys) for item in innermost_items(key) if classes.is_part(item)]


def everything_below(value: object) -> Iterator[Any]:
    """The value and all that JAX might reach from it."""

    def inside(item: object) -> list[Any] | None:
        return None if leaves.is_plain_data(item) else [x for _, x in possible_children(item)]

    return walk(value, inside)


def possible_children(value: Any) -> Iterable[tuple[Any, Any]]:
    """Each value that JAX might walk into, with its name, its index or JAX's key for it.

    A registered instance is read directly, so this is safe while a flatten is failing. A dict
    keeps its own order, so its keys need not be sortable.
    """
    cls = type(value)
    if cls in classes.registered:
        return classes.rules_of(cls).possible_children(value).items()
    if cls in DICTS:
        return tuple(value.items())
    if cls in (tuple, list):
        return enumerate(value)
    flat = _compat.flatten_one_level_with_keys(value)
    return flat[0] if flat else ()


def compared_contents(value: Any) -> Iterable[Any] | None:
    """All that a static value holds, names and keys too, or None if that is its own secret."""
    cls = type(value)
    if cls in classes.registered:
        return classes.rules_of(cls).kept(value).items()
    if isinstance(value, _MAPPINGS):
        return [getattr(value, "default_factory", None), *(x for at in value.items() for x in at)]
    if isinstance(value, _COLLECTIONS):
        return value
    if dataclasses.is_dataclass(value):
        return introspection.uncached_attributes(value).items()
    if cls is types.SimpleNamespace or _is_only_slots(cls):
        return introspection.stored_attributes(value).items()
    flat = _compat.flatten_one_level(value)
    return None if flat is None else flat[0]


def _is_only_slots(cls: type) -> bool:
    """Whether this is a user's class with only slots, and with no equality written by hand."""
    if introspection.dict_descriptor(cls) or introspection.is_library_class(cls):
        return False
    return bool(introspection.slot_descriptors(cls)) and (
        hasattr(cls, "__attrs_attrs__")
        or hasattr(cls, "__struct_fields__")  # This is a Struct of msgspec's.
        or introspection.find_in_mro(cls, "__hash__") is None
        or introspection.compares_by_identity(cls)
    )


def captured_by(value: Any) -> Iterable[object]:
    """What a function, method, partial, wrapper or weak reference refers to."""
    cls = type(value)
    if cls is types.FunctionType:
        cells = map(_cell_contents, value.__closure__ or ())
        return *cells, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
    if cls is types.MethodType:
        return value.__self__, value.__func__
    if cls in (types.BuiltinMethodType, types.MethodWrapperType):
        return (value.__self__,)
    if cls in weakref.ProxyTypes:
        return (getattr(value.__repr__, "__self__", None),)
    if issubclass(cls, weakref.ref):
        return (value(),)
    if issubclass(cls, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if callable(value) and not issubclass(cls, type) and introspection.is_library_class(cls):
        return (getattr(value, "__wrapped__", None),)  # This finds `jit`, `lru_cache` and so on.
    return ()


def _cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # An empty cell may yet hold anything, and so may a list.
        return []


class TooDeep(StructureError):
    """Containers nest past MAX_DEPTH. A caller that knows whose they are words a better error."""

    def __str__(self) -> str:
        return f"A value contains itself, or is nested more than {MAX_DEPTH} levels deep."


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
    if is_container(value):
        return TypeCategory.UNCACHEABLE
    if _is_node(value):
        return TypeCategory.NODE
    if issubclass(cls, _COMPARED_BY_IDENTITY) or cls is object:
        return TypeCategory.STATIC_BY_IDENTITY
    if not introspection.is_library_class(cls) or leaves.meaning_of(value):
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
    items = container_items(value)
    if items is not None:
        if depth > MAX_DEPTH:
            raise TooDeep
        if scanned is None:
            scanned = set()
        elif id(value) in scanned:
            return 0
        holds = Holds.SUSPECT if cls in DICTS and parts_as_keys(value) else 0
        for item in tuple(items):  # Another thread might edit the container.
            holds |= scan(item, depth + 1, scanned)
        scanned.add(id(value))
        return holds
    if leaves.meaning_of(value):
        return Holds.TRACED | Holds.SUSPECT
    if leaves.is_plain_data(value) or cls is jax.ShapeDtypeStruct or _is_node(value):
        return Holds.TRACED
    # JAX also has types for some settings: strings, ints, symbolic sizes and `jnp.float32` itself.
    if _compat.has_jax_type(cls) and not isinstance(value, int | str | type | enum.Enum):
        return Holds.OTHER if jax.export.is_symbolic_dim(value) else Holds.TRACED
    return Holds.UNREGISTERED if classes.can_register(cls) else Holds.OTHER


def holds_parameters(value: object) -> bool:
    return bool(scan(value) & Holds.TRACED)
