"""The twin as a `Backend`. `interface.py` has the contract for each of these names.

It only gathers them, as `csrc/module.cpp` does, which is why the imports look unused.
"""

# ruff: noqa: F401
from sapwood._backend.pure.flatten import flatten, flatten_with_keys
from sapwood._backend.pure.layout import Layout as make_layout
from sapwood._backend.pure.node_class import declare
from sapwood._backend.pure.plan import Caller, dispatch
from sapwood._backend.pure.plan import Plan as make_plan
from sapwood._backend.pure.proofs import forget_proof, note_proof
from sapwood._backend.pure.statics import make_aux, validate
from sapwood._backend.pure.types import has_instance_dict, reads_in_place
from sapwood._backend.pure.unflatten import unflatten
