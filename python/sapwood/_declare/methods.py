"""The methods that a `sapwood.dataclass` gains, or has in place of the standard decorator's.

They are plain functions that look up the rules of `type(self)`, so one copy serves every class and
its subclasses. cloudpickle stores them with the class, so each has a stable name.

The generated `==` and hash would raise on an array. Ours compare arrays by value, and hash without
reading them. The other generated methods expect every field to be there, so `allow_for_transients`
replaces them on a class whose rebuild drops some.
"""

import contextlib
import dataclasses
import reprlib
from collections.abc import Iterable
from typing import Any, cast

import jax
import numpy as np

from sapwood import _compat
from sapwood._backend import core
from sapwood._declare.hooks import MissingAttributes, default_of, has_default
from sapwood._errors import OptionError, StructureError, listing, nearest
from sapwood._replay import recipes
from sapwood._rules import classes, introspection, leaves
from sapwood._rules.leaves import host_array, is_array, is_numeric
from sapwood._rules.roles import DataclassRules
from sapwood._stored import stable


def _rules_of(cls: type) -> DataclassRules:
    return cast(DataclassRules, classes.rules_of(cls))


@stable("validate")
def validate(obj: object) -> None:
    """Refuse a bad static value where it is given, before JAX is involved."""
    core.validate(obj, _rules_of(type(obj)).static_names)


@stable("fill_defaults")
def fill_defaults(obj: object, names: tuple[str, ...]) -> None:
    """Give the fields that a hand-written constructor has left out their defaults."""
    rules = _rules_of(type(obj))
    rules.store_class_defaults(obj)
    stored = introspection.stored_attributes(obj)
    for name in names:
        if name not in stored and has_default(rules.fields[name]):
            introspection.store(obj, name, default_of(rules.fields[name]))


def _undeclared(obj: object) -> dict[Any, Any]:
    rules = _rules_of(type(obj))
    kept = sorted(rules.kept(obj).items(), key=lambda item: str(item[0]))
    return {name: value for name, value in kept if rules.public_name(name) not in rules.fields}


def _transient_defaults(rules: DataclassRules) -> dict[str, Any]:
    """A cache must not go with the copy, since it describes the old values."""
    return {
        name: default_of(field)
        for name, field in rules.fields.items()
        if field.init and name not in rules.kept_names and has_default(field)
    }


@stable("replace")
def replace(self: Any, /, **changes: Any) -> Any:
    """A copy with some fields changed. The constructor runs, unless it is hand-written."""
    cls = type(self)
    recipes.recipe_for(self)  # What turns out to be derived must not go with the copy.
    rules = _rules_of(cls)
    for name in changes.keys() - cls.__dataclass_fields__.keys():
        raise OptionError(f"{cls.__name__} has no field {name!r}.{nearest(name, rules.fields)}")
    if cls.__dataclass_params__.init and introspection.is_generated(cls.__init__):
        new = dataclasses.replace(self, **_transient_defaults(rules) | changes)
        carried = _undeclared(self)
        for name in carried.keys() - _undeclared(new).keys():
            introspection.store(new, name, carried[name])
        return new
    new = introspection.build(cls, rules.kept(self))
    for name, value in changes.items():
        object.__setattr__(new, name, value)
    return _finished(new)


def _finished(obj: object) -> Any:
    validate(obj)
    if after := _rules_of(type(obj)).after_rebuild:
        after(obj)
    return obj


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


@stable("to_tuple")
def to_tuple(self: Any) -> tuple[Any, ...]:
    """The fields in order, static ones too, then the undeclared attributes sorted by name."""
    declared = _rules_of(type(self)).kept_names
    by_name = {name: getattr(self, name) for name in declared if hasattr(self, name)}
    by_name |= _undeclared(self)
    if tuple(by_name) == declared:
        return tuple(by_name.values())
    return NamedValues.of(tuple(by_name), by_name.values())


@stable("from_tuple")
def from_tuple(cls: type, values: Iterable[Any]) -> Any:
    """The inverse of `to_tuple`. No constructor runs."""
    rules = _rules_of(cls)
    names = values.names if isinstance(values, NamedValues) else rules.kept_names
    values = tuple(values)
    if len(values) != len(names):
        raise StructureError(
            f"{cls.__name__}.from_tuple takes {len(names)} values ({listing(names)}), but was "
            f"given {len(values)}. With undeclared attributes, pass the very tuple that to_tuple "
            "returned."
        )
    new: object = object.__new__(cls)
    for name, value in zip(names, values, strict=True):
        (object.__setattr__ if name in rules.managed else introspection.store)(new, name, value)
    return _finished(new)


