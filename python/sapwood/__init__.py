"""Ordinary Python classes as JAX pytrees: safe under every transform, cheap to pass to `jit`.

This module and `sapwood.adapters` are the whole public surface. The examples in the docstrings take
`import sapwood as sw`, `import jax`, `import jax.numpy as jnp` and `import numpy as np` as read.
"""

import sys as _sys

from sapwood import _integrations, _stored, adapters
from sapwood._backend import name as backend
from sapwood._batching.axes import stack, unstack, vmap
from sapwood._declare.dataclass import dataclass, field
from sapwood._declare.model import register_model
from sapwood._declare.registry import has_instance_dict
from sapwood._dispatch.jit import jit
from sapwood._dispatch.pack import Packed, pack
from sapwood._errors import (
    CheckError,
    DeclarationError,
    FormatError,
    LeafError,
    OptionError,
    PathError,
    SapwoodError,
    SapwoodWarning,
    StaticValueError,
    StructureError,
)
from sapwood._explain.check import check
from sapwood._explain.describe import describe
from sapwood._explain.diff import diff
from sapwood._files.loading import load
from sapwood._files.saving import save
from sapwood._many.loops import map_parts, sum_parts
from sapwood._parameters.parameters import Parameters
from sapwood._paths.access import annotate, get, paths, update
from sapwood._stored import _v1 as _v1  # Pickles refer to this.

__all__ = [
    "CheckError",
    "DeclarationError",
    "FormatError",
    "LeafError",
    "OptionError",
    "Packed",
    "Parameters",
    "PathError",
    "SapwoodError",
    "SapwoodWarning",
    "StaticValueError",
    "StructureError",
    "annotate",
    "backend",
    "check",
    "dataclass",
    "describe",
    "diff",
    "field",
    "get",
    "has_instance_dict",
    "jit",
    "load",
    "map_parts",
    "pack",
    "paths",
    "register_model",
    "save",
    "stack",
    "sum_parts",
    "unstack",
    "update",
    "vmap",
]

_integrations.connect()
_stored.publish(_sys.modules[__name__], adapters)
