"""Keeps what `jit` has planned and compiled for one function with one set of options.

A plan tells host scalars from other leaves, which JAX does not: to it, a Python float and a weak
float32 on the device are the same. So the plans that JAX would take for one *signature* share a few
compiled functions between them. All of this is shared by every wrapper of the function, and lasts
as long as the function does.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from sapwood import _compat
from sapwood._backend import Buffer, Plan, agrees_with_jax, core
from sapwood._declare.codec import Piece
from sapwood._dispatch.arguments import STATIC_OPTIONS, Chooser, Chosen
from sapwood._dispatch.packed_call import Group, compile_packed, passed_leaves
from sapwood._dispatch.watched import Watched
from sapwood._explain import entering
from sapwood._locks import table_lock
from sapwood._paths.cursor import argument_cursors
from sapwood._rules.introspection import is_hashable
from sapwood._rules.leaves import WEAK_TYPES

_Value = TypeVar("_Value")

_KEPT_PLANS = 512
_KEPT_OPTIONS = 32
_MOST_PACKINGS = 3
"""For one signature. Further mixtures of host and device use one of these, or pack nothing."""

_NUMPY_TYPES = (np.bool_, np.int32, np.int64, np.float32, np.float64, np.complex64, np.complex128)
_PACKED_TYPES = frozenset({*WEAK_TYPES, bool, *_NUMPY_TYPES})
"""These are the host scalars for whose dtypes a backend has a buffer."""

_ScalarType = tuple[Any, bool] | None
_Packing = tuple[Group, ...]


def _kept(table: dict[Any, _Value], key: Any, make: Callable[[], _Value], most: int) -> _Value:
    """The table's entry. Making one pushes the oldest out of a full table."""
    if (value := table.get(key)) is None:
        for oldest in list(table)[: 1 - most]:
            table.pop(oldest, None)
        value = table.setdefault(key, make())
    return value


def _scalar_types(leaves: Sequence[Any]) -> tuple[_ScalarType, ...]:
    """The dtype and weak type that JAX gives each leaf that is a scalar, wherever it lies."""
    on_host = {
        cls: (jax.dtypes.canonicalize_dtype(cls), cls in WEAK_TYPES)
        for cls in _PACKED_TYPES.intersection(map(type, leaves))
    }

    def of_array(leaf: Any) -> _ScalarType:
        if not isinstance(leaf, jax.Array | np.ndarray) or leaf.shape:
            return None
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return dtype, getattr(leaf, "weak_type", False)

    return tuple(on_host.get(type(leaf)) or of_array(leaf) for leaf in leaves)


def _packing_of(packable: Sequence[int], types: Sequence[Any]) -> _Packing:
    by_dtype: dict[Any, list[int]] = {}
    for index in packable:
        by_dtype.setdefault(types[index][0], []).append(index)
    return tuple(
        Group(dtype, tuple(indices), tuple(Piece((), types[index][1]) for index in indices))
        for dtype, indices in by_dtype.items()
        if len(indices) > 1
    )


def _best_among(known: Sequence[_Packing], packable: set[int]) -> _Packing:
    usable = [each for each in known if all(packable.issuperset(group.leaves) for group in each)]
    return max(usable, key=lambda each: sum(len(group.leaves) for group in each), default=())


def _warn_of_overflow(packing: _Packing, leaves: Sequence[Any]) -> None:
    """JAX lets NumPy warn of a float that is too large, but only in a call that compiles."""
    for group in packing:
        if group.dtype.kind in "fc":
            for index in group.leaves:
                np.asarray(leaves[index], group.dtype)


