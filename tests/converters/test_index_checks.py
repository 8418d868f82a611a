"""Indices that are out of range only at run time: `run` raises, and nothing else wraps."""

import jax
import numpy as np
import onnx
import onnx.compose
import pytest

import jaxgraph
from jaxgraph.rewrites.recognize import norms
from jaxgraph.rewrites.simplify import lookups
from tests.provenance.audit import faults
from tests.support import Fixed, agree, assert_same, floats, ints, one_node, ops, oracle, parse

X, Q, PAST = floats(3, 4), floats(1, 1, 16), floats(1, 1, 6, 16)
TABLES = floats(5, 2), floats(5, 2, seed=1)
MICROSOFT = {"domain": "com.microsoft"}
GROUPED = {"num_heads": 1, "kv_num_heads": 1, "outputs": 3, **MICROSOFT}
EMBEDDING = floats(7, 4), floats(5, 4), floats(2, 4), floats(4), floats(4)
ONE, WRAPS = np.int32([[1]]), 2**32 + 1


def case(op_type, inputs, position, allowed, **node):
    """The last element of the input at `position` may be anything in `allowed`."""
    return one_node(op_type, *inputs, opset=24, **node), f"in{position}", allowed


CASES = {
    "gather": case("Gather", [X, ints(0, 1)], 1, range(-4, 4), axis=1),
    "scalar": case("Gather", [X, np.int32(1)], 1, range(-3, 3)),
    "gather_nd": case("GatherND", [X, ints(2, 1)[None]], 1, range(-4, 4)),
    "batched": case("GatherND", [X, ints(0, 1, 1)[:, None]], 1, range(-4, 4), batch_dims=1),
    "elements": case("GatherElements", [X, ints(0, 1)[None]], 1, range(-3, 3)),
    "scatter": case("ScatterElements", [X, ints(0, 1)[None], floats(1, 2)], 1, range(-3, 3)),
    "scatter_nd": case("ScatterND", [X, ints(2, 1), floats()], 1, range(-4, 4), reduction="add"),
    "cache": case("TensorScatter", [X[None], X[None, :1] + 1, ints(1)], 2, range(3), axis=1),
    "reverse": case("ReverseSequence", [X, ints(1, 2, 3, 1)], 1, range(4)),
    "loss": case("SoftmaxCrossEntropyLoss", [X, ints(9, 0, 1)], 1, range(-4, 4), ignore_index=9),
    "unpool": case(
        "MaxUnpool", [X[None, :1, :2], ints(0, 1)[None, None]], 1, range(3), kernel_shape=[2]
    ),
    "rnn": case(
        "RNN",
        [X[:, None], floats(1, 2, 4), floats(1, 2, 2), None, ONE[0]],
        4,
        range(4),
        hidden_size=2,
    ),
    "attention": case("Attention", [PAST, PAST, PAST, None, None, None, ints(1)], 6, range(7)),
    "rotary": case("RotaryEmbedding", [X[None, None], *TABLES, ints(0, 1, 1)[None]], 3, range(5)),
    "its_twin": case(
        "RotaryEmbedding", [X[None, None], ints(0, 1, 1)[None], *TABLES], 1, range(5), **MICROSOFT
    ),
    "given": case(
        "GroupQueryAttention",
        [
            Q,
            Q,
            Q,
            PAST,
            PAST,
            ONE[0],
            Fixed(np.int32(6)),
            floats(8, 8),
            floats(8, 8),
            ints(1)[None],
        ],
        9,
        range(8),
        do_rotary=1,
        **GROUPED,
    ),
    "blocks": case(
        "MatMulNBits",
        [
            floats(1, 32),
            Fixed(np.ones((2, 2, 8), np.uint8)),
            Fixed(floats(4)),
            None,
            np.ones(32, np.int32),
        ],
        4,
        range(2),
        K=32,
        N=2,
        block_size=16,
        **MICROSOFT,
    ),
    "cached": case(
        "GroupQueryAttention",
        [Q, Q, Q, PAST, PAST, ONE[0], Fixed(np.int32(6))],
        5,
        range(6),
        **GROUPED,
    ),
    **{
        name: case(
            "EmbedLayerNormalization",
            [ONE, ONE, *EMBEDDING, None, ONE],
            position,
            range(count),
            outputs=2,
            **MICROSOFT,
        )
        for name, position, count in [("words", 0, 7), ("segments", 1, 2), ("positions", 8, 5)]
    },
}


