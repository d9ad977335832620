"""What a registered class gains, so that its dropped and cached attributes read right.

`install` answers the read of an attribute that a rebuild has dropped. A derived one is computed, a
transient one gets its default or a value from its factory, and anything else raises an
`AttributeError` that says why it is missing. Python looks here only after it has failed to find the
attribute on the instance, so other reads cost nothing.

`guard_caches` keeps a `cached_property` from leaving a tracer on an instance that outlives the
trace, and an `lru_cache` from answering for a tracer with a number, which has no gradient.

cloudpickle stores the hooks with the class, so their names and attributes are a stored format.
"""

import contextlib
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from sapwood import _compat
from sapwood._errors import DeclarationError, SapwoodError
from sapwood._replay import proof, running
from sapwood._rules import classes, introspection
from sapwood._rules.roles import EVERY_OTHER, ClassRules, DataclassRules, Factory
from sapwood._steps import attribute
from sapwood._stored import stable


class WrappedMethod:
    """A class attribute that stands in front of the class's own or inherited `name`."""

    name: str
    __call__: Callable[..., Any]

    def __init__(self, owner: type, own: Any) -> None:
        self.owner, self.own = owner, own

    @classmethod
    def install(cls, owner: type) -> None:
        own = vars(owner).get(cls.name)
        if isinstance(own, cls):  # It may also have been copied when a class was remade with slots.
            own = own.own
        type.__setattr__(owner, cls.name, cls(owner, own))

    def following(self, obj: Any, cls: type) -> Any:
        """The method that this one hides, bound to the instance, or None if there is none."""
        if self.own is not None:
            return self.own.__get__(obj, cls)
        # `owner` is missing from the MRO if another decorator has remade the class.
        owner = next(
            (base for base in cls.__mro__ if vars(base).get(self.name) is self), self.owner
        )
        return getattr(super(owner, cls if obj is None else obj), self.name, None)

    def __get__(self, obj: Any, cls: type | None = None) -> Any:
        return self if obj is None else types.MethodType(self, obj)


_ABSENT: Any = object()
_BUILDERS = ("__init__", "__post_init__", "__setstate__")
_COMPUTING = ("__call__", "__iter__", "__getitem__", "__len__")
_NEAR_FRAMES = 9


def is_given(default: object) -> bool:
    """Whether a field's default is set. cloudpickle copies MISSING, so identity is not enough."""
    return not isinstance(default, type(dataclasses.MISSING))


def has_default(field: dataclasses.Field[Any]) -> bool:
    return is_given(field.default) or is_given(field.default_factory)


def default_of(field: Any) -> Any:
    return field.default if is_given(field.default) else _made_by(field.default_factory)


def _made_by(factory: Factory) -> Any:
    """The value has no tracer, since the instance that gets it may outlive a running trace."""
    with _compat.outside_any_trace():
        return factory()


def _is_own_code_running(obj: object, only_building: bool) -> bool:
    """Whether a method of the class is among our callers; or only, one that is building `obj`.

    Nothing but the stack can tell. A half-built instance looks like a rebuilt one, and to mark
    either would slow down every constructor or every unflatten. Each first read of a derived
    attribute asks about building, so that looks only at the nearest callers.
    """
    frame: Any = sys._getframe(2)
    for _ in range(_NEAR_FRAMES if only_building else sys.maxsize):
        code = frame.f_code
        if not only_building or code.co_name in _BUILDERS:
            is_own = any(code is each.__code__ for _, each in introspection.methods_of(type(obj)))
            if is_own and (not only_building or frame.f_locals.get(code.co_varnames[0]) is obj):
                return True
        if (frame := frame.f_back) is None:
            break
    return False


