"""Splits a JAX array into its rows, and joins values into the rows of one array.

Everything that makes many leaves from one array (`unravel`, `unpack`, `jit`, `unstack`) calls
`split`, and everything that goes the other way (`stack`, `map_parts`) calls `join`. Two costs shape
both. XLA compiles a program slowly if it has many inputs or outputs, so no operation here has more
than a few. And under a transform, rows that are split only to be joined again need not reach XLA at
all: `split` remembers where each row came from, and `join` reads it from there.

A *cutter* makes leaves of several shapes from one flat buffer. It first gathers the leaves of one
shape and type into a block, and then splits that.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from sapwood import _compat
from sapwood._declare.codec import Piece
from sapwood._tables import forget_with

WIDEST = 32
"""The most inputs that one operation gets, and under a trace the most outputs."""

_ROWS_PER_STEP = 64
"""Outside a trace. More would lengthen the first call, and fewer every later one."""

_BRANCHES = 8
"""The scalars that `_stack_of_rows` joins in one step. From 4 to 16 compile about as soon."""

_PYTHON_ZERO = {"f": 0.0, "i": 0, "c": 0j}

Cutter = Callable[[Any], list[Any]]
"""From a buffer to leaves. The buffer's leading axes, as `vmap` leaves them, go to every leaf."""


class _Origin(NamedTuple):
    block: Any
    row: int
    is_a_copy: bool  # The row was computed by itself, and only equals that of the block.
    watcher: object  # It removes this entry when the row's tracer dies.


_origins: dict[int, _Origin] = {}
"""Keyed by the id of a tracer. Tracers are immutable, so an entry is true for as long as it lasts.

Concrete rows are not listed, because one of them would keep its whole block in device memory.
"""


_stand_ins: set[int] = set()
"""The ids of the scalar arguments of each function that `jit` is now tracing.

One trace serves every way of passing them, so it cannot know which will be rows of a buffer. `join`
stacks them in one recognizable operation, which `jit` replaces when it does know.
"""


class Segment(NamedTuple):
    """Some of the rows of an array that is being put together, and where each of them belongs."""

    positions: Sequence[int]
    block: Any


def is_byte_swapped(value: object) -> bool:
    """Whether this is a NumPy array in a byte order that JAX cannot read, as FITS files give."""
    return isinstance(value, np.ndarray) and not value.dtype.isnative


def in_native_order(value: Any) -> Any:
    return value.astype(value.dtype.newbyteorder("=")) if is_byte_swapped(value) else value


def weaken(array: Any) -> Any:
    """The array with the type of a Python scalar, if its dtype is the one those have."""
    zero = _PYTHON_ZERO.get(array.dtype.kind)
    if zero is None or array.dtype != jax.typeof(zero).dtype:
        return array

    def convert(scalar: Any) -> Any:
        return jax.lax.full_like(zero, scalar)  # JAX's one public way to a weak type

    for _ in range(array.ndim):
        convert = jax.vmap(convert)
    return convert(array)


compiled_weaken = jax.jit(weaken, inline=True)


def unsharded(array: Any, axes: Iterable[int]) -> Any:
    """The array, whole on each device along these axes. JAX cuts no explicitly sharded axis."""
    is_traced = isinstance(array, _compat.Tracer)
    if not is_traced and not isinstance(getattr(array, "sharding", None), NamedSharding):
        return array
    spec = list(jax.typeof(array).sharding.spec)
    if not any(spec):
        return array
    for axis in axes:
        spec[axis] = None
    return _resharded(array, array, spec)


def _resharded(array: Any, on_the_mesh: Any, spec: Sequence[Any]) -> Any:
    if isinstance(array, _compat.Tracer) or isinstance(on_the_mesh, _compat.Tracer):
        mesh = jax.typeof(on_the_mesh).sharding.mesh
        return _compat.reshard(jnp.asarray(array), NamedSharding(mesh, PartitionSpec(*spec)))
    return jax.device_put(array, NamedSharding(on_the_mesh.sharding.mesh, PartitionSpec(*spec)))


def sharded_alike(arrays: list[Any], rank: int) -> list[Any]:
    """The arrays, with their first axes all split as one of them has its own. `vmap` needs that."""
    for model in (each for each in arrays if isinstance(each, jax.Array)):
        if any(spec := tuple(jax.typeof(model).sharding.spec)[:rank]):
            return [_resharded(each, model, spec) for each in arrays]
    return arrays


