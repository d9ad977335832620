"""The twin's plans: one walk that checks a tree against a known structure, and collects its leaves.

`jit`, `Parameters` and `stack` use a plan in the place of JAX's flatten and a treedef comparison. A
number that does not fit its buffer is no error here. The caller then takes its slow path, which can
say what is wrong.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sapwood import _compat
from sapwood._backend.interface import Buffer
from sapwood._backend.pure.flattening import flatten, node_classes
from sapwood._rules import limits
from sapwood._rules.contents import MAX_DEPTH, TooDeep
from sapwood._rules.leaves import is_host_scalar

_PLAIN_REALS = frozenset({float, int, np.float64})


def fill(buffer: Buffer, leaves: list[Any], types_are_known: bool) -> Any:
    """The filled vector, or None if a leaf is not a number that fits."""
    numbers = [leaves[index] for index in buffer.leaves]
    if not types_are_known and not _PLAIN_REALS.issuperset(map(type, numbers)):
        return None
    if buffer.dtype.kind == "i":
        numbers = [int(x) for x in numbers]
        half = 1 << (8 * buffer.dtype.itemsize - 1)
        if not all(-half <= x < half for x in numbers):
            return None
    vector = np.empty(buffer.size, buffer.dtype)
    try:
        with np.errstate(over="ignore"):
            vector[slice(None) if len(numbers) == buffer.size else list(buffer.offsets)] = numbers
    except OverflowError:
        return None
    return vector


class Outline:
    """A tree's structure in preorder, and its leaves in JAX's order."""

    def __init__(self, tree: Any, typed: bool) -> None:
        self.codes: list[Any] = []
        self.compared: list[Any] = []  # Dict keys and others' aux data, which may be unhashable.
        self.leaves: list[Any] = []
        self.typed = typed
        self.unchecked = tree  # It becomes None once its size is known to be bearable.
        self.walk((tree,), 0)
        self.unchecked = None

    def walk(self, items: Any, depth: int) -> None:
        if depth > MAX_DEPTH + 2:  # The arguments of a call are two levels down.
            raise TooDeep
        if len(self.codes) > 10 * limits.LONG_WALK and self.unchecked is not None:
            limits.check_tree(self.unchecked)
            self.unchecked = None
        add = self.codes.append
        for item in items:
            cls = type(item)
            if cls is float:
                add(cls if self.typed else None)
                self.leaves.append(item)
            elif cls in node_classes:
                children, aux = flatten(item)
                add(aux)
                self.walk(children, depth + 1)
            elif (flat := _compat.flatten_one_level(item)) is None:
                add(cls if self.typed and is_host_scalar(item) else None)
                self.leaves.append(item)
            else:
                children = tuple(flat[0])
                add((cls, len(children)))
                self.compared.append(flat[1])
                self.walk(children, depth + 1)

    def matches(self, other: "Outline") -> bool:
        return self.codes == other.codes and self.compared == other.compared


def _read(tree: Any, typed: bool) -> Outline | None:
    try:
        return Outline(tree, typed)
    except TooDeep:
        return None


class Plan:
    def __init__(
        self,
        tree: Any,
        x64: bool | None,
        buffers: Sequence[Buffer],
        passed: Sequence[int],
        treedef: Any,
        payload: Any,
    ) -> None:
        self.outline = Outline(tree, x64 is not None)
        self.outline.leaves = []  # A plan must not keep its first tree's arrays alive.
        self.key = hash(tuple(self.outline.codes))
        self.x64, self.buffers, self.passed = x64, buffers, passed
        self.treedef, self.payload = treedef, payload

    def leaves(self, tree: Any, /) -> list[Any] | None:
        outline = _read(tree, self.outline.typed)
        return outline.leaves if outline and outline.matches(self.outline) else None

    def can_serve_now(self) -> bool:
        is_debugging = any(flag.value for flag in _compat.DEBUGGING)
        return not is_debugging and (not self.buffers or self.x64 == _compat.X64.value)

    def route(self, leaves: list[Any]) -> tuple[Any, ...] | None:
        vectors = [fill(buffer, leaves, self.outline.typed) for buffer in self.buffers]
        if any(vector is None for vector in vectors):
            return None
        return (*vectors, *[leaves[index] for index in self.passed])

    def gather(self, tree: Any, /) -> tuple[Any, ...] | None:
        leaves = self.leaves(tree)
        return None if leaves is None else self.route(leaves)

    def rebuild(self, leaves: list[Any], /) -> Any:
        return self.treedef.unflatten(leaves)


def dispatch(plans: dict[int, Any], tree: Any, /) -> tuple[Any, tuple[Any, ...] | None] | None:
    if outline := _read(tree, True):
        for plan in plans.get(hash(tuple(outline.codes)), ()):
            if outline.matches(plan.outline) and plan.can_serve_now():
                return plan.payload, plan.route(outline.leaves)
    return None


class Caller:
    _call_in_full: Callable[..., Any]
    _recover: Callable[..., Any]

    def __init__(self, plans: Any, by_shape: Any) -> None:
        # With static arguments, the full path is as quick as anything that could be done here.
        self.__plans = plans if by_shape is None else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            planned = None if self.__plans is None else dispatch(self.__plans, (args, kwargs))
            if planned is not None and planned[0] is not None and planned[1] is not None:
                return planned[0](*planned[1])
            return self._call_in_full(args, kwargs)
        except Exception as error:
            if (result := self._recover(error, args, kwargs)) is NotImplemented:
                raise
            return result
