"""Writes `recorded/`: tiny exports by optimum, and the ids that `transformers` generates.

It runs in optimum's environment: `.venv-optimum/bin/python -m tests.generation.record`.
Each row is generated alone, and a second turn from all of its ids, so no padding or cache of
`transformers` is behind an expected value.
"""

import gzip
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from optimum.exporters.onnx import onnx_export_from_model

from benchmarks import optimum_generate, zoo
from tests.generation.cases import FOLDER, encoder_states

SIZES = {"vocab_size": 64, "initializer_range": 0.4, "init_std": 0.4, "pad_token_id": 1}
SIZES |= {"bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 0}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, **SIZES}
TINY = {
    "llama": hf.LlamaConfig(intermediate_size=32, num_key_value_heads=1, **LAYERS),
    "gpt2": hf.GPT2Config(n_positions=64, **LAYERS),
    "bloom": hf.BloomConfig(**LAYERS),  # it takes no positions
    "whisper": hf.WhisperConfig(
        d_model=16,
        max_source_positions=10,
        max_target_positions=64,
        **{f"{part}_layers": 2 for part in ("encoder", "decoder")},
        **{f"{part}_attention_heads": 2 for part in ("encoder", "decoder")},
        **{f"{part}_ffn_dim": 32 for part in ("encoder", "decoder")},
        **SIZES,
    ),
}


def export(name, model):
    is_whisper = name == "whisper"
    task = "automatic-speech-recognition" if is_whisper else "text-generation"
    with tempfile.TemporaryDirectory() as folder:
        onnx_export_from_model(model, folder, task=f"{task}-with-past", nb_max_frames=20)
        file = Path(folder, "decoder_model_merged.onnx" if is_whisper else "model.onnx")
        (FOLDER / f"{name}.onnx.gz").write_bytes(gzip.compress(file.read_bytes(), mtime=0))


def generated(model, ids, settings, states):
    model.generation_config = config = hf.GenerationConfig(pad_token_id=1, **settings)
    ids = torch.tensor([ids])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if states is not None:
        config.decoder_start_token_id = int(ids[0, 0])
        heard = hf.modeling_outputs.BaseModelOutput(torch.from_numpy(states[None]))
        inputs = {"decoder_input_ids": ids, "encoder_outputs": heard}
    # Whisper's own `generate` adds rules for timestamps and long audio.
    output = hf.GenerationMixin.generate(model, **inputs, generation_config=config)
    return output[0, ids.shape[1] :].tolist()


def talk(model, turns, states, **settings):
    rows, replies = [[] for _ in turns[0]], []
    for prompts in turns:
        rows = [row + prompt for row, prompt in zip(rows, prompts, strict=True)]
        replies.append([generated(model, x, settings, states[i]) for i, x in enumerate(rows)])
        rows = [row + reply for row, reply in zip(rows, replies[-1], strict=True)]
    return {"settings": settings, "turns": turns, "replies": replies}


def tiny(name):
    torch.manual_seed(0)
    kind = hf.AutoModelForSpeechSeq2Seq if name == "whisper" else hf.AutoModelForCausalLM
    export(name, model := kind.from_config(TINY[name]).eval())
    rng = np.random.default_rng(0)
    turns = [[rng.integers(3, 64, n).tolist() for n in each] for each in [(5, 21, 1), (9, 2, 4)]]
    states = encoder_states() if name == "whisper" else [None] * 3

    def case(**settings):
        return talk(model, turns, states, max_new_tokens=10, **settings)

    cases = {"greedy": case(), "beams": case(num_beams=2)}
    eos, other = cases["greedy"]["replies"][0][0][3], cases["beams"]["replies"][0][1][4]
    return cases | {
        "greedy to an end": case(eos_token_id=eos, repetition_penalty=1.5),
        "beams to an end": case(num_beams=2, eos_token_id=[eos, other], repetition_penalty=1.5),
    }


def smollm2():
    model = hf.AutoModelForCausalLM.from_pretrained(zoo.SMOLLM2).float()
    tokenizer = hf.AutoTokenizer.from_pretrained(zoo.SMOLLM2)
    questions = [
        ["What is the capital of France?", "Name three animals that live in the sea, please."],
        ["And what is the capital of its largest neighbour?", "Which is largest?"],
    ]
    template = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    turns = [[tokenizer.encode(template.format(x)) for x in turn] for turn in questions]
    settings = {"max_new_tokens": 24, "eos_token_id": tokenizer.eos_token_id}
    return {
        "greedy": talk(model, turns, [None] * 2, **settings),
        "beams": talk(model, turns, [None] * 2, **settings, num_beams=3),
    }


def whisper():
    """A sentence, and its second half alone."""
    model = hf.AutoModelForSpeechSeq2Seq.from_pretrained(zoo.WHISPER)
    processor, sound = hf.AutoProcessor.from_pretrained(zoo.WHISPER), optimum_generate.speech()
    clips = [sound, sound[len(sound) // 2 :]]
    features = processor(clips, sampling_rate=16000).input_features.astype(np.float16)
    np.savez_compressed(FOLDER / "speech.npz", features=features)
    states = model.model.encoder(torch.from_numpy(features).float()).last_hidden_state.numpy()
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    turns = [[processor.tokenizer.convert_tokens_to_ids(start)] * 2]
    settings = {"max_new_tokens": 24, "eos_token_id": processor.tokenizer.eos_token_id}
    return {
        "greedy": talk(model, turns, states, **settings),
        "beams": talk(model, turns, states, **settings, num_beams=3),
    }


if __name__ == "__main__":
    with torch.no_grad():
        records = {f"tiny-{name}": tiny(name) for name in TINY}
        records |= {"smollm2": smollm2(), "whisper": whisper()}
    lines = (f"{json.dumps(name)}: {json.dumps(cases)}" for name, cases in records.items())
    (FOLDER / "transformers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
