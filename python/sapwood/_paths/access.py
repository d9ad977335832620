"""`paths`, `get`, `annotate` and `update`: the public ways to read and change a tree by path.

Each finds its cursors through `patterns`. `update` then rebuilds only the nodes above a change, and
asks `_rules/split.py` whether each changed attribute is still traced.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from sapwood import _compat, _steps
from sapwood._arguments import by_pattern
from sapwood._backend import CHILD, core
from sapwood._declare import registry
from sapwood._errors import PathError, listing
from sapwood._paths import elements, patterns
from sapwood._paths.cursor import Cursor
from sapwood._rules import classes, split
from sapwood._rules.roles import LOOKS_AT_VALUE, SPLIT_BY_VALUE, Role

_Tree = TypeVar("_Tree")


def paths(tree: Any, pattern: str = "**") -> list[str]:
    """The paths of the leaves that `pattern` covers, in leaf order.

    Examples:
        >>> model = {"lens": {"centre": (0.0, 1.0), "mass": 2.0}, "sky": 0.1}
        >>> sw.paths(model, "lens")
        ['lens.centre[0]', 'lens.centre[1]', 'lens.mass']
    """
    matches = patterns.find_traced(Cursor(tree), pattern)
    return [leaf.path for cursor in matches for leaf in cursor.leaves()]


def get(tree: Any, path: str) -> Any:
    """The value at `path`, which must match exactly one.

    That may be a leaf, a subtree, a static or derived value, or a number within an array.

    Examples:
        >>> sw.get({"lens": {"centre": (0.0, 1.0)}}, "lens.centre[1]")
        1.0
    """
    root, selectors = Cursor(tree), patterns.parse(path)
    matches = _readable(root, selectors) or [
        match
        for owner, name, rest in patterns.derived_matches(root, selectors)
        for match in _readable(Cursor(getattr(owner.value, name), _steps.step(name), owner), rest)
    ]
    if not matches:
        raise patterns.no_match(root, path)
    if len(matches) > 1:
        raise PathError(
            f"{path!r} matches {len(matches)} parts: {listing(cursor.path for cursor in matches)}. "
            "Name one, or loop over sapwood.paths(tree, pattern)."
        )
    return matches[0].value


def _readable(
    root: Cursor, selectors: tuple[patterns.Selector, ...]
) -> Sequence[Cursor | elements.Element]:
    places, within_arrays = elements.search(root, selectors)
    return places or within_arrays


def annotate(tree: Any, values: Mapping[str, Any], default: Any = None) -> Any:
    """A tree of the same structure, with a value of your choice at each leaf.

    Use it for `in_axes`, Optax masks and labels, shardings and tangents.

    Args:
        tree: Any pytree.
        values: For each pattern, what the leaves under it get. Later patterns win.
        default: What the other leaves get.

    Examples:
        >>> model = {"lens": {"mass": 2.0, "width": 1.0}, "sky": 0.1}
        >>> sw.annotate(model, {"lens": "fit", "**.width": "hold"}, default="hold")
        {'lens': {'mass': 'fit', 'width': 'hold'}, 'sky': 'hold'}
    """
    root = Cursor(tree)
    chosen = dict.fromkeys(root.leaves(), default)
    for pattern, value in by_pattern(values, "annotate"):
        for cursor in patterns.find_traced(root, pattern):
            chosen.update(dict.fromkeys(cursor.leaves(), value))
    return _compat.structure(tree).unflatten(list(chosen.values()))


def update(tree: _Tree, changes: Mapping[str, Any]) -> _Tree:
    """A new tree with some parts replaced. No constructor runs, and `tree` is left as it is.

    A pattern that ends in a name replaces that leaf, subtree, `None` or static value. One that
    ends in `**`, or in `*` with a leaf for its value, replaces the leaves below. One such as
    `weights[2]` or `z.real` replaces numbers in a copy of the leaf. Patterns apply in order. Parts
    that hold no change are shared with `tree`.

    Examples:
        >>> sw.update({"a": {"width": 1.0}, "b": {"width": 2.0}}, {"*.width": 0.5})
        {'a': {'width': 0.5}, 'b': {'width': 0.5}}
    """
    root = Cursor(tree)
    edit = _Edit()
    for pattern, value in by_pattern(changes, "update"):
        matches, within_arrays = elements.find(root, pattern)
        selectors = patterns.parse(pattern)
        if patterns.has_wildcard(selectors):
            # The wildcard found the name on some parts, but must not pass over it on others.
            for owner, name, _ in patterns.derived_matches(root, selectors):
                raise patterns.derived_error(owner, name, pattern)
        last = selectors[-1:]
        is_leaf = not _compat.is_node(value) and not classes.can_register(type(value))
        if last == (patterns.ANY_STEPS,) or (last == (patterns.ANY_STEP,) and is_leaf):
            below = ([cursor] if cursor.is_static else cursor.leaves() for cursor in matches)
            matches = [each for some in below for each in some]
        for cursor in matches:
            edit.replace(cursor, value)
        for element in within_arrays:
            edit.replace(element.cursor, element.leaf_with(value))
    if not edit.replaced and root.inner is not None:
        edit.opened.add(root)
    return edit.result(root)  # type: ignore[no-any-return]


class _Edit:
    """The changes of one `update`. They are made to cursors, and never to the tree itself."""

    def __init__(self) -> None:
        self.replaced: set[Cursor] = set()
        self.opened: set[Cursor] = set()  # These have a change somewhere below them.

    def replace(self, cursor: Cursor, value: Any) -> None:
        self.replaced.add(cursor)
        owner = next((p for p in cursor.lineage() if p is not cursor and p.is_registered), None)
        roles = owner.aux.layout.roles if owner and not cursor.is_static else ()
        if owner and any(map(LOOKS_AT_VALUE.__contains__, roles)):
            # Unflatten would take a part of a new class for a placeholder, so register it first.
            member = next(p for p in cursor.lineage() if p.parent is owner)
            registry.meet(owner.value, member.step.name, value)
        cursor.hold(value)
        self.opened.update(cursor.lineage())
        self.opened.remove(cursor)

    def result(self, cursor: Cursor) -> Any:
        if cursor not in self.opened:
            return cursor.value
        inner = cursor.inner or []
        new = list(map(self.result, inner))
        if cursor.is_registered:
            return self.registered_node(cursor, inner, new)
        flat = _compat.flatten_one_level(cursor.value)
        count = len(tuple(flat[0])) if flat else 0
        node = cursor.with_children(new[:count])
        for each, value in zip(inner[count:], new[count:], strict=True):
            object.__setattr__(node, str(each.step.name), value)
        return node

    def registered_node(self, cursor: Cursor, inner: list[Cursor], new: list[Any]) -> Any:
        layout, values = cursor.aux.layout, list(cursor.aux.values)
        children = []
        for index, (each, role, value) in enumerate(zip(inner, layout.roles, new, strict=True)):
            is_traced = values[index] is CHILD
            if role in SPLIT_BY_VALUE and (each in self.replaced or each in self.opened):
                is_traced = _is_traced_now(each, role, values[index], value, each in self.replaced)
            values[index] = CHILD if is_traced else value
            children += [value] * is_traced
        return core.unflatten(core.make_aux(layout, tuple(values)), children)


def _is_traced_now(member: Cursor, role: Role, old: Any, new: Any, is_replaced: bool) -> bool:
    """A changed attribute stays what it was, a parameter or a pinned value, if it can."""
    if old is CHILD:
        return not is_replaced or split.is_traced_as_parameter(new)
    if split.needs_pin(role, old):
        return not split.can_pin(new)
    owner = member.holder
    return split.decide(role, new, registry.meet, owner, member.step.name).is_traced
