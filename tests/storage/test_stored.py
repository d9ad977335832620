"""What a release stored opens in every later one. Never rewrite a file in tests/stored/."""

import dataclasses
import io
import pickle
import pickletools
import re

import jax
import numpy as np
import pytest
import stored_code
import stored_models
from stored_models import as_float32, doubled, galaxy
from support import (
    TESTS,
    PublicUnpickler,
    assert_same_tree,
    leaves,
    raises,
    run_script,
    structure,
)

import sapwood as sw
from sapwood._declare import codec, registry

releases = pytest.mark.parametrize("folder", [TESTS / "stored" / "v1"], ids=lambda path: path.name)


def load(folder, name):
    return PublicUnpickler(io.BytesIO((folder / f"{name}.pickle").read_bytes())).load()


@releases
def test_instances_and_treedefs(folder):
    assert_same_tree(load(folder, "instance"), galaxy())
    assert jax.tree.flatten(load(folder, "placeholders")) == ([0, 0, 0], structure(galaxy()))
    assert sw.paths(load(folder, "marked")) == ["flux"]
    assert sw.paths(load(folder, "protocol-2")) == ["flux"]
    assert_same_tree(load(folder, "protocol-2"), load(folder, "marked"))
    dropped = load(folder, "dropped")
    assert (dropped.seconds, hasattr(dropped, "handle")) == (30, False)
    assert load(folder, "treedef") == structure(galaxy())


@releases
def test_parameters_and_packed(folder):
    parameters = load(folder, "parameters")
    assert parameters.names == ["profile.centre[0]", "flux[1]"]
    assert np.hstack(leaves(parameters.unravel([7, 8]))).tolist() == [7, 8, 2, 8]
    assert_same_tree(load(folder, "packed").unpack(), as_float32(galaxy()))


@releases
def test_ties_that_the_first_release_paired_by_position(folder):
    """Commit 80a9ebc pickled this, with `tied={"b": "a"}`."""
    parameters = load(folder, "tied-by-position")
    for each in (parameters, pickle.loads(pickle.dumps(parameters))):
        assert each.unravel([7, 8]) == {"a": {"x": 7, "y": 8}, "b": {"u": 7, "v": 8}}


@releases
def test_bounds_computed_ties_shared_parts_and_a_report(folder):
    parameters, unconstrained, report, row = load(folder, "fit")
    assert parameters.bounds.tolist() == [[0, 1], [0, np.inf]]
    model = unconstrained.unravel([0, 60])
    assert model == {"strong": 60, "weak": 20, "motions": [{"z": 0.5}] * 2}
    assert model["motions"][0] is model["motions"][1]
    assert row == report["weak"] and row[:4] == ("weak", "tied", 2, 1)
    assert "bounds (0, 1)" in str(report)


@releases
def test_a_stack_of_parameters_and_the_report_of_a_batch(folder):
    stack, report = load(folder, "batch-of-fits")
    assert stack.bounds.tolist() == [[[0, 2]], [[1, 3]]]
    models = stack.unravel([[1.5], [3.0]])
    assert (models["weak"].tolist(), models["sky"].tolist()) == ([0.5, 1], [10, 20])
    for each in (report, stack.report([[1.5], [np.nan]], np.full((2, 1, 1), 0.09))):
        assert each.failed.tolist() == [False, True] and "not finite: [1]" in str(each)
        np.testing.assert_allclose(each["weak"][2:4], [[0.5, np.nan], [0.1, np.nan]])


@releases
def test_classes_that_were_stored_by_value(folder):
    spectrum, disc = load(folder, stored_code.BY_VALUE)
    line, spectrum_class = spectrum.line, type(spectrum)
    assert sw.paths(spectrum) == ["line.flux"]
    assert (line.flux, line.step, spectrum.notes, spectrum.order) == (4, 0.5, [], 2)
    assert repr(spectrum).endswith("unit='Jy', order=2, notes=[])")
    assert jax.grad(lambda line: line.doubled)(type(line)(1.0, 0.5)).flux == 2
    assert jax.grad(lambda disc: disc.area)(disc).radius == 12

    again = spectrum_class.from_tuple(spectrum.to_tuple())
    assert (again, hash(again)) == (spectrum, hash(spectrum))
    assert disc.replace(radius=1.0).area == 3
    assert sw.get(spectrum_class(line, None), "order") == 2
    with raises(sw.StaticValueError, "Spectrum.unit"):
        spectrum_class(line, None, unit=["Jy"])
    assert leaves(type("Subclass", (type(disc),), {})(5.0)) == [5.0]


