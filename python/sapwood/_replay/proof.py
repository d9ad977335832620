"""Proves an instance's derived attributes before a flatten drops them, and gives them back later.

The backend remembers the values that have been proven, and asks again only when they change. So an
assignment is noticed, and an instance that is as it was costs a digest.

`prove` and `compute` are the general way. A `_Shortcut` does either for an instance of plain
numbers, and the samples of a search may be spared both.
"""

import collections
import contextlib
import contextvars
import functools
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sapwood import _compat
from sapwood._backend import core
from sapwood._errors import first_line
from sapwood._replay import evaluating, recipes, running, sandbox
from sapwood._replay.comparing import ABSENT, Comparison, differing
from sapwood._replay.evaluating import Replayer
from sapwood._replay.running import Run
from sapwood._replay.study import Problem, Recipe
from sapwood._rules import classes, contents, introspection, leaves, split
from sapwood._rules.constructors import constructor_of
from sapwood._rules.diagnosis import show
from sapwood._rules.roles import ClassRules, keep_marker
from sapwood._tables import forget_with, remember

_DIGITS = 2 / 3  # The arguments may have been rounded since, as to float32.
_MOST_PROOFS_FOR_ONE_OBJECT = 1 << 16
_LEVELS_IN_A_KEY = 4
_FLOATS = frozenset({float, np.float64, np.float32})
_ATOMS = leaves.ATOMS | _FLOATS | {np.int64, np.int32}
_are_atoms = _ATOMS.issuperset

_watches: dict[tuple[Any, ...], "Watch"] = {}
"""A watch lives for ever, since the native core knows it by its address."""

_by_address: dict[int, tuple[object, collections.deque[Any]]] = {}
"""For each object that proofs know only by its address, a weak reference and those proofs."""

_rebuilt_under_trace: dict[int, tuple[object, dict[Any, int]]] = {}
"""For each such instance, the id of each value that its derived attributes were made from or of."""


class Watch:
    """The attributes of one class that must stay as they were proven."""

    def __init__(self, names: tuple[Any, ...]) -> None:
        self.names, self.get_values = names, _getter(names)

    def prove(self, obj: Any, /) -> bool:
        """The backend calls this for values that it has no proof of."""
        if _spare_sample(obj):
            return False
        shortcut = _shortcut_for(obj, classes.rules_of(type(obj)))
        # Within a replay, this might be asked of its own scratch instance.
        if not shortcut or sandbox.is_replaying() or shortcut.unproven([obj]):
            return prove(obj)
        recipes.from_stored_data.pop(id(obj), None)
        return True


def watch_for(rules: ClassRules, stored: Iterable[Any]) -> Watch | None:
    """What to watch in an instance that stores these names. A rebuilt one needs no proof."""
    findings, stored = classes.findings_of(rules.cls), tuple(stored)
    derived = rules.derived.intersection(stored) - findings.caches
    wanted = set(filter(rules.is_open, findings.unfilled))
    if derived:
        wanted |= derived | findings.inputs
    if not (names := tuple(filter(wanted.__contains__, stored))):
        return None
    # A proof says nothing of an attribute that was only an input then.
    return _watches.setdefault((rules.cls, names, derived), Watch(names))


def _forget_proofs(address: int) -> None:
    for token in _by_address.pop(address, (None, ()))[1]:
        core.forget_proof(token)


