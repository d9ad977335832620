"""The quick way to replay an instance that holds only numbers and other atoms.

Most parts of a large model are such instances. All that the general way looks up for each of them
is worked out here once: which attributes to pass, and which to take back.
"""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sapwood._replay.comparing import ABSENT
from sapwood._replay.recipe import Recipe
from sapwood._rules import classes, leaves
from sapwood._rules.constructors import constructor_of

_ATOMS = leaves.ATOMS | {np.float64}
_FLOATS = (float, np.float64)
_are_atoms = _ATOMS.issuperset


def getter(names: Sequence[Any]) -> Callable[[Mapping[Any, Any]], tuple[Any, ...]]:
    """This is like `itemgetter`, but its result is a tuple even for one name."""
    if len(names) > 1:
        return operator.itemgetter(*names)
    return lambda stored: tuple([stored[name] for name in names])


def key_of(stored: Mapping[Any, Any], levels: int = 0) -> tuple[Any, ...] | None:
    """What instances of one recipe have in common, if they hold only atoms and tuples of those.

    With `levels`, they may also hold NumPy arrays, and parts that many deep.
    """
    key: list[Any] = [*stored]
    for value in stored.values():
        cls = type(value)
        if cls is tuple and _are_atoms(map(type, value)):
            key.append(tuple([float if type(x) in _FLOATS else (type(x), x) for x in value]))
        elif cls in _ATOMS:
            key.append(cls if cls in _FLOATS else (cls, value))
        elif levels and cls is np.ndarray:
            key.append((cls, value.ndim))
        elif levels and (part := _key_of_part(value, levels - 1)):
            key.append(part)
        else:
            return None
    return tuple(key)


def _key_of_part(value: Any, levels: int) -> tuple[Any, ...] | None:
    registration = classes.registered.get(type(value))
    key = (
        key_of(vars(value), levels) if registration and registration.rules.has_only_a_dict else None
    )
    return key and (type(value), key)


def hold_no_parts(instances: Sequence[Any]) -> bool:
    """Whether instances with the same names and types hold only data, and tuples of atoms."""
    stored = vars(instances[0])
    tuples = [name for name, value in stored.items() if type(value) is tuple]
    items = itertools.chain.from_iterable(obj.__dict__[n] for n in tuples for obj in instances)
    others = (value for value in stored.values() if type(value) is not tuple)
    return all(map(leaves.is_plain_data, others)) and _are_atoms(map(type, items))


class Shortcut:
    """Calls the constructor with the attributes that are its arguments, outside of any sandbox."""

    def __init__(self, cls: Any, positional: list[Any], by_keyword: dict[str, Any]) -> None:
        self._cls, self._init, self._by_keyword = cls, cls.__init__, by_keyword
        self._get_args = getter(positional)
        self.get_inputs = getter([*positional, *by_keyword.values()])

    def made_from(self, stored: Mapping[Any, Any]) -> dict[Any, Any]:
        scratch = object.__new__(self._cls)
        if self._by_keyword:
            keywords = {name: stored[home] for name, home in self._by_keyword.items()}
            self._init(scratch, *self._get_args(stored), **keywords)
        else:
            self._init(scratch, *self._get_args(stored))
        return scratch.__dict__  # type: ignore[no-any-return]


def shortcut_for(cls: Any, recipe: Recipe, stored: Mapping[Any, Any]) -> Shortcut | None:
    """There is one if each argument is a whole attribute, and none leads back to the instance."""
    constructor, homes = constructor_of(cls), recipe.arguments.homes
    whole = {
        s.parameter: h.attribute for s, h in homes.items() if s.item is None and h.key is ABSENT
    }
    is_simple = len(whole) == len(homes) and not (recipe.arguments.made_up or recipe.bound)
    is_simple &= recipe.can_run and not (recipe.problem or recipe.is_provisional or recipe.optional)
    is_simple &= constructor.starred not in whole and all(map(str.isidentifier, whole))
    if not is_simple or not all(name in stored for name in whole.values()):
        return None
    parameters = constructor.parameters.values()
    ordered = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    positional = list(itertools.takewhile(whole.__contains__, ordered))
    return Shortcut(cls, [whole.pop(name) for name in positional], whole)
