"""Tries the laws on one node that other code registered, on copies."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sapwood import _compat, _steps
from sapwood._address.compare import show
from sapwood._address.parts import Part
from sapwood._backend import classes, statics, values
from sapwood._declare import equality
from sapwood._errors import listing, type_name

_BYPASS_INIT = "Rebuild with object.__new__, or leave the class to register_model."


class Copies(NamedTuple):
    """Two stand-ins for a part, which an unflatten is free to damage."""

    real: Any
    blank: Any  # with a placeholder for each leaf


def _equal(first: Any, second: Any) -> bool:
    try:
        return equality.equal(first, second)
    except (TypeError, ValueError):  # tracers, or an `==` that gives an array
        return True


def _identical(first: Any, second: Any) -> bool:
    """The same objects, in containers that may be copies."""
    if values.container_items(first) is None or type(first) is not type(second):
        return first is second
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_identical(first[k], second[k]) for k in first)
    return len(first) == len(second) and all(map(_identical, first, second))


def _holds_array(value: Any) -> bool:
    items = values.container_items(value)
    return values.is_array(value) if items is None else any(map(_holds_array, items))


def first_line(error: Exception) -> str:
    return f"{type_name(error)}: {str(error).strip().partition(chr(10))[0][:120]}"


class Trial:
    def __init__(self, part: Part, copies: list[Copies]) -> None:
        self.part, self.name = part, type_name(part.value)
        self.real = [each.real for each in copies]
        self.blank = [each.blank for each in copies]
        self.result = Copies(*[classes.shallow_copy(part.value)] * 2)

    def child_name(self, index: int) -> str:
        """The attribute that holds a child, even where the registration gives no keys."""
        child = self.part.children[index]
        if isinstance(child.step.name, int):
            for name, value in classes.stored_attributes(self.part.value).items():
                if value is child.value:
                    return _steps.attribute(type(self.part.value), name)
        return self.name + child.step.text

    def rebuild(self, children: list[Any]) -> Any:
        # Its aux data may be the instance's own lists.
        twin = Part(classes.shallow_copy(self.part.value))
        for name, value in classes.stored_attributes(twin.value).items():
            classes.store(twin.value, name, statics.snapshot(value))
        return twin.with_children(statics.snapshot(children))

    def problems(self) -> Iterator[str]:
        yield from self.aux_problems()
        children, aux = _compat.flatten_one_level(self.part.value) or ((), None)
        keyed = [child.value for child in self.part.children]
        if not _equal(list(children), keyed) or not _equal(aux, self.part.aux):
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
        aux, stored = self.part.aux, classes.stored_attributes(self.part.value)
        traced = {id(child.value) for child in self.part.children}
        others = {name: value for name, value in stored.items() if id(value) not in traced}
        if _holds_array(aux) or any(
            p.is_static and _holds_array(p.value) for p in self.part.inner or ()
        ):
            names = self.attribute_names(n for n, value in others.items() if _holds_array(value))
            yield f"{names} puts an array in the aux data. Make it a child."
        elif not values.is_hashable(aux):
            names = self.attribute_names(n for n, v in others.items() if not values.is_hashable(v))
            yield f"{names} makes the aux data unhashable, so edits go unseen. Use a tuple."

    def attribute_names(self, names: Any) -> str:
        return listing(_steps.attribute(type(self.part.value), name) for name in names) or self.name

    def attribute_problems(self, rebuilt: Any) -> Iterator[str]:
        cls, after = type(self.part.value), classes.stored_attributes(rebuilt)
        if type(rebuilt) is not cls:
            yield f"{self.name} is rebuilt as a {type_name(rebuilt)}. Return the same class."
            return
        traced = {id(child.value) for child in self.part.children}
        for name, value in classes.stored_attributes(self.part.value).items():
            if name not in after and not classes.is_cached(cls, name):
                yield f"{_steps.attribute(cls, name)} is lost by a rebuild. Carry it in flatten."
            is_setting = id(value) not in traced and _is_plain_data(value)
            if is_setting and not _equal(value, after.get(name, value)):
                yield (
                    f"{_steps.attribute(cls, name)} is {show(value)}, but {show(after[name])} "
                    "after a rebuild. Carry it in flatten."
                )

    def children_problems(self, rebuilt: Any, original: list[Any]) -> Iterator[str]:
        try:
            blank = self.rebuild(self.blank)
            found, same = [child.value for child in Part(blank).children], _identical
            self.result = Copies(rebuilt, blank)
            expected = self.blank
        except Exception as error:
            yield (
                f"{self.rejected_children()} rejects placeholders on rebuild "
                f"({first_line(error)}), which vmap and others rely on. {_BYPASS_INIT}"
            )
            found, same = [child.value for child in Part(rebuilt).children], _equal
            expected = [
                x if _is_plain_data(x) else y for x, y in zip(original, self.real, strict=True)
            ]
        if len(found) != len(expected):
            yield f"{self.name} has {len(expected)} children, but {len(found)} after a rebuild."
            return
        for index, (before, after) in enumerate(zip(expected, found, strict=True)):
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


def _is_plain_data(value: Any) -> bool:
    """Whether equality says something about the value: a fresh lock, say, equals no other."""
    items = values.container_items(value)
    if items is not None:
        return all(map(_is_plain_data, items))
    return type(value) in values.ATOMS or values.is_number(value) or values.is_array(value)
