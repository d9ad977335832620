"""Turns a model into the document that a file holds: its values, and the form of each.

Nothing is written here, so whatever cannot be saved is refused before a file is touched. The
document is a stored format, which `docs/stored-data.md` specifies.
"""

import collections
import dataclasses
import functools
import json
import math
import re
import sys
import types
from typing import Any, Final, NamedTuple

import jax
import numpy as np

from sapwood import _compat, _steps
from sapwood._backend import CHILD, flatten_node
from sapwood._declare import codec
from sapwood._errors import (
    LeafError,
    SapwoodError,
    StaticValueError,
    StructureError,
    type_name,
)
from sapwood._files import limits, names, numbers, parts, settings
from sapwood._paths.cursor import Cursor
from sapwood._rules import (
    classes,
    contents,
    cycles,
    introspection,
    leaves,
    meanings,
    split,
    unfolding,
)
from sapwood._rules.roles import TRACED_NAMES, Role
from sapwood._rules.wording import show
from sapwood._steps import Step

VERSION: Final = 1
PARTIALS: Final[dict[str, Any]] = {"Partial": jax.tree_util.Partial, "partial": functools.partial}

_LARGEST_REPEATED = 100
"""A shared array of up to this size is written at each place, so that each can be edited alone."""

_LONGEST_MEMBER_NAME = 200

Written = tuple[Any, Any]
"""A value as JSON, and its form."""


class _Place(NamedTuple):
    text: str = ""  # This is the path, before its leading dot is removed.
    depth: int = 0
    is_static: bool = False
    takes_floats: bool = False  # An int here was given for a float parameter.

    @property
    def path(self) -> str:
        return self.text.removeprefix(".")

    def below(self, step: Step) -> "_Place":
        return _Place(self.text + step.text, self.depth + 1, self.is_static, self.takes_floats)

    def refusal(self, problem: str) -> SapwoodError:
        error = StaticValueError if self.is_static else LeafError
        return error(f"Cannot save {self.path or 'the model'}: {problem}")


class _Member(NamedTuple):
    """An attribute of a part, or an item of a dict."""

    key: Any  # It is stored under this.
    shown: Any  # Paths call it this.
    value: Any
    notes: dict[str, Any]
    takes_floats: bool = False


class _Shared(NamedTuple):
    value: Any  # It is kept alive, so that its id is not reused.
    path: str
    form: Any
    size: int


