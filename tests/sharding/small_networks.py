"""Small networks on four devices. test_devices.py runs this file."""

import contextlib

import jax
import ml_dtypes
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType, Mesh
from onnx import helper, numpy_helper

import jaxgraph
from tests.explorer.driver import data, lines_of
from tests.notebook.subjects import Page
from tests.provenance import networks
from tests.provenance.audit import faults
from tests.sharding.facts import collectives, shares
from tests.support import agree, assert_same, floats, oracle, parse

ROW = jax.make_mesh((4,), ("model",), (AxisType.Auto,))
GRID = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)

MLP = parse(
    """g (float[batch,8] x) => (float[batch,8] y) {
      [up] a = Gemm<transB = 1>(x, w1, b1)  [relu] h = Relu(a)  [down] y = Gemm<transB = 1>(h, w2)
    }""",
    w1=floats(16, 8),
    b1=floats(16),
    w2=floats(8, 16),
)
FEED = {"x": floats(4, 8)}
BOTH_WAYS = {"x": P("data"), "?1": P("model"), "down": P(None, "model")}
MEGATRON = {"wout*": P("model"), "w*": P(None, "model"), "b*": P("model")}


@pytest.fixture(scope="module")
def mlp():
    return jaxgraph.load(MLP)


@pytest.fixture(scope="module")
def program(mlp):
    return mlp.compile(FEED, mesh=GRID, shardings=BOTH_WAYS)


def test_data_parallel_needs_no_collective():
    program = agree(MLP, FEED, mesh=ROW, shardings={"x": P("model")})
    assert program(FEED)["y"].addressable_shards[0].data.shape == (1, 8)
    assert collectives(program) == set() and set(shares(program).values()) == {1}


def test_a_spec_in_the_onnx_layout_follows_a_transposed_weight(mlp, program):
    assert_same(mlp.run(FEED, mesh=GRID, shardings=BOTH_WAYS), oracle(MLP, FEED))
    assert mlp.compile(FEED, mesh=GRID, shardings=dict(BOTH_WAYS)) is program
    assert shares(program) == {"w1": 2, "b1": 2, "w2": 2}
    assert collectives(program) == {("all-reduce", "down")}


def test_results_are_on_the_users_mesh(program):
    y = program(FEED)["y"]
    assert y.sharding.is_equivalent_to(NamedSharding(GRID, P("data")), 2)
    x = jax.device_put(FEED["x"], NamedSharding(GRID, P("data")))
    assert_same(np.asarray(x + y), FEED["x"] + oracle(MLP, FEED)["y"])


@pytest.mark.parametrize("options", [{}, {"mesh": GRID, "shardings": BOTH_WAYS}, {"mesh": ROW}])
def test_inputs_may_lie_anywhere(mlp, options):
    backwards = Mesh(np.array(jax.devices()[::-1]), ("other",))
    places = [
        jax.devices()[3],
        NamedSharding(GRID, P("data")),
        NamedSharding(GRID, P("model", "data")),
        NamedSharding(backwards, P(None, "other")),
    ]
    for place in places:
        y = mlp.compile(FEED, **options)({"x": jax.device_put(FEED["x"], place)})["y"]
        assert_same(np.asarray(y), oracle(MLP, FEED)["y"])


@pytest.mark.parametrize("options", [{}, {"mesh": GRID, "shardings": BOTH_WAYS}, {"mesh": ROW}])
def test_a_mesh_that_the_user_has_set_changes_nothing(options):
    with jax.set_mesh(GRID):
        agree(MLP, {"x": floats(6, 8)}, **options)


@pytest.mark.parametrize("target", networks.TARGETS)
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_a_tensor_parallel_transformer_only_sums_its_output(target, precision):
    proto, feed = networks.transformer(layers=1)
    mesh = ROW if target == "cpu" else ROW.abstract_mesh
    options = {"mesh": mesh, "shardings": MEGATRON, "target": target, "precision": precision}
    program = jaxgraph.load(proto).compile(feed, **options)
    assert collectives(program) == {("all-reduce", "/layer.0/output/MatMul")}
    assert faults(program) == []
    for kernel in program.kernels():
        if kernel.name.startswith("dot_product_attention"):  # where cuDNN is installed
            assert "/layer.0/attention/Softmax" in kernel.nodes
    if target == "cpu":
        assert_same(program.run(feed), oracle(proto, feed), 0.1 if precision else 1e-5)
        assert [name for name, count in shares(program).items() if count != 4] == ["gain0"]


def test_only_weights_that_are_split_alike_by_rows_are_merged():
    weights = {name: floats(8, 8, seed=ord(name)) for name in "abcd"}
    products = " ".join(f"[{name}] y{name} = MatMul(x, {name})" for name in weights)
    proto = parse(f"g (float[4,8] x) => (ya, yb, yc, yd) {{ {products} }}", **weights)
    shardings = {"[ac]": P("model"), "d": P(None, "model")}
    program = agree(proto, FEED, mesh=ROW, shardings=shardings)
    assert shares(program) == {"a": 4, "b": 1, "d": 4}
    assert collectives(program) == {("all-reduce", "a", "c")}
    assert "its columns are split over devices" in str(program.graph.ledger.declines)


