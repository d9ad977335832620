"""Fit an emission line in every pixel of a cube, and plot maps of flux, velocity and their errors.

Each pixel has a start, a fixed resolution and bounds of its own, and a chunk of pixels is one vmap.
With no file, it simulates a rotating disc. The plot goes to cube_fit.png in the current folder.
"""

import argparse
import functools
import operator
import pathlib

import jax
import jax.numpy as jnp
import lineax
import matplotlib.pyplot as plt
import numpy as np
import optimistix as optx
from tqdm import tqdm

import sapwood as sw

jax.config.update("jax_enable_x64", True)

LIGHT = 299_792.458  # km/s
CHUNK = 500  # A chunk takes as long as its slowest pixel, so a larger one is no quicker.


@sw.register_model
class Line:
    def __init__(self, flux, velocity, width, continuum, resolution):
        self.flux, self.velocity, self.width = flux, velocity, width
        self.continuum, self.resolution = continuum, resolution

    def predict(self, axis):
        sigma = (self.width**2 + self.resolution**2) ** 0.5
        peak = self.flux / (sigma * np.sqrt(2 * np.pi))
        return self.continuum + peak * jnp.exp(-(((axis - self.velocity) / sigma) ** 2) / 2)


def simulate(side=100):
    """A cube with the axes (channel, y, x), its channels' velocities, and a map of resolutions."""
    axis, (y, x) = np.linspace(-600, 600, 80), np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    radius = np.hypot(x, 1.4 * y) + 1e-3
    resolution = 35 + 5 * x
    flux, velocity = 300 + 2000 * np.exp(-2.5 * radius), 220 * np.tanh(4 * radius) * x / radius
    sigma = np.hypot(55 + 40 * np.exp(-4 * radius), resolution)
    offset = (axis[:, None, None] - velocity) / sigma
    noise = np.random.default_rng(0)
    cube = noise.normal(1 + flux * np.exp(-(offset**2) / 2) / (sigma * np.sqrt(2 * np.pi)), 0.1)
    cube[noise.random(cube.shape) < 0.005] = np.nan  # These are cosmic rays.
    cube[:, np.hypot(x - 0.6, y - 0.6) < 0.08] = np.nan  # This is a masked star.
    return cube, axis, resolution


def read(path, wavelengths=None, rest=None):
    """A cube with the axes (channel, y, x), its channels' velocities, and their unit."""
    if path.suffix == ".npy":
        cube, spectral = np.load(path), None
    else:
        cube, spectral = read_fits(path)
    cube = np.asarray(cube, float).squeeze()
    if cube.ndim != 3:
        raise ValueError(f"{path} has the shape {cube.shape}, but a cube has (channel, y, x).")
    cube[~np.isfinite(cube)] = np.nan
    if wavelengths:
        wavelengths = np.linspace(*wavelengths, len(cube))
    elif spectral is None:
        print("No wavelengths are known, so velocities are in channels. See --wavelengths.")
        return cube, np.arange(len(cube), dtype=float), "channels"
    elif spectral.unit.physical_type == "speed":
        return cube, spectral.to_value("km/s"), "km/s"
    else:
        wavelengths = spectral.to_value("Angstrom")
    if rest is None:
        rest = wavelengths[np.nanargmax(np.ma.masked_invalid(cube).mean(axis=(1, 2)))]
        print(f"Velocities are from the brightest channel, at {rest:.2f}. See --rest.")
    return cube, LIGHT * (wavelengths / rest - 1), "km/s"


def read_fits(path):
    """The first extension that has a cube, and the coordinates of its channels if it gives any."""
    from astropy.io import fits
    from astropy.wcs import WCS

    with fits.open(path) as file:
        for extension in file:
            if extension.is_image and extension.header["NAXIS"] >= 3:
                cube, system = extension.data.astype(float).squeeze(), WCS(extension.header)
                if not system.has_spectral:
                    return cube, None
                return cube, system.spectral.pixel_to_world(np.arange(len(cube)))
    raise ValueError(f"{path} has no image with three axes.")


def guess(spectra, axis, resolution):
    """A stack of starts, from each spectrum's peak and the area under it."""
    step = abs(axis[-1] - axis[0]) / (len(axis) - 1)
    continuum = np.ma.median(np.ma.masked_invalid(spectra), axis=1).filled(0)
    excess = np.nan_to_num(spectra - continuum[:, None])
    smooth = (excess[:, :-2] + excess[:, 1:-1] + excess[:, 2:]) / 3
    height = smooth.max(axis=1)  # A blank pixel gets no room between its bounds, and so fails.
    width = step * np.clip((smooth > height[:, None] / 2).sum(axis=1) / 2.355, 1, len(axis) / 8)
    velocity = axis[1 + smooth.argmax(axis=1)]
    return Line(height * width * np.sqrt(2 * np.pi), velocity, width, continuum, resolution)


def bounds_for(start):
    """With two bounds each, the unconstrained entries are of one size, in any units."""
    reach, level = 5 * start.width, start.flux / start.width
    return {
        "flux": (-4 * start.flux, 6 * start.flux),
        "velocity": (start.velocity - reach, start.velocity + reach),
        "width": (0, reach),
        "continuum": (start.continuum - level, start.continuum + level),
    }


