"""Computes derived attributes from a recipe and some arguments: numbers, tracers or a batch.

A constructor is given tracers themselves if it has been seen to make the same of them as of real
numbers. Any other runs on the host, through a callback.

A chain, a `stack` and the result of a `vmap` all put leading axes on a model's numbers. The
constructor must not see those, since `weights / weights.sum()` would sum over the samples.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._errors import LeafError, StructureError, first_line, listing
from sapwood._replay import host, running, sandbox
from sapwood._replay.comparing import ABSENT, Comparison, differing, is_stored_as_given
from sapwood._replay.running import Path, Run, items_in, with_items
from sapwood._replay.study import Recipe
from sapwood._rules import classes, introspection, leaves, static_keys
from sapwood._rules.diagnosis import show
from sapwood._steps import attribute
from sapwood._tables import remember

_Inputs = Mapping[Any, Any]
"""These are the attributes of an instance that are arguments."""

_Numbers = Mapping[Path, Any]

_ANY_SIZE = 3
_MOST_WAYS = 256
_DIGITS = 0.4  # Tracers and real numbers must agree to this share of their digits.


def _like_example(number: Any, example: Any) -> Any:
    """The number as a JAX array or on the host, as the constructor has been given it before."""
    if isinstance(example, jax.Array):
        return jnp.asarray(number) if isinstance(number, np.ndarray | np.generic) else number
    is_on_device = isinstance(number, jax.Array) and not running.is_tracer(number)
    return np.asarray(number)[()] if is_on_device and example is not None else number


def _stand_in(typed: Any, example: Any) -> Any:
    """A value of this shape and dtype, made of the example's numbers if there is one."""
    # A symbolic size, as in an export, may be any.
    shape = tuple(size if isinstance(size, int) else _ANY_SIZE for size in typed.shape)
    if jnp.issubdtype(typed.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(0), shape) if shape else jax.random.key(0)
    numbers = np.resize(np.linspace(0.7, 0.9, 5) if example is None else example, shape)
    if not leaves.has_inexact_dtype(typed):
        numbers = np.ceil(numbers.real).astype(typed.dtype)
    elif typed.dtype.kind == "c":
        numbers = numbers.astype(complex)
    # Without an example, all that is known is that the constructor has been given a tracer.
    is_jax = isinstance(example, jax.Array) or (example is None and shape)
    return jnp.asarray(numbers, typed.dtype) if is_jax else numbers[()]


def with_examples(values: _Inputs, example: _Numbers) -> dict[Any, Any]:
    """The values, with numbers in the place of tracers."""

    def concrete(value: Any, path: Path) -> Any:
        is_abstract = running.is_tracer(value) or leaves.is_abstract(value)
        return _stand_in(value, example.get(path)) if is_abstract else value

    return running.mapped(values, concrete)  # type: ignore[no-any-return]


def _numbers_in(value: Any) -> dict[Path, Any]:
    """A whole number counts only if it stands alone. Inside something else it is a setting."""
    return {
        path: item
        for path, item in items_in(value).items()
        if leaves.is_numeric(item) and not (path and isinstance(item, int))
        if not hasattr(item, "dtype") or getattr(item.dtype, "kind", "O") not in "OSUMm"
    }


def _is_all_numbers(value: Any) -> bool:
    """Whether the value is numbers and settings, so that other numbers could be put in it."""
    return all(map(leaves.is_plain_data, items_in(value).values())) and bool(_numbers_in(value))


def have_one_form(first: Any, second: Any) -> bool:
    """Whether the two differ in nothing but their numbers."""

    def form_of(value: Any) -> Any:
        return with_items(value, {path: np.shape(x) for path, x in _numbers_in(value).items()})

    return Comparison().agrees(form_of(first), form_of(second))


