"""`Cursor`: a place in a pytree, with its value, its path and the way further in.

Cursors show a tree as the backend really splits it, static attributes included. They open one level
at a time and outside JAX's own walk, which does not survive a cycle. All of sapwood's tools that
name a path are built on them.
"""

import collections
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from sapwood import _compat, _steps
from sapwood._backend import CHILD, Layout, core, flatten_node
from sapwood._declare import registry
from sapwood._errors import StructureError, brief
from sapwood._rules import classes, contents, introspection, limits
from sapwood._rules.leaves import NON_FLOAT_ATOMS
from sapwood._steps import Name, Step

_UNOPENED: Any = object()
SORTED_BY_JAX = (dict, collections.defaultdict)


@functools.lru_cache(maxsize=256)
def _steps_of(layout: Layout) -> tuple[Step, ...]:
    return tuple(map(_steps.step_for_key, layout.keys))


class Cursor:
    """Stands at a node, a leaf or a static value. Each place has one, so they serve as keys."""

    __slots__ = (
        "_by_name",
        "_inner",
        "_repeats",
        "aux",
        "depth",
        "is_static",
        "parent",
        "step",
        "value",
    )
    depth: int
    is_static: bool
    _repeats: limits.RepeatCounter

    def __init__(
        self,
        value: Any,
        step: Step = Step("", ""),  # noqa: B008 - A step is immutable.
        parent: "Cursor | None" = None,
        is_static: bool = False,
    ) -> None:
        self.step, self.parent, self.value = step, parent, value
        self.aux: Any = None  # It is known once `inner` has been read.
        self._inner: list[Cursor] | None = None if type(value) is float else _UNOPENED
        self._by_name: dict[Name, Cursor] | None = None
        if parent is None:
            self.depth, self.is_static, self._repeats = 0, is_static, limits.RepeatCounter()
        else:
            self.depth, self._repeats = parent.depth + 1, parent._repeats
            self.is_static = is_static or parent.is_static

    def hold(self, value: Any) -> None:
        """Stand at another value in the same place."""
        self.value, self.aux, self._inner, self._by_name = value, None, _UNOPENED, None

    @property
    def is_registered(self) -> bool:
        return type(self.value) in classes.registered

    @property
    def holder(self) -> Any:
        """The node that this value is in, or None at the root."""
        return self.parent.value if self.parent else None

    @property
    def inner(self) -> "list[Cursor] | None":
        """The children and the static attributes, or None for a leaf."""
        if self._inner is _UNOPENED:
            inner = self._open()
            if inner and self.depth >= contents.MAX_DEPTH:
                *_, root = self.lineage()
                limits.check_tree(root.value)
                raise limits.too_deep(f"The tree below {self.path[:40]}...")
            if inner and self._repeats.are_many(self.value, len(inner)):
                *_, root = self.lineage()
                limits.check_tree(root.value)
            self._inner = inner
        return self._inner

    def _open(self) -> "list[Cursor] | None":
        if self.is_registered:
            return self._open_registered()
        try:
            flat = _compat.flatten_one_level_with_keys(self.value)
        except ValueError:
            if type(self.value) is not dict:
                raise
            raise StructureError(
                f"JAX cannot sort the keys of {self.label}: {brief(list(self.value))}. "
                "Use keys of one type, or a collections.OrderedDict."
            ) from None
        is_dataclass = dataclasses.is_dataclass(self.value) and not isinstance(self.value, type)
        if flat is None and not (is_dataclass and self.is_static):
            return None
        keyed, self.aux = flat or ((), None)
        inner = [Cursor(child, _steps.step_for_key(key), self) for key, child in keyed]
        if is_dataclass:  # Equinox, Flax and `register_dataclass` keep the other fields static.
            traced = {cursor.step.name for cursor in inner}
            names = [field.name for field in dataclasses.fields(self.value)]
            if all(isinstance(name, str) and hasattr(self.value, name) for name in traced):
                inner += [
                    Cursor(getattr(self.value, name), _steps.step(name), self, True)
                    for name in names
                    if name not in traced and hasattr(self.value, name)
                ]
        return inner

    def _open_registered(self) -> "list[Cursor]":
        children, aux = flatten_node(self.value)
        # `with_children` keeps each dict's order by itself.
        self.aux = registry.with_orders(aux, ())
        layout, remaining = self.aux.layout, iter(children)
        inner, stored = [], None
        for step, name, value in zip(_steps_of(layout), layout.names, self.aux.values, strict=True):
            if value is CHILD:
                inner.append(Cursor(next(remaining), step, self))
                continue
            if type(value) not in NON_FLOAT_ATOMS:  # The aux data may hold only an equal object.
                stored = stored or introspection.stored_attributes(self.value)
                value = stored[name]
            inner.append(Cursor(value, step, self, is_static=True))
        return inner

    @property
    def children(self) -> "list[Cursor]":
        return [cursor for cursor in self.inner or () if not cursor.is_static]

    def named(self, name: Name) -> "Cursor | None":
        if self._by_name is None:
            self._by_name = {cursor.step.name: cursor for cursor in reversed(self.inner or ())}
        return self._by_name.get(name)

    def lineage(self) -> "Iterator[Cursor]":
        """This cursor, and then its ancestors."""
        cursor: Cursor | None = self
        while cursor is not None:
            yield cursor
            cursor = cursor.parent

    @property
    def path(self) -> str:
        return _steps.join(reversed([cursor.step for cursor in self.lineage()]))

    def path_to(self, name: Any) -> str:
        """The path of an attribute or an item, also of one that has no cursor."""
        return (self.path + _steps.step(name).text).removeprefix(".")

    @property
    def label(self) -> str:
        """The path, for a message."""
        return self.path or "the root"

    def walk(self, not_below: "Container[Cursor]" = ()) -> "Iterator[Cursor]":
        """This cursor and all below it, in leaf order. Static values are not opened."""
        # Each place has a cursor of its own, so this spares the record that `contents.walk` keeps.
        pending = [self]
        while pending:
            cursor = pending.pop()
            yield cursor
            if not cursor.is_static and cursor not in not_below and (inner := cursor.inner):
                pending += reversed(inner)

    def leaves(self) -> "list[Cursor]":
        return [cursor for cursor in self.walk() if not cursor.is_static and cursor.inner is None]

    def with_children(self, children: Sequence[Any]) -> Any:
        """A new node like this one. It never hands back the original."""
        if self.is_registered:
            return core.unflatten(self.aux, children)
        if not _compat.is_node(self.value):  # It is a dataclass that is a static value.
            return introspection.shallow_copy(self.value)
        if type(self.value) in SORTED_BY_JAX:
            return self.value | dict(zip(self._sorted_keys(), children, strict=True))
        is_below = iter([False])  # Only the first call is for the node itself.
        treedef = _compat.structure(self.value, is_leaf=lambda _: next(is_below, True))
        new = treedef.unflatten(children)
        return introspection.shallow_copy(new) if new is self.value else new

    @property
    def is_unsorted_dict(self) -> bool:
        """Whether this is a traced dict whose order JAX changes, by sorting its keys."""
        if type(self.value) not in SORTED_BY_JAX or self.is_static:
            return False
        return any(a is not b for a, b in zip(self.value, self._sorted_keys(), strict=True))

    @property
    def keeps_order(self) -> bool:
        """Whether this dict is in the containers of an instance, which puts it back in order."""
        above = (each for each in self.lineage() if not contents.is_container(each.value))
        return any(each.is_registered for each in itertools.islice(above, 1))

    def _sorted_keys(self) -> list[Any]:
        return [key.key for key, _ in _compat.flatten_one_level_with_keys(self.value)[0]]  # type: ignore[index]


def leaves_and_treedef(tree: Any) -> tuple[list[Cursor], Any]:
    """Our walk goes first, since JAX's does not survive a cycle."""
    return Cursor(tree).leaves(), _compat.structure(tree)


def argument_cursors(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Cursor]:
    """The arguments of a call, each as the root of paths that start with its name."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"args[{index}]" for index in range(len(names), len(args))]
    named = [*zip(names, args, strict=False), *kwargs.items()]
    return [Cursor(value, Step(name, name)) for name, value in named]
