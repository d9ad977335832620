"""What runs while JAX traces a call of `jit`.

`Watched` is the function that JAX traces. `compile_packed` takes one structure of arguments, and
gives a compiled function that receives some of the scalars in buffers. That cuts the buffers into
leaves, asks JAX for its trace of the `Watched`, and runs the trace on them. So a new way of packing
the same arguments costs a compilation, but the user's code runs only as often as under `jax.jit`.
"""

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sapwood import _compat
from sapwood._batching import rows
from sapwood._declare.codec import Piece
from sapwood._explain import entering
from sapwood._paths.cursor import argument_cursors
from sapwood._rules.leaves import has_inexact_dtype

STATIC_OPTIONS = ("static_argnums", "static_argnames")
ARGUMENT_OPTIONS = (*STATIC_OPTIONS, "donate_argnums", "donate_argnames")

_RAISED_BY_FUNCTION = "_sapwood_raised_by_function"

_FEW_SCALARS = 128
"""So few are always packed: they cost at most a second or two."""

_HARMLESS_WORK, _UNBEARABLE_WORK = 1000, 8000
"""These many operations on packed scalars take XLA a few seconds, and about half a minute."""

_WORK_PER_KERNEL = 3
"""A scalar that is returned, or that enters a branch or a loop, needs a kernel to itself."""

_MOVES = frozenset({"convert_element_type", "broadcast_in_dim", "reshape", "squeeze"})
_CONTROL_FLOW = frozenset({"cond", "while", "scan"})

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
    """Gives the `Chosen` arguments of any call of one function, under one set of options.

    The rules differ between versions of JAX, above all for negative numbers. So they are not
    repeated here: JAX traces an empty function with the same signature, for each shape of call.
    """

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


def name_in_messages(fn: Any) -> str:
    """A partial is called by its function's name, and any other callable by its class's."""
    named = fn.func if isinstance(fn, functools.partial) else fn
    return getattr(fn, "__name__", None) or getattr(named, "__name__", type(fn).__name__)


class Watched:
    """The user's function, with sapwood looking on.

    JAX keys its traces by the function, so every way of calling, packed or not, goes through one
    of these. It does not keep the function alive, since it is itself kept for as long as that is.
    """

    def __init__(self, function: Callable[[], Any], options: Mapping[str, Any]) -> None:
        self._function = function
        self._chooser = Chooser({name: options.get(name) for name in STATIC_OPTIONS})
        self.__name__ = self.__qualname__ = vars(jax.jit(function()))["__name__"]

    @property
    def __wrapped__(self) -> Any:
        """JAX follows this for the signature, and for the file and line in its messages."""
        return self._function()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fn = self._function()
        try:
            if jax.config.jax_disable_jit or not _compat.under_trace():
                return fn(*args, **kwargs)  # JAX is debugging, with the caller's own objects.
            traced = self._chooser.chosen(fn, args, kwargs).blanked(args, kwargs)
            with rows.standing_for_rows(jax.tree.leaves(traced)):
                return entering.call_watched(
                    lambda: fn(*args, **kwargs), argument_cursors(fn, *traced), name_in_messages(fn)
                )
        except Exception as error:
            vars(error)[_RAISED_BY_FUNCTION] = True
            raise

    def __repr__(self) -> str:
        return repr(self._function())


def was_raised_by_function(error: Exception) -> bool:
    """Such an error must reach the user as it is, without a second run of the function."""
    return _RAISED_BY_FUNCTION in vars(error)


class LeaveToJax(Exception):
    """Packing would change the result, or be slow to compile. The caller must use `jax.jit`."""


class Group(NamedTuple):
    """The scalars that share one buffer."""

    dtype: np.dtype[Any]
    leaves: tuple[int, ...]
    pieces: tuple[Piece, ...]


def passed_leaves(groups: Sequence[Group], count: int) -> list[int]:
    return sorted(set(range(count)).difference(*(group.leaves for group in groups)))


def rebuild_unchanged(treedef: Any, leaves: Sequence[Any]) -> Any:
    """This rebuild is one more than `jax.jit` makes, so it must not change anything.

    Another library's node may, if its constructor runs each time and converts what it is given.
    """
    tree = treedef.unflatten(leaves)
    leaves_again, treedef_again = _compat.flatten(tree)
    if treedef_again != treedef or not all(map(operator.is_, leaves_again, leaves)):
        raise LeaveToJax
    return tree


def _unwatched(equation: Any) -> list[Any]:
    """No derivative moves a packed scalar, and a rule that watched it would keep its slice."""
    if rows.is_watch_of_stand_ins(equation):
        copy = functools.partial(equation.replace, primitive=jax.lax.copy_p, params={})
        pairs = zip(equation.invars, equation.outvars, strict=False)
        return [copy(invars=[source], outvars=[result]) for source, result in pairs]
    if equation.primitive.name not in _CONTROL_FLOW:
        return [equation]

    def rewrite(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(rewrite, value))
        return _compat.with_rewritten(value, _unwatched) if _compat.is_jaxpr(value) else value

    return [equation.replace(params={name: rewrite(v) for name, v in equation.params.items()})]


def _run_trace(closed: Any, leaves: Sequence[Any]) -> list[Any]:
    """Run a jaxpr, but read the columns that it stacks straight from the buffers."""
    jaxpr = closed.jaxpr
    leaf_of = dict(zip(map(id, jaxpr.invars), leaves, strict=True))
    columns, others = {}, []
    for equation in jaxpr.eqns:
        if rows.is_stack_of_rows(equation) and leaf_of.keys() >= set(map(id, equation.invars)):
            columns[equation.outvars[0]] = rows.join([leaf_of[id(v)] for v in equation.invars])
        else:
            others.append(equation)
    if columns:
        inputs = [*jaxpr.invars, *columns]
        debug_info = jaxpr.debug_info._replace(arg_names=("",) * len(inputs))
        jaxpr = jaxpr.replace(invars=inputs, eqns=others, debug_info=debug_info)
    return jax.core.eval_jaxpr(jaxpr, closed.consts, *leaves, *columns.values())


