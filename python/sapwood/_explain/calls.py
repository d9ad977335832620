"""The second half of `check(tree, fn)`: calls the function in three ways, and compares.

It is the net for what no rule can see. The function is called on the tree, on a rebuilt copy and
under `jit`. Where the results differ by more than rounding, one thing at a time is changed in a
copy of the tree, to find the path at fault.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.interpreters import partial_eval

from sapwood import _compat
from sapwood._errors import SapwoodError, first_line, listing, warn
from sapwood._explain.entering import Snapshot
from sapwood._explain.results import Result
from sapwood._paths.cursor import Cursor
from sapwood._replay import running
from sapwood._rules import classes, introspection, leaves
from sapwood._rules.wording import show

_MOST_TRIED = 40
"""Each try is a call of the user's function, which may be slow."""

_Change = Callable[[dict[int, Any]], object]
"""Edits a copy of the tree. It is given the copy of each node, by the original's id."""

_Suspect = tuple[str, Callable[[], Any]]
"""An explanation, and a function that makes a copy of the tree in which only that has changed."""


def _small_step(leaf: Any, number: int) -> Any:
    """The leaf, moved by about a hundredth of itself, or of 1 if it is large, as a date is."""
    if not leaves.is_inexact(leaf):
        return leaf
    size = np.minimum(np.abs(np.asarray(leaf)), 1)
    step = np.where(size > 0, size, 1) * (0.01 + 0.001 * (number * 7 % 10))
    return leaf - (step.astype(size.dtype) if hasattr(leaf, "dtype") else step.item())


def _as_jax_holds(leaf: Any) -> Any:
    """A host value with only the digits that JAX keeps, and still of its own type."""
    if isinstance(leaf, jax.Array) or not leaves.is_numeric(leaf):
        return leaf
    array = np.asarray(leaf)
    with np.errstate(all="ignore"):
        rounded = array.astype(jax.dtypes.canonicalize_dtype(array.dtype)).astype(array.dtype)
    return rounded if isinstance(leaf, np.ndarray) else type(leaf)(rounded)


def _loss_by_rounding(leaf: Cursor) -> float:
    if isinstance(leaf.value, jax.Array) or not leaves.is_numeric(leaf.value):
        return 0.0
    exact = np.asarray(leaf.value, complex)
    with np.errstate(all="ignore"):
        error = np.abs(_as_jax_holds(leaf.value) - exact) / np.minimum(np.abs(exact), 1)
    return float(np.max(error, initial=0, where=~np.isnan(error)))


