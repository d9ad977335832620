"""What sapwood asks of JAX's private names, and what it does with a JAX that lacks one."""

import re
from pathlib import Path

import jax
import pytest
from support import run_script

import sapwood as sw

WITHOUT_NAME = """
    import sys, warnings
    import jax

    module, name = sys.modules[sys.argv[1]], sys.argv[2]
    value = vars(module).pop(name)
    try:
        import sapwood as sw
    except ImportError as error:
        sys.exit(print("ImportError:", error))
    finally:
        setattr(module, name, value)  # This JAX needs the name itself.

    warnings.simplefilter("error")
    print("stack", sw.stack([1.0, 2.0]).tolist(), "loop", sw.sum_parts(abs, [1.0, -2.0]))
    warnings.simplefilter("always")
    cost = lambda x: sw.sum_parts(lambda part: part * x**2, [1.0, 2.0, 3.0])
    print("slope", jax.jit(jax.grad(cost))(2.0))
"""


@pytest.mark.parametrize(
    ("module", "name", "words"),
    [
        ("core", "take_current_trace", ["ImportError", "which transform is running"]),
        ("config", "disable_jit", ["ImportError", "configuration"]),
        (
            "source_info_util",
            "user_context",
            ["stack [1.0, 2.0] loop 3.0", "SapwoodWarning", "sum_parts", "slope 24.0"],
        ),
    ],
)
def test_a_missing_name_is_explained(tmp_path, module, name, words):
    output = run_script(tmp_path, WITHOUT_NAME, f"jax._src.{module}", name)
    expected = [f"JAX {jax.__version__} has no jax._src.{module}.{name}", "Upgrade sapwood", *words]
    assert all(word in output for word in expected), output


def test_importing_and_using_sapwood_makes_no_function_trace_again(tmp_path):
    source = """
        import jax

        traces = []
        earlier = jax.jit(lambda x: traces.append(x) or x)
        earlier(1.0)
        import sapwood as sw

        sw.jit(lambda parts: sw.sum_parts(jax.nn.relu, parts))([1.0, 2.0])
        earlier(1.0)
        assert len(traces) == 1
    """
    run_script(tmp_path, source)


def test_only_one_module_names_what_is_private_to_jax():
    sources = Path(sw.__file__).parent.rglob("*.py")
    pattern = re.compile(r"jax\._src|jax\.extend|\._trace\b")
    assert [path.name for path in sources if pattern.search(path.read_text())] == ["_compat.py"]
