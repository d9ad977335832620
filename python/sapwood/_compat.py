"""Hides the differences between the supported versions of JAX.

When a version of JAX is dropped or added, this should be the only module that has to change.
"""

import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import jax
import numpy as np

Tracer = jax.core.Tracer

ARRAY_TYPES: tuple[type, ...] = (jax.Array, Tracer, np.ndarray)
"""These are the arrays. Array references joined JAX after 0.6.2."""
REF_TYPES: Any = (jax.Ref,) if isinstance(getattr(jax, "Ref", None), type) else ()
ARRAY_TYPES += REF_TYPES

_flags: Any = vars(jax.config)["_value_holders"]  # These are much quicker to read than `config`.
X64 = _flags["jax_enable_x64"]
FOLDS_CONSTANTS = _flags["eager_constant_folding"]  # `jax.ensure_compile_time_eval` sets this.
DEBUGGING = tuple(_flags[f"jax_{name}"] for name in ("disable_jit", "debug_nans", "debug_infs"))
"""Under each of these, JAX may run a compiled function's Python code on the real arguments."""

_registry: Any = jax.tree_util.default_registry

# The one-level functions in `jax.tree_util` are newer, and raise for a leaf.
flatten_one_level: Callable[[Any], tuple[Any, Any] | None] = _registry.flatten_one_level
# JAX's own annotations for these do not resolve.
structure: Callable[..., Any] = jax.tree.structure
flatten: Callable[[Any], tuple[list[Any], Any]] = jax.tree.flatten


def flatten_one_level_with_keys(value: Any) -> tuple[Any, Any] | None:
    flat: tuple[Any, Any] | None = _registry.flatten_one_level_with_keys(value)
    if flat is not None and isinstance(value, tuple) and flat[1] is type(value):
        # JAX 0.6.2 gives every field of a namedtuple the first one's name.
        keys = map(jax.tree_util.GetAttrKey, value._fields)  # type: ignore[attr-defined]
        return list(zip(keys, value, strict=True)), flat[1]
    return flat


def equal_aux(first: Any, second: Any) -> bool:
    """This is how JAX compares aux data, in which another library may have put arrays."""
    try:
        return first is second or bool(first == second)
    except (TypeError, ValueError):
        return False


def is_node(value: object) -> bool:
    """Whether JAX would look inside `value`. Unlike `is_tree_node`, this works on 0.6.2."""
    return not jax.tree_util.all_leaves([value])


def is_node_class(cls: type) -> bool:
    """As `is_node`, for a class that keeps no state in C."""
    if hasattr(jax.tree_util, "is_tree_node"):
        return jax.tree_util.is_tree_node(cls)
    # Older releases tell only of an instance, and a blank one would run the class's `__del__`.
    return cls in sys.modules["jax._src.tree_util"]._registry


# `jax.extend.core` has these in public. But importing it adds to JAX's configuration, after which
# every function in the process is traced and compiled again.
_core: Any = sys.modules["jax._src.core"]
with jax.core.eval_context(), _core.take_current_trace() as _outside_any_trace:
    pass


def has_jax_type(cls: type) -> bool:
    """Whether `jax.typeof` knows the class, as it does once `register_hitype` has been told."""
    return not _core.pytype_aval_mappings.keys().isdisjoint(cls.__mro__)


def current_trace() -> object | None:
    """The innermost transform that is running in this thread, if there is one."""
    with _core.take_current_trace() as trace:
        return None if trace is _outside_any_trace else trace


def under_trace() -> bool:
    return current_trace() is not None


_config: Any = sys.modules["jax._src.config"]
_mesh_owner = _config if hasattr(_config, "device_context") else sys.modules["jax._src.mesh"]
_meshes = _mesh_owner.device_context, _mesh_owner.abstract_mesh_context_manager


@contextmanager
def _evaluating() -> Iterator[None]:
    earlier = [each.swap_local(_config.config_ext.unset) for each in _meshes]
    try:
        with jax.core.eval_context():
            yield
    finally:
        for each, value in zip(_meshes, earlier, strict=True):
            each.set_local(value)


