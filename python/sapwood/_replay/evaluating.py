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
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._errors import LeafError, SapwoodError, StructureError, first_line, listing
from sapwood._replay import arguments, host, running, sandbox
from sapwood._replay.comparing import ABSENT, Comparison
from sapwood._replay.running import Path, Run
from sapwood._replay.study import Recipe
from sapwood._rules import classes, introspection, leaves, static_keys
from sapwood._rules.wording import show
from sapwood._steps import attribute

_ANY_SIZE = 3


def like_example(number: Any, example: Any) -> Any:
    """The number as a JAX array or on the host, as the constructor has been given it before."""
    if isinstance(example, jax.Array):
        return jax.numpy.asarray(number) if isinstance(number, np.ndarray | np.generic) else number
    is_convertible = (
        example is not None and leaves.is_array(number) and not running.is_tracer(number)
    )
    return np.asarray(number)[()] if is_convertible and isinstance(number, jax.Array) else number


def stand_in(typed: Any, example: Any) -> Any:
    """A value of this shape and dtype, made of the example's numbers if there is one."""
    # A symbolic size, as in an export, may be any.
    shape = [size if isinstance(size, int) else _ANY_SIZE for size in typed.shape]
    typed = jax.ShapeDtypeStruct(tuple(shape), typed.dtype)
    if jax.numpy.issubdtype(typed.dtype, jax.dtypes.prng_key):
        return (
            jax.random.split(jax.random.key(0), typed.shape) if typed.shape else jax.random.key(0)
        )
    numbers = np.resize(np.linspace(0.7, 0.9, 5) if example is None else example, typed.shape)
    if not leaves.has_inexact_dtype(typed):
        numbers = np.ceil(numbers.real).astype(typed.dtype)
    elif typed.dtype.kind == "c":
        numbers = numbers.astype(complex)
    # Without an example, all that is known is that the constructor has been given a tracer.
    is_jax = isinstance(example, jax.Array) or (example is None and typed.shape)
    return jax.numpy.asarray(numbers, typed.dtype) if is_jax else numbers[()]


def with_examples(values: Mapping[Any, Any], example: Mapping[Path, Any]) -> dict[Any, Any]:
    """The values, with numbers in the place of tracers."""

    def concrete(value: Any, path: Path) -> Any:
        is_abstract = running.is_tracer(value) or leaves.is_abstract(value)
        return stand_in(value, example.get(path)) if is_abstract else value

    return running.mapped(dict(values), concrete)  # type: ignore[no-any-return]


def skeleton_of(value: Any) -> Any:
    """The value without its numbers. A whole number counts as one only if it stands alone."""
    return running.with_items(value, {path: np.shape(x) for path, x in numbers_in(value).items()})


def numbers_in(value: Any) -> dict[Path, Any]:
    items = running.items_in(value).items()
    return {
        path: item
        for path, item in items
        if leaves.is_numeric(item) and (not path or not isinstance(item, int))
        if getattr(item, "dtype", None) is None or getattr(item.dtype, "kind", "O") not in "OSUMm"
    }


def is_all_numbers(value: Any) -> bool:
    """Whether the value is numbers and settings, so that other numbers could be put in it."""
    items = running.items_in(value).values()
    return all(map(leaves.is_plain_data, items)) and bool(numbers_in(value))


def have_one_form(first: Any, second: Any) -> bool:
    is_there = first is not ABSENT and second is not ABSENT
    return is_there and Comparison().agrees(skeleton_of(first), skeleton_of(second))


