"""Models of the zoo after ONNX Runtime's own optimizer, quantizer and builder, or optimum."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np
from onnxruntime import quantization
from onnxruntime.transformers import optimizer

from benchmarks import zoo

CALIBRATION_IMAGES = 4


def fuse_minilm(name: str, path: Path) -> None:
    model = optimizer.optimize_model(
        str(zoo.path("minilm")), "bert", num_heads=12, hidden_size=384, opt_level=0
    )
    if not model.is_fully_optimized():
        raise RuntimeError(f"the optimizer fused only {model.get_fused_operator_statistics()}")
    if name.endswith("fp16"):
        model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(str(path))


class Images(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self._images = iter(zoo.inputs("resnet50", batch=CALIBRATION_IMAGES)["pixel_values"])

    def get_next(self) -> dict[str, np.ndarray] | None:
        image = next(self._images, None)
        return None if image is None else {"pixel_values": image[None]}


def quantize_resnet(name: str, path: Path, in_float: Collection[str] = ()) -> None:
    quantization.quantize_static(
        zoo.path("resnet50"),
        path,
        Images(),
        quant_format=quantization.QuantFormat.QDQ,
        per_channel=True,
        nodes_to_exclude=list(in_float),
    )


def build_smollm2(name: str, path: Path) -> None:
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    precision = name.split("-")[1]
    provider = "cuda" if name.endswith(("fp16", "cuda")) else "cpu"
    model = ["-m", zoo.SMOLLM2, "-p", precision, "-e", provider]
    with tempfile.TemporaryDirectory() as cache:
        folders = ["-o", str(path.parent), "-c", cache]
        subprocess.run(
            [*builder, *model, *folders, "--extra_options", "hf_token=false"], check=True
        )


def quantize_smollm2(name: str, path: Path) -> None:
    quantization.quantize_dynamic(zoo.path("smollm2-optimum"), path)


def export_with_optimum(name: str, path: Path) -> None:
    """`make models` puts `optimum-cli`, which has an environment of its own, on the PATH."""
    is_whisper = name == "whisper"
    task = "automatic-speech-recognition" if is_whisper else "text-generation"
    with tempfile.TemporaryDirectory() as folder:
        model = {"whisper": zoo.WHISPER, "smollm2-optimum": zoo.SMOLLM2}.get(name) or _small(folder)
        command = ["optimum-cli", "export", "onnx", "--model", model, "--task", f"{task}-with-past"]
        subprocess.run([*command, str(path.parent)], check=True)


def _small(folder: str) -> str:
    """SmolLM2's architecture with three narrow layers, and random weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 640, "vocab_size": 1024}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.from_pretrained(zoo.SMOLLM2, num_hidden_layers=3, **sizes, **heads)
    AutoModelForCausalLM.from_config(config).float().save_pretrained(folder)
    return folder
