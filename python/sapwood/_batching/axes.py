"""`stack`, `unstack` and `vmap`: the public tools for trees whose leaves have a batch axis.

`stack` has a plan check that the trees have one structure while it collects their leaves. NumPy
then stacks the host values, and `rows` the device arrays.

`jax.vmap` wants an axis spec with exactly the structure of the argument. `vmap` first spreads the
spec that a user typed over the argument's leaves, and then rebuilds it in the form that JAX wants.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from sapwood import _compat, _steps
from sapwood._backend import plan_for
from sapwood._batching import rows
from sapwood._errors import LeafError, StructureError, brief, listing, type_name
from sapwood._explain import entering
from sapwood._explain.diff import leaves_by_name, structural_summary
from sapwood._paths import patterns, rebuilding
from sapwood._paths.cursor import Cursor, argument_cursors
from sapwood._rules import classes, diagnosis, introspection, leaves
from sapwood._rules.leaves import can_stack, is_array, jax_type
from sapwood._steps import Step

_Tree = TypeVar("_Tree")


def _one_of_each_type(column: Sequence[Any]) -> Collection[Any]:
    """A sample on which to run the checks that depend only on a value's type."""
    return dict(zip(map(type, column), column, strict=True)).values()


def _stack_column(column: Sequence[Any], leaf: Cursor) -> Any:
    one_of_each = _one_of_each_type(column)
    for item in one_of_each:
        if not can_stack(item):
            raise LeafError(
                f"Cannot stack {leaf.label}: it holds a {type_name(item)}, not a number or an "
                "array. Make it static, or pass its class to register_model."
            )
    if any(map(leaves.is_array_subclass, one_of_each)):
        for index, item in enumerate(column):
            leaves.require_bare(item, f"In tree {index}, {leaf.label}", "stack")
    try:
        if any(isinstance(item, jax.Array) for item in one_of_each):
            return rows.join(column)
        return np.array(column)
    except (TypeError, ValueError):
        shapes = [np.shape(item) for item in column]
        for index, shape in enumerate(shapes):
            if shape != shapes[0]:
                raise StructureError(
                    f"Cannot stack {leaf.label}: its shape is {shapes[0]} in tree 0 and {shape} in "
                    f"tree {index}. Pad them to one shape, or stack them apart."
                ) from None
        raise


def stack(trees: Iterable[_Tree]) -> _Tree:
    """One tree whose leaves have a new leading axis, from trees of one structure.

    Host values become NumPy arrays without any JAX call. Device arrays stay on the device.
    Attributes are matched by name, and dicts keep the first tree's order.

    Examples:
        >>> sw.stack([{"mass": 1.0}, {"mass": 2.0}])
        {'mass': array([1., 2.])}
    """
    if not isinstance(trees, Iterable):
        raise StructureError(f"stack was given one {type_name(trees)}. Pass a list of trees.")
    trees = list(trees)
    if not trees:
        raise StructureError("stack was given no trees. Pass at least one.")
    root = Cursor(trees[0])
    leaves = root.leaves()
    plan = plan_for(trees[0])
    table: list[Any] = _compat.own_flatten(list)(map(plan.leaves, trees))
    for index, tree in enumerate(trees):
        if table[index] is None:
            table[index] = leaves_by_name(root, tree)
        if table[index] is None:
            raise StructureError(
                f"Cannot stack tree 0 with tree {index}, since only leaves may differ:"
                + structural_summary(trees[0], tree)
            )
    columns = list(map(_stack_column, zip(*table, strict=True), leaves))
    stacked: _Tree = rebuilding.rebuilder(root, plan.rebuild)(columns)
    return stacked


