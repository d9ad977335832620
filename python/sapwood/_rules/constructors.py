"""Says which attributes of an instance are its constructor's arguments. No user's code is run.

A model's parameters are those arguments. `suspects` warns of other numbers on an instance, and
`replay` calls the constructor again to compute them. Both learn from a `Constructor` where each
argument is stored.
"""

import dis
import enum
import inspect
import types
import weakref
from collections.abc import Iterator, Mapping
from inspect import Parameter
from typing import Any

from sapwood._locks import lockless_cached_property
from sapwood._rules import float_hints, introspection
from sapwood._rules.float_flow import Flow

_INITIALIZERS = ("__init__", "__post_init__", "__attrs_post_init__")
_BUILDERS = (*_INITIALIZERS, "__setstate__")


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def _assigned_by(function: types.FunctionType) -> set[str]:
    codes = _codes_in(function.__code__)
    steps = (step for code in codes for step in dis.get_instructions(code))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def _keys_read(init: types.FunctionType, kwargs: str) -> Iterator[str]:
    """The keys in `kwargs["key"]`, `kwargs.get("key")` and the like, which are arguments too."""
    steps = list(dis.get_instructions(init))
    for step, second, third in zip(steps, steps[1:], steps[2:], strict=False):
        loaded = step.argval[-1:] if isinstance(step.argval, tuple) else (step.argval,)
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and loaded == (kwargs,):
            is_call = second.argval in ("get", "pop", "setdefault")
            key = third if is_call else second
            if key.opname == "LOAD_CONST" and (is_call or third.opname.startswith("BINARY_")):
                yield from [key.argval] * isinstance(key.argval, str)


def _forwards(init: types.FunctionType) -> bool:
    """Whether it calls a base's constructor with `*args` or `**kwargs`."""
    has_stars = any(step.opname == "CALL_FUNCTION_EX" for step in dis.get_instructions(init))
    return has_stars and "__init__" in init.__code__.co_names


def _texts_in(init: types.FunctionType) -> set[object]:
    groups = (each if isinstance(each, tuple) else (each,) for each in init.__code__.co_consts)
    return {text for group in groups for text in group if isinstance(text, str)}


