"""`diff`: how two trees differ, as far as `jit` can tell.

It walks both trees side by side, and compares what JAX keys compiled code on: structure, static
values, and each leaf's type. For the tools that take several trees of one structure,
`leaves_by_name` pairs their leaves by the same walk, and `structural_summary` words the refusal.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from sapwood._backend import CHILD, core
from sapwood._compat import equal_aux
from sapwood._errors import brief, type_name
from sapwood._paths.cursor import Cursor
from sapwood._rules import leaves, static_keys
from sapwood._rules.diagnosis import show
from sapwood._stored import stable


@stable("Difference")
@dataclasses.dataclass(frozen=True, repr=False)
class Difference:
    """One reason for `jit` to compile again. `left` and `right` describe the two sides."""

    path: str
    kind: str
    left: str
    right: str

    def __repr__(self) -> str:
        return f"{self.path or 'the root'}: {self.kind} differs: {self.left} vs {self.right}"


def _sides(first: Any, second: Any) -> tuple[str, str]:
    """Two descriptions that differ, however alike the values print."""
    for describe in (show, brief, lambda value: f"{brief(value)} ({type_name(value)})"):
        if describe(first) != describe(second):
            return describe(first), describe(second)
    return brief(first), "another, unequal one"


def _meaning_sides(first: Any, second: Any) -> tuple[str, str]:
    left, right = (m.words if (m := leaves.meaning_of(x)) else "none" for x in (first, second))
    return left, right if left != right else "another"


def _placement(leaf: Any) -> Any:
    is_placed = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return leaf.sharding if is_placed and getattr(leaf, "committed", False) else None


def _leaf_differences(a: Cursor, b: Cursor) -> Iterator[Difference]:
    if not leaves.mean_the_same(a.value, b.value):  # `jit` cannot tell, but the user must know.
        yield Difference(a.path, "unit or mask", *_meaning_sides(a.value, b.value))
        return
    left, right = leaves.jax_type(a.value), leaves.jax_type(b.value)
    if left is None or right is None:
        if type(a.value) is not type(b.value) or left is not right:
            yield Difference(a.path, "type", *_sides(a.value, b.value))
        return
    for name in ("shape", "dtype", "weak_type"):
        if (one := getattr(left, name, None)) != (other := getattr(right, name, None)):
            yield Difference(a.path, name.replace("_", " "), str(one), str(other))
    placed = _placement(a.value), _placement(b.value)
    if placed[0] != placed[1]:
        yield Difference(a.path, "sharding", *(str(each or "uncommitted") for each in placed))


def _node_type(cursor: Cursor) -> str:
    if cursor.inner is None:
        return f"a leaf ({show(cursor.value)})"
    return "None" if cursor.value is None else type_name(cursor.value)


def _names(names: Iterable[Any]) -> str:
    return ", ".join(map(str, names))


def _node_differences(a: Cursor, b: Cursor) -> Iterator[Difference]:
    """What differs in two nodes of one class, apart from their children's contents."""
    left, right = ({cursor.step.name: cursor for cursor in side.inner or ()} for side in (a, b))
    if isinstance(a.value, tuple | list) and len(left) != len(right):
        yield Difference(a.path, "length", str(len(left)), str(len(right)))
        return
    for name, cursor in (left | right).items():
        if name not in left or name not in right:
            sides = (show(side[name].value) if name in side else "absent" for side in (left, right))
            yield Difference(cursor.path, "attribute set", *sides)
    shared, reordered = [n for n in left if n in right], [n for n in right if n in left]
    if shared != reordered:
        yield Difference(a.path, "attribute order", _names(shared), _names(reordered))
    is_same = static_keys.same_static if a.is_registered else equal_aux
    for one, other in ((left[name], right[name]) for name in shared):
        if one.is_static != other.is_static:
            yield Difference(one.path, "role", _role(one), _role(other))
        elif one.is_static and one.value is not other.value and not is_same(one.value, other.value):
            yield Difference(one.path, "static value", *_sides(one.value, other.value))


