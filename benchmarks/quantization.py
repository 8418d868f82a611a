"""`Model.quantize` beside ONNX Runtime's tools, judged in ONNX Runtime on data that neither saw.

    python -m benchmarks.quantization [MODEL ...]

Text is calibrated on Python's manual and judged on a licence. The images are crops of the
photographs in scikit-image, half of them for each purpose.
"""

from __future__ import annotations

import functools
import pydoc_data.topics
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from tokenizers import Tokenizer

import jaxgraph
from benchmarks import zoo
from benchmarks.timing import describe_machine, onnx_runtime, race, seconds

Feed = dict[str, np.ndarray]
MANUAL = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
LICENCE = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())
PHOTOGRAPHS = (
    ("astronaut", "chelsea", "hubble_deep_field", "retina"),
    ("coffee", "immunohistochemistry", "rocket", "colorwheel"),
)


def passages(repository: str, text: str, count: int, length: int) -> Iterator[np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    for start in np.linspace(0, len(text) - 8 * length, count, dtype=int):
        ids = tokenizer.encode(text[start : start + 8 * length]).ids
        yield np.array([ids[:length]])


def sentences(text: str, count: int) -> list[Feed]:
    return [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        for ids in passages(zoo.PUBLISHED["minilm"][0], text, count, 64)
    ]


def prompt(ids: np.ndarray, past: int = 0) -> Feed:
    length = ids.shape[1]
    feed = {"input_ids": ids, "attention_mask": np.ones((1, past + length), np.int64)}
    feed["position_ids"] = np.arange(past, past + length)[None]
    return feed | {name: np.zeros((1, 3, past, 64), np.float32) for name in zoo.SMOLLM2_PAST}


def crops(names: tuple[str, ...], count: int) -> list[Feed]:
    from skimage import data, transform

    rng, feeds = np.random.default_rng(0), []
    for number in range(count):
        image = getattr(data, names[number % len(names)])()
        side = int(min(image.shape[:2]) * rng.uniform(0.5, 1))
        top, left = (rng.integers(extent - side + 1) for extent in image.shape[:2])
        pixels = transform.resize(image[top : top + side, left : left + side, :3], (224, 224))
        pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        feeds.append({"pixel_values": pixels.transpose(2, 0, 1)[None].astype(np.float32)})
    return feeds


def runner(path: Path) -> Callable[[Feed], np.ndarray]:
    session = onnx_runtime(path)
    names = {each.name for each in session.get_inputs()}
    return lambda feed: session.run(None, {k: x for k, x in feed.items() if k in names})[0]


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def divergence(actual: np.ndarray, expected: np.ndarray) -> float:
    """Kullback and Leibler's, from the expected logits, as a mean over the tokens."""
    q, p = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in (actual, expected))
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def size_of(path: Path) -> int:
    return sum(each.stat().st_size for each in path.parent.glob(f"{path.name}*"))


def judge(
    source: Path,
    small: jaxgraph.Model,
    peer: Path,
    feeds: list[Feed],
    timed: Feed,
    measure: Callable[[np.ndarray, np.ndarray], float] = relative_error,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = {"the peer": peer}
        for runtime in None, "onnxruntime":
            files[f"ours for {runtime or 'any runtime'}"] = path = Path(folder, f"{runtime}.onnx")
            small.to_onnx(path, runtime=runtime)
        expected = np.concatenate(list(map(runner(source), feeds)))
        runners = {name: runner(path) for name, path in files.items()}
        errors = {
            k: measure(np.concatenate(list(map(x, feeds))), expected) for k, x in runners.items()
        }
        times = race({name: functools.partial(run, timed) for name, run in runners.items()})
        for name, path in files.items():
            print(
                f"  {name:22} error {errors[name]:.4f} ({errors[name] / errors['the peer']:.2f})  "
                f"{times[name] * 1e3:6.1f} ms ({times[name] / times['the peer']:.2f})  "
                f"{size_of(path) / 1e6:6.1f} MB ({size_of(path) / size_of(peer):.2f})",
                flush=True,
            )


def time_in_jaxgraph(source: Path, models: dict[str, jaxgraph.Model], feed: Feed) -> None:
    models = {"float": jaxgraph.load(source), **models}
    times = race({name: functools.partial(model.run, feed) for name, model in models.items()})
    ratios = (f"{name} {each / times['float']:.2f}" for name, each in times.items())
    print(f"  in jaxgraph, over the float model's time: {', '.join(ratios)}", flush=True)


def minilm(peer: Path) -> None:
    source, feeds = zoo.path("minilm"), sentences(LICENCE, 16)
    model = jaxgraph.load(source)
    small = model.quantize("int8", "int8", calibration=sentences(MANUAL, 32))
    quantization.quantize_dynamic(source, peer, per_channel=True)
    judge(source, small, peer, feeds, feeds[0])
    others = {"int8 weights": model.quantize("int8"), "int4 weights": model.quantize("int4")}
    time_in_jaxgraph(source, {"int8": small, **others}, feeds[0])


def smollm2(_: Path) -> None:
    source, start = zoo.path("smollm2-optimum"), time.perf_counter()
    samples = list(map(prompt, passages(zoo.SMOLLM2, MANUAL, 32, 128)))
    small = jaxgraph.load(source).quantize("int4", calibration=samples)
    took, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    run = runner(source)
    one_pass = seconds(lambda: [run(each).size for each in samples])
    print(f"  quantized in {took:.0f} s, {took / one_pass:.1f} passes, and {peak / 1e6:.2f} GB")
    feeds, token = (
        list(map(prompt, passages(zoo.SMOLLM2, LICENCE, 8, 128))),
        prompt(np.array([[5]]), 64),
    )
    judge(source, small, zoo.path("smollm2-int4"), feeds, token, divergence)
    time_in_jaxgraph(source, {"a token in int4": small}, token)


def convolutional(name: str, peer: Path) -> None:
    class Reader(quantization.CalibrationDataReader):
        get_next = functools.partial(next, iter(samples := crops(PHOTOGRAPHS[0], 16)), None)

    source, feeds = zoo.path(name), crops(PHOTOGRAPHS[1], 16)
    small = jaxgraph.load(source).quantize("int8", "int8", calibration=Reader.samples)
    # Its manual asks for this step first, which folds the constants and the BatchNorms.
    quantization.quant_pre_process(source, peer, skip_symbolic_shape=True)
    quantization.quantize_static(peer, peer, Reader(), per_channel=True)
    judge(source, small, peer, feeds, feeds[0])
    time_in_jaxgraph(source, {"int8": small}, feeds[0])


CASES = {
    "smollm2": smollm2,  # first, for its peak memory
    "minilm": minilm,
    "resnet50": functools.partial(convolutional, "resnet50"),
    "mobilenetv2": functools.partial(convolutional, "mobilenetv2"),
}

if __name__ == "__main__":
    print(describe_machine())
    for case in sys.argv[1:] or CASES:
        print(case, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            CASES[case](Path(folder, "peer.onnx"))