@pytest.mark.parametrize("target", networks.TARGETS)
def test_a_kernel_stays_split_through_batch_norm_and_a_change_of_layout(target):
    proto = parse(
        """g (float[1,64,16,16] x) => (y) {
          [wide] a = Conv<pads = [1,1,1,1]>(x, w1)  [norm] b = BatchNormalization(a, s, t, m, v)
          [relu] c = Relu(b)  [narrow] y = Conv(c, w2)
        }""",
        w1=floats(64, 64, 3, 3),
        w2=floats(6, 64, 1, 1),
        **{name: 1 + floats(64, seed=ord(name)) ** 2 for name in "stmv"},
    )
    feed, mesh = {"x": floats(1, 64, 16, 16)}, ROW if target == "cpu" else ROW.abstract_mesh
    shardings = {"w1": P("model"), "w2": P(None, "model")}
    program = jaxgraph.load(proto).compile(feed, mesh=mesh, shardings=shardings, target=target)
    assert collectives(program) == {("all-reduce", "narrow")}
    assert faults(program) == []
    if target == "cpu":
        assert_same(program.run(feed), oracle(proto, feed))
        assert shares(program)["w1"] == shares(program)["w2"] == 4


@pytest.mark.parametrize("target", networks.TARGETS)
def test_a_gather_serves_its_reader_and_a_sum_its_reduction(target):
    proto = parse(
        """g (float[256,8] x) => (s, m) {
          [dot] h = MatMul(x, w)  [total] s = ReduceSum(h)  [peak] m = ReduceMax(h)
        }""",
        w=floats(8, 8),
    )
    mesh = ROW if target == "cpu" else ROW.abstract_mesh
    program = jaxgraph.load(proto).compile(mesh=mesh, shardings={"*": P("model")}, target=target)
    expected = {("all-gather", "dot"), ("all-reduce", "total"), ("all-reduce", "peak")}
    assert collectives(program) == expected


def test_weights_of_four_bits():
    proto = parse(
        "g (float scale) => (y) { y = DequantizeLinear(table, scale) }",
        opset=21,
        table=(np.arange(64).reshape(8, 8) % 7).astype(ml_dtypes.int4),
    )
    agree(proto, {"scale": floats()}, mesh=ROW, shardings={"table": P("model")})


@pytest.mark.parametrize("network", [networks.staged, networks.looping])
def test_stages_and_control_flow(network):
    proto, feed = network()
    program = agree(proto, feed, 1e-4, mesh=GRID, shardings={"x": P("data", "model")})
    assert all(y.sharding.mesh == GRID for y in program(feed).values())


def test_a_host_node_between_two_stages():
    proto = parse(
        """<ir_version: 10, opset_import: ["" : 17, "ai.onnx.ml" : 3]> g (float[4,8] x) => (y) {
          a = Cast<to = 7>(x)
          b = TfIdfVectorizer<mode = "TF", min_gram_length = 1, max_gram_length = 1,
              max_skip_count = 0, ngram_counts = [0], ngram_indexes = [0, 1, 2, 3, 4, 5, 6, 7],
              pool_int64s = [0, 1, 2, 3, 4, 5, 6, 7]>(a)
          y = MatMul(b, w)
        }""",
        w=floats(8, 8),
    )
    with pytest.warns(jaxgraph.PerformanceWarning):
        program = agree(proto, FEED, mesh=GRID, shardings={"x": P("data"), "w": P("model")})
    assert {each.nodes for each in program.kernels("stage1/*")} == {("MatMul#2",)}


@pytest.mark.parametrize(
    ("graph", "feed"),
    [
        ("g () => (y) { y = Constant<value_floats = [1.0]>() }", {}),
        ("g (float[4,8] x) => (x, y) <int64[3] s = {2, 2, 8}> { y = Reshape(x, s) }", FEED),
    ],
)
def test_results_that_no_spec_describes(graph, feed):
    shardings = dict.fromkeys(feed, P("model"))
    mesh = jax.make_mesh((4,), ("model",), (AxisType.Explicit,))
    program = agree(parse(graph), feed, mesh=mesh, shardings=shardings)
    assert program(feed)["y"].sharding.mesh == mesh


def test_a_large_constant_node_is_a_weight():
    proto = parse("g (float[4,8] x) => (y) { y = MatMul(x, w) }")
    value = numpy_helper.from_array(floats(8, 256))
    proto.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=value))
    assert shares(agree(proto, FEED, mesh=ROW, shardings={"w": P(None, "model")})) == {"w": 4}


def test_random_ops_draw_the_same_on_any_mesh():
    proto = parse("g (float[4,8] x) => (y) { r = RandomNormalLike(x)  y = Add(x, r) }")
    alone = jaxgraph.load(proto).run(FEED, seed=1)
    assert_same(
        jaxgraph.load(proto).run(FEED, seed=1, mesh=ROW, shardings={"x": P("model")}), alone
    )


