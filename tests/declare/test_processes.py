import copy
import pickle
import socket

import pytest
from support import (
    Bag,
    Gaussian,
    assert_close,
    finish,
    leaves,
    run_script,
    scene,
    start_script,
    structure,
)

import sapwood as sw

WORKERS = """
    import concurrent.futures, functools, multiprocessing, sys
    import jax, joblib, sapwood as sw

    class Table:
        def __init__(self):
            self.level = 2.0

    class Peak:
        def __init__(self, height, step):
            self.height, self.step, self.table = height, step, None

        @functools.cached_property
        def double(self):
            return self.height * 2

    @sw.dataclass(frozen=True, slots=True)
    class Model:
        peaks: list
        name: str = sw.field(static=True, default="m")

    def count(thing):
        if isinstance(thing, sw.Parameters):
            thing = thing.unravel(thing.ravel())
        elif isinstance(thing, sw.Packed):
            thing = thing.unpack()
        elif isinstance(thing, jax.tree_util.PyTreeDef):
            treedef, thing = thing, thing.unflatten([1.0] * thing.num_leaves)
            assert jax.tree.structure(thing) == treedef
        assert thing == thing.replace() and thing.peaks[0].double == 2
        return len(jax.tree.leaves(jax.jit(lambda m: m)(thing)))

    if __name__ == "__main__":
        model = Model([Peak(1.0, 0.5) for _ in range(25)])
        sw.register_model(model, static="step", opaque=Table)  # which no worker repeats
        thing = eval(sys.argv[2])
        if sys.argv[1] == "spawn":
            context = multiprocessing.get_context("spawn")
            with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                found, back = pool.submit(count, thing).result(), pool.submit(max, [model]).result()
        else:
            jobs = [joblib.delayed(count)(thing), joblib.delayed(max)([model])]
            found, back = joblib.Parallel(2)(jobs)
        assert found == 25, found
        assert jax.tree.structure(back) == jax.tree.structure(model)
"""


@pytest.mark.parametrize("pool", ["spawn", "joblib"])
@pytest.mark.parametrize("thing", ["model", "jax.tree.structure(model)", "sw.Parameters(model)"])
def test_workers_see_what_the_parent_saw(tmp_path, pool, thing):
    run_script(tmp_path, WORKERS, pool, thing)


def test_cloudpickle_carries_classes_to_a_process_that_never_defined_them(tmp_path):
    sender = """
        import cloudpickle, functools, sapwood as sw

        class Table:
            level = 1.0

        class Plain:
            def __init__(self):
                self.x, self.table = 1.0, Table()

        @sw.dataclass(frozen=True, transient_fields="memo")
        class Base:
            part: object
            n: int = sw.field(static=True, default=1)
            memo: dict = sw.field(default_factory=dict)

            @functools.cached_property
            def cached(self):
                return 5

        class Child(Base): ...

        @sw.jit
        def twice(model):
            return model.part.x * 2

        sw.register_model(Plain, opaque=Table)
        open("sent", "wb").write(cloudpickle.dumps((lambda: Child(Plain()), twice)))
    """
    receiver = """
        import jax, support
        make, twice = support.PublicUnpickler(open("sent", "rb")).load()
        assert jax.tree.leaves(make()) == [1.0]
        new = jax.jit(lambda m: m)(make())
        assert (new.memo, new.cached, twice(new)) == ({}, 5, 2)
    """
    run_script(tmp_path, sender)
    run_script(tmp_path, receiver)


class Custom:
    def __init__(self, x):
        self.x = x

    def __reduce_ex__(self, protocol):
        return type(self), (self.x + 1,)


class Derived(Custom):
    def __reduce_ex__(self, protocol):
        make, args = super().__reduce_ex__(protocol)
        return make, args


class Doubling:
    def __init__(self, x):
        self.x = x

    def __getstate__(self):
        return self.x

    def __setstate__(self, x):
        self.x = 2 * x


