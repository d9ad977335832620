"""A saved document or a typed mapping as named values, and `rename=`, which gives them other names.

A `Row` is one value with its path. That of a saved file also has the form that the value was saved
with. A typed mapping has no forms, and its keys may be whole paths, such as `w[1]`. `Source` gives
the rows inside a row. To rename, it flattens them all, works out their new paths, and groups them
by those.
"""

import collections
import functools
import itertools
from collections.abc import Container, Iterator, Mapping
from typing import Any, Final, NamedTuple

from sapwood import _steps
from sapwood._errors import (
    FormatError,
    OptionError,
    PathError,
    StructureError,
    brief,
    nearest,
    type_name,
)
from sapwood._files import numbers
from sapwood._files.definitions import PARTIALS
from sapwood._paths import patterns
from sapwood._paths.cursor import Cursor
from sapwood._paths.patterns import ANY_STEP, ANY_STEPS, Selector
from sapwood._rules import contents, limits
from sapwood._rules.diagnosis import show
from sapwood._steps import Name

Path = tuple[Name, ...]
_Pattern = tuple[Selector, ...]

MOST_UNWRITTEN: Final = 1_000_000
"""Reading may make this many places that the source does not spell out, as YAML's aliases do."""

_LARGEST_OPENED = 10_000
"""`rename=` can name the items of a typed array of up to this size."""


class Row(NamedTuple):
    path: Path  # This is where the source has it.
    name: Name  # This is the last step of the path, unless it has been renamed.
    given: Any
    form: Any = None
    notes: Mapping[str, Any] = {}
    is_static: bool = False
    group: "list[Row] | None" = None  # Its members, if a renaming or a dotted key has set them.

    def __str__(self) -> str:
        return _steps.path(self.path) or "the model"

    @property
    def tag(self) -> Any:
        """The first word of its form, or None if it has no form."""
        return self.form[0] if type(self.form) is list else self.form

    @property
    def is_group(self) -> bool:
        """Whether its members count one by one, so that it cannot be read as one array."""
        return self.group is not None or (self.form is None and isinstance(self.given, Mapping))

    @property
    def is_emptied(self) -> bool:
        """Whether `rename=` has moved everything out of it."""
        return self.group is not None and all(each.is_emptied for each in self.group)


class Rule(NamedTuple):
    text: str
    old: _Pattern
    new: _Pattern | None  # None drops the value.
    may_be_class: bool


def is_comment(key: Any) -> bool:
    """These are JSON Schema's words. A label such as `$\\alpha$` must not pass for one."""
    return isinstance(key, str) and key.startswith(("$comment", "$schema"))


@functools.lru_cache(maxsize=4096)
def _saved_name(key: str) -> Name:
    if not key.startswith("["):
        return key
    (selector,) = patterns.parse(key)
    return selector.names[0]


