"""Run the GPU's tests, then time jaxgraph beside PyTorch on it: `python benchmarks/gpu.py`.

Needs torch, jax, onnx, ONNX Runtime and pytest, but no network and no installed jaxgraph. The exit
status is 1 if a test fails, a result is wrong, a case fails, or no case fits in the time.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import io
import itertools
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch shares the GPU
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # so that ending a worker leaves no process
os.environ["TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE"] = "0"  # keeps nothing tuned on a busy GPU
os.environ["TORCHINDUCTOR_FREEZING"] = "1"  # folds, merges and lays out the weights, as we do

NETWORKS = ("resnet50", "bert", "distilgpt2")
LOOPS = {"stream": "bert", "decoding": "decoder"}  # many calls, from the host to the host
PEERS = ("jaxgraph", "eager", "compiled")
# The norm of the error over that of the result, against PyTorch in float32 without TF32.
TOLERANCE = {"bfloat16": 0.05, "tf32": 0.01}
TUNING_SECONDS = 20
PROCESSES = multiprocessing.get_context("spawn")


Call = Callable[[], Any]


class Case(NamedTuple):
    precision: str
    batch: int
    network: str
    tune: float = 0  # seconds

    def __str__(self) -> str:
        return f"{self.network + '*' * bool(self.tune):<11}{self.precision:<10}{self.batch:>5}"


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
        if on_cpu:
            torch.set_num_threads(1)
        torch.backends.cudnn.benchmark = True

    def describe(self) -> str:
        import jax

        name = "CPU, small networks" if self.on_cpu else self.torch.cuda.get_device_name()
        return f"{name}; JAX {jax.__version__}, PyTorch {self.torch.__version__}"

    def measure(self, case: Case) -> Result:
        feeds = self._feeds(case)
        self._allow_tf32(False)
        expected = self._pytorch_call(case, feeds, self._on_device(case, self.torch.float32))()
        calls = {"jaxgraph": self._jaxgraph(case, feeds), **self.pytorch(case, feeds)}
        seconds = {peer: self._median(call, len(feeds)) for peer, call in calls.items()}
        # Checked after the timing, when the CUDA graph is the one that runs.
        errors = {peer: self._error(call(), expected) for peer, call in calls.items()}
        return Result(seconds, errors)

    def warm_cache(self, case: Case) -> None:
        self.pytorch(case, self._feeds(case)[:1])["compiled"]()

    def pytorch(self, case: Case, feeds: list[dict[str, Any]]) -> dict[str, Call]:
        """In its fastest form: channels last, and in half precision the whole network."""
        torch = self.torch
        torch.compiler.reset()
        self._allow_tf32(True)
        dtype = torch.bfloat16 if case.precision == "bfloat16" else torch.float32
        eager = self._on_device(case, dtype)
        # On the CPU the network is only traced: compiling it takes minutes and a C++ compiler.
        options = {"backend": "eager"} if self.on_cpu else {"mode": "reduce-overhead"}
        compiled = torch.compile(eager, fullgraph=True, dynamic=False, **options)
        peers = {"eager": eager, "compiled": compiled}
        return {peer: self._pytorch_call(case, feeds, network) for peer, network in peers.items()}

    def _on_device(self, case: Case, dtype: Any) -> Any:
        network = copy.deepcopy(self.network(LOOPS.get(case.network, case.network)))
        return network.to(self.device, dtype, memory_format=self.torch.channels_last)

    def _pytorch_call(self, case: Case, feeds: list[dict[str, Any]], network: Any) -> Call:
        """Like jaxgraph's call, it returns the output for each feed."""
        torch = self.torch
        if case.network == "stream":

            def query(feed: dict[str, Any]) -> Any:
                tensors = [x.to(self.device) for x in feed.values()]
                for x in tensors:  # one compilation, and a CUDA graph for each length
                    torch._dynamo.maybe_mark_dynamic(x, 1)
                return network(*tensors).cpu()

            return lambda: list(map(query, feeds))
        is_decoding = case.network == "decoding"
        held = network.empty_cache() if is_decoding else self._moved(feeds[0])
        for x in held:  # or a CUDA graph would copy it in each call
            torch._dynamo.mark_static_address(x)
        if is_decoding:
            return lambda: [
                network(*(x[0] for x in self._moved(feed)), held)[None].cpu() for feed in feeds
            ]

        def call() -> list[Any]:
            output = network(*held)
            if not self.on_cpu:
                torch.cuda.synchronize()
            return [output]

        return call

    def _moved(self, feed: dict[str, Any]) -> list[Any]:
        return [x.to(self.device, copy=True) for x in feed.values()]

    def _jaxgraph(self, case: Case, tensors: list[dict[str, Any]]) -> Call:
        import jax

        import jaxgraph
        from benchmarks import decoder, generation

        target = "cpu" if self.on_cpu else "gpu"
        feeds = [{name: x.numpy() for name, x in feed.items()} for feed in tensors]
        precision = None if case.precision == "tf32" else case.precision
        options = {"target": target, "precision": precision, "strict": True}
        if case.network == "decoding":
            model = jaxgraph.load(decoder.model(self.network("decoder").config))
            stateful = model.with_state(generation.STATE, **options)

            def decode() -> list[Any]:
                stateful.reset()
                return [stateful.run(feed)["logits"] for feed in feeds]

            return decode
        model = jaxgraph.load(self.onnx(LOOPS.get(case.network, case.network)))
        if case.network == "stream":
            lengths = [feed["input_ids"].shape[1] for feed in feeds]
            dims = {"batch": 1, "sequence": range(min(lengths), max(lengths) + 1)}
            program = model.compile(dims=dims, **options)
            return lambda: [program.run(feed)["output"] for feed in feeds]
        program = model.compile(feeds[0], **options, tune=case.tune)
        for trial in program.tuning:
            print(f"  {trial}", flush=True)
        with jax.enable_x64(True):
            feed = jax.device_put(feeds[0], jax.devices(target)[0])
        return lambda: [program(feed)["output"].block_until_ready()]

    def _export(self, name: str) -> bytes:
        inputs, file = self.network(name).inputs(2), io.BytesIO()
        axes = {0: "batch", 1: "sequence"} if name == LOOPS["stream"] else {0: "batch"}
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.torch.onnx.export(
                self.network(name),
                tuple(inputs.values()),
                file,
                input_names=list(inputs),
                output_names=["output"],
                dynamic_axes=dict.fromkeys((*inputs, "output"), axes),
                opset_version=17,
                dynamo=False,  # the other exporter needs onnxscript, and takes longer
            )
        return file.getvalue()

    def _feeds(self, case: Case) -> list[dict[str, Any]]:
        torch, network = self.torch, self.network(LOOPS.get(case.network, case.network))
        torch.manual_seed(case.batch)
        count = 2 if self.on_cpu else 64
        if case.network == "decoding":
            tokens = torch.randint(network.config.vocabulary, (count, 1, 1))
            return [
                {"input_ids": token, "position_ids": torch.tensor([[position]])}
                for position, token in enumerate(tokens)
            ]
        if case.network == "stream":  # log-normal lengths, around a quarter of the longest
            longest = network.config.tokens
            lengths = (torch.randn(count) * 0.6).exp() * longest / 4
            lengths = lengths.long().clamp(max(longest // 8, 2), longest).tolist()
            return [{k: x[:, :n].clone() for k, x in network.inputs(1).items()} for n in lengths]
        return [network.inputs(case.batch)]

    def _allow_tf32(self, allowed: bool) -> None:
        self.torch.backends.cuda.matmul.allow_tf32 = allowed
        self.torch.backends.cudnn.allow_tf32 = allowed

    def _median(self, call: Call, feeds: int) -> float:
        warm_up, rounds = (1, 1) if self.on_cpu else (10, 50) if feeds == 1 else (3, 5)
        times = []
        for _ in range(warm_up + rounds):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times[warm_up:]) / feeds

    def _error(self, actual: list[Any], expected: list[Any]) -> float:
        """The largest of any feed."""
        import numpy as np

        errors = []
        for one, other in zip(actual, expected, strict=True):
            if not isinstance(one, self.torch.Tensor):
                one = self.torch.from_numpy(np.array(one)).to(other.device)
            if (one.shape, one.dtype) != (other.shape, other.dtype):
                raise ValueError(f"the output is {one.dtype} {list(one.shape)}")
            errors.append(float((one - other).norm() / other.norm()))
        return float(np.max(errors))  # unlike `max`, it keeps a NaN


def start_tests(on_cpu: bool) -> subprocess.Popen[bytes]:
    """They print a line each as they end. With a target named, none skips for want of a GPU."""
    settings = {
        "JAXGRAPH_TEST_TARGET": "cpu" if on_cpu else "gpu",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [
        sys.executable,
        "-um",
        "pytest",
        "-v",
        "--tb=short",
        "-pno:cacheprovider",
        "tests/gpu",
    ]
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | settings)


def finish_tests(tests: subprocess.Popen[bytes], deadline: float) -> str:
    try:
        return "FAILED" if tests.wait(max(0, deadline - time.monotonic())) else "passed"
    except subprocess.TimeoutExpired:
        tests.send_signal(signal.SIGINT)  # so that pytest still shows the failures so far
        with contextlib.suppress(subprocess.TimeoutExpired):
            tests.wait(5)
        tests.kill()
        tests.wait()
        return "FAILED: out of time"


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


def plan(names: list[str], on_cpu: bool) -> list[Case]:
    """What matters most comes first, since the time may run out."""
    if on_cpu and len(names) < len(NETWORKS) + len(LOOPS):
        return [Case("tf32", 1, name) for name in names]
    if on_cpu:  # each path of this script once
        return [Case("bfloat16", 2, "resnet50", 0.1), *(Case("tf32", 1, name) for name in LOOPS)]
    cases = [Case(*each) for each in itertools.product(TOLERANCE, (1, 32), NETWORKS)]
    loops = [Case("bfloat16", 1, name) for name in LOOPS]
    tuned = [Case("bfloat16", 1, name, TUNING_SECONDS) for name in NETWORKS]
    cases[2 * len(NETWORKS) : 2 * len(NETWORKS)] = loops + tuned
    return [case for case in cases if case.network in names]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*NETWORKS, *LOOPS]
    parser.add_argument("--cpu", action="store_true", help="check this script on small networks")
    parser.add_argument("--seconds", type=float, default=510, help="skip what is left after this")
    parser.add_argument("--networks", nargs="+", choices=names, default=names)
    parser.add_argument("--no-tests", action="store_true", help="only the benchmark")
    parser.add_argument("--out", type=Path, help="a file that gains a line of JSON for each result")
    arguments, start = parser.parse_args(), time.monotonic()
    on_cpu, deadline = arguments.cpu, start + arguments.seconds
    if not on_cpu:
        import torch

        if not torch.cuda.is_available():
            sys.exit("PyTorch sees no GPU. To check this script without one, pass --cpu.")
    cases, passed = plan(arguments.networks, on_cpu), []

    def save(record: dict[str, Any]) -> None:
        if arguments.out:
            with arguments.out.open("a") as file:
                print(json.dumps(record), file=file)

    # The tests time nothing, so they can share the GPU with PyTorch's compiler.
    tests, verdict = None if arguments.no_tests else start_tests(on_cpu), "passed"
    warm_caches([] if on_cpu else cases[: os.cpu_count()], on_cpu, start + arguments.seconds / 4)
    if tests:
        verdict = finish_tests(tests, start + arguments.seconds * 0.4)
        print(f"Tests: {verdict}", flush=True)
        save({"tests": verdict})
    print(
        "Median milliseconds a call, query or token. The ratio is jaxgraph's over torch.compile's."
        "\nWith a *, jaxgraph's program is tuned."
    )
    peers = "".join(f"{peer:>10}" for peer in PEERS)
    print(f"{'network':<11}{'precision':<10}batch{peers}  ratio  errors", flush=True)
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
            passed.append(report(case, result))
    return 0 if verdict == "passed" and passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
