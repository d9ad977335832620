"""The 10,000 fits of examples/fit_cube.py, beside the same fits by lmfit; and how making grows."""

import jax
import lmfit
import numpy as np
from spectra import example
from timing import SLOW_ROUNDS, seconds

import sapwood as sw

NAMES = ("flux", "velocity", "width", "continuum")


def with_lmfit(ours, cube, axis, resolution):
    """For each name, maps of the value and the error, from the same starts and bounds."""
    spectra = cube.reshape(len(cube), -1).T
    starts = ours.guess(spectra, axis, resolution.ravel())
    bounds, found = ours.bounds_for(starts), np.full((len(NAMES), 2, len(spectra)), np.nan)

    def residuals(parameters, x, y):
        values = parameters.valuesdict()
        sigma = (values["width"] ** 2 + values["resolution"] ** 2) ** 0.5
        shape = np.exp(-(((x - values["velocity"]) / sigma) ** 2) / 2)
        return values["continuum"] + values["flux"] / (sigma * np.sqrt(2 * np.pi)) * shape - y

    parameters = lmfit.Parameters()  # Making these anew for each pixel would take longer.
    parameters.add_many(*((name, 0.0) for name in NAMES), ("resolution", 0.0, False))
    for pixel, spectrum in enumerate(spectra):
        if (is_seen := np.isfinite(spectrum)).sum() <= len(NAMES):
            continue
        for name, parameter in parameters.items():
            sides = bounds.get(name, (-np.inf, np.inf))
            parameter.min, parameter.max = (side[pixel] if np.ndim(side) else side for side in sides)
            parameter.value = getattr(starts, name)[pixel]
        result = lmfit.minimize(residuals, parameters, args=(axis[is_seen], spectrum[is_seen]))
        found[..., pixel] = [(result.params[n].value, result.params[n].stderr) for n in NAMES]
    return dict(zip(NAMES, found.reshape(len(NAMES), 2, *cube.shape[1:]), strict=True))


def disagreement(report, theirs):
    """The largest difference of a value and of an error, both as shares of the error."""
    gaps = []
    for name, (values, errors) in theirs.items():
        assert np.array_equal(np.isnan(errors), report.failed), "other pixels have failed"
        gaps.append([abs(report[name].value - values), abs(report[name].error - errors)] / errors)
    return np.nanmax(gaps, axis=(0, 2, 3)).tolist()


def against_lmfit(side):
    """Seconds from the cube to maps with errors. sapwood's include compiling."""
    with example("fit_cube") as ours:
        data, found = ours.simulate(side), {}

        def with_sapwood():
            jax.clear_caches()
            found["ours"] = ours.fit_cube(*data, show_progress=False)

        before = seconds(with_sapwood)
        theirs = seconds(lambda: found.update(theirs=with_lmfit(ours, *data)))
        after = seconds(with_sapwood)
        values, errors = disagreement(found["ours"], found["theirs"])
    return {
        "pixels": side**2,
        "sapwood and Optimistix, s": max(before, after),
        "lmfit, s": theirs,
        "times faster": theirs / max(before, after),
        "largest gap of a value, in errors": values,
        "largest gap of an error, in errors": errors,
    }


@sw.register_model
class Peak:
    def __init__(self, height, centre):
        self.height, self.centre = height, centre


TIES = {
    "no ties": lambda n: None,
    "ties by path": lambda n: f"[{n - 1}].centre",
    "functions": lambda n: lambda peaks: peaks[n].height / (n + 2),
    "functions that cannot be traced": lambda n: lambda peaks: np.sqrt(peaks[n].height),
    "a chain of functions": lambda n: lambda peaks: peaks[n - 1].centre + 1,
}


def making(counts):
    """Seconds to make a Parameters and a report with errors, with one free number for each tie."""

    def times(tie, count):
        ties = {f"[{n}].centre": tie(n) for n in range(1, count) if tie(n)}
        model = [Peak(1.0 + n, 2.0) for n in range(count if ties else count // 2)]
        options, made = {"tied": ties, "bounds": {"[*].height": (0, None)}}, []
        making = seconds(lambda: made.append(sw.Parameters(model, **options)))
        best, covariance = made[0].ravel(), np.eye(made[0].size)
        return making, seconds(lambda: made[0].report(best, covariance))

    grid = {}
    for name, tie in TIES.items():
        rounds = [[times(tie, count) for count in counts] for _ in range(min(SLOW_ROUNDS, 3))]
        for step, column in zip(("make", "report"), np.min(rounds, axis=0).T.tolist(), strict=True):
            row = {f"{count:,}": each for count, each in zip(counts, column, strict=True)}
            grid[f"{name}: {step}"] = row | {"growth": column[-1] / column[0]}
    return grid
