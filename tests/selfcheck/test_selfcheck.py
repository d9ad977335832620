import json

import jax
import pytest
from support import run_script

import sapwood as sw
from sapwood import __main__ as selfcheck
from sapwood._backend import core

pytestmark = pytest.mark.device


def test_json_report(capsys):
    assert selfcheck.main(["--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["checks"] == dict.fromkeys(["jit", "grad", "vmap", "packing", "sharding"], "ok")
    assert (report["backend"], report["versions"]["jax"]) == (sw.backend, jax.__version__)
    assert (report["backend_note"] is None) == (sw.backend == "native")
    assert report["attributes"] == ("in place" if core.reads_in_place() else "through __dict__")
    assert len(report["devices"]) == jax.local_device_count()
    assert set(report["dispatch_us"]) == {"jax.jit", "sapwood.jit"}


@pytest.mark.parametrize(
    "trial", [lambda: ([1.0], [1.01]), lambda: ([float("nan")], [1.0]), lambda: 1 / 0]
)
def test_a_wrong_answer_fails_the_job(monkeypatch, capsys, trial):
    monkeypatch.setattr(selfcheck, "TRIALS", {"planted": trial})
    assert selfcheck.main([]) == 1
    assert "PROBLEM   planted" in capsys.readouterr().out


def test_require(tmp_path):
    source = """
        import runpy, sys
        sys.argv[1:] = ["--require", "gpu", "--require", "native", "tpu"]
        try:
            runpy.run_module("sapwood", run_name="__main__")
        except SystemExit as stop:
            assert stop.code == 1
    """
    output = run_script(tmp_path, source, SAPWOOD_BACKEND="python")
    for words in ("A GPU is required", "A TPU is required", "native core is required", "Unset it"):
        assert words in output