def split(block: Any) -> list[Any]:
    """The rows of a JAX array, with its dtype and weak type."""
    block, is_traced = unsharded(block, [0]), isinstance(block, _compat.Tracer)
    rows = _split_in_levels(block) if is_traced else _split_in_steps(block)
    if rows and isinstance(rows[0], _compat.Tracer):
        remember(block, rows, are_copies=False)
    return rows


def remember(block: Any, rows: Sequence[Any], *, are_copies: bool) -> None:
    """Note that these tracers equal the block's rows. Copies are read from it only all together.

    A gradient would otherwise reach the rows of the block that nothing uses.
    """
    for index, row in enumerate(rows):
        if id(row) not in _origins:
            _origins[id(row)] = _Origin(block, index, are_copies, forget_with(row, _origins))


def block_of(value: Any) -> Any:
    """The array that the value is a row of, or the value itself if none is known."""
    origin = _origins.get(id(value))
    return origin.block if origin else value


def _split_in_levels(block: Any) -> list[Any]:
    """Split into a few chunks, and those again. A gradient then skips each chunk that is unused."""
    if len(block) <= WIDEST:
        return list(jnp.unstack(block))
    size = WIDEST
    while size * WIDEST < len(block):
        size *= WIDEST
    chunks = jnp.split(block, list(range(size, len(block), size)))
    return [row for chunk in chunks for row in _split_in_levels(chunk)]


@functools.partial(jax.jit, keep_unused=True)
def _zero_beside(block: Any) -> Any:
    """A zero that is made on the block's devices, so that it need not be sent to them."""
    return jnp.zeros((), jnp.int32)


@jax.jit
def _next_rows(block: Any, start: Any) -> tuple[Sequence[Any], Any]:
    chunk = jax.lax.dynamic_slice_in_dim(block, start, _ROWS_PER_STEP)
    return jnp.unstack(chunk), start + _ROWS_PER_STEP


def _split_in_steps(block: Any) -> list[Any]:
    """Run one small program again and again, which copies each row only once."""
    count = len(block)
    if count <= _ROWS_PER_STEP:
        return list(jnp.unstack(block))
    rows: list[Any] = []
    start = _zero_beside(block)
    for done in range(0, count, _ROWS_PER_STEP):
        chunk, start = _next_rows(block, start)
        # JAX moves a slice back if it would overrun, so the last chunk may repeat some rows.
        rows += chunk[done - count :]
    return rows


_stack = jax.jit(jnp.stack, inline=True)
_concatenate = jax.jit(jnp.concatenate, inline=True)


def _in_chunks(combine: Callable[[Sequence[Any]], Any], arrays: Sequence[Any]) -> Any:
    chunks = [combine(arrays[at : at + WIDEST]) for at in range(0, len(arrays), WIDEST)]
    return chunks[0] if len(chunks) == 1 else _in_chunks(_concatenate, chunks)


@contextlib.contextmanager
def standing_for_rows(arguments: Iterable[Any]) -> Iterator[None]:
    tracers = (x for x in arguments if isinstance(x, _compat.Tracer))
    scalars = [x for x in tracers if getattr(x, "shape", None) == ()]  # A hijax type has no shape.
    _stand_ins.update(map(id, scalars))
    try:
        yield
    finally:
        _stand_ins.difference_update(map(id, scalars))


@jax.jit
def _stack_of_rows(rows: Sequence[Any]) -> Any:
    """Stack scalars a few at a time, so that their gradient is taken apart a few at a time.

    XLA compiles a kernel for each distinct slice that a program returns, which takes seconds for a
    few hundred. The barriers stop it from fusing the levels, so that the same few slices recur.
    """
    if len(rows) <= _BRANCHES:
        return jax.lax.optimization_barrier(jnp.stack(rows))
    size = _BRANCHES
    while size * _BRANCHES < len(rows):
        size *= _BRANCHES
    chunks = [_stack_of_rows(rows[at : at + size]) for at in range(0, len(rows), size)]
    return jax.lax.optimization_barrier(jnp.concatenate(chunks))


