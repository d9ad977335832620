"""Keeps a `Recipe` for each kind of instance, and tells the rules what a study has found.

Instances are of one kind if they have the same attributes and the same settings, since a setting
may choose a branch of the constructor.
"""

import threading
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from sapwood import _compat
from sapwood._errors import DeclarationError
from sapwood._replay import (
    arguments,
    batches,
    keeping,
    optional,
    plain,
    replayer,
    running,
    sandbox,
    tracing,
)
from sapwood._replay.arguments import Arguments, Search
from sapwood._replay.comparing import ABSENT, Comparison
from sapwood._replay.recipe import Recipe
from sapwood._replay.refusals import Problem
from sapwood._replay.running import Path
from sapwood._replay.study import Study, without_replay
from sapwood._rules import classes, cycles, introspection, leaves, scanning, split, static_keys
from sapwood._rules.constructors import constructor_of
from sapwood._rules.roles import (
    LOOKS_AT_VALUE,
    TRACED_NAMES,
    ClassRules,
    DataclassRules,
    Role,
    keep_marker,
)
from sapwood._rules.scanning import Holds

_MOST_STUDIED = 16
"""Past this many settings, such as labels, instances with the same attributes share a recipe."""

_MOST_KEPT = 4096
_LARGEST_EXAMPLE = 4096
_TRACED = "traced"

_studying = threading.local()


def available(obj: object, rules: ClassRules) -> dict[Any, Any]:
    """The attributes that could be arguments. A factory stands for one that is transient."""
    kept = {n: v for n, v in rules.kept(obj).items() if not str(n).startswith("__sapwood_")}
    for name in rules.told.factories.keys() & constructor_of(rules.cls).parameters.keys():
        kept[name] = rules.told.factories[name]()
    return kept


def _signature(obj: object, rules: ClassRules, kept: Mapping[Any, Any]) -> dict[Any, Any]:
    """What each attribute has in common with that of every instance of the kind, rebuilt or not."""
    signature: dict[Any, Any] = {}
    traced_names = introspection.stored_attributes(obj).get(TRACED_NAMES, ())
    for name, value in kept.items():
        role = Role.BY_VALUE if type(value) is float else rules.role_of(name)
        if role is Role.TRACED_FIELD:
            is_traced = not running.is_empty(value)
        else:
            is_traced = (
                name in traced_names
                or split.decide(role, value).is_traced
                or (role in LOOKS_AT_VALUE and bool(scanning.scan(value) & Holds.UNREGISTERED))
            )
            is_traced &= not running.is_empty(value)
        if is_traced:
            signature[name] = _TRACED
        else:
            is_atom = type(value) in leaves.ATOMS
            signature[name] = (
                id(type(value)),
                hash(value if is_atom else static_keys.key_if_any(value)),
            )
    return signature


def inputs_of(obj: object, rules: ClassRules, recipe: Recipe) -> dict[Any, Any]:
    """The attributes that are arguments."""
    kept = available(obj, rules)
    return {name: kept[name] for name in recipe.arguments.attributes if name in kept}


def _examples_in(values: Mapping[Any, Any]) -> dict[Path, Any]:
    """These are copies, and of a large array only its start."""
    examples = {}
    for path, value in running.items_in(dict(values)).items():
        if leaves.is_inexact(value) and np.size(value):
            numbers = np.array(value).ravel()[:_LARGEST_EXAMPLE].copy()
            examples[path] = jax.numpy.asarray(numbers) if isinstance(value, jax.Array) else numbers
    return examples


def _study(obj: object, rules: ClassRules, kept: dict[Any, Any], traced: set[Any]) -> Recipe:
    cls, findings = type(obj), classes.findings_of(type(obj))
    stored = introspection.stored_attributes(obj)
    derived = {name: value for name, value in stored.items() if name in rules.derived}
    if hasattr(cls, "__del__"):  # A scratch instance's might free what it shares with the real one.
        return without_replay(
            rules, kept | derived, sandbox.Stopped("makes objects with a __del__")
        )
    if not derived and (recipe := plain.recipe_if_plain(cls, kept, traced)):
        return recipe
    homes = arguments.by_name(cls, kept).items()
    defaults = {(home.attribute,): arguments.default_of(cls, slot) for slot, home in homes}
    example = {at: x for at, x in defaults.items() if type(x) is float} | findings.example
    concrete = replayer.with_examples(kept, example)
    held, search = concrete | replayer.with_examples(derived, {}), Search(cls, concrete, traced)
    if search.base.error and (rules.derived | rules.told.computed) - stored.keys() and not derived:
        # This is a rebuilt instance, whose numbers may be those of a gradient. Only a read fails.
        recipe = Recipe(Arguments(dict(homes), {}))
        recipe.is_provisional = True
        return recipe
    if search.base.error:
        return without_replay(rules, held, search.base.error)
    recipe = Study(rules, held, search).recipe
    inputs = {name: held[name] for name in recipe.arguments.attributes if name in traced}
    if recipe.follows or recipe.named or recipe.optional or recipe.unexplained:
        recipe.example = _examples_in(inputs)
        findings.example = recipe.example | findings.example
    if is_built_per_sample(cls) and not recipe.problem:
        _leave_to_the_library(cls, recipe, rules, held)
    return recipe


