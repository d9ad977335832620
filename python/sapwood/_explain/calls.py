"""The second half of `check(tree, fn)`: calls the function in three ways, and compares.

It is the net for what no rule can see. The function is called on the tree, on a rebuilt copy and
under `jit`. Where the results differ by more than rounding, one thing at a time is changed in a
copy of the tree, to find the path at fault.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.interpreters import partial_eval

from sapwood import _compat
from sapwood._errors import SapwoodError, first_line, listing, warn
from sapwood._explain.entering import Snapshot
from sapwood._paths.cursor import Cursor
from sapwood._replay import running
from sapwood._replay.comparing import Comparison
from sapwood._rules import classes, introspection, leaves
from sapwood._rules.diagnosis import show

_MOST_TRIED = 40
"""Each try is a call of the user's function, which may be slow."""

_STEP = 0.03
"""A parameter is moved by up to this share of itself."""

_Suspects = Iterator[tuple[str, Any]]
"""Each is an explanation, and a copy of the tree in which only that has changed."""


class _Result:
    """What one call gave. Two results are the same if they agree to half their digits.

    That passes a sum that was taken in another order, and fails a lost unit or date.
    """

    def __init__(self, result: Any) -> None:
        # These are copies, since the next call of the function may edit what this one returned.
        self.arrays = {p.path: leaves.host_array(p.value).copy() for p in Cursor(result).leaves()}
        self.scales: dict[str, float] = {}

    def widen(self, path: str, before: "_Result", after: "_Result") -> None:
        """Measure an array by how far other parameters move it, if that is more than its size."""
        with np.errstate(all="ignore"):
            moves = np.abs((after.arrays[path] - before.arrays[path]).astype(complex))
        least = self.scales.get(path, 0.0)
        self.scales[path] = float(np.max(moves, initial=least, where=np.isfinite(moves)))

    def difference(self, other: "_Result", epsilon: float = 0.0) -> str | None:
        """The first entry that differs, as in "2.0 instead of 3.0".

        `epsilon` is that of the inputs, if they were coarser than the result shows.
        """
        if self.arrays.keys() != other.arrays.keys():
            return "a result of another structure"
        comparison = Comparison(digits=0.5, epsilon=epsilon)
        for path, expected in self.arrays.items():
            actual, where = other.arrays[path], path and f" at {path}"
            if actual.shape != expected.shape:
                return f"the shape {actual.shape} instead of {expected.shape}{where}"
            if expected.dtype.hasobject:
                continue
            is_same = comparison.same_entries(expected, actual, self.scales.get(path, 0.0))
            if not is_same.all():
                index = np.argmin(is_same)
                return f"{actual.flat[index]} instead of {expected.flat[index]}{where}"
        return None


def _small_step(leaf: Any, move: running.Change) -> Any:
    """The leaf, with each entry moved by a share of itself, or of 1 if it is zero or large.

    A share of a large number, such as a date, may be far more than the function expects.
    """
    size = np.abs(np.asarray(leaf))
    size = np.where((size > 0) & (size < 1), size, np.ones_like(size))
    step = size - move(size, ())
    return leaf - (step.astype(size.dtype) if hasattr(leaf, "dtype") else step.item())


def _as_jax_holds(leaf: Any) -> Any:
    """A host value with only the digits that JAX keeps, and still of its own type."""
    array = np.asarray(leaf)
    with np.errstate(all="ignore"):
        rounded = array.astype(jax.dtypes.canonicalize_dtype(array.dtype)).astype(array.dtype)
    return rounded if isinstance(leaf, np.ndarray) else type(leaf)(rounded)


def _loss_by_rounding(leaf: Any) -> float:
    if isinstance(leaf, jax.Array) or not leaves.is_numeric(leaf):
        return 0.0
    exact = np.asarray(leaf, complex)
    with np.errstate(all="ignore"):
        error = np.abs(_as_jax_holds(leaf) - exact) / np.minimum(np.abs(exact), 1)
    return float(np.max(error, initial=0, where=~np.isnan(error)))