def is_stack_of_rows(equation: Any) -> bool:
    """A derivative or a batch of that operation has its name too, but other shapes."""
    if equation.params.get("name") != "_stack_of_rows":
        return False
    shapes = [variable.aval.shape for variable in (*equation.invars, *equation.outvars)]
    return shapes == [()] * len(equation.invars) + [(len(equation.invars),)]


def are_stand_ins(values: Iterable[Any]) -> bool:
    return _stand_ins.issuperset(map(id, values))


def watch_stand_ins(outputs: Any, _watched: Any) -> Any:
    """It carries a derivative rule that matters only if some of `jit`'s scalars are not packed."""
    return outputs


def is_watch_of_stand_ins(equation: Any) -> bool:
    if equation.primitive.name != "custom_jvp_call":
        return False
    body, _ = _compat.with_constants(equation.params["call_jaxpr"])
    return not body.eqns and body.debug_info.func_name == watch_stand_ins.__name__


@functools.partial(jax.jit, inline=True)
def gather(block: Any, indices: Any) -> Any:
    spec, options = jax.typeof(block).sharding.spec, {}
    if any(spec) and not jax.sharding.get_abstract_mesh().empty:  # JAX 0.6.2 must be told this.
        options["out_sharding"] = PartitionSpec(*[None] * indices.ndim, *spec[1:])
    return block.at[indices].get(mode="promise_in_bounds", **options)


def take(block: Any, rows: Sequence[int] | np.ndarray[Any, Any]) -> Any:
    """`block[rows]`, as a slice if the rows are evenly spaced: that is cheaper than a gather."""
    indices = np.asarray(rows, np.int32)
    steps = np.diff(indices) if len(indices) > 1 else np.ones(1, int)
    if steps[0] > 0 and (steps == steps[0]).all():
        return jax.lax.slice_in_dim(block, int(indices[0]), int(indices[-1]) + 1, int(steps[0]))
    return gather(block, _on_device(indices))


def _on_device(array: np.ndarray[Any, Any]) -> Any:
    """A constant under a trace; otherwise an explicit move, which a transfer guard allows."""
    return array if _compat.under_trace() else jax.device_put(array)


def from_host(numbers: Sequence[Any]) -> Any:
    """One JAX array from host values of one type, with the dtype and weak type that each has."""
    aval = jax.typeof(in_native_order(numbers[0]))
    block = _on_device(np.array(numbers, jax.dtypes.canonicalize_dtype(aval.dtype)))
    return compiled_weaken(block) if aval.weak_type else jnp.asarray(block)


def merge(segments: Sequence[Segment]) -> Any:
    """One array from segments that hold each of its rows once."""
    blocks = [segment.block for segment in segments]
    merged = blocks[0] if len(blocks) == 1 else _in_chunks(_concatenate, blocks)
    return take(merged, np.argsort(np.concatenate([each.positions for each in segments])))


def join(column: Sequence[Any], after_stacking: Callable[[Any], Any] = lambda block: block) -> Any:
    """What `jnp.stack(column)` gives, with rows that `split` made read from where they came.

    Arrays of no known origin have to be stacked, and `after_stacking` sees the block of those.
    """
    by_block: dict[int, list[int]] = {}
    by_host_type: dict[tuple[type, Any], list[int]] = {}
    by_trace: dict[int, list[int]] = {}
    separate: list[int] = []
    for position, value in enumerate(column):
        if origin := _origins.get(id(value)):
            by_block.setdefault(id(origin.block), []).append(position)
        elif id(value) in _stand_ins:
            by_trace.setdefault(id(_compat.trace_of(value)), []).append(position)
        elif isinstance(value, jax.Array):
            separate.append(position)
        else:
            host_type = type(value), getattr(value, "dtype", None)
            by_host_type.setdefault(host_type, []).append(position)

    segments = [Segment(at, from_host([column[i] for i in at])) for at in by_host_type.values()]
    for positions in by_block.values():
        origins = [_origins[id(column[position])] for position in positions]
        block, indices = origins[0].block, [origin.row for origin in origins]
        if len(positions) == 1 or (origins[0].is_a_copy and len(set(indices)) < len(block)):
            separate += positions
        else:
            segments.append(Segment(positions, take(block, indices)))
    for positions in by_trace.values():
        # The operation goes beside the arguments, even if this is the body of a loop.
        with _compat.within(_compat.trace_of(column[positions[0]])):
            stacked = _stack_of_rows([column[position] for position in positions])
        segments.append(Segment(positions, after_stacking(stacked)))
    if separate:
        separate.sort()
        values = [column[position] for position in separate]
        are_traced_scalars = isinstance(values[0], _compat.Tracer) and values[0].ndim == 0
        in_levels = are_traced_scalars and len(values) > WIDEST
        stacked = _stack_of_rows(values) if in_levels else _in_chunks(_stack, values)
        segments.append(Segment(separate, after_stacking(stacked)))
    return merge(segments)


