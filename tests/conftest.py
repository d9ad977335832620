"""One suite for both backends: SAPWOOD_BACKEND chooses, and the default is the native core."""

import gc
import os

# Asking for it by name makes a missing native core an error, never a quiet pass on the other one.
os.environ.setdefault("SAPWOOD_BACKEND", "native")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import jax
import pytest

import sapwood

# JAX reads that variable when it is imported, which a plugin of pytest's may have done already.
if jax.config.jax_num_cpu_devices < 0:
    jax.config.update("jax_num_cpu_devices", int(os.environ["JAX_NUM_CPU_DEVICES"]))

_SHARED = {
    "deadline": None,
    "database": None,
    "suppress_health_check": list(hypothesis.HealthCheck),
}
hypothesis.settings.register_profile("quick", max_examples=40, derandomize=True, **_SHARED)
hypothesis.settings.register_profile("long", max_examples=2000, derandomize=False, **_SHARED)
hypothesis.settings.load_profile("quick")

OPTIONAL = ("ecosystem", "integrations", "tooling")


def pytest_addoption(parser):
    parser.addoption(
        "--extras", action="store_true", help=f"also run tests/{{{','.join(OPTIONAL)}}}"
    )


def pytest_ignore_collect(collection_path, config):
    """These folders need heavy packages. Once asked for, they fail without them."""
    if collection_path.name in OPTIONAL and not config.getoption("--extras"):
        return True
    return None


def pytest_collection_modifyitems(items):
    for item in items:
        if (
            "tmp_path" in item.fixturenames
        ):  # where the tests that start Python again put its script
            item.add_marker("slow")


@pytest.fixture(autouse=True, scope="module")
def _freeze_older_objects():
    """Each collection would otherwise walk all that JAX has kept from the earlier files."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def folder(tmp_path_factory):
    """Unlike `tmp_path`, this does not mark a test as slow, so every version of Python runs it."""
    return tmp_path_factory.mktemp("files")


def pytest_report_header():
    return f"sapwood backend: {sapwood.backend}"
