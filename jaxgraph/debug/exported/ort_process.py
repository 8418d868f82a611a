"""Runs a model in ONNX Runtime, in a process of its own: some of its kernels crash on empty inputs.

As a script, it reads a pickle of a path and some inputs, and writes a pickle for each step.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

Outcome = dict[str, Any] | str  # the outputs by name, or why there are none


def run(
    path: os.PathLike[str], feeds: Sequence[Mapping[str, Any]], is_random: bool
) -> list[Outcome] | str:
    """An outcome for each feed, or why the model cannot be loaded."""
    outcomes: list[Outcome] = []
    while len(outcomes) < len(feeds):
        command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as child:
            assert child.stdin and child.stdout
            try:
                with child.stdin:
                    pickle.dump((os.fspath(path), feeds[len(outcomes) :], is_random), child.stdin)
                if complaint := _received(child.stdout):
                    return complaint
                while len(outcomes) < len(feeds) and outcomes[-1:] != [_CRASHED]:
                    outcomes.append(_received(child.stdout))
            finally:
                child.kill()
        if outcomes[-1] is _CRASHED:
            outcomes[-1] = f"{_CRASHED} on these inputs"
    return outcomes


_CRASHED = "its process died"


def _received(stream: Any) -> Any:
    try:
        return pickle.load(stream)
    except (EOFError, pickle.UnpicklingError):
        return _CRASHED


def _serve() -> None:
    path, feeds, is_random = pickle.load(sys.stdin.buffer)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the runtime prints must not mix with the replies

    def reply(message: Any) -> None:
        pickle.dump(message, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()

    try:
        source = _seeded(path) if is_random else path
        session = _session(source, path)
    except Exception as error:  # its errors have no common base
        return reply(str(error).strip() or repr(error))
    reply("")
    names = [each.name for each in session.get_outputs()]
    for feed in feeds:
        try:
            given = {name: data for name, data in feed.items() if data is not None}
            reply(dict(zip(names, session.run(None, given), strict=True)))
        except Exception as error:
            reply(str(error).strip())
        if is_random:  # each run starts from the seed, whether or not the last one failed
            session = _session(source, path)


def _session(source: str | bytes, path: str) -> Any:
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = options.enable_mem_reuse = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    folder = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(folder, os.path.dirname(path))
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def _seeded(path: str) -> bytes:
    """With a seed on each random node, so that two models draw the same numbers."""
    import onnx

    model = onnx.load(path, "protobuf", load_external_data=False)
    nodes = [*model.graph.node, *(node for each in model.functions for node in each.node)]
    for node in nodes:
        nodes += [inner for each in node.attribute for inner in each.g.node]
        is_seeded = any(each.name == "seed" for each in node.attribute)
        if is_drawing(node.op_type, len(node.input)) and not is_seeded:
            seed = 1 if node.op_type == "Dropout" else 1.0
            node.attribute.append(onnx.helper.make_attribute("seed", seed))
    return model.SerializeToString()


def is_drawing(op_type: str, input_count: int) -> bool:
    if op_type == "Dropout":
        return input_count == 3  # with a training mode
    return op_type.startswith(("Bernoulli", "Multinomial", "RandomNormal", "RandomUniform"))


if __name__ == "__main__":
    _serve()
