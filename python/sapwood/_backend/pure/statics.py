"""Validates static values, and interns aux data, so that JAX can compare it by address.

`_rules/static_keys.py` gives the key by which an `Aux` is found. Making that key is slow, so
`flatten` first tries `recent_aux`, which is keyed by the values themselves.
"""

import collections
import weakref
from typing import Any

from sapwood._backend import callbacks
from sapwood._backend.interface import CHILD
from sapwood._backend.pure.layout import Layout
from sapwood._locks import table_lock
from sapwood._rules import cycles, leaves, split, static_keys
from sapwood._rules.roles import Role

_KEPT_RECENT = 1024
_LONGEST_KEPT_TEXT = 256


class Aux:
    """Beside the static values, this holds all that unflatten can work out in advance."""

    def __init__(self, layout: Layout, given: tuple[Any, ...], key: object) -> None:
        self.layout, self.key = layout, key
        self.values = tuple(map(static_keys.snapshot, given))
        # These are pairs, since updating from a dict would stop instances from sharing their keys.
        self.template = tuple(zip(layout.names, self.values, strict=True))
        rows = list(zip(layout.names, layout.roles, self.values, given, strict=True))
        self.child_names = [name for name, _, value, _ in rows if value is CHILD]
        self.child_roles = [role for _, role, value, _ in rows if value is CHILD]
        self.child_keys = [k for k, value in zip(layout.keys, given, strict=True) if value is CHILD]
        self.copied = [name for name, _, value, original in rows if value is not original]
        statics = [(name, role, value) for name, role, value, _ in rows if value is not CHILD]
        self.pins = {name: value for name, role, value in statics if split.needs_pin(role, value)}
        has_extras = self.copied or self.pins or layout.slots or layout.after_rebuild
        self.is_simple = not has_extras and layout.dict_of is not None

    __repr__ = callbacks.aux_repr

    def __reduce__(self) -> Any:
        return self.layout.reduce_aux(self)


_interned: dict[int, tuple[weakref.ref[Aux], ...]] = {}
"""Every live Aux, weakly and by the hash of its key. The keys would keep users' values alive."""

recent_aux: collections.OrderedDict[Any, Aux] = collections.OrderedDict()
"""Aux data that holds only small atoms, which is safe to keep alive and quick to find."""


def _forget(code: int, table: Any = _interned, lock: Any = table_lock) -> None:
    with lock:  # The defaults are bound early, since the globals may be gone at exit.
        alive = tuple(ref for ref in table.pop(code, ()) if ref() is not None)
        if alive:
            table[code] = alive


def _key(value: Any, role: Role, cls: type, name: object, owner: object) -> object:
    try:
        return static_keys.static_key(value, role is Role.STATIC_FIELD, cls, name, owner)
    except cycles.TooDeep:
        raise cycles.nesting_error(cls, name, value, owner) from None


def _key_of_all(layout: Layout, values: tuple[Any, ...], owner: object) -> object:
    rows = zip(layout.names, layout.roles, values, strict=True)
    return layout, *[None if v is CHILD else _key(v, r, layout.cls, n, owner) for n, r, v in rows]


def _find_or_add(key: object, fresh: Aux | None) -> Aux | None:
    code = hash(key)
    while True:  # Comparing runs users' code, so it happens outside the lock.
        rivals = _interned.get(code, ())
        for ref in rivals:
            aux = ref()
            if aux is not None and aux.key == key:
                return aux
        if fresh is None:
            return None
        with table_lock:
            if _interned.get(code, ()) is rivals:
                _interned[code] = (*rivals, weakref.ref(fresh, lambda _: _forget(code)))
                return fresh


class ReadAgain(Exception):
    """The class's rules have changed in the middle of a flatten."""


def intern(layout: Layout, values: tuple[Any, ...], owner: object, look_over: Any = None) -> Aux:
    key = _key_of_all(layout, values, owner)
    if known := _find_or_add(key, None):
        return known
    are_traced = tuple(value is CHILD for value in values)
    if look_over and are_traced not in layout.seen_splits:
        if (is_enough := look_over(owner)) is None:
            raise ReadAgain
        if is_enough:
            layout.seen_splits.add(are_traced)
    fresh = Aux(layout, values, key)
    if fresh.copied:  # Users' code may have edited a list since. The key must describe the copy.
        fresh.key = _key_of_all(layout, fresh.values, owner)
    return _find_or_add(fresh.key, fresh) or fresh


def remember(key: tuple[Any, ...], aux: Aux) -> Aux:
    """Add to `recent_aux`, unless the key is empty or a text is long."""
    texts = (value for value in aux.values if type(value) in (str, bytes))
    if key and all(len(text) <= _LONGEST_KEPT_TEXT for text in texts):
        with table_lock:
            recent_aux[key] = aux
            if len(recent_aux) > _KEPT_RECENT:
                recent_aux.popitem(last=False)
    return aux


def make_aux(layout: Any, values: tuple[Any, ...], /) -> Aux:
    return intern(layout, values, CHILD)


def validate(obj: Any, names: tuple[str, ...], /) -> None:
    for name in names:
        value = getattr(obj, name, None)
        if type(value) not in leaves.ATOMS:
            _key(value, Role.STATIC_FIELD, type(obj), name, obj)
