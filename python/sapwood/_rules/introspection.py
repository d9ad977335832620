"""Reads facts about classes, and reads and writes instances, without running any of their code.

A user's class may override `__getattr__`, `__setattr__` or `__dict__` itself. Everything here goes
around such hooks, to the slots and the dict in which Python really keeps the attributes.
"""

import copy
import dataclasses
import dis
import enum
import inspect
import os
import struct
import sys
import types
import zlib
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

_POINTER = struct.calcsize("P")
_HEAP_TYPE = 1 << 9
_LIBRARIES = frozenset({"jax", "jaxlib", "ml_dtypes", "numpy", "sapwood"})
_STDLIB_FOLDER = os.path.dirname(enum.__file__)

known_descriptors: dict[type, tuple[tuple[Any, ...], Any]] = {}
"""The slots and the dict's descriptor of each registered class, which lives for ever anyway."""


_PACKAGES = frozenset(
    """
    PIL astropy astroquery awkward bokeh cartopy cupy dask dateutil distributed emcee fitsio fsspec
    geopandas h5netcdf h5py healpy matplotlib mpi4py mpl_toolkits mpmath netCDF4 networkx numba
    pandas pint plotly polars pyarrow pyproj pytz quantities rasterio requests rich seaborn shapely
    skimage sklearn sparse scipy sqlalchemy statsmodels sympy tables tensorflow torch tqdm unyt
    xarray zarr
    """.split()  # noqa: SIM905 - A list would take a line for each name.
)


def find_in_mro(cls: type, name: object, default: Any = None) -> Any:
    """A class attribute as it was written, with no descriptor run."""
    for base in cls.__mro__:
        if name in vars(base):
            return vars(base)[name]  # type: ignore[index]
    return default


def full_name(definition: Any) -> str:
    """The name of a class or function. It is the same in a script and in the script's workers."""
    module = "__main__" if definition.__module__ == "__mp_main__" else definition.__module__
    return f"{module}:{definition.__qualname__}"


def family(cls: type) -> list[type]:
    """The class and all that derive from it."""
    members = [cls]
    for member in members:
        children: list[type] = type.__subclasses__(member)
        members += [child for child in children if child not in members]
    return members


def methods_of(cls: type) -> Iterator[tuple[str, types.FunctionType]]:
    """Each function that the class or a base defines, with those of its properties."""
    for base in cls.__mro__[:-1]:
        for name, member in vars(base).items():
            parts = "fget", "fset", "fdel", "func", "__func__", "__wrapped__"
            for function in (member, *(getattr(member, part, None) for part in parts)):
                if isinstance(function, types.FunctionType):
                    unwrapped = inspect.unwrap(function)
                    yield name, unwrapped if isinstance(unwrapped, types.FunctionType) else function


