"""Each family of ops along open axes: one program serves all sizes, whatever the padding holds."""

import numpy as np
import pytest

import jaxgraph
from tests.buckets.support import agree_in_buckets
from tests.support import floats, ints, parse

BUCKETS = {"b": [4], "n": [12], "m": [13]}
# With the capacities, and sizes that equal each other, the channels and a weight's axes.
SIZES = [(3, 7, 9), (2, 6, 6), (4, 12, 13), (4, 8, 11), (2, 11, 8)]
CONSTANTS = {
    **{f"i{k}".replace("-", "_"): ints(k) for k in (-3, -2, -1, 0, 1, 2, 3, 4, 99)},
    **{f"s{k}".replace("-", "_"): np.array(k) for k in (-1, 0, 1, 2, 3)},
    "back": ints(-99),
    "hw": ints(2, 3),
    "half": np.float32(0.5),
    "v": floats(4),
    "w": floats(4, 4),
    "k3": floats(4, 4, 3, 3),
    "k2": floats(4, 2, 2, 3),
    "table": floats(12, 4),
}
# x is [b, 4, n, m], and t is [b, n, 4].
PRELUDE = "shape = Shape(x) n = Gather(shape, i2) m = Gather(shape, i3) count = Gather(shape, s2)"


def check(lines, opset=20, programs=1, tolerance=1e-5, **constants):
    """Each name that is `y` and a number is an output."""
    outputs = [
        word for word in lines.replace(",", " ").split() if word[0] == "y" and word[1:].isdigit()
    ]
    signature = f"(float[b,4,n,m] x, float[b,n,4] t) => ({', '.join(dict.fromkeys(outputs))})"
    text = f"g {signature} {{ {PRELUDE} {lines} }}"
    model = parse(text, opset, **CONSTANTS, **constants)
    feeds = [{"x": floats(b, 4, n, m), "t": floats(b, n, 4)} for b, n, m in SIZES]
    dimensions = agree_in_buckets(model, feeds, BUCKETS, programs, tolerance, terms=1)
    assert [each for each in dimensions if each.reason] == []


def each(template, *variants):
    return " ".join(
        f"y{i} = {template.format(*[x] if isinstance(x, str) else x)}"
        for i, x in enumerate(variants)
    )


def test_reductions():
    kinds = ("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp")
    check(
        each("Reduce{}(x, hw)", *kinds)
        + """ a = Abs(x) y10 = ReduceMean<keepdims=0>(a) y11 = ReduceProd(t, i1)
        y12 = ReduceLogSum(a, i0) y13 = GlobalAveragePool(x) y14 = GlobalMaxPool(x)
        scaled = Mul(x, ten) whole = Cast<to=7>(scaled) y15 = ReduceMean(whole, hw)
        y16 = ReduceMax(whole, i3) y17 = ReduceMin(whole, i0)""",
        ten=np.float32(10),
    )


def test_softmax_and_norms():
    check(
        """y0 = Softmax<axis=2>(x) y1 = LogSoftmax<axis=3>(x) y2 = Hardmax<axis=0>(x)
        y3 = InstanceNormalization(x, v, v) y4 = LpNormalization<axis=1>(t)
        y5 = LayerNormalization<axis=1>(t, v, v) y6 = MeanVarianceNormalization(x)
        y7 = GroupNormalization<num_groups=2>(x, v, v) y8 = RMSNormalization<axis=1>(t, v)
        y9 = LRN<size=3>(x) a = Abs(v) y10 = BatchNormalization(x, v, v, v, a)""",
        opset=23,
    )


def test_a_group_norm_that_is_recognized_with_its_channels_last():
    check(
        """last = Transpose<perm=[0,2,3,1]>(x) whole = Shape(last) lead = Slice(whole, i0, i3)
        apart = Concat<axis=0>(lead, i2, i2) groups = Reshape(last, apart)
        mean = ReduceMean(groups, within) d = Sub(groups, mean) square = Mul(d, d)
        variance = ReduceMean(square, within) more = Add(variance, half) root = Sqrt(more)
        z = Div(d, root) joined = Reshape(z, whole) y0 = Mul(joined, v)""",
        within=ints(1, 2, 4),
    )


