"""Run the GPU's tests, then time jaxgraph beside PyTorch on it: `python benchmarks/gpu.py`.

Needs torch, jax, onnx, ONNX Runtime and pytest, but no network and no installed jaxgraph. The exit
status is 1 if a test fails, a result is wrong, a case fails, or no case fits in the time.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch shares the GPU
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # so that ending a worker leaves no process
os.environ["TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE"] = "0"  # keeps nothing tuned on a busy GPU
os.environ["TORCHINDUCTOR_FREEZING"] = "1"  # folds, merges and lays out the weights, as we do

from benchmarks.on_gpu import report
from benchmarks.on_gpu.cases import NAMES, Result, plan
from benchmarks.on_gpu.processes import finish_tests, measure, start_tests, warm_caches


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="check this script on small networks")
    parser.add_argument("--seconds", type=float, default=510, help="skip what is left after this")
    parser.add_argument("--networks", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--no-tests", action="store_true", help="only the benchmark")
    parser.add_argument("--out", type=Path, help="a file that gains a line of JSON for each result")
    arguments, start = parser.parse_args(), time.monotonic()
    on_cpu, deadline = arguments.cpu, start + arguments.seconds
    if not on_cpu:
        import torch

        if not torch.cuda.is_available():
            sys.exit("PyTorch sees no GPU. To check this script without one, pass --cpu.")
    cases, passed, results = plan(arguments.networks, on_cpu), [], {}

    def save(record: dict[str, Any]) -> None:
        if arguments.out:
            with arguments.out.open("a") as file:
                print(json.dumps(record), file=file)

    # The tests time nothing, so they can share the GPU with PyTorch's compiler.
    tests, verdict = None if arguments.no_tests else start_tests(on_cpu), "passed"
    prepared = start + arguments.seconds * 0.4
    warm_caches([] if on_cpu else cases[: os.cpu_count()], on_cpu, prepared)
    if tests:
        verdict = finish_tests(tests, prepared)
        print(f"Tests: {verdict}", flush=True)
        save({"tests": verdict})
    print(report.HEADER, flush=True)
    for case, result in itertools.zip_longest(cases, measure(cases, on_cpu, deadline)):
        is_measured = isinstance(result, Result)
        save(
            case._asdict() | (result._asdict() if is_measured else {"status": result or "skipped"})
        )
        if result is None:
            print(f"{case}  skipped: out of time", flush=True)
        elif isinstance(result, str):
            print(f"{case}  {result}", flush=True)
            passed.append(False)
        else:
            print(*report.rows(case, result), sep="\n", flush=True)
            passed.append(not report.wrong_peers(case, result))
            results[case] = result
    save({"goals": (goals := report.goals(cases, results))})
    print("Goals, of which a run on the CPU says nothing:" if on_cpu else "Goals:")
    for goal, outcome in goals.items():
        print(f"  {goal}: {outcome}")
    return 0 if verdict == "passed" and passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
