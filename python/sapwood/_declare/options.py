"""Checks the names that `register_model` is given in `static=`, `dynamic=` and `transient=`.

A misspelt name that was silently accepted would leave the attribute with the wrong role. So each
name must belong to some class of the model, and agree with whatever was said of it before.
"""

import inspect
import types
from typing import Any, NamedTuple

from sapwood._errors import OptionError, listing, nearest
from sapwood._rules import classes, float_hints
from sapwood._rules.roles import FIELD_ROLES, DataclassRules, Option, is_sapwood_dataclass

_Seen = dict[type, set[Any]]
"""The classes of a model, each with the attributes that its instances were seen to have."""


class Request(NamedTuple):
    """One name in one option, as it was typed: `"step"` or `"Grid.step"`."""

    option: Option
    text: str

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
            if other != request.option:
                raise OptionError(
                    f"{cls.__name__}.{request.name} is named in both {other}= and "
                    f"{request.option}=. Registration is permanent: keep one, and restart "
                    "Python if the other came from an earlier call."
                )
            options[cls][request.name] = request.option
    return options


def _targets(request: Request, seen: _Seen) -> list[type]:
    said = f"{request.option}= names {request.text!r}"
    reached = [cls for cls in seen if request.concerns(cls)]
    if not reached:
        names = listing(cls.__name__ for cls in seen) or "none"
        raise OptionError(f"{said}, but the classes to register are: {names}. Name one of them.")
    known = {
        cls: _mentioned_names(cls) | seen[cls] for cls in reached if not is_sapwood_dataclass(cls)
    }
    targets = [cls for cls in known if request.name in known[cls] or _takes_any_attribute(cls)]
    dataclasses = [DataclassRules(cls) for cls in reached if cls not in known]
    declaring = [rules for rules in dataclasses if request.name in rules.fields]
    for rules in declaring:
        role = rules.role_of(request.name)
        declared = next(option for option in FIELD_ROLES if FIELD_ROLES[option] is role)
        if declared != request.option:
            raise OptionError(
                f"{said}, but the dataclass {rules.cls.__name__} declares that field "
                f"{declared}. Change it there, or write 'Class.{request.name}'."
            )
    if not targets and not declaring:
        names_seen = {name for cls in reached for name in seen[cls]}
        raise OptionError(
            f"{said}, which is no attribute of {listing(cls.__name__ for cls in reached)}."
            f"{nearest(request.name, sorted(map(str, names_seen or set().union(*known.values()))))}"
            " If it is set from outside, annotate it in the class body."
        )
    return targets


def _mentioned_names(cls: type) -> set[str]:
    """Every name that the class declares or its methods use: a superset of its attributes."""
    names: set[str] = set()
    for base in cls.__mro__[:-1]:
        names |= vars(base).keys() | float_hints.annotations_of(base).keys()
        for member in vars(base).values():
            inner = (getattr(member, part, None) for part in ("fget", "fset", "func", "__func__"))
            for function in (member, *inner):
                if isinstance(function, types.FunctionType):
                    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
                    names.update(code.co_names, code.co_varnames)
                    names.update(text for text in code.co_consts if isinstance(text, str))
    return {name for name in names if name.isidentifier() and not name.startswith("__")}


def _takes_any_attribute(cls: type) -> bool:
    """Whether nothing in the class limits what its instances are given."""
    _, init = next(float_hints.constructors(cls), (cls, None))
    return init is None or bool(init.__code__.co_flags & inspect.CO_VARKEYWORDS)
