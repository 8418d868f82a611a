"""Gradients of real models against PyTorch's in float64, from the weights in the ONNX file."""

import re

import jax
import numpy as np
import onnx
import pytest

import jaxgraph
from benchmarks import zoo

pytestmark = [pytest.mark.models, pytest.mark.pytorch]


@pytest.fixture
def networks():
    pytest.importorskip("torch")
    from benchmarks import networks

    return networks


def stored(model):
    floats = (each for each in model.graph.initializer if each.data_type == onnx.TensorProto.FLOAT)
    return {each.name: onnx.numpy_helper.to_array(each) for each in floats}


def errors(name, feed, network, weights):
    """Relative ones, by weight. `weights` has PyTorch's name and whether ONNX's is transposed."""
    import torch

    arrays = stored(onnx.load(zoo.path(name)))
    state = {
        theirs: torch.tensor(arrays[ours].T if turned else arrays[ours])
        for ours, (theirs, turned) in weights.items()
    }
    network.load_state_dict(state)
    y = network.double().eval()(*map(torch.from_numpy, feed.values()))
    mix = np.random.default_rng(0).standard_normal(y.shape, np.float32)
    (y * torch.from_numpy(mix)).sum().backward()
    reference = {theirs: each.grad.numpy() for theirs, each in network.named_parameters()}
    expected = {
        ours: reference[theirs].T if turned else reference[theirs]
        for ours, (theirs, turned) in weights.items()
        if theirs in reference
    }

    fn, params = jaxgraph.load(zoo.path(name)).to_jax(precision="highest")
    assert params.keys() == expected.keys()
    actual = jax.jit(jax.grad(lambda p, x: (next(iter(fn(p, x).values())) * mix).sum()))(
        params, feed
    )
    lengths = {ours: np.linalg.norm(each) for ours, each in expected.items()}
    # Softmax ignores the keys' bias, so its gradient is rounding alone.
    floor = 1e-2 * np.median(list(lengths.values()))
    found = {k: np.linalg.norm(actual[k] - expected[k]) / max(lengths[k], floor) for k in expected}
    print(f"{name}: median {np.median(list(found.values())):.1e}, worst {max(found.values()):.1e}")
    return found


def renamed(name, table):
    for pattern, replacement in table.items():
        name = re.sub(pattern, replacement, name)
    return name


MINILM = {
    r"embeddings.word_embeddings": "words",
    r"embeddings.position_embeddings": "positions",
    r"embeddings.token_type_embeddings": "segments",
    r"embeddings.LayerNorm": "norm",
    r"encoder.layer": "layers",
    r"attention.self.query": "projections.0",
    r"attention.self.key": "projections.1",
    r"attention.self.value": "projections.2",
    r"attention.output.LayerNorm": "first_norm",
    r"output.LayerNorm": "second_norm",
    r"intermediate.dense": "mlp.0",
    r"(\d).output.dense": r"\1.mlp.2",
    r"attention.output.dense": "output",
}


def test_minilm(networks):
    network = networks.Bert(networks.TransformerConfig(6, 30522, 512, width=384, tokens=32))
    for module in network.modules():
        module.eps = 1e-12
    model = onnx.load(zoo.path("minilm"))
    # The exporter transposed each Linear's weight, and only its MatMul has the module's name.
    modules = {
        node.input[1]: node.name[1:].replace("/", ".").replace("MatMul", "weight")
        for node in model.graph.node
        if node.op_type == "MatMul"
    }
    weights = {k: (renamed(modules.get(k, k), MINILM), k in modules) for k in stored(model)}
    found = errors("minilm", zoo.inputs("minilm", 2, 32), network, weights)
    assert max(found.values()) < 1e-4


RESNET = {
    r"model.resnet.embedder.embedder": "body.0",
    r"model.resnet.encoder.stages.(\d).layers.(\d)": (
        lambda match: f"body.{(3, 6, 10, 16)[int(match[1])] + int(match[2])}"
    ),
    r"layer\.(\d)": lambda match: f"main.{2 * int(match[1])}",
    r"shortcut": "side",
    r"convolution": "0",
    r"normalization": "1",
    r"model.classifier.1": "head",
}


def test_resnet50(networks):
    weights = {k: (renamed(k, RESNET), False) for k in stored(onnx.load(zoo.path("resnet50-bn")))}
    network = networks.ResNet(networks.ResNetConfig())
    found = errors("resnet50-bn", zoo.inputs("resnet50", 2), network, weights)
    # In float32 a few values fall on the other side of a relu, which moves every gradient before
    # it: PyTorch's own are off by up to 3e-3. No relu follows the classifier.
    assert max(found.values()) < 1e-2
    assert found["model.classifier.1.weight"] < 1e-5
