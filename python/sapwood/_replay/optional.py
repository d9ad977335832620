"""Finds out which optional arguments an instance was given, and which its constructor filled in.

In `Disc(radius, height=None)` the height may be a tenth of the radius. Then it is derived. An
instance that was given a height has a value that the constructor would not have filled in, and
keeps that.
"""

from collections.abc import Mapping
from typing import Any

from sapwood import _compat
from sapwood._errors import listing
from sapwood._replay import arguments, keeping, running
from sapwood._replay.arguments import Arguments
from sapwood._replay.comparing import ABSENT, Comparison
from sapwood._replay.refusals import Problem


def _given(cls: type, homes: Arguments, stored: Mapping[Any, Any], names: list[Any]) -> list[Any]:
    def is_filled_in(left_out: list[Any]) -> bool:
        rest = {name: value for name, value in stored.items() if name not in left_out}
        outcome, agrees = (
            arguments.try_run(cls, homes.values(rest)),
            Comparison(digits=2 / 3).agrees,
        )
        made = {} if outcome.error else outcome.made
        return all(agrees(stored[name], made.get(name, ABSENT)) for name in left_out)

    fillable = [name for name in names if is_filled_in([name])]
    if not is_filled_in(fillable):
        reason = (
            f"{listing(fillable)} can be filled in from each other, and any may have been given"
        )
        raise Problem({name: stored[name] for name in fillable}, reason, can_derive=True).error(cls)
    return [name for name in names if name not in fillable]


def keep_those_given(
    obj: object, homes: Arguments, stored: Mapping[Any, Any], names: list[Any]
) -> bool:
    """`homes` must take all of the names for arguments. The result says whether any is now kept."""
    if running.holds(
        [stored[name] for name in homes.attributes if name in stored], running.is_tracer
    ):
        given = names  # There is no telling, and keeping a value is right either way.
    else:
        with _compat.outside_any_trace():
            given = _given(type(obj), homes, stored, names)
    if given:
        keeping.keep(obj, given)
    return bool(given)
