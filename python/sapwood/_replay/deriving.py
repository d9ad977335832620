"""Gives a rebuilt instance its derived attributes, when one of them is read."""

import contextlib
import types
from typing import Any, NamedTuple

import jax

from sapwood import _compat
from sapwood._replay import evaluating, proof, recipes, running, shortcuts
from sapwood._replay.replayer import Replayer
from sapwood._rules import classes, introspection, leaves, split
from sapwood._rules.roles import ClassRules

_MOST_QUICK_READS = 4096


def is_safe_to_keep(value: object) -> bool:
    """Whether an instance that outlives the running trace may hold the value."""
    if not _compat.under_trace():
        return True
    # Any other kind of object, a closure for one, might hide a tracer.
    held = jax.tree.leaves(value)
    return all(leaves.is_plain_data(x) and not running.is_tracer(x) for x in held)


def _attach(
    scratch: Any, obj: object, derived: dict[Any, Any], rules: ClassRules, is_whole: bool
) -> None:
    """A derived closure goes on reading the scratch instance, so that must mirror the real one."""
    for name, value in derived.items():
        if type(value) is types.MethodType and value.__self__ is scratch:
            derived[name] = types.MethodType(value.__func__, obj)
    for name in introspection.stored_attributes(scratch):
        introspection.remove(scratch, name)
    for name, value in (derived | introspection.stored_attributes(obj)).items():
        introspection.store(scratch, name, value)
    if is_whole and (descriptor := introspection.dict_descriptor(rules.cls)):
        descriptor.__set__(scratch, descriptor.__get__(obj))
    if pins := split.pins_of(obj):
        split.pin(scratch, pins)


class _QuickRead(NamedTuple):
    """How to fill in the instances that share a key of `shortcuts`, while the rules last."""

    shortcut: shortcuts.Shortcut
    names: tuple[Any, ...]
    watch: proof.Watch | None

    def fill(self, stored: dict[Any, Any]) -> dict[Any, Any] | None:
        """The result is None for anything unusual, which the general way then deals with."""
        made: dict[Any, Any] = {}
        if running.attempt(lambda: made.update(self.shortcut.made_from(stored))):
            return None
        get_inputs = self.shortcut.get_inputs
        with contextlib.suppress(KeyError, ValueError):
            if get_inputs(made) == get_inputs(stored):
                stored.update(derived := {name: made[name] for name in self.names})
                if self.watch:
                    proof.note_values(self.watch, tuple([stored[n] for n in self.watch.names]))
                return derived
        return None


def _quick_read(obj: object, rules: ClassRules, stored: dict[Any, Any]) -> _QuickRead | None:
    recipe, cls = recipes.recipe_for(obj), type(obj)
    names = tuple(name for name in recipe.made if name in rules.derived)
    is_usual = rules is classes.rules_for(obj) and rules.derived.isdisjoint(stored)
    is_usual &= not (classes.findings_of(cls).draws or rules.told.factories)
    shortcut = shortcuts.shortcut_for(cls, recipe, stored) if is_usual else None
    watch = proof.watch_for(rules, [*stored, *names])
    return _QuickRead(shortcut, names, watch) if shortcut else None


def read_quickly(obj: Any, rules: ClassRules, name: str) -> dict[Any, Any] | None:
    """As `compute`, for an instance of atoms. The result is None for any other."""
    if not rules.has_only_a_dict or _compat.under_trace():
        return None
    stored = obj.__dict__
    if (key := shortcuts.key_of(stored)) is None:
        return None
    if key not in rules.quick_reads:
        if len(rules.quick_reads) >= _MOST_QUICK_READS:
            rules.quick_reads.clear()
        rules.quick_reads[key] = _quick_read(obj, rules, stored)
    quick: _QuickRead | None = rules.quick_reads.get(key)
    return quick.fill(stored) if quick and name in quick.names else None


def compute(obj: object, name: str) -> dict[Any, Any]:
    """Derived attributes, among them this one if it is made. What is safe to keep is stored."""
    cls = type(obj)
    recipe = recipes.recipe_for(obj)
    if recipe.problem and not recipes.is_built_per_sample(cls):
        raise recipe.problem.error(cls)
    rules = classes.rules_for(obj)
    inputs = recipes.inputs_of(obj, rules, recipe)
    items = running.items_in(inputs)
    if not recipe.can_run or running.holds_placeholders(obj, rules):
        return {}
    player = Replayer(cls, recipe, rules.answered)
    scratch, derived = evaluating.for_all(player, inputs, items, name)
    stored, trace = introspection.stored_attributes(obj), _compat.current_trace()
    tracers = list(filter(running.is_tracer, items.values()))
    # An instance that holds this trace's tracers cannot outlive it, so any more do no harm.
    may_keep_all = not tracers or any(_compat.trace_of(each) is trace for each in tracers)
    if recipe.bound:
        _attach(scratch, obj, derived, rules, may_keep_all)
    new = {
        each: value
        for each, value in derived.items()
        if each not in stored and (each == name or each in rules.derived)
        if may_keep_all or is_safe_to_keep(value)
    }
    for each, value in new.items():
        introspection.store(obj, each, value)
    if new and cls in classes.registered:
        proof.vouch(obj, stored, new, is_traced=bool(tracers))
    return derived
