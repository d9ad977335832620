"""One tree, written for each library: nodes with three children and two static fields."""

import dataclasses
import itertools
import math
import random
from typing import Any

import chex
import equinox as eqx
import flax.struct
import jax
import jax.numpy as jnp
import optree

import sapwood as sw

STATIC = {"static": True}


def _declare(name, decorate, bases=(), marks=STATIC):
    body = {
        "__annotations__": {"a": Any, "b": Any, "c": Any, "label": str, "order": int},
        "label": dataclasses.field(metadata=marks),
        "order": dataclasses.field(metadata=marks),
        "__module__": __name__,
    }
    return decorate(type(bases[0] if bases else object)(name, bases, body))


def _register_dataclass(cls):
    return jax.tree_util.register_dataclass(dataclasses.dataclass(cls, frozen=True))


@sw.register_model
class Plain:
    def __init__(self, a, b, c, label, order):
        self.a, self.b, self.c, self.label, self.order = a, b, c, label, order


class Line:
    """Its constructor computes two attributes. It is registered by the rows that use it."""

    def __init__(self, flux, centre, fwhm):
        self.flux, self.centre, self.fwhm = flux, centre, fwhm
        self.sigma = fwhm / 2.355
        self.height = flux / (self.sigma * math.sqrt(2 * math.pi))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class FlatLine:
    """This has the same leaves, and derives nothing."""

    flux: float
    centre: float
    fwhm: float


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class StoredLine:
    """This has the same attributes, all of which are leaves."""

    flux: float
    centre: float
    fwhm: float
    sigma: float = 1.0
    height: float = 1.0


def lines(library, count=40):
    make = {"register_dataclass": StoredLine, "that of its arguments alone": FlatLine}.get(
        library, Line
    )
    return [make(1.0 + n, n / 7, 2.0 + random.random()) for n in range(count)]


@dataclasses.dataclass(frozen=True)
class Settings:
    method: str = "cubic"
    shape: tuple = (3, 3)
    tolerance: float = 1e-6


@chex.dataclass(frozen=True)
class Chex:  # chex has no static fields
    a: Any
    b: Any
    c: Any


@dataclasses.dataclass(frozen=True)
class Optree:
    a: Any
    b: Any
    c: Any
    label: str
    order: int


optree.register_pytree_node(
    Optree,
    lambda node: ((node.a, node.b, node.c), (node.label, node.order)),
    lambda static, children: Optree(*children, *static),
    namespace="bench",
)

NODES = {
    "sapwood": _declare("Sapwood", sw.dataclass(frozen=True)),
    "sapwood slots": _declare("Slots", sw.dataclass(frozen=True, slots=True)),
    "sapwood plain": Plain,
    "tuples": lambda a, b, c, label, order: (a, b, c),
    "register_dataclass": _declare("Registered", _register_dataclass),
    "Equinox": _declare("Equinox", lambda cls: cls, bases=(eqx.Module,)),
    "Flax": _declare("Flax", flax.struct.dataclass, marks={"pytree_node": False}),
    "chex": lambda a, b, c, label, order: Chex(a=a, b=b, c=c),
    "optree": Optree,
}


def build(library, depth=4, leaf=float):
    """A full tree of 3**depth leaves. Depth 4 has 40 nodes. Each node has its own label."""
    make, count = NODES[library], itertools.count()

    def node(level):
        if level == 0:
            return leaf(next(count) / 7)
        return make(*(node(level - 1) for _ in range(3)), f"node{next(count)}", level)

    return node(depth)


def on_device(number):
    return jnp.asarray(number, jnp.float32)


def sum_of_squares(tree):
    """Uses every leaf, as a likelihood does, so that `jit` cannot drop any."""
    return jnp.sum(jnp.stack(jax.tree.leaves(tree)) ** 2)


def step(tree):
    return jax.tree.map(lambda x: x * 0.5 + 1.0, tree)
