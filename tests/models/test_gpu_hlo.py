"""What the H100's HLO must and must not hold, on the real models."""

import functools

import numpy as np
import pytest
from onnx import numpy_helper

import jaxgraph
from benchmarks import zoo
from tests.gpu_hlo import (
    attention_masks,
    between_convolutions,
    library_calls,
    moved_weights,
    needs_cudnn,
)
from tests.graphs import fired
from tests.models import seeded
from tests.provenance.audit import faults

pytestmark = pytest.mark.gpu_compiler

NODE_FOR_NODE = {"resnet50": 75, "bert": 137}  # kernels in float32 at batch 1
FUSED = [pytest.param(name, marks=needs_cudnn) for name in ("bfloat16", "float16")]
WEIGHTS = ["seeded", pytest.param("trained", marks=pytest.mark.models)]


@pytest.fixture(scope="module")
def load():
    """Keeps the last model for its other precisions, but not for the rest of the suite."""

    @functools.lru_cache(maxsize=1)
    def load(name, weights):
        return jaxgraph.load(seeded.model(name) if weights == "seeded" else zoo.path(name))

    yield load
    load.cache_clear()


def checked(model, name, precision):
    program = model.compile(zoo.inputs(name), target="h100", precision=precision)
    assert moved_weights(program.hlo()) == {}
    assert faults(program) == []
    return program


@pytest.mark.parametrize("precision", [None, "bfloat16", "float16"])
@pytest.mark.parametrize("weights", WEIGHTS)
def test_resnet50(load, weights, precision):
    program = checked(load("resnet50", weights), "resnet50", precision)
    assert len(library_calls(program.hlo(), "convBiasActivation")) == 53
    assert not between_convolutions(program.hlo()) & {"transpose", "copy"}
    assert len(program.kernels()) < NODE_FOR_NODE["resnet50"]


@pytest.mark.parametrize("precision", [None, *FUSED])
@pytest.mark.parametrize("weights", WEIGHTS)
def test_bert(load, weights, precision):
    program = checked(load("bert", weights), "bert", precision)
    assert len(library_calls(program.hlo(), "fmha")) == (12 if precision else 0)
    assert len(program.kernels()) < NODE_FOR_NODE["bert"]
    assert not precision or len(program.kernels()) <= 116


@needs_cudnn
def test_bert_at_batch_32_copies_no_queries_keys_or_values(load):
    feed = zoo.inputs("bert", batch=32)
    program = load("bert", "seeded").compile(feed, target="h100", precision="bfloat16")
    assert sum(kernel.bytes for kernel in program.kernels()) < 3000e6
    assert moved_weights(program.hlo()) == {}


@pytest.mark.parametrize("precision", FUSED[1:])
@pytest.mark.parametrize("batch", [1, range(1, 9)], ids=["one", "open"])
def test_bert_in_buckets(load, batch, precision):
    dims = {"batch": batch, "sequence": range(1, 129)}
    program = load("bert", "seeded").compile(dims=dims, target="h100", precision=precision)
    assert attention_masks(program.hlo()) == [("PADDING", True)] * 12
    assert len(program.kernels()) <= 125
    assert faults(program) == []
    assert "unknown" not in {node.fate for node in program.source_map().nodes()}


@pytest.mark.models
@pytest.mark.parametrize("precision", [None, *FUSED])
def test_distilgpt2(load, precision):
    program = checked(load("distilgpt2", "trained"), "distilgpt2", precision)
    assert len(library_calls(program.hlo(), "fmha")) == (6 if precision else 0)


@needs_cudnn
def test_bert_at_batch_32_masks_its_padding_in_the_dots(load):
    dims = {"batch": 32, "sequence": range(1, 129)}
    program = load("bert", "seeded").compile(dims=dims, target="h100", precision="bfloat16")
    assert sum(kernel.bytes for kernel in program.kernels()) < 3000e6


@needs_cudnn
def test_bert_at_batch_32_with_a_mask_of_the_lowest_float():
    """As older exports have it. An example that it covers whole has its queries zeroed."""
    proto = seeded.model("bert")
    for tensor in (a.t for node in proto.graph.node for a in node.attribute if a.HasField("t")):
        if np.isneginf(content := numpy_helper.to_array(tensor)).any():
            tensor.CopyFrom(numpy_helper.from_array(np.nan_to_num(content), tensor.name))
    feed = zoo.inputs("bert", batch=32)
    program = jaxgraph.load(proto).compile(feed, target="h100", precision="bfloat16")
    assert "select_in_projection" in fired(program.graph)
    assert sum(kernel.bytes for kernel in program.kernels()) < 3000e6
