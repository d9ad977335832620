"""Rebuilds an instance from its aux data and its children, without running any of its code.

The aux data has all that can be known in advance. Usually only the children have to be added, and
the result goes straight into the new instance's `__dict__`.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from sapwood._backend import callbacks
from sapwood._backend.pure.statics import Aux
from sapwood._backend.pure.types import is_plainly_traced, traced_types
from sapwood._compat import Tracer
from sapwood._rules import cycles, split, static_keys
from sapwood._rules.roles import TRACED_NAMES

_new, _are_plainly_traced = object.__new__, traced_types.issuperset


def unflatten(aux: Any, children: Iterable[Any], /) -> Any:
    if type(aux) is not Aux:
        raise callbacks.not_aux_error(aux)
    layout, names, children = aux.layout, aux.child_names, tuple(children)
    if len(children) != len(names):
        raise callbacks.child_count_error(aux, len(children))
    obj: Any = _new(layout.cls)
    attributes = layout.dict_of(obj) if aux.is_simple else {}
    attributes.update(aux.template)
    attributes.update(zip(names, children))  # noqa: B905 - `strict` costs a fifth of this function.
    may_move = layout.looks_at_values and not _are_plainly_traced(map(type, children))
    if may_move and (traced_names := tuple(_traced_names(aux, children))):
        attributes[TRACED_NAMES] = traced_names
    if not aux.is_simple:
        _finish(obj, aux, attributes)
    if layout.on_tracers and any(isinstance(child, Tracer) for child in children):
        layout.on_tracers(obj)
    return obj


def _traced_names(aux: Aux, children: tuple[Any, ...]) -> Iterator[Any]:
    for name, role, child in zip(aux.child_names, aux.child_roles, children, strict=True):
        try:
            if not is_plainly_traced(child) and split.needs_traced_name(role, child):
                yield name
        except cycles.TooDeep:
            raise cycles.nesting_error(aux.layout.cls, name, child) from None


def _finish(obj: object, aux: Aux, attributes: dict[Any, Any]) -> None:
    """Do the rest for an instance that has slots, pins, a hook, or static lists to copy."""
    layout = aux.layout
    for name in aux.copied:
        attributes[name] = static_keys.snapshot(attributes[name])
    for name, slot in zip(layout.names, layout.slots, strict=False):
        if slot is not None:
            slot.__set__(obj, attributes.pop(name))
    if attributes:
        layout.dict_of(obj).update(attributes)
    if aux.pins:
        split.pin(obj, aux.pins)
    if layout.after_rebuild is not None:
        layout.after_rebuild(obj)
