"""Tries the laws of `docs/models.md` on one node that other code registered.

sapwood's own nodes keep the laws by construction. For any other, `check` rebuilds copies of it,
once with its real children and once with placeholders, and reports what was lost, edited or
refused.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sapwood import _compat, _steps
from sapwood._declare import methods
from sapwood._errors import first_line, listing, type_name
from sapwood._paths.cursor import Cursor
from sapwood._rules import contents, introspection, leaves, static_keys
from sapwood._rules.wording import show

_BYPASS_INIT = "Rebuild with object.__new__, or leave the class to register_model."


class Copies(NamedTuple):
    """Two copies of a part, which an unflatten is free to damage."""

    real: Any
    blank: Any  # It has a placeholder for each leaf.


def _equal(first: Any, second: Any) -> bool:
    try:
        return methods.equal(first, second)
    except (TypeError, ValueError):  # There are tracers, or `==` gave an array.
        return True


def _identical(first: Any, second: Any) -> bool:
    """Whether these are the same objects, in containers that may be copies."""
    if not contents.is_container(first) or type(first) is not type(second):
        return first is second
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_identical(first[k], second[k]) for k in first)
    return len(first) == len(second) and all(map(_identical, first, second))


def _holds_array(value: Any) -> bool:
    return any(map(leaves.is_array, contents.innermost_items(value)))


class Trial:
    def __init__(self, cursor: Cursor, copies: list[Copies]) -> None:
        self.cursor, self.name = cursor, type_name(cursor.value)
        self.real = [each.real for each in copies]
        self.blank = [each.blank for each in copies]
        self.result = Copies(*[introspection.shallow_copy(cursor.value)] * 2)

    def child_name(self, index: int) -> str:
        """The attribute that holds a child, even where the registration gives no keys."""
        child = self.cursor.children[index]
        if isinstance(child.step.name, int):
            for name, value in introspection.stored_attributes(self.cursor.value).items():
                if value is child.value:
                    return _steps.attribute(type(self.cursor.value), name)
        return self.name + child.step.text

    def rebuild(self, children: list[Any]) -> Any:
        # Its aux data may be the instance's own lists.
        duplicate = Cursor(introspection.shallow_copy(self.cursor.value))
        for name, value in introspection.stored_attributes(duplicate.value).items():
            introspection.store(duplicate.value, name, static_keys.snapshot(value))
        return duplicate.with_children(static_keys.snapshot(children))

    def problems(self) -> Iterator[str]:
        yield from self.aux_problems()
        children, aux = _compat.flatten_one_level(self.cursor.value) or ((), None)
        keyed = [child.value for child in self.cursor.children]
        if not _equal(list(children), keyed) or not _equal(aux, self.cursor.aux):
            yield (
                f"{self.name}'s flatten and flatten_with_keys disagree, so paths name the wrong "
                "values. Derive one from the other."
            )
            return
        try:
            rebuilt = self.rebuild(self.real)
        except Exception as error:
            yield f"{self.name} cannot be rebuilt ({first_line(error)}). {_BYPASS_INIT}"
            return
        self.result = Copies(rebuilt, rebuilt)
        yield from self.attribute_problems(rebuilt)
        yield from self.children_problems(rebuilt, keyed)

    def aux_problems(self) -> Iterator[str]:
        aux, stored = self.cursor.aux, introspection.stored_attributes(self.cursor.value)
        traced = {id(child.value) for child in self.cursor.children}
        others = {name: value for name, value in stored.items() if id(value) not in traced}
        if _holds_array([aux, *(each.value for each in self.cursor.inner or () if each.is_static)]):
            names = self.attribute_names(n for n, value in others.items() if _holds_array(value))
            yield f"{names} puts an array in the aux data. Make it a child."
        elif not introspection.is_hashable(aux):
            names = self.attribute_names(
                n for n, v in others.items() if not introspection.is_hashable(v)
            )
            yield f"{names} makes the aux data unhashable, so edits go unseen. Use a tuple."

    def attribute_names(self, names: Any) -> str:
        return (
            listing(_steps.attribute(type(self.cursor.value), name) for name in names) or self.name
        )

    def attribute_problems(self, rebuilt: Any) -> Iterator[str]:
        cls, after = type(self.cursor.value), introspection.stored_attributes(rebuilt)
        if type(rebuilt) is not cls:
            yield f"{self.name} is rebuilt as a {type_name(rebuilt)}. Return the same class."
            return
        traced = {id(child.value) for child in self.cursor.children}
        for name, value in introspection.stored_attributes(self.cursor.value).items():
            if name not in after and not introspection.is_cached_property(cls, name):
                yield f"{_steps.attribute(cls, name)} is lost by a rebuild. Carry it in flatten."
            is_setting = id(value) not in traced and _is_comparable(value)
            if is_setting and not _equal(value, after.get(name, value)):
                yield (
                    f"{_steps.attribute(cls, name)} is {show(value)}, but {show(after[name])} "
                    "after a rebuild. Carry it in flatten."
                )

    def children_problems(self, rebuilt: Any, original: list[Any]) -> Iterator[str]:
        try:
            blank = self.rebuild(self.blank)
            returned, same = [child.value for child in Cursor(blank).children], _identical
            self.result = Copies(rebuilt, blank)
            expected = self.blank
        except Exception as error:
            yield (
                f"{self.rejected_children()} rejects placeholders on rebuild "
                f"({first_line(error)}), which vmap and others rely on. {_BYPASS_INIT}"
            )
            returned, same = [child.value for child in Cursor(rebuilt).children], _equal
            pairs = zip(original, self.real, strict=True)
            expected = [given if _is_comparable(given) else copy for given, copy in pairs]
        if len(returned) != len(expected):
            yield f"{self.name} has {len(expected)} children, but {len(returned)} after a rebuild."
            return
        for index, (before, after) in enumerate(zip(expected, returned, strict=True)):
            if not same(before, after):
                yield f"{self.child_name(index)} is edited by a rebuild. {_BYPASS_INIT}"

    def rejected_children(self) -> str:
        names = []
        for index, blank in enumerate(self.blank):
            try:
                self.rebuild([*self.real[:index], blank, *self.real[index + 1 :]])
            except Exception:
                names.append(self.child_name(index))
        return listing(names) or self.name


def _is_comparable(value: Any) -> bool:
    """Whether equality says something about the value: a fresh lock, say, equals no other."""
    return all(map(leaves.is_plain_data, contents.innermost_items(value)))
