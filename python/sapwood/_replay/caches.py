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
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sapwood._replay import running, sandbox
from sapwood._replay.comparing import ABSENT, Comparison
from sapwood._rules import contents, introspection, leaves
from sapwood._rules.constructors import constructor_of

_BUILDERS = ("__init__", "__post_init__", "__attrs_post_init__", "__setstate__", "__del__")
_MOST_TRIED = 40
_NAMES_OF_CACHES = frozenset({"cache", "cached", "memo"})
_ADDERS = frozenset({"append", "setdefault", "update", "setattr", "__setattr__"})
_HARMLESS = (enum.Enum, type, set, frozenset, np.dtype, np.ufunc, *running.GENERATORS)

_State = dict[Any, Any]


class _Verdict(enum.Enum):
    CACHE = enum.auto()
    GIVEN = enum.auto()  # It comes from the caller, or is a constant.
    DRAWN = enum.auto()
    RECORD = enum.auto()  # Each call makes it anew, or adds to it.


class _Trial(NamedTuple):
    verdict: _Verdict
    needs_a_caller: bool  # The value depends on the call's arguments, or on earlier calls.
    filled: _State  # The call has changed these attributes.

    @property
    def is_setter(self) -> bool:
        return self.verdict is _Verdict.GIVEN and self.needs_a_caller


def _only_data(value: Any, path: running.Path) -> Any:
    """A method must not reach a file, a device or a connection through the copy."""
    is_harmless = leaves.is_plain_data(value) or isinstance(value, _HARMLESS) or callable(value)
    return running.own_copy(value) if is_harmless else None


def _fillers(cls: type, name: Any, start: Any) -> list[types.FunctionType]:
    """The methods that write the attribute.

    Only the bytecode tells these from its readers. A trial cannot, since both may fail on the copy.
    """

    def fills(method: types.FunctionType) -> bool:
        code = method.__code__
        is_mentioned = name in code.co_names or name in code.co_consts
        adds = not _ADDERS.isdisjoint(code.co_names)
        is_edited = adds or (contents.is_container(start) and introspection.assigns_items(method))
        return name in introspection.assigned_by(method) or (is_mentioned and is_edited)

    methods = (method for word, method in introspection.methods_of(cls) if word not in _BUILDERS)
    return list(dict.fromkeys(filter(fills, methods)))


def _calls(method: types.FunctionType, value: Any) -> Iterator[tuple[Any, ...]]:
    code = method.__code__
    count = code.co_argcount - 1 - len(method.__defaults__ or ())
    if count < 0 or code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
        return iter(())
    keys = list(value)[:1] if isinstance(value, dict) else []
    grids = (np.linspace(0.3, 0.9, 3**rank).reshape((3,) * rank) for rank in (1, 2, 3, 4))
    options = [0.61, *grids, 3, (3, 3), (3, 3, 3), (3, 3, 3, 3), *keys]
    alike = ((option,) * count for option in options)
    mixed = itertools.product(options, repeat=count) if count > 1 else ()
    return itertools.islice(itertools.chain(alike, mixed), _MOST_TRIED if count else 1)


def _after(cls: type, state: _State, method: Any, args: tuple[Any, ...]) -> _State | None:
    """What an instance with this state stores after the call, or None if the call fails."""
    scratch = introspection.build(cls, running.mapped(state, _only_data))
    call = functools.partial(method, scratch, *running.mapped(args, running.own_copy))
    with sandbox.KeptRandomState():
        error = running.attempt(call, is_far_fetched=True)
    return None if error else introspection.stored_attributes(scratch)


def _trials(cls: type, blank: _State, name: Any, value: Any) -> Iterator[_Trial]:
    """One for each method that can be made to fill the attribute."""
    agrees, start = Comparison().agrees, blank.get(name, ABSENT)
    for method in _fillers(cls, name, start):
        for args in _calls(method, value):
            first = _after(cls, blank, method, args)
            if first is None or agrees(first.get(name, ABSENT), start):
                continue
            before = running.mapped(blank, _only_data)
            filled = {n: v for n, v in first.items() if not agrees(v, before.get(n, ABSENT))}
            if name not in filled or running.is_empty(filled[name]):
                continue
            with sandbox.other_draws(constructor_of(cls).scopes):
                others = running.mapped(blank, running.with_other_draws)
                again = _after(cls, others, method, args) or first
            moved = _after(cls, running.moved(blank), method, args)
            spoilt = running.moved(filled[name])
            reused = _after(cls, first | {name: spoilt}, method, args) or first
            if not agrees(again.get(name), filled[name]):
                verdict = _Verdict.DRAWN
            elif moved and agrees(moved.get(name), filled[name]):
                verdict = _Verdict.GIVEN
            else:
                verdict = _Verdict.CACHE if agrees(reused.get(name), spoilt) else _Verdict.RECORD
            accumulates = verdict is _Verdict.RECORD and not agrees(reused.get(name), filled[name])
            yield _Trial(verdict, bool(args) or accumulates, filled)
            break


def is_given_later(cls: type, made: _State, name: Any) -> bool:
    """Whether a method stores what it is given in this attribute, as `set_mask(mask)` does."""
    trials = _trials(cls, made, name, None)
    return any(each.is_setter and not isinstance(each.filled[name], dict) for each in trials)


def sort_filled(
    cls: type, held: _State, made: _State, filled: _State, traced: set[Any], is_layer: bool
) -> tuple[set[Any], list[Any]]:
    """The caches, and what may be one, among the `filled` attributes, which come as they start.

    A layer takes no floats, or draws its weights. What it fills in public is taken for its state.
    """
    if not traced - filled.keys():
        return set(), []  # There is nothing that one of them could fail to follow.
    flags = {name: value for name, value in made.items() if name not in traced}
    blank = {n: v for n, v in (held | flags | filled).items() if v is not ABSENT}
    trials = {name: list(_trials(cls, blank, name, held[name])) for name in filled}
    makes_weights = any(t.verdict is _Verdict.DRAWN for each in trials.values() for t in each)
    caches: set[Any] = set()
    doubtful = []
    for name, tried in trials.items():
        is_private, value = str(name).startswith("_"), held[name]
        if cached := [each for each in tried if each.verdict is _Verdict.CACHE]:
            remade = (each.filled[name] for each in cached if not each.needs_a_caller)
            is_made_again = any(Comparison(digits=0.5).agrees(value, each) for each in remade)
            has_setter = any(each.is_setter for each in tried)
            if is_made_again or ((is_private or isinstance(value, dict)) and not has_setter):
                # A cache's private key or flag must start afresh along with it.
                along = {n: v for each in cached for n, v in each.filled.items()}
                keys = {n for n, v in along.items() if str(n).startswith("_") or type(v) is bool}
                caches |= {name, *(n for n in keys if n in filled or n not in traced)}
            elif is_private or not makes_weights:
                doubtful.append(name)
        elif any(each.verdict is _Verdict.RECORD and not each.needs_a_caller for each in tried):
            # A method brings it up to date, but no transform would call that.
            doubtful.append(name)
        elif not tried:
            is_untried = bool(_fillers(cls, name, filled[name]))
            may_be_state = is_layer or makes_weights or type(value) is list
            is_set_aside = is_private and running.is_empty(filled[name])
            is_called_one = not _NAMES_OF_CACHES.isdisjoint(str(name).lower().split("_"))
            if (is_untried and (is_private or not may_be_state)) or is_set_aside or is_called_one:
                doubtful.append(name)
    return caches, [name for name in doubtful if name not in caches]
