"""Makes new values of a source's rows, each as its form says. No constructor runs.

`load` without `like=` builds the whole model in this way, and with it only the static values. Each
part is held against its class as that is today. Within a static value a person may also change a
tuple's length or a dict's keys, or write `null`.
"""

import collections
import contextlib
import enum
from typing import Any

from sapwood import _compat, _steps
from sapwood._declare import codec, hooks
from sapwood._errors import FormatError, StructureError, brief, first_line, listing, nearest
from sapwood._files import definitions, numbers
from sapwood._files.definitions import PARTIALS, Definitions
from sapwood._files.disk import Array
from sapwood._files.numbers import NumberType
from sapwood._files.source import Row, Source
from sapwood._replay import recipes
from sapwood._rules import classes, introspection, leaves, limits, split, static_keys
from sapwood._rules.diagnosis import show
from sapwood._rules.roles import TRACED_NAMES

_CONTAINERS: dict[str, Any] = {
    each.__name__: each for each in (tuple, list, dict, collections.OrderedDict)
}
_ATOM_FORMS = {float: "float", int: "int", str: "str", bool: "bool"}
_NOTHING: Any = object()

_Members = dict[Any, tuple[Row, Any]]
"""Each member's row and value, by the key under which it is to be stored."""


class Builder:
    def __init__(
        self, source: Source, arrays: dict[str, Array], found: Definitions, keeps_missing: bool
    ) -> None:
        self.source, self._arrays = source, arrays
        self._definitions, self._keeps_missing = found, keeps_missing
        # What the source has once is made once. Each row is kept, so that its ids stay taken.
        self._made: dict[object, tuple[Row, Any, int]] = {}
        self._converted: dict[object, tuple[Row, Array]] = {}
        # Pins and hooks read a part once it is built, so its size cannot be checked afterwards.
        self._size = self._repeated = 0
        self._taken: set[str] = set()  # A leaf has each of these arrays of the archive.
        self._fitting: set[tuple[Any, ...]] = set()  # These labels and keys need no second look.

    def build(self, place: Row) -> Any:
        self._size += 1
        if _ATOM_FORMS.get(type(place.given), _NOTHING) == place.form:
            return place.given
        row = self.source.target(place)
        key = row.path, id(row.given), id(row.form)
        if key in self._made:
            _, value, size = self._made[key]
            if value is _NOTHING:
                raise FormatError(f"{place} refers to {row}, which contains it.")
            self._size, self._repeated = self._size + size, self._repeated + size
            if self._repeated > limits.MOST_REPEATED:
                raise limits.too_large(str(row))
            return value
        self._made[key], before = (row, _NOTHING, 0), self._size
        if row.given is None and (row.is_static or row.form in ("none", None)):
            value = None
        elif (rows := self.source.members(row)) is None:
            value = self._single(row)
        else:
            value = self._holder(row, self._members(row, rows))
        self._made[key] = row, value, self._size - before
        return value

    def numbers(self, row: Row, wanted: NumberType) -> Any:
        """The row's numbers as `to_host` gives them, in memory that is not the caller's."""
        given, key = row.given, (row.path, id(row.given), wanted)
        if type(given) is float and wanted.holder == "float" and row.form in ("float", None):
            return given
        if key in self._converted:
            return self._converted[key][1]
        saved, is_spare = numbers.type_in(row.form), False
        if saved and saved.key and wanted.key and saved.key != wanted.key:
            raise StructureError(
                f"{row} is a random key of {saved.key}, but like= has one of {wanted.key}. Make "
                f"that with jax.random.key(0, impl={saved.key!r})."
            )
        if saved and type(given) is dict and "$array" in given:
            name, given = given["$array"], self._archived(row, saved)
            is_spare = name not in self._taken
            self._taken.add(name)
        elif saved:
            self.source.count_unwritten(saved._replace(shape=wanted.shape).padding)
        # Only the saved dtype tells what its digits stand for. A person may have given an array
        # the model's new shape, though.
        if saved and saved.dtype.kind not in "biuO":
            given = numbers.to_host(given, NumberType("numpy", saved.dtype, wanted.shape), row)
        host = numbers.to_host(given, wanted, row)
        host = host if is_spare else leaves.unshared(host)
        if wanted.shape:
            self._converted[key] = row, host
        return host

    def _archived(self, row: Row, saved: NumberType) -> Array:
        name = row.given["$array"]
        if not isinstance(name, str) or name not in self._arrays:
            raise FormatError(
                f"{row} refers to the array {brief(name)}, which is absent. Load the whole .npz "
                "file, or restore it from a copy."
            )
        array, dtype = self._arrays[name], saved.dtype
        may_be_bits = dtype.names is not None or not numbers.is_numpys(dtype)
        is_bits = may_be_bits and array.dtype == numbers.bits_dtype(dtype)
        if not is_bits and array.dtype != dtype:  # It will be converted, and so may grow.
            self.source.count_unwritten(saved._replace(shape=array.shape).padding)
        return array.view(dtype) if is_bits else array

    def _single(self, row: Row) -> Any:
        given, form = row.given, row.form
        if number_type := numbers.type_in(form):
            return number_type.leaf(self.numbers(row, number_type), row)
        match form:
            case "none" | None:
                return _plain(row)
            case "str" | ["module"] if not isinstance(given, str):
                raise StructureError(
                    f"{row} is {show(given)}, but must be a string. Put it in quotes."
                )
            case "str":
                return given
            case ["module"]:
                return self._definitions.find_module(given)
            case ["enum", str(name)]:
                return enum_member(self._definitions.decoder.named_class(name, codec.is_enum), row)
            case "same":
                raise StructureError(
                    f'{row} was saved as a shared container, so it must stay {{"$same": path}}. '
                    "Change the value at that path."
                )
            case str():
                raise ValueError(f"{row} has the unknown form {brief(form)}")
        if given is None:
            raise StructureError(f"{row} is null, but must have a value. Give it one.")
        try:
            return self._definitions.read_setting(given, form)
        except FormatError as error:
            raise FormatError(f"{row} cannot be read. {error}") from None
        except codec.DAMAGE as error:
            raise StructureError(
                f"{row} is {brief(given)}, which is no {brief(row.tag)} ({first_line(error)}). "
                "Correct it, or restore the file from a copy."
            ) from None

    def _members(self, holder: Row, rows: list[Row]) -> _Members:
        is_fixed = holder.form is not None and not holder.is_static
        is_sequence = isinstance(holder.given, list | tuple) and holder.tag not in PARTIALS
        if is_fixed and is_sequence and len(holder.given) != len(holder.form) - 1:
            raise StructureError(
                f"{holder} has {len(holder.given)} items, but was saved with "
                f"{len(holder.form) - 1}. Correct it, or pass like= a model with this many."
            )
        members: _Members = {}
        for row in rows:
            if row.form is None and is_fixed:
                if row.is_emptied:
                    continue
                known = self.source.absent(holder) or [each.name for each in rows if each.form]
                raise StructureError(
                    f"{row} was not in the model that was saved.{nearest(str(row.name), known)} "
                    "Correct the name, or pass like= a model that has it."
                )
            key = row.name.text if isinstance(row.name, _steps.Label) else row.name
            if "key" in row.notes and row.name == row.path[-1]:
                key = self._definitions.decoder.value(row.notes["key"])
            if key in members:
                raise StructureError(
                    f"{holder} would have {brief(key)} twice, once from {row}. Rename one, or drop "
                    "it with rename={path: None}."
                )
            members[key] = row, self.build(row)
        return members

    def _holder(self, row: Row, members: _Members) -> Any:
        if row.form == "part":
            return self._part(row, members)
        items = {key: value for key, (_, value) in members.items()}
        if row.tag in PARTIALS:
            match list(items.values()):
                case [tuple(args), dict(keywords)] if all(type(key) is str for key in keywords):
                    return PARTIALS[row.tag](self.function_of(row), *args, **keywords)
            raise StructureError(
                f"{row} is {show(row.given)}, but a partial is written as "
                "[[argument, ...], {keyword: value, ...}]."
            )
        if isinstance(row.given, list | tuple) or numbers.has_rows(row.given):
            if not all(type(index) is int for index in items):
                raise StructureError(f"rename= gives a name to an item of {row}. Use an index.")
            return _CONTAINERS[row.tag or "tuple"](items[index] for index in sorted(items))
        if not row.is_static and (absent := self.source.absent(row)):
            raise StructureError(
                f"{row} lacks {listing(map(repr, absent))}. Put that back, or pass like= and "
                "missing='keep'."
            )
        if row.tag == "defaultdict":
            return collections.defaultdict(self.function_of(row), items)
        return _CONTAINERS[row.tag or "dict"](items)

    def function_of(self, row: Row) -> Any:
        """The function of a partial, or the factory of a defaultdict."""
        return self._definitions.decoder.value(row.form[1])

    def class_of(self, row: Row) -> Any:
        description = self.source.description(row)
        try:
            cls = self._definitions.find_class(description["class"])
            is_fit = codec.is_namedtuple(cls) or (
                codec.is_record(cls) and (not description.get("node") or _compat.is_node_class(cls))
            )
            if not is_fit:
                raise definitions.unregistered(cls)
        except FormatError as error:
            raise FormatError(
                f"The class of {row} is not known. {error} Or pass like=, which compares no "
                "classes."
            ) from None
        return cls

    def _part(self, row: Row, members: _Members) -> Any:
        cls = self.class_of(row)
        attributes, marks = {}, collections.defaultdict(list)
        for key, (member, value) in members.items():
            if member.name != member.path[-1]:
                key = definitions.stored_name(cls, key)
            attributes[key] = value
            for word in member.notes:
                marks[word].append(key)
        if row.group is not None or (row.given["$type"], *attributes) not in self._fitting:
            rows = dict(zip(attributes, (member for member, _ in members.values()), strict=True))
            attributes |= self._defaults(cls, row, rows)
        if codec.is_namedtuple(cls):
            return tuple.__new__(cls, [attributes[name] for name in cls._fields])
        part = introspection.build(cls, attributes)
        if cls not in classes.registered:
            return part
        recipes.note_stored(part)
        if "fixed" in marks and cls.__weakrefoffset__:
            split.pin(part, {key: static_keys.snapshot(attributes[key]) for key in marks["fixed"]})
        if "free" in marks and cls.__dictoffset__:
            introspection.store(part, TRACED_NAMES, tuple(marks["free"]))
        if after_rebuild := classes.rules_of(cls).after_rebuild:
            try:
                after_rebuild(part)
            except Exception as error:
                raise StructureError(
                    f"{cls.__name__}.__post_init__ fails on {row} ({first_line(error)}). Correct "
                    "its values."
                ) from error
        return part

    def _defaults(self, cls: type, row: Row, rows: dict[Any, Row]) -> dict[Any, Any]:
        """Refuse attributes that do not fit the class, and give defaults for its new ones."""
        description, expected = self.source.description(row), definitions.expected_names(cls)
        derived = definitions.derivable(cls, description.get("derived", ())) - rows.keys()
        ranks = codec.checked_ranks(description.get("ranks", {}))
        if cls in classes.registered:
            self._definitions.learnt.append((cls, {"computed": derived, "ranks": ranks}))
            derived = derived | classes.rules_of(cls).learnt
        excused, absent = {*rows, *description.get("unset", ()), *derived}, self.source.absent(row)
        missing = [name for name in dict.fromkeys([*expected, *absent]) if name not in excused]
        for key, member in rows.items():
            if not _can_hold(cls, key) or not (key in expected or "extra" in member.notes):
                raise _unknown_error(cls, member, key, missing, expected)
        if not missing and row.group is None:
            self._fitting.add((row.given["$type"], *rows))
        defaults = {name: _default(cls, name) for name in missing}
        for name, default in defaults.items():
            if default is not _NOTHING and self._keeps_missing:
                continue
            if name in description.get("derived", ()) and cls in classes.registered:
                call = f"register_model({cls.__name__}, derived={name!r})"
                fix = f"It was derived when it was saved, so call {call} first."
            elif name in absent:
                fix = "It was saved with one, so put that back; or pass like= and missing='keep'."
            elif default is not _NOTHING:
                fix = "To take its default, pass missing='keep'."
            else:
                fix = (
                    "If the class has gained it, pass like= a model that has it, and "
                    "missing='keep'. If it was transient, register the class with that option."
                )
            path, site = _steps.path([*row.path, name]), _steps.attribute(cls, name)
            raise StructureError(f"It lacks {path}, the value of {site}. {fix}")
        return defaults


