"""Lets a dict that an instance holds keep its order, although JAX sorts the keys of every dict.

The leaves stay in JAX's order. The aux data says how to put each dict back in its own, and a
rebuild does so. `csrc/dict_order.h` tells the native core when to ask.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from sapwood import _compat
from sapwood._rules import contents, introspection

_SORTED_BY_JAX = contents.DICTS[::2]
_DEEPEST = 16
_MOST_CONTAINERS = 100_000

Orders = tuple[tuple[int, tuple[int, ...]], ...]
"""For each unsorted dict, its number among a value's dicts, and the sorted place of each key."""


def _sorted_keys(value: dict[Any, Any]) -> list[Any] | None:
    try:
        return [key.key for key, _ in _compat.flatten_one_level_with_keys(value)[0]]  # type: ignore[index]
    except ValueError:  # JAX will refuse these keys itself.
        return None


def _containers_in(value: Any) -> list[Any]:
    items = contents.container_items(value) or ()
    if not any(issubclass(cls, tuple | list | dict) for cls in set(map(type, items))):
        return []
    keys = _sorted_keys(value) if type(value) in _SORTED_BY_JAX else None
    return list(filter(contents.is_container, items if keys is None else map(value.get, keys)))


def orders_in(value: Any) -> Orders:
    orders, count, pending = [], 0, [(value, 0)]
    for _ in range(_MOST_CONTAINERS):  # Shared containers may unfold without end.
        if not pending:
            break
        item, depth = pending.pop()
        if type(item) in _SORTED_BY_JAX:
            keys = _sorted_keys(item) or list(item)
            if any(a is not b for a, b in zip(keys, item, strict=True)):
                place = {key: index for index, key in enumerate(keys)}
                orders.append((count, tuple(map(place.__getitem__, item))))
            count += 1
        if depth < _DEEPEST:
            pending += [(below, depth + 1) for below in reversed(_containers_in(item))]
    return tuple(orders)


def _in_order(
    value: Any, orders: dict[int, tuple[int, ...]], numbers: Iterator[int], depth: int
) -> Any:
    if not (orders and contents.is_container(value)) or depth > _DEEPEST:
        return value
    if not isinstance(value, dict):
        items = [_in_order(item, orders, numbers, depth + 1) for item in value]
        return value if all(map(operator.is_, items, value)) else contents.with_items(value, items)
    keys = (type(value) in _SORTED_BY_JAX and _sorted_keys(value)) or list(value)
    order = orders.pop(next(numbers), ()) if type(value) in _SORTED_BY_JAX else ()
    by_key = {key: _in_order(value[key], orders, numbers, depth + 1) for key in keys}
    ordered = [keys[at] for at in order] if sorted(order) == list(range(len(keys))) else value
    if all(a is b and by_key[a] is value[a] for a, b in zip(ordered, value, strict=True)):
        return value  # It may be shared, and was made in this order.
    new = value.copy()
    new.clear()
    new.update({key: by_key[key] for key in ordered})
    return new


class Reorder(NamedTuple):
    """The hook with which a layout finishes a rebuilt instance. Equal ones make one layout."""

    orders: tuple[tuple[Any, Orders], ...]  # Each comes with the name of its attribute.
    then: Callable[[Any], None] | None

    def __call__(self, obj: object) -> None:
        stored = introspection.stored_attributes(obj)
        for name, orders in self.orders:
            new = _in_order(stored[name], dict(orders), iter(range(_MOST_CONTAINERS)), 0)
            introspection.store(obj, name, new)
        if self.then:
            self.then(obj)


def orders_of(layout: Any) -> tuple[tuple[Any, Orders], ...]:
    return layout.after_rebuild.orders if isinstance(layout.after_rebuild, Reorder) else ()
