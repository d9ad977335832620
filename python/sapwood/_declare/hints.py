"""What a plain class's source says about its attributes."""

import dis
import inspect
import re
import types
from collections.abc import Iterator
from typing import Any

_MENTIONS_FLOAT = re.compile(r"\b(float|complex)(16|32|64|128|ing)?\b")
_NOT_A_NUMBER = re.compile(r"\b(Callable|type|Type|dict|Dict|Mapping)\[")
_ADJUSTS_ONLY = frozenset({"EXTENDED_ARG", "NOP", "CACHE"})


def _constructors(cls: type) -> Iterator[types.FunctionType]:
    for base in cls.__mro__:
        init = inspect.unwrap(vars(base).get("__init__", int))
        if isinstance(init, types.FunctionType):
            yield init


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
    text = str(getattr(annotation, "__supertype__", annotation))
    return bool(_MENTIONS_FLOAT.search(text)) and not _NOT_A_NUMBER.search(text)


def _holds_floats(default: object) -> bool:
    if type(default) in (tuple, list):
        return any(map(_holds_floats, default))  # type: ignore[call-overload]
    return isinstance(default, float | complex)


def _stored_parameters(init: types.FunctionType) -> Iterator[tuple[str, str]]:
    """The parameter and attribute of each `self.attribute = parameter`."""
    loaded: list[str] = []
    for instruction in dis.get_instructions(init):
        if instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            names = instruction.argval
            loaded += names if isinstance(names, tuple) else [names]
        elif instruction.opname not in _ADJUSTS_ONLY:
            if instruction.opname == "STORE_ATTR" and len(loaded) >= 2:
                yield loaded[-2], instruction.argval
            loaded = []


def float_attributes(cls: type) -> frozenset[str]:
    """The attributes that are meant to be floats, so that an int given for one is a parameter."""
    found = set()
    for base in cls.__mro__[:-1]:
        scope = getattr(inspect.getmodule(base), "__dict__", {})
        found |= {name for name, hint in _annotations(base).items() if _names_floats(hint, scope)}
    for init in _constructors(cls):
        code = init.__code__
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(init.__defaults__ or ()), strict=False))
        defaults |= init.__kwdefaults__ or {}
        floats = {name for name, default in defaults.items() if _holds_floats(default)}
        floats |= {
            n for n, hint in _annotations(init).items() if _names_floats(hint, init.__globals__)
        }
        found |= floats | {f"_{name}" for name in floats}
        found |= {stored for given, stored in _stored_parameters(init) if given in floats}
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
    init = next(_constructors(cls), None)
    return init is None or bool(init.__code__.co_flags & inspect.CO_VARKEYWORDS)
