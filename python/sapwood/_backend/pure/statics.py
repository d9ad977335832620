"""Layouts, and the interning of aux data."""

import collections
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from sapwood._backend import classes, policy, values
from sapwood._backend.interface import CHILD, Rule, is_child

_KEPT_RECENT = 1024
_LONGEST_KEPT_TEXT = 256


def picker(indices: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """Like `itemgetter`, but always gives a tuple."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


class Layout:
    def __init__(
        self,
        cls: type,
        names: tuple[Any, ...],
        rules: tuple[Rule, ...],
        keys: tuple[Any, ...],
        slots: tuple[Any, ...],
        after: Callable[[Any], None] | None,
    ) -> None:
        self.cls, self.names, self.rules, self.keys = cls, names, rules, keys
        self.slots, self.after = slots if any(slots) else (), after
        self.dict_of = None if all(slots) else classes.dict_descriptor(cls).__get__
        self.by_value = any(rule >= Rule.DYNAMIC for rule in rules)


make_layout = Layout


class Aux:
    """Holds, beside the values, all that unflatten can work out in advance."""

    def __init__(self, layout: Layout, stored: tuple[Any, ...], key: object) -> None:
        self.layout, self.key = layout, key
        self.values = tuple(map(policy.snapshot, stored))
        # Pairs: updating from a dict would stop instances from sharing their keys.
        self.template = tuple(zip(layout.names, self.values, strict=True))
        rows = list(zip(layout.names, layout.rules, self.values, stored, strict=True))
        self.child_names = [name for name, _, value, _ in rows if value is CHILD]
        self.child_rules = [rule for _, rule, value, _ in rows if value is CHILD]
        self.child_keys = [k for k, v in zip(layout.keys, stored, strict=True) if v is CHILD]
        self.copied = [name for name, _, value, original in rows if value is not original]
        self.pins = {
            name: value
            for name, rule, value, _ in rows
            if value is not CHILD
            and rule >= Rule.BY_VALUE
            and is_child(rule, values.scan(value, False))
        }
        self.is_simple = not (
            self.copied or self.pins or layout.slots or layout.after or layout.dict_of is None
        )

    __repr__ = policy.aux_repr
    __reduce__ = policy.aux_reduce


_lock = threading.RLock()
# By hash, and weakly: a table of keys would keep the users' values alive.
_interned: dict[int, tuple[weakref.ref[Aux], ...]] = {}
recent: collections.OrderedDict[Any, Aux] = collections.OrderedDict()
"""Aux data of small atoms only, which is safe to keep and quick to find."""


def _forget(code: int, table: Any = _interned, lock: Any = _lock) -> None:
    with lock:  # the defaults are bound early: globals may be gone at exit
        alive = tuple(ref for ref in table.pop(code, ()) if ref() is not None)
        if alive:
            table[code] = alive


def _key(value: Any, strict: bool, cls: type, name: object, owner: object) -> object:
    try:
        return policy.static_key(value, strict, cls, name, owner)
    except values.TooDeep:
        raise policy.nesting_error(cls, name, value, owner) from None


def _key_of_all(layout: Layout, stored: tuple[Any, ...], owner: object) -> object:
    return (
        layout,
        *[
            None if value is CHILD else _key(value, rule is Rule.HASHABLE, layout.cls, name, owner)
            for name, rule, value in zip(layout.names, layout.rules, stored, strict=True)
        ],
    )


def _find_or_add(key: object, fresh: Aux | None) -> Aux | None:
    code = hash(key)
    while True:  # comparing runs user code, so it happens outside the lock
        rivals = _interned.get(code, ())
        for ref in rivals:
            aux = ref()
            if aux is not None and aux.key == key:
                return aux
        if fresh is None:
            return None
        with _lock:
            if _interned.get(code, ()) is rivals:
                _interned[code] = (*rivals, weakref.ref(fresh, lambda _: _forget(code)))
                return fresh


def intern(layout: Layout, stored: tuple[Any, ...], owner: object) -> Aux:
    key = _key_of_all(layout, stored, owner)
    found = _find_or_add(key, None)
    if found is not None:
        return found
    fresh = Aux(layout, stored, key)
    if fresh.copied:  # user code may have edited a list since: the key must describe the snapshot
        fresh.key = _key_of_all(layout, fresh.values, owner)
    return _find_or_add(fresh.key, fresh) or fresh


def remember(key: tuple[Any, ...], aux: Aux) -> Aux:
    """An empty key stands for values that are not all atoms."""
    texts = (value for value in aux.values if type(value) in (str, bytes))
    if key and all(len(text) <= _LONGEST_KEPT_TEXT for text in texts):
        with _lock:
            recent[key] = aux
            if len(recent) > _KEPT_RECENT:
                recent.popitem(last=False)
    return aux


def make_aux(layout: Any, stored: tuple[Any, ...], /) -> Aux:
    return intern(layout, stored, CHILD)


def validate(obj: Any, names: tuple[str, ...], /) -> None:
    for name in names:
        value = getattr(obj, name, None)
        if type(value) not in values.ATOMS:
            _key(value, True, type(obj), name, obj)