def test_dots_and_attention():
    check(
        """u = Transpose<perm=[0,2,1]>(t) y0 = MatMul(u, t)
        y1 = Einsum<equation="bcnm,bnc->mc">(x, t)
        y2 = Einsum<equation="...nm,...km">(x, x) scores = MatMul(t, u) p = Softmax(scores)
        y3 = MatMul(p, t) y4 = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(t, t, t)
        rows = Reshape(t, flat) dense = Gemm(rows, w, v) size = Shape(t) y5 = Reshape(dense, size)
        y6 = Gemm<transA=1>(dense, rows)""",
        opset=23,
        flat=ints(-1, 4),
    )


def test_convolutions():
    check(
        each(
            "Conv<{}>(x, k3, v)",
            *("pads=[1,1,1,1]", "strides=[2,3]", "dilations=[2,1], pads=[0,3,2,0]"),
            *('auto_pad="SAME_UPPER", strides=[2,3]', 'auto_pad="SAME_LOWER", strides=[2,2]'),
        )
        + """ y10 = Conv<group=2>(x, k2)
        y11 = ConvTranspose<strides=[2,3], pads=[1,0,0,1]>(x, k3, v)
        y12 = ConvTranspose<strides=[2,2], output_padding=[1,0], group=2>(x, k2)
        y13 = ConvTranspose<dilations=[2,1]>(x, k3)"""
    )


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_pools(op):
    counting = ["count_include_pad=1, pads=[1,1,1,1], strides=[2,2], ceil_mode=1"] * (op[0] == "A")
    variants = (
        "pads=[1,1,1,1]",
        "strides=[2,2], ceil_mode=1",
        'auto_pad="SAME_UPPER", strides=[2,2]',
    )
    check(each(op + "<kernel_shape=[3,3], {}>(x)", *variants, *counting))


def test_resize():
    modes = ['mode="nearest"', 'mode="linear"', 'mode="cubic"']
    modes += ['mode="linear", coordinate_transformation_mode="align_corners"']
    lead = "lead = Slice(shape, i0, i2) target = Concat<axis=0>(lead, fixed) "
    check(
        lead
        + each(
            "Resize<{}>(x, , {})",
            *((mode, s) for mode in modes for s in ("twice", "odd", ", target")),
        )
        + """ real = Cast<to=1>(shape) grown = Mul(real, odd) low = Floor(grown)
        own = Cast<to=7>(low)
        y20 = Resize<mode="linear">(x, , , own)""",
        twice=np.float32([1, 1, 2, 2]),
        odd=np.float32([1, 1, 1.7, 0.6]),
        fixed=ints(20, 3),
    )


def test_grid_sample():
    check(
        "rows = Unsqueeze(t, i1) grid = Slice(rows, i0, i2, i3) "
        + each(
            'GridSample<mode="{}", padding_mode="{}", align_corners={}>(x, grid)',
            *(("linear", "zeros", 0), ("nearest", "border", 1)),
            *(("linear", "reflection", 0), ("linear", "reflection", 1)),
        )
    )


def test_recurrent_ops():
    check(
        """steps = Transpose<perm=[1,0,2]>(t) batch = Gather(shape, i0) most = Sub(n, i2)
        wide = Expand(most, batch) lengths = Cast<to=6>(wide)
        y0, y1, y2 = LSTM<hidden_size=4, direction="bidirectional">(steps, lstm, lstm)
        y3, y4 = GRU<hidden_size=4, direction="reverse">(steps, gru, gru, , lengths)
        y5, y6 = RNN<hidden_size=4>(steps, rnn, rnn) y7 = ReverseSequence(steps, wide)""",
        lstm=floats(2, 16, 4) / 2,
        gru=floats(1, 12, 4) / 2,
        rnn=floats(1, 4, 4) / 2,
    )


def test_pad():
    modes = [(mode, "fixed") for mode in ("constant", "edge", "reflect", "wrap")]
    modes += [(mode, "open") for mode in ("constant", "edge", "reflect")]
    check(
        "odd = Mod(n, i2) rest = Mod(m, i3) open = Concat<axis=0>(odd, rest, rest, odd) "
        + each('Pad<mode="{}">(x, {}, half, hw)', *modes)
        + " y10 = Pad(x, cropping, , hw)",
        fixed=ints(1, 2, 3, 0),
        cropping=ints(-1, 2, 1, -2),
    )