class Replayer(NamedTuple):
    """Follows a recipe. The runs that it gives have made nothing but the derived attributes."""

    cls: type
    recipe: Recipe
    names: Collection[Any]  # These are the derived attributes.

    def run(self, inputs: _Inputs, is_checked: bool = False) -> Run:
        """If it `is_checked`, raise its error, and refuse numbers that it would convert."""
        draws, recipe = classes.findings_of(self.cls).draws, self.recipe
        with sandbox.KeptRandomState() if draws else contextlib.nullcontext():
            outcome = running.run(self.cls, recipe.arguments.values(inputs), recipe.edits_parts)
        if is_checked:
            self._check(inputs, outcome)
        derived = {name: value for name, value in outcome.made.items() if name in self.names}
        return Run(outcome.scratch, derived, error=outcome.error)

    def _check(self, inputs: _Inputs, outcome: Run) -> None:
        name, error = self.cls.__name__, outcome.error
        if isinstance(error, sandbox.Stopped):
            raise LeafError(
                f"With these arguments, {name}'s constructor {error}, so sapwood will not "
                f"run it again. Name {sorted(map(str, self.names))} in dynamic= or static=."
            )
        if error:
            error.add_note(f"{name}'s constructor was run again, for its derived attributes.")
            raise error
        for home, given in inputs.items():
            made = outcome.made.get(home, given)
            is_exempt = made is given or self.recipe.edits_parts or home in self.recipe.idle
            if not is_exempt and not is_stored_as_given(given, made):
                sites = listing(sorted(f"{name}.{each}" for each in self.names))
                raise LeafError(
                    f"{sites} cannot be derived, since {name}'s constructor would change an "
                    f"argument: given {home}={show(given)}, it stores {show(made)}. Give it a "
                    "value that the constructor keeps, or bound it in Parameters."
                )

    def find_once(self, key: Any, find: Callable[[], Any]) -> Any:
        """What `find` gives outside any trace. The recipe keeps it under the key."""
        if (found := self.recipe.ways.get(key)) is None:
            with _compat.outside_any_trace():
                found = remember(self.recipe.ways, key, find(), _MOST_WAYS)
        return found


def evaluate(player: Replayer, inputs: _Inputs, items: _Numbers, name: Any) -> Run:
    """Those derived attributes that are made in the same way as `name`. `items` are the inputs'."""
    shapes = leading_shapes(player, inputs, items, name)
    if not shapes:
        return _for_one(player, inputs, name)
    if any(map(running.is_tracer, items.values())):
        return _under_vmap(player, inputs, shapes, name)
    is_on_device = any(isinstance(items[at], jax.Array) for at in shapes)
    with _compat.outside_any_trace():
        return (_under_vmap if is_on_device else _in_a_loop)(player, inputs, shapes, name)


def _for_one(player: Replayer, inputs: _Inputs, name: Any) -> Run:
    if not leaves.ATOMS.issuperset(map(type, inputs.values())):
        items, example = items_in(inputs), player.recipe.example
        if traced := {at: x for at, x in items.items() if running.is_tracer(x)}:
            return _for_tracers(player, inputs, traced, name)
        arrays = {at: x for at, x in items.items() if leaves.is_array(x)}
        given = {at: _like_example(x, example.get(at)) for at, x in arrays.items()}
        if any(given[at] is not x for at, x in arrays.items()):
            inputs = running.mapped(inputs, lambda x, at: given.get(at, x), opens_parts=False)
    with _compat.outside_any_trace():
        return player.run(inputs, is_checked=True)


class Way(NamedTuple):
    """How the derived attributes are made for tracers of certain types in certain places."""

    direct: frozenset[Any]  # These come out right when the constructor is given the tracers.
    obstacle: str  # This says what keeps the others on the host.


def _for_tracers(player: Replayer, inputs: _Inputs, traced: _Numbers, name: Any) -> Run:
    way, recipe = _way_for(player, inputs, traced), player.recipe
    if name in way.direct and not (outcome := player.run(inputs)).error:
        return Run(outcome.scratch, {n: x for n, x in outcome.made.items() if n in way.direct})
    with _compat.outside_any_trace():
        sample, (scratch, made, *_) = _sample(player, inputs)
    # What follows none of the arguments that the sample has replaced is right as it made it.
    own, sampled = items_in(inputs), items_in(sample)
    replaced = {path[0] for path in own if sampled.get(path) is not own[path]}
    steady = {n: v for n, v in made.items() if replaced.isdisjoint(recipe.may_follow.get(n, ()))}
    if name in steady or (name not in made and name not in recipe.moving):
        return Run(scratch, steady)
    regular = (each for each in made if each not in steady and each not in recipe.irregular)
    forms = {each: made[each] for each in regular if _is_all_numbers(made[each])}
    if name not in forms:
        raise _irregular(player.cls, name, way.obstacle)
    return Run(scratch, steady | _through_host(player, inputs, traced, forms))


def _floats_in(inputs: _Inputs) -> dict[Path, Any]:
    return {at: x for at, x in items_in(inputs).items() if leaves.is_inexact(x)}


