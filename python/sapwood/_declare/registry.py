"""Registers a class, in this process and in any that loads a pickle of it.

`register` lists everything that happens to a new class. Lower layers that may meet one, such as a
backend in the middle of a flatten, are handed the functions of this module as arguments.

Pickling lives here because each half needs the other: registering a class makes its pickles carry
its options, and loading such a pickle registers the class.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from sapwood._backend import CHILD, Aux, core
from sapwood._declare import cached_properties, layouts
from sapwood._declare.special_methods import WrappedMethod
from sapwood._errors import DeclarationError, type_name
from sapwood._rules import classes, introspection, split
from sapwood._rules.classes import Registration, registered
from sapwood._rules.roles import Option, Role, is_sapwood_dataclass
from sapwood._stable import stable
from sapwood._storage import export, flax

_KEPT_ORDERS = 512


def has_instance_dict(cls: type) -> bool:
    """Whether instances of `cls` have a `__dict__`, from the class or any of its bases.

    Examples:
        >>> class Compact:
        ...     __slots__ = ("mass",)
        >>> class Roomy(Compact):
        ...     pass
        >>> sw.has_instance_dict(Compact), sw.has_instance_dict(Roomy)
        (False, True)
    """
    if not isinstance(cls, type):
        raise DeclarationError(
            f"has_instance_dict takes a class, but was given a {type_name(cls)}. Pass type(value)."
        )
    return core.has_instance_dict(cls)


def register(cls: type) -> Registration | None:
    """Make the class a node, unless it is one. The result is None if someone else made it one."""
    with classes.lock:
        if cls in registered or classes.is_foreign(cls):
            return registered.get(cls)
        cached_properties.guard(cls)
        # JAX comes first, since once the backend knows the class, it hands JAX its instances.
        jax.tree_util.register_pytree_with_keys(
            cls, core.flatten_with_keys, core.unflatten, core.flatten
        )
        registered[cls] = Registration(cls)
        _declare_to_backend(cls)
        if not is_sapwood_dataclass(cls):  # A dataclass registers itself when it is imported.
            _Reduce.install(cls)
        export.add_class(cls, load_aux)
        if (
            cls.__module__ != "sapwood"
        ):  # Importing sapwood declares `Packed`, and must patch nothing.
            flax.catch_up()
        return registered[cls]


def _declare_to_backend(cls: type) -> None:
    # Each declaration gets a new cache, so that no thread can add a stale answer to it.
    cache = functools.lru_cache(_KEPT_ORDERS)
    find_order = cache(functools.partial(layouts.find_order, cls, _reduce_aux))
    core.declare(cls, registered[cls].slots, find_order, register)


def reset_family(cls: type) -> None:
    """Work the rules out afresh for the class and its subclasses, whose options have changed."""
    with classes.lock:
        for member in filter(registered.__contains__, introspection.family(cls)):
            registered[member].forget_rules()
            _declare_to_backend(member)


def add_options(registration: Registration, options: Mapping[str, Option]) -> None:
    with classes.lock:
        if not options.items() <= registration.own_options.items():
            registration.own_options |= options
            reset_family(registration.cls)


def _pickled_options(cls: type) -> dict[str, Any]:
    """What another process must know to split the class as this one does. This form is stored."""
    opaque = {*map(introspection.full_name, tuple(classes.opaque_classes)), *classes.opaque_names}
    entries = {"options": classes.inherited_options(cls), "opaque": sorted(opaque)}
    return {name: value for name, value in entries.items() if value}


def _is_worker() -> bool:
    import multiprocessing  # It is too slow to import with the package.

    return multiprocessing.parent_process() is not None


def _adopt(cls: type, pickled: Mapping[str, Any]) -> None:
    """Register a class that a pickle names, if that is possible.

    A program's own `register_model` outranks the options in a file that it opens. A worker takes
    them all the same, since its parent may have added them after the class was defined.
    """
    with classes.lock:
        if cls not in registered and (is_sapwood_dataclass(cls) or classes.can_register(cls)):
            register(cls)
        registration = registered.get(cls)
        if registration and pickled and (not registration.is_declared_here or _is_worker()):
            classes.opaque_names.update(pickled.get("opaque", ()))
            add_options(registration, pickled.get("options", {}) | classes.inherited_options(cls))


class _Reduce(WrappedMethod):
    """Wraps whatever an instance would have pickled as in a call of `_load_instance`."""

    name = "__reduce_ex__"

    def __call__(self, obj: Any, /, *args: Any) -> Any:
        cls = type(obj)
        reduced = self.following(obj, cls)(*args)
        needs_wrapping = cls in registered and not is_sapwood_dataclass(cls)
        if not needs_wrapping or isinstance(reduced, str) or reduced[0] is _load_instance:
            return reduced
        wrapped = (cls, _pickled_options(cls), split.pins_by_id.get(id(obj), {}), *reduced[:2])
        return _load_instance, wrapped, *reduced[2:]

    def __reduce__(self) -> Any:
        return _load_reduce_hook, (self.owner, _pickled_options(self.owner), self.own)


@stable("instance")
def _load_instance(
    cls: type, pickled: Mapping[str, Any], pins: dict[Any, Any], make: Callable[..., Any], args: Any
) -> Any:
    _adopt(cls, pickled)
    obj = make(*args)
    if pins:
        split.pin(obj, pins)
    return obj


@stable("reduce_hook")
def _load_reduce_hook(cls: type, pickled: Mapping[str, Any], own: Any) -> _Reduce:
    """This runs when cloudpickle carries the class itself, even with no instance."""
    _adopt(cls, pickled)
    return _Reduce(cls, own)


def _reduce_aux(aux: Aux) -> Any:
    cls, names = aux.layout.cls, aux.layout.names
    statics = {n: value for n, value in zip(names, aux.values, strict=True) if value is not CHILD}
    return load_aux, (cls, _pickled_options(cls), names, statics)


@stable("aux")
def load_aux(
    cls: type, pickled: Mapping[str, Any], names: Iterable[Any], statics: Mapping[Any, Any]
) -> Aux:
    """The aux data for a stored split, which rebuilds whole even if the class has since changed."""
    _adopt(cls, pickled)
    if cls not in registered:
        reason = classes.why_not_registrable(cls) or "another library has registered it"
        raise DeclarationError(
            f"A stored treedef needs sapwood to register {cls.__name__}, but {reason}. "
            "Load the treedef before that happens."
        )
    names, role_of = tuple(names), classes.rules_of(cls).role_of
    roles = tuple(Role.STATIC if role is Role.TRANSIENT else role for role in map(role_of, names))
    layout = layouts.layout_for(cls, names, roles, _reduce_aux)
    return core.make_aux(layout, tuple(statics.get(name, CHILD) for name in names))
