"""Export the benchmark models with both of PyTorch's exporters: `python -m benchmarks.export`."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

import torch
import transformers

from benchmarks import zoo

SOURCES = {
    "resnet50": (transformers.AutoModelForImageClassification, "microsoft/resnet-50", "logits"),
    "bert": (transformers.AutoModel, "google-bert/bert-base-cased", "last_hidden_state"),
    "distilgpt2": (transformers.AutoModelForCausalLM, "distilbert/distilgpt2", "logits"),
}


class OneOutput(torch.nn.Module):
    """Positional tensors in, one tensor out, which is what both exporters handle best."""

    def __init__(self, model: torch.nn.Module, input_names: list[str], output: str) -> None:
        super().__init__()
        self.model, self.input_names, self.output = model, input_names, output

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.input_names, tensors, strict=True)))[self.output]


def export(name: str, path: Path) -> None:
    family, _, variant = name.partition("-")
    loader, repository, output = SOURCES[family]
    model = loader.from_pretrained(repository)
    model.config.use_cache = False
    feed = zoo.inputs(name, batch=2, tokens=16)
    axes = {0: "batch"} if family == "resnet50" else {0: "batch", 1: "sequence"}
    if variant == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": (tuple(axes for _ in feed),)}
    else:
        options = {
            "dynamo": False,
            "opset_version": 17,
            "dynamic_axes": dict.fromkeys([*feed, output], axes),
            # The exporter's constant folding is what merges BatchNormalization into Conv.
            "do_constant_folding": variant != "bn",
        }
    torch.onnx.export(
        OneOutput(model, list(feed), output).eval(),
        tuple(torch.from_numpy(array) for array in feed.values()),
        str(path),
        input_names=list(feed),
        output_names=[output],
        **options,
    )


def main(names: list[str]) -> None:
    for name in names or zoo.EXPORTED:
        path = zoo.exported_path(name)
        if not path.exists():
            # An interrupted export must not pass for a finished one.
            partial = path.parent.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            export(name, partial / path.name)
            partial.rename(path.parent)
        print(name, path)


if __name__ == "__main__":
    main(sys.argv[1:])
