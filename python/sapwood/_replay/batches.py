"""Computes derived attributes for each sample, where the arguments have more axes than they had.

A chain, a `stack` and the result of a `vmap` all put leading axes on a model's numbers. The
constructor must not see those: `weights / weights.sum()` would sum over the samples.
"""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._errors import LeafError, SapwoodError, StructureError
from sapwood._replay import arguments, replayer, running, sandbox
from sapwood._replay.comparing import ABSENT, Comparison
from sapwood._replay.replayer import Replayer, numbers_in
from sapwood._replay.running import Path
from sapwood._rules import classes, introspection, leaves
from sapwood._steps import attribute

Derive = Callable[[Mapping[Any, Any]], tuple[Any, dict[Any, Any]]]
"""From the inputs of one sample, to a scratch instance and its derived attributes."""


def _label(path: Path) -> str:
    return ".".join(map(str, path))


def ranks_in(items: Mapping[Path, Any]) -> dict[str, list[int]]:
    """How many axes each number has. The labels are a stored format."""
    return {
        _label(path): [getattr(x, "ndim", 0)] for path, x in items.items() if leaves.is_numeric(x)
    }


def _leading_shapes(
    cls: type, items: Mapping[Path, Any], choose: Callable[..., int]
) -> dict[Path, Any]:
    known, shapes = classes.findings_of(cls).ranks, {}
    for path, item in items.items():
        if rank := getattr(item, "ndim", 0) if leaves.is_array(item) else 0:
            fitting = [each for each in known.get(_label(path), ()) if each <= rank]
            if extra := rank - choose(fitting, default=rank):
                shapes[path] = item.shape[:extra]
    return shapes


def leading_shapes(
    player: Replayer, inputs: Mapping[Any, Any], items: Mapping[Path, Any], name: Any
) -> dict[Path, Any]:
    """The axes of a batch, for each input that has some."""
    fewest, most = (_leading_shapes(player.cls, items, choose) for choose in (max, min))
    if fewest == most:
        return most
    key = "batch", name, *((path, np.shape(items[path])) for path in most)
    if key not in player.recipe.ways:
        with _compat.outside_any_trace():
            player.recipe.ways[key] = _choose(player, inputs, name, fewest, most)
    return player.recipe.ways[key]  # type: ignore[no-any-return]


def _choose(player: Replayer, inputs: Mapping[Any, Any], name: Any, fewest: Any, most: Any) -> Any:
    """The class has been seen with both ranks. Usually only one reading works, or both agree."""
    sample = replayer.with_examples(inputs, player.recipe.example)
    readings = []

    def derive(each: Mapping[Any, Any]) -> tuple[Any, dict[Any, Any]]:
        outcome = player.run_checked(each)
        return outcome.scratch, player.derived(outcome)

    # Equal samples would hide a sum or a mean over them.
    for numbers in (running.mapped(sample, running.mover(arguments.NEAR)), sample):
        for shapes in (fewest, most):
            with contextlib.suppress(Exception):
                _, made = (
                    on_host(player, derive, numbers, shapes, name) if shapes else derive(numbers)
                )
                readings.append((shapes, numbers_in(made.get(name))))
        if readings:
            break
    if len(readings) < 2:
        return readings[0][0] if readings else fewest
    (_, one), (_, other) = readings
    with contextlib.suppress(ValueError, KeyError):
        if all(
            Comparison(digits=0.5).agrees(x, np.broadcast_to(one[at], np.shape(x)))
            for at, x in other.items()
        ):
            return fewest
    site, path = attribute(player.cls, name), next(at for at in most if most[at] != fewest.get(at))
    raise StructureError(
        f"{site} is derived from {_label(path)}, whose first axis may be a batch of instances or "
        f"its own, since {player.cls.__name__} has been given both ranks. Use a subclass for "
        f"one of the two, or pass dynamic={site!r} to register_model."
    )


