"""`paths`, `get`, `update` and `annotate`."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax

from sapwood import _compat
from sapwood._address import patterns
from sapwood._address.parts import Part
from sapwood._backend import core, values
from sapwood._backend.interface import CHILD, Found, Rule, is_child
from sapwood._errors import PathError, listing

_Tree = TypeVar("_Tree")


def paths(tree: Any, pattern: str = "**") -> list[str]:
    """The paths of the leaves that `pattern` covers, in leaf order."""
    found = patterns.find_traced(Part(tree), pattern)
    return [leaf.path for part in found for leaf in part.leaves()]


def get(tree: Any, path: str) -> Any:
    """The leaf, subtree or static value at `path`, which must match exactly one."""
    found = patterns.find(Part(tree), path)
    if len(found) > 1:
        raise PathError(
            f"{path!r} matches {len(found)} parts: {listing(part.path for part in found)}. "
            "Name one, or loop over sapwood.paths(tree, pattern)."
        )
    return found[0].value


def annotate(tree: Any, values: Mapping[str, Any], default: Any = None) -> Any:
    """A tree of the same structure, with a value of your choice at each leaf.

    Use it for `in_axes`, Optax masks and labels, shardings and tangents.

    Args:
        tree: Any pytree.
        values: For each pattern, what the leaves under it get. Later patterns win.
        default: What the other leaves get.
    """
    root = Part(tree)
    chosen = dict.fromkeys(root.leaves(), default)
    for pattern, value in patterns.entries(values, "annotate"):
        for part in patterns.find_traced(root, pattern):
            chosen.update(dict.fromkeys(part.leaves(), value))
    return _compat.structure(tree).unflatten(list(chosen.values()))


def update(tree: _Tree, changes: Mapping[str, Any]) -> _Tree:
    """A new tree with some parts replaced. No constructor runs, and `tree` is left as it is.

    A pattern that ends in a name replaces that leaf, subtree, `None` or static value. One that
    ends in `**`, or in `*` with a leaf for its value, replaces the leaves below. Patterns apply in
    order. Parts that hold no change are shared with `tree`.
    """
    root = Part(tree)
    edit = _Edit()
    for pattern, value in patterns.entries(changes, "update"):
        found = patterns.find(root, pattern)
        last = patterns.parse(pattern)[-1:]
        is_leaf = not _compat.is_node(value) and not values.Newcomers.can_register(type(value))
        if last == (patterns.ANY_STEPS,) or (last == (patterns.ANY_STEP,) and is_leaf):
            found = [
                each for part in found for each in ([part] if part.is_static else part.leaves())
            ]
        for part in found:
            edit.replace(part, value)
    if not edit.replaced and root.inner is not None:
        edit.opened.add(root)
    return edit.result(root)  # type: ignore[no-any-return]


class _Edit:
    def __init__(self) -> None:
        self.replaced: set[Part] = set()
        self.opened: set[Part] = set()  # those with a change somewhere below

    def replace(self, part: Part, value: Any) -> None:
        self.replaced.add(part)
        owner = next((p for p in part.lineage() if p is not part and p.is_ours), None)
        if owner is not None and not part.is_static and max(owner.aux.layout.rules) >= Rule.DYNAMIC:
            # Through unflatten, a part of a new class would be taken for a placeholder.
            values.scan(value, True)
        part.hold(value)
        self.opened.update(part.lineage())
        self.opened.remove(part)

    def result(self, part: Part) -> Any:
        if part not in self.opened:
            return part.value
        inner = part.inner or []
        new = list(map(self.result, inner))
        if part.is_ours:
            return self.our_node(part, inner, new)
        flat = _compat.flatten_one_level(part.value)
        count = len(tuple(flat[0])) if flat else 0
        node = part.with_children(new[:count])
        for each, value in zip(inner[count:], new[count:], strict=True):
            object.__setattr__(node, str(each.step.name), value)
        return node

    def our_node(self, part: Part, inner: list[Part], new: list[Any]) -> Any:
        layout = part.aux.layout
        marked, children = [], []
        for each, rule, old, value in zip(inner, layout.rules, part.aux.values, new, strict=True):
            traced = old is CHILD
            if rule >= Rule.BY_VALUE and (each in self.replaced or each in self.opened):
                traced = _is_traced_now(rule, old, value, each in self.replaced)
            marked.append(CHILD if traced else value)
            children += [value] * traced
        return core.unflatten(core.make_aux(layout, tuple(marked)), children)


def _is_traced_now(rule: Rule, old: Any, new: Any, is_replaced: bool) -> bool:
    """The split of a plain instance's changed attribute."""
    if old is CHILD:
        # A parameter that is given an int stays one: its gradient must not vanish unnoticed.
        found = values.scan(new, False)
        return not is_replaced or found == Found.INT or is_child(rule, found)
    if is_child(rule, values.scan(old, False)):  # pinned, and it stays so for as long as it can
        return any(map(values.is_array, jax.tree.leaves(new)))
    return is_child(rule, values.scan(new, True))
