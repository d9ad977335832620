"""Answers the read of an attribute that a rebuild has dropped.

A derived attribute is computed, and a transient one gets its default or a value from its factory.
Anything else raises an `AttributeError` that says why it is missing. Python looks here only after
it has failed to find the attribute on the instance, so other reads cost nothing. cloudpickle stores
these hooks with the class, so each has a stable name.
"""

import contextlib
import dataclasses
import sys
import types
from collections.abc import Iterable
from typing import Any

from sapwood import _compat
from sapwood._declare.special_methods import WrappedMethod
from sapwood._errors import DeclarationError, SapwoodError
from sapwood._replay import proof, running
from sapwood._rules import classes, introspection
from sapwood._rules.roles import EVERY_OTHER, ClassRules, DataclassRules
from sapwood._stable import stable
from sapwood._steps import attribute

_ABSENT: Any = object()
_BUILDERS = ("__init__", "__post_init__", "__setstate__")
_COMPUTING = ("__call__", "__iter__", "__getitem__", "__len__")
_MOST_FRAMES = 8


def is_given(default: object) -> bool:
    """Whether a field's default is set. cloudpickle copies MISSING, so identity is not enough."""
    return not isinstance(default, type(dataclasses.MISSING))


def has_default(field: dataclasses.Field[Any]) -> bool:
    return is_given(field.default) or is_given(field.default_factory)


def default_of(field: Any) -> Any:
    return field.default if is_given(field.default) else field.default_factory()


def _codes_of(cls: type) -> set[types.CodeType]:
    return {method.__code__ for _, method in introspection.methods_of(cls)}


def _is_being_built(obj: object) -> bool:
    """Whether the instance's own constructor is asking for what it has yet to set."""
    frame: types.FrameType | None = sys._getframe(3)
    for _ in range(_MOST_FRAMES):
        if frame is None:
            break
        code = frame.f_code
        is_builder = code.co_name in _BUILDERS and code in _codes_of(type(obj))
        if is_builder and frame.f_locals.get(code.co_varnames[0]) is obj:
            return True
        frame = frame.f_back
    return False


def _supply(obj: object, name: str, rules: ClassRules) -> Any:
    """A value for the missing attribute, or `_ABSENT`."""
    if id(obj) in running.under_construction:
        return _ABSENT
    field = rules.fields.get(name) if isinstance(rules, DataclassRules) else None
    if name in rules.told.factories:
        with _compat.outside_any_trace():  # The instance may outlive a running trace.
            value = rules.told.factories[name]()
    elif name in rules.answered:
        if _is_being_built(obj):
            return _ABSENT
        derived = proof.read_quickly(obj, rules, name) or proof.compute(obj, name)
        return derived.get(name, _ABSENT)
    elif field and rules.is_dropped(name) and has_default(field):
        value = default_of(field)
    else:
        return _ABSENT
    introspection.store(obj, name, value)
    return value


def _missing(obj: object, name: str, rules: ClassRules) -> AttributeError:
    site = attribute(type(obj), name)
    if name in rules.answered:
        problem = "is derived, but neither the constructor nor anything since has set it."
    elif not rules.is_dropped(name):
        return AttributeError(f"{type(obj).__name__!r} object has no attribute {name!r}")
    elif isinstance(rules, DataclassRules) and name in rules.fields:
        problem = (
            "is transient, so it was dropped when this instance was rebuilt. Give it a default, "
            "or use functools.cached_property."
        )
    else:
        problem = (
            "is transient, so it was dropped when this instance was rebuilt, unless it was never "
            f"set. For a fresh value, pass transient={{{site!r}: factory}} to register_model. If "
            "the constructor computes it, name it in derived= instead."
        )
    return AttributeError(f"{site} {problem}")


@stable("DroppedAttribute")
class _DroppedAttribute:
    """Stands on the class for one attribute. It has no `__set__`, so a stored value hides it."""

    def __init__(self, name: str, hidden: tuple[Any, ...]) -> None:
        self.name, self.hidden = name, hidden  # `hidden` has the class's own value, if it had one.

    def __get__(self, obj: object, cls: type) -> Any:
        if obj is not None:
            rules = classes.rules_of(type(obj))
            if (value := _supply(obj, self.name, rules)) is not _ABSENT:
                return value
        for value in self.hidden:
            return value.__get__(obj, cls) if hasattr(type(value), "__get__") else value
        if obj is None:
            raise AttributeError(f"type object {cls.__name__!r} has no attribute {self.name!r}")
        raise _missing(obj, self.name, rules)


