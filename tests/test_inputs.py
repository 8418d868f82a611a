"""What a user may feed, and what they are told otherwise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph
from tests.support import assert_same, floats, ints, oracle, parse

PROTO = parse(
    """g (float[batch,3] x, int32[batch] ids, float[3] gain) => (y, z) {
        y = Mul(x, gain) a = ReduceMax<axes = [1], keepdims = 0>(x) b = Cast<to = 1>(ids)
        [sum] z = Add(a, b) }""",
    gain=floats(3),
)
FEED = {"x": floats(2, 3), "ids": np.int32([1, 2])}


@pytest.fixture(scope="module")
def model():
    return jaxgraph.load(PROTO)


@pytest.mark.parametrize(
    ("feed", "complaint"),
    [
        ({}, "missing input: 'x' (float32[batch, 3]), 'ids' (int32[batch])"),
        (FEED | {"idz": 1}, "no input 'idz'. Did you mean 'ids'? Expected: 'x' (float32"),
        (list(FEED.values()), "must be a mapping"),
        (FEED | {"x": floats(2, 4)}, "'x' has the shape [2, 4], but must be float32[batch, 3]"),
        (FEED | {"x": floats(3)}, "'x' has the shape [3]"),
        (FEED | {"x": None}, "input 'x'"),
        (FEED | {"x": [[1, 2, 3], [4]]}, "'x' is not an array"),
        (FEED | {"ids": np.int32([1, 2, 3])}, "2 in input 'x' and 3 in input 'ids'"),
        (FEED | {"ids": [0.5, 1]}, "'ids' must be int32, which cannot hold its float64 values"),
        (FEED | {"ids": [np.nan, 1]}, "cannot hold"),
        (FEED | {"ids": ints(2**31, 1)}, "cannot hold"),
        (FEED | {"ids": np.uint32([2**31, 1])}, "cannot hold"),
        (FEED | {"ids": ["1", "2"]}, "'ids' must hold int32"),
        (FEED | {"x": np.full((2, 3), 2**24 + 1)}, "cannot hold"),
        (FEED | {"x": np.full((2, 3), 1e300)}, "cannot hold"),
        (FEED | {"x": np.full((2, 3), 1j)}, "must hold float32"),
    ],
)
def test_bad_inputs_are_refused(model, feed, complaint):
    with pytest.raises(jaxgraph.Error) as caught:
        model.run(feed)
    assert complaint in str(caught.value)


@pytest.mark.parametrize(
    "changes",
    [
        {"x": FEED["x"].tolist(), "ids": [1, 2]},
        {"x": FEED["x"].astype(np.float64), "ids": np.float32([1, 2])},
        {"x": np.asfortranarray(FEED["x"]), "ids": np.array([1, 2], ">i4")},
        {"x": jnp.asarray(FEED["x"]), "ids": jnp.array([1, 2], jnp.uint8)},
    ],
)
def test_what_converts_without_loss_is_accepted(model, changes):
    assert_same(model.run(changes), oracle(PROTO, FEED))


def test_floats_may_round_and_be_infinite(model):
    x = np.array([[0.1, np.inf, np.nan]] * 2)
    expected = oracle(PROTO, FEED | {"x": x.astype(np.float32)})
    assert_same(model.run(FEED | {"x": x})["y"], expected["y"])


def test_an_initializer_that_is_an_input_may_be_overridden(model):
    for feed in (FEED, FEED | {"gain": floats(3, seed=1)}, FEED):
        assert_same(model.run(feed), oracle(PROTO, feed))


def test_each_way_to_name_a_signature_gives_the_same_program(model):
    program = model.compile(FEED)
    assert program is model.compile(dims={"batch": 2})
    assert program is model.compile({"x": (2, 3)})
    assert program is model.compile({"x": [2, 3], "ids": [7, 8]})
    assert program is model.compile({"ids": jax.ShapeDtypeStruct((2,), np.int32)})
    assert program is not model.compile(dims={"batch": 0})


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({}, "give a size for 'batch', or an example"),
        ({"dims": {"bacth": 1}}, "Did you mean 'batch'?"),
        ({"dims": {"batch": -1}}, "a whole number"),
        ({"dims": {"batch": 1.5}}, "a whole number"),
        ({"dims": [("batch", 1)]}, "must be a mapping"),
        ({"dims": {"batch": 1}, "inputs": FEED}, "'batch' is 1, but 2 in input 'x'"),
        ({"inputs": {"x": (2, 4)}}, "must be float32[batch, 3]"),
        ({"inputs": {"x": (-1, 3)}}, "cannot have the shape"),
    ],
)
def test_a_bad_signature_is_refused(model, arguments, complaint):
    with pytest.raises(jaxgraph.Error) as caught:
        model.compile(**arguments)
    assert complaint in str(caught.value)


def test_a_program_takes_only_its_own_signature(model):
    program = model.compile(FEED)
    with pytest.raises(jaxgraph.Error, match="was compiled for"):
        program.run({"x": floats(1, 3), "ids": [1]})
    with pytest.raises(jaxgraph.Error, match=r"'gain' .* compiled for its default"):
        program.run(FEED | {"gain": floats(3)})


def test_a_dimension_name_on_unrelated_axes_only_warns():
    loaded = jaxgraph.load(
        parse("g (float[N] a, float[N] b) => (y) { y = Concat<axis = 0>(a, b) }")
    )
    with pytest.warns(UserWarning, match="'N' should have one size"):
        assert loaded.run({"a": floats(1), "b": floats(2)})["y"].shape == (3,)


def test_an_input_without_a_declared_type_takes_that_of_its_example():
    loaded = jaxgraph.load(parse("g (x) => (y) { y = Neg(x) }"))
    assert_same(loaded.run({"x": np.int8([1])}), {"y": np.int8([-1])})
    assert loaded.compile({"x": np.int8([1])}) is loaded.compile(
        {"x": jax.ShapeDtypeStruct((1,), np.int8)}
    )
    with pytest.raises(jaxgraph.Error, match="no element type"):
        loaded.compile({"x": (1,)})


def echo(type):
    return jaxgraph.load(parse(f"g ({type} x) => (y) {{ y = Identity(x) }}"))


class Capsule:
    """Offers nothing but DLPack's one essential method."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


