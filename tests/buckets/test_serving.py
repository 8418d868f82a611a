"""Which program serves a call, and what a size that none can serve gets."""

import gc
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph
from jaxgraph.rewrites import Op, rule
from tests.buckets.support import assert_same_bits, runner_of
from tests.graphs import compilations
from tests.support import assert_same, floats, ints, oracle, parse

# It has 40 positions, and a mask that must be as long as the ids.
ENCODER = parse(
    """g (int64[batch,seq] ids, float[batch,length] mask) => (float[batch,seq,6] y) {
        [lookup] words = Gather(vocabulary, ids) shape = Shape<start=1>(ids)
        [positions] places = Slice(table, zero, shape) [sum] x = Add(words, places)
        column = Unsqueeze(mask, two) [masking] masked = Mul(x, column)
        [mean] mean = ReduceMean<axes=[1]>(masked) y = Sub(masked, mean) }""",
    vocabulary=floats(9, 6),
    table=floats(40, 6),
    zero=ints(0),
    two=ints(2),
)
UNIQUE = parse("g (float[n] x) => (y) { [distinct] y = Unique(x) }")


def feed(seq, batch=1, length=None):
    ids = np.arange(batch * seq).reshape(batch, seq) % 9
    return {"ids": ids, "mask": floats(batch, seq if length is None else length)}


def compiles_for(run, *feeds):
    """How many compilations each feed causes. All agree with the oracle."""
    counts = []
    for each in feeds:
        with compilations() as seen:
            outputs = run(each)
        assert_same(outputs, oracle(ENCODER, each), terms=1)
        counts.append(len(seen))
    return counts


def test_the_first_signature_is_exact_and_a_dimension_opens_when_it_changes():
    model = jaxgraph.load(ENCODER)
    feeds = feed(10, 3), feed(11, 3), feed(16, 3), feed(10, 3), feed(17, 3), feed(12, 4), feed(9, 3)
    assert compiles_for(model.run, *feeds) == [1, 1, 0, 0, 1, 1, 0]
    assert "[3,10" in model.compile(feed(10, 3)).hlo()


def test_sizes_0_and_1_the_capacity_and_a_size_that_equals_another():
    model = jaxgraph.load(ENCODER)
    run = lambda inputs: model.run(inputs, buckets={"seq": [12], "length": [12]})  # noqa: E731
    assert compiles_for(run, feed(6), feed(12), feed(9), feed(2), feed(1)) == [1, 0, 0, 0, 1]
    assert run(feed(0))["y"].shape == (1, 0, 6)


def test_named_buckets_serve_from_the_first_call_and_the_default_ones_beyond_them():
    model = jaxgraph.load(ENCODER)
    run = lambda inputs: model.run(inputs, buckets={"seq": [20, 5], "length": [20]})  # noqa: E731
    assert compiles_for(run, *map(feed, (3, 5, 6, 20, 21, 24))) == [1, 0, 1, 0, 1, 0]


def test_without_buckets_every_size_is_compiled():
    model = jaxgraph.load(ENCODER)
    run = lambda inputs: model.run(inputs, buckets=False)  # noqa: E731
    assert compiles_for(run, *map(feed, (9, 10, 11, 10))) == [1, 1, 1, 0]


def test_a_program_that_was_compiled_for_the_sizes_is_used():
    model = jaxgraph.load(ENCODER)
    for seq in (9, 10):
        model.compile(feed(seq))
    assert compiles_for(model.run, feed(9), feed(10)) == [0, 0]


def test_a_valid_size_works_though_its_bucket_would_not_fit_the_model():
    model = jaxgraph.load(ENCODER)
    assert compiles_for(model.run, feed(5), feed(33), feed(40)) == [1, 1, 0]
    relu = parse("g (float[n] x) => (y) { y = Relu(x) }")
    small = jaxgraph.load(relu, limits=jaxgraph.Limits(bytes=4 * 36))
    for inputs in ({"x": floats(5)}, {"x": floats(33)}):
        assert_same(small.run(inputs), oracle(relu, inputs))


