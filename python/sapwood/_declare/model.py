"""`register_model`: finds the classes that a model is made of, and registers them.

It works in two stages, so that an error leaves nothing half registered. A `Survey` first walks the
model, and `options` checks the names that were given. Only then does the registry hear of anything.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, overload

from sapwood._arguments import as_names
from sapwood._declare import registry
from sapwood._declare.survey import Request, Survey, options_by_class, refuse_wide_names
from sapwood._errors import OptionError, brief, warn
from sapwood._locks import registry_lock, see_through
from sapwood._rules import classes, introspection, split, static_keys
from sapwood._rules.roles import EVERY_OTHER, SPLIT_BY_VALUE, TRACED_NAMES, Factory, Option

_Model = TypeVar("_Model")
_Names = str | Iterable[str]
_Classes = type | Iterable[type]


def _requests(given: Mapping[Option, Any]) -> Iterator[Request]:
    for option, names in given.items():
        for text in as_names(names, option):
            has_factory = option == "transient" and isinstance(names, Mapping)
            if has_factory and not callable(names[text]):
                raise OptionError(
                    f"transient= has {brief(names[text])} for {text!r}. Pass a function that "
                    "makes the value, such as dict or lambda: None."
                )
            yield Request(option, text, names[text] if has_factory else None)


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


def _register(survey: Survey) -> None:
    """Check all that the survey found, and only then register it."""
    options = options_by_class(survey.requests, survey.attributes)
    survey.raise_refusal()
    refuse_wide_names(survey.requests, options, survey.named)
    for cls, reason in survey.refused.items():
        warn(f"register_model cannot register {cls.__name__}, so it stays one leaf: {reason}.")
    if survey.derives_all:
        for _, error in survey.failures:  # A class that is met later would miss the option.
            raise error
        options = {cls: {**options[cls], EVERY_OTHER: "derived"} for cls in options}
    fit = survey.fit_classes([cls for cls in options if options[cls]])
    see_through(functools.partial(_commit, survey, {cls: options[cls] for cls in fit}, object()))


def _commit(survey: Survey, options: Mapping[type, Mapping[str, Option]], call: object) -> None:
    classes.opaque_classes.update(survey.opaque)
    for cls in options:
        if registration := registry.register_surveyed(cls, survey):
            registration.declared_by = registration.declared_by or call
            registration.opaque_names.update(map(introspection.full_name, survey.opaque))
            requests = (r for r in survey.requests if r.name in options[cls] and r.concerns(cls))
            factories = {each.name: each.factory for each in requests if each.factory}
            registry.add_options(registration, options[cls], factories)


@overload
def register_model(
    model: _Model,
    *,
    static: _Names = ...,
    dynamic: _Names = ...,
    derived: _Names | bool = ...,
    transient: _Names | Mapping[str, Factory] = ...,
    opaque: _Classes = ...,
) -> _Model: ...
@overload
def register_model(
    *,
    static: _Names = ...,
    dynamic: _Names = ...,
    derived: _Names | bool = ...,
    transient: _Names | Mapping[str, Factory] = ...,
    opaque: _Classes = ...,
) -> Callable[[_Model], _Model]: ...
def register_model(
    model: Any = dataclasses.MISSING,
    *,
    static: _Names = (),
    dynamic: _Names = (),
    derived: _Names | bool = (),
    transient: _Names | Mapping[str, Factory] = (),
    opaque: _Classes = (),
) -> Any:
    """Make every class that a model is made of a pytree, and return the model.

    Each instance is split by its values: arrays, floats and parts are traced, and ints, strings
    and other settings are static. What a constructor computes from its arguments is derived: it is
    no leaf, and a rebuilt instance runs the constructor again when it is first read. The options
    override that. Calling it again is harmless, and adds to earlier options.

    Args:
        model: A class, an instance, containers of them, or an autofit `Model` or `Collection`.
            Left out, the result is a class decorator.
        static: Attributes, as `"name"` or `"Class.name"`, that are static whatever they hold.
        dynamic: Attributes that are traced whatever they hold.
        derived: Attributes that are derived even if no argument moves them. `True` means all that
            the constructor sets, but for its arguments, and fixed strings, bools and ints.
        transient: Attributes that a rebuilt instance does without. In a mapping, each comes with
            a function that makes a fresh value when it is first read.
        opaque: Classes that are never registered, with their subclasses.

    Raises:
        OptionError: A name is unknown, or contradicts another. Nothing is registered then.
        DeclarationError: An attribute cannot be kept in step with the constructor's arguments.

    Examples:
        >>> class Peak:
        ...     def __init__(self, height, step, power):
        ...         self.height, self.step, self.power = height, step, power
        >>> peak = sw.register_model(Peak(3.0, step=0.1, power=2), static="step")
        >>> slopes = jax.grad(lambda p: p.height**p.power)(peak)
        >>> float(slopes.height), slopes.step, slopes.power
        (6.0, 0.1, 2)

        >>> class Disc:
        ...     def __init__(self, radius):
        ...         self.radius, self.area = radius, 3 * radius**2
        >>> disc = sw.register_model(Disc(2.0))
        >>> sw.paths(disc), sw.update(disc, {"radius": 1.0}).area
        (['radius'], 3.0)
    """
    if model is dataclasses.MISSING:
        return lambda cls: register_model(
            cls, static=static, dynamic=dynamic, derived=derived, transient=transient, opaque=opaque
        )
    names = () if isinstance(derived, bool) else derived
    given: dict[Option, Any] = {
        "static": static,
        "dynamic": dynamic,
        "derived": names,
        "transient": transient,
    }
    with registry_lock:
        survey = Survey(_requests(given), _opaque_classes(opaque), derives_all=derived is True)
        survey.walk(model)
        _register(survey)
    return model


def _can_be_static(value: object) -> bool:
    is_number = type(value) in (float, int)  # This is the usual case, and needs no further look.
    return is_number or (split.can_pin(value) and bool(static_keys.key_if_any(value)))


def mark(instance: Any, *, fixed: Iterable[str] = (), free: Iterable[str] = ()) -> None:
    """Overrule the split by value on a new instance of a class that `register_model` registered.

    Other instances, names that the instance lacks, and names given in `register_model`'s options
    are passed over, so a library can call this for every part that it builds.

    Args:
        instance: The instance. Its copies, pickles and rebuilds keep the marks.
        fixed: Attributes that stay concrete for as long as they hold their present value, unless
            that holds an array.
        free: Attributes that are traced even if they hold ints.

    Examples:
        >>> @sw.register_model
        ... class Halo:
        ...     def __init__(self, mass, redshift):
        ...         self.mass, self.redshift = mass, redshift
        >>> halo = Halo(mass=2, redshift=0.5)
        >>> sw.adapters.mark(halo, fixed=["redshift"], free=["mass"])
        >>> sw.paths(halo)
        ['mass']
    """
    registration = classes.registered.get(type(instance))
    if registration is None:
        return
    stored = introspection.stored_attributes(instance)

    def split_by_value(names: Iterable[str], as_traced: bool) -> Iterator[str]:
        for name in filter(stored.__contains__, names):
            role = registration.rules.role_of(name)
            if role in SPLIT_BY_VALUE and (
                split.decide(role, stored[name], registry.meet, instance, name).is_traced
                == as_traced
            ):
                yield name

    to_pin = (name for name in split_by_value(fixed, True) if _can_be_static(stored[name]))
    pins = {name: static_keys.snapshot(stored[name]) for name in to_pin}
    if pins and type(instance).__weakrefoffset__:
        split.pin(instance, pins)
    ints = [n for n in split_by_value(free, False) if split.is_traced_as_parameter(stored[n])]
    if ints:
        introspection.store(instance, TRACED_NAMES, (*stored.get(TRACED_NAMES, ()), *ints))
