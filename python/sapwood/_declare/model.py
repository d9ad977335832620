"""`register_model`: finds the classes that a model is made of, and registers them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar, overload

from sapwood import _compat
from sapwood._backend import classes, values
from sapwood._backend.interface import RECORD, Rule
from sapwood._declare import adapters, hints, registry
from sapwood._declare.field_roles import is_sapwood_dataclass
from sapwood._declare.roles import Option, fields_of
from sapwood._errors import OptionError, brief, listing, nearest

_Model = TypeVar("_Model")
_Names = str | Iterable[str]
_Classes = type | Iterable[type]
_FIELD_OPTIONS = {Rule.HASHABLE: "static", Rule.FIELD: "dynamic", None: "transient"}


def as_names(given: _Names, option: str) -> tuple[str, ...]:
    """One name or several. A bare string is one name, not its letters."""
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise OptionError(f"{option}= was given {brief(given)}. Pass a string or several.")
    return names


class _Request(NamedTuple):
    option: Option
    text: str

    @property
    def name(self) -> str:
        return self.text.rpartition(".")[2]

    def concerns(self, cls: type) -> bool:
        owner = self.text.rpartition(".")[0]
        return not owner or any(owner in (base.__name__, base.__qualname__) for base in cls.__mro__)


class _Survey:
    """Walks a model without changing anything, so that an error leaves nothing half done."""

    def __init__(self, requests: list[_Request], opaque: tuple[type, ...]) -> None:
        self.requests, self.opaque = requests, opaque
        self.attributes: dict[type, set[Any]] = {}  # the classes to register, and what was seen
        self.verdicts: dict[type, bool] = {}

    def takes(self, cls: type) -> bool:
        if cls not in self.verdicts:
            self.verdicts[cls] = cls in registry.specs or (
                not issubclass(cls, self.opaque)
                and registry.can_register(cls)
                and not registry.is_foreign(cls)
            )
            if self.verdicts[cls]:
                self.attributes[cls] = set()
        return self.verdicts[cls]

    def walk(self, model: object) -> None:
        seen: dict[int, object] = {}  # holds each object, so that its id is not reused
        pending = [(model, True)]
        while pending:
            item, is_named = pending.pop()
            if isinstance(item, type):
                if is_named:  # a class that is an attribute's value is only a setting
                    self.takes(item)
            elif (
                id(item) not in seen and type(item) not in values.ATOMS and type(item) is not float
            ):
                seen[id(item)] = item
                parts, are_named = self.parts(item, is_named)
                pending += [(part, are_named) for part in parts]

    def parts(self, item: Any, is_named: bool) -> tuple[Iterable[Any], bool]:
        items = (
            item if is_named and type(item) in (set, frozenset) else values.container_items(item)
        )
        if items is not None:
            return items, is_named
        if adapter := adapters.for_model_type(type(item)):
            return adapter.parts(item), True
        if self.takes(type(item)):
            return self.traced_attributes(item), False
        flat = _compat.flatten_one_level(item)
        return (flat[0] if flat else ()), False

    def traced_attributes(self, obj: object) -> Iterator[Any]:
        cls, stored = type(obj), classes.stored_attributes(obj)
        self.attributes[cls].update(stored)
        skipped = set(stored.get(RECORD, ()))  # placeholders must stay leaves
        skipped |= {r.name for r in self.requests if r.option != "dynamic" and r.concerns(cls)}
        for name, value in registry.spec_of(cls).possible_children(obj).items():
            if name not in skipped:
                yield value

    def options(self) -> dict[type, dict[str, Option]]:
        """Each class's new options, checked against each other and against its earlier ones."""
        found: dict[type, dict[str, Option]] = {cls: {} for cls in self.attributes}
        for request in self.requests:
            for cls in self.targets(request):
                earlier = registry.specs[cls].own_options if cls in registry.specs else {}
                other = (earlier | found[cls]).get(request.name, request.option)
                if other != request.option:
                    raise OptionError(
                        f"{cls.__name__}.{request.name} is named in both {other}= and "
                        f"{request.option}=. Registration is permanent: keep one, and restart "
                        "Python if the other came from an earlier call."
                    )
                found[cls][request.name] = request.option
        return found

    def targets(self, request: _Request) -> list[type]:
        said = f"{request.option}= names {request.text!r}"
        reached = [cls for cls in self.attributes if request.concerns(cls)]
        if not reached:
            names = listing(cls.__name__ for cls in self.attributes) or "none"
            raise OptionError(
                f"{said}, but the classes to register are: {names}. Name one of them."
            )
        known = {
            cls: hints.mentioned_names(cls) | self.attributes[cls]
            for cls in reached
            if not is_sapwood_dataclass(cls)
        }
        targets = [
            cls for cls in known if request.name in known[cls] or hints.takes_any_attribute(cls)
        ]
        declaring = [
            cls
            for cls in reached
            if cls not in known and any(field.name == request.name for field in fields_of(cls))
        ]
        for cls in declaring:
            rule = registry.Spec(cls).roles.of(request.name).rule
            if _FIELD_OPTIONS[rule] != request.option:
                raise OptionError(
                    f"{said}, but the dataclass {cls.__name__} declares that field "
                    f"{_FIELD_OPTIONS[rule]}. Change it there, or write 'Class.{request.name}'."
                )
        if not targets and not declaring:
            seen = {name for cls in reached for name in self.attributes[cls]}
            raise OptionError(
                f"{said}, which is no attribute of {listing(cls.__name__ for cls in reached)}."
                f"{nearest(request.name, sorted(map(str, seen or set().union(*known.values()))))}"
                " If it is set from outside, annotate it in the class body."
            )
        return targets