def compile_packed(
    plain: Any,
    options: Mapping[str, Any],
    treedef: Any,
    chosen: Chosen,
    groups: Sequence[Group],
    donated: set[int],
) -> Any:
    """A compiled function of the static arguments, then the buffers, then the other leaves.

    `plain` is `jax.jit` of the watched function, with these options.
    """
    passed = passed_leaves(groups, treedef.num_leaves)
    static_count = len(chosen.static)

    def run(statics: Sequence[Any], flat: Sequence[Any]) -> Any:
        by_index = dict(zip(passed, flat[len(groups) :], strict=True))
        for group, buffer in zip(groups, flat, strict=False):
            by_index.update(zip(group.leaves, rows.cutter_for(group.pieces)(buffer), strict=True))
        leaves = [by_index[index] for index in range(len(by_index))]
        args, kwargs = rebuild_unchanged(treedef, leaves)
        args, kwargs = chosen.with_statics(args, kwargs, statics)
        traced = plain.trace(*args, **kwargs)
        closed, jaxpr = traced.jaxpr, traced.jaxpr.jaxpr
        is_packed = np.isin(range(len(leaves)), passed, invert=True).tolist()
        # A function that closes over a tracer has further inputs.
        if len(jaxpr.invars) != len(leaves) or _is_slow_to_compile(jaxpr, is_packed):
            raise LeaveToJax
        passed_types = (jaxpr.invars[index].aval for index in passed)
        if not any(not each.shape and has_inexact_dtype(each) for each in passed_types):
            closed = _compat.with_rewritten(closed, _unwatched)
        return rebuild_unchanged(_compat.result_treedef(traced), _run_trace(closed, leaves))

    def call(*packed_arguments: Any) -> Any:
        try:
            return run(packed_arguments[:static_count], packed_arguments[static_count:])
        except Exception as error:
            if was_raised_by_function(error):
                raise
            # JAX will either cope, or word the error in terms of the user's own arguments.
            raise LeaveToJax from error

    call.__name__ = call.__qualname__ = plain.__name__
    first = static_count + len(groups)
    return jax.jit(
        call,
        static_argnums=tuple(range(static_count)),
        donate_argnums=tuple(first + at for at, index in enumerate(passed) if index in donated),
        **{name: value for name, value in options.items() if name not in ARGUMENT_OPTIONS},
    )


def _is_scalar(variable: Any) -> bool:
    return getattr(variable.aval, "size", None) == 1


def _are_read(jaxpr: Any) -> list[bool]:
    """XLA drops an input that is only passed on to calls which ignore it."""
    read = set(map(id, jaxpr.outvars))
    for equation in jaxpr.eqns:
        operands, bodies = equation.invars, _compat.jaxprs_in(equation)
        if len(bodies) == 1 and len(bodies[0].invars) == len(operands):
            operands = itertools.compress(operands, _are_read(bodies[0]))
        read.update(map(id, operands))
    return [id(each) in read for each in jaxpr.invars]


def _count(jaxpr: Any, from_buffer: Sequence[bool], counts: dict[str, int]) -> list[bool]:
    """Count the operations. The result says which outputs are scalars made from packed ones."""
    if len(from_buffer) != len(jaxpr.invars):  # A branch or a loop has arguments of its own.
        from_buffer = [any(from_buffer) and _is_scalar(each) for each in jaxpr.invars]
    scalars = {id(each) for each in itertools.compress(jaxpr.invars, from_buffer)}
    for equation in jaxpr.eqns:
        inputs = [id(each) in scalars for each in equation.invars]
        bodies = [_count(body, inputs, counts) for body in _compat.jaxprs_in(equation)]
        if equation.primitive.name in _CONTROL_FLOW:
            read = sum(sum(_are_read(body)) for body in _compat.jaxprs_in(equation))
            counts["scalar"] += _WORK_PER_KERNEL * min(sum(inputs), read)
        elif bodies:
            scalars.update(map(id, itertools.compress(equation.outvars, bodies[0])))
        else:
            made = list(filter(_is_scalar, equation.outvars)) if any(inputs) else []
            scalars.update(map(id, made))
            counts["scalar" if made else "other"] += equation.primitive.name not in _MOVES
    return [id(each) in scalars for each in jaxpr.outvars]


def _is_slow_to_compile(jaxpr: Any, is_packed: Sequence[bool]) -> bool:
    """Whether work on packed scalars would take seconds and outweigh the rest, or take minutes.

    XLA compiles like kernels only once, so a long run of like operations on separate scalars is
    cheap. Cut from one buffer, each scalar has an offset of its own, and no two kernels are alike.
    They also fuse into one huge kernel, whose compile time grows faster than its length. Arithmetic
    on arrays is spared both. `bench/scaling.py` measures the cases on either side of the limits.
    """
    if sum(is_packed) <= _FEW_SCALARS:
        return False
    counts: dict[str, int] = collections.Counter()
    results = sum(_count(jaxpr, is_packed, counts))
    work = counts["scalar"] + _WORK_PER_KERNEL * results
    return work > min(max(_HARMLESS_WORK, 2 * counts["other"]), _UNBEARABLE_WORK)