def _sample(player: Replayer, inputs: _Inputs) -> tuple[_Inputs, Run]:
    """Real inputs of the same shapes, and their replay."""
    example = player.recipe.example
    sample = with_examples(inputs, example)
    if (outcome := player.run(sample)).error:  # The fixed numbers may not suit the example's.
        floats = {at: np.asarray(x) for at, x in _floats_in(sample).items() if at in example}
        sample = with_items(sample, {at: _stand_in(x, example[at]) for at, x in floats.items()})
        outcome = player.run(sample, is_checked=True)
    return sample, outcome


def _way_for(player: Replayer, inputs: _Inputs, traced: _Numbers) -> Way:
    """`traced` has the numbers that are, or would be, tracers."""
    kinds = ((path, np.shape(x), getattr(x, "dtype", None)) for path, x in traced.items())
    key = frozenset(player.names), *kinds
    way: Way = player.find_once(key, lambda: _try_tracers(player, inputs, list(traced)))
    return way


def way_for_all_numbers(player: Replayer, inputs: _Inputs) -> Way | None:
    """The way if all floats are traced, or None if the constructor rejects these inputs."""
    with contextlib.suppress(Exception):
        return _way_for(player, inputs, _floats_in(inputs))
    return None


def _try_tracers(player: Replayer, inputs: _Inputs, paths: list[Path]) -> Way:
    """A constructor may also catch a tracer's error, or test a type, and take another branch."""
    (sample, real), recipe = _sample(player, inputs), player.recipe
    epsilon, obstacles = leaves.epsilon(jnp.result_type(float)), []
    whole = {path[0] for path in paths if len(path) == 1}
    places: dict[Any, list[Path]] = {}

    def is_guessed(name: Any, made: Any) -> bool:
        """A value that may follow the numbers, and is no tracer, was decided without them."""
        movers = recipe.follows.get(name)
        should_move = name in recipe.moving and (not movers or bool(movers & whole))
        return should_move and leaves.is_plain_data(made) and not running.is_tracer(made)

    def traced(numbers: list[Any]) -> dict[Any, Any]:
        """The tracers of each attribute that is right in all else."""
        outcome, found = player.run(with_items(sample, dict(zip(paths, numbers, strict=True)))), {}
        if outcome.error:
            obstacles.append(running.failure(player.cls, outcome.error))
            return {}
        wrong = differing(real, outcome, outcome.made, recipe.noise, _DIGITS, epsilon)
        for name, made in outcome.made.items():
            if name not in wrong and not is_guessed(name, made):
                tracers = {at: x for at, x in items_in(made).items() if running.is_tracer(x)}
                places[name], found[name] = list(tracers), list(tracers.values())
        return found

    try:
        with np.errstate(over="ignore"):
            results = jax.jit(traced)(list(map(items_in(sample).__getitem__, paths)))
    except Exception as error:
        return Way(frozenset(), first_line(error))
    agrees = Comparison(digits=_DIGITS, epsilon=epsilon).agrees
    expected = {n: list(map(items_in(real.made.get(n)).get, places[n])) for n in results}
    direct = frozenset(name for name in results if agrees(expected[name], results[name]))
    return Way(direct, "".join(obstacles) or "it makes something else of a tracer than of a number")


class _Hole:
    """This class stands where a tracer was, in inputs that must outlive the trace."""


def _through_host(
    player: Replayer, inputs: _Inputs, traced: _Numbers, forms: dict[Any, Any]
) -> dict[Any, Any]:
    """`forms` has a sample of each attribute, whose numbers are replaced by the callback's."""
    # A float may be the int 0 on the branch that the sample took.
    floats = player.recipe.sometimes_float
    forms = {n: float(v) if type(v) is int and n in floats else v for n, v in forms.items()}
    fixed = with_items(inputs, dict.fromkeys(traced, _Hole))
    make = functools.partial(_callback, player, fixed, traced, forms)
    # Parts whose fixed numbers are equal get the very same function, so `sum_parts` merges them.
    fixed_key = static_keys.key_if_any(fixed)
    key = fixed_key, *map(jax.typeof, traced.values()), *forms, _compat.X64.value
    call = player.find_once(key, make) if fixed_key else make()
    halves = ((x.real, x.imag) if np.iscomplexobj(x) else (x,) for x in traced.values())
    results = iter(call(*itertools.chain.from_iterable(halves)))
    return {name: _with_numbers(form, results) for name, form in forms.items()}


