"""The source map of the real models, held against their HLO."""

import collections
import functools

import pytest

import jaxgraph
from benchmarks import inference, zoo
from tests.provenance.audit import faults
from tests.provenance.networks import TARGETS

pytestmark = pytest.mark.models

MODELS = ["minilm", "resnet50", "bert", "distilgpt2"]
QUANTIZED_OR_FUSED = ["minilm-quantized", "resnet50-qdq", "minilm-ort"]
DECODERS = ["distilgpt2-cache", "smollm2-int4"]


@functools.lru_cache(maxsize=1)
def loaded(name):
    return jaxgraph.load(zoo.path(name))


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", MODELS, scope="module")
def test_the_map_is_whole_right_and_tight(name, target, optimize):
    program = loaded(name).compile(zoo.inputs(name), target=target, optimize=optimize)
    assert faults(program) == []
    counts = sum((inference.score(program, seed) for seed in range(3)), collections.Counter())
    assert min(inference.precision_and_recall(counts)) >= 0.95


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", [*QUANTIZED_OR_FUSED, *DECODERS], scope="module")
def test_so_is_that_of_a_decoder_and_of_a_quantized_model(name, target):
    feed = zoo.inputs(name, tokens=1, past=8) if name in DECODERS else zoo.inputs(name)
    assert faults(loaded(name).compile(feed, target=target)) == []


@pytest.mark.parametrize("name", [*MODELS, "piper"])
def test_kernel_time_is_named(name):
    feed = zoo.inputs(name, tokens=32)
    program = loaded(name).compile(feed)
    assert program.profile(feed, runs=1).named_fraction >= 0.99
    assert [node.id for node in program.source_map().nodes() if node.fate == "unknown"] == []


def test_the_dynamo_exporters_modules_come_from_its_metadata():
    program = loaded("bert-dynamo").compile(zoo.inputs("bert-dynamo", tokens=8))
    modules = {node.module for node in program.source_map().nodes()}
    assert "/model/encoder/layer.3/attention/self/query" in modules
