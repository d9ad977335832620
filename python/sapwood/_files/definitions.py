"""What a file says of the program's own classes, functions and settings, and how that is checked.

A name is only ever looked up among what the program has already imported or registered. A class
that no module holds, such as one defined in a function, is found among the registered ones.

A *setting* is a value that is no number, container or part: an enum, a dtype, a function, a set.
Most go through the codec of exports. Its lists are taken apart, so that the piece that a person
would edit stands in the model, and the rest is the form.

No constructor runs in `load`, so nothing would notice a renamed attribute: the old one would sit
unread, and a default on the class would stand in for the new one. `save` therefore notes which of
the `expected_names` an instance lacked, and which others it had. Any further difference is new.
"""

import contextlib
import datetime
import functools
import json
import operator
import pathlib
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, NamedTuple

import jax
import numpy as np

from sapwood._backend import Aux
from sapwood._declare import codec, registry
from sapwood._errors import FormatError, brief
from sapwood._files import numbers
from sapwood._rules import classes, introspection
from sapwood._rules.constructors import constructor_of
from sapwood._tables import holding, registry_lock

PARTIALS: Final[dict[str, Any]] = {"Partial": jax.tree_util.Partial, "partial": functools.partial}

_SETS = ("set", "frozenset")
_INITIALIZERS = ("__init__", "__post_init__", "__attrs_post_init__")
_HARMLESS_MODULES = frozenset({"math", "cmath", "statistics"})
_HARMLESS_CALLS = frozenset(
    """
    abs bool bytes complex dict float frozenset int len list max min object pow round set str sum
    tuple OrderedDict add sub mul truediv floordiv mod matmul neg pos lt le eq ne ge gt
    """.split()  # noqa: SIM905 - A list would take a line for each name.
)


def _namesakes(name: str) -> list[type]:
    return [cls for cls in tuple(classes.registered) if introspection.full_name(cls) == name]


def name_of_class(cls: type) -> str:
    """A class that a notebook has since defined again is taken for its successor."""
    name = introspection.full_name(cls)
    try:
        if isinstance(codec.look_up(name), type):
            return name
    except FormatError:
        pass
    if cls not in classes.registered:
        raise codec.Unencodable(cls)
    return f"{name}#{_namesakes(name).index(cls) + 1}"


def may_be_named(value: Any) -> bool:
    """A model calls its static functions, so a file must not be able to make one `os.system`."""
    is_module = isinstance(value, types.ModuleType)
    module = str(value.__name__ if is_module else getattr(value, "__module__", None))
    if not introspection.is_standard_module(module):
        return is_module or callable(value)
    is_harmless = module.partition(".")[0] in _HARMLESS_MODULES
    is_basic = module in ("builtins", "_operator", "collections") and not is_module
    return is_harmless or (is_basic and getattr(value, "__name__", None) in _HARMLESS_CALLS)


class _Simple(NamedTuple):
    """A type that models often hold, but that the codec of exports does not know."""

    cls: type
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


def _steps_of(value: range | slice) -> list[int | None]:
    return [
        each if each is None else operator.index(each)
        for each in (value.start, value.stop, value.step)
    ]


_SIMPLE = {
    "path": _Simple(type(pathlib.Path()), pathlib.Path.as_posix, pathlib.Path),
    "date": _Simple(datetime.date, str, lambda given: datetime.date.fromisoformat(str(given))),
    "datetime": _Simple(
        datetime.datetime, str, lambda given: datetime.datetime.fromisoformat(str(given))
    ),
    "numpy str": _Simple(np.str_, str, lambda given: np.str_(str.__str__(given))),
    "numpy bytes": _Simple(
        np.bytes_, lambda value: value.hex(), lambda given: np.bytes_(bytes.fromhex(given))
    ),
    "range": _Simple(range, _steps_of, lambda given: range(*given)),
    "slice": _Simple(slice, _steps_of, lambda given: slice(*_steps_of(slice(*given)))),
}


