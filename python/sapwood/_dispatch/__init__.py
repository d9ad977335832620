"""Makes a compiled call cheaper by passing it fewer buffers.

JAX pays a few microseconds for each leaf that goes into a call. `jit` gathers host scalars into one
buffer for each dtype on every call, and `pack` gathers small leaves once, on the device.
"""