def fit(method, start, spectrum, axis):
    """One pixel's Parameters, best vector and covariance. The vector is NaN if the fit fails."""
    p = sw.Parameters(start, fixed="resolution", bounds=bounds_for(start)).unconstrained()
    is_seen, level = jnp.isfinite(spectrum), start.flux / start.width

    @jax.jit
    def residuals(vector, _=None):
        return jnp.where(is_seen, p.unravel(vector).predict(axis) - spectrum, 0) / level

    solver = method(1e-6, 1e-6, linear_solver=lineax.Normal(lineax.Cholesky()))
    result = optx.least_squares(residuals, solver, p.ravel(), max_steps=50, throw=False)
    slopes, freedom = jax.jacfwd(residuals)(result.value), is_seen.sum() - p.size
    variance = jnp.sum(residuals(result.value) ** 2) / freedom  # The scatter gives the noise.
    is_good = (result.result == optx.RESULTS.successful) & (freedom > 0)
    best = jnp.where(is_good, result.value, jnp.nan)
    return p, best, variance * jnp.linalg.inv(slopes.T @ slopes)


def fit_pixels(method, pixels, starts, spectra, axis, show_progress):
    """What `fit` gives, stacked for these pixels."""
    fit_chunk = jax.jit(jax.vmap(functools.partial(fit, method), in_axes=(0, 0, None)))
    chunks, size = [], min(CHUNK, len(pixels))
    bar = tqdm(desc=method.__name__, total=len(pixels), unit="pixel", disable=not show_progress)
    with bar:
        for first in range(0, len(pixels), size):
            # The last chunk repeats pixels, so that it has the same shape and compiles nothing.
            take = operator.itemgetter(np.resize(pixels[first : first + size], size))
            chunks.append(jax.device_get(fit_chunk(*jax.tree.map(take, (starts, spectra)), axis)))
            bar.update(min(size, len(pixels) - first))
    return jax.tree.map(lambda *columns: np.concatenate(columns)[: len(pixels)], *chunks)


def fit_cube(cube, axis, resolution=0.0, show_progress=True):
    """A report whose figures are maps."""
    shape, spectra = cube.shape[1:], cube.reshape(len(cube), -1).T
    starts = guess(spectra, axis, np.broadcast_to(resolution, shape).ravel())
    data = starts, spectra, axis, show_progress
    p, best, covariance = fit_pixels(optx.GaussNewton, np.arange(len(spectra)), *data)
    # Gauss-Newton compiles and runs sooner, but on a faint line it may fail, or run into a bound.
    again = np.flatnonzero(~(abs(best) < 5).all(axis=1) & (starts.flux > 0))
    if again.size:
        _, best[again], covariance[again] = fit_pixels(optx.LevenbergMarquardt, again, *data)
    as_map = lambda column: column.reshape(shape + column.shape[1:])
    p, best, covariance = jax.tree.map(as_map, (p, best, covariance))
    return p.report(best, covariance)


def plot(report, unit, path):
    figure, axes = plt.subplots(2, 2, figsize=(9, 7.5), layout="constrained")
    for (left, right), name, colours in zip(
        axes, ("flux", "velocity"), ("magma", "RdBu_r"), strict=True
    ):
        row, label = report[name], unit if name == "velocity" else f"cube's unit times {unit}"
        for panel, image, title in (
            (left, row.value, name),
            (right, row.error, f"error of {name}"),
        ):
            known = image[np.isfinite(image)]
            low, high = np.percentile(known, [1, 99.8]) if known.size else (0, 1)
            palette = plt.get_cmap(colours if panel is left else "viridis").with_extremes(
                bad="grey"
            )
            shown = panel.imshow(image, palette, vmin=low, vmax=high, origin="lower")
            figure.colorbar(shown, ax=panel, label=label)
            panel.set_title(title)
    figure.savefig(path, dpi=110)


def main(path=None, wavelengths=None, rest=None, resolution=0.0):
    if path is None:
        print("No file was given, so this is a simulated cube of a rotating disc.")
        (cube, axis, resolution), unit = simulate(), "km/s"
    else:
        cube, axis, unit = read(pathlib.Path(path), wavelengths, rest)
    report = fit_cube(cube, axis, resolution)
    print(report)
    plot(report, unit, "cube_fit.png")
    print("saved cube_fit.png")
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="a FITS or .npy cube with the axes (channel, y, x)")
    parser.add_argument(
        "--wavelengths",
        nargs=2,
        type=float,
        metavar=("FIRST", "LAST"),
        help="those of the first and the last channel, if the file has none",
    )
    parser.add_argument("--rest", type=float, help="the line's wavelength; for FITS, in angstroms")
    parser.add_argument(
        "--resolution", type=float, default=0.0, help="the instrument's sigma, as a velocity"
    )
    try:
        main(**vars(parser.parse_args()))
    except (OSError, ValueError) as error:
        parser.error(str(error))
