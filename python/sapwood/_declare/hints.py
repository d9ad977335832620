"""What a plain class's source says about its attributes."""

import inspect
import re
import types
from collections.abc import Iterator
from typing import Any

from sapwood._declare.flow import Flow, Handover

_MENTIONS_FLOAT = re.compile(r"\b(([Ff]loat|[Cc]omplex)(16|32|64|128|ing)?|Real|Array(Like)?)\b")
_NOT_A_FLOAT = re.compile(r"\b((Callable|type|Type|Literal|U?Int\d*|Integer)\[|Annotated\[int,)")
_MAPPING_KEY = re.compile(r"\b(dict|Dict|Mapping)\[[^,]*,")


def _constructors(cls: type) -> Iterator[tuple[type, types.FunctionType]]:
    for base in cls.__mro__:
        init = inspect.unwrap(vars(base).get("__init__", int))
        if isinstance(init, types.FunctionType):
            yield base, init


def _annotations(owner: Any) -> dict[str, Any]:
    try:
        return dict(inspect.get_annotations(owner))
    except NameError:  # Python 3.14 evaluates them only now, and one is a forward reference
        annotationlib = __import__("annotationlib")
        return dict(annotationlib.get_annotations(owner, format=annotationlib.Format.STRING))


def _names_floats(annotation: object, scope: dict[str, Any]) -> bool:
    """Judged from the text, since evaluating a string annotation would run the user's code."""
    if isinstance(annotation, str):
        annotation = scope.get(annotation.strip("'\""), annotation)  # an alias
    if type(annotation).__name__ == "TypeAliasType":
        annotation = annotation.__value__  # type: ignore[attr-defined]
    text = _MAPPING_KEY.sub("", str(getattr(annotation, "__supertype__", annotation)))
    return bool(_MENTIONS_FLOAT.search(text)) and not _NOT_A_FLOAT.search(text)


def _holds_floats(default: object) -> bool:
    if type(default) in (tuple, list):
        return any(map(_holds_floats, default))  # type: ignore[call-overload]
    return isinstance(default, float | complex)


def _float_parameters(init: types.FunctionType, handovers: list[Handover]) -> set[str]:
    """Those annotated or defaulted as floats, or given one by a subclass's constructor."""
    positional = init.__code__.co_varnames[1 : init.__code__.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(init.__defaults__ or ()), strict=False))
    defaults |= init.__kwdefaults__ or {}
    found = {name for name, default in defaults.items() if _holds_floats(default)}
    found |= {n for n, hint in _annotations(init).items() if _names_floats(hint, init.__globals__)}
    for handover in handovers:
        found |= handover.keywords
        found |= {name for index, name in enumerate(positional) if index in handover.positions}
    return found


def float_attributes(cls: type) -> frozenset[str]:
    """The attributes that are meant to be floats, so that an int given for one is a parameter."""
    found = set()
    for base in cls.__mro__[:-1]:
        scope = getattr(inspect.getmodule(base), "__dict__", {})
        found |= {name for name, hint in _annotations(base).items() if _names_floats(hint, scope)}
    by_name: list[Handover] = []
    by_super: list[Handover] = []
    for base, init in _constructors(cls):
        floats = _float_parameters(init, by_super + [h for h in by_name if h.base == base.__name__])
        flow = Flow(init, floats)
        by_name += flow.handovers
        by_super = [each for each in flow.handovers if each.base is None]
        found |= floats | {f"_{name}" for name in floats} | flow.attributes
    return frozenset(found)


def mentioned_names(cls: type) -> set[str]:
    """Every name that the class declares or its methods use: a superset of its attributes."""
    found: set[str] = set()
    for base in cls.__mro__[:-1]:
        found |= vars(base).keys() | _annotations(base).keys()
        for member in vars(base).values():
            inner = (getattr(member, part, None) for part in ("fget", "fset", "func", "__func__"))
            for function in (member, *inner):
                if isinstance(function, types.FunctionType):
                    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
                    found.update(code.co_names, code.co_varnames)
                    found.update(text for text in code.co_consts if isinstance(text, str))
    return {name for name in found if name.isidentifier() and not name.startswith("__")}


def takes_any_attribute(cls: type) -> bool:
    """Whether nothing in the class limits what its instances are given."""
    _, init = next(_constructors(cls), (cls, None))
    return init is None or bool(init.__code__.co_flags & inspect.CO_VARKEYWORDS)
