"""Keeps a `Recipe` for each kind of instance, and tells the rules what a study has found.

Instances are of one kind if they have the same attributes and settings, since a setting may choose
a branch of the constructor. A marker lets one instance keep an attribute that its class derives:
one that a fit has moved in stored data, an optional argument that was given, or a search's value.
"""

import threading
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Final

import jax
import numpy as np

from sapwood import _compat
from sapwood._errors import listing
from sapwood._replay import arguments, evaluating, running, sandbox, study
from sapwood._replay.arguments import Arguments, Search
from sapwood._replay.comparing import ABSENT, Comparison, differing
from sapwood._replay.running import Path, Run, try_run
from sapwood._replay.study import Problem, Recipe
from sapwood._rules import classes, contents, introspection, leaves, split, static_keys
from sapwood._rules.constructors import constructor_of
from sapwood._rules.contents import Holds
from sapwood._rules.roles import (
    LOOKS_AT_VALUE,
    TRACED_NAMES,
    ClassRules,
    DataclassRules,
    Role,
    is_keep_marker,
    keep_marker,
)
from sapwood._tables import forget_with, remember

AS_BUILT: Final = "as built"
"""A marker with this value keeps an attribute only for as long as no argument is to change."""

_TRACED: Final = "traced"
_LARGEST_EXAMPLE = 4096
_MOST_STUDIED = 16
"""Past this many settings, such as labels, instances with the same attributes share a recipe."""

_Signature = dict[Any, Any]
"""For each attribute, `_TRACED` or a digest of its setting. It keeps no object of the user's."""

from_stored_data: dict[int, object] = {}
"""These instances, by id, have yet to be proven."""


class _Studying(threading.local):
    """A constructor may flatten an instance of its own class. That must start no new study."""

    def __init__(self) -> None:
        self.classes: set[type] = set()


_studying = _Studying()


def _available(obj: object, rules: ClassRules) -> dict[Any, Any]:
    """The attributes that could be arguments. A factory stands for one that is transient."""
    kept = {name: value for name, value in rules.kept(obj).items() if not is_keep_marker(name)}
    for name in rules.facts.factories.keys() & constructor_of(rules.cls).parameters.keys():
        kept[name] = rules.facts.factories[name]()
    return kept


def inputs_of(obj: object, rules: ClassRules, recipe: Recipe) -> dict[Any, Any]:
    """The attributes that are arguments."""
    kept = _available(obj, rules)
    return {name: kept[name] for name in recipe.arguments.attributes if name in kept}


def holds_placeholders(obj: object, rules: ClassRules) -> bool:
    """Whether a leaf of the instance is no data, as the axes of a `vmap` are."""
    stored = introspection.stored_attributes(obj)
    names = stored.keys() if rules.traces_all else stored.get(TRACED_NAMES, ())
    held = (item for name in names for item in contents.innermost_items(stored.get(name)))
    others = [item for item in held if not leaves.is_numeric(item)]
    if rules.traces_all:  # A field may hold a string or a function for use on the host.
        return any(type(item) is object or leaves.is_abstract(item) for item in others)
    is_blanked = any(stored.get(name) is None for name in names)
    return is_blanked or not all(map(_compat.is_node, others))


def _is_traced(role: Role, value: Any) -> bool:
    has_new_part = role in LOOKS_AT_VALUE and contents.scan(value) & Holds.UNREGISTERED
    return bool(has_new_part) or split.decide(role, value).is_traced


def _signature_of(obj: object, rules: ClassRules, kept: Mapping[Any, Any]) -> _Signature:
    """A rebuild changes no signature, whatever it puts in the leaves."""
    signature: _Signature = {}
    traced_names = introspection.stored_attributes(obj).get(TRACED_NAMES, ())
    for name, value in kept.items():
        is_traced = type(value) is float or name in traced_names
        if not running.is_empty(value) and (is_traced or _is_traced(rules.role_of(name), value)):
            signature[name] = _TRACED
        elif isinstance(value, int):
            signature[name] = id(type(value)), int(value)
        else:
            key = value if type(value) in leaves.ATOMS else static_keys.key_if_any(value)
            signature[name] = id(type(value)), hash(key)
    return signature


def _without_settings(signature: _Signature) -> tuple[Any, ...]:
    """What instances have in common that differ only in the values of their settings."""
    return tuple((name, each if each is _TRACED else each[0]) for name, each in signature.items())


def _examples_in(values: Mapping[Any, Any]) -> dict[Path, Any]:
    """These are copies, and of a large array only its start."""
    examples = {}
    for path, value in running.items_in(values).items():
        if leaves.is_inexact(value) and np.size(value):
            numbers = np.array(value).ravel()[:_LARGEST_EXAMPLE].copy()
            examples[path] = jax.numpy.asarray(numbers) if isinstance(value, jax.Array) else numbers
    return examples


