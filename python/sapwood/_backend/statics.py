"""What it means for two static values to be the same, and which values are refused."""

import collections
import copy
import dataclasses
import functools
import math
import types
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from sapwood import _compat
from sapwood._backend import captures, classes, settled, values
from sapwood._backend.interface import MAX_DEPTH, Found, Kind
from sapwood._errors import SapwoodWarning, StaticValueError, type_name
from sapwood._steps import attribute

_MAPPINGS = (dict, types.MappingProxyType, collections.ChainMap)
_COLLECTIONS = (tuple, list, set, frozenset, collections.deque)
_warned: set[tuple[type, object]] = set()


class _Same:
    """Compares by identity, and keeps the address from being reused."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value) >> 4

    def __eq__(self, other: object) -> bool:
        return type(other) is _Same and self.value is other.value


class _Equal(_Same):
    """Compares with the value's own `__eq__`, which sees only values of its type."""

    __slots__ = ("hash",)

    def __init__(self, value: object) -> None:
        self.value, self.hash = value, hash(value)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        if type(other) is not _Equal or type(other.value) is not type(self.value):
            return False
        return self.value is other.value or bool(self.value == other.value)


def _float_key(number: Any) -> object:
    return "nan" if number != number else (number, math.copysign(1.0, number))


class _Keyer:
    """Makes the key of one attribute's value."""

    def __init__(self, owner: object, cls: type, name: object) -> None:
        self.owner, self.cls, self.name = owner, cls, name
        self.open: list[int] = []

    def refuse(self, found: str, fix: str) -> StaticValueError:
        return StaticValueError(
            f"{attribute(self.cls, self.name)} is static, but holds {found}. {fix}"
        )

    def refuse_owner(self) -> StaticValueError:
        return self.refuse(
            f"a method, closure or other reference that leads back to its own "
            f"{self.cls.__name__}, to a part of it or to the model around it",
            "After a transform it would still read the old values, and gradients would be wrong. "
            "Store a plain function that takes the instance, or make the attribute transient. "
            "For a class with no parameters of your fit, use register_model(opaque=...).",
        )

    def key(self, value: Any, strict: bool, depth: int) -> tuple[Any, ...]:
        cls = type(value)
        if cls in values.ATOMS:
            return cls, value
        if cls is float:
            return cls, _float_key(value)
        if cls is complex:
            return cls, _float_key(value.real), _float_key(value.imag)
        if depth > MAX_DEPTH:
            raise values.TooDeep
        if values.is_plain_tuple(value) or (not strict and cls in (list, dict)):
            return cls, self.contents(value, strict, depth)
        if value is self.owner:
            raise self.refuse_owner()
        return settled.recall(value) or settled.remember(
            value, lambda: self.new_key(value, strict, depth)
        )

    def new_key(self, value: Any, strict: bool, depth: int) -> tuple[Any, ...]:
        if values.is_array(value):
            found = "a traced value" if isinstance(value, _compat.Tracer) else "an array"
            raise self.refuse(
                f"{found} ({type_name(value)})",
                "Arrays are data: let the attribute be traced, or store a tuple of Python numbers. "
                "For a function that carries arrays, use jax.tree_util.Partial.",
            )
        if id(value) in self.open:
            return (_Same(value),)
        self.open.append(id(value))
        try:
            return self.object_key(value, strict, depth)
        finally:
            self.open.pop()

    def object_key(self, value: Any, strict: bool, depth: int) -> tuple[Any, ...]:
        cls = type(value)
        if captures.leads_back(value, self.owner):
            raise self.refuse_owner()
        if values.kind_of(value) is Kind.IDENTITY:
            return (_Same(value),)
        if cls is types.MethodType:
            return cls, _Same(value.__func__), self.receiver_key(value.__self__, depth)
        if cls is functools.partial:
            return cls, self.key((value.func, value.args, value.keywords), False, depth + 1)
        if isinstance(value, float | np.floating):
            return cls, _float_key(value)
        if isinstance(value, complex | np.complexfloating):
            return cls, _float_key(value.real), _float_key(value.imag)
        # Contents first: an array inside is the likeliest reason for being unhashable.
        inside = None if values.Newcomers.is_opaque(cls) else self.contents(value, False, depth)
        hashable = values.is_hashable(value)
        if strict and not hashable:
            raise self.refuse(
                f"a {type_name(value)}, which is not hashable",
                "Use a tuple, a frozenset or another hashable value, or let the field be traced.",
            )
        if inside is not None and _is_only_its_contents(value, hashable):
            return cls, inside
        return cls, _Equal(value) if hashable else _Same(value), inside

    def receiver_key(self, receiver: object, depth: int) -> object:
        if type(receiver) not in values.declared:
            return _Same(receiver)
        if values.scan(captures.traced_values(receiver), False) & Found.TRACED:
            raise self.refuse(
                f"a method of a {type_name(receiver)} that has parameters",
                "Gradients would not reach them. Store that part itself, or "
                f"jax.tree_util.Partial({type_name(receiver)}.method, part), as a traced value.",
            )
        return self.key(receiver, False, depth + 1)

    def contents(self, value: Any, strict: bool, depth: int) -> object:
        """The key of what a container or record holds; None for any other object."""
        parts = _parts(value)
        if parts is None:
            return None
        parts = tuple(parts)
        keys = [self.key(part, strict, depth + 1) for part in parts]
        if not _compat.is_node(value):
            self.warn_if_hiding(value, parts)
        return frozenset(keys) if isinstance(value, set | frozenset) else tuple(keys)

    def warn_if_hiding(self, holder: object, parts: tuple[Any, ...]) -> None:
        """Parameters must not turn static unnoticed, just because JAX cannot see into a holder."""
        site, spec = (self.cls, self.name), values.declared.get(self.cls)
        if spec is None or site in _warned or not spec.may_be_child(self.name):
            return
        if values.scan(parts, False) & (Found.TRACED | Found.UNSEEN):
            warnings.warn(
                f"{attribute(*site)} holds a {type_name(holder)} with floats or parts of a model "
                "in it. JAX cannot look inside, so they are constants, and get no gradient. Use a "
                "dict, a list or a sapwood.dataclass; or, if they are meant to be constants, "
                f"register_model(static={attribute(*site)!r}).",
                SapwoodWarning,
                stacklevel=1,  # how far up the user's code is depends on the transform
            )
            _warned.add(site)


