"""Everything that the native core calls back for: rare values, and the wording of errors."""

from typing import Any

import jax
import numpy as np

from sapwood import _compat
from sapwood._backend import captures, pins, recursion, statics, values
from sapwood._backend.interface import CHILD, MAX_DEPTH, RECORD, Aux
from sapwood._errors import DeclarationError, StructureError, brief, type_name

__all__ = ["CHILD", "MAX_DEPTH", "RECORD"]

TooDeep = values.TooDeep
await_registration = values.await_registration
kind_of = values.kind_of
scan = values.scan
static_key = statics.static_key
snapshot = statics.snapshot
harmless_callables = captures.harmless
pins_by_id = pins.by_id
pin = pins.pin
pin_holds = pins.holds
check_cycle = recursion.check_cycle
check_room = recursion.check_room
nesting_error = recursion.nesting_error
restore_budget = recursion.restore_budget
flatten_one_level = _compat.flatten_one_level
config = jax.config
empty = np.empty


def aux_repr(aux: Aux) -> str:
    shown = (
        f"{name}={'*' if value is CHILD else brief(value)}"
        for name, value in zip(aux.layout.names, aux.values, strict=True)
    )
    return f"{aux.layout.cls.__name__}({', '.join(shown)})"


def aux_reduce(aux: Aux) -> Any:
    return values.declared[aux.layout.cls].reduce_aux(aux)


def undeclared_error(obj: object) -> Exception:
    return DeclarationError(
        f"sapwood was asked to flatten a {type_name(obj)}, which it has not registered. "
        "Pass the class to register_model first."
    )


def not_aux_error(found: object) -> Exception:
    return StructureError(
        f"Cannot rebuild from a {type_name(found)}: pass the aux data that flatten returned."
    )


def child_count_error(aux: Aux, count: int) -> Exception:
    expected = sum(value is CHILD for value in aux.values)
    return StructureError(
        f"Cannot rebuild {aux_repr(aux)} from {count} children: pass {expected}, one for each *."
    )
