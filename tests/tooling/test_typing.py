"""A type checker must flag exactly the lines marked `# wrong`."""

import json
import re
import subprocess
import sys

import pytest

SOURCE = """
import dataclasses
from typing import TYPE_CHECKING, Any, Self, assert_type

import sapwood as sw


@sw.dataclass(frozen=True)
class Lens:
    mass: float
    name: str = sw.field(static=True)
    order: int = sw.field(static=True, default=2)

    if TYPE_CHECKING:

        def replace(self, **changes: Any) -> Self: ...


@sw.dataclass
class Bare:
    x: float


@sw.register_model
class Plain:
    def __init__(self, x: float) -> None:
        self.x = x


@sw.jit
def weigh(lens: Lens, scale: float) -> float:
    return lens.mass * scale


lens = Lens(1.0, "a")
assert_type(lens.replace(mass=2.0), Lens)
assert_type(dataclasses.replace(Bare(1.0), x=2.0), Bare)
assert_type(sw.update(lens, {"mass": 2.0}), Lens)
assert_type(sw.Parameters(lens).unravel([1.0]), Lens)
assert_type(sw.pack(Plain(1.0)).unpack(), Plain)
assert_type(weigh(lens, 2.0), float)
Lens("heavy", "a")  # wrong
Lens(1.0)  # wrong
Bare(1.0, y=2)  # wrong
Plain("text")  # wrong
lens.mass = 2.0  # wrong
weigh(lens, "twice")  # wrong
Bare(1.0).replace(x=2.0)  # wrong, as far as a checker can see: see docs/reference.md
"""


def output(*command, folder):
    return subprocess.run(
        [sys.executable, "-m", *command], cwd=folder, capture_output=True, text=True
    ).stdout


def mypy(folder):
    text = output("mypy", "--strict", "use.py", folder=folder)
    return {int(line) for line in re.findall(r"use.py:(\d+): error", text)}


def pyright(folder):
    report = json.loads(
        output("pyright", "--outputjson", "--pythonpath", sys.executable, "use.py", folder=folder)
    )
    return {each["range"]["start"]["line"] + 1 for each in report["generalDiagnostics"]}


@pytest.mark.parametrize("checker", [mypy, pyright])
def test_checkers_understand_declarations(checker, tmp_path):
    (tmp_path / "use.py").write_text(SOURCE)
    assert checker(tmp_path) == {
        n for n, line in enumerate(SOURCE.splitlines(), 1) if "# wrong" in line
    }
