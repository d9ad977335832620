import concurrent.futures
import sys
import sysconfig
import threading

import jax
import numpy as np
import pytest
from support import Bag, Gaussian, Pair, Tuned, leaves, rebuilt, structure

import sapwood as sw

THREADS = 8


@pytest.fixture
def together():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    barrier = threading.Barrier(THREADS)

    def run(work):
        with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(lambda n: (barrier.wait(), work(n))[1], range(THREADS)))

    yield run
    sys.setswitchinterval(interval)


def test_the_gil_is_off_exactly_on_free_threaded_builds():
    is_on = getattr(sys, "_is_gil_enabled", lambda: True)()
    assert is_on != bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


def test_registering_the_same_classes(together):
    classes = [type("Racing", (Bag,), {}) for _ in range(60)]

    def work(n):
        register = sw.register_model if n % 2 else lambda part: Bag(part=part)
        return [leaves(register(cls(x=float(n)))) for cls in classes]

    assert together(work) == [[[n]] * 60 for n in range(THREADS)]


@pytest.mark.parametrize("pause", ["before", "after"])
def test_a_part_is_never_a_leaf_while_another_thread_registers_it(monkeypatch, pause):
    cls, found = type("Halfway", (Bag,), {}), []
    reader = threading.Thread(target=lambda: found.extend(leaves(Bag(part=cls(x=1.0)))))
    register = jax.tree_util.register_pytree_with_keys

    def register_slowly(*args):
        if pause == "after":
            register(*args)
        reader.start()
        reader.join(0.05)  # it must wait for us
        if pause == "before":
            register(*args)

    monkeypatch.setattr(jax.tree_util, "register_pytree_with_keys", register_slowly)
    sw.register_model(cls)
    reader.join()
    assert found == [1.0]


def test_threads_agree_on_interned_aux_data(together):
    found = together(
        lambda _: [structure(Tuned(0.0, (n, frozenset([n]), f"k{n}"))) for n in range(500)]
    )
    assert all(each == found[0] for each in found)


def test_aux_data_dying_while_others_look_it_up(together):
    work = lambda n: all(rebuilt(Bag(x=float(n), f=len, k=i % 3)).k == i % 3 for i in range(3000))
    assert all(together(work))


def test_flattening_while_another_thread_edits(together):
    shared = Bag(x=1.0, items=[1.0])

    def work(n):
        for i in range(2000):
            if n % 2:
                setattr(shared, f"extra{n}", f"value {i}")
                shared.x, shared.items = float("1"), [float("1")]
                delattr(shared, f"extra{n}")
            else:
                assert leaves(rebuilt(shared)) == [1.0, 1.0]

    together(work)


def test_one_jitted_function_and_one_parameters(together):
    fn, p = (
        sw.jit(lambda pair: pair.a.sigma * pair.a.order + pair.b),
        sw.Parameters(Pair(Gaussian(), 0.0)),
    )

    def work(n):
        for i in range(100):
            assert fn(Pair(Gaussian(sigma=float(n), order=i % 3), 1.0)) == n * (i % 3) + 1
            assert p.ravel(p.unravel(np.full(4, float(n)))).tolist() == [n] * 4

    together(work)
