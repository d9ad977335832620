"""Lets `jax.export` serialize functions of registered classes."""

import contextlib
import functools

import jax.export

from sapwood._declare import registry
from sapwood._declare.field_roles import is_sapwood_dataclass
from sapwood._integrations import codec

_times_used: dict[str, int] = {}


def _serialized_name(cls: type) -> str:
    """A stored format. JAX lets a name be used once, so a redefinition gets a number."""
    name = registry.full_name(cls)
    # `slots=True` remakes a subclass that was registered a moment ago, under its bare name.
    if "__slots__" in vars(cls) and any(map(is_sapwood_dataclass, cls.__bases__)):
        name += "[slots]"
    count = _times_used[name] = _times_used.get(name, 0) + 1
    return name if count == 1 else f"{name}#{count}"


def on_registration(spec: registry.Spec) -> None:
    with contextlib.suppress(ValueError):  # the user's own registration stays
        jax.export.register_pytree_node_serialization(
            spec.cls,
            serialized_name=_serialized_name(spec.cls),
            serialize_auxdata=codec.encode,
            deserialize_auxdata=functools.partial(codec.decode, spec),
        )