class Replayer:
    """`names` are the derived attributes, and an `inputs` has the attributes that are arguments."""

    def __init__(self, cls: type, recipe: Recipe, names: Collection[Any]) -> None:
        self.cls, self.recipe, self.names = cls, recipe, names

    def run(self, inputs: Mapping[Any, Any]) -> Run:
        draws = classes.findings_of(self.cls).draws
        with sandbox.KeptRandomState() if draws else contextlib.nullcontext():
            values = self.recipe.arguments.values(inputs)
            return running.run(self.cls, values, copies_parts=self.recipe.edits_parts)

    def derived(self, outcome: Run) -> dict[Any, Any]:
        return {name: value for name, value in outcome.made.items() if name in self.names}

    def run_checked(self, inputs: Mapping[Any, Any]) -> Run:
        """Raise what the constructor raises, and refuse numbers that it would convert."""
        outcome, name = self.run(inputs), self.cls.__name__
        if isinstance(outcome.error, sandbox.Stopped):
            raise LeafError(
                f"With these arguments, {name}'s constructor {outcome.error}, so sapwood will not "
                f"run it again. Name {sorted(map(str, self.names))} in dynamic= or static=."
            )
        if outcome.error:
            outcome.error.add_note(
                f"{name}'s constructor was run again, for its derived attributes."
            )
            raise outcome.error
        for home, given in inputs.items():
            made = outcome.made.get(home, given)
            is_exempt = made is given or self.recipe.edits_parts or home in self.recipe.idle
            if not is_exempt and not arguments.is_stored_as_given(given, made):
                sites = listing(sorted(f"{name}.{each}" for each in self.names))
                raise LeafError(
                    f"{sites} cannot be derived, since {name}'s constructor would change an "
                    f"argument: given {home}={show(given)}, it stores {show(made)}. Give it a "
                    "value that the constructor keeps, or bound it in Parameters."
                )
        return outcome


_MOST_KEPT = 256
_TRACED_DIGITS = 0.4  # Tracers and real numbers must agree to this share of their digits.


class Way(NamedTuple):
    """How the derived attributes are made for tracers of certain types in certain places."""

    direct: frozenset[Any]  # These come out right when the constructor is given the tracers.
    obstacle: str  # This says what keeps the others on the host.


def _kept(ways: dict[Any, Any], key: Any, make: Callable[[], Any]) -> Any:
    if (found := ways.get(key)) is None:
        if len(ways) >= _MOST_KEPT:
            ways.clear()
        found = ways[key] = make()
    return found


def _sample(player: Replayer, inputs: Mapping[Any, Any]) -> tuple[dict[Any, Any], Run]:
    """Real inputs of the same shapes, and their replay."""
    example = player.recipe.example
    sample = with_examples(inputs, example)
    if (outcome := player.run(sample)).error:  # The fixed numbers may not suit the example's.
        numbers = {
            at: x
            for at, x in running.items_in(sample).items()
            if at in example and leaves.is_inexact(x)
        }
        sample = running.with_items(
            sample, {at: stand_in(np.asarray(x), example[at]) for at, x in numbers.items()}
        )
        outcome = player.run_checked(sample)
    return sample, outcome


def _try_tracers(player: Replayer, inputs: Mapping[Any, Any], paths: list[Path]) -> Way:
    """A constructor may also catch a tracer's error, or test a type, and take another branch."""
    sample, real = _sample(player, inputs)
    expected, items, recipe = player.derived(real), running.items_in(sample), player.recipe
    epsilon, obstacles = leaves.epsilon(jax.numpy.result_type(float)), []

    def traced(numbers: list[Any]) -> dict[Any, Any]:
        """The tracers of each attribute that is right in all else."""
        outcome = player.run(running.with_items(sample, dict(zip(paths, numbers, strict=True))))
        if error := outcome.error:
            obstacles.append(f"{running.failing_line(player.cls, error)} ({first_line(error)})")
            return {}
        agrees, found = (
            Comparison((real.scratch, outcome.scratch), _TRACED_DIGITS, epsilon).agrees,
            {},
        )
        for name, made in player.derived(outcome).items():
            tracers = {at: x for at, x in running.items_in(made).items() if running.is_tracer(x)}
            # A value that may follow the numbers, and is no tracer, was decided without them.
            is_guessed = (
                name in recipe.moving
                and leaves.is_plain_data(made)
                and not tracers
                and _has_inputs(player, name, paths)
            )
            if not is_guessed and agrees(
                expected.get(name, ABSENT), made, recipe.noise.get(name, ())
            ):
                places[name], found[name] = list(tracers), list(tracers.values())
        return found

    places: dict[Any, list[Path]] = {}
    try:
        with np.errstate(over="ignore"):
            results = jax.jit(traced)([items[path] for path in paths])
    except Exception as error:
        return Way(frozenset(), first_line(error))
    agrees = Comparison(digits=_TRACED_DIGITS, epsilon=epsilon).agrees
    direct = frozenset(
        name
        for name, numbers in results.items()
        if agrees(list(map(running.items_in(expected[name]).get, places[name])), numbers)
    )
    return Way(direct, "".join(obstacles) or "it makes something else of a tracer than of a number")


