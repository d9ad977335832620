"""What is written once in Python and once in C++ agrees. These tests read the sources in csrc/."""

import re

import pytest
from support import ROOT

from sapwood._backend import callbacks
from sapwood._rules import contents, roles

CSRC = ROOT / "csrc"


def numbers_in_cpp(name):
    """The members of an enum in rules.h, spelt as in Python: kByValue is BY_VALUE."""
    [body] = re.findall(
        rf"enum (?:class )?{name} .*?\{{(.*?)\}}", (CSRC / "rules.h").read_text(), re.S
    )
    members = [member.strip().split(" = ") for member in body.split(",") if member.strip()]
    return {"_".join(re.findall("[A-Z][a-z]*", word)).upper(): int(n) for word, n in members}


@pytest.mark.parametrize(
    ("name", "in_python"),
    [
        ("Role", {r.name: r.value for r in roles.Role if r is not roles.Role.TRANSIENT}),
        ("TypeCategory", {each.name: each.value for each in contents.TypeCategory}),
        ("Holds", {name: bit for name, bit in vars(contents.Holds).items() if name.isupper()}),
    ],
)
def test_shared_numbers_agree(name, in_python):
    assert numbers_in_cpp(name) == in_python


def test_everything_that_the_core_calls_back_for_exists():
    source = "".join(path.read_text() for path in CSRC.iterdir())
    names = set(re.findall(r'(?:callbacks\.(?:call|raise|module\.attr)|keep)\(\s*"(\w+)"', source))
    assert {"scan", "nesting_error", "TooDeep", "CHILD"} <= names <= vars(callbacks).keys()
