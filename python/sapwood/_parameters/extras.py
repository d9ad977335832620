"""The numbers that a report has beside the model's own: derived attributes, and `computed=`."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from sapwood import _steps
from sapwood._errors import LeafError, OptionError, brief
from sapwood._parameters.numbering import LeafType
from sapwood._parameters.places import Places
from sapwood._paths import routes
from sapwood._paths.cursor import Cursor
from sapwood._replay import recipes
from sapwood._rules import classes, leaves
from sapwood._rules.diagnosis import show


class Leaf(NamedTuple):
    """What a report needs to name the numbers of a leaf."""

    path: str
    real_shape: tuple[int, ...]
    is_complex: bool
    remark: str = ""  # This tells of what the bare numbers leave out, such as a unit.

    @classmethod
    def of(cls, path: str, value: Any, leaf: LeafType) -> "Leaf":
        meaning = leaves.meaning_of(value)
        return cls(
            path, leaf.real_shape, leaf.is_complex, f"has {meaning.words}" if meaning else ""
        )


def _typed(value: Any, path: str = "") -> list[tuple[Cursor, LeafType]]:
    cursors = Cursor(value, _steps.Step(path, path)).leaves()
    return [(cursor, leaf) for cursor in cursors if (leaf := LeafType.of(cursor.value))]


class Extra:
    """One value that is read from a model, with the `leaves` that it has in the first of them."""

    def __init__(self, path: str, read: Callable[[Any], Any], model: Any) -> None:
        self.function = read
        self.leaves = [Leaf.of(at.path, at.value, leaf) for at, leaf in _typed(read(model), path)]
        self.size = sum(math.prod(leaf.real_shape) for leaf in self.leaves)

    def numbers(self, model: Any, xp: Any) -> Any:
        """They are NaN where the value takes another form than in the first model."""
        value = self.function(model)
        if isinstance(value, float) and self.size == 1:
            return xp.array([value])
        typed = _typed(value)
        if [leaf.real_shape for _, leaf in typed] != [leaf.real_shape for leaf in self.leaves]:
            return xp.full(self.size, np.nan)
        return xp.concatenate([leaf.numbers(at.value, xp).astype(float) for at, leaf in typed])


def _attribute(route: routes.Route, name: str, model: Any) -> Any:
    # Not every branch of a constructor sets every attribute.
    return getattr(routes.follow(model, route), name, None)


def _called(name: str, function: Callable[[Any], Any], model: Any) -> Any:
    try:
        return function(model)
    except Exception as error:
        error.add_note(f"This is the function for {name!r} in computed=.")
        raise


def _derived(places: Places) -> Iterator[Extra]:
    route_to: dict[Cursor, routes.Route] = {}
    for cursor in places.root.walk(not_below=places.repeats):
        if cursor.is_registered and not cursor.is_static and cursor not in places.repeats:
            derived = classes.rules_for(cursor.value).derived
            for name in sorted(derived - recipes.recipe_for(cursor.value).bound) if derived else ():
                route_to = route_to or routes.routes_in(places.root)
                read = functools.partial(_attribute, route_to[cursor], name)
                yield Extra(cursor.path_to(name), read, places.root.value)


def extras_in(places: Places, computed: Mapping[str, Any]) -> list[Extra]:
    extras = [each for each in _derived(places) if each.size]
    taken = {*places.numbering.paths, *(leaf.path for each in extras for leaf in each.leaves)}
    for name, function in computed.items():
        if not isinstance(name, str) or not callable(function):
            raise OptionError(
                f"computed= has {brief(function)} for {name!r}. Give a name and a function of the "
                "model, as in {'ratio': lambda m: m.a.flux / m.b.flux}."
            )
        extra = Extra(name, functools.partial(_called, name, function), places.root.value)
        if not extra.size:
            result = show(function(places.root.value))
            raise LeafError(f"The function for {name!r} gave {result}. It must return numbers.")
        if name in taken or not taken.isdisjoint(leaf.path for leaf in extra.leaves):
            raise OptionError(f"computed= has {name!r}, which is a row already. Rename it.")
        extra.leaves = [x._replace(remark=x.remark or "computed") for x in extra.leaves]
        extras.append(extra)
    return extras