class Programs:
    """The plans, and the compiled functions that are their payloads. None stands for `plain`."""

    def __init__(self, watched: Watched, options: Mapping[str, Any]) -> None:
        self.watched, self._options = watched, options
        self.plain: Any = jax.jit(watched, **options)
        self.chooser = Chooser(options)
        self.plans: dict[int, tuple[Plan, ...]] = {}
        self._order: list[Plan] = []
        self._by_signature: dict[Any, dict[_Packing, Any]] = {}

    def add_plan(self, tree: Any, chosen: Chosen) -> tuple[Any, Any]:
        """Plan for these blanked arguments. The result is as that of the backend's `dispatch`."""
        for cursor in argument_cursors(self.watched, *tree):
            # This walk also refuses a cycle, which JAX's would not survive.
            entering.refuse_meanings(cursor.leaves())
        leaves, treedef = _compat.flatten(tree)
        packing, compiled = self._choose(leaves, treedef, chosen, chosen.donated_leaves(*tree))
        buffers = [Buffer(dtype, len(at), at, range(len(at))) for dtype, at, _ in packing]
        passed = passed_leaves(packing, len(leaves))
        plan = core.make_plan(tree, _compat.X64.value, buffers, passed, treedef, compiled)
        if not agrees_with_jax(plan, tree, leaves):
            self.leave_to_jax(tree)
            return None, None
        self._keep(plan)
        return compiled, plan.gather(tree)

    def leave_to_jax(self, tree: Any) -> None:
        """From now on, calls like this one go to `plain`."""
        self._keep(core.make_plan(tree, _compat.X64.value, (), (), _compat.structure(tree), None))

    def _choose(
        self, leaves: Sequence[Any], treedef: Any, chosen: Chosen, donated: set[int]
    ) -> tuple[_Packing, Any]:
        types = _scalar_types(leaves)
        known = _kept(self._by_signature, (treedef, chosen, types), dict, _KEPT_PLANS)
        # A donated scalar keeps a buffer to itself, which JAX reuses or warns of as usual.
        packable = {at for at, leaf in enumerate(leaves) if type(leaf) in _PACKED_TYPES} - donated
        packing = _packing_of(sorted(packable), types)
        if packing not in known and len(known) >= _MOST_PACKINGS:
            packing = _best_among(list(known), packable)
        if packing not in known:
            _warn_of_overflow(packing, leaves)
            compiled = compile_packed(self.plain, self._options, treedef, chosen, packing, donated)
            known.setdefault(packing, compiled)
        return packing, known[packing]

    def _keep(self, plan: Plan) -> None:
        with table_lock:
            self._order.append(plan)
            self.plans[plan.key] = (plan, *self.plans.get(plan.key, ()))
            if len(self._order) > _KEPT_PLANS:
                oldest = self._order.pop(0)
                if rivals := tuple(p for p in self.plans.pop(oldest.key, ()) if p is not oldest):
                    self.plans[oldest.key] = rivals

    def clear(self) -> None:
        for table in (self.plans, self._order, self._by_signature):
            table.clear()
        self.plain.clear_cache()


class _Shared:
    """All that the wrappers of one function have in common."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self._watched: dict[Any, Watched] = {}
        self._programs: dict[Any, Programs] = {}

    def programs(self, options: Mapping[str, Any]) -> Programs:
        statics = tuple(repr(options.get(name)) for name in STATIC_OPTIONS)
        watched = self._watched.get(statics) or self._watched.setdefault(
            statics, Watched(self.function, options)
        )
        values, treedef = _compat.flatten(options)
        if not is_hashable(key := (treedef, *values)):
            return Programs(watched, options)
        return _kept(self._programs, key, lambda: Programs(watched, options), _KEPT_OPTIONS)

    def clear(self) -> None:
        for programs in list(self._programs.values()):
            programs.clear()


_shared: weakref.WeakKeyDictionary[Any, _Shared] = weakref.WeakKeyDictionary()


def shared_for(fn: Any) -> tuple[Any, _Shared]:
    """Equal functions share, as in JAX. The one that is traced is given too: keep it alive."""
    try:
        shared = _shared.setdefault(fn, _Shared(weakref.ref(fn)))
    except TypeError:  # It has no hash, or takes no weak reference.
        shared = _Shared(lambda: fn)
    traced = shared.function()
    return shared_for(fn) if traced is None and fn is not None else (traced, shared)
