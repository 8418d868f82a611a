"""`jaxgraph optimize` beside onnxslim, onnxsim, onnxscript and ONNX Runtime's own optimizer.

    python -m benchmarks.optimizers [--python PYTHON_OF_THE_PEERS] [--fused] [MODEL ...]

For each tool: the nodes that it leaves, without Constants, the file's size and time in ONNX Runtime
over the original's, and its own time and peak memory. `--fused` times ONNX Runtime's fused ops.
"""

from __future__ import annotations

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from benchmarks import zoo
from benchmarks.timing import describe_machine, onnx_runtime, race

MODELS = ("minilm", "distilgpt2", "smollm2-optimum", "bert", "whisper", "piper", "resnet50")
ENCODERS = ("minilm", "bert")
TOKENS, CONTEXT = 128, 500

PEERS = {
    "onnxslim": "import onnxslim; onnxslim.slim(source, target)",
    "onnxsim": "import onnx, onnxsim; onnx.save(onnxsim.simplify(source)[0], target)",
    "onnxscript": "import onnx, onnxscript.optimizer as o; "
    "onnx.save(o.optimize(onnx.load(source)), target)",
    # Its basic level, which writes standard ONNX
    "ONNX Runtime": "import onnxruntime as r; o = r.SessionOptions(); "
    "o.graph_optimization_level = r.GraphOptimizationLevel.ORT_ENABLE_BASIC; "
    "o.optimized_model_filepath = target; r.InferenceSession(source, o)",
}
TRANSFORMERS = (
    "from onnxruntime.transformers import optimizer; "
    "optimizer.optimize_model(source, 'bert', opt_level=0).save_model_to_file(target)"
)


def script(python: str, text: str, source: Path, target: Path) -> list[str]:
    return [python, "-c", f"source, target = {str(source)!r}, {str(target)!r}; {text}"]


def ours(source: Path, target: Path, *options: str) -> list[str]:
    return [sys.executable, "-m", "jaxgraph", "optimize", str(source), "-o", str(target), *options]


def measured(command: list[str]) -> tuple[float, float] | None:
    """Seconds, and the peak of the resident megabytes of the process and its children together."""
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, _resident_bytes(process.pid))
        time.sleep(0.02)
    return None if process.returncode else (time.perf_counter() - start, peak / 1e6)


def _resident_bytes(pid: int) -> int:
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:  # it has ended
        return 0
    return pages * os.sysconf("SC_PAGE_SIZE") + sum(map(_resident_bytes, map(int, children)))


def node_count(path: Path) -> int:
    nodes = list(onnx.load(path, load_external_data=False).graph.node)
    for node in nodes:
        nodes += [inner for each in node.attribute for inner in each.g.node]
    return sum(node.op_type != "Constant" for node in nodes)


def feed_for(name: str, path: Path) -> dict[str, np.ndarray]:
    """A decoder with a cache takes one token."""
    if name not in ("smollm2-optimum", "smollm2-fp32", "whisper"):
        return zoo.inputs(name, 1, TOKENS)
    past, rng, feed = 100 if name == "whisper" else CONTEXT, np.random.default_rng(0), {}
    for each in onnx.load(path, load_external_data=False).graph.input:
        sizes = {"past": past, "total": past + 1, "encoder": 1500, "kv": 64}
        shape = [
            dim.dim_value
            or sizes.get("total" if "+" in dim.dim_param else dim.dim_param.split("_")[0], 1)
            for dim in each.type.tensor_type.shape.dim
        ]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
        feed[each.name] = (
            rng.standard_normal(shape, dtype) if dtype.kind == "f" else np.ones(shape, dtype)
        )
    return feed


def time_ratio(name: str, path: Path, other: Path, other_name: str | None = None) -> float:
    """The other file's time over this one's. Two sessions at a time leave room for large models."""
    files = {"own": (name, path), "other": (other_name or name, other)}
    calls = {
        key: functools.partial(onnx_runtime(file).run, None, feed_for(model, file))
        for key, (model, file) in files.items()
    }
    times = race(calls, rounds=15)
    return times["other"] / times["own"]


def compare_tools(name: str, python: str, target: Path) -> None:
    source = zoo.path(name)
    commands = {
        "jaxgraph": ours(source, target),
        "jaxgraph --no-check": ours(source, target, "--no-check"),
        "jaxgraph --opset 23": ours(source, target, "--opset", "23", "--no-check"),
        **{tool: script(python, text, source, target) for tool, text in PEERS.items()},
    }
    print(f"{name}: {node_count(source)} nodes")
    for tool, command in commands.items():
        if (cost := measured(command)) is None:
            print(f"  {tool:22} fails")
            continue
        try:
            ratio = "" if tool.endswith("check") else f"{time_ratio(name, source, target):.2f}"
        except Exception as error:  # ONNX Runtime's errors have no common base
            ratio = type(error).__name__
        size = target.stat().st_size / source.stat().st_size
        print(
            f"  {tool:22} {node_count(target):5} nodes  size {size:.4f}  time {ratio:4}  "
            f"took {cost[0]:5.1f} s, {cost[1]:5.0f} MB",
            flush=True,
        )


def compare_fused(name: str, python: str, target: Path) -> None:
    source = zoo.path(name)
    subprocess.run(
        ours(source, target, "--runtime", "onnxruntime"), check=True, capture_output=True
    )
    print(f"{name}: {time_ratio(name, source, target):.2f} of the original's time", flush=True)
    if name in ENCODERS:
        peer = target.with_name("peer.onnx")
        subprocess.run(script(python, TRANSFORMERS, source, peer), check=True, capture_output=True)
        print(f"  {time_ratio(name, peer, target):.2f} of onnxruntime.transformers.optimizer's")
    if name == "smollm2-optimum":
        built = time_ratio(name, source, zoo.path("smollm2-fp32"), "smollm2-fp32")
        print(f"  the model builder's file takes {built:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--fused", action="store_true")
    arguments = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.models:
            compare = compare_fused if arguments.fused else compare_tools
            compare(name, arguments.python, Path(folder, "model.onnx"))


if __name__ == "__main__":
    main()
