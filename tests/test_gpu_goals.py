"""The verdicts of `benchmarks/gpu.py`, on made-up times."""

from benchmarks import llama
from benchmarks.on_gpu import report
from benchmarks.on_gpu.cases import NAMES, PEERS, Case, Result, plan


def result(seconds, error=0.0):
    times = {"jaxgraph": seconds, "eager": 3.0, "compiled": 1.0}
    return Result(times, dict.fromkeys(PEERS, error), bytes_per_token=52, bandwidth=100.0)


def test_a_goal_is_met_only_by_right_and_complete_results():
    results = {
        Case("float16", 1, "llama-1b"): result(0.95),
        Case("int4", 1, "llama-1b"): result(0.5),
        Case("float16", 1, "llama-8b"): result(0.8),
        Case("int4", 1, "llama-8b"): result(0.4),
        Case("bfloat16", 1, "bert"): result(0.5),
        Case("bfloat16", 1, "resnet50"): result(0.5, error=float("nan")),
    }
    assert list(report.goals(plan(NAMES, on_cpu=False), results).values()) == [
        "MISSED (at worst 0.95, in 2 of 2 cases)",
        "met (at worst 0.80, in 2 of 2 cases)",
        "met so far (at worst 0.50, in 1 of 4 cases)",
        "not measured",
        "met (0.65)",
        "MISSED (1.90)",
        "met (2.00)",
    ]


def test_a_token_reads_every_stored_matrix_once():
    for precision in llama.PRECISIONS:
        arrays = llama.weights(llama.SMALL, precision)
        stored = sum(x.nbytes for name, x in arrays.items() if "MatMul" in name)
        assert llama.bytes_per_token(llama.SMALL, precision, context=0) == stored
