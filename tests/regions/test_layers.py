"""Which layers share a region, and that each still computes with what is its own."""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph
from jaxgraph.runtime.regional import Region
from tests.buckets.support import poisoned
from tests.graphs import compilations
from tests.regions.support import WIDTH, X, calls, last_runner, stack
from tests.support import assert_same, floats, ints, oracle, parse

pytestmark = pytest.mark.usefixtures("small_layers")


def agreeing_calls(proto, feed=None, **options):
    model, feed = jaxgraph.load(proto), feed or {"x": X}
    assert_same(model.run(feed, **options), oracle(proto, feed))
    return calls(last_runner(model).first)


@pytest.mark.parametrize("layers", [4, 40])
def test_any_depth_takes_three_compilations(layers):
    with compilations() as seen:
        assert agreeing_calls(stack(layers)) == [layers, 1, 1]
    assert len(seen) == 3


def test_a_graph_that_repeats_nothing_is_one_program():
    ops = ["Tanh", "Sin", "Cos", "Atan", "Erf", "Softsign", "Sigmoid", "Softplus", "Elu", "Abs"]
    chain = " ".join(f"x{i + 1} = {op}(x{i})" for i, op in enumerate([*ops, *ops[::-1]]))
    assert agreeing_calls(parse(f"g (float[3, 8] x0) => (x20) {{ {chain} }}"), {"x0": X}) == []


def test_a_bucket_has_regions_too():
    proto = stack(5, "m{i} = ReduceMean<axes=[0]>(a{i})  h{i} = Sub(a{i}, m{i})")
    model = jaxgraph.load(proto)
    for n in (3, 5, 6):
        feed = {"x": floats(n, WIDTH)}
        with poisoned():
            assert_same(model.run(feed), oracle(proto, feed))
    assert last_runner(model).first.bucket and calls(last_runner(model).first)[0] == 5


def test_layers_that_differ_in_a_literal_share_a_region():
    limits = {f"top{i}": np.float32(i / 4 - 0.5) for i in range(6)}
    assert agreeing_calls(stack(6, "h{i} = Min(a{i}, top{i})", **limits))[0] == 6


@pytest.mark.parametrize(
    "kinds",
    [
        ("h{i} = Softmax<axis=0>(a{i})", "h{i} = Softmax<axis=1>(a{i})"),
        ("h{i} = Tanh(a{i})", "t{i} = Erf(a{i})  h{i} = Cos(t{i})"),
        ("t{i} = Erf(a{i})  h{i} = Sub(t{i}, a{i})", "t{i} = Erf(a{i})  h{i} = Sub(a{i}, t{i})"),
    ],
    ids=["an attribute", "an op", "the wiring"],
)
def test_each_kind_of_layer_has_a_region(kinds):
    pattern = [0, 0, 1, 0, 1, 1, 0, 0, 0, 1, 1, 0]
    proto = stack(len(pattern), lambda i: kinds[pattern[i]].format(i=i))
    assert {7, 5} <= set(agreeing_calls(proto))


def test_attributes_that_only_compare_equal_are_not_shared():
    def body(i):
        return f"""l{i} = LeakyRelu<alpha={["0.0", "-0.0"][i % 2]}>(a{i})
            r{i} = Reciprocal(l{i})  h{i} = Tanh(r{i})"""

    assert agreeing_calls(stack(8, body))[:2] == [4, 4]


def test_what_all_layers_read_is_computed_before_them():
    proto = stack(6, "h{i} = Mul(a{i}, mask)", ", float[n, 1] m", after="mask = Sigmoid(m)")
    assert agreeing_calls(proto, {"x": X, "m": floats(3, 1)})[0] == 6


def test_outputs_of_each_layer_and_outputs_that_no_node_computes():
    outputs = "".join(f", h{i}" for i in range(5)) + ", again, given, fixed"
    after = "again = Identity(h2)  given = Identity(x)  fixed = Identity(b1)"
    proto = stack(6, outputs=outputs, after=after)
    model, feed = jaxgraph.load(proto), {"x": floats(4096, WIDTH)}
    results = model.run(feed)
    assert_same(results, oracle(proto, feed))
    assert calls(last_runner(model).first)[0] == 6
    for a, b in itertools.combinations([*results.values(), feed["x"]], 2):
        assert not np.shares_memory(a, b)


def test_the_blocks_of_each_stage_of_a_convolutional_network():
    text, weights = "", {"widen": floats(6, 4, 1, 1) / 2}
    for i, channels in enumerate([4] * 5 + [0] + [6] * 4):
        if not channels:
            text += f"x{i + 1} = Conv<strides=[2, 2]>(x{i}, widen)"
            continue
        weights[f"u{i}"], weights[f"d{i}"] = floats(2, channels, channels, 3, 3, seed=i) / 8
        text += f"""
            a{i} = Conv<pads=[1, 1, 1, 1]>(x{i}, u{i})  b{i} = Relu(a{i})
            c{i} = Conv<pads=[1, 1, 1, 1]>(b{i}, d{i})  s{i} = Add(c{i}, x{i})
            x{i + 1} = Tanh(s{i})\n"""
    proto = parse(f"g (float[1, 4, 8, 8] x0) => (x10) {{ {text} }}", **weights)
    assert agreeing_calls(proto, {"x0": floats(1, 4, 8, 8)})[:2] == [5, 4]