def _plain(row: Row) -> Any:
    """A value that has no form to follow. A list becomes a tuple, which any static field takes."""
    items = row.given if isinstance(row.given, list) else [row.given]
    if any(isinstance(each, dict | list) for each in items):
        raise StructureError(
            f"{row} is {brief(row.given)}, but only a number, a string or a list of those can "
            "stand where None was. Pass like= a model that has such a part."
        )
    return tuple(items) if items is row.given else row.given


def enum_member(cls: Any, row: Row) -> Any:
    """A member is saved by its name, or a flag by its value, and may be typed by either."""
    given = row.given
    if isinstance(given, str) and given in cls.__members__:
        return cls.__members__[given]
    for member in cls.__members__.values():
        if member is given or static_keys.same_static(member.value, given):
            return member
    if issubclass(cls, enum.Flag) and type(given) is int:
        with contextlib.suppress(ValueError):
            return cls(given)
    hint = nearest(str(given), cls.__members__)
    raise StructureError(f"{row} is {brief(given)}, which is no {cls.__name__}.{hint}")


def _can_hold(cls: Any, key: Any) -> bool:
    if issubclass(cls, tuple):
        return key in cls._fields
    # The hook of `rerun_post_init` would call a stored `__post_init__` in the place of the class's.
    is_special = str(key).startswith("__") and callable(introspection.find_in_mro(cls, key))
    has_room = cls.__dictoffset__ or introspection.slot_for(cls, key)
    return bool(has_room) and not is_special and not definitions.is_dropped(cls, key)


def _default(cls: type, name: Any) -> Any:
    if issubclass(cls, tuple):
        return getattr(cls, "_field_defaults", {}).get(name, _NOTHING)
    for field in introspection.fields_of(cls):
        if field.name == name and hooks.has_default(field):
            return hooks.default_of(field)
    value = introspection.find_in_mro(cls, name, _NOTHING)
    return _NOTHING if hasattr(type(value), "__get__") else value


def _unknown_error(
    cls: type, member: Row, key: Any, missing: list[Any], expected: list[str]
) -> StructureError:
    site, old = _steps.attribute(cls, key), f"**{_steps.step(member.path[-1]).text}"
    if definitions.is_dropped(cls, key):
        return StructureError(
            f"It has a value for {member}, but {site} is now derived or transient. To load "
            f"without that value, pass rename={{{old!r}: None}}."
        )
    new = f"**{_steps.step(missing[0]).text}" if len(missing) == 1 else "**.new_name"
    hint = (
        f" It now has {listing(map(brief, missing))}." if missing else nearest(str(key), expected)
    )
    return StructureError(
        f"It has {member}, but there is no {site}.{hint} Pass rename={{{old!r}: {new!r}}}, or None "
        "for the new name to drop the value."
    )
