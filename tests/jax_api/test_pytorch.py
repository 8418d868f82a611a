"""Small networks through PyTorch's exporter, against PyTorch's own gradients."""

import io

import jax
import numpy as np
import pytest

import jaxgraph
from tests.support import assert_same, floats

pytestmark = [pytest.mark.pytorch, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def test_a_new_network_whose_equal_parameters_are_stored_once():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU())
        for _ in range(2)
    ]
    head = nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 7 * 7, 1))
    network = nn.Sequential(nn.Sequential(*blocks), head)
    x, file = floats(2, 32, 14, 14), io.BytesIO()
    torch.onnx.export(
        network.eval(),
        (torch.from_numpy(x),),
        file,
        input_names=["x"],
        output_names=["y"],
        dynamo=False,
        do_constant_folding=False,
    )
    network(torch.from_numpy(x)).sin().sum().backward()

    fn, params = jaxgraph.load(file.getvalue()).to_jax(precision="highest")
    gradients = jax.jit(jax.grad(lambda p: jax.numpy.sin(fn(p, {"x": x})["y"]).sum()))(params)
    assert gradients.keys() == dict(network.named_parameters()).keys()
    for name, parameter in network.named_parameters():
        assert_same(np.asarray(gradients[name]), parameter.grad.numpy(), 1e-4)
