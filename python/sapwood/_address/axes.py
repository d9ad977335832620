"""`vmap`: turns the axis specs that people type into those that `jax.vmap` takes."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from sapwood import _compat, _steps
from sapwood._address import compare, patterns
from sapwood._address.parts import Part
from sapwood._backend import classes, values
from sapwood._errors import LeafError, StructureError, brief, listing, type_name
from sapwood._steps import Step


def argument_parts(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Part]:
    """The arguments of a call, each as the root of paths that start with its name."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"args[{index}]" for index in range(len(names), len(args))]
    named = [*zip(names, args, strict=False), *kwargs.items()]
    return [Part(value, Step(name, name)) for name, value in named]


class _Axes:
    """The axis of each leaf, as one spec gives it. Leaves that it leaves out are not mapped."""

    def __init__(self, option: str) -> None:
        self.option = option
        self.of: dict[Part, Any] = {}

    def mismatch(self, part: Part, spec: Any) -> StructureError:
        given = f"a {type_name(spec)}" + (f" of {len(spec)}" if isinstance(spec, Sequence) else "")
        if part.inner is None:
            found, fix = compare.show(part.value), "an int or None"
            if values.Newcomers.can_register(type(part.value)):
                fix += f", or pass {type_name(part.value)} to register_model"
        else:
            found = f"a {type_name(part.value)} of {len(part.children)}"
            fix = "an int, None, a dict of paths, or a value of the same structure"
        return StructureError(
            f"{self.option} has {given} for {part.label}, which is {found}. Give {fix}."
        )

    def apply(self, spec: Any, part: Part) -> None:
        if spec is None or not (_compat.is_node(spec) or isinstance(spec, Mapping)):
            if isinstance(spec, str | float | bool) or values.is_array(spec):
                raise StructureError(
                    f"{self.option} has {brief(spec)} for {part.label}. An axis is an int or None."
                )
            axis = int(spec) if isinstance(spec, np.integer) else spec
            self.of.update(dict.fromkeys(part.leaves(), axis))
        elif part.inner is None:
            raise self.mismatch(part, spec)
        elif isinstance(spec, Mapping) and not (part.is_ours and type(spec) is type(part.value)):
            for key, inner_spec in spec.items():
                exact = part.named(_steps.step(key).name)
                is_child = exact is not None and not exact.is_static
                for found in [exact] if exact and is_child else patterns.find_traced(part, key):
                    self.apply(inner_spec, found)
        else:
            for inner_spec, child in zip(self.entries(spec, part), part.children, strict=True):
                self.apply(inner_spec, child)

    def entries(self, spec: Any, part: Part) -> Sequence[Any]:
        """What a spec of the part's own structure gives for each child."""
        found: Sequence[Any] | None = None
        if type(spec) is type(part.value) and part.is_ours:
            # By name: in `Model(a=0, b=None)` the axes look like static values.
            stored, rows = (
                classes.stored_attributes(spec),
                zip(part.aux.layout.names, part.inner or (), strict=True),
            )
            found = [stored[name] for name, each in rows if not each.is_static and name in stored]
        elif type(spec) is type(part.value):
            found = [child.value for child in Part(spec).children]
        elif isinstance(spec, tuple | list) and isinstance(part.value, tuple | list):
            found = spec
        if found is None or len(found) != len(part.children):
            raise self.mismatch(part, spec)
        return found

    def apply_to_arguments(self, spec: Any, arguments: list[Part]) -> None:
        if isinstance(spec, tuple | list):
            if len(spec) != len(arguments):
                raise StructureError(
                    f"in_axes has {len(spec)} entries, but the call has {len(arguments)} "
                    f"positional arguments ({listing(part.path for part in arguments)}). Give one "
                    "for each; keyword arguments are always mapped over axis 0."
                )
            for inner_spec, part in zip(spec, arguments, strict=True):
                self.apply(inner_spec, part)
        elif len(arguments) == 1 or not _compat.is_node(spec) or spec is None:
            for part in arguments:
                self.apply(spec, part)
        else:
            raise StructureError(
                f"in_axes is one {type_name(spec)}, but the call has {len(arguments)} positional "
                f"arguments ({listing(part.path for part in arguments)}). Give a list with one "
                "entry for each."
            )

    def prefix(self, part: Part) -> Any:
        """The shortest spec, so that JAX sees whole any node that it treats specially."""
        if part.inner is None:
            return self.of.get(part)
        specs = list(map(self.prefix, part.children))
        first = specs[0] if specs else None
        if all(spec is first for spec in specs) and (first is None or type(first) is int):
            return first
        return part.with_children(specs)

    def check_sizes(self, axis_size: int | None) -> None:
        """Raise what is wrong with the mapped leaves, if anything is."""
        by_size: dict[Any, list[str]] = {} if axis_size is None else {axis_size: ["axis_size"]}
        for leaf, axis in self.of.items():
            if type(axis) is not int:
                continue
            if compare.abstract(leaf.value) is None:
                raise LeafError(
                    f"Cannot map over {leaf.label}: it is a {type_name(leaf.value)}, not an array. "
                    "Give it the axis None, or pass its class to register_model."
                ) from None
            shape = np.shape(leaf.value)
            if not -len(shape) <= axis < len(shape):
                raise StructureError(
                    f"Cannot map over axis {axis} of {leaf.label}, whose shape is {shape}. Give it "
                    "the axis None, or name only the batched parts, as in {'lens.mass': 0}."
                ) from None
            by_size.setdefault(shape[axis], []).append(f"{leaf.label} (axis {axis})")
        if not by_size:
            raise StructureError("in_axes maps no leaf. Map one, or give axis_size.") from None
        if len(by_size) > 1:
            rows = [f"\n  size {size}: {listing(where, 3)}" for size, where in by_size.items()]
            raise StructureError(f"The mapped axes differ in size:{''.join(rows[:6])}") from None


