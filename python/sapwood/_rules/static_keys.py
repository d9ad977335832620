"""Decides when two static values are the same, and refuses those that cannot be static.

`jit` reuses compiled code when the static values are the same, so `==` is not enough: it takes 1
for 1.0, and misses the edit of a list. `static_key` gives a value a key that is equal exactly when
reuse is right. The native core keys atoms and plain containers itself, in `csrc/tokens.h`.

An array cannot be static. Nor can a function that leads back to the model that holds it, since it
would go on reading the old objects after a transform, and gradients would be wrong.

The keys of frozen dataclasses and partials are slow to work out, so they are remembered. Even those
values can be edited by force, so each use checks that they still hold the very same objects.
"""

import functools
import itertools
import math
import operator
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from sapwood import _compat
from sapwood._errors import SapwoodError, StaticValueError, type_name
from sapwood._rules import classes, contents, introspection, leaves, limits
from sapwood._rules.contents import TypeCategory, category_of, holds_parameters
from sapwood._steps import attribute
from sapwood._tables import forget_with

_MOST_FOLLOWED = 256  # A closure may hold a whole data set.
_MOST_REMEMBERED_VALUES = 256
_IMMUTABLE = (TypeCategory.STATIC_BY_IDENTITY, TypeCategory.STATIC_BY_VALUE)
_FINE_POINTS_DEPTH = 12  # Another library's aux data may contain itself.
_NO_OWNER = object()

harmless_callables: dict[int, object] = {}
"""These callables, by id, hold nothing that could be a part of any model. The core reads this."""

global_functions: dict[int, object] = {}
"""These are the harmless ones that a module held when they were met, so a cache may keep them."""


def _held_by(value: object) -> list[object]:
    """Containers come last, so that a data set does not hide what stands beside it."""
    inside = contents.container_items(value) or contents.captured_by(value)
    nearest = itertools.islice(inside, _MOST_FOLLOWED)
    held = (item for item in nearest if type(item) not in leaves.NON_FLOAT_ATOMS)
    return sorted(held, key=contents.is_container)


def reachable(start: Iterable[object]) -> list[Any]:
    """These values, and what they lead to through callables, weak references and containers."""
    everything: Iterable[object] = contents.walk(list(start), _held_by)
    return list(itertools.islice(everything, 1, _MOST_FOLLOWED + 1))


def _could_be_a_part(value: object) -> bool:
    cls = type(value)
    return cls is list or cls in contents.DICTS or classes.is_part(value)


def captured_parts(value: object) -> list[Any]:
    """Whatever the value captures that could be a part of some model."""
    if id(value) in harmless_callables:
        return []
    parts = list(filter(_could_be_a_part, reachable(contents.captured_by(value))))
    # A partial is never cleared for good, since its keywords can be edited.
    is_lasting = type(value) is not functools.partial and callable(value)
    if not parts and is_lasting and type(value).__weakrefoffset__:
        harmless_callables[id(value)] = forget_with(value, harmless_callables, global_functions)
        if introspection.is_library_class(type(value)) and introspection.is_global(value):
            global_functions[id(value)] = True
    return parts


def leads_back(value: object, owner: object) -> bool:
    """Whether the value captures its owner, a part of the owner, or a model around the owner."""
    parts = captured_parts(value)
    models = (part for part in parts if type(part) in classes.registered)
    return bool(parts) and (
        not traced_parts(owner).isdisjoint(map(id, parts))
        or any(id(owner) in traced_parts(model) for model in models)
    )


def traced_parts(owner: object) -> set[int]:
    """The ids of the owner, and of the parts and containers below it that hold parameters."""

    def inside(part: object) -> Iterable[object] | None:
        if type(part) in classes.registered or (part is owner and classes.is_part(part)):
            return classes.rules_of(type(part)).possible_children(part).values()
        items = contents.container_items(part)
        return items if items and contents.holds_parameters(part) else None

    return {id(part) for part in contents.walk(owner, inside) if inside(part) is not None}


class Snapshots(list[tuple[Any, tuple[Any, ...]]]):
    """Each holder in a value, with its fields. `csrc/recent_aux.cpp` checks these too.

    The value itself comes first. It must be free to die, so a weak reference stands for it.
    """


keys_by_id: dict[int, tuple[tuple[Any, ...], Snapshots]] = {}