def _note_values(watch: Watch, values: tuple[Any, ...]) -> None:
    token, objects = core.note_proof(watch, values)
    # A part among these is not registered, so an edit of it would go unseen.
    if any(map(classes.is_part, objects)):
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
        _note_values(watch, watch.get_values(stored))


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
    class_rules, stored = rules or classes.rules_of(cls), introspection.stored_attributes(obj)
    own_rules = class_rules.for_names(stored)
    derived = {name: stored[name] for name in stored if name in own_rules.derived - findings.caches}
    if not derived or not recipe.can_run:
        _note_instance(obj, own_rules)
        return True
    compares_all = is_strict or findings.drops_arguments
    held = Run(obj, {n: x for n, x in derived.items() if compares_all or n in own_rules.learnt})
    inputs, player = recipes.inputs_of(obj, own_rules, recipe), Replayer(cls, recipe, derived)
    is_traced = running.holds([inputs, derived], running.is_tracer)
    _, ids = _rebuilt_under_trace.get(id(obj), (None, None))
    if not held.made:
        verdict = _Verdict([])
    elif is_traced:
        verdict = _under_a_trace(player, inputs, held.made, ids)
    else:
        verdict = _on_the_host(player, inputs, held)
    if verdict.stale:
        learnt = own_rules.learnt.intersection(stored) if cls.__dictoffset__ else ()
        if recipes.keep_optional(obj, rules) or recipes.keep_if_spared(obj, learnt):
            return False
        advice = "To change an argument, use sapwood.update or the constructor, and no assignment"
        stale = {name: stored[name] for name in verdict.stale}
        raise Problem(stale, f"{verdict.reason}. {advice}").error(cls)
    recipes.from_stored_data.pop(id(obj), None)
    shows_ranks = ids is None and not verdict.is_batch
    if shows_ranks and findings.add_ranks(evaluating.ranks_in(inputs)):
        # An array may move what a lone number did not, such as its spread.
        findings.recipes.clear()
        return False
    if not is_traced:
        _note_instance(obj, own_rules)
        if shows_ranks and not recipe.problem and (key := _key_for(obj, class_rules)):
            remember(class_rules.shortcuts, key, _Shortcut(recipe, own_rules, stored))
    return True


def prove_strictly(obj: object) -> None:
    """This is for a model that is to be fitted. It trusts no digest, and no fitting library."""
    recipes.settle(obj, is_to_change=True)
    while not prove(obj, is_strict=True):
        recipes.settle(obj, is_to_change=True)


class _Verdict(NamedTuple):
    stale: list[Any]  # A replay would not make these again.
    reason: str = ""
    is_batch: bool = False  # The attributes are right for each sample, and have been read before.


def _on_the_host(player: Replayer, inputs: dict[Any, Any], held: Run) -> _Verdict:
    """`held` has the instance, and those of its derived attributes that are to be compared."""
    items, recipe = running.items_in(inputs), player.recipe
    typed = (x for x in items.values() if hasattr(x, "dtype") and leaves.is_inexact(x))
    epsilon = max((leaves.epsilon(x.dtype) for x in typed), default=0.0)
    serials = {name: places for name, places in recipe.noise.items() if name not in recipe.random}

    def unlike(outcome: Run) -> list[Any]:
        return differing(held, outcome, held.made, serials, _DIGITS, epsilon)

    with _compat.outside_any_trace():
        outcome = player.run(inputs)
    if not (stale := list(held.made) if outcome.error else unlike(outcome)):
        return _Verdict([])
    name = stale[0]
    with contextlib.suppress(Exception):
        is_batch = evaluating.leading_shapes(player, inputs, items, name)
        if is_batch and not unlike(evaluating.evaluate(player, inputs, items, name)):
            return _Verdict([], is_batch=True)
    if error := outcome.error:
        return _Verdict(stale, f"its constructor fails on the stored ones ({first_line(error)})")
    found = show(held.made[name])
    expected = show(outcome.made[name]) if name in outcome.made else "none"
    expected = "another value" if expected == found else expected
    return _Verdict(stale, f"{name} is {found}, but its arguments give {expected}")


