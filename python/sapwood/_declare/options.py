"""Checks the names that `register_model` is given in `static=` and its other options.

A misspelt name that was silently accepted would leave the attribute with the wrong role. So each
name must belong to some class of the model, and agree with whatever was said of it before.
"""

import inspect
from typing import Any, NamedTuple

from sapwood._errors import OptionError, listing, nearest
from sapwood._rules import classes, constructors, introspection
from sapwood._rules.constructors import constructor_of
from sapwood._rules.roles import FIELD_ROLES, DataclassRules, Factory, Option, is_sapwood_dataclass

_Seen = dict[type, set[Any]]
"""The classes of a model, each with the attributes that its instances were seen to have."""


class Request(NamedTuple):
    """One name in one option, as it was typed: `"step"` or `"Grid.step"`."""

    option: Option
    text: str
    factory: Factory | None = None

    @property
    def name(self) -> str:
        return self.text.rpartition(".")[2]

    def concerns(self, cls: type) -> bool:
        owner = self.text.rpartition(".")[0]
        return not owner or any(owner in (base.__name__, base.__qualname__) for base in cls.__mro__)


def options_by_class(requests: list[Request], seen: _Seen) -> dict[type, dict[str, Option]]:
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


def refuse_wide_names(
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
            if request.name not in classes.told_of(cls).options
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
