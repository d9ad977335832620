"""`save` and `load`: against the number of leaves, and against NumPy for large arrays."""

import os
import pathlib
import pickle
import tempfile
import tracemalloc

import jax
import models
import numpy as np
from timing import SLOW_ROUNDS, seconds

import sapwood as sw


def _best_seconds(calls, before_each=lambda: None):
    """Every other round runs backwards, as the first to ask for much memory pays more for it."""
    times = {name: [] for name in calls}
    for number in range(SLOW_ROUNDS):
        for name in list(calls)[:: (-1) ** number]:
            before_each()
            times[name].append(seconds(calls[name]))
    return {name: min(each) for name, each in times.items()}


def _peak_bytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def _ways(tree, folder):
    typed = dict(zip(sw.paths(tree), jax.tree.leaves(tree), strict=True))
    text, archive, pickled = (folder / name for name in ("fit.json", "fit.npz", "fit.pickle"))
    return {
        "save .json": lambda: sw.save(text, tree),
        "load .json": lambda: sw.load(text),
        "load .json, like=": lambda: sw.load(text, like=tree),
        "load a dict of paths, like=": lambda: sw.load(typed, like=tree),
        "save .npz": lambda: sw.save(archive, tree),
        "load .npz": lambda: sw.load(archive),
        "pickle.dumps": lambda: pickled.write_bytes(pickle.dumps(tree)),
        "pickle.loads": lambda: pickle.loads(pickled.read_bytes()),
    }


def many_leaves(counts):
    """Microseconds and peak bytes for each leaf, which stay level if both are linear."""
    with tempfile.TemporaryDirectory() as name:
        calls, sizes = {}, {}
        for count in counts:
            tree = [models.build("sapwood plain", 1) for _ in range(count // 3)]
            (folder := pathlib.Path(name, str(count))).mkdir()
            sizes[count] = len(jax.tree.leaves(tree))
            calls |= {(way, count): call for way, call in _ways(tree, folder).items()}
        found = {}
        for (way, count), time in _best_seconds(calls).items():
            row = found.setdefault(way, {})
            row[f"us, {count:,}"] = time * 1e6 / sizes[count]
            row[f"bytes, {count:,}"] = _peak_bytes(calls[way, count]) / sizes[count]
        return found


def _savez_to_disk(path, arrays):
    with open(path, "wb") as file:
        np.savez(file, **arrays)
        file.flush()
        os.fsync(file.fileno())


def large_arrays(total_bytes):
    """Seconds for eight arrays of this size in all, and sapwood's time over the peer's."""
    random = np.random.default_rng(0)
    on_host = {f"w{n}": random.random(total_bytes // 32, np.float32) for n in range(8)}
    on_device = jax.block_until_ready(jax.device_put(on_host))
    with tempfile.TemporaryDirectory() as name:
        ours, device, theirs = (pathlib.Path(name, f"{each}.npz") for each in "abc")

        def numpy_load():
            with np.load(theirs) as file:
                return dict(file)

        def remove_files():
            """Otherwise a contender would wait for the disk to take the last one's file."""
            for path in (ours, device, theirs):
                path.unlink(missing_ok=True)
            os.sync()

        saves = {
            "save": lambda: sw.save(ours, on_host),
            "save, JAX arrays": lambda: sw.save(device, on_device),
            "np.savez": lambda: np.savez(theirs, **on_host),
            "np.savez and fsync": lambda: _savez_to_disk(theirs, on_host),
        }
        loads = {
            "load": lambda: sw.load(ours),
            "load, like=": lambda: sw.load(ours, like=on_host),
            "load, JAX arrays": lambda: jax.block_until_ready(sw.load(device)),
            "np.load": numpy_load,
        }
        times = _best_seconds(saves, before_each=remove_files)
        for save in saves.values():
            save()
        times |= _best_seconds(loads)
    pairs = [(way, "np.savez") for way in ("save", "save, JAX arrays")]
    pairs += [("save", "np.savez and fsync")]
    pairs += [(way, "np.load") for way in ("load", "load, like=", "load, JAX arrays")]
    return {
        f"{way} / {peer}": {
            "s": times[way],
            "peer's s": times[peer],
            "times as long": times[way] / times[peer],
        }
        for way, peer in pairs
    }
