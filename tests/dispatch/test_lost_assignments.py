"""`jit` warns, when it traces, of an assignment that its caller will not see."""

import copy
import functools

import jax
import pytest
from support import Bag, warnings_of

import sapwood as sw


def tank():
    return Bag(level=1.0, inner=Bag(rate=2.0), log=[], table={"a": 3.0})


@pytest.mark.parametrize("options", [{}, {"in_shardings": None}])
@pytest.mark.parametrize(
    ("statement", "path"),
    [
        ("tank.level += 1", "tank.level"),
        ("tank.inner.count = 1", "tank.inner.count"),
        ("tank.table['a'] = tank.level", "tank.table.a"),
        ("tank.log.append(tank.level)", "tank.log[0]"),
        ("del tank.level", "tank.level"),
    ],
)
def test_it_warns_at_trace_time_only(statement, path, options):
    def fill(tank):
        exec(statement)
        return tank.inner.rate

    compiled = sw.jit(fill, **options)
    [message] = warnings_of(lambda: compiled(tank()))
    assert f"fill assigns to {path}," in message
    assert compiled(tank()) == 2


@pytest.mark.parametrize("returned", [lambda t: t, lambda t: {"k": (t, 1.0)}, copy.copy])
def test_a_returned_argument_loses_nothing(returned):
    def fill(tank):
        tank.level += 1
        return returned(tank)

    assert jax.tree.leaves(sw.jit(fill)(tank()))[0] == 2


def test_caches_static_arguments_and_disabled_jit_are_not_losses():
    @sw.register_model(transient="last")
    class Cached:
        def __init__(self, x):
            self.x = x

        @functools.cached_property
        def double(self):
            self.last = self.x
            return 2 * self.x

    assert sw.jit(lambda c: c.double)(Cached(1.0)) == 2
    model, bump = tank(), lambda tank: setattr(tank, "level", tank.level + 1)
    sw.jit(bump, static_argnums=0)(model)
    with jax.disable_jit():
        sw.jit(bump)(model)
    assert model.level == 3