class Calls:
    def __init__(self, root: Cursor, fn: Callable[[Any], Any]) -> None:
        self.root, self.fn = root, fn
        self.leaves, self.treedef = root.leaves(), _compat.structure(root.value)
        self.values = [leaf.value for leaf in self.leaves]
        self.nudged = {id(value): _small_step(value, n) for n, value in enumerate(self.values)}

    def on_own_tree(self) -> tuple[Result, Any, list[str]]:
        """The result, a copy of the tree as the call left it, and the paths that it assigned."""
        snapshot = Snapshot([self.root])
        try:
            result = Result(self.fn(self.root.value))
            used = running.mapped(self.root.value, lambda leaf, _: leaf)
            return result, used, [holder.path_to(name) for holder, name, _ in snapshot.edits()]
        finally:
            snapshot.restore()

    def on_rebuilt(self, tree: Any, moved: Mapping[int, Any] = {}) -> Result:
        return Result(self.fn(jax.tree.map(lambda x: leaves.unshared(moved.get(id(x), x)), tree)))

    def changed(self, change: _Change) -> Any:
        copies: dict[int, Any] = {}
        tree = running.mapped(self.root.value, lambda leaf, _: leaf, copies)
        change(copies)
        return tree

    def problems(self) -> Iterator[str]:
        self.expected, used, assigned = self.on_own_tree()
        if difference := self.expected.difference(self.on_own_tree()[0]):
            yield (
                f"fn gives {difference} on a second call. Make it depend on the tree alone: pass "
                "it a random key, and do not edit arrays or globals in place."
            )
            return
        try:
            rebuilt = self.on_rebuilt(self.root.value)
        except Exception as error:
            yield f"fn fails on a rebuilt copy of the tree ({first_line(error)})."
            return
        self.learn_scale(rebuilt)
        if difference := self.expected.difference(rebuilt):
            yield from self.blame(self.rebuild_suspects(), f"{difference} on a rebuilt copy", "")
            return
        yield from self.stale_caches(used, assigned)
        yield from self.jit_problems()

    def learn_scale(self, rebuilt: Result) -> None:
        """A result near zero, such as a perfect fit's, cannot be its own measure of rounding."""
        with contextlib.suppress(Exception):  # The function is free to reject other numbers.
            self.expected.widen(rebuilt, self.on_rebuilt(self.root.value, self.nudged))
            if self.expected.zeros:
                nudge = running.mover(0.01)
                moved = {
                    id(value): nudge(value, ()) for value in self.values if leaves.is_inexact(value)
                }
                self.expected.widen(rebuilt, self.on_rebuilt(self.root.value, moved), True)

    def blame(
        self, suspects: Iterator[_Suspect], difference: str, otherwise: str, epsilon: float = 0.0
    ) -> Iterator[str]:
        """Explain the difference by each suspect that causes one, or else by `otherwise`."""
        is_located = False
        for (explanation, make_copy), _ in zip(suspects, range(_MOST_TRIED), strict=False):
            with contextlib.suppress(Exception):
                if self.expected.difference(Result(self.fn(make_copy())), epsilon):
                    is_located = True
                    yield f"{explanation} fn gives {difference}."
        if not is_located:
            yield f"fn gives {difference}. " + (
                otherwise or "It may rely on the identity of a part, which a rebuild changes."
            )

    def rebuild_suspects(self) -> Iterator[_Suspect]:
        for cursor in self.root.walk():
            at = id(cursor.value)
            if cursor.is_unsorted_dict and not cursor.keeps_order:
                yield (
                    f"{cursor.label}: JAX sorts this dict by key, and fn relies on its order. Use "
                    "a collections.OrderedDict.",
                    functools.partial(self.changed, functools.partial(_sort, at)),
                )
            elif cursor.is_registered and not cursor.is_static:
                rules = classes.rules_for(cursor.value)
                for name in filter(rules.is_dropped, introspection.stored_attributes(cursor.value)):
                    path = cursor.path_to(name)
                    yield (
                        f"{path}: a rebuild drops this attribute, and does not make the same value "
                        "again. Delete it if it is stale; otherwise keep it, as an argument.",
                        functools.partial(self.changed, functools.partial(_drop, at, name)),
                    )

    def stale_caches(self, used: Any, assigned: list[str]) -> Iterator[str]:
        """A cache is proved stale if, with other parameters, a tree without it differs."""
        if not assigned:
            return
        try:
            Cursor(used).leaves()
        except SapwoodError as error:
            yield f"Once fn has stored {listing(assigned)}, {error}"
        with contextlib.suppress(Exception):
            right, actual = (self.on_rebuilt(tree, self.nudged) for tree in (self.root.value, used))
            if right.difference(actual):
                yield (
                    f"{listing(assigned)}: once fn has stored this, it does not follow the "
                    "parameters, so gradients and fits would be wrong. Name it in derived=, or in "
                    "transient= with a factory."
                )

    def jit_problems(self) -> Iterator[str]:
        compiled = jax.jit(lambda values: self.fn(self.treedef.unflatten(values)))
        try:
            with np.errstate(over="ignore"):
                traced, result = compiled.trace(self.values), Result(compiled(self.values))
        except Exception as error:
            yield f"fn fails under jit ({first_line(error)})."
            return
        if difference := self.expected.difference(result):
            otherwise = (
                "It may need more digits than float32 has: set jax_enable_x64. Or it may test the "
                "type of a value, which is a tracer there."
            )
            suspects, epsilon = (
                self.rounding_suspects(),
                leaves.epsilon(jax.numpy.result_type(float)),
            )
            yield from self.blame(suspects, f"{difference} under jit", otherwise, epsilon)
        jaxpr = traced.jaxpr.jaxpr
        _, matters = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        pairs = zip(self.leaves, matters, strict=True)
        if unread := [p.label for p, read in pairs if not read and leaves.is_inexact(p.value)]:
            warn(
                f"fn never reads {listing(unread, 12)}, so a fit could not determine that. If fn "
                "reads a value that was computed from it, name that value in derived=. Otherwise "
                "make it static, or name it in Parameters(fixed=...)."
            )

    def rounding_suspects(self) -> Iterator[_Suspect]:
        losses = {leaf: loss for leaf in self.leaves if (loss := _loss_by_rounding(leaf))}
        for leaf in sorted(losses, key=losses.__getitem__, reverse=True):
            values = [
                leaves.unshared(_as_jax_holds(p.value) if p is leaf else p.value)
                for p in self.leaves
            ]
            dtype = jax.dtypes.canonicalize_dtype(np.asarray(leaf.value).dtype)
            yield (
                f"{leaf.label}: {dtype} cannot hold {show(leaf.value)} exactly enough. Set "
                "jax_enable_x64, or store an offset or a logarithm.",
                functools.partial(self.treedef.unflatten, values),
            )


def _sort(at: int, copies: dict[int, Any]) -> None:
    for key in sorted(copies[at]):
        copies[at][key] = copies[at].pop(key)


def _drop(at: int, name: Any, copies: dict[int, Any]) -> None:
    introspection.remove(copies[at], name)
