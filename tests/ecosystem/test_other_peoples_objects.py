"""Objects and class builders of libraries that know nothing of JAX."""

import pickle

import astropy.table
import astropy.units as u
import attrs
import jax
import msgspec
import numpy as np
import pandas as pd
import pint
import pydantic
import pytest
import yaml
from saved import round_trip
from support import Gaussian, Pair, counting, holder_class, leaves, raises, structure, through_jit

import sapwood as sw


@pytest.mark.parametrize("make", [pd.DataFrame, astropy.table.Table])
def test_a_table_is_a_constant_whose_edits_are_seen(make):
    table = make({"flux": [1.0, 2.0], "name": ["a", "b"]})
    model = sw.register_model(holder_class()(2.0, table))
    total, traces = counting(lambda m: m.step * np.asarray(m.held["flux"]).sum())
    assert (total(model), total(model), len(traces)) == (6, 6, 1)
    table["flux"] *= 2
    assert total(model) == 12
    assert leaves(table)[0] is table
    assert b"sapwood" not in pickle.dumps(table)


def test_pint_quantities_that_are_equal_in_other_units_do_not_share_code():
    units, cls = pint.UnitRegistry(), sw.register_model(holder_class())
    scaled = jax.jit(lambda m: m.step * m.held.magnitude)
    assert [scaled(cls(1.0, length)) for length in (1.0 * units.km, 1000.0 * units.m)] == [1, 1000]


@pytest.mark.parametrize("number", [2.0, [1.0, 2.0]])
def test_astropy_units(number):
    far, near = Pair(1.0, number * u.km), Pair(1.0, number * u.m)
    assert far != near
    assert str(sw.diff(far, near)) == "[b: unit or mask differs: the unit km vs the unit m]"
    with raises(sw.LeafError, "Cannot save b", "the unit km", ".to_value('km')"):
        round_trip(far)
    for refuses in (lambda: sw.stack([far, near]), lambda: sw.Parameters(far)):
        with raises(sw.LeafError, "b has the unit km", ".to_value('km')"):
            refuses()
    assert sw.Parameters(far, fixed="b").unravel(np.ones((3, 1))).b.unit == u.km
    assert sw.Parameters(Pair(1.0, far.b.to_value("km"))).size == 1 + np.size(number)
    with raises(sw.LeafError, "Holder.held has the unit km", "dynamic="):
        through_jit(sw.register_model(holder_class()(1.0, far.b)))


def test_a_yaml_round_trip_is_as_it_was():
    text = yaml.dump(Gaussian(sigma=2.0))
    assert "sapwood" not in text and "sigma: 2.0" in text
    assert leaves(yaml.unsafe_load(text)) == [0, 0, 2]


@pytest.mark.parametrize(
    "parsed", [yaml.safe_load("a: 1e-3\nb: 3"), pd.Series({"b": 3, "a": 1e-3})]
)
def test_starting_values_from_yaml_or_pandas(parsed):
    assert repr(leaves(sw.load(parsed, like=Pair(0.0, 0.0)))) == "[0.001, 3.0]"


def test_pydantics_record_of_set_fields_does_not_split_structures():
    @sw.register_model
    class Line(pydantic.BaseModel):
        slope: float = 1.0
        offset: float = 0.0

    assert sw.stack([Line(), Line(slope=2.0)]).slope.tolist() == [1, 2]
    assert sw.update(Line(), {"slope": 3.0}).model_dump(exclude_unset=True)["slope"] == 3
    assert round_trip(Line(slope=2.0)).model_dump() == {"slope": 2, "offset": 0}


def test_floats_in_a_msgspec_struct_are_refused_by_a_fit():
    class Options(msgspec.Struct, frozen=True):
        gain: float

    with raises(sw.LeafError, "held is a Options with numbers", "fixed='held'"):
        sw.Parameters(sw.register_model(holder_class()(1.0, Options(2.0))))


@pytest.mark.parametrize("declare", [attrs.define, attrs.frozen(cache_hash=True)])
def test_a_slotted_attrs_class(declare):
    @sw.register_model
    @declare
    class Sky:
        level: float
        order: int

    assert jax.grad(lambda sky: sky.level**sky.order)(Sky(2.0, 3)).level == 12
    assert structure(Sky(2.0, 3)) != structure(Sky(2.0, 4))
    assert sw.update(Sky(2.0, 3), {"level": 1.0}) == Sky(1.0, 3)
    assert round_trip(Sky(2.0, 3)) == Sky(2.0, 3)


def test_a_table_that_is_computed_from_the_parameters():
    class Grid:
        def __init__(self, step):
            self.step, self.table = step, pd.DataFrame({"x": step * np.arange(3)})

    assert sw.update(sw.register_model(Grid(2.0)), {"step": 3.0}).table.x[1] == 3


def test_an_astropy_model_inside_a_fit_must_be_named():
    from astropy.modeling.models import Gaussian1D

    model = sw.register_model(holder_class()(1.0, Gaussian1D(1.0, 2.0, 3.0)))
    with raises(sw.LeafError, "held is a Gaussian1D", "fixed='held'"):
        sw.Parameters(model)
    assert sw.Parameters(model, fixed="held").names == ["step"]
