"""Proves an instance's derived attributes before a flatten drops them, and gives them back later.

The backend remembers the values that have been proven, and asks again only when they change. So an
assignment is noticed, and an instance that is as it was costs a digest.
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
from sapwood._by_id import forget_with
from sapwood._errors import first_line
from sapwood._replay import evaluating, recipes, running, sandbox
from sapwood._replay.comparing import ABSENT, Comparison
from sapwood._replay.evaluating import Replayer
from sapwood._replay.study import Problem, Recipe
from sapwood._rules import classes, introspection, leaves, split
from sapwood._rules.constructors import constructor_of
from sapwood._rules.roles import ClassRules, keep_marker
from sapwood._rules.wording import show

_ATOMS = leaves.ATOMS | {np.float64}
_FLOATS = (float, np.float64)
_are_atoms = _ATOMS.issuperset


def getter(names: Sequence[Any]) -> Callable[[Mapping[Any, Any]], tuple[Any, ...]]:
    """This is like `itemgetter`, but its result is a tuple even for one name."""
    if len(names) > 1:
        return operator.itemgetter(*names)
    return lambda stored: tuple([stored[name] for name in names])


def key_of(stored: Mapping[Any, Any], levels: int = 0) -> tuple[Any, ...] | None:
    """What instances of one recipe have in common, if they hold only atoms and tuples of those.

    With `levels`, they may also hold NumPy arrays, and parts that many deep.
    """
    key: list[Any] = [*stored]
    for value in stored.values():
        cls = type(value)
        if cls is tuple and _are_atoms(map(type, value)):
            key.append(tuple([float if type(x) in _FLOATS else (type(x), x) for x in value]))
        elif cls in _ATOMS:
            key.append(cls if cls in _FLOATS else (cls, value))
        elif levels and cls is np.ndarray:
            key.append((cls, value.ndim))
        elif levels and (part := _key_of_part(value, levels - 1)):
            key.append(part)
        else:
            return None
    return tuple(key)


def _key_of_part(value: Any, levels: int) -> tuple[Any, ...] | None:
    registration = classes.registered.get(type(value))
    key = (
        key_of(vars(value), levels) if registration and registration.rules.has_only_a_dict else None
    )
    return key and (type(value), key)


def hold_no_parts(instances: Sequence[Any]) -> bool:
    """Whether instances with the same names and types hold only data, and tuples of atoms."""
    stored = vars(instances[0])
    tuples = [name for name, value in stored.items() if type(value) is tuple]
    items = itertools.chain.from_iterable(obj.__dict__[n] for n in tuples for obj in instances)
    others = (value for value in stored.values() if type(value) is not tuple)
    return all(map(leaves.is_plain_data, others)) and _are_atoms(map(type, items))


class Shortcut:
    """Calls the constructor with the attributes that are its arguments, outside of any sandbox."""

    def __init__(self, cls: Any, positional: list[Any], by_keyword: dict[str, Any]) -> None:
        self._cls, self._init, self._by_keyword = cls, cls.__init__, by_keyword
        self._get_args = getter(positional)
        self.get_inputs = getter([*positional, *by_keyword.values()])

    def made_from(self, stored: Mapping[Any, Any]) -> dict[Any, Any]:
        scratch = object.__new__(self._cls)
        if self._by_keyword:
            keywords = {name: stored[home] for name, home in self._by_keyword.items()}
            self._init(scratch, *self._get_args(stored), **keywords)
        else:
            self._init(scratch, *self._get_args(stored))
        return scratch.__dict__  # type: ignore[no-any-return]


def shortcut_for(cls: Any, recipe: Recipe, stored: Mapping[Any, Any]) -> Shortcut | None:
    """There is one if each argument is a whole attribute, and none leads back to the instance."""
    constructor, homes = constructor_of(cls), recipe.arguments.homes
    whole = {
        s.parameter: h.attribute for s, h in homes.items() if s.item is None and h.key is ABSENT
    }
    is_simple = len(whole) == len(homes) and not (recipe.arguments.made_up or recipe.bound)
    is_simple &= recipe.can_run and not (recipe.problem or recipe.is_provisional or recipe.optional)
    is_simple &= constructor.starred not in whole and all(map(str.isidentifier, whole))
    if not is_simple or not all(name in stored for name in whole.values()):
        return None
    parameters = constructor.parameters.values()
    ordered = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    positional = list(itertools.takewhile(whole.__contains__, ordered))
    return Shortcut(cls, [whole.pop(name) for name in positional], whole)


_DIGITS = 2 / 3  # The arguments may have been rounded since, as to float32.


class Verdict(NamedTuple):
    stale: list[Any]
    reason: str = ""
    is_batch: bool = False  # The attributes are right for each sample, and have been read before.


def _differing(
    obj: object, player: Replayer, inputs: Any, held: Mapping[Any, Any], scratch: Any, made: Any
) -> list[Any]:
    arrays = (x for x in running.items_in(inputs).values() if hasattr(x, "dtype"))
    epsilon = max((leaves.epsilon(x.dtype) for x in arrays if leaves.is_inexact(x)), default=0.0)
    agrees, recipe = Comparison((obj, scratch), _DIGITS, epsilon).agrees, player.recipe
    serials = {name: places for name, places in recipe.noise.items() if name not in recipe.random}
    return [n for n in held if not agrees(held[n], made.get(n, ABSENT), serials.get(n, ()))]


def on_the_host(
    obj: object, player: Replayer, inputs: dict[Any, Any], held: Mapping[Any, Any]
) -> Verdict:
    """`held` has the derived attributes to compare."""
    with _compat.outside_any_trace():
        scratch, made, _, error = player.run(inputs)
    stale = list(held) if error else _differing(obj, player, inputs, held, scratch, made)
    if not stale:
        return Verdict([])
    name, items = stale[0], running.items_in(inputs)
    with contextlib.suppress(Exception):
        if evaluating.leading_shapes(player, inputs, items, name):
            for_each = evaluating.for_all(player, inputs, items, name)
            if not _differing(obj, player, inputs, held, *for_each):
                return Verdict([], is_batch=True)
    if error:
        return Verdict(stale, f"its constructor fails on the stored ones ({first_line(error)})")
    found, expected = show(held[name]), show(made[name]) if name in made else "none"
    expected = "another value" if expected == found else expected
    return Verdict(stale, f"{name} is {found}, but its arguments give {expected}")


def under_a_trace(
    player: Replayer, inputs: dict[Any, Any], held: Mapping[Any, Any], ids: Mapping[Any, int] | None
) -> Verdict:
    """Tracers cannot be compared. For a rebuilt instance, `ids` says what it has been given."""
    reason = "it was assigned under a transform, or an argument that it follows was"
    if ids is not None:
        is_moved = any(ids.get(name, id(value)) != id(value) for name, value in inputs.items())
        return Verdict([n for n in held if is_moved or ids.get(n) != id(held[n])], reason)
    # The constructor ran under the transform, so what follows a tracer is one, and nothing else is.
    abstract = {name for name, value in inputs.items() if not _compat.is_concrete(value)}
    traced = [name for name, value in held.items() if running.is_tracer(value)]
    numbers = (name for name in held if leaves.is_inexact(held[name]) and name not in traced)
    stale = [
        name for name in numbers if not abstract.isdisjoint(player.recipe.follows.get(name, ()))
    ]
    if not running.holds(inputs, running.is_tracer):
        with _compat.outside_any_trace():
            made = player.run(inputs).made
        stale += [name for name in traced if not isinstance(made.get(name), jax.Array)]
    # An optional argument may have been given, and keeping it is right either way.
    return Verdict([*stale, *classes.findings_of(player.cls).optional.intersection(held)], reason)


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
        return not spare(obj) and (_prove_like_an_earlier_one(obj) or prove(obj))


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
    shortcut: Shortcut | None
    stores_all_arguments: bool


def _key_for(obj: object, rules: ClassRules) -> tuple[Any, ...] | None:
    return key_of(vars(obj), _LEVELS_IN_A_KEY) if rules.has_only_a_dict else None


def _set_precedent(obj: object, rules: ClassRules, recipe: Recipe, derived: list[Any]) -> None:
    key, findings = _key_for(obj, rules), classes.findings_of(type(obj))
    if key and not recipe.problem and (watch := watch_for(rules, vars(obj))):
        if len(rules.precedents) >= _MOST_PRECEDENTS:
            rules.precedents.clear()
        is_quick = key_of(vars(obj)) and not findings.draws
        rules.precedents[key] = _Precedent(
            watch,
            getter(watch.names),
            getter(derived),
            shortcut_for(type(obj), recipe, vars(obj)) if is_quick else None,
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
    recipes.forget(obj)
    note_values(known.watch, known.get_watched(stored))
    return True


def note_just_built(obj: object) -> None:
    """The constructor has only now returned this instance, so a replay would show nothing new."""
    if not take(obj) and (known := _precedent_for(obj)) and known.stores_all_arguments:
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
        verdict = under_a_trace(player, inputs, held, ids) if held else Verdict([])
    else:
        verdict = on_the_host(obj, player, inputs, held)
    if verdict.stale:
        if not recipes.keep_optional(obj, rules):
            _keep_or_refuse(obj, own_rules, verdict)
        return False
    recipes.forget(obj)
    shows_ranks = ids is None and not verdict.is_batch
    if shows_ranks and findings.add_ranks(evaluating.ranks_in(running.items_in(inputs))):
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
    shortcut = shortcut_for(type(first), recipes.recipe_for(first, rules), stored)
    if not shortcut or any(map(leaves.is_array, shortcut.get_inputs(stored))):
        return list(instances[1:])
    get_derived, get_watched = getter(names), getter(watch.names)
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


_undecided: contextvars.ContextVar[dict[int, object] | None] = contextvars.ContextVar(
    "undecided", default=None
)
"""The samples of the running step, by id, whose classes may need sparing.

