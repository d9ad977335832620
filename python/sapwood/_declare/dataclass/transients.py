"""Keeps a dataclass usable once a rebuild has dropped its transient fields.

The methods that the standard decorator writes expect every field to be there. The decorator calls
`allow_for` on a class that has transient fields, to give it methods that do not.
"""

import contextlib
import dataclasses
import reprlib
from typing import Any

from sapwood._declare.dropped import MissingAttributes
from sapwood._rules import introspection
from sapwood._rules.roles import DataclassRules
from sapwood._stable import stable


@stable("repr")
@reprlib.recursive_repr()
def _repr(self: Any) -> str:
    """As the generated one, but passes over fields that a rebuild has dropped for good."""
    shown = []
    for field in dataclasses.fields(self):
        with contextlib.suppress(Exception):  # A constructor may reject the numbers of a gradient.
            shown += [(field.name, getattr(self, field.name))] if field.repr else []
    return f"{type(self).__qualname__}({', '.join(f'{n}={value!r}' for n, value in shown)})"


def forgive_in_repr(cls: Any) -> None:
    if introspection.is_generated(vars(cls).get("__repr__")):
        cls.__repr__ = _repr


@stable("Dropped")
class _Dropped:
    """Stands in a pickle for a field that has no value."""


@stable("get_state")
def _get_state(self: Any) -> list[Any]:
    return [getattr(self, field.name, _Dropped) for field in dataclasses.fields(self)]


@stable("set_state")
def _set_state(self: Any, state: list[Any]) -> None:
    for field, value in zip(dataclasses.fields(self), state, strict=False):
        if value is not _Dropped:
            object.__setattr__(self, field.name, value)


def _order_without_transients(cls: Any, rules: DataclassRules) -> None:
    """`<` must agree with `==`. The standard decorator writes it again, for fewer fields."""
    names = [name for name in rules.kept_names if rules.fields[name].compare]
    ordered = dataclasses.make_dataclass(cls.__name__, names, order=True)
    for name in ("__lt__", "__le__", "__gt__", "__ge__"):
        if introspection.is_generated(vars(cls).get(name)):
            setattr(cls, name, vars(ordered)[name])


def allow_for(cls: Any, rules: DataclassRules) -> None:
    """Replace those of the standard decorator's methods that expect every field to be there."""
    MissingAttributes.install(cls)
    forgive_in_repr(cls)
    if cls.__dataclass_params__.order:
        _order_without_transients(cls, rules)
    pickled_by = (vars(cls).get(name) for name in ("__getstate__", "__setstate__"))
    if all(getattr(method, "__module__", None) == "dataclasses" for method in pickled_by):
        cls.__getstate__, cls.__setstate__ = _get_state, _set_state  # It is frozen, with slots.