def test_slices_and_concatenation():
    check(
        "mid = Div(n, i2) rest = Sub(n, mid) parts = Concat<axis=0>(mid, rest) "
        + each(
            "Slice(x, {}, i2, {})",
            *(("i1, i_1", "i1"), ("i_3, i99", "i1"), ("i1, i99", "i2"), ("i_1, back", "i_1")),
            *(("i_2, i0", "i_2"), ("mid, n", "i1"), ("i0, i2", "i1"), ("i_1, i99", "i1")),
        )
        + """ y10 = Slice(table, i0, n) y11 = Slice(table, mid, n) y12,
        y13 = Split<axis=2>(x, parts)
        y14 = Concat<axis=2>(x, y1, y12, x) y15 = Concat<axis=0>(t, t) y16 = Tile(t, thrice)
        y17 = Tile(v, n) y18 = Trilu(x)""",
        thrice=ints(2, 3, 1),
    )


def test_reshapes():
    check(
        """y0 = Flatten<axis=2>(x) y1 = Reshape(x, i_1) turned = Concat<axis=0>(m, i_1, n)
        y2 = Reshape(x, turned) a = Relu(y0) y3 = Reshape(a, shape) y4 = Softmax(y0)
        y5 = DepthToSpace<blocksize=2>(x) y6 = SpaceToDepth<blocksize=2>(y5) b = Transpose(y0)
        y7 = Add(b, b) y8 = Slice(y0, i1, i_1, i1) y9 = Mul(y0, y4)"""
    )


def test_a_size_that_becomes_0_in_a_reshape_has_no_axis_to_copy():
    text = """g (float[n] x) => (y) { rest = Slice(x, i3, i99) size = Shape(rest)
        column = Concat<axis=0>(i1, size) y = Reshape(rest, column) }"""
    model = jaxgraph.load(parse(text, **CONSTANTS))
    assert model.run({"x": floats(6)}, buckets={"n": [8]})["y"].shape == (1, 3)
    with pytest.raises(jaxgraph.Error, match="no axis to copy"):
        model.run({"x": floats(3)}, buckets={"n": [8]})


def test_gathers_and_scatters():
    check(
        """y0 = Gather<axis=2>(x, s_1) y1 = Gather<axis=3>(x, some) up = Range(s0, count, s1)
        down = Sub(s_1, up) y2 = Gather<axis=1>(t, down) y3 = Gather(table, up)
        best = ArgMax<axis=2>(x) y4 = GatherElements<axis=2>(x, best) column = Unsqueeze(down, i1)
        u = Transpose<perm=[1,0,2]>(t) y5 = GatherND(u, column) y6 = ScatterND(u, column, u)
        y7 = ScatterElements<axis=2>(x, best, y4) zeros = Mul(column, s0)
        y8 = ScatterND<reduction="add">(u, zeros, u)
        y9 = ScatterND<reduction="max">(table, zeros, y3)
        y10 = OneHot(up, depth, pair) y12 = OneHot(best, count, pair) y11 = GatherND(x, corners)""",
        some=ints(0, -2, 3),
        depth=np.array(12),
        pair=np.float32([0, 1]),
        corners=ints(-1, 0, -1, 2, 0, 1, 3, -1).reshape(2, 4),
    )


def test_positions_in_a_bucket_that_is_longer_than_their_table():
    text = """g (float[n] x) => (a, b, c) { n = Size(x) up = Range(s0, n, s1) a = Gather(table, up)
        column = Unsqueeze(up, i1) pairs = Concat<axis=1>(column, column)
        b = GatherND(table, pairs) down = Sub(s_1, column) c = GatherElements(table, down) }"""
    model = parse(text, **CONSTANTS | {"table": floats(12, 13)})
    agree_in_buckets(model, [{"x": floats(n)} for n in (9, 10, 12)], {"n": [16]})
    with pytest.raises(jaxgraph.Error, match="out of range"):
        jaxgraph.load(model).run({"x": floats(13)}, buckets={"n": [16]})


def test_ordering_and_running_totals():
    check("""y0 = CumSum(x, s2) y1 = CumSum<reverse=1, exclusive=1>(x, s3) y2,
        y3 = TopK<axis=2>(x, i3)
        y4, y5 = TopK<axis=1, largest=0>(t, n) y6 = ArgMin<axis=3>(x) flat = Floor(x)
        y7 = ArgMax<axis=2, select_last_index=1>(flat)""")


def test_top_k_never_picks_padding_over_the_values_that_rank_last():
    text = (
        "g (float[n] x) => (a, b) { k = Shape(x) u, a = TopK(x, k) v, b = TopK<largest=0>(x, k) }"
    )
    feeds = [{"x": np.float32([1, np.inf, -np.inf, np.nan, 0][:n])} for n in (3, 4, 5)]
    model = jaxgraph.load(parse(text))
    for feed in feeds:
        actual, exact = model.run(feed, buckets={"n": [8]}), model.run(feed, buckets=False)
        np.testing.assert_equal(actual, exact)
        assert sorted(actual["a"]) == sorted(actual["b"]) == list(range(len(feed["x"])))


