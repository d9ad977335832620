"""Sorts parts into kinds: groups for which one stand-in, with traced numbers, can speak.

All the parts of a group are walked side by side, so that each place in them gives a list with one
value from each part. A list of one object needs no further look, however large that object is. A
list of numbers becomes a column. A list of nodes is opened. Wherever the values differ in a way
that no tracer can express, the group is split there, and each piece is walked again.

The walk copies what the objects store, where a treedef would keep only leaves and static values.
That is how a stand-in keeps dict order and transient attributes, and how static floats can differ.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from sapwood import _compat, _steps
from sapwood._backend import CHILD, core
from sapwood._batching import stacking
from sapwood._errors import LeafError, OptionError, SapwoodError, type_name
from sapwood._many import host_columns
from sapwood._many.host_columns import HostColumn
from sapwood._paths import patterns
from sapwood._paths.cursor import Cursor
from sapwood._rules import adapters, classes, introspection, split, static_keys
from sapwood._rules.leaves import NON_FLOAT_ATOMS, jax_type
from sapwood._rules.wording import leaf_problem, show

_DEEPEST = 60
"""Parts that differ below this level, as cyclic ones do for ever, get the plain loop."""


class DeviceColumn(NamedTuple):
    values: Sequence[Any]  # One for each part of the kind. At least one is a JAX array.


Column = DeviceColumn | HostColumn
"""The numbers that the parts of a kind hold in one place."""


class _Instruction(NamedTuple):
    """Makes one value of the stand-in, from values that earlier instructions made."""

    make: Callable[..., Any]
    inputs: Sequence[int]


class Kind(NamedTuple):
    members: Sequence[int]  # Their positions among all the parts, in ascending order.
    columns: Sequence[Column]
    instructions: Sequence[_Instruction | None]  # None takes the next column's value.

    def stand_in(self, row: Iterable[Any]) -> Any:
        """A part like the members, with one value in the place of each column."""
        remaining = iter(row)
        made: list[Any] = []
        for each in self.instructions:
            made.append(each.make(*[made[i] for i in each.inputs]) if each else next(remaining))
        return made[-1]


class _Unlike(Exception):
    """The parts are not one kind. Those whose keys are equal may be."""

    def __init__(self, keys: Iterable[Hashable]) -> None:
        self.keys = keys


def grouped(members: Sequence[int], keys: Iterable[Hashable]) -> list[list[int]]:
    """The members whose keys are equal, in the order in which each key first appears."""
    groups: dict[Hashable, list[int]] = {}
    for member, key in zip(members, keys, strict=True):
        groups.setdefault(key, []).append(member)
    return list(groups.values())


def sort(parts: Sequence[Any], members: Sequence[int], vary: Sequence[str]) -> Iterator[Kind]:
    """The kinds among these members of `parts`."""
    pending = [members]
    while pending:
        group = pending.pop()
        walk = _Walk(parts[group[0]], vary if len(group) > 1 else ())
        try:
            walk.visit([parts[member] for member in group], walk.root)
        except _Unlike as unlike:
            pending += reversed(grouped(group, unlike.keys))
        else:
            yield Kind(group, walk.columns, walk.instructions)


def _require_equal(keys: Iterable[Any]) -> None:
    keys = list(keys)
    if keys.count(keys[0]) < len(keys):
        raise _Unlike(keys)


def _static_key(value: object) -> Hashable:
    """Equal for values that a compiled function could not tell apart; at worst, the identity."""
    return static_keys.key_if_any(value) or id(value)


def _is_mappable(value: object) -> bool:
    return host_columns.is_host_number(value) or isinstance(value, jax.Array)


class _Walk:
    """One try at finding a group of parts to be one kind.

    Each method takes the values at one place, and the first part's `Cursor` there. It returns the
    number of the instruction that makes the stand-in's value for that place, or raises `_Unlike`.
    """

    def __init__(self, first: Any, vary: Sequence[str]) -> None:
        self.root = Cursor(first)
        self.varied = {p for each in vary for p in patterns.search(self.root, patterns.parse(each))}
        self.columns: list[Column] = []
        self.instructions: list[_Instruction | None] = []
        # What each part holds twice is one object in the stand-in too. Keeping the values here
        # stops their ids from being reused.
        self.visited: dict[Hashable, tuple[int, Sequence[Any]]] = {}

    def add(self, instruction: _Instruction | None) -> int:
        self.instructions.append(instruction)
        return len(self.instructions) - 1

    def constant(self, value: Any) -> int:
        return self.add(_Instruction(lambda: value, ()))

    def is_varied(self, place: Cursor) -> bool:
        return not self.varied.isdisjoint(place.lineage())

    def visit(self, held: Sequence[Any], place: Cursor) -> int:
        if all(map(operator.is_, held, itertools.repeat(held[0]))):
            return self.constant(held[0])
        key = place.is_static, self.is_varied(place), *map(id, held)
        if key not in self.visited:
            self.visited[key] = self.visit_distinct(held, place), held
        return self.visited[key][0]

    def visit_distinct(self, held: Sequence[Any], place: Cursor) -> int:
        one_of_each_type = stacking.one_of_each_type(held)
        if all(map(_is_mappable, one_of_each_type)):
            return self.numbers(held, place, one_of_each_type)
        if len(one_of_each_type) > 1:
            is_mappable = {type(value): _is_mappable(value) for value in one_of_each_type}
            raise _Unlike(is_mappable[cls] or cls for cls in map(type, held))
        if place.depth > _DEEPEST:
            raise _Unlike(range(len(held)))
        try:
            can_open = place.inner is not None
        except SapwoodError:
            if not place.is_static:
                raise
            can_open = False  # A transient attribute is not bound by the rules for pytrees.
        return self.node(held, place) if can_open else self.opaque(held, place)

    def numbers(self, held: Sequence[Any], place: Cursor, one_of_each_type: Iterable[Any]) -> int:
        is_on_host = all(map(host_columns.is_host_number, one_of_each_type))
        # A bool is a switch, and a static int a size or an index, which `fn` is likely to need.
        settings = (bool, int) if place.is_static else (bool,)
        has_settings = any(type(value) in settings for value in one_of_each_type)
        is_varied = has_settings and self.is_varied(place)
        if has_settings and not is_varied and place.step.name not in adapters.serial_names():
            _require_equal(
                (type(value), value) if type(value) in settings else None for value in held
            )
        if is_on_host:
            _require_equal(map(host_columns.type_key, held))
            if host_columns.are_equal(held):
                return self.constant(held[0])
            self.columns.append(HostColumn(held, place.label if is_varied else None))
        else:
            _require_equal(map(_traced_type, held))
            self.columns.append(DeviceColumn(held))
        return self.add(None)

    def opaque(self, held: Sequence[Any], place: Cursor) -> int:
        """Values that can be neither traced nor opened must be the same."""
        if not place.is_static and classes.can_register(type(held[0])):
            raise LeafError(f"Cannot see inside {place.label} of a part: {leaf_problem(held[0])}")
        keys = list(map(_static_key, held))
        if place in self.varied and len(set(keys)) > 1:
            raise OptionError(
                f"vary= names {place.label} of a {type_name(self.root.value)}, which holds "
                f"{show(held[0])}. Only numbers can be traced: leave it out, and each of its "
                "values gets a trace of its own."
            )
        _require_equal(keys)
        return self.constant(held[0])

    def node(self, held: Sequence[Any], place: Cursor) -> int:
        if place.is_registered:
            return self.registered(held, place)
        cls = type(held[0])
        if dataclasses.is_dataclass(cls) and not introspection.has_c_state(cls):
            by_name = {each.step.name: each for each in place.inner or ()}
            return self.attributes(held, place, by_name, {})
        return (self.container if _compat.is_node(held[0]) else self.opaque)(held, place)

    def container(self, held: Sequence[Any], place: Cursor) -> int:
        """A node that only JAX knows how to open: a tuple, a dict, or another library's."""
        opened: list[Any] = list(map(_compat.flatten_one_level, held))
        children = [tuple(each[0]) for each in opened]
        _require_equal(map(len, children))
        if isinstance(held[0], dict):  # JAX sorts the keys, but `fn` sees them as they are.
            _require_equal(_static_key(tuple(each)) for each in held)
        if type(held[0]) not in (tuple, list, dict):
            _require_equal([_static_key(each[1]) for each in opened])
        inputs = list(map(self.visit, zip(*children, strict=True), place.inner or ()))
        return self.add(_Instruction(lambda *made: place.with_children(made), inputs))

    def registered(self, held: Sequence[Any], place: Cursor) -> int:
        auxes = [core.flatten(each)[1] for each in held]
        splits = {
            aux: (aux.layout, *(value is CHILD for value in aux.values)) for aux in set(auxes)
        }
        _require_equal(map(splits.__getitem__, auxes))
        by_name = dict(zip(auxes[0].layout.names, place.inner or (), strict=True))
        fresh = classes.rules_of(type(held[0])).fresh
        built = self.attributes(held, place, by_name, fresh)
        is_static = [value is not CHILD for value in auxes[0].values]
        static_names = list(itertools.compress(by_name, is_static))
        return self.add(_Instruction(functools.partial(_keep_static, static_names), [built]))

    def attributes(
        self, held: Sequence[Any], place: Cursor, by_name: dict[Any, Cursor], fresh: Any
    ) -> int:
        """Objects that are copied attribute by attribute. Those not in `by_name` are transient."""
        cls, inputs = type(held[0]), {}
        slots, descriptor = introspection.slot_descriptors(cls), introspection.dict_descriptor(cls)
        stored = [introspection.read_attributes(each, slots, descriptor) for each in held]
        _require_equal(map(tuple, stored))
        for name, value in stored[0].items():
            if name in fresh:
                inputs[name] = self.add(_Instruction(fresh[name], ()))
            else:
                below = by_name.get(name) or Cursor(value, _steps.step(name), place, is_static=True)
                inputs[name] = self.visit([each[name] for each in stored], below)

        def build(*made: Any) -> Any:
            return introspection.build(cls, dict(zip(inputs, made, strict=True)))

        return self.add(_Instruction(build, list(inputs.values())))


def _traced_type(value: Any) -> Hashable:
    """The type that JAX gives a value, so that a fixed number can join a column of free ones."""
    if host_columns.would_be_rounded(value):  # It is a number of an enclosing call's stand-in.
        return id(value)
    if isinstance(value, jax.Array) or host_columns.survives_tracing(value):
        return jax_type(value)  # type: ignore[no-any-return]
    return None


def _keep_static(names: Sequence[Any], instance: Any) -> Any:
    """Stop a static attribute that now holds a float or a tracer from passing for a leaf.

    If `fn` flattens the stand-in, it then gets the loop's leaves, or an error that splits the kind.
    """
    if names and type(instance).__weakrefoffset__:
        stored = introspection.stored_attributes(instance)
        pinned = {name: stored[name] for name in names if type(stored[name]) not in NON_FLOAT_ATOMS}
        if pinned:
            split.pin(instance, pinned)
    return instance
