"""Opens a saved document or a typed mapping as one kind of tree, a level at a time.

An `Entry` is one named value of the source. That of a saved file also has the form that the value
was saved with. A typed mapping has no forms, and its keys may be whole paths, such as `w[1]`.
"""

import functools
import itertools
from collections.abc import Container, Iterable, Mapping
from typing import Any

from sapwood import _steps
from sapwood._errors import FormatError, PathError, StructureError, brief, nearest
from sapwood._files import limits, numbers
from sapwood._files.writer import PARTIALS
from sapwood._paths import patterns
from sapwood._rules import cycles
from sapwood._rules.wording import show
from sapwood._steps import Label, Name, Step

_NO_NOTES: Mapping[str, Any] = {}
_UNOPENED: Any = object()


def spellings(name: Name) -> tuple[Name, ...]:
    """A parser gives the key `1` as a string, and a class may number its attributes with those."""
    if isinstance(name, int):
        return name, str(name)
    if isinstance(name, Label):
        return name, name.text
    return (name, int(name)) if name.isascii() and name.isdigit() and len(name) < 19 else (name,)


def is_comment(key: Any) -> bool:
    """These are JSON Schema's words. A label such as `$\\alpha$` must not pass for one."""
    return isinstance(key, str) and key.startswith(("$comment", "$schema"))


def _step_named(name: Name) -> Step:
    return Step(name, f"[{name.text}]") if isinstance(name, Label) else _steps.step(name)


@functools.lru_cache(maxsize=4096)
def _saved_step(name: str) -> Step:
    if not name.startswith("["):
        return _steps.step(name)
    (selector,) = patterns.parse(name)
    return Step(selector.names[0], name)


class Source:
    """What all the entries of one file or mapping have in common."""

    def __init__(
        self,
        given: Any,
        form: Any,
        types: Mapping[str, Any],
        arrays: dict[str, numbers.Array] | None,
        literal_keys: Container[Name],
    ) -> None:
        self.types, self.arrays = types, arrays or {}
        self.literal_keys = literal_keys  # The model has these very keys, so they are no paths.
        self._opened: dict[int, Any] = {}
        self._unwritten = 0
        self.entries: list[Entry] = []
        self.root = Entry(self, None, Step("", ""), given, form)

    def close(self) -> None:
        """Entries refer to each other, so they would keep large arrays until a full collection."""
        for entry in self.entries:
            entry.close()
        del self.entries, self.root

    def count_unwritten(self, count: int) -> None:
        self._unwritten += count
        if self._unwritten > limits.MOST_UNWRITTEN:
            raise FormatError(
                f"Its aliases or types unfold to more than {limits.MOST_UNWRITTEN:,} values that "
                "it does not spell out. Write the values in full."
            )

    def note_opening(self, given: Any) -> None:
        if id(given) in self._opened:
            self.count_unwritten(len(given))
        self._opened[id(given)] = given


