"""Random classes, held against their own constructors: every result is right, or is refused.

The oracle never asks sapwood what is derived. It builds a new instance from the changed arguments,
and compares every attribute.
"""

import contextlib
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Bag, class_with

import sapwood as sw

SEEDS = int(os.environ.get("SAPWOOD_TEST_SEEDS", "24"))
FORMULAS = (
    "{} * {}",
    "{} / (1 + {})",
    "math.hypot({}, {})",
    "np.array([1.0, 2.0]) * {} + {}",
    "max({}, 2.0) + {}",
    "({} if mode == 'on' else 1.0) * {}",
    "Bag(k={} + 2 * {})",
    "({}, {} ** 2)",
)
CACHE = """
    def cached(self):
        if self._memo is None:
            self._memo = 3 * {}
        return self._memo
"""


class Sample:
    """A random class, an instance of it, and the path of each argument that the instance stores."""

    def __init__(self, seed):
        choose = self.choose = random.Random(seed)
        self.arguments = {"mode": choose.choice(["on", "off"])}
        self.paths, self.is_tangled = {}, False
        self.signature, self.lines, self.inputs = ["mode"], ["self.mode = mode"], []
        for name in "abcd"[: choose.randint(2, 4)]:
            ways = ["stored", "private", "renamed", "converted", "optional", "dropped", "part"]
            self.add_argument(name, choose.choice(ways if self.paths else ways[:3]))
        for n in range(choose.randint(1, 3)):
            formula = choose.choice(FORMULAS).format(*choose.choices(self.inputs, k=2))
            self.lines.append(f"self.made{n} = {formula}")
        self.lines += choose.choice([[], ["self.constant = 4.0"], ["assert a > 0"]])
        signature = "*, " + ", ".join(self.signature)
        body, methods = (
            "\n".join([*self.lines, "self._memo = None"]),
            CACHE.format(f"self.{self.paths['a']}"),
        )
        self.cls = class_with(signature, body, methods=methods, Bag=Bag)
        if choose.random() < 0.4:
            body = f"super().__init__(**kwargs)\nself.more = self.{self.paths['a']} ** 3"
            self.cls = class_with("**kwargs", body, self.cls)
        self.model = self.cls(**self.arguments)
        if choose.random() < 0.5:
            self.model.cached()

    def add_argument(self, name, way):
        value, choose = self.choose.uniform(0.5, 1.5), self.choose
        home = {"private": f"_{name}", "renamed": name.upper()}.get(way, name)
        stored = {"converted": f"2 * {name}", "optional": f"a / 4 if {name} is None else {name}"}
        self.signature.append(name + {"optional": "=None", "dropped": "=0.8"}.get(way, ""))
        self.lines += [f"self.{home} = {stored.get(way, name)}"] * (way != "dropped")
        self.inputs.append({"part": f"{name}.k", "optional": f"self.{name}"}.get(way, name))
        is_given = way not in ("optional", "dropped") or choose.random() < 0.5
        if is_given:
            self.arguments[name] = Bag(k=value) if way == "part" else value
        if is_given and way not in ("converted", "dropped"):
            self.paths[name] = f"{home}.k" if way == "part" else home
        self.is_tangled |= way in ("converted", "dropped")

    def built(self, values):
        changed = {n: Bag(k=x) if "." in self.paths[n] else x for n, x in values.items()}
        return self.cls(**self.arguments | changed)

    def numbers(self, model):
        names = [name for name in vars(self.model) if name[:4] in ("made", "more") or len(name) < 3]
        return [*jax.tree.leaves([getattr(model, name) for name in names]), model.cached()]


def assert_agree(found, expected, rtol=1e-5):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=rtol, atol=rtol)


def hold_against_the_constructor(sample):
    model, paths = sw.register_model(sample.model), sample.paths
    values = {name: sample.choose.uniform(0.5, 3) for name in paths}
    updated = lambda values: sw.update(model, {paths[name]: x for name, x in values.items()})
    expected = sample.numbers(sample.built(values))
    assert_agree(sample.numbers(updated(values)), expected)

    p = sw.Parameters(model, free=list(paths.values()))
    by_path = {paths[name]: x for name, x in values.items()}
    assert_agree(sample.numbers(p.unravel(by_path)), expected)

    both = zip(sample.numbers(model), expected)
    assert_agree(sample.numbers(sw.stack([model, sample.built(values)])), map(np.stack, both))

    total = lambda model: sum(jnp.sum(x) for x in sample.numbers(model))
    found, slopes = jax.jit(jax.value_and_grad(total))(updated(values))
    exact = lambda **changes: sum(map(np.sum, sample.numbers(sample.built(values | changes))))
    differences = [
        (exact(**{n: x + 1e-6}) - exact(**{n: x - 1e-6})) / 2e-6 for n, x in values.items()
    ]
    assert_agree(
        [found, *(sw.get(slopes, paths[n]) for n in values)], [exact(), *differences], 1e-4
    )


@pytest.mark.parametrize("seed", range(SEEDS))
def test_right_or_refused(seed):
    sample = Sample(seed)
    # Only a class that drops or converts an argument has any excuse for a refusal.
    with contextlib.suppress(*[sw.DeclarationError] * sample.is_tangled):
        hold_against_the_constructor(sample)
        sample.model.made0 = assigned = jax.tree.map(lambda x: x + 1, sample.model.made0)
        with contextlib.suppress(sw.DeclarationError):
            after = jax.tree.map(lambda x: x, sample.model).made0
            assert_agree(jax.tree.leaves(after), jax.tree.leaves(assigned))
