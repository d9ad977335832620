"""Turns a class's rules into the tables that a backend works from.

A backend knows nothing of fields or options. When it meets a new set of attribute names, it calls
`find_order`, and gets a layout: the kept names in leaf order, each with its role and JAX's key.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from sapwood import _compat
from sapwood._backend import CHILD, AttributeOrder, Aux, Layout, core
from sapwood._replay import proof, recipes
from sapwood._rules import classes, contents, dict_order, introspection
from sapwood._rules.dict_order import Orders, Reorder
from sapwood._rules.roles import TRACED_NAMES, Role, is_keep_marker

_layouts: weakref.WeakValueDictionary[Any, Layout] = weakref.WeakValueDictionary()
"""Equal layouts must be one object, since aux data is interned by its layout's address."""


def layout_for(
    cls: type,
    names: tuple[Any, ...],
    roles: tuple[Role, ...],
    reduce_aux: Callable[[Aux], Any],
    orders: tuple[tuple[Any, Orders], ...] = (),
) -> Layout:
    """`orders` has those attributes that hold a dict that is not sorted."""
    rules = classes.rules_of(cls)
    shown = tuple(map(rules.public_name, names))
    after_rebuild: Any = _after_rebuild if rules.after_rebuild else None
    after_rebuild = _after_spared_rebuild if _may_be_spared(cls, names) else after_rebuild
    after_rebuild = Reorder(orders, after_rebuild) if orders else after_rebuild
    slots = tuple(introspection.slot_for(cls, name) for name in names)
    identity = (cls, names, roles, shown, slots, after_rebuild)
    with classes.lock:
        layout = _layouts.get(identity)
        if layout is None:
            keys = tuple(map(_key, shown))
            layout = core.make_layout(cls, names, roles, keys, slots, after_rebuild, reduce_aux)
            _layouts[identity] = layout
        if rules.learnt:
            layout.on_tracers = proof.note_rebuilt_under_trace
        return layout


def find_order(
    cls: type, reduce_aux: Callable[[Aux], Any], stored: Sequence[Any]
) -> AttributeOrder:
    """How to read an instance that stores these names: those of its slots, then its dict's."""
    with classes.lock:
        rules = classes.rules_of(cls).for_names(stored)
        position = {name: index for index, name in enumerate(stored)}
        traced_names_at = position.pop(TRACED_NAMES, -1)
        roles = {n: role for n in position if (role := rules.role_of(n)) is not Role.TRANSIENT}
        names = tuple(rules.in_leaf_order(tuple(roles)))
        layout = layout_for(cls, names, tuple(roles[name] for name in names), reduce_aux)
        watch = proof.watch_for(rules, position)
        watched = tuple(position[name] for name in watch.names) if watch else ()
        places = tuple(position[name] for name in names)
        return AttributeOrder(layout, places, traced_names_at, watch, watched)


def with_orders(aux: Aux, orders: tuple[tuple[Any, Orders], ...]) -> Aux:
    """The aux data whose rebuild puts dicts in these orders, and no others."""
    old = aux.layout
    if orders == dict_order.orders_of(old):
        return aux
    return core.make_aux(
        layout_for(old.cls, old.names, old.roles, old.reduce_aux, orders), aux.values
    )


def keep_order(aux: Aux, children: tuple[Any, ...]) -> Aux:
    """The backend's hook. What `dynamic=` names is handed to JAX as it is."""
    options = classes.rules_of(aux.layout.cls).told.options
    names = (
        name for name, value in zip(aux.layout.names, aux.values, strict=True) if value is CHILD
    )
    orders = tuple(
        (name, found)
        for name, child in zip(names, children, strict=True)
        if contents.is_container(child) and options.get(name) != "dynamic"
        if (found := dict_order.orders_in(child))
    )
    return with_orders(aux, orders) if orders else aux


def _may_be_spared(cls: type, names: tuple[Any, ...]) -> bool:
    is_marked = recipes.is_built_per_sample(cls) and any(map(is_keep_marker, names))
    return is_marked or not classes.findings_of(cls).spared.isdisjoint(names)


def _after_rebuild(obj: object) -> None:
    """The hook is looked up afresh, since a layout outlives a change of its class's options."""
    if hook := classes.rules_of(type(obj)).after_rebuild:
        hook(obj)


def _after_spared_rebuild(obj: object) -> None:
    _after_rebuild(obj)
    if _compat.under_trace():
        proof.refuse_slopes(obj)


def _key(name: object) -> object:
    return jax.tree_util.GetAttrKey(name) if isinstance(name, str) else jax.tree_util.DictKey(name)
