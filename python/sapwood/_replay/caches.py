"""Tells a cache from state, among the attributes that were filled after the constructor had run.

Both start empty, so the constructor cannot tell. The methods that assign the attribute are
therefore tried, in the sandbox, on a copy that holds only data. A cache is a value that follows the
instance's numbers and is reused once it is there. Anything else, such as weights that are made on
first use or what a setter was given, cannot go stale, and must not be lost.
"""

import enum
import functools
import inspect
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from sapwood._replay import arguments, running, sandbox
from sapwood._replay.comparing import ABSENT, Comparison
from sapwood._rules import contents, introspection, leaves
from sapwood._rules.constructors import constructor_of

_BUILDERS = ("__init__", "__post_init__", "__attrs_post_init__", "__setstate__", "__del__")
_MOST_TRIED = 40
_NAMES_OF_CACHES = frozenset({"cache", "cached", "memo"})


class _Verdict(enum.Enum):
    CACHE = enum.auto()
    GIVEN = enum.auto()  # It comes from the caller, or is a constant.
    DRAWN = enum.auto()
    RECORD = enum.auto()  # Each call makes it anew, or adds to it.


class _Trial(NamedTuple):
    verdict: _Verdict
    takes_arguments: bool
    filled: dict[Any, Any]  # The call has changed these attributes.


class Sorted(NamedTuple):
    caches: set[Any]
    doubtful: list[Any]


def _only_data(value: Any, path: running.Path) -> Any:
    """A method must not reach a file, a device or a connection through the copy."""
    is_harmless = (
        leaves.is_plain_data(value)
        or isinstance(
            value, (enum.Enum, type, set, frozenset, np.dtype, np.ufunc, *running.GENERATORS)
        )
        or callable(value)
    )
    return running.own_copy(value) if is_harmless else None


def _fillers(cls: type, name: Any, start: Any) -> list[types.FunctionType]:
    def fills(method: types.FunctionType) -> bool:
        code = method.__code__
        is_mentioned = name in code.co_names or name in code.co_consts
        adds = not {"append", "setdefault", "update", "setattr", "__setattr__"}.isdisjoint(
            code.co_names
        )
        is_edited = adds or (contents.is_container(start) and introspection.assigns_items(method))
        return name in introspection.assigned_by(method) or (is_mentioned and is_edited)

    methods = (method for word, method in introspection.methods_of(cls) if word not in _BUILDERS)
    return list(dict.fromkeys(filter(fills, methods)))


def _calls(method: types.FunctionType, value: Any) -> Iterator[tuple[Any, ...]]:
    code = method.__code__
    count = code.co_argcount - 1 - len(method.__defaults__ or ())
    keys = list(value)[:1] if isinstance(value, dict) else []
    grids = (np.linspace(0.3, 0.9, 3**rank).reshape((3,) * rank) for rank in (1, 2, 3, 4))
    options = [0.61, *grids, 3, (3, 3), (3, 3, 3), (3, 3, 3, 3), *keys]
    alike = ((option,) * count for option in options)
    mixed = itertools.product(options, repeat=count) if count > 1 else ()
    is_possible = count >= 0 and not code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE)
    return itertools.islice(
        itertools.chain(alike, mixed), is_possible * (_MOST_TRIED if count else 1)
    )


def _after(
    cls: type, state: Mapping[Any, Any], method: Any, args: tuple[Any, ...]
) -> dict[Any, Any] | None:
    """What an instance with this state stores after the call, or None if the call fails."""
    scratch = introspection.build(cls, running.mapped(dict(state), _only_data))
    call = functools.partial(method, scratch, *running.mapped(args, running.own_copy))
    with sandbox.KeptRandomState():
        error = running.attempt(call, is_far_fetched=True)
    return None if error else introspection.stored_attributes(scratch)


