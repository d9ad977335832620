import collections.abc
import copy

import jax
import numpy as np
import pytest
from support import Bag, Gaussian, Tuned, arr, profile, run_script

import sapwood as sw
from sapwood._backend import core
from sapwood._backend.interface import Buffer

WITHOUT_CORE = """
    import importlib.abc, importlib.util, sys, warnings

    class Broken(importlib.abc.Loader):
        def find_spec(self, name, *_):
            if name == "sapwood._native":
                return importlib.util.spec_from_loader(name, self)

        def exec_module(self, module):
            raise ImportError("undefined symbol: example")

    if sys.argv[1] == "broken":
        sys.meta_path.insert(0, Broken())
    else:
        sys.modules["sapwood._native"] = None
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        try:
            import sapwood
            ours = [str(w.message) for w in seen if w.category is sapwood.SapwoodWarning]
            print("backend", sapwood.backend, ours)
        except Exception as error:
            print(type(error).__name__, error)
"""


@pytest.mark.parametrize(
    ("state", "wanted", "words"),
    [
        ("absent", "", ["backend python []"]),
        ("absent", "native", ["ImportError", "built without"]),
        ("broken", "", ["backend python", "undefined symbol: example"]),
        ("broken", "native", ["ImportError", "undefined symbol: example"]),
        ("absent", "rust", ["OptionError", "'rust'"]),
    ],
)
def test_choosing_a_backend(tmp_path, state, wanted, words):
    output = run_script(tmp_path, WITHOUT_CORE, state, SAPWOOD_BACKEND=wanted)
    assert all(word in output for word in words), output


def test_importing_patches_nothing_starts_nothing_and_exits_quietly(tmp_path):
    source = """
        import copyreg, dataclasses, functools, os, sys, jax
        import jax.export  # on JAX 0.6.2, this is what adds `export` to the package
        from jax._src import xla_bridge

        def state():
            modules = [jax, jax.tree_util, jax.numpy, jax.lax, copyreg, dataclasses, functools]
            return [dict(vars(module)) for module in modules], list(sys.meta_path)

        before, loaded = state(), set(sys.modules)
        import sapwood
        assert sapwood.backend == os.environ["SAPWOOD_BACKEND"]
        assert state() == before
        assert not xla_bridge.backends_are_initialized()
        new = {name.partition(".")[0] for name in sys.modules.keys() - loaded}
        assert new - sys.stdlib_module_names <= {"sapwood", "__mp_main__"}, new

        import support
        kept = jax.tree.structure(support.scene()), sapwood.Parameters(support.scene())
        sapwood.jit(lambda tree: tree)(support.scene())
    """
    assert run_script(tmp_path, source) == ""


def test_only_the_python_backend_has_python_frames():
    tree = [
        Tuned(arr(1), ("a", 1.5, len)),
        Bag(part=Gaussian(), names=["a", {"b": None}], f=jax.nn.relu),
    ]
    registry, frames = jax.tree_util.default_registry, []
    registry.flatten(tree)[1].unflatten([0] * 4)

    def use():
        found, treedef = registry.flatten(tree)
        registry.flatten_with_path(tree)
        treedef.unflatten(found)

    profile(use, lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    assert (frames != ["use"]) == (sw.backend == "python"), frames


@pytest.mark.parametrize("count", [0, 3, 40])
def test_children_behave_as_a_sequence(count):
    items = tuple(map(float, range(count)))
    bag = Bag(**{f"v{n}": item for n, item in enumerate(items)})
    children, aux = core.flatten(bag)
    core.flatten(Gaussian())  # would reuse a pooled object that was given back too early
    assert isinstance(children, collections.abc.Sequence)
    assert children == items == tuple(children) == copy.copy(children) == core.flatten(bag)[0]
    assert (len(children), children[1:], repr(children)) == (count, items[1:], repr(items))
    assert list(zip(children, children)) == list(zip(items, items))
    assert list(reversed(children)) == list(reversed(items))
    assert children.count(1.0) == (1.0 in children) == bool(count)
    with pytest.raises(IndexError):
        children[count]
    assert vars(core.unflatten(aux, children)) == vars(bag)


def test_an_iterator_outlives_its_sequence():
    iterator = iter(core.flatten(Gaussian((1.0, 2.0), 3.0))[0])
    core.flatten(Gaussian())
    assert list(iterator) == [(1.0, 2.0), 3.0]


def test_keys_are_made_once():
    [(one, _)], [(other, _)] = (core.flatten_with_keys(Tuned(x))[0] for x in (1.0, 2.0))
    assert one is other
    assert one == jax.tree_util.GetAttrKey("x")


@pytest.mark.parametrize("count", [0, 3, 40])
def test_one_level_of_children_is_a_pytree(count):
    items = tuple(map(float, range(count)))
    bag = Bag(**{f"v{n}": x for n, x in enumerate(items)})
    children, _ = jax.tree_util.default_registry.flatten_one_level(bag)
    assert jax.tree.map(lambda x: x + 1, children) == tuple(x + 1 for x in items)


@pytest.mark.parametrize("dtype", ["bool", "int32", "float32", "float64", "complex128"])
@pytest.mark.parametrize("size", [1, 17, 300])
def test_vectors_for_jit_are_whole_wherever_numpy_puts_them(dtype, size):
    expected = np.arange(1, size + 1).astype(dtype)
    tree = expected.tolist()
    buffer = Buffer(expected.dtype, size, range(size), range(size))
    plan = core.make_plan(tree, False, [buffer], [], jax.tree.structure(tree), None)
    vectors = [plan.gather(tree)[0] for _ in range(40)]  # Each is kept, so the next lies elsewhere.
    for vector in vectors:
        np.testing.assert_array_equal(vector, expected, strict=True)
    if sw.backend == "native":  # JAX reads such a vector without a copy.
        assert {vector.ctypes.data % 64 for vector in vectors} == {0}


@pytest.mark.parametrize("entry", [1.0, "text"])
def test_a_slot_is_never_replaced_by_the_entry_that_it_hides(entry):
    base = type("Slotted", (), {"__slots__": ("x",)})
    cls = sw.register_model(type("Roomy", (base,), {}))
    filled, empty = cls(), cls()
    for obj in (filled, empty):
        vars(obj).update({"x": entry, "y": 3.0})
    filled.x = 2.0
    for _ in range(2):
        assert (jax.tree.leaves(filled), jax.tree.leaves(empty)) == ([2.0, 3.0], [3.0])
    assert jax.jit(lambda obj: obj.x)(filled) == sw.update(filled, {"y": 0.0}).x == 2
    assert not hasattr(jax.tree.map(abs, empty), "x")


def test_an_entry_counts_where_a_default_hides_the_slot():
    base = type("Slotted", (), {"__slots__": ("x",)})
    obj = sw.register_model(type("Shadowed", (base,), {"x": 0.0}))()
    base.x.__set__(obj, 5.0)
    obj.x = 2.0
    assert jax.jit(lambda obj: obj.x)(obj) == 2
