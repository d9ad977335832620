"""Turns users' classes into pytree nodes.

`model` and `dataclass` are the two public ways in. Both end in `registry`, which tells JAX, the
backend and the storage formats about a class. What becomes of each attribute is not decided here,
but in `_rules`.
"""
