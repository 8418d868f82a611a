"""A token on the H100 moves only its weights and its KV cache, and the rules for that are right.

The decoders are spelled as the model builder and optimum spell them, with three narrow layers.
"""

import dataclasses
import functools
import math
import re

import jax
import numpy as np
import pytest

import jaxgraph
from benchmarks import generation, llama
from jaxgraph.compiler.options import Options
from jaxgraph.generation.decoder import Decoder
from jaxgraph.tuning.alternatives import alternatives
from tests.gpu_hlo import HAS_CUDNN, attention_masks, cudnn_stand_in, needs_cudnn
from tests.graphs import fired
from tests.models import seeded
from tests.provenance.audit import kernel_texts
from tests.support import reference_session

CONFIG = dataclasses.replace(llama.SMALL, layers=3)
CONTEXT = 4096
SMALLEST_MATRIX = CONFIG.width * CONFIG.kv_heads * CONFIG.head_size
every_file = pytest.mark.parametrize("kind", ["int4", "float16", "optimum"])


@functools.cache
def proto(kind):
    return seeded.model("narrow-optimum", 0.25) if kind == "optimum" else llama.model(CONFIG, kind)


def with_state(kind, **options):
    options |= {"precision": "bfloat16"} if kind == "optimum" else {}
    return jaxgraph.load(proto(kind)).with_state(generation.STATE, **options)


@functools.cache
def token(kind, batch):
    dims = {"batch_size": batch, "sequence_length": 1, "past_sequence_length": CONTEXT - 1}
    dims |= {} if kind == "optimum" else {"kv_cache_dim": CONFIG.head_size}
    return with_state(kind, dims=dims, target="h100")


def results(text):
    """The element type and the shape of each result of a kernel."""
    types = re.search(r"= (.*?) [a-z-]+\(", text)[1]
    return [
        (t, [*map(int, re.findall(r"\d+", x))]) for t, x in re.findall(r"(\w+)\[(.*?)\]", types)
    ]


@pytest.mark.gpu_compiler
@every_file
@pytest.mark.parametrize("batch", [1, 8])
def test_only_the_updates_in_place_write_anything_large(kind, batch):
    hlo = token(kind, batch).hlo()
    cache = batch * CONFIG.kv_heads * CONTEXT * CONFIG.head_size
    updates = []
    for text in kernel_texts(hlo).values():
        # Masks and scores have a number for each key, and a dot may have partial sums by row.
        large = [
            (dtype, math.prod(shape))
            for dtype, shape in results(text)
            if math.prod(shape) >= (cache if CONTEXT in shape else SMALLEST_MATRIX)
        ]
        if large and not (batch > 1 and " dot(" in text and large[0][1] < cache):
            assert re.search(r"ROOT .* (dynamic-update-slice|scatter)\(", text), text
            updates += large
    assert updates == [("bf16" if kind == "optimum" else "f16", cache)] * 2 * CONFIG.layers
    assert hlo.partition("\n")[0].count("-alias") == 2 * CONFIG.layers


@needs_cudnn
@pytest.mark.gpu_compiler
@every_file
@pytest.mark.parametrize("batch", [1, 8])
def test_attention_reads_the_cache_once_up_to_its_length(kind, batch):
    step = token(kind, batch)
    assert attention_masks(step.hlo()) == [("PADDING", kind == "optimum")] * CONFIG.layers
    cache_bytes = 2 * batch * CONFIG.kv_heads * CONTEXT * CONFIG.head_size
    readers = [kernel for kernel in step.kernels() if kernel.bytes >= cache_bytes]
    assert len(readers) == 3 * CONFIG.layers  # two updates in place, and the attention


@needs_cudnn
@pytest.mark.gpu_compiler
@every_file
def test_a_layer_takes_11_kernels(kind):
    step = token(kind, 1)
    names = list(kernel_texts(step.hlo()))
    *_, second, third = (i for i, name in enumerate(names) if "attention_fwd" in name)
    assert third - second <= 11
    assert len(names) <= 11 * CONFIG.layers + 10
    assert all(kernel.nodes for kernel in step.kernels())
    nodes = step.source_map().nodes()
    assert "unknown" not in {node.fate for node in nodes}
    writers = [x for x in nodes if re.search(r"GroupQueryAttention$|Concat_[56]$", x.id)]
    assert writers and all(node.fate == "computed" for node in writers if "layers" in node.id)


@needs_cudnn
@pytest.mark.gpu_compiler
@pytest.mark.parametrize("kind", ["int4", "optimum"])
def test_making_the_mask_and_the_positions_costs_generate_no_kernel(kind):
    session, plain = with_state(kind, target="h100")._session, token(kind, 1).hlo()
    decoder = Decoder.of(session.shown.compiler, session.state.pairs, session._roles)
    (runner := decoder.runner(session.shown.options)).begin(decoder.types((1, 1), CONTEXT - 1, {}))
    hlo = runner.first.executable.hlo
    assert attention_masks(hlo) == attention_masks(plain)
    assert hlo.partition("\n")[0].count("-alias") == 2 * CONFIG.layers
    assert len(kernel_texts(hlo)) <= len(kernel_texts(plain))


@pytest.mark.gpu_compiler
def test_the_tuner_has_the_choices_of_a_token():
    shown = token("int4", 1)._shown()
    graph = shown.first.imported.graph
    ops = {node.op for node in graph}
    assert {
        each.name for each in alternatives(shown.options) if each.changes(fired(graph), ops)
    } >= {
        "without codes_in_row_product",
        "without one_code_for_each_thread",
        "without CUDA graphs",
        "with a CUDA graph's kernels side by side",
        *["without attention_to_cudnn"] * HAS_CUDNN,
    }


@pytest.fixture
def with_a_gpus_rules(monkeypatch):
    """The CPU runs the graph that a GPU would get."""
    context = Options.rule_context
    changes = {"platform": "gpu", "why_no_cudnn": lambda: None}
    monkeypatch.setattr(
        Options, "rule_context", lambda *x: dataclasses.replace(context(*x), **changes)
    )
    monkeypatch.setattr(jax.nn, "dot_product_attention", cudnn_stand_in)


@pytest.mark.parametrize(
    ("kind", "batch", "without"),
    [
        ("float16", 1, ()),
        ("float16", 3, ()),
        ("int4", 1, ()),
        ("int4", 3, ()),
        ("int4", 3, "one_code_for_each_thread"),
        ("int4", 1, "codes_in_row_product"),
        ("optimum", 1, ()),
        ("optimum", 3, ()),
        ("optimum", 1, "attention_to_cudnn"),
    ],
)
def test_the_rules_keep_the_logits(kind, batch, without, with_a_gpus_rules):
    """The cache passes from the prompt's form to the token's, and on to a second capacity."""
    decoder, inputs = with_state(kind, disable=without), jaxgraph.load(proto(kind)).inputs
    ours = generation.Conversation(decoder.run, inputs)
    theirs = generation.FeedingBack(reference_session(proto(kind)), inputs)
    tokens = np.random.default_rng(0).integers(CONFIG.vocabulary, size=(batch, 66))
    for step in np.split(tokens, range(62, 66), axis=1):
        actual, expected = (each.step(step).astype(np.float32) for each in (ours, theirs))
        bound = 2**-5 if kind == "optimum" else 2**-8  # a few roundings to 8 or 11 bits
        assert np.linalg.norm(actual - expected) < bound * np.linalg.norm(expected)
    assert "hold_as_attention_reads" in fired(decoder._shown().first.imported.graph)
