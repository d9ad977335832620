"""`jit`: `jax.jit`, with the host scalars of the arguments sent as one buffer for each dtype.

The first call with a structure makes a plan, and compiles a function that cuts the buffers back
into leaves. Later calls go through the backend's `Caller`, which finds the plan and fills the
buffers.
"""

import functools
import inspect
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import jax
import numpy as np

from sapwood import _compat
from sapwood._backend import Buffer, Plan, core
from sapwood._batching.buffers import cutter_for
from sapwood._errors import LeafError, SapwoodError
from sapwood._explain import entering
from sapwood._paths.cursor import argument_cursors
from sapwood._rules import wording
from sapwood._rules.leaves import WEAK_TYPES
from sapwood._stable import stable
from sapwood._storage.packing import Members, Piece

_Args = ParamSpec("_Args")
_Rest = ParamSpec("_Rest")
_Result = TypeVar("_Result")

_KEPT_PLANS = 512
_NUMPY_TYPES = (np.bool_, np.int32, np.int64, np.float32, np.float64, np.complex64, np.complex128)
_PACKED_TYPES = frozenset({*WEAK_TYPES, bool, *_NUMPY_TYPES})
"""These are the host scalars for whose dtypes a backend has a buffer."""

_ARGUMENT_OPTIONS = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")


