"""Helpers for the tests of `save` and `load`."""

import json
import tempfile
from pathlib import Path

import jax
import pytest

import sapwood as sw
from sapwood._files import numbers
from sapwood._paths.cursor import Cursor

both_formats = pytest.mark.parametrize("suffix", [".json", ".npz"])


def round_trip(tree, suffix=".json", **options):
    with tempfile.TemporaryDirectory() as name:
        sw.save(Path(name, f"model{suffix}"), tree)
        return sw.load(Path(name, f"model{suffix}"), **options)


def document(tree):
    """The saved JSON, as a parser that takes nothing but standard JSON reads it."""
    with tempfile.TemporaryDirectory() as name:
        sw.save(Path(name, "model.json"), tree)
        return json.loads(Path(name, "model.json").read_bytes(), parse_constant=pytest.fail)


def assert_identical(found, expected):
    """The structure, the order of every dict, and each leaf's type and bits."""
    assert sw.diff(found, expected) == []
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert type(one) is type(other)
        assert numbers.type_of(one) == numbers.type_of(other)
        if numbers.type_of(one) and type(one) is not int:
            assert numbers.on_host(one).tobytes() == numbers.on_host(other).tobytes()
        else:
            assert one == other
    assert _orders(found) == _orders(expected)


def _orders(tree):
    return [list(cursor.value) for cursor in Cursor(tree).walk() if isinstance(cursor.value, dict)]
