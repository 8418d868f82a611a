"""No tensor and no buffer above the limit is allocated, and running out below it is an Error."""

import json

import jax
import numpy as np
import pytest

import jaxgraph
from jaxgraph import Limits
from tests.files.capped import run_capped
from tests.limits.greedy import CASES, N
from tests.support import assert_same, floats, ints, oracle, parse


def test_greedy_models_are_refused_under_a_cap_on_memory():
    lines = run_capped("from tests.limits.greedy import main; main()").splitlines()
    outcomes, wrong = dict(map(json.loads, lines)), {}
    assert list(outcomes) == list(CASES)
    for name, message in outcomes.items():
        limit = name.partition(":")[0]
        words = ["'node'", f"Limits({limit}=", f"--max-{limit}"]
        if not all(each in message for each in (["enough memory"] if limit == "memory" else words)):
            wrong[name] = message
    assert not wrong, json.dumps(wrong, indent=1)


def test_the_limit_is_exact_and_can_be_raised():
    proto, feed = (
        parse("g (float[4] x) => (y) { [tile] y = Tile(x, n) }", n=ints(8)),
        {"x": floats(4)},
    )
    with pytest.raises(jaxgraph.Error, match=r"'tile'.*f32\[32\].*128 bytes, and the limit is 127"):
        jaxgraph.load(proto, limits=Limits(bytes=127)).run(feed)
    assert_same(jaxgraph.load(proto, limits=Limits(bytes=128)).run(feed), oracle(proto, feed))


def test_the_default_fits_a_large_embedding_and_the_logits_of_a_long_batch():
    text = "g (float[32,8192,8192] x, float[8192,256000] w) => (y) { y = MatMul(x, w) }"
    fn, params = jaxgraph.load(parse(text)).to_jax()
    shapes = {"x": (32, 8192, 8192), "w": (8192, 256_000)}
    inputs = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    assert jax.eval_shape(fn, params, inputs)["y"].shape == (32, 8192, 256_000)


def test_a_tensor_that_would_crash_the_cpu_compiler_is_refused():
    model = jaxgraph.load(parse("g (int8[N] x) => (y) { [negate] y = Neg(x) }"))
    with pytest.raises(jaxgraph.Error, match=r"'negate'.*2\*\*35 elements"):
        model.compile(dims={"N": 2**36}, target="cpu")


def test_export_and_dump_heed_the_models_own_limit():
    text = "g (float[N] x) => (y) { [wide] big = Expand(x, shape) y = Gather(big, zero) }"
    proto, feed = parse(text, shape=ints(100, 2), zero=ints(0)), {"x": floats(2)}
    with pytest.raises(jaxgraph.Error, match=r"'wide'.*800 bytes"):
        jaxgraph.load(proto, limits=Limits(bytes=799)).compile(feed).dump(feed)
    size = 3 * 2**33  # past the default limit, at 16 bytes each
    proto = parse("g (complex128[N] x) => (y) { y = Identity(x) }")
    large = jaxgraph.load(proto, limits=Limits(bytes=16 * size)).compile(dims={"N": size})
    assert [node.op_type for node in large.to_onnx().graph.node] == ["Identity"]


def test_a_broadcast_may_be_larger_while_only_its_shape_or_a_part_is_read():
    text = """g (float[2] x) => (size, part, rows) {
        big = Expand(x, shape) size = Shape(big)
        part = Slice(big, zero, three) rows = Gather(big, three) }"""
    proto, x = parse(text, shape=ints(N, 2), zero=ints(0), three=ints(3)), floats(2)
    expected = {"size": ints(N, 2), "part": np.tile(x, (3, 1)), "rows": x[None]}
    assert_same(jaxgraph.load(proto).run({"x": x}), expected)


@pytest.mark.parametrize("shape", [(2**40, 2**40), (0, 2**40, 2**40)])
def test_no_tensor_may_overflow_an_address(shape):
    text = "g () => (y) { [wide] big = ConstantOfShape(shape) y = Shape(big) }"
    with pytest.raises(jaxgraph.Error, match=r"'wide'.*64 bits"):
        jaxgraph.load(parse(text, shape=ints(*shape))).compile()


def test_a_branch_that_is_too_large_is_refused_only_when_it_is_taken():
    text = """g (float[1] x, bool c) => (y) { y = If(c) <
        then_branch = t () => (a) { [big] a = Expand(x, shape) },
        else_branch = e () => (b) { b = Neg(x) }> }"""
    model, x = jaxgraph.load(parse(text, shape=ints(1000)), limits=Limits(bytes=100)), floats(1)
    assert_same(model.run({"x": x, "c": False}), {"y": -x})
    with pytest.raises(jaxgraph.Error, match=r"'big'.*--max-bytes"):
        model.run({"x": x, "c": True})


def test_the_buffer_that_xla_plans_counts_though_each_tensor_fits():
    text = """g (float[64,64] x) => (y) {
        a = MatMul(x, x) b = MatMul(a, x) c = MatMul(b, a) d = MatMul(c, b) y = MatMul(d, a) }"""
    with pytest.raises(jaxgraph.Error, match=r"XLA plans a buffer.*node 'MatMul#.*--max-bytes"):
        jaxgraph.load(parse(text), limits=Limits(bytes=64 * 64 * 4)).compile()


def test_a_scan_output_that_the_host_collects_stops_at_the_limit():
    text = """g (float[4] x, int64 n) => (y) { [loop] y = Loop(, yes) <
        body = b (i, c) => (again, row) { again = Less(i, n) row = Neg(x) }> }"""
    model, x = jaxgraph.load(parse(text, yes=np.array(True)), limits=Limits(bytes=160)), floats(4)
    assert_same(model.run({"x": x, "n": 9}), {"y": np.tile(-x, (10, 1))})
    with pytest.raises(jaxgraph.Error, match=r"'loop'.*176 bytes.*--max-bytes"):
        model.run({"x": x, "n": 2**60})


@pytest.mark.parametrize("value", [-1, 1.5, "1", None, True, 2**63])
def test_a_limit_is_a_whole_number(value):
    with pytest.raises(jaxgraph.Error, match="the limit bytes must be a whole number"):
        Limits(bytes=value)


def test_load_takes_only_limits():
    with pytest.raises(jaxgraph.Error, match=r"must be a jaxgraph\.Limits"):
        jaxgraph.load(parse("g (float[1] x) => (x) {}"), limits={"nodes": 5})