class CapsuleOnDevice(Capsule):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack_device__ = array.__dlpack_device__


@pytest.mark.parametrize(
    ("type", "given", "expected"),
    [
        ("float", 0.1, np.array(0.1, np.float32)),
        ("float", np.float64(2), np.array(2, np.float32)),
        ("int64", 2**62 + 1, np.array(2**62 + 1)),
        ("bool", True, np.array(True)),
        ("int64[N]", [], ints()),
        ("int64[N]", [2**53 + 1, 1.0], ints(2**53 + 1, 1)),
        ("uint64[N]", [2**63 + 1, 1], np.array([2**63 + 1, 1], np.uint64)),
        ("int64[N]", np.int32([-1, 2**31 - 1]), ints(-1, 2**31 - 1)),
        ("int64[N]", np.arange(9)[::-4], ints(8, 4, 0)),
        ("int64[N]", np.broadcast_to(np.int64(7), 2), ints(7, 7)),
        ("int64[N]", Capsule(ints(2**40, 0, 1)[::2]), ints(2**40, 1)),
        ("int64[N]", Capsule(np.int32([1, 2])), ints(1, 2)),
        ("float[N]", CapsuleOnDevice(jnp.array([1.5], jnp.bfloat16)), np.float32([1.5])),
    ],
)
def test_an_input_arrives_unchanged(type, given, expected):
    model = echo(type)
    assert_same(model.run({"x": given}), {"y": expected})
    assert_same(np.asarray(model.compile({"x": expected})({"x": given})["y"]), expected)


@pytest.mark.parametrize(
    ("type", "given", "complaint"),
    [
        ("int64[N]", [2**63], "cannot hold"),
        ("int64[N]", [2**63, -1], "cannot hold"),
        ("int64[N]", [2**64], "must hold int64"),
        ("uint64[N]", [-1], "cannot hold"),
        ("uint64[N]", jnp.int32([-1]), "cannot hold"),
        ("double[N]", ints(2**53 + 1), "cannot hold"),
        ("double[N]", [2**53 + 1, 0.5], "cannot hold"),
        ("float[N]", [2**24 + 1, 0.5], "cannot hold"),
        ("float[N]", jnp.int32([2**24 + 1]), "cannot hold"),
        ("bool[N]", [2], "cannot hold"),
        ("int32[N]", Capsule(ints(2**31)), "cannot hold"),
    ],
)
def test_a_conversion_never_changes_an_integer(type, given, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        echo(type).run({"x": given})


def test_an_array_on_the_device_is_widened_there(monkeypatch):
    monkeypatch.delattr("jaxgraph.compiler.inputs._converted")
    y = echo("int64[2]").compile()({"x": jnp.int32([1, -2])})["y"]
    assert_same(np.asarray(y), ints(1, -2))


@pytest.mark.pytorch
@pytest.mark.parametrize(
    ("type", "dtype"),
    [("float", "float32"), ("double", "float64"), ("bfloat16",) * 2, ("float", "bfloat16")],
)
def test_pytorch_tensors(type, dtype):
    torch = pytest.importorskip("torch")
    model = echo(f"{type}[M,N]")
    whole = torch.arange(12.0, dtype=getattr(torch, dtype), requires_grad=True).reshape(3, 4)
    for tensor in (whole, whole.T, whole[1:, ::2], whole[1:], whole[:1].expand(2, 4)):
        assert model.run({"x": tensor})["y"].tolist() == tensor.tolist()
        assert model.compile({"x": tensor})({"x": tensor})["y"].tolist() == tensor.tolist()
    transposed = CapsuleOnDevice(whole.detach().T)
    assert model.run({"x": transposed})["y"].tolist() == whole.T.tolist()
    assert echo("int64[1]").run({"x": torch.tensor([2**40])})["y"] == 2**40
    negated_lazily = torch.tensor([1j]).conj().imag
    assert echo("float[1]").run({"x": negated_lazily})["y"] == -1
    for tensor in (whole.detach().to_sparse(), whole.to("meta")):
        with pytest.raises(jaxgraph.Error, match="'x' is not an array"):
            model.run({"x": tensor})


def test_a_first_run_may_happen_while_the_user_traces():
    model, expected = jaxgraph.load(PROTO), oracle(PROTO, FEED)
    assert_same(np.asarray(jax.jit(lambda: model.run(FEED)["y"])()), expected["y"])
    assert_same(model.run(FEED), expected)


def test_an_array_of_records_is_refused():
    model = jaxgraph.load(parse("g (float[2] x) => (y) { y = Neg(x) }"))
    with pytest.raises(jaxgraph.Error, match="'x' must hold"):
        model.run({"x": np.zeros(2, [("a", "f4"), ("b", "f4")])})
