"""Brings up to date what a constructor makes of a setting, when `update` changes that setting.

Such an attribute, as `self.size = 2 * order + 1`, follows no leaf, so it is not derived. The same
goes for one that follows only the length of an array, or the class of a part.
"""

from collections.abc import Collection
from typing import Any

from sapwood import _compat
from sapwood._replay import arguments, recipes, replayer
from sapwood._replay.comparing import ABSENT, Comparison
from sapwood._rules import classes, introspection, leaves


def _is_of_another_form(old: Any, new: Any) -> bool:
    if leaves.is_array(old) and leaves.is_array(new):  # Further axes are those of a batch.
        return bool(old.shape != new.shape[max(new.ndim - old.ndim, 0) :])
    if leaves.is_inexact(old) and leaves.is_numeric(new):
        return False
    return (
        not replayer.have_one_form(old, new)
        if leaves.is_inexact(new) is leaves.is_inexact(old) and not isinstance(old, int)
        else old is not new
    )


def follow(old: Any, new: Any, changed: Collection[Any], replaced: Collection[Any]) -> None:
    """`new` is a rebuild of `old`, with changes in or below some attributes.

    What is no longer as the constructor made it, or has been `replaced` too, is a value of its own.
    """
    cls, (before, after) = type(old), map(introspection.stored_attributes, (old, new))
    only_moves = all(type(before.get(name)) is type(after.get(name)) is float for name in changed)
    if only_moves and not recipes.is_built_per_sample(cls):
        return
    recipe = recipes.settle(old, is_to_change=True)
    if not recipe.unexplained and not classes.rules_of(cls).derived:
        return
    inputs = [name for name in recipe.arguments.attributes if name in changed and name in after]
    if not any(_is_of_another_form(before[name], after[name]) for name in inputs):
        return
    with _compat.outside_any_trace():
        values = (replayer.with_examples(each, recipe.example) for each in (before, after))
        runs = [arguments.try_run(cls, recipe.arguments.values(each)) for each in values]
    if any(each.error for each in runs):
        return
    agrees = Comparison((runs[0].scratch, runs[1].scratch), digits=2 / 3).agrees
    for name in recipe.unexplained - recipe.random - {*replaced}:
        was, is_now = (each.made.get(name, ABSENT) for each in runs)
        noise = recipe.noise.get(name, ())
        if (
            name in after
            and is_now is not ABSENT
            and not agrees(was, is_now, noise)
            and agrees(after[name], was, noise)
        ):
            introspection.store(new, name, is_now)
    # Under the new settings more may follow the numbers, and must then be left to the next read.
    new_recipe = recipes.settle(new, is_to_change=True)
    for name in (classes.rules_for(new).derived & after.keys()) - {*replaced}:
        introspection.remove(new, name)
    recipes.note_new_ranks(new, new_recipe)