class Source:
    """One file or mapping. Its `literal_keys` are names as they stand, and never paths."""

    def __init__(
        self, given: Any, form: Any, types: Mapping[str, Any], literal_keys: Container[Name]
    ) -> None:
        self.root = self._first_root = Row((), "", given, form)
        self._types, self._literal_keys = types, literal_keys
        self._first_rows: dict[int, Row] = {}  # A second path to the same object is an alias.
        self._by_name: dict[Path, dict[Name, Row]] = {}
        self._renamed: dict[Path, Row] = {}
        self._unwritten = 0

    def count_unwritten(self, count: int) -> None:
        self._unwritten += count
        if self._unwritten > MOST_UNWRITTEN:
            raise FormatError(
                f"Its aliases or types unfold to more than {MOST_UNWRITTEN:,} values that it does "
                "not spell out. Write the values in full."
            )

    def description(self, part: Row) -> Mapping[str, Any]:
        """What the file says of a part's class."""
        label = part.given.get("$type")
        if not isinstance(label, str) or label not in self._types:
            raise FormatError(
                f'{part} has the "$type" {brief(label)}, which is not among the "types" of the '
                f"file.{nearest(str(label), self._types)}"
            )
        return dict(self._types[label])

    def _holds(self, row: Row) -> list[Any] | None:
        """The name, form and notes of each member that a part or a dict was saved with."""
        match row.form:
            case "part" | ["dict" | "OrderedDict" | "defaultdict", *_]:
                if not isinstance(row.given, Mapping):
                    raise StructureError(
                        f"{row} is {show(row.given)}, but must be an object with names in it."
                    )
                if row.form == "part":
                    return list(self.description(row)["holds"])
                return list(row.form[2:] if row.tag == "defaultdict" else row.form[1:])
        return [] if row.form is None and isinstance(row.given, Mapping) else None

    def absent(self, row: Row) -> list[Name]:
        """The members that its form has, but that are gone from the source."""
        return [_saved_name(key) for key, *_ in self._holds(row) or () if key not in row.given]

    def members(self, row: Row) -> list[Row] | None:
        """The rows inside this one, or None if it is a single value."""
        given = row.given
        if row.group is not None or given is None or self._is_reference(row):
            return row.group
        if (holds := self._holds(row)) is not None:
            members, expected = self._named_members(row, holds), len(holds)
        elif (forms := _item_forms(row)) is not None:
            members, expected = _items(row, forms), len(forms)
        else:
            return None
        if members and len(row.path) >= contents.MAX_DEPTH:
            raise limits.too_deep(f"{str(row)[:40]}...")
        is_alias = self._first_rows.setdefault(id(given), row).path != row.path
        self.count_unwritten(
            max(expected, len(given)) if is_alias else max(expected - len(given), 0)
        )
        return members

    def _named_members(self, row: Row, holds: list[Any]) -> list[Row]:
        members, others = [], dict(row.given)
        extra = self.description(row).get("extra", ()) if row.form == "part" else None
        for key, form, *rest in holds:
            if key in others:
                name, notes = _saved_name(key), dict(*rest)
                stored_as = notes.get("key", name)
                if extra is not None and (type(stored_as) is not str or stored_as in extra):
                    notes["extra"] = True  # The class did not expect it then, as one of `**kwargs`.
                is_static = row.is_static or "static" in notes
                members.append(
                    Row((*row.path, name), name, others.pop(key), form, notes, is_static)
                )
        for key, item in others.items():
            is_literal = row.form is None and key in self._literal_keys
            if is_literal or not (key == "$type" or is_comment(key)):
                members.append(self._typed_member(row, key, item))
        return members

    def _typed_member(self, holder: Row, key: Any, item: Any) -> Row:
        """A key that is a path gives a chain of groups, with the value in the last."""
        path = (*holder.path, _steps.step(key).name)
        if isinstance(key, str) and not key.isidentifier() and key not in self._literal_keys:
            selectors = _parsed_path(key)
            if selectors and len(holder.path) + len(selectors) <= contents.MAX_DEPTH:
                path = (*holder.path, *(selector.names[0] for selector in selectors))
        row = Row(path, path[-1], item, is_static=holder.is_static)
        while len(path := path[:-1]) > len(holder.path):
            row = Row(path, path[-1], {}, is_static=holder.is_static, group=[row])
        return row

    def _is_reference(self, row: Row) -> bool:
        has_word = type(row.given) is dict and "$same" in row.given
        return has_word and (row.form is not None or "$same" not in self._literal_keys)

    def target(self, row: Row) -> Row:
        """The row that has the value: this one, unless it says `{"$same": path}`."""
        if not self._is_reference(row):
            return row
        selectors = _parsed_path(row.given["$same"])
        found = None if selectors is None else self._first_root
        for selector in selectors or ():
            if found and found.path not in self._by_name:
                self._by_name[found.path] = {each.name: each for each in self.members(found) or ()}
            by_name = self._by_name[found.path] if found else {}
            found = next((by_name[name] for name in selector.names if name in by_name), None)
        if found is None or self._is_reference(found) or len(row.given) > 1:
            raise FormatError(
                f'{row} is {brief(row.given)}. A reference has only "$same", with the path at '
                "which the value is written out. Change the value there."
            )
        return self._renamed.get(found.path, found)

    def _flatten(self, row: Row) -> Iterator[tuple[Row, bool]]:
        """The row and all below it, each with whether it holds others."""
        is_large = numbers.has_rows(row.given) and row.given.size > _LARGEST_OPENED
        members = None if is_large else self.members(row)
        yield row, members is not None
        for member in members or ():
            yield from self._flatten(member)

    def rename(self, rules: list[Rule], like: Cursor | None) -> None:
        """All old paths are found before any changes, so two names can be swapped."""
        rows = list(self._flatten(self.root))
        new_paths, moves = _new_paths([row.path for row, _ in rows], rules, like)
        # Only the holders above a change need groups. All others open as they would have.
        above = [new_paths[old[:end]] for old in moves for end in range(len(old))]
        above += [new_paths[old][:end] for old in moves for end in range(len(new_paths[old]))]
        groups: dict[Path, list[Row]] = {path: [] for path in above}
        holders, singles = set(), {}

        def is_newcomer(row: Row) -> bool:
            return new_paths[row.path][:-1] != new_paths[row.path[:-1]]

        for row, is_holder in sorted(rows, key=lambda each: is_newcomer(each[0])):
            path = new_paths[row.path]
            if not is_holder:
                singles[path] = row
            elif path in groups:
                if path in holders and row.form is None:  # Many dotted keys lead through it.
                    continue
                holders.add(path)
                row = row._replace(group=groups[path])
            self._renamed[row.path] = row = row._replace(name=path[-1]) if path else row
            if path and path[:-1] in groups and moves.get(row.path, ()) is not None:
                groups[path[:-1]].append(row)
        for path in (each for each in groups if each not in holders):
            if path in singles:
                raise PathError(
                    f"rename= moves a value into {singles[path]}, which is a single value or a "
                    "reference. Rename that as well."
                )
            groups[path[:-1]].append(Row(path, path[-1], {}, group=groups[path]))
        self.root = self._renamed[()]


