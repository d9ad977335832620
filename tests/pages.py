"""Runs the examples of a Markdown page."""

import contextlib
import doctest
import io
import re
import sys
import types

import jax
from support import ROOT

_EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


def run_page(name, monkeypatch, folder):
    """All blocks share one module. A text block right after one is what it must print."""
    text = (ROOT / name).read_text(encoding="utf-8")
    module = types.ModuleType(re.sub(r"\W", "_", name))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(folder)
    examples, x64 = list(_EXAMPLE.finditer(text)), jax.config.jax_enable_x64
    assert len(examples) == text.count("```python") > 0
    jax.config.update("jax_enable_x64", False)  # as the reader has it
    try:
        for example in examples:
            source = "\n" * text.count("\n", 0, example.start(1)) + example[1]
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(source, str(ROOT / name), "exec"), vars(module))
            output = printed.getvalue()
            if example[2]:
                assert doctest.OutputChecker().check_output(example[2], output, doctest.ELLIPSIS), (
                    output
                )
    finally:
        jax.config.update("jax_enable_x64", x64)
    return output