def compact(positions: Any) -> Any:
    """A slice where one will do: it is far cheaper than a gather, to run and to compile."""
    indices = np.asarray(positions, np.intp)
    first = int(indices[0]) if indices.size else 0
    is_run = np.array_equal(indices, np.arange(first, first + indices.size))
    return slice(first, first + indices.size) if is_run else indices


def block_from(buffer: Any, positions: Any, count: int, shape: tuple[int, ...]) -> Any:
    """A block with a row for each of `count` leaves, from these positions along the last axis."""
    batch = buffer.shape[:-1]
    numbers = unsharded(buffer, [-1])[..., _compat.fresh_view(positions)]
    return jnp.moveaxis(numbers.reshape(*batch, count, *shape), len(batch), 0)


def side_by_side(arrays: Sequence[Any]) -> Any:
    """The arrays, joined along their last axis. One with no other axis goes with every row."""
    if len(arrays) == 1:
        return arrays[0]
    xp: Any = np if all(type(each) is np.ndarray for each in arrays) else jnp
    batch = max((each.shape[:-1] for each in arrays), key=len)
    arrays = [x if x.ndim > len(batch) else xp.broadcast_to(x, batch + x.shape) for x in arrays]
    if xp is np or all(jax.typeof(each).sharding.mesh.empty for each in arrays):
        return xp.concatenate(arrays, axis=-1)
    # JAX joins only arrays that are sharded alike, and under `vmap` that cannot be seen.
    halves = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    first, second = (unsharded(side_by_side(half), [-1]) for half in halves)
    before, after, others = first.shape[-1], second.shape[-1], [(0, 0)] * len(batch)
    first, second = jnp.pad(first, [*others, (0, after)]), jnp.pad(second, [*others, (before, 0)])
    is_first = np.arange(before + after) < before
    return jnp.where(is_first.reshape([1] * len(batch) + [-1]), first, second)


def cutter_of_blocks(make_blocks: Callable[[Any], list[Any]], order: Sequence[int]) -> Cutter:
    """A cutter that numbers the rows of all the blocks, and gives those that `order` lists."""
    blocks_of = jax.jit(make_blocks, inline=True)

    def cut(buffer: Any) -> list[Any]:
        made = [row for block in blocks_of(buffer) for row in split(block)]
        return [made[index] for index in order]

    if len(order) > WIDEST:
        return cut
    # A few leaves are quickest as one program. Tracers go around it, since a `jit` hands back new
    # tracers, of which the origin is not known.
    cut_at_once = jax.jit(cut, inline=True)
    return lambda buffer: (cut if isinstance(buffer, _compat.Tracer) else cut_at_once)(buffer)


@functools.lru_cache(maxsize=256)
def cutter_for(pieces: tuple[Piece, ...]) -> Cutter:
    """A cutter for buffers that hold these pieces end to end."""
    starts = np.cumsum([0, *(math.prod(piece.shape) for piece in pieces)])
    members: dict[Piece, list[int]] = {}
    for index, piece in enumerate(pieces):
        members.setdefault(piece, []).append(index)

    def make_blocks(buffer: Any) -> list[Any]:
        strong = jax.lax.convert_element_type(buffer, buffer.dtype)
        blocks = []
        for piece, indices in members.items():
            positions = np.add.outer(starts[indices], np.arange(math.prod(piece.shape)))
            block = block_from(strong, compact(positions.ravel()), len(indices), piece.shape)
            blocks.append(weaken(block) if piece.weak else block)
        return blocks

    grouped = [index for indices in members.values() for index in indices]
    return cutter_of_blocks(make_blocks, np.argsort(grouped).tolist())
