import re
import subprocess
import sys

import numpy as np
import pytest
import skimage
from support import ROOT

import sapwood as sw


def run_example(folder, *args):
    command = [sys.executable, ROOT / "examples" / "fit_shapelets.py", *args]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def blob():
    y, x = np.indices((90, 120))
    return np.exp(-(((x - 70) / 14) ** 2) - ((y - 40) / 8) ** 2)


def test_fits_a_picture_that_the_user_names(tmp_path):
    channels = np.dstack([blob()] * 3 + [np.ones_like(blob())])
    skimage.io.imsave(tmp_path / "blob.png", (255 * channels).astype("u1"))
    done = run_example(tmp_path, "blob.png")
    before, after = map(float, re.findall(r"residual \w+: +([\d.]+)", done.stdout))
    assert f"backend: {sw.backend}" in done.stdout
    assert after < before / 10
    assert skimage.io.imread(tmp_path / "shapelet_fit.png").std() > 0

    resumed = run_example(tmp_path, "blob.png", "--start", "shapelet_fit.json")
    start = float(re.search(r"residual before: ([\d.]+)", resumed.stdout)[1])
    assert start == pytest.approx(after, abs=2e-4)


def test_a_misspelt_starting_value_is_a_short_error(tmp_path):
    (tmp_path / "start.toml").write_text("galaxy.ellipse.angel = 0.5")
    done = run_example(tmp_path, "--start", "start.toml")
    assert done.returncode == 2
    assert "start.toml" in done.stderr and "'galaxy.ellipse.angle'" in done.stderr


def test_missing_and_hot_pixels_do_not_change_the_fit(tmp_path):
    picture = blob().astype("f4")
    picture[36:40, 60:66], picture[0, 0], picture[50, 81] = np.nan, np.inf, 1e6
    skimage.io.imsave(tmp_path / "blob.tif", picture)
    done = run_example(tmp_path, "blob.tif")
    assert "pixels left out: 6 of 2700" in done.stdout
    before, after = map(float, re.findall(r"residual \w+: +([\d.]+)", done.stdout))
    assert before > 0.02 and after < before / 10  # A dimmed picture would leave no residual.
    printed = dict(re.findall(r"galaxy\.ellipse\.(\S+) +(\S+)", done.stdout))
    centre = [59.5 + 60 * float(printed["centre[0]"]), 44.5 + 60 * float(printed["centre[1]"])]
    radii = sorted(60 * 2**0.5 * np.exp(float(printed[f"log_radii[{n}]"])) for n in range(2))
    np.testing.assert_allclose([*centre, *radii], [70, 40, 8, 14], atol=0.3)


def test_a_missing_picture_is_a_short_error(tmp_path):
    done = run_example(tmp_path, "absent.png")
    assert done.returncode == 2
    assert "cannot read absent.png" in done.stderr
