"""Holds each new plan against JAX's own flatten, once.

A backend walks a tree by itself, which is what makes a plan fast. If that walk ever differed from
JAX's, as it would for a program that makes `int` a node, values would change places unnoticed.
"""

from collections.abc import Sequence
from typing import Any

from sapwood import _compat
from sapwood._backend.interface import Backend, Buffer, Plan


def agrees_with_jax(plan: Plan, tree: Any, jax_leaves: Sequence[Any]) -> bool:
    ours = plan.leaves(tree)
    if ours is None or len(ours) != len(jax_leaves):
        return False
    # Another library's node may make new leaves at each flatten. Only the others can be compared.
    lasting = set(map(id, ours)).intersection(map(id, jax_leaves))
    return all(
        a is b or not (id(a) in lasting or id(b) in lasting)
        for a, b in zip(ours, jax_leaves, strict=True)
    )


class _JaxPlan:
    """Does a plan's work slowly, through JAX. It fills no buffers."""

    key = 0

    def __init__(self, treedef: Any) -> None:
        self._treedef = treedef

    def leaves(self, tree: Any, /) -> list[Any] | None:
        leaves, treedef = _compat.flatten(tree)
        return leaves if treedef == self._treedef else None

    def gather(self, tree: Any, /) -> None:
        return None

    def rebuild(self, leaves: list[Any], /) -> Any:
        return self._treedef.unflatten(leaves)


def checked_plan(
    core: Backend, tree: Any, buffers: Sequence[Buffer] = (), passed: Sequence[int] = ()
) -> Plan:
    """A plan that ignores the types of leaves. The tree must be known to have no cycle."""
    leaves, treedef = _compat.flatten(tree)
    plan = core.make_plan(tree, None, (), (), treedef, None)
    if not agrees_with_jax(plan, tree, leaves):
        return _JaxPlan(treedef)
    return core.make_plan(tree, None, buffers, passed, treedef, None) if buffers or passed else plan
