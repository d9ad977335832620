"""The one walk over raw values, and the answers to "what is inside this value?" that it takes.

There are several answers, because callers look for different things:

    container_items      the items of a tuple, list or dict, where parameters may hide
    possible_children    whatever JAX might walk into, for walks that must not use the backend
    compared_contents    whatever decides if two static values are the same
    captured_by          whatever a function will go on reading after a transform

To see a tree with its paths, as the backend really splits it, use a `Cursor` from `_paths`.
"""

import collections
import dataclasses
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from sapwood import _compat
from sapwood._rules import classes, introspection, leaves

_Item = TypeVar("_Item")

DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_MAPPINGS = (dict, types.MappingProxyType, collections.ChainMap)
_COLLECTIONS = (tuple, list, set, frozenset, collections.deque)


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
