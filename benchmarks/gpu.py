"""Time jaxgraph beside PyTorch eager and torch.compile on a GPU: `python benchmarks/gpu.py`.

Needs torch, jax and onnx, but no network and no installed jaxgraph. The exit status is 1 if a
result is wrong, a case fails, or no case fits in the time.
"""

from __future__ import annotations

import argparse
import copy
import functools
import io
import itertools
import multiprocessing
import os
import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch shares the GPU
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # so that ending a worker leaves no process
os.environ["TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE"] = "0"  # keeps nothing tuned on a busy GPU

NETWORKS = ("resnet50", "bert", "distilgpt2")
PEERS = ("jaxgraph", "eager", "compiled")
# The norm of the error over that of the result, against PyTorch in float32 without TF32.
TOLERANCE = {"bfloat16": 0.05, "tf32": 0.01}
PROCESSES = multiprocessing.get_context("spawn")


class Case(NamedTuple):
    precision: str
    batch: int
    network: str

    def __str__(self) -> str:
        return f"{self.network:<11}{self.precision:<10}{self.batch:>5}"


class Result(NamedTuple):
    seconds: dict[str, float]
    errors: dict[str, float]


class Bench:
    """Lives in a worker process, which the main one can end at the deadline."""

    def __init__(self, on_cpu: bool) -> None:
        import torch

        from benchmarks import networks

        self.torch, self.on_cpu, self.device = torch, on_cpu, "cpu" if on_cpu else "cuda"
        self.network = functools.cache(functools.partial(networks.build, small=on_cpu))
        self.onnx = functools.cache(self._export)
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True

    def describe(self) -> str:
        import jax

        name = "CPU, small networks" if self.on_cpu else self.torch.cuda.get_device_name()
        return f"{name}; JAX {jax.__version__}, PyTorch {self.torch.__version__}"

    def measure(self, case: Case) -> Result:
        inputs = self._inputs(case)
        self._allow_tf32(False)
        reference = copy.deepcopy(self.network(case.network)).to(self.device)
        expected = reference(*(x.to(self.device) for x in inputs.values()))
        calls = {"jaxgraph": self._jaxgraph(case, inputs), **self.pytorch(case, inputs)}
        seconds = {peer: self._median(call) for peer, call in calls.items()}
        # Checked after the timing, when the CUDA graph is the one that runs.
        errors = {peer: self._error(call(), expected) for peer, call in calls.items()}
        return Result(seconds, errors)

    def warm_cache(self, case: Case) -> None:
        self.pytorch(case, self._inputs(case))["compiled"]()

    def pytorch(self, case: Case, inputs: dict[str, Any]) -> dict[str, Callable[[], Any]]:
        """In its fastest form: channels last, and in half precision the whole network."""
        torch = self.torch
        torch.compiler.reset()
        self._allow_tf32(True)
        dtype = torch.bfloat16 if case.precision == "bfloat16" else torch.float32
        eager = copy.deepcopy(self.network(case.network))
        eager = eager.to(self.device, dtype, memory_format=torch.channels_last)
        # On the CPU the network is only traced: compiling it takes minutes and a C++ compiler.
        options = {"backend": "eager"} if self.on_cpu else {"mode": "reduce-overhead"}
        compiled = torch.compile(eager, fullgraph=True, dynamic=False, **options)
        tensors = [x.to(self.device) for x in inputs.values()]

        def call(network: Callable[..., Any]) -> Any:
            output = network(*tensors)
            if not self.on_cpu:
                torch.cuda.synchronize()
            return output

        return {"eager": lambda: call(eager), "compiled": lambda: call(compiled)}

    def _jaxgraph(self, case: Case, inputs: dict[str, Any]) -> Callable[[], Any]:
        import jax

        import jaxgraph

        target = "cpu" if self.on_cpu else "gpu"
        feed = {name: x.numpy() for name, x in inputs.items()}
        precision = None if case.precision == "tf32" else case.precision
        model = jaxgraph.load(self.onnx(case.network))
        program = model.compile(feed, target=target, precision=precision, strict=True)
        with jax.enable_x64(True):
            feed = jax.device_put(feed, jax.devices(target)[0])
        return lambda: program(feed)["output"].block_until_ready()

    def _export(self, name: str) -> bytes:
        inputs, file = self.network(name).inputs(2), io.BytesIO()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.torch.onnx.export(
                self.network(name),
                tuple(inputs.values()),
                file,
                input_names=list(inputs),
                output_names=["output"],
                dynamic_axes={each: {0: "batch"} for each in (*inputs, "output")},
                opset_version=17,
                dynamo=False,  # the other exporter needs onnxscript, and takes longer
            )
        return file.getvalue()

    def _inputs(self, case: Case) -> dict[str, Any]:
        network = self.network(case.network)
        self.torch.manual_seed(case.batch)
        return network.inputs(case.batch)

    def _allow_tf32(self, allowed: bool) -> None:
        self.torch.backends.cuda.matmul.allow_tf32 = allowed
        self.torch.backends.cudnn.allow_tf32 = allowed

    def _median(self, call: Callable[[], Any]) -> float:
        warm_up, rounds = (1, 3) if self.on_cpu else (10, 50)
        times = []
        for _ in range(warm_up + rounds):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times[warm_up:])

    def _error(self, actual: Any, expected: Any) -> float:
        import numpy as np

        if not isinstance(actual, self.torch.Tensor):
            actual = self.torch.from_numpy(np.array(actual)).to(self.device)
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise ValueError(f"the output is {actual.dtype} {list(actual.shape)}")
        return float((actual - expected).norm() / expected.norm())


