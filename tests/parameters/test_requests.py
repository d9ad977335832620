"""What a user asks of `Parameters` is honoured or refused, and never dropped."""

import copy
import io
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    Bag,
    Gaussian,
    Pair,
    PublicUnpickler,
    arr,
    assert_close,
    both_ways,
    files_called,
    leaves,
    raises,
)

import sapwood as sw
from sapwood._parameters import numbering

pytestmark = pytest.mark.device


@pytest.mark.parametrize("option", ["free", "fixed"])
@pytest.mark.parametrize(("leader", "words"), [("a", "a"), (lambda m: m.a, "a function")])
def test_naming_only_followers_is_refused(option, leader, words):
    with raises(sw.OptionError, f"{option}='b' can have no effect", f"b follows {words}."):
        sw.Parameters(Pair(1.0, 2.0), tied={"b": leader}, **{option: "b"})
    sw.Parameters(Pair(1.0, 2.0), tied={"b": leader}, **{option: "*"})


@pytest.mark.parametrize(
    "options",
    [
        {"free": "*.area"},
        {"bounds": {"*.area": (0, 9)}},
        {"tied": {"*.area": "b.x"}},
    ],
)
def test_a_wildcard_that_passes_over_a_derived_value_is_refused(options):
    class Square:
        def __init__(self, side):
            self.side, self.area = side, side**2

    model = Pair(sw.register_model(Square(1.0), derived=True), Bag(area=1.0, x=1.0))
    with raises(sw.PathError, "does not reach a.area", "a.side"):
        sw.Parameters(model, **options)


@both_ways
def test_an_integer_array_must_be_named(to_array):
    model = {"weights": np.ones(3), "chosen": to_array([0, 2])}
    with raises(sw.OptionError, "fixed='chosen'", "free=['**', 'chosen']"):
        sw.Parameters(model)
    assert sw.Parameters(model, fixed="chosen").size == 3
    assert sw.Parameters(model, free=["**", "chosen"]).size == 5


def test_an_index_reaches_tuples_and_arrays_alike():
    model = [Gaussian((1.0, 2.0)), Gaussian(np.array([3.0, 4.0]))]
    assert sw.Parameters(model, free="*.centre[0]").ravel().tolist() == [1, 3]
    assert sw.Parameters(Bag(w=np.ones(2), g=Bag(x=1.0)), free="*.*").names == ["g.x"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"b.z": 2}, [2, 0]),
        ({"b": 2}, [2, 2]),
        ({"a": 1, "b": 2}, [1, 2]),
        ({"**": 1, "b.z": 2}, [2, 1]),
        ({"b.z": 2, "**": 1}, [1, 1]),
        ({"**": 1, "a": 2}, [2, 1]),
        ({"a": 2, "b.z": 2}, [2, 0]),
    ],
)
def test_fill_reaches_a_followers_leader(values, expected):
    p = sw.Parameters(Pair(1.0, Bag(z=1.0, x=1.0)), tied={"b.z": "a"})
    assert p.fill(values, 0).tolist() == expected


def test_fill_refuses_what_it_cannot_honour():
    p = sw.Parameters(Bag(a=1.0, b=1.0, c=1.0), tied={"b": "a", "c": lambda m: m.a})
    with raises(sw.OptionError, "for b, which follows a"):
        p.fill({"a": 1, "b": 2}, 0)
    with raises(sw.PathError, "'c'", "function"):
        p.fill({"c": 1}, 0)
    assert p.fill({}, {"any": "object"}).tolist() == [{"any": "object"}]


@both_ways
@pytest.mark.parametrize("size", [1, 2, 3])
def test_fill_takes_a_whole_vector_as_its_default(to_array, size):
    p = sw.Parameters([1.0, 2.0, 3.0][:size])
    default = to_array(p.ravel())
    assert p.fill({"[0]": 5}, default).tolist() == [5, 2, 3][:size]
    assert p.fill({}, default).tolist() == default.tolist() == [1, 2, 3][:size]
    assert p.fill({"[0]": 5}, p.to_dict(default)).tolist() == [5, 2, 3][:size]
    assert p.fill({"[0]": (0, 1)}, p.bounds).tolist() == [[0, 1], *p.bounds[1:].tolist()]


@pytest.mark.parametrize("pair", [(0, 9), [0, 9], np.array([0, 9]), np.array([0, np.inf])])
def test_a_pair_stays_a_pair_for_a_vector_of_two(pair):
    for model, pattern in (([1.0, 2.0], "[0]"), (np.ones(2), "[0]")):
        assert sw.Parameters(model).fill({pattern: (3, 4)}, pair).tolist() == [[3, 4], list(pair)]