@pytest.mark.parametrize(
    "bad", [feed(41), feed(35, length=36), feed(35) | {"ids": np.full((1, 35), 9)}]
)
def test_what_the_model_cannot_take_gets_the_error_of_an_exact_program(bad):
    model = jaxgraph.load(ENCODER)
    with pytest.raises(jaxgraph.Error) as exact:
        model.run(bad, buckets=False)
    model.run(feed(34), buckets=(buckets := {"seq": [64], "length": [64]}))
    with pytest.raises(jaxgraph.Error) as padded:
        model.run(bad, buckets=buckets)
    assert str(padded.value) == str(exact.value)


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        ("y = MaxPool<kernel_shape=[6]>(x)", "a window of 6 does not fit in 4"),
        ("y = Gather<axis=2>(x, four)", "the index 4 is out of range"),
        ("y = Gather<axis=2>(x, i)", "the index 4 is out of range, outside 4 entries"),
        ("y, z = TopK(x, five)", "cannot take 5 of 4"),
        ("y = Reshape(x, thirds)", "cannot reshape"),
    ],
)
def test_a_size_that_is_too_small_is_refused_within_its_bucket(lines, complaint):
    text = f"g (float[1,1,n] x, int64 i) => (y) {{ {lines} }}"
    model = jaxgraph.load(parse(text, four=ints(4), five=ints(5), thirds=ints(-1, 3)))
    model.run({"x": floats(1, 1, 6), "i": 4}, buckets={"n": [8]})
    with pytest.raises(jaxgraph.Error, match=complaint):
        model.run({"x": floats(1, 1, 4), "i": 4}, buckets={"n": [8]})


def test_a_program_for_a_range():
    sizes = range(1, 21)
    program = jaxgraph.load(ENCODER).compile(dims={"batch": 2, "seq": sizes, "length": sizes})
    assert "seq in range(1, 21)" in repr(program)
    program.warm_up()
    feeds = [feed(seq, 2) for seq in sizes]
    assert compiles_for(program.run, *feeds) == [0] * 20
    with compilations() as seen:
        outputs = program(feed(7, 2))
    assert isinstance(outputs["y"], jax.Array) and not seen
    assert_same_bits(jax.device_get(outputs), program.run(feed(7, 2)))
    for bad in (feed(21, 2), feed(0, 2), feed(5, 3)):
        with pytest.raises(jaxgraph.Error, match=re.escape("for i64[2,seq in range(1, 21)]")):
            program.run(bad)
    for refused in (program.to_onnx, program.export):
        with pytest.raises(jaxgraph.Error, match="fixed sizes"):
            refused()


def test_a_range_may_reach_past_what_the_model_takes():
    sizes = range(30, 60)
    program = jaxgraph.load(ENCODER).compile(dims={"batch": 1, "seq": sizes, "length": sizes})
    assert compiles_for(program.run, feed(31), feed(40)) == [0, 1]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"buckets": {"sequence": [8]}}, "no input has the dimension 'sequence'"),
        ({"buckets": {"seq": 8}}, "a list of sizes"),
        ({"buckets": {"seq": []}}, "a list of sizes"),
        ({"buckets": {"seq": [0, 2.5]}}, "a list of sizes"),
        ({"buckets": [8]}, "must map dimensions"),
        ({"dims": {"seq": range(5, 5)}}, "a rising range"),
        ({"dims": {"seq": range(9, 0, -1)}}, "a rising range"),
        ({"dims": {"seq": range(1, 4)}}, "not within"),
    ],
)
def test_bad_buckets_and_ranges(options, complaint):
    model = jaxgraph.load(ENCODER)
    with pytest.raises(jaxgraph.Error, match=complaint):
        (model.compile if "dims" in options else model.run)(feed(5), **options)


