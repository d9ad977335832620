"""What a class expects of an instance, so that `load` notices if the class has changed.

No constructor runs in `load`, so nothing else would notice a renamed attribute: the old one would
sit unread, and a default on the class would stand in for the new one. `save` therefore notes which
of the expected names an instance lacked, and which others it had. Any further difference is new.
"""

from collections.abc import Iterable
from typing import Any

from sapwood._declare import codec
from sapwood._rules import classes, introspection
from sapwood._rules.constructors import constructor_of

_INITIALIZERS = ("__init__", "__post_init__", "__attrs_post_init__")

Learnt = list[tuple[type, dict[str, Any]]]
"""What a file has told of each class's derived attributes. It applies once the file has loaded."""


def is_dropped(cls: type, name: object) -> bool:
    """Whether an option leaves the attribute out. A stored one outranks what a replay shows."""
    if cls in classes.registered:
        rules = classes.rules_of(cls)
        return rules.is_dropped(name) and name not in rules.learnt
    return introspection.is_cached_property(cls, name)


def stored_name(cls: type, name: Any) -> Any:
    """A property or another descriptor usually keeps the attribute `name` as `_name`."""
    member = introspection.find_in_mro(cls, name)
    is_managed = hasattr(type(member), "__set__") and not introspection.slot_for(cls, name)
    return f"_{name}" if is_managed and not codec.is_namedtuple(cls) else name


def _built(cls: type) -> set[str]:
    """The attributes that `__init__` or a `__post_init__` assigns by name.

    A saved file is compared with this, so widening it would refuse files that opened before.
    """
    builders = (method for name, method in introspection.methods_of(cls) if name in _INITIALIZERS)
    own = (each for each in builders if str(each.__module__).partition(".")[0] != "sapwood")
    return {name for method in own for name in introspection.assigned_by(method)}


def expected_names(cls: Any) -> list[str]:
    """The fields, and what the constructor assigns, but for what a rebuild drops."""
    if codec.is_namedtuple(cls):
        return list(cls._fields)
    fields = [field.name for field in introspection.field_records(cls)]
    names = dict.fromkeys([*fields, *sorted(_built(cls))])
    stored = (stored_name(cls, name) for name in names if not is_dropped(cls, name))
    return [name for name in dict.fromkeys(stored) if not is_dropped(cls, name)]


def derivable(cls: type, names: Iterable[Any]) -> set[str]:
    """Those names that a replay may give, though no instance has been seen to show it.

    They come from a file, and will hold for the whole class, so each must be one that is free.
    """
    if cls not in classes.registered:
        return set()
    rules, parameters = classes.rules_of(cls), constructor_of(cls).parameters.values()
    arguments = {
        name
        for each in parameters
        if each.default is not None
        for name in (each.name, f"_{each.name}")
    }
    return {
        name
        for name in names
        if type(name) is str
        and rules.is_undecided(name)
        and (name in rules.learnt or name not in arguments)
        if name in rules.learnt or name in _built(cls) or not hasattr(cls, name)
    }