@pytest.fixture(scope="module")
def packed():
    """All cases side by side, in one program."""
    whole, feed = (
        parse('<ir_version: 10, opset_import: ["": 24, "com.microsoft": 1]> g () => () {}'),
        {},
    )
    for name, ((model, inputs), _, _) in CASES.items():
        whole.graph.MergeFrom(onnx.compose.add_prefix_graph(model.graph, f"{name}."))
        feed |= {f"{name}.{key}": value for key, value in inputs.items()}
    return agree(whole, feed), feed


def ending_in(array, value):
    changed = np.array(array)
    changed.flat[-1] = value
    return changed


@pytest.mark.parametrize("name", CASES)
def test_run_raises_where_onnx_runtime_does(packed, name):
    (program, feed), ((model, inputs), input, allowed) = packed, CASES[name]
    key, limits = f"{name}.{input}", np.iinfo(inputs[input].dtype)
    for index in allowed[0], allowed[-1]:
        changed = ending_in(inputs[input], index)
        oracle(model, inputs | {input: changed})
        program.run(feed | {key: changed})
    for index in allowed[0] - 1, allowed[-1] + 1:
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            oracle(model, inputs | {input: ending_in(inputs[input], index)})
    for index in allowed[0] - 1, allowed[-1] + 1, min(WRAPS, limits.max), limits.min:
        complaint = rf"'{name}\.node'.* {index} is .*{allowed[0]}\.\.{allowed[-1]}\b"
        with pytest.raises(jaxgraph.Error, match=complaint):
            program.run(feed | {key: ending_in(inputs[input], index)})


@pytest.mark.parametrize("name", ["gather", "gather_nd", "batched", "elements", "loss", "rotary"])
def test_a_call_reads_nan_and_does_not_wrap(packed, name):
    (program, feed), key = packed, f"{name}.{CASES[name][1]}"
    for index in WRAPS, 2 - WRAPS:
        assert np.isnan(program(feed | {key: ending_in(feed[key], index)})[f"{name}.out0"]).any()


@pytest.mark.parametrize("name", ["scatter_nd", "cache"])
def test_a_call_writes_nothing(packed, name):
    (program, feed), key = packed, f"{name}.{CASES[name][1]}"
    y = program(feed | {key: ending_in(feed[key], WRAPS)})[f"{name}.out0"]
    np.testing.assert_array_equal(y, feed[f"{name}.in0"])


def test_images_of_regions_and_a_circular_start():
    images, box = floats(2, 1, 4, 4), np.float32([[2, 0, 0, 2, 2]])
    for complaint, (model, feed) in {
        "index 2 .* 2 entries": one_node("MaxRoiPool", images, box, pooled_shape=[1, 1]),
        f"index {WRAPS} .* 2 entries": one_node("RoiAlign", images, box[:, 1:], ints(WRAPS)),
        "index -1 ": one_node(
            "TensorScatter", X[None], X[None], ints(-1), opset=24, mode="circular"
        ),
    }.items():
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            oracle(model, feed)
        with pytest.raises(jaxgraph.Error, match=complaint):
            jaxgraph.load(model).run(feed)


QUANTIZED = parse(
    """g (int64[2] ids) => (float[2,3] y, float[2,3] z) {
        [lookup] codes = Gather(table, ids)
        y = DequantizeLinear(codes, scale, zero)
        real = Cast<to = 1>(codes)
        z = Mul(real, scale)
    }""",
    table=np.arange(18, dtype=np.uint8).reshape(6, 3),
    scale=np.float32(0.5),
    zero=np.uint8(3),
)


