"""Reads a constructor's signature, and lays out a call of it. No user's code is run."""

import itertools
import types
import weakref
from collections.abc import Mapping
from inspect import Parameter
from typing import Any, Final

from sapwood._rules import float_hints

KEYWORDS: Final = "\0keywords"
"""Among the values for a call, this name has a dict of further keywords."""

_MOST_KEYWORDS = 16


class Constructor:
    """What a class's `__init__` takes.

    Attributes:
        parameters: Its own, with any `*args` but without `**kwargs`.
        inherited: Those of its bases, which it may pass on from its `*args` or `**kwargs`.
        starred: The name of its `*args`, if it has one.
        is_open: Whether it has `**kwargs`.
        keywords: The words in its code, by which it may read its `**kwargs`.
        scopes: The global names that it and its bases' constructors see.
    """

    def __init__(self, cls: type) -> None:
        chain = list(float_hints.constructors(cls))
        signatures = [
            list(float_hints.signature_of(vars(base)["__init__"]).parameters.values())[1:]
            for base, _ in chain
        ]
        own = signatures[0] if chain else []
        self.exists = bool(chain)
        self.is_open = any(each.kind is each.VAR_KEYWORD for each in own)
        self.starred = next((each.name for each in own if each.kind is each.VAR_POSITIONAL), None)
        self.parameters = {each.name: each for each in own if each.kind is not each.VAR_KEYWORD}
        self.inherited: dict[str, Parameter] = {}
        stars = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        for below, signature in itertools.pairwise(signatures):
            if not any(each.kind in stars for each in below):
                break
            for each in signature:
                if each.kind not in stars and each.name not in self.parameters:
                    self.inherited.setdefault(each.name, each)
        inits = [init for _, init in chain]
        texts = (text for init in inits for text in init.__code__.co_consts if type(text) is str)
        self.keywords = list(dict.fromkeys(filter(str.isidentifier, texts)))[:_MOST_KEYWORDS]
        self.scopes = list({id(init.__globals__): init.__globals__ for init in inits}.values())
        self._floats = {name for init in inits for name in float_hints.float_parameters(init)}
        self._floats |= float_hints.float_attributes(cls)

    def is_required(self, parameter: Parameter) -> bool:
        return parameter.default is Parameter.empty and parameter.name != self.starred

    def requires(self, name: str) -> bool:
        """Whether this is an argument that the constructor would not fill in by itself."""
        parameter = self.parameters.get(name)
        return parameter is not None and parameter.default is not None

    def is_float(self, name: str) -> bool:
        """Whether the parameter's annotation or default shows that it is meant for floats."""
        return name in self._floats

    def arguments(self, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The `args` and `kwargs` that give these values to the parameters that they name."""
        kwargs = dict(values)
        kwargs |= kwargs.pop(KEYWORDS, {})
        rest = list(kwargs.pop(self.starred, ())) if self.starred else []
        if self.starred and not self.is_open:  # Only a position can reach a base's parameter.
            rest += [kwargs.pop(name) for name in self.inherited if name in kwargs]
        args = [
            kwargs.pop(name, each.default)
            for name, each in self.parameters.items()
            if each.kind is each.POSITIONAL_ONLY
            or (rest and each.kind is each.POSITIONAL_OR_KEYWORD)
        ]
        return args + rest, kwargs


def literals_in(function: types.FunctionType) -> list[float]:
    """The numbers that are written in a function, at which it may take another branch."""
    return [each for each in function.__code__.co_consts if type(each) in (int, float)]


_known: weakref.WeakKeyDictionary[type, Constructor] = weakref.WeakKeyDictionary()


def constructor_of(cls: type) -> Constructor:
    """Ask only once there is an instance, since cloudpickle makes a class before its methods."""
    return _known.get(cls) or _known.setdefault(cls, Constructor(cls))