def _fields(holder: Any) -> tuple[Any, ...]:
    """The objects that a holder refers to. This runs at each use, so it takes the shortest way."""
    if type(holder) is functools.partial:
        return holder.func, holder.args, *holder.keywords, *holder.keywords.values()
    stored = holder.__dict__
    return type(holder), *stored, *stored.values()


def _is_holder(value: object) -> bool:
    cls = type(value)
    if cls is functools.partial:
        return True
    has_only_a_dict = bool(cls.__dictoffset__) and not introspection.slot_descriptors(cls)
    return has_only_a_dict and classes.is_value_class(cls)


def _is_immutable(value: object) -> bool:
    if type(value) in leaves.ATOMS or type(value) is complex:
        return True
    return category_of(value) in _IMMUTABLE and not captured_parts(value)


def _snapshots(value: object) -> list[tuple[Any, tuple[Any, ...]]]:
    """Snapshot the fields of `value` and of each dataclass or partial in it, to notice later edits.

    The result is empty if anything else in the value could change.
    """
    snapshots, pending = [], [value]
    for item in pending:  # The list grows as it is read.
        if _is_holder(item):
            snapshots.append((item, _fields(item)))
            pending += snapshots[-1][1]
        elif type(item) in (tuple, frozenset):
            pending += item  # type: ignore[arg-type]
        elif not _is_immutable(item):
            return []
        if len(pending) > _MOST_REMEMBERED_VALUES:
            return []
    # Hashing comes last, since it would visit a shared holder once for each path to it.
    return snapshots if all(introspection.is_hashable(holder) for holder, _ in snapshots) else []


def recall_key(value: object) -> tuple[Any, ...] | None:
    """The value's key, if it is known and the value has not been edited since."""
    entry = keys_by_id.get(id(value))
    if entry is None:
        return None
    key, snapshots = entry
    for holder, before in snapshots:
        now = _fields(value if type(holder) is weakref.ref else holder)
        if len(now) != len(before) or not all(map(operator.is_, now, before)):
            keys_by_id.pop(id(value), None)
            return None
    return key


def remember_key(value: object, make_key: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
    # The snapshots come first, so that an edit made while the key is worked out spoils the entry.
    snapshots = _snapshots(value) if type(value).__weakrefoffset__ and _is_holder(value) else []
    key = make_key()
    if snapshots:
        snapshots[0] = forget_with(value, keys_by_id), snapshots[0][1]
        keys_by_id[id(value)] = key, Snapshots(snapshots)
    return key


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
        self.repeats = limits.RepeatCounter()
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
        if depth > contents.MAX_DEPTH:
            raise contents.TooDeep
        if contents.is_plain_tuple(value) or (not strict and cls in (list, dict)):
            return cls, self.key_of_contents(value, strict, depth)
        if value is self.owner:
            raise self.refuse_owner()
        return recall_key(value) or remember_key(value, lambda: self.new_key(value, strict, depth))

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
        if leads_back(value, self.owner):
            raise self.refuse_owner()
        is_snapshot = isinstance(value, leaves.Snapshot)
        if is_snapshot or category_of(value) is TypeCategory.STATIC_BY_IDENTITY:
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
            inside = introspection.fingerprint(value)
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
            limits.check_tree(self.whole, self.cls, self.name)
        keys = [self.key(item, strict, depth + 1) for item in items]
        return frozenset(keys) if isinstance(value, set | frozenset) else tuple(keys)


def _is_only_its_contents(value: Any, hashable: bool) -> bool:
    """Whether any object with the same contents may stand in: it is immutable, or is copied."""
    if type(value) in (set, frozenset) or contents.is_container(value):
        return True
    return hashable and classes.is_value_class(type(value))


def static_key(
    value: Any, strict: bool, cls: type, name: object, owner: object = _NO_OWNER, depth: int = 0
) -> tuple[Any, ...]:
    """A hashable key that is equal exactly when the values are the same to a compiled function.

    With `strict`, the value must be hashable. `cls` and `name` say which attribute holds it, for
    the sake of messages, and `owner` is the instance to which it must not lead back.
    """
    return recall_key(value) or _Keyer(owner, cls, name, value).key(value, strict, depth)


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
    if depth > contents.MAX_DEPTH:
        raise contents.TooDeep
    copies = [snapshot(item, depth + 1) for item in tuple(items)]
    is_unchanged = isinstance(value, tuple) and all(map(operator.is_, copies, value))
    return value if is_unchanged else contents.with_items(value, copies)
