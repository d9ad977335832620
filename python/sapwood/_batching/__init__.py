"""Moves between many values and one array that has an axis for them.

`axes` has the public `stack`, `unstack` and `vmap`. `rows` does the array work for those, and for
`jit`, `pack`, `Parameters` and `map_parts` in the layer above.
"""
