"""A pytree seen as named parts, opened on demand, outside JAX's recursion."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from sapwood import _compat, _steps
from sapwood._backend import classes, core, recursion, values
from sapwood._backend.interface import CHILD, MAX_DEPTH, Aux, Layout
from sapwood._errors import StructureError, brief
from sapwood._steps import Name, Step

_UNOPENED: Any = object()


@functools.lru_cache(maxsize=256)
def _steps_of(layout: Layout) -> tuple[Step, ...]:
    return tuple(map(_steps.step_for_key, layout.keys))


class Part:
    """A node, a leaf or a static value, and where it is."""

    __slots__ = ("_by_name", "_inner", "aux", "depth", "is_static", "parent", "step", "value")

    def __init__(
        self,
        value: Any,
        step: Step = Step("", ""),  # noqa: B008 - immutable
        parent: "Part | None" = None,
        is_static: bool = False,
    ) -> None:
        self.step, self.parent = step, parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.is_static: bool = is_static or (parent is not None and parent.is_static)
        self.hold(value)

    def hold(self, value: Any) -> None:
        self.value = value
        self.aux: Any = None  # known once `inner` has been read
        self._inner: list[Part] | None = _UNOPENED
        self._by_name: dict[Name, Part] | None = None

    @property
    def is_ours(self) -> bool:
        return type(self.value) in values.declared

    @property
    def inner(self) -> "list[Part] | None":
        """Children and static attributes; None for a leaf."""
        if self._inner is _UNOPENED:
            inner = None if type(self.value) is float else self._open()
            if inner and self.depth >= MAX_DEPTH:
                *_, root = self.lineage()
                recursion.check_cycle(root.value)
                raise recursion.too_deep(f"The tree below {self.path[:40]}...")
            self._inner = inner
        return self._inner

    def _open(self) -> "list[Part] | None":
        if self.is_ours:
            return self._open_ours()
        try:
            flat = _compat.flatten_one_level_with_keys(self.value)
        except ValueError:
            if type(self.value) is not dict:
                raise
            raise StructureError(
                f"JAX cannot sort the keys of {self.label}: {brief(list(self.value))}. "
                "Use keys of one type, or a collections.OrderedDict."
            ) from None
        is_record = dataclasses.is_dataclass(self.value) and not isinstance(self.value, type)
        if flat is None and not (is_record and self.is_static):
            return None
        keyed, self.aux = flat or ((), None)
        inner = [Part(child, _steps.step_for_key(key), self) for key, child in keyed]
        if is_record:  # Equinox, Flax and `register_dataclass` keep the other fields static
            traced = {part.step.name for part in inner}
            names = [field.name for field in dataclasses.fields(self.value)]
            if all(isinstance(name, str) and hasattr(self.value, name) for name in traced):
                inner += [
                    Part(getattr(self.value, name), _steps.step(name), self, True)
                    for name in names
                    if name not in traced and hasattr(self.value, name)
                ]
        return inner

    def _open_ours(self) -> "list[Part]":
        children, self.aux = core.flatten(self.value)
        layout, remaining = self.aux.layout, iter(children)
        inner, stored = [], None
        for step, name, value in zip(_steps_of(layout), layout.names, self.aux.values, strict=True):
            if value is CHILD:
                inner.append(Part(next(remaining), step, self))
                continue
            if type(value) not in values.ATOMS:  # the instance's own, not an interned equal of it
                stored = stored or classes.stored_attributes(self.value)
                value = stored[name]
            inner.append(Part(value, step, self, is_static=True))
        return inner

    @property
    def children(self) -> "list[Part]":
        return [part for part in self.inner or () if not part.is_static]

    def named(self, name: Name) -> "Part | None":
        if self._by_name is None:
            self._by_name = {part.step.name: part for part in reversed(self.inner or ())}
        return self._by_name.get(name)

    def lineage(self) -> "Iterator[Part]":
        """This part, then its ancestors."""
        part: Part | None = self
        while part is not None:
            yield part
            part = part.parent

    @property
    def path(self) -> str:
        return _steps.join(reversed([part.step for part in self.lineage()]))

    @property
    def label(self) -> str:
        """The path, for a message."""
        return self.path or "the root"

    def walk(self) -> "Iterator[Part]":
        """This part and all below it, in leaf order. Static values are not opened."""
        pending = [self]
        while pending:
            part = pending.pop()
            yield part
            if not part.is_static:
                pending += reversed(part.inner or ())

    def leaves(self) -> "list[Part]":
        return [part for part in self.walk() if not part.is_static and part.inner is None]

    def with_children(self, children: Sequence[Any]) -> Any:
        """A new node like this one. It never hands back the original."""
        if self.is_ours:
            aux: Aux = self.aux
            return core.unflatten(aux, children)
        if not _compat.is_node(self.value):  # a dataclass that is a static value
            return classes.shallow_copy(self.value)
        is_below = iter([False])  # only the first call is for the node itself
        one_level = _compat.structure(self.value, is_leaf=lambda _: next(is_below, True))
        new = one_level.unflatten(children)
        if type(new) is dict:
            return {key: new[key] for key in self.value}  # JAX sorts them
        return classes.shallow_copy(new) if new is self.value else new


def flatten(tree: Any) -> tuple[list[Part], Any]:
    """The leaves and the treedef. Our walk goes first, since JAX's does not survive a cycle."""
    return Part(tree).leaves(), _compat.structure(tree)
