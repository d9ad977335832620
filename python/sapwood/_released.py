"""Keeps pickles that refer to sapwood's public functions working while private modules move.

A pickle names a function by its `__module__`. That happens whenever a user's object holds one of
ours, or cloudpickle stores a method that calls one.
"""

import sys
import types

_MOVED = {
    "_address": "sapwood",
    "_address.access": "sapwood",
    "_address.axes": "sapwood",
    "_address.compare": "sapwood._explain.diff",
    "_address.stacking": "sapwood",
    "_declare.adapters": "sapwood.adapters",
    "_fast": "sapwood",
    "_fast.jit": "sapwood",
    "_fast.packing": "sapwood",
}
"""Pickles of format 1 may name these modules. Each maps to one that has the same names today."""


def publish(*public_modules: types.ModuleType) -> None:
    """Make new pickles name only the public modules, and let old ones find what they name."""
    for module in public_modules:
        for name in module.__all__:
            if callable(member := getattr(module, name)):
                member.__module__ = module.__name__
    sys.modules.update({f"sapwood.{old}": sys.modules[new] for old, new in _MOVED.items()})
