"""Finds the attributes of a plain class that are meant to be floats.

People type `radius=2` for 2.0. An int is normally a static setting, so that radius would silently
get no gradient. `roles` therefore asks here which attributes the class's annotations and defaults
show to be floats, and traces those for ints too. No user's code is run.
"""

import inspect
import re
import types
from collections.abc import Iterator
from typing import Any

from sapwood._rules.float_flow import Flow, Handover

_MENTIONS_FLOAT = re.compile(r"\b(([Ff]loat|[Cc]omplex)(16|32|64|128|ing)?|Real|Array(Like)?)\b")
_NOT_A_FLOAT = re.compile(r"\b((Callable|type|Type|Literal|U?Int\d*|Integer)\[|Annotated\[int,)")
_MAPPING_KEY = re.compile(r"\b(dict|Dict|Mapping)\[[^,]*,")


def constructors(cls: type) -> Iterator[tuple[type, types.FunctionType]]:
    for base in cls.__mro__:
        init = inspect.unwrap(vars(base).get("__init__", int))
        if isinstance(init, types.FunctionType):
            yield base, init


def annotations_of(owner: Any) -> dict[str, Any]:
    try:
        return dict(inspect.get_annotations(owner))
    except NameError:  # Python 3.14 evaluates them only now, and one is a forward reference.
        annotationlib = __import__("annotationlib")
        return dict(annotationlib.get_annotations(owner, format=annotationlib.Format.STRING))


def _names_floats(annotation: object, scope: dict[str, Any]) -> bool:
    """This goes by the text, since evaluating a string annotation would run the user's code."""
    if isinstance(annotation, str):
        annotation = scope.get(annotation.strip("'\""), annotation)  # It may name an alias.
    if type(annotation).__name__ == "TypeAliasType":
        annotation = annotation.__value__  # type: ignore[attr-defined]
    text = _MAPPING_KEY.sub("", str(getattr(annotation, "__supertype__", annotation)))
    return bool(_MENTIONS_FLOAT.search(text)) and not _NOT_A_FLOAT.search(text)


def _holds_floats(default: object) -> bool:
    if type(default) in (tuple, list):
        return any(map(_holds_floats, default))  # type: ignore[call-overload]
    return isinstance(default, float | complex)


def _float_parameters(init: types.FunctionType, handovers: list[Handover]) -> set[str]:
    """The parameters that are annotated or defaulted as floats, or get one from a subclass."""
    positional = init.__code__.co_varnames[1 : init.__code__.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(init.__defaults__ or ()), strict=False))
    defaults |= init.__kwdefaults__ or {}
    floats = {name for name, default in defaults.items() if _holds_floats(default)}
    floats |= {
        n for n, hint in annotations_of(init).items() if _names_floats(hint, init.__globals__)
    }
    for handover in handovers:
        floats |= handover.keywords
        floats |= {name for index, name in enumerate(positional) if index in handover.positions}
    return floats


def float_attributes(cls: type) -> frozenset[str]:
    """The attributes that are meant to be floats, so that an int given for one is a parameter."""
    attributes = set()
    for base in cls.__mro__[:-1]:
        scope = getattr(inspect.getmodule(base), "__dict__", {})
        attributes |= {
            name for name, hint in annotations_of(base).items() if _names_floats(hint, scope)
        }
    by_name: list[Handover] = []
    by_super: list[Handover] = []
    for base, init in constructors(cls):
        floats = _float_parameters(init, by_super + [h for h in by_name if h.base == base.__name__])
        flow = Flow(init, floats)
        by_name += flow.handovers
        by_super = [each for each in flow.handovers if each.base is None]
        attributes |= floats | {f"_{name}" for name in floats} | flow.attributes
    return frozenset(attributes)