def _study(obj: object, rules: ClassRules, kept: dict[Any, Any], traced: set[Any]) -> Recipe:
    cls, findings = type(obj), classes.findings_of(type(obj))
    stored = introspection.stored_attributes(obj)
    derived = {name: value for name, value in stored.items() if name in rules.derived}
    if hasattr(cls, "__del__"):  # A scratch instance's might free what it shares with the real one.
        obstacle = sandbox.Stopped("has a __del__ to go with it")
        return study.without_replay(rules, kept | derived, obstacle)
    if not derived and (recipe := study.recipe_if_plain(cls, kept, traced)):
        return recipe
    homes = arguments.by_name(cls, kept)
    defaults = {(home.attribute,): arguments.default_of(cls, slot) for slot, home in homes.items()}
    example = {at: x for at, x in defaults.items() if type(x) is float} | findings.example
    concrete = evaluating.with_examples(kept, example)
    held, search = concrete | evaluating.with_examples(derived, {}), Search(cls, concrete, traced)
    is_rebuilt = rules.answered and rules.answered.isdisjoint(stored)
    if search.rejects_own_values and is_rebuilt:
        # Its numbers may be those of a gradient. That is no fault until an attribute is read.
        return Recipe(Arguments(homes, {}), is_provisional=True)
    if search.base.error:
        return study.without_replay(rules, held, search.base.error)
    recipe = study.Study(rules, held, search).recipe
    if recipe.follows or recipe.named or recipe.optional or recipe.unexplained:
        recipe.example = _examples_in({n: held[n] for n in traced & {*recipe.arguments.attributes}})
        findings.example = recipe.example | findings.example
    return recipe


def _only_stores(cls: Any, rules: ClassRules, kept: Mapping[Any, Any]) -> bool:
    """Whether it is plain without a run that no attribute could fall out of step."""
    if len(kept) < 2 and len(arguments.by_name(cls, kept)) == len(kept):
        return True
    fields = {each.name for each in introspection.fields_of(cls) if each.init}
    is_generated = introspection.is_generated(cls.__init__) and not hasattr(cls, "__post_init__")
    has_more = any(name.startswith("_") or rules.is_managed(name) for name in fields)
    return is_generated and fields.issuperset(kept) and not has_more


def _can_share(recipe: Recipe, cls: type, kept: Mapping[Any, Any]) -> bool:
    """Whether nothing more follows the numbers under these settings than under the recipe's."""
    steady = set(recipe.made) - {*recipe.arguments.attributes} - recipe.moving
    if steady:
        values = recipe.arguments.values(evaluating.with_examples(kept, recipe.example))
        one, other = try_run(cls, values), try_run(cls, running.moved(values))
        if one.error or other.error or differing(one, other, steady, recipe.noise):
            return False
    # Under other settings, other arguments may move the same attributes.
    recipe.may_follow = {name: set(recipe.arguments.attributes) for name in recipe.may_follow}
    recipe.suits_any_settings = not (recipe.unexplained or recipe.problem)
    return True


def _new_recipe(
    obj: object, rules: ClassRules, kept: dict[Any, Any], signature: _Signature, like: Recipe | None
) -> Recipe:
    cls = type(obj)
    traced = {name for name, each in signature.items() if each is _TRACED}

    def find() -> Recipe:
        with _compat.outside_any_trace():
            if like and _can_share(like, cls, kept):
                return like
            return _study(obj, rules, kept, traced)

    try:
        _studying.classes.add(cls)
        recipe = sandbox.sealed(find)
    except (RecursionError, contents.TooDeep):  # The flatten will say where the model is too deep.
        return Recipe(Arguments({}, {}), can_run=False, is_provisional=True)
    finally:
        _studying.classes.discard(cls)
    if not (recipe is like or recipe.problem or recipe.is_provisional):
        _adopt(obj, recipe, rules)
    return recipe


