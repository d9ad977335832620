"""Registration changes no more of the process than it must."""

import pickle

import scipy.interpolate
from support import holder_class, leaves, raises, run_script, through_jit

import sapwood as sw


def test_an_object_of_a_general_library_is_left_alone():
    spline = scipy.interpolate.CubicSpline([0, 1, 2], [0, 1, 4])
    model = sw.register_model(holder_class()(0.5, spline))
    assert (leaves(model), leaves(spline), through_jit(model).held) == ([0.5], [spline], spline)
    assert b"sapwood" not in pickle.dumps(spline)


def test_a_class_that_cannot_be_flattened_is_named_by_path_and_can_still_be_made_opaque():
    class Solver:
        def __init__(self):
            self.tolerance = 0.1

        def report(self):
            return self.tolerance

    solver = Solver()
    solver.callback = solver.report
    model = sw.register_model(holder_class()(0.5, [solver]))
    with raises(sw.StaticValueError, "Holder.held[0]", "Solver.callback", "opaque=Solver"):
        leaves(model)
    assert leaves(sw.register_model(model, opaque=Solver)) == [0.5]


def test_a_bare_name_that_also_hits_an_earlier_class_is_refused():
    earlier = sw.register_model(holder_class("Earlier")(0.5))
    with raises(sw.OptionError, "also applies to Earlier", "'Later.step'"):
        sw.register_model(holder_class("Later")(0.1, earlier), static="step")
    earlier = sw.register_model(holder_class("Earlier")(0.5))
    assert leaves(sw.register_model(holder_class("Later")(0.1, earlier), static="Later.step")) == [
        0.5
    ]


OPAQUE = """
    import pathlib, pickle, sys, jax, sapwood as sw

    class Table:
        def __init__(self, level):
            self.level = level

    class Holder:
        def __init__(self, x, table=None):
            self.x, self.table = x, table

    class Other:
        def __init__(self, x, table=None):
            self.x, self.table = x, table

    path = pathlib.Path("stored")
    exec(sys.argv[1])
"""


def test_a_pickle_makes_a_class_opaque_only_where_its_own_class_holds_it(tmp_path):
    writing = """
held = sw.register_model(Holder(1.0, Table(2.0)), opaque=Table)
other = sw.register_model(Other(1.0))
assert b"Table" not in pickle.dumps(other)
path.write_bytes(pickle.dumps(held))
"""
    run_script(tmp_path, OPAQUE, writing)
    loading = """
held = pickle.loads(path.read_bytes())
print(sw.paths(held), sw.paths(sw.register_model(Other(1.0, Table(2.0)))))
"""
    assert run_script(tmp_path, OPAQUE, loading) == "['x'] ['x', 'table.level']\n"
