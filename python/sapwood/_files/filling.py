"""`load(source, like=model)`: pours a source's entries into a copy of a model, by name.

The model decides the classes, the order and the sharing, and the type of each number. A saved
static value replaces the model's as it is. A typed one takes the type of the model's.
"""

import enum
from typing import Any

from sapwood._declare import codec
from sapwood._errors import (
    FormatError,
    SapwoodError,
    StructureError,
    first_line,
    listing,
    nearest,
    type_name,
)
from sapwood._files import building, numbers
from sapwood._files.entries import Entry, spellings
from sapwood._files.leaf_filling import LeafFiller
from sapwood._files.writer import PARTIALS, Writer
from sapwood._paths import sharing
from sapwood._paths.changes import Changes
from sapwood._paths.cursor import Cursor
from sapwood._replay import recipes
from sapwood._rules import classes, contents, introspection, leaves, meanings, static_keys
from sapwood._rules.roles import Role, is_keep_marker
from sapwood._rules.wording import show
from sapwood._steps import Name

_MOST_PATHS_COMPARED = 2000


class Filler:
    """Fills the tree at `root`, whose cursors it uses up."""

    def __init__(self, root: Cursor, builder: building.Builder, is_saved: bool) -> None:
        self._root, self._builder, self._is_saved = root, builder, is_saved
        self._repeats = sharing.repeats_in(root)
        self._leaves: dict[Cursor, LeafFiller] = {}
        self._wholes: dict[Cursor, tuple[Any, Entry]] = {}  # These values replace the model's.
        self._opened: set[Cursor] = set()  # These nodes are filled member by member.
        self._done: set[tuple[Cursor, Entry]] = set()
        self._converted: dict[tuple[Entry, numbers.NumberType], Any] = {}
        self._extras: dict[Cursor, dict[Any, Any]] = {}
        self._unknown: list[tuple[Cursor, Entry]] = []

    def take(self, entry: Entry, keeps_missing: bool) -> None:
        """Find a place for each of the source's values, and a value for each place."""
        self._fill(self._root, entry)
        for cursor, (_, whole) in self._wholes.items():
            if cursor in self._opened or cursor in self._leaves:
                raise LeafFiller.given_twice(cursor.label, whole, whole)
        if self._unknown:
            raise self._unknown_error()
        if not keeps_missing and (missing := self._missing()):
            raise StructureError(
                f"It lacks {listing(missing)}. Add {'them' if missing[1:] else 'that'}, or pass "
                "missing='keep' to keep what like= has."
            )

    def _fill(self, cursor: Cursor, given: Entry) -> None:
        cursor, entry = self._repeats.get(cursor, cursor), given.target
        if given is not entry or (not cursor.is_static and cursor.inner):
            if (cursor, entry) in self._done:
                return
            self._done.add((cursor, entry))
        number_type = numbers.REAL if _is_int_for_float(cursor) else numbers.type_of(cursor.value)
        if number_type and self._takes_the_leafs_type(cursor, entry, number_type):
            meanings.require_bare(cursor.value, f"like='s {cursor.label}", "load")
            if cursor not in self._leaves:
                self._leaves[cursor] = LeafFiller(cursor, number_type, self._converted)
            self._leaves[cursor].fill(entry)
        elif not self._goes_by_name(cursor, entry):
            self._put_whole(cursor, given)
        else:
            self._opened.add(cursor)
            for member in self._members(cursor, entry):
                if inner := _member_named(cursor, member.name):
                    self._fill(inner, member)
                elif self._is_saved and member.form and _was_kept(cursor, member.name):
                    self._extras.setdefault(cursor, {})[member.name] = self._builder.build(member)
                elif not member.is_emptied:
                    self._unknown.append((cursor, member))

    def _takes_the_leafs_type(
        self, cursor: Cursor, entry: Entry, number_type: numbers.NumberType
    ) -> bool:
        if entry.form == "none" and entry.given is None:
            return False
        if not cursor.is_static:
            return True
        if entry.form is None:
            return entry.given is not None
        # What was fitted then may be fixed now, and is still the same number.
        was_traced = not any("static" in each.notes for each in entry.lineage)
        return was_traced and number_type.holder == "float" and bool(numbers.type_in(entry.form))

    def _goes_by_name(self, cursor: Cursor, entry: Entry) -> bool:
        value = cursor.value
        if entry.form is None:
            is_same_length = isinstance(value, tuple | list) and (
                len(value) == len(entry.members or ()) > 0
            )
            is_node = not cursor.is_static and bool(cursor.inner)
            return entry.is_group or is_same_length or is_node
        if not cursor.is_static:
            if entry.form == "none":
                return False
            if entry.tag in PARTIALS:  # Its function is a static value.
                return self._builder.function_of(entry) is getattr(value, "func", None)
            return bool(cursor.inner)
        is_part = codec.is_record(type(value)) or codec.is_namedtuple(type(value))
        if entry.form != "part" or entry.given is None or not is_part or cursor.inner is None:
            return False
        try:  # A setting of another class is another setting, unless its class is just gone.
            return self._builder.class_of(entry) is type(value)
        except FormatError:
            return True

    def _members(self, cursor: Cursor, entry: Entry) -> list[Entry]:
        saved_type = numbers.type_in(entry.form)
        if saved_type and saved_type.shape:  # An array has since become a tuple.
            entry.given = numbers.to_host(entry.given, saved_type, entry.label)
            entry.assume(None)
        if entry.members is None:
            names = listing(each.path for each in cursor.inner or ())
            raise StructureError(
                f"{entry.label} is {show(entry.given)}, but like= has a {type_name(cursor.value)} "
                f"there. Give a value for each of {names}."
            )
        return entry.members

    def _put_whole(self, cursor: Cursor, given: Entry) -> None:
        entry = given.target
        if entry.form is not None:
            value = self._builder.build(given, cursor.is_static)
        else:
            value = self._typed_setting(cursor.value, entry)
        earlier, source = self._wholes.setdefault(cursor, (value, given))
        if earlier is not value and not static_keys.same_static(earlier, value):
            raise LeafFiller.given_twice(cursor.label, source, given)

    def _typed_setting(self, old: Any, entry: Entry) -> Any:
        given = entry.given
        if given is None or (type(given) is type(old) and not contents.is_container(old)):
            return given
        if isinstance(old, enum.Enum):
            return building.enum_member(type(old), entry)
        if callable(old) and callable(given):
            return given
        try:
            entry.assume(Writer().write(old)[1])
        except SapwoodError:
            raise StructureError(
                f"{entry.label} is {show(given)}, but like= has {show(old)} there, which no typed "
                "value can stand for. Leave the name out, and set it with sapwood.update."
            ) from None
        if entry.form == "part":
            entry.assume(None)
            raise StructureError(
                f"{entry.label} is {show(given)}, but like= has a {type_name(old)} there. Give "
                "its attributes by name."
            )
        return self._builder.build(entry, is_static=True)

    def _missing(self) -> list[str]:
        """A saved file must have everything. Typed values need only have the model's numbers."""
        missing, pending = [], [self._root]
        while pending:
            cursor = pending.pop()
            if (
                cursor in self._wholes
                or cursor in self._repeats
                or is_keep_marker(cursor.step.name)
            ):
                continue
            if cursor in self._leaves:
                missing += self._leaves[cursor].missing()
            elif cursor not in self._opened and self._is_saved:
                missing.append(cursor.label)
            elif cursor in self._opened or not cursor.is_static:
                pending += reversed(cursor.inner or ())
                if cursor.inner is None and leaves.is_numeric(cursor.value):
                    missing.append(cursor.label)
        return missing

    def _unknown_error(self) -> StructureError:
        (holder, entry), *_ = self._unknown
        path = holder.path_to(entry.name)
        rules = classes.rules_for(holder.value) if holder.is_registered else None
        drop = f"rename={{{entry.path!r}: None}}"
        if rules and rules.is_dropped(entry.name):
            return StructureError(
                f"It has a value for {path}, but {type_name(holder.value)}.{entry.name} is derived "
                f"or transient, so that would be lost. Leave it out, or pass {drop}."
            )
        if isinstance(holder.value, tuple | list) and type(entry.name) is int:
            return StructureError(
                f"It has {path}, but like='s {holder.label} has only {len(holder.value)} items. "
                f"Pass like= a model with as many, or {drop}."
            )
        known = [*self._missing(), *(each.path for each in holder.inner or ())]
        others = listing(each.path_to(member.name) for each, member in self._unknown)
        return StructureError(
            f"It has {others}, which like= lacks.{nearest(path, known[:_MOST_PATHS_COMPARED])} "
            f"Correct the name, or pass rename={{{entry.path!r}: the new path or None}}."
        )

    def result(self) -> Any:
        copy = _Copy(self._repeats, self._extras)
        for cursor in self._root.walk(not_below=self._repeats.keys() | self._wholes.keys()):
            if cursor.is_static or cursor.value is None or cursor in self._wholes:
                continue
            if cursor.inner is not None:
                copy.opened.add(cursor)
            elif cursor not in self._leaves:
                cursor.hold(leaves.unshared(cursor.value))
        for cursor, leaf in self._leaves.items():
            if cursor.is_static:
                copy.replace(cursor, leaf.result())
            else:
                cursor.hold(leaf.result())
        for cursor, (value, _) in self._wholes.items():
            copy.replace(cursor, value)
        try:
            return copy.result(self._root)
        except SapwoodError:
            raise
        except Exception as error:  # It is from a `__post_init__`, or another library's unflatten.
            raise StructureError(
                f"like= cannot be rebuilt with these values ({first_line(error)}). Correct them."
            ) from error


