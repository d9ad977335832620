"""A dict that is keyed by parts would not find the parts that a transform makes."""

import dataclasses

import jax
import pytest
from support import Bag, class_with, leaves, raises, rebuilt

import sapwood as sw


@pytest.mark.parametrize(
    "table", [lambda p: {p: 2.0}, lambda p: {p: 2}, lambda p: [{(p, 1): 2.0}], lambda p: {p}]
)
def test_a_dict_that_is_keyed_by_parts_is_refused(table):
    part = class_with("x", "self.x = x")(1.0)
    model = class_with("part, weights", "self.part, self.weights = part, weights")(
        part, table(part)
    )
    with raises(sw.StructureError, "Model.weights", "keyed by", "by name"):
        jax.jit(lambda m: m.part.x)(sw.register_model(model))


def test_check_finds_such_a_dict_outside_any_instance():
    part = Bag(x=1.0)
    with raises(sw.CheckError, "[1]", "keyed by a Bag"):
        sw.check([part, {part: 2.0}])


def test_a_dict_may_be_keyed_by_settings():
    key = dataclasses.make_dataclass("Band", ["name"], frozen=True, order=True)("g")
    assert rebuilt(Bag(fluxes={key: 2.0})).fluxes[key] == 2


def test_a_key_that_may_be_in_the_model_is_refused_until_it_is_named():
    model = sw.register_model(class_with("weights", "self.weights = weights")({Bag(x=1.0): 2.0}))
    with raises(sw.StructureError, "Model.weights", "may be in the", "dynamic='Model.weights'"):
        leaves(model)
    assert leaves(sw.register_model(model, dynamic="Model.weights")) == [2.0]
