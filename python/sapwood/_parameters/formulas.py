"""Computes the numbers that follow a function of the model, as in `tied={"b": lambda m: 2 * m.a}`.

`Formulas.extended` takes the vector and appends those numbers to it, so that one buffer still holds
everything that `scattering` cuts leaves from. A function always sees one whole model, never a
batch. In it, the numbers that are not computed yet have their starting values.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._batching import rows
from sapwood._errors import LeafError, OptionError, SapwoodError, StructureError, first_line
from sapwood._parameters import pairing, schedule, ties
from sapwood._parameters.choices import Choices
from sapwood._parameters.numbering import Array, LeafType, Numbers
from sapwood._parameters.scattering import Scatterer
from sapwood._paths.cursor import Cursor
from sapwood._paths.rebuilding import Rebuild
from sapwood._rules import leaves
from sapwood._rules.diagnosis import show
from sapwood._rules.leaves import epsilon, is_array, is_numeric
from sapwood._steps import Step


def _fitted(value: Any, follower: Cursor, numbers: Numbers, xp: Any) -> Any:
    """What a function gave for one leaf, as a flat array of real numbers."""
    if leaves.is_array_subclass(value):
        leaves.require_bare(value, f"The value computed for {follower.label}", "a vector")
    array = xp.asarray(value) if is_numeric(value) or isinstance(value, tuple | list) else None
    if array is None or array.dtype.kind in ("OSU" if numbers.is_complex else "OSUc"):
        raise LeafError(
            f"The function for {follower.label} gave {show(value)}. It must return a "
            f"{'number' if numbers.is_complex else 'real number'}, or an array of them."
        )
    if array.shape != numbers.shape:
        if array.shape:
            raise StructureError(
                f"The function for {follower.label} gave the shape {array.shape}. It must return "
                f"the shape {numbers.shape}{' or a scalar' * bool(numbers.shape)}."
            )
        array = xp.broadcast_to(array, numbers.shape)
    return (xp.stack([array.real, array.imag], axis=-1) if numbers.is_complex else array).ravel()


def _result(computed: ties.Computed, model: Any, xp: Any) -> Any:
    follower = computed.follower
    try:
        value = computed.function(model)
    except jax.errors.JAXTypeError as error:
        raise LeafError(
            f"The function for {follower.cursor.label} cannot take tracers ({first_line(error)}). "
            "Write it with jax.numpy, and jnp.where for a branch, or give unravel a NumPy vector."
        ) from error
    except Exception as error:
        error.add_note(f"This is the function that {follower.cursor.label} is tied to.")
        raise
    if follower.cursor in follower.leaves:
        return _fitted(value, follower.cursor, follower.leaves[follower.cursor], xp)
    root = Cursor(list(value) if is_array(value) and value.ndim else value, Step("", "result"))
    offered = [leaf for leaf in root.leaves() if LeafType.of(leaf.value)]
    leaves = pairing.by_name(follower.cursor, follower.leaves, root, offered)
    if leaves is None:
        raise pairing.mismatch(follower, "its function", offered)
    pairs = zip(leaves, follower.leaves.items(), strict=True)
    return xp.concatenate([_fitted(leaf.value, *wanted, xp) for leaf, wanted in pairs])


class Formulas:
    """The functions of one `Parameters`.

    Attributes:
        start: What they give for the starting model, or None if that needs a tracer's value.
        epsilon: The relative precision of the coarsest result.
    """

    def __init__(self, choices: Choices, scatterer: Scatterer, rebuild: Rebuild) -> None:
        self._choices, self._scatterer, self._rebuild = choices, scatterer, rebuild
        self._functions, total = choices.computed, choices.numbering.total
        self._all = list(range(len(self._functions)))
        self._spans = [slice(f.span.start - total, f.span.stop - total) for f in self._functions]
        self._blank = np.ones(choices.source.size - total)
        self._stages: list[list[int]] = []
        self._traced_stages: tuple[list[list[int]], list[int]] | None = None
        self.start: Array | None = None
        self.epsilon = epsilon(float)
        leaves = (cursor.value for cursor in choices.numbering.cursors)
        if not any(isinstance(leaf, _compat.Tracer) for leaf in leaves):
            # A function may have closed over a tracer, which the host cannot read either.
            with contextlib.suppress(jax.errors.TracerArrayConversionError):
                self._try_out()

    def _model(self, vector: Any, values: Any, xp: Any) -> Any:
        extended = np.concatenate([vector, values]) if xp is np else rows.appended(vector, values)
        return self._rebuild(self._scatterer.leaves(extended))

    def _try_out(self) -> None:
        numbering = self._choices.numbering
        vector, _ = numbering.known_values(self._choices.free)
        for function, span in zip(self._functions, self._spans, strict=True):
            self._blank[span], _ = numbering.known_values(function.follower.indices.ravel())
        self._blank[~np.isfinite(self._blank)] = 1.0  # It may be a placeholder, but must move.
        attempt = functools.partial(self._attempt, vector)
        outside_trace = jax.ensure_compile_time_eval if _compat.under_trace() else None
        try:
            with (outside_trace or contextlib.nullcontext)(), np.errstate(all="ignore"):
                self._stages = schedule.by_trial(attempt, self._spans, self._blank)
        except schedule.Cycle as cycle:
            raise self._cycle_error(cycle.args) from None
        except schedule.Failure as failure:
            error, label = failure.__cause__, self._functions[failure.args[0]].follower.cursor.label
            if isinstance(error, SapwoodError):
                raise error from None
            raise OptionError(
                f"The function for {label} fails on the starting model "
                f"({first_line(error) if error else 'its result changes from call to call'}). It "
                "must take the whole model, and return the follower's value."
            ) from error
        self.start = self._blank

    def _attempt(
        self, vector: Array, functions: list[int], values: Array
    ) -> list[schedule.Outcome]:
        model = self._model(vector, values, np)
        outcomes: list[schedule.Outcome] = []
        for function in functions:
            try:
                result = _result(self._functions[function], model, np)
            except jax.errors.TracerArrayConversionError:
                raise
            except Exception as error:
                outcomes.append(error)
                continue
            if jnp.issubdtype(result.dtype, jnp.floating):
                self.epsilon = max(self.epsilon, epsilon(result.dtype))
            outcomes.append(result.astype(float))
        return outcomes

    def _cycle_error(self, cycle: Any, more: str = "") -> StructureError:
        choices = self._choices

        def name(function: ties.Computed) -> str:
            """The path to the next function may lead through any of the copies."""
            is_copy = choices.source[: choices.numbering.total] == function.span.start
            is_copy[function.follower.indices] = False
            copies = choices.numbering.listing(np.flatnonzero(is_copy))
            return function.follower.cursor.label + f" (with {copies})" * bool(copies)

        return ties.cycle_error([name(self._functions[each]) for each in cycle], len(cycle), more)

    def extended(self, vector: Any) -> Any:
        """The vector, with the computed numbers after it. It may have leading axes."""
        if type(vector) is np.ndarray and self.start is not None:
            # Under `jit`, a function that uses jax.numpy gives a tracer even for host numbers.
            try:
                return self._on_host(vector) if vector.ndim == 1 else self._row_by_row(vector)
            except jax.errors.TracerArrayConversionError:
                pass
        on_device: Callable[[Any], Any] = self._on_device
        for _ in vector.shape[:-1]:
            on_device = jax.vmap(on_device)
        return on_device(jnp.asarray(vector, float))

    def _row_by_row(self, vectors: Array) -> Array:
        extended = np.empty((*vectors.shape[:-1], vectors.shape[-1] + self._blank.size))
        for index in np.ndindex(vectors.shape[:-1]):
            extended[index] = self._on_host(vectors[index])
        return extended

    def _on_host(self, vector: Array) -> Array:
        values = self._blank.copy()

        def run(functions: list[int]) -> None:
            model = self._model(vector, values, np)
            for function in functions:
                values[self._spans[function]] = _result(self._functions[function], model, np)

        for stage in self._stages:
            run(stage)
        if len(self._all) == 1:
            return np.concatenate([vector, values])
        # A branch may read what the trials did not see it read. So the results are confirmed on
        # the finished model, and each further round settles at least one more function.
        first = values.copy()
        for _ in self._all:
            before = values.tobytes()
            run(self._all)
            if values.tobytes() == before:
                return np.concatenate([vector, values])
        has_moved = (values != first) | (values != np.frombuffer(before))
        raise self._cycle_error([n for n in self._all if has_moved[self._spans[n]].any()])

    def _on_device(self, vector: Any) -> Any:
        def run(functions: list[int], values: Any) -> Any:
            model = self._model(vector, values, jnp)
            results = [_result(self._functions[function], model, jnp) for function in functions]
            spans = (self._spans[function] for function in functions)
            places = np.concatenate([np.arange(span.start, span.stop) for span in spans])
            new = jnp.concatenate(results).astype(values.dtype)
            # This is `values.at[places].set(new)`, which JAX cannot map over a sharded axis.
            sources = np.arange(new.size, new.size + values.size)
            sources[places] = np.arange(new.size)
            return rows.take(rows.appended(new, values), sources)

        values = jnp.asarray(_compat.fresh_view(self._blank), vector.dtype)
        if self._traced_stages is None:
            self._traced_stages = self._find_traced_stages(rows.appended(vector, values))
        stages, tangled = self._traced_stages
        for stage in stages:
            values = run(stage, values)
        if tangled:
            # Each round settles at least one of these, and a last one confirms them. A cycle in a
            # branch that the trials did not take never settles, and gives NaN.
            before, values = jax.lax.fori_loop(
                0, len(tangled) + 1, lambda _, v: (v[1], run(tangled, v[1])), (values, values)
            )
            is_settled = jnp.array_equal(values, before, equal_nan=True)
            values = jnp.where(is_settled, values, jnp.nan)
        return rows.appended(vector, values)

    def _find_traced_stages(self, extended: Any) -> tuple[list[list[int]], list[int]]:
        """A trace shows every branch, but only which leaves are read, and not which entries."""
        was_tried = self.start is not None
        if was_tried and len(self._all) == 1:
            return [self._all], []
        leaves, rebuilt = self._scatterer.leaves(extended), self._scatterer.rebuilt

        def results(changing: list[Any]) -> list[Any]:
            given = dict(zip(rebuilt, changing, strict=True))
            model = self._rebuild([given.get(index, leaf) for index, leaf in enumerate(leaves)])
            return [_result(function, model, jnp) for function in self._functions]

        jaxpr = jax.make_jaxpr(results)([leaves[index] for index in rebuilt]).jaxpr
        source, numbering = self._choices.source, self._choices.numbering
        function_of = np.full(source.size, -1)
        for position, function in enumerate(self._functions):
            function_of[function.span] = position
        writers = [set(function_of[source[numbering.span(index)]].tolist()) for index in rebuilt]
        reads = [
            set().union(*(writers[each] for each in inputs)) - {position if was_tried else -1}
            for position, inputs in enumerate(_inputs_of_each_output(jaxpr))
        ]
        stages, tangled = schedule.by_reads(reads)
        if tangled and not was_tried:
            hint = (
                " If they read other entries of one array, make the Parameters outside the trace."
            )
            raise self._cycle_error(schedule.cycle_among(tangled, reads).args, hint)
        return stages, tangled


def _inputs_of_each_output(jaxpr: Any) -> list[frozenset[int]]:
    """For each output of a jaxpr, the inputs that it may depend on."""
    read = {id(variable): frozenset([index]) for index, variable in enumerate(jaxpr.invars)}
    nothing: frozenset[int] = frozenset()
    for equation in jaxpr.eqns:
        inputs = nothing.union(*(read.get(id(variable), ()) for variable in equation.invars))
        read.update(dict.fromkeys(map(id, equation.outvars), inputs))
    return [read.get(id(variable), nothing) for variable in jaxpr.outvars]