def _role(cursor: Cursor) -> str:
    return f"{'static' if cursor.is_static else 'traced'} {show(cursor.value)}"


def _aux_sides(a: Cursor, b: Cursor) -> tuple[str, str]:
    if not a.is_registered:
        return _sides(a.aux, b.aux)
    return _sides(*([value for value in p.aux.values if value is not CHILD] for p in (a, b)))


def _side_by_side(first: Cursor, second: Cursor) -> Iterator[tuple[Cursor, Cursor, bool]]:
    """Each traced place that both trees have, in the order of the first.

    With it comes whether JAX takes the two for the same node, apart from what is below them.
    """
    pending = [(first, second)]
    while pending:
        a, b = pending.pop()
        left, right = a.inner, b.inner
        if left is None or right is None or type(a.value) is not type(b.value):
            yield a, b, False
        elif len(left) == len(right) and equal_aux(a.aux, b.aux):
            yield a, b, True
            pending += zip(reversed(a.children), reversed(b.children), strict=True)
        else:
            yield a, b, False
            named = ((one, b.named(one.step.name)) for one in reversed(a.children))
            pending += ((one, other) for one, other in named if other and not other.is_static)


def _differences(first: Any, second: Any, compare_leaves: bool) -> Iterator[Difference]:
    for a, b, is_same in _side_by_side(Cursor(first), Cursor(second)):
        if a.inner is None and b.inner is None:
            yield from _leaf_differences(a, b) if compare_leaves else ()
        elif type(a.value) is not type(b.value):
            left, right = _node_type(a), _node_type(b)
            again = " (another class of that name: was it defined twice?)" if left == right else ""
            yield Difference(a.path, "class", left, right + again)
        elif not is_same:
            found = list(_node_differences(a, b))
            yield from found or [Difference(a.path, "static data", *_aux_sides(a, b))]
        elif isinstance(a.value, dict) and list(a.value) != list(b.value) and a.keeps_order:
            yield Difference(a.path, "key order", _names(a.value), _names(b.value))


def _is_only_reordered(a: Cursor, b: Cursor) -> bool:
    """Whether these are instances of one class that differ only in the order of attributes."""
    if not a.is_registered or type(a.value) is not type(b.value):
        return False
    layout, values = a.aux.layout, dict(zip(b.aux.layout.names, b.aux.values, strict=True))
    if values.keys() != set(layout.names):
        return False
    return core.make_aux(layout, tuple(values[name] for name in layout.names)) is a.aux


def leaves_by_name(model: Cursor, tree: Any) -> list[Any] | None:
    """The leaves of `tree` in the order of `model`'s; None if more than attribute order differs.

    Two instances whose constructor took another branch may store the same attributes in two
    orders, which JAX takes for two structures.
    """
    found = []
    for a, b, is_same in _side_by_side(model, Cursor(tree)):
        if a.inner is None and b.inner is None:
            found.append(b.value)
        elif not (is_same or _is_only_reordered(a, b)):
            return None
    return found


def structural_summary(first: Any, second: Any) -> str:
    """The first few differences of structure, a line each."""
    lines = [f"\n  {each}" for each in _differences(first, second, compare_leaves=False)]
    return "".join(lines[:5]) + (f"\n  and {len(lines) - 5} more" if len(lines) > 5 else "")


def diff(a: Any, b: Any) -> list[Difference]:
    """Every reason why `jit` would not reuse for `b` the code that it compiled for `a`.

    Each item prints as one line, and has the strings `path`, `kind`, `left` and `right`. The
    values of leaves are not compared, and no device array is read. A difference of unit or mask
    is listed too, although `jit` would pass over it.

    Examples:
        >>> sw.diff({"psf": np.ones(3), "sky": 0.1}, {"psf": np.ones(5), "sky": 0.2})
        [psf: shape differs: (3,) vs (5,)]
    """
    return list(_differences(a, b, compare_leaves=True))
