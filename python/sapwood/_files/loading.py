"""`load`: reads a file or a mapping, renames its values, and builds a model or fills in `like`.

`like` decides the classes, the order and the sharing, and the type of each number. A saved static
value replaces the model's as it is. A typed one takes the type of the model's. Every error of the
modules below is given the file's name here.
"""

import collections
import enum
import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar, overload

import numpy as np

from sapwood import _steps
from sapwood._declare import codec
from sapwood._errors import (
    FormatError,
    OptionError,
    PathError,
    SapwoodError,
    StructureError,
    brief,
    first_line,
    listing,
    nearest,
    type_name,
)
from sapwood._files import disk, numbers
from sapwood._files.building import Builder, enum_member
from sapwood._files.definitions import PARTIALS, Definitions
from sapwood._files.disk import Array
from sapwood._files.numbers import NumberType
from sapwood._files.saving import Writer
from sapwood._files.source import Path, Row, Rule, Source, is_comment, read_renaming
from sapwood._paths import elements, patterns, rebuilding
from sapwood._paths.cursor import Cursor
from sapwood._paths.rebuilding import Changes
from sapwood._replay import recipes
from sapwood._rules import classes, contents, introspection, leaves, static_keys
from sapwood._rules.diagnosis import show
from sapwood._rules.roles import Role, is_keep_marker
from sapwood._steps import Name

_Tree = TypeVar("_Tree")
_Source = str | os.PathLike[str] | Mapping[Any, Any] | list[Any]
_Missing = Literal["error", "keep"]

_Piece = tuple[tuple[Any, ...], str | None, Row]
"""A row that gives numbers of a leaf, with their index and, if it gives only one half, that."""

_SECTIONS = ("model", "form", "types")
_MOST_GAPS_NAMED = 7


@overload
def load(
    source: _Source,
    like: None = None,
    *,
    rename: Mapping[str, Any] | None = None,
    missing: _Missing = "error",
) -> Any: ...
@overload
def load(
    source: _Source,
    like: _Tree,
    *,
    rename: Mapping[str, Any] | None = None,
    missing: _Missing = "error",
) -> _Tree: ...
def load(
    source: _Source,
    like: Any = None,
    *,
    rename: Mapping[str, Any] | None = None,
    missing: _Missing = "error",
) -> Any:
    """The model that `save` wrote; or, with `like`, a copy of that model filled in by name.

    Loading imports nothing, unpickles nothing and calls no constructor. Without `like`, the file's
    classes must have been imported and registered.

    Args:
        source: The path of a file that `save` wrote. With `like`, it may also be that of a typed
            `.json` or `.toml` file, or a mapping from any parser. Its names may be nested, dotted,
            or as `Parameters` prints them.
        like: The model to fill. Each number takes its leaf's type, and classes are not compared.
            The source's static values are applied.
        rename: For each path of the source, the model's path, or None to drop the value. Wildcards
            pair up, as in `{"**.sigma": "**.width"}`. `{"module:Old": New}` follows a class.
        missing: With `"keep"`, what the source lacks keeps its value in `like`, or without `like`
            takes the class's default.

    Examples:
        >>> model = {"lens": {"radius": 1.0, "weights": np.zeros(2)}, "sky": 0.1}
        >>> typed = {"lens": {"r": 3, "weights[1]": "1e-3"}}
        >>> start = sw.load(typed, like=model, rename={"lens.r": "lens.radius"}, missing="keep")
        >>> start["lens"]["radius"], start["lens"]["weights"].tolist(), start["sky"]
        (3.0, [0.0, 0.001], 0.1)
    """
    if missing not in ("error", "keep"):
        raise OptionError(f"missing= was given {brief(missing)}. Pass 'error' or 'keep'.")
    rules, moved = read_renaming({} if rename is None else rename)
    filler = None if like is None else _Filler(like)
    is_path = isinstance(source, str | os.PathLike)
    name = os.fsdecode(source) if is_path else f"the {type_name(source)}"  # type: ignore[arg-type]
    parsed = None if is_path else _as_parsed(source)
    try:
        given, arrays = disk.read(name) if is_path else (parsed, {})
        return _load(given, arrays, filler, rules, Definitions(moved), missing == "keep")
    except (FormatError, PathError, OptionError) as error:
        raise type(error)(f"Cannot load {name}: {error}") from None
    except SapwoodError as error:
        raise StructureError(f"Cannot load {name}: {error}") from error.__cause__


