"""Ctrl-C, forks and small thread stacks leave the registry whole and the interpreter running."""

import contextlib

import jax
import pytest
from support import leaves, profile, rebuilt, run_script

import sapwood as sw
from sapwood._declare import codec
from sapwood._tables import registry_lock

COMMIT = ("_commit", "_register_new")


def interrupt(register, moment):
    """Ctrl-C arrives at this call or return, counted from when the registry is first changed."""
    events = []

    def count(frame, event, function):
        # Python looks for a signal only after a C call, so none comes just before these two.
        if event == "c_call" and function.__name__ in ("acquire", "release"):
            return
        if events or frame.f_code.co_name in COMMIT:
            events.append(event)
            if len(events) == moment:
                raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        profile(register, count)
    return len(events)


def plain(name):
    cls = type(name, (), {})
    obj = cls()
    obj.x, obj.step = 1.0, 2.0
    return obj, lambda: sw.register_model(obj, static="step")


def dataclass(name):
    cls = type(name, (), {"__annotations__": {"x": float, "step": float}})
    obj = cls()
    obj.x, obj.step = 1.0, 2.0
    return obj, lambda: sw.dataclass(cls, static_fields="step")


@pytest.mark.parametrize("make", [plain, dataclass])
def test_ctrl_c_at_any_moment_of_a_registration(make):
    moments = interrupt(make("Uninterrupted")[1], 0)
    assert moments > 100
    for moment in sorted({*range(1, 120), *range(1, moments, 7)}):  # JAX is told early on.
        obj, register = make(f"Stopped{make.__name__}{moment}")
        interrupt(register, moment)
        assert not registry_lock._is_owned()
        assert leaves(obj) in ([1.0], [obj])  # It is registered with its options, or not at all.
        register()
        assert (leaves(obj), rebuilt(obj).step) == ([1.0], 2.0)
        assert jax.jit(lambda o: o.x).eval_shape(obj).shape == ()
        assert "#" not in codec._serialized_name(type(obj))


def test_real_signals_leave_no_lock_held_and_no_thread_sealed(tmp_path):
    script = """
        import gc, random, signal, sys
        from sapwood._replay import sandbox
        from sapwood._rules.classes import await_registration
        from sapwood._tables import registry_lock, table_lock

        gc.disable()  # JAX's callback in a collection would swallow the interruption.
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(500):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(2e-5, 2e-4))
                while True:
                    await_registration()
                    sandbox.sealed(int)
            except KeyboardInterrupt:
                assert not (registry_lock._is_owned() or table_lock._is_owned())
                assert not sandbox.is_replaying()
        sandbox.sealed(int)
        print("restored", sys.stdout is sys.__stdout__)
    """
    assert "restored True" in run_script(tmp_path, script)


@pytest.mark.parametrize("stopped_in", ["_inside", "_declare_to_backend", "change"])
def test_a_child_forked_in_the_middle_of_a_registration(tmp_path, stopped_in):
    script = """
        import os, signal, sys, threading, warnings
        import jax, sapwood as sw

        class Peak:
            def __init__(self):
                self.x, self.step = 1.0, 2.0

        has_stopped, may_go_on = threading.Event(), threading.Event()

        def stop(frame, event, _):
            if frame.f_code.co_name == sys.argv[1]:
                has_stopped.set()
                may_go_on.wait()

        threading.setprofile(stop)
        register = lambda: sw.register_model(Peak(), static="step")
        thread = threading.Thread(target=register)
        thread.start()
        has_stopped.wait()
        warnings.simplefilter("ignore")
        threading.Timer(0.2, may_go_on.set).start()  # The fork waits for the registration.
        if (pid := os.fork()) == 0:
            signal.alarm(60)
            peak = Peak()
            is_whole = jax.tree.leaves(peak) in ([1.0], [peak])
            os._exit(not (is_whole and jax.tree.leaves(register()) == [1.0]))
        print("status", os.waitpid(pid, 0)[1])
    """
    assert "status 0" in run_script(tmp_path, script, stopped_in)


def test_refusals_with_small_thread_stacks(folder):
    """It takes `folder`, so that every version of Python runs it."""
    script = """
        import threading, types
        import jax, numpy as np, sapwood as sw

        @sw.register_model
        class Model:
            def __init__(self, data):
                self.data = data

        def refuse():
            loop = Model(None)
            loop.data = loop
            for model in (Model(types.SimpleNamespace(x=np.ones(2))), loop):
                try:
                    jax.tree.leaves(model)
                except sw.SapwoodError:
                    print("refused")

        threading.stack_size(256 * 1024)
        refuse()
        threading.Thread(target=refuse).start()
    """
    assert run_script(folder, script).count("refused") == 4
