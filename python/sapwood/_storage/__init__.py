"""How registered classes are written down, for `jax.export` and for Flax's checkpoints.

These are stored formats, which `docs/stored-data.md` specifies. The registry calls `export` and
`flax` for each new class. `codec` is the JSON inside an export, which saved files use too, and
`packing` describes a `Packed`.
"""
