"""Reaches any part of a pytree by path."""
