"""Holds a saved part's attributes against its class as that is today. `parts` says why."""

from typing import Any

from sapwood._declare import codec, hooks
from sapwood._errors import StructureError, brief, listing, nearest
from sapwood._files import parts
from sapwood._files.entries import Entry
from sapwood._rules import classes, introspection
from sapwood._steps import attribute, step

_NO_DEFAULT: Any = object()


class Matcher:
    def __init__(self, keeps_missing: bool, learnt: parts.Learnt) -> None:
        self._keeps_missing, self._learnt = keeps_missing, learnt
        self._unchanged: set[str] = set()  # These labels of the file fit their classes as they are.

    def attributes(
        self, cls: type, entry: Entry, members: list[Entry], stored: dict[Any, Any]
    ) -> dict[Any, Any]:
        """What the instance is to store: the members in their order, and then any defaults."""
        description, label = entry.description, entry.given["$type"]
        is_as_saved = not (
            entry.is_altered or entry.absent or len(members) > len(description["holds"])
        )
        if is_as_saved and label in self._unchanged:
            return stored
        expected, attributes, unknown = parts.expected_names(cls), {}, []
        for member, (key, value) in zip(members, stored.items(), strict=True):
            if member.name != member.step.name:
                key = parts.stored_name(cls, key)
            attributes[key] = value
            if not _can_hold(cls, key) or not (key in expected or _was_extra(member)):
                unknown.append((member, key))
        derived = parts.derivable(cls, description.get("derived", ())) - attributes.keys()
        ranks = codec.checked_ranks(description.get("ranks", {}))
        if cls in classes.registered:
            self._learnt.append((cls, {"computed": derived, "ranks": ranks}))
            derived |= classes.rules_of(cls).learnt
        excused = {*attributes, *description.get("unset", ()), *derived}
        deleted = [each.name for each in entry.absent]
        missing = [name for name in dict.fromkeys([*expected, *deleted]) if name not in excused]
        for member, key in unknown:
            raise _unknown_error(cls, member, key, missing, expected)
        if is_as_saved and not missing:
            self._unchanged.add(label)
        for name in missing:
            attributes[name] = _default(cls, name) if self._keeps_missing else _NO_DEFAULT
            if attributes[name] is _NO_DEFAULT:
                raise _missing_error(cls, entry, name)
        return attributes


def _was_extra(member: Entry) -> bool:
    """Whether the class did not expect it when it was saved either, as one of `**kwargs`."""
    saved_in = member.parent
    if saved_in is None or saved_in.form != "part" or member.form is None:
        return False
    key = member.notes.get("key", member.step.name)
    return type(key) is not str or key in saved_in.description.get("extra", ())


def _can_hold(cls: Any, key: Any) -> bool:
    if issubclass(cls, tuple):
        return key in cls._fields
    # The hook of `rerun_post_init` would call a stored `__post_init__` in the place of the class's.
    is_special = str(key).startswith("__") and callable(introspection.find_in_mro(cls, key))
    has_room = cls.__dictoffset__ or introspection.slot_for(cls, key)
    return bool(has_room) and not is_special and not parts.is_dropped(cls, key)


def _default(cls: type, name: Any) -> Any:
    if issubclass(cls, tuple):
        return getattr(cls, "_field_defaults", {}).get(name, _NO_DEFAULT)
    for field in introspection.fields_of(cls):
        if field.name == name and hooks.has_default(field):
            return hooks.default_of(field)
    value = introspection.find_in_mro(cls, name, _NO_DEFAULT)
    return _NO_DEFAULT if hasattr(type(value), "__get__") else value


def _unknown_error(
    cls: type, member: Entry, key: Any, missing: list[Any], expected: list[str]
) -> StructureError:
    site, old = attribute(cls, key), f"**{member.step.text}"
    if parts.is_dropped(cls, key):
        return StructureError(
            f"It has a value for {member.label}, but {site} is now derived or transient. To load "
            f"without that value, pass rename={{{old!r}: None}}."
        )
    new = f"**{step(missing[0]).text}" if len(missing) == 1 else "**.new_name"
    hint = (
        f" It now has {listing(map(brief, missing))}." if missing else nearest(str(key), expected)
    )
    return StructureError(
        f"It has {member.label}, but there is no {site}.{hint} Pass rename={{{old!r}: {new!r}}}, "
        "or None for the new name to drop the value."
    )


def _missing_error(cls: type, entry: Entry, name: Any) -> StructureError:
    site = attribute(cls, name)
    if name in entry.description.get("derived", ()) and cls in classes.registered:
        call = f"register_model({cls.__name__}, derived={name!r})"
        fix = f"It was derived when it was saved, so call {call} first."
    elif any(each.name == name for each in entry.absent):
        fix = "It was saved with one, so put that back; or pass like= and missing='keep'."
    elif _default(cls, name) is not _NO_DEFAULT:
        fix = "To take its default, pass missing='keep'."
    else:
        fix = (
            "If the class has gained it, pass like= a model that has it, and missing='keep'. If it "
            "was transient, register the class with that option."
        )
    path = (entry.path + step(name).text).removeprefix(".")
    return StructureError(f"It lacks {path}, the value of {site}. {fix}")
