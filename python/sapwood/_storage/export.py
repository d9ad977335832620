"""Lets `jax.export` serialize functions that take or return registered classes.

JAX wants a unique name for each class, and a way to turn its aux data into bytes and back.
"""

import contextlib
import functools

import jax.export

from sapwood._rules import introspection, roles
from sapwood._storage import codec

_namesakes: dict[str, list[type]] = {}


def _serialized_name(cls: type) -> str:
    """This is a stored format. JAX lets a name be used once, so a redefinition gets a number."""
    name = introspection.full_name(cls)
    # `slots=True` remakes a subclass that was registered a moment ago, under its bare name.
    if "__slots__" in vars(cls) and any(map(roles.is_sapwood_dataclass, cls.__bases__)):
        name += "[slots]"
    namesakes = _namesakes.setdefault(name, [])
    if cls not in namesakes:
        namesakes.append(cls)
    count = namesakes.index(cls) + 1
    return name if count == 1 else f"{name}#{count}"


def add_class(cls: type, load_aux: codec.LoadAux) -> None:
    with contextlib.suppress(ValueError):  # If the user has registered it, their way stays.
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=_serialized_name(cls),
            serialize_auxdata=codec.encode,
            deserialize_auxdata=functools.partial(codec.decode, cls, load_aux),
        )
