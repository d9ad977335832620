"""The public `map_parts` and `sum_parts`.

They check their arguments, and choose among three ways to run: the plain loop, a recording of every
part, or one trace for each structure.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from sapwood import _compat
from sapwood._arguments import as_names
from sapwood._errors import OptionError, StructureError, brief, type_name, warn
from sapwood._many.alike import run_alike
from sapwood._many.recording import Recorder
from sapwood._many.results import Results

_Part = TypeVar("_Part")


def map_parts(
    fn: Callable[[_Part], Any],
    parts: Iterable[_Part],
    *,
    alike: bool = False,
    vary: str | Iterable[str] = (),
    batch_size: int | None = None,
) -> Any:
    """What `stack([fn(part) for part in parts])` gives, compiled once for each kind of part.

    `fn` is called on every part, in order. Inside a compiled function, the calls that do the same
    JAX work on different numbers are one kind, and the program holds that work only once.

    Args:
        fn: Takes one part. Its results must agree in structure and shape.
        parts: Any objects, of mixed classes, in any order.
        alike: A promise that `fn` would work under `jax.vmap`. It is then called only once for each
            pytree structure among the parts, on tracers, which is quicker for thousands of parts.
        vary: With `alike`, patterns for static numbers that are to be traced, so that they do not
            make structures differ. They start inside a part. Without `alike`, this has no effect.
        batch_size: The most parts to compute at once, to bound memory.

    Examples:
        >>> lines = [{"flux": 1.0, "width": 2.0}, {"flux": 3.0, "width": 4.0}]
        >>> sw.map_parts(lambda line: line["flux"] / line["width"], lines).tolist()
        [0.5, 0.75]
    """
    results = Results(is_sum=False)
    _run(fn, _iterator(parts, "map_parts"), results, alike, vary, batch_size)
    if not results.part_names:
        raise StructureError(
            "map_parts was given no parts, so the shape of its result is unknown. Pass at least "
            "one, or use sum_parts, for which an empty sum is 0."
        )
    return results.combined()


def sum_parts(
    fn: Callable[[_Part], Any],
    parts: Iterable[_Part],
    *,
    alike: bool = False,
    vary: str | Iterable[str] = (),
    batch_size: int | None = None,
) -> Any:
    """The sum of `fn(part)` over the parts, leaf by leaf; 0 if there are none.

    It works as `map_parts` does, and takes the same arguments. The results' shapes need only
    broadcast together.

    Examples:
        >>> lines = [{"flux": 1.0, "width": 2.0}, {"flux": 3.0, "width": 4.0}]
        >>> sw.sum_parts(lambda line: line["flux"] / line["width"], lines)
        1.25
    """
    results = Results(is_sum=True)
    _run(fn, _iterator(parts, "sum_parts"), results, alike, vary, batch_size)
    return results.combined() if results.part_names else 0


def _iterator(parts: Iterable[Any], function: str) -> Iterator[Any]:
    if isinstance(parts, Mapping):
        raise StructureError(
            f"{function} was given a {type_name(parts)}, whose items would be its keys. "
            "Pass parts.values()."
        )
    try:
        return iter(parts)
    except TypeError:
        raise StructureError(
            f"{function} was given one {type_name(parts)} as its parts. Pass the function first, "
            "and then a list of parts."
        ) from None


def _checked_batch_size(batch_size: Any) -> int | None:
    if batch_size is None:
        return None
    if isinstance(batch_size, bool) or not hasattr(batch_size, "__index__") or batch_size < 1:
        raise OptionError(
            f"batch_size= was given {brief(batch_size)}. Pass a positive int, or None to compute "
            "all the parts at once."
        )
    return operator.index(batch_size)


def _is_staging() -> bool:
    """Whether operations join a program, instead of running at once.

    They run at once under a `grad` or `vmap` with no `jit` around it. There is then nothing to
    compile, and the function may read the values that it computes.
    """
    return _compat.under_trace() and not _compat.is_concrete(jax.lax.iota(np.int32, 1))


def _can_record() -> bool:
    if _compat.LACKING_TO_RECORD:
        warn(f"{_compat.LACKING_TO_RECORD[0]} Until then each part is compiled by itself, slowly.")
    return not _compat.LACKING_TO_RECORD


def _run(
    fn: Callable[[Any], Any],
    parts: Iterator[Any],
    results: Results,
    alike: bool,
    vary: Any,
    batch_size: Any,
) -> None:
    vary, batch_size = as_names(vary, "vary"), _checked_batch_size(batch_size)
    if alike:
        run_alike(fn, [part for _, part in results.numbered(parts)], results, vary, batch_size)
    elif _is_staging() and _can_record():
        Recorder(_compat.current_trace(), results, batch_size).record(fn, parts)
    else:
        for member, part in results.numbered(parts):
            results.add(member, fn(part))
