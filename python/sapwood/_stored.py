"""The names that pickles use, so that private modules stay free to move.

A pickle refers to a function or a class by its module and name. Ours can end up in one whenever a
user's object holds it, or cloudpickle stores a method that calls it. `stable` gives each private
one the name `sapwood._v1.<name>`. `publish` gives each public one its public name, and makes the
names that earlier releases wrote lead to today's objects. All these names, and the arguments that
they take, are a stored format: add to them, and never change or remove one.

Two fields of `Request` in `_parameters/choices.py` are also kept for stored data alone. They let a
`Parameters` from a release's pickle read its patterns as that release did.
"""

import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

_Named = TypeVar("_Named", bound=Callable[..., Any])

_FORMER_HOMES = {
    "_address": (),  # Python imports a package before it looks for a module inside.
    "_address.access": ("annotate", "get", "paths", "update"),
    "_address.axes": ("vmap",),
    "_address.compare": ("Difference",),
    "_address.stacking": ("stack", "unstack"),
    "_declare.adapters": ("Adapter", "register_adapter"),
    "_declare.dataclass": ("dataclass", "field"),
    "_declare.marking": ("mark",),
    "_declare.model": ("register_model",),
    "_declare.registry": ("has_instance_dict",),
    "_explain.check": ("check",),
    "_explain.describe": ("describe", "Description", "_Row"),
    "_explain.diff": ("diff", "Difference"),
    "_fast": (),
    "_fast.jit": ("jit",),
    "_fast.packing": ("pack",),
}
"""The private modules that old pickles name. Each name is a public or a stable one today."""


class _v1:
    __module__ = "sapwood"


def stable(name: str) -> Callable[[_Named], _Named]:
    def rename(target: _Named) -> _Named:
        target.__module__, target.__qualname__ = "sapwood", f"_v1.{name}"
        setattr(_v1, name, target)
        return target

    return rename


def publish(*public_modules: types.ModuleType) -> None:
    """Call this last, so that a former home that still exists has been imported."""
    by_name = dict(vars(_v1))
    for module in public_modules:
        for name in module.__all__:
            if callable(member := getattr(module, name)):
                member.__module__, by_name[name] = module.__name__, member
    for home, names in _FORMER_HOMES.items():
        module = sys.modules.setdefault(f"sapwood.{home}", types.ModuleType(f"sapwood.{home}"))
        vars(module).update({name: by_name[name.lstrip("_")] for name in names})
