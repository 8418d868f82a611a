"""Quantized and 16-bit weights stay as small as they are stored."""

import ml_dtypes
import numpy as np
import pytest

import jaxgraph
from jaxgraph.rewrites import pipeline
from jaxgraph.rewrites.engine.rules import RuleContext
from tests.graphs import declined, execute, imported
from tests.support import Fixed, agree, assert_same, floats, one_node, ops, oracle, parse

DEPTH, COLUMNS = 128, 160
RNG = np.random.default_rng


def codes(*shape, count=256):
    return RNG(shape).integers(count, size=shape).astype(np.uint8)


def n_bits(rows, bits=4, block=32, has_zeros=False, dtype=np.float32, depth=DEPTH, columns=COLUMNS):
    blocks = -(-depth // block)
    scales = (RNG(0).random((columns, blocks)) / 2**bits).astype(dtype)
    zeros = Fixed(codes(columns, -(-blocks * bits // 8))) if has_zeros else None
    inputs = floats(1, rows, depth, dtype=dtype), Fixed(codes(columns, blocks, block * bits // 8))
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    return one_node("MatMulNBits", *inputs, Fixed(scales), zeros, domain="com.microsoft", **sizes)


def weight_bytes(program):
    weights = {node.attrs["value"] for node in program.graph if node.op == "weight"}
    return sum(each.type.nbytes for each in weights)


@pytest.mark.parametrize(
    ("rows", "form", "op"),
    [
        (1, {}, "packed_slab_matmul"),
        (3, {"block": 16, "has_zeros": True}, "packed_slab_matmul"),
        (1, {"bits": 2, "block": 128}, "packed_slab_matmul"),
        (2, {"bits": 8, "has_zeros": True}, "packed_slab_matmul"),
        (20, {"has_zeros": True}, "unpack_words"),
        (20, {"bits": 2}, "unpack_words"),
    ],
)
def test_blocks_of_codes(rows, form, op):
    model, feed = n_bits(rows, **form)
    program = agree(model, feed)
    assert op in ops(program)
    assert weight_bytes(program) <= 1.1 * model.ByteSize()


@pytest.mark.parametrize("huge", [-1e9, 1e38, np.inf])
@pytest.mark.parametrize("form", [{}, {"bits": 2}, {"bits": 8, "has_zeros": True}])
def test_a_huge_input_is_multiplied_by_the_dequantized_weight(form, huge):
    """Where that is 0, the other inputs still count."""
    model, feed = n_bits(1, **form)
    feed["in0"][0, 0, 5] = huge
    program = jaxgraph.load(model).compile(feed)
    assert "packed_slab_matmul" in ops(program)
    assert_same(program.run(feed), oracle(model, feed), terms=1)


@pytest.mark.parametrize("rows", [1, 20])
def test_codes_that_stand_for_float16(rows):
    agree(*n_bits(rows, dtype=np.float16), 3e-3)


def test_a_last_block_that_is_not_full_keeps_the_plain_form():
    assert "dequantize" in ops(agree(*n_bits(1, depth=DEPTH + 8)))


def test_few_rows_and_many_share_their_weights():
    model, _ = n_bits(1)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "n"
    loaded = jaxgraph.load(model)
    graphs = [loaded.compile(dims={"n": n}).graph for n in (1, 20)]
    few, many = ({x.attrs["value"] for x in graph if x.op == "weight"} for graph in graphs)
    assert few == many


def dequantized(dtype, scales, attributes, is_turned=False):
    shape = (COLUMNS, DEPTH) if is_turned else (DEPTH, COLUMNS)
    limits = ml_dtypes.iinfo(dtype)
    weight, zeros = (
        RNG(0).integers(limits.min, limits.max + 1, x).astype(dtype) for x in (shape, scales)
    )
    text = f"""g (float[1, {DEPTH}] x) => (y) {{
        w = DequantizeLinear<{attributes}>(codes, scales, zeros)
        y = Gemm<transB={int(is_turned)}>(x, w) }}"""
    scales = np.asarray(RNG(0).random(scales, np.float32) / int(limits.max), np.float32)
    return parse(text, 21, codes=weight, scales=scales, zeros=zeros), {"x": floats(1, DEPTH)}


@pytest.mark.parametrize(
    "form",
    [
        (np.int8, (), "axis=0"),
        (np.uint8, (COLUMNS,), "axis=1"),
        (np.int8, (COLUMNS,), "axis=0", True),
        (ml_dtypes.int4, (4, COLUMNS), "axis=0, block_size=32"),
        (ml_dtypes.uint4, (COLUMNS, 16), "axis=1, block_size=8", True),
    ],
)
def test_onnxs_own_dequantization(form):
    assert "packed_slab_matmul" in ops(agree(*dequantized(*form)))


def test_a_scale_along_the_summed_axis():
    program = agree(*dequantized(np.int8, (DEPTH,), "axis=0"))
    assert "varies" in declined(program.graph)["pack_weight"]


@pytest.mark.parametrize("depth", [1024, 2048])
def test_int8_slabs_are_exact(depth):
    x, weight = np.full((2, depth), -127, np.int8), codes(depth, 16).view(np.int8)
    weight[:, 0], x[0, 0], x[1] = -127, 126, codes(depth).view(np.int8)
    assert "slab_matmul" in ops(agree(*one_node("MatMulInteger", x, Fixed(weight))))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(("depth", "total"), [(4096, np.float32), (140_001, np.int32)])
def test_a_sum_of_bytes_is_exact(dtype, depth, total):
    x = codes(8, depth).view(dtype)
    x[0], x[1] = np.iinfo(dtype).max, np.iinfo(dtype).min
    text = f"""g ({np.dtype(dtype)}[8,{depth}] x) => (y) {{
        wide = Cast<to=6>(x)  y = ReduceSum(wide, axes) }}"""
    program = jaxgraph.load(parse(text, axes=np.array([1]))).compile({"x": x})
    np.testing.assert_array_equal(program.run({"x": x})["y"], x.sum(1, int, keepdims=True))
    assert [n.output.dtype for n in program.graph if n.op == "reduce_sum"] == [total]


@pytest.mark.parametrize(("rows", "op"), [(1, "slab_matmul"), (9, "widen_weight")])
def test_float16(rows, op):
    x, weight = floats(rows, DEPTH, dtype=np.float16), floats(DEPTH, COLUMNS, dtype=np.float16)
    program = agree(*one_node("MatMul", x, Fixed(weight)), 1e-3)
    assert op in ops(program)
    assert weight_bytes(program) == weight.nbytes


def test_bfloat16_with_a_tied_head():
    text = (
        "g (int64[1] id) => (y) { x = Gather(table, id)  t = Transpose(table)  y = MatMul(x, t) }"
    )
    table = floats(COLUMNS, DEPTH).astype(ml_dtypes.bfloat16).astype(np.float32)
    program = agree(parse(text, table=table), {"id": np.array([3])}, precision="bfloat16")
    assert "slab_matmul" in ops(program)


def test_a_gpus_form_computes_the_same():
    model, feed = n_bits(2, has_zeros=True)
    pipeline.optimize(graph := imported(model, feed), RuleContext("gpu"))
    assert "packed_row_matmul" in [node.op for node in graph]
    assert_same(execute(graph, feed), list(oracle(model, feed).values()))


@pytest.mark.gpu_compiler
def test_a_gpu_stores_no_matrix_for_one_row():
    model, feed = n_bits(1, depth=576, columns=960)
    kernels = jaxgraph.load(model).compile(feed, target="h100").kernels()
    assert sum(kernel.bytes for kernel in kernels) < 1.2 * model.ByteSize()
