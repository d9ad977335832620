"""`map_parts` and `sum_parts`: a Python loop over many parts, compiled once for each kind of part.

`loops` calls the user's function on each part. While JAX is compiling, `recording` notes the
operations of each call as one of `programs`, `kinds` puts the programs that differ only in their
constants together, and `evaluation` runs one of them for all. `results` checks the answers, and
adds or stacks them.
"""
