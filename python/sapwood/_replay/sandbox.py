"""Keeps a replay from leaving a mark: no output, no used-up random numbers, no file or process.

All that is patched here acts only on the thread that is replaying, and is taken away again when the
last replay ends.
"""

import contextlib
import functools
import logging
import operator
import os
import random
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from sapwood._tables import holding, table_lock

_Value = TypeVar("_Value")

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
_DEEDS = {
    "changes a file": "os.chmod os.link os.mkdir os.remove os.rename os.rmdir os.symlink "
    "os.truncate shutil.rmtree",
    "starts a process": "os.exec os.fork os.forkpty os.posix_spawn os.spawn os.system "
    "subprocess.Popen",
    "opens a connection": "socket.bind socket.connect socket.getaddrinfo socket.gethostbyname "
    "socket.sendto sqlite3.connect",
}
_FORBIDDEN = {event: deed for deed, events in _DEEDS.items() for event in events.split()}
_SEEDED = (
    (np.random, ("default_rng", "seed", "RandomState", "SeedSequence", "PCG64", "MT19937")),
    (random, ("seed", "Random")),
    (jax.random, ("key", "PRNGKey")),
)
_NEVER_STOPPED = frozenset({"jax", "jaxlib", "numpy", "sapwood", *sys.stdlib_module_names})


class Stopped(BaseException):
    """Ends a replay before it does harm. It is no `Exception`, so few constructors catch it."""


class _Thread(threading.local):
    is_sealed = False
    deed: str | None = None
    shifts_seeds = False


_here = _Thread()
_replaying_threads: set[int] = set()


def is_replaying() -> bool:
    return _here.is_sealed


def take_deed() -> str | None:
    """What this thread was last stopped from doing, even if its code has swallowed the stop."""
    deed, _here.deed = _here.deed, None
    return deed


def _is_harmless(event: str, target: object) -> bool:
    """Python and JAX fill caches of their own, and a folder that exists is not made again."""
    if not isinstance(target, str | bytes | os.PathLike):
        return False
    path, jax_cache = os.fsdecode(target), jax.config.jax_compilation_cache_dir
    is_cache = "__pycache__" in path or bool(jax_cache and path.startswith(jax_cache))
    is_there = event == "os.mkdir" and os.path.isdir(path)
    return is_cache or is_there or path in (os.devnull, ":memory:")


def _guard(event: str, args: tuple[Any, ...]) -> None:
    # A number that is tried as an argument must not be opened, and closed, as a file descriptor.
    opens = event == "open" and (args[2] & _WRITING or isinstance(args[0], int))
    deed = "writes a file" if opens else _FORBIDDEN.get(event)
    if deed and _here.is_sealed and not (args and _is_harmless(event, args[0])):
        _here.deed = deed
        raise Stopped(deed)


@functools.cache
def _audit_hook() -> Any:
    """Python cannot remove a hook, and one that is written in Python slows the whole process.

    So this is a partial, whose function is swapped for an idle C function between replays.
    """
    hook = functools.partial(operator.is_)
    sys.addaudithook(hook)
    return hook


