"""For authors of fitting libraries: teach `register_model` your own model type.

An `Adapter` says what a model is made of, and `mark` says what it fixes in an instance. This module
only publishes the names.
"""

from sapwood._declare.model import mark
from sapwood._rules.adapters import Adapter, register_adapter

__all__ = ["Adapter", "mark", "register_adapter"]