def _parsed_path(text: Any) -> _Pattern | None:
    """The steps of a path, or None if the text is malformed or has wildcards."""
    try:
        selectors = patterns.parse(text)
    except PathError:
        return None
    return None if patterns.has_wildcard(selectors) else selectors


def _item_forms(row: Row) -> list[Any] | None:
    """The forms that a sequence's items were saved with, or None if the row is no sequence."""
    is_sequence = isinstance(row.given, list | tuple) or numbers.has_rows(row.given)
    match row.form:
        case None if is_sequence:
            return []
        case ["tuple" | "list", *forms]:
            pass
        case [str(tag), _, *forms] if tag in PARTIALS:
            pass
        case _:
            return None
    if not is_sequence:
        raise StructureError(f"{row} is {show(row.given)}, but must be a list, such as [1.0, 2.0].")
    return forms


def _items(row: Row, forms: list[Any]) -> list[Row]:
    if len(row.given) != len(forms):
        are_alike = forms and all(form == forms[0] for form in forms)
        forms = [forms[0] if are_alike else None] * len(row.given)
    return [
        Row((*row.path, index), index, item, form, is_static=row.is_static)
        for index, (item, form) in enumerate(zip(row.given, forms, strict=True))
    ]


def read_renaming(rename: Any) -> tuple[list[Rule], dict[str, Any]]:
    """The rules for paths, and the classes and functions that have moved."""
    if not isinstance(rename, Mapping):
        raise OptionError(
            f"rename= takes a dict such as {{'lens.r': 'lens.radius'}}, but was given a "
            f"{type_name(rename)}."
        )
    rules, definitions = [], {}
    for old, new in rename.items():
        text = f"rename={{{brief(old)}: {brief(new)}}}"
        if not isinstance(old, str) or not (new is None or isinstance(new, str) or callable(new)):
            raise OptionError(f"{text} is no renaming. Map a path to a path, or to None.")
        # Keys may have colons too, so a pair such as "a:b" and "c:d" is tried in both senses.
        may_be_class = callable(new) or (":" in old and ":" in (new or "") and "[" not in old)
        if may_be_class:
            definitions[old] = new
        if callable(new):
            continue
        rule = Rule(
            text, patterns.parse(old), None if new is None else patterns.parse(new), may_be_class
        )
        wildcards = [[s for s in each if not s.names] for each in (rule.old, rule.new or rule.old)]
        is_paired = wildcards[0] == wildcards[1] and set(wildcards[0]) <= {ANY_STEP, ANY_STEPS}
        if not is_paired or not rule.old or rule.new == () or rule.old[-1] is ANY_STEPS:
            raise PathError(
                f"Cannot pair the two paths of {text}. They need the same wildcards, each a whole "
                "step, as in {'**.sigma': '**.width'}, and neither can be the whole model."
            )
        rules.append(rule)
    return rules, definitions


