"""Paths that go on into a leaf, such as `weights[2]`, `image[0, 1]` and `z.real`.

`Parameters` names each number of an array in this way, and `read_ending` reads such a name.
`search` finds what a pattern means by it, and an `Element` reads or replaces those numbers.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._errors import LeafError, StructureError, first_line
from sapwood._paths import patterns
from sapwood._paths.cursor import Cursor
from sapwood._paths.patterns import Selector
from sapwood._rules import leaves
from sapwood._rules.diagnosis import show
from sapwood._rules.leaves import is_numeric, is_plain_data
from sapwood._steps import Name, bare

HALVES = ("real", "imag")
_WIDENING = (np.integer, np.floating, np.complexfloating)

_Key = tuple[int | slice, ...]


class Element(NamedTuple):
    """Some of the numbers of one leaf."""

    cursor: Cursor
    key: _Key  # This is a NumPy index.
    half: str | None  # This is one of HALVES, or None for the whole of each number.
    way: tuple[Selector, ...]  # These steps of the pattern led to the leaf.

    @property
    def path(self) -> str:
        return name_of(self.cursor.path, self.key, self.half)

    @property
    def value(self) -> Any:
        numbers = self.cursor.value[self.key] if self.key else self.cursor.value
        return getattr(numbers, self.half) if self.half else numbers

    def leaf_with(self, value: Any) -> Any:
        """A copy of the leaf with these numbers replaced. Its dtype widens rather than truncate."""
        leaf = self.cursor.value
        is_on_device = isinstance(leaf, jax.Array) or isinstance(value, _compat.Tracer)
        value = self._vetted(value, keeps_meaning=leaves.is_array_subclass(leaf))
        if is_on_device:
            leaves.require_bare(leaf, self.cursor.label, "JAX")
        new: Any = jnp.asarray(leaf) if is_on_device else np.array(leaf, subok=True)
        try:
            return self._written(new, value)
        except (TypeError, ValueError, OverflowError) as error:
            raise LeafError(
                f"Cannot put {show(value)} at {self.path}, in {show(leaf)} ({first_line(error)}). "
                f"Convert the value, or replace the whole of {self.cursor.label}."
            ) from error

    def _written(self, new: Any, value: Any) -> Any:
        leaf, is_on_host = self.cursor.value, isinstance(new, np.ndarray)
        if _rank(value) > _rank(new):
            new = new.astype((np if is_on_host else jnp).result_type(new, value))
        if jnp.issubdtype(new.dtype, np.integer):
            _require_in_range(value, new.dtype)
        numbers = getattr(new, self.half) if self.half else new
        if is_on_host:
            numbers[self.key] = value
            return new if isinstance(leaf, np.ndarray) else type(leaf)(new)
        # NumPy rounds a double to the array's precision by itself, but JAX must be told to.
        numbers = numbers.at[self.key].set(jnp.asarray(value, numbers.dtype))
        if not self.half:
            return numbers
        halves = (numbers, new.imag) if self.half == "real" else (new.real, numbers)
        return jax.lax.complex(*halves)

    def _vetted(self, given: Any, keeps_meaning: bool) -> Any:
        value = np.asarray(given) if isinstance(given, tuple | list) else given
        is_number = is_numeric(value) and getattr(value, "dtype", np.dtype(int)).kind not in "OSU"
        if not is_number or (self.half and np.iscomplexobj(value)):
            raise LeafError(f"Cannot put {show(given)} at {self.path}. Give it a number that fits.")
        if not keeps_meaning:
            leaves.require_bare(value, f"The value for {self.path}", self.cursor.label)
        axes = itertools.zip_longest(np.shape(self.cursor.value), self.key)
        shape = tuple(size for size, index in axes if not isinstance(index, int))
        if np.shape(value) not in (shape[n:] for n in range(len(shape) + 1)):
            raise StructureError(
                f"{self.path} has the shape {shape}, but its new value has {np.shape(value)}. "
                f"To change the shape, replace the whole of {self.cursor.label}."
            )
        return value


def name_of(path: str, key: Sequence[Any], half: str | None = None) -> str:
    """The name of some numbers of the leaf at `path`."""
    if len(key):
        path += f"[{', '.join('*' if isinstance(n, slice) else str(n) for n in key)}]"
    return f"{path}.{half}".removeprefix(".") if half else path


def _rank(value: Any) -> int:
    dtype = getattr(value, "dtype", type(value))
    return max((n for n, kind in enumerate(_WIDENING) if jnp.issubdtype(dtype, kind)), default=-1)


def _require_in_range(value: Any, dtype: Any) -> None:
    """NumPy and JAX both wrap an array of integers that is too wide, so that 300 becomes 44."""
    limits = jnp.iinfo(dtype)  # type: ignore[no-untyped-call]
    if isinstance(value, _compat.Tracer):
        if not np.can_cast(value.dtype, dtype):
            raise OverflowError(f"a traced {value.dtype} may not fit in {dtype}")
    elif any(not limits.min <= n <= limits.max for n in np.ravel(value).tolist()):
        raise OverflowError(f"{dtype} holds {limits.min} to {limits.max}")


def read_ending(names: Sequence[Name]) -> tuple[_Key, str | None] | None:
    """The index and the half that the last steps of a path spell, if they spell any."""
    half = next((each for each in HALVES if each in names), None)
    words = [word.strip() for name in names if name != half for word in bare(name).split(",")]
    try:
        key = tuple(slice(None) if word == "*" else int(word) for word in words)
    except ValueError:
        return None
    return (key, half) if names.count(half) < 2 else None


def is_within(key: _Key, shape: tuple[int, ...]) -> bool:
    pairs = zip(key, shape, strict=False)
    return len(key) <= len(shape) and all(isinstance(n, slice) or -s <= n < s for n, s in pairs)


def _fits(cursor: Cursor, key: _Key, half: str | None) -> bool:
    value = cursor.value
    if cursor.is_static or not is_plain_data(value) or (half and not np.iscomplexobj(value)):
        return False
    return is_within(key, np.shape(value))


def search(root: Cursor, selectors: tuple[Selector, ...]) -> tuple[list[Cursor], list[Element]]:
    """The places that match, and the elements.

    `*.centre[0]` means the same whether a centre is a tuple or an array. Bare wildcards go into an
    array only if they would otherwise match nothing.
    """
    places, elements = patterns.search(root, selectors), []
    names = [each.names[0] if each.names else each.glob for each in selectors]
    for count in reversed(range(len(selectors))):
        if (ending := read_ending(names[count:])) is None:
            break
        if not places or any(selector.names for selector in selectors[count:]):
            way = selectors[:count]
            leaves = (cursor for cursor in patterns.search(root, way) if _fits(cursor, *ending))
            elements += [Element(cursor, *ending, way) for cursor in leaves]
    return places, elements


def in_leaf_order(root: Cursor, found: list[Cursor | Element]) -> list[Cursor | Element]:
    """Matches of several sorts, in order. One in a derived value goes where its owner is."""
    if len(found) < 2:
        return found
    position = {cursor: count for count, cursor in enumerate(root.walk())}

    def position_of(match: Cursor | Element) -> int:
        cursor = match if isinstance(match, Cursor) else match.cursor
        return next(position[each] for each in cursor.lineage() if each in position)

    return sorted(found, key=position_of)


def find(root: Cursor, pattern: object) -> tuple[list[Cursor], list[Element]]:
    """As `search`, but it is an error if nothing matches."""
    places, elements = search(root, patterns.parse(pattern))
    if not places and not elements:
        raise patterns.no_match(root, pattern)
    return places, elements
