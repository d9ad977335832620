"""What a class expects of an instance, so that `load` notices if the class has changed.

No constructor runs in `load`, so nothing else would notice a renamed attribute: the old one would
sit unread, and a default on the class would stand in for the new one. `save` therefore notes which
of the expected names an instance lacked, and which others it had. Any further difference is new.
"""

from collections.abc import Iterable
from typing import Any

from sapwood._rules import classes, introspection
from sapwood._rules.constructors import constructor_of
from sapwood._storage import codec

Learnt = dict[type, set[str]]
"""For each class, the derived attributes that a file has told of. They apply once it has loaded."""


def is_dropped(cls: type, name: object) -> bool:
    if cls in classes.registered:
        return classes.rules_of(cls).is_dropped(name)
    return introspection.is_cached_property(cls, name)


def stored_name(cls: type, name: Any) -> Any:
    """A property or another descriptor usually keeps the attribute `name` as `_name`."""
    member = introspection.find_in_mro(cls, name)
    is_managed = hasattr(type(member), "__set__") and not introspection.slot_for(cls, name)
    return f"_{name}" if is_managed and not codec.is_namedtuple(cls) else name


def expected_names(cls: Any) -> list[str]:
    """The fields, and what the constructor assigns, but for what a rebuild drops."""
    if codec.is_namedtuple(cls):
        return list(cls._fields)
    fields = [field.name for field in introspection.field_records(cls)]
    names = dict.fromkeys([*fields, *sorted(constructor_of(cls).built)])
    stored = (stored_name(cls, name) for name in names if not is_dropped(cls, name))
    return [name for name in dict.fromkeys(stored) if not is_dropped(cls, name)]


def derivable(cls: type, names: Iterable[Any]) -> set[str]:
    """Those names that `derived=True` may mean, though no instance has been seen to show it.

    They come from a file, and will hold for the whole class, so each must be one that is free.
    """
    rules = classes.rules_of(cls)
    if cls not in classes.registered or not rules.derives_all:
        return set()
    arguments = {each for name in constructor_of(cls).parameters for each in (name, f"_{name}")}
    return {
        name
        for name in names
        if type(name) is str and rules.is_open(name) and name not in arguments
        if name in constructor_of(cls).built or not hasattr(cls, name)
    }
