import functools
import re
import xml.etree.ElementTree

import jax
import numpy as np
from support import Bag, Gaussian, Pair, Tuned, arr

import sapwood as sw


def rows(tree):
    cells = (re.split(r"  +", line) for line in str(sw.describe(tree)).splitlines())
    return {path: rest for path, *rest in cells}


def test_each_path_has_its_role_value_and_reason():
    @sw.register_model(static="step")
    class Lazy(Bag):
        @functools.cached_property
        def total(self):
            return 3.0

    model = Lazy(
        g=Gaussian(sigma=2),
        t=Tuned(np.ones((2, 3), "f4"), "up"),
        step=0.5,
        p=Pair(jax.tree_util.Partial(max, np.float32(1)), "text"),
    )
    model.total
    found = rows(model)
    assert found["g"] == ["node", "Gaussian"]
    assert found["g.sigma"][::2] == ["traced", "int given for a float parameter"]
    assert found["g.sigma"][1].endswith("[] weak = 2")
    assert found["g.order"] == ["static", "2", "holds an int"]
    assert found["t.x"] == ["traced", "float32[2, 3]", "field"]
    assert found["t.knob"] == ["static", "'up'", "static field"]
    assert found["step"] == ["static", "0.5", "named in static="]
    assert found["total"] == ["transient", "3.0", "cached property"]
    assert found["p.a"] == ["node", "Partial", "registered by other code"]
    assert found["p.b"] == ["opaque", "'text'", "not a JAX type"]
    assert re.fullmatch(
        r"5 traced \(10 numbers, \d+ bytes\), 3 static, 1 transient, 1 that jit will refuse",
        list(found)[-1],
    )


def test_reads_no_array():
    gone = arr(1, 2)
    gone.delete()
    assert rows(Bag(v=gone))["v"][1] == "float32[2]"
    assert jax.jit(lambda t: len(rows(t)))(Bag(v=1.0)) == 4


def test_long_output_is_cut_short():
    lines = str(sw.describe({"k" * 500: [Bag(text="x\n" * 500, v=1.0)] * 1000})).splitlines()
    assert len(lines) < 70
    assert max(map(len, lines)) < 160
    assert lines[-2] == "... and 2,940 more rows"
    assert lines[-1].startswith("1,000 traced")


def test_users_text_stays_text_in_html():
    markup = "<script>&</td>"
    model = sw.register_model(type(markup, (Bag,), {}))(**{markup: markup})
    table = xml.etree.ElementTree.fromstring(sw.describe(model)._repr_html_())
    assert {each.tag for each in table.iter()} == {
        "div",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "p",
    }
    assert "".join(table.itertext()).count(markup) == 3