It is None outside a step. It is None in a traced one too, whose constructors must take tracers.
"""

_building_traces: weakref.WeakSet[Any] = weakref.WeakSet()
"""A constructor has run under each of these transforms, so its slopes are in the sample."""


def as_step(evaluate: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the function with which a search builds one sample and computes its likelihood."""

    @functools.wraps(evaluate)
    def step(*args: Any, **kwargs: Any) -> Any:
        token = _undecided.set(None if _compat.under_trace() else {})
        try:
            return evaluate(*args, **kwargs)
        finally:
            _undecided.reset(token)

    return step


def take(obj: object) -> bool:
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


def spare(obj: object) -> bool:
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
    return take(obj)


def _is_moved_alone(value: Any) -> bool:
    is_moved = running.is_tracer(value) and _compat.has_tangent(value)
    return is_moved and _compat.trace_of(value) not in _building_traces


def refuse_slopes(obj: object) -> None:
    """Refuse a rebuilt instance that was spared, if a derivative moves its leaves one by one."""
    if running.holds(introspection.stored_attributes(obj), _is_moved_alone):
        recipes.settle(obj, is_to_change=True)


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

    shortcut: Shortcut
    names: tuple[Any, ...]
    watch: Watch | None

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
                    note_values(self.watch, tuple([stored[n] for n in self.watch.names]))
                return derived
        return None


def _quick_read(obj: object, rules: ClassRules, stored: dict[Any, Any]) -> _QuickRead | None:
    recipe, cls = recipes.recipe_for(obj), type(obj)
    names = tuple(name for name in recipe.made if name in rules.derived)
    is_usual = rules is classes.rules_for(obj) and rules.derived.isdisjoint(stored)
    is_usual &= not (classes.findings_of(cls).draws or rules.told.factories)
    shortcut = shortcut_for(cls, recipe, stored) if is_usual else None
    watch = watch_for(rules, [*stored, *names])
    return _QuickRead(shortcut, names, watch) if shortcut else None


def read_quickly(obj: Any, rules: ClassRules, name: str) -> dict[Any, Any] | None:
    """As `compute`, for an instance of atoms. The result is None for any other."""
    if not rules.has_only_a_dict or _compat.under_trace():
        return None
    stored = obj.__dict__
    if (key := key_of(stored)) is None:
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
        vouch(obj, stored, new, is_traced=bool(tracers))
    return derived
