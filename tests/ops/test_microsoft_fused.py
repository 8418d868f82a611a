"""ONNX Runtime's fused normalizations, activations and matrix products."""

import itertools

import numpy as np
import pytest

import jaxgraph
from tests.support import check_op, floats, one_node

X, GAMMA, BETA, BIAS = floats(2, 3, 8), floats(8), floats(8, seed=1), floats(8, seed=2)
IDS, SEGMENT_IDS = np.int32([[4, 0, 9], [2, 2, 7]]), np.int32([[0, 0, 1], [0, 1, 1]])
MASK = np.int32([[1, 1, 1], [1, 1, 0]])
TABLES = floats(10, 8), floats(5, 8), floats(2, 8)

both_types = pytest.mark.parametrize("dtype", [np.float32, np.float16])


def check(op_type, *inputs, dtype=np.float32, **node):
    inputs = [x.astype(dtype) if x is not None and x.dtype.kind == "f" else x for x in inputs]
    tolerance = 1e-5 if dtype == np.float32 else 2e-3
    check_op(op_type, *inputs, domain="com.microsoft", tolerance=tolerance, **node)


@both_types
@pytest.mark.parametrize("skip", [(2, 3, 8), (1, 3, 8), (3, 8)])
def test_skip_layer_normalization(skip, dtype):
    inputs = X, floats(*skip, seed=1), GAMMA, BETA, BIAS
    check("SkipLayerNormalization", *inputs, dtype=dtype, outputs=4, epsilon=0.1)


def test_skip_layer_normalization_with_its_defaults():
    check("SkipLayerNormalization", X * 1e-4, X * 1e-4, GAMMA)


@both_types
@pytest.mark.parametrize("bias", [None, BIAS])
def test_skip_simplified_layer_normalization(bias, dtype):
    inputs = X, floats(2, 3, 8, seed=1), GAMMA, bias
    check("SkipSimplifiedLayerNormalization", *inputs, dtype=dtype, outputs=4, epsilon=0.1)


@both_types
@pytest.mark.parametrize("positions", [None, np.int32([[4, 2, 0]]), IDS % 5])
def test_embed_layer_normalization(positions, dtype):
    inputs = IDS, SEGMENT_IDS, *TABLES, GAMMA, BETA, MASK, positions
    check("EmbedLayerNormalization", *inputs, dtype=dtype, outputs=3)


@pytest.mark.parametrize("mask", [None, np.int32([[0, 1, 1], [1, 0, 1]])])
def test_embed_layer_normalization_without_segments(mask):
    check("EmbedLayerNormalization", IDS, None, *TABLES[:2], None, GAMMA, BETA, mask, outputs=2)


@pytest.mark.parametrize(("dtype", "segments"), [(np.uint8, True), (np.int8, False)])
def test_quantized_embed_layer_normalization(dtype, segments):
    tensors = [(np.abs(x) * 30).astype(dtype) for x in (*TABLES, GAMMA, BETA)]
    scales = [np.array(0.01 * i, np.float32) for i in range(1, 6)]
    zeros = [np.array(7 * i, dtype) for i in range(5)]
    if not segments:
        tensors[2] = scales[2] = zeros[2] = None
    inputs = IDS, SEGMENT_IDS if segments else None, *tensors, MASK, *scales, *zeros
    check("QEmbedLayerNormalization", *inputs, outputs=2)


@both_types
@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, BIAS], {}),
        ("FastGelu", [X], {}),
        ("FastGelu", [X, BIAS], {}),
        ("QuickGelu", [X], {}),
        ("QuickGelu", [X], {"alpha": 1.0}),
    ],
)
def test_gelus(op_type, inputs, attributes, dtype):
    check(op_type, *inputs, dtype=dtype, **attributes)


@pytest.mark.parametrize("flags", list(itertools.product([0, 1], repeat=4)))
def test_fused_matmul_transposes(flags):
    node = dict(zip(["transA", "transB", "transBatchA", "transBatchB"], flags, strict=True))
    check("FusedMatMul", floats(3, 3, 3, 3), floats(3, 3, 3, 3, seed=1), alpha=0.5, **node)


def test_fused_matmul_does_not_transpose_a_vector():
    check("FusedMatMul", floats(4), floats(2, 3, 4), transA=1, transB=1)


def test_fused_matmul_scales_before_float16_overflows():
    check("FusedMatMul", X * 200, X * 200, transB=1, alpha=1 / 64, dtype=np.float16)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, {}) for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")),
        *((name, {"activation_alpha": 0.3}) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")),
        ("HardSigmoid", {"activation_alpha": 0.3, "activation_beta": 0.4}),
        ("Selu", {"activation_alpha": 0.3, "activation_gamma": 1.4}),
    ],
)
def test_fused_gemm(activation, parameters):
    node = {"activation": activation, "alpha": 0.5, "beta": 2.0, "transB": 1, **parameters}
    check("FusedGemm", floats(3, 4), floats(8, 4), BIAS, **node)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "complaint"),
    [
        ("FusedGemm", [X[0], X[0].T], {"activation": "Swish"}, "'Swish' is not supported"),
        ("FusedGemm", [X[0], X[0].T], {"activation": "Elu"}, "lacks a parameter"),
        ("BiasGelu", [X, floats(3)], {}, "does not fit"),
        ("SkipLayerNormalization", [X[:1], X, GAMMA], {}, "do not broadcast"),
        ("EmbedLayerNormalization", [IDS, None, *TABLES, GAMMA, BETA], {}, "segment ids"),
    ],
)
def test_refusals(op_type, inputs, attributes, complaint):
    model, feed = one_node(op_type, *inputs, domain="com.microsoft", **attributes)
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.load(model).run(feed)
