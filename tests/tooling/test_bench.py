"""The benchmarks still run. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys

from support import ROOT


def bench(*args):
    return subprocess.run(
        [sys.executable, ROOT / "bench" / "run.py", *args], capture_output=True, text=True
    )


def test_measures_draws_and_compares(tmp_path):
    done = bench("--only", "ratios", "dispatch", "--depth", "1", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "dispatch.png").exists()
    [new] = tmp_path.glob("*.json")
    results = json.loads(new.read_text())
    results["ratios"][0]["ratio"] *= 2
    (tmp_path / "old").write_text(json.dumps(results))
    flagged = bench("--compare", tmp_path / "old", new)
    assert (flagged.returncode, flagged.stdout.count("SLOWER")) == (1, 1)
