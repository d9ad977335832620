"""Aux data as JSON, for exports. This is a stored format; docs/stored-data.md specifies it.

Decoding imports nothing and calls no code that the data names.
"""

import dataclasses
import enum
import json
import sys
import types
from typing import Any

import jax
import numpy as np

from sapwood._backend import classes, core
from sapwood._backend.interface import CHILD, Aux
from sapwood._declare import pickling, registry
from sapwood._errors import FormatError, StaticValueError, brief, type_name
from sapwood._fast.packing import Packing, packing_for
from sapwood._steps import attribute

VERSION = 1
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}
_PUBLIC_MODULES = ("jax.nn", "jax.numpy", "jax.lax", "jax.scipy.special", "numpy")


class _Unencodable(Exception):
    pass


def _look_up(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    if found is None:
        raise FormatError(f"The export refers to {name}. Import {module} before you load it.")
    for word in path.split("."):
        is_scope = isinstance(found, types.ModuleType | type)
        found = vars(found).get(word) if is_scope else None
        found = found.__func__ if isinstance(found, staticmethod) else found
    if found is None:
        raise FormatError(f"The export refers to {name}. Define it before you load the export.")
    return found


def _reference(value: Any) -> str:
    """A name that finds the value again. JAX's private modules move, so public ones come first."""
    name = getattr(value, "__name__", None)
    candidates = [f"{module}:{name}" for module in _PUBLIC_MODULES]
    if hasattr(value, "__qualname__") and hasattr(value, "__module__"):
        candidates.append(registry.full_name(value))
    for candidate in candidates:
        try:
            if _look_up(candidate) is value:
                return candidate
        except FormatError:
            continue
    raise _Unencodable(value)


def _is_record(cls: Any) -> bool:
    is_known = cls in registry.specs or dataclasses.is_dataclass(cls)
    return isinstance(cls, type) and is_known and not classes.has_c_state(cls)


def _is_namedtuple(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def _dump(value: Any) -> Any:
    cls = type(value)
    if cls in (type(None), bool, int, str):
        return value
    if cls in (float, bytes):
        return [cls.__name__, value.hex()]
    if cls is complex:
        return ["complex", value.real.hex(), value.imag.hex()]
    if cls in _COLLECTIONS.values():
        items = list(map(_dump, value))
        return [cls.__name__, *(items if cls in (tuple, list) else sorted(items, key=json.dumps))]
    if cls is dict:
        return ["dict", *([_dump(key), _dump(item)] for key, item in value.items())]
    if isinstance(value, enum.Enum):
        return [
            "enum",
            _reference(cls),
            _dump(value.value if isinstance(value, enum.Flag) else value.name),
        ]
    if isinstance(value, np.dtype) and value.kind in "biufcV" and not value.names:
        return ["dtype", value.name]
    if (
        isinstance(value, np.number | np.bool_)
        and value.dtype.kind in "biufc"
        and value.itemsize <= 8
    ):
        return ["number", value.dtype.name, _dump(value.item())]
    if cls is Packing:
        return ["packing", _dump_treedef(value.treedef), _dump(value.entries)]
    if _is_namedtuple(cls):
        return ["namedtuple", _reference(cls), *map(_dump, value)]
    if _is_record(cls) and not classes.compares_by_identity(cls):  # or no copy could equal it
        return ["record", _reference(cls), _dump(classes.uncached_attributes(value))]
    return ["name", _reference(value)]


def _dump_aux(aux: Aux) -> list[Any]:
    rows = []
    for name, value in zip(aux.layout.names, aux.values, strict=True):
        try:
            rows.append([_dump(name)] if value is CHILD else [_dump(name), _dump(value)])
        except _Unencodable as error:
            (found,) = error.args
            raise StaticValueError(
                f"Cannot export {attribute(aux.layout.cls, name)}: it holds {brief(found)} "
                f"({type_name(found)}), which has no portable form. Use numbers, strings, enums, "
                "dtypes, frozen dataclasses, module-level functions or containers of these."
            ) from None
    return rows


def _dump_treedef(treedef: Any) -> Any:
    if treedef.node_data() is None:
        return None
    cls, aux = treedef.node_data()
    children = list(map(_dump_treedef, treedef.children()))
    if cls in registry.specs:
        return ["node", children, _reference(cls), _dump_aux(aux)]
    if cls in (type(None), tuple, list, dict):
        return [cls.__name__, children, _dump(aux)]
    if not _is_namedtuple(cls):
        raise _Unencodable(cls)
    return ["namedtuple", children, _reference(cls)]


def encode(aux: Aux) -> bytes:
    return json.dumps({"sapwood": VERSION, "attributes": _dump_aux(aux)}).encode()


def _load_class(name: str, is_fit: Any) -> Any:
    cls = _look_up(name)
    if not is_fit(cls):
        raise FormatError(f"The export refers to {name}, which is now a different kind of thing.")
    return cls


def _load(data: Any) -> Any:
    match data:
        case None | bool() | int() | str():
            return data
        case ["float", str(text)]:
            return float.fromhex(text)
        case ["bytes", str(text)]:
            return bytes.fromhex(text)
        case ["complex", str(real), str(imag)]:
            return complex(float.fromhex(real), float.fromhex(imag))
        case [str(kind), *items] if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](map(_load, items))
        case ["dict", *pairs]:
            return {_load(key): _load(item) for key, item in pairs}
        case ["enum", str(name), member]:
            cls = _load_class(name, lambda found: isinstance(found, enum.EnumType))
            return cls(_load(member)) if issubclass(cls, enum.Flag) else cls[member]
        case ["dtype", str(name)] if name.isidentifier():
            return jax.numpy.dtype(name)
        case ["number", str(name), number] if (
            name.isidentifier() and np.dtype(name).kind in "biufc"
        ):
            return np.dtype(name).type(_load(number))
        case ["packing", treedef, entries]:
            return packing_for(jax.tree.structure(_load_tree(treedef)), _load(entries))
        case ["namedtuple", str(name), *items]:
            return tuple.__new__(_load_class(name, _is_namedtuple), map(_load, items))
        case ["record", str(name), stored]:
            return classes.build(_load_class(name, _is_record), _load(stored))
        case ["name", str(name)]:
            return _look_up(name)
    raise ValueError(f"unknown form {brief(data)}")


def _load_aux(spec: registry.Spec, rows: Any) -> Aux:
    names = [_load(row[0]) for row in rows]
    if type(rows) is not list or len(set(names)) != len(names):
        raise ValueError("the attributes are not a list of distinct names")
    statics = {name: _load(row[1]) for name, row in zip(names, rows, strict=True) if len(row) > 1}
    return pickling.aux_from(spec, names, statics)


def _load_tree(data: Any) -> Any:
    """A tree of the stored structure, with placeholders for leaves."""
    if data is None:
        return object()
    children = list(map(_load_tree, data[1]))
    match data:
        case ["node", _, str(name), rows]:
            spec = pickling.adopt(_load_class(name, lambda found: isinstance(found, type)), {})
            if spec is not None:
                return core.unflatten(_load_aux(spec, rows), children)
        case ["NoneType", _, _]:
            return None
        case ["tuple" | "list" as kind, _, _]:
            return _COLLECTIONS[kind](children)
        case ["dict", _, keys]:
            return dict(zip(_load(keys), children, strict=True))
        case ["namedtuple", _, str(name)]:
            return tuple.__new__(_load_class(name, _is_namedtuple), children)
    raise ValueError(f"unknown node {brief(data)}")


def decode(spec: registry.Spec, blob: bytes) -> Aux:
    name = spec.cls.__name__
    try:
        data = json.loads(blob)
        if data["sapwood"] != VERSION:
            raise FormatError(
                f"The export describes {name} in format {brief(data['sapwood'])}, but this release "
                f"reads format {VERSION}. Upgrade sapwood."
            )
        return _load_aux(spec, data["attributes"])
    except FormatError:
        raise
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise FormatError(
            f"The export's description of {name} is damaged, or no longer fits the class "
            f"({type_name(error)}: {error}). Export the function again."
        ) from None
