"""Finds what a flatten would accept, but a transform would then get silently wrong.

There are four kinds: numbers that are not arguments of the constructor, arrays with a unit or a
mask, dicts that are keyed by parts, and parts that stand in two places. None of this is on the hot
path. A backend calls `first_sight` once for each way in which a class's instances split, and
`look_at_value` is called only for a value that `scanning` has marked as suspect.
"""

import functools
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from sapwood._errors import StructureError, listing, modules_on_stack, type_name, warn
from sapwood._rules import (
    classes,
    closures,
    contents,
    float_hints,
    leaves,
    libraries,
    meanings,
    roles,
    split,
)
from sapwood._rules.constructors import Constructor, constructor_of
from sapwood._steps import attribute, step_for_key

_WAYS_INTO_JAX = (
    "jax",
    "sapwood._backend",
    "sapwood._declare",
    "sapwood._rules",
    "sapwood._batching.axes",
    "sapwood._dispatch.jit",
)
"""If the user called any other module, that tool deals with units and shared parts itself."""


def _is_entering_jax() -> bool:
    return modules_on_stack()[-1].startswith(_WAYS_INTO_JAX)


def holds_numbers(value: object) -> bool:
    return any(map(leaves.is_numeric, contents.everything_below(value)))


def is_empty(value: object) -> bool:
    """Whether the value is None or an empty container, which is how a cache starts."""
    return value is None or ((contents.is_container(value) or type(value) is set) and not value)


def _freezes(value: object, arguments: Collection[Any], constructor: Constructor) -> bool:
    """Whether a static value is a function of the arguments as they were: a closure or a spline."""
    if libraries.package_of(type(value)) == "scipy":
        return True
    captured = list(contents.captured_by(value))
    if isinstance(value, types.FunctionType) and value.__code__ in constructor.codes:
        return any(map(leaves.is_inexact, captured))  # The constructor made it, with its locals.
    if isinstance(value, functools.partial) and any(map(leaves.is_inexact, captured)):
        return True
    numbers = {id(x) for x in contents.everything_below(list(arguments)) if type(x) is not int}
    return any(leaves.is_numeric(x) and id(x) in numbers for x in closures.reachable(captured))


def _computed_by_arithmetic(cls: type, sources: Mapping[str, Any]) -> set[str]:
    """The attributes that the constructors visibly compute from these stored arguments."""
    flows = float_hints.flows(cls, lambda _: sources, sources.values())
    return {name for _, flow in flows for name in flow.attributes}


def not_parameters(obj: object) -> list[str]:
    """The attributes of a registered instance that seem to be computed, fixed or cached."""
    cls, rules = type(obj), classes.rules_of(type(obj))
    kept = rules.kept(obj)
    if all(map(rules.is_spoken_for, kept)):
        return []
    constructor = constructor_of(cls)
    given = constructor.given(kept)
    others = [name for name in kept if name not in given and not rules.is_spoken_for(name)]
    if not others:
        return []
    decisions = split.decide_all(obj)
    traced = {name: kept[name] for name in kept if decisions[name].is_traced}
    arguments = [traced[name] for name in given if name in traced]
    is_dataclass = roles.is_sapwood_dataclass(cls)

    def is_suspect(name: str) -> bool:
        if name not in traced:
            # A table that no file or other table can have given was made of the numbers.
            is_table = libraries.fingerprint(kept[name]) is not None
            if is_table and not constructor.unstored(kept) and len(arguments) == len(given):
                return True
            return _freezes(kept[name], arguments, constructor)
        # A dataclass splits alike whatever it holds, so we would not see this cache being filled.
        is_unfilled = is_dataclass and is_empty(kept[name]) and constructor.looks_like_cache(name)
        return is_unfilled or holds_numbers(kept[name])

    # Otherwise any attribute may be an argument that is stored under another name.
    knows_parameters = holds_numbers(arguments) and (
        is_dataclass or not any(map(constructor.may_be_numeric, constructor.unstored(kept)))
    )
    if not knows_parameters:
        sources = {p: name for p, name in constructor.sources(kept).items() if name in traced}
        computed = _computed_by_arithmetic(cls, sources)
        caches = {name for name in others if len(traced) > 1 and constructor.looks_like_cache(name)}
        others = [name for name in others if name in computed | caches]
    return list(filter(is_suspect, others))


def advice(obj: object, names: list[str]) -> str:
    """How to say what these attributes are."""
    cls, rules = type(obj), classes.rules_of(type(obj))
    full = [attribute(cls, name) for name in names]
    shown = repr(full[0] if len(full) == 1 else full)
    is_all = not rules.derives_all and constructor_of(cls).settable.isdisjoint(names)
    fix = f"pass derived={shown}{' or derived=True' * is_all} to register_model"
    if constructor_of(cls).unstored(rules.kept(obj)):
        fix = (
            f"store each argument under its own name and pass derived={shown} to register_model, "
            f"or for a cache transient={{{full[0]!r}: factory}}"
        )
    decisions = split.decide_all(obj)
    option = "dynamic" if all(decisions[name].is_traced for name in names) else "static"
    kind = "a parameter of its own" if option == "dynamic" else "a constant"
    return f"If it is computed, fixed or cached, {fix}. If it is {kind}, pass {option}={shown}."


