import numpy as np
import pytest
from onnx import TensorProto

import jaxgraph
from tests.support import Fixed, assert_same, check_op, floats, one_node, ops


@pytest.mark.parametrize("length", [Fixed(4), Fixed(9)])
@pytest.mark.parametrize(
    ("parts", "inverse", "onesided"), [(1, 0, 1), (1, 1, 0), (1, 0, 0), (2, 0, 0), (2, 1, 0)]
)
def test_dft(length, parts, inverse, onesided):
    check_op("DFT", floats(2, 6, 3, parts), length, inverse=inverse, onesided=onesided)


@pytest.mark.parametrize("length", [None, 4, 15])
def test_inverse_onesided_dft(length):
    """Against NumPy: ONNX Runtime departs from the spec if the length does not fit the bins."""
    x = floats(2, 6, 2)
    model, feed = one_node("DFT", x, length and Fixed(length), inverse=1, onesided=1)
    expected = np.fft.irfft(x[..., 0] + 1j * x[..., 1], length, axis=1)[..., None]
    assert_same(jaxgraph.load(model).run(feed, strict=True)["out0"], expected)


@pytest.mark.parametrize("rest", [[], [None, Fixed(-3)]])
def test_dft_20(rest):
    check_op("DFT", floats(2, 4, 8, 2, dtype=np.float64), *rest, opset=20)


@pytest.mark.parametrize(
    ("shape", "window", "length", "onesided"),
    [
        ((2, 30, 1), floats(7), None, 1),
        ((2, 30), floats(8), Fixed(8), 1),
        ((1, 30, 2), None, Fixed(8), 0),
    ],
)
def test_stft(shape, window, length, onesided):
    check_op("STFT", floats(*shape), Fixed(3), window, length, onesided=onesided)


@pytest.mark.parametrize("op_type", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows_fold(op_type, periodic):
    program = check_op(op_type, Fixed(11), periodic=periodic, output_datatype=TensorProto.DOUBLE)
    assert not ops(program)


@pytest.mark.parametrize("given", [Fixed, np.asarray])
@pytest.mark.parametrize(("bands", "length"), [(80, 400), (10, 16)])
def test_mel_weight_matrix(given, bands, length):
    hertz = given(16000), given(np.float32(20)), given(np.float32(7600))
    check_op("MelWeightMatrix", Fixed(bands), Fixed(length), *hertz)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "complaint"),
    [
        ("DFT", [floats(1, 4, 3)], {}, "real or complex"),
        ("DFT", [floats(1, 4, 2)], {"onesided": 1}, "real input"),
        ("DFT", [floats(1, 4, 2)], {"axis": -1}, "last axis"),
        ("DFT", [floats(1, 4, 2), Fixed(0)], {}, "positive"),
        ("STFT", [floats(1, 4, 1), Fixed(1), floats(5)], {}, "cannot cut"),
        ("STFT", [floats(1, 4, 1), Fixed(1), floats(2), Fixed(3)], {}, "not 3 long"),
        ("HannWindow", [Fixed(-1)], {}, "negative"),
    ],
)
def test_refusals(op_type, inputs, attributes, complaint):
    model, feed = one_node(op_type, *inputs, **attributes)
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.load(model).run(feed)


def test_short_frames_are_transformed_without_an_fft():
    """An FFT cancels a constant frame to exact zeros, of which a vocoder's phase is 0 / 0.

    What a plain sum leaves there is rounding noise, which differs between CPUs.
    """
    window = np.hanning(21)[:20].astype(np.float32)
    levels = floats(1, 200, 1)
    signal = np.repeat(levels, 20, axis=1)
    model, feed = one_node("STFT", signal, Fixed(np.int64(20)), Fixed(window))
    program = jaxgraph.load(model).compile(feed, strict=True)
    assert "stablehlo.fft" not in program.stablehlo()
    exact = np.fft.rfft(levels.astype(np.float64) * window)
    expected = np.stack([exact.real, exact.imag], -1).astype(np.float32)
    terms = abs(levels[..., None]) * window.sum()  # all bins but two cancel
    assert_same(program.run(feed)["out0"], expected, terms=terms)


def test_long_frames_take_an_fft():
    program = check_op("STFT", floats(1, 128, 1), Fixed(32), Fixed(floats(64)))
    assert "stablehlo.fft" in program.stablehlo()
