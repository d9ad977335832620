"""The 10,000 fits of examples/fit_cube.py, beside the same fits by lmfit; and how making grows."""

import functools
import gc

import jax
import lmfit
import numpy as np
from spectra import example
from timing import SLOW_ROUNDS, seconds

import sapwood as sw

NAMES = ("flux", "velocity", "width", "continuum")


def predict(x, flux, velocity, width, continuum, resolution):
    sigma = (width**2 + resolution**2) ** 0.5
    peak = flux / (sigma * np.sqrt(2 * np.pi))
    return continuum + peak * np.exp(-(((x - velocity) / sigma) ** 2) / 2)


def by_model(parameters, x, y, model=lmfit.Model(predict)):  # noqa: B008 - It is made once.
    return model.fit(y, parameters, x=x)


def by_minimize(parameters, x, y):
    """This leaves out all that `Model.fit` adds, and so is lmfit at its quickest."""
    return lmfit.minimize(lambda each: predict(x, **each.valuesdict()) - y, parameters)


def with_lmfit(fit, ours, cube, axis, resolution):
    """For each name, maps of the value and the error, from the same starts and bounds."""
    spectra = cube.reshape(len(cube), -1).T
    starts = ours.guess(spectra, axis, resolution.ravel())
    bounds, found = ours.bounds_for(starts), np.full((len(NAMES), 2, len(spectra)), np.nan)
    sides = {name: np.broadcast_arrays(*bounds[name]) for name in NAMES}
    parameters = lmfit.Parameters()  # Making these anew for each pixel would take longer.
    parameters.add_many(*((name, 0.0) for name in NAMES), ("resolution", 0.0, False))
    for pixel, spectrum in enumerate(spectra):
        if (is_seen := np.isfinite(spectrum)).sum() <= len(NAMES):
            continue
        for name, (low, high) in sides.items():
            parameters[name].min, parameters[name].max = low[pixel], high[pixel]
        for name, parameter in parameters.items():
            # From exactly midway, rounding may leave MINPACK a step of 1e-24, on which it stalls.
            nudge = 1e-3 * (sides[name][1][pixel] - sides[name][0][pixel]) if name in sides else 0
            parameter.value = getattr(starts, name)[pixel] + nudge
        result = fit(parameters, axis[is_seen], spectrum[is_seen]).params
        found[..., pixel] = [(result[name].value, result[name].stderr) for name in NAMES]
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

        def with_theirs(fit):
            found["theirs"] = with_lmfit(fit, ours, *data)

        own, grid = [seconds(with_sapwood)], {}
        for name, fit in {"lmfit.Model": by_model, "lmfit.minimize": by_minimize}.items():
            grid[name] = {"seconds": seconds(functools.partial(with_theirs, fit))}
            own.append(seconds(with_sapwood))
            gaps = disagreement(found["ours"], found["theirs"])
            grid[name] |= dict(zip(("gap of values", "gap of errors"), gaps, strict=True))
    ours = float(np.median(own))
    return {
        name: row | {"sapwood's seconds": ours, "times faster": row["seconds"] / ours}
        for name, row in grid.items()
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
        gc.collect()
        gc.freeze()  # A collection would otherwise walk all that the other libraries have imported.
        making = seconds(lambda: made.append(sw.Parameters(model, **options)))
        best, covariance = made[0].ravel(), np.eye(made[0].size)
        reporting = seconds(lambda: made[0].report(best, covariance))
        gc.unfreeze()
        return making, reporting

    grid = {}
    for name, tie in TIES.items():
        rounds = [[times(tie, count) for count in counts] for _ in range(min(SLOW_ROUNDS, 3))]
        for step, column in zip(("make", "report"), np.min(rounds, axis=0).T.tolist(), strict=True):
            row = {f"{count:,}": each for count, each in zip(counts, column, strict=True)}
            grid[f"{name}: {step}"] = row | {"growth": column[-1] / column[0]}
    return grid
