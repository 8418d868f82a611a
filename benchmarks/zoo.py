"""The real models that the benchmarks and `make test-models` use, and their inputs."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("JAXGRAPH_MODELS", Path.home() / ".cache" / "jaxgraph" / "models"))

# name -> (Hugging Face repository, file), used as published
PUBLISHED = {
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-quantized": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}

SMOLLM2, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

# Plain float32 exports from PyTorch. A bare name is from the TorchScript exporter.
# export.py writes these, and the fused, quantized and cached variants.
EXPORTED = (
    "resnet50",
    "resnet50-bn",
    "resnet50-dynamo",
    "bert",
    "bert-dynamo",
    "distilgpt2",
    "distilgpt2-dynamo",
)

KERAS = ("keras-mobilenetv2", "keras-lstm", "keras-lstm-masked")
# Ensembles of 100 trees on one table of made-up features
FORESTS = ("random-forest", "random-forest-depth8", "lightgbm", "lightgbm-255")
FOREST_FEATURES = 30

SMALL_DYNAMO = tuple(f"small-{name}-dynamo" for name in ("llama", "segformer", "wav2vec2"))
_IMAGES = ("mobilenetv2", "convnext", "segformer", "swin", "dinov2", "detr")  # of any size

# distilgpt2-cache: an input -> the output that feeds it in the next step
CACHE = {
    f"past.{layer}.{part}": f"present.{layer}.{part}"
    for layer in range(6)
    for part in ("key", "value")
}

# smollm2-int4: the inputs that hold its cache
SMOLLM2_PAST = [f"past_key_values.{i}.{part}" for i in range(30) for part in ("key", "value")]


def exported_path(name: str) -> Path:
    return FOLDER / name / ("decoder_model_merged.onnx" if name == "whisper" else "model.onnx")


def path(name: str) -> Path:
    """The model's file, downloaded if it is a published one."""
    if name in PUBLISHED:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(*PUBLISHED[name]))
    if not exported_path(name).exists():
        raise FileNotFoundError(f"{name} is not exported yet: run `make models`")
    return exported_path(name)


def inputs(name: str, batch: int = 1, tokens: int = 128, past: int = 0) -> dict[str, np.ndarray]:
    """Seeded inputs. Every row but the first ends in padding, so that the mask matters.

    `past` is the number of tokens in the cache, for a model that has one. For an image of
    any size, `tokens` is its height, and for sound a seventh of its samples.
    """
    rng = np.random.default_rng(0)
    if name.startswith("resnet50"):
        return {"pixel_values": rng.standard_normal((batch, 3, 224, 224), np.float32)}
    if name == "detector":
        return {"images": rng.standard_normal((batch, 3, 640, 640), np.float32)}
    if name == "keras-mobilenetv2":
        return {"x": rng.standard_normal((batch, 224, 224, 3), np.float32)}
    if name in KERAS:
        return {"x": rng.integers(1, 20000, (batch, tokens), np.int32)}
    if name in FORESTS:
        return {"features": rng.standard_normal((batch, FOREST_FEATURES), np.float32)}
    if name == "kokoro":  # it takes one utterance at a time
        return {
            "input_ids": np.pad(rng.integers(43, 160, (1, tokens - 2)), ((0, 0), (1, 1))),
            "style": rng.standard_normal((1, 256), np.float32) / 10,
            "speed": np.ones(1, np.float32),
        }
    if any(part in name for part in _IMAGES):
        return {"pixel_values": rng.standard_normal((batch, 3, tokens, tokens + 3), np.float32)}
    if "wav2vec2" in name:
        return {"input_values": rng.standard_normal((batch, 7 * tokens), np.float32)}
    mask = np.ones((batch, tokens), np.int64)
    mask[1:, tokens - tokens // 4 :] = 0
    if name == "piper":
        return {
            "input": rng.integers(14, 60, (batch, tokens)),  # phonemes
            "input_lengths": mask.sum(1),
            "scales": np.array([0, 1, 0], np.float32),  # without noise, so that runs agree
        }
    if name.startswith("small-"):
        return {"input_ids": rng.integers(3, 100, (batch, tokens)), "attention_mask": mask}
    feed = {"input_ids": rng.integers(1000, 20000, (batch, tokens)), "attention_mask": mask}
    if name == "distilgpt2-cache":
        feed["attention_mask"] = np.pad(mask, ((0, 0), (past, 0)), constant_values=1)
        feed["position_ids"] = np.tile(np.arange(past, past + tokens), (batch, 1))
        feed |= {each: rng.standard_normal((batch, 12, past, 64), np.float32) for each in CACHE}
    elif name == "smollm2-int4":
        feed["attention_mask"] = np.pad(mask, ((0, 0), (past, 0)), constant_values=1)
        feed |= {x: rng.standard_normal((batch, 3, past, 64), np.float32) for x in SMOLLM2_PAST}
    elif not name.startswith("distilgpt2"):
        feed["token_type_ids"] = rng.integers(0, 2, (batch, tokens))
    return feed