def unstack(tree: _Tree) -> list[_Tree]:
    """The inverse of `stack`: one tree for each index of the leaves' leading axis.

    Examples:
        >>> [float(tree["mass"]) for tree in sw.unstack({"mass": np.array([1.0, 2.0])})]
        [1.0, 2.0]
    """
    root = Cursor(tree)
    leaves = root.leaves()
    by_size: dict[int, list[Cursor]] = {}
    for leaf in leaves:
        if not getattr(leaf.value, "shape", ()):
            raise StructureError(
                f"Cannot unstack {leaf.label}: {diagnosis.show(leaf.value)} has no leading axis. "
                "Broadcast it to the others' length first."
            )
        if not isinstance(leaf.value.shape[0], int):
            raise StructureError(
                f"Cannot unstack {leaf.label}: {diagnosis.show(leaf.value)} has a leading axis of "
                "symbolic length, and a list cannot. Map over it with vmap or scan."
            )
        by_size.setdefault(leaf.value.shape[0], []).append(leaf)
    if not by_size:
        raise StructureError("Cannot unstack a tree without leaves: its length is unknown.")
    if len(by_size) > 1:
        sizes = (f"\n  {n}: {listing((p.label for p in at), 3)}" for n, at in by_size.items())
        raise StructureError(f"Cannot unstack: the leading axes differ in size:{''.join(sizes)}")
    if 0 in by_size:
        return []
    columns = [
        rows.split(leaf.value) if isinstance(leaf.value, jax.Array) else list(leaf.value.copy())
        for leaf in leaves
    ]
    rebuild = rebuilding.rebuilder(root, _compat.structure(tree).unflatten)
    return [rebuild(list(row)) for row in zip(*columns, strict=True)]


class _Axes:
    """The axis of each leaf, as one spec gives it. Leaves that it leaves out are not mapped."""

    def __init__(self, option: str) -> None:
        self.option = option
        self.of: dict[Cursor, Any] = {}

    def mismatch(self, cursor: Cursor, spec: Any) -> StructureError:
        given = f"a {type_name(spec)}" + (f" of {len(spec)}" if isinstance(spec, Sequence) else "")
        if cursor.inner is None:
            actual, fix = diagnosis.show(cursor.value), "an int or None"
            if classes.can_register(type(cursor.value)):
                fix += f", or pass {type_name(cursor.value)} to register_model"
        else:
            actual = f"a {type_name(cursor.value)} of {len(cursor.children)}"
            fix = "an int, None, a dict of paths, or a value of the same structure"
        return StructureError(
            f"{self.option} has {given} for {cursor.label}, which is {actual}. Give {fix}."
        )

    def apply(self, spec: Any, cursor: Cursor) -> None:
        if spec is None or not (_compat.is_node(spec) or isinstance(spec, Mapping)):
            if isinstance(spec, str | float | bool) or is_array(spec):
                raise StructureError(
                    f"{self.option} has {brief(spec)} for {cursor.label}. "
                    "An axis is an int or None."
                )
            axis = int(spec) if isinstance(spec, np.integer) else spec
            self.of.update(dict.fromkeys(cursor.leaves(), axis))
        elif cursor.inner is None:
            raise self.mismatch(cursor, spec)
        elif isinstance(spec, Mapping) and not (
            cursor.is_registered and type(spec) is type(cursor.value)
        ):
            for key, inner_spec in spec.items():
                exact = cursor.named(_steps.step(key).name)
                is_child = exact is not None and not exact.is_static
                for match in [exact] if exact and is_child else patterns.find_traced(cursor, key):
                    self.apply(inner_spec, match)
        else:
            for inner_spec, child in zip(self.entries(spec, cursor), cursor.children, strict=True):
                self.apply(inner_spec, child)

    def entries(self, spec: Any, cursor: Cursor) -> Sequence[Any]:
        """What a spec of the node's own structure gives for each child."""
        specs: Sequence[Any] | None = None
        if type(spec) is type(cursor.value) and cursor.is_registered:
            # This goes by name, since in `Model(a=0, b=None)` the axes look like static values.
            stored = introspection.stored_attributes(spec)
            pairs = zip(cursor.aux.layout.names, cursor.inner or (), strict=True)
            specs = [stored[name] for name, each in pairs if not each.is_static and name in stored]
        elif type(spec) is type(cursor.value):
            specs = [child.value for child in Cursor(spec).children]
        elif isinstance(spec, tuple | list) and isinstance(cursor.value, tuple | list):
            specs = spec
        if specs is None or len(specs) != len(cursor.children):
            raise self.mismatch(cursor, spec)
        return specs

    def apply_to_arguments(self, spec: Any, arguments: list[Cursor]) -> None:
        if isinstance(spec, tuple | list):
            if len(spec) != len(arguments):
                raise StructureError(
                    f"in_axes has {len(spec)} entries, but the call has {len(arguments)} "
                    f"positional arguments ({listing(each.path for each in arguments)}). Give one "
                    "for each; keyword arguments are always mapped over axis 0."
                )
            for inner_spec, cursor in zip(spec, arguments, strict=True):
                self.apply(inner_spec, cursor)
        elif len(arguments) == 1 or not _compat.is_node(spec) or spec is None:
            for cursor in arguments:
                self.apply(spec, cursor)
        else:
            raise StructureError(
                f"in_axes is one {type_name(spec)}, but the call has {len(arguments)} positional "
                f"arguments ({listing(each.path for each in arguments)}). Give a list with one "
                "entry for each."
            )

    def prefix(self, cursor: Cursor) -> Any:
        """The shortest spec, so that JAX sees whole any node that it treats specially."""
        if cursor.inner is None:
            return self.of.get(cursor)
        specs = list(map(self.prefix, cursor.children))
        first = specs[0] if specs else None
        if all(spec is first for spec in specs) and (first is None or type(first) is int):
            return first
        return cursor.with_children(specs)

    def check_sizes(self, axis_size: int | None) -> None:
        """Raise what is wrong with the mapped leaves, if anything is."""
        by_size: dict[Any, list[str]] = {} if axis_size is None else {axis_size: ["axis_size"]}
        for leaf, axis in self.of.items():
            if type(axis) is not int:
                continue
            if jax_type(leaf.value) is None:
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
            lines = [f"\n  size {size}: {listing(where, 3)}" for size, where in by_size.items()]
            raise StructureError(f"The mapped axes differ in size:{''.join(lines[:6])}") from None


