"""What is filled later is a cache that starts afresh, state that is kept, or is refused."""

import dataclasses

import jax
import numpy as np
import pytest
from support import class_with, leaves, options_in, raises, rebuilt

import sapwood as sw


def used(start, method, *args):
    methods = "def use(self, *args):\n    return self.fill(*args)\n" + method
    model = sw.register_model(class_with("x", f"self.x = x\n{start}", methods=methods)(2.0))
    leaves(model)
    model.use(*args)
    return model


@pytest.mark.parametrize(
    ("start", "method", "args"),
    [
        (
            "self._n = None",
            "def fill(self, t):\n if self._n is None: self._n = self.x**2\n return self._n",
            (1,),
        ),
        (
            "self.n = None",
            "def fill(self):\n if self.n is None: self.n = self.x**2\n return self.n",
            (),
        ),
        (
            "self.c = {}",
            "def fill(self, k):\n if k not in self.c: self.c[k] = self.x**2\n return self.c[k]",
            ("a",),
        ),
        (
            "",
            "def fill(self):\n if not hasattr(self, '_n'): self._n = self.x**2\n return self._n",
            (),
        ),
        (
            "self._n, self.ready = None, False",
            "def fill(self):\n if not self.ready: self._n, self.ready = self.x**2, True\n"
            " return self._n",
            (),
        ),
    ],
)
def test_a_filled_cache_starts_afresh(start, method, args):
    model = used(start, method, *args)
    assert sw.update(model, {"x": 3.0}).use(*args) == 9
    assert jax.grad(lambda m: m.use(*args))(model).x == 4
    assert sw.Parameters(model).names == ["x"]


@pytest.mark.parametrize(
    ("start", "method"),
    [
        (
            "self.w = None",
            "def fill(self, t):\n if self.w is None: self.w = self.x * np.random.randn(*t.shape)",
        ),
        ("self._w = None", "def fill(self, t):\n if self._w is None: self._w = np.zeros(t.shape)"),
        ("self._w = None", "def fill(self, t): self._w = t"),
        ("self._w = {}", "def fill(self, t): self._w['mask'] = t"),
        (
            "self.w = None",
            "def fill(self, t): self.w = self.x * t + (0 if self.w is None else self.w)",
        ),
        ("self._w = []", "def fill(self, t): self._w.append(self.x * t)"),
    ],
)
def test_weights_given_values_and_records_are_kept(start, method):
    model = used(start, method, np.ones(2))
    np.testing.assert_equal(vars(rebuilt(model)), vars(model))


@pytest.mark.parametrize(
    ("start", "method"),
    [
        (
            "self._n = None",
            "def fill(self, t):\n if self._n is None: self._n = self.x * t.real_name",
        ),
        ("self._n = None", "def fill(self, t): t.attach(self)"),
        (
            "self.n = None",
            "def fill(self, t): self.refresh()\ndef refresh(self): self.n = 2 * self.x",
        ),
    ],
)
def test_what_may_go_stale_is_refused_and_either_option_settles_it(start, method):
    class Helper:
        real_name = 2.0

        def attach(self, model):
            model._n = 2 * model.x

    name = start.split()[0].removeprefix("self.")
    for keeps in (True, False):
        model = used(start, method, Helper())
        with raises(sw.DeclarationError, f"transient={{'Model.{name}': lambda: None}}") as caught:
            leaves(model)
        afresh = {"transient": {f"Model.{name}": lambda: None}}
        sw.register_model(model, **(options_in(caught.value) if keeps else afresh))
        assert getattr(rebuilt(model), name) == (4 if keeps else None)


@pytest.mark.parametrize("init", [False, True])
def test_the_private_field_of_a_dataclass(init):
    @sw.dataclass
    class Disc:
        radius: float
        _memo: dict = dataclasses.field(default_factory=dict, init=init)

        def area(self):
            return self._memo.setdefault("area", 3 * self.radius**2)

    disc = Disc(2.0)
    assert leaves(disc) == [2.0] and disc.area() == 12
    assert jax.grad(Disc.area)(disc).radius == 12


def test_parameters_outlast_the_finding_of_a_cache():
    method = "def area(self):\n if self._n is None: self._n = self.x**2\n return self._n"
    p = sw.Parameters(
        sw.register_model(class_with("x", "self.x, self._n = x, None", methods=method)(2.0))
    )
    model = p.unravel([3.0])
    assert model.area() == 9 and p.ravel(model).tolist() == [3] and p.ravel().tolist() == [2]
    assert p.unravel([4.0]).area() == 16
