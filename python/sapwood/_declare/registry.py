"""The classes that sapwood has registered. Registration with JAX is global and permanent."""

import enum
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from sapwood import _compat
from sapwood._backend import classes, core, values
from sapwood._backend.interface import RECORD, Aux, Layout, Reading, Rule
from sapwood._declare import adapters, cached
from sapwood._declare.field_roles import FieldRoles, is_sapwood_dataclass
from sapwood._declare.plain_roles import PlainRoles
from sapwood._declare.roles import Option, Roles
from sapwood._errors import DeclarationError, type_name

_KEPT_READINGS = 512

lock = values.registration_lock
specs: dict[type, "Spec"] = {}
opaque_classes: set[type] = set()
opaque_names: set[str] = set()
"""Opaque classes of which a pickle gave only the name."""
observers: list[Callable[["Spec"], None]] = []
"""Told of each new class: how the modules above this one add pickling, export and the like."""


def full_name(cls: Any) -> str:
    """The same in a script and in the workers that it spawns."""
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}:{cls.__qualname__}"


class Spec:
    """One registered class."""

    aux_reducer: Callable[[Aux], Any]

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.own_options: dict[str, Option] = {}
        self.is_declared_here = False  # as opposed to met in a pickle, or on first sight
        self._slots = classes.slot_descriptors(cls)
        self._readings: dict[tuple[Any, ...], Reading] = {}
        self._layouts: weakref.WeakValueDictionary[Any, Layout] = weakref.WeakValueDictionary()

    def options(self) -> dict[str, Option]:
        return inherited_options(self.cls)

    @functools.cached_property
    def roles(self) -> Roles:
        if is_sapwood_dataclass(self.cls):
            return FieldRoles(self.cls)
        return PlainRoles(self.cls, self.options())

    def reset(self) -> None:
        vars(self).pop("roles", None)
        self._readings.clear()
        core.declare(self.cls, self._slots, self._readings, self._read)

    def layout(self, names: Iterable[Any], rules: Iterable[Rule]) -> Layout:
        roles, names, rules = self.roles, tuple(names), tuple(rules)
        shown = tuple(map(roles.public_name, names))
        identity = (names, rules, shown, roles.after is None)
        with lock:
            layout = self._layouts.get(identity)
            if layout is None:
                slots = {slot.__name__: slot for slot in self._slots}
                layout = self._layouts[identity] = core.make_layout(
                    self.cls,
                    names,
                    rules,
                    tuple(map(_key, shown)),
                    tuple(map(slots.get, names)),
                    self._after if roles.after else None,
                )
            return layout

    def _after(self, obj: object) -> None:
        if after := self.roles.after:
            after(obj)

    def _read(self, stored: tuple[Any, ...]) -> Reading:
        with lock:
            position = {_stored_name(name): i for i, name in enumerate(stored)}
            record = position.pop(RECORD, -1)
            rules = {n: rule for n in position if (rule := self.roles.of(n).rule) is not None}
            names = tuple(self.roles.arrange(tuple(rules)))
            layout = self.layout(names, (rules[name] for name in names))
            if len(self._readings) >= _KEPT_READINGS:
                self._readings.clear()
            reading = Reading(layout, tuple(position[name] for name in names), record)
            self._readings[stored] = reading
            return reading

    def kept(self, obj: Any, /) -> dict[Any, Any]:
        stored = classes.stored_attributes(obj).items()
        return {
            n: value for n, value in stored if n != RECORD and self.roles.of(n).rule is not None
        }

    def possible_children(self, obj: Any, /) -> dict[Any, Any]:
        return {name: value for name, value in self.kept(obj).items() if self.may_be_child(name)}

    def may_be_child(self, name: Any, /) -> bool:
        return self.roles.of(name).rule not in (None, Rule.HASHABLE, Rule.STATIC)

    def reduce_aux(self, aux: Aux, /) -> Any:
        return Spec.aux_reducer(aux)


def _stored_name(name: object) -> object:
    return name.__name__ if isinstance(name, types.MemberDescriptorType) else name


def _key(name: object) -> object:
    return jax.tree_util.GetAttrKey(name) if isinstance(name, str) else jax.tree_util.DictKey(name)


def spec_of(cls: type) -> Spec:
    """The class's spec, or the one that it would get. Registers nothing."""
    return specs.get(cls) or Spec(cls)


def inherited_options(cls: type) -> dict[str, Option]:
    found: dict[str, Option] = {}
    for base in reversed(cls.__mro__):
        if base in specs:
            found |= specs[base].own_options
    return found


def has_instance_dict(cls: type) -> bool:
    """Whether instances of `cls` have a `__dict__`, from the class or any of its bases."""
    if not isinstance(cls, type):
        raise DeclarationError(
            f"has_instance_dict takes a class, but was given a {type_name(cls)}. Pass type(value)."
        )
    return core.has_instance_dict(cls)


def is_opaque(cls: type) -> bool:
    return cls not in specs and any(
        base in opaque_classes or full_name(base) in opaque_names for base in cls.__mro__
    )


def why_not_registrable(cls: type) -> str | None:
    """Leaf types are ruled out here, so that flatten needs no guard against them."""
    if classes.is_library_class(cls):
        return "it belongs to the standard library, NumPy, JAX or sapwood"
    if issubclass(cls, (enum.Enum, values.Interned, jax.Array, _compat.Tracer)):
        return "it is a leaf type"
    if classes.has_c_state(cls):
        return "it keeps state in C, which a rebuild would lose"
    if not (core.has_instance_dict(cls) or is_sapwood_dataclass(cls)):
        return "it has only __slots__; declare it with sapwood.dataclass(slots=True)"
    if is_opaque(cls):
        return "it was named in opaque="
    if adapters.for_model_type(cls):
        return "it is left to its own library"
    return None


def can_register(cls: type) -> bool:
    return why_not_registrable(cls) is None


def is_foreign(cls: type) -> bool:
    """Whether someone else has registered the class."""
    with lock:
        return cls not in specs and _compat.is_node_class(cls)


def register(cls: type) -> Spec | None:
    """The class's spec, made if need be; None if someone else has registered the class."""
    with lock:
        if cls in specs or is_foreign(cls):
            return specs.get(cls)
        spec = Spec(cls)
        cached.guard(cls)
        # JAX first: once the backend knows the class, it hands JAX its instances as nodes.
        jax.tree_util.register_pytree_with_keys(
            cls, core.flatten_with_keys, core.unflatten, core.flatten
        )
        specs[cls] = values.declared[cls] = spec
        spec.reset()
        for observer in observers:
            observer(spec)
        return spec


def family(cls: type) -> list[type]:
    """The class and all that derive from it."""
    found = [cls]
    for member in found:
        children: list[type] = type.__subclasses__(member)
        found += [child for child in children if child not in found]
    return found


def reset_family(cls: type) -> None:
    with lock:
        for member in family(cls):
            if member in specs:
                specs[member].reset()


def add_options(spec: Spec, options: Mapping[str, Option]) -> None:
    with lock:
        if not options.items() <= spec.own_options.items():
            spec.own_options |= options
            reset_family(spec.cls)


values.Newcomers.can_register = can_register
values.Newcomers.register = register
values.Newcomers.is_opaque = is_opaque
