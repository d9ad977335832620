"""Turns users' classes into pytree nodes.

    model        `register_model` and `mark`, and the checks of their options
    dataclass    `dataclass` and `field`
    methods      what a dataclass gains: `replace`, `to_tuple`, `==` and so on
    survey       the walk that finds a model's classes before any is registered
    registry     tells JAX and the backend of a class, and has its pickles do the same elsewhere
    hooks        what a registered class gains, so that dropped and cached attributes read right
    codec        exports, Flax's checkpoints and the layout of a `Packed`

What becomes of each attribute is not decided here, but in `_rules`.
"""