def _has_inputs(player: Replayer, name: Any, paths: list[Path]) -> bool:
    movers = player.recipe.follows.get(name)
    return not movers or any(len(path) == 1 and path[0] in movers for path in paths)


def way_for(player: Replayer, inputs: Mapping[Any, Any], traced: Mapping[Path, Any]) -> Way:
    """`traced` has the numbers that are, or would be, tracers."""
    key = (
        frozenset(player.names),
        *((path, np.shape(x), getattr(x, "dtype", None)) for path, x in traced.items()),
    )

    def find() -> Way:
        with _compat.outside_any_trace():
            return _try_tracers(player, inputs, list(traced))

    return _kept(player.recipe.ways, key, find)  # type: ignore[no-any-return]


def way_for_all_numbers(player: Replayer, inputs: Mapping[Any, Any]) -> Way | None:
    """The way if all floats are traced, or None if the constructor rejects these inputs."""
    numbers = {at: x for at, x in running.items_in(dict(inputs)).items() if leaves.is_inexact(x)}
    with contextlib.suppress(Exception):
        return way_for(player, inputs, numbers)
    return None


class _Hole:
    """This class stands where a tracer was, in inputs that must outlive the trace."""


def _callback(
    player: Replayer, inputs: Any, traced: Mapping[Path, Any], forms: Mapping[Any, Any]
) -> Any:
    """A traceable function from the tracers to the numbers in these attributes."""
    are_complex = {path: np.issubdtype(x.dtype, np.complexfloating) for path, x in traced.items()}
    example, cls = player.recipe.example, player.cls

    def on_host(operands: list[Any]) -> list[Any]:
        remaining = iter(operands)
        numbers = {
            at: next(remaining) + 1j * next(remaining) if is_complex else next(remaining)
            for at, is_complex in are_complex.items()
        }
        numbers = {at: like_example(x[()], example.get(at)) for at, x in numbers.items()}
        made = player.run_checked(running.with_items(inputs, numbers)).made
        for name, form in forms.items():
            if not (
                isinstance(form, float) and isinstance(made.get(name), float)
            ) and not have_one_form(made.get(name, ABSENT), form):
                raise _irregular(cls, name, "its constructor runs on the host")
        return [
            np.asarray(x, float if leaves.is_inexact(like) and isinstance(x, int) else None)
            for name, form in forms.items()
            for x, like in zip(
                numbers_in(made[name]).values(), numbers_in(form).values(), strict=True
            )
        ]

    types = [jax.typeof(x) for form in forms.values() for x in numbers_in(form).values()]
    size = sum(math.prod(x.shape) for x in traced.values())
    return host.traceable(
        on_host, size, [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types]
    )


def _irregular(cls: type, name: Any, obstacle: str) -> LeafError:
    site = attribute(cls, name)
    return LeafError(
        f"{site} is derived, and is no number or array of a fixed shape, so a transform cannot get "
        f"it from a constructor that takes no tracers: {obstacle}. Write that with jax.numpy, fix "
        "the arguments that it follows, or fit on the host with Parameters.unravel of a NumPy "
        f"vector. If it may keep its present value, pass static={site!r} to register_model, or "
        f"dynamic={site!r} if it holds arrays."
    )


