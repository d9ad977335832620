"""How two trees differ, as far as `jit` can tell."""

import dataclasses
import enum
import types
from collections.abc import Iterator
from typing import Any

import jax

from sapwood._address.parts import Part
from sapwood._backend import statics, values
from sapwood._backend.interface import CHILD
from sapwood._errors import brief, listing, type_name


@dataclasses.dataclass(frozen=True, repr=False)
class Difference:
    """One reason for `jit` to compile again. `left` and `right` describe the two sides."""

    path: str
    kind: str
    left: str
    right: str

    def __repr__(self) -> str:
        return f"{self.path or 'the root'}: {self.kind} differs: {self.left} vs {self.right}"


def show(value: Any, depth: int = 0) -> str:
    """A value in a few words. Never calls a `repr` that might read an array."""
    if type(value) in values.ATOMS or values.is_number(value) or isinstance(value, enum.Enum):
        return brief(value)
    if isinstance(value, type | types.FunctionType):
        return value.__qualname__
    if values.is_array(value):
        return f"{value.dtype}{list(value.shape)}"
    if type(value) in (tuple, list, set, frozenset) and depth < 3:
        ends = "()" if type(value) is tuple else "[]" if type(value) is list else "{}"
        return ends[0] + listing(show(item, depth + 1) for item in value) + ends[1]
    if type(value) is dict and depth < 3:
        return "{" + listing(f"{brief(k)}: {show(v, depth + 1)}" for k, v in value.items()) + "}"
    return f"<{type_name(value)}>" if type(value).__module__ != "numpy.dtypes" else str(value)


def _sides(first: Any, second: Any) -> tuple[str, str]:
    """Two descriptions that differ, however alike the values print."""
    for describe in (show, brief, lambda value: f"{brief(value)} ({type_name(value)})"):
        if describe(first) != describe(second):
            return describe(first), describe(second)
    return brief(first), "another, unequal one"


def abstract(leaf: Any) -> Any:
    """The shape, dtype and weak type that JAX gives a leaf; None if it is no JAX type."""
    try:
        return jax.typeof(leaf)
    except (TypeError, OverflowError, ValueError):
        return leaf if isinstance(leaf, jax.ShapeDtypeStruct) else None


def _placement(leaf: Any) -> Any:
    is_placed = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return leaf.sharding if is_placed and getattr(leaf, "committed", False) else None


def _leaf_differences(a: Part, b: Part) -> Iterator[Difference]:
    left, right = abstract(a.value), abstract(b.value)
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


def _kind(part: Part) -> str:
    if part.inner is None:
        return f"a leaf ({show(part.value)})"
    return "None" if part.value is None else type_name(part.value)


def _same_aux(a: Part, b: Part) -> bool:
    try:
        return a.aux is b.aux or bool(a.aux == b.aux)
    except (TypeError, ValueError):  # arrays
        return False


def _node_differences(a: Part, b: Part) -> Iterator[Difference]:
    """What differs in two nodes of one class, apart from their children's contents."""
    left, right = ({part.step.name: part for part in side.inner or ()} for side in (a, b))
    if isinstance(a.value, tuple | list) and len(left) != len(right):
        yield Difference(a.path, "length", str(len(left)), str(len(right)))
        return
    if list(left) != list(right) and not (type(a.value) is dict and _same_aux(a, b)):
        for name in {**left, **right}:
            if name not in left or name not in right:
                sides = (show(s[name].value) if name in s else "absent" for s in (left, right))
                yield Difference((left | right)[name].path, "attribute set", *sides)
        orders = [n for n in left if n in right], [n for n in right if n in left]
        if orders[0] != orders[1]:
            yield Difference(a.path, "attribute order", *(", ".join(map(str, o)) for o in orders))
    if _same_aux(a, b):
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


def _same_static(owner: Part, first: Any, second: Any) -> bool:
    if owner.is_ours:
        return first is second or statics.same_static(first, second)
    try:
        return first is second or bool(first == second)
    except (TypeError, ValueError):
        return False


def _aux_sides(a: Part, b: Part) -> tuple[str, str]:
    if not a.is_ours:
        return _sides(a.aux, b.aux)
    return _sides(*([value for value in p.aux.values if value is not CHILD] for p in (a, b)))


def differences(first: Any, second: Any, compare_leaves: bool) -> Iterator[Difference]:
    pending = [(Part(first), Part(second))]
    while pending:
        a, b = pending.pop()
        if a.inner is None and b.inner is None:
            yield from _leaf_differences(a, b) if compare_leaves else ()
        elif type(a.value) is not type(b.value):
            left, right = _kind(a), _kind(b)
            again = " (another class of that name: was it defined twice?)" if left == right else ""
            yield Difference(a.path, "class", left, right + again)
        else:
            found = list(_node_differences(a, b))
            if not found and not _same_aux(a, b):
                found = [Difference(a.path, "static data", *_aux_sides(a, b))]
            yield from found
            if found:
                pairs = [(part, b.named(part.step.name)) for part in a.children]
            else:
                pairs = list(zip(a.children, b.children, strict=True))
            pending += [
                (one, other) for one, other in reversed(pairs) if other and not other.is_static
            ]


def structural_summary(first: Any, second: Any) -> str:
    """The first few differences of structure, a line each."""
    found = [f"\n  {each}" for each in differences(first, second, compare_leaves=False)]
    return "".join(found[:5]) + (f"\n  and {len(found) - 5} more" if len(found) > 5 else "")
