"""Computes the numbers that follow a function of the model, as in `tied={"b": lambda m: 2 * m.a}`.

`buffer_for` runs each function after those that it reads. On the host trials show that order, and
under a trace the traced program does. A function always sees one whole model, never a batch.
"""

import contextlib
import graphlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._batching import rows
from sapwood._errors import OptionError, SapwoodError, StructureError, first_line
from sapwood._many import programs
from sapwood._parameters import drafts, ties
from sapwood._parameters.drafts import Draft
from sapwood._parameters.layout import Layout
from sapwood._parameters.numbering import Array, indices_in
from sapwood._parameters.values import Values


def buffer_for(values: Values, vector: Any, errors: dict[Any, Exception] | None = None) -> Any:
    """The vector, with the computed and the fixed numbers after it. It may have leading axes.

    If there is a dict for `errors`, a row on the host whose function fails is noted there by its
    index, and gets NaN.
    """
    if not values.layout.spans:
        return values.blank_buffer(vector)
    if type(vector) is np.ndarray and not values.is_traced:
        # Under `jit`, a function that uses jax.numpy gives a tracer even for host numbers.
        with contextlib.suppress(jax.errors.TracerArrayConversionError):
            buffers = values.blank_buffer(vector)
            for index in np.ndindex(vector.shape[:-1]) if vector.ndim > 1 else [()]:
                try:
                    on_host(Draft(values.row(index), buffers[index]))
                except Exception as error:
                    if errors is None or isinstance(error, jax.errors.TracerArrayConversionError):
                        raise
                    errors[index] = error
                    buffers[index][values.layout.size : values.layout.varying] = np.nan
            return buffers
    return values.mapped(_on_device, jnp.asarray(vector, float))


def in_stages(reads: Mapping[int, Iterable[int]]) -> tuple[list[list[int]], list[int]]:
    """Stages of functions that read only earlier stages, and those that wait for a cycle."""
    sorter, stages = graphlib.TopologicalSorter(reads), []
    with contextlib.suppress(graphlib.CycleError):
        sorter.prepare()
    while ready := sorter.get_ready():
        stages.append(sorted(ready))
        sorter.done(*ready)
    return stages, sorted(set(reads).difference(*stages))


def in_order(layout: Layout, reads: Mapping[int, Iterable[int]]) -> list[int]:
    try:
        return list(graphlib.TopologicalSorter(reads).static_order())
    except graphlib.CycleError as error:
        raise _cycle_error(layout, error.args[1][:0:-1]) from None


def _cycle_error(layout: Layout, cycle: list[int]) -> StructureError:
    return ties.cycle_error(lambda function: layout.name_at(layout.spans[function].start), cycle)


def on_host(draft: Draft) -> None:
    """Write what the functions give into the draft."""
    layout = draft.values.layout
    if layout.order is None:
        layout.order = _order_by_trial(draft)
    functions, spans, order = layout.choices.computed, layout.spans, layout.order
    for each in order:
        draft.write(spans[each], functions[each].numbers(draft.model, np))
    # A branch may read what the trials did not see it read. So the results are confirmed on the
    # finished model, and each further round settles at least one more function.
    changed: list[int] = []
    for _ in order if len(order) > 1 else ():
        changed, draft = [], Draft(draft.values, draft.buffer)
        for each in order:
            numbers = np.asarray(functions[each].numbers(draft.model, np), float)
            if numbers.tobytes() != draft.buffer[spans[each]].tobytes():
                draft.write(spans[each], numbers)
                changed.append(each)
        if not changed:
            return
    if changed:
        raise _cycle_error(layout, changed)


def try_out(values: Values) -> Array | None:
    """What the functions give for the start, unless that is traced. It finds their order too."""
    layout = values.layout
    if layout.spans and not values.is_traced:
        followers = [part.indices.ravel() for f in layout.choices.computed for part in f.parts]
        numbers = np.concatenate([layout.free, *followers])
        start, _ = layout.numbering.read_known(values.leaves, numbers)
        buffer = values.blank_buffer(start[: layout.size])
        places = indices_in(layout.spans)
        # A follower's start may be a placeholder, but must be able to move.
        buffer[places] = np.nan_to_num(start[layout.size :], nan=1.0, posinf=1.0, neginf=1.0)
        outside_trace = jax.ensure_compile_time_eval if _compat.under_trace() else None
        # A function may have closed over a tracer, which the host cannot read either.
        with contextlib.suppress(jax.errors.TracerArrayConversionError):
            with (outside_trace or contextlib.nullcontext)():
                layout.order = _order_by_trial(Draft(values, buffer))
            layout.blank = buffer[layout.size : layout.varying].copy()
    return None if layout.spans and layout.order is None else layout.blank


def _differ(outcomes: list[Array | None]) -> bool:
    """A failure after a move proves nothing: a constructor may reject a number that is not read."""
    results = {each.tobytes() for each in outcomes if each is not None}
    return len(results) > (0 if outcomes[0] is None else 1)