def _through_host(
    player: Replayer, inputs: Mapping[Any, Any], traced: Mapping[Path, Any], forms: dict[Any, Any]
) -> dict[Any, Any]:
    """`forms` has a sample of each attribute, whose numbers are replaced by the callback's."""
    # A float may be the int 0 on the branch that the sample took.
    floats = player.recipe.sometimes_float
    forms = {n: float(v) if type(v) is int and n in floats else v for n, v in forms.items()}
    fixed = running.with_items(dict(inputs), dict.fromkeys(traced, _Hole))
    make = functools.partial(_callback, player, fixed, traced, forms)
    # Parts whose fixed numbers are equal get the very same function, so `sum_parts` merges them.
    if fixed_key := static_keys.key_if_any(fixed):
        key = fixed_key, *map(jax.typeof, traced.values()), *forms, _compat.X64.value
        call = _kept(player.recipe.ways, key, make)
    else:
        call = make()
    halves = ((x.real, x.imag) if np.iscomplexobj(x) else (x,) for x in traced.values())
    results = iter(call(*itertools.chain.from_iterable(halves)))
    return {
        name: running.with_items(form, {at: next(results) for at in numbers_in(form)})
        for name, form in forms.items()
    }


def _with_tracers(
    player: Replayer, inputs: Mapping[Any, Any], traced: Mapping[Path, Any], name: Any
) -> tuple[Any, dict[Any, Any]]:
    """A scratch instance, and those derived attributes that are made in the same way as `name`."""
    way, recipe = way_for(player, inputs, traced), player.recipe
    if name in way.direct and not (outcome := player.run(inputs)).error:
        made = player.derived(outcome)
        return outcome.scratch, {each: made[each] for each in made if each in way.direct}
    with _compat.outside_any_trace():
        sample, real = _sample(player, inputs)
    # What follows none of the arguments that the sample has replaced is right as it made it.
    own, sampled = running.items_in(dict(inputs)), running.items_in(sample)
    replaced = {path[0] for path in own if sampled.get(path) is not own[path]}
    made = player.derived(real)
    steady = {n: v for n, v in made.items() if replaced.isdisjoint(recipe.may_follow.get(n, ()))}
    if name in steady or (name not in made and name not in recipe.moving):
        return real.scratch, steady
    regular = (each for each in made if each not in steady and each not in recipe.irregular)
    forms = {each: made[each] for each in regular if is_all_numbers(made[each])}
    if name not in forms:
        raise _irregular(player.cls, name, way.obstacle)
    return real.scratch, steady | _through_host(player, inputs, traced, forms)


Derive = Callable[[Mapping[Any, Any]], tuple[Any, dict[Any, Any]]]
"""From the inputs of one sample, to a scratch instance and its derived attributes."""


def _label(path: Path) -> str:
    return ".".join(map(str, path))


def ranks_in(items: Mapping[Path, Any]) -> dict[str, list[int]]:
    """How many axes each number has. The labels are a stored format."""
    return {
        _label(path): [getattr(x, "ndim", 0)] for path, x in items.items() if leaves.is_numeric(x)
    }


def _leading_shapes(
    cls: type, items: Mapping[Path, Any], choose: Callable[..., int]
) -> dict[Path, Any]:
    known, shapes = classes.findings_of(cls).ranks, {}
    for path, item in items.items():
        if rank := getattr(item, "ndim", 0) if leaves.is_array(item) else 0:
            fitting = [each for each in known.get(_label(path), ()) if each <= rank]
            if extra := rank - choose(fitting, default=rank):
                shapes[path] = item.shape[:extra]
    return shapes