def _as_parsed(source: Any) -> Any:
    if isinstance(source, Mapping | list | tuple):
        return source
    if hasattr(source, "keys"):  # It is a labelled series, say.
        return {key: source[key] for key in source.keys()}  # noqa: SIM118
    hint = " A parser gives None for an empty file." if source is None else ""
    raise OptionError(f"load takes a path or a mapping, but was given {brief(source)}.{hint}")


def _load(
    given: Any,
    arrays: dict[str, Array],
    filler: "_Filler | None",
    rules: list[Rule],
    definitions: Definitions,
    keeps_missing: bool,
) -> Any:
    # A key that the model or a renaming has as one name is no path, and no word of the format.
    keys = {name for rule in rules for selector in rule.old for name in selector.names}
    keys.update(filler.names() if filler else ())
    is_saved = isinstance(given, Mapping) and "sapwood" in given
    is_saved = is_saved and ("sapwood" not in keys or all(word in given for word in _SECTIONS))
    if not is_saved and filler is None:
        raise FormatError(
            'It has no "sapwood" version, so it was not written by save, or is damaged. To read '
            "values by name, pass like= a model to put them in."
        )
    try:
        if is_saved:
            _check_document(given, arrays)
            source = Source(given["model"], given["form"], given["types"], keys)
        else:
            source = Source(given, None, {}, keys)
        if rules:
            source.rename(rules, filler.root if filler else None)
        builder = Builder(source, arrays, definitions, keeps_missing)
        if filler:
            filler.take(builder, is_saved, keeps_missing)
        else:
            model = builder.build(source.root)
    except codec.DAMAGE as error:
        if isinstance(error, SapwoodError) or not is_saved:
            raise
        raise FormatError(
            f'Its "form" or "types" are damaged ({first_line(error)}). Restore it from a copy, or '
            'load only its values: load(json.load(file)["model"], like=model).'
        ) from error
    if filler:  # This runs other people's code, whose errors are no sign of damage.
        model = filler.filled()
    definitions.adopt_learnt()
    return model


def _check_document(document: Mapping[str, Any], arrays: dict[str, Array]) -> None:
    version = document["sapwood"]
    if type(version) in (int, float) and version > disk.VERSION:
        raise FormatError(
            f"It is in format {brief(version)}, but this release reads format {disk.VERSION}. "
            "Upgrade sapwood."
        )
    if isinstance(version, bool) or version != disk.VERSION:
        raise FormatError(
            f'Its "sapwood" is {brief(version)}, but must be the number of a format, such as '
            f"{disk.VERSION}. Restore it from a copy."
        )
    if lacking := [f'"{word}"' for word in _SECTIONS if document.get(word, ...) is ...]:
        raise FormatError(f"It lacks {listing(lacking)}. Restore it from a copy.")
    strays = [key for key in document if key not in ("sapwood", "arrays", *_SECTIONS)]
    if strays := [brief(key) for key in strays if not is_comment(key)]:
        raise FormatError(
            f'It has {listing(strays)} outside "model", where it would have no effect. Move that, '
            'or call it "$comment".'
        )
    if odd := sorted(set(document.get("arrays", ())) ^ set(arrays)):
        raise FormatError(
            f"Its list of arrays and its members differ in {listing(odd)}. Restore it from a copy."
        )


