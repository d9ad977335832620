"""The ratio table: what is timed, against which peer, and the target."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.flatten_util
import models
import numpy as np
import optree.integrations.numpy
from models import build, on_device

import sapwood as sw

PEER = "register_dataclass"


class Row(NamedTuple):
    work: str
    ours: str
    peer: str
    must: float | None = None
    aim: float | None = None


def flatten(library):
    return functools.partial(jax.tree.flatten, build(library))


def flatten_new(library):
    """More instances than any cache of recent ones holds."""
    trees = itertools.cycle([build(library) for _ in range(200)])
    return lambda: jax.tree.flatten(next(trees))


def flatten_holding(static, library):
    """Static values that the core's short path does not take."""
    nodes = [models.NODES[library](1.0, 2.0, 3.0, static, 1) for _ in range(40)]
    return functools.partial(jax.tree.flatten, nodes)


def flatten_chain(library):
    """Sixty nodes, each inside the last."""
    link = lambda inner, _: models.NODES[library](1.0, 2.0, inner, "link", 1)
    return functools.partial(jax.tree.flatten, functools.reduce(link, range(60), 3.0))


def flatten_beside_marked(library):
    """An adapter has marked an instance of another class."""
    marked, call = models.Plain(1.0, 2.0, 3.0, "marked", 1), flatten(library)
    sw.adapters.mark(marked, fixed=["a"])
    call.marked = marked
    return call


def flatten_deriving(library):
    return functools.partial(jax.tree.flatten, sw.register_model(models.lines(library)))


def unflatten_deriving(library):
    leaves, treedef = jax.tree.flatten(sw.register_model(models.lines(library)))
    return functools.partial(treedef.unflatten, leaves)


def jit_deriving(library):
    jit = jax.jit if library == PEER else sw.jit
    total = jit(lambda lines: jax.numpy.stack([each.height + each.centre for each in lines]).sum())
    return finished(total, sw.register_model(models.lines(library)))


def registering(which):
    """Each call proves every instance afresh, since `register_model` trusts no earlier proof."""
    numbers = [(1.0 + n, n / 7, 2.0 + n / 9) for n in range(10_000)]
    construct = lambda: [models.Line(*each) for each in numbers]
    return (
        construct if which == "constructing" else functools.partial(sw.register_model, construct())
    )


def first_read(which):
    line = sw.register_model(models.Line(1.0, 0.0, 2.0))
    leaves, treedef = jax.tree.flatten(line)
    if which == "constructing":
        return lambda: models.Line(*leaves).sigma
    return lambda: treedef.unflatten(leaves).sigma


def flatten_with_paths(library):
    return functools.partial(jax.tree.flatten_with_path, build(library))


def unflatten(library):
    leaves, treedef = jax.tree.flatten(build(library))
    return functools.partial(treedef.unflatten, leaves)


def tree_map(library):
    return functools.partial(jax.tree.map, lambda x: x, build(library))


def finished(fn, *args):
    """Waits for the result: otherwise the time is that of filling a queue."""
    return lambda: fn(*args).block_until_ready()


def jit_in(library):
    return finished(jax.jit(models.sum_of_squares), build(library, leaf=on_device))


def jit_floats(library):
    jit = sw.jit if library.startswith("sapwood") else jax.jit
    return finished(jit(models.sum_of_squares), build(library))


def jit_in_and_out(library):
    fn, tree = jax.jit(models.step), build(library, leaf=on_device)
    if library == "tuples":
        return lambda: fn(tree)[0][0][0][0].block_until_ready()
    return lambda: fn(tree).a.a.a.a.block_until_ready()


def update(library):
    """The same function of the tree; ours unpacks and packs again inside the trace."""
    if library != "Packed":
        return jit_in_and_out(library)
    fn = jax.jit(lambda packed: sw.pack(models.step(packed.unpack())))
    packed = sw.pack(build("sapwood", leaf=on_device))
    return lambda: fn(packed).buffers["float32"].block_until_ready()


def update_buffers(library):
    if library != "Packed":
        return jit_in_and_out(library)
    fn, packed = jax.jit(models.step), sw.pack(build("sapwood", leaf=on_device))
    return lambda: fn(packed).buffers["float32"].block_until_ready()


def _optree_ravel(tree):
    return optree.integrations.numpy.tree_ravel(tree, namespace="bench")


def _ravel_of(library):
    if library == "optree":
        return _optree_ravel, build("optree")
    return jax.flatten_util.ravel_pytree, build(PEER)


