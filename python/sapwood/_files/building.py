"""Makes new values of a saved file's entries, each as its form says. No constructor runs.

`load` without `like=` builds the whole model in this way, and with it only the static values.
Within a static value a person may also change a tuple's length or a dict's keys, or write `null`.
"""

import collections
import enum
from typing import Any

from sapwood import _compat
from sapwood._declare import codec
from sapwood._errors import FormatError, StructureError, brief, first_line, listing, nearest
from sapwood._files import limits, names, numbers, parts, settings
from sapwood._files.entries import Entry
from sapwood._files.matching import Matcher
from sapwood._files.writer import PARTIALS
from sapwood._replay import recipes
from sapwood._rules import classes, introspection, split, static_keys
from sapwood._rules.roles import TRACED_NAMES
from sapwood._rules.wording import show

_CONTAINERS: dict[str, Any] = {
    each.__name__: each for each in (tuple, list, dict, collections.OrderedDict)
}


class Builder:
    def __init__(self, finder: names.Finder, keeps_missing: bool) -> None:
        self.finder = finder
        self.learnt: parts.Learnt = []
        self._decoder = settings.decoder_for(finder, self.learnt)
        self._matcher = Matcher(keeps_missing, self.learnt)
        self._built: dict[Entry, tuple[Any, int] | None] = {}  # None marks one that is under way.
        self._unfolding = limits.Unfolding()

    def build(self, entry: Entry, is_static: bool = False) -> Any:
        is_static = is_static or "static" in entry.notes
        place, entry = entry, entry.target
        self._unfolding.count += 1
        if entry.form == "float" and type(entry.given) is float:
            return entry.given
        if entry in self._built:
            if (built := self._built[entry]) is None:
                raise FormatError(f"{place.label} refers to {entry.label}, which contains it.")
            self._unfolding.repeat(built[1], entry.label)
            return built[0]
        self._built[entry], before = None, self._unfolding.count
        if entry.given is None and (is_static or entry.form in ("none", None)):
            value = None
        elif entry.members is None:
            value = self._single(entry)
        else:
            members = []
            for member in entry.members:
                if member.form is None and not is_static and entry.form not in ("none", None):
                    if member.is_emptied:
                        continue
                    raise _unexpected(entry, member)
                members.append((member, self.build(member, is_static)))
            value = self._holder(entry, members, is_static)
        self._built[entry] = value, self._unfolding.count - before
        return value

    def _single(self, entry: Entry) -> Any:
        given, form = entry.given, entry.form
        if number_type := numbers.type_in(form):
            return number_type.leaf(numbers.to_host(given, number_type, entry.label), entry.label)
        match form:
            case "none" | None:
                return _plain(entry, given)
            case "str" | ["module"] if not isinstance(given, str):
                raise StructureError(
                    f"{entry.label} is {show(given)}, but must be a string. Put it in quotes."
                )
            case "str":
                return given
            case ["module"]:
                return self.finder.find_module(given)
            case ["enum", str(name)]:
                return enum_member(self._decoder.named_class(name, codec.is_enum), entry)
            case "same":
                raise StructureError(
                    f'{entry.label} was saved as a shared container, so it must stay {{"$same": '
                    "path}. Change the value at that path."
                )
            case str():
                raise ValueError(f"{entry.label} has the unknown form {brief(form)}")
        if given is None:
            raise StructureError(f"{entry.label} is null, but must have a value. Give it one.")
        try:
            return settings.read(given, form, self._decoder)
        except FormatError as error:
            raise FormatError(f"{entry.label} cannot be read. {error}") from None
        except codec.DAMAGE as error:
            raise StructureError(
                f"{entry.label} is {brief(given)}, which is no {brief(entry.tag)} "
                f"({first_line(error)}). Correct it, or restore the file from a copy."
            ) from None

    def _holder(self, entry: Entry, members: list[tuple[Entry, Any]], is_static: bool) -> Any:
        if entry.form == "part":
            return self._part(entry, members)
        if isinstance(entry.given, list | tuple) or numbers.has_rows(entry.given):
            return self._sequence(entry, members, is_static)
        if entry.absent and not is_static:
            raise StructureError(
                f"{entry.label} lacks {listing(repr(step.name) for step in entry.absent)}. Put "
                "that back, or pass like= and missing='keep'."
            )
        items = self._by_key(entry, members)
        if entry.tag == "defaultdict":
            return collections.defaultdict(self._decoder.value(entry.form[1]), items)
        return _CONTAINERS[entry.tag or "dict"](items)

    def _sequence(self, entry: Entry, members: list[tuple[Entry, Any]], is_static: bool) -> Any:
        if entry.tag in PARTIALS:
            match [value for _, value in members]:
                case [tuple(args), dict(keywords)] if all(type(key) is str for key in keywords):
                    return PARTIALS[entry.tag](self.function_of(entry), *args, **keywords)
            raise StructureError(
                f"{entry.label} is {show(entry.given)}, but a partial is written as "
                "[[argument, ...], {keyword: value, ...}]."
            )
        if entry.form and not is_static and len(entry.given) != len(entry.form) - 1:
            raise _resized(entry)
        by_index = self._by_key(entry, members)
        if not all(type(index) is int for index in by_index):
            raise StructureError(f"rename= gives a name to an item of {entry.label}. Use an index.")
        return _CONTAINERS[entry.tag or "tuple"](by_index[index] for index in sorted(by_index))

    def function_of(self, partial: Entry) -> Any:
        return self._decoder.value(partial.form[1])

    def _key_of(self, member: Entry) -> Any:
        """What a member is stored under, which for most is just its name."""
        is_as_saved = member.name == member.step.name and "key" in member.notes
        return self._decoder.value(member.notes["key"]) if is_as_saved else member.name

    def _by_key(self, entry: Entry, members: list[tuple[Entry, Any]]) -> dict[Any, Any]:
        items = {}
        for member, value in members:
            if (key := self._key_of(member)) in items:
                raise StructureError(
                    f"{entry.label} would have {brief(key)} twice, once from {member.label}. "
                    "Rename one, or drop it with rename={path: None}."
                )
            items[key] = value
        return items

    def class_of(self, entry: Entry) -> type:
        description = entry.description
        try:
            cls = self.finder.find_class(description["class"])
            is_fit = codec.is_namedtuple(cls) or (
                codec.is_record(cls) and (not description.get("node") or _compat.is_node_class(cls))
            )
            if not is_fit:
                raise settings.unregistered(cls)
        except FormatError as error:
            raise FormatError(
                f"The class of {entry.label} is not known. {error} Or pass like=, which compares "
                "no classes."
            ) from None
        return cls

    def _part(self, entry: Entry, members: list[tuple[Entry, Any]]) -> Any:
        cls = self.class_of(entry)
        stored = self._by_key(entry, members)
        attributes = self._matcher.attributes(cls, entry, [m for m, _ in members], stored)
        if codec.is_namedtuple(cls):
            return tuple.__new__(cls, [attributes[name] for name in cls._fields])  # type: ignore[attr-defined]
        part = introspection.build(cls, attributes)
        if cls in classes.registered:
            recipes.note_stored(part)
            _mark(part, dict(zip(attributes, (m for m, _ in members), strict=False)), attributes)
            if after_rebuild := classes.rules_of(cls).after_rebuild:
                try:
                    after_rebuild(part)
                except Exception as error:
                    raise StructureError(
                        f"{cls.__name__}.__post_init__ fails on {entry.label} "
                        f"({first_line(error)}). Correct its values."
                    ) from error
        return part


