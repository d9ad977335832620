"""Teaches `flax.serialization` the registered classes, if and when the user imports it."""

import contextlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Mapping
from typing import Any

from sapwood._address.parts import Part
from sapwood._declare import registry
from sapwood._errors import StructureError, listing

_MODULE = "flax.serialization"


def _to_state(obj: Any) -> dict[str, Any]:
    convert = sys.modules[_MODULE].to_state_dict
    return {str(child.step.name): convert(child.value) for child in Part(obj).children}


def _from_state(target: Any, state: Mapping[str, Any]) -> Any:
    flax, part = sys.modules[_MODULE], Part(target)
    children = {str(child.step.name): child.value for child in part.children}
    if children.keys() != state.keys():
        raise StructureError(
            f"Cannot restore {type(target).__name__} at {flax.current_path()}: it has "
            f"{listing(children)}, but the saved state has {listing(state)}. "
            "Restore into a target like the model that was saved."
        )
    return part.with_children([flax.from_state_dict(v, state[n], n) for n, v in children.items()])


_taught: set[type] = set()


def _teach(flax: Any) -> None:
    for cls in set(registry.specs) - _taught:
        with contextlib.suppress(ValueError):  # the user's own handler stays
            flax.register_serialization_state(cls, _to_state, _from_state)
        _taught.add(cls)


class _AfterImport:
    """Waits for the one module. Flax would otherwise restore an unknown class as a bare dict."""

    is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _MODULE or self.is_searching:
            return None
        self.is_searching = True  # Python's import lock is held
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and type(spec.loader) is importlib.machinery.SourceFileLoader:
            spec.loader = _TeachingLoader(name, spec.loader.path)
        return spec


class _TeachingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        _teach(module)


_after_import = _AfterImport()


def catch_up(_: object) -> None:
    """Not called while sapwood is imported, which must patch nothing."""
    flax = sys.modules.get(_MODULE)
    if hasattr(flax, "register_serialization_state"):
        _teach(flax)
    elif _after_import not in sys.meta_path:
        sys.meta_path.insert(0, _after_import)