class Mixed:
    __slots__ = ("__dict__", "x")

    def __init__(self, x):
        self.x, self.y = x, 3.0


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_classes_own_pickling_still_runs(protocol):
    sw.register_model([Custom, Derived, Doubling, Mixed])
    again = lambda obj: pickle.loads(pickle.dumps(obj, protocol))
    assert [again(cls(1.0)).x for cls in (Custom, Derived, Doubling)] == [2.0, 2.0, 2.0]
    assert leaves(again(Mixed(1.0))) == [1.0, 3.0]
    assert vars(again(object.__new__(Mixed))) == {}


def test_every_protocol_registers_the_class_and_keeps_options_and_pins(tmp_path):
    source = """
        import pickle, sys, sapwood as sw

        def init(self):
            self.x, self.step, self.fixed = 1.0, 2.0, 3.0

        for protocol in range(pickle.HIGHEST_PROTOCOL + 1):  # Each has a class of its own.
            name = f"Peak{protocol}"
            cls = globals()[name] = type(name, (), {"__init__": init})
            if sys.argv[1] == "write":
                peak = sw.register_model(cls(), static="step")
                sw.adapters.mark(peak, fixed=["fixed"])
                open(name, "wb").write(pickle.dumps(peak, protocol))
            else:
                peak = pickle.load(open(name, "rb"))
                assert (sw.paths(peak), vars(peak)) == (["x"], vars(cls()))
    """
    run_script(tmp_path, source, "write")
    run_script(tmp_path, source, "read")


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_pickles_and_copies_in_one_process(protocol):
    model = scene()
    assert pickle.loads(pickle.dumps(structure(model), protocol)) == structure(model)
    assert copy.deepcopy(structure(model)) == structure(model)
    model.me = model
    for twin in (pickle.loads(pickle.dumps(model, protocol)), copy.deepcopy(model)):
        assert twin.me is twin
        assert vars(twin.lens) == vars(model.lens)


def test_an_old_pickle_does_not_change_this_programs_options():
    stale = sw._v1.instance(Gaussian, {"options": {"sigma": "static"}}, {}, Gaussian, ())
    assert leaves(stale) == [0.0, 0.0, 1.0]
    assert leaves(Bag(g=Gaussian())) == [0.0, 0.0, 1.0]


FIT = """
    import sys, jax, numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    address, count, rank = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    if count > 1:
        jax.distributed.initialize(
            coordinator_address=address, coordinator_bind_address=address,
            num_processes=count, process_id=rank, cluster_detection_method="deactivate",
        )
    import sapwood as sw
    from support import Bag, Tuned

    split = NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows"))
    x = np.linspace(-1, 1, 64, dtype="f4")
    shard = lambda array: jax.make_array_from_callback(array.shape, split, array.__getitem__)
    data = Bag(x=shard(x), y=shard(3 * x + 2))
    model = Tuned(Bag(slope=0.0, offset=0.0, tags={"a", "b", "c"}), frozenset("xyz"))
    model.__dict__.update({name: 0.0 for name in {"p", "q", "r"}})  # in the seed's order

    @sw.jit
    def step(model, data):
        loss = lambda m: ((m.x.slope * data.x + m.x.offset + m.p + 2 * m.q - data.y) ** 2).mean()
        return jax.tree.map(lambda v, g: v - 0.1 * g, model, jax.grad(loss)(model))

    for _ in range(20):
        model = jax.block_until_ready(step(model, data))
    print("RESULT", *(float(leaf.addressable_data(0)) for leaf in jax.tree.leaves(model)))
"""


def test_a_fit_on_two_processes_matches_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [
        start_script(
            tmp_path, FIT, address, count, rank, PYTHONHASHSEED=str(seed), JAX_NUM_CPU_DEVICES="2"
        )
        for seed, (count, rank) in enumerate([(2, 0), (2, 1), (1, 0)], 1)
    ]
    try:
        lines = [finish(process).partition("RESULT")[2].splitlines()[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    first, second, alone = ([float(word) for word in line.split()] for line in lines)
    assert first == second
    assert_close(first, alone)
    assert 2 < alone[0] < 3