def odd_model():
    model = Bag(w=np.ones((2, 2), np.float32), z=1 + 2j, waves=jnp.array([3 + 4j]), d=arr(5, 6))
    return {"a b": model, "t": {(1, 2): np.ones(2)}, "n": {3: np.complex64(1j)}, "real": 0.5}


@pytest.mark.filterwarnings("error::FutureWarning")  # JAX objects to a double in a float32 array.
@pytest.mark.parametrize("model", [odd_model(), np.arange(2.0), 1 + 2j, 2.0])
def test_get_update_and_report_take_every_name(model):
    p = sw.Parameters(model)
    vector = np.asarray(p.ravel())
    assert [sw.get(model, name) for name in p.names] == vector.tolist()
    changed = sw.update(model, p.to_dict(vector + 7))
    assert (p.ravel(changed).tolist(), p.ravel(model).tolist()) == (
        (vector + 7).tolist(),
        vector.tolist(),
    )
    assert list(map(type, leaves(changed))) == list(map(type, leaves(model)))
    assert_close(jax.jit(lambda v: p.ravel(sw.update(model, p.to_dict(v))))(vector + 7), vector + 7)
    report = p.report(vector)
    assert list(report) == p.names
    assert [report[name].value for name in p.names] == vector.tolist()


@both_ways
def test_to_dict_and_labelled_input(to_array):
    p = sw.Parameters(Bag(a=1.0, w=np.ones(2)))
    named = p.to_dict(to_array([1.0, 2.0, 3.0]))
    assert named == {"a": 1, "w[0]": 2, "w[1]": 3} and {type(v) for v in named.values()} == {float}
    assert p.unravel(dict(reversed(named.items()))).w.tolist() == [2, 3]
    chain = np.arange(24.0).reshape(2, 4, 3)
    columns = p.to_dict(to_array(chain))
    assert type(columns["a"]) is np.ndarray and not np.shares_memory(columns["a"], chain)
    assert columns["w[0]"].tolist() == chain[..., 1].tolist()
    labelled = {name: to_array(column) for name, column in reversed(columns.items())}
    assert p.ravel(p.unravel(labelled)).tolist() == chain.tolist()
    assert p.unravel(labelled | {"a": 5}).a.tolist() == [[5] * 4] * 2


def test_labels_under_a_trace_and_in_a_record_array():
    p = sw.Parameters(Pair(1.0, 2.0))
    assert jax.grad(lambda b: p.unravel({"b": 3 * b, "a": 1}).b)(1.0) == 3
    assert jax.vmap(lambda v: p.unravel(p.to_dict(v)).b)(jnp.eye(2)).tolist() == [0, 1]
    assert p.unravel(np.rec.fromarrays([[5.0], [7.0]], names="b,a")).a.tolist() == [7]


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"flux": 1}, sw.PathError, ["lacks width"]),
        ({"flux": 1, "widht": 1}, sw.PathError, ["'widht'", "Did you mean 'width'"]),
        ({"flux": 1, "width": 1, "z": 1}, sw.PathError, ["'z'", "Parameters.names"]),
        ({"flux": [1, 2], "width": [1, 2, 3]}, sw.StructureError, ["width has the shape (3,)"]),
        ({"flux": 1, "width": "wide"}, sw.LeafError, ["real numbers"]),
        ({"flux": 1, "width": np.ma.masked}, sw.LeafError, ["width has a mask"]),
    ],
)
def test_bad_labels(given, error, words):
    with raises(error, *words):
        sw.Parameters(Bag(flux=1.0, width=1.0, z=1.0), fixed="z").unravel(given)


def test_no_message_builds_a_million_names(monkeypatch):
    p, made = sw.Parameters({"image": np.ones((1000, 1000))}), []
    names_in = numbering.names_in
    monkeypatch.setattr(numbering, "names_in", lambda *a: made.extend(a[-1]) or names_in(*a))
    assert repr(p).endswith("image[0, 5] and 999994 more)")
    for action, error in (
        (lambda: p.unravel(np.ones(3)), sw.StructureError),
        (lambda: p.unravel({"image[0, 0]": 1.0}), sw.PathError),
        (lambda: p.report(p.ravel(), np.eye(2)), sw.StructureError),
        (lambda: sw.Parameters(np.ones(10**6), bounds={"**": (2, 3)}), sw.OptionError),
    ):
        with raises(error, " more"):
            action()
    assert len(made) < 3000


def twice_a(model):
    return 2 * model.a


def with_everything():
    part = Bag(z=0.1)
    model = Bag(a=0.3, b=0.0, c=0.0, w=np.ones(3), one=part, other=part)
    tied = {"c": "b", "b": twice_a, "w[2]": twice_a}
    return sw.Parameters(model, fixed="w[1]", tied=tied, bounds={"a": (0, 1)}, shared=True)


