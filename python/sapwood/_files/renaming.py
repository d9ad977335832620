"""`rename=`: moves the entries of a source to the names that the model has today.

Old paths are all found before anything moves, so two names can be swapped. An entry is moved from
the nearest holder that its two paths have in common, so it follows a renaming of that holder too.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sapwood._errors import OptionError, PathError, brief, type_name
from sapwood._files.entries import Entry, spellings
from sapwood._paths import patterns
from sapwood._paths.cursor import Cursor
from sapwood._paths.patterns import ANY_STEP, ANY_STEPS, Selector

_Pattern = tuple[Selector, ...]
_Captures = tuple[_Pattern, ...]  # These are the steps that each wildcard stood for.


class Rule(NamedTuple):
    text: str
    old: _Pattern
    new: _Pattern | None  # None drops the entry.


class Renaming(NamedTuple):
    rules: list[Rule]
    definitions: dict[str, Any]  # These are the classes and functions that have moved.


def read(rename: Any) -> Renaming:
    if not isinstance(rename, Mapping):
        raise OptionError(
            f"rename= takes a dict such as {{'lens.r': 'lens.radius'}}, but was given a "
            f"{type_name(rename)}."
        )
    renaming = Renaming([], {})
    for old, new in rename.items():
        text = f"rename={{{brief(old)}: {brief(new)}}}"
        if not isinstance(old, str) or not (new is None or isinstance(new, str) or callable(new)):
            raise OptionError(f"{text} is no renaming. Map a path to a path, or to None.")
        if callable(new) or (new and ":" in old and ":" in new and "[" not in old):
            renaming.definitions[old] = new
            continue
        rule = Rule(text, patterns.parse(old), None if new is None else patterns.parse(new))
        wildcards = [[s for s in each if not s.names] for each in (rule.old, rule.new or rule.old)]
        is_paired = wildcards[0] == wildcards[1] and set(wildcards[0]) <= {ANY_STEP, ANY_STEPS}
        if not is_paired or not rule.old or rule.new == () or rule.old[-1] is ANY_STEPS:
            raise PathError(
                f"Cannot pair the two paths of {text}. They need the same wildcards, each a whole "
                "step, as in {'**.sigma': '**.width'}, and neither can be the whole model."
            )
        renaming.rules.append(rule)
    return renaming


def _matches(root: Entry, whole: _Pattern) -> Iterator[tuple[Entry, _Captures]]:
    # The last item of each state has the steps that the present `**` has passed so far.
    pending: list[tuple[Entry, _Pattern, _Captures, _Pattern]] = [(root, whole, (), ())]
    while pending:
        entry, pattern, captures, passed = pending.pop()
        if not pattern:
            yield entry, captures
            continue
        first, rest = pattern[0], pattern[1:]
        if first is ANY_STEPS:
            pending.append((entry, rest, (*captures, passed), ()))
        for member in entry.members or ():
            step = Selector(spellings(member.step.name))
            if first is ANY_STEPS:
                pending.append((member, pattern, captures, (*passed, step)))
            elif first == ANY_STEP:
                pending.append((member, rest, (*captures, (step,)), ()))
            elif member.step.name in first.names:
                pending.append((member, rest, captures, ()))


def _filled_in(pattern: _Pattern, captures: _Captures) -> _Pattern:
    remaining = iter(captures)
    return tuple(s for each in pattern for s in ((each,) if each.names else next(remaining)))


def _moves(root: Entry, rule: Rule, like: Cursor | None) -> dict[Entry, _Pattern | None]:
    """A bare name means that attribute at any depth, unless the root itself has it."""
    attempts = [(rule.old, rule.new)]
    if len(rule.old) == len(rule.new or rule.old) == 1:
        attempts.append(((ANY_STEPS, *rule.old), rule.new and (ANY_STEPS, *rule.new)))
    for old, new in attempts:
        if moves := {e: new and _filled_in(new, captures) for e, captures in _matches(root, old)}:
            return moves
    # One renaming can serve for old files and for new ones, which already have the new name.
    for _, new in attempts:
        if not new or any(_matches(root, new)) or (like and patterns.search(like, new)):
            return {}
    raise PathError(
        f"{rule.text} matches nothing. Give the path that the source has, and then the model's. "
        "A class is renamed as {'module:OldName': NewClass}."
    )


def _resolve_references(root: Entry) -> None:
    """They name the source's own paths, so they must be followed before anything moves."""
    pending = [root]
    while pending:
        entry = pending.pop()
        if entry.target is entry and type(entry.given) in (dict, list):
            pending += entry.members or ()


def apply(root: Entry, rules: list[Rule], like: Cursor | None) -> None:
    moves: dict[Entry, _Pattern | None] = {}
    for rule in rules:
        moves |= _moves(root, rule, like)
    if not moves:
        return
    _resolve_references(root)
    mover = _Mover()
    for entry in moves:
        mover.take_out(entry)
    # A longer path may lead through the new name that a shorter one gives.
    for entry, new in sorted(moves.items(), key=lambda move: len(move[1] or ())):
        if new:
            mover.put(entry, new)
    for holder in mover.left:
        members = holder.members or []
        members[:] = [each for each in members if each.holder is holder]


class _Mover:
    def __init__(self) -> None:
        self.left: set[Entry] = set()  # Each of these may have lost a member.
        self._by_name: dict[Entry, dict[Any, Entry]] = {}

    def take_out(self, entry: Entry) -> None:
        *above, _ = entry.lineage
        self.left.add(above[-1])
        entry.holder = None
        for each in above:
            each.is_altered = True

    def put(self, entry: Entry, new: _Pattern) -> None:
        holder, *between, _ = entry.lineage
        way = list(new[:-1])
        for each in between:
            if not way or each.step.name not in way[0].names:
                break
            holder, way = each, way[1:]
        for selector in way:
            holder = self._member(holder, selector)
        entry.name = new[-1].names[0]
        self._add(holder, entry, keeps_its_place=holder is entry.parent)

    def _add(self, holder: Entry, entry: Entry, keeps_its_place: bool = False) -> None:
        if holder.members is None:
            raise PathError(
                f"rename= moves {entry.label} into {holder.label}, which is a single value. "
                "Rename that as well."
            )
        if not keeps_its_place:
            holder.members.append(entry)
        holder.is_altered, entry.holder = True, holder
        if holder in self._by_name:
            self._by_name[holder][entry.name] = entry

    def _member(self, holder: Entry, selector: Selector) -> Entry:
        if holder not in self._by_name:
            members = holder.members or ()
            self._by_name[holder] = {e.name: e for e in members if e.holder is holder}
        by_name = self._by_name[holder]
        member = next((by_name[name] for name in selector.names if name in by_name), None)
        if member is None:
            member = holder.new_member(selector.names[0])
            self._add(holder, member)
        holder.is_altered = True
        return member.target