def _under_a_trace(
    player: Replayer, inputs: dict[Any, Any], held: dict[Any, Any], ids: dict[Any, int] | None
) -> _Verdict:
    """Tracers cannot be compared. For a rebuilt instance, `ids` says what it has been given."""
    reason = "it was assigned under a transform, or an argument that it follows was"
    if ids is not None:
        is_moved = any(ids.get(name, id(value)) != id(value) for name, value in inputs.items())
        return _Verdict([n for n in held if is_moved or ids.get(n) != id(held[n])], reason)
    # The constructor ran under the transform, so what follows a tracer is one, and nothing else is.
    abstract = {name for name, value in inputs.items() if not _compat.is_concrete(value)}
    traced = [name for name, value in held.items() if running.is_tracer(value)]
    numbers = (name for name in held if leaves.is_inexact(held[name]) and name not in traced)
    stale = [n for n in numbers if not abstract.isdisjoint(player.recipe.follows.get(n, ()))]
    if not running.holds(inputs, running.is_tracer):
        with _compat.outside_any_trace():
            made = player.run(inputs).made
        stale += [name for name in traced if not isinstance(made.get(name), jax.Array)]
    # An optional argument may have been given, and keeping it is right either way.
    return _Verdict([*stale, *classes.findings_of(player.cls).optional.intersection(held)], reason)


def note_rebuilt_under_trace(obj: object) -> None:
    """Tracers cannot be compared, but such an instance got its derived values from us alone."""
    if id(obj) not in _rebuilt_under_trace and type(obj).__weakrefoffset__:
        _rebuilt_under_trace[id(obj)] = forget_with(obj, _rebuilt_under_trace), {}


def is_safe_to_keep(value: object) -> bool:
    """Whether an instance that outlives the running trace may hold the value."""
    if not _compat.under_trace():
        return True
    # Any other kind of object, a closure for one, might hide a tracer.
    is_plain = all(map(leaves.is_plain_data, jax.tree.leaves(value)))
    return is_plain and not any(map(running.is_tracer, contents.walk(value, _all_inside)))


def _all_inside(value: object) -> Iterable[Any] | None:
    """Beside the children, this has what a flatten drops, which may hold a tracer just as well."""
    if type(value) in classes.registered:
        return introspection.stored_attributes(value).values()
    return [child for _, child in contents.possible_children(value)] or None


def compute(obj: object, name: str) -> dict[Any, Any]:
    """Derived attributes, among them this one if it is made. What is safe to keep is stored."""
    cls = type(obj)
    recipe = recipes.recipe_for(obj)
    if recipe.problem and not recipes.is_built_per_sample(cls):
        raise recipe.problem.error(cls)
    rules = classes.rules_for(obj)
    if not recipe.can_run or recipes.holds_placeholders(obj, rules):
        return {}
    inputs, player = recipes.inputs_of(obj, rules, recipe), Replayer(cls, recipe, rules.answered)
    items = running.items_in(inputs)
    scratch, derived, *_ = evaluating.evaluate(player, inputs, items, name)
    stored, trace = introspection.stored_attributes(obj), _compat.current_trace()
    tracers = list(filter(running.is_tracer, items.values()))
    # An instance that holds this trace's tracers cannot outlive it, so any more do no harm.
    may_keep_all = not tracers or any(_compat.trace_of(each) is trace for each in tracers)
    if recipe.bound:
        _attach(scratch, obj, derived, may_keep_all)
    new = {
        each: value
        for each, value in derived.items()
        if each not in stored and (each == name or each in rules.derived)
        if may_keep_all or is_safe_to_keep(value)
    }
    for each, value in new.items():
        introspection.store(obj, each, value)
    if new and cls in classes.registered:
        _vouch(obj, stored, new, is_traced=bool(tracers))
    return derived


def _attach(scratch: Any, obj: object, derived: dict[Any, Any], is_whole: bool) -> None:
    """A derived closure goes on reading the scratch instance, so that must mirror the real one."""
    for name, value in derived.items():
        if type(value) is types.MethodType and value.__self__ is scratch:
            derived[name] = types.MethodType(value.__func__, obj)
    for name in introspection.stored_attributes(scratch):
        introspection.remove(scratch, name)
    for name, value in (derived | introspection.stored_attributes(obj)).items():
        introspection.store(scratch, name, value)
    if is_whole and (descriptor := introspection.dict_descriptor(type(obj))):
        descriptor.__set__(scratch, descriptor.__get__(obj))
    if pins := split.pins_of(obj):
        split.pin(scratch, pins)


