"""`register_model`: finds the classes that a model is made of, and registers them.

It works in two stages, so that an error leaves nothing half registered. A survey first walks the
model, and `options` checks the names that were given. Only then does the registry hear of anything.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

from sapwood._arguments import as_names
from sapwood._declare import registry
from sapwood._declare.options import Request, options_by_class
from sapwood._errors import OptionError, brief
from sapwood._rules import adapters, classes, contents, introspection, leaves
from sapwood._rules.roles import TRACED_NAMES, ClassRules, Option

_Model = TypeVar("_Model")
_Names = str | Iterable[str]
_Classes = type | Iterable[type]


class _Survey:
    """Walks a model without changing anything, and notes its classes and their attributes."""

    def __init__(self, requests: list[Request], opaque: tuple[type, ...]) -> None:
        self.requests, self.opaque = requests, opaque
        self.attributes: dict[type, set[Any]] = {}  # Its keys are the classes to register.
        self.rules: dict[type, ClassRules] = {}

    def takes(self, cls: type) -> bool:
        is_known = cls in self.attributes or cls in classes.registered
        is_allowed = is_known or (not issubclass(cls, self.opaque) and classes.can_register(cls))
        if is_known or (is_allowed and not classes.is_foreign(cls)):
            self.attributes.setdefault(cls, set())
        return cls in self.attributes

    def walk(self, model: object) -> None:
        """A class counts only if it was named. One that is an attribute's value is a setting."""
        seen: dict[int, object] = {}  # It holds each object, so that its id is not reused.
        pending = [(model, True)]
        while pending:
            item, is_named = pending.pop()
            if isinstance(item, type):
                if is_named:
                    self.takes(item)
            elif id(item) not in seen and type(item) not in leaves.ATOMS:
                seen[id(item)] = item
                inside, are_named = self.look_inside(item, is_named)
                pending += [(each, are_named) for each in inside]

    def look_inside(self, item: Any, is_named: bool) -> tuple[Iterable[Any], bool]:
        if is_named and type(item) in (set, frozenset):
            return item, True
        if (items := contents.container_items(item)) is not None:
            return items, is_named
        if adapter := adapters.for_model_type(type(item)):
            return adapter.parts(item), True
        if self.takes(type(item)):
            return self.possible_children(item), False
        return [child for _, child in contents.possible_children(item)], False

    def possible_children(self, obj: object) -> list[Any]:
        """The attributes that could be traced once this call's options apply."""
        cls, stored = type(obj), introspection.stored_attributes(obj)
        self.attributes[cls].update(stored)
        rules = self.rules[cls] = self.rules.get(cls) or classes.rules_of(cls)
        skipped = set(stored.get(TRACED_NAMES, ()))  # Placeholders must stay leaves.
        skipped |= {r.name for r in self.requests if r.option != "dynamic" and r.concerns(cls)}
        return [v for name, v in rules.possible_children(obj).items() if name not in skipped]


def _opaque_classes(given: Any) -> tuple[type, ...]:
    is_several = isinstance(given, Iterable) and not isinstance(given, type)
    opaque: tuple[Any, ...] = tuple(given) if is_several else (given,)
    for cls in opaque:
        if not isinstance(cls, type):
            raise OptionError(f"opaque= was given {brief(given)}. Pass a class or several.")
        if cls in classes.registered:
            raise OptionError(
                f"opaque= names {cls.__name__}, which is already registered. Registration is "
                "permanent: name it in the first call that reaches it, and restart Python."
            )
    return opaque


@overload
def register_model(
    model: _Model,
    *,
    static: _Names = ...,
    dynamic: _Names = ...,
    transient: _Names = ...,
    opaque: _Classes = ...,
) -> _Model: ...
@overload
def register_model(
    *, static: _Names = ..., dynamic: _Names = ..., transient: _Names = ..., opaque: _Classes = ...
) -> Callable[[_Model], _Model]: ...
def register_model(
    model: Any = dataclasses.MISSING,
    *,
    static: _Names = (),
    dynamic: _Names = (),
    transient: _Names = (),
    opaque: _Classes = (),
) -> Any:
    """Make every class that a model is made of a pytree, and return the model.

    Each instance is split by its values: arrays, floats and parts are traced, and ints, strings
    and other settings are static. Calling it again is harmless, and adds to earlier options.

    Args:
        model: A class, an instance, containers of them, or an autofit `Model` or `Collection`.
            Left out, the result is a class decorator.
        static: Attributes, as `"name"` or `"Class.name"`, that are static whatever they hold.
        dynamic: Attributes that are traced whatever they hold.
        transient: Attributes, such as caches, that a rebuilt instance does without.
        opaque: Classes that are never registered, with their subclasses.

    Raises:
        OptionError: A name is unknown, or contradicts another. Nothing is registered then.

    Examples:
        >>> class Peak:
        ...     def __init__(self, height, step, power):
        ...         self.height, self.step, self.power = height, step, power
        >>> peak = sw.register_model(Peak(3.0, step=0.1, power=2), static="step")
        >>> slopes = jax.grad(lambda p: p.height**p.power)(peak)
        >>> float(slopes.height), slopes.step, slopes.power
        (6.0, 0.1, 2)
    """
    if model is dataclasses.MISSING:
        return lambda cls: register_model(
            cls, static=static, dynamic=dynamic, transient=transient, opaque=opaque
        )
    given: dict[Option, _Names] = {"static": static, "dynamic": dynamic, "transient": transient}
    requests = [Request(how, text) for how in given for text in as_names(given[how], how)]
    with classes.lock:
        survey = _Survey(requests, _opaque_classes(opaque))
        survey.walk(model)
        options = options_by_class(requests, survey.attributes)
        classes.opaque_classes.update(survey.opaque)
        for cls in options:
            if registration := registry.register(cls):
                registration.is_declared_here = True
                registry.add_options(registration, options[cls])
    return model
