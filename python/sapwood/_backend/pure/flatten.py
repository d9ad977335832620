"""Splits an instance into its children and its aux data. JAX calls this for each node.

The usual instance takes a few dict lookups: its class, its attribute set, its split and its aux
data. `node_class` and `statics` fill those dicts when one of them misses.
"""

from typing import Any

from sapwood._backend import callbacks
from sapwood._backend.pure.descent import is_time_to_watch, restore_recursion_budget
from sapwood._backend.pure.node_class import node_classes
from sapwood._backend.pure.proofs import is_proven
from sapwood._backend.pure.statics import Aux, ReadAgain, recent_aux, remember
from sapwood._backend.pure.types import harmless_types
from sapwood._rules import classes, introspection, leaves
from sapwood._rules.descent import watch_descent

_can_be_a_key, _are_known_types = leaves.NON_FLOAT_ATOMS.issuperset, harmless_types.issuperset


def flatten(obj: Any, /) -> tuple[tuple[Any, ...], Aux]:
    try:
        node_class = node_classes[type(obj)]
    except KeyError:
        classes.await_registration()
        if type(obj) not in node_classes:
            raise callbacks.undeclared_error(obj) from None
        node_class = node_classes[type(obj)]
    try:
        # This is a copy, so that names and values agree even if another thread edits the instance.
        if dict_of := node_class.only_dict_of:
            attributes = dict.copy(dict_of(obj))
        else:
            attributes = introspection.read_attributes(obj, node_class.slots, node_class.descriptor)
        names, stored = tuple(attributes), tuple(attributes.values())
        splitter = node_class.splitters.get(names) or node_class.new_splitter(names, obj)
        if splitter is None:
            return flatten(obj)
        watch = splitter.watch
        if watch and not (is_proven(watch, splitter.watched(stored)) or watch.prove(obj)):
            return flatten(obj)
        split = splitter.fixed
        key: tuple[Any, ...] = ()  # It stays empty if the static values are unfit for `recent_aux`.
        if (
            not split
            and not (node_class.pins_by_id and id(obj) in node_class.pins_by_id)
            and (split := splitter.by_types.get((*map(type, stored),)))
        ):
            key, are_plain = (split, split.statics(stored)), True
        else:
            split, are_plain = split or splitter.split(obj, stored), False
            statics = split.statics(stored)
            types = (*map(type, statics),)
            if _can_be_a_key(types):
                key = (split, types, statics)  # The types come first, so that 1 never meets True.
        aux = recent_aux.get(key) or remember(
            key, split.aux(stored, obj, node_class.hooks.look_over)
        )
        children = split.children(stored)
        if not (are_plain or _are_known_types(map(type, children))):
            if splitter.fixed:
                splitter.look_at_children(obj, stored)
            aux = node_class.hooks.keep_order(aux, children)  # type: ignore[assignment]
        if is_time_to_watch():
            watch_descent(obj, children)
    except ReadAgain:
        return flatten(obj)
    except BaseException:
        restore_recursion_budget()
        raise
    return children, aux


def flatten_with_keys(obj: Any, /) -> tuple[tuple[tuple[Any, Any], ...], Aux]:
    children, aux = flatten(obj)
    return tuple(zip(aux.child_keys, children, strict=True)), aux
