"""Turns a class's rules into the tables that a backend works from.

A backend knows nothing of fields or options. When it meets a new set of attribute names, it calls
`find_order`, and gets a layout: the kept names in leaf order, each with its role and JAX's key.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from sapwood._backend import AttributeOrder, Aux, Layout, core
from sapwood._rules import classes, introspection
from sapwood._rules.roles import TRACED_NAMES, Role

_layouts: weakref.WeakValueDictionary[Any, Layout] = weakref.WeakValueDictionary()
"""Equal layouts must be one object, since aux data is interned by its layout's address."""


def layout_for(
    cls: type, names: tuple[Any, ...], roles: tuple[Role, ...], reduce_aux: Callable[[Aux], Any]
) -> Layout:
    rules = classes.rules_of(cls)
    shown = tuple(map(rules.public_name, names))
    after_rebuild = _after_rebuild if rules.after_rebuild else None
    slots = tuple(introspection.slot_for(cls, name) for name in names)
    identity = (cls, names, roles, shown, slots, after_rebuild)
    with classes.lock:
        layout = _layouts.get(identity)
        if layout is None:
            keys = tuple(map(_key, shown))
            layout = core.make_layout(cls, names, roles, keys, slots, after_rebuild, reduce_aux)
            _layouts[identity] = layout
        return layout


def find_order(
    cls: type, reduce_aux: Callable[[Aux], Any], stored: Sequence[Any]
) -> AttributeOrder:
    """How to read an instance that stores these names: those of its slots, then its dict's."""
    with classes.lock:
        rules = classes.rules_of(cls)
        position = {name: index for index, name in enumerate(stored)}
        traced_names_at = position.pop(TRACED_NAMES, -1)
        roles = {n: role for n in position if (role := rules.role_of(n)) is not Role.TRANSIENT}
        names = tuple(rules.in_leaf_order(tuple(roles)))
        layout = layout_for(cls, names, tuple(roles[name] for name in names), reduce_aux)
        return AttributeOrder(layout, tuple(position[name] for name in names), traced_names_at)


def _after_rebuild(obj: object) -> None:
    """The hook is looked up afresh, since a layout outlives a change of its class's options."""
    if hook := classes.rules_of(type(obj)).after_rebuild:
        hook(obj)


def _key(name: object) -> object:
    return jax.tree_util.GetAttrKey(name) if isinstance(name, str) else jax.tree_util.DictKey(name)