class Writer:
    """Writes one model. Given `arrays`, it puts each array there, and only its name in the JSON."""

    def __init__(self, arrays: dict[str, numbers.Array] | None = None) -> None:
        self._arrays = arrays
        self._root: Any = None
        self._types: dict[str, Any] = {}
        self._labels: dict[str, str] = {}  # Equal descriptions of a class share a label.
        self._label_counts: collections.Counter[str] = collections.Counter()
        self._class_facts: dict[type, tuple[str, list[str]]] = {}
        self._written: dict[int, _Shared] = {}
        self._open: dict[int, _Place] = {}
        self._unfolding = limits.Unfolding()
        self._repeats = unfolding.Repeats()  # A shared tuple is written at each of its places.
        self._decoder = settings.decoder_for(names.Finder({}), [])

    def document(self, tree: Any) -> dict[str, Any]:
        self._root = tree
        model, form = self.write(tree)
        listed = {} if self._arrays is None else {"arrays": list(self._arrays)}
        return {"sapwood": VERSION, "model": model, "form": form, "types": self._types, **listed}

    def write(self, value: Any, place: _Place = _Place()) -> Written:  # noqa: B008 - It is immutable.
        cls = type(value)
        self._unfolding.count += 1
        if cls in (str, bool) or (cls is float and math.isfinite(value)):
            return value, cls.__name__
        if cls is int:
            return numbers.int_to_json(value), "real" if place.takes_floats else "int"
        if value is None:
            return None, "none"
        if shared := self._written.get(id(value)):
            self._unfolding.repeat(shared.size, shared.path)
            return {"$same": shared.path}, shared.form
        if id(value) in self._open:
            raise StructureError(
                f"Cannot save {place.path}: it is {self._open[id(value)].path or 'the model'} "
                "itself. Remove the reference that leads back, or name it in transient=."
            )
        if isinstance(value, tuple) and self._repeats.are_many(value, len(value)):
            unfolding.check_size(self._root)
        self._open[id(value)], before = place, self._unfolding.count
        try:
            written, form = self._write_new(value, place)
        except codec.Unencodable as error:
            raise place.refusal(_why_not(error.args[0], place.is_static)) from None
        del self._open[id(value)]
        is_large = leaves.is_array(value) and value.size > _LARGEST_REPEATED
        is_container = isinstance(value, list | dict)
        if is_large or is_container or (form == "part" and not isinstance(value, tuple)):
            size = self._unfolding.count - before
            later_form = "same" if is_container else form
            self._written[id(value)] = _Shared(value, place.path, later_form, size)
        return written, form

    def _write_new(self, value: Any, place: _Place) -> Written:
        cls = type(value)
        if leaves.is_array(value) or leaves.is_host_scalar(value):
            return self._numbers(value, place)
        if place.depth >= cycles.MAX_DEPTH:
            raise cycles.too_deep(f"Cannot save the model: {place.path[:40]}...")
        if cls in (tuple, list):
            pairs = [self.write(v, place.below(_steps.step(n))) for n, v in enumerate(value)]
            return [written for written, _ in pairs], [cls.__name__, *(form for _, form in pairs)]
        if cls in contents.DICTS:
            items = [_Member(key, key, v, {}, place.takes_floats) for key, v in value.items()]
            members, rows = self._members(items, place)
            is_default = cls is collections.defaultdict
            factory = [self._coded(value.default_factory)] if is_default else []
            return members, [cls.__name__, *factory, *rows]
        if cls in PARTIALS.values():
            arguments, (_, *forms) = self._write_new((value.args, value.keywords), place)
            return arguments, [cls.__name__, self._coded(value.func), *forms]
        if (attributes := _attributes_of(value, place)) is not None:
            members, rows = self._members(attributes, place)
            keys = {key for key, *_ in attributes}
            return {"$type": self._label(cls, rows, keys), **members}, "part"
        if isinstance(value, types.ModuleType):
            if not names.may_be_named(value) or sys.modules.get(value.__name__) is not value:
                raise codec.Unencodable(value)
            return value.__name__, ["module"]
        return settings.write(value, self._decoder)

    def _coded(self, value: Any) -> Any:
        return settings.coded(value, self._decoder)

    def _numbers(self, value: Any, place: _Place) -> Written:
        number_type = numbers.type_of(value)
        if problem := _array_problem(value, number_type):
            raise place.refusal(problem)
        assert number_type
        array = numbers.on_host(value)
        if self._arrays is None or not array.ndim:
            return numbers.to_json(array), number_type.form
        name = re.sub(r"[^\w.\[\]-]", "_", place.path, flags=re.ASCII)[-_LONGEST_MEMBER_NAME:]
        if not name or name in self._arrays:
            name += f"#{len(self._arrays)}"
        # NumPy's format has no name for a dtype such as bfloat16.
        is_numpys = array.dtype.type.__module__ == "numpy"
        self._arrays[name] = array if is_numpys else numbers.bits_of(array)
        return {"$array": name}, number_type.form

    def _members(self, given: list[_Member], place: _Place) -> tuple[dict[str, Any], list[Any]]:
        """The members' values by name, and a row of a name, a form and any notes for each."""
        members, rows = {}, []
        for key, shown, value, notes, takes_floats in given:
            step = _steps.step(shown)
            is_plain = isinstance(step.name, str) and not step.name.startswith(("$", "["))
            name = str(step.name) if is_plain else step.text
            if type(key) is not str or key != step.name:
                notes = notes | {"key": self._coded(key)}
            if name in members:
                raise place.refusal(f"two of its keys print as {name}. Use distinct strings.")
            is_static = place.is_static or "static" in notes
            below = _Place(place.text + step.text, place.depth + 1, is_static, takes_floats)
            members[name], form = self.write(value, below)
            rows.append([name, form, notes] if notes else [name, form])
        return members, rows

    def _label(self, cls: type, rows: list[Any], keys: set[Any]) -> str:
        if cls not in self._class_facts:
            self._class_facts[cls] = names.name_of_class(cls), parts.expected_names(cls)
        name, expected = self._class_facts[cls]
        learnt = classes.carried_findings(cls)
        # Ranks tell a batch from one instance, which is needless if it holds only lone numbers.
        is_flat = all(isinstance(form, str) and form != "part" for _, form, *_ in rows)
        ranks = None if is_flat else learnt.get("ranks")
        facts = {
            "class": name,
            "node": _compat.is_node_class(cls) if not issubclass(cls, tuple) else False,
            "holds": rows,
            "unset": [each for each in expected if each not in keys],
            "extra": sorted(key for key in keys.difference(expected) if type(key) is str),
            "derived": learnt.get("computed"),
            "ranks": ranks,
        }
        description = {word: fact for word, fact in facts.items() if fact or word == "holds"}
        text = json.dumps(description)
        if text not in self._labels:
            self._label_counts[cls.__name__] += 1
            count = self._label_counts[cls.__name__]
            self._labels[text] = cls.__name__ + f"#{count}" * (count > 1)
            self._types[self._labels[text]] = description
        return self._labels[text]


