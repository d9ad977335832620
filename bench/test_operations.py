"""The basic operations under pytest-benchmark, for profiling one at a time: `pytest bench`."""

import pytest
import rows

OPERATIONS = [
    rows.flatten,
    rows.flatten_with_paths,
    rows.unflatten,
    rows.tree_map,
    rows.jit_in,
    rows.jit_in_and_out,
    rows.jit_floats,
]
LIBRARIES = ["sapwood", "sapwood slots", "sapwood plain", "tuples", "register_dataclass", "Equinox"]


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_operation(benchmark, operation, library):
    benchmark.group = operation.__name__
    call = operation(library)
    call()  # compiles
    assert benchmark(call) is not None
