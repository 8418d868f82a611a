"""The seeded decoders that stand in for real ones."""

import dataclasses

import numpy as np
import onnx
import pytest

import jaxgraph
from benchmarks import generation, llama, zoo
from tests.support import reference_session

SMOLLM2 = llama.Config(30, 576, 9, 3, 64, 1536, 49_152, 8192)


def outline(path):
    model = onnx.load(path, load_external_data=False)
    graph = model.graph

    def value(attribute):
        found = onnx.helper.get_attribute_value(attribute)
        return onnx.numpy_helper.to_array(found).tolist() if attribute.HasField("t") else found

    return (
        {each.domain: each.version for each in model.opset_import},
        {x.name: x.type for x in (*graph.input, *graph.output)},
        {x.name: (x.data_type, x.dims) for x in graph.initializer},
        [
            (
                x.name,
                x.domain,
                x.op_type,
                x.input,
                x.output,
                {a.name: value(a) for a in x.attribute},
            )
            for x in graph.node
        ],
    )


@pytest.mark.models
@pytest.mark.parametrize(("precision", "name"), [("float16", "fp16"), ("int4", "int4-cuda")])
def test_it_is_the_model_builders_graph(precision, name, tmp_path):
    ours = llama.save(SMOLLM2, precision, tmp_path / "model.onnx")
    assert outline(ours) == outline(zoo.path(f"smollm2-{name}"))


@pytest.mark.parametrize("precision", llama.PRECISIONS)
@pytest.mark.parametrize("is_tied", [True, False])
def test_the_saved_file_decodes_as_the_model_in_memory(precision, is_tied, tmp_path):
    config = dataclasses.replace(llama.SMALL, is_tied=is_tied)
    model = jaxgraph.load(llama.save(config, precision, tmp_path / "model.onnx"))
    ours = generation.Conversation(model.with_state(generation.STATE).run, model.inputs)
    theirs = generation.FeedingBack(reference_session(llama.model(config, precision)), model.inputs)
    for tokens in np.array([[5, 900, 17]]), np.array([[3]]):
        actual, expected = (each.step(tokens).astype(np.float32) for each in (ours, theirs))
        assert 0.5 < expected.std() < 2
        assert np.linalg.norm(actual - expected) < 2**-8 * np.linalg.norm(expected)