@pytest.mark.parametrize("condition", [False, True])
def test_branches_are_shared_only_if_they_are_equal(condition):
    def body(i):
        return f"""h{i} = If(c) <then_branch = t () => (t{i}) {{ t{i} = Mul(a{i}, k{i % 2}) }},
            else_branch = e () => (e{i}) {{ e{i} = Tanh(a{i}) }}>"""

    proto = stack(8, body, ", bool c", k0=floats(WIDTH, seed=20), k1=floats(WIDTH, seed=21))
    assert agreeing_calls(proto, {"x": X, "c": np.array(condition)})[:2] == [4, 4]


def test_each_stage_has_regions():
    def body(i):
        cut = f"""positive = Greater(a{i}, zero)  found = NonZero(positive)
            count = Shape<start=1>(found)  ones = ConstantOfShape<value=float[1] {{1}}>(count)
            total = ReduceSum(ones)  h{i} = Div(a{i}, total)"""
        return cut if i == 5 else f"h{i} = Tanh(a{i})"

    proto = stack(11, body, zero=np.float32(0))
    model = jaxgraph.load(proto)
    assert_same(model.run({"x": X}), oracle(proto, {"x": X}))
    assert [calls(stage)[0] for stage in last_runner(model).stages] == [5, 5]


@pytest.mark.parametrize("factors", [[0.5] * 8, [0.5, 0.25] * 4])
def test_a_custom_op_gets_its_own_attributes(factors):
    def scale(x, *, factor):
        return x * jnp.float32(factor)

    own = stack(8, lambda i: f"h{i} = own.Scale<factor={factors[i]}>(a{i})")
    constants = {f"f{i}": np.float32(each) for i, each in enumerate(factors)}
    model = jaxgraph.load(own, custom_ops={("own", "Scale"): scale})
    expected = oracle(stack(8, "h{i} = Mul(a{i}, f{i})", **constants), {"x": X})
    assert_same(model.run({"x": X}), expected)
    assert calls(last_runner(model).first)[0] == factors.count(0.5)


def test_random_draws_are_those_of_the_whole_program():
    proto = stack(6, outputs=", noise", after="r = RandomNormalLike(x)  noise = Add(r, x3)")
    model, whole = jaxgraph.load(proto), jaxgraph.load(proto).compile({"x": X}, seed=1)
    for _ in range(2):
        assert_same(model.run({"x": X}, seed=1), whole.run({"x": X}))
    assert calls(last_runner(model).first)


def test_an_index_error_names_its_own_layer():
    def body(i):
        return f"""at{i} = Gather(ids, i{i})  [lookup{i}] row{i} = Gather(a{i}, at{i})
            h{i} = Add(a{i}, row{i})"""

    proto = stack(8, body, ", int64[8] ids", **{f"i{i}": ints(i) for i in range(8)})
    model, ids = jaxgraph.load(proto), np.arange(8) % 3
    assert_same(model.run({"x": X, "ids": ids}), oracle(proto, {"x": X, "ids": ids}))
    assert calls(last_runner(model).first)[0] >= 7
    for layer in (0, 5, 7):
        with pytest.raises(jaxgraph.Error, match=f"node 'lookup{layer}'.*the index 3 is out"):
            model.run({"x": X, "ids": np.where(np.arange(8) == layer, 3, ids)})


def test_a_region_that_is_refused_leaves_the_whole_program():
    with mock.patch.object(Region, "_compile", side_effect=jaxgraph.Error("no room")):
        assert agreeing_calls(stack(6)) == []


def test_threads_share_a_model():
    model = jaxgraph.load(proto := stack(6))
    feeds = [{"x": floats(n, WIDTH, seed=i)} for i, n in enumerate([3, 4, 7, 8] * 4)]
    with ThreadPoolExecutor(4) as pool:
        for feed, outputs in zip(feeds, pool.map(model.run, feeds), strict=True):
            assert_same(outputs, oracle(proto, feed))


def test_a_user_who_has_disabled_jit():
    with jax.disable_jit():
        assert agreeing_calls(stack(4))[0] == 4


def test_a_restart_compiles_nothing(tmp_path):
    proto = stack(6)
    for expected in (3, 0):
        with compilations() as seen:
            outputs = jaxgraph.load(proto, cache_dir=tmp_path).run({"x": X})
        assert len(seen) == expected
        assert_same(outputs, oracle(proto, {"x": X}))


def test_a_restart_takes_the_whole_program_if_that_is_stored(tmp_path):
    jaxgraph.load(proto := stack(6), cache_dir=tmp_path).compile({"x": X})
    with compilations() as seen:
        outputs = jaxgraph.load(proto, cache_dir=tmp_path).run({"x": X})
    assert not seen
    assert_same(outputs, oracle(proto, {"x": X}))


def test_without_the_rules_and_with_dead_nodes():
    body = "h{i} = Tanh(a{i})  unused{i} = Cos(a{i})"
    assert agreeing_calls(stack(6, body), optimize=False)[0] == 6


def test_an_input_that_lies_on_another_device():
    script = """
import jax, jaxgraph
jax.config.update("jax_num_cpu_devices", 2)
from tests.regions.support import calls, last_runner, stack
from tests.support import assert_same, floats, oracle
proto, x = stack(8), floats(2**18, 8)
model = jaxgraph.load(proto)
assert_same(model.run({"x": jax.device_put(x, jax.devices()[1])}), oracle(proto, {"x": x}))
assert calls(last_runner(model).first)
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)
