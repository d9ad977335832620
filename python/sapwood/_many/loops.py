"""The public `map_parts` and `sum_parts`.

They check their arguments, have the parts sorted into kinds, and see every kind through to a
result. A kind that cannot be traced as one is split, and its pieces join the queue.
"""

import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from sapwood._arguments import as_names
from sapwood._errors import OptionError, PathError, SapwoodWarning, StructureError, brief, type_name
from sapwood._many import kinds, results, tracing
from sapwood._paths import patterns
from sapwood._paths.cursor import Cursor

_Part = TypeVar("_Part")


def map_parts(
    fn: Callable[[_Part], Any],
    parts: Iterable[_Part],
    *,
    vary: str | Iterable[str] = (),
    batch_size: int | None = None,
) -> Any:
    """What `stack([fn(part) for part in parts])` gives, with one trace for each kind of part.

    Parts of one structure, with equal shapes and dtypes, are one kind, and run under one `vmap`.
    Static floats may differ within a kind. As with any JAX transform, `fn` should be pure: its side
    effects happen when it is traced, not once for each part.

    Args:
        fn: Takes one part. Its results must agree in structure and shape.
        parts: Any pytrees, of mixed classes, in any order.
        vary: Patterns, read from each part, for static ints that should not split a kind. They are
            traced inside `fn`.
        batch_size: The most parts to compute at once, to bound memory.

    Examples:
        >>> lines = [{"flux": 1.0, "width": 2.0}, {"flux": 3.0, "width": 4.0}]
        >>> sw.map_parts(lambda line: line["flux"] / line["width"], lines).tolist()
        [0.5, 0.75]
    """
    outcomes = _run(fn, _listed(parts, "map_parts"), vary, batch_size, is_sum=False)
    if not outcomes:
        raise StructureError(
            "map_parts was given no parts, so the shape of its result is unknown. Pass at least "
            "one, or use sum_parts, for which an empty sum is 0."
        )
    return _combine(outcomes, results.stack_leaf)


def sum_parts(
    fn: Callable[[_Part], Any],
    parts: Iterable[_Part],
    *,
    vary: str | Iterable[str] = (),
    batch_size: int | None = None,
) -> Any:
    """The sum of `fn(part)` over the parts, leaf by leaf; 0 if there are none.

    It works as `map_parts` does, and takes the same arguments.

    Examples:
        >>> lines = [{"flux": 1.0, "width": 2.0}, {"flux": 3.0, "width": 4.0}]
        >>> sw.sum_parts(lambda line: line["flux"] / line["width"], lines)
        1.25
    """
    outcomes = _run(fn, _listed(parts, "sum_parts"), vary, batch_size, is_sum=True)
    return _combine(outcomes, results.sum_leaf) if outcomes else 0


def _listed(parts: Iterable[Any], function: str) -> list[Any]:
    if isinstance(parts, Mapping):
        raise StructureError(
            f"{function} was given a {type_name(parts)}, whose items would be its keys. "
            "Pass parts.values()."
        )
    try:
        each_part = iter(parts)
    except TypeError:
        raise StructureError(
            f"{function} was given one {type_name(parts)} as its parts. Pass the function first, "
            "and then a list of parts."
        ) from None
    return list(each_part)


def _checked_batch_size(batch_size: Any) -> int | None:
    if batch_size is None:
        return None
    if isinstance(batch_size, bool) or not hasattr(batch_size, "__index__") or batch_size < 1:
        raise OptionError(
            f"batch_size= was given {brief(batch_size)}. Pass a positive int, or None to compute "
            "all the parts at once."
        )
    return operator.index(batch_size)


def _require_match(pattern: str, examples: Sequence[Any]) -> None:
    tokens = patterns.parse(pattern)
    if not any(patterns.search(Cursor(example), tokens) for example in examples):
        raise PathError(
            f"vary= names a path that no part has. Paths start inside a part: in part 0 "
            f"({type_name(examples[0])}), {patterns.no_match(Cursor(examples[0]), pattern)}"
        )


def _run(
    fn: Callable[[Any], Any], parts: list[Any], vary: Any, batch_size: Any, is_sum: bool
) -> list[results.Outcome]:
    vary, batch_size = as_names(vary, "vary"), _checked_batch_size(batch_size)
    if not parts:
        return []
    pending = _last_first(kinds.sort(parts, range(len(parts)), vary))
    for pattern in vary:
        _require_match(pattern, [parts[kind.members[0]] for kind in reversed(pending)])

    outcomes: list[results.Outcome] = []
    warning = None
    while pending:
        kind = pending.pop()
        outcome: results.Outcome | tracing.Retry
        if len(kind.members) == 1:
            outcome = results.of_one_part(fn(parts[kind.members[0]]), kind.members[0])
        else:
            outcome = tracing.run(fn, kind, batch_size, is_sum)
        if isinstance(outcome, tracing.Retry):
            groups = kinds.grouped(kind.members, outcome.keys)
            pending += _last_first(k for group in groups for k in kinds.sort(parts, group, vary))
            warning = warning or outcome.warning
        else:
            outcomes.append(outcome)
            results.require_alike(outcomes[0], outcome, parts)
    if warning:
        warnings.warn(warning, SapwoodWarning, stacklevel=3)
    return outcomes


def _last_first(some_kinds: Iterable[kinds.Kind]) -> list[kinds.Kind]:
    """Ordered so that popping from the end meets them as the loop would."""
    return sorted(some_kinds, key=lambda kind: kind.members[0], reverse=True)


def _combine(outcomes: Sequence[results.Outcome], combine_leaf: Callable[..., Any]) -> Any:
    form = outcomes[0].form
    return form.rebuild([combine_leaf(outcomes, n) for n in range(len(form.paths))])