def _is_one_axis(spec: object) -> bool:
    return spec is None or not (
        _compat.is_node(spec) or isinstance(spec, str | float | bool | Mapping | np.integer)
    )


def vmap(
    fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, *more: Any, **options: Any
) -> Callable[..., Any]:
    """`jax.vmap`, with forgiving axis specs and short errors.

    Lists and tuples are interchangeable. A dict of patterns names the mapped parts of an argument
    or of the result, and leaves the rest unmapped. Other arguments are those of `jax.vmap`.
    """
    jax.vmap(fn, 0, 0, *more, **options)  # so that a wrong option is refused here
    axis_size = more[1] if len(more) > 1 else options.get("axis_size")
    as_given = _is_one_axis(out_axes)

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        arguments = argument_parts(fn, args, kwargs)
        positional, inputs = arguments[: len(args)], _Axes("in_axes")
        inputs.apply_to_arguments(in_axes, positional)
        for part in arguments[len(args) :]:
            inputs.apply(0, part)
        # The result's structure is known only once `fn` has run, which is when JAX reads this.
        late_out_axes: list[Any] = []
        stage = "inputs"

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal stage
            stage = "function"
            result = fn(*args, **kwargs)
            if not as_given:
                outputs, root = _Axes("out_axes"), Part(result, Step("result", "result"))
                outputs.apply(out_axes, root)
                late_out_axes.append(outputs.prefix(root))
            stage = "outputs"
            return result if as_given else [result]

        prefixes = tuple(map(inputs.prefix, positional))
        spec = out_axes if as_given else late_out_axes
        try:
            result = jax.vmap(run, prefixes, spec, *more, **options)(*args, **kwargs)
        except (TypeError, ValueError) as error:
            if stage == "inputs":
                inputs.check_sizes(axis_size)
            if stage == "outputs" and str(error).startswith("at vmap out_axes"):
                text = str(error).replace(
                    "at vmap out_axes" + ("" if as_given else "[0]"), "At result", 1
                )
                raise StructureError(f"{text}. Give it an axis in out_axes.") from None
            raise
        return result if as_given else result[0]

    return mapped