def ravel(library):
    if library == "Parameters":
        tree = build("sapwood plain")
        return functools.partial(sw.Parameters(tree).ravel, tree)
    return functools.partial(*_ravel_of(library))


def unravel(library):
    if library == "Parameters":
        parameters = sw.Parameters(build("sapwood plain"))
        return functools.partial(parameters.unravel, parameters.ravel())
    vector, back = functools.partial(*_ravel_of(library))()
    return functools.partial(back, vector)


_BOUNDS = {"one bound each": [(-1, None)], "mixed bounds": [(-1, None), (None, 99), (-1, 99)]}


def with_bounds(which):
    """The unconstrained Parameters of a model in which each of the 81 numbers has bounds."""
    tree = build("sapwood plain")
    if which == "no bounds":
        return sw.Parameters(tree)
    bounds = dict(zip(sw.paths(tree), itertools.cycle(_BOUNDS[which])))
    return sw.Parameters(tree, bounds=bounds).unconstrained()


def unravel_with_bounds(which):
    parameters = with_bounds(which)
    return functools.partial(parameters.unravel, parameters.ravel())


def gradient_by_hand(which):
    """The same transform as array code, which then makes the model as `unravel` does."""
    plain, bounds = with_bounds("no bounds"), _BOUNDS[which.removesuffix(", by hand")]
    low, high = np.array([bounds[n % len(bounds)] for n in range(plain.size)], float).T
    has_low, has_high = ~np.isnan(low), ~np.isnan(high)
    low, high = np.nan_to_num(low), np.nan_to_num(high)
    anchor, sign = np.where(has_low, low, high), np.where(has_low, 1.0, -1.0)

    def cost(vector):
        values = anchor + sign * jax.nn.softplus(sign * vector)
        if (has_two := has_low & has_high).any():
            values = jax.numpy.where(has_two, low + (high - low) * jax.nn.sigmoid(vector), values)
        return models.sum_of_squares(plain.unravel(values))

    vector = jax.numpy.asarray(with_bounds(which.removesuffix(", by hand")).ravel())
    return finished(jax.jit(jax.grad(cost)), vector)


def gradient_with_bounds(which):
    if which.endswith("by hand"):
        return gradient_by_hand(which)
    parameters = with_bounds(which)
    cost = jax.jit(jax.grad(lambda v: models.sum_of_squares(parameters.unravel(v))))
    return finished(cost, jax.numpy.asarray(parameters.ravel()))


def nothing_to_pack(which, tree):
    return finished((sw.jit if which == "sw.jit" else jax.jit)(models.sum_of_squares), tree)


def static_argument(which):
    jit = sw.jit if which == "sw.jit" else jax.jit
    return finished(jit(lambda x, n: x * n, static_argnums=1), on_device(1.0), 2)


def jit_floor(which):
    """What no packing can beat: the same function of one NumPy vector.

    On a CPU, JAX copies a vector unless its address is a multiple of 64. NumPy's allocator gives
    such an address one time in four, so the address is chosen here, and each case has a row.
    """
    if which == "sw.jit":
        return jit_floats("sapwood plain")
    vector = sw.Parameters(build("sapwood plain")).ravel().astype(jax.numpy.result_type(float))
    room = np.empty(vector.size + 32, vector.dtype)
    start = (-room.ctypes.data % 64 + (0 if which == "an aligned vector" else 16)) // room.itemsize
    placed = room[start : start + vector.size]
    placed[:] = vector
    return finished(jax.jit(lambda v: (v**2).sum()), placed)


WORK = {
    "jit call, 81 Python floats": jit_floats,
    "jit call, against its floor": jit_floor,
    "jitted update, on the buffers": update_buffers,
    "jitted update, unpack and pack": update,
    "ravel": ravel,
    "unravel": unravel,
    "unravel, unconstrained": unravel_with_bounds,
    "jitted gradient, unconstrained": gradient_with_bounds,
    "flatten": flatten,
    "flatten, 200 trees in turn": flatten_new,
    "flatten, a static function": functools.partial(flatten_holding, jax.nn.relu),
    "flatten, a static dataclass": functools.partial(flatten_holding, models.Settings()),
    "flatten, a chain 60 deep": flatten_chain,
    "flatten, beside a marked instance": flatten_beside_marked,
    "flatten, a class that computes": flatten_deriving,
    "unflatten, a class that computes": unflatten_deriving,
    "jit call, a class that computes": jit_deriving,
    "10,000 instances that compute": registering,
    "first read of a derived attribute": first_read,
    "flatten with paths": flatten_with_paths,
    "unflatten": unflatten,
    "tree.map": tree_map,
    "jax.jit, tree in": jit_in,
    "jax.jit, tree in and out": jit_in_and_out,
    "nothing to pack, 81 arrays": lambda jit: nothing_to_pack(jit, build("sapwood", 4, on_device)),
    "nothing to pack, 1 array": lambda jit: nothing_to_pack(jit, on_device(1.0)),
    "nothing to pack, a static argument": static_argument,
}

