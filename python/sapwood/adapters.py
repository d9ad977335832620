"""For authors of fitting libraries: teach `register_model` your own model type."""

from sapwood._declare.marking import mark
from sapwood._rules.adapters import Adapter, register_adapter

__all__ = ["Adapter", "mark", "register_adapter"]
