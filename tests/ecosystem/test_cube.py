"""examples/fit_cube.py, against lmfit and on files."""

import numpy as np
import pytest
from astropy.io import fits
from support import ROOT


@pytest.fixture
def cubes(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "bench")
    monkeypatch.chdir(tmp_path)
    import cubes

    return cubes


def test_it_says_that_it_simulates_and_agrees_with_lmfit(cubes, capsys, tmp_path):
    with cubes.example("fit_cube") as ours:
        report = ours.main()
        cube, axis, resolution = ours.simulate()
        window = np.s_[70:85, 70:85]  # The masked star is in here.
        theirs = cubes.with_lmfit(cubes.by_model, ours, cube[:, *window], axis, resolution[window])
    assert "simulated" in capsys.readouterr().out and (tmp_path / "cube_fit.png").stat().st_size
    assert report.failed.tolist() == np.isnan(cube).all(axis=0).tolist() and report.failed.any()
    for name, (values, errors) in theirs.items():
        np.testing.assert_allclose(report[name].error[window], errors, 1e-3)
        assert np.nanmax(abs(report[name].value[window] - values) / errors) < 1e-2


@pytest.mark.parametrize("kind", ["npy", "WAVE", "FREQ", "VRAD"])
def test_it_reads_a_file_in_any_units(cubes, kind, tmp_path):
    velocities, rest = np.linspace(-600, 600, 80), 6563.0
    with cubes.example("fit_cube") as ours:
        wavelengths = rest * (1 + velocities / ours.LIGHT)
        frequencies = np.linspace(*ours.LIGHT * 1e13 / wavelengths[[-1, 0]], 80)
        if kind == "FREQ":
            velocities = ours.LIGHT * (ours.LIGHT * 1e13 / frequencies / rest - 1)
        spectrum = 1 + 5 * np.exp(-(((velocities - 120) / 60) ** 2) / 2)
        cube = np.random.default_rng(0).normal(spectrum[:, None, None], 0.01, (80, 2, 3)) * 1e-17
        cube[:, 0, 0], cube[40, 1, 1] = np.nan, np.inf
        if kind == "npy":
            np.save(path := tmp_path / "cube.npy", cube)
        else:
            axes = {"WAVE": (wavelengths, "Angstrom"), "FREQ": (frequencies, "Hz")}
            axis, unit = axes.get(kind, (velocities * 1e3, "m/s"))
            image = fits.ImageHDU(cube.astype(np.float32))
            image.header.update(CTYPE3=kind, CUNIT3=unit, CRPIX3=1, CRVAL3=axis[0])
            image.header.update(CDELT3=axis[1] - axis[0])
            fits.HDUList([fits.PrimaryHDU(), image]).writeto(path := tmp_path / "cube.fits")
        report = ours.main(path, wavelengths[[0, -1]].tolist() if kind == "npy" else None, rest)
    assert report.failed.ravel().tolist() == [True] + [False] * 5
    np.testing.assert_allclose(report["velocity"].value.ravel()[1:], 120, atol=0.5)
    np.testing.assert_allclose(report["flux"].value.ravel()[1:], 300e-17 * np.sqrt(2 * np.pi), 0.01)