class _Muted:
    """Stands for an output stream, and drops what a replay writes."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def write(self, text: str) -> Any:
        return len(text) if _here.is_sealed else self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class _MatchesInReplay(type):
    def __subclasscheck__(cls, _: type) -> bool:
        return is_replaying()


_IGNORE: Any = ("ignore", None, _MatchesInReplay("InReplay", (Warning,), {}), None, 0)
_undo: list[Any] = []


def _patch() -> None:
    _unpatch()  # A Ctrl-C may have left the last replay's patches behind.
    # `catch_warnings` would mute every thread. From Python 3.14 a context may have its own filters.
    filters: Any = getattr(warnings, "_get_filters", lambda: warnings.filters)()
    handle = logging.Logger.handle
    _undo[:] = filters, handle, sys.dont_write_bytecode
    _audit_hook().__setstate__((_guard, (), None, None))
    filters.insert(0, _IGNORE)
    logging.Logger.handle = lambda *args: _here.is_sealed or handle(*args)  # type: ignore[method-assign, assignment]
    sys.stdout, sys.stderr = sys.stdout and _Muted(sys.stdout), sys.stderr and _Muted(sys.stderr)
    sys.dont_write_bytecode = True


def _unpatch() -> None:
    if not _undo:
        return
    filters, logging.Logger.handle, sys.dont_write_bytecode = _undo  # type: ignore[method-assign]
    if type(sys.stdout) is _Muted:
        sys.stdout = sys.stdout.stream
    if type(sys.stderr) is _Muted:
        sys.stderr = sys.stderr.stream
    if _IGNORE in filters:
        filters.remove(_IGNORE)
    _audit_hook().__setstate__((operator.is_, (), None, None))
    _undo.clear()


@holding(table_lock)
def _join() -> None:
    if not _replaying_threads:
        _patch()
    _replaying_threads.add(threading.get_ident())


@holding(table_lock)
def _leave() -> None:
    _replaying_threads.discard(threading.get_ident())
    if not _replaying_threads:
        _unpatch()


def sealed(work: Callable[[], _Value]) -> _Value:
    """Do the work with the thread muted, and stop it short of files, processes and sockets.

    This is no context manager, because a Ctrl-C in one could leave the thread sealed for good.
    """
    if _here.is_sealed:
        return work()
    try:
        _join()
        _here.is_sealed = True
        return work()
    finally:
        _here.is_sealed = False
        _leave()


class KeptRandomState:
    """This context puts back the global generators' state, and notes whether it was used."""

    was_used = False

    def __enter__(self) -> "KeptRandomState":
        self._python, self._numpy = random.getstate(), np.random.get_state(legacy=False)
        return self

    def __exit__(self, *_: object) -> None:
        # A state that is as it was is left alone, since another thread may be about to draw.
        if random.getstate() != self._python:
            random.setstate(self._python)
            self.was_used = True
        if _state_key(np.random.get_state(legacy=False)) != _state_key(self._numpy):
            np.random.set_state(self._numpy)
            self.was_used = True


def _state_key(state: Any) -> Any:
    if isinstance(state, dict):
        return [_state_key(item) for item in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


class _ShiftsSeeds:
    """Stands for a function or a class that takes a seed, and gives it another."""

    def __init__(self, seeded: Any) -> None:
        self.seeded = seeded

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def shifted(value: Any) -> Any:
            is_seed = _here.shifts_seeds and isinstance(value, int | np.integer)
            return value ^ 1 if is_seed else value

        if "seed" in kwargs:
            kwargs["seed"] = shifted(kwargs["seed"])
        return self.seeded(*map(shifted, args[:1]), *args[1:], **kwargs)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self.seeded)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.seeded, name)


@contextlib.contextmanager
def other_draws(scopes: list[dict[str, Any]]) -> Iterator[None]:
    """Make every generator give other numbers. `scopes` may have imported the seeding functions."""
    seeded = {id(getattr(module, name)) for module, names in _SEEDED for name in names}
    scopes = [*(vars(module) for module, _ in _SEEDED), *scopes]
    places = [
        (scope, name, value)
        for scope in scopes
        for name, value in list(scope.items())
        if id(value) in seeded and type(value) is not _ShiftsSeeds
    ]
    with KeptRandomState():
        random.seed(random.random())
        np.random.seed(np.random.randint(2**31))
        try:
            _here.shifts_seeds = True
            for scope, name, value in places:
                scope[name] = _ShiftsSeeds(value)
            yield
        finally:
            for scope, name, value in places:
                scope[name] = value
            _here.shifts_seeds = False


@contextlib.contextmanager
def at_most(lines: int) -> Iterator[None]:
    """Stop after so many lines of Python. A far-fetched argument may send a loop on for ever.

    Only a trace function can stop a loop on any thread, and at the same point in every run.
    """
    earlier = sys.gettrace()

    def count(frame: types.FrameType, *_: object) -> Callable[..., Any] | None:
        nonlocal lines
        # Libraries are not counted, since they could not be stopped safely halfway.
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _NEVER_STOPPED:
            return None
        lines -= 1
        if lines < 0:
            raise Stopped("runs for too long")
        return count

    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(earlier)
