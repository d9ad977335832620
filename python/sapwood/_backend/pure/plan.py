"""One walk that checks a tree against a plan and collects its leaves."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sapwood._backend import policy, values
from sapwood._backend.interface import MAX_DEPTH, Buffer
from sapwood._backend.pure.nodes import flatten, nodes

_PYTHON_SCALARS = frozenset({float, int, bool, complex})
_PLAIN_REALS = frozenset({float, int, np.float64})


def _is_host_scalar(value: object) -> bool:
    cls = type(value)
    return cls in _PYTHON_SCALARS or (cls.__module__ == "numpy" and values.is_number(value))


class _Outline:
    """A tree's structure in preorder. `loose` holds what can be compared but not hashed."""

    def __init__(self, tree: Any, typed: bool) -> None:
        self.codes: list[Any] = []
        self.loose: list[Any] = []
        self.leaves: list[Any] = []
        self.typed = typed
        self.walk((tree,), 0)

    def walk(self, items: Any, depth: int) -> None:
        if depth > MAX_DEPTH + 2:  # the arguments of a call are two levels down
            raise values.TooDeep
        code = self.codes.append
        for item in items:
            cls = type(item)
            if cls is float:
                code(cls if self.typed else None)
                self.leaves.append(item)
            elif cls in nodes:
                children, aux = flatten(item)
                code(aux)
                self.walk(children, depth + 1)
            elif (flat := policy.flatten_one_level(item)) is None:
                code(cls if self.typed and _is_host_scalar(item) else None)
                self.leaves.append(item)
            else:
                children = tuple(flat[0])
                code((cls, len(children)))
                self.loose.append(flat[1])
                self.walk(children, depth + 1)

    def same(self, other: "_Outline") -> bool:
        return self.codes == other.codes and self.loose == other.loose


def _outline(tree: Any, typed: bool) -> _Outline | None:
    try:
        return _Outline(tree, typed)
    except values.TooDeep:
        return None


def _fill(buffer: Buffer, leaves: list[Any], checked: bool) -> Any:
    """The filled vector, or None if a leaf is not a number that fits."""
    numbers = [leaves[index] for index in buffer.leaves]
    if not checked and not _PLAIN_REALS.issuperset(map(type, numbers)):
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
        self.outline = _Outline(tree, x64 is not None)
        self.outline.leaves = []
        self.key = hash(tuple(self.outline.codes))
        self.x64, self.buffers, self.passed = x64, buffers, passed
        self.treedef, self.payload = treedef, payload

    def leaves(self, tree: Any, /) -> list[Any] | None:
        found = _outline(tree, self.outline.typed)
        return found.leaves if found and found.same(self.outline) else None

    def can_pack_now(self) -> bool:
        return self.x64 == policy.config.jax_enable_x64 and not policy.config.jax_disable_jit

    def route(self, leaves: list[Any]) -> tuple[Any, ...] | None:
        vectors = [_fill(buffer, leaves, self.outline.typed) for buffer in self.buffers]
        if any(vector is None for vector in vectors):
            return None
        return (*vectors, *[leaves[index] for index in self.passed])

    def gather(self, tree: Any, /) -> tuple[Any, ...] | None:
        leaves = self.leaves(tree)
        return None if leaves is None else self.route(leaves)

    def rebuild(self, leaves: list[Any], /) -> Any:
        return self.treedef.unflatten(leaves)


make_plan = Plan


def dispatch(
    plans: dict[int, tuple[Any, ...]], tree: Any, /
) -> tuple[Any, tuple[Any, ...] | None] | None:
    found = _outline(tree, True)
    if found is not None:
        for plan in plans.get(hash(tuple(found.codes)), ()):
            if found.same(plan.outline) and (not plan.buffers or plan.can_pack_now()):
                return plan.payload, plan.route(found.leaves)
    return None


class Caller:
    _call_in_full: Callable[..., Any]
    _explain: Callable[..., None]

    def __init__(
        self, plans: dict[int, tuple[Any, ...]] | None, numbers: Sequence[int], names: Sequence[str]
    ) -> None:
        self.__plans = None if numbers or names else plans  # the full path is as quick for those

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            found = None if self.__plans is None else dispatch(self.__plans, (args, kwargs))
            if found is not None and found[1] is not None:
                return found[0](*found[1])
            return self._call_in_full(args, kwargs)
        except Exception as error:
            self._explain(error, args, kwargs)
            raise
