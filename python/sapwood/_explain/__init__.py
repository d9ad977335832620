"""Tells users what JAX will do with a tree: `describe`, `diff` and `check`.

These are the diagnostics that the hot path leaves out. The layers above borrow from `diff` to say
how two structures differ.
"""
