"""`diff`: how two trees differ, as far as `jit` can tell.

It walks both trees side by side, and compares what JAX keys compiled code on: structure, static
values, and each leaf's type. `structural_summary` gives other errors the same wording.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from sapwood._backend import CHILD
from sapwood._compat import equal_aux
from sapwood._errors import brief, type_name
from sapwood._paths.cursor import Cursor
from sapwood._rules import leaves, meanings, static_keys
from sapwood._rules.wording import show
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
    left, right = (m.words if (m := meanings.meaning_of(x)) else "none" for x in (first, second))
    return left, right if left != right else "another"


def _placement(leaf: Any) -> Any:
    is_placed = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return leaf.sharding if is_placed and getattr(leaf, "committed", False) else None


def _leaf_differences(a: Cursor, b: Cursor) -> Iterator[Difference]:
    if not meanings.are_alike(a.value, b.value):  # `jit` cannot tell, but the user must know.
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


def _node_differences(a: Cursor, b: Cursor) -> Iterator[Difference]:
    """What differs in two nodes of one class, apart from their children's contents."""
    left, right = ({cursor.step.name: cursor for cursor in side.inner or ()} for side in (a, b))
    if isinstance(a.value, tuple | list) and len(left) != len(right):
        yield Difference(a.path, "length", str(len(left)), str(len(right)))
        return
    if list(left) != list(right) and not (type(a.value) is dict and equal_aux(a.aux, b.aux)):
        for name in {**left, **right}:
            if name not in left or name not in right:
                sides = (show(s[name].value) if name in s else "absent" for s in (left, right))
                yield Difference((left | right)[name].path, "attribute set", *sides)
        orders = [n for n in left if n in right], [n for n in right if n in left]
        if orders[0] != orders[1]:
            yield Difference(a.path, "attribute order", *(", ".join(map(str, o)) for o in orders))
    if (
        isinstance(a.value, dict)
        and left.keys() == right.keys()
        and a.keeps_order
        and list(a.value) != list(b.value)
        and equal_aux(a.aux, b.aux)
    ):
        yield Difference(a.path, "key order", *(", ".join(map(str, each.value)) for each in (a, b)))
    if equal_aux(a.aux, b.aux):
        return
    for name, one in left.items():
        other = right.get(name, one)
        if one.is_static != other.is_static:
            sides = (
                f"{'static' if p.is_static else 'traced'} {show(p.value)}" for p in (one, other)
            )
            yield Difference(one.path, "role", *sides)
        elif one.is_static and not _same_static(a, one.value, other.value):
            yield Difference(one.path, "static value", *_sides(one.value, other.value))


def _same_static(owner: Cursor, first: Any, second: Any) -> bool:
    return first is second or (static_keys.same_static if owner.is_registered else equal_aux)(
        first, second
    )


def _aux_sides(a: Cursor, b: Cursor) -> tuple[str, str]:
    if not a.is_registered:
        return _sides(a.aux, b.aux)
    return _sides(*([value for value in p.aux.values if value is not CHILD] for p in (a, b)))


def _differences(first: Any, second: Any, compare_leaves: bool) -> Iterator[Difference]:
    pending = [(Cursor(first), Cursor(second))]
    while pending:
        a, b = pending.pop()
        if a.inner is None and b.inner is None:
            yield from _leaf_differences(a, b) if compare_leaves else ()
        elif type(a.value) is not type(b.value):
            left, right = _node_type(a), _node_type(b)
            again = " (another class of that name: was it defined twice?)" if left == right else ""
            yield Difference(a.path, "class", left, right + again)
        else:
            here = list(_node_differences(a, b))
            if not here and not equal_aux(a.aux, b.aux):
                here = [Difference(a.path, "static data", *_aux_sides(a, b))]
            yield from here
            if here:
                pairs = [(cursor, b.named(cursor.step.name)) for cursor in a.children]
            else:
                pairs = list(zip(a.children, b.children, strict=True))
            pending += [
                (one, other) for one, other in reversed(pairs) if other and not other.is_static
            ]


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
