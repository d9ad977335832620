"""Says what JAX would refuse in a value, or lose of it, in words that every layer above can use.

A transform would lose the unit or the mask of an array, and the identity of a part that is a dict's
key. `look_at_value` refuses those, off the hot path: it is called for a value that a scan has
marked as suspect, and for those of the first instance that splits in each way.

No message here reads an array's contents, so none waits for a device.
"""

import enum
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from sapwood import _compat
from sapwood._errors import LeafError, StructureError, brief, listing, type_name
from sapwood._rules import classes, contents, introspection, leaves, static_keys
from sapwood._steps import attribute


def show(value: Any, depth: int = 0) -> str:
    """A value in a few words. This never calls a `repr` that might read an array."""
    if leaves.is_array(value):
        meaning = leaves.meaning_of(value)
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
    if problem := leaves.lost_meaning(value, "it", "JAX"):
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


def _holds_numbers(value: object) -> bool:
    return any(map(leaves.is_numeric, contents.everything_below(value)))


def parts_used_as_keys(value: object) -> Iterator[Any]:
    """The parts by which the value's dicts and sets look things up, and that a rebuild unmakes."""
    for item in contents.walk(value, contents.container_items):
        if isinstance(item, dict | set | frozenset):
            for part in contents.parts_as_keys(item):
                if not classes.is_value_class(type(part)) or _holds_numbers(part):
                    yield part


def keyed_by_part_message(part: object) -> str:
    return (
        f"is keyed by a {type_name(part)} of the model. A transform makes new parts, which would "
        "not be found in it. Key it by name or by position, or store each value on its part."
    )


def may_lose_meaning(owner: object, name: object) -> bool:
    """Whether the user has said that the attribute's bare numbers will do."""
    return classes.rules_of(type(owner)).facts.options.get(str(name)) == "dynamic"


def look_at_value(owner: object, name: object, value: object) -> None:
    site = attribute(type(owner), name)
    if keys := list(parts_used_as_keys(value)):
        own_parts = static_keys.traced_parts(owner)
        for part in keys:
            # Only the owner is known here, so any key with parameters may be in the same model.
            is_named = str(name) in classes.rules_of(type(owner)).facts.options
            if id(part) in own_parts:
                raise StructureError(f"{site} {keyed_by_part_message(part)}")
            if type(part) in classes.registered and _holds_numbers(part) and not is_named:
                message = keyed_by_part_message(part).replace(" of the", ", which may be in the", 1)
                raise StructureError(
                    f"{site} {message} If the keys are no parts of it, pass dynamic={site!r} or "
                    f"static={site!r} to register_model."
                )
    for item in filter(leaves.would_lose_meaning, contents.walk(value, contents.container_items)):
        if not (_compat.is_own_flatten.get() or may_lose_meaning(owner, name)):
            raise LeafError(
                f"{leaves.lost_meaning(item, site, 'JAX')} If its bare numbers will do, pass "
                f"dynamic={site!r} to register_model."
            )