def _vouch(obj: object, before: dict[Any, Any], new: dict[Any, Any], is_traced: bool) -> None:
    """The instance has just been given these derived attributes, beside those that it had."""
    rules, findings = classes.rules_for(obj), classes.findings_of(type(obj))
    is_first = (rules.derived - findings.caches).isdisjoint(before)
    if is_first and is_traced:
        note_rebuilt_under_trace(obj)
    if is_first and not is_traced:
        _note_instance(obj, rules)
    elif id(obj) in _rebuilt_under_trace:
        inputs = {name: before[name] for name in findings.inputs if name in before and is_first}
        _rebuilt_under_trace[id(obj)][1].update({n: id(v) for n, v in (inputs | new).items()})


def _getter(names: Sequence[Any]) -> Callable[[Mapping[Any, Any]], tuple[Any, ...]]:
    """This is like `itemgetter`, but its result is a tuple even for one name."""
    if len(names) > 1:
        return operator.itemgetter(*names)
    return lambda stored: tuple([stored[name] for name in names])


def _key_of(stored: Mapping[Any, Any], levels: int = 0) -> tuple[Any, ...] | None:
    """What instances of one recipe have in common, if they hold only atoms and tuples of those.

    With `levels`, they may also hold arrays, and parts that many deep.
    """
    key: list[Any] = [*stored]
    for value in stored.values():
        cls = type(value)
        if cls in _ATOMS:
            key.append(cls if cls in _FLOATS else (cls, value))
        elif cls is tuple and _are_atoms(map(type, value)):
            key.append(tuple([float if type(x) in _FLOATS else (type(x), x) for x in value]))
        elif not levels:
            return None
        elif cls in classes.registered:
            if (part := _key_for(value, classes.rules_of(cls), levels - 1)) is None:
                return None
            key.append((cls, part))
        elif leaves.is_array(value) and not running.is_tracer(value):
            key.append((cls, value.ndim))
        else:
            return None
    return tuple(key)


def _key_for(obj: object, rules: ClassRules, levels: int = _LEVELS_IN_A_KEY) -> Any:
    return _key_of(obj.__dict__, levels) if rules.has_only_a_dict else None


