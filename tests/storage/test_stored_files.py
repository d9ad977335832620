"""What `save` wrote in one release opens in every later one. Never rewrite tests/stored/."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from saved import assert_identical, both_formats, document
from stored_files import everything
from support import TESTS, run_script

import sapwood as sw

releases = pytest.mark.parametrize("stored", [TESTS / "stored" / "v1"], ids=lambda path: path.name)


@releases
@both_formats
@pytest.mark.parametrize("has_like", [False, True])
def test_a_value_of_every_form(stored, suffix, has_like):
    loaded = sw.load(stored / f"saved{suffix}", like=everything() if has_like else None)
    assert_identical(loaded, everything())
    lens, items, again = loaded["again"]
    assert lens is loaded["lens"] and items is again
    assert sw.paths(lens) == ["centre[0]", "centre[1]", "mass"]
    [line] = loaded["galaxy"].lines
    assert (line.sigma, line.memo) == (2, {})
    assert loaded["partial"](3.0) == 6 and loaded["default"]["new"] == []
    assert loaded["packed"].unpack().y.tolist() == [1, 1]


@releases
def test_a_weak_type_a_device_and_a_slice(stored):
    weak, committed, part = sw.load(stored / "saved-others.json")
    assert (weak, weak.dtype) == (0.5, jnp.float32)
    assert weak.weak_type != jax.config.jax_enable_x64  # With x64, only a double can be made weak.
    assert np.array_equal(committed, [1]) and part == slice(3)
    assert committed.committed == (jax.default_backend() == "cpu")


@releases
def test_a_fresh_process_needs_only_the_classes(stored, tmp_path):
    source = f"""
        import sys, jax, sapwood as sw
        sys.path.append({str(TESTS)!r})
        import stored_files
        [line] = sw.load(sys.argv[1])["galaxy"].lines
        print(line.sigma, jax.tree.leaves(line))
    """
    assert run_script(tmp_path, source, stored / "saved.npz") == "2.0 [4.0, 2]\n"


def test_todays_files_are_in_the_latest_stored_format():
    """If this fails, the format has changed, and needs a new version with fixtures of its own."""
    assert document(everything()) == json.loads((TESTS / "stored/v1/saved.json").read_bytes())
