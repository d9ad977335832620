"""Computes derived attributes whose arguments hold tracers.

A constructor is given the tracers themselves if it has been seen to make the same of them as of
real numbers. Any other runs on the host, through a callback.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from sapwood import _compat
from sapwood._errors import LeafError, first_line
from sapwood._replay import host, replayer, running
from sapwood._replay.comparing import ABSENT, Comparison
from sapwood._replay.replayer import Replayer, numbers_in
from sapwood._replay.running import Path, Run
from sapwood._rules import leaves, static_keys
from sapwood._steps import attribute

_MOST_KEPT = 256
_DIGITS = 0.4  # Tracers and real numbers must agree to this share of their digits.


class Way(NamedTuple):
    """How the derived attributes are made for tracers of certain types in certain places."""

    direct: frozenset[Any]  # These come out right when the constructor is given the tracers.
    obstacle: str  # This says what keeps the others on the host.


def _kept(ways: dict[Any, Any], key: Any, make: Callable[[], Any]) -> Any:
    if (found := ways.get(key)) is None:
        if len(ways) >= _MOST_KEPT:
            ways.clear()
        found = ways[key] = make()
    return found


def _sample(player: Replayer, inputs: Mapping[Any, Any]) -> tuple[dict[Any, Any], Run]:
    """Real inputs of the same shapes, and their replay."""
    example = player.recipe.example
    sample = replayer.with_examples(inputs, example)
    if (outcome := player.run(sample)).error:  # The fixed numbers may not suit the example's.
        numbers = {
            at: x
            for at, x in running.items_in(sample).items()
            if at in example and leaves.is_inexact(x)
        }
        sample = running.with_items(
            sample, {at: replayer.stand_in(np.asarray(x), example[at]) for at, x in numbers.items()}
        )
        outcome = player.run_checked(sample)
    return sample, outcome


def _try_tracers(player: Replayer, inputs: Mapping[Any, Any], paths: list[Path]) -> Way:
    """A constructor may also catch a tracer's error, or test a type, and take another branch."""
    sample, real = _sample(player, inputs)
    expected, items, recipe = player.derived(real), running.items_in(sample), player.recipe
    epsilon, obstacles = leaves.epsilon(jax.numpy.result_type(float)), []

    def traced(numbers: list[Any]) -> dict[Any, Any]:
        """The tracers of each attribute that is right in all else."""
        outcome = player.run(running.with_items(sample, dict(zip(paths, numbers, strict=True))))
        if error := outcome.error:
            obstacles.append(f"{running.failing_line(player.cls, error)} ({first_line(error)})")
            return {}
        agrees, found = Comparison((real.scratch, outcome.scratch), _DIGITS, epsilon).agrees, {}
        for name, made in player.derived(outcome).items():
            tracers = {at: x for at, x in running.items_in(made).items() if running.is_tracer(x)}
            # A value that may follow the numbers, and is no tracer, was decided without them.
            is_guessed = (
                name in recipe.moving
                and leaves.is_plain_data(made)
                and not tracers
                and _has_inputs(player, name, paths)
            )
            if not is_guessed and agrees(
                expected.get(name, ABSENT), made, recipe.noise.get(name, ())
            ):
                places[name], found[name] = list(tracers), list(tracers.values())
        return found

    places: dict[Any, list[Path]] = {}
    try:
        with np.errstate(over="ignore"):
            results = jax.jit(traced)([items[path] for path in paths])
    except Exception as error:
        return Way(frozenset(), first_line(error))
    agrees = Comparison(digits=_DIGITS, epsilon=epsilon).agrees
    direct = frozenset(
        name
        for name, numbers in results.items()
        if agrees(list(map(running.items_in(expected[name]).get, places[name])), numbers)
    )
    return Way(direct, "".join(obstacles) or "it makes something else of a tracer than of a number")


def _has_inputs(player: Replayer, name: Any, paths: list[Path]) -> bool:
    movers = player.recipe.follows.get(name)
    return not movers or any(len(path) == 1 and path[0] in movers for path in paths)


def way_for(player: Replayer, inputs: Mapping[Any, Any], traced: Mapping[Path, Any]) -> Way:
    """`traced` has the numbers that are, or would be, tracers."""
    key = (
        frozenset(player.names),
        *((path, np.shape(x), getattr(x, "dtype", None)) for path, x in traced.items()),
    )

    def find() -> Way:
        with _compat.outside_any_trace():
            return _try_tracers(player, inputs, list(traced))

    return _kept(player.recipe.ways, key, find)  # type: ignore[no-any-return]


def way_for_all_numbers(player: Replayer, inputs: Mapping[Any, Any]) -> Way | None:
    """The way if all floats are traced, or None if the constructor rejects these inputs."""
    numbers = {at: x for at, x in running.items_in(dict(inputs)).items() if leaves.is_inexact(x)}
    with contextlib.suppress(Exception):
        return way_for(player, inputs, numbers)
    return None


