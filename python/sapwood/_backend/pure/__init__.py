"""The Python twin of `csrc/`."""

from sapwood._backend.pure.nodes import (
    declare,
    flatten,
    flatten_with_keys,
    has_instance_dict,
    unflatten,
)
from sapwood._backend.pure.plan import Caller, dispatch, make_plan
from sapwood._backend.pure.statics import make_aux, make_layout, validate

__all__ = [
    "Caller",
    "declare",
    "dispatch",
    "flatten",
    "flatten_with_keys",
    "has_instance_dict",
    "make_aux",
    "make_layout",
    "make_plan",
    "unflatten",
    "validate",
]
