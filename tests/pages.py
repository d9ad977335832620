"""Runs the examples of a Markdown page, or of a docstring."""

import contextlib
import doctest
import io
import re
import sys
import types

import jax
import numpy
from support import ROOT

import sapwood

_EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


@contextlib.contextmanager
def as_a_reader_has_it(name, monkeypatch):
    """Gives a new module to run examples in, with x64 off."""
    module = types.ModuleType(re.sub(r"\W", "_", name))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    x64 = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", False)
    try:
        yield module
    finally:
        jax.config.update("jax_enable_x64", x64)


def run_page(name, monkeypatch, folder):
    """All blocks share one module. A text block right after one is what it must print."""
    text = (ROOT / name).read_text(encoding="utf-8")
    monkeypatch.chdir(folder)
    examples = list(_EXAMPLE.finditer(text))
    assert len(examples) == text.count("```python") > 0
    with as_a_reader_has_it(name, monkeypatch) as module:
        for example in examples:
            source = "\n" * text.count("\n", 0, example.start(1)) + example[1]
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(source, str(ROOT / name), "exec"), vars(module))
            output = printed.getvalue()
            if example[2]:
                is_right = doctest.OutputChecker().check_output(
                    example[2], output, doctest.ELLIPSIS
                )
                assert is_right, output
    return output


def run_docstring(name, text, monkeypatch):
    """The examples may use the four imports that the reference tells the reader to make."""
    with as_a_reader_has_it(f"example {name}", monkeypatch) as module:
        names = vars(module) | {"sw": sapwood, "jax": jax, "jnp": jax.numpy, "np": numpy}
        test = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
        assert any(example.want for example in test.examples), f"{name} has no example."
        report = []
        outcome = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
        assert not outcome.failed, "".join(report)
