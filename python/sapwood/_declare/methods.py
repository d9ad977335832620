"""The methods that `sapwood.dataclass` gives a class."""

import dataclasses
import reprlib
from collections.abc import Iterable
from typing import Any, cast

import jax
import numpy as np

from sapwood import _compat
from sapwood._backend import classes, core, values
from sapwood._backend.interface import Rule
from sapwood._declare import registry
from sapwood._declare.chain import Chained
from sapwood._declare.field_roles import FieldRoles
from sapwood._declare.roles import is_given
from sapwood._errors import OptionError, StructureError, listing, nearest
from sapwood._stable import stable


def roles_of(cls: type) -> FieldRoles:
    return cast(FieldRoles, (registry.specs.get(cls) or registry.Spec(cls)).roles)


@stable("validate")
def validate(obj: object) -> None:
    """Refuse a bad static value where it is given, before JAX is involved."""
    core.validate(obj, roles_of(type(obj)).static_names)


@stable("fill_defaults")
def fill_defaults(obj: object, names: tuple[str, ...]) -> None:
    """Store defaults that would otherwise be read from the class, so that they are leaves too."""
    stored = classes.stored_attributes(obj)
    for name in names:
        default = roles_of(type(obj)).fields[name].default
        if name not in stored and is_given(default):
            classes.store(obj, name, default)


def _undeclared(obj: object) -> dict[Any, Any]:
    roles = roles_of(type(obj))
    stored = sorted(classes.stored_attributes(obj).items(), key=lambda item: str(item[0]))
    return {
        name: value
        for name, value in stored
        if roles.public_name(name) not in roles.fields and roles.of(name).rule is not None
    }


@stable("replace")
def replace(self: Any, /, **changes: Any) -> Any:
    """A copy with some fields changed. The constructor runs, unless it is hand-written."""
    cls = type(self)
    roles = roles_of(cls)
    for name in changes.keys() - cls.__dataclass_fields__.keys():
        raise OptionError(f"{cls.__name__} has no field {name!r}.{nearest(name, roles.fields)}")
    if cls.__dataclass_params__.init and is_generated(cls.__init__):
        new = dataclasses.replace(self, **changes)
        for name in _undeclared(self).keys() - _undeclared(new).keys():
            classes.store(new, name, _undeclared(self)[name])
        return new
    new = object.__new__(cls)
    for name, value in registry.specs[cls].kept(self).items():
        classes.store(new, name, value)
    for name, value in changes.items():
        object.__setattr__(new, name, value)
    return _finished(new)


def _finished(obj: object) -> Any:
    validate(obj)
    if after := roles_of(type(obj)).after:
        after(obj)
    return obj


def is_generated(method: Any) -> bool:
    """Whether the standard library's decorator wrote the method."""
    while hasattr(method, "__wrapped__"):
        method = method.__wrapped__
    code = getattr(method, "__code__", None)
    return code is not None and code.co_qualname.startswith("__create_fn__.")


@stable("NamedValues")
class NamedValues(tuple[Any, ...]):
    """What `to_tuple` gives when the field list alone cannot tell what each value is."""

    names: tuple[Any, ...]

    @classmethod
    def of(cls, names: tuple[Any, ...], items: Iterable[Any]) -> "NamedValues":
        new = cls(items)
        new.names = names
        return new


jax.tree_util.register_pytree_node(NamedValues, lambda t: (tuple(t), t.names), NamedValues.of)


def _kept_fields(roles: FieldRoles) -> tuple[str, ...]:
    return tuple(name for name, role in roles.roles.items() if role.rule is not None)


@stable("to_tuple")
def to_tuple(self: Any) -> tuple[Any, ...]:
    """The fields in order, static ones too, then the undeclared attributes sorted by name."""
    declared = _kept_fields(roles_of(type(self)))
    found = {name: getattr(self, name) for name in declared if hasattr(self, name)}
    found |= _undeclared(self)
    if tuple(found) == declared:
        return tuple(found.values())
    return NamedValues.of(tuple(found), found.values())


