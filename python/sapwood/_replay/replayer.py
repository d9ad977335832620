"""Replays the constructor for one instance with real numbers, and takes what it derives."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from sapwood._errors import LeafError, listing
from sapwood._replay import arguments, running, sandbox
from sapwood._replay.comparing import ABSENT, Comparison
from sapwood._replay.recipe import Recipe
from sapwood._replay.running import Path, Run
from sapwood._rules import classes, leaves
from sapwood._rules.wording import show

_ANY_SIZE = 3


def like_example(number: Any, example: Any) -> Any:
    """The number as a JAX array or on the host, as the constructor has been given it before."""
    if isinstance(example, jax.Array):
        return jax.numpy.asarray(number) if isinstance(number, np.ndarray | np.generic) else number
    is_convertible = (
        example is not None and leaves.is_array(number) and not running.is_tracer(number)
    )
    return np.asarray(number)[()] if is_convertible and isinstance(number, jax.Array) else number


def stand_in(typed: Any, example: Any) -> Any:
    """A value of this shape and dtype, made of the example's numbers if there is one."""
    # A symbolic size, as in an export, may be any.
    shape = [size if isinstance(size, int) else _ANY_SIZE for size in typed.shape]
    typed = jax.ShapeDtypeStruct(tuple(shape), typed.dtype)
    if jax.numpy.issubdtype(typed.dtype, jax.dtypes.prng_key):
        return (
            jax.random.split(jax.random.key(0), typed.shape) if typed.shape else jax.random.key(0)
        )
    numbers = np.resize(np.linspace(0.7, 0.9, 5) if example is None else example, typed.shape)
    if not leaves.has_inexact_dtype(typed):
        numbers = np.ceil(numbers.real).astype(typed.dtype)
    elif typed.dtype.kind == "c":
        numbers = numbers.astype(complex)
    # Without an example, all that is known is that the constructor has been given a tracer.
    is_jax = isinstance(example, jax.Array) or (example is None and typed.shape)
    return jax.numpy.asarray(numbers, typed.dtype) if is_jax else numbers[()]


def with_examples(values: Mapping[Any, Any], example: Mapping[Path, Any]) -> dict[Any, Any]:
    """The values, with numbers in the place of tracers."""

    def concrete(value: Any, path: Path) -> Any:
        is_abstract = running.is_tracer(value) or leaves.is_abstract(value)
        return stand_in(value, example.get(path)) if is_abstract else value

    return running.mapped(dict(values), concrete)  # type: ignore[no-any-return]


def skeleton_of(value: Any) -> Any:
    """The value without its numbers. A whole number counts as one only if it stands alone."""
    return running.with_items(value, {path: np.shape(x) for path, x in numbers_in(value).items()})


def numbers_in(value: Any) -> dict[Path, Any]:
    items = running.items_in(value).items()
    return {
        path: item
        for path, item in items
        if leaves.is_numeric(item) and (not path or not isinstance(item, int))
        if getattr(item, "dtype", None) is None or getattr(item.dtype, "kind", "O") not in "OSUMm"
    }


def is_all_numbers(value: Any) -> bool:
    """Whether the value is numbers and settings, so that other numbers could be put in it."""
    items = running.items_in(value).values()
    return all(map(leaves.is_plain_data, items)) and bool(numbers_in(value))


def have_one_form(first: Any, second: Any) -> bool:
    is_there = first is not ABSENT and second is not ABSENT
    return is_there and Comparison().agrees(skeleton_of(first), skeleton_of(second))


class Replayer:
    """`names` are the derived attributes, and an `inputs` has the attributes that are arguments."""

    def __init__(self, cls: type, recipe: Recipe, names: Collection[Any]) -> None:
        self.cls, self.recipe, self.names = cls, recipe, names

    def run(self, inputs: Mapping[Any, Any]) -> Run:
        draws = classes.findings_of(self.cls).draws
        with sandbox.KeptRandomState() if draws else contextlib.nullcontext():
            values = self.recipe.arguments.values(inputs)
            return running.run(self.cls, values, copies_parts=self.recipe.edits_parts)

    def derived(self, outcome: Run) -> dict[Any, Any]:
        return {name: value for name, value in outcome.made.items() if name in self.names}

    def run_checked(self, inputs: Mapping[Any, Any]) -> Run:
        """Raise what the constructor raises, and refuse numbers that it would convert."""
        outcome, name = self.run(inputs), self.cls.__name__
        if isinstance(outcome.error, sandbox.Stopped):
            raise LeafError(
                f"With these arguments, {name}'s constructor {outcome.error}, so sapwood will not "
                f"run it again. Name {sorted(map(str, self.names))} in dynamic= or static=."
            )
        if outcome.error:
            outcome.error.add_note(
                f"{name}'s constructor was run again, for its derived attributes."
            )
            raise outcome.error
        for attribute, given in inputs.items():
            made = outcome.made.get(attribute, given)
            is_exempt = made is given or self.recipe.edits_parts or attribute in self.recipe.idle
            if not is_exempt and not arguments.is_stored_as_given(given, made):
                sites = listing(sorted(f"{name}.{each}" for each in self.names))
                raise LeafError(
                    f"{sites} cannot be derived, since {name}'s constructor would change an "
                    f"argument: given {attribute}={show(given)}, it stores {show(made)}. Give it a "
                    "value that the constructor keeps, or bound it in Parameters."
                )
        return outcome