def _order_by_trial(draft: Draft) -> list[int]:
    """It leaves the functions' results in the draft."""
    layout = draft.values.layout
    formulas, spans = layout.choices.computed, layout.spans
    computed, order = slice(layout.size, layout.varying), list(range(len(spans)))
    start, size = draft.buffer[computed].copy(), abs(draft.buffer)
    moved = drafts.moves(draft.buffer, size + (size == 0), 1e4 * (1 + size))

    def results_from(first: Array) -> list[Array | None]:
        draft.write(computed, first)
        results = []
        for formula, span in zip(formulas, spans, strict=True):
            results.append(draft.attempt(formula))
            if results[-1] is not None:
                draft.write(span, results[-1])
        return results

    # Ties are usually written in an order that works, and then it is all one what they start from.
    trials = [results_from(first) for first in (start, *(each[computed] for each in moved))]
    draft.write(computed, start)
    if any(_differ(list(outcomes)) for outcomes in zip(*trials, strict=True)):
        for each in order:
            if _differ([draft.attempt(formulas[each]), draft.attempt(formulas[each])]):
                raise _failure(layout, each, "its result changes from call to call")
        reads: dict[int, list[int]] = {each: [] for each in order}
        for writer, found in drafts.readers(draft, formulas, spans, moved, _differ):
            for each in found:
                reads[each].append(writer)
        order = in_order(layout, reads)
    return _run_first_time(draft, order)


def _run_first_time(draft: Draft, pending: list[int]) -> list[int]:
    """A function that fails may need the results of several others, so it is put off."""
    layout, order = draft.values.layout, list[int]()
    while pending:
        errors: dict[int, Exception] = {}
        for each in pending:
            try:
                with np.errstate(all="ignore"):
                    numbers = layout.choices.computed[each].numbers(draft.model, np)
                draft.write(layout.spans[each], numbers)
                order.append(each)
            except Exception as error:
                errors[each] = error
        if len(errors) == len(pending):
            for failure in errors.values():
                if isinstance(failure, SapwoodError | jax.errors.TracerArrayConversionError):
                    raise failure
            each, failure = next(iter(errors.items()))
            raise _failure(layout, each, first_line(failure)) from failure
        pending = list(errors)
    return order


def _failure(layout: Layout, function: int, reason: str) -> OptionError:
    return OptionError(
        f"The function for {layout.choices.computed[function].follower.label} fails on the "
        f"starting model ({reason}). It must take the whole model, and return the follower's value."
    )


def _on_device(values: Values, vector: Any) -> Any:
    layout = values.layout

    def run(functions: list[int], buffer: Any) -> Any:
        model = values.model(buffer)
        results = [layout.choices.computed[each].numbers(model, jnp) for each in functions]
        # This is `buffer.at[places].set(results)`, which JAX cannot map over a sharded axis.
        places, sources = indices_in(layout.spans[n] for n in functions), np.arange(len(buffer))
        sources[places] = len(buffer) + np.arange(places.size)
        new = [result.astype(buffer.dtype) for result in results]
        return rows.take(rows.side_by_side([buffer, *new]), sources)

    buffer = values.blank_buffer(vector)
    if layout.stages is None:
        layout.stages = _stages_by_trace(values, buffer)
    stages, tangled = layout.stages
    for stage in stages:
        buffer = run(stage, buffer)
    if not tangled:
        return buffer
    # Each round settles at least one of these, and a last one confirms them. A cycle in a branch
    # that the trials did not take never settles, and gives NaN.
    before, buffer = jax.lax.fori_loop(
        0, len(tangled) + 1, lambda _, pair: (pair[1], run(tangled, pair[1])), (buffer, buffer)
    )
    is_settled = jnp.array_equal(buffer, before, equal_nan=True)
    is_computed = np.isin(np.arange(len(buffer)), np.arange(layout.size, layout.varying))
    return jnp.where(~is_settled & is_computed, jnp.nan, buffer)


def writers_of(layout: Layout) -> dict[int, set[int]]:
    """For each moving leaf, the functions that compute its numbers; -1 stands for none."""
    function_of = np.full(layout.varying + layout.constants.size, -1)
    for function, span in enumerate(layout.spans):
        function_of[span] = function
    return {index: set(function_of[at].tolist()) for index, (_, at) in layout.moving.items()}


def _stages_by_trace(values: Values, buffer: Any) -> tuple[list[list[int]], list[int]]:
    """A trace shows every branch, but only which leaves are read, and not which entries."""
    layout, was_tried = values.layout, values.layout.order is not None
    if was_tried and len(layout.spans) == 1:
        return [[0]], []
    leaves, moving, writers = values.leaves_from(buffer), list(layout.moving), writers_of(layout)

    def results(changing: list[Any]) -> list[Any]:
        given = dict(zip(moving, changing, strict=True))
        model = layout.rebuild([given.get(*each) for each in enumerate(leaves)])
        return [function.numbers(model, jnp) for function in layout.choices.computed]

    cuts = programs.cut_apart(jax.make_jaxpr(results)([leaves[index] for index in moving]))
    read = {n: [writers[moving[at]] for at in cut.positions] for n, cut in enumerate(cuts)}
    if not was_tried:  # A leaf that one function computes alone leaves no doubt of a cycle.
        in_order(layout, {n: {min(x) for x in of if len(x) == 1} - {-1} for n, of in read.items()})
    return in_stages({n: set().union(*of) - {-1, n if was_tried else -1} for n, of in read.items()})