@releases
def test_named_values_and_a_compiled_function(folder):
    restored = stored_models.Galaxy.from_tuple(load(folder, "named-values"))
    assert sw.paths(restored) == [*sw.paths(galaxy()), "redshift"]
    assert load(folder, "jitted")(1.5, times=2) == 3


@releases
def test_references_to_public_functions_and_what_they_return(folder):
    stored = pickle.loads((folder / "references.pickle").read_bytes())
    assert len(stored) == 31
    assert stored.items() <= stored_code.references().items()
    for name in ("explanations", "stable-explanations"):
        [difference], description = pickle.loads((folder / f"{name}.pickle").read_bytes())
        assert dataclasses.astuple(difference) == ("[0]", "dtype", "float32", "int32")
        assert "[0]   traced  float32[] weak = 1.0  leaf" in str(description)


@releases
@pytest.mark.parametrize(
    ("name", "expression"),
    [
        ("derived", "stored[0]"),
        ("derived", "stored[1].unflatten([4.0])"),
        ("derived-by-value", "stored"),
    ],
)
def test_derived_attributes_and_factories_in_a_fresh_process(folder, tmp_path, name, expression):
    source = f"""
        import pickle, sys, jax
        stored = pickle.load(open(sys.argv[1], "rb"))
        line = {expression}
        print(jax.tree.leaves(line), line.sigma, line.memo, jax.grad(lambda m: m.sigma)(line).fwhm)
    """
    assert run_script(tmp_path, source, folder / f"{name}.pickle") == "[4.0] 2.0 {} 0.5\n"


def test_every_stable_name_is_in_a_stored_file():
    texts = {
        argument
        for path in (TESTS / "stored").glob("*/*.pickle")
        for _, argument, _ in pickletools.genops(path.read_bytes())
        if isinstance(argument, str) and argument.startswith("_v1.")
    }
    assert b"state" in (TESTS / "stored/v1/protocol-2.pickle").read_bytes()
    texts.add("_v1.state")  # Protocol 2 spells a dotted name as a call of `getattr`.
    assert texts == {f"_v1.{name}" for name in vars(sw._v1) if not name.startswith("__")}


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
            aux = structure(node).node_data()[1]
            found = re.findall(rb'\{"sapwood".*?\]\}', blob)
            assert aux in [codec.decode(type(node), registry.load_aux, data) for data in found]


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
    run_script(tmp_path, source.replace("== 3", "== 1"), folder / "protocol-2.pickle")


@releases
def test_a_fresh_process_finds_a_function_by_the_module_that_a_release_had_it_in(folder, tmp_path):
    source = """
        import pickle, sys
        print(pickle.load(open(sys.argv[1], "rb"))[0][0].kind)
    """
    assert run_script(tmp_path, source, folder / "explanations.pickle") == "dtype\n"


def test_todays_pickles_name_no_private_module():
    explanations = stored_code.samples()["explanations"]
    for sample in (*stored_models.samples().values(), explanations):
        assert type(PublicUnpickler(io.BytesIO(pickle.dumps(sample))).load()) is type(sample)


def test_todays_references_name_only_public_modules():
    modules = {member.__module__ for member in stored_code.references().values()}
    assert modules == {"sapwood", "sapwood.adapters"}


def test_checkpoint_key_names():
    names = lambda tree: [jax.tree_util.keystr(keys) for keys, _ in jax.tree.leaves_with_path(tree)]
    assert names(galaxy()) == [".profile.centre[0]", ".profile.centre[1]", ".flux"]
    assert names(sw.pack([np.float32(1), np.ones(2000)])) == [".buffers['float32']", ".large[0]"]
