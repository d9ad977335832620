"""Holds each instance against a replay, before a flatten drops its derived attributes.

The backend remembers the values that have been proven, and asks again only when they change. So an
assignment is noticed, and an instance that is as it was costs a digest.
"""

import collections
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sapwood import _compat
from sapwood._backend import core
from sapwood._by_id import forget_with
from sapwood._replay import (
    batches,
    keeping,
    recipes,
    running,
    samples,
    sandbox,
    shortcuts,
    staleness,
)
from sapwood._replay.recipe import Recipe
from sapwood._replay.refusals import Problem
from sapwood._replay.replayer import Replayer
from sapwood._replay.staleness import Verdict
from sapwood._rules import classes, introspection, leaves
from sapwood._rules.roles import ClassRules

_MOST_PROOFS_FOR_ONE_OBJECT = 1 << 16
_MOST_PRECEDENTS = 4096
_LEVELS_IN_A_KEY = 4

_by_address: dict[int, tuple[object, collections.deque[Any]]] = {}
"""For each object that proofs know only by its address, a weak reference and those proofs."""

_rebuilt_under_trace: dict[int, tuple[object, dict[Any, int]]] = {}
"""For each such instance, the id of each value that its derived attributes were made from or of."""

_all_watches: list["Watch"] = []
"""A watch lives for ever, since the native core knows it by its address."""


class Watch:
    """The attributes of one class that must stay as they were proven."""

    def __init__(self, names: tuple[Any, ...]) -> None:
        self.names = names

    def prove(self, obj: Any, /) -> bool:
        return not samples.spare(obj) and (_prove_like_an_earlier_one(obj) or prove(obj))


def watch_for(rules: ClassRules, stored: Iterable[Any]) -> Watch | None:
    """What to watch in an instance that stores these names. A rebuilt one needs no proof."""
    findings, stored = classes.findings_of(rules.cls), tuple(stored)
    derived = rules.derived.intersection(stored) - findings.caches
    wanted = (derived and derived | findings.inputs) | {
        n for n in findings.unfilled if rules.is_open(n)
    }
    if not (names := tuple(filter(wanted.__contains__, stored))):
        return None
    key = names, derived  # A proof says nothing of an attribute that was only an input then.
    if key not in findings.watches:
        _all_watches.append(findings.watches.setdefault(key, Watch(names)))
    return findings.watches[key]  # type: ignore[no-any-return]


def _forget_proofs(address: int) -> None:
    for token in _by_address.pop(address, (None, ()))[1]:
        core.forget_proof(token)


def note_values(watch: Watch, values: tuple[Any, ...]) -> None:
    token, objects = core.note_proof(watch, values)
    if any(
        map(classes.is_part, objects)
    ):  # It is not registered, so an edit of it would go unseen.
        core.forget_proof(token)
        return
    for each in objects:
        if (address := id(each)) not in _by_address:
            try:
                weak = weakref.ref(each, lambda _, at=address, forget=_forget_proofs: forget(at))  # type: ignore[misc]
            except TypeError:
                continue
            _by_address[address] = weak, collections.deque()
        tokens = _by_address[address][1]
        tokens.append(token)
        if len(tokens) > _MOST_PROOFS_FOR_ONE_OBJECT:
            core.forget_proof(tokens.popleft())


def _note_instance(obj: object, rules: ClassRules) -> None:
    stored = introspection.stored_attributes(obj)
    if watch := watch_for(rules, stored):
        note_values(watch, tuple(map(stored.__getitem__, watch.names)))


class _Precedent(NamedTuple):
    """What a full proof leaves for later instances with its key, as a fit may make at each step."""

    watch: Watch
    get_watched: Callable[[Any], tuple[Any, ...]]
    get_derived: Callable[[Any], tuple[Any, ...]]
    shortcut: shortcuts.Shortcut | None
    stores_all_arguments: bool


def _key_for(obj: object, rules: ClassRules) -> tuple[Any, ...] | None:
    return shortcuts.key_of(vars(obj), _LEVELS_IN_A_KEY) if rules.has_only_a_dict else None


def _set_precedent(obj: object, rules: ClassRules, recipe: Recipe, derived: list[Any]) -> None:
    key, findings = _key_for(obj, rules), classes.findings_of(type(obj))
    if key and not recipe.problem and (watch := watch_for(rules, vars(obj))):
        if len(rules.precedents) >= _MOST_PRECEDENTS:
            rules.precedents.clear()
        is_quick = shortcuts.key_of(vars(obj)) and not findings.draws
        rules.precedents[key] = _Precedent(
            watch,
            shortcuts.getter(watch.names),
            shortcuts.getter(derived),
            shortcuts.shortcut_for(type(obj), recipe, vars(obj)) if is_quick else None,
            not (recipe.drops_arguments or recipe.converts_arguments or findings.optional),
        )


def _precedent_for(obj: object) -> _Precedent | None:
    rules = classes.rules_of(type(obj))
    return rules.precedents.get(_key_for(obj, rules)) if rules.precedents else None


def _prove_like_an_earlier_one(obj: object) -> bool:
    """False decides nothing. Within a replay, this might be asked of its own scratch instance."""
    known, stored = _precedent_for(obj), getattr(obj, "__dict__", {})
    if not (known and (shortcut := known.shortcut)) or sandbox.is_replaying():
        return False
    made: list[Any] = []
    running.attempt(lambda: made.extend(known.get_derived(shortcut.made_from(stored))))
    held = known.get_derived(stored)
    if [*map(type, made)] != [*map(type, held)] or tuple(made) != held:
        return False
    keeping.forget(obj)
    note_values(known.watch, known.get_watched(stored))
    return True