def test_everything_on_the_host_is_float64_with_no_jax_call():
    p = with_everything()
    q = p.unconstrained()

    def work():
        for vector in (q.ravel(), np.stack([q.ravel()] * 2)):
            back = q.unravel(q.to_dict(vector))
            np.testing.assert_allclose(back.c, 0.6, rtol=1e-15)
            assert q.log_jacobian(vector).dtype == q.ravel(back).dtype == np.float64

    assert not [file for file in files_called(work) if "/jax/" in file]


@pytest.mark.parametrize(
    "twin_of",
    [copy.copy, copy.deepcopy, lambda p: PublicUnpickler(io.BytesIO(pickle.dumps(p))).load()],
)
def test_everything_pickles(twin_of):
    for p in (with_everything(), with_everything().unconstrained()):
        twin, vector = twin_of(p), np.array([0.25, 0.5, 0.75])
        assert (repr(twin), twin.bounds.tolist()) == (repr(p), p.bounds.tolist())
        back = twin.unravel(vector)
        assert back.one is back.other and not sw.diff(back, p.unravel(vector))
        report = p.report(vector, np.eye(3))
        assert (twin_of(report), twin_of(report["c"])) == (report, report["c"])


def test_a_lambda_needs_cloudpickle():
    p = sw.Parameters(Pair(np.ones(1), 0.0), tied={"b": lambda m: m.a[0] + 1})
    assert pickle.loads(cloudpickle.dumps(p)).unravel([2.0]).b == 3


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="This JAX has no references.")
def test_a_reference_is_kept_if_it_is_fixed_and_otherwise_refused():
    ref = jax.new_ref(jnp.ones(2))
    with raises(sw.LeafError, "b is a jax.Ref", "ref[...]", "fixed='b'"):
        sw.Parameters(Pair(1.0, ref))
    p = sw.Parameters(Pair(1.0, ref), fixed="b")
    assert p.unravel([2.0]).b is ref and p.report([2.0])["b[1]"].value == 1
    p = sw.Parameters(Pair(1.0, ref[...]), fixed="a")
    assert p.unravel(ref).b.tolist() == [1, 1]
    with raises(sw.LeafError, "b is a jax.Ref"):
        p.ravel(Pair(1.0, ref))


def test_donation():
    consume = jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)
    p, vector = sw.Parameters(Pair(arr(1, 2), arr(0, 0)), tied={"b": "a"}), arr(3, 4)
    consume(p.unravel(vector)), consume(p.ravel())
    assert (p.unravel(vector).b.tolist(), p.ravel().tolist()) == ([3, 4], [1, 2])

    model = Pair(arr(1, 2), Bag(data=arr(5, 6)))
    p = sw.Parameters(model, fixed="b")
    for _ in range(3):
        assert consume(p.unravel(vector)).b.data.tolist() == [-5, -6]
    assert model.b.data.tolist() == [5, 6]

    large = sw.Parameters(Pair(arr(1, 2), Bag(data=jnp.zeros(2**22 + 1, "f4"))), fixed="b")
    consume(jax.tree.map(jnp.copy, large.unravel(vector)))
    consume(large.unravel(vector))
    with raises(sw.LeafError, "at b.data has been deleted", "jnp.copy"):
        large.unravel(vector)
    consume(model.a)
    with raises(sw.LeafError, "at a has been deleted"):
        p.ravel()


@pytest.mark.parametrize("first", [False, True])
def test_x64_may_be_switched_after_first_use(first):
    model = Bag(a=0.1, b=0.0, w=np.array([0.1, 0.2, 0.3]), data=np.full(2000, 0.1))
    options = {"fixed": ["w[1]", "data"], "bounds": {"a": (0, 0.7), "w[2]": (0.1, None)}}
    q = sw.Parameters(model, tied={"b": lambda m: m.a / 3}, **options).unconstrained()
    before = jax.config.jax_enable_x64
    try:
        for x64 in (first, not first, first):
            jax.config.update("jax_enable_x64", x64)
            for unravel in (q.unravel, jax.jit(q.unravel)):
                back = unravel(jnp.asarray(q.ravel()))
                values = np.hstack([back.b, back.w, back.data[0], jnp.asarray(back.data)[1]])
                tolerance = 1e-14 if x64 else 1e-6
                np.testing.assert_allclose(values, [0.1 / 3, 0.1, 0.2, 0.3, 0.1, 0.1], tolerance)
                np.testing.assert_allclose(jax.jit(q.ravel)(back), q.ravel(), 100 * tolerance)
    finally:
        jax.config.update("jax_enable_x64", before)


def test_a_big_endian_leaf_as_fits_files_have():
    p = sw.Parameters([np.array([1, 2], ">f4")])
    assert jax.jit(p.unravel)(p.ravel())[0].tolist() == p.unravel(p.ravel())[0].tolist() == [1, 2]
