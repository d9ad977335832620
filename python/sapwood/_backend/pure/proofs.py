"""Remembers which values have been proven against a replay of their class's constructor.

A proof is kept as a token that stands for the values, and keeps none of the user's objects alive.
`Backend.note_proof` says what counts as a change.
"""

from typing import Any

import numpy as np

from sapwood._rules import classes, introspection, leaves

_MOST_KEPT = 1 << 18
_DEEPEST = 4
_MOST_BYTES = 1 << 16
_LONGEST_KEPT_TEXT = 256

_are_numbers = frozenset({float, int, bool, complex, np.float64, type(None)}).issuperset
_proven: set[Any] = set()


def _token(values: Any, depth: int, by_address: list[Any]) -> tuple[Any, ...]:
    if _are_numbers(map(type, values)):
        return tuple(values)
    return tuple([_token_of_one(value, depth, by_address) for value in values])


def _token_of_one(value: Any, depth: int, by_address: list[Any]) -> Any:
    cls = type(value)
    if cls in (str, bytes):
        return value if len(value) <= _LONGEST_KEPT_TEXT else hash(value)
    if value is None or leaves.is_host_scalar(value):
        return value
    if cls is np.ndarray:
        return value.shape, hash(value.flat[:: value.nbytes // _MOST_BYTES + 1].tobytes())
    if isinstance(value, dict):
        items = [*value, *value.values()]
    elif isinstance(value, tuple | list):
        items = list(value)
    elif cls in classes.registered:
        items = list(introspection.stored_attributes(value).values())
    else:
        by_address.append(value)
        return object, id(value)
    return id(cls), depth == _DEEPEST or _token(items, depth + 1, by_address)


def is_proven(watch: object, values: tuple[Any, ...]) -> bool:
    return (watch, _token(values, 0, [])) in _proven


def note_proof(watch: object, values: tuple[Any, ...], /) -> tuple[Any, list[Any]]:
    if len(_proven) >= _MOST_KEPT:
        _proven.clear()
    by_address: list[Any] = []
    token = watch, _token(values, 0, by_address)
    _proven.add(token)
    return token, by_address


def forget_proof(token: Any, /) -> None:
    _proven.discard(token)