def _trials(cls: type, blank: Mapping[Any, Any], name: Any, value: Any) -> Iterator[_Trial]:
    """One for each method that can be made to fill the attribute."""
    agrees, start = Comparison().agrees, blank.get(name, ABSENT)
    move = running.mover(arguments.NEAR)
    for method in _fillers(cls, name, start):
        for args in _calls(method, value):
            first = _after(cls, blank, method, args)
            if first is None or agrees(first.get(name, ABSENT), start):
                continue
            before = running.mapped(dict(blank), _only_data)
            filled = {n: v for n, v in first.items() if not agrees(v, before.get(n, ABSENT))}
            if name not in filled or running.is_empty(filled[name]):
                continue
            with sandbox.other_draws(constructor_of(cls).scopes):
                again = (
                    _after(cls, running.mapped(dict(blank), running.with_other_draws), method, args)
                    or first
                )
            moved = _after(cls, running.mapped(dict(blank), move), method, args)
            spoilt = running.mapped(filled[name], move)
            reused = _after(cls, first | {name: spoilt}, method, args) or first
            if not agrees(again.get(name), filled[name]):
                verdict = _Verdict.DRAWN
            elif moved and agrees(moved.get(name), filled[name]):
                verdict = _Verdict.GIVEN
            else:
                verdict = _Verdict.CACHE if agrees(reused.get(name), spoilt) else _Verdict.RECORD
            is_repeatable = agrees(reused.get(name), filled[name])
            yield _Trial(
                verdict, bool(args) or (verdict is _Verdict.RECORD and not is_repeatable), filled
            )
            break


def is_given_later(cls: type, made: Mapping[Any, Any], name: Any) -> bool:
    """Whether a method stores what it is given in this attribute, as `set_mask(mask)` does."""
    trials = _trials(cls, made, name, None)
    return any(
        each.verdict is _Verdict.GIVEN
        and each.takes_arguments
        and not isinstance(each.filled[name], dict)
        for each in trials
    )


def sort_filled(
    cls: type,
    held: Mapping[Any, Any],
    made: Mapping[Any, Any],
    filled: Mapping[Any, Any],
    traced: set[Any],
    is_layer: bool,
) -> Sorted:
    """`filled` has the attributes in question, each with the value that it starts with.

    A layer takes no floats, or draws its weights. What it fills in public is taken for its state.
    """
    if not traced - filled.keys():
        return Sorted(set(), [])  # There is nothing that one of them could fail to follow.
    flags = {name: value for name, value in made.items() if name not in traced}
    blank = {n: v for n, v in (dict(held) | flags | dict(filled)).items() if v is not ABSENT}
    trials = {name: list(_trials(cls, blank, name, held[name])) for name in filled}
    makes_weights = any(t.verdict is _Verdict.DRAWN for each in trials.values() for t in each)
    caches: set[Any] = set()
    doubtful = []
    for name, tried in trials.items():
        is_private, value = str(name).startswith("_"), held[name]
        verdicts = {each.verdict for each in tried}
        if cached := [each for each in tried if each.verdict is _Verdict.CACHE]:
            is_made_again = any(
                not each.takes_arguments and Comparison(digits=0.5).agrees(value, each.filled[name])
                for each in cached
            )
            has_setter = any(
                each.verdict is _Verdict.GIVEN and each.takes_arguments for each in tried
            )
            if is_made_again or ((is_private or isinstance(value, dict)) and not has_setter):
                # A cache's private key or flag must start afresh along with it.
                along = {
                    n: v
                    for each in cached
                    for n, v in each.filled.items()
                    if n in filled or n not in traced
                }
                caches |= {name, *(n for n in along if str(n)[:1] == "_" or type(along[n]) is bool)}
            elif is_private or not makes_weights:
                doubtful.append(name)
        elif any(each.verdict is _Verdict.RECORD and not each.takes_arguments for each in tried):
            # A method brings it up to date, but no transform would call that.
            doubtful.append(name)
        elif not verdicts:
            is_untried = bool(_fillers(cls, name, filled[name]))
            may_be_state = is_layer or makes_weights or type(value) is list
            is_set_aside = is_private and running.is_empty(filled[name])
            is_called_one = not _NAMES_OF_CACHES.isdisjoint(str(name).lower().split("_"))
            if (is_untried and (is_private or not may_be_state)) or is_set_aside or is_called_one:
                doubtful.append(name)
    return Sorted(caches, [name for name in doubtful if name not in caches])
