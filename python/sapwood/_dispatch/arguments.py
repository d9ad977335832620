"""Finds out which arguments of a call are static, and which are donated.

The rules differ between versions of JAX, above all for negative numbers. So they are not repeated
here: JAX traces an empty function with the same signature, once for each shape of call.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

STATIC_OPTIONS = ("static_argnums", "static_argnames")
ARGUMENT_OPTIONS = (*STATIC_OPTIONS, "donate_argnums", "donate_argnames")

Place = int | str
"""The position of an argument, or its keyword."""


class Chosen(NamedTuple):
    """The arguments that the options pick, in one shape of call."""

    static: tuple[Place, ...] = ()  # The positions come first, and then the sorted keywords.
    donated: frozenset[Place] = frozenset()

    def statics(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return [kwargs[at] if isinstance(at, str) else args[at] for at in self.static]

    def with_statics(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], values: Sequence[Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = dict(zip(self.static, values, strict=True))
        return (
            tuple(given.get(at, arg) for at, arg in enumerate(args)),
            {name: given.get(name, arg) for name, arg in kwargs.items()},
        )

    def blanked(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """The arguments, with None for each static one. This is the tree that a plan describes."""
        return self.with_statics(args, kwargs, [None] * len(self.static))

    def donated_leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> set[int]:
        """Their numbers among the leaves of the blanked arguments."""
        if not self.donated:
            return set()
        places: list[tuple[Place, Any]] = [*enumerate(args), *sorted(kwargs.items())]
        owners = [at for at, arg in places for _ in jax.tree.leaves(arg)]
        return {index for index, at in enumerate(owners) if at in self.donated}


class Chooser:
    """Gives the `Chosen` arguments of any call of one function, under one set of options."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = {n: options[n] for n in ARGUMENT_OPTIONS if options.get(n) is not None}
        self.has_statics = any(name in self._options for name in STATIC_OPTIONS)
        self.by_shape: dict[tuple[Place, ...], Chosen] = {}
        """A call's shape is its count of positional arguments, followed by its keywords."""

    def chosen(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Chosen:
        if not self._options:
            return Chosen()
        shape: tuple[Place, ...] = (len(args), *kwargs)
        if shape not in self.by_shape:
            self.by_shape[shape] = self._ask_jax(fn, len(args), sorted(kwargs))
        return self.by_shape[shape]

    def _ask_jax(self, fn: Any, count: int, names: Sequence[str]) -> Chosen:
        def empty(*args: Any, **kwargs: Any) -> None:
            pass

        vars(empty)["__wrapped__"] = fn  # JAX takes the signature from this.
        places: list[Place] = [*range(count), *names]
        # Each argument is told by its length, since JAX reports only those that it traces.
        marks = [jax.ShapeDtypeStruct((length,), np.float32) for length in range(len(places))]
        keywords = dict(zip(names, marks[count:], strict=True))
        with jax.debug_nans(False):  # It would switch donation off.
            traced = jax.jit(empty, **self._options).trace(*marks[:count], **keywords)
        is_donated = {
            places[arg.shape[0]]: arg.donated for arg in jax.tree.leaves(traced.args_info)
        }
        return Chosen(
            tuple(at for at in places if at not in is_donated),
            frozenset(at for at in is_donated if is_donated[at]),
        )
