"""onnxruntime-genai for `benchmarks.generate`, in a process and an environment of its own.

It takes a model's folder and a number of threads. For each line `[prompt, count]` it writes a line
with the new ids.
"""

import json
import sys

import onnxruntime_genai as genai


def load(folder: str, threads: int) -> genai.Model:
    # As in `timing.onnx_runtime`: idle threads must not take the cores from the next peer.
    options = {"intra_op_num_threads": threads, "session.force_spinning_stop": "1"}
    config = genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    return genai.Model(config)


def generate(model: genai.Model, prompt: list[int], count: int) -> list[int]:
    parameters, length = genai.GeneratorParams(model), len(prompt) + count
    parameters.set_search_options(do_sample=False, min_length=length, max_length=length)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(prompt)
    for _ in range(count):
        generator.generate_next_token()
    return generator.get_sequence(0)[len(prompt) :].tolist()


if __name__ == "__main__":
    model = load(sys.argv[1], int(sys.argv[2]))
    print("ready", flush=True)
    for line in sys.stdin:
        print(json.dumps(generate(model, *json.loads(line))), flush=True)