class _Filler(Changes):
    """Finds the place in `like` for each row of a source, and then rebuilds all of the model."""

    def __init__(self, like: Any) -> None:
        self.root = Cursor(like)
        if self.root.inner is None and classes.can_register(type(like)):
            raise StructureError(
                f"JAX sees the {type_name(like)} given as like= as one leaf. Pass it to "
                "register_model."
            )
        super().__init__(rebuilding.repeats_in(self.root))
        self._pieces: dict[Cursor, list[_Piece]] = collections.defaultdict(list)
        self._numbers: dict[Cursor, Any] = {}  # These are the leaves that the pieces make.
        self._gaps: dict[Cursor, list[str]] = {}  # No piece gives these numbers of a leaf.
        self._wholes: dict[Cursor, tuple[Any, Row]] = {}  # These values replace the model's.
        self._by_name: set[Cursor] = set()  # These nodes are filled member by member.
        self._kept: dict[Cursor, dict[Any, Any]] = {}  # Its class derives these saved values.
        self._followed: set[tuple[Cursor, Path]] = set()
        self._unknown: list[tuple[Cursor, Row]] = []

    def names(self) -> Iterator[Name]:
        """Every name in the model."""
        for cursor in self.root.walk(not_below=self.repeats):
            name = cursor.step.name
            yield name.text if isinstance(name, _steps.Label) else name
            if cursor.is_static and contents.is_container(cursor.value):
                for value in contents.walk(cursor.value, contents.container_items):
                    yield from value if isinstance(value, dict) else ()

    def take(self, builder: Builder, is_saved: bool, keeps_missing: bool) -> None:
        """Find a place for each of the source's values, and a value for each place."""
        self._builder, self._source, self._is_saved = builder, builder.source, is_saved
        self._fill(self.root, self._source.root)
        for cursor, (_, row) in self._wholes.items():
            if cursor in self._by_name or cursor in self._pieces:
                raise _given_twice(cursor, [row])
        for cursor, pieces in self._pieces.items():
            self._numbers[cursor] = self._leaf(cursor, pieces)
        if self._unknown:
            raise self._unknown_error()
        if not keeps_missing and (missing := self._missing()):
            raise StructureError(
                f"It lacks {listing(missing)}. Add {'them' if missing[1:] else 'that'}, or pass "
                "missing='keep' to keep what like= has."
            )

    def _fill(self, cursor: Cursor, place: Row) -> None:
        cursor, row = self.repeats.get(cursor, cursor), self._source.target(place)
        if row is not place:
            if (cursor, row.path) in self._followed:
                return
            self._followed.add((cursor, row.path))
        if row.group is not None and row.is_emptied and cursor.inner is None:
            return
        wanted = _number_type(cursor)
        if wanted and _takes_the_leafs_type(cursor, row, wanted):
            leaves.require_bare(cursor.value, f"like='s {cursor.label}", "load")
            self._pieces[cursor] += self._pieces_of(cursor, wanted, row, ())
        elif not self._goes_by_name(cursor, row):
            self._put_whole(cursor, place, row)
        else:
            self._by_name.add(cursor)
            for member in self._members(cursor, row):
                if inner := _member_named(cursor, member.name):
                    self._fill(inner, member)
                elif self._is_saved and member.form and _was_kept(cursor, member.name):
                    self._kept.setdefault(cursor, {})[member.name] = self._builder.build(member)
                elif not member.is_emptied:
                    self._unknown.append((cursor, member))

    def _goes_by_name(self, cursor: Cursor, row: Row) -> bool:
        value = cursor.value
        if row.form is None:
            if row.is_group or (not cursor.is_static and cursor.inner):
                return True
            items = self._source.members(row) if isinstance(value, tuple | list) else None
            return bool(items) and len(items or ()) == len(value)
        if not cursor.is_static:
            if row.tag in PARTIALS:  # Its function is a static value.
                return self._builder.function_of(row) is getattr(value, "func", None)
            return row.form != "none" and bool(cursor.inner)
        is_part = codec.is_record(type(value)) or codec.is_namedtuple(type(value))
        if row.form != "part" or row.given is None or not is_part or cursor.inner is None:
            return False
        try:  # A setting of another class is another setting, unless its class is just gone.
            return self._builder.class_of(row) is type(value)
        except FormatError:
            return True

    def _members(self, cursor: Cursor, row: Row) -> list[Row]:
        saved = numbers.type_in(row.form)
        if saved and saved.shape:  # An array has since become a tuple.
            row = row._replace(given=self._builder.numbers(row, saved), form=None)
        if (members := self._source.members(row)) is None:
            raise StructureError(
                f"{row} is {show(row.given)}, but like= has a {type_name(cursor.value)} there. "
                f"Give a value for each of {listing(each.path for each in cursor.inner or ())}."
            )
        return members

    def _put_whole(self, cursor: Cursor, place: Row, row: Row) -> None:
        if row.form is None:
            value = self._typed_setting(cursor.value, row)
        else:
            value = self._builder.build(row._replace(is_static=row.is_static or cursor.is_static))
        earlier, first = self._wholes.setdefault(cursor, (value, place))
        if earlier is not value and not static_keys.same_static(earlier, value):
            raise _given_twice(cursor, [first, place])

    def _typed_setting(self, old: Any, row: Row) -> Any:
        """A typed value is read as if it had been saved with the form of the model's."""
        given = row.given
        if given is None or (type(given) is type(old) and not contents.is_container(old)):
            return given
        if isinstance(old, enum.Enum):
            return enum_member(type(old), row)
        if callable(old) and callable(given):
            return given
        try:
            form = Writer(old).document()["form"]
        except SapwoodError:
            raise StructureError(
                f"{row} is {show(given)}, but like= has {show(old)} there, which no typed value "
                "can stand for. Leave the name out, and set it with sapwood.update."
            ) from None
        if form == "part":
            raise StructureError(
                f"{row} is {show(given)}, but like= has a {type_name(old)} there. Give its "
                "attributes by name."
            )
        return self._builder.build(row._replace(form=form, is_static=True))

    def _pieces_of(self, cursor: Cursor, wanted: NumberType, row: Row, names: Path) -> list[_Piece]:
        """What a row gives of a leaf. `names`, such as those of `[1].real`, lead to the row."""
        ending = elements.read_ending(names) if names else ((), None)
        if ending is None or (names and not _is_piece(*ending, wanted)):
            found = f"an array of the shape {wanted.shape}" if wanted.shape else "one number"
            raise StructureError(
                f"It has {row}, but like= has {found} there, in {cursor.label}. Correct the name, "
                "or pass like= a model with this shape."
            )
        row = self._source.target(row)
        is_opened = (row.is_group and wanted.dtype.names is None) or row.tag in ("tuple", "list")
        if not is_opened or (members := self._source.members(row)) is None:
            return [(*ending, row)]
        return [
            piece
            for member in members
            if not member.is_emptied
            for piece in self._pieces_of(cursor, wanted, member, (*names, member.name))
        ]

    def _leaf(self, cursor: Cursor, pieces: list[_Piece]) -> Any:
        wanted = _number_type(cursor)
        assert wanted
        if len(pieces) == 1 and pieces[0][:2] == ((), None):
            return wanted.leaf(self._builder.numbers(pieces[0][2], wanted), pieces[0][2])
        is_abstract = leaves.is_abstract(cursor.value)
        array = np.zeros(wanted.shape, wanted.dtype)
        if not is_abstract:
            array[...] = numbers.on_host(cursor.value)
        halves = elements.HALVES if numbers.category(wanted.dtype) is complex else (None,)
        is_given = {half: np.zeros(wanted.shape, bool) for half in halves}
        written = []
        for key, half, row in pieces:
            view = (getattr(array, half) if half else array)[(*key, ...)]
            part = NumberType("numpy", view.dtype, view.shape) if key or half else wanted
            view[...] = self._builder.numbers(row, part)
            written.append((view, view.copy(), row))
            for each in (half,) if half else halves:
                is_given[each][key] = True
        for view, own, row in written:  # A later piece may have overwritten it. NaN equals NaN.
            if np.any((view != own) & ((view == view) | (own == own))):
                raise _given_twice(cursor, [row, pieces[-1][2]])
        self._gaps[cursor] = [
            elements.name_of(cursor.label, key, half)
            for half in halves
            for key in np.argwhere(~is_given[half])[:_MOST_GAPS_NAMED].tolist()
        ]
        if is_abstract and self._gaps[cursor]:
            raise StructureError(
                f"It lacks {listing(self._gaps[cursor])}, and like= has only a shape for "
                f"{cursor.label}. Give the whole array."
            )
        return wanted.leaf(array, cursor.label)

    def _missing(self) -> list[str]:
        """A saved file must have everything. Typed values need only have the model's numbers."""
        missing: list[str] = []
        pending = [self.root]
        while pending:
            cursor = pending.pop()
            if cursor in self._wholes or cursor in self.repeats or is_keep_marker(cursor.step.name):
                continue
            if cursor in self._numbers:
                missing += self._gaps.get(cursor, ())
            elif cursor not in self._by_name and self._is_saved:
                missing.append(cursor.label)
            elif cursor in self._by_name or not cursor.is_static:
                pending += reversed(cursor.inner or ())
                if cursor.inner is None and leaves.is_numeric(cursor.value):
                    missing.append(cursor.label)
        return missing

    def _unknown_error(self) -> StructureError:
        holder, row = self._unknown[0]
        path, old = holder.path_to(row.name), _steps.path(row.path)
        if holder.is_registered and classes.rules_for(holder.value).is_dropped(row.name):
            return StructureError(
                f"It has a value for {path}, but {type_name(holder.value)}.{row.name} is derived "
                "or transient, so that would be lost. Leave it out, or pass "
                f"rename={{{old!r}: None}}."
            )
        if isinstance(holder.value, tuple | list) and type(row.name) is int:
            return StructureError(
                f"It has {path}, but like='s {holder.label} has only {len(holder.value)} items. "
                f"Pass like= a model with as many, or rename={{{old!r}: None}}."
            )
        known = [*self._missing(), *(each.path for each in holder.inner or ())]
        hint = nearest(path, known[: patterns.MOST_PATHS_COMPARED])
        others = listing(each.path_to(member.name) for each, member in self._unknown)
        return StructureError(
            f"It has {others}, which like= lacks.{hint} Correct the name, or pass "
            f"rename={{{old!r}: the new path or None}}."
        )

    def filled(self) -> Any:
        """A copy of the model that shares nothing with it that could be edited."""
        ends = []
        for cursor in self.root.walk(not_below=self.repeats.keys() | self._wholes.keys()):
            if cursor.is_static or cursor.value is None or cursor in self._wholes:
                continue
            if cursor.inner is not None:
                self.opened.add(cursor)
                continue
            ends.append(cursor)
            is_given = cursor in self._numbers
            cursor.hold(self._numbers.pop(cursor) if is_given else leaves.unshared(cursor.value))
        for cursor, value in self._numbers.items():  # Those that are left are static.
            self.replace(cursor, value)
        for cursor, (value, _) in self._wholes.items():
            self.replace(cursor, value)
        try:
            model = self.result(self.root)
        except SapwoodError:
            raise
        except Exception as error:  # It is from a `__post_init__`, or another library's unflatten.
            raise StructureError(
                f"like= cannot be rebuilt with these values ({first_line(error)}). Correct them."
            ) from error
        for cursor in ends:  # Cursors refer to each other, so they would keep large arrays alive.
            cursor.hold(None)
        return model

    def rebuilt(self, cursor: Cursor) -> Any:
        part = super().rebuilt(cursor)
        for name, value in self._kept.get(cursor, {}).items():
            introspection.store(part, name, value)
            recipes.note_stored(part)
        return part


