"""`update` keeps a shared part one object, and does not guess at half of one."""

import numpy as np
import pytest
from support import Bag, Tuned, raises

import sapwood as sw


def field():
    psf = Bag(beta=2.5, kernel=np.zeros(2), core=Tuned(1.0))
    return {"psf": psf, "stars": [Bag(flux=1.0 + n, psf=psf) for n in range(3)]}


def psfs(model):
    return [model["psf"], *(star.psf for star in model["stars"])]


@pytest.mark.parametrize("step", ["beta", "kernel[1]", "core.x"])
def test_a_change_in_a_shared_part(step):
    model = field()
    for new in (
        sw.update(model, {f"**.{step}": 4.0}),
        sw.update(model, {f"stars[1].psf.{step}": 4.0}, shared=True),
    ):
        assert len(set(map(id, psfs(new)))) == 1 and sw.get(new["psf"], step) == 4
    apart = sw.update(model, {f"psf.{step}": 4.0}, shared=False)
    assert [sw.get(each, step) == 4 for each in psfs(apart)] == [True, False, False, False]
    with raises(sw.PathError, "but not stars[0].psf", "one Bag", "shared=True", "shared=False"):
        sw.update(model, {f"psf.{step}": 4.0})
    assert sw.get(model["psf"], step) != 4


def test_a_change_beside_it_or_of_one_holder_needs_no_option():
    new = sw.update(field(), {"stars[0].flux": 9.0, "stars[2].psf": Bag(beta=1.0), "**.beta": 3.0})
    first, second, third, own = psfs(new)
    assert first is second is third is not own and first.beta == own.beta == 3
    with raises(sw.OptionError, "shared="):
        sw.update(new, {}, shared="psf")
