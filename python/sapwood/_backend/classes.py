"""Facts about where a class keeps its instances' state."""

import copy
import enum
import os
import struct
import sys
import types
from collections.abc import Sequence
from typing import Any

_POINTER = struct.calcsize("P")
_HEAP_TYPE = 1 << 9
_LIBRARIES = frozenset({"jax", "jaxlib", "ml_dtypes", "numpy", "sapwood"})
_STDLIB_FOLDER = os.path.dirname(enum.__file__)


def find_in_mro(cls: type, name: object, default: Any = None) -> Any:
    """A class attribute as it was written, with no descriptor run."""
    for base in cls.__mro__:
        if name in vars(base):
            return vars(base)[name]  # type: ignore[index]
    return default


def compares_by_identity(cls: type) -> bool:
    return find_in_mro(cls, "__eq__") is vars(object)["__eq__"]


def is_cached(cls: type, name: object) -> bool:
    """Whether the attribute is a `cached_property`, or another library's copy of one."""
    kinds = type(find_in_mro(cls, name)).__mro__
    return any(kind.__name__.replace("_", "").lower() == "cachedproperty" for kind in kinds)


def dict_descriptor(cls: type) -> Any:
    """What gives an instance's real `__dict__`, even where a property hides it; or None."""
    for base in cls.__mro__:
        found = vars(base).get("__dict__")
        if isinstance(found, types.GetSetDescriptorType | types.MemberDescriptorType):
            return found
    return None


def slot_descriptors(cls: type) -> tuple[Any, ...]:
    """The descriptor of every slot, those of base classes first."""
    return tuple(
        found
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for found in vars(base).values()
        if isinstance(found, types.MemberDescriptorType) and found.__objclass__ is base
    )


def has_c_state(cls: type) -> bool:
    """Whether an instance holds more than slots and a `__dict__`, as a list subclass does."""
    if cls.__itemsize__ or any(not base.__flags__ & _HEAP_TYPE for base in cls.__mro__[:-1]):
        return True
    pointers = len(slot_descriptors(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    return cls.__basicsize__ > object.__basicsize__ + pointers * _POINTER


def is_library_class(cls: type) -> bool:
    """Whether the standard library, NumPy, JAX or sapwood itself defines the class."""
    name = str(cls.__module__)
    package = name.partition(".")[0]
    if package in _LIBRARIES:
        return True
    if package not in sys.stdlib_module_names:
        return False
    module = sys.modules.get(name)
    file = getattr(module, "__file__", None) or _STDLIB_FOLDER
    if not file.startswith(_STDLIB_FOLDER) or "site-packages" in file[len(_STDLIB_FOLDER) :]:
        return False  # a user's own `profile.py`
    # A class made by `types.new_class` or `exec` names a module that does not hold it.
    return has_c_state(cls) or hasattr(module, cls.__qualname__.partition(".")[0])


def stored_attributes(obj: object) -> dict[Any, Any]:
    """A copy of what the instance stores, slots first, read without running its code."""
    return _stored(obj, slot_descriptors(type(obj)), dict_descriptor(type(obj)))


def stored_attributes_of_each(instances: Sequence[object]) -> list[dict[Any, Any]]:
    """As `stored_attributes`, for many instances of one class."""
    cls = type(instances[0])
    slots, descriptor = slot_descriptors(cls), dict_descriptor(cls)
    return [_stored(obj, slots, descriptor) for obj in instances]


def _stored(obj: object, slots: tuple[Any, ...], descriptor: Any) -> dict[Any, Any]:
    in_slots = {}
    for slot in slots:
        try:
            in_slots[slot.__name__] = slot.__get__(obj)
        except AttributeError:
            continue
    return in_slots | descriptor.__get__(obj) if descriptor else in_slots


def uncached_attributes(obj: object) -> dict[Any, Any]:
    stored = stored_attributes(obj).items()
    return {name: value for name, value in stored if not is_cached(type(obj), name)}


def store(obj: object, name: Any, value: object) -> None:
    """Write an attribute where the instance keeps it, without running its code."""
    slot = find_in_mro(type(obj), name)
    if isinstance(slot, types.MemberDescriptorType):
        slot.__set__(obj, value)
    else:
        dict_descriptor(type(obj)).__get__(obj)[name] = value


def build(cls: type, attributes: dict[Any, Any]) -> Any:
    """An instance that stores these attributes, made without running its code."""
    obj: object = object.__new__(cls)
    for name, value in attributes.items():
        store(obj, name, value)
    return obj


def shallow_copy(obj: Any) -> Any:
    """A copy made without the instance's own hooks, which may fail or return the original."""
    return copy.copy(obj) if has_c_state(type(obj)) else build(type(obj), stored_attributes(obj))
