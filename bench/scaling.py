"""Dispatch time, compile time and memory against the number of leaves."""

import functools
import gc
import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import matplotlib.figure
import models
import numpy as np
import rows
from timing import best_times, seconds

import sapwood as sw
from sapwood._dispatch import pack as packing

LINES = {  # label: library, whether `sapwood.jit` is used, colour
    "sapwood.jit": ("sapwood plain", sw.jit, "#d55e00"),
    "sapwood classes, jax.jit": ("sapwood", jax.jit, "#e69f00"),
    "tuples": ("tuples", jax.jit, "#000000"),
    "register_dataclass": ("register_dataclass", jax.jit, "#0072b2"),
    "Equinox": ("Equinox", jax.jit, "#009e73"),
    "Flax": ("Flax", jax.jit, "#56b4e9"),
    "chex": ("chex", jax.jit, "#cc79a7"),
}


def _taking_every_leaf(label, depth):
    """Next to no work, since XLA needs minutes to compile a use of thousands of arguments."""
    library, jit, _ = LINES[label]
    fn = jit(lambda tree: jax.tree.leaves(tree)[0] + 1, keep_unused=True)
    return rows.finished(fn, models.build(library, depth))


def dispatch(depths):
    """For each leaf count: microseconds a call, seconds for the first, and Python bytes kept."""
    found = {}
    _taking_every_leaf("sapwood.jit", 1)()  # starts the compiler
    for depth in depths:
        calls = {label: _taking_every_leaf(label, depth) for label in LINES}
        first = {label: seconds(call) for label, call in calls.items()}
        kept = {
            label: _bytes_kept(_taking_every_leaf(label, depth))
            for label in ("sapwood.jit", "register_dataclass")
        }
        found[3**depth] = {"us": best_times(calls), "first_call_s": first, "kept_bytes": kept}
    return found


def compile_times(depths):
    """Seconds for the first call, of array code and of packing's two worst cases."""

    def chain(tree):
        return sum(x * jnp.sin(x) for x in jax.tree.leaves(tree))

    def first_call(jit, fn, depth):
        jax.clear_caches()
        tree, fresh = models.build("sapwood plain", depth), jit(lambda tree: fn(tree))
        return seconds(lambda: jax.block_until_ready(fresh(tree)))

    works = {
        "array code": models.sum_of_squares,
        "scalar chain": chain,
        "scalar results": models.step,
    }
    first_call(sw.jit, chain, 1)  # starts the compiler
    return {
        3**depth: {
            f"{work}, {name}": first_call(jit, fn, depth)
            for work, fn in works.items()
            for name, jit in (("sapwood.jit", sw.jit), ("jax.jit", jax.jit))
        }
        for depth in depths
    }


def _bytes_kept(call):
    tracemalloc.start()
    kept = call()
    gc.collect()
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    del kept
    return size


def instance_bytes():
    """Python memory for each node of a tree: as built, and once it has been flattened."""

    def made(library, use):
        trees = [models.build(library, leaf=lambda _: None) for _ in range(50)]
        use(trees)
        return trees

    return {
        library: [
            round(_bytes_kept(functools.partial(made, library, use)) / 2000)
            for use in (len, jax.tree.leaves)
        ]
        for library in ("sapwood", "sapwood slots", "register_dataclass", "Equinox")
    }


def packing_threshold(sizes):
    """For 32 float32 leaves of each size: microseconds for an update, packed and not."""
    found, limit = {}, packing.LARGEST_PACKED
    packing.LARGEST_PACKED = max(sizes)
    try:
        for size in sizes:
            tree = [jnp.ones(size, jnp.float32) for _ in range(32)]
            packed, step = sw.pack(tree), jax.jit(models.step)
            repack = jax.jit(lambda p: sw.pack(models.step(p.unpack())))
            found[size] = best_times(
                {
                    "leaves": lambda step=step, tree=tree: step(tree)[0].block_until_ready(),
                    "packed": lambda f=repack, p=packed: (
                        f(p).buffers["float32"].block_until_ready()
                    ),
                },
                7,
            )
    finally:
        packing.LARGEST_PACKED = limit
    return found


def walks(counts):
    """Microseconds for each node, which stay level if time is linear in the tree."""
    found = {}
    for count in counts:
        tree = [models.build("sapwood plain", 1) for _ in range(count)]
        calls = {
            "flatten": (jax.tree.flatten, tree),
            "paths '**.b'": (sw.paths, tree, "**.b"),
            "update '**.b'": (sw.update, tree, {"**.b": 1.0}),
            "annotate '**.b'": (sw.annotate, tree, {"**.b": 0}),
            "describe": (sw.describe, tree),
            "diff": (sw.diff, tree, tree),
            "check": (sw.check, tree),
        }
        found[count] = {
            name: min(seconds(functools.partial(*call)) for _ in range(3)) * 1e6 / count
            for name, call in calls.items()
        }
    return found


def plot(found, device, path):
    figure = matplotlib.figure.Figure(figsize=(7, 4.2), layout="constrained")
    axis = figure.subplots()
    counts = np.array(list(map(int, found)))
    for label, (_, jit, colour) in LINES.items():
        times = [each["us"][label] for each in found.values()]
        axis.loglog(
            counts, times, "o-", ms=3, color=colour, lw=2.6 if jit is sw.jit else 1.1, label=label
        )
    axis.set(xlabel="Python floats in the model", ylabel="microseconds a call")
    axis.set_title(f"One finished call of a compiled function ({device})")
    axis.grid(alpha=0.25)
    axis.legend(frameon=False)
    figure.savefig(path, dpi=110)


def bounded_programs(counts):
    """The operations that XLA is given for `unravel` and `log_jacobian`, for 81 numbers."""
    tree, sizes = models.build("sapwood plain"), {}
    for count in counts:
        chosen = np.random.default_rng(0).permutation(sw.paths(tree))[:count].tolist()
        kinds = itertools.cycle([(-1, None), (None, 99), (-1, 99)])
        parameters = sw.Parameters(
            tree, bounds=dict(zip(chosen, kinds, strict=False))
        ).unconstrained()
        sizes[f"{count} bounded"] = {
            each.__name__: jax.jit(each).lower(parameters.ravel()).as_text().count("stablehlo.")
            for each in (parameters.unravel, parameters.log_jacobian)
        }
    return sizes
