"""Spares the samples of a search, which a fitting library builds anew at each step.

A sample's attributes are right as they are, and a search must be neither slowed nor refused. So a
sample may keep, as leaves, what only the host could derive or what nothing could. Such a leaf
follows nothing, and so the instance is refused when it is to be changed or differentiated.
"""

import contextvars
import functools
import weakref
from collections.abc import Callable
from typing import Any

from sapwood import _compat
from sapwood._replay import keeping, recipes, running, tracing
from sapwood._replay.replayer import Replayer
from sapwood._rules import classes, introspection

_undecided: contextvars.ContextVar[dict[int, object] | None] = contextvars.ContextVar(
    "undecided", default=None
)
"""The samples of the running step, by id, whose classes may need sparing. It is None elsewhere."""

_building_traces: weakref.WeakSet[Any] = weakref.WeakSet()
"""A constructor has run under each of these transforms, so its slopes are in the sample."""


def as_step(evaluate: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the function with which a search builds one sample and computes its likelihood."""

    @functools.wraps(evaluate)
    def step(*args: Any, **kwargs: Any) -> Any:
        token = _undecided.set({})
        try:
            return evaluate(*args, **kwargs)
        finally:
            _undecided.reset(token)

    return step


def _keep_all(obj: object) -> None:
    names = classes.rules_of(type(obj)).learnt.intersection(vars(obj))
    keeping.keep(obj, names, keeping.AS_BUILT)


def take(obj: object) -> bool:
    """Deal with a new instance if it is a sample that may need sparing, and say if it is one."""
    if trace := _compat.current_trace():
        _building_traces.add(trace)
    if trace or (undecided := _undecided.get()) is None:
        return False
    is_slow = classes.findings_of(type(obj)).is_slow_to_derive
    if is_slow is None:  # This waits for a flatten, since many searches never make one.
        undecided[id(obj)] = obj
    elif is_slow:
        _keep_all(obj)
    return is_slow is not False


def spare(obj: object) -> bool:
    """Decide for the class of a sample that is being flattened. Say if it now keeps its values."""
    if (_undecided.get() or {}).pop(id(obj), None) is None:
        return False
    recipe, rules = recipes.recipe_for(obj), classes.rules_for(obj)
    derived = {name: value for name, value in vars(obj).items() if name in rules.learnt}
    player = Replayer(type(obj), recipe, derived)
    inputs = recipes.inputs_of(obj, rules, recipe)
    way = tracing.way_for_all_numbers(player, inputs) if derived else None
    is_quick = way and not recipe.optional and way.direct >= derived.keys() & recipe.moving
    is_slow = classes.findings_of(type(obj)).is_slow_to_derive = bool(derived and not is_quick)
    if is_slow:
        _keep_all(obj)
    return is_slow


def _is_moved_alone(value: Any) -> bool:
    is_moved = running.is_tracer(value) and _compat.has_tangent(value)
    return is_moved and _compat.trace_of(value) not in _building_traces


def refuse_slopes(obj: object) -> None:
    """Refuse a rebuilt instance that was spared, if a derivative moves its leaves one by one."""
    if running.holds(introspection.stored_attributes(obj), _is_moved_alone):
        recipes.settle(obj, is_to_change=True)