def _parts(value: Any) -> Iterable[Any] | None:
    """What is inside an object whose inside is no secret."""
    cls = type(value)
    if cls in values.declared:
        return values.declared[cls].kept(value).items()
    if isinstance(value, _MAPPINGS):
        parts = [part for item in value.items() for part in item]
        return [getattr(value, "default_factory", None), *parts]
    if isinstance(value, _COLLECTIONS):
        return value
    if dataclasses.is_dataclass(value):
        return classes.uncached_attributes(value).items()
    if cls is types.SimpleNamespace or _is_slotted_record(cls):
        return classes.stored_attributes(value).items()
    flat = _compat.flatten_one_level(value)
    return None if flat is None else flat[0]


def _is_slotted_record(cls: type) -> bool:
    """A user's class with only slots, unless it says itself which instances are the same."""
    if classes.dict_descriptor(cls) or classes.is_library_class(cls):
        return False
    is_generated = hasattr(cls, "__attrs_attrs__") or classes.find_in_mro(cls, "__hash__") is None
    return bool(classes.slot_descriptors(cls)) and (
        is_generated or classes.compares_by_identity(cls)
    )


def _is_only_its_contents(value: Any, hashable: bool) -> bool:
    """Whether any object with the same contents may stand in: it is immutable, or is copied."""
    if type(value) in (set, frozenset) or values.container_items(value) is not None:
        return True
    return hashable and settled.is_frozen_record(type(value))


_NO_OWNER = object()


def static_key(
    value: Any, strict: bool, cls: type, name: object, owner: object = _NO_OWNER, depth: int = 0
) -> tuple[Any, ...]:
    """A hashable key that is equal exactly when the values are the same to a compiled function."""
    return settled.recall(value) or _Keyer(owner, cls, name).key(value, strict, depth)


def same_static(first: object, second: object) -> bool:
    """Whether both can be static, and are the same there."""
    try:
        return static_key(first, False, object, "") == static_key(second, False, object, "")
    except (StaticValueError, values.TooDeep):
        return False


def snapshot(value: Any, depth: int = 0) -> Any:
    """A copy that later edits of lists, dicts and sets cannot reach; `value` if it has none."""
    cls = type(value)
    if cls is set:
        return set(value)
    items = values.container_items(value)
    if items is None:
        return value
    if depth > MAX_DEPTH:
        raise values.TooDeep
    copies = [snapshot(item, depth + 1) for item in tuple(items)]
    if cls is list:
        return copies
    if isinstance(value, dict):
        twin = copy.copy(value)
        twin.update(zip(value, copies, strict=True))
        return twin
    unchanged = all(new is old for new, old in zip(copies, value, strict=True))
    return value if unchanged else tuple.__new__(cls, copies)