def _opaque_classes(given: _Classes) -> tuple[type, ...]:
    found = (
        tuple(given) if isinstance(given, Iterable) and not isinstance(given, type) else (given,)
    )
    for cls in found:
        if not isinstance(cls, type):
            raise OptionError(f"opaque= was given {brief(given)}. Pass a class or several.")
        if cls in registry.specs:
            raise OptionError(
                f"opaque= names {cls.__name__}, which is already registered. Registration is "
                "permanent: name it in the first call that reaches it, and restart Python."
            )
    return found


@overload
def register_model(
    model: _Model,
    *,
    static: _Names = ...,
    dynamic: _Names = ...,
    transient: _Names = ...,
    opaque: _Classes = ...,
) -> _Model: ...
@overload
def register_model(
    *, static: _Names = ..., dynamic: _Names = ..., transient: _Names = ..., opaque: _Classes = ...
) -> Callable[[_Model], _Model]: ...
def register_model(
    model: Any = dataclasses.MISSING,
    *,
    static: _Names = (),
    dynamic: _Names = (),
    transient: _Names = (),
    opaque: _Classes = (),
) -> Any:
    """Make every class that a model is made of a pytree, and return the model.

    Each instance is split by its values: arrays, floats and parts are traced, and ints, strings
    and other settings are static. Calling it again is harmless, and adds to earlier options.

    Args:
        model: A class, an instance, containers of them, or an autofit `Model` or `Collection`.
            Left out, the result is a class decorator.
        static: Attributes, as `"name"` or `"Class.name"`, that are static whatever they hold.
        dynamic: Attributes that are traced whatever they hold.
        transient: Attributes, such as caches, that a rebuilt instance does without.
        opaque: Classes that are never registered, with their subclasses.

    Raises:
        OptionError: A name is unknown, or contradicts another. Nothing is registered then.
    """
    if model is dataclasses.MISSING:
        return lambda cls: register_model(
            cls, static=static, dynamic=dynamic, transient=transient, opaque=opaque
        )
    given: dict[Option, _Names] = {"static": static, "dynamic": dynamic, "transient": transient}
    requests = [_Request(how, text) for how in given for text in as_names(given[how], how)]
    adapters.active()  # may import, which must not happen under the lock
    with registry.lock:
        survey = _Survey(requests, _opaque_classes(opaque))
        survey.walk(model)
        options = survey.options()
        registry.opaque_classes.update(survey.opaque)
        for cls in options:
            if spec := registry.register(cls):
                spec.is_declared_here = True
                registry.add_options(spec, options[cls])
    return model