def recipe_for(obj: object, rules: ClassRules | None = None, is_real: bool = True) -> Recipe:
    """The instance's recipe, which may have a problem. A new one may change the class's rules.

    `rules` are for a caller that has yet to register the class with its options. A recipe is kept
    only if the instance `is_real`, and no stand-in.
    """
    cls, findings = type(obj), classes.findings_of(type(obj))
    rules = (rules or classes.rules_of(cls)).for_instance(obj)
    kept = _available(obj, rules)
    try:
        signature = _signature_of(obj, rules, kept)
    except contents.TooDeep:
        return Recipe(Arguments({}, {}), can_run=False)
    known = findings.recipes.setdefault(frozenset(rules.facts.options.items()), {})
    if recipe := known.get(frozenset(signature.items())):
        return recipe  # type: ignore[no-any-return]
    is_needless = not constructor_of(cls).exists or rules.is_kept_in_step
    is_needless = is_needless or (not rules.answered and _only_stores(cls, rules, kept))
    is_scratch = cls in _studying.classes or id(obj) in running.under_construction
    if is_needless or is_scratch or holds_placeholders(obj, rules):
        recipe = Recipe(Arguments(arguments.by_name(cls, kept), {}), can_run=False)
        recipe.suits_any_settings = is_needless
        return recipe
    count, latest = known.get(_without_settings(signature), (0, None))
    recipe = _new_recipe(obj, rules, kept, signature, latest if count >= _MOST_STUDIED else None)
    if not is_real or recipe.is_provisional or (recipe.problem and not is_built_per_sample(cls)):
        return recipe
    # From now on such an instance may keep less, and must still find its recipe.
    dropped = set(filter(rules.is_open, findings.derived | (recipe.named & findings.computed)))
    reduced = {name: each for name, each in signature.items() if name not in dropped}
    for each in [signature, reduced] if recipe.optional.isdisjoint(dropped) else [signature]:
        remember(known, frozenset(each.items()), recipe)
        known[_without_settings(each)] = count + 1, recipe
    return recipe


def is_built_per_sample(cls: type) -> bool:
    return cls in classes.registered and classes.registered[cls].is_built_per_sample


def settle(obj: object, rules: ClassRules | None = None, is_to_change: bool = False) -> Recipe:
    """As `recipe_for`, but raise its problem.

    A fitting library builds each sample anew, so its instances are refused only `is_to_change`.
    """
    cls, recipe = type(obj), recipe_for(obj, rules)
    if recipe.problem and keep_optional(obj, rules):
        return settle(obj, rules, is_to_change)
    if recipe.problem and id(obj) in from_stored_data:
        names = set(filter(classes.rules_for(obj).is_undecided, recipe.problem.values))
        if names:
            _keep(obj, names)
            return settle(obj, rules, is_to_change)
    if recipe.problem and (is_to_change or not is_built_per_sample(cls)):
        raise recipe.problem.error(cls)
    if recipe.problem:
        classes.learn(cls, spared=recipe.problem.values)
    if is_to_change and (values := _kept_as_built(obj)):
        reason = "this instance keeps the values with which a fitting library built it"
        can_derive = bool(classes.findings_of(cls).sample_markers)
        raise Problem(values, reason, can_derive=can_derive).error(cls)
    return recipe


def note_stored(obj: object) -> None:
    """If this instance turns out to differ from a replay, it keeps its values.

    What its class derives may be a leaf in stored data, and a fit may have moved it.
    """
    if type(obj).__weakrefoffset__ and type(obj).__dictoffset__:
        from_stored_data[id(obj)] = forget_with(obj, from_stored_data)


def _keep(obj: object, names: Iterable[str], marker: object = True) -> None:
    for name in sorted(names):
        introspection.store(obj, keep_marker(name), marker)
    classes.findings_of(type(obj)).version += 1  # Whoever is reading the instance must start again.


def _kept_as_built(obj: object) -> dict[str, Any]:
    """The attributes with such a marker, unless an option has since said what they are."""
    stored = introspection.stored_attributes(obj)
    names = sorted(classes.rules_of(type(obj)).learnt.intersection(stored))
    return {name: stored[name] for name in names if stored.get(keep_marker(name)) == AS_BUILT}


def keep_optional(obj: object, rules: ClassRules | None) -> bool:
    """Have the instance keep the optional arguments that it was given. Say if there are any.

    In `Disc(radius, height=None)` the height may be a tenth of the radius. Then it is derived. An
    instance that was given a height has a value that the constructor would not have filled in.
    """
    cls, stored = type(obj), introspection.stored_attributes(obj)
    rules = (rules or classes.rules_of(cls)).for_names(stored)
    names = [name for name in stored if name in classes.findings_of(cls).optional & rules.learnt]
    if not names or not cls.__dictoffset__:
        return False
    homes = recipe_for(obj, rules.for_names(map(keep_marker, names))).arguments

    def are_filled_in(left_out: list[Any]) -> bool:
        rest = {name: value for name, value in stored.items() if name not in left_out}
        with _compat.outside_any_trace():
            outcome = try_run(cls, homes.values(rest))
            made, agrees = {} if outcome.error else outcome.made, Comparison(digits=2 / 3).agrees
            return all(agrees(stored[name], made.get(name, ABSENT)) for name in left_out)

    # Of tracers there is no telling, and keeping a value is right either way.
    is_traced = running.holds([stored.get(name) for name in homes.attributes], running.is_tracer)
    filled = [] if is_traced else [name for name in names if are_filled_in([name])]
    if len(filled) > 1 and not are_filled_in(filled):
        if keep_if_spared(obj, names):
            return True
        reason = f"{listing(filled)} can be filled in from each other, and any may have been given"
        raise Problem({name: stored[name] for name in filled}, reason, can_derive=True).error(cls)
    if given := set(names).difference(filled):
        _keep(obj, given)
    return bool(given)


