"""Lets Python and NumPy numbers that differ between parts behave, in one trace, as in the loop.

In the loop, `times - part.epoch` with a fixed epoch is NumPy's work, in float64, and only the
difference reaches JAX. A plain tracer would round both sides to float32 first, and for Julian dates
the answer would be silently wrong. So the tracer of a host column also knows each part's value.
Arithmetic with other host values is done on those, part by part, and gives another such tracer.
Everything else is left to JAX, to which this is an ordinary tracer.

The tracer also notes when it is asked for its value, as by `if part.width > 1`. The trace then
fails, and the caller knows by which values to split the kind.
"""

import functools
import operator
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sapwood._batching import rows
from sapwood._by_id import forget_with
from sapwood._rules.leaves import is_host_scalar

LARGEST_TABLE = 1 << 22
"""Numbers, over all the parts. A larger result is computed by JAX, not kept as a constant."""

_COARSEST_STEP = 1e-3
"""A fixed number stays on the host if JAX's neighbouring floats are further apart than this.

Such a number is usually a date or a frequency, from which a nearly equal one is subtracted.
"""

_GO_BETWEENS = ("abc", "functools", "numpy")
"""These packages examine a value on their caller's behalf."""

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_COMPARISONS = ("lt", "le", "eq", "ne", "gt", "ge")
_UNARY = ("neg", "pos", "abs", "invert")
_METHODS = ("__getitem__", "sum", "mean", "min", "max", "std", "var", "prod", "dot", "cumsum")
_CONVERSIONS = ("int", "float", "complex", "index", "array")


def is_host_number(value: object) -> bool:
    """Whether the value is a host scalar, or exactly a NumPy array."""
    return is_host_scalar(value) or type(value) is np.ndarray


def type_key(number: Any) -> object:
    """Equal for host numbers that can share a column."""
    cls = type(number)
    return (number.dtype, number.shape) if cls is np.ndarray else cls


def value_key(number: Any) -> Hashable:
    """Equal for equal numbers of a column. It tells 0.0 from -0.0, and matches NaN with NaN."""
    return number if type(number) is int else np.asarray(number).tobytes()


def are_equal(numbers: Sequence[Any]) -> bool:
    first = value_key(numbers[0])
    return all(value_key(number) == first for number in numbers)


def _is_narrowed(number: Any) -> bool:
    """Whether this is a float or complex value to which JAX gives fewer bits than NumPy does."""
    dtype = np.result_type(number)
    return bool(dtype.kind in "fc" and jax.dtypes.canonicalize_dtype(dtype) != dtype)


def survives_tracing(number: Any) -> bool:
    """Whether JAX's dtype for a host value can hold it, up to a rounding that is harmless."""
    try:
        dtype = jax.dtypes.canonicalize_dtype(np.result_type(number))
        with np.errstate(all="ignore"):
            narrowed = np.array(number, dtype)
            if _is_narrowed(number) and np.any(np.spacing(abs(narrowed)) > _COARSEST_STEP):
                return False
            return bool(np.allclose(narrowed, number, 1e-6, 0, equal_nan=True))
    except (OverflowError, TypeError):
        return False


class HostColumn(NamedTuple):
    values: Sequence[Any]  # One for each part of the kind.
    varied_path: str | None  # The `vary=` int that the values were computed from, if any.


class _Entry(NamedTuple):
    column: HostColumn
    owner: "HostTracers"
    watcher: object  # It removes this entry when the tracer dies.


_entries: dict[int, _Entry] = {}
"""Keyed by the id of a tracer, since a tracer has no room for another attribute."""


def would_be_rounded(value: object) -> bool:
    """Whether this is the tracer of a host column that has more precision than JAX would use."""
    entry = _entries.get(id(value))
    return entry is not None and _is_narrowed(entry.column.values[0])


