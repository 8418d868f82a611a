"""Exactness, JAX's configuration, and what programs share."""

import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from onnx import helper

import jaxgraph
from jaxgraph.util.cache import Cache
from tests.graphs import compilations
from tests.support import assert_same, floats, ints, oracle, parse

WIDE = parse(
    """g (int64[2] i, double[2,2] d, bool c) => (j, e, k, head) {
        j = Add(i, big)
        scaled = Mul(d, w)
        folded = Sigmoid(w)
        e = If(c) <then_branch = t () => (p) { p = Add(scaled, folded) },
                   else_branch = f () => (p) { p = Neg(d) }>
        k = Loop(three, c, j) <body = b (int64 n, bool go, s) => (go, t) { t = Add(s, n) }>
        end = Mod(i, three)
        head = Slice(scaled, zeros, end) }""",
    big=np.int64(2**53 + 1),
    three=np.int64(3),
    zeros=ints(0, 0),
    w=np.array([1 + 2**-40, 1e-300]),
)
WIDE_FEED = {"i": ints(2**60, 2), "d": floats(2, 2, dtype=np.float64), "c": np.array(True)}


def dense():
    text = "g (float[N,67] x) => (y) { a = Gemm<transB = 1>(x, w) y = MatMul(a, v) }"
    return jaxgraph.load(parse(text, w=floats(71, 67), v=floats(71, 67, seed=1)))


def test_int64_and_float64_are_exact_and_stay_so_on_the_device():
    program, expected = jaxgraph.load(WIDE).compile(), oracle(WIDE, WIDE_FEED)
    assert_same(program.run(WIDE_FEED), expected, tolerance=1e-15)
    arrays = program(WIDE_FEED)
    assert all(isinstance(array, jax.Array) for array in arrays.values())
    again = WIDE_FEED | {"i": arrays["j"], "d": arrays["e"]}
    expected = oracle(WIDE, WIDE_FEED | {"i": expected["j"], "d": expected["e"]})
    assert_same(program.run(again), expected, tolerance=1e-15)


def test_the_users_settings_are_harmless_and_untouched():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.enable_x64(False),
        jax.disable_jit(),
    ):
        before = dict(jax.config.values), dict(os.environ)
        results = jaxgraph.load(WIDE).run(WIDE_FEED)
        assert (dict(jax.config.values), dict(os.environ)) == before
    assert_same(results, oracle(WIDE, WIDE_FEED), tolerance=1e-15)


def test_results_are_the_callers_own():
    model = jaxgraph.load(parse("g (float[2] x) => (x, w) {}", w=floats(2)))
    x = floats(2, seed=1)
    for result in model.run({"x": x}).values():
        result[:] = 0
    assert_same(model.run({"x": x}), {"x": floats(2, seed=1), "w": floats(2)})


def test_loading_compiles_nothing_and_a_signature_compiles_once():
    with compilations() as seen:
        model = dense()
        assert not seen
        for rows in (1, 2, 1, 2):
            model.run({"x": floats(rows, 67)})
    assert len(seen) == 2


def test_a_second_signature_shares_the_weights_folded_ones_too():
    def weights():
        gc.collect()
        arrays = (array for array in jax.live_arrays() if sorted(array.shape) == [67, 71])
        return {array.unsafe_buffer_pointer() for array in arrays}

    model = dense()
    model.run({"x": floats(1, 67)})
    first = weights()
    model.run({"x": floats(2, 67)})
    assert len(first) == 2 and weights() == first


def test_a_model_keeps_a_bounded_number_of_programs(monkeypatch):
    monkeypatch.setattr("jaxgraph.compiler.plan_table._FIRST_STAGES_KEPT", 2)
    model = dense()
    programs = [weakref.ref(model.compile(dims={"N": rows})._runner.first) for rows in (1, 2, 1, 3)]
    gc.collect()
    assert [program() is not None for program in programs] == [True, False, True, True]


def test_threads_compile_once():
    model, barrier = dense(), threading.Barrier(4)

    def run(seed):
        barrier.wait()
        return model.run({"x": floats(2, 67, seed=seed)})

    with compilations() as seen, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, range(4)))
    assert len(seen) == 1
    for seed, result in enumerate(results):
        assert_same(result, model.run({"x": floats(2, 67, seed=seed)}))


def test_a_failure_is_not_cached_and_evicts_nothing():
    cache = Cache(1)
    cache.get("kept", lambda: 1)
    with pytest.raises(ZeroDivisionError):
        cache.get("new", lambda: 1 / 0)
    assert (cache.get("kept", lambda: 2), cache.get("new", lambda: 3)) == (1, 3)


def test_making_one_entry_blocks_no_other():
    cache = Cache(2)
    with ThreadPoolExecutor(1) as pool:
        assert cache.get("a", lambda: pool.submit(cache.get, "b", lambda: 1).result(10)) == 1


def test_an_unknown_option_is_refused():
    with pytest.raises(jaxgraph.Error, match="Did you mean 'optimize'"):
        dense().run({"x": floats(1, 67)}, optimise=False)


def test_the_backend_takes_inputs_by_position():
    node, a, b = helper.make_node("Sub", ["a", "b"], ["y"]), floats(2), floats(2, seed=1)
    assert_same(jaxgraph.backend.run_node(node, [a, b]).y, a - b)
    with pytest.raises(jaxgraph.Error, match="takes 2 inputs, not 1"):
        jaxgraph.backend.run_node(node, [a])
    with pytest.raises(jaxgraph.Error, match="takes 3 inputs, not 4"):
        jaxgraph.backend.run_model(WIDE, [a] * 4)
    assert not jaxgraph.backend.supports_device("TPU")


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("place", [np.array, jax.device_put])
def test_large_outputs_are_writable_and_share_no_memory(optimize, place):
    x, w = floats(300, 300), floats(300, 300, seed=1)
    model = parse(
        """g (float[300,300] x) => (x, w, same, kept, y, twin, copy, filled) {
            same = Reshape(x, shape)  kept = Reshape(w, shape)
            y = Neg(x)  twin = Neg(x)  copy = Identity(y)  filled = ConstantOfShape(shape)
        }""",
        w=w,
        shape=np.int64([300, 300]),
    )
    program, feed = jaxgraph.load(model).compile(optimize=optimize), {"x": place(x)}
    for _ in range(2):
        outputs = program.run(feed)
        gc.collect()
        for array, expected in zip(outputs.values(), [x, w, x, w, -x, -x, -x, 0 * x], strict=True):
            np.testing.assert_array_equal(array, expected, strict=True)
            array[...] = 7
    np.testing.assert_array_equal(feed["x"], floats(300, 300))