def leading_shapes(
    player: Replayer, inputs: Mapping[Any, Any], items: Mapping[Path, Any], name: Any
) -> dict[Path, Any]:
    """The axes of a batch, for each input that has some."""
    fewest, most = (_leading_shapes(player.cls, items, choose) for choose in (max, min))
    if fewest == most:
        return most
    key = "batch", name, *((path, np.shape(items[path])) for path in most)
    if key not in player.recipe.ways:
        with _compat.outside_any_trace():
            player.recipe.ways[key] = _choose(player, inputs, name, fewest, most)
    return player.recipe.ways[key]  # type: ignore[no-any-return]


def _choose(player: Replayer, inputs: Mapping[Any, Any], name: Any, fewest: Any, most: Any) -> Any:
    """The class has been seen with both ranks. Usually only one reading works, or both agree."""
    sample = with_examples(inputs, player.recipe.example)
    readings = []

    def derive(each: Mapping[Any, Any]) -> tuple[Any, dict[Any, Any]]:
        outcome = player.run_checked(each)
        return outcome.scratch, player.derived(outcome)

    # Equal samples would hide a sum or a mean over them.
    for numbers in (running.mapped(sample, running.mover(arguments.NEAR)), sample):
        for shapes in (fewest, most):
            with contextlib.suppress(Exception):
                _, made = (
                    on_host(player, derive, numbers, shapes, name) if shapes else derive(numbers)
                )
                readings.append((shapes, numbers_in(made.get(name))))
        if readings:
            break
    if len(readings) < 2:
        return readings[0][0] if readings else fewest
    (_, one), (_, other) = readings
    with contextlib.suppress(ValueError, KeyError):
        if all(
            Comparison(digits=0.5).agrees(x, np.broadcast_to(one[at], np.shape(x)))
            for at, x in other.items()
        ):
            return fewest
    site, path = attribute(player.cls, name), next(at for at in most if most[at] != fewest.get(at))
    raise StructureError(
        f"{site} is derived from {_label(path)}, whose first axis may be a batch of instances or "
        f"its own, since {player.cls.__name__} has been given both ranks. Use a subclass for "
        f"one of the two, or pass dynamic={site!r} to register_model."
    )


def _flattened(
    cls: type, inputs: Mapping[Any, Any], shapes: Mapping[Path, Any], xp: Any
) -> tuple[Any, list[Any]]:
    """The batch's shape, and each input that has a part in it, with one leading axis."""
    try:
        batch = jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        found = ", ".join(f"{_label(path)} has {shape}" for path, shape in shapes.items())
        raise StructureError(
            f"{cls.__name__} has derived attributes, so extra axes of its arguments are taken for "
            f"a batch, but they do not fit together: {found}. Give them the same leading axes."
        ) from None
    items = running.items_in(dict(inputs))
    own = {path: items[path].shape[len(shape) :] for path, shape in shapes.items()}
    size = math.prod(batch)
    return batch, [
        xp.broadcast_to(
            items[at], batch + own[at], **({"subok": True} if xp is np else {})
        ).reshape(size, *own[at])
        for at in shapes
    ]


def _not_stackable(cls: type, name: Any) -> SapwoodError:
    return LeafError(
        f"{attribute(cls, name)} is derived, and differs among the samples of this batch in more "
        "than its numbers. Read it from one sample, as sapwood.unstack gives them, or under vmap."
    )


def on_host(
    player: Replayer,
    derive: Derive,
    inputs: Mapping[Any, Any],
    shapes: Mapping[Path, Any],
    name: Any,
) -> tuple[Any, dict[Any, Any]]:
    batch, columns = _flattened(player.cls, inputs, shapes, np)
    if not math.prod(batch):
        columns = [
            stand_in(
                jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), player.recipe.example.get(at)
            )
            for at, x in zip(shapes, columns, strict=True)
        ]
    with sandbox.sealed:
        rows = [
            derive(running.with_items(dict(inputs), dict(zip(shapes, row, strict=True))))
            for row in zip(*columns, strict=True)
        ]
    (scratch, first), stacked = rows[0], {}
    for each, value in first.items():
        values = [made.get(each, ABSENT) for _, made in rows]
        if all(isinstance(x, float) for x in values):
            numbers = {(): values}
        elif each not in player.recipe.moving and not is_all_numbers(value):
            numbers = {}
        elif is_all_numbers(value) and all(have_one_form(value, x) for x in values):
            by_path = list(map(numbers_in, values))
            numbers = {at: [x[at] for x in by_path] for at in by_path[0]}
        elif all(
            Comparison((scratch, other)).agrees(value, x)
            for (other, _), x in zip(rows, values, strict=True)
        ):
            numbers = {}
        else:
            continue
        arrays = {at: np.stack(column)[: math.prod(batch)] for at, column in numbers.items()}
        shaped = {at: x.reshape(batch + x.shape[1:]) for at, x in arrays.items()}
        stacked[each] = running.with_items(value, shaped) if shaped else value
    if name not in stacked and any(name in made for _, made in rows):
        raise _not_stackable(player.cls, name)
    return scratch, stacked


