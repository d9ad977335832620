"""Programs catch sapwood's errors by the builtin that each derives from, as well as by name."""

import pickle

import pytest

import sapwood as sw

BUILTINS = {
    sw.CheckError: [ValueError],
    sw.DeclarationError: [TypeError],
    sw.FormatError: [ValueError],
    sw.LeafError: [TypeError],
    sw.OptionError: [ValueError],
    sw.PathError: [ValueError, LookupError],
    sw.StaticValueError: [TypeError],
    sw.StructureError: [ValueError],
}


@pytest.mark.parametrize("error", sw.SapwoodError.__subclasses__())
def test_each_error_is_a_builtin_one_and_crosses_processes(error):
    assert list(error.__bases__) == [sw.SapwoodError, *BUILTINS[error]]
    assert error.__module__ == "sapwood"
    assert type(pickle.loads(pickle.dumps(error("text")))) is error
