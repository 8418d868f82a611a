"""optimum's `generate` gives the same text on `jaxgraph.InferenceSession` as on ONNX Runtime.

It runs in optimum's environment: `.venv-optimum/bin/python -m benchmarks.optimum_generate`.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from huggingface_hub import hf_hub_download
from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForSpeechSeq2Seq

import jaxgraph
from benchmarks import timing, zoo


def chat() -> bool:
    folder = zoo.path("smollm2-optimum").parent
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("The three largest cities of France are", return_tensors="pt")
    model = ORTModelForCausalLM.from_pretrained(folder)
    return agrees([model], lambda: tokenizer.decode(model.generate(**prompt, max_new_tokens=30)[0]))


def transcribe() -> bool:
    """Piper speaks the sentence, so that no recording is needed."""
    folder = zoo.path("whisper").parent
    processor = transformers.AutoProcessor.from_pretrained(folder)
    heard = processor(speech(), sampling_rate=16000, return_tensors="pt").input_features
    model = ORTModelForSpeechSeq2Seq.from_pretrained(folder, use_merged=True)
    parts = [model.encoder, model.decoder]
    return agrees(parts, lambda: processor.decode(model.generate(heard, language="en")[0]))


def speech() -> np.ndarray:
    repository, file = zoo.PUBLISHED["piper"]
    phonemes = json.loads(Path(hf_hub_download(repository, f"{file}.json")).read_text())[
        "phoneme_id_map"
    ]
    sentence = "^ðə wˈɛðɚɹ ɪz vˈɛɹi ɡˈʊd tədˈeɪ.$"  # noqa: RUF001
    ids = np.array([[id for each in sentence for id in (*phonemes[each], 0)]])
    feed = zoo.inputs("piper", tokens=ids.size) | {"input": ids}
    sound = timing.onnx_runtime(zoo.path("piper")).run(None, feed)[0].ravel()
    return np.interp(np.arange(0, len(sound), 22050 / 16000), np.arange(len(sound)), sound)


def agrees(parts: list[Any], generate: Callable[[], str]) -> bool:
    expected = generate()
    for part in parts:
        part.session = jaxgraph.InferenceSession(part.path)
    text = generate()
    print(f"ONNX Runtime: {expected!r}\njaxgraph:     {text!r}")
    return text == expected


if __name__ == "__main__":
    sys.exit(not all([chat(), transcribe()]))
