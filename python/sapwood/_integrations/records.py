"""Keeps the private bookkeeping of pydantic and attrs out of their instances' structure.

Both libraries store something on an instance that depends on its history, and not on its values.
Equal instances would then differ in structure, and could be neither stacked nor carried in a loop.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from sapwood._rules import adapters, introspection


class PydanticAdapter(adapters.Adapter):
    """pydantic notes which fields were spelt out. A rebuild gives a value for all of them."""

    _awaited_package = "pydantic"

    def fresh_attributes(self, cls: type) -> Mapping[str, Callable[[], Any]]:
        if not introspection.slot_for(cls, "__pydantic_fields_set__"):
            return {}
        return {"__pydantic_fields_set__": functools.partial(set, cls.model_fields)}  # type: ignore[attr-defined]


class AttrsAdapter(adapters.Adapter):
    """With `cache_hash=True`, attrs keeps a hash that new values would make stale."""

    _awaited_package = "attr"

    def fresh_attributes(self, cls: type) -> Mapping[str, Callable[[], Any]]:
        hash_code = getattr(introspection.find_in_mro(cls, "__hash__"), "__code__", None)
        is_cached = "_attrs_cached_hash" in getattr(hash_code, "co_names", ())
        return {"_attrs_cached_hash": type(None)} if is_cached else {}
