"""What the algebraic rules make of real models, and that their source maps stay tight."""

import collections

import pytest

import jaxgraph
from benchmarks import zoo
from jaxgraph.rewrites import pipeline
from jaxgraph.rewrites.engine.rules import RuleContext
from tests.gpu_hlo import moved_weights
from tests.graphs import imported
from tests.provenance.audit import faults

pytestmark = pytest.mark.models

TARGETS = ["cpu", pytest.param("h100", marks=pytest.mark.gpu_compiler)]


def rewritten(name, context, disable=()):
    graph = imported(zoo.path(name), zoo.inputs(name, tokens=32))
    pipeline.optimize(graph, context, pipeline.Selection(disable=disable))
    return graph


def counts(graph):
    return collections.Counter(node.op for node in graph)


@pytest.mark.parametrize(("name", "layers"), [("minilm", 6), ("bert", 12), ("bert-dynamo", 12)])
def test_query_key_and_value_are_one_dot(name, layers):
    applications = rewritten(name, RuleContext("cpu")).ledger.applications
    assert sum(each.rule == "merge_dots" for each in applications) == layers


def test_a_tied_embedding_is_stored_once():
    graph = rewritten("distilgpt2-dynamo", RuleContext("cpu"))
    weights = {node.attrs["value"] for node in graph if node.op == "weight"}
    assert sum(50257 in weight.type.shape for weight in weights) == 1


def test_every_product_of_a_quantized_resnet_is_an_integer_one():
    found = counts(rewritten("resnet50-qdq", RuleContext("gpu"), ("merge_integer_dots",)))
    products = found["integer_matmul"] + found["transposed_integer_matmul"]
    assert (products, found["conv"], found["matmul"]) == (54, 0, 0)


def test_the_portable_graph_keeps_its_quantization():
    found = counts(rewritten("resnet50-qdq", RuleContext(purpose="to_onnx")))
    assert (found["quantize"], found["dequantize"], found["conv"]) == (74, 182, 53)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "name", ["minilm", "minilm-quantized", "distilgpt2-dynamo", "resnet50-qdq"]
)
def test_symbols_stay_tight_and_a_gpu_moves_no_weight(name, target):
    program = jaxgraph.load(zoo.path(name)).compile(zoo.inputs(name), target=target)
    assert faults(program) == []
    assert target == "cpu" or moved_weights(program.hlo()) == {}
