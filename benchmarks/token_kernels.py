"""A token of SmolLM2 in the H100 HLO, which needs no GPU: `python -m benchmarks.token_kernels`."""

from __future__ import annotations

import sys

import jaxgraph
from benchmarks import generation, zoo

MODELS = ["smollm2-int4-cuda", "smollm2-fp16", "smollm2-optimum"]
CONTEXT, HEAD_SIZE = 4096, 64


def measure(name: str, batch: int) -> None:
    model = jaxgraph.load(zoo.path(name))
    sizes = {"batch_size": batch, "sequence_length": 1, "past_sequence_length": CONTEXT - 1}
    (mask,) = (each for each in model.inputs if each.name == "attention_mask")
    sizes |= {str(mask.shape[1]): CONTEXT} | (
        {} if "optimum" in name else {"kv_cache_dim": HEAD_SIZE}
    )
    precision = "bfloat16" if "optimum" in name else None
    step = model.with_state(generation.STATE, dims=sizes, target="h100", precision=precision)
    kernels = step.kernels()
    *_, before, last = (i for i, kernel in enumerate(kernels) if "attention_fwd" in kernel.name)
    # An update in place names its whole buffer, but moves one row.
    updates = [x for x in kernels if "dynamic_update_slice" in x.name or "scatter" in x.name]
    moved = sum(kernel.bytes for kernel in kernels) - sum(kernel.bytes for kernel in updates)
    print(
        f"{name}, batch {batch}: {len(kernels)} kernels, {last - before} in a layer. "
        f"Those that are no update in place move {moved / 1e6:,.0f} MB.",
        flush=True,
    )


if __name__ == "__main__":
    for each in sys.argv[1:] or MODELS:
        for batch in (1, 8):
            measure(each, batch)
