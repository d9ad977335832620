"""Decides when two static values are the same, and refuses those that cannot be static.

`jit` reuses compiled code when the static values are the same, so `==` is not enough: it takes 1
for 1.0, and misses the edit of a list. `static_key` gives a value a key that is equal exactly when
reuse is right. The native core keys atoms and plain containers itself, in `csrc/tokens.h`.
"""

import functools
import math
import operator
import types
from typing import Any

import numpy as np

from sapwood import _compat
from sapwood._errors import SapwoodError, StaticValueError, type_name
from sapwood._rules import (
    classes,
    closures,
    contents,
    cycles,
    introspection,
    key_cache,
    leaves,
    libraries,
    unfolding,
)
from sapwood._rules.scanning import TypeCategory, category_of, holds_parameters
from sapwood._steps import attribute

_FINE_POINTS_DEPTH = 12  # Another library's aux data may contain itself.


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
    """It tells 0.0 from -0.0, and makes all NaNs one."""
    return "nan" if number != number else (number, math.copysign(1.0, number))


class _Keyer:
    """Makes the key of one attribute's value."""

    def __init__(self, owner: object, cls: type, name: object, whole: object) -> None:
        self.owner, self.cls, self.name, self.whole = owner, cls, name, whole
        self.repeats = unfolding.Repeats()
        self.open: list[int] = []  # These objects are being keyed, so meeting one again is a loop.

    def refuse(self, what: str, fix: str) -> StaticValueError:
        return StaticValueError(
            f"{attribute(self.cls, self.name)} is static, but holds {what}. {fix}"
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
        if cls in leaves.NON_FLOAT_ATOMS:
            return cls, value
        if cls is float:
            return cls, _float_key(value)
        if cls is complex:
            return cls, _float_key(value.real), _float_key(value.imag)
        if depth > cycles.MAX_DEPTH:
            raise cycles.TooDeep
        if contents.is_plain_tuple(value) or (not strict and cls in (list, dict)):
            return cls, self.key_of_contents(value, strict, depth)
        if value is self.owner:
            raise self.refuse_owner()
        return key_cache.recall(value) or key_cache.remember(
            value, lambda: self.new_key(value, strict, depth)
        )

    def new_key(self, value: Any, strict: bool, depth: int) -> tuple[Any, ...]:
        if leaves.is_array(value):
            what = "a traced value" if isinstance(value, _compat.Tracer) else "an array"
            raise self.refuse(
                f"{what} ({type_name(value)})",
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
        if closures.leads_back(value, self.owner):
            raise self.refuse_owner()
        if category_of(value) is TypeCategory.STATIC_BY_IDENTITY:
            return (_Same(value),)
        if cls is types.MethodType:
            return cls, _Same(value.__func__), self.receiver_key(value.__self__, depth)
        if cls is functools.partial:
            return cls, self.key((value.func, value.args, value.keywords), False, depth + 1)
        if isinstance(value, float | complex | np.inexact):
            return cls, _float_key(value.real), _float_key(value.imag)
        # The contents come first, since an array inside is the likeliest cause of a failed hash.
        is_opaque = classes.is_opaque(cls, self.cls)
        inside = None if is_opaque else self.key_of_contents(value, False, depth)
        hashable = introspection.is_hashable(value)
        if strict and not hashable:
            raise self.refuse(
                f"a {type_name(value)}, which is not hashable",
                "Use a tuple, a frozenset or another hashable value, or let the field be traced.",
            )
        if inside is not None and _is_only_its_contents(value, hashable):
            return cls, inside
        if is_opaque and not classes.is_named_opaque(cls, self.cls):
            inside = libraries.fingerprint(value)
        return cls, _Equal(value) if hashable else _Same(value), inside

    def receiver_key(self, receiver: object, depth: int) -> object:
        if type(receiver) not in classes.registered:
            return _Same(receiver)
        if holds_parameters([child for _, child in contents.possible_children(receiver)]):
            raise self.refuse(
                f"a method of a {type_name(receiver)} that has parameters",
                "Gradients would not reach them. Store that part itself, or "
                f"jax.tree_util.Partial({type_name(receiver)}.method, part), as a traced value.",
            )
        return self.key(receiver, False, depth + 1)

    def key_of_contents(self, value: Any, strict: bool, depth: int) -> object:
        """This is None for an object whose contents are its own secret."""
        items = contents.compared_contents(value)
        if items is None:
            return None
        items = tuple(items)
        if self.repeats.are_many(value, len(items)):
            unfolding.check_size(self.whole, self.cls, self.name)
        keys = [self.key(item, strict, depth + 1) for item in items]
        return frozenset(keys) if isinstance(value, set | frozenset) else tuple(keys)


def _is_only_its_contents(value: Any, hashable: bool) -> bool:
    """Whether any object with the same contents may stand in: it is immutable, or is copied."""
    if type(value) in (set, frozenset) or contents.is_container(value):
        return True
    return hashable and classes.is_value_class(type(value))


_NO_OWNER = object()


def static_key(
    value: Any, strict: bool, cls: type, name: object, owner: object = _NO_OWNER, depth: int = 0
) -> tuple[Any, ...]:
    """A hashable key that is equal exactly when the values are the same to a compiled function.

    With `strict`, the value must be hashable. `cls` and `name` say which attribute holds it, for
    the sake of messages, and `owner` is the instance to which it must not lead back.
    """
    return key_cache.recall(value) or _Keyer(owner, cls, name, value).key(value, strict, depth)


def key_if_any(value: object) -> tuple[Any, ...] | None:
    """The key of a value that is no attribute of anything, or None if it could not be static."""
    try:
        return static_key(value, False, object, "")
    except SapwoodError:
        return None


def same_static(first: object, second: object) -> bool:
    """Whether both can be static, and are the same there."""
    return (key := key_if_any(first)) is not None and key == key_if_any(second)


def fine_points(value: Any, depth: int = 0) -> object:
    """What may differ between two values that are equal by `==`: their types, and a zero's sign.

    Unlike a key, this takes any value, and never tells two objects apart by their identity.
    """
    cls = type(value)
    if isinstance(value, float | complex | np.inexact):
        return cls, math.copysign(1.0, value.real), math.copysign(1.0, value.imag)
    is_closed = depth > _FINE_POINTS_DEPTH or leaves.is_plain_data(value)
    if is_closed or (items := contents.compared_contents(value)) is None:
        return cls
    if isinstance(value, set | frozenset):
        return cls, frozenset((item, fine_points(item, depth + 1)) for item in items)
    return cls, *(fine_points(item, depth + 1) for item in items)


def snapshot(value: Any, depth: int = 0) -> Any:
    """A copy that later edits of lists, dicts and sets cannot reach; `value` if it has none."""
    if type(value) is set:
        return set(value)
    if (items := contents.container_items(value)) is None:
        return value
    if depth > cycles.MAX_DEPTH:
        raise cycles.TooDeep
    copies = [snapshot(item, depth + 1) for item in tuple(items)]
    is_unchanged = isinstance(value, tuple) and all(map(operator.is_, copies, value))
    return value if is_unchanged else contents.with_items(value, copies)
