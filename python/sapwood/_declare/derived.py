"""`derived=`: proves that a constructor can be replayed, and replays it for a rebuilt instance.

A derived attribute is dropped by every rebuild, like a transient one. `study` runs on the first
real instance of a class. It finds which attributes `derived=True` means, and refuses a constructor
whose replay would give other values. `compute` runs when a dropped attribute is read.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax

from sapwood import _compat
from sapwood._declare.cached_properties import is_safe_to_keep
from sapwood._errors import DeclarationError, LeafError, first_line, listing, type_name, warn
from sapwood._rules import adapters, classes, contents, introspection, replay, split
from sapwood._rules.constructors import constructor_of
from sapwood._rules.roles import ClassRules, Role
from sapwood._rules.wording import show
from sapwood._steps import attribute

_PLAIN_SETTINGS = (str, bool, int)


def _refusal(obj: object, names: list[str], problem: str, fix: str) -> DeclarationError:
    return DeclarationError(
        f"{type_name(obj)} cannot derive {listing(names)} by running its constructor again: "
        f"{problem}. {fix} Or say what each is with dynamic= (a parameter), static= (a constant) "
        "or transient= (a cache)."
    )


def _open_names(obj: object, rules: ClassRules) -> list[str]:
    """The attributes that are not arguments, and of which nothing has been said."""
    kept, constructor = rules.kept(obj), constructor_of(type(obj))
    taken = {*constructor.given(kept), *constructor.settable}
    return [name for name in kept if name not in taken and rules.is_open(name)]


def _is_setting(rules: ClassRules, name: str, value: object) -> bool:
    is_meant_as_float = type(value) is int and rules.role_of(name) is Role.BY_VALUE_OR_INT
    return isinstance(value, _PLAIN_SETTINGS) and not is_meant_as_float


def names_to_study(obj: object, rules: ClassRules) -> list[str]:
    """The attributes of this instance that are derived, or that `derived=True` may mean."""
    if not (rules.derived or rules.derives_all):
        return []
    stored = introspection.stored_attributes(obj)
    names = [name for name in stored if name in rules.derived]
    if rules.derives_all and not adapters.is_container_class(type(obj)):
        names += _open_names(obj, rules)
    return names


def _with_fresh_transients(kept: dict[Any, Any], rules: ClassRules) -> dict[Any, Any]:
    """An argument may be stored in a transient attribute, and its factory then stands for it."""
    return {name: factory() for name, factory in rules.told.factories.items()} | kept


def _converted(given: Mapping[Any, Any], made: Mapping[Any, Any], names: list[Any]) -> str | None:
    """What the constructor does to the first of these arguments that it does not just store."""
    for name in names:
        if name in made and not replay.agrees(given[name], made[name]):
            return f"given {name}={show(given[name])}, it stores {show(made[name])}"
    return None


def _difference(obj: object, made: Mapping[Any, Any], names: list[str]) -> str | None:
    """How the first of these attributes differs from what a replay has made."""
    stored = introspection.stored_attributes(obj)
    for name in names:
        if name in made and name in stored and not replay.agrees(stored[name], made[name]):
            return f"{name} is {show(stored[name])}, but its arguments give {show(made[name])}"
    return None


_STORE_AS_GIVEN = "Store the argument as it is given, and the converted value under another name."
_OUT_OF_STEP = (
    "If an attribute was assigned afterwards, pass the value to the constructor or to "
    "sapwood.update instead."
)


def study(obj: object, rules: ClassRules) -> frozenset[str]:
    """Prove the replay on a real instance, and return the attributes that it computes."""
    kept, names = rules.kept(obj), names_to_study(obj, rules)
    names = [n for n in names if n not in kept or not _is_setting(rules, n, kept[n])]
    try:
        return _prove(obj, rules, names)
    except DeclarationError:
        if names:
            raise
        return frozenset()  # The replay was only to tell whether a setting is computed.


def _prove(obj: object, rules: ClassRules, names: list[str]) -> frozenset[str]:
    cls = type(obj)
    constructor, kept = constructor_of(cls), rules.kept(obj)
    available = _with_fresh_transients(kept, rules)
    if missing := [each.name for each in constructor.unstored(available)]:
        raise _refusal(
            obj,
            names,
            f"it does not store the argument{'s' * (len(missing) > 1)} {listing(missing)}",
            f"Add `self.{missing[0]} = {missing[0]}` to the constructor.",
        )
    given = constructor.given(kept)
    try:
        made = replay.rehearse(cls, available)
    except Exception as error:
        failure = f"it fails on the stored arguments at {replay.failing_line(cls, error)}"
        raise _refusal(obj, names, f"{failure} ({first_line(error)})", _STORE_AS_GIVEN) from error
    # A conversion may leave the present numbers alone, as one of 0 degrees to radians does.
    others: Mapping[Any, Any] = available
    made_of_others = made
    with contextlib.suppress(Exception):  # The constructor is free to reject other numbers.
        nudged = replay.nudged({name: available[name] for name in constructor.given(available)})
        others, made_of_others = nudged, replay.rehearse(cls, nudged)
    if problem := _converted(kept, made, given) or _converted(others, made_of_others, given):
        raise _refusal(obj, names, f"it converts an argument: {problem}", _STORE_AS_GIVEN)
    if problem := _difference(obj, made, names):
        raise _refusal(obj, names, problem, _OUT_OF_STEP)
    for name in _open_names(obj, rules):
        is_computed = name in made and name in made_of_others and name not in names
        if is_computed and _is_setting(rules, name, made[name]):
            _warn_if_computed(cls, name, made[name], made_of_others[name], kept[name])
    return frozenset(name for name in names if name in made)


def _warn_if_computed(cls: type, name: str, made: object, other: object, held: object) -> None:
    if held == made != other:  # A serial number differs in all three.
        site = attribute(cls, name)
        warn(
            f"{site} is computed from the parameters, but as a plain setting it will not follow "
            f"them. Pass derived={site!r} to register_model too; or static={site!r} if it should "
            "keep its value."
        )


def out_of_step(obj: object) -> str | None:
    """How a rebuild would change a derived attribute. `study` has seen only one instance."""
    rules = classes.rules_of(type(obj))
    if not rules.derived:
        return None
    names = [name for name in introspection.stored_attributes(obj) if name in rules.derived]
    if not names or _tracers_in(list((kept := rules.kept(obj)).values())):
        return None
    available = _with_fresh_transients(kept, rules)
    try:
        problem = _difference(obj, replay.rehearse(type(obj), available), names)
    except Exception as error:
        problem = f"constructor fails on the stored arguments ({first_line(error)})"
    return problem and f"{type_name(obj)}'s {problem}. A rebuild computes it anew. {_OUT_OF_STEP}"


def _tracers_in(arguments: list[Any]) -> list[Any]:
    return [x for x in contents.everything_below(arguments) if isinstance(x, _compat.Tracer)]


def compute(obj: object, name: str) -> dict[Any, Any]:
    """What the constructor makes of the instance's arguments. What is safe to keep is stored."""
    cls, rules, trace = type(obj), classes.rules_of(type(obj)), _compat.current_trace()
    constructor, kept = constructor_of(cls), rules.kept(obj)
    for transient in rules.told.factories.keys() & constructor.parameters.keys():
        kept[transient] = getattr(obj, transient)
    if constructor.unstored(kept):  # The instance is still being built, or being unpickled.
        return {}
    given = constructor.given(kept)
    tracers = [] if trace is None else _tracers_in([kept[each] for each in given])
    is_concrete_in_trace = trace is not None and not tracers
    try:
        with jax.ensure_compile_time_eval() if is_concrete_in_trace else contextlib.nullcontext():
            scratch = replay.run(cls, kept)
    except Exception as error:
        if not tracers:
            error.add_note(f"The constructor was run again to compute {attribute(cls, name)}.")
            raise
        raise LeafError(
            f"{attribute(cls, name)} is derived, but {cls.__name__}'s constructor cannot take "
            f"tracers. It fails at {replay.failing_line(cls, error)} ({first_line(error)}). Write "
            "that line with jax.numpy, or fit on the host with Parameters.unravel of a NumPy "
            "vector. A constant can be named in static=, and a cache in transient=, instead."
        ) from error
    made = introspection.stored_attributes(scratch)
    if not tracers and (problem := _converted(kept, made, given)):
        raise LeafError(
            f"{attribute(cls, name)} cannot be derived, since {cls.__name__}'s constructor would "
            f"change an argument: {problem}. Give it a value that the constructor keeps."
        )
    for each, value in kept.items():  # A derived closure or method goes on reading the scratch.
        introspection.store(scratch, each, value)
    if pins := split.pins_of(obj):
        split.pin(scratch, pins)
    # An instance that holds this trace's tracers cannot outlive it, so any more do no harm.
    may_keep_all = not tracers or any(_compat.trace_of(each) is trace for each in tracers)
    computed = {n: made[n] for n in (rules.derived | rules.told.computed) if n in made}
    for each in computed.keys() - introspection.stored_attributes(obj).keys():
        is_wanted = each == name or each in rules.derived
        value = computed[each]
        if is_wanted and (may_keep_all or is_safe_to_keep(value)):
            introspection.store(obj, each, value)
    return computed
