"""Finds the attributes of a plain class that are meant to be floats.

People type `radius=2` for 2.0. An int is normally a static setting, so that radius would silently
get no gradient. `roles` therefore asks here which attributes the class's annotations and defaults
show to be floats, and traces those for ints too. No user's code is run. `_replay` finds those that
store such an argument under another name.
"""

import enum
import inspect
import re
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any

_MENTIONS_FLOAT = re.compile(r"\b(([Ff]loat|[Cc]omplex)(16|32|64|128|ing)?|Real|Array(Like)?)\b")
_NOT_A_FLOAT = re.compile(r"\b((Callable|type|Type|Literal|U?Int\d*|Integer)\[|Annotated\[int,)")
_MAPPING_KEY = re.compile(r"\b(dict|Dict|Mapping)\[[^,]*,")
_DOTTED_NAME = re.compile(r"[A-Za-z_][\w.]*")
_SETTINGS = frozenset({"bool", "bytes", "dtype", "enum", "path", "str"})
_WRAPPERS = frozenset(
    {"dict", "ellipsis", "frozenset", "list", "mapping", "none", "nonetype", "optional"}
    | {"sequence", "set", "tuple", "union", "uniontype"}
)
_DEEPEST_ALIAS = 5  # An alias may refer to itself.
_AS_TEXT = 4  # This is `annotationlib.Format.STRING`, which Python 3.14 brought.


def constructors(cls: type) -> Iterator[tuple[type, types.FunctionType]]:
    for base in cls.__mro__:
        init = inspect.unwrap(vars(base).get("__init__", int))
        if isinstance(init, types.FunctionType):
            yield base, init


def annotations_of(owner: Any) -> dict[str, Any]:
    try:
        return dict(inspect.get_annotations(owner))
    except Exception:  # Python 3.14 evaluates them only now, and one is meant for checkers alone.
        return dict(__import__("annotationlib").get_annotations(owner, format=_AS_TEXT))


def signature_of(function: Any) -> inspect.Signature:
    """As `inspect.signature`, but no annotation is evaluated."""
    options: Any = {"annotation_format": _AS_TEXT} if sys.version_info >= (3, 14) else {}
    return inspect.signature(function, **options)


def _look_up(dotted_name: str, scope: dict[str, Any]) -> object:
    first, *rest = dotted_name.split(".")
    target = scope.get(first)
    for word in rest:
        target = vars(target).get(word) if isinstance(target, types.ModuleType | type) else None
    return target


def _meaning_of(alias: Any) -> object:
    """What a `type` statement or a `NewType` stands for, or None for anything else."""
    if type(alias).__name__ != "TypeAliasType":
        return alias.__supertype__ if isinstance(alias, typing.NewType) else None
    try:
        return alias.__value__
    except Exception:  # It is evaluated only now, and may name what only a checker imports.
        return None


def text_of(annotation: Any, scope: dict[str, Any], depth: int = 0) -> str:
    """An annotation with its aliases spelt out. Evaluating a string would run the user's code."""
    if depth > _DEEPEST_ALIAS:
        return ""

    def spelt_out(word: re.Match[str]) -> str:
        named = _look_up(word[0], scope)
        is_alias = _meaning_of(named) or typing.get_args(named) or isinstance(named, type)
        return text_of(named, scope, depth + 1) if is_alias else word[0]

    if isinstance(annotation, str | typing.ForwardRef):
        text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
        return _DOTTED_NAME.sub(spelt_out, text)
    if meaning := _meaning_of(annotation):
        return text_of(meaning, scope, depth + 1)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return text_of(arguments[0], scope, depth)
    if origin is None:
        is_enum = isinstance(annotation, enum.EnumType)
        return "Enum" if is_enum else str(getattr(annotation, "__name__", annotation))
    inside = ", ".join(text_of(each, scope, depth) for each in arguments)
    return f"{text_of(origin, scope, depth)}[{inside}]"


def _names_floats(annotation: object, scope: dict[str, Any]) -> bool:
    """An alias counts by its own name, such as `Array`, as well as by what it stands for."""
    texts = (_MAPPING_KEY.sub("", text) for text in (str(annotation), text_of(annotation, scope)))
    return any(_MENTIONS_FLOAT.search(text) and not _NOT_A_FLOAT.search(text) for text in texts)


def names_a_setting(annotation: object, scope: dict[str, Any], ints_count: bool) -> bool:
    """Whether the annotation allows only strings, bools, functions and such, or containers."""
    text = text_of(annotation, scope)
    words = {word.rpartition(".")[2].lower() for word in _DOTTED_NAME.findall(text)} - _WRAPPERS
    if words & {"callable", "literal", "type"}:  # Their brackets hold no values of the attribute.
        return True
    return bool(words) and words <= (_SETTINGS | {"int"} if ints_count else _SETTINGS)


def _holds_floats(default: object) -> bool:
    if type(default) in (tuple, list):
        return any(map(_holds_floats, default))  # type: ignore[call-overload]
    return isinstance(default, float | complex)


def float_parameters(init: types.FunctionType) -> set[str]:
    """The parameters that are annotated or defaulted as floats."""
    positional = init.__code__.co_varnames[1 : init.__code__.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(init.__defaults__ or ()), strict=False))
    defaults |= init.__kwdefaults__ or {}
    floats = {name for name, default in defaults.items() if _holds_floats(default)}
    return floats | {
        n for n, hint in annotations_of(init).items() if _names_floats(hint, init.__globals__)
    }


def class_annotations(cls: type) -> Iterator[tuple[str, object, dict[str, Any]]]:
    """Each annotation of the class and its bases, with the names that it can refer to."""
    for base in reversed(cls.__mro__[:-1]):
        scope = getattr(inspect.getmodule(base), "__dict__", {})
        yield from ((name, hint, scope) for name, hint in annotations_of(base).items())


def float_attributes(cls: type) -> frozenset[str]:
    """The attributes that are meant to be floats, so that an int given for one is a parameter."""
    attributes = {n for n, hint, scope in class_annotations(cls) if _names_floats(hint, scope)}
    floats = {name for _, init in constructors(cls) for name in float_parameters(init)}
    return frozenset(attributes | floats | {f"_{name}" for name in floats})
