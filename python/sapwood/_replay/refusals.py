"""Words the refusal of an instance whose attributes could not be kept in step."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sapwood._errors import DeclarationError, listing
from sapwood._rules import classes, scanning
from sapwood._rules.scanning import Holds
from sapwood._steps import attribute


class Problem(NamedTuple):
    values: Mapping[Any, Any]  # These are the attributes in question.
    reason: str
    is_cache: bool = False
    can_derive: bool = False

    def error(self, cls: type) -> DeclarationError:
        def quoted(names: list[Any]) -> str:
            sites = [attribute(cls, name) for name in names]
            return repr(sites[0] if len(sites) == 1 else sites)

        names = list(self.values)
        is_field = classes.rules_of(cls).traces_all
        traced = [
            n
            for n in names
            if is_field or scanning.scan(self.values[n]) & (Holds.TRACED | Holds.UNREGISTERED)
        ]
        options = {"dynamic": traced, "static": [name for name in names if name not in traced]}
        settle = ", ".join(f"{option}={quoted(some)}" for option, some in options.items() if some)
        fix = f"pass {settle} to register_model"
        if self.can_derive:
            fix += f". To have the constructor compute it, pass derived={quoted(names)}, or those of them that you did not give"
        if self.is_cache:
            empties = {
                attribute(cls, n): "dict"
                if isinstance(self.values[n], dict)
                else "list"
                if isinstance(self.values[n], list)
                else "lambda: None"
                for n in names
            }
            factories = ", ".join(f"{site!r}: {factory}" for site, factory in empties.items())
            fix += f". To start it afresh after each transform, pass transient={{{factories}}}"
        return DeclarationError(
            f"sapwood cannot keep {listing(attribute(cls, name) for name in names)} in step with "
            f"the arguments of {cls.__name__}: {self.reason}. To keep "
            f"{'each' if names[1:] else 'it'} as a value of its own, which follows nothing, {fix}."
        )
