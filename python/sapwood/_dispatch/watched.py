"""The function that JAX really traces for `jit`: the user's, with sapwood looking on.

JAX keys its traces by the function. So every way of calling, packed or not, goes through one
`Watched`, and the user's code is traced exactly as often as `jax.jit` would trace it.
"""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

import jax

from sapwood import _compat
from sapwood._batching import rows
from sapwood._dispatch.arguments import STATIC_OPTIONS, Chooser
from sapwood._explain import entering
from sapwood._paths.cursor import argument_cursors


def name_in_messages(fn: Any) -> str:
    return getattr(fn, "__name__", None) or getattr(
        getattr(fn, "func", None), "__name__", type(fn).__name__
    )


class Watched:
    """Stands for a function, without keeping it alive: it is itself kept for as long as that is."""

    def __init__(self, function: Callable[[], Any], options: Mapping[str, Any]) -> None:
        self._function = function
        self._chooser = Chooser({name: options.get(name) for name in STATIC_OPTIONS})
        self.__name__ = self.__qualname__ = vars(jax.jit(function()))["__name__"]

    @property
    def __wrapped__(self) -> Any:
        """JAX follows this for the signature, and for the file and line in its messages."""
        return self._function()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fn = self._function()
        if jax.config.jax_disable_jit or not _compat.under_trace():
            return fn(*args, **kwargs)  # JAX is debugging, and these are the caller's own objects.
        traced = self._chooser.chosen(fn, args, kwargs).blanked(args, kwargs)
        with rows.standing_for_rows(jax.tree.leaves(traced)):
            return entering.call_watched(
                lambda: fn(*args, **kwargs), argument_cursors(fn, *traced), name_in_messages(fn)
            )

    def __repr__(self) -> str:
        return repr(self._function())


def comes_from_the_function(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is Watched.__call__.__code__ for frame, _ in frames)
