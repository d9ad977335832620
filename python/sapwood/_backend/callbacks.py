"""Everything that the native core reads from Python, or calls back for.

The core handles common values itself. For rare values, and for the wording of every error, it
looks a name up in this module; `csrc/callbacks.h` is the other end. Most of these names come
straight from the rules, which is why the imports look unused.
"""

# ruff: noqa: F401

from functools import partial

from numpy import empty, ndarray

from sapwood._backend.interface import CHILD, Aux
from sapwood._compat import DEBUGGING, X64, Tracer, flatten_one_level
from sapwood._errors import DeclarationError, StructureError, brief, type_name
from sapwood._rules.classes import await_registration
from sapwood._rules.contents import MAX_DEPTH, TooDeep, category_of, scan
from sapwood._rules.introspection import slot_for, stored_attributes
from sapwood._rules.limits import check_tree, nesting_error, watch_descent
from sapwood._rules.roles import TRACED_NAMES
from sapwood._rules.split import pin, pin_holds, pins_in_class
from sapwood._rules.static_keys import (
    global_functions,
    harmless_callables,
    keys_by_id,
    snapshot,
    static_key,
)


def aux_repr(aux: Aux) -> str:
    shown = (
        f"{name}={'*' if value is CHILD else brief(value)}"
        for name, value in zip(aux.layout.names, aux.values, strict=True)
    )
    return f"{aux.layout.cls.__name__}({', '.join(shown)})"


def undeclared_error(obj: object) -> Exception:
    return DeclarationError(
        f"sapwood was asked to flatten a {type_name(obj)}, which it has not registered. "
        "Pass the class to register_model first."
    )


def not_aux_error(given: object) -> Exception:
    return StructureError(
        f"Cannot rebuild from a {type_name(given)}: pass the aux data that flatten returned."
    )


def child_count_error(aux: Aux, count: int) -> Exception:
    expected = sum(value is CHILD for value in aux.values)
    return StructureError(
        f"Cannot rebuild {aux_repr(aux)} from {count} children: pass {expected}, one for each *."
    )