def _is_one_axis(spec: object) -> bool:
    """Whether JAX is to have the spec as it is. None counts as a node, since it may not fit."""
    needs_reading = isinstance(spec, str | float | bool | Mapping | np.integer)
    return not (needs_reading or _compat.is_node(spec))


def _is_batched(value: object) -> bool:
    """Whether the value varies along the axis of the `vmap` that is running."""
    if not isinstance(value, _compat.Tracer) or getattr(value, "batch_dim", None) is None:
        return False
    return _compat.trace_of(value) is _compat.current_trace()


def vmap(
    fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, *more: Any, **options: Any
) -> Callable[..., Any]:
    """`jax.vmap`, with forgiving axis specs and short errors.

    Lists and tuples are interchangeable. A dict of patterns names the mapped parts of an argument
    or of the result, and leaves the rest unmapped. Other arguments are those of `jax.vmap`.

    Examples:
        >>> lines = {"flux": jnp.array([1.0, 3.0]), "width": 2.0}
        >>> sw.vmap(lambda line: line["flux"] / line["width"], {"flux": 0})(lines).tolist()
        [0.5, 1.5]
    """
    # This refuses a wrong option at once, and not at the first call.
    jax.vmap(fn, 0, 0, *more, **options)
    axis_size = more[1] if len(more) > 1 else options.get("axis_size")
    as_given = _is_one_axis(out_axes)

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        arguments = argument_cursors(fn, args, kwargs)
        positional, inputs = arguments[: len(args)], _Axes("in_axes")
        inputs.apply_to_arguments(in_axes, positional)
        for cursor in arguments[len(args) :]:
            inputs.apply(0, cursor)
        mapped_leaves = [leaf for leaf, axis in inputs.of.items() if axis is not None]
        entering.refuse_meanings(mapped_leaves)
        for leaf in mapped_leaves:
            if rows.is_byte_swapped(leaf.value):  # An older JAX would let it in, and misread it.
                raise LeafError(
                    f"Cannot map over {leaf.label}: {diagnosis.leaf_problem(leaf.value)}"
                )
        # The result's structure is known only once `fn` has run, which is when JAX reads this.
        late_out_axes: list[Any] = []
        lacking_an_axis: list[str] = []
        has_begun = False

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_begun
            has_begun = True
            result = fn(*args, **kwargs)
            if as_given:
                return result
            outputs, root = _Axes("out_axes"), Cursor(result, Step("result", "result"))
            outputs.apply(out_axes, root)
            late_out_axes.append(outputs.prefix(root))
            unmapped = (leaf for leaf in root.leaves() if outputs.of.get(leaf) is None)
            lacking_an_axis.extend(leaf.label for leaf in unmapped if _is_batched(leaf.value))
            return [result]

        prefixes = tuple(map(inputs.prefix, positional))
        spec = out_axes if as_given else late_out_axes
        try:
            result = jax.vmap(run, prefixes, spec, *more, **options)(*args, **kwargs)
        except (TypeError, ValueError):
            if not has_begun:
                inputs.check_sizes(axis_size)
            if lacking_an_axis:
                raise StructureError(
                    f"{listing(lacking_an_axis)} varies along the mapped axis, but has the axis "
                    "None. Give it an axis in out_axes."
                ) from None
            raise
        return result if as_given else result[0]

    return mapped
