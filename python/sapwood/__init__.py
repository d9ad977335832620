"""Ordinary Python classes as JAX pytrees: safe under every transform, cheap to pass to `jit`."""

from sapwood import _integrations as _integrations  # hooks into registration
from sapwood._address.access import annotate, get, paths, update
from sapwood._address.axes import vmap
from sapwood._address.stacking import stack, unstack
from sapwood._backend import name as backend
from sapwood._declare.dataclass import dataclass, field
from sapwood._declare.model import register_model
from sapwood._declare.registry import has_instance_dict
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
from sapwood._fast.jit import jit
from sapwood._fast.packing import Packed, pack
from sapwood._fast.parameters import Parameters
from sapwood._many.loops import map_parts, sum_parts
from sapwood._stable import _v1 as _v1  # what pickles refer to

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
    "map_parts",
    "pack",
    "paths",
    "register_model",
    "stack",
    "sum_parts",
    "unstack",
    "update",
    "vmap",
]
