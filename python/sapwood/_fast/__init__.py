"""Passes fewer buffers."""