def test_arrays_on_a_device_cause_no_compilation_either():
    model = jaxgraph.load(ENCODER)
    feeds = [{name: jnp.asarray(x) for name, x in feed(seq).items()} for seq in (9, 10, 11, 12)]
    model.run(feeds[0]), model.run(feeds[1])
    with compilations() as seen:
        outputs = [model.run(each)["y"] for each in feeds[2:]]
    assert not seen
    assert all(y.flags.writeable and y.flags.c_contiguous for y in outputs)


def test_threads_compile_each_bucket_once():
    model, barrier = jaxgraph.load(ENCODER), threading.Barrier(6)
    model.run(feed(3))

    def run(seq):
        barrier.wait()
        return model.run(feed(seq))

    with compilations() as seen, ThreadPoolExecutor(6) as pool:
        results = list(pool.map(run, sizes := (9, 10, 11, 17, 18, 18)))
    assert len(seen) == 2
    assert_same(results, [oracle(ENCODER, feed(seq)) for seq in sizes], terms=1)


def test_a_bounded_number_of_buckets_is_kept(monkeypatch):
    monkeypatch.setattr("jaxgraph.compiler.plan_table._BUCKETS_KEPT", 2)
    model, kept = jaxgraph.load(ENCODER), []
    model.run(feed(3))
    for seq in (5, 9, 17):
        model.run(feed(seq))
        kept += map(weakref.ref, runner_of(model).stages)
    gc.collect()
    assert [stage() is not None for stage in kept] == [False, True, True]
    assert compiles_for(model.run, feed(5)) == [1]


def test_a_pinned_dimension_stays_right_and_the_warning_names_its_node():
    model = jaxgraph.load(UNIQUE)
    with pytest.warns(jaxgraph.PerformanceWarning, match="n is pinned by node 'distinct': Unique"):
        for n in range(2, 12):
            inputs = {"x": np.ones(n, np.float32)}
            assert_same(model.run(inputs), oracle(UNIQUE, inputs))


def test_a_users_rule_sees_plain_sizes():
    seen = []

    @rule(Op("sub"))
    def look(b, root):
        seen.append(root.output.shape)

    model = jaxgraph.load(ENCODER)
    run = lambda inputs: model.run(inputs, rules=[look])  # noqa: E731
    assert compiles_for(run, feed(9), feed(10), feed(11)) == [1, 1, 0]
    assert seen[-1] == (1, 16, 6) and all(type(size) is int for size in seen[-1])


def test_the_models_interface():
    model = jaxgraph.load(ENCODER)
    assert [(x.name, x.dtype, x.shape) for x in (*model.inputs, *model.outputs)] == [
        ("ids", np.int64, ("batch", "seq")),
        ("mask", np.float32, ("batch", "length")),
        ("y", np.float32, ("batch", "seq", 6)),
    ]
    (y,) = jaxgraph.load(UNIQUE).outputs
    assert (y.name, y.dtype, y.shape) == ("y", None, None)


def test_a_dimension_stays_open_beside_a_pinned_one_whose_imports_are_dropped(monkeypatch):
    monkeypatch.setattr("jaxgraph.compiler.plan_table._BUCKETS_KEPT", 1)
    monkeypatch.setattr("jaxgraph.compiler.buckets._IMPORTS_KEPT", 2)
    proto = parse("g (float[b,n,n] x) => (y) { y = Det(x) }")
    model, counts = jaxgraph.load(proto), []
    for b, n in (3, 2), (4, 2), (3, 3), (3, 4), (3, 2):
        with compilations() as seen:
            outputs = model.run(inputs := {"x": floats(b, n, n)}, buckets={"b": [4], "n": [8]})
        assert_same(outputs, oracle(proto, inputs), terms=1)
        counts.append(len(seen))
        gc.collect()
    assert counts == [1, 0, 1, 1, 1]
