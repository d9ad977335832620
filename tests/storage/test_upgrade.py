"""What a release stored opens whole, although what was a leaf in it is derived today.

Each test has a process of its own, since it matters what has been registered before.
"""

import textwrap

import pytest
from support import TESTS, run_script

START = f"""
    import pathlib, pickle, sys
    import jax, jax.export, numpy as np, sapwood as sw
    from stored_moved import Line, Table, Tangled, start, total
    folder = pathlib.Path({str(TESTS / "stored" / "v1")!r})
    load = lambda name: pickle.loads((folder / f"{{name}}.pickle").read_bytes())
    PATHS = "[0].fwhm [0].sigma [0].index [1].amp [1].alpha [2].stages.a [2].stages.z".split()
    FITTED = [14, 12, 11, 16, 13, 12, 11]
"""


def run(folder, source):
    return run_script(folder, textwrap.dedent(START) + textwrap.dedent(source))


@pytest.mark.parametrize("before", ["", "sw.register_model(Line(1.0))"])
def test_stored_models_open_whole_with_no_step(tmp_path, before):
    source = f"""
        {before}
        treedef = load("moved-treedef")
        sw.register_model([Line, Tangled, Table])
        like = [Line(1.0), *load("moved-instance")[1:]]
        models = [load("moved-instance"), treedef.unflatten(FITTED), load("moved-packed").unpack()]
        models += [sw.load(folder / "moved.json"), sw.load(folder / "moved.json", like=like)]
        for model in models:
            sw.save("again.json", model)
            for each in (model, pickle.loads(pickle.dumps(model)), sw.load("again.json")):
                assert [sw.get(each, path) for path in PATHS] == FITTED
                assert sorted(sw.paths(each)) == sorted(PATHS)
            assert jax.jit(lambda m: m[0].sigma)(model) == 12
        assert jax.tree.structure(models[1]) == treedef
        assert jax.jit(lambda packed: total(packed.unpack()))(load("moved-packed")) == sum(FITTED)

        p = load("moved-parameters")
        for each in (p, pickle.loads(pickle.dumps(p))):
            assert each.names[:3] == ["[0].fwhm", "[0].sigma", "[0].index"] and each.size == 10
            assert each.unravel(np.arange(10.0))[3].sigma == 8
        assert sw.paths(Line(1.0)) == ["fwhm", "index"]
    """
    run(tmp_path, source)


def test_dynamic_and_shared_bring_back_the_old_leaves(tmp_path):
    source = """
        import re
        from sapwood._declare import registry
        from sapwood._declare import codec
        names = ["Line.sigma", "Line.index", "Tangled.amp", "Table.stages"]
        model = sw.register_model(start(), dynamic=names)
        keys = [jax.tree_util.keystr(key) for key, _ in jax.tree.leaves_with_path(model[0])]
        assert keys == [".fwhm", ".sigma", ".index"]
        assert load("moved-treedef") == jax.tree.structure(model)
        p = sw.Parameters([*model, model[0]], shared=False)
        assert p.names == load("moved-parameters").names
        blob = (folder / "moved-jax-0.12.2.exported").read_bytes()
        documents = re.findall(rb'[{]"sapwood".*?[]][}]', blob)[::-1]
        for part, stored in zip(model, documents, strict=True):
            aux = codec.decode(type(part), registry.load_aux, stored)
            assert aux is jax.tree.structure(part).node_data()[1]
        if jax.__version_info__[:2] == (0, 12):  # JAX reads its own format for only six months.
            exported = jax.export.deserialize(bytearray(blob))
            assert exported.call(jax.tree.map(np.float32, model)) == 19
    """
    run(tmp_path, source)


def test_a_batch_is_still_one_in_a_process_that_never_saw_an_instance(tmp_path):
    source = """
        batch = load("derived-parts")
        assert batch.names() == ["weights", "shares"]
        assert batch.shares.tolist() == [[0.25, 0.75], [0.75, 0.25]]
        from stored_parts import Mixture
        sw.save("batch.json", sw.stack([sw.register_model(Mixture(row)) for row in batch.weights]))
    """
    run(tmp_path, source)
    source = """
        from stored_parts import Mixture
        sw.register_model(Mixture)
        assert sw.load("batch.json").shares.tolist() == [[0.25, 0.75], [0.75, 0.25]]
    """
    run(tmp_path, source)