class Calls:
    """Calls `fn` on a tree that has no other problem, and on copies of it."""

    def __init__(self, root: Cursor, fn: Callable[[Any], Any]) -> None:
        self.root, self.fn = root, fn
        self.leaves, self.treedef = root.leaves(), _compat.structure(root.value)
        self.floats = [leaf for leaf in self.leaves if leaves.is_inexact(leaf.value)]
        self.nudged = self.moved(_small_step)
        self.expected, self.used, self.assigned = self.on_own_tree()

    def moved(self, step: Callable[[Any, running.Change], Any]) -> dict[int, Any]:
        move = running.mover(_STEP)
        return {id(leaf.value): step(leaf.value, move) for leaf in self.floats}

    def copied(self) -> tuple[Any, dict[int, Any]]:
        """A copy that keeps what a rebuild would lose, and its nodes by the originals' ids."""
        copies: dict[int, Any] = {}
        return running.mapped(self.root.value, lambda leaf, _: leaf, copies), copies

    def on_own_tree(self) -> tuple[_Result, Any, list[str]]:
        """The result, a copy of the tree as the call left it, and the paths that it assigned."""
        snapshot = Snapshot([self.root])
        try:
            result = _Result(self.fn(self.root.value))
            assigned = [holder.path_to(name) for holder, name, _ in snapshot.edits()]
            return result, self.copied()[0], assigned
        finally:
            snapshot.restore()

    def on_rebuilt(self, tree: Any, moved: Mapping[int, Any] = {}) -> _Result:
        return _Result(self.fn(jax.tree.map(lambda x: leaves.unshared(moved.get(id(x), x)), tree)))

    def problems(self) -> Iterator[str]:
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
        with contextlib.suppress(Exception):  # The function is free to reject other numbers.
            self.learn_scales(rebuilt)
        if difference := self.expected.difference(rebuilt):
            causes = self.causes(self.rebuild_suspects())
            otherwise = "It may rely on the identity of a part, which a rebuild changes."
            yield from _explained(f"{difference} on a rebuilt copy", causes, otherwise)
            return
        if self.assigned:
            yield from self.cache_problems()
        yield from self.jit_problems()

    def learn_scales(self, rebuilt: _Result) -> None:
        """A result near zero, such as a perfect fit's, cannot be its own measure of rounding."""
        arrays = {path: a for path, a in self.expected.arrays.items() if leaves.is_inexact(a)}
        near = self.on_rebuilt(self.root.value, self.nudged)
        for path in arrays:
            self.expected.widen(path, rebuilt, near)
        if zeros := [path for path, array in arrays.items() if not array[np.isfinite(array)].any()]:
            far = self.on_rebuilt(self.root.value, self.moved(lambda leaf, move: move(leaf, ())))
            for path in zeros:
                self.expected.widen(path, rebuilt, far)

    def causes(self, suspects: _Suspects, epsilon: float = 0.0) -> list[str]:
        """The explanation of each suspect that changes the result."""
        found = []
        for explanation, tree in itertools.islice(suspects, _MOST_TRIED):
            with contextlib.suppress(Exception):
                if self.expected.difference(_Result(self.fn(tree)), epsilon):
                    found.append(explanation)
        return found

    def rebuild_suspects(self) -> _Suspects:
        for cursor in self.root.walk():
            if cursor.is_unsorted_dict and not cursor.keeps_order:
                tree, copies = self.copied()
                table = copies.get(id(cursor.value), {})  # A flatten may make its dict anew.
                for key in sorted(table):
                    table[key] = table.pop(key)
                explanation = "JAX sorts this dict by key, and fn relies on its order."
                yield f"{cursor.label}: {explanation} Use a collections.OrderedDict.", tree
            elif cursor.is_registered and not cursor.is_static:
                rules = classes.rules_for(cursor.value)
                for name in filter(rules.is_dropped, introspection.stored_attributes(cursor.value)):
                    tree, copies = self.copied()
                    with contextlib.suppress(KeyError, AttributeError):  # A copy may lack it.
                        introspection.remove(copies[id(cursor.value)], name)
                        explanation = (
                            "a rebuild drops this attribute, and does not make the same value "
                            "again. Delete it if it is stale; otherwise keep it, as an argument."
                        )
                        yield f"{cursor.path_to(name)}: {explanation}", tree

    def cache_problems(self) -> Iterator[str]:
        """A cache is proved stale if, with other parameters, a tree without it differs."""
        try:
            Cursor(self.used).leaves()
        except SapwoodError as error:
            yield f"Once fn has stored {listing(self.assigned)}, {error}"
        with contextlib.suppress(Exception):
            right = self.on_rebuilt(self.root.value, self.nudged)
            if right.difference(self.on_rebuilt(self.used, self.nudged)):
                yield (
                    f"{listing(self.assigned)}: once fn has stored this, it does not follow the "
                    "parameters, so gradients and fits would be wrong. Name it in derived=, or in "
                    "transient= with a factory."
                )

    def jit_problems(self) -> Iterator[str]:
        values = [leaf.value for leaf in self.leaves]
        compiled = jax.jit(lambda values: self.fn(self.treedef.unflatten(values)))
        try:
            with np.errstate(over="ignore"):
                traced, result = compiled.trace(values), _Result(compiled(values))
        except Exception as error:
            yield f"fn fails under jit ({first_line(error)})."
            return
        if difference := self.expected.difference(result):
            epsilon = leaves.epsilon(jax.numpy.result_type(float))
            causes = self.causes(self.rounding_suspects(), epsilon)
            otherwise = (
                "It may need more digits than float32 has: set jax_enable_x64. Or it may test the "
                "type of a value, which is a tracer there."
            )
            yield from _explained(f"{difference} under jit", causes, otherwise)
        jaxpr = traced.jaxpr.jaxpr
        _, matters = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        read = set(itertools.compress(self.leaves, matters))
        if unread := [leaf.label for leaf in self.floats if leaf not in read]:
            warn(
                f"fn never reads {listing(unread, 12)}, so a fit could not determine that. If fn "
                "reads a value that was computed from it, name that value in derived=. Otherwise "
                "make it static, or name it in Parameters(fixed=...)."
            )

    def rounding_suspects(self) -> _Suspects:
        losses = {leaf: loss for leaf in self.leaves if (loss := _loss_by_rounding(leaf.value))}
        for leaf in sorted(losses, key=losses.__getitem__, reverse=True):
            values = (_as_jax_holds(p.value) if p is leaf else p.value for p in self.leaves)
            dtype = jax.dtypes.canonicalize_dtype(np.asarray(leaf.value).dtype)
            yield (
                f"{leaf.label}: {dtype} cannot hold {show(leaf.value)} exactly enough. Set "
                "jax_enable_x64, or store an offset or a logarithm.",
                self.treedef.unflatten(map(leaves.unshared, values)),
            )


def _explained(difference: str, causes: list[str], otherwise: str) -> list[str]:
    lines = [f"{cause} fn gives {difference}." for cause in causes]
    return lines or [f"fn gives {difference}. {otherwise}"]
