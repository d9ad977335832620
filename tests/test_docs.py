import inspect
import re

import pytest
from pages import run_docstring, run_page
from support import ROOT

import sapwood as sw

RUN_WITH_THEIR_LIBRARIES = {"integrations.md", "tutorial.md"}
PAGES = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md")}


@pytest.mark.parametrize(
    "name",
    sorted({n for n, text in PAGES.items() if "```python" in text} - RUN_WITH_THEIR_LIBRARIES),
)
def test_examples(name, monkeypatch, tmp_path):
    run_page(f"docs/{name}", monkeypatch, tmp_path)


def test_readme(monkeypatch, tmp_path):
    assert run_page("README.md", monkeypatch, tmp_path) == "2.0\n"


def public_callables():
    """Exceptions need no example, and that of `register_adapter` shows `Adapter`."""
    for module in (sw, sw.adapters):
        for name in module.__all__:
            member = getattr(module, name)
            if inspect.isfunction(member) or member in (sw.Parameters, sw.Packed):
                yield member
    methods = inspect.getmembers(sw.Parameters, inspect.isfunction)
    yield from (method for name, method in methods if not name.startswith("_"))
    yield sw.Packed.unpack


@pytest.mark.parametrize("member", list(public_callables()), ids=lambda each: each.__qualname__)
def test_docstring_example(member, monkeypatch):
    run_docstring(member.__qualname__, member.__doc__, monkeypatch)


def test_every_public_name_is_documented():
    documented = set(re.findall(r"(?:`sapwood\.|::: sapwood\.|`)(\w+)", PAGES["reference.md"]))
    assert set(sw.__all__) <= documented
    assert {name for name in vars(sw) if not name.startswith("_")} - {"adapters"} == set(sw.__all__)