def test_dynamic_quantization():
    check(
        """a = Abs(t) shifted = Add(a, half) y0, y1, y2 = DynamicQuantizeLinear(shifted)
        y3 = MatMulInteger(y0, bytes, y2) y4, y5, y6 = DynamicQuantizeLinear(x)
        y7 = ConvInteger<pads=[1,1,1,1]>(y4, kernel, y6)""",
        bytes=np.arange(12, dtype=np.uint8).reshape(4, 3),
        kernel=np.arange(72, dtype=np.uint8).reshape(2, 4, 3, 3),
    )


def test_shapes_as_data_are_the_true_ones():
    check("""y0 = Identity(shape) y1 = Size(x) real = Cast<to=1>(n) root = Sqrt(real)
        y2 = Div(t, root)
        y3 = ConstantOfShape(shape) y4 = Range(s1, count, s2) square = Concat<axis=0>(n, m)
        blank = ConstantOfShape(square) y5 = EyeLike(blank) y6 = Expand(half, square)
        last = Squeeze(real) y7 = Range(half, last, half)""")


def test_control_flow():
    check(
        """y0,
        y1 = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_output_directions=[1], body = f (
            float[] s, float[] row) => (float[] next, float[] out) {
            all = ReduceSum<keepdims=0>(row, i0) next = Add(s, all) out = Mul(row, next) }>(v, t)
        y2 = Loop<body = f (int64 i, bool go, float[] s) => (bool on, float[] next) {
            on = Identity(go) mean = ReduceMean(s, i1) more = Add(s, mean) next = Tanh(more)
        }>(count, , t)
        y3 = Loop<body = f (int64 j, bool run) => (bool stay, float[] item) {
            stay = Identity(run) item = Gather<axis=1>(t, j) }>(count, yes)
        total = ReduceSum<keepdims=0>(t) is_low = Less(total, half)
        y4 = If<then_branch = a () => (float[] p) { p = Softmax<axis=1>(t) },
            else_branch = b () => (float[] q) { r = ReduceMax(t, i1) e = Shape(t) q = Expand(r, e)
        }>(is_low)
        """,
        yes=np.array(True),
    )


def test_the_rows_of_a_loop_that_runs_once_broadcast():
    text = """g (float[n] x) => (y) { n = Size(x) trips = Div(n, four)
        rows = Loop<body = f (int64 i, bool go) => (bool on, float[] item) {
            on = Identity(go) item = Gather(x, i) }>(trips, yes)
        y = Add(rows, x) }"""
    model = parse(text, four=np.array(4), yes=np.array(True))
    agree_in_buckets(model, [{"x": floats(n)} for n in (5, 6, 7)], {"n": [12]})


def test_counts_from_data_have_buckets():
    text = """g (float[n] x) => (y, z) { large = Greater(x, zero) y = NonZero(large)
        picked = Compress(x, large) z = Softmax(picked) }"""
    feeds = [{"x": np.float32(np.arange(n) % 2 + np.arange(n) * 1e-3 - 0.5)} for n in range(18, 31)]
    agree_in_buckets(parse(text, zero=np.float32(0)), feeds, {"n": [32]}, programs=2)


def test_frames_of_a_signal():
    text = "g (float[b,n,1] x) => (y) { y = STFT(x, step, window) }"
    model = parse(text, step=np.array(3), window=floats(8))
    feeds = [{"x": floats(b, n, 1)} for b, n in ((2, 11), (3, 30), (2, 32))]
    agree_in_buckets(model, feeds, {"b": [4], "n": [32]}, terms=8)


def test_a_cache_and_a_mask_of_their_joint_length():
    text = """g (float[1,2,new,4] q, float[1,2,past,4] cache, float[total] mask) => (y, present) {
        present = Concat<axis=2>(cache, q) keys = Transpose<perm=[0,1,3,2]>(present)
        scores = MatMul(q, keys) biased = Add(scores, mask) p = Softmax(biased)
        y = MatMul(p, present) }"""
    feeds = [
        {"q": floats(1, 2, new, 4), "cache": floats(1, 2, past, 4), "mask": floats(past + new)}
        for new, past in ((2, 5), (4, 2), (3, 8))
    ]
    agree_in_buckets(parse(text), feeds, {"new": [4], "past": [8], "total": [12]})
