"""What a release stored opens in every later one. Never rewrite a file in tests/stored/."""

import io
import pickle
import re

import jax
import numpy as np
import pytest
import stored_models
from stored_models import as_float32, doubled, galaxy
from support import TESTS, PublicUnpickler, assert_same_tree, leaves, run_script, structure

import sapwood as sw
from sapwood._declare import registry
from sapwood._integrations import codec

releases = pytest.mark.parametrize("folder", [TESTS / "stored" / "v1"], ids=lambda path: path.name)


def load(folder, name):
    return PublicUnpickler(io.BytesIO((folder / f"{name}.pickle").read_bytes())).load()


@releases
def test_instances_and_treedefs(folder):
    assert_same_tree(load(folder, "instance"), galaxy())
    assert jax.tree.flatten(load(folder, "placeholders")) == ([0, 0, 0], structure(galaxy()))
    assert sw.paths(load(folder, "marked")) == ["flux"]
    dropped = load(folder, "dropped")
    assert (dropped.seconds, hasattr(dropped, "handle")) == (30, False)
    assert load(folder, "treedef") == structure(galaxy())


@releases
def test_parameters_and_packed(folder):
    parameters = load(folder, "parameters")
    assert parameters.names == ["profile.centre[0]", "flux[1]"]
    assert np.hstack(leaves(parameters.unravel([7, 8]))).tolist() == [7, 8, 2, 8]
    assert_same_tree(load(folder, "packed").unpack(), as_float32(galaxy()))


def exports(folder):
    """By the JAX version that wrote them."""
    version = lambda path: tuple(map(int, re.findall(r"\d+", path.name)))
    return {version(path): path.read_bytes() for path in folder.glob("*.export")}


@releases
def test_our_part_of_every_export(folder):
    nodes = [galaxy(), galaxy().profile]
    assert exports(folder)
    for blob in exports(folder).values():
        for node in nodes:
            assert f"stored_models:{type(node).__name__}\0".encode() in blob
            spec, aux = registry.specs[type(node)], structure(node).node_data()[1]
            found = re.findall(rb'\{"sapwood".*?\]\}', blob)
            assert aux in [codec.decode(spec, data) for data in found]


@releases
def test_the_latest_export_that_this_jax_could_read(folder):
    blobs, model = exports(folder), as_float32(galaxy())
    blob = blobs[max(version for version in blobs if version <= jax.__version_info__)]
    assert_same_tree(jax.export.deserialize(bytearray(blob)).call(model), doubled(model))


@releases
def test_a_fresh_process_needs_no_set_up(folder, tmp_path):
    source = """
        import pickle, sys, jax
        assert len(jax.tree.leaves(pickle.load(open(sys.argv[1], "rb")))) == 3
    """
    run_script(tmp_path, source, folder / "instance.pickle")


def test_todays_pickles_name_no_private_module():
    for sample in stored_models.samples().values():
        assert type(PublicUnpickler(io.BytesIO(pickle.dumps(sample))).load()) is type(sample)


def test_checkpoint_key_names():
    names = lambda tree: [jax.tree_util.keystr(keys) for keys, _ in jax.tree.leaves_with_path(tree)]
    assert names(galaxy()) == [".profile.centre[0]", ".profile.centre[1]", ".flux"]
    assert names(sw.pack([np.float32(1), np.ones(2000)])) == [".buffers['float32']", ".large[0]"]
