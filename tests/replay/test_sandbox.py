"""A replay leaves no mark."""

import logging
import random
import socket
import subprocess
import sys
import threading
import warnings

import jax
import numpy as np
import pytest
from support import Bag, class_with, files_called, leaves, options_in, raises

import sapwood as sw


def test_random_states_are_put_back_even_if_the_constructor_seeds_them():
    body = "np.random.seed(1), random.seed(1)\nself.x, self.y = x, 2 * x"
    model = class_with("x", body, random=random)(1.0)
    draws = []
    for x in range(4):
        assert sw.update(sw.register_model(model), {"x": float(x)}).y == 2 * x
        draws += [np.random.random(), random.random()]
    assert len(set(draws)) == 8


def test_printing_warnings_and_logs_are_muted_but_not_for_other_threads(capsys, caplog):
    def speak(x):
        print("built"), warnings.warn("built", stacklevel=1), logging.getLogger().error("built")
        if x == 7:
            thread = threading.Thread(target=print, args=["other"])
            thread.start(), thread.join()

    with pytest.warns(match="built"):
        model = class_with("x", "speak(x)\nself.x, self.y = x, 2 * x", speak=speak)(1.0)
    capsys.readouterr(), caplog.clear()
    streams = sys.stdout, sys.stderr
    with warnings.catch_warnings(action="error"):
        assert sw.update(sw.register_model(model), {"x": 7.0}).y == 14
    assert (*capsys.readouterr(), caplog.text) == ("other\n", "", "")
    assert (sys.stdout, sys.stderr) == streams


def test_mutable_arguments_are_copied():
    body = "xs.sort()\npart.uses = getattr(part, 'uses', 0) + 1\nrng.random()\n"
    body += "self.xs, self.part, self.rng, self.y = xs, part, rng, 2 * xs[0]"
    model = class_with("xs, part, rng", body)([2.0, 1.0], Bag(k=1.0), np.random.default_rng(0))
    state = model.rng.bit_generator.state
    new = sw.update(sw.register_model(model), {"xs[1]": 5.0})
    assert (new.y, model.xs, model.part.uses) == (2, [1, 2], 1)
    assert model.rng.bit_generator.state == state


@pytest.mark.parametrize(
    ("deed", "words"),
    [
        ("path.write_text(str(x))", "writes a file"),
        ("np.save(path, x)", "writes a file"),
        ("try: path.write_text(str(x))\nexcept BaseException: pass", "writes a file"),
        ("subprocess.run([sys.executable, '-V'])", "starts a process"),
        ("with socket.socket() as s: s.bind(('127.0.0.1', 0))", "opens a connection"),
    ],
)
def test_a_constructor_with_effects_is_stopped_and_refused_until_named(folder, deed, words):
    names = {"path": folder / "log.npy", "subprocess": subprocess, "sys": sys, "socket": socket}
    model = class_with("x", f"{deed}\nself.x, self.y = x, 2 * x", **names)(1.0)
    names["path"].unlink(missing_ok=True)
    with raises(sw.DeclarationError, "Model.y", words) as caught:
        sw.register_model(model)
    assert leaves(sw.register_model(model, **options_in(caught.value))) == [1, 2]
    assert not list(folder.iterdir())
    names["path"].write_text("the guard is off again")


def test_reading_a_file_is_allowed(folder):
    (folder / "gain").write_text("3")
    model = class_with("x", "self.x, self.y = x, x * int(path.read_text())", path=folder / "gain")(
        1.0
    )
    assert sw.update(sw.register_model(model), {"x": 2.0}).y == 6


def test_a_far_fetched_argument_cannot_hang_the_study():
    body = "t = 0\nwhile t < 1: t += x\nself.x, self.y, self.name = x, 2 * x, 'a'"
    assert sw.paths(sw.register_model(class_with("x", body)(0.1))) == ["x"]


def test_a_finalizer_never_runs_for_a_scratch_instance():
    ended = []
    cls = class_with(
        "x", "self.x, self.y = x, 2 * x", methods="def __del__(self): ended.append(1)", ended=ended
    )
    model = cls(1.0)
    with raises(sw.DeclarationError, "Model.y", "__del__"):
        sw.register_model(model)
    assert not ended


def test_a_later_instance_takes_one_replay_and_is_refused_like_the_first():
    runs = []
    cls = class_with("x", "self.x, self.y = x, 2 * x\nruns.append(x)", runs=runs)
    jax.tree.leaves([sw.register_model(cls(1.0)), cls(2.0)])
    runs.clear()
    assert jax.tree.leaves(cls(3.0)) == [3.0] and runs == [3.0, 3.0]
    edited = cls(4.0)
    edited.y = 9.0
    with raises(sw.DeclarationError, "Model.y", "give 8.0"):
        jax.tree.leaves(edited)


def test_a_proven_instance_is_flattened_without_a_replay():
    model = sw.register_model(
        class_with("x, w", "self.x, self.w, self.y = x, w, x * w")(1.0, np.ones(2))
    )
    leaves(model)
    called = files_called(lambda: leaves(model))
    assert not [each for each in called if "_replay" in each or each == "<string>"]
    assert sw.backend == "python" or not [each for each in called if "/sapwood/" in each]


@pytest.mark.parametrize("number", [float, np.float32, np.int64])
@pytest.mark.parametrize("derived", ["2.0 * x", "np.array([2.0 * x, 1.0])"])
def test_many_instances_take_one_replay_each_and_an_edited_one_is_refused(number, derived):
    runs = []
    cls = class_with("x", f"self.x, self.y = x, {derived}\nruns.append(x)", runs=runs)
    sw.register_model(cls(0.5))
    parts = sw.register_model([cls(number(n)) for n in range(1000, 1040)])
    assert runs.count(1031) == 2
    parts[31].y = parts[30].y
    for flatten in (sw.register_model, jax.tree.leaves):
        with raises(sw.DeclarationError, "Model.y"):
            flatten(parts)


def test_like_instances_that_keep_an_optional_argument_derive_from_their_own():
    cls = class_with("r, h=None", "self.r, self.h = r, h or r / 10\nself.w = 2 * self.h")
    parts = sw.register_model([cls(10.0), cls(10.0, 3.0), cls(20.0), cls(20.0, 5.0)])
    assert [part.w for part in jax.tree.map(lambda x: 2 * x, parts)] == [4, 12, 8, 20]
