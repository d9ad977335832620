"""Says what JAX will do with a tree."""