def _leave_to_the_library(
    cls: type, recipe: Recipe, rules: ClassRules, held: dict[Any, Any]
) -> None:
    """A search must be neither slowed nor refused, so only what takes tracers is derived for it."""
    if names := [
        name
        for name in held
        if name in recipe.follows.keys() | recipe.optional
        and rules.is_open(name)
        and not rules.derives_all
    ]:
        inputs = {name: held[name] for name in recipe.arguments.attributes}
        way = tracing.way_for_all_numbers(replayer.Replayer(cls, recipe, names), inputs)
        if recipe.optional or not way or not way.direct.issuperset(set(names) & recipe.moving):
            reason = "a fitting library builds its instances, and its constructor takes no tracers"
            recipe.problem = Problem({name: held[name] for name in names}, reason, can_derive=True)


def _needs_no_study(obj: object, rules: ClassRules, kept: Mapping[Any, Any]) -> bool:
    cls = type(obj)
    if (
        not constructor_of(cls).exists
        or rules.is_kept_in_step
        or running.holds_placeholders(obj, rules)
    ):
        return True
    if rules.derived or rules.told.computed:
        return False
    # A lone argument has nothing with which to fall out of step.
    if len(kept) < 2 and len(arguments.by_name(cls, kept)) == len(kept):
        return True
    # A generated constructor does nothing but store the fields.
    fields = {
        field.name for field in introspection.fields_of(cls) if field.init and field.name[0] != "_"
    }
    is_generated = introspection.is_generated(cls.__init__) and not hasattr(cls, "__post_init__")  # type: ignore[misc]
    return is_generated and fields.issuperset(kept) and not any(map(rules.is_managed, fields))


def _is_shared(recipe: Recipe, cls: type, kept: Mapping[Any, Any]) -> bool:
    """Whether nothing more follows the numbers under these settings than under the recipe's."""
    if not recipe.unexplained:
        return True
    values = recipe.arguments.values(replayer.with_examples(kept, recipe.example))
    runs = [
        arguments.try_run(cls, each)
        for each in (values, running.mapped(values, running.mover(arguments.NEAR)))
    ]
    comparison = Comparison((runs[0].scratch, runs[1].scratch))
    return not any(each.error for each in runs) and all(
        comparison.agrees(
            *(each.made.get(name, ABSENT) for each in runs), recipe.noise.get(name, ())
        )
        for name in recipe.unexplained
    )


def _shape_of(signature: Mapping[Any, Any]) -> tuple[Any, ...]:
    return "shape", *(
        (name, each if each is _TRACED else each[0]) for name, each in signature.items()
    )