class Entry:
    """`parent` and `step` say where the source has it. `rename=` changes `name` and `holder`."""

    __slots__ = (
        "_by_name", "_members", "_target", "absent", "depth", "form", "given", "holder",
        "is_altered", "is_spare", "name", "notes", "parent", "source", "step",
    )  # fmt: skip

    def __init__(
        self,
        source: Source,
        parent: "Entry | None",
        step: Step,
        given: Any,
        form: Any = None,
        notes: Mapping[str, Any] = _NO_NOTES,
    ) -> None:
        self.source, self.parent, self.step = source, parent, step
        self.holder, self.name = parent, step.name
        self.given, self.form, self.notes = given, form, notes
        self.depth: int = parent.depth + 1 if parent else 0
        self.is_altered = False  # `rename=` has changed something below it.
        self.absent: list[Step] = []  # Its form has these members, but the source does not.
        self._members: list[Entry] | None = _UNOPENED
        self._by_name: dict[Name, Entry] | None = None
        self._target: Entry | None = None
        # It is an array that was read from an archive, and that no leaf has taken over yet.
        self.is_spare = type(given) is dict and "$array" in given
        if self.is_spare:
            self.given = self._take_array(given["$array"])
        source.entries.append(self)

    def close(self) -> None:
        self._members = self._by_name = self._target = self.holder = None

    def _take_array(self, name: Any) -> numbers.Array:
        if not isinstance(name, str) or name not in self.source.arrays:
            raise FormatError(
                f"{self.label} refers to the array {brief(name)}, which is absent or taken. Load "
                "the whole .npz file, or restore it from a copy."
            )
        array, number_type = self.source.arrays.pop(name), numbers.type_in(self.form)
        if number_type and number_type.dtype.type.__module__ != "numpy":
            is_bits = array.dtype == f"u{number_type.dtype.itemsize}"
            return array.view(number_type.dtype) if is_bits else array
        return array

    @property
    def lineage(self) -> "list[Entry]":
        """The entries from the root down to this one."""
        entries = [self]
        while parent := entries[-1].parent:
            entries.append(parent)
        return entries[::-1]

    @property
    def path(self) -> str:
        return _steps.join(entry.step for entry in self.lineage)

    @property
    def label(self) -> str:
        """The path, for a message."""
        return self.path or "the model"

    @property
    def tag(self) -> Any:
        """The first word of its form, or None if it has no form."""
        return self.form[0] if type(self.form) is list else self.form

    @property
    def description(self) -> Mapping[str, Any]:
        """What the file says of a part's class."""
        label = self.given.get("$type")
        if not isinstance(label, str) or label not in self.source.types:
            raise FormatError(
                f'{self.label} has the "$type" {brief(label)}, which is not among the "types" of '
                f"the file.{nearest(str(label), self.source.types)}"
            )
        return dict(self.source.types[label])

    @property
    def target(self) -> "Entry":
        """The entry that has the value: this one, unless it says `{"$same": path}`."""
        if not self.is_reference:
            return self
        self._target = self._target or self._follow(self.given["$same"])
        return self._target

    def _follow(self, path: Any) -> "Entry":
        entry: Entry | None = self.source.root
        try:
            for selector in patterns.parse(path):
                is_open = entry and not entry.is_reference
                entry = entry.named(selector.names) if entry and is_open else None
        except PathError:
            entry = None
        if entry is None or entry.is_reference or len(self.given) > 1:
            raise FormatError(
                f'{self.label} is {brief(self.given)}. A reference has only "$same", with the '
                "path at which the value is written out. Change the value there."
            )
        return entry

    @property
    def is_reference(self) -> bool:
        return type(self.given) is dict and "$same" in self.given

    def named(self, names: Iterable[Name]) -> "Entry | None":
        """The member that the source has under the first of these names that it has."""
        if self._by_name is None:
            self._by_name = {each.step.name: each for each in self.members or ()}
        return next((self._by_name[name] for name in names if name in self._by_name), None)

    @property
    def is_group(self) -> bool:
        """Whether its members count one by one, so that it cannot be read as one array."""
        return self.is_altered or (self.form is None and isinstance(self.given, Mapping))

    @property
    def is_emptied(self) -> bool:
        """Whether `rename=` has moved everything out of it."""
        return self.is_altered and all(each.is_emptied for each in self.members or ())

    def assume(self, form: Any) -> None:
        """Read a typed value as if it had been saved with this form."""
        self.form, self._members = form, _UNOPENED

    def new_member(self, name: Name) -> "Entry":
        """An empty group, which the source does not have, for a path to lead through."""
        group = Entry(self.source, self, _step_named(name), {})
        group._members = []
        return group

    @property
    def members(self) -> "list[Entry] | None":
        """The entries inside this one, or None if it is a single value."""
        if self._members is _UNOPENED:
            members = None if self.is_reference else self._open()
            if members and self.depth >= cycles.MAX_DEPTH:
                raise cycles.too_deep(f"{self.path[:40]}...")
            self._members = members
        return self._members

    def _open(self) -> "list[Entry] | None":
        given = self.given
        if self.form is None and isinstance(given, Mapping):
            return self._open_mapping([])
        if self.form is None and (isinstance(given, list | tuple) or numbers.has_rows(given)):
            return self._open_sequence([])
        match self.form if given is not None else None:
            case "part":
                self._require(Mapping, "an object with names in it")
                return self._open_mapping(self.description["holds"])
            case ["dict" | "OrderedDict", *rows] | ["defaultdict", _, *rows]:
                self._require(Mapping, "an object with names in it")
                return self._open_mapping(rows)
            case ["tuple" | "list", *forms]:
                return self._open_sequence(forms)
            case [str(tag), _, *forms] if tag in PARTIALS:
                return self._open_sequence(forms)
        return None

    def _require(self, cls: Any, words: str) -> None:
        if not isinstance(self.given, cls):
            raise StructureError(f"{self.label} is {show(self.given)}, but must be {words}.")

    def _open_sequence(self, forms: list[Any]) -> "list[Entry]":
        if not numbers.has_rows(self.given):
            self._require(list | tuple, "a list, such as [1.0, 2.0]")
        self.source.note_opening(self.given)
        count = len(self.given)
        if count != len(forms):
            self.source.count_unwritten(max(len(forms) - count, 0))
            are_alike = forms and all(form == forms[0] for form in forms)
            forms = [forms[0] if are_alike else None] * count
        return [
            Entry(self.source, self, _steps.step(index), item, form)
            for index, (item, form) in enumerate(zip(self.given, forms, strict=True))
        ]

    def _open_mapping(self, rows: list[Any]) -> "list[Entry]":
        self.source.note_opening(self.given)
        members, others = [], dict(self.given)
        for name, form, *notes in rows:
            step = _saved_step(name)
            if name in others:
                members.append(Entry(self.source, self, step, others.pop(name), form, dict(*notes)))
            else:
                self.source.count_unwritten(1)
                self.absent.append(step)
        for key, item in others.items():
            is_literal = key in self.source.literal_keys and self.form is None
            if is_literal or not (key == "$type" or is_comment(key)):
                members.append(self._typed_member(key, item))
        return members

    def _typed_member(self, key: Any, item: Any) -> "Entry":
        """A key that is a path gives a chain of groups, with the value in the last."""
        *way, last = self._steps_of(key)
        chain = [self]
        for step in way:
            chain.append(chain[-1].new_member(step.name))
        chain.append(Entry(self.source, chain[-1], last, item))
        for group, member in itertools.pairwise(chain[1:]):
            group._members = [member]
        return chain[1]

    def _steps_of(self, key: Any) -> list[Step]:
        if isinstance(key, str) and not key.isidentifier() and key not in self.source.literal_keys:
            try:
                selectors = patterns.parse(key)
            except PathError:  # It will be refused as an unknown name.
                selectors = ()
            is_shallow = self.depth + len(selectors) <= cycles.MAX_DEPTH
            if selectors and is_shallow and not patterns.has_wildcard(selectors):
                return [_step_named(selector.names[0]) for selector in selectors]
        return [_steps.step(key)]