NATIVE_ROWS = [
    Row("jit call, 81 Python floats", "sapwood plain", PEER, 10, 20),
    Row("jit call, against its floor", "sw.jit", "one NumPy vector", 0.75, 0.9),
    Row("jit call, against its floor", "sw.jit", "an aligned vector"),
    Row("jitted update, on the buffers", "Packed", PEER, 10, 25),
    Row("jitted update, unpack and pack", "Packed", PEER, 10, 25),
    Row("ravel", "Parameters", "ravel_pytree", 200, 1000),
    Row("ravel", "Parameters", "optree", 20, 100),
    Row("unravel", "Parameters", "optree", 6, 12),
    Row("unravel, unconstrained", "one bound each", "no bounds", 1 / 3),
    Row("unravel, unconstrained", "mixed bounds", "no bounds", 1 / 3),
    Row("jitted gradient, unconstrained", "mixed bounds", "no bounds"),
    Row("jitted gradient, unconstrained", "mixed bounds", "mixed bounds, by hand", 0.8, 1.0),
    Row("jitted gradient, unconstrained", "one bound each", "one bound each, by hand", 0.8, 1.0),
    Row("flatten", "sapwood", PEER, 0.95, 1.05),
    Row("flatten", "sapwood slots", PEER, 0.95, 1.05),
    Row("flatten", "sapwood", "Equinox", 3.5),
    Row("flatten", "sapwood plain", "Equinox", 3.5, 5),
    Row("flatten", "sapwood", "tuples"),
    Row("flatten, 200 trees in turn", "sapwood", PEER, 0.85, 1.0),
    Row("flatten, a static function", "sapwood", PEER, 0.9, 1.0),
    Row("flatten, a static dataclass", "sapwood", PEER, 0.6, 1.0),
    Row("flatten, a chain 60 deep", "sapwood", PEER),
    Row("flatten, beside a marked instance", "sapwood", PEER),
    Row("flatten with paths", "sapwood", PEER, 0.85, 1.0),
    Row("unflatten", "sapwood", PEER, 5, 8),
    Row("unflatten", "sapwood slots", PEER, 10, 15),
    Row("unflatten", "sapwood", "tuples"),
    Row("tree.map", "sapwood", PEER, 2.5, 3.5),
    Row("jax.jit, tree in", "sapwood", PEER, 0.95, 1.0),
    Row("jax.jit, tree in and out", "sapwood", PEER, 1.25, 1.45),
    Row("jax.jit, tree in and out", "sapwood plain", "Equinox", 1.4, 1.7),
    Row("jax.jit, tree in and out", "sapwood", "tuples"),
    Row("nothing to pack, 81 arrays", "sw.jit", "jax.jit", 0.85, 1.0),
    Row("nothing to pack, 1 array", "sw.jit", "jax.jit", 0.85, 1.0),
    Row("nothing to pack, a static argument", "sw.jit", "jax.jit", 0.85, 1.0),
    # These come last, since a row that follows the 10,000 instances runs a few percent slower.
    Row("flatten, a class that computes", "sapwood plain", PEER, 0.8),
    Row("flatten, a class that computes", "sapwood plain", "that of its arguments alone"),
    Row("unflatten, a class that computes", "sapwood plain", PEER),
    Row("jit call, a class that computes", "sapwood plain", PEER),
    Row("10,000 instances that compute", "register_model", "constructing", 0.1),
    Row("first read of a derived attribute", "rebuilt", "constructing"),
]

PYTHON_ROWS = [
    Row("flatten", "sapwood", "Equinox", 0.6, 1.0),
    Row("flatten", "sapwood plain", "Equinox", 0.6, 1.0),
    Row("unflatten", "sapwood", "Equinox", 0.6, 1.0),
    Row("unflatten", "sapwood plain", "Equinox", 0.6, 1.0),
    Row("jit call, 81 Python floats", "sapwood plain", PEER),
    Row("flatten, a class that computes", "sapwood plain", PEER),
    Row("10,000 instances that compute", "register_model", "constructing", 0.1),
    Row("unravel, unconstrained", "mixed bounds", "no bounds", 1 / 3),
]
