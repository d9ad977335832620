"""Puts values and refusals into words, for the messages and tables of every layer above.

Nothing here reads an array's contents, so no message ever waits for a device.
"""

import enum
import types
from typing import Any

import numpy as np

from sapwood._errors import brief, listing, type_name
from sapwood._rules import classes, contents, introspection, leaves, meanings


def show(value: Any, depth: int = 0) -> str:
    """A value in a few words. This never calls a `repr` that might read an array."""
    if leaves.is_array(value):
        meaning = meanings.meaning_of(value)
        return f"{value.dtype}{list(value.shape)}" + (f" with {meaning.words}" if meaning else "")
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


def leaf_problem(value: Any, holder: object = None) -> str | None:
    """Why JAX will refuse a leaf, with the fix; or None if JAX will take it.

    `holder` is the node above the leaf. An item of a container cannot be made static by itself.
    """
    if leaves.jax_type(value) is not None:
        return None
    cls = type(value)
    if cls is int:
        return f"{value} is too large for JAX's ints. Use a float, or make it static."
    if problem := meanings.loss(value, "it", "JAX"):
        return problem
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.isnative:
        return (
            f"JAX cannot read the byte order of its dtype, {value.dtype.str}, which is usual in "
            'FITS files. Store array.astype(array.dtype.newbyteorder("=")).'
        )
    if classes.can_register(cls):
        return (
            f"{cls.__name__} is not registered, so JAX sees one opaque leaf. "
            f"Call sapwood.register_model({cls.__name__})."
        )
    if not introspection.is_library_class(cls) and not classes.is_opaque(cls):
        return f"{cls.__name__} is not a JAX type, nor a node: {classes.why_not_registrable(cls)}."
    if not contents.is_container(holder):
        fix = "Make it static, or use numbers."
    elif callable(value):
        fix = f"Wrap it in jax.tree_util.Partial, since the whole {type_name(holder)} is traced."
    else:
        fix = (
            f"Move it out of the {type_name(holder)}, all of which is traced, to an attribute or "
            "a static field of its own."
        )
    return f"{show(value)} ({cls.__name__}) is not a JAX type. {fix}"