def _supply(obj: object, name: str, rules: ClassRules) -> Any:
    """A value for the missing attribute, or `_ABSENT`."""
    if id(obj) in running.under_construction:
        return _ABSENT
    field = rules.fields.get(name) if isinstance(rules, DataclassRules) else None
    if name in rules.facts.factories:
        value = _made_by(rules.facts.factories[name])
    elif name in rules.answered:
        if _is_own_code_running(obj, only_building=True):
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

    def __call__(self, obj: Any, name: str, /) -> Any:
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

    def __call__(self, obj: Any, name: str, value: Any, /) -> Any:
        cls, registration = type(obj), classes.registered.get(type(obj))
        is_named = registration and name in registration.rules.derived - registration.rules.learnt
        is_watched = is_named and name[0] != "_"
        if is_watched and introspection.slot_for(cls, name):  # An unpickler fills the empty ones.
            is_watched = name in introspection.stored_attributes(obj)
        if is_watched and not _is_own_code_running(obj, only_building=False):
            raise DeclarationError(
                f"{attribute(cls, name)} is derived, so the next transform would drop this value "
                "and compute it again. Change the constructor's arguments instead; or, if it is a "
                "parameter of its own, name it in dynamic= when you register the class."
            )
        return self.following(obj, cls)(name, value)


@stable("FillsDict")
class _FillsDict(WrappedMethod):
    """Computes the derived attributes before the class's own code looks through its `__dict__`."""

    name = "__getattribute__"

    def __call__(self, obj: Any, wanted: str, /) -> Any:
        if wanted == "__dict__" and type(obj) in classes.registered:
            rules, stored = classes.rules_for(obj), introspection.stored_attributes(obj)
            if rules.answered.isdisjoint(stored):
                # Code that only passes over the attributes must not fail for one that it ignores.
                for name in sorted(rules.answered):
                    if name not in introspection.stored_attributes(obj):
                        with contextlib.suppress(SapwoodError):
                            _supply(obj, name, rules)
        return object.__getattribute__(obj, wanted)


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
    facts = classes.facts_of(cls)
    named = {name for name, option in facts.options.items() if option == "derived"}
    named = (named | facts.computed if EVERY_OTHER in named else named) - {EVERY_OTHER}
    derived = named | facts.computed | facts.derived
    _stand_in_for(cls, {*derived, *facts.factories}, outranks_the_class=True)
    transient = (name for name, option in facts.options.items() if option == "transient")
    _stand_in_for(cls, transient, outranks_the_class=False)
    if any(not name.startswith("_") for name in named):
        _install(_WatchAssignments, cls)
    is_ordinary = introspection.find_in_mro(cls, "__getattribute__") is object.__getattribute__
    if derived and is_ordinary and _reads_own_dict(cls):
        _install(_FillsDict, cls)


@stable("TraceSafeProperty")
class TraceSafeProperty(functools.cached_property[Any]):
    def __init__(self, func: Callable[[Any], Any], name: str | None) -> None:
        # The base class's constructor is skipped, since its lock on Python 3.11 cannot be pickled.
        self.func, self.attrname, self.__doc__ = func, name, func.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        stored = instance.__dict__
        if self.attrname in stored:
            return stored[self.attrname]
        value = self.func(instance)
        return stored.setdefault(self.attrname, value) if proof.is_safe_to_keep(value) else value


_LRU_CACHE = type(functools.lru_cache(len))


class _TraceSafeMethod:
    """Stands for a method behind `functools.lru_cache`, and goes around the cache under a trace."""

    def __init__(self, cached: Any) -> None:
        self.cached = cached
        functools.update_wrapper(self, cached.__wrapped__)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self.cached.__wrapped__ if _compat.under_trace() else self.cached)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cached, name)

    def __reduce__(self) -> str:
        return str(self.cached.__qualname__)


def guard_caches(cls: type) -> None:
    """Shadow each cached member on `cls` itself, since its bases may be someone else's."""
    for name in {name for base in cls.__mro__[:-1] for name in vars(base)}:
        member = introspection.find_in_mro(cls, name)
        if type(member) is functools.cached_property:
            type.__setattr__(cls, name, TraceSafeProperty(member.func, member.attrname))
        elif type(member) is _LRU_CACHE:
            type.__setattr__(cls, name, _TraceSafeMethod(member))
        elif type(member) is property and type(member.fget) is _LRU_CACHE:
            type.__setattr__(cls, name, member.getter(_TraceSafeMethod(member.fget)))
