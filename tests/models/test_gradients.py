"""Gradients of real models against PyTorch's in float64, from the weights in the ONNX file."""

import re

import jax
import numpy as np
import onnx
import pytest

import jaxgraph
from benchmarks import zoo

pytestmark = [pytest.mark.models, pytest.mark.pytorch]

MARGIN = 4  # two bits


@pytest.fixture
def networks():
    pytest.importorskip("torch")
    from benchmarks import networks

    return networks


def stored(model):
    floats = (each for each in model.graph.initializer if each.data_type == onnx.TensorProto.FLOAT)
    return {each.name: onnx.numpy_helper.to_array(each) for each in floats}


def errors(name, feed, network, weights):
    """The relative error of each weight's gradient: ours, and that of PyTorch's float32.

    `weights` has PyTorch's name for each, and whether ONNX's is transposed.
    """
    import torch

    arrays = stored(onnx.load(zoo.path(name)))
    state = {
        theirs: torch.tensor(arrays[ours].T if turned else arrays[ours])
        for ours, (theirs, turned) in weights.items()
    }
    network.load_state_dict(state)

    def mix(shape):
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def pytorchs(dtype):
        network.to(dtype).eval().zero_grad()
        tensors = map(torch.from_numpy, feed.values())
        y = network(*(x.to(dtype) if x.is_floating_point() else x for x in tensors))
        (y * torch.from_numpy(mix(y.shape))).sum().backward()
        found = {theirs: each.grad.numpy().copy() for theirs, each in network.named_parameters()}
        return {
            ours: found[theirs].T if turned else found[theirs]
            for ours, (theirs, turned) in weights.items()
            if theirs in found
        }

    def loss(params, feed):
        y = next(iter(fn(params, feed).values()))
        return (y * mix(y.shape)).sum()

    fn, params = jaxgraph.load(zoo.path(name)).to_jax(precision="highest")
    rivals = {"jaxgraph": jax.jit(jax.grad(loss))(params, feed), "PyTorch": pytorchs(torch.float32)}
    exact = pytorchs(torch.float64)
    assert params.keys() == exact.keys()
    lengths = {ours: np.linalg.norm(each) for ours, each in exact.items()}
    # Softmax ignores the keys' bias, so its gradient is rounding alone.
    floor = 1e-2 * np.median(list(lengths.values()))

    def relative(who):
        gradients = jax.device_get(rivals[who])
        found = {k: np.linalg.norm(gradients[k] - exact[k]) / max(lengths[k], floor) for k in exact}
        median, worst = np.percentile(list(found.values()), [50, 100])
        print(f"{name}, {who}: median {median:.1e}, worst {worst:.1e}")
        return found

    return relative("jaxgraph"), relative("PyTorch")


def assert_as_good(ours, theirs):
    """Both are rounding errors of float32, so they compare as a whole and not weight by weight."""
    for statistic in (np.median, np.max):
        assert statistic(list(ours.values())) <= MARGIN * statistic(list(theirs.values()))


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


@pytest.mark.minilm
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
    ours, theirs = errors("minilm", zoo.inputs("minilm", 2, 32), network, weights)
    assert_as_good(ours, theirs)
    assert max(ours.values()) < 1e-4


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
    ours, theirs = errors("resnet50-bn", zoo.inputs("resnet50", 2), network, weights)
    assert_as_good(ours, theirs)
    # In float32 a few values fall on the other side of a relu, which moves every gradient before
    # it. No relu follows the classifier.
    assert ours["model.classifier.1.weight"] < 1e-5