@stable("TransientDefaults")
class MissingAttributes(WrappedMethod):
    """Does the same for slots and fields, whose place on the class is taken."""

    name = "__getattr__"

    def __call__(self, obj: Any, /, *args: Any) -> Any:
        (name,) = args
        rules = classes.rules_of(type(obj))
        if not isinstance(introspection.find_in_mro(type(obj), name), _DroppedAttribute):
            if (value := _supply(obj, name, rules)) is not _ABSENT:
                return value
            if name in rules.declared and rules.is_dropped(name):
                raise _missing(obj, name, rules)
        return (self.following(obj, type(obj)) or obj.__getattribute__)(name)


@stable("WatchAssignments")
class _WatchAssignments(WrappedMethod):
    """Refuses other code's assignment to what `derived=` names, since a rebuild would undo it."""

    name = "__setattr__"

    def __call__(self, obj: Any, /, *args: Any) -> Any:
        cls, name = type(obj), args[0]
        registration = classes.registered.get(cls)
        is_named = registration and name in registration.rules.derived - registration.rules.learnt
        is_watched = is_named and name[0] != "_"
        if is_watched and not _is_building(obj, name):
            raise DeclarationError(
                f"{attribute(cls, name)} is derived, so the next transform would drop this value "
                "and compute it again. Change the constructor's arguments instead; or, if it is a "
                "parameter of its own, name it in dynamic= when you register the class."
            )
        return self.following(obj, cls)(*args)


def _is_building(obj: object, name: str) -> bool:
    """Whether the class's own code is running, or an unpickler is filling an empty slot."""
    codes = _codes_of(type(obj))
    frame: types.FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code not in codes:
        frame = frame.f_back
    if frame is not None:
        return True
    is_slot = introspection.slot_for(type(obj), name)
    return bool(is_slot) and name not in introspection.stored_attributes(obj)


@stable("FillsDict")
class _FillsDict(WrappedMethod):
    """Computes the derived attributes before the class's own code looks through its `__dict__`."""

    name = "__getattribute__"

    def __call__(self, obj: Any, /, *args: Any) -> Any:
        if args[0] == "__dict__" and type(obj) in classes.registered:
            rules, stored = classes.rules_for(obj), introspection.stored_attributes(obj)
            if rules.answered.isdisjoint(stored):
                # Code that only passes over the attributes must not fail for one that it ignores.
                for name in sorted(rules.answered):
                    if name not in introspection.stored_attributes(obj):
                        with contextlib.suppress(SapwoodError):
                            _supply(obj, name, rules)
        return object.__getattribute__(obj, *args)


def _reads_own_dict(cls: type) -> bool:
    methods = (
        each
        for name, each in introspection.methods_of(cls)
        if not name.startswith("__") or name in _COMPUTING
    )
    return any(not {"__dict__", "vars"}.isdisjoint(each.__code__.co_names) for each in methods)


def _install(hook: type[WrappedMethod], cls: type) -> None:
    if not isinstance(introspection.find_in_mro(cls, hook.name), hook):
        hook.install(cls)


def _stand_in_for(cls: type, names: Iterable[str], outranks_the_class: bool) -> None:
    for name in names:
        member = introspection.find_in_mro(cls, name, _ABSENT)
        if introspection.slot_for(cls, name):
            _install(MissingAttributes, cls)
        elif member is _ABSENT:
            type.__setattr__(cls, name, _DroppedAttribute(name, ()))
        elif outranks_the_class and not (
            isinstance(member, _DroppedAttribute)
            or hasattr(type(member), "__set__")
            or introspection.is_cached_property(cls, name)
        ):
            type.__setattr__(cls, name, _DroppedAttribute(name, (member,)))


def install(cls: type) -> None:
    """Give a registered class the hooks that its options call for. Doing so again is harmless.

    This reads no rules, since a class that cloudpickle is loading has no constructor yet.
    """
    told = classes.told_of(cls)
    named = {name for name, option in told.options.items() if option == "derived"}
    named = (named | told.computed if EVERY_OTHER in named else named) - {EVERY_OTHER}
    derived = named | told.computed | told.derived
    _stand_in_for(cls, {*derived, *told.factories}, outranks_the_class=True)
    transient = (name for name, option in told.options.items() if option == "transient")
    _stand_in_for(cls, transient, outranks_the_class=False)
    if any(not name.startswith("_") for name in named):
        _install(_WatchAssignments, cls)
    is_ordinary = introspection.find_in_mro(cls, "__getattribute__") is object.__getattribute__
    if derived and is_ordinary and _reads_own_dict(cls):
        _install(_FillsDict, cls)
