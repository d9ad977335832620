"""`register_model`, which registers the classes that a model is made of, and `mark`.

It works in stages, so that an error leaves nothing half registered. A `Survey` walks the model, the
names in the options are checked, and only then does the registry hear of anything. A misspelt name
would leave an attribute with the wrong role, so each must belong to some class of the model, and
agree with whatever was said of it before.

`mark` lets a fitting library overrule the split by value for one instance. It writes pins for what
is fixed and traced names for what is free, both of which `_rules/split.py` explains.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, overload

from sapwood._declare import codec, registry
from sapwood._declare.survey import Request, Survey
from sapwood._errors import OptionError, as_names, brief, listing, nearest, warn
from sapwood._rules import classes, constructors, introspection, split, static_keys
from sapwood._rules.constructors import constructor_of
from sapwood._rules.roles import (
    EVERY_OTHER,
    FIELD_ROLES,
    SPLIT_BY_VALUE,
    TRACED_NAMES,
    DataclassRules,
    Factory,
    Option,
    is_sapwood_dataclass,
)
from sapwood._tables import holding, registry_lock, see_through

_Model = TypeVar("_Model")
_Names = str | Iterable[str]
_Classes = type | Iterable[type]
_Seen = dict[type, set[Any]]
"""The classes of a model, each with the attributes that its instances were seen to have."""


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


def _options_by_class(requests: list[Request], seen: _Seen) -> dict[type, dict[str, Option]]:
    """Each class's new options, checked against each other and against its earlier ones."""
    options: dict[type, dict[str, Option]] = {cls: {} for cls in seen}
    for request in requests:
        for cls in _targets(request, seen):
            earlier = classes.registered[cls].own_options if cls in classes.registered else {}
            other = (earlier | options[cls]).get(request.name, request.option)
            # A refusal of what derived= names is settled by naming it again.
            is_mended = other == "derived" and request.name not in options[cls]
            if other != request.option and not is_mended:
                raise OptionError(
                    f"{cls.__name__}.{request.name} is named in both {other}= and "
                    f"{request.option}=. Registration is permanent: keep one, and restart "
                    "Python if the other came from an earlier call."
                )
            options[cls][request.name] = request.option
    return options


def _refuse_wide_names(
    requests: list[Request], options: dict[type, dict[str, Option]], named: set[type]
) -> None:
    """A bare name that is meant for one class would also freeze a parameter of an older model."""
    for request in requests:
        if request.option != "static" or request.text != request.name:
            continue
        hit = {cls: classes.registered.get(cls) for cls in options if request.name in options[cls]}
        earlier = [
            cls.__name__
            for cls, registration in hit.items()
            if registration and registration.declared_by and cls not in named
            if request.name not in classes.facts_of(cls).options
        ]
        calls = {registration and registration.declared_by for registration in hit.values()}
        if earlier and len(calls) > 1:
            meant = next((c.__name__ for c in hit if c.__name__ not in earlier), earlier[0])
            raise OptionError(
                f"static={request.text!r} also applies to {listing(earlier)}, which an earlier "
                f"call registered, so {request.name} would be static in every such instance. Name "
                f"each class that you mean, as in static='{meant}.{request.name}'."
            )


def _targets(request: Request, seen: _Seen) -> list[type]:
    said = f"{request.option}= names {request.text!r}"
    reached = [cls for cls in seen if request.concerns(cls)]
    if not reached:
        names = listing(cls.__name__ for cls in seen) or "none"
        raise OptionError(f"{said}, but the classes to register are: {names}. Name one of them.")
    known = {cls: mentioned_names(cls) | seen[cls] for cls in reached}
    targets: list[type] = []
    declaring: list[type] = []
    for cls in reached:
        rules = DataclassRules(cls) if is_sapwood_dataclass(cls) else None
        if rules and request.name in rules.declared and not _is_for_the_replay(request, rules):
            _check_agrees(request, rules)
            # For a field, dynamic= still says that JAX may have the value as it is.
            (targets if request.option == "dynamic" else declaring).append(cls)
        elif (
            request.name in known[cls]
            or request.name in classes.findings_of(cls).derived
            or (not rules and _takes_any_attribute(cls))
        ):
            targets.append(cls)
    if request.option == "derived" and targets:
        targets = _deriving(request, targets, known)
    if not targets and not declaring:
        names_seen = {name for cls in reached for name in seen[cls]}
        raise OptionError(
            f"{said}, which is no attribute of {listing(cls.__name__ for cls in reached)}."
            f"{nearest(request.name, sorted(map(str, names_seen or set().union(*known.values()))))}"
            " If it is set from outside, annotate it in the class body."
        )
    return targets


