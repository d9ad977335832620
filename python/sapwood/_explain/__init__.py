"""Tells users what JAX will do with a tree: `describe`, `diff` and `check`.

These are the diagnostics that the hot path leaves out. `calls` is the half of `check` that tries
a function. The layers above borrow from `diff` to match two structures, and from `entering` to say
what a call loses on its way into JAX.
"""