def _attributes_of(value: Any, place: _Place) -> list[_Member] | None:
    """What an instance holds, or None if it cannot be rebuilt from that without running code."""
    cls = type(value)
    if cls in classes.registered:
        return _attributes_of_registered(value, place)
    if codec.is_namedtuple(cls):
        items = zip(cls._fields, value, strict=True)
        return [_Member(name, name, item, {}, place.takes_floats) for name, item in items]
    if not codec.is_record(cls):
        return None
    stored, static = introspection.uncached_attributes(value), set()
    if _compat.is_node(value):  # It is another library's, such as an Equinox module.
        inner = Cursor(value).inner or []
        if {each.step.name for each in inner} != stored.keys():
            return None
        static = {each.step.name for each in inner if each.is_static}
    return [_Member(n, n, v, {"static": True} if n in static else {}) for n, v in stored.items()]


def _attributes_of_registered(value: Any, place: _Place) -> list[_Member]:
    static = set()
    if not place.is_static:
        try:  # This also registers the classes that it meets, and learns what is derived.
            aux = flatten_node(value)[1]
        except SapwoodError as error:
            error.add_note(f"It stands at {place.path or 'the root'} of the model to be saved.")
            raise
        static = {n for n, v in zip(aux.layout.names, aux.values, strict=True) if v is not CHILD}
    rules, pins = classes.rules_for(value), split.pins_of(value)
    free = introspection.stored_attributes(value).get(TRACED_NAMES, ())
    members = []
    for key, item in rules.kept(value).items():
        notes = {"static": key in static, "fixed": split.pin_holds(pins, key, item)}
        notes["free"] = key in free
        notes = {word: True for word, applies in notes.items() if applies}
        takes_floats = rules.role_of(key) is Role.BY_VALUE_OR_INT
        members.append(_Member(key, rules.public_name(key), item, notes, takes_floats))
    return members


def _array_problem(value: Any, number_type: numbers.NumberType | None) -> str | None:
    if isinstance(value, _compat.Tracer):
        return "it is a traced value. Return the model from the transform, and save it outside."
    if isinstance(value, _compat.REF_TYPES):
        return "it is an array reference. Store its value, ref[...]."
    if meanings.is_array_subclass(value) and type(value) is not np.memmap:
        plain = f"it is a {type_name(value)}, which a file cannot keep. Store np.asarray(array)."
        return meanings.loss(value, "it", "a file") or plain
    if number_type is None:
        return (
            f"its dtype is {value.dtype}, but a file holds only numbers of up to 64 bits. Convert "
            "it, or store a tuple of Python values."
        )
    if len(number_type.shape) > limits.MOST_AXES:
        return f"it has more than {limits.MOST_AXES} axes. Reshape it."
    if limits.is_too_large(number_type.shape, number_type.dtype.itemsize):
        return "it is larger than 1 TiB. Use Orbax."
    if isinstance(value, jax.Array) and value.is_deleted():
        return "it was donated or deleted. Save the model that the call returned."
    if isinstance(value, jax.Array) and not value.sharding.is_fully_replicated:
        return (
            "it is sharded over several devices. Use Orbax for a sharded checkpoint, or save "
            "jax.device_get(model) if it fits on one host."
        )
    return None


def _why_not(culprit: Any, is_static: bool) -> str:
    cls = culprit if isinstance(culprit, type) else type(culprit)
    elsewhere = "Or name the attribute in transient= or derived=, to leave it out."
    if cls is not culprit and _compat.is_node(culprit):
        return (
            f"only {cls.__name__}'s own code can rebuild it, and loading runs none. Hold its "
            "numbers in a dict, or in a class that sapwood registers."
        )
    if cls is not culprit and classes.can_register(cls):
        call = f"register_model({cls.__name__})"
        return f"{cls.__name__} is not registered. Call sapwood.{call}. {elsewhere * is_static}"
    if callable(culprit):
        is_class = dataclasses.is_dataclass(culprit) or cls is culprit
        return (
            f"it holds {show(culprit)}, which a file cannot refer to by name. Use a "
            f"{'class' if is_class else 'function'} of your own, defined at the top level of a "
            f"module. {elsewhere}"
        )
    return (
        f"it holds {show(culprit)} ({cls.__name__}), which has no portable form. Use numbers, "
        f"arrays, strings, enums, dataclasses or containers of these. {elsewhere}"
    )