def outside_any_trace() -> AbstractContextManager[None]:
    """Operations in this context give real arrays. Unlike JAX's own, it works under `shard_map`."""
    return _evaluating() if under_trace() else nullcontext()


def is_concrete(value: Any) -> bool:
    """Whether the value is known, as it is under a `grad` with no `jit` around it."""
    return not isinstance(value, Tracer) or value.to_concrete_value() is not None


def trace_of(tracer: Any) -> object:
    return tracer._trace


def has_tangent(tracer: Any) -> bool:
    """Whether the innermost transform is a derivative, which moves this value."""
    return hasattr(tracer, "tangent")


def within(trace: object) -> AbstractContextManager[Any]:
    """Operations in this context join the given trace, which must enclose the running one."""
    return _core.set_current_trace(trace)  # type: ignore[no-any-return]


# These are what `_many.recording` needs to be a trace of its own.
Trace: Any = _core.Trace
_source_info: Any = sys.modules["jax._src.source_info_util"]
_LazyFunction: type = sys.modules["jax._src.linear_util"].WrappedFun
_JAXPR_TYPES = _core.Jaxpr, getattr(_core, "ClosedJaxpr", _core.Jaxpr)
_interned_context = getattr(_core, "current_jaxpr_eqn_context", None)
_TAKES_FUNCTIONS_FIRST = isinstance(_core.Primitive("probe").get_bind_params({}), tuple)


def add_alias(tracer: Any, alias: object) -> None:
    """Let an object that forwards to the tracer pass for it, where JAX knows tracers by id."""
    frame = getattr(tracer._trace, "frame", None)
    if frame is not None and hasattr(frame, "tracer_to_var"):  # JAX 0.6.2 has this table.
        with within(tracer._trace):  # No two entries may share a variable.
            twin = jax.lax.optimization_barrier(tracer)
        frame.tracer_to_var[id(alias)] = frame.tracer_to_var.pop(id(twin))
        frame.tracers.append(alias)


def context_and_source() -> tuple[Any, Any]:
    """The settings that an equation made now would carry, and where in the code it comes from."""
    if _interned_context:
        return _interned_context(), _source_info.current()
    return _core.new_jaxpr_eqn((), (), None, {}, frozenset()).ctx, _source_info.current()


def context_key(context: Any) -> Hashable:
    return context if _interned_context else repr(context)


@contextmanager
def as_recorded(context: Any, source: Any) -> Iterator[None]:
    with _source_info.user_context(source.traceback, name_stack=source.name_stack), context.manager:
        yield