@pytest.mark.parametrize("optimize", [True, False])
def test_a_quantized_table_gives_nan_where_nothing_can_raise(optimize):
    model, feed = jaxgraph.load(QUANTIZED), {"ids": ints(-6, 2**32 + 5)}
    program, (function, params) = model.compile(optimize=optimize), model.to_jax(optimize=optimize)
    expected = oracle(QUANTIZED, {"ids": ints(-6, 0)})
    with jax.enable_x64(True):
        exported = program.export().call(feed)
    for outputs in program(feed), function(params, feed), exported:
        for name, rows in outputs.items():
            assert_same(np.asarray(rows)[0], expected[name][0])
            assert np.isnan(np.asarray(rows)[1]).all()
    with pytest.raises(jaxgraph.Error, match=r"'lookup'.* 4294967301 .* 6 entries"):
        model.run(feed, optimize=optimize)
    assert faults(program) == []
    assert "reduce" not in program.export().mlir_module().split("#loc")[0]
    assert "reduce" not in str(jax.make_jaxpr(function)(params, {"ids": np.int32([0, 1])}))
    written = [node.op_type for node in program.to_onnx().graph.node]
    assert sorted(written) == ["Cast", "DequantizeLinear", "Gather", "Mul"]


def test_what_cannot_fail_or_is_unused_is_not_checked():
    model = parse(
        """g (float[3,4] x, int64[2] i) => (a, b, c, d, shape) {
            clamped = Clip(i, zero, two)  a = Gather(x, clamped)
            wrapped = Mod(i, two)  b = Gather(x, wrapped)
            best = ArgMax(x)  c = Gather(x, best)
            d = Gather(x, two)
            unused = Gather(x, i)
            measured = Gather(x, i)  shape = Shape(measured)
        }""",
        zero=np.int64(0),
        two=np.int64(2),
    )
    program = agree(model, {"x": X, "i": ints(0, -1)})
    assert "reduce_max" not in ops(program) and len(program.graph.outputs) == 5
    program.run({"x": X, "i": ints(99, -99)})
    assert program.explain("Gather#7").fate == "dead"


def test_a_clamp_that_is_too_wide_is_checked_and_the_first_failure_is_named():
    model = parse(
        """g (int64[3] x, int64[2] i) => (y) {
            clamped = Clip(i, zero, three)
            [first] j = Gather(x, clamped)  [second] y = Gather(x, j)
        }""",
        zero=np.int64(0),
        three=np.int64(3),
    )
    program = agree(model, {"x": ints(1, 2, 7), "i": ints(-5, 1)})
    for i, complaint in (ints(0, 9), "'first'.* index 3 "), (ints(0, 2), "'second'.* index 7 "):
        with pytest.raises(jaxgraph.Error, match=complaint):
            program.run({"x": ints(1, 2, 7), "i": i})


CONTROL = parse(
    """g (float[3] x, int64[3] next, bool which, int64 i, int64 j, int64 count, int64[3] steps)
        => (picked, last, rows) {
        picked = If(which) <
            then_branch = t () => (float a) { [then] a = Gather(x, i) },
            else_branch = e () => (float b) { [else] b = Gather(x, j) }>
        last = Loop(count, yes, zero) <
            body = b (int64 n, bool go, int64 at) => (bool on, int64 to) {
            [chase] to = Gather(next, at)
            on = Equal(to, to)
        }>
        rows = Scan(steps) <num_scan_inputs = 1, body = s (int64 step) => (float row) {
            row = If(which) <
                then_branch = t () => (float c) { [nested] c = Gather(x, step) },
                else_branch = e () => (float d) { d = Gather(x, zero) }>
        }>
    }""",
    yes=np.array(True),
    zero=np.int64(0),
)