def not_parameters_message(obj: object, names: list[str]) -> str:
    return (
        f"{type_name(obj)} stores {listing(names, 12)} besides its constructor's arguments. Such a "
        "value does not follow the parameters that it came from, so gradients and fits would be "
        f"wrong. {advice(obj, names)}"
    )


def warn_of_not_parameters(obj: object) -> None:
    """The user hears of each attribute of a class once."""
    warned = classes.registered[type(obj)].warned
    if names := [name for name in not_parameters(obj) if ("computed", name) not in warned]:
        warn(not_parameters_message(obj, names))
        warned.update(("computed", name) for name in names)


def mark_as_told(obj: object) -> None:
    classes.registered[type(obj)].warned.update(("computed", name) for name in not_parameters(obj))


def _warn_once(owner: object, topic: str, name: object, message: str) -> None:
    warned = classes.registered[type(owner)].warned
    if (topic, name) not in warned:
        warn(message)
        warned.add((topic, name))


def _in_containers(value: object) -> Iterator[Any]:
    """The value, and all that its containers hold, each once."""
    seen, pending = set(), [value]
    while pending:
        item = pending.pop()
        if id(item) not in seen:
            seen.add(id(item))
            yield item
            pending += contents.container_items(item) or ()


def parts_used_as_keys(value: object) -> Iterator[Any]:
    """The parts by which the value's dicts and sets look things up, and that a rebuild unmakes."""
    for item in _in_containers(value):
        if isinstance(item, dict | set | frozenset):
            for part in contents.parts_as_keys(item):
                if not classes.is_value_class(type(part)) or holds_numbers(part):
                    yield part


def keyed_by_part_message(part: object) -> str:
    return (
        f"is keyed by a {type_name(part)} of the model. A transform makes new parts, which would "
        "not be found in it. Key it by name or by position, or store each value on its part."
    )


def look_at_value(owner: object, name: object, value: object) -> None:
    """Refuse a dict that is keyed by the owner's parts, and warn of a unit that JAX will lose."""
    site = attribute(type(owner), name)
    if keys := list(parts_used_as_keys(value)):
        own_parts = closures.traced_parts(owner)
        for part in keys:
            if id(part) in own_parts:
                raise StructureError(f"{site} {keyed_by_part_message(part)}")
        # Only the owner is known here, so a registered key may or may not be in the same model.
        for part in keys:
            if type(part) in classes.registered:
                message = keyed_by_part_message(part).replace(" of the", ", which may be in the", 1)
                _warn_once(owner, "keys", name, f"{site} {message}")
    for item in _in_containers(value):
        problem = meanings.loss(item, site, "JAX")
        if problem and _is_entering_jax():
            _warn_once(owner, "meaning", name, problem)


def is_shareable(value: object) -> bool:
    """Whether the value is a part whose identity may matter. A frozen one is just its numbers."""
    params = getattr(value, "__dataclass_params__", None)
    is_open_part = type(value) in classes.registered and not (params and params.frozen)
    return is_open_part or isinstance(value, dict | list)


def _warn_of_shared_parts(obj: object) -> None:
    first_met: dict[int, tuple[Any, str]] = {}
    pending = [(obj, type_name(obj))]
    while pending:
        value, path = pending.pop()
        if id(value) not in first_met:
            first_met[id(value)] = value, path
            pending += [
                (child, path + step_for_key(key).text)
                for key, child in list(contents.keyed_contents(value))[::-1]
                if not leaves.is_plain_data(child)
            ]
        elif is_shareable(value) and value is not obj and _holds_parameters(value):
            _warn_once(
                value if type(value) in classes.registered else obj,
                "shared",
                None,
                f"One {type_name(value)} is both {first_met[id(value)][1]} and {path}. JAX makes "
                "two of it, each with its own share of the gradient. To fit it as one, use "
                "Parameters(shared=True), or keep it in one place. If they are meant to be two, "
                "copy it.",
            )


def _holds_parameters(part: object) -> bool:
    return any(map(leaves.is_inexact, contents.everything_below(part)))


def first_sight(obj: object) -> None:
    """Look over a registered instance, the first that splits in this way."""
    registration = classes.registered[type(obj)]
    for name, value in registration.rules.kept(obj).items():
        if not leaves.is_plain_data(value):
            look_at_value(obj, name, value)
    if not registration.is_built_per_sample:
        warn_of_not_parameters(obj)
        if _is_entering_jax():
            _warn_of_shared_parts(obj)
