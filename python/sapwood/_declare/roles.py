"""What becomes of each attribute of a class, and why."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from sapwood._backend.interface import Rule

Option = Literal["static", "dynamic", "transient"]


class Role(NamedTuple):
    rule: Rule | None  # None: dropped
    why: str


CACHED = Role(None, "cached property")


class Roles(Protocol):
    """One class's policy. Made on first use, when the class is sure to be complete."""

    @property
    def after(self) -> Callable[[Any], None] | None:
        """What each rebuilt instance goes through, if anything."""

    @property
    def fresh(self) -> Mapping[str, Callable[[], Any]]:
        """The attributes that only tell instances apart, each with what makes a new value."""

    def of(self, name: Any, /) -> Role: ...

    def arrange(self, names: Sequence[Any], /) -> Iterable[Any]:
        """The kept names, in leaf order."""

    def public_name(self, name: Any, /) -> Any:
        """What paths call a stored attribute."""


def marked_as(metadata: Mapping[Any, Any]) -> Option | None:
    """What a dataclass field's metadata says, in sapwood's, JAX's or Flax's spelling."""
    if metadata.get("transient"):
        return "transient"
    if metadata.get("static") or not metadata.get("pytree_node", True):
        return "static"
    return "dynamic" if "static" in metadata or "pytree_node" in metadata else None


def is_given(default: object) -> bool:
    """Whether a field's default is set. cloudpickle copies MISSING, so identity is not enough."""
    return not isinstance(default, type(dataclasses.MISSING))


def has_default(field: dataclasses.Field[Any]) -> bool:
    return is_given(field.default) or is_given(field.default_factory)


def default_of(field: Any) -> Any:
    return field.default if is_given(field.default) else field.default_factory()


def fields_of(cls: type) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
