"""Values that are neither numbers, containers nor parts: enums, dtypes, functions, sets and so on.

Most go through the codec that exports use. Its lists are taken apart, so that the piece that a
person would edit stands in the model, and the rest is the value's form.
"""

import contextlib
import datetime
import json
import operator
import pathlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sapwood._backend import Aux
from sapwood._declare import codec, registry
from sapwood._errors import FormatError
from sapwood._files import names, parts
from sapwood._rules import classes, introspection

_SETS = ("set", "frozenset")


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
    "range": _Simple(range, _steps_of, lambda given: range(*given)),
    "slice": _Simple(slice, _steps_of, lambda given: slice(*_steps_of(slice(*given)))),
}


def coded(value: Any, decoder: codec.Decoder) -> Any:
    """The codec's list. It is read back at once, since a file that cannot open is of no use."""
    try:
        data = codec.dump(value)
        decoder.value(json.loads(json.dumps(data)))
    except codec.DAMAGE:
        raise codec.Unencodable(value) from None
    return data


def write(value: Any, decoder: codec.Decoder) -> tuple[Any, list[Any]]:
    """The value as JSON, and its form."""
    for word, simple in _SIMPLE.items():
        if type(value) is simple.cls:
            with contextlib.suppress(TypeError):
                written = simple.write(value)
                if repr(simple.read(written)) == repr(value):  # A named time zone would be lost.
                    return written, [word]
    data = coded(value, decoder)
    return (data[1:], data[:1]) if data[0] in _SETS else (data[-1], data[:-1])


def read(given: Any, form: list[Any], decoder: codec.Decoder) -> Any:
    if form[0] in _SIMPLE:
        return _SIMPLE[form[0]].read(given)
    if form[0] not in _SETS:
        return decoder.value([*form, given])
    if not isinstance(given, list | tuple | set | frozenset):
        raise TypeError("a set is written as a list")
    return decoder.value([*form, *given])


def decoder_for(finder: names.Finder, learnt: parts.Learnt) -> codec.Decoder:
    """Unlike that of exports, this one registers no class that the data names."""

    def load_aux(cls: type, told: Mapping[str, Any], keys: Iterable[Any], statics: Any) -> Aux:
        if cls not in classes.registered:
            raise unregistered(cls)
        computed = parts.derivable(cls, told.get("computed", ()))
        learnt.append((cls, {"computed": computed, "ranks": told.get("ranks", {})}))
        return registry.load_aux(
            cls, {"orders": told["orders"]} if "orders" in told else {}, keys, statics
        )

    return codec.Decoder(load_aux, finder.find_value)


def unregistered(cls: type) -> FormatError:
    return FormatError(
        f"It holds a {introspection.full_name(cls)}, which is not registered. Call "
        f"sapwood.register_model({cls.__name__}) first, with the options that it was saved under."
    )


def teach(learnt: parts.Learnt) -> None:
    with classes.lock:
        for cls, told in learnt:
            classes.adopt_findings(cls, told)