def _steps_of(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _steps_of(constant)


def assigned_by(function: types.FunctionType) -> set[str]:
    """The attributes that a function assigns by name, where running it to see is not safe."""
    return {step.argval for step in _steps_of(function.__code__) if step.opname == "STORE_ATTR"}


def assigns_items(function: types.FunctionType) -> bool:
    return any(step.opname == "STORE_SUBSCR" for step in _steps_of(function.__code__))


def is_generated(method: Any) -> bool:
    """Whether the standard library's dataclass decorator wrote the method."""
    while hasattr(method, "__wrapped__"):
        method = method.__wrapped__
    code = getattr(method, "__code__", None)
    return code is not None and code.co_qualname.startswith("__create_fn__.")


def field_records(cls: type) -> tuple[Any, ...]:
    """The fields of a dataclass or an attrs class. Each has a `name`, `init` and `metadata`."""
    return *fields_of(cls), *getattr(cls, "__attrs_attrs__", ())


def fields_of(cls: type) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()


def is_global(value: Any) -> bool:
    """Whether the value's module has it under its own name, as pickle requires of a function."""
    found: Any = sys.modules.get(getattr(value, "__module__", None) or "")
    for name in getattr(value, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found is value


def is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def compares_by_identity(cls: type) -> bool:
    return find_in_mro(cls, "__eq__") is vars(object)["__eq__"]


def is_cached_property(cls: type, name: object) -> bool:
    """Whether the attribute is a `cached_property`, or another library's copy of one."""
    member = find_in_mro(cls, name)
    return member is not None and any(
        base.__name__.replace("_", "").lower() == "cachedproperty" for base in type(member).__mro__
    )


def dict_descriptor(cls: type) -> Any:
    """What gives an instance's real `__dict__`, even where a property hides it; or None."""
    for base in cls.__mro__:
        descriptor = vars(base).get("__dict__")
        if isinstance(descriptor, types.GetSetDescriptorType | types.MemberDescriptorType):
            return descriptor
    return None


def slot_descriptors(cls: type) -> tuple[Any, ...]:
    """The descriptor of every slot, those of base classes first."""
    return tuple(
        member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType) and member.__objclass__ is base
    )


def has_only_a_dict(cls: type) -> bool:
    """Whether `obj.__dict__` has all that an instance stores, and runs no user's code."""
    descriptor = dict_descriptor(cls)
    is_ordinary = find_in_mro(cls, "__getattribute__") is object.__getattribute__
    is_reachable = descriptor is not None and find_in_mro(cls, "__dict__") is descriptor
    return is_ordinary and is_reachable and not slot_descriptors(cls)


def slot_for(cls: type, name: object) -> Any:
    """The slot in which instances keep the attribute, or None if they keep it in their dict.

    A subclass's default hides its base's slot from Python, and so from us. A property does not,
    since its setter can still reach the slot.
    """
    member = find_in_mro(cls, name)
    if isinstance(member, types.MemberDescriptorType):
        return member
    if not hasattr(type(member), "__set__"):
        return None
    return next((slot for slot in slot_descriptors(cls)[::-1] if slot.__name__ == name), None)


def has_c_state(cls: type) -> bool:
    """Whether an instance holds more than slots and a `__dict__`, as a list subclass does."""
    if cls.__itemsize__ or any(not base.__flags__ & _HEAP_TYPE for base in cls.__mro__[:-1]):
        return True
    pointers = len(slot_descriptors(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    return cls.__basicsize__ > object.__basicsize__ + pointers * _POINTER


def is_standard_module(name: str) -> bool:
    """A user's own module may have the name of a standard one, such as `profile`."""
    if name.partition(".")[0] not in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or _STDLIB_FOLDER
    return file.startswith(_STDLIB_FOLDER) and "site-packages" not in file[len(_STDLIB_FOLDER) :]


def is_library_class(cls: type) -> bool:
    """Whether the standard library, NumPy, JAX or sapwood itself defines the class."""
    name = str(cls.__module__)
    if name.partition(".")[0] in _LIBRARIES:
        return True
    # A class made by `types.new_class` or `exec` names a module that does not hold it.
    return is_standard_module(name) and (
        has_c_state(cls) or hasattr(sys.modules.get(name), cls.__qualname__.partition(".")[0])
    )


def stored_attributes(obj: object) -> dict[Any, Any]:
    """A copy of what the instance stores, slots first, read without running its code."""
    cls = type(obj)
    descriptors = known_descriptors.get(cls) or (slot_descriptors(cls), dict_descriptor(cls))
    return read_attributes(obj, *descriptors)


def read_attributes(obj: object, slots: tuple[Any, ...], descriptor: Any) -> dict[Any, Any]:
    """As `stored_attributes`, for a caller that has kept the class's descriptors."""
    in_slots = {}
    for slot in slots:
        try:
            in_slots[slot.__name__] = slot.__get__(obj)
        except AttributeError:
            continue
    if descriptor is None:
        return in_slots
    in_dict: dict[Any, Any] = descriptor.__get__(obj)
    for slot in slots:
        # Python reads such a slot, even if it is empty, and never the entry that it hides.
        if slot.__name__ in in_dict and slot_for(type(obj), slot.__name__) is slot:
            in_dict = {name: value for name, value in in_dict.items() if name != slot.__name__}
    return in_slots | in_dict


def uncached_attributes(obj: object) -> dict[Any, Any]:
    stored = stored_attributes(obj).items()
    return {name: value for name, value in stored if not is_cached_property(type(obj), name)}


def store(obj: object, name: Any, value: object) -> None:
    """Write an attribute where the instance keeps it, without running its code."""
    if slot := slot_for(type(obj), name):
        slot.__set__(obj, value)
    else:
        dict_descriptor(type(obj)).__get__(obj)[name] = value


def remove(obj: object, name: Any) -> None:
    """Delete an attribute that the instance stores, without running its code."""
    if slot := slot_for(type(obj), name):
        slot.__delete__(obj)
    else:
        del dict_descriptor(type(obj)).__get__(obj)[name]


def build(cls: type, attributes: dict[Any, Any]) -> Any:
    """An instance that stores these attributes, made without running its code."""
    obj: object = object.__new__(cls)
    for name, value in attributes.items():
        store(obj, name, value)
    return obj


def shallow_copy(obj: Any) -> Any:
    """A copy made without the instance's own hooks, which may fail or return the original."""
    return copy.copy(obj) if has_c_state(type(obj)) else build(type(obj), stored_attributes(obj))


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def is_general_library_class(cls: type) -> bool:
    return package_of(cls) in _PACKAGES


def _checksum(column: Any) -> Hashable:
    """Only numbers and dates count, since reading other columns would copy each of their cells."""
    if getattr(column.dtype, "kind", "O") in "OTV":
        return len(column)
    array = np.asarray(column)
    if array.dtype.hasobject:  # pandas gives this for numbers of which some are missing.
        return repr(array.tolist())
    mask = np.ma.getmask(column) if isinstance(column, np.ma.MaskedArray) else np.False_
    checksums = (zlib.crc32(np.ravel(each).view(np.uint8).data) for each in (array, mask))
    return array.shape, *checksums, str(getattr(column, "_unit", ""))


def fingerprint(value: Any) -> Hashable:
    """What a static value's identity or `==` would miss, or None if we know of nothing.

    People edit tables in place, and Pint takes 1 km for 1000 m. Compiled code must notice both.
    """
    cls = type(value)
    names = {(package_of(base), base.__name__) for base in cls.__mro__}
    if names & {("pandas", "DataFrame"), ("astropy", "Table")}:
        columns = ((str(name), column) for name, column in value.items())
        return tuple((name, _checksum(each)) for name, each in columns if hasattr(each, "dtype"))
    if ("pandas", "Series") in names:
        return _checksum(value)
    if ("pint", "PlainQuantity") in names:
        return str(value.units), zlib.crc32(np.asarray(value.magnitude).tobytes())
    return None
