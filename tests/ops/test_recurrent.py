import numpy as np
import pytest

import jaxgraph
from tests.support import Fixed, assert_same, check_op, floats, one_node, ops, oracle

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH, FEATURES, HIDDEN = 5, 3, 6, 4


def layer(op_type, direction="forward", lengths=None, dtype=np.float32):
    """Every input of a node, and its attributes."""
    count, width = 2 if direction == "bidirectional" else 1, GATES[op_type] * HIDDEN
    shapes = (count, width, FEATURES), (count, width, HIDDEN), (count, 2 * width)
    inputs = [floats(STEPS, BATCH, FEATURES, dtype=dtype)]
    inputs += [Fixed(floats(*shape, dtype=dtype) / 2) for shape in shapes]
    inputs += [lengths and np.array(lengths, np.int32), floats(count, BATCH, HIDDEN, dtype=dtype)]
    if op_type == "LSTM":
        inputs += [inputs[-1] * 2, floats(count, 3 * HIDDEN, dtype=dtype)]
    outputs = 3 if op_type == "LSTM" else 2
    return inputs, {"hidden_size": HIDDEN, "direction": direction, "outputs": outputs}


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize(
    ("direction", "lengths"),
    [("reverse", None), ("bidirectional", [5, 1, 3]), ("forward", [2, 0, 4])],
)
def test_directions_and_lengths(op_type, direction, lengths):
    inputs, node = layer(op_type, direction, lengths)
    check_op(op_type, *inputs, opset=7, **node)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("RNN", {"clip": 0.5, "activations": ["Relu", "Softsign"]}),
        ("GRU", {"clip": 0.5}),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"activations": ["HardSigmoid", "Elu", "Sigmoid", "LeakyRelu"]}),
        ("LSTM", {"clip": 0.5}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {
                "activations": [
                    "Sigmoid",
                    "Affine",
                    "ScaledTanh",
                    "HardSigmoid",
                    "ThresholdedRelu",
                    "Softplus",
                ],
                "activation_alpha": [0.5, 0.7, 0.3, 0.1],
                "activation_beta": [0.2, 0.9, 0.4],
            },
        ),
    ],
)
def test_attributes(op_type, attributes):
    inputs, node = layer(op_type, "bidirectional")
    check_op(op_type, *inputs, **node, **attributes)


@pytest.mark.parametrize("op_type", GATES)
def test_batch_first(op_type):
    inputs, node = layer(op_type, "bidirectional", [5, 1, 3])
    y, *finals = oracle(*one_node(op_type, *inputs, **node)).values()
    turned = [x.swapaxes(0, 1) if i in (0, 5, 6) else x for i, x in enumerate(inputs)]
    model, feed = one_node(op_type, *turned, layout=1, **node)
    expected = [y.transpose(2, 0, 1, 3), *(each.swapaxes(0, 1) for each in finals)]
    assert_same(list(jaxgraph.load(model).run(feed, optimize=False).values()), expected)


@pytest.mark.parametrize("op_type", GATES)
def test_float16(op_type):
    inputs, node = layer(op_type, dtype=np.float16)
    check_op(op_type, *inputs, **node, tolerance=3e-3)


def test_the_weights_are_laid_out_before_the_run():
    inputs, node = layer("GRU")
    assert set(ops(check_op("GRU", *inputs, **node))) == {"matmul", "add", "gru", "reshape"}


@pytest.mark.parametrize("per_column", [False, True])
def test_dynamic_quantize_lstm(per_column):
    inputs, node = layer("LSTM", "bidirectional")
    inputs[1:3] = [Fixed((each.array.mT * 30).astype(np.int8)) for each in inputs[1:3]]
    shape = (2, 4 * HIDDEN) if per_column else (2,)
    inputs += [Fixed(0.01 + abs(floats(*shape)) / 100), Fixed(np.zeros(shape, np.int8))] * 2
    check_op("DynamicQuantizeLSTM", *inputs, domain="com.microsoft", **node)


@pytest.mark.parametrize(
    ("attributes", "complaint"),
    [
        ({"direction": "sideways"}, "sideways"),
        ({"direction": "bidirectional"}, "W does not fit"),
        ({"hidden_size": 3}, "W does not fit"),
        ({"activations": ["Tanh"]}, "needs 2 activations"),
        ({"activations": ["Tanh", "Gelu"]}, "Gelu"),
        ({"activations": ["Tanh", "ScaledTanh"]}, "alpha"),
        ({"input_forget": 1}, "'input_forget' is not supported"),
    ],
)
def test_refusals(attributes, complaint):
    inputs, node = layer("GRU")
    model, feed = one_node("GRU", *inputs, **node | attributes)
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.load(model).run(feed)
