"""Says where two values differ, such as an attribute and what a replay has made in its place.

It goes by contents, through containers, parts, closures and other libraries' objects, since a
replay makes all of those anew.
"""

import contextlib
import enum
import types
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, Final

import numpy as np

from sapwood._replay.running import Path, Run, is_empty, is_tracer
from sapwood._rules import classes, contents, introspection, leaves

ABSENT: Final[Any] = object()
_DEEPEST = 16
_OBJECTS = np.dtype(object)


class Kind(enum.Enum):
    NUMBERS = enum.auto()  # Floats differ, or the entries of arrays of one shape.
    WHOLE = enum.auto()  # Ints or bools differ.
    FORM = enum.auto()  # A type, a length, a shape or a text differs.
    OWNER = enum.auto()  # Each value leads back to its own instance here. That is no difference.


def _as_array(value: Any) -> np.ndarray[Any, Any] | None:
    try:
        array = leaves.host_array(value)
    except (TypeError, ValueError):
        return None
    return None if array.dtype.hasobject else array


class Comparison:
    """`owners` are the two instances that hold the values.

    Floats may differ by `digits`, a power of the coarser dtype's epsilon or of `epsilon`, in
    proportion to the largest in their array. With None they must be equal.
    """

    def __init__(
        self,
        owners: tuple[Any, Any] = (ABSENT, ABSENT),
        digits: float | None = None,
        epsilon: float = 0.0,
    ) -> None:
        self._owners, self._digits, self._epsilon = owners, digits, epsilon
        self._seen: dict[tuple[int, int], Any] = {}

    def differences(self, first: Any, second: Any) -> dict[Path, Kind]:
        self._seen = {}
        return dict(self._walk(first, second, ()))

    def same_entries(self, one: Any, other: Any, least_scale: float = 0.0) -> Any:
        """For each entry of two NumPy arrays of one shape, whether it is the same in both."""
        with np.errstate(all="ignore"):
            is_same = (one == other) | ((one != one) & (other != other))
            if not self._digits or is_same.all():
                return is_same
            if inexact := [each.dtype for each in (one, other) if leaves.has_inexact_dtype(each)]:
                one, other = one.astype(complex), other.astype(complex)
                scale = np.max(abs(one), initial=least_scale, where=np.isfinite(one))
                rounding = max(self._epsilon, *map(leaves.epsilon, inexact)) ** self._digits
                is_same = is_same | (abs(one - other) <= rounding * scale)
        return is_same

    def agrees(self, first: Any, second: Any, ignored: Container[Path] = ()) -> bool:
        if first is second or (type(first) is type(second) is float and first == second):
            return True
        self._seen = {}
        found = self._walk(first, second, ())
        return all(kind is Kind.OWNER or path in ignored for path, kind in found)

    def _walk(self, first: Any, second: Any, path: Path) -> Iterator[tuple[Path, Kind]]:
        if first is second or len(path) > _DEEPEST:
            return
        if type(first) is type(second) is float and (first == second or not self._digits):
            if first != second and not (first != first and second != second):
                yield path, Kind.NUMBERS
        elif first is self._owners[0] and second is self._owners[1]:
            yield path, Kind.OWNER
        elif isinstance(first, int) and isinstance(second, int):
            if first != second:
                yield path, Kind.WHOLE
        elif _is_numbers(first) or _is_numbers(second):
            if kind := self._numbers(first, second):
                yield path, kind
        elif (id(first), id(second)) not in self._seen:
            self._seen[id(first), id(second)] = first, second
            pairs = _paired_contents(first, second)
            if pairs is None:
                yield path, Kind.FORM
            for key, one, other in pairs or ():
                yield from self._walk(one, other, (*path, key))

    def _numbers(self, first: Any, second: Any) -> Kind | None:
        is_plain = type(first) is type(second) is np.ndarray and first.dtype == second.dtype
        if is_plain and first.shape == second.shape and first.tobytes() == second.tobytes():
            return None  # This is the usual case in a proof, and needs none of the lookups below.
        if is_tracer(first) or is_tracer(second):
            return None if np.shape(first) == np.shape(second) else Kind.FORM  # No more is known.
        one, other = _as_array(first), _as_array(second)
        if one is None or other is None or one.shape != other.shape:
            return Kind.FORM
        if not leaves.mean_the_same(first, second):
            return Kind.FORM
        inexact = [each.dtype for each in (one, other) if leaves.has_inexact_dtype(each)]
        if not inexact or {one.dtype.kind, other.dtype.kind} & {*"SUMm"}:
            kind = Kind.NUMBERS if one.ndim else Kind.WHOLE
            return None if np.array_equal(one, other) else kind
        is_same = self.same_entries(one, other)
        return None if is_same.all() else Kind.NUMBERS


