"""For authors of fitting libraries: teach `register_model` your own model type."""

from sapwood._declare.adapters import Adapter, register_adapter
from sapwood._declare.marking import mark

__all__ = ["Adapter", "mark", "register_adapter"]
