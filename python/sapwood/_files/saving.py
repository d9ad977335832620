"""`save`: turns a model into a document, with its values and the form of each, and writes that.

The whole document is made first, so whatever cannot be saved is refused before a file is touched.
It is a stored format, which `docs/stored-data.md` specifies. The model is read as Python has it,
and not through cursors, since a file also keeps the order of dicts and the inside of static values.
"""

import collections
import contextlib
import dataclasses
import json
import math
import os
import re
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.lib import format as npy

from sapwood import _compat, _steps
from sapwood._backend import CHILD, flatten_node
from sapwood._declare import codec
from sapwood._errors import (
    LeafError,
    OptionError,
    SapwoodError,
    StaticValueError,
    StructureError,
    brief,
    type_name,
)
from sapwood._files import definitions, disk, numbers, source
from sapwood._files.disk import Array
from sapwood._paths.cursor import Cursor
from sapwood._rules import classes, contents, introspection, leaves, limits, split
from sapwood._rules.diagnosis import show
from sapwood._rules.roles import TRACED_NAMES, Role
from sapwood._steps import Step

_LARGEST_REPEATED = 100
"""A shared array of up to this size is written at each place, so that each can be edited alone."""

_LONGEST_MEMBER_NAME = 200
_LONGEST_HEADER = 9000  # NumPy reads no header of more than 10,000 bytes.

_Written = tuple[Any, Any]
"""A value as JSON, and its form."""


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write a whole model to a file, static values included, so that `load` gives it back exactly.

    What cannot be saved is refused by its path, before anything is written. If the write fails,
    an earlier file of that name is left whole. A write-protected file is not replaced.

    Args:
        path: It ends in `.json`, for a file that people can read and edit, or in `.npz`, for large
            arrays.
        tree: Any pytree of registered classes, dataclasses, containers, numbers and arrays.

    Examples:
        >>> import json, os, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = os.path.join(folder, "fit.json")
        ...     sw.save(path, {"lens": {"centre": (0.0, 1.0), "radius": 2.5}})
        ...     with open(path) as file:
        ...         json.load(file)["model"]
        {'lens': {'centre': [0.0, 1.0], 'radius': 2.5}}
    """
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"save takes the path first, but was given {brief(path)}.")
    suffix = os.path.splitext(os.fsdecode(path))[1].lower()
    if suffix not in (".json", ".npz"):
        raise OptionError(
            f"Cannot tell the format of {os.fsdecode(path)}. End the name in .json, for a file to "
            "read and edit, or in .npz, for large arrays."
        )
    arrays: dict[str, Array] | None = {} if suffix == ".npz" else None
    disk.write(os.fsdecode(path), Writer(tree, arrays).document(), arrays)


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


class Writer:
    """Writes one model. Given `arrays`, it puts each array there, and only its name in the JSON."""

    def __init__(self, root: Any, arrays: dict[str, Array] | None = None) -> None:
        self._root, self._arrays = root, arrays
        self._definitions = definitions.Definitions({})
        self._types: dict[str, Any] = {}
        self._labels: dict[str, str] = {}  # Equal descriptions of a class share a label.
        self._label_counts: collections.Counter[str] = collections.Counter()
        self._class_facts: dict[type, tuple[str, list[str]]] = {}
        # Each has the path and the form for a later use, and the value, whose id must stay taken.
        self._shared: dict[int, tuple[str, Any, Any]] = {}
        self._open: dict[int, _Place] = {}
        self._repeats = limits.RepeatCounter()  # A shared tuple is written at each of its places.
        self._has_references = False
        self._padding = 0

    def document(self) -> dict[str, Any]:
        model, form = self._write(self._root, _Place())
        if self._has_references:
            limits.check_tree(self._root)
        document = {"sapwood": disk.VERSION, "model": model, "form": form, "types": self._types}
        return document if self._arrays is None else document | {"arrays": list(self._arrays)}

    def _write(self, value: Any, place: _Place) -> _Written:
        cls = type(value)
        if cls in (str, bool) or (cls is float and math.isfinite(value)):
            return value, cls.__name__
        if cls is int:
            return numbers.int_to_json(value), "real" if place.takes_floats else "int"
        if value is None:
            return None, "none"
        if id(value) in self._shared:
            self._has_references = True
            path, form, _ = self._shared[id(value)]
            return {"$same": path}, form
        if id(value) in self._open:
            raise StructureError(
                f"Cannot save {place.path}: it is {self._open[id(value)].path or 'the model'} "
                "itself. Remove the reference that leads back, or name it in transient=."
            )
        if isinstance(value, tuple) and self._repeats.are_many(value, len(value)):
            limits.check_tree(self._root)
        self._open[id(value)] = place
        try:
            written, form = self._write_new(value, place)
        except codec.Unencodable as error:
            raise place.refusal(_why_not(error.args[0], place.is_static)) from None
        del self._open[id(value)]
        is_large = leaves.is_array(value) and value.size > _LARGEST_REPEATED
        is_container = isinstance(value, list | dict)
        if is_large or is_container or (form == "part" and not isinstance(value, tuple)):
            self._shared[id(value)] = place.path, "same" if is_container else form, value
        return written, form

    def _write_new(self, value: Any, place: _Place) -> _Written:
        cls, code = type(value), self._definitions.code
        may_be_number = cls not in classes.registered and cls is not jax.ShapeDtypeStruct
        if may_be_number and (leaves.is_array(value) or numbers.type_of(value)):
            return self._numbers(value, place)
        if place.depth >= contents.MAX_DEPTH:
            raise limits.too_deep(f"Cannot save the model: {place.path[:40]}...")
        if cls in (tuple, list):
            pairs = [self._write(v, place.below(_steps.step(n))) for n, v in enumerate(value)]
            return [written for written, _ in pairs], [cls.__name__, *(form for _, form in pairs)]
        if cls in contents.DICTS:
            items = [_Member(key, key, v, {}, place.takes_floats) for key, v in value.items()]
            members, rows = self._members(items, place)
            factory = [code(value.default_factory)] if cls is collections.defaultdict else []
            return members, [cls.__name__, *factory, *rows]
        if cls in definitions.PARTIALS.values():
            arguments, (_, *forms) = self._write_new((value.args, value.keywords), place)
            return arguments, [cls.__name__, code(value.func), *forms]
        if (attributes := _attributes_of(value, place)) is not None:
            members, rows = self._members(attributes, place)
            keys = {key for key, *_ in attributes}
            return {"$type": self._label(cls, rows, keys), **members}, "part"
        return self._definitions.write_setting(value)

    def _numbers(self, value: Any, place: _Place) -> _Written:
        number_type = numbers.type_of(value)
        if problem := _array_problem(value, number_type):
            raise place.refusal(problem)
        assert number_type
        if number_type.holder == "int":  # It is one of JAX's literals.
            return self._write(int(value), place)
        array = numbers.on_host(value).astype(number_type.dtype, copy=False)
        if self._arrays is not None and array.ndim and not array.dtype.hasobject:
            name = re.sub(r"[^\w.\[\]-]", "_", place.path, flags=re.ASCII)[-_LONGEST_MEMBER_NAME:]
            if not name or name in self._arrays:
                name += f"#{len(self._arrays)}"
            self._arrays[name] = array.view(_archived_dtype(array.dtype))
            return {"$array": name}, number_type.form
        self._padding += number_type.padding
        try:
            if self._padding > source.MOST_UNWRITTEN:
                raise OverflowError("the model's text and records take more than 256 MB")
            return numbers.to_json(array), number_type.form
        except (OverflowError, ValueError) as error:  # NumPy has no text for some dates.
            raise place.refusal(f"{error}. Save it as an array with an axis, in an .npz.") from None

    def _members(self, given: list[_Member], place: _Place) -> tuple[dict[str, Any], list[Any]]:
        """The members' values by name, and a row of a name, a form and any notes for each."""
        members, rows = {}, []
        for key, shown, value, notes, takes_floats in given:
            step = _steps.step(shown)
            name = disk.key_for(step)
            if type(key) is not str or key != step.name:
                notes = notes | {"key": self._definitions.code(key)}
            if name in members:
                raise place.refusal(f"two of its keys print as {name}. Use distinct strings.")
            is_static = place.is_static or "static" in notes
            below = _Place(place.text + step.text, place.depth + 1, is_static, takes_floats)
            members[name], form = self._write(value, below)
            rows.append([name, form, notes] if notes else [name, form])
        return members, rows

    def _label(self, cls: type, rows: list[Any], keys: set[Any]) -> str:
        if cls not in self._class_facts:
            name, expected = definitions.name_of_class(cls), definitions.expected_names(cls)
            self._class_facts[cls] = name, expected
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
            self._labels[text] = f"{cls.__name__}#{count}" if count > 1 else cls.__name__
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