class Definitions:
    """Looks names up for one file. `renamed` has a new name, or the thing, for each old name."""

    def __init__(self, renamed: Mapping[str, Any]) -> None:
        self._renamed = renamed
        self._classes: dict[str, Any] = {}
        # What the file says of each class's derived attributes applies only once it has loaded.
        self.learnt: list[tuple[type, dict[str, Any]]] = []
        self.decoder = codec.Decoder(self._load_aux, self._find_value)

    def _find(self, stored: str) -> Any:
        plain = stored.partition("#")[0]
        spellings = (stored, plain, plain.partition(":")[2])
        name = next((self._renamed[each] for each in spellings if each in self._renamed), stored)
        if not isinstance(name, str):
            return name
        plain, _, number = name.partition("#")
        if number and 0 < int(number) <= len(candidates := _namesakes(plain)):
            return candidates[int(number) - 1]
        try:
            return codec.look_up(plain)
        except FormatError as error:
            raise FormatError(
                f"{error} If it has moved, pass rename={{{stored!r}: its successor}}."
            ) from None

    def find_class(self, stored: str) -> type:
        if stored not in self._classes:
            self._classes[stored] = self._find(stored)
        cls = self._classes[stored]
        if not isinstance(cls, type):
            raise FormatError(f"It refers to {stored} as a class, but that is {brief(cls)}.")
        return cls

    def _find_value(self, stored: str) -> Any:
        """A function or a class that stands in the model as a value."""
        value = self._find(stored)
        if not (may_be_named(value) or codec.is_enum(value)):
            raise FormatError(
                f"It refers to {stored}, but a file may name only arithmetic from the standard "
                "library. Wrap it in a function of your own."
            )
        return value

    def find_module(self, stored: str) -> types.ModuleType:
        module = sys.modules.get(stored)
        if module is None or not may_be_named(module):
            raise FormatError(
                f"It refers to the module {stored}. Import that before you load it. Of the "
                "standard library, a file may name only math, cmath and statistics."
            )
        return module

    def _load_aux(self, cls: type, said: Mapping[str, Any], keys: Any, statics: Any) -> Aux:
        """Unlike an export, a file registers no class that it names."""
        if cls not in classes.registered:
            raise unregistered(cls)
        computed = derivable(cls, said.get("computed", ()))
        self.learnt.append((cls, {"computed": computed, "ranks": said.get("ranks", {})}))
        orders = {"orders": said["orders"]} if "orders" in said else {}
        return registry.load_aux(cls, orders, keys, statics)

    @holding(registry_lock)
    def adopt_learnt(self) -> None:
        for cls, findings in self.learnt:
            classes.adopt_findings(cls, findings)

    def code(self, value: Any) -> Any:
        """The codec's list. It is read back at once, since a file that cannot open is of no use."""
        try:
            data = codec.dump(value)
            self.decoder.value(json.loads(json.dumps(data)))
        except codec.DAMAGE:
            raise codec.Unencodable(value) from None
        return data

    def write_setting(self, value: Any) -> tuple[Any, list[Any]]:
        """The value as JSON, and its form."""
        for word, simple in _SIMPLE.items():
            if type(value) is simple.cls:
                with contextlib.suppress(TypeError):
                    written = simple.write(value)
                    if repr(simple.read(written)) == repr(value):  # A named time zone is lost.
                        return written, [word]
        if isinstance(value, types.ModuleType):
            if not may_be_named(value) or sys.modules.get(value.__name__) is not value:
                raise codec.Unencodable(value)
            return value.__name__, ["module"]
        # The codec knows a dtype by a name that says nothing of byte order, length or fields.
        is_dtype = isinstance(value, np.dtype)
        if is_dtype and (written := numbers.dtype_to_json(value)) not in (None, value.name):
            return written, ["numpy dtype"]
        data = self.code(value)
        return (data[1:], data[:1]) if data[0] in _SETS else (data[-1], data[:-1])

    def read_setting(self, given: Any, form: list[Any]) -> Any:
        if form[0] in _SIMPLE:
            return _SIMPLE[form[0]].read(given)
        if form[0] == "numpy dtype":
            return numbers.dtype_from_json(given)
        if form[0] not in _SETS:
            return self.decoder.value([*form, given])
        if not isinstance(given, list | tuple | set | frozenset):
            raise TypeError("a set is written as a list")
        return self.decoder.value([*form, *given])


def unregistered(cls: type) -> FormatError:
    return FormatError(
        f"It holds a {introspection.full_name(cls)}, which is not registered. Call "
        f"sapwood.register_model({cls.__name__}) first, with the options that it was saved under."
    )


def is_dropped(cls: type, name: object) -> bool:
    """Whether an option leaves the attribute out. A stored one outranks what a replay shows."""
    if cls in classes.registered:
        rules = classes.rules_of(cls)
        return rules.is_dropped(name) and name not in rules.learnt
    return introspection.is_cached_property(cls, name)


def stored_name(cls: type, name: Any) -> Any:
    """A property or another descriptor usually keeps the attribute `name` as `_name`."""
    member = introspection.find_in_mro(cls, name)
    is_managed = hasattr(type(member), "__set__") and not introspection.slot_for(cls, name)
    return f"_{name}" if is_managed and not codec.is_namedtuple(cls) else name


def _built(cls: type) -> set[str]:
    """The attributes that `__init__` or a `__post_init__` assigns by name.

    A saved file is compared with this, so widening it would refuse files that opened before.
    """
    builders = (method for name, method in introspection.methods_of(cls) if name in _INITIALIZERS)
    own = (each for each in builders if str(each.__module__).partition(".")[0] != "sapwood")
    return {name for method in own for name in introspection.assigned_by(method)}


def expected_names(cls: Any) -> list[str]:
    """The fields, and what the constructor assigns, but for what a rebuild drops."""
    if codec.is_namedtuple(cls):
        return list(cls._fields)
    fields = [field.name for field in introspection.field_records(cls)]
    names = dict.fromkeys([*fields, *sorted(_built(cls))])
    stored = (stored_name(cls, name) for name in names if not is_dropped(cls, name))
    return [name for name in dict.fromkeys(stored) if not is_dropped(cls, name)]


def derivable(cls: type, names: Iterable[Any]) -> set[str]:
    """Those names that a replay may give, though no instance has been seen to show it.

    They come from a file, and will hold for the whole class, so each must be one that is free.
    """
    if cls not in classes.registered:
        return set()
    rules, parameters = classes.rules_of(cls), constructor_of(cls).parameters.values()
    arguments = {
        name
        for each in parameters
        if each.default is not None
        for name in (each.name, f"_{each.name}")
    }
    return {
        name
        for name in names
        if type(name) is str
        and rules.is_undecided(name)
        and (name in rules.learnt or name not in arguments)
        if name in rules.learnt or name in _built(cls) or not hasattr(cls, name)
    }
