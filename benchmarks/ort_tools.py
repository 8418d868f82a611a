"""Models of the zoo after ONNX Runtime's own optimizer, quantizer and model builder."""

from __future__ import annotations

import subprocess
import sys
import tempfile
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


def quantize_resnet(name: str, path: Path) -> None:
    quantization.quantize_static(
        zoo.path("resnet50"),
        path,
        Images(),
        quant_format=quantization.QuantFormat.QDQ,
        per_channel=True,
    )


def build_smollm2(name: str, path: Path) -> None:
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    model = ["-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-p", "int4", "-e", "cpu"]
    with tempfile.TemporaryDirectory() as cache:
        folders = ["-o", str(path.parent), "-c", cache]
        subprocess.run(
            [*builder, *model, *folders, "--extra_options", "hf_token=false"], check=True
        )