def keep_if_spared(obj: object, names: Collection[str]) -> bool:
    """Stored data and a fitting library's instances keep what a replay would not give."""
    is_stored = id(obj) in from_stored_data
    if is_spared := bool(names) and (is_stored or is_built_per_sample(type(obj))):
        _keep(obj, names, True if is_stored else AS_BUILT)
    return is_spared


def keep_all(obj: object) -> None:
    """Have a stored instance keep every attribute that it has, as it did when it was stored."""
    note_stored(obj)
    settle(obj)
    names = classes.rules_for(obj).learnt.intersection(introspection.stored_attributes(obj))
    if names and type(obj).__dictoffset__:
        _keep(obj, names)


def note_new_ranks(obj: object, recipe: Recipe) -> None:
    """Take the instance at its word, for those of its numbers whose rank no proof has shown."""
    findings, rules = classes.findings_of(type(obj)), classes.rules_for(obj)
    if rules.derived and not holds_placeholders(obj, rules):
        ranks = evaluating.ranks_in(inputs_of(obj, rules, recipe))
        findings.add_ranks({path: ranks[path] for path in ranks.keys() - findings.ranks.keys()})


def _adopt(obj: object, recipe: Recipe, rules: ClassRules) -> None:
    """Add what the recipe shows to what is known of the class."""
    cls, findings = type(obj), classes.findings_of(type(obj))
    derived = {name for name in (*recipe.follows, *recipe.optional) if isinstance(name, str)}
    derived = {name for name in derived if rules.is_open(name) or name in findings.derived}
    inputs = set(recipe.arguments.attributes) - recipe.idle if derived or recipe.named else set()
    computed = recipe.named if rules.derived or rules.derives_all else ()
    classes.learn(
        cls,
        derived=derived,
        caches=recipe.caches,
        optional=recipe.optional,
        floats=recipe.floats - rules.floats,
        inputs=inputs,
        computed={name for name in computed if isinstance(name, str)},
        unfilled=recipe.unfilled if isinstance(rules, DataclassRules) else set(),
    )
    findings.drops_arguments |= recipe.drops_arguments


def _is_of_another_form(old: Any, new: Any) -> bool:
    if leaves.is_array(old) and leaves.is_array(new):  # Further axes are those of a batch.
        return bool(old.shape != new.shape[max(new.ndim - old.ndim, 0) :])
    if leaves.is_inexact(old) and leaves.is_numeric(new):
        return False
    if isinstance(old, int) or leaves.is_inexact(new) is not leaves.is_inexact(old):
        return old is not new
    return not evaluating.have_one_form(old, new)


def follow_settings(
    old: Any, new: Any, changed: Collection[Any], replaced: Collection[Any]
) -> None:
    """Bring up to date what the constructor makes of a setting, such as `size = 2 * order + 1`.

    That follows no leaf, so it is not derived. Nor is what follows only an array's length or a
    part's class. `new` is a rebuild of `old`, with changes in or below some attributes. What is not
    as the constructor made it, or has been `replaced` too, is a value of its own.
    """
    cls, (before, after) = type(old), map(introspection.stored_attributes, (old, new))
    only_moves = all(type(before.get(name)) is type(after.get(name)) is float for name in changed)
    if only_moves and not is_built_per_sample(cls):
        return
    recipe = settle(old, is_to_change=True)
    if not recipe.unexplained and not classes.rules_of(cls).derived:
        return
    inputs = [name for name in recipe.arguments.attributes if name in changed and name in after]
    if not any(_is_of_another_form(before[name], after[name]) for name in inputs):
        return
    with _compat.outside_any_trace():
        values = (evaluating.with_examples(each, recipe.example) for each in (before, after))
        was, now = (try_run(cls, recipe.arguments.values(each)) for each in values)
    if was.error or now.error:
        return
    names = (recipe.unexplained - recipe.random - {*replaced}) & after.keys() & now.made.keys()
    own = differing(Run(old, after), was, names, recipe.noise, digits=2 / 3)
    for name in differing(was, now, names.difference(own), recipe.noise, digits=2 / 3):
        introspection.store(new, name, now.made[name])
    # Under the new settings more may follow the numbers, and must then be left to the next read.
    new_recipe = settle(new, is_to_change=True)
    for name in (classes.rules_for(new).derived & after.keys()) - {*replaced}:
        introspection.remove(new, name)
    note_new_ranks(new, new_recipe)
