"""Puts values and refusals into words, for the messages and tables of every layer above.

Nothing here reads an array's contents, so no message ever waits for a device.
"""

import enum
import types
from typing import Any

from sapwood._errors import brief, listing, type_name
from sapwood._rules import classes, introspection, leaves


def show(value: Any, depth: int = 0) -> str:
    """A value in a few words. This never calls a `repr` that might read an array."""
    if leaves.is_array(value):
        return f"{value.dtype}{list(value.shape)}"
    if leaves.is_plain_data(value) or isinstance(value, enum.Enum):
        return brief(value)
    if isinstance(value, type | types.FunctionType):
        return value.__qualname__
    if type(value) in (tuple, list, set, frozenset) and depth < 3:
        ends = "()" if type(value) is tuple else "[]" if type(value) is list else "{}"
        return ends[0] + listing(show(item, depth + 1) for item in value) + ends[1]
    if type(value) is dict and depth < 3:
        return "{" + listing(f"{brief(k)}: {show(v, depth + 1)}" for k, v in value.items()) + "}"
    return f"<{type_name(value)}>" if type(value).__module__ != "numpy.dtypes" else str(value)


def leaf_problem(value: object) -> str | None:
    """Why JAX will refuse a leaf, with the fix; or None if JAX will take it."""
    if leaves.jax_type(value) is not None:
        return None
    cls = type(value)
    if cls is int:
        return f"{value} is too large for JAX's ints. Use a float, or make it static."
    if classes.can_register(cls):
        return (
            f"{cls.__name__} is not registered, so JAX sees one opaque leaf. "
            f"Call sapwood.register_model({cls.__name__})."
        )
    if introspection.is_library_class(cls):
        return f"{show(value)} ({cls.__name__}) is not a JAX type. Make it static, or use numbers."
    return f"{cls.__name__} is not a JAX type, nor a node: {classes.why_not_registrable(cls)}."
