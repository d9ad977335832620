"""Runs a constructor again, on a scratch instance, and compares what it makes.

`derived=` computes attributes this way, and `check` finds out this way which ones are computed.
This is the only place where sapwood calls a constructor. A rebuild never does.
"""

import functools
import itertools
import traceback
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from sapwood import _compat
from sapwood._rules import classes, contents, introspection, leaves, libraries, meanings, suspects
from sapwood._rules.constructors import constructor_of

_DEEPEST_COMPARED = 8

under_construction: set[int] = set()
"""These are the ids of scratch instances. What one of them lacks, it has not yet been given."""


def run(cls: type, stored: Mapping[Any, Any]) -> Any:
    """A scratch instance, made from the arguments that are among these attributes."""
    args, kwargs = constructor_of(cls).arguments(stored)
    scratch: Any = object.__new__(cls)
    under_construction.add(id(scratch))
    try:
        cls.__init__(scratch, *args, **kwargs)  # type: ignore[misc]
    finally:
        under_construction.discard(id(scratch))
    return scratch


def failing_line(cls: type, error: BaseException) -> str:
    """The innermost line of the class's own code through which the error passed."""
    codes = constructor_of(cls).codes
    steps = list(traceback.walk_tb(error.__traceback__))
    own = [step for step in steps if step[0].f_code in codes] or steps
    [place] = traceback.StackSummary.extract(iter(own[-1:]))
    return f"{place.filename}, line {place.lineno}" + (f": {place.line}" if place.line else "")


def copied(value: Any, change: Callable[[Any], Any], copies: dict[int, Any]) -> Any:
    """A copy of the containers and parts in a value, with `change` applied to all the rest.

    `copies` gains the copy of each, by the original's id.
    """
    if id(value) in copies:
        return copies[id(value)]
    if contents.is_plain_tuple(value):
        return tuple.__new__(type(value), [copied(item, change, copies) for item in value])
    if contents.is_container(value):
        new = copies[id(value)] = value.copy()
        for key, item in list(enumerate(value) if type(value) is list else value.items()):
            new[key] = copied(item, change, copies)
        return new
    if not classes.is_part(value):
        return change(value)
    new = copies[id(value)] = introspection.shallow_copy(value)
    rules = classes.rules_of(type(value))
    for name, item in rules.possible_children(value).items():
        introspection.store(new, name, copied(item, change, copies))
    return new


def rehearse(cls: type, stored: Mapping[Any, Any]) -> dict[Any, Any]:
    """What the constructor stores, when it is given copies that it is free to edit."""
    given = {name: stored[name] for name in constructor_of(cls).given(stored)}
    with jax.ensure_compile_time_eval():
        return introspection.stored_attributes(run(cls, copied(given, leaves.unshared, {})))


def nudger(size: float) -> Callable[[Any], Any]:
    """A function that makes floats a little smaller, each by another fraction of up to `size`.

    Smaller numbers are likelier to stay valid. A tracer becomes an array of some such number.
    """
    fractions = itertools.cycle(size * share for share in (1.0, 0.31, 0.77, 0.17, 0.59, 0.43, 0.89))

    def nudge(value: Any) -> Any:
        if isinstance(value, _compat.Tracer):
            with jax.ensure_compile_time_eval():
                value = jax.numpy.ones(value.shape, value.dtype)
        if not leaves.is_inexact(value):
            return value
        fraction = next(fractions)
        with jax.ensure_compile_time_eval():
            is_zero = not np.any(np.asarray(value)) and not meanings.meaning_of(value)
            return value + fraction if is_zero else value * (1 - fraction)

    return nudge


def nudged(stored: Mapping[Any, Any]) -> dict[Any, Any]:
    """These attributes with other numbers, to show what a constructor does with its arguments."""
    return copied(dict(stored), nudger(0.3), {})  # type: ignore[no-any-return]


def _numbers_agree(first: Any, second: Any) -> bool:
    if any(isinstance(x, _compat.Tracer) for x in jax.tree.leaves([first, second])):
        return True  # There is no telling.
    if not meanings.are_alike(first, second):
        return False
    try:
        first, second = np.asarray(first), np.asarray(second)
    except (TypeError, ValueError):  # One is a random key, or a ragged list.
        return type(first) is type(second)
    inexact = [x.dtype for x in (first, second) if jax.numpy.issubdtype(x.dtype, np.inexact)]
    if (
        first.shape != second.shape
        or not inexact
        or {first.dtype.kind, second.dtype.kind} & {*"OSU"}
    ):
        return bool(np.array_equal(first, second))
    rounding = 16 * max(map(leaves.epsilon, inexact))
    return bool(np.allclose(first, second, rtol=rounding, atol=0, equal_nan=True))


def agrees(held: Any, made: Any, depth: int = 0) -> bool:
    """Whether a replay has made again what an instance holds, but for caches that were filled."""
    if held is made or suspects.is_empty(made) or depth > _DEEPEST_COMPARED:
        return True
    if leaves.is_numeric(held) or leaves.is_numeric(made):
        return _numbers_agree(held, made)
    if isinstance(held, tuple | list) and isinstance(made, tuple | list):
        pairs = zip(held, made, strict=False)
        return len(held) == len(made) and all(agrees(*pair, depth + 1) for pair in pairs)
    if isinstance(held, dict) and isinstance(made, dict):
        if not leaves.ATOMS.issuperset(map(type, made)):
            return agrees(list(held.values()), list(made.values()), depth)
        return held.keys() == made.keys() and all(agrees(held[k], made[k], depth + 1) for k in made)
    cls = type(held)
    if cls is not type(made):
        return False
    if cls in leaves.ATOMS:
        return bool(held == made)
    if cls is types.MethodType:  # Its instance is being compared already.
        return bool(held.__func__ is made.__func__)
    if cls is types.FunctionType:
        captured = (list(contents.captured_by(each)) for each in (held, made))
        pairs = zip(*captured, strict=False)
        numbers = (pair for pair in pairs if leaves.is_numeric(pair[0]))
        return held.__code__ is made.__code__ and all(agrees(*pair) for pair in numbers)
    if issubclass(cls, functools.partial):
        return agrees([*held.args, held.keywords], [*made.args, made.keywords], depth)
    if (fingerprint := libraries.fingerprint(held)) is not None:
        return fingerprint == libraries.fingerprint(made)
    if introspection.is_library_class(cls):
        return True
    before, after = map(introspection.stored_attributes, (held, made))
    rules = classes.rules_of(cls) if classes.is_part(held) else None
    # An int may be a serial number, which no replay makes again.
    names = [n for n in before if n in after and type(before[n]) is not int]
    return all(
        agrees(before[name], after[name], depth + 1)
        for name in names
        if not (rules and rules.is_dropped(name))
    )