def _agree_one_by_one(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    return all(map(Comparison().agrees, first, second))


class _Shortcut:
    """All that the general way looks up for an instance, worked out once for those with its key.

    Most parts of a large model hold only numbers, and a fit makes such parts anew at each step. A
    shortcut decides nothing that is in doubt, but leaves it to `prove` or `compute`.

    Attributes:
        missing: The derived attributes, if the instances are rebuilt ones, which have none.
        can_run: Whether each argument is a whole attribute that no constructor could edit.
        trusts_builder: Whether a replay could only repeat what the constructor has just done.
    """

    def __init__(self, recipe: Recipe, rules: ClassRules, stored: Mapping[Any, Any]) -> None:
        self._cls: Any = rules.cls
        findings, constructor = classes.findings_of(rules.cls), constructor_of(rules.cls)
        held = [name for name in stored if name in rules.derived - findings.caches]
        self.missing = [] if held else [name for name in recipe.made if name in rules.derived]
        self.watch: Any = watch_for(rules, [*stored, *self.missing])
        self._get_held, self._is_atoms = _getter(held), _key_of(stored) is not None
        is_lossy = recipe.drops_arguments or recipe.converts_arguments or findings.optional
        self.trusts_builder = bool(held) and not is_lossy

        homes, made_up = recipe.arguments
        whole = {
            slot.parameter: name
            for slot, (name, key) in homes.items()
            if slot.item is None and key is ABSENT and slot.parameter != constructor.starred
            if slot.parameter.isidentifier() and name in stored and _key_of({name: stored[name]})
        }
        is_unusual = made_up or recipe.bound or recipe.optional or findings.draws
        is_known = recipe.can_run and not (recipe.problem or recipe.is_provisional)
        self.can_run = is_known and not is_unusual and len(whole) == len(homes)

        parameters = constructor.parameters.values()
        ordered = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._get_inputs = _getter(list(whole.values()))
        positional = list(itertools.takewhile(whole.__contains__, ordered))
        self._get_args, self._by_keyword = _getter(list(map(whole.pop, positional))), whole

    def _made_from(self, stored: Mapping[Any, Any]) -> dict[Any, Any]:
        scratch, keywords = object.__new__(self._cls), self._by_keyword
        if keywords:
            keywords = {name: stored[home] for name, home in keywords.items()}
            self._cls.__init__(scratch, *self._get_args(stored), **keywords)
        else:
            self._cls.__init__(scratch, *self._get_args(stored))
        return scratch.__dict__  # type: ignore[no-any-return]

    def unproven(self, instances: Iterable[Any]) -> list[Any]:
        """Prove instances that have their derived attributes. The result has those that remain."""
        remaining, others = iter(instances), []
        watch, made_from, get_held = self.watch, self._made_from, self._get_held
        agrees: Any = operator.eq if self._is_atoms else _agree_one_by_one
        note: Any = core.note_proof if self._is_atoms else _note_values

        def prove_remaining() -> None:
            for obj in remaining:
                others.append(obj)  # It stays there if the constructor raises.
                stored = obj.__dict__
                if agrees(get_held(made_from(stored)), get_held(stored)):
                    note(watch, watch.get_values(stored))
                    others.pop()

        if self.can_run and not self.missing:
            with _compat.outside_any_trace():
                running.attempt(prove_remaining)
        return [*others, *remaining]

    def fill(self, stored: dict[Any, Any]) -> dict[Any, Any]:
        """Add the missing attributes to a rebuilt instance's, and give them, if all goes well."""
        derived: dict[Any, Any] = {}

        def derive() -> None:
            made = self._made_from(stored)
            if self._get_inputs(made) == self._get_inputs(stored):
                derived.update({name: made[name] for name in self.missing})

        if running.attempt(derive) or not derived:
            return {}
        stored.update(derived)
        if self.watch:
            _note_values(self.watch, self.watch.get_values(stored))
        return derived


def _shortcut_for(obj: object, rules: ClassRules) -> _Shortcut | None:
    return rules.shortcuts.get(_key_for(obj, rules)) if rules.shortcuts else None


def read_quickly(obj: Any, rules: ClassRules, name: str) -> dict[Any, Any] | None:
    """As `compute`, for a rebuilt instance of atoms. The result is None or empty for any other."""
    if _compat.under_trace() or (key := _key_for(obj, rules, levels=0)) is None:
        return None
    stored = obj.__dict__
    shortcut: _Shortcut | None = rules.shortcuts.get(key)
    if not (shortcut or rules.facts.factories) and rules.derived.isdisjoint(stored):
        # The study may replace the rules. Then this entry is dropped along with the old ones.
        shortcut = _Shortcut(recipes.recipe_for(obj), classes.rules_for(obj), stored)
        remember(rules.shortcuts, key, shortcut)
    if shortcut and shortcut.can_run and name in shortcut.missing:
        return shortcut.fill(stored)
    return None


def hold_no_parts(instances: Sequence[Any]) -> bool:
    """Whether instances with the same names and types hold only data, and tuples of atoms."""
    stored = vars(instances[0])
    tuples = [name for name, value in stored.items() if type(value) is tuple]
    items = itertools.chain.from_iterable(obj.__dict__[n] for n in tuples for obj in instances)
    others = (value for value in stored.values() if type(value) is not tuple)
    return all(map(leaves.is_plain_data, others)) and _are_atoms(map(type, items))


def prove_alike(instances: Sequence[Any], rules: ClassRules) -> list[Any]:
    """Prove instances that hold no parts, and are like the first, which is proven already.

    The result has those that need `prove` after all. Their settings may differ, and may choose a
    branch that draws.
    """
    first, caches = instances[0], classes.findings_of(rules.cls).caches
    if (rules.for_instance(first).derived - caches).isdisjoint(vars(first)):
        return []
    with sandbox.KeptRandomState():
        shortcut = _shortcut_for(first, rules)
        return shortcut.unproven(instances[1:]) if shortcut else list(instances[1:])


def note_just_built(obj: object) -> None:
    """The constructor has only now returned this instance, so a replay would show nothing new."""
    if not _take_sample(obj):
        shortcut = _shortcut_for(obj, classes.rules_of(type(obj)))
        if shortcut and shortcut.trusts_builder:
            _note_values(shortcut.watch, shortcut.watch.get_values(vars(obj)))


_undecided: contextvars.ContextVar[dict[int, object] | None] = contextvars.ContextVar(
    "undecided", default=None
)
"""The samples of the running step, by id, whose classes may need sparing.

It is None outside a step. It is None in a traced one too, whose constructors must take tracers.
"""

_building_traces: weakref.WeakSet[Any] = weakref.WeakSet()
"""A constructor has run under each of these transforms, so its slopes are in the sample."""


def as_step(evaluate: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the function with which a search builds one sample and computes its likelihood.

    A sample's attributes are right as they are, and a search must be neither slowed nor refused. So
    a sample may keep, as leaves, what only the host could derive or what nothing could. Such a leaf
    follows nothing, so `update`, `Parameters` and a derivative refuse the instance.
    """

    @functools.wraps(evaluate)
    def step(*args: Any, **kwargs: Any) -> Any:
        token = _undecided.set(None if _compat.under_trace() else {})
        try:
            return evaluate(*args, **kwargs)
        finally:
            _undecided.reset(token)

    return step


def _take_sample(obj: object) -> bool:
    """Deal with a new instance if it is a sample that may need sparing, and say if it is one."""
    if (undecided := _undecided.get()) is None:
        if trace := _compat.current_trace():
            _building_traces.add(trace)
        return False
    markers = classes.findings_of(type(obj)).sample_markers
    if markers is None:  # This waits for a flatten, since many searches never make one.
        undecided[id(obj)] = obj
        return True
    vars(obj).update(markers)
    return bool(markers)


def _spare_sample(obj: object) -> bool:
    """Decide for the class of a sample that is being flattened. Say if it now keeps its values."""
    if (_undecided.get() or {}).pop(id(obj), None) is None:
        return False
    recipe, rules = recipes.recipe_for(obj), classes.rules_for(obj)
    derived = {name: value for name, value in vars(obj).items() if name in rules.learnt}
    player = Replayer(type(obj), recipe, derived)
    inputs = recipes.inputs_of(obj, rules, recipe)
    way = evaluating.way_for_all_numbers(player, inputs) if derived else None
    is_quick = way and not recipe.optional and way.direct >= derived.keys() & recipe.moving
    names = [] if is_quick else sorted(derived)
    markers = dict.fromkeys(map(keep_marker, names), recipes.AS_BUILT)
    classes.findings_of(type(obj)).sample_markers = markers
    return _take_sample(obj)


def _is_moved_alone(value: Any) -> bool:
    is_moved = running.is_tracer(value) and _compat.has_tangent(value)
    return is_moved and _compat.trace_of(value) not in _building_traces


def refuse_slopes(obj: object) -> None:
    """Refuse a rebuilt instance that was spared, if a derivative moves its leaves one by one."""
    if running.holds(introspection.stored_attributes(obj), _is_moved_alone):
        recipes.settle(obj, is_to_change=True)