class HostTracers:
    """Makes the tracers of host columns for one trace of one kind, and hears what befalls them."""

    def __init__(self) -> None:
        self.index: Any = None  # During the trace, the tracer of a part's position in its kind.
        self.needed: HostColumn | None = None  # The last column whose values were asked for.
        self.refused: HostColumn | None = None  # The same, where the user's own code asked.
        self.has_rounded = False  # Whether JAX did in float32 what the loop does in float64.

    def note_need(self, column: HostColumn) -> None:
        self.needed = column
        if _is_user_asking():
            self.refused = column

    def column_of(self, value: object) -> HostColumn | None:
        entry = _entries.get(id(value))
        return entry.column if entry and entry.owner is self else None

    def tracer_for(self, column: HostColumn) -> Any:
        try:
            with np.errstate(all="ignore"):  # A number too large for JAX may never reach it.
                table = rows.from_host(column.values)
        except (OverflowError, TypeError):
            self.needed = column
            raise
        tracer = rows.gather(table, self.index)
        base: type = type(tracer)
        tracer.__class__ = _with_host_arithmetic(base)
        _entries[id(tracer)] = _Entry(column, self, forget_with(tracer, _entries))
        return tracer

    def compute(self, operation: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """The operation's result for every part, or NotImplemented if JAX must do it."""
        columns = list(filter(None, map(self.column_of, operands)))
        count = len(columns[0].values)
        arguments = [
            column.values if (column := self.column_of(operand)) else [operand] * count
            for operand in operands
        ]
        each_result = map(operation, *arguments)
        first = next(each_result)
        if np.size(first) * count > LARGEST_TABLE:
            self.has_rounded |= _is_narrowed(first)
            return NotImplemented
        results = [first, *each_result]
        if len(set(map(type_key, results))) > 1:  # A power of bases of either sign does this.
            raise TypeError("The result's type or shape differs from part to part.")
        if are_equal(results):
            return first
        varied_path = next((each.varied_path for each in columns if each.varied_path), None)
        return self.tracer_for(HostColumn(results, varied_path))


def _on_host(
    operation: Callable[..., Any], accepts: Callable[..., bool], in_jax: Callable[..., Any]
) -> Callable[..., Any]:
    """A tracer's method that tries `operation` on the host, if it `accepts` the other operands."""

    def method(tracer: Any, /, *others: Any, **options: Any) -> Any:
        entry = _entries[id(tracer)]
        owner = entry.owner
        plain = [other for other in others if owner.column_of(other) is None]
        of_other_calls = [other for other in plain if id(other) in _entries]
        if of_other_calls and any(map(would_be_rounded, (tracer, *of_other_calls))):
            # Calls are nested. The inner one hears of this first, and splits its kind.
            owner.needed = entry.column
            raise TypeError("These numbers differ between the parts of two nested calls.")
        if owner.index is not None and accepts(entry.column.values[0], *plain, *options.values()):
            result = owner.compute(functools.partial(operation, **options), (tracer, *others))
            if result is not NotImplemented:
                return result
        return in_jax(tracer, *others, **options)

    return method


def _are_host_numbers(*operands: Any) -> bool:
    return all(map(is_host_number, operands))


def _is_numpy_call(receiver: Any, *arguments: Any) -> bool:
    has_jax_array = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arguments))
    return type(receiver) is np.ndarray and not has_jax_array


def _noting_need(in_jax: Callable[..., Any]) -> Callable[..., Any]:
    def method(tracer: Any, /, *args: Any, **kwargs: Any) -> Any:
        entry = _entries[id(tracer)]
        entry.owner.note_need(entry.column)
        return in_jax(tracer, *args, **kwargs)

    return method


def _truth(tracer: Any) -> bool:
    """Answers `if part.n`, where all the parts would go the same way."""
    entry = _entries[id(tracer)]
    truths = list(map(bool, entry.column.values))
    if len(set(truths)) > 1:
        entry.owner.note_need(entry.column._replace(values=truths))
        raise TypeError("This condition differs from part to part.")
    return truths[0]


def _refuse_text(tracer: Any, /, *_: Any) -> str:
    raise TypeError("The text of this number differs from part to part.")


def _is_user_asking() -> bool:
    """Whether this module was called from outside JAX and sapwood, which expect tracers."""
    frame: types.FrameType | None = sys._getframe()
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_globals is not globals() and package not in _GO_BETWEENS:
            return package not in ("jax", "jaxlib", "sapwood")
        frame = frame.f_back
    return False


def _apparent_class(tracer: Any) -> type:
    """Makes the user's `isinstance(part.width, float)` true, as it is in the loop."""
    return type(_entries[id(tracer)].column.values[0] if _is_user_asking() else tracer)


@functools.cache
def _with_host_arithmetic(base: type) -> type:
    """A subclass of one of JAX's tracer classes. It adds no state, so a tracer can change to it."""

    def in_jax(name: str) -> Callable[..., Any]:
        if hasattr(base, name):
            return getattr(base, name)  # type: ignore[no-any-return]
        # Older tracers find their array methods through `__getattr__`.
        return lambda tracer, /, *args, **kwargs: tracer.__getattr__(name)(*args, **kwargs)

    def reflected(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda right, left: operation(left, right)

    def calling(name: str) -> Callable[..., Any]:
        return lambda array, /, *args, **kwargs: getattr(array, name)(*args, **kwargs)

    operators = {
        f"__{name}__": getattr(operator, f"__{name}__")
        for name in (*_BINARY, *_BITWISE, *_COMPARISONS, *_UNARY)
    }
    operators |= {
        f"__r{name}__": reflected(operators[f"__{name}__"]) for name in _BINARY + _BITWISE
    }
    operators["__round__"] = round
    members: dict[str, Any] = {"__slots__": (), "__class__": property(_apparent_class)}
    members["__bool__"] = _truth
    members |= {n: _on_host(op, _are_host_numbers, in_jax(n)) for n, op in operators.items()}
    members |= {name: _on_host(calling(name), _is_numpy_call, in_jax(name)) for name in _METHODS}
    members |= {f"__{name}__": _noting_need(in_jax(f"__{name}__")) for name in _CONVERSIONS}
    # A key such as f"band{part.n}" would otherwise be made from the tracer's description.
    members |= dict.fromkeys(("__str__", "__format__"), _noting_need(_refuse_text))
    return type(base)(base.__name__, (base,), members)
