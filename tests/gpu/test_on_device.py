"""What only a run shows: numbers, cuDNN's masks, buckets, state and the profile."""

import jax
import numpy as np
import pytest

import jaxgraph
from benchmarks import generation, llama
from tests.gpu_hlo import attention_masks
from tests.provenance.networks import looping, residual, transformer
from tests.state import decoders
from tests.support import assert_same, floats, one_node, oracle, parse, reference_session

# The norm of the error over that of the result: a few roundings to 24, 11 or 8 bits.
BOUNDS = {"highest": 1e-5, None: 2**-8, "float16": 2**-8, "bfloat16": 2**-5}


def assert_near(actual, expected, precision):
    for name, wanted in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (wanted.dtype, wanted.shape)
        assert np.linalg.norm(actual[name] - wanted) <= BOUNDS[precision] * np.linalg.norm(wanted)


def precisions(target):
    """On the CPU, where only the tests are being checked, one is enough."""
    return list(BOUNDS) if target == "gpu" else ["bfloat16"]


@pytest.mark.parametrize("network", [transformer, residual])
def test_numbers(target, network):
    model, feed = network()
    for precision in precisions(target):
        program = jaxgraph.load(model).compile(feed, target=target, precision=precision)
        assert {x.device.platform for x in program(feed).values()} == {target}
        assert_near(program.run(feed), oracle(model, feed), precision)


def test_integer_products_are_exact(target):
    rng = np.random.default_rng(0)
    model = parse(
        "g (int8[17,70] x) => (int32[17,131] y) { y = MatMulInteger(x, w) }",
        w=rng.integers(-128, 128, (70, 131), np.int8),
    )
    feed = {"x": rng.integers(-128, 128, (17, 70), np.int8)}
    assert_same(jaxgraph.load(model).run(feed, target=target), oracle(model, feed))


KEPT = np.broadcast_to(np.arange(32) < np.array([32, 5]).reshape(2, 1, 1, 1), (2, 1, 32, 32))


@pytest.mark.parametrize(
    ("length", "mask", "is_causal", "expected"),
    [
        (32, None, 0, ("NO_MASK", False)),
        (33, None, 1, ("CAUSAL", False)),
        (32, KEPT, 0, ("NO_MASK", True)),
        (32, KEPT, 1, ("CAUSAL", True)),
    ],
    ids=["none", "causal", "bias", "causal-bias"],
)
def test_cudnns_masks(target, length, mask, is_causal, expected):
    q, k, v = (floats(2, heads, length, 64, seed=i) for i, heads in enumerate((4, 2, 2)))
    model, feed = one_node("Attention", q, k, v, mask, opset=23, is_causal=is_causal)
    program = jaxgraph.load(model).compile(feed, target=target, precision="bfloat16")
    assert_near(program.run(feed), oracle(model, feed), "bfloat16")
    assert attention_masks(program.hlo()) == ([expected] if target == "gpu" else [])


@pytest.mark.parametrize(
    ("mask", "is_causal", "expected"),
    [
        ("", 0, ("PADDING", False)),
        ("", 1, ("PADDING_CAUSAL", False)),
        (", m", 0, ("PADDING", True)),
    ],
    ids=["lengths", "causal-lengths", "bias-lengths"],
)
def test_one_bucket_serves_several_lengths(target, mask, is_causal, expected):
    model = parse(
        f"""g (float[2,2,n,64] x, float[n,n] m) => (float[2,2,n,64] y) {{
          k = Sin(x)  y = Attention<is_causal = {is_causal}>(x, k, x{mask}) }}""",
        opset=23,
    )
    options = {"dims": {"n": range(25, 33)}, "target": target, "precision": "bfloat16"}
    program = jaxgraph.load(model).compile(**options)
    for length in (25, 32, 27):
        feed = {"x": floats(2, 2, length, 64), "m": floats(length, length)}
        assert_near(program.run(feed), oracle(model, feed), "bfloat16")
    assert attention_masks(program.hlo()) == ([expected] if target == "gpu" else [])


@pytest.mark.parametrize(
    "kept", [np.tri(32, dtype=bool), np.arange(32) < 31], ids=["causal", "keys"]
)
def test_cudnn_hides_a_nan_that_the_model_overwrites(target, kept):
    model = parse(
        """g (float[1,2,32,64] q, float[1,2,64,32] k) => (y) { s = MatMul(q, k)
          seen = Where(kept, s, lowest)  p = Softmax(seen)  y = MatMul(p, q) }""",
        kept=kept,
        lowest=np.float32(-np.inf),
    )
    feed = {"q": floats(1, 2, 32, 64), "k": floats(1, 2, 64, 32) / 8}
    feed["k"][..., 31] = np.nan
    program = jaxgraph.load(model).compile(feed, target=target, precision="bfloat16")
    actual, expected = ({"y": x["y"][:, :, :31]} for x in (program.run(feed), oracle(model, feed)))
    assert_near(actual, expected, "bfloat16")
    assert len(attention_masks(program.hlo())) == (target == "gpu")


def test_state_follows_a_loop_that_feeds_the_cache_back(target):
    proto = decoders.spelled_out()
    for precision in {"highest", "bfloat16"}.intersection(precisions(target)):
        ours = jaxgraph.load(proto).with_state(decoders.STATE, target=target, precision=precision)
        theirs = decoders.FeedingBack(reference_session(proto), decoders.empty_cache(1))
        for feed in decoders.steps(proto, [[1] * 5], [1, 1, 1]):
            assert_near(ours.run(feed), theirs(feed), precision)


@pytest.mark.parametrize("weights", llama.PRECISIONS)
def test_the_model_builders_decoders(target, weights):
    proto = llama.model(llama.SMALL, weights)
    model, tokens = jaxgraph.load(proto), np.random.default_rng(0).integers(100, size=(1, 8))
    stateful = model.with_state(generation.STATE, target=target)
    ours = generation.Conversation(stateful.run, model.inputs)
    theirs = generation.FeedingBack(reference_session(proto), model.inputs)
    for step in np.split(tokens, range(5, 8), axis=1):
        actual, expected = ({"logits": x.step(step).astype(np.float32)} for x in (ours, theirs))
        assert_near(actual, expected, "float16")


def profiled(model, feed, target):
    """Without the inputs' copies to the device, which belong to no node."""
    program = jaxgraph.load(model).compile(feed, target=target)
    with jax.enable_x64(True):
        return program, program.profile(jax.device_put(feed, jax.devices(target)[0]), runs=3)


@pytest.mark.parametrize(("network", "is_named"), [(transformer, True), (residual, False)])
def test_the_profile_has_every_kernel_once(target, network, is_named):
    model, feed = network()
    model = type(model).FromString(model.SerializeToString())
    for node in () if is_named else model.graph.node:
        node.ClearField("name")
    program, profile = profiled(model, feed, target)
    calls = {kernel.name: kernel.calls for kernel in profile.kernels if kernel.nodes}
    assert calls == {kernel.name: 1 for kernel in program.kernels()}
    assert profile.named_fraction > 0.9


def test_the_profile_counts_a_loops_iterations(target):
    _, profile = profiled(*looping(), target)
    assert max(kernel.calls for kernel in profile.kernels if kernel.flops > 100) == 20