def _number_type(cursor: Cursor) -> NumberType | None:
    """The type of the model's number. An int that was given for a float parameter takes floats."""
    number_type = numbers.type_of(cursor.value)
    if number_type and number_type.holder == "int":
        members = (each for each in cursor.lineage() if each.parent and each.parent.is_registered)
        member = next(members, None)
        role = member and classes.rules_of(type(member.holder)).role_of(member.step.name)
        if role is Role.BY_VALUE_OR_INT:
            return numbers.REAL
    return number_type


def _takes_the_leafs_type(cursor: Cursor, row: Row, wanted: NumberType) -> bool:
    if row.form == "none" and row.given is None:
        return False
    if not cursor.is_static:
        return True
    if row.form is None:
        return row.given is not None
    # What was fitted then may be fixed now, and is still the same number.
    return not row.is_static and wanted.holder == "float" and bool(numbers.type_in(row.form))


def _is_piece(key: tuple[Any, ...], half: str | None, wanted: NumberType) -> bool:
    has_half = half is None or numbers.category(wanted.dtype) is complex
    return has_half and all(type(n) is int for n in key) and elements.is_within(key, wanted.shape)


def _member_named(cursor: Cursor, name: Name) -> Cursor | None:
    """A parser gives every key as a string, and a namedtuple as a list."""
    if inner := cursor.named(name):
        return inner
    if (
        type(name) is int
        and isinstance(cursor.value, tuple)
        and 0 <= name < len(cursor.inner or ())
    ):
        return (cursor.inner or [])[name]
    return patterns.named(cursor, patterns.literal(_steps.bare(name), in_brackets=True).names)


def _was_kept(cursor: Cursor, name: Name) -> bool:
    """Whether this part derives the attribute, although one that was saved may have kept it."""
    return cursor.is_registered and (
        is_keep_marker(name) or name in classes.rules_for(cursor.value).learnt
    )


def _given_twice(cursor: Cursor, rows: list[Row]) -> StructureError:
    places = listing(dict.fromkeys(map(str, rows)))
    return StructureError(
        f"It gives {cursor.label} two different values, in {places}. Keep one, or pass like= a "
        "model in which they are separate."
    )