def _was_kept(cursor: Cursor, name: Name) -> bool:
    """Whether this part derives the attribute, although one that was saved may have kept it."""
    return cursor.is_registered and (
        is_keep_marker(name) or name in classes.rules_for(cursor.value).learnt
    )


def _is_int_for_float(cursor: Cursor) -> bool:
    if type(cursor.value) is not int:
        return False
    member = next(
        (each for each in cursor.lineage() if each.parent and each.parent.is_registered), None
    )
    role = member and classes.rules_of(type(member.holder)).role_of(member.step.name)
    return role is Role.BY_VALUE_OR_INT


def _member_named(cursor: Cursor, name: Name) -> Cursor | None:
    """A namedtuple's fields also answer to their positions, since parsers write it as a list."""
    if (
        type(name) is int
        and isinstance(cursor.value, tuple)
        and 0 <= name < len(cursor.inner or ())
    ):
        return (cursor.inner or [])[name]
    return next(filter(None, map(cursor.named, spellings(name))), None)


class _Copy(Changes):
    """`extras` has, for some parts, values that a file has and that the part's class derives."""

    def __init__(self, repeats: sharing.Repeats, extras: dict[Cursor, dict[Any, Any]]) -> None:
        super().__init__(repeats)
        self._extras = extras

    def rebuilt(self, cursor: Cursor) -> Any:
        part = super().rebuilt(cursor)
        for name, value in self._extras.get(cursor, {}).items():
            introspection.store(part, name, value)
            recipes.note_stored(part)
        return part