def _is_for_the_replay(request: Request, rules: DataclassRules) -> bool:
    """Whether the request is about a field that the constructor may compute or fill."""
    if request.name not in rules.open_fields:
        return False
    is_argument = rules.fields[request.name].init and not request.name.startswith("_")
    return not is_argument or request.option == "derived"


def _check_agrees(request: Request, rules: DataclassRules) -> None:
    role = rules.role_of(request.name)
    declared = next(option for option in FIELD_ROLES if FIELD_ROLES[option] is role)
    if declared != request.option:
        raise OptionError(
            f"{request.option}= names {request.text!r}, but the dataclass {rules.cls.__name__} "
            f"declares that field {declared}. Change it there, or write 'Class.{request.name}'."
        )


def _deriving(request: Request, targets: list[type], known: dict[type, set[Any]]) -> list[type]:
    """Those of the classes that could derive the attribute, since it is not their argument."""
    having = [cls for cls in targets if request.name in known[cls]]
    deriving = [cls for cls in having if not constructor_of(cls).requires(request.name)]
    if having and not deriving:
        raise OptionError(
            f"derived= names {request.text!r}, which is an argument of {having[0].__name__}'s "
            "constructor. To keep it from varying, name it in static= or in Parameters(fixed=...)."
        )
    return deriving


def mentioned_names(cls: type) -> set[str]:
    """Every name that the class declares or its methods use: a superset of its attributes."""
    names: set[str] = set()
    for base in cls.__mro__[:-1]:
        names |= vars(base).keys() | constructors.annotations_of(base).keys()
    for _, method in introspection.methods_of(cls):
        code = method.__code__
        names.update(code.co_names, code.co_varnames)
        names.update(text for text in code.co_consts if isinstance(text, str))
    return {name for name in names if name.isidentifier() and not name.startswith("__")}


def _takes_any_attribute(cls: type) -> bool:
    """Whether nothing in the class limits what its instances are given."""
    _, init = next(constructors.constructors(cls), (cls, None))
    return init is None or bool(init.__code__.co_flags & inspect.CO_VARKEYWORDS)


@holding(registry_lock)
def _register(model: object, given: Mapping[Option, Any], opaque: Any, derives_all: bool) -> None:
    """Check all that a survey finds, and only then register it."""
    survey = Survey(_requests(given), _opaque_classes(opaque), derives_all)
    survey.walk(model)
    options = _options_by_class(survey.requests, survey.attributes)
    survey.raise_refusal()
    _refuse_wide_names(survey.requests, options, survey.named)
    for cls, reason in survey.refused.items():
        warn(f"register_model cannot register {cls.__name__}, so it stays one leaf: {reason}.")
    if survey.derives_all:
        survey.raise_failure()  # A class that is registered later would miss the option.
        options = {cls: {**options[cls], EVERY_OTHER: "derived"} for cls in options}
    fit = survey.fit_classes([cls for cls in options if options[cls]])
    see_through(functools.partial(_commit, survey, {cls: options[cls] for cls in fit}, object()))


def _commit(survey: Survey, options: Mapping[type, Mapping[str, Option]], call: object) -> None:
    classes.opaque_classes.update(survey.opaque)
    for cls in options:
        if registration := registry.register_surveyed(cls, survey):
            registration.declared_by = registration.declared_by or call
            registration.opaque_names.update(map(introspection.full_name, survey.opaque))
            factories = {n: f for n, f in survey.factories_for(cls).items() if n in options[cls]}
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
    override that. Calling it again is harmless: it adds to earlier options, and tells
    `flax.serialization` of every registered class if Flax has been imported since.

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
    _register(model, given, opaque, derives_all=derived is True)
    codec.teach_flax()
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

    def is_split_as(name: str, traced: bool) -> bool:
        role = registration.rules.role_of(name)
        if name not in stored or role not in SPLIT_BY_VALUE:
            return False
        decision = split.decide(role, stored[name], registry.admit_value, instance, name)
        return decision.is_traced == traced

    to_pin = (n for n in fixed if is_split_as(n, True) and _can_be_static(stored[n]))
    pins = {name: static_keys.snapshot(stored[name]) for name in to_pin}
    if pins and type(instance).__weakrefoffset__:
        split.pin(instance, pins)
    ints = [n for n in free if is_split_as(n, False) and split.is_traced_as_parameter(stored[n])]
    if ints:
        introspection.store(instance, TRACED_NAMES, (*stored.get(TRACED_NAMES, ()), *ints))
