"""Teaches `flax.serialization` the registered classes, if and when the user imports it.

Flax refuses to save a class that it has not been taught, and restores one as a bare dict. sapwood
never imports Flax, so `catch_up` either teaches it now or waits for its import.
"""

import contextlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Mapping
from typing import Any

from sapwood import _steps
from sapwood._backend import core
from sapwood._errors import StructureError, listing
from sapwood._rules import classes

_MODULE = "flax.serialization"


def _children_and_aux(obj: Any) -> tuple[dict[str, Any], Any]:
    """The names are checkpoint keys, and so a stored format."""
    keyed, aux = core.flatten_with_keys(obj)
    return {str(_steps.step_for_key(key).name): child for key, child in keyed}, aux


def _to_state(obj: Any) -> dict[str, Any]:
    convert = sys.modules[_MODULE].to_state_dict
    return {name: convert(child) for name, child in _children_and_aux(obj)[0].items()}


def _from_state(target: Any, state: Mapping[str, Any]) -> Any:
    flax, (children, aux) = sys.modules[_MODULE], _children_and_aux(target)
    if children.keys() != state.keys():
        raise StructureError(
            f"Cannot restore {type(target).__name__} at {flax.current_path()}: it has "
            f"{listing(children)}, but the saved state has {listing(state)}. "
            "Restore into a target like the model that was saved."
        )
    return core.unflatten(aux, [flax.from_state_dict(v, state[n], n) for n, v in children.items()])


_taught: set[type] = set()


def _teach(flax: Any) -> None:
    for cls in set(classes.registered) - _taught:
        with contextlib.suppress(ValueError):  # If the user has a handler, it stays.
            flax.register_serialization_state(cls, _to_state, _from_state)
        _taught.add(cls)
    if _after_import in sys.meta_path:
        # The list is replaced, since other threads may be going through it in an import.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not _after_import]


class _AfterImport:
    """An import hook that acts on the one module, and passes over all others."""

    is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _MODULE or self.is_searching:
            return None
        self.is_searching = True  # Python's import lock guards this.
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


def catch_up() -> None:
    """Call this after each new class, but never while sapwood itself is being imported."""
    flax = sys.modules.get(_MODULE)
    if hasattr(flax, "register_serialization_state"):
        _teach(flax)
    elif _after_import not in sys.meta_path:
        sys.meta_path.insert(0, _after_import)