def recipe_for(obj: object, rules: ClassRules | None = None, is_real: bool = True) -> Recipe:
    """The instance's recipe, which may have a problem. A new one may change the class's rules.

    `rules` are for a caller that has yet to register the class with its options. A recipe is
    kept only if the instance `is_real`, and no stand-in.
    """
    cls, findings = type(obj), classes.findings_of(type(obj))
    own_rules = (rules or classes.rules_of(cls)).for_instance(obj)
    kept = available(obj, own_rules)
    try:
        signature = _signature(obj, own_rules, kept)
    except cycles.TooDeep:  # The flatten will say where.
        return Recipe(Arguments({}, {}), can_run=False)
    key = frozenset(signature.items())
    options = frozenset(own_rules.told.options.items())
    known = findings.recipes.get(options) or findings.recipes.setdefault(options, {})
    if recipe := known.get(key):
        return recipe  # type: ignore[no-any-return]
    traced = {name for name, each in signature.items() if each is _TRACED}
    active = vars(_studying).setdefault("classes", set())
    if (
        cls in active
        or id(obj) in running.under_construction
        or _needs_no_study(obj, own_rules, kept)
    ):
        recipe = Recipe(Arguments(arguments.by_name(cls, kept), {}), can_run=False)
        recipe.suits_any_settings = not (
            active or running.under_construction or running.holds_placeholders(obj, own_rules)
        )
        return recipe
    count, latest = known.get(_shape_of(signature), (0, None))
    active.add(cls)
    try:
        with sandbox.sealed, _compat.outside_any_trace():
            is_shared = count >= _MOST_STUDIED and _is_shared(latest, cls, kept)
            recipe = latest if is_shared else _study(obj, own_rules, kept, traced)
    except RecursionError:  # The flatten will say where the model is too deep.
        return Recipe(Arguments({}, {}), can_run=False)
    finally:
        active.discard(cls)
    if recipe.is_provisional or (recipe.problem and not is_built_per_sample(cls)):
        return recipe
    if len(known) > _MOST_KEPT:
        known.clear()
    if not is_shared and not recipe.problem:
        _adopt(obj, recipe, own_rules)
    recipe.suits_any_settings = is_shared and not (recipe.unexplained or recipe.problem)
    if not is_real:
        return recipe
    # The instance's kind is known by what it keeps, which may now be less.
    dropped = (findings.derived - own_rules.kept_anyway) | (
        recipe.named if own_rules.derives_all else set()
    )
    for each in (
        signature,
        {n: v for n, v in signature.items() if n not in dropped or not own_rules.is_open(n)},
    ):
        if each is signature or recipe.optional.isdisjoint(signature.keys() - each.keys()):
            known[frozenset(each.items())] = recipe
            known[_shape_of(each)] = count + 1, recipe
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
    if recipe.problem and keeping.was_stored(obj):
        if names := set(filter(classes.rules_for(obj).is_undecided, recipe.problem.values)):
            keeping.keep(obj, names)
            return settle(obj, rules, is_to_change)
    if recipe.problem and (is_to_change or not is_built_per_sample(cls)):
        raise recipe.problem.error(cls)
    return recipe


def keep_optional(obj: object, rules: ClassRules | None) -> bool:
    """Have the instance keep the optional arguments that it was given, and say if there were any."""
    stored = introspection.stored_attributes(obj)
    rules = (rules or classes.rules_of(type(obj))).for_names(stored)
    names = [n for n in stored if n in classes.findings_of(type(obj)).optional & rules.learnt]
    if not names:
        return False
    as_if_given = recipe_for(obj, rules.for_names(map(keep_marker, names)))
    try:
        return optional.keep_those_given(obj, as_if_given.arguments, stored, names)
    except DeclarationError:
        if not keeping.was_stored(obj):
            raise
        keeping.keep(obj, names)
        return True


def keep_all(obj: object) -> None:
    """Have a stored instance keep every attribute that it has, as it did when it was stored."""
    keeping.note_stored(obj)
    settle(obj)
    names = classes.rules_for(obj).learnt.intersection(introspection.stored_attributes(obj))
    if names and type(obj).__dictoffset__:
        keeping.keep(obj, names)


def note_new_ranks(obj: object, recipe: Recipe) -> None:
    """Take the instance at its word, for those of its numbers whose rank no proof has shown."""
    findings, rules = classes.findings_of(type(obj)), classes.rules_for(obj)
    if rules.derived and not running.holds_placeholders(obj, rules):
        ranks = batches.ranks_in(running.items_in(inputs_of(obj, rules, recipe)))
        findings.add_ranks({path: ranks[path] for path in ranks.keys() - findings.ranks.keys()})


def _adopt(obj: object, recipe: Recipe, rules: ClassRules) -> None:
    """Add what the recipe shows to what is known of the class."""
    cls, findings = type(obj), classes.findings_of(type(obj))
    derived = {name for name in (*recipe.follows, *recipe.optional) if isinstance(name, str)}
    derived = {name for name in derived if rules.is_open(name) or name in findings.derived}
    inputs = set(recipe.arguments.attributes) - recipe.idle if derived or recipe.named else set()
    classes.learn(
        cls,
        derived=derived,
        caches=recipe.caches,
        optional=recipe.optional,
        floats=recipe.floats - rules.floats,
        inputs=inputs,
        computed={name for name in recipe.named if isinstance(name, str)}
        if rules.derived or rules.derives_all
        else set(),
        unfilled=recipe.unfilled if isinstance(rules, DataclassRules) else set(),
    )
    findings.drops_arguments |= recipe.drops_arguments