class Constructor:
    """What a class's `__init__` takes, with what its bases' take through `**kwargs`."""

    def __init__(self, cls: type) -> None:
        self.methods = list(introspection.methods_of(cls))
        self.parameters: dict[str, Parameter] = {}
        self.is_open = False  # Whether any keyword is accepted, and may become an attribute.
        self.keyword_holders: set[str] = set()  # `**kwargs` is assigned to these attributes.
        self.scope: dict[str, Any] = {}
        fixed: set[object] = set()  # A subclass passes these keywords to its base itself.
        for depth, (base, init) in enumerate(float_hints.constructors(cls)):
            self.scope = self.scope or init.__globals__
            _, *parameters = float_hints.signature_of(vars(base)["__init__"]).parameters.values()
            kwargs = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
            forwards = bool(kwargs) and _forwards(init)
            for each in parameters:
                is_starred = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
                if not is_starred and each.name not in fixed:
                    kind = each.KEYWORD_ONLY if depth else each.kind
                    self.parameters.setdefault(each.name, each.replace(kind=kind))
                elif each.kind is each.VAR_POSITIONAL and not (depth or forwards):
                    self.parameters[each.name] = each
            for key in _keys_read(init, kwargs) if kwargs else ():
                if key.isidentifier():
                    self.parameters.setdefault(key, Parameter(key, Parameter.KEYWORD_ONLY))
            if not forwards:
                self.is_open = bool(kwargs)
                self.keyword_holders = (
                    {kwargs, *Flow(init, {kwargs}).attributes} if kwargs else set()
                )
                break
            fixed |= _texts_in(init)

    @lockless_cached_property
    def assigned(self) -> set[str]:
        """The attributes that the class's own code assigns by name."""
        return {name for _, method in self.methods for name in _assigned_by(method)}

    @lockless_cached_property
    def built(self) -> set[str]:
        """The attributes that `__init__` or a `__post_init__` assigns by name.

        A saved file is compared with this, so widening it would refuse files that opened before.
        """
        builders = (method for name, method in self.methods if name in _INITIALIZERS)
        own = (each for each in builders if str(each.__module__).partition(".")[0] != "sapwood")
        return {name for method in own for name in _assigned_by(method)}

    @lockless_cached_property
    def codes(self) -> frozenset[types.CodeType]:
        return frozenset(code for _, method in self.methods for code in _codes_in(method.__code__))

    @lockless_cached_property
    def _later_methods(self) -> list[types.FunctionType]:
        """The methods that are not a part of building an instance."""
        builders = [method for name, method in self.methods if name in _BUILDERS]
        helpers = {name for method in builders for name in method.__code__.co_names}
        return [method for name, method in self.methods if name not in {*_BUILDERS, *helpers}]

    @lockless_cached_property
    def settable(self) -> set[str]:
        """The attributes in which a method stores its own argument, as `set_mask(mask)` does."""
        names: set[str] = set()
        for method in self._later_methods:
            code = method.__code__
            arguments = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
            if arguments and (assigned := _assigned_by(method)):
                is_setter = method.__name__.startswith(("set_", "load", "attach"))
                names |= assigned if is_setter else Flow(method, set(arguments)).attributes
        return names

    def looks_like_cache(self, name: str) -> bool:
        """Whether it is called one, or is private and a method that is no setter fills it."""
        if "cache" in name.lower() or "memo" in name.lower().split("_"):
            return True
        is_filled = any(name in _assigned_by(method) for method in self._later_methods)
        return name.startswith("_") and is_filled and name not in self.settable

    def sources(self, stored: Mapping[Any, Any]) -> dict[str, Any]:
        """For each parameter whose argument is stored, the attribute that holds it."""
        return {
            name: name if name in stored else f"_{name}"
            for name in self.parameters
            if name in stored or f"_{name}" in stored
        }

    def unstored(self, stored: Mapping[Any, Any]) -> list[Parameter]:
        sources = self.sources(stored)
        return [each for name, each in self.parameters.items() if name not in sources]

    def further_keywords(self, stored: Mapping[Any, Any]) -> list[Any]:
        """The attributes that came through `**kwargs`, or that may hold what did."""
        if not self.is_open:
            return []
        named = set(self.sources(stored).values())
        return [
            name
            for name, value in stored.items()
            if name not in named and isinstance(name, str) and not name.startswith("__")
            if name not in self.assigned
            or (isinstance(value, dict) and not self.looks_like_cache(name))
        ]

    def given(self, stored: Mapping[Any, Any]) -> list[Any]:
        """The attributes that are arguments."""
        return [*self.sources(stored).values(), *self.further_keywords(stored)]

    def arguments(self, stored: Mapping[Any, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The `args` and `kwargs` that would make an instance that stores these attributes."""
        args, kwargs = [], {}
        kinds = {each.kind for each in self.parameters.values()}
        for name, source in self.sources(stored).items():
            kind = self.parameters[name].kind
            if kind is Parameter.VAR_POSITIONAL:
                args += stored[source]
            elif kind is Parameter.POSITIONAL_ONLY or (
                kind is Parameter.POSITIONAL_OR_KEYWORD and Parameter.VAR_POSITIONAL in kinds
            ):
                args.append(stored[source])
            else:
                kwargs[name] = stored[source]
        for name in self.further_keywords(stored):
            if name in self.keyword_holders and isinstance(stored[name], dict):
                kwargs |= stored[name]
            elif name not in self.assigned:
                kwargs[name] = stored[name]
        return args, kwargs

    def may_be_numeric(self, parameter: Parameter) -> bool:
        """Unless its default or its annotation says otherwise, an argument may hold numbers."""
        default = parameter.default
        is_setting = isinstance(default, str | bytes | bool | enum.Enum) or (
            inspect.isroutine(default)
            or (isinstance(default, type) and default is not Parameter.empty)
        )
        return not is_setting and not float_hints.names_a_setting(
            parameter.annotation, self.scope, ints_count=False
        )


_known: weakref.WeakKeyDictionary[type, Constructor] = weakref.WeakKeyDictionary()


def constructor_of(cls: type) -> Constructor:
    """Ask only once there is an instance, since cloudpickle makes a class before its methods."""
    return _known.get(cls) or _known.setdefault(cls, Constructor(cls))