def test_a_profile_is_that_of_one_device(program):
    kernels = program.profile(FEED, runs=2).kernels
    assert {kernel.calls for kernel in kernels} == {1}
    assert [kernel.nodes for kernel in kernels if kernel.kind == "all-reduce"] == [("down",)]


def test_dump_verify_and_diagnose(mlp, program):
    spoilt = FEED["x"].copy()
    spoilt[3, :2] = np.inf, -np.inf
    dump = program.dump({"x": jax.device_put(spoilt, NamedSharding(GRID, P("data")))})
    assert dump.first_nan == "up"
    assert mlp.verify(FEED, mesh=GRID, shardings=BOTH_WAYS).ok
    assert mlp.diagnose(FEED, mesh=GRID, shardings=BOTH_WAYS).error is None


def test_an_export_keeps_its_shardings(program):
    artifact = jax.export.deserialize(program.export().serialize())
    assert artifact.nr_devices == 4
    for mesh in (GRID, Mesh(GRID.devices, GRID.axis_names)):
        inputs = {"x": jax.device_put(FEED["x"], NamedSharding(mesh, P("data")))}
        assert_same(np.asarray(artifact.call(inputs)["y"]), oracle(MLP, FEED)["y"])
        assert " all-reduce(" in jax.jit(artifact.call).lower(inputs).compile().as_text()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"shardings": {"w11": P()}}, "no input or weight matches 'w11'. Did you mean 'w1'?"),
        ({"shardings": {"x": P("data")}}, "has the axis 'data', but the mesh has only ('model',)"),
        ({"shardings": {"x": P("model", "model")}}, "has the axis 'model' twice"),
        ({"shardings": {"?1": P(None, "model")}}, "does not fit 'b1', of shape [16]: it has more"),
        ({"shardings": {"x": P("model")}}, "6 is not a multiple of 4 devices"),
        ({"shardings": {"x": P(P.UNCONSTRAINED)}}, "may hold only None and the mesh's axes"),
        ({"shardings": {"x": "model"}}, "must map globs to PartitionSpecs"),
        ({"shardings": P("model")}, "must map globs to PartitionSpecs"),
        ({"shardings": {"x": P()}, "mesh": None}, "shardings need a mesh"),
        ({"mesh": jax.devices()}, "must be a jax.sharding.Mesh"),
        ({"mesh": ROW.abstract_mesh}, "an AbstractMesh has no devices"),
        ({"target": "gpu"}, "the target is 'gpu', but the mesh has cpu devices"),
        ({"target": "h100"}, "give mesh.abstract_mesh"),
        ({"target": "cpus"}, "Did you mean 'cpu'?"),
    ],
)
def test_bad_options_are_refused(mlp, options, complaint):
    with pytest.raises(jaxgraph.Error) as caught:
        mlp.run({"x": floats(6, 8)}, **{"mesh": ROW, **options})
    assert complaint in str(caught.value)


def test_a_jax_function_takes_no_mesh(mlp):
    with pytest.raises(jaxgraph.Error, match="shard its params and inputs yourself"):
        mlp.to_jax(mesh=ROW)


@pytest.mark.parametrize(("mesh", "is_set"), [(ROW, False), (GRID, False), (GRID, True)])
def test_a_jax_function_is_sharded_by_its_user(mlp, mesh, is_set):
    fn, params = mlp.to_jax()
    specs = {"w1": P("model"), "b1": P("model"), "w2": P(None, "model")}
    split = {k: jax.device_put(v, NamedSharding(mesh, specs[k])) for k, v in params.items()}
    feed = {"x": jax.device_put(FEED["x"], NamedSharding(mesh, P(mesh.axis_names[0])))}
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        outputs = fn(split, feed)
        gradient = jax.jit(jax.grad(lambda p, feed: fn(p, feed)["y"].sum()))(split, feed)["w2"]
    assert_same(jax.device_get(outputs), oracle(MLP, FEED))
    hidden = np.maximum(FEED["x"] @ floats(16, 8).T + floats(16), 0)
    assert_same(np.asarray(gradient), np.tile(hidden.sum(0), (8, 1)))
    if mesh.explicit_axes:
        assert gradient.sharding == split["w2"].sharding


def test_the_views_tell_of_the_mesh(program):
    assert "data: 2, model: 2" in Page(program).text
    report = program.report()
    assert "(data: 2, model: 2)" in " ".join(data(report)["notes"])
    assert " all-reduce(" in lines_of(report, "hlo", "down")


def test_sharded_indices_are_checked_without_a_collective():
    model = parse("g (int64[4,2] ids) => (y) { [lookup] y = Gather(w, ids) }", w=floats(5, 3))
    ids = np.arange(8).reshape(4, 2) - 3
    program = agree(model, {"ids": ids}, mesh=ROW, shardings={"ids": P("model")})
    assert collectives(program) == set() and faults(program) == []
    with pytest.raises(jaxgraph.Error, match=r"'lookup'.* index 5 .* 5 entries"):
        program.run({"ids": ids + 1})
