"""Hugging Face models through both of PyTorch's exporters."""

from __future__ import annotations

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


class WithCache(torch.nn.Module):
    """A language model whose keys and values go in and come out as plain tensors."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = self.model(
            input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache
        ).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def export_with_cache(name: str, path: Path) -> None:
    loader, repository, output = SOURCES[name.partition("-")[0]]
    feed = zoo.inputs(name, batch=2, tokens=16, past=5)
    present = list(zoo.CACHE.values())
    torch.onnx.export(
        WithCache(loader.from_pretrained(repository)).eval(),
        tuple(torch.from_numpy(array) for array in feed.values()),
        str(path),
        input_names=list(feed),
        output_names=[output, *present],
        dynamo=False,
        opset_version=17,
        dynamic_axes={
            **{each: {0: "batch", 1: "sequence"} for each in ("input_ids", "position_ids", output)},
            "attention_mask": {0: "batch", 1: "total"},
            **{each: {0: "batch", 2: "past"} for each in zoo.CACHE},
            **{each: {0: "batch", 2: "total"} for each in present},
        },
    )
