import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import jaxgraph
from jaxgraph.ops.gguf import FORMATS
from tests.ops.quantized import codes
from tests.ops.running import run
from tests.support import Fixed, assert_same, one_node


@pytest.mark.parametrize("wrap", [np.asarray, Fixed])
@pytest.mark.parametrize(
    ("scheme", "word"),
    [
        ({"bits": 1}, TensorProto.UINT32),
        ({"bits": 7}, TensorProto.UINT8),
        ({"bits": 8}, TensorProto.UINT8),
        ({"radix": 3, "group_size": 39}, TensorProto.UINT32),
        ({"radix": 256, "group_size": 2}, TensorProto.UINT8),
    ],
)
def test_pack_and_unpack(scheme, word, wrap):
    radix = scheme.get("radix") or 2 ** scheme["bits"]
    x = np.random.default_rng(0).integers(0, radix, (2, 43, 3), np.uint8)
    model, feed = one_node("Pack", x, axis=1, output_type=word, opset=29, **scheme)
    (packed,) = ReferenceEvaluator(model).run(None, feed)
    assert_same(run("Pack", wrap(x), axis=1, output_type=word, opset=29, **scheme), packed)
    assert_same(run("Unpack", wrap(packed), Fixed(43), axis=1, opset=29, **scheme), x)


@pytest.mark.parametrize("name", FORMATS)
def test_gguf(name):
    elements, size, _ = FORMATS[name]
    node = {"format": f"gguf:{name}", "shape": [8, 2 * elements], "opset": 29}
    model, feed = one_node("DequantizePacked", codes(np.uint8, 16 * size), **node)
    with np.errstate(all="ignore"):  # random bytes make some scales infinite
        (expected,) = ReferenceEvaluator(model).run(None, feed)
    actual = jaxgraph.load(model).run(feed, strict=True)["out0"]
    assert_same(*(list(y.reshape(16, -1)) for y in (actual, expected)), tolerance=1e-6)


def test_gguf_formats_with_a_codebook_run_on_the_host():
    node = {"format": "gguf:iq2_xxs", "shape": [256], "opset": 29}
    model, feed = one_node("DequantizePacked", np.ones(66, np.uint8), **node)
    with pytest.warns(jaxgraph.PerformanceWarning, match="codebook"):
        assert jaxgraph.load(model).run(feed)["out0"].shape == (256,)


@pytest.mark.parametrize(
    ("op_type", "count", "attributes", "complaint"),
    [
        ("Pack", None, {}, "needs bits"),
        ("Pack", None, {"bits": 2, "radix": 3}, "excludes"),
        ("Pack", None, {"bits": 9}, "between"),
        ("Pack", None, {"radix": 3, "group_size": 40}, "out of range"),
        ("Pack", None, {"bits": 2, "output_type": TensorProto.INT8}, "cannot pack"),
        ("Unpack", 40, {"bits": 4}, "does not hold"),
        ("DequantizePacked", None, {"format": "q4_0", "shape": [32]}, "not supported"),
        ("DequantizePacked", None, {"format": "gguf:q4_0", "shape": [2, 16]}, "whole blocks"),
        ("DequantizePacked", None, {"format": "gguf:q4_1", "shape": [32]}, "20 bytes"),
    ],
)
def test_refusals(op_type, count, attributes, complaint):
    inputs = [codes(np.uint8, 18), *([] if count is None else [Fixed(count)])]
    with pytest.raises(jaxgraph.Error, match=complaint):
        run(op_type, *inputs, opset=29, **attributes)
