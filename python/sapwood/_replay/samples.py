"""Spares the samples of a search, which a fitting library builds anew at each step.

A sample's attributes are right as they are, and a search must be neither slowed nor refused. So a
sample may keep, as leaves, what only the host could derive or what nothing could. Such a leaf
follows nothing, so `update`, `Parameters` and a derivative refuse the instance.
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
from sapwood._rules.roles import keep_marker

_undecided: contextvars.ContextVar[dict[int, object] | None] = contextvars.ContextVar(
    "undecided", default=None
)
"""The samples of the running step, by id, whose classes may need sparing.

It is None outside a step. It is None in a traced one too, whose constructors must take tracers.
"""

_building_traces: weakref.WeakSet[Any] = weakref.WeakSet()
"""A constructor has run under each of these transforms, so its slopes are in the sample."""


def as_step(evaluate: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the function with which a search builds one sample and computes its likelihood."""

    @functools.wraps(evaluate)
    def step(*args: Any, **kwargs: Any) -> Any:
        token = _undecided.set(None if _compat.under_trace() else {})
        try:
            return evaluate(*args, **kwargs)
        finally:
            _undecided.reset(token)

    return step


def take(obj: object) -> bool:
    """Deal with a new instance if it is a sample that may need sparing, and say if it is one."""
    if (undecided := _undecided.get()) is None:
        if trace := _compat.current_trace():
            _building_traces.add(trace)
        return False
    markers = classes.findings_of(type(obj)).sample_markers
    if markers is None:  # This waits for a flatten, since many searches never make one.
        undecided[id(obj)] = obj
        return True
    vars(obj).update(markers)
    return bool(markers)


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
    names = [] if is_quick else sorted(derived)
    markers = dict.fromkeys(map(keep_marker, names), keeping.AS_BUILT)
    classes.findings_of(type(obj)).sample_markers = markers
    return take(obj)


def _is_moved_alone(value: Any) -> bool:
    is_moved = running.is_tracer(value) and _compat.has_tangent(value)
    return is_moved and _compat.trace_of(value) not in _building_traces


def refuse_slopes(obj: object) -> None:
    """Refuse a rebuilt instance that was spared, if a derivative moves its leaves one by one."""
    if running.holds(introspection.stored_attributes(obj), _is_moved_alone):
        recipes.settle(obj, is_to_change=True)
