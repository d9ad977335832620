"""Whole jobs: a fit, the example, a first `stack`, the import, and autofit instances."""

import dataclasses
import json
import pathlib
import subprocess
import sys
import tempfile

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from timing import seconds

import sapwood as sw

X = np.linspace(0, 8, 200, dtype="f4")
EVALUATIONS = 20_000


def _spectrum(declare, shift):
    """Eight peaks and a floor: 25 parameters."""
    peak = declare(dataclasses.make_dataclass("Peak", ["height", "centre", "width"]))
    spectrum = declare(dataclasses.make_dataclass("Spectrum", ["peaks", "floor"]))
    return spectrum([peak(1.0 + shift, n + 0.5 + shift, 0.2 + shift) for n in range(8)], shift)


def _curve(model):
    return model.floor + sum(p.height / (1 + ((X - p.centre) / p.width) ** 2) for p in model.peaks)


def fit():
    """Seconds for a Nelder-Mead fit, from declaring the classes to the result."""
    data = _curve(_spectrum(sw.register_model, 0.0))

    def cost(model):
        return jnp.mean((_curve(model) - data) ** 2)

    def minimize(fn, start):
        options = {"maxfev": EVALUATIONS, "xatol": 0, "fatol": -1, "adaptive": True}
        result = scipy.optimize.minimize(
            lambda v: float(fn(v)), np.asarray(start, float), method="Nelder-Mead", options=options
        )
        assert result.nfev >= EVALUATIONS and result.fun < 1e-3, result

    def unravel_inside():
        p = sw.Parameters(_spectrum(sw.register_model, 0.05))
        minimize(jax.jit(lambda v: cost(p.unravel(v))), p.ravel())

    def model_each_call():
        p, fn = sw.Parameters(_spectrum(sw.register_model, 0.05)), sw.jit(cost)
        minimize(lambda v: fn(p.unravel(v)), p.ravel())

    def their_unravel_inside():
        start, unravel = jax.flatten_util.ravel_pytree(
            _spectrum(jax.tree_util.register_dataclass, 0.05)
        )
        minimize(jax.jit(lambda v: cost(unravel(v))), start)

    def their_model_each_call():
        start, treedef = jax.tree.flatten(_spectrum(jax.tree_util.register_dataclass, 0.05))
        fn = jax.jit(cost)
        minimize(lambda v: fn(treedef.unflatten(v.tolist())), start)

    ways = {
        "sapwood: unravel inside jax.jit": unravel_inside,
        "without: ravel_pytree's unravel inside jax.jit": their_unravel_inside,
        "sapwood: a model for each call, sapwood.jit": model_each_call,
        "without: a model for each call, jax.jit": their_model_each_call,
    }
    rounds = [{name: seconds(way) for name, way in ways.items()} for _ in range(3)]
    return {name: min(each[name] for each in rounds) for name in ways}


_EXAMPLE = """
import runpy, sys, sapwood

path, way = sys.argv[1:]
if way == "the loop":
    sapwood.sum_parts = lambda fn, parts, **options: sum(map(fn, parts))
sys.argv = [path]
runpy.run_path(path, run_name="__main__")
"""


def example():
    """Seconds for the whole process that fits the galaxy, as it is and with a plain loop."""
    path = pathlib.Path(__file__).resolve().parents[1] / "examples" / "fit_shapelets.py"

    def run(way):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-c", _EXAMPLE, path, way]
            subprocess.run(command, cwd=folder, capture_output=True, check=True)

    ways = ("sum_parts", "the loop")
    rounds = [{way: seconds(lambda way=way: run(way)) for way in ways} for _ in range(2)]
    return {way: min(each[way] for each in rounds) for way in ways}


def _in_new_process(source, *args):
    done = subprocess.run(
        [sys.executable, "-c", source, *args], capture_output=True, text=True, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


_START_UP = """
import json, time, timeit, jax

def add_time():
    return min(timeit.repeat(lambda: jax.lax.add(1, 2), number=500, repeat=15)) / 500 * 1e6

def milliseconds(action):
    start = time.perf_counter()
    action()
    return (time.perf_counter() - start) * 1e3

before = add_time()
importing = milliseconds(lambda: __import__("sapwood"))
import sapwood as sw
cls = sw.register_model(type("Model", (), {}))
models = [cls() for _ in range(300)]
for n, model in enumerate(models):
    vars(model).update({f"p{k}": n + k / 2 for k in range(25)})
print(json.dumps({
    "import, ms": importing,
    "first stack of 300 x 25 floats, ms": milliseconds(lambda: sw.stack(models)),
    "lax.add before the import, us": before,
    "lax.add after it, us": add_time(),
}))
"""


def start_up():
    runs = [_in_new_process(_START_UP) for _ in range(5)]
    return {name: min(run[name] for run in runs) for name in runs[0]}


_AUTOFIT = """
import json, sys, timeit, autofit as af, autofit.jax, jax, sapwood as sw

model = af.Collection([af.Model(af.ex.Gaussian) for _ in range(8)])
(autofit.jax if sys.argv[1] == "autofit" else sw).register_model(model)
vector = model.physical_values_from_prior_medians
instance = model.instance_from_vector(vector)
total = lambda peaks: sum(p.centre * p.sigma * p.normalization for p in peaks)
plain, packed = jax.jit(total), sw.jit(total)
calls = {
    "jax.jit": lambda: plain(instance).block_until_ready(),
    "sapwood.jit": lambda: packed(instance).block_until_ready(),
    "instance_from_vector": lambda: model.instance_from_vector(vector),
}
best = lambda call: min(timeit.repeat(call, number=50, repeat=15)) / 50 * 1e6
print(json.dumps({name: best(call) for name, call in calls.items()}))
"""


def autofit():
    """Microseconds, for 8 Gaussians. Registration is permanent, so each has its own process."""
    runs = [
        {who: _in_new_process(_AUTOFIT, who) for who in ("autofit", "sapwood")} for _ in range(3)
    ]
    return {
        f"registered by {who}": {name: min(run[who][name] for run in runs) for name in times}
        for who, times in runs[0].items()
    }