def under_vmap(
    player: Replayer,
    derive: Derive,
    inputs: Mapping[Any, Any],
    shapes: Mapping[Path, Any],
    name: Any,
) -> tuple[Any, dict[Any, Any]]:
    batch, columns = _flattened(player.cls, inputs, shapes, jnp)
    forms: dict[Any, Any] = {}
    scratches = []

    def one_sample(row: list[Any]) -> dict[Any, Any]:
        scratch, made = derive(
            running.with_items(dict(inputs), dict(zip(shapes, row, strict=True)))
        )
        numbers = {n: numbers_in(v) for n, v in made.items() if is_all_numbers(v)}
        # Only the numbers may leave `vmap`, so all else is kept without its tracers.
        for each, value in made.items():
            blank = (
                running.with_items(value, dict.fromkeys(numbers[each], 0.0))
                if each in numbers
                else value
            )
            forms[each] = blank if each in numbers or each not in player.recipe.moving else ABSENT
        for each in introspection.stored_attributes(scratch):
            introspection.remove(scratch, each)
        scratches.append(scratch)
        return {each: list(found.values()) for each, found in numbers.items()}

    results = jax.vmap(one_sample)(columns)
    [scratch], made = scratches, forms
    stacked = {each: form for each, form in forms.items() if form is not ABSENT}
    for each, arrays in results.items():
        shaped = (x.reshape(batch + x.shape[1:]) for x in arrays)
        stacked[each] = running.with_items(
            made[each], dict(zip(numbers_in(made[each]), shaped, strict=True))
        )
    if name in made and name not in stacked:
        raise _not_stackable(player.cls, name)
    return scratch, stacked


def for_one(player: Replayer, inputs: Mapping[Any, Any], name: Any) -> tuple[Any, dict[Any, Any]]:
    if not leaves.ATOMS.issuperset(map(type, inputs.values())):
        items, example = running.items_in(dict(inputs)), player.recipe.example
        if traced := {at: x for at, x in items.items() if running.is_tracer(x)}:
            return _with_tracers(player, inputs, traced, name)
        given = {
            at: like_example(x, example.get(at)) for at, x in items.items() if leaves.is_array(x)
        }
        if any(x is not items[at] for at, x in given.items()):
            inputs = running.mapped(dict(inputs), lambda x, at: given.get(at, x), opens_parts=False)
    with _compat.outside_any_trace():
        outcome = player.run_checked(inputs)
    return outcome.scratch, player.derived(outcome)


def for_all(
    player: Replayer, inputs: Mapping[Any, Any], items: Any, name: Any
) -> tuple[Any, dict[Any, Any]]:
    shapes = leading_shapes(player, inputs, items, name)
    if not shapes:
        return for_one(player, inputs, name)
    is_traced = any(map(running.is_tracer, items.values()))
    is_on_device = is_traced or any(isinstance(items[at], jax.Array) for at in shapes)
    with contextlib.nullcontext() if is_traced else _compat.outside_any_trace():
        way = under_vmap if is_on_device else on_host
        return way(player, lambda sample: for_one(player, sample, name), inputs, shapes, name)
