"""Finds the values in a model that are no arguments of a constructor, or that JAX cannot open.

A wildcard does not free a number that a class fixes, such as an exponential profile's index. What
may be either data or parameters, such as a table, is refused until the request says which.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from sapwood import _compat
from sapwood._errors import LeafError, OptionError, listing, type_name
from sapwood._paths.cursor import Cursor
from sapwood._replay import recipes
from sapwood._rules import classes, contents, introspection, leaves, split
from sapwood._rules.contents import Holds
from sapwood._rules.roles import SPLIT_BY_VALUE

_SIGNS_OF_A_MODEL = ("parameters", "param_names", "get_params")


class Constants(NamedTuple):
    numbers: list[Cursor]
    tables: list[Cursor]
    closed: list[Cursor]  # These static values have floats or parameters in them.


def _hides_parameters(value: Any, owner: type) -> bool:
    cls = type(value)
    if leaves.is_plain_data(value) or classes.is_named_opaque(cls, owner) or _compat.is_node(value):
        return False
    if classes.is_opaque(cls):
        return any(hasattr(cls, name) for name in _SIGNS_OF_A_MODEL)
    items = contents.compared_contents(value)
    if items is None:
        is_closed = introspection.has_c_state(cls) or not cls.__dictoffset__
        is_users = (
            is_closed and not introspection.is_library_class(cls) and not isinstance(value, type)
        )
        items = introspection.stored_attributes(value).values() if is_users else ()
    return bool(contents.scan(tuple(items)) & (Holds.TRACED | Holds.UNREGISTERED))


def table_error(tables: list[Cursor], free: Iterable[object]) -> OptionError:
    paths = [each.path for each in tables]
    names = paths if len(paths) < 4 else list(dict.fromkeys(f"**{t.step.text}" for t in tables))
    return OptionError(
        f"No argument of a constructor moves {listing(paths)}, so that may be a table or the start "
        f"of parameters. To hold it, pass fixed={names if names[1:] else names[0]!r}. To fit it, "
        f"pass free={[*free, *names]}."
    )


def closed_error(cursor: Cursor) -> LeafError:
    cls, fix = type(cursor.value), "keep them in a dict, a list or a class of your own"
    if classes.can_register(cls, is_named=True) and not classes.is_opaque(cls):
        fix = f"call register_model({cls.__name__})"
    return LeafError(
        f"{cursor.path} is a {cls.__name__} with numbers in it that JAX cannot reach, so a fit "
        f"would leave them at their start. If that is meant, pass fixed={cursor.path!r}. To fit "
        f"them, {fix}."
    )


def _by_value(owner: Cursor) -> Iterator[Cursor]:
    """The static attributes of a part that nobody has declared static."""
    role_of, pins = classes.rules_of(type(owner.value)).role_of, split.pins_of(owner.value)
    statics = (each for each in owner.inner or () if each.is_static)
    return (
        each
        for each in statics
        if role_of(each.step.name) in SPLIT_BY_VALUE and each.step.name not in pins
    )


def _parts(root: Cursor) -> Iterator[Cursor]:
    return (each for each in root.walk() if each.is_registered and not each.is_static)


def constants_in(root: Cursor) -> Constants:
    found, by_aux = Constants([], [], []), {}
    for owner in _parts(root):
        if owner.inner and owner.aux not in by_aux:
            hiding = [
                each.step.name
                for each in _by_value(owner)
                if any(
                    _hides_parameters(item, type(owner.value))
                    for item in contents.innermost_items(each.value)
                )
            ]
            recipe = recipes.recipe_for(owner.value)
            by_aux[owner.aux] = recipe.constants, recipe.tables, hiding
        for places, names in zip(found, by_aux.get(owner.aux, ()), strict=False):
            places += (
                [each for each in owner.inner or () if each.step.name in names] if names else ()
            )
    return found


def _is_object(item: Any) -> bool:
    is_function = callable(item) and not classes.is_opaque(type(item))
    return not (item is None or is_function or isinstance(item, leaves.LEAF_TYPES))


def left_out(root: Cursor) -> str:
    """Lines for a report, on the ints and the objects that are no part of the fit."""
    statics = [each for owner in _parts(root) for each in _by_value(owner)]
    ints = [each for each in statics if contents.scan(each.value) == Holds.INT]
    held = [each for each in statics if any(map(_is_object, contents.innermost_items(each.value)))]
    # A thousand parts may have one setting, so the first of each name is listed before the rest.
    firsts: dict[Any, Cursor] = {}
    for each in ints:
        firsts.setdefault((type(each.holder), each.step.name), each)
    settings = (f"{each.path} = {each.value}" for each in dict.fromkeys([*firsts.values(), *ints]))
    objects = (f"{each.path} ({type_name(each.value)})" for each in held)
    lines = {
        "Ints that stay settings": listing(settings, max(6, len(firsts)), len(ints)),
        "Objects that are held as they are": listing(objects, total=len(held)),
    }
    return "".join(f"\n{title}: {text}." for title, text in lines.items() if text)