def _with_numbers(form: Any, numbers: Iterable[Any]) -> Any:
    """The value with other numbers, in order. No more of them are taken than it has."""
    return with_items(form, dict(zip(_numbers_in(form), numbers, strict=False)))


def _callback(player: Replayer, inputs: _Inputs, traced: _Numbers, forms: dict[Any, Any]) -> Any:
    """A traceable function from the tracers to the numbers in these attributes."""
    are_complex = {path: np.issubdtype(x.dtype, np.complexfloating) for path, x in traced.items()}
    samples = [x for form in forms.values() for x in _numbers_in(form).values()]

    def on_host(operands: list[Any]) -> list[Any]:
        remaining, numbers, results = iter(operands), {}, list[Any]()
        for at, is_complex in are_complex.items():
            number = next(remaining) + 1j * next(remaining) if is_complex else next(remaining)
            numbers[at] = _like_example(number[()], player.recipe.example.get(at))
        made = player.run(with_items(inputs, numbers), is_checked=True).made
        for name, form in forms.items():
            value = made.get(name, ABSENT)
            are_floats = isinstance(form, float) and isinstance(value, float)
            if not (are_floats or have_one_form(value, form)):
                raise _irregular(player.cls, name, "its constructor runs on the host")
            results += _numbers_in(value).values()
        return [
            np.asarray(x, float if isinstance(x, int) and leaves.is_inexact(sample) else None)
            for x, sample in zip(results, samples, strict=True)
        ]

    types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in map(jax.typeof, samples)]
    return host.traceable(on_host, sum(math.prod(x.shape) for x in traced.values()), types)


def _irregular(cls: type, name: Any, obstacle: str) -> LeafError:
    site = attribute(cls, name)
    return LeafError(
        f"{site} is derived, and is no number or array of a fixed shape, so a transform cannot get "
        f"it from a constructor that takes no tracers: {obstacle}. Write that with jax.numpy, fix "
        "the arguments that it follows, or fit on the host with Parameters.unravel of a NumPy "
        f"vector. If it may keep its present value, pass static={site!r} to register_model, or "
        f"dynamic={site!r} if it holds arrays."
    )


def _label(path: Path) -> str:
    return ".".join(map(str, path))


def ranks_in(inputs: _Inputs) -> dict[str, list[int]]:
    """How many axes each number has. The labels are a stored format."""
    items = items_in(inputs).items()
    return {_label(path): [getattr(x, "ndim", 0)] for path, x in items if leaves.is_numeric(x)}


def leading_shapes(player: Replayer, inputs: _Inputs, items: _Numbers, name: Any) -> _Numbers:
    """The axes of a batch, for each input that has some."""
    known, fewest, most = classes.findings_of(player.cls).ranks, {}, {}
    for path, item in items.items():
        if leaves.is_array(item) and item.ndim:
            extra = [item.ndim - rank for rank in known.get(_label(path), ()) if rank <= item.ndim]
            if count := min(extra, default=0):
                fewest[path] = item.shape[:count]
            if count := max(extra, default=0):
                most[path] = item.shape[:count]
    if fewest == most:
        return most
    key = "batch", name, *((path, items[path].shape) for path in most)
    chosen: _Numbers = player.find_once(key, lambda: _choose(player, inputs, name, fewest, most))
    return chosen


def _choose(player: Replayer, inputs: _Inputs, name: Any, fewest: Any, most: Any) -> Any:
    """The class has been seen with both ranks. Usually only one reading works, or both agree."""
    sample, readings = with_examples(inputs, player.recipe.example), []
    # Equal samples would hide a sum or a mean over them.
    for numbers in (running.moved(sample), sample):
        for shapes in (fewest, most):
            with contextlib.suppress(Exception):
                outcome = _in_a_loop(player, numbers, shapes, name)
                readings.append((shapes, _numbers_in(outcome.made.get(name))))
        if readings:
            break
    if len(readings) < 2:
        return readings[0][0] if readings else fewest
    ((_, one), (_, other)), agrees = readings, Comparison(digits=0.5).agrees
    with contextlib.suppress(ValueError, KeyError):
        if all(agrees(x, np.broadcast_to(one[at], np.shape(x))) for at, x in other.items()):
            return fewest
    site, path = attribute(player.cls, name), next(at for at in most if most[at] != fewest.get(at))
    raise StructureError(
        f"{site} is derived from {_label(path)}, whose first axis may be a batch of instances or "
        f"its own, since {player.cls.__name__} has been given both ranks. Use a subclass for "
        f"one of the two, or pass dynamic={site!r} to register_model."
    )


