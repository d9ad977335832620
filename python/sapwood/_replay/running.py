"""Makes one replay, and the copies and moved numbers that a replay is given."""

import collections
import contextlib
import copy
import itertools
import operator
import random
import traceback
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from sapwood import _compat
from sapwood._errors import first_line
from sapwood._replay import sandbox
from sapwood._rules import classes, contents, introspection, leaves
from sapwood._rules.constructors import constructor_of

Path = tuple[Any, ...]
Change = Callable[[Any, Path], Any]
_Value = TypeVar("_Value")

_MOST_LINES = 200_000
"""A run with far-fetched arguments is stopped after this many lines."""

NEAR = 0.07
"""A number is moved by up to this share of itself, so that it is likely to stay valid."""

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_MUTABLE = (set, bytearray, collections.deque, types.SimpleNamespace, list, dict)
_SHARES = (1.0, 0.31, 0.77, 0.17, 0.59, 0.43, 0.89)

under_construction: set[int] = set()
"""These are the ids of scratch instances. What one of them lacks, it has not yet been given."""


def mapped(
    value: Any,
    change: Change,
    copies: dict[int, Any] | None = None,
    opens_parts: bool = True,
    path: Path = (),
) -> Any:
    """A copy of the containers, parts and nodes in a value, with `change` applied to all the rest.

    Like a rebuild, this leaves out derived attributes. `copies` gains each copy, by the original's
    id, so what is shared stays shared.
    """
    if leaves.is_plain_data(value):
        return change(value, path)
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]

    def below(key: Any, item: Any) -> Any:
        return mapped(item, change, copies, opens_parts, (*path, key))

    if contents.is_plain_tuple(value):
        items = itertools.starmap(below, enumerate(value))
        new = copies[id(value)] = tuple.__new__(type(value), items)
    elif contents.is_container(value):
        new = copies[id(value)] = value.copy()
        for key, item in list(enumerate(value) if type(value) is list else value.items()):
            new[key] = below(key, item)
    elif not opens_parts:
        new = change(value, path)
    elif type(value) in classes.registered:
        new, rules = object.__new__(type(value)), classes.rules_for(value)
        copies[id(value)], children = new, rules.possible_children(value)
        for name, item in introspection.stored_attributes(value).items():
            if name not in rules.derived:
                introspection.store(new, name, below(name, item) if name in children else item)
    elif _compat.is_node(value):
        treedef = _compat.structure(value, is_leaf=lambda each: each is not value)
        new = treedef.unflatten(itertools.starmap(below, enumerate(treedef.flatten_up_to(value))))
    elif classes.is_part(value):
        new = copies[id(value)] = object.__new__(type(value))
        for name, item in introspection.stored_attributes(value).items():
            introspection.store(new, name, below(name, item))
    else:
        new = change(value, path)
    return new


def items_in(value: Any) -> dict[Path, Any]:
    """All that `mapped` would change, by its path. It is that very walk, so the two agree."""
    found: dict[Path, Any] = {}
    mapped(value, lambda item, path: found.setdefault(path, item))
    return found


def with_items(value: Any, items: Mapping[Path, Any]) -> Any:
    return mapped(value, lambda item, path: items.get(path, item))


def holds(value: Any, is_wanted: Callable[[Any], bool]) -> bool:
    return any(map(is_wanted, items_in(value).values()))


def has_floats(value: Any) -> bool:
    return holds(value, leaves.is_inexact)


def is_tracer(value: object) -> bool:
    return isinstance(value, _compat.Tracer)


def is_empty(value: object) -> bool:
    """Whether the value is None or an empty container, which is how a cache starts."""
    return value is None or ((contents.is_container(value) or type(value) is set) and not value)


def own_copy(value: Any, _: Path = ()) -> Any:
    """The value, or a copy if a constructor could edit it."""
    if type(value) in leaves.ATOMS:
        return value
    if isinstance(value, GENERATORS):
        return copy.deepcopy(value)
    is_table = introspection.is_general_library_class(type(value)) and hasattr(
        type(value), "__setitem__"
    )
    if isinstance(value, np.ndarray):
        return value.copy(order="K")
    if isinstance(value, _MUTABLE) or (is_table and hasattr(type(value), "copy")):
        return value.copy() if is_table else copy.copy(value)
    return value