def _archived_dtype(dtype: numbers.DType) -> numbers.DType:
    """The dtype itself if the header of an `.npy` can name it, and otherwise one for its bits."""
    with contextlib.suppress(ValueError, TypeError):
        described = npy.dtype_to_descr(dtype) if numbers.is_numpys(dtype) else "V"
        fits = str(described).isascii() and len(str(described)) < _LONGEST_HEADER
        if fits and npy.descr_to_dtype(described) == dtype:
            return dtype
    return numbers.bits_dtype(dtype)


def _array_problem(value: Any, number_type: numbers.NumberType | None) -> str | None:
    if isinstance(value, _compat.Tracer):
        return "it is a traced value. Return the model from the transform, and save it outside."
    if isinstance(value, _compat.REF_TYPES):
        return "it is an array reference. Store its value, ref[...]."
    is_plain = type(value) is np.memmap or numbers.is_literal(value)
    if leaves.is_array_subclass(value) and not is_plain:
        plain = f"it is a {type_name(value)}, which a file cannot keep. Store np.asarray(array)."
        return leaves.lost_meaning(value, "it", "a file") or plain
    if number_type is None:
        return (
            f"its dtype is {value.dtype}, which has no portable form. Convert it, or store a tuple "
            "of Python values."
        )
    if len(number_type.shape) > disk.MOST_AXES:
        return f"it has more than {disk.MOST_AXES} axes. Reshape it."
    if disk.is_too_large(number_type.shape, number_type.dtype.itemsize):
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
        fix = f"{cls.__name__} is not registered. Call sapwood.register_model({cls.__name__})."
        return f"{fix} {elsewhere}" if is_static else fix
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
