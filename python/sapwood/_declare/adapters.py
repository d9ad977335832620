"""The seam through which a fitting library teaches `register_model` its own model type."""

import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sapwood._errors import DeclarationError, type_name


class Adapter:
    """Subclass this, and pass an instance to `register_adapter`.

    Attributes:
        model_types: The library's classes that describe a model. They are never flattened.
    """

    model_types: tuple[type, ...] = ()
    # Static ints with which the library numbers each part that it builds. See `serial_names`.
    _serial_names: tuple[str, ...] = ()

    def parts(self, model: Any) -> Iterable[Any]:
        """What an instance of `model_types` is made of: classes, instances and further models."""
        return ()

    def fresh_attributes(self, cls: type) -> Mapping[str, Callable[[], Any]]:
        """Attributes, such as serial numbers, to leave out and make anew for a rebuilt instance."""
        return {}


_lock = threading.RLock()
_active: list[Adapter] = []
awaiting_import: dict[str, Callable[[], Adapter]] = {}
"""Built-in adapters by package. Each starts once someone else has imported its package."""


def register_adapter(adapter: Adapter) -> None:
    """Put an adapter to work. Do so before any of the library's classes is registered."""
    if not isinstance(adapter, Adapter):
        raise DeclarationError(
            f"register_adapter was given a {type_name(adapter)}. "
            "Pass an instance of a subclass of sapwood.adapters.Adapter."
        )
    with _lock:
        if adapter not in _active:
            _active.append(adapter)


def active() -> tuple[Adapter, ...]:
    for package, start in tuple(awaiting_import.items()):
        module = sys.modules.get(package)
        if module is not None and not getattr(module.__spec__, "_initializing", False):
            adapter = start()  # imports, so not under the lock
            with _lock:
                if awaiting_import.pop(package, None):
                    _active.append(adapter)
    return tuple(_active)


def serial_names() -> set[str]:
    """Attributes that would make every part a kind of its own, if `map_parts` split by them."""
    return {name for adapter in active() for name in adapter._serial_names}


def for_model_type(cls: type) -> Adapter | None:
    return next((each for each in active() if issubclass(cls, each.model_types)), None)