class _Hole:
    """This class stands where a tracer was, in inputs that must outlive the trace."""


def _callback(
    player: Replayer, inputs: Any, traced: Mapping[Path, Any], forms: Mapping[Any, Any]
) -> Any:
    """A traceable function from the tracers to the numbers in these attributes."""
    are_complex = {path: np.issubdtype(x.dtype, np.complexfloating) for path, x in traced.items()}
    example, cls = player.recipe.example, player.cls

    def on_host(operands: list[Any]) -> list[Any]:
        remaining = iter(operands)
        numbers = {
            at: next(remaining) + 1j * next(remaining) if is_complex else next(remaining)
            for at, is_complex in are_complex.items()
        }
        numbers = {at: replayer.like_example(x[()], example.get(at)) for at, x in numbers.items()}
        made = player.run_checked(running.with_items(inputs, numbers)).made
        for name, form in forms.items():
            if not (
                isinstance(form, float) and isinstance(made.get(name), float)
            ) and not replayer.have_one_form(made.get(name, ABSENT), form):
                raise _irregular(cls, name, "its constructor runs on the host")
        return [
            np.asarray(x, float if leaves.is_inexact(like) and isinstance(x, int) else None)
            for name, form in forms.items()
            for x, like in zip(
                numbers_in(made[name]).values(), numbers_in(form).values(), strict=True
            )
        ]

    types = [jax.typeof(x) for form in forms.values() for x in numbers_in(form).values()]
    size = sum(math.prod(x.shape) for x in traced.values())
    return host.traceable(
        on_host, size, [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types]
    )


def _irregular(cls: type, name: Any, obstacle: str) -> LeafError:
    site = attribute(cls, name)
    return LeafError(
        f"{site} is derived, and is no number or array of a fixed shape, so a transform cannot get "
        f"it from a constructor that takes no tracers: {obstacle}. Write that with jax.numpy, fix "
        "the arguments that it follows, or fit on the host with Parameters.unravel of a NumPy "
        f"vector. If it may keep its present value, pass static={site!r} to register_model, or "
        f"dynamic={site!r} if it holds arrays."
    )


def _through_host(
    player: Replayer, inputs: Mapping[Any, Any], traced: Mapping[Path, Any], forms: dict[Any, Any]
) -> dict[Any, Any]:
    """`forms` has a sample of each attribute, whose numbers are replaced by the callback's."""
    # A float may be the int 0 on the branch that the sample took.
    floats = player.recipe.sometimes_float
    forms = {n: float(v) if type(v) is int and n in floats else v for n, v in forms.items()}
    fixed = running.with_items(dict(inputs), dict.fromkeys(traced, _Hole))
    make = functools.partial(_callback, player, fixed, traced, forms)
    # Parts whose fixed numbers are equal get the very same function, so `sum_parts` merges them.
    if fixed_key := static_keys.key_if_any(fixed):
        key = fixed_key, *map(jax.typeof, traced.values()), *forms, _compat.X64.value
        call = _kept(player.recipe.ways, key, make)
    else:
        call = make()
    halves = ((x.real, x.imag) if np.iscomplexobj(x) else (x,) for x in traced.values())
    results = iter(call(*itertools.chain.from_iterable(halves)))
    return {
        name: running.with_items(form, {at: next(results) for at in numbers_in(form)})
        for name, form in forms.items()
    }


def derive(
    player: Replayer, inputs: Mapping[Any, Any], traced: Mapping[Path, Any], name: Any
) -> tuple[Any, dict[Any, Any]]:
    """A scratch instance, and those derived attributes that are made in the same way as `name`."""
    way, recipe = way_for(player, inputs, traced), player.recipe
    if name in way.direct and not (outcome := player.run(inputs)).error:
        made = player.derived(outcome)
        return outcome.scratch, {each: made[each] for each in made if each in way.direct}
    with _compat.outside_any_trace():
        sample, real = _sample(player, inputs)
    # What follows none of the arguments that the sample has replaced is right as it made it.
    own, sampled = running.items_in(dict(inputs)), running.items_in(sample)
    replaced = {path[0] for path in own if sampled.get(path) is not own[path]}
    made = player.derived(real)
    steady = {n: v for n, v in made.items() if replaced.isdisjoint(recipe.may_follow.get(n, ()))}
    if name in steady or (name not in made and name not in recipe.moving):
        return real.scratch, steady
    regular = (each for each in made if each not in steady and each not in recipe.irregular)
    forms = {each: made[each] for each in regular if replayer.is_all_numbers(made[each])}
    if name not in forms:
        raise _irregular(player.cls, name, way.obstacle)
    return real.scratch, steady | _through_host(player, inputs, traced, forms)