def _equal_arrays(first: Any, second: Any) -> bool:
    if not (is_numeric(first) and is_numeric(second)) or np.shape(first) != np.shape(second):
        return False
    if not leaves.mean_the_same(first, second):
        return False
    if isinstance(first, _compat.Tracer) or isinstance(second, _compat.Tracer):
        return bool((first == second).all())  # Under `jit`, JAX explains why this has no answer.
    both_typed = hasattr(first, "dtype") and hasattr(second, "dtype")
    if both_typed and len({_canonical(first.dtype), _canonical(second.dtype)}) > 1:
        return False
    mask = leaves.mask_of(first)
    first, second = (host_array(x) if hasattr(x, "dtype") else x for x in (first, second))
    same = (first == second) | ((first != first) & (second != second))
    return bool(np.all(same if mask is None else same | mask))


def _canonical(dtype: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype) if isinstance(dtype, np.dtype) else dtype


def equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if is_array(first) or is_array(second):
        return _equal_arrays(first, second)
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(equal(first[k], second[k]) for k in first)
    if any(isinstance(first, cls) and isinstance(second, cls) for cls in (tuple, list)):
        return len(first) == len(second) and all(map(equal, first, second))
    return bool(first == second)


def _compared(obj: object, for_hash: bool) -> dict[str, Any]:
    rules = _rules_of(type(obj))
    return {
        name: getattr(obj, name, dataclasses.MISSING)
        for name in rules.kept_names
        if rules.fields[name].compare and not (for_hash and rules.fields[name].hash is False)
    }


@stable("equals")
def equals(self: Any, other: object) -> Any:
    if type(other) is not type(self):
        return NotImplemented
    return equal(_compared(self, False), _compared(other, False))


def _hashable(value: Any) -> object:
    """This reads no array. A number can equal a 0-d array, so its value cannot count either."""
    if isinstance(value, _compat.Tracer):
        return id(value)  # A cache must not take it for a number, whose result has no gradient.
    if is_numeric(value):
        shape = np.shape(value)
        return (shape, getattr(value.dtype, "kind", None)) if shape else ()
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    return tuple(map(_hashable, value)) if isinstance(value, tuple | list) else value


@stable("hash")
def hash_of(self: Any) -> int:
    statics, compared = _rules_of(type(self)).static_names, _compared(self, True).items()
    return hash(tuple(value if name in statics else _hashable(value) for name, value in compared))


@stable("repr")
@reprlib.recursive_repr()
def _repr(self: Any) -> str:
    """As the generated one, but passes over fields that a rebuild has dropped for good."""
    shown = []
    for field in dataclasses.fields(self):
        with contextlib.suppress(Exception):  # A constructor may reject the numbers of a gradient.
            if field.repr:
                shown.append((field.name, getattr(self, field.name)))
    return f"{type(self).__qualname__}({', '.join(f'{n}={value!r}' for n, value in shown)})"


def forgive_in_repr(cls: Any) -> None:
    if introspection.is_generated(vars(cls).get("__repr__")):
        cls.__repr__ = _repr


@stable("Dropped")
class _Dropped:
    """Stands in a pickle for a field that has no value."""


@stable("get_state")
def _get_state(self: Any) -> list[Any]:
    return [getattr(self, field.name, _Dropped) for field in dataclasses.fields(self)]


@stable("set_state")
def _set_state(self: Any, state: list[Any]) -> None:
    for field, value in zip(dataclasses.fields(self), state, strict=False):
        if value is not _Dropped:
            object.__setattr__(self, field.name, value)


def _order_without_transients(cls: Any, rules: DataclassRules) -> None:
    """`<` must agree with `==`. The standard decorator writes it again, for fewer fields."""
    names = [name for name in rules.kept_names if rules.fields[name].compare]
    ordered = dataclasses.make_dataclass(cls.__name__, names, order=True)
    for name in ("__lt__", "__le__", "__gt__", "__ge__"):
        if introspection.is_generated(vars(cls).get(name)):
            setattr(cls, name, vars(ordered)[name])


def allow_for_transients(cls: Any, rules: DataclassRules) -> None:
    """Replace those of the standard decorator's methods that expect every field to be there."""
    MissingAttributes.install(cls)
    forgive_in_repr(cls)
    if cls.__dataclass_params__.order:
        _order_without_transients(cls, rules)
    pickled_by = (vars(cls).get(name) for name in ("__getstate__", "__setstate__"))
    if all(getattr(method, "__module__", None) == "dataclasses" for method in pickled_by):
        cls.__getstate__, cls.__setstate__ = _get_state, _set_state  # It is frozen, with slots.