def mover(size: float, moves_ints: bool = False) -> Change:
    """A change that takes a share of up to `size` from each float, and another from the next.

    The shares differ, so that no ratio or difference stays as it was. A zero becomes the share.
    """
    shares = itertools.cycle(_SHARES)

    def move(value: Any, _: Path = ()) -> Any:
        if moves_ints and type(value) is int:
            value = float(value)
        if not leaves.is_inexact(value):
            is_whole = leaves.is_array(value) and getattr(value.dtype, "kind", "O") in "biu"
            return value ^ (np.arange(value.size) == 0).reshape(value.shape) if is_whole else value
        share = size * next(shares)
        if np.ndim(value):
            shape, dtype = value.shape, value.dtype
            each = share * np.resize(_SHARES, shape)
            if len(shape) == 2 and shape[0] == shape[1]:  # A covariance stays symmetric.
                each = (each + each.T) / 2
            if not can_scale(value):
                return value + each.astype(dtype)
            # The `*` of an `np.matrix` is no product of entries.
            multiply: Any = np.multiply if isinstance(value, np.ndarray) else operator.mul
            return multiply(value, (1 - each).astype(dtype))
        return value * (1 - share) if can_scale(value) else value + share

    return move


def can_scale(number: Any) -> bool:
    """Whether to move the number by a factor. No factor moves a zero, but a unit takes no term."""
    return bool(leaves.meaning_of(number) or np.any(number))


def moved(value: Any) -> Any:
    """A copy in which each float is a little different."""
    return mapped(value, mover(NEAR))


def with_other_draws(value: Any, _: Path) -> Any:
    """A generator or a key that gives other numbers. Any other value stays as it is."""
    if isinstance(value, GENERATORS):
        value = own_copy(value)
        value.random()
    elif isinstance(value, jax.Array) and jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.split(value)[0] if not value.ndim else value[::-1]
    elif leaves.is_array(value) and value.dtype == np.uint32 and value.shape == (2,):
        value = value + np.uint32(1)  # `PRNGKey` makes these.
    return value


class Run(NamedTuple):
    """One replay. If it failed, `made` has what was stored until then."""

    scratch: Any
    made: dict[Any, Any]
    given: Mapping[str, Any] = {}  # These are the copies that the constructor got.
    error: BaseException | None = None


def attempt(action: Callable[[], object], is_far_fetched: bool = False) -> BaseException | None:
    """Run users' code in the sandbox, and return what it raises."""
    limit = sandbox.at_most(_MOST_LINES) if is_far_fetched else contextlib.nullcontext()

    def run() -> BaseException | None:
        try:
            with limit:
                action()
        except (Exception, SystemExit, sandbox.Stopped) as error:
            return sandbox.Stopped(deed) if (deed := sandbox.take_deed()) else error
        return sandbox.Stopped(deed) if (deed := sandbox.take_deed()) else None

    return sandbox.sealed(run)


def run(
    cls: Any, values: Mapping[str, Any], copies_parts: bool = True, is_far_fetched: bool = False
) -> Run:
    """Call the constructor with a copy of each parameter's value. The random state is not kept."""
    given = dict(values)
    if not leaves.ATOMS.issuperset(map(type, given.values())):
        given = mapped(given, own_copy, None, copies_parts)
    scratch = object.__new__(cls)

    def construct() -> None:
        args, kwargs = constructor_of(cls).arguments(given)
        cls.__init__(scratch, *args, **kwargs)

    under_construction.add(id(scratch))
    try:
        error = attempt(construct, is_far_fetched)
    finally:
        under_construction.discard(id(scratch))
    return Run(scratch, introspection.stored_attributes(scratch), given, error)


def try_run(cls: type, values: Mapping[str, Any], is_far_fetched: bool = False) -> Run:
    """As `run`, but put the random state back, and note if the constructor has used it."""
    with sandbox.KeptRandomState() as state:
        outcome = run(cls, values, is_far_fetched=is_far_fetched)
    classes.findings_of(cls).draws |= state.was_used
    return outcome


def failure(cls: type, error: BaseException) -> str:
    """The error, with the innermost line of the class's own code through which it passed."""
    files = {method.__code__.co_filename for _, method in introspection.methods_of(cls)}
    if not (steps := traceback.extract_tb(error.__traceback__)):
        return first_line(error)
    step = ([each for each in steps if each.filename in files] or steps)[-1]
    text = f": {step.line}" if step.line else ""
    return f"{step.filename}, line {step.lineno}{text} ({first_line(error)})"