class _Chosen:
    """The arguments that `*_argnums` and `*_argnames` pick, by `jax.jit`'s rules."""

    def __init__(self, fn: Any, numbers: Any, names: Any) -> None:
        given = numbers if isinstance(numbers, Iterable) else [numbers]
        self.numbers = {operator.index(number) for number in given if number is not None}
        self.names = set([names] if isinstance(names, str) else names or ())
        if (numbers is None) == (names is None):
            return
        try:
            parameters = inspect.signature(fn).parameters.values()
        except (TypeError, ValueError):
            return
        for number, each in enumerate(parameters):
            is_picked = number in self.numbers or each.name in self.names
            if is_picked and each.kind is each.POSITIONAL_OR_KEYWORD:
                self.numbers.add(number)
                self.names.add(each.name)

    def among(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[int], list[str]]:
        count = len(args)
        numbers = {number % count for number in self.numbers if -count <= number < count}
        return sorted(numbers), sorted(self.names.intersection(kwargs))

    def blanked(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The arguments, with None for each chosen one."""
        numbers, names = self.among(args, kwargs)
        args = tuple(None if number in numbers else arg for number, arg in enumerate(args))
        return args, kwargs | dict.fromkeys(names)


def _name_of(fn: Any) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def _watching(fn: Any, static: _Chosen) -> Callable[..., Any]:
    """`fn`, with a warning if it assigns to a traced argument. A static one is not a copy."""

    @functools.wraps(fn, updated=())
    def watched(*args: Any, **kwargs: Any) -> Any:
        copies = argument_cursors(fn, *static.blanked(args, kwargs))
        call = lambda: fn(*args, **kwargs)
        return entering.call_watched(
            call, () if jax.config.jax_disable_jit else copies, _name_of(fn)
        )

    return watched


def _group_scalars(leaves: Sequence[Any]) -> dict[np.dtype[Any], list[int]]:
    groups: dict[np.dtype[Any], list[int]] = {}
    for index, leaf in enumerate(leaves):
        if type(leaf) in _PACKED_TYPES:
            groups.setdefault(jax.dtypes.canonicalize_dtype(type(leaf)), []).append(index)
    return {dtype: group for dtype, group in groups.items() if len(group) > 1}


class Jitted(core.Caller, Generic[_Args, _Result]):  # type: ignore[misc,name-defined]
    """What `jit` returns. `lower`, `trace` and `eval_shape` are those of the unpacked function."""

    def __init__(self, fn: Callable[_Args, _Result], options: dict[str, Any]) -> None:
        for name in _ARGUMENT_OPTIONS:  # An iterator would be spent by its first reader.
            if isinstance(options.get(name), Iterable) and not isinstance(options[name], str):
                options = {**options, name: tuple(options[name])}
        self._plain: Any = jax.jit(fn, **options)
        self._fn, self._options = fn, options
        self._static = _Chosen(fn, options.get("static_argnums"), options.get("static_argnames"))
        self._donated = _Chosen(fn, options.get("donate_argnums"), options.get("donate_argnames"))
        # A sharding is given for each leaf, so the leaves must stay apart.
        self._packs = "in_shardings" not in options
        self._watched = _watching(fn, self._static)
        if not self._packs:
            self._plain = jax.jit(self._watched, **options)
        self._plans: dict[int, tuple[Plan, ...]] = {}
        super().__init__(
            self._plans if self._packs else None,
            tuple(self._static.numbers),
            tuple(sorted(self._static.names)),
        )
        self._order: list[Plan] = []
        self._lock = threading.RLock()
        self.lower, self.trace = self._plain.lower, self._plain.trace
        self.eval_shape = self._plain.eval_shape
        functools.update_wrapper(self, fn, updated=())

    if TYPE_CHECKING:

        def __call__(self, /, *args: _Args.args, **kwargs: _Args.kwargs) -> _Result: ...

    def _explain(self, error: BaseException, args: Any, kwargs: Any) -> None:
        """Raise an error that names the argument at fault, if there is one to be had."""
        if isinstance(error, SapwoodError | Warning) or not isinstance(error, Exception):
            return
        if isinstance(error, TypeError | ValueError):
            self._refuse_bad_leaves(args, kwargs)
        if "packed_arguments[" in str(error):
            try:  # JAX names the right one, but only when it sees the arguments themselves.
                self._plain.trace(*args, **kwargs)
            except type(error) as named:
                raise named from None

    def _call_in_full(self, args: Any, kwargs: Any) -> Any:
        if self._packs and not jax.config.jax_disable_jit:
            numbers, names = self._static.among(args, kwargs)
            statics = [args[number] for number in numbers] + [kwargs[name] for name in names]
            tree = self._static.blanked(args, kwargs)
            planned = core.dispatch(self._plans, tree)
            if planned is None:
                with self._lock:
                    planned = core.dispatch(self._plans, tree) or self._add_plan(tree)
            if planned[1] is not None:
                return planned[0](*statics, *planned[1])
        # An int that overflows its buffer also ends up here, so that JAX can say so.
        return self._plain(*args, **kwargs)

    def _add_plan(self, tree: Any) -> tuple[Any, Any]:
        for cursor in argument_cursors(self._fn, *tree):
            # This walk also refuses a cycle, which JAX's would not survive.
            entering.warn_of_meanings(cursor.leaves())
        leaves, treedef = _compat.flatten(tree)
        groups = _group_scalars(leaves)
        packed = {index for group in groups.values() for index in group}
        passed = [index for index in range(len(leaves)) if index not in packed]
        buffers = [Buffer(dtype, len(at), at, range(len(at))) for dtype, at in groups.items()]
        pieces = {index: Piece((), type(leaves[index]) in WEAK_TYPES) for index in packed}
        members = [(at, tuple(pieces[index] for index in at)) for at in groups.values()]
        compiled = self._compile(tree, treedef, members, passed)
        x64 = jax.config.jax_enable_x64
        plan = core.make_plan(tree, x64, buffers, passed, treedef, compiled)
        if len(self._order) >= _KEPT_PLANS:
            oldest = self._order.pop(0)
            if rivals := tuple(p for p in self._plans.pop(oldest.key) if p is not oldest):
                self._plans[oldest.key] = rivals
        self._order.append(plan)
        self._plans[plan.key] = (plan, *self._plans.get(plan.key, ()))
        return compiled, plan.gather(tree)

    def _compile(self, tree: Any, treedef: Any, members: list[Members], passed: list[int]) -> Any:
        """`jax.jit` of the function. It takes static arguments, buffers, then other leaves."""
        fn, (numbers, names) = self._watched, self._static.among(*tree)
        static_count = len(numbers) + len(names)

        # This function must not refer to `tree`, which it would keep alive.
        def call(*packed_arguments: Any) -> Any:
            remaining = iter(packed_arguments)
            statics = [next(remaining) for _ in range(static_count)]
            leaves: dict[int, Any] = {}
            for indices, pieces in members:
                leaves.update(zip(indices, cutter_for(pieces)(next(remaining)), strict=True))
            leaves.update(zip(passed, remaining, strict=True))
            args, kwargs = treedef.unflatten([leaves[index] for index in range(len(leaves))])
            args = list(args)
            for number in numbers:
                args[number] = statics.pop(0)
            kwargs.update(zip(names, statics, strict=True))
            return fn(*args, **kwargs)

        call.__name__ = call.__qualname__ = _name_of(self._fn)
        donated = self._donated_leaves(*tree)
        first = static_count + len(members)
        others = {n: value for n, value in self._options.items() if n not in _ARGUMENT_OPTIONS}
        return jax.jit(
            call,
            static_argnums=tuple(range(static_count)),
            donate_argnums=tuple(first + n for n, index in enumerate(passed) if donated[index]),
            **others,
        )

    def _donated_leaves(self, args: Any, kwargs: Any) -> list[bool]:
        rows = [(number in self._donated.numbers, arg) for number, arg in enumerate(args)]
        rows += [(name in self._donated.names, kwargs[name]) for name in sorted(kwargs)]
        return [is_donated for is_donated, arg in rows for _ in jax.tree.leaves(arg)]

    def _refuse_bad_leaves(self, args: Any, kwargs: Any) -> None:
        for cursor in argument_cursors(self._fn, *self._static.blanked(args, kwargs)):
            for leaf in cursor.leaves():
                if problem := wording.leaf_problem(leaf.value, leaf.holder):
                    name = getattr(self._fn, "__name__", "the function")
                    raise LeafError(f"Cannot pass {leaf.path} to {name}: {problem}") from None

    def clear_cache(self) -> None:
        """Forget all compiled code."""
        with self._lock:
            self._plans.clear()
            self._order.clear()
        self._plain.clear_cache()

    @overload
    def __get__(self, obj: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, _Rest], _Result]", obj: object, owner: type | None = None
    ) -> Callable[_Rest, _Result]: ...
    def __get__(self, obj: Any, owner: type | None = None) -> Any:
        return self if obj is None else types.MethodType(self, obj)

    def __reduce__(self) -> Any:
        # A decorated function has given its name to us. One of `__main__` goes by value instead,
        # for cloudpickle's workers, which do not run the script.
        by_name = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "?").split("."):
            by_name = getattr(by_name, name, None)
        if by_name is self and self.__module__ != "__main__":
            return vars(self)["__qualname__"]
        return _load_jitted, (self._fn, self._options)

    def __repr__(self) -> str:
        return f"sapwood.jit({self._fn!r})"


@stable("jitted")
def _load_jitted(fn: Any, options: dict[str, Any]) -> Any:
    return Jitted(fn, options)


@overload
def jit(fn: Callable[_Args, _Result], /, **options: Any) -> Jitted[_Args, _Result]: ...
@overload
def jit(**options: Any) -> Callable[[Callable[_Args, _Result]], Jitted[_Args, _Result]]: ...
def jit(fn: Any = None, /, **options: Any) -> Any:
    """`jax.jit`, but Python and NumPy scalars in the arguments travel as one buffer per dtype.

    Results, dtypes and weak types are the same, and so are the options. With `in_shardings`, the
    leaves are passed as they are. Without `fn`, the result is a decorator. It warns, when it
    traces, of an assignment to an argument that is not returned.

    Examples:
        >>> @sw.jit
        ... def total(fluxes):
        ...     return sum(fluxes)
        >>> float(total([1.0, 2.0, 3.0]))  # The three floats travel as one array.
        6.0
    """
    return functools.partial(jit, **options) if fn is None else Jitted(fn, options)