def _mark(part: Any, members: dict[Any, Entry], attributes: dict[Any, Any]) -> None:
    """Give the instance the marks that an adapter had put on the saved one."""
    fixed = [key for key, member in members.items() if "fixed" in member.notes]
    if fixed and type(part).__weakrefoffset__:
        split.pin(part, {key: static_keys.snapshot(attributes[key]) for key in fixed})
    free = tuple(key for key, member in members.items() if "free" in member.notes)
    if free and type(part).__dictoffset__:
        introspection.store(part, TRACED_NAMES, free)


def _plain(entry: Entry, given: Any, depth: int = 0) -> Any:
    """A value that has no form to follow. A list becomes a tuple, which any static field takes."""
    if isinstance(given, dict) or (depth and isinstance(given, list)):
        raise StructureError(
            f"{entry.label} is {brief(entry.given)}, but only a number, a string or a list of "
            "those can stand where None was. Pass like= a model that has such a part."
        )
    return tuple(_plain(entry, each, 1) for each in given) if isinstance(given, list) else given


def enum_member(cls: Any, entry: Entry) -> Any:
    """A member is saved by its name, or a flag by its value, and may be typed by either."""
    given = entry.given
    if isinstance(given, str) and given in cls.__members__:
        return cls.__members__[given]
    for member in cls.__members__.values():
        if member is given or static_keys.same_static(member.value, given):
            return member
    if issubclass(cls, enum.Flag) and type(given) is int:
        try:
            return cls(given)
        except ValueError:
            pass
    raise StructureError(
        f"{entry.label} is {brief(given)}, which is no {cls.__name__}."
        + nearest(str(given), cls.__members__)
    )


def _resized(entry: Entry) -> StructureError:
    return StructureError(
        f"{entry.label} has {len(entry.given)} items, but was saved with {len(entry.form) - 1}. "
        "Correct it, or pass like= a model with this many."
    )


def _unexpected(entry: Entry, member: Entry) -> StructureError:
    if isinstance(entry.given, list):
        return _resized(entry)
    known = [step.name for step in entry.absent] or [m.name for m in entry.members or () if m.form]
    return StructureError(
        f"{member.label} was not in the model that was saved.{nearest(str(member.name), known)} "
        "Correct the name, or pass like= a model that has it."
    )