def is_stored_as_given(given: Any, made: Any) -> bool:
    """A conversion that changes no number, such as `float` or `np.asarray`, does not count."""
    is_one_bool = isinstance(given, bool) != isinstance(made, bool) and leaves.is_scalar(made)
    return not is_one_bool and Comparison(digits=0.9).agrees(given, made)


def differing(
    first: Run,
    second: Run,
    names: Iterable[Any],
    noise: Mapping[Any, Container[Path]],
    digits: float | None = None,
    epsilon: float = 0.0,
) -> list[Any]:
    """Those of the attributes in which two instances differ, at other places than `noise` has."""
    agrees = Comparison((first.scratch, second.scratch), digits, epsilon).agrees
    pairs = {name: (first.made.get(name, ABSENT), second.made.get(name, ABSENT)) for name in names}
    return [name for name, pair in pairs.items() if not agrees(*pair, noise.get(name, ()))]


def _is_numbers(value: Any) -> bool:
    return leaves.is_numeric(value) and getattr(value, "dtype", None) != _OBJECTS


def _paired_contents(first: Any, second: Any) -> list[tuple[Any, Any, Any]] | None:
    """The values that stand in the same places in the two, or None if their forms differ."""
    is_sequence = all(isinstance(each, tuple | list) for each in (first, second))
    if type(first) is not type(second) and not is_sequence:
        return None
    if type(first) in leaves.ATOMS or isinstance(first, type | types.ModuleType | enum.Enum):
        return [] if first == second else None
    if (fingerprint := introspection.fingerprint(first)) is not None:
        return [] if fingerprint == introspection.fingerprint(second) else None
    if isinstance(first, types.FunctionType) and first.__code__ != second.__code__:
        return None
    items = _unnamed_contents(first), _unnamed_contents(second)
    if len(items[0]) != len(items[1]):
        return None
    pairs = [(index, *pair) for index, pair in enumerate(zip(*items, strict=True))]
    if contents.is_container(first):
        return pairs
    one, other = map(introspection.uncached_attributes, (first, second))
    rules = classes.rules_for(first) if type(first) in classes.registered else None
    for name in one | other:
        values = one.get(name, ABSENT), other.get(name, ABSENT)
        # What is private or derived may be filled only when it is first needed.
        is_unfilled = any(value is ABSENT or is_empty(value) for value in values)
        is_lazy = str(name).startswith("_") or (rules and name in rules.derived)
        is_transient = rules and rules.is_dropped(name) and name not in rules.derived
        if not (is_transient or (is_lazy and is_unfilled)):
            pairs.append((name, *values))
    return pairs


def _unnamed_contents(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, dict):
        return [*value.values(), *value]
    if isinstance(value, set | frozenset):  # Other members have no order that two runs share.
        return [len(value), *sorted(repr(item) for item in value if type(item) in leaves.ATOMS)]
    if isinstance(value, np.ndarray):
        return [value.shape, *value.flat]
    captured = list(contents.captured_by(value))
    if captured or not introspection.has_c_state(type(value)):
        return captured
    with contextlib.suppress(Exception):  # What cannot be pickled, such as a lock, shows nothing.
        _, *state = value.__reduce_ex__(2)
        return [list(each) if isinstance(each, Iterator) else each for each in state]
    return []
