"""Turns classes into pytree nodes."""

from sapwood._declare import pickling as pickling  # hooks into registration
