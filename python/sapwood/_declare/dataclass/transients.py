"""Keeps a dataclass usable once a rebuild has dropped its transient fields.

The methods that the standard decorator writes expect every field to be there. The decorator calls
`allow_for` on a class that has transient fields, to give it methods that do not.
"""

import dataclasses
import reprlib
from typing import Any

from sapwood._declare.dataclass import methods
from sapwood._declare.dropped import MissingAttributes
from sapwood._rules.roles import DataclassRules
from sapwood._stable import stable


@stable("repr")
@reprlib.recursive_repr()
def _repr(self: Any) -> str:
    """As the generated one, but passes over fields that a rebuild has dropped."""
    shown = (f.name for f in dataclasses.fields(self) if f.repr and hasattr(self, f.name))
    return f"{type(self).__qualname__}({', '.join(f'{n}={getattr(self, n)!r}' for n in shown)})"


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
        if methods.is_generated(vars(cls).get(name)):
            setattr(cls, name, vars(ordered)[name])


def allow_for(cls: Any, rules: DataclassRules) -> None:
    """Replace those of the standard decorator's methods that expect every field to be there."""
    MissingAttributes.install(cls)
    if methods.is_generated(vars(cls).get("__repr__")):
        cls.__repr__ = _repr
    if cls.__dataclass_params__.order:
        _order_without_transients(cls, rules)
    pickled_by = (vars(cls).get(name) for name in ("__getstate__", "__setstate__"))
    if all(getattr(method, "__module__", None) == "dataclasses" for method in pickled_by):
        cls.__getstate__, cls.__setstate__ = _get_state, _set_state  # It is frozen, with slots.
