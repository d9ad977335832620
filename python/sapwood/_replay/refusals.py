"""Words the refusal of an instance whose attributes could not be kept in step."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sapwood._errors import DeclarationError, listing
from sapwood._rules import classes, scanning
from sapwood._rules.scanning import Holds
from sapwood._steps import attribute


def _quoted(cls: type, names: list[Any]) -> str:
    sites = [attribute(cls, name) for name in names]
    return repr(sites if sites[1:] else sites[0])


def _holds_parameters(value: Any) -> bool:
    return bool(scanning.scan(value) & (Holds.TRACED | Holds.UNREGISTERED))


def _factory(value: Any) -> str:
    return type(value).__name__ if type(value) in (dict, list) else "lambda: None"


class Problem(NamedTuple):
    values: Mapping[Any, Any]  # These are the attributes in question.
    reason: str
    is_cache: bool = False
    can_derive: bool = False

    def error(self, cls: type) -> DeclarationError:
        names, is_field = list(self.values), classes.rules_of(cls).traces_all
        traced = [name for name in names if is_field or _holds_parameters(self.values[name])]
        options = {"dynamic": traced, "static": [name for name in names if name not in traced]}
        keep = ", ".join(f"{word}={_quoted(cls, some)}" for word, some in options.items() if some)
        message = (
            f"sapwood cannot keep {listing(attribute(cls, name) for name in names)} in step with "
            f"the arguments of {cls.__name__}: {self.reason}. To keep "
            f"{'each' if names[1:] else 'it'} as a value of its own, which follows nothing, pass "
            f"{keep} to register_model."
        )
        if self.can_derive:
            message += (
                f" To have the constructor compute it, pass derived={_quoted(cls, names)}, without "
                "any that you gave as an argument."
            )
        if self.is_cache:
            factories = ", ".join(
                f"{attribute(cls, n)!r}: {_factory(self.values[n])}" for n in names
            )
            message += f" To start it afresh after each transform, pass transient={{{factories}}}."
        return DeclarationError(message)