@stable("from_tuple")
def from_tuple(cls: type, values: Iterable[Any]) -> Any:
    """The inverse of `to_tuple`. No constructor runs."""
    roles = roles_of(cls)
    names = values.names if isinstance(values, NamedValues) else _kept_fields(roles)
    values = tuple(values)
    if len(values) != len(names):
        raise StructureError(
            f"{cls.__name__}.from_tuple takes {len(names)} values ({listing(names)}), but was "
            f"given {len(values)}. With undeclared attributes, pass the very tuple that to_tuple "
            "returned."
        )
    new: object = object.__new__(cls)
    for name, value in zip(names, values, strict=True):
        (object.__setattr__ if name in roles.managed else classes.store)(new, name, value)
    return _finished(new)


def _is_numeric(value: object) -> bool:
    return (
        isinstance(value, int | float | complex)
        or values.is_number(value)
        or values.is_array(value)
    )


def _host_array(value: Any) -> np.ndarray[Any, Any]:
    if isinstance(value, jax.Array) and jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return np.asarray(value)


def _equal_arrays(first: Any, second: Any) -> bool:
    if not (_is_numeric(first) and _is_numeric(second)) or np.shape(first) != np.shape(second):
        return False
    if isinstance(first, _compat.Tracer) or isinstance(second, _compat.Tracer):
        return bool((first == second).all())  # JAX explains why this has no answer under jit
    both_typed = hasattr(first, "dtype") and hasattr(second, "dtype")
    if both_typed and len({_canonical(first.dtype), _canonical(second.dtype)}) > 1:
        return False
    first, second = (_host_array(x) if hasattr(x, "dtype") else x for x in (first, second))
    return bool(np.all((first == second) | ((first != first) & (second != second))))


def _canonical(dtype: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype) if isinstance(dtype, np.dtype) else dtype


def equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if values.is_array(first) or values.is_array(second):
        return _equal_arrays(first, second)
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(equal(first[k], second[k]) for k in first)
    if any(isinstance(first, kind) and isinstance(second, kind) for kind in (tuple, list)):
        return len(first) == len(second) and all(map(equal, first, second))
    return bool(first == second)


def _compared(obj: object, for_hash: bool) -> dict[str, Any]:
    roles = roles_of(type(obj))
    return {
        name: getattr(obj, name, dataclasses.MISSING)
        for name in _kept_fields(roles)
        if roles.fields[name].compare and not (for_hash and roles.fields[name].hash is False)
    }


@stable("equals")
def equals(self: Any, other: object) -> Any:
    if type(other) is not type(self):
        return NotImplemented
    return equal(_compared(self, False), _compared(other, False))


def _hashable(value: Any) -> object:
    """Reads no array. A number can equal a 0-d array, so its value cannot count either."""
    if _is_numeric(value):
        shape = np.shape(value)
        return (shape, getattr(value.dtype, "kind", None)) if shape else ()
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    return tuple(map(_hashable, value)) if isinstance(value, tuple | list) else value


@stable("hash")
def hash_of(self: Any) -> int:
    roles = roles_of(type(self)).roles
    compared = _compared(self, True).items()
    return hash(
        tuple(v if roles[name].rule is Rule.HASHABLE else _hashable(v) for name, v in compared)
    )


@stable("repr")
@reprlib.recursive_repr()
def repr_of(self: Any) -> str:
    """As the generated one, but passes over fields that a rebuild has dropped."""
    shown = (f.name for f in dataclasses.fields(self) if f.repr and hasattr(self, f.name))
    return f"{type(self).__qualname__}({', '.join(f'{n}={getattr(self, n)!r}' for n in shown)})"


@stable("TransientDefaults")
class TransientDefaults(Chained):
    """Gives a dropped field its default on first use, since a rebuild may not run a factory."""

    name = "__getattr__"

    def __call__(self, obj: Any, /, *args: Any) -> Any:
        (name,) = args
        roles = roles_of(type(obj))
        field = roles.fields.get(name)
        if field is not None and roles.of(name).rule is None:
            if is_given(field.default_factory) or is_given(field.default):
                value = field.default if is_given(field.default) else field.default_factory()  # type: ignore[operator]
                classes.store(obj, name, value)
                return value
            raise AttributeError(
                f"{type(obj).__name__}.{name} is transient, so it was dropped when this instance "
                "was rebuilt. Give it a default, or use functools.cached_property."
            )
        return (self.following(obj, type(obj)) or obj.__getattribute__)(name)