def bind(primitive: Any, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
    """Apply a primitive, given its parameters as an equation holds them."""
    converted = primitive.get_bind_params(params)
    functions, params = converted if _TAKES_FUNCTIONS_FIRST else ((), converted)
    result = primitive.bind(*functions, *operands, **params)
    return list(result) if primitive.multiple_results else [result]


def bind_functions(
    primitive: Any, functions: Sequence[Any], operands: Sequence[Any], params: Mapping[str, Any]
) -> Any:
    """Apply a primitive that takes Python functions, as a call with a custom derivative does."""
    if _TAKES_FUNCTIONS_FIRST:
        return primitive.bind(*functions, *operands, **params)
    return primitive.bind(*operands, subfuns=tuple(functions), **params)


def is_lazy_function(value: object) -> bool:
    """Whether this is a Python function that JAX holds in order to trace it later."""
    return isinstance(value, _LazyFunction)


def was_called(lazy_function: Any) -> bool:
    with suppress(sys.modules["jax._src.linear_util"].StoreException):
        return bool([store.val for store in lazy_function.stores if store is not None])
    return False


def forget_calls(lazy_functions: Sequence[Any]) -> None:
    """Each of them notes the structure of its result, and refuses to do that twice."""
    for function in lazy_functions:
        for store in function.stores:
            if store is not None:
                store.reset()


def is_jaxpr(value: object) -> bool:
    return isinstance(value, _JAXPR_TYPES)


def with_constants(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """The equations and the constants of a jaxpr, which older versions keep in two objects."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def jaxprs_in(equation: Any) -> list[Any]:
    """The bodies of a call, a branch or a loop."""
    return list(_core.jaxprs_in_params(equation.params))


def _has_custom_jvp(jaxpr: Any) -> bool:
    return any(
        each.primitive.name == "custom_jvp_call" or any(map(_has_custom_jvp, jaxprs_in(each)))
        for each in jaxpr.eqns
    )


@functools.cache
def _scan_drops_custom_jvp() -> bool:
    with jax.core.eval_context():
        probe = jax.value_and_grad(lambda xs: jax.lax.map(jax.nn.relu, xs).sum())
        return not _has_custom_jvp(jax.make_jaxpr(probe)(np.zeros(2, np.float32)))


def is_changed_by_scan(body: Callable[[Any], Any], row: Any) -> bool:
    """Whether `scan` would give this body another second derivative than a Python loop does.

    JAX 0.10 and earlier forget a `custom_jvp` rule once they have taken the gradient of a `scan`.
    The curvature of a function of `softplus(0)`, for one, is then wrong.
    """
    return _scan_drops_custom_jvp() and _has_custom_jvp(jax.make_jaxpr(body)(row))


def result_treedef(traced: Any) -> Any:
    """The structure of the result, for what `jax.jit(fn).trace` returns."""
    return traced.out_tree if hasattr(traced, "out_tree") else traced._out_tree


def with_more_inputs(jaxpr: Any, inputs: list[Any], equations: list[Any]) -> Any:
    """A jaxpr that has only these equations, and takes what the others made as its last inputs."""
    debug_info = jaxpr.debug_info._replace(arg_names=("",) * (len(jaxpr.invars) + len(inputs)))
    return jaxpr.replace(invars=[*jaxpr.invars, *inputs], eqns=equations, debug_info=debug_info)


def with_rewritten(closed: Any, rewrite: Callable[[Any], Sequence[Any]]) -> Any:
    """A jaxpr in which each equation is replaced by those that `rewrite` gives for it."""
    jaxpr, _ = with_constants(closed)
    new = jaxpr.replace(eqns=[each for equation in jaxpr.eqns for each in rewrite(equation)])
    return new if jaxpr is closed else closed.replace(jaxpr=new)


_begun: set[type] = set()


def register_node(cls: type, flatten: Any, unflatten: Any, flatten_with_keys: Any) -> None:
    """Register a class with JAX, or finish doing so after an interruption."""
    was_begun = cls in _begun
    _begun.add(cls)
    try:
        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    except ValueError:
        if not was_begun:  # Other code has just registered it.
            _begun.remove(cls)
            raise
        # JAX fills several registries in turn, and stops at the first that has the class already.
        for registry in vars(sys.modules["jax._src.tree_util"]).values():
            if type(registry) is type(_registry):
                with suppress(ValueError):
                    registry.register_node(cls, flatten, unflatten, flatten_with_keys)


def inputs_that_matter(jaxpr: Any) -> list[bool]:
    """For each input of a jaxpr, whether any output depends on it."""
    from jax.interpreters import partial_eval

    return list(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1])


def inputs_read(jaxpr: Any) -> list[frozenset[int]]:
    """For each output of a jaxpr, the inputs that it may depend on."""
    read = {id(variable): frozenset([index]) for index, variable in enumerate(jaxpr.invars)}
    nothing: frozenset[int] = frozenset()
    for equation in jaxpr.eqns:
        inputs = nothing.union(*(read.get(id(variable), ()) for variable in equation.invars))
        read.update(dict.fromkeys(map(id, equation.outvars), inputs))
    return [read.get(id(variable), nothing) for variable in jaxpr.outvars]


def afresh(constant: Any) -> Any:
    """A new view, if this is a NumPy array that we keep and hand to JAX again and again.

    JAX remembers, by identity, the dtype that it gave an array, even after x64 is switched.
    """
    return constant.view() if isinstance(constant, np.ndarray) else constant