def _flattened(
    cls: type, inputs: Mapping[Any, Any], shapes: Mapping[Path, Any], xp: Any
) -> tuple[Any, list[Any]]:
    """The batch's shape, and each input that has a part in it, with one leading axis."""
    try:
        batch = jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        found = ", ".join(f"{_label(path)} has {shape}" for path, shape in shapes.items())
        raise StructureError(
            f"{cls.__name__} has derived attributes, so extra axes of its arguments are taken for "
            f"a batch, but they do not fit together: {found}. Give them the same leading axes."
        ) from None
    items = running.items_in(dict(inputs))
    own = {path: items[path].shape[len(shape) :] for path, shape in shapes.items()}
    size = math.prod(batch)
    return batch, [
        xp.broadcast_to(
            items[at], batch + own[at], **({"subok": True} if xp is np else {})
        ).reshape(size, *own[at])
        for at in shapes
    ]


def _not_stackable(cls: type, name: Any) -> SapwoodError:
    return LeafError(
        f"{attribute(cls, name)} is derived, and differs among the samples of this batch in more "
        "than its numbers. Read it from one sample, as sapwood.unstack gives them, or under vmap."
    )


def on_host(
    player: Replayer,
    derive: Derive,
    inputs: Mapping[Any, Any],
    shapes: Mapping[Path, Any],
    name: Any,
) -> tuple[Any, dict[Any, Any]]:
    batch, columns = _flattened(player.cls, inputs, shapes, np)
    if not math.prod(batch):
        columns = [
            replayer.stand_in(
                jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), player.recipe.example.get(at)
            )
            for at, x in zip(shapes, columns, strict=True)
        ]
    with sandbox.sealed:
        rows = [
            derive(running.with_items(dict(inputs), dict(zip(shapes, row, strict=True))))
            for row in zip(*columns, strict=True)
        ]
    (scratch, first), stacked = rows[0], {}
    for each, value in first.items():
        values = [made.get(each, ABSENT) for _, made in rows]
        if all(isinstance(x, float) for x in values):
            numbers = {(): values}
        elif each not in player.recipe.moving and not replayer.is_all_numbers(value):
            numbers = {}
        elif replayer.is_all_numbers(value) and all(
            replayer.have_one_form(value, x) for x in values
        ):
            by_path = list(map(numbers_in, values))
            numbers = {at: [x[at] for x in by_path] for at in by_path[0]}
        elif all(
            Comparison((scratch, other)).agrees(value, x)
            for (other, _), x in zip(rows, values, strict=True)
        ):
            numbers = {}
        else:
            continue
        arrays = {at: np.stack(column)[: math.prod(batch)] for at, column in numbers.items()}
        shaped = {at: x.reshape(batch + x.shape[1:]) for at, x in arrays.items()}
        stacked[each] = running.with_items(value, shaped) if shaped else value
    if name not in stacked and any(name in made for _, made in rows):
        raise _not_stackable(player.cls, name)
    return scratch, stacked


def under_vmap(
    player: Replayer,
    derive: Derive,
    inputs: Mapping[Any, Any],
    shapes: Mapping[Path, Any],
    name: Any,
) -> tuple[Any, dict[Any, Any]]:
    batch, columns = _flattened(player.cls, inputs, shapes, jnp)
    forms: dict[Any, Any] = {}
    scratches = []

    def one_sample(row: list[Any]) -> dict[Any, Any]:
        scratch, made = derive(
            running.with_items(dict(inputs), dict(zip(shapes, row, strict=True)))
        )
        numbers = {n: numbers_in(v) for n, v in made.items() if replayer.is_all_numbers(v)}
        # Only the numbers may leave `vmap`, so all else is kept without its tracers.
        for each, value in made.items():
            blank = (
                running.with_items(value, dict.fromkeys(numbers[each], 0.0))
                if each in numbers
                else value
            )
            forms[each] = blank if each in numbers or each not in player.recipe.moving else ABSENT
        for each in introspection.stored_attributes(scratch):
            introspection.remove(scratch, each)
        scratches.append(scratch)
        return {each: list(found.values()) for each, found in numbers.items()}

    results = jax.vmap(one_sample)(columns)
    [scratch], made = scratches, forms
    stacked = {each: form for each, form in forms.items() if form is not ABSENT}
    for each, arrays in results.items():
        shaped = (x.reshape(batch + x.shape[1:]) for x in arrays)
        stacked[each] = running.with_items(
            made[each], dict(zip(numbers_in(made[each]), shaped, strict=True))
        )
    if name in made and name not in stacked:
        raise _not_stackable(player.cls, name)
    return scratch, stacked
