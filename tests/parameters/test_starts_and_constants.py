"""Ints that were meant as floats vary by default, and a class's constants do not."""

import numpy as np
import pytest
from support import Bag, Gaussian, class_with, raises

import sapwood as sw


def peak_class():
    body = "self.height, self.centre, self.power, self.half = height, centre, power, centre / 2"
    return sw.register_model(class_with("height, centre, power: int = 2", body))


def test_an_int_start_is_free_if_a_sibling_has_a_float():
    peak = peak_class()
    model = [peak(2.0, 3.5, 2.5), peak(2.0, 7)]
    p = sw.Parameters(model)
    assert p.names == ["[0].height", "[0].centre", "[0].power", "[1].height", "[1].centre"]
    assert p.ravel(model).tolist() == [2, 3.5, 2.5, 2, 7]
    assert (p.unravel(np.arange(5.0))[1].half, model[1].centre) == (2, 7)
    assert "Ints that stay settings: [1].power = 2." in str(p.report(p.ravel()))
    assert type(sw.Parameters(model, fixed="[1].centre").unravel(np.ones(4))[1].centre) is int


@pytest.mark.parametrize(
    "options",
    [{"free": ["**", "centre"]}, {"bounds": {"centre": (0, 9)}}, {"tied": {"height": "centre"}}],
)
def test_or_if_the_request_names_it(options):
    p = sw.Parameters(peak_class()(2.0, 7), **options)
    assert p.names[-1] == "centre" and p.unravel(np.full(p.size, 3.0)).half == 1.5


def test_ints_in_a_tuple_and_in_a_shared_part():
    part = Bag(at=(0, 1))
    p = sw.Parameters([part, part, Bag(at=(0.5, 0.5))])
    assert p.names == ["[0].at[0]", "[0].at[1]", "[2].at[0]", "[2].at[1]"]
    assert sw.Parameters(Bag(at=(0, 1)), free="at[1]").names == ["at[1]"]
    assert sw.Parameters([Gaussian()], free="[0].*").size == 3


def test_a_number_that_is_declared_static_is_refused():
    fixed = sw.register_model(class_with("n", "self.n = n"), static="n")
    with raises(sw.PathError, "[0].n", "declared static"):
        sw.Parameters([fixed(2), Bag(n=1.0)], free="*.n")


def test_a_number_that_no_argument_moves_is_free_only_by_name():
    model = sw.register_model(
        [class_with("r", "self.r, self.index, self.at = r, 1.0, (0.0, 0.0)")(2.0)]
    )
    assert sw.paths(model) == ["[0].r", "[0].index", "[0].at[0]", "[0].at[1]"]
    assert sw.Parameters(model).names == sw.Parameters(model, free="[0]").names == ["[0].r"]
    assert sw.Parameters(model, free=["**", "**.index", "[0].at[1]"]).size == 3
    assert "no argument of the constructor moves it" in str(sw.describe(model))
    assert sw.Parameters(sw.register_model(model, dynamic="index")).size == 2


@pytest.mark.parametrize("value", ["np.zeros(2)", "Bag(a=0.0, b=0.0)"])
def test_an_array_or_a_part_that_no_argument_moves_must_be_named(value):
    model = sw.register_model(class_with("r", f"self.r, self.t = r, {value}", Bag=Bag)(2.0))
    with raises(sw.OptionError, "moves t", "fixed='t'", "free=['**', 't']"):
        sw.Parameters(model)
    assert sw.Parameters(model, fixed="t").size == sw.Parameters(model, free="r").size == 1
    assert sw.Parameters(model, free=["**", "t"]).size == 3