@pytest.mark.parametrize("optimize", [True, False])
def test_only_the_bodies_that_ran_count(optimize):
    given = {"x": X[0, :3], "next": ints(1, 5, 0), "which": True, "i": 0, "j": 9, "count": 2}
    feed = {name: np.array(x) for name, x in (given | {"steps": ints(0, 1, 2)}).items()}
    program = agree(CONTROL, feed, optimize=optimize)
    assert {"if", "while", "scan"} <= set(ops(program)) and faults(program) == []
    idle = {"which": False, "i": 9, "j": 1, "count": 0, "steps": ints(9, 9, 9)}
    idle = feed | {name: np.array(x) for name, x in idle.items()}
    assert_same(program.run(idle), oracle(CONTROL, idle))
    for changes, complaint in [
        ({"i": 3}, "'then'.* index 3 "),
        ({"which": False}, "'else'.* index 9 "),
        ({"count": 2**62}, "'chase'.* index 5 "),  # and it stops there
        ({"steps": ints(4, 8, 0)}, "'nested'.* index 4 "),
    ]:
        with pytest.raises(jaxgraph.Error, match=complaint):
            program.run(feed | changes)
    with pytest.raises(jaxgraph.Error, match=r"'nested'.* index 4 "):
        program.dump(feed | changes)


def test_each_stage_is_checked():
    model = parse("""g (float[4] x, int64[2] i, float[3] mask) => (y) {
        [early] a = Gather(x, i)  found = NonZero(mask)  [late] y = Gather(a, found)
    }""")
    feed = {"x": X[0], "i": ints(0, 1), "mask": np.float32([0, 1, 0])}
    program, late = agree(model, feed), {"mask": np.float32([0, 0, 1])}
    for changes, complaint in ({"i": ints(4, 0)}, "'early'.* 4 "), (late, "'late'.* index 2 "):
        with pytest.raises(jaxgraph.Error, match=complaint):
            program.run(feed | changes)
    assert np.isnan(program(feed | late)["y"]).all()


@pytest.mark.parametrize("types", [2, 1])
def test_a_gpu_looks_up_in_one_kernel_and_checks_in_another(types):
    """Its rules, on the CPU. Only indices of one size share a reduction."""
    model = parse(
        f"""g (int64[2] ids, int64[{types}] types) => (y) {{
            [word] a = Gather(w, ids)  [type] b = Gather(t, types)
            total = Add(a, b)  y = LayerNormalization(total, scale, bias)
        }}""",
        **dict(zip(["w", "t", "scale", "bias"], [*EMBEDDING[:2], *EMBEDDING[3:]], strict=True)),
    )
    rules = [norms.recognize_embed_layer_norm, lookups.store_embedding_sum, lookups.merge_maxima]
    feed = {"ids": ints(6, -7), "types": ints(4, 0)[:types]}
    program = agree(model, feed, rules=rules)
    assert (ops(program).count("stored"), ops(program).count("reduce_max")) == (1, 3 - types)
    with pytest.raises(jaxgraph.Error, match=r"'type'.* index -6 .* 5 entries"):
        program.run(feed | {"types": ints(-6, 0)[:types]})


def test_a_loop_on_the_host_and_a_score_modifier_are_checked():
    model = parse(
        """<ir_version: 10, opset_import: ["": 24, "ai.onnx.preview": 1]>
        g (float[1,1,6,16] q, float[2] table, int64 i, int64 count) => (y, grown) {
            y = ai.onnx.preview.FlexAttention <score_mod = add (float[] s) => (float[] t) {
                [bias] b = Gather(table, i)  t = Add(s, b)
            }> (q, q, q)
            grown = Loop(count, yes, table) <body = b (int64 n, bool go, float[] x) => (on, more) {
                [step] item = Gather(table, n)  more = Concat<axis = 0>(x, x)
                on = Equal(item, item)
            }>
        }""",
        yes=np.array(True),
    )
    feed = {"q": PAST, "table": floats(2), "i": np.int64(1), "count": np.int64(2)}
    program = jaxgraph.load(model).compile(feed)
    assert_same(program.run(feed)["grown"], np.tile(floats(2), 4))
    for changes, complaint in ({"i": 2}, "'bias'.* index 2 "), ({"count": 3}, "'step'.* index 2 "):
        with pytest.raises(jaxgraph.Error, match=complaint):
            program.run(feed | changes)