def note_just_built(obj: object) -> None:
    """The constructor has only now returned this instance, so a replay would show nothing new."""
    if not samples.take(obj) and (known := _precedent_for(obj)) and known.stores_all_arguments:
        note_values(known.watch, known.get_watched(vars(obj)))


def note_rebuilt_under_trace(obj: object) -> None:
    """Tracers cannot be compared, but such an instance got its derived values from us alone."""
    if id(obj) not in _rebuilt_under_trace and type(obj).__weakrefoffset__:
        _rebuilt_under_trace[id(obj)] = forget_with(obj, _rebuilt_under_trace), {}


def vouch(obj: object, before: Mapping[Any, Any], new: Mapping[Any, Any], is_traced: bool) -> None:
    """The instance has just been given these derived attributes, beside those that it had."""
    rules, findings = classes.rules_for(obj), classes.findings_of(type(obj))
    is_first = (rules.derived - findings.caches).isdisjoint(before)
    if is_first and is_traced:
        note_rebuilt_under_trace(obj)
    if is_first and not is_traced:
        _note_instance(obj, rules)
    elif id(obj) in _rebuilt_under_trace:
        inputs = {name: before[name] for name in findings.inputs if name in before and is_first}
        _rebuilt_under_trace[id(obj)][1].update({n: id(v) for n, v in (inputs | dict(new)).items()})


def prove(obj: object, rules: ClassRules | None = None, is_strict: bool = False) -> bool:
    """Accept the instance or raise. False means that it, or its class's rules, have changed.

    What `derived=` names is computed anew whatever it holds, so it is compared only with
    `is_strict`, or if the replay relies on defaults. `rules` are as for `recipe_for`.
    """
    if id(obj) in running.under_construction:
        return True
    cls, findings = type(obj), classes.findings_of(type(obj))
    version = findings.version
    recipe = recipes.settle(obj, rules)
    if findings.version != version:
        return False
    own_rules = (rules or classes.rules_of(cls)).for_instance(obj)
    stored = introspection.stored_attributes(obj)
    derived = {name: stored[name] for name in stored if name in own_rules.derived - findings.caches}
    if not derived or not recipe.can_run:
        _note_instance(obj, own_rules)
        return True
    compares_all = is_strict or findings.drops_arguments
    held = {n: value for n, value in derived.items() if compares_all or n in own_rules.learnt}
    inputs, player = recipes.inputs_of(obj, own_rules, recipe), Replayer(cls, recipe, derived)
    is_traced = running.holds([inputs, derived], running.is_tracer)
    _, ids = _rebuilt_under_trace.get(id(obj), (None, None))
    if is_traced or not held:
        verdict = staleness.under_a_trace(player, inputs, held, ids) if held else Verdict([])
    else:
        verdict = staleness.on_the_host(obj, player, inputs, held)
    if verdict.stale:
        if not recipes.keep_optional(obj, rules):
            _keep_or_refuse(obj, own_rules, verdict)
        return False
    keeping.forget(obj)
    shows_ranks = ids is None and not verdict.is_batch
    if shows_ranks and findings.add_ranks(batches.ranks_in(running.items_in(inputs))):
        # An array may move what a lone number did not, such as its spread.
        findings.recipes.clear()
        return False
    if not is_traced:
        _note_instance(obj, own_rules)
    if shows_ranks and not is_traced and own_rules is classes.rules_of(cls):
        _set_precedent(obj, own_rules, recipe, list(derived))
    return True


def prove_strictly(obj: object) -> None:
    """This is for a model that is to be fitted. It trusts no digest, and no fitting library."""
    recipes.settle(obj, is_to_change=True)
    while not prove(obj, is_strict=True):
        recipes.settle(obj, is_to_change=True)


def _keep_or_refuse(obj: object, rules: ClassRules, verdict: Verdict) -> None:
    cls, stored = type(obj), introspection.stored_attributes(obj)
    if not (cls.__dictoffset__ and recipes.keep_if_spared(obj, rules.learnt.intersection(stored))):
        advice = "To change an argument, use sapwood.update or the constructor, and no assignment"
        raise Problem(
            {name: stored[name] for name in verdict.stale}, f"{verdict.reason}. {advice}"
        ).error(cls)


def _are_equal_arrays(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    return all(map(np.array_equal, first, second))


def prove_alike(instances: Sequence[Any], rules: ClassRules) -> list[Any]:
    """Prove instances that hold no parts, and are like the first, which is proven already.

    This is `prove` without its lookups. The result has those that need `prove` after all.
    """
    first = instances[0]
    stored, own_rules = vars(first), rules.for_instance(first)
    watch = watch_for(own_rules, stored)
    caches = classes.findings_of(type(first)).caches
    names = [name for name in stored if name in own_rules.derived - caches]
    if not (watch and names):
        return []
    shortcut = shortcuts.shortcut_for(type(first), recipes.recipe_for(first, rules), stored)
    if not shortcut or any(map(leaves.is_array, shortcut.get_inputs(stored))):
        return list(instances[1:])
    get_derived, get_watched = shortcuts.getter(names), shortcuts.getter(watch.names)
    made_from, remaining, others = shortcut.made_from, iter(instances), []
    has_arrays = any(map(leaves.is_array, stored.values()))
    are_equal: Any = _are_equal_arrays if has_arrays else operator.eq
    note: Any = note_values if has_arrays else core.note_proof

    def prove_remaining() -> None:
        for obj in remaining:
            others.append(obj)  # It stays there if the constructor raises.
            stored = obj.__dict__
            if are_equal(get_derived(made_from(stored)), get_derived(stored)):
                note(watch, get_watched(stored))
                others.pop()

    with sandbox.KeptRandomState(), _compat.outside_any_trace():
        running.attempt(prove_remaining)
    return [*others, *remaining]