def _new_paths(
    paths: list[Path], rules: list[Rule], like: Cursor | None
) -> tuple[dict[Path, Path], dict[Path, Path | None]]:
    """The new path for each of these, and what the rules themselves say of those that they name.

    A value is moved from the nearest holder that its two paths have in common, so it follows a
    renaming of that holder too.
    """
    nested: dict[Path, Any] = {path: collections.OrderedDict() for path in paths}
    for path in filter(None, nested):
        nested[path[:-1]][path[-1]] = nested[path]
    root = Cursor(nested[()])
    moves = {old: new for rule in rules for old, new in _moves(root, rule, like).items()}
    new_paths: dict[Path, Any] = {(): ()}
    for old in filter(None, nested):
        new = moves.get(old, old)
        if new is None:  # No path leads there, but a reference to a dropped value still holds.
            new_paths[old] = (object(),)
            continue
        pairs = zip(old[:-1], new[:-1], strict=False)
        common = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        new_paths[old] = new_paths[old[:common]] + new[common:]
    return new_paths, moves


def _moves(root: Cursor, rule: Rule, like: Cursor | None) -> dict[Path, Path | None]:
    """A bare name means that attribute at any depth, unless the root itself has it."""
    attempts = [(rule.old, rule.new)]
    if len(rule.old) == len(rule.new or rule.old) == 1:
        attempts.append(((ANY_STEPS, *rule.old), rule.new and (ANY_STEPS, *rule.new)))
    for old, new in attempts:
        moves: dict[Path, Path | None] = {}
        for cursor, ends in patterns.matches(root, old, nested=True):
            path = tuple(reversed([each.step.name for each in cursor.lineage()]))[1:]
            spans = zip(old, itertools.pairwise((0, *ends)), strict=True)
            stood_for = (path[start:end] for each, (start, end) in spans if not each.names)
            moves[path] = None if new is None else _filled_in(root, new, stood_for)
        if moves:
            return moves
    # One renaming can serve for old files and for new ones, which already have the new name.
    trees = [root, like] if like else [root]
    if rule.may_be_class or any(
        not new or patterns.search(tree, new) for _, new in attempts for tree in trees
    ):
        return {}
    raise PathError(
        f"{rule.text} matches nothing. Give the path that the source has, and then the model's. "
        "A class is renamed as {'module:OldName': NewClass}."
    )


def _filled_in(root: Cursor, pattern: _Pattern, stood_for: Iterator[Path]) -> Path:
    """The path that a pattern means. A step such as `0` is spelt as the source spells it."""
    path: list[Name] = []
    cursor: Cursor | None = root
    for selector in pattern:
        for names in [selector.names] if selector.names else [(n,) for n in next(stood_for)]:
            cursor = cursor and patterns.named(cursor, names)
            path.append(cursor.step.name if cursor else names[0])
    return tuple(path)
