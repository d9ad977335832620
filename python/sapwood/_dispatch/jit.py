"""`jit`: `jax.jit`, with the host scalars of the arguments sent as one buffer for each dtype.

The first call with a structure makes a plan (`programs.py`), and compiles a function that cuts the
buffers back into leaves (`packed_call.py`). Later calls go through the backend's `Caller`, which
finds the plan and fills the buffers. Whatever packing cannot do exactly is left to `jax.jit`.
"""

import functools
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from sapwood import _compat
from sapwood._backend import core
from sapwood._dispatch.arguments import ARGUMENT_OPTIONS, Chosen
from sapwood._dispatch.packed_call import LeaveToJax
from sapwood._dispatch.programs import shared_for
from sapwood._dispatch.watched import name_in_messages
from sapwood._errors import LeafError, SapwoodError
from sapwood._paths.cursor import argument_cursors
from sapwood._rules import introspection, wording
from sapwood._stored import stable

_Args = ParamSpec("_Args")
_Rest = ParamSpec("_Rest")
_Result = TypeVar("_Result")


class Jitted(core.Caller, Generic[_Args, _Result]):  # type: ignore[misc,name-defined]
    """What `jit` returns. `lower`, `trace` and `eval_shape` are those of the unpacked function."""

    def __init__(self, fn: Callable[_Args, _Result], options: dict[str, Any]) -> None:
        for name in ARGUMENT_OPTIONS:  # An iterator would be spent by its first reader.
            if isinstance(options.get(name), Iterable) and not isinstance(options[name], str):
                options = {**options, name: tuple(options[name])}
        # The function's own attributes come first, so that they cannot replace any of ours.
        attributes = getattr(fn, "__dict__", {}).items()
        self.__dict__.update(
            (name, value) for name, value in attributes if not hasattr(Jitted, name)
        )
        self._fn, self._shared = shared_for(fn)
        self._programs = programs = self._shared.programs(options)
        self._options = options
        # A sharding is given for each leaf, so the leaves must stay apart.
        self._packs = "in_shardings" not in options
        super().__init__(
            programs.plans if self._packs else None,
            programs.chooser.by_shape if programs.chooser.has_statics else None,
        )
        self.__name__ = self.__qualname__ = programs.watched.__name__
        functools.update_wrapper(self, fn, updated=())

    if TYPE_CHECKING:

        def __call__(self, /, *args: _Args.args, **kwargs: _Args.kwargs) -> _Result: ...

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._programs.plain.lower(*args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._programs.plain.trace(*args, **kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._programs.plain.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        """Forget the function's traces and compiled code."""
        self._shared.clear()
        self._programs.clear()

    def _chosen(self, args: Any, kwargs: Any) -> Chosen:
        return self._programs.chooser.chosen(self._fn, args, kwargs)

    def _call_in_full(self, args: Any, kwargs: Any) -> Any:
        if self._packs and not any(flag.value for flag in _compat.DEBUGGING):
            chosen = self._chosen(args, kwargs)
            tree = chosen.blanked(args, kwargs)
            planned = core.dispatch(self._programs.plans, tree)
            compiled, gathered = planned or self._programs.add_plan(tree, chosen)
            if compiled is not None and gathered is not None:
                return compiled(*chosen.statics(args, kwargs), *gathered)
        # An int that overflows its buffer also ends up here, so that JAX can say so.
        return self._programs.plain(*args, **kwargs)

    def _recover(self, error: Exception, args: Any, kwargs: Any) -> Any:
        """Make a failed call through JAX alone, or raise a better error, if either is possible."""
        if isinstance(error, LeaveToJax):
            result = self._call_plain(args, kwargs)
            self._programs.leave_to_jax(self._chosen(args, kwargs).blanked(args, kwargs))
            return result
        if isinstance(error, TypeError | ValueError) and not isinstance(error, SapwoodError):
            self._refuse_bad_leaves(args, kwargs)
        if "packed_arguments[" in str(error):  # JAX refused the call, but could name no argument.
            return self._call_plain(args, kwargs)
        return NotImplemented

    def _call_plain(self, args: Any, kwargs: Any) -> Any:
        try:
            return self._programs.plain(*args, **kwargs)
        except Exception as error:
            # The packed call's failure would only distract from this one.
            error.__suppress_context__ = True
            raise

    def _refuse_bad_leaves(self, args: Any, kwargs: Any) -> None:
        for cursor in argument_cursors(self._fn, *self._chosen(args, kwargs).blanked(args, kwargs)):
            for leaf in cursor.leaves():
                if problem := wording.leaf_problem(leaf.value, leaf.holder):
                    name = name_in_messages(self._fn)
                    raise LeafError(f"Cannot pass {leaf.path} to {name}: {problem}") from None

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
        if introspection.is_global(self) and self.__module__ != "__main__":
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
