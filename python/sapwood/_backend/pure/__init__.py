"""The twin: the Python backend, which runs where the native core could not be built.

This module gathers the names of a `Backend`, as `csrc/module.cpp` does, which is why its imports
look unused. Where the core repeats a rule in C++, the twin simply calls the rule. Its hot paths are
written for speed, and so avoid calls where they can.
"""

# ruff: noqa: F401
from sapwood._backend.pure.flattening import (
    declare,
    flatten,
    flatten_with_keys,
    forget_proof,
    note_proof,
)
from sapwood._backend.pure.plans import Caller, dispatch
from sapwood._backend.pure.plans import Plan as make_plan
from sapwood._backend.pure.rebuilding import Layout as make_layout
from sapwood._backend.pure.rebuilding import (
    has_instance_dict,
    make_aux,
    reads_in_place,
    unflatten,
    validate,
)
