"""Make the zoo's models that are not published as they are: `python -m benchmarks.export`."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import architectures, detector, forests, ort_tools, pytorch, zoo


def _from_keras(name: str, path: Path) -> None:
    """`make models` names the Python that has TensorFlow."""
    subprocess.run(
        [os.environ["KERAS_PYTHON"], "-m", "benchmarks.keras_models", name, path], check=True
    )


MAKERS = {
    "detector": detector.export,
    "distilgpt2-cache": pytorch.export_with_cache,
    "minilm-ort": ort_tools.fuse_minilm,
    "minilm-ort-fp16": ort_tools.fuse_minilm,
    "resnet50-qdq": ort_tools.quantize_resnet,
    "smollm2-fp16": ort_tools.build_smollm2,
    "smollm2-fp32": ort_tools.build_smollm2,
    "smollm2-int4": ort_tools.build_smollm2,
    "smollm2-int4-cuda": ort_tools.build_smollm2,
    "smollm2-int8": ort_tools.quantize_smollm2,
    "smollm2-optimum": ort_tools.export_with_optimum,
    "narrow-optimum": ort_tools.export_with_optimum,
    "whisper": ort_tools.export_with_optimum,
} | dict.fromkeys(zoo.EXPORTED, pytorch.export)
MAKERS |= dict.fromkeys([*architectures.MODELS, *zoo.SMALL_DYNAMO], architectures.export)
MAKERS |= dict.fromkeys(zoo.KERAS, _from_keras)
MAKERS |= dict.fromkeys(zoo.FORESTS, forests.export)
_MADE_FROM = {"resnet50-qdq": "resnet50", "smollm2-int8": "smollm2-optimum"}


def make(name: str) -> Path:
    path = zoo.exported_path(name)
    if not path.exists():
        if name in _MADE_FROM:
            make(_MADE_FROM[name])
        # An interrupted export must not pass for a finished one.
        partial = path.parent.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        MAKERS[name](name, partial / path.name)
        partial.rename(path.parent)
    return path


def main(names: list[str]) -> None:
    if unknown := [name for name in names if name not in MAKERS]:
        sys.exit(f"cannot make {', '.join(unknown)}: choose from {', '.join(MAKERS)}")
    for name in names or MAKERS:
        print(name, make(name))


if __name__ == "__main__":
    main(sys.argv[1:])
