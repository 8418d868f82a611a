"""Threads that share a model, and memory over many runs. `benchmarks/load.py` is the long form."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.extend.core import Jaxpr

import jaxgraph
from jaxgraph.ir import Graph
from tests.graphs import compilations
from tests.support import assert_same, floats, one_node, oracle, parse

pytestmark = pytest.mark.filterwarnings("ignore::jaxgraph.PerformanceWarning")

THREADS = 8
PLAIN = parse(
    "g (float[N,5] x) => (y) { [product] a = Gemm<transB = 1>(x, w) y = Tanh(a) }", w=floats(7, 5)
)
STAGED = parse(
    """g (float[N,5] x) => (y) {
        [product] a = Gemm<transB = 1>(x, w) first = Gather<axis = 1>(x, zero)
        keep = Greater(first, nought) kept = Compress<axis = 0>(a, keep) y = Tanh(kept) }""",
    w=floats(7, 5),
    zero=np.int64(0),
    nought=np.float32(0),
)


def feed(rows, kept=1, seed=0):
    x = floats(rows, 5, seed=seed)
    x[:, 0] = np.where(np.arange(rows) < kept, 1, -1)
    return {"x": x}


def together(work):
    """The threads start at once, and Python switches between them as often as it can."""
    barrier, interval = threading.Barrier(THREADS), sys.getswitchinterval()

    def start(thread):
        barrier.wait()
        return work(thread)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(start, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


def compilations_of_threads(proto, **options):
    """Each thread goes through six cases in an order of its own, and must get its own results."""
    model, cases = jaxgraph.load(proto), [(rows, kept) for rows in (3, 4, 5) for kept in (1, 2)]

    def work(thread):
        feeds = [feed(*cases[(thread + i) % len(cases)], seed=thread) for i in range(12)]
        return [(each, model.run(each, target="cpu", **options)) for each in feeds]

    with compilations() as seen:
        results = together(work)
    for inputs, outputs in (pair for pairs in results for pair in pairs):
        assert_same(outputs, oracle(proto, inputs))
    return len(seen)


@pytest.mark.parametrize(
    ("proto", "options", "executables"),
    [
        (PLAIN, {}, 3),
        (PLAIN, {"precision": "bfloat16", "keep_float32": "product"}, 3),
        (STAGED, {}, 3 + 3 * 2),  # the second stage also depends on how many rows are kept
    ],
)
def test_threads_get_their_own_results_and_compile_each_signature_once(proto, options, executables):
    assert compilations_of_threads(proto, buckets=False, **options) == executables


def test_threads_get_their_own_results_from_buckets():
    """The count depends on whose sizes come first, since those are compiled exactly."""
    assert compilations_of_threads(STAGED) < THREADS * 2


def test_threads_read_the_source_map_while_others_change_the_stages():
    program = jaxgraph.load(STAGED).compile(feed(4))

    def work(thread):
        for i in range(3):
            program.run(feed(4, kept=1 + (thread + i) % 3))
            assert program.source_map().explain("product").fate == "computed"
            assert any(kernel.name.startswith("stage1/") for kernel in program.kernels())

    with compilations() as seen:
        together(work)
    assert len(seen) == 3


def test_threads_share_one_source_map():
    program = jaxgraph.load(PLAIN).compile(feed(4))
    assert len(set(map(id, together(lambda _: program.source_map())))) == 1


def test_threads_never_draw_the_same_numbers():
    model = jaxgraph.load(one_node("RandomNormal", shape=[4])[0])
    assert len(set(together(lambda _: model.run({}, seed=1)["out0"].tobytes()))) == THREADS


def live_objects():
    gc.collect()
    return np.array([sys.getallocatedblocks(), len(jax.live_arrays())])


@pytest.mark.parametrize("proto", [PLAIN, STAGED])
def test_runs_leave_nothing_behind(proto):
    model, runs = jaxgraph.load(proto), 500

    def run():
        for _ in range(runs):
            model.run(feed(3))
        return live_objects()

    before = run()
    blocks, arrays = run() - before
    assert blocks < runs / 2 and arrays <= 0


def alive():
    gc.collect()
    graphs = sum(type(each) is Graph for each in gc.get_objects())
    return graphs, len(jax.devices()[0].client.live_executables()), len(jax.live_arrays())


@pytest.mark.parametrize(
    "case", [lambda i: feed(i + 1), lambda i: feed(9, kept=i + 1)], ids=["programs", "stages"]
)
def test_what_is_evicted_is_freed(case, monkeypatch):
    monkeypatch.setattr("jaxgraph.compiler.plan_table._FIRST_STAGES_KEPT", 2)
    monkeypatch.setattr("jaxgraph.compiler.plan_table._LATER_STAGES_KEPT", 2)
    model, counts = jaxgraph.load(STAGED), []
    for i in range(7):
        model.run(case(i), buckets=False)
        if i in (3, 6):
            counts.append(alive())
    assert all(after <= before for before, after in zip(*counts, strict=True))


def test_no_trace_outlives_its_program(monkeypatch):
    monkeypatch.setattr("jaxgraph.compiler.plan_table._FIRST_STAGES_KEPT", 1)
    text = "g (float[3,N,5] x) => (y) { a = Softmax(x) b = MatMul(a, w) y = Clip(b, low) }"
    model, counts = jaxgraph.load(parse(text, w=floats(5, 2), low=np.float32(0))), []
    for rows in range(11, 15):
        model.run({"x": floats(3, rows, 5)}, buckets=False)
        gc.collect()
        counts.append(sum(type(each) is Jaxpr for each in gc.get_objects()))
    assert counts[-1] <= counts[1]


def test_clearing_jaxs_caches_recompiles_nothing():
    model = jaxgraph.load(PLAIN)
    before = model.run(feed(3))
    jax.clear_caches()
    with compilations() as seen:
        assert_same(model.run(feed(3)), before)
    assert not seen


def test_a_host_node_goes_with_its_model():
    proto, inputs = one_node("StringNormalizer", np.array(["a"], object))
    model = jaxgraph.load(proto)
    model.run(inputs)
    node = weakref.ref(model._compiler.source.graph.nodes[0])
    del model
    gc.collect()
    assert node() is None