def _warm_cache(case: Case, on_cpu: bool) -> None:
    Bench(on_cpu).warm_cache(case)


def warm_caches(cases: list[Case], on_cpu: bool, deadline: float) -> None:
    """Fill torch.compile's cache on disk, on all cores at once. One by one it would not fit."""
    workers = [PROCESSES.Process(target=_warm_cache, args=(case, on_cpu)) for case in cases]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(max(0, deadline - time.monotonic()))
        worker.kill()
        worker.join()


def _measure(cases: list[Case], on_cpu: bool, pipe: Connection) -> None:
    bench = Bench(on_cpu)
    print(bench.describe(), flush=True)
    for case in cases:
        try:
            pipe.send(bench.measure(case))
        except Exception as error:
            traceback.print_exc()
            pipe.send(f"FAILED: {type(error).__name__}")


def measure(cases: list[Case], on_cpu: bool, deadline: float) -> Iterator[Result | str]:
    """A result or a failure for each case, until the time is up. One process has the GPU."""
    pending = list(cases)
    while pending and time.monotonic() < deadline:
        receiver, sender = PROCESSES.Pipe(duplex=False)
        worker = PROCESSES.Process(target=_measure, args=(list(pending), on_cpu, sender))
        worker.start()
        sender.close()
        try:
            while pending and receiver.poll(max(0, deadline - time.monotonic())):
                pending.pop(0)
                yield receiver.recv()
        except EOFError:
            yield "FAILED: the worker died"
        finally:
            worker.kill()
            worker.join()


def report(case: Case, result: Result) -> bool:
    """Print the case's row, and return whether all outputs are right."""
    wrong = [peer for peer in PEERS if not result.errors[peer] <= TOLERANCE[case.precision]]
    times = "".join(f"{result.seconds[peer] * 1e3:>10.3f}" for peer in PEERS)
    ratio = result.seconds["jaxgraph"] / result.seconds["compiled"]
    errors = " ".join(f"{result.errors[peer]:.0e}" for peer in PEERS)
    verdict = f"  WRONG: {', '.join(wrong)}" if wrong else ""
    print(f"{case}{times}{ratio:>7.2f}  {errors}{verdict}", flush=True)
    return not wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="check this script on small networks")
    parser.add_argument("--seconds", type=float, default=465, help="skip what is left after this")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    arguments, start = parser.parse_args(), time.monotonic()
    on_cpu, deadline = arguments.cpu, start + arguments.seconds
    if not on_cpu:
        import torch

        if not torch.cuda.is_available():
            sys.exit("PyTorch sees no GPU. To check this script without one, pass --cpu.")
    batches = (2,) if on_cpu else (1, 32)
    cases = [Case(*each) for each in itertools.product(TOLERANCE, batches, arguments.networks)]

    warm_caches(cases[: 1 if on_cpu else os.cpu_count()], on_cpu, start + arguments.seconds / 4)
    print("Median milliseconds a call. The ratio is jaxgraph's over torch.compile's.")
    peers = "".join(f"{peer:>10}" for peer in PEERS)
    print(f"{'network':<11}{'precision':<10}batch{peers}  ratio  errors", flush=True)
    passed = []
    for case, result in itertools.zip_longest(cases, measure(cases, on_cpu, deadline)):
        if result is None:
            print(f"{case}  skipped: out of time")
        elif isinstance(result, str):
            print(f"{case}  {result}", flush=True)
            passed.append(False)
        else:
            passed.append(report(case, result))
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