def _columns(
    cls: type, inputs: _Inputs, shapes: _Numbers, broadcast: Callable[..., Any]
) -> tuple[Any, list[Any]]:
    """The batch's shape, and each input that has a part in it, broadcast to that."""
    try:
        batch = jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        found = ", ".join(f"{_label(path)} has {shape}" for path, shape in shapes.items())
        raise StructureError(
            f"{cls.__name__} has derived attributes, so extra axes of its arguments are taken for "
            f"a batch, but they do not fit together: {found}. Give them the same leading axes."
        ) from None
    items = items_in(inputs)
    own = {path: items[path].shape[len(shape) :] for path, shape in shapes.items()}
    return batch, [broadcast(items[at], batch + own[at]) for at in shapes]


def _for_row(player: Replayer, inputs: _Inputs, shapes: _Numbers, name: Any, row: Any) -> Run:
    return _for_one(player, with_items(inputs, dict(zip(shapes, row, strict=True))), name)


def _not_stackable(cls: type, name: Any) -> LeafError:
    return LeafError(
        f"{attribute(cls, name)} is derived, and differs among the samples of this batch in more "
        "than its numbers. Read it from one sample, as sapwood.unstack gives them, or under vmap."
    )


def _in_a_loop(player: Replayer, inputs: _Inputs, shapes: _Numbers, name: Any) -> Run:
    """For a batch on the host, which keeps its float64 and may have settings that differ."""
    if not shapes:
        return player.run(inputs, is_checked=True)
    broadcast, recipe = functools.partial(np.broadcast_to, subok=True), player.recipe
    batch, columns = _columns(player.cls, inputs, shapes, broadcast)
    size = math.prod(batch)
    columns = [x.reshape(size, *x.shape[len(batch) :]) for x in columns]
    if not size:  # One made-up sample shows the forms.
        types = (jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype) for x in columns)
        columns = list(map(_stand_in, types, map(recipe.example.get, shapes)))
    samples = zip(*columns, strict=True)
    rows = sandbox.sealed(lambda: [_for_row(player, inputs, shapes, name, row) for row in samples])
    first, stacked = rows[0], {}
    for each, form in first.made.items():
        values = [row.made.get(each, ABSENT) for row in rows]
        if all(isinstance(x, float) for x in values):
            stacked[each] = np.stack(values)[:size].reshape(batch)
        elif not _is_all_numbers(form):
            unlike = (differing(first, row, [each], {}) for row in rows)
            if each not in recipe.moving or not any(unlike):
                stacked[each] = form
        elif all(have_one_form(form, x) for x in values):
            found = list(map(_numbers_in, values))
            arrays = (np.stack([x[at] for x in found])[:size] for at in found[0])
            stacked[each] = _with_numbers(form, (x.reshape(batch + x.shape[1:]) for x in arrays))
    if name not in stacked and any(name in row.made for row in rows):
        raise _not_stackable(player.cls, name)
    return Run(first.scratch, stacked)


def _under_vmap(player: Replayer, inputs: _Inputs, shapes: _Numbers, name: Any) -> Run:
    batch, columns = _columns(player.cls, inputs, shapes, jnp.broadcast_to)
    scratches, forms = [], {}

    def one_sample(row: list[Any]) -> dict[Any, Any]:
        """Only the numbers may leave `vmap`, so all else is kept without its tracers."""
        (scratch, made, *_), numbers = _for_row(player, inputs, shapes, name, row), {}
        for each, value in made.items():
            if _is_all_numbers(value):
                numbers[each] = list(_numbers_in(value).values())
                forms[each] = _with_numbers(value, itertools.repeat(0.0))
            elif each not in player.recipe.moving:
                forms[each] = value
            elif each == name:
                raise _not_stackable(player.cls, name)
        for each in introspection.stored_attributes(scratch):
            introspection.remove(scratch, each)
        scratches.append(scratch)
        return numbers

    all_samples = one_sample
    for _ in batch:  # Merging the axes into one would fail if a later one is sharded.
        all_samples = jax.vmap(all_samples)
    results = all_samples(columns)
    stacked = {each: _with_numbers(forms[each], arrays) for each, arrays in results.items()}
    return Run(scratches[0], forms | stacked)
