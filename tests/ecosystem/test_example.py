import re
import subprocess
import sys

import numpy as np
import skimage
from support import ROOT

import sapwood as sw


def run_example(folder, *args):
    command = [sys.executable, ROOT / "examples" / "fit_shapelets.py", *args]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def test_fits_a_picture_that_the_user_names(tmp_path):
    y, x = np.indices((90, 120))
    blob = 255 * np.exp(-(((x - 70) / 14) ** 2) - ((y - 40) / 8) ** 2)
    skimage.io.imsave(tmp_path / "blob.png", np.dstack([blob] * 3 + [x * 0 + 255]).astype("u1"))
    done = run_example(tmp_path, "blob.png")
    before, after = map(float, re.findall(r"residual \w+: +([\d.]+)", done.stdout))
    assert f"backend: {sw.backend}" in done.stdout
    assert after < before / 10
    assert skimage.io.imread(tmp_path / "shapelet_fit.png").std() > 0


def test_a_missing_picture_is_a_short_error(tmp_path):
    done = run_example(tmp_path, "absent.png")
    assert done.returncode == 2
    assert "cannot read absent.png" in done.stderr
